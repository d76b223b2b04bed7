"""Graph networks, adapters, named outputs and wrapped models, with their real libraries."""

import io
import pickle

import pytest
import torch
from helpers import close, coverage, mlp, trained
from laplace import Laplace
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch_geometric.data import Batch as Graphs
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GAT, GraphConv, SAGEConv, to_hetero
from torch_geometric.sampler import BaseSampler, SamplerOutput

from laplace_hetero import (
    Batch,
    ErrorBars,
    HeteroscedasticLaplaceRegressor,
    NaturalHeteroscedasticHead,
    add_error_bars,
)
from laplace_hetero._math.linalg import nanmedian


def moments(bars, x):
    return bars(x, diagonal_output=True)


def graph(nodes=300, **edge_values):
    edges = torch.randint(nodes, (2, 2 * nodes))
    values = {name: torch.rand(2 * nodes, *shape) for name, shape in edge_values.items()}
    return Data(x=torch.randn(nodes, 2), edge_index=edges, **values)


def labelled(data, mean):
    data.y = mean.detach() + 0.1 * torch.randn_like(mean)
    return data


@pytest.mark.parametrize(
    ("name", "shape"), [("edge_attr", ()), ("edge_attr", (1,)), ("weight", ())]
)
def test_edge_weights_under_another_name_are_refused(name, shape):
    model, data = GraphConv(2, 1), graph(**{name: shape})
    labelled(data, model(data.x, data.edge_index, data[name].flatten()))
    with pytest.raises(ValueError, match=f"takes `edge_weight`, and the graph has `{name}`"):
        add_error_bars(model, None, [data])
    data.edge_weight = data.pop(name).flatten()
    bars = add_error_bars(model, None, [data])
    assert (bars.predict_distribution(data).mean - data.y).std() < 0.12
    for own in bars, ErrorBars.from_state_dict(model, bars.state_dict()):
        with pytest.raises(ValueError, match="have `edge_weight`, and this one lacks it"):
            own(graph(**{name: shape}))


def test_edge_weights_are_noticed_with_as_many_edges_as_nodes():
    nodes = torch.arange(50)
    ring = Data(torch.randn(50, 2), torch.stack([nodes, nodes.roll(1)]), y=torch.randn(50, 1))
    ring.weight = torch.rand(50)
    with pytest.raises(ValueError, match="the graph has `weight`"):
        add_error_bars(GraphConv(2, 1), None, [ring])


def test_edge_features_that_a_model_takes_or_cannot_take_are_no_obstacle():
    data = graph(edge_attr=(3,))
    for model, extra in (GAT(2, 4, 1, 1, edge_dim=3), ["edge_attr"]), (GraphConv(2, 1), []):
        mean = model(data.x, data.edge_index, **{name: data[name] for name in extra})
        bars = add_error_bars(model, None, [labelled(data, mean)])
        close(bars.predict_distribution(data).mean, mean, 1e-5)


class OneHop(BaseSampler):
    """Gives `NodeLoader`, which is `NeighborLoader`'s base, all the seeds' neighbours."""

    def __init__(self, data):
        self.data = data

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError

    def sample_from_nodes(self, index, **_):
        edges = torch.isin(self.data.edge_index[1], index.node).nonzero().flatten()
        ends = self.data.edge_index[:, edges]
        nodes = torch.cat([index.node, ends[0][~torch.isin(ends[0], index.node)].unique()])
        places = torch.empty(self.data.num_nodes, dtype=torch.long)
        places[nodes] = torch.arange(len(nodes))
        row, column = places[ends]
        return SamplerOutput(nodes, row, column, edges, metadata=(index.input_id, None))


@pytest.mark.parametrize("sampled_fit", [True, False])
def test_only_the_seeds_of_a_sampled_subgraph_count(sampled_fit):
    model, data = SAGEConv(2, 1), graph(900)
    mean = model(data.x, data.edge_index)
    labels, parts = labelled(data, mean).y.clone(), torch.arange(900).split(300)
    data.y[parts[2]] = torch.nan  # The test nodes' labels must not be read.
    train, valid, test = (NodeLoader(data, OneHop(data), own, batch_size=100) for own in parts)
    if not sampled_fit:
        masks = (torch.isin(torch.arange(900), own) for own in parts[:2])
        train, valid = ([Batch(data, data.y, mask)] for mask in masks)
    bars = add_error_bars(model, train, valid)
    p = bars.predict_distribution(test)
    close(p.mean, mean[parts[2]], 1e-5)
    assert p.stddev.mean() == pytest.approx(0.1, rel=0.15) and p.sample((5,)).shape == (5, 300, 1)
    assert 0.84 < coverage(bars, test, labels[parts[2]]) < 0.96


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = GraphConv(2, 4), nn.Linear(4, 1)

    def forward(self, x, edge_index, edge_weight=None):
        return self.last(self.layer(x, edge_index, edge_weight).tanh())


