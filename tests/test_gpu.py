"""The product on a GPU, beside the same work on the CPU. Without one, these tests are skipped."""

import copy
import pickle

import pytest
import torch
from helpers import NAME, Lambda, close, coverage, mlp, problem, trained
from laplace import Laplace
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_add_pool

from laplace_hetero import (
    DataWarning,
    ErrorBars,
    HeteroscedasticLaplaceRegressor,
    add_error_bars,
    check_calibration,
    compare_structures,
    conformalize,
    train_by_evidence,
)
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.lstm(x)[0])


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.last = GCNConv(3, 8), nn.Linear(8, 1)

    def forward(self, graph):
        nodes = self.convolution(graph.x, graph.edge_index).tanh()
        return self.last(global_add_pool(nodes, graph.batch))


def images():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 1))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Linear(3, 8), layer, Lambda(mean_of_positions), nn.Linear(8, 1))


def mean_of_positions(x):
    return x.mean(1)


CASES = {
    "one target": (lambda: mlp(3), (3,), {}),
    "three targets": (lambda: mlp(3, 3), (3,), {}),
    "two networks": (lambda: nn.ModuleList([mlp(3), mlp(3)]), (3,), {}),
    "bounds": (lambda: mlp(3), (3,), {"bounds": (-0.2, None)}),
    "refit": (lambda: mlp(3), (3,), {"refit_mean": True}),
    "known noise": (lambda: mlp(3), (3,), {"noise_variance": 0.08}),
    "kron": (lambda: mlp(3, 2), (3,), {"hessian_structure": "kron"}),
    "gp": (lambda: mlp(3), (3,), {"hessian_structure": "gp", "n_subset": 100}),
    "images": (images, (1, 6, 6), {}),
    "recurrent": (Recurrent, (5, 3), {}),
    "transformer": (transformer, (5, 3), {}),
}


def on_gpu(model):
    return copy.deepcopy(model).to(GPU)


def moments(bars, x):
    return tuple(part.cpu() for part in bars(x, diagonal_output=True))


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """Return the model on the GPU, the error bars of both devices, and new rows on the CPU."""
    torch.manual_seed(0)
    make, shape, options = CASES[request.param]
    model, x = make().eval(), torch.randn(2000, *shape)
    members = model if isinstance(model, nn.ModuleList) else [model]
    mean = torch.stack([member(x).detach() for member in members]).mean(0)
    y = mean + 0.3 * torch.randn_like(mean)
    y = y.clamp(min=-0.2) if "bounds" in options else y
    loaders = [(x[:400], y[:400])], [(x[400:1000], y[400:1000])]
    moved = on_gpu(model)
    fits = (add_error_bars(own, *loaders, **options) for own in (moved, model))
    return moved, *fits, x[1000:], y[1000:]


def test_the_split_is_that_of_the_cpu(case):
    _, bars, on_cpu, x, y = case
    assert all(part.device.type == GPU for part in bars(x))
    mean, aleatoric, epistemic = moments(bars, x)
    expected = moments(on_cpu, x)
    assert (mean - expected[0]).abs().max() < 0.03
    assert 0.95 < aleatoric.mean() / expected[1].mean() < 1.05
    assert 0.7 < epistemic.mean() / expected[2].mean() < 1.4
    assert 0.86 < coverage(bars, x, y.to(GPU)) < 0.97  # A mass on the bound adds to it.


def test_it_is_kept_moved_and_served(case):
    model, bars, on_cpu, x, _ = case
    expected = moments(bars, x)
    twins = ErrorBars.from_state_dict(model, bars.state_dict()), pickle.loads(pickle.dumps(bars))
    for twin in *twins, bars.to("cpu"):
        torch.testing.assert_close(moments(twin, x), expected, rtol=1e-2, atol=1e-3)
    torch.testing.assert_close(moments(on_cpu.to(GPU), x), moments(on_cpu, x), rtol=1e-2, atol=1e-3)
    with torch.no_grad():
        served = tuple(part.cpu() for part in bars.freeze()(x.to(GPU)))
        ends = bars.freeze([0.05, 0.95])(x.to(GPU))
    torch.testing.assert_close(served, expected, rtol=1e-2, atol=1e-3)
    interval = torch.stack(bars.predict_distribution(x).interval(0.9))
    torch.testing.assert_close(ends, interval, rtol=1e-2, atol=1e-3)


