"""`add_error_bars` on images, graphs, embeddings, force fields, adapters and lists of networks."""

import copy
import pickle

import pytest
import torch
from helpers import NAME, Lambda, close, coverage, mlp, trained
from laplace import Laplace
from reference import Reference
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, Linear, global_add_pool

from laplace_hetero import (
    Batch,
    ErrorBars,
    ToNatural,
    add_error_bars,
    check_calibration,
    conformalize,
)
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel

pytestmark = pytest.mark.filterwarnings("error::laplace_hetero.DataWarning")


def moments(bars, x):
    return bars(x, diagonal_output=True)


def follows(bars, x, std):
    """Return the correlation of the predicted noise with the true one, in logarithms."""
    own = bars.predict_distribution(x).aleatoric_variance.log().flatten()
    return torch.stack([own, std.log().flatten()]).corrcoef()[0, 1]


def kept_and_served(bars, model, x, tolerance=1e-3):
    """Assert that a checkpoint, a pickle and the frozen module all predict the same."""
    expected = moments(bars, x)
    for twin in ErrorBars.from_state_dict(model, bars.state_dict()), copy.deepcopy(bars):
        close(moments(twin, x), expected, tolerance)
    with torch.no_grad():
        close(bars.freeze()(x), expected, tolerance)


def noisy(model, x, std):
    mean = model(x).detach()
    return x, mean + std * torch.randn_like(mean)