def test_a_heterogeneous_graphs_model_predicts_one_type_of_node():
    data = HeteroData()
    data["shop"].x, data["town"].x = torch.randn(400, 2), torch.randn(50, 2)
    edges = torch.stack([torch.randint(50, (400,)), torch.arange(400)])
    data["town", "has", "shop"].edge_index = edges
    data["shop", "in", "town"].edge_index = edges.flip(0)
    model, weights = to_hetero(Convolution(), data.metadata()), torch.rand(400)
    mean = model(data.x_dict, data.edge_index_dict, dict.fromkeys(data.edge_types, weights))[
        "shop"
    ].detach()
    y, is_train = mean + 0.1 * torch.randn(400, 1), torch.arange(400) < 200
    loaders = [Batch(data, y, is_train)], [Batch(data, y, ~is_train)]
    data.set_value_dict("edge_attr", dict.fromkeys(data.edge_types, weights))
    with pytest.raises(ValueError, match="takes `edge_weight`, and the graph has `edge_attr`"):
        add_error_bars(model, *loaders, dict_key_output="shop")
    data.set_value_dict("edge_weight", data.edge_attr_dict)
    with pytest.raises(ValueError, match=r"\['shop', 'town'\]. Name one with `dict_key_output`"):
        add_error_bars(model, *loaders)
    p = add_error_bars(model, *loaders, dict_key_output="shop").predict_distribution(data)
    close(p.mean, mean, 1e-5)
    assert p.stddev.mean() == pytest.approx(0.1, rel=0.2)


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.atom = mlp(3, width=6)

    def forward(self, graphs):
        positions = graphs.pos.requires_grad_()
        energy = torch.zeros(graphs.num_graphs, 1).index_add(0, graphs.batch, self.atom(positions))
        (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)
        return {"energy": energy, "forces": -slope}


@pytest.mark.parametrize("name", ["energy", "forces"])
def test_each_named_output_gets_its_own_error_bars(name):
    model = ForceField()

    def rows():
        graphs = Graphs.from_data_list([Data(pos=torch.randn(3, 3)) for _ in range(400)])
        mean = model(graphs)[name].detach()
        graphs.pos = graphs.pos.detach()
        return graphs, mean + 0.02 * torch.randn_like(mean)

    bars, (new, y) = add_error_bars(model, [rows()], [rows()], dict_key_output=name), rows()
    assert 0.82 < coverage(bars, new, y) < 0.97
    close(moments(ErrorBars.from_state_dict(model, bars.state_dict()), new), moments(bars, new))
    with pytest.raises(ValueError, match=r"is 'stress', but the model returns \['energy'"):
        add_error_bars(model, None, [rows()], dict_key_output="stress")


class Named(nn.Sequential):
    def forward(self, x):
        return {"features": x, "price": super().forward(x)}


def test_a_named_output_can_be_frozen():
    model, x = Named(*mlp(2)), torch.randn(100, 2)
    y = model(x)["price"].detach() + torch.randn(100, 1)
    bars = add_error_bars(model, [(x[:50], y[:50])], [(x[50:], y[50:])], dict_key_output="price")
    close(bars.freeze()(x), moments(bars, x), 1e-3)


def test_reloaded_adapters_open_the_checkpoint_and_get_the_same_split(tmp_path):
    base, x = mlp(3).state_dict(), torch.randn(400, 3)
    y = x[:, :1].sin() + 0.2 * torch.randn(400, 1)

    def pretrained():
        model = mlp(3)  # With a new head, as a pretrained encoder gets.
        model.load_state_dict({k: v for k, v in base.items() if k[0] != "4"}, strict=False)
        return model

    config = LoraConfig(r=2, target_modules=["0", "2"], modules_to_save=["4"])
    model = trained(get_peft_model(pretrained(), config), x[:200], y[:200], 100)
    loaders = [(x[:200], y[:200])], [(x[200:], y[200:])]
    bars = add_error_bars(model, *loaders)
    model.save_pretrained(tmp_path)
    reloaded = PeftModel.from_pretrained(pretrained(), tmp_path)
    expected = moments(bars, x)
    close(moments(ErrorBars.from_state_dict(reloaded, bars.state_dict()), x), expected, 1e-5)
    close(moments(add_error_bars(reloaded, *loaders), x), expected, 1e-3)
    reloaded.base_model.model[2].lora_A["default"].weight.data += 1e-4
    with pytest.raises(ValueError, match=r"first in 'base_model.model.2.lora_A.default.weight'"):
        ErrorBars.from_state_dict(reloaded, bars.state_dict())