def test_draws_have_the_predicted_variance(case):
    _, bars, _, x, y = case
    prediction = bars.predict_distribution(x[:20])
    draws = bars.predictive_samples(x[:20], n_samples=2000, generator=torch.Generator(GPU))
    assert 0.9 < (draws.var(0) / prediction.variance).mean() < 1.1
    means = bars.functional_samples(x[:20], n_samples=2000)
    assert 0.85 < (means.var(0) / prediction.epistemic_variance).mean() < 1.15
    logs = prediction.transformed(torch.distributions.ExpTransform())
    close(logs.interval(0.8)[1], prediction.interval(0.8)[1].exp(), 1e-3)
    assert prediction.crps(y[:20].to(GPU)).mean() < 0.3


def test_what_follows_a_fit(case):
    _, bars, _, x, y = case
    levels = [row for row in check_calibration(bars, [(x, y)]).rows if row["group"] == "level"]
    assert 0.86 < next(row["coverage"] for row in levels if row["level"] == 0.9) < 0.97
    intervals = conformalize(bars, [(x[:500], y[:500])])
    lower, upper = (end.cpu() for end in intervals.interval(x[500:], 0.9))
    assert 0.84 < ((lower <= y[500:]) & (y[500:] <= upper)).float().mean() < 0.97
    tracker = intervals.online(0.9)
    tracker.interval(x[500:])
    tracker.update(x[500:], y[500:])
    assert 0.84 < tracker.coverage < 0.97
    assert bars.ood_p_value(x + 5).median() < 0.1 < bars.ood_p_value(x).median()
    before, after = (moments(own, x[:9])[2] for own in (bars, bars.condition(x[:9], y[:9])))
    assert after.mean() < before.mean()


def test_graphs():
    model, ring = GraphNetwork(), torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    graphs = [Data(torch.randn(4, 3), ring) for _ in range(900)]
    means = model(next(iter(DataLoader(graphs, 900)))).detach()
    for graph, mean in zip(graphs, means):
        graph.y = mean + 0.3 * torch.randn(1)
    train, valid, new = (DataLoader(graphs[start::3], 100) for start in range(3))
    prediction = add_error_bars(on_gpu(model), train, valid).predict_distribution(new)
    close(prediction.mean.cpu(), means[2::3], 1e-2)
    assert 0.07 < prediction.aleatoric_variance.mean() < 0.11


def test_overlap_is_found_across_batches_of_other_sizes():
    model, x = images(), torch.randn(300, 1, 6, 6)
    y = model(x).detach() + 0.3 * torch.randn(300, 2, 6, 6)
    valid = list(zip(x[150:].split(7), y[150:].split(7)))
    with pytest.warns(DataWarning, match="50 of the 150 validation rows are training rows"):
        add_error_bars(on_gpu(model), [(x[:200], y[:200])], valid)


def test_autocast_does_not_change_a_fit():
    x = torch.randn(600, 3)
    y = x[:, :1].sin() + 0.3 * torch.randn(600, 1)
    model = on_gpu(trained(mlp(3), x[:400], y[:400]))
    loaders = [(x[:400], y[:400])], [(x[400:], y[400:])]
    with torch.autocast(GPU):
        found = moments(add_error_bars(model, *loaders), x)
    close(found, moments(add_error_bars(model, *loaders), x), 1e-2)


def test_training_and_the_comparison():
    model, x, y = problem(2, rows=300)
    fits = [train_by_evidence(own, [(x, y)], max_rounds=3) for own in (on_gpu(model), model)]
    close(moments(fits[0], x), moments(fits[1], x), 1e-2)
    regressor = HeteroscedasticLaplaceRegressor(on_gpu(model[:2]), model[2].to(GPU))
    assert 0.85 < coverage(regressor.fit([(x, y)]), x, y.to(GPU)) < 0.95
    table = compare_structures(on_gpu(model), [(x, y)], [(x, y)]).to_dataframe()
    assert table.select_dtypes("number").notna().any().all()


def test_botorch_gets_gradients():
    model, x, y = problem(rows=50)
    gradients = []
    for own in on_gpu(model), model:
        la = Laplace(own, NAME)
        la.fit([(x, y)])
        points = x[:4].to(la.mean.device, copy=True).requires_grad_()
        HeteroscedasticLaplaceModel(la).posterior(points).variance.sum().backward()
        gradients.append(points.grad.cpu())
    close(*gradients, 1e-6)