def convolutions(outputs=2, kernel=1):
    last = nn.Conv2d(4, outputs, kernel, padding=kernel // 2)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), last)


@pytest.mark.parametrize("kernel", [1, 3])
def test_channels_first_equals_channels_last_at_any_size(kernel):
    first, std = convolutions(2, kernel), torch.tensor([0.1, 0.5]).view(2, 1, 1)
    last = nn.Sequential(first, Lambda(lambda y: y.movedim(1, -1)))
    train, valid = (noisy(first, torch.randn(30, 1, 8, 8), std) for _ in range(2))
    bars = add_error_bars(first, [train], [valid])
    other = add_error_bars(last, *([(x, y.movedim(1, -1))] for x, y in (train, valid)))
    x, y = noisy(first, torch.randn(40, 1, 11, 14), std)
    close(moments(bars, x), tuple(m.movedim(-1, 1) for m in moments(other, x)), 1e-4)
    draws = [b.predictive_samples(x[:2], generator=torch.manual_seed(0)) for b in (bars, other)]
    close(draws[0], draws[1].movedim(-1, 2), 1e-3)
    lower, upper = bars.predict_distribution(x).interval(0.9)
    assert (((lower < y) & (y < upper)).float().mean((0, 2, 3)) - 0.9).abs().max() < 0.025
    assert bars(x)[2].shape == (40, 11, 14, 2, 2) and bars.correlation.shape == (2, 2)
    rows = check_calibration(bars, [(x, y)]).rows
    assert [row["name"] for row in rows if row["group"] == "target"] == ["0", "1"]
    kept_and_served(bars, first, x)
    joint = bars(x[:1, :, :2, :3], joint=True)[2]
    close(joint.diagonal(), moments(bars, x[:1, :, :2, :3])[2].flatten(), 1e-3)
    assert (moments(bars.condition(x[:2], y[:2]), x)[2] <= moments(bars, x)[2] * 1.001).all()


@pytest.mark.parametrize(
    ("make", "shape", "options", "targets"),
    [
        (lambda: convolutions(4), (1, 4, 4), {}, 4),
        (lambda: [*convolutions(1), Lambda(lambda y: y[:, 0])], (1, 4, 4), {}, 1),
        (lambda: [*convolutions(3), Lambda(lambda y: y.transpose(1, 2))], (1, 3, 3), {}, 3),
        (lambda: [*convolutions(3), nn.Softmax(1)], (1, 5, 5), {}, 3),
        (lambda: [*convolutions(4), nn.PixelShuffle(2)], (1, 4, 4), {}, 1),
        (lambda: [nn.ConvTranspose1d(1, 2, 2, 2)], (1, 3), {}, 2),
        (lambda: [*mlp(3, 2), Lambda(lambda y: y.mT)], (5, 3), {}, 2),
        (lambda: [*mlp(3, 1), nn.Flatten()], (5, 3), {}, 1),
        (lambda: [*mlp(3, 12), nn.Unflatten(1, (2, 2, 3))], (3,), {}, 12),
        (lambda: convolutions(2), (1, 3, 4), {"target_axis": 2}, 3),
    ],
)
def test_the_targets_axis_is_followed_to_the_output(make, shape, options, targets):
    model = nn.Sequential(*make())
    train, valid = (noisy(model, torch.randn(24, *shape), 0.1) for _ in range(2))
    bars = add_error_bars(model, [train], [valid], **options)
    prediction = bars.predict_distribution(x := train[0])
    assert bars.fitted_model.fit.n_targets == targets
    close(prediction.mean, model(x).detach(), 1e-5)
    assert prediction.sample((3,)).shape == (3, *train[1].shape)
    assert 0.07 < prediction.stddev.median() < 0.14
    close(bars.freeze([0.1, 0.9])(x), torch.stack(prediction.interval(0.8)), 1e-3)


def test_an_unclear_axis_is_named():
    model = nn.Sequential(convolutions(3), nn.Softmax(1))
    train, valid = ([noisy(model, torch.randn(24, 1, 3, 3), 0.1)] for _ in range(2))
    with pytest.raises(ValueError, match=r"not clear which axis.*Set `target_axis`"):
        add_error_bars(model, train, valid)
    with pytest.raises(ValueError, match="target_axis"):
        add_error_bars(model, train, valid, target_axis=0)


def test_a_spread_is_joined_on_the_channels_and_laplace_refuses_them():
    model, x = convolutions(2), torch.randn(60, 1, 4, 4)
    mean, log_variance = model(x).detach().chunk(2, 1)
    y = (mean + (2 * log_variance).exp() * torch.randn_like(mean)).squeeze(1)
    bars = add_error_bars(model, [(x[:30], y[:30])], [(x[30:], y[30:])], spread="log_variance")
    close(moments(bars, x)[0], mean, 1e-5)
    assert follows(bars, x, log_variance.exp()) > 0.8
    negative = nn.Sequential(model, Lambda(lambda f: -f.exp()))
    with pytest.raises(ValueError, match="channels on axis 1"):
        Laplace(negative, NAME).fit([(x, torch.randn(60, 2, 4, 2))])


def graphs(count, per_node=False):
    """Rings, whose labels are noisier where the first feature is large."""
    for size in torch.randint(3, 7, (count,)).tolist():
        nodes, x = torch.arange(size), torch.randn(size, 3) / 3 + torch.randn(3)
        edges = torch.stack([nodes, nodes.roll(1)])
        std = 0.1 * (x[:, 0] if per_node else x[:, 0].mean(0, True)).mul(0.7).exp()
        yield Data(x=x, edge_index=torch.cat([edges, edges.flip(0)], 1), std=std)


class GraphNetwork(nn.Module):
    def __init__(self, ending, outputs=1):
        super().__init__()
        self.ending, self.first = ending, GCNConv(3, 6)
        self.last = (GCNConv if ending == "convolution" else Linear)(6, outputs)

    def forward(self, data):
        h = self.first(data.x, data.edge_index).tanh()
        if self.ending == "convolution":
            return self.last(h, data.edge_index)
        if self.ending == "pooled":
            return self.last(global_add_pool(h, data.batch))
        return self.last(h) if self.ending == "nodes" else global_add_pool(self.last(h), data.batch)


class SeparateArguments(GraphNetwork):
    def forward(self, x, edge_index, batch=None):
        return super().forward(Data(x=x, edge_index=edge_index, batch=batch))


def labelled(model, count):
    listed = list(graphs(count, model.ending in ("nodes", "convolution")))
    for graph in listed:
        mean = GraphNetwork.forward(model, graph).detach()[:, 0]
        graph.y = mean + graph.std * torch.randn_like(mean)
    return DataLoader(listed, 64, shuffle=count < 400)


@pytest.mark.parametrize("ending", ["pooled", "sum of atoms", "nodes", "convolution"])
def test_graph_batches_are_taken_as_they_are(ending):
    model = (SeparateArguments if ending == "nodes" else GraphNetwork)(ending)
    train, valid, test = (labelled(model, count) for count in (200, 200, 400))
    bars, (y, std) = (
        add_error_bars(model, train, valid),
        (torch.cat([batch[key] for batch in test]) for key in ("y", "std")),
    )
    assert bars.subset_of_weights == "last_layer"
    assert 0.85 < coverage(bars, test, y) < 0.95 and follows(bars, test, std) > 0.8
    kept_and_served(bars, model, next(iter(test)))
    close(bars(test.dataset[0])[0], bars(test)[0][: len(test.dataset[0].y)], 1e-4)
    assert check_calibration(bars, test).rows[2]["coverage"] == pytest.approx(
        coverage(bars, test, y)
    )
    assert conformalize(bars, test).interval(test)[0].shape == (len(y), 1)


class OnOneBatch(nn.Module):
    """Lets the reference, which runs one row at a time, ask for the rows of a batch of graphs."""

    def __init__(self, model, batch):
        super().__init__()
        self.model, self.batch = model, batch

    def forward(self, rows):
        return self.model(self.batch)[rows.long()[..., 0]]


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("count", [3, 12], ids=["fewer outputs than weights", "more"])
@pytest.mark.parametrize("ending", ["pooled", "sum of atoms", "convolution"])
def test_laplace_on_graphs_equals_the_reference(ending, count, subset):
    model = nn.Sequential(GraphNetwork(ending, 2), ToNatural("log_variance")).double()
    batch = next(iter(DataLoader(list(graphs(count)), count)))
    batch.x = batch.x.double()
    batch.y = torch.randn(len(model(batch)), 1).double()
    la = Laplace(model, NAME, subset, "full")
    la.fit([batch])
    names = [name for name, _ in model.named_parameters() if subset == "all" or "last" in name]
    reference = Reference(OnOneBatch(model, batch), [f"model.{name}" for name in names])
    rows = torch.arange(len(batch.y)).double().unsqueeze(1)
    close(la.H, curvature := reference.curvature(rows, batch.y, "ggn"))
    covariance = torch.linalg.inv(curvature + torch.eye(len(curvature)))
    close(la(batch, joint=True)[2], reference.linearized(rows, covariance)[2])


class FixedGraph(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.register_buffer("neighbours", torch.arange(nodes).roll(1))
        self.body = mlp(3)

    def forward(self, x):
        return self.body(x + 0.1 * x[self.neighbours])


@pytest.mark.parametrize("kind", ["graph", "tensor"])
def test_one_graph_with_masks(kind):
    graph = next(iter(DataLoader(list(graphs(200, True)), 200)))
    model = GraphNetwork("convolution") if kind == "graph" else FixedGraph(len(graph.x))
    x, part = graph if kind == "graph" else graph.x, torch.arange(len(graph.x)) % 3
    _, y = noisy(model, x, graph.std[:, None])
    bars = add_error_bars(model, *([Batch(x, y, part == i)] for i in range(2)))
    assert follows(bars, x, graph.std) > 0.8
    kept_and_served(bars, model, x)
    with pytest.raises(ValueError, match="training rows too"):
        add_error_bars(model, *([Batch(x, y, part <= i)] for i in (1, 0)))


class Indexed(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.body = mlp(3)
        self.register_buffer("table", table)

    def forward(self, x):
        table, index = (x["table"], x["index"]) if isinstance(x, dict) else (self.table, x)
        return self.body(table)[index]


@pytest.mark.parametrize("form", ["index", "mapping", "permutation"])
def test_outputs_that_are_picked_by_an_index(form):
    table = torch.randn(900, 3)
    model, std, parts = Indexed(table), 0.1 * table[:, :1].exp(), torch.randperm(900).chunk(3)
    inputs = [rows if form == "index" else {"table": table, "index": rows} for rows in parts]
    if form == "permutation":
        orders = [torch.randperm(300) for _ in parts]
        inputs = [{"table": table[r], "index": order} for r, order in zip(parts, orders)]
        parts = [rows[order] for rows, order in zip(parts, orders)]
    train, valid, test = (noisy(model, x, std[rows]) for x, rows in zip(inputs, parts))
    assert follows(add_error_bars(model, [train], [valid]), test[0], std[parts[2]]) > 0.85


class Factorization(nn.Module):
    def __init__(self, users):
        super().__init__()
        self.users, self.items = nn.Embedding(users, 4), nn.Embedding(30, 4)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


@pytest.mark.parametrize("users", [30, 5000])
def test_a_model_without_any_linear(users):
    model, pairs = Factorization(users), torch.randint(29, (3000, 2))
    std = 0.2 * (model.items.weight[pairs[:, 1], 0].detach() / 2).exp()
    (_, y), loaders = noisy(model, pairs, std), []
    for rows in slice(1700), slice(1700, 2000):
        loaders.append(list(zip(pairs[rows].split(200), y[rows].split(200))))
    bars, test = add_error_bars(model, *loaders), pairs[2000:]
    assert 0.85 < coverage(bars, test, y[2000:]) < 0.95 and follows(bars, test, std[2000:]) > 0.8
    assert bars(torch.tensor([[29, 0]]))[2] > 5 * bars(test)[2].median()  # A new user.
    kept_and_served(bars, model, test[:9])


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = mlp(3)

    def forward(self, x):
        x.requires_grad_()
        return -torch.autograd.grad(self.energy(x).sum(), x, create_graph=self.training)[0]


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize("subset", [None, "all"])
def test_outputs_that_are_gradients(shape, subset):
    model, x = Forces(), torch.randn(900, *shape)
    std = 0.05 * x[..., :1].mul(0.7).exp().expand_as(x)
    y = noisy(model, x.clone(), std)[1]
    train, valid, (x, y) = zip(x.split(300), y.split(300))
    with torch.inference_mode():
        bars = add_error_bars(model, [train], [valid], subset_of_weights=subset)
        assert 0.86 < coverage(bars, x, y) < 0.94 and follows(bars, x, std[600:]) > 0.9
    assert not x.requires_grad and (moments(bars, x)[2] > 0).all()
    kept_and_served(bars, model, x[:5])


@pytest.mark.parametrize("refit_mean", [False, True])
def test_a_list_of_networks(refit_mean):
    x = torch.randn(1400, 2)
    y = x.sin() + 0.2 * torch.randn(1400, 2)
    train, valid, (x, y) = zip(x.split([100, 300, 1000]), y.split([100, 300, 1000]))
    models = [trained(mlp(2, 2, 8), *train, 100) for _ in range(3)]
    bars = add_error_bars(models, [train], [valid], refit_mean=refit_mean)
    assert 0.86 < coverage(bars, x, y) < 0.94
    mean, _, epistemic = moments(bars, x)
    if not refit_mean:
        means = torch.stack([model(x).detach() for model in models])
        close(mean, means.mean(0), 1e-4)
        assert (epistemic > 0.3 * means.var(0, correction=0)).all() and "3 networks" in repr(bars)
    close(bars(x)[2].diagonal(0, 1, 2), epistemic, 1e-3)
    close(HeteroscedasticLaplaceModel(bars).posterior(x[:4]).variance, epistemic[:4], 1e-3)
    close(bars.functional_samples(x[:3], n_samples=20_000, joint=True).var(0), epistemic[:3], 0.1)
    kept_and_served(bars.condition(x[:3], y[:3]), models, x)
    with pytest.raises(ValueError, match="3 network"):
        ErrorBars.from_state_dict(models[0], bars.state_dict())
    with pytest.raises(ValueError, match="differ in shape"):
        add_error_bars([models[0], mlp(2, 3)], [train], [valid])


def test_held_out_rows_alone():
    model, x = mlp(4, 1, 32), torch.randn(5500, 4)
    std = 0.1 * x[:, :1].mul(0.6).exp()
    y = noisy(model, x, std)[1]
    bars = add_error_bars(model, None, iter([(x[:500], y[:500])]))
    assert 0.87 < coverage(bars, x[500:], y[500:]) < 0.93
    assert follows(bars, x[500:], std[500:]) > 0.9
    assert moments(bars, 5 * x)[2].median() > 3 * moments(bars, x)[2].median()
    with pytest.raises(ValueError, match="refit_mean"):
        add_error_bars(model, None, [(x, y)], refit_mean=True)


def test_adapters_get_the_last_layer_and_padding_moves_nothing():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=1, **sizes)
    model = get_peft_model(BertForSequenceClassification(config), LoraConfig(task_type="SEQ_CLS"))
    tokens, mask = torch.randint(20, (120, 9)), torch.arange(9) < torch.randint(2, 7, (120, 1))
    y = tokens[:, :1] / 10 * torch.randn(120, 1)
    parts = zip(tokens.chunk(2), mask.chunk(2), y.chunk(2))
    train, valid = ({"input_ids": a, "attention_mask": b, "labels": c} for a, b, c in parts)
    bars = add_error_bars(model, [train], [valid])
    assert "'last_layer' (9 weights)" in repr(bars)
    close(moments(bars, {key: v[:, :6] for key, v in train.items()}), moments(bars, train), 1e-3)


def test_a_networks_own_quantiles_inform_the_noise():
    # The cue for the noise is in the spread alone.
    x = torch.randn(1000, 4)
    std, body = 0.1 * x[:, 3:].exp(), mlp(3)
    model = nn.Module()
    model.body, model.forward = body, lambda x: (body(x[:, :3]), 0.3 * x[:, 3:].exp())
    y = noisy(body, x[:, :3], std)[1]
    bars = add_error_bars(model, [(x[:300], y[:300])], [(x[300:600], y[300:600])], spread="std")
    assert follows(bars, x[600:], std[600:]) > 0.95


class CountsRows(nn.Sequential):
    def forward(self, x):
        return super().forward(x.reshape(len(x), -1))


class TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.last = nn.Conv2d(1, 3, 2, 2), nn.Conv2d(4, 2, 1)
        self.middle = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        coarse = nn.functional.interpolate(self.middle(self.down(x).tanh()), scale_factor=2)
        return self.last(torch.cat([x, coarse], 1))


@pytest.mark.parametrize(
    ("model", "shape", "other"),
    [
        (mlp(4, 2), (4,), (4,)),
        (CountsRows(*mlp(4, 2)), (2, 2), (2, 2)),
        (TwoScales(), (1, 4, 4), (1, 6, 10)),
    ],
)
def test_served_quantiles_are_the_live_ones(model, shape, other):
    train, valid = ([noisy(model, torch.randn(40, *shape), 0.1)] for _ in range(2))
    bars = add_error_bars(model, train, valid)
    frozen = pickle.loads(pickle.dumps(bars.freeze(quantiles=[0.05, 0.95])))
    for x in torch.randn(1, *shape), torch.randn(7, *other):
        expected = torch.stack(bars.predict_distribution(x).interval(0.9))
        with torch.inference_mode():
            close(frozen(x), expected, 1e-3)
    close(copy.deepcopy(frozen).double()(x.double()), expected.double(), 1e-3)
    with pytest.raises(ValueError, match="between 0 and 1"):
        bars.freeze(quantiles=[5, 95])


def test_no_default_stores_a_row_and_the_result_moves():
    model = mlp(3, 1, 46)
    train, valid = (noisy(model, torch.randn(rows, 3), 0.1) for rows in (300, 50))
    bars, x = add_error_bars(model, [train], [valid]), train[0]
    for stored in map(pickle.dumps, (bars.state_dict(), bars)):
        assert all(row.numpy().tobytes() not in stored for row in (x[0], x[0].double()))
    wide = bars.to(torch.float64)
    close(moments(wide, x.double()), tuple(part.double() for part in moments(bars, x)), 1e-3)
    close(moments(wide.to("cpu", torch.float32), x), moments(bars, x), 1e-3)


def test_a_forecasters_series_each_get_their_own_noise():
    model = nn.Sequential(Lambda(lambda x: x.mT), nn.Linear(8, 4), Lambda(lambda y: y.mT))
    std = torch.tensor([0.1, 1.0]).repeat(20)
    train, valid, (x, y) = (noisy(model, torch.randn(n, 8, 40), std) for n in (100, 100, 300))
    lower, upper = add_error_bars(model, [train], [valid]).predict_distribution(x).interval(0.9)
    assert (((lower < y) & (y < upper)).float().mean((0, 1)) - 0.9).abs().max() < 0.07


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_pixel_shuffle_has_outer_products_that_equal_autograds(outputs):
    last = nn.Conv2d(2, 4 * outputs, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(nn.Conv2d(1, 2, 1), last, nn.PixelShuffle(2), nn.Tanh()).double()
    train, valid = (noisy(model, torch.randn(20, 1, 3, 3).double(), 0.1) for _ in range(2))
    bars, x = add_error_bars(model, [train], [valid], target_axis=1), train[0][:2]
    with bars.fitted_model.fit.tracers.lend() as tracer:
        assert tracer.prepare(x)

    def output(weight, bias):
        weights = {"1.weight": weight, "1.bias": bias}
        return torch.func.functional_call(model, weights, x).movedim(1, -1).flatten()

    parts = torch.autograd.functional.jacobian(output, (last.weight, last.bias))
    expected = torch.cat([part.flatten(1) for part in parts], 1)
    close(bars.fitted_model.gradients(x, None)[2].flatten(0, -2), expected)


def test_a_frozen_module_loads_another_fit_wholly_or_not_at_all():
    def frozen(model, shape):
        fits = (
            add_error_bars(model, None, [noisy(model, torch.randn(30, *shape), s)]) for s in (1, 5)
        )
        return [bars.freeze() for bars in fits]

    (first, second), x = frozen(mlp(3), (3,)), torch.randn(2, 3)
    first.load_state_dict(second.state_dict())
    close(first(x), second(x))
    first, second = frozen(CountsRows(*mlp(4)), (2, 2))
    first.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="from_state_dict"):
        first.load_state_dict(second.state_dict())