class Remembering(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.history, self.factor, self.cache = [], torch.tensor(2.0), None

    def forward(self, x):
        self.last = x
        self.history.append({"x": x.detach()})
        if self.training:
            self.last_in_training = x
        if self.cache is None:
            self.cache = torch.ones(1)
        return super().forward(self.factor * self.cache * x)


def test_a_batch_that_the_model_keeps_is_stored_nowhere():
    x, y = torch.randn(100, 3), torch.randn(100, 1)
    plain, natural = Remembering(*mlp(3)), Remembering(NaturalHeteroscedasticHead(3))
    with torch.no_grad():
        mean, _ = plain(x.clone()), natural(x.clone())
    bars = add_error_bars(plain, [(x[:50], y[:50])], [(x[50:], y[50:])])
    la = Laplace(natural, "heteroscedastic_regression")
    la.fit([(x, y)])
    loaded = ErrorBars.from_state_dict(plain, bars.state_dict())
    regressor = HeteroscedasticLaplaceRegressor(plain, NaturalHeteroscedasticHead(1))
    for stored in bars, bars.freeze(), loaded, la, la.freeze(), regressor.fit([(x, y)], epochs=0):
        torch.save(stored, file := io.BytesIO())
        assert not any(row.numpy().tobytes() in file.getvalue() for row in x)
    close(moments(pickle.loads(pickle.dumps(bars)), x)[0], mean, 1e-6)
    assert plain.last.equal(x) and natural.last.equal(x)


class Norm(nn.Module):
    def forward(self, x):
        return x.relu().sum(1, keepdim=True).mul(0).sqrt() + x


def test_a_layer_without_a_gradient_is_refused_until_it_is_frozen():
    model = nn.Sequential(nn.Linear(3, 4), Norm(), nn.Linear(4, 1))
    train, valid = ([(torch.randn(50, 3), torch.randn(50, 1))] for _ in range(2))
    with pytest.raises(ValueError, match="no gradient in some of its weights"):
        add_error_bars(model, train, valid, subset_of_weights="last_layer")
    model[0].requires_grad_(False)
    assert add_error_bars(model, train, valid).subset_of_weights == "all"


def test_a_fit_takes_no_median_that_cuda_cannot_repeat(monkeypatch):
    values = torch.randn(9, 4).masked_fill(
        torch.rand(9, 4) < torch.tensor([0, 0.3, 0.6, 2]), torch.nan
    )
    torch.testing.assert_close(nanmedian(values), values.nanmedian(0).values, equal_nan=True)
    monkeypatch.setattr(torch.Tensor, "nanmedian", None)
    monkeypatch.setattr(torch.Tensor, "__array__", None)  # As for a tensor on a GPU.
    x, bounds = torch.randn(50, 3), (torch.tensor([-9.0]), [torch.tensor(9.0)])
    bars = add_error_bars(mlp(3), None, [(x, torch.randn(50, 1))], bounds=bounds)
    assert bars.predict_distribution(x).icdf(1.0).max() == 9


def test_a_model_on_mps_is_refused(monkeypatch):
    monkeypatch.setattr(nn.Parameter, "is_mps", True, raising=False)
    with pytest.raises(ValueError, match="MPS"):
        add_error_bars(mlp(3), None, [(torch.randn(50, 3), torch.randn(50, 1))])


def test_exported_and_sharded_models_are_refused_by_name(tmp_path):
    model, rows = mlp(3), [(torch.randn(50, 3), torch.randn(50, 1))]
    with pytest.raises(ValueError, match="exported module"):
        add_error_bars(torch.export.export(model, rows[0][:1]).module(), None, rows)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        with pytest.raises(ValueError, match="sharded, as by FSDP"):
            add_error_bars(fully_shard(model, mesh=mesh), None, rows)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("quantiles", [None, [0.05, 0.95]])
def test_frozen_error_bars_refuse_half_precision(quantiles):
    x = torch.randn(50, 3)
    frozen = add_error_bars(mlp(3), None, [(x, torch.randn(50, 1))]).freeze(quantiles)
    expected = frozen(x)
    with pytest.raises(ValueError, match="half precision"):
        frozen.half()
    close(frozen(x), expected)
