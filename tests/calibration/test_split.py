"""The split of the variance, against labels whose noise is known."""

from copy import deepcopy

import numpy as np
import pytest
import reference
import torch
from botorch.test_functions import Hartmann
from helpers import close, coverage, mlp, trained
from torch import nn
from torch_geometric.data import Batch as Graphs
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv, global_mean_pool

from laplace_hetero import Batch, ErrorBars, add_error_bars
from laplace_hetero._math.gaussian_process import fit_process
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


def averages(predictor, x):
    p = predictor.predict_distribution(x)
    return p.aleatoric_variance.mean(0), p.epistemic_variance.mean(0)


def bars_of(model, x, y, rows, valid=200, steps=300, **options):
    trained(model, x[:rows], y[:rows], steps)
    held = slice(rows, rows + valid)
    return add_error_bars(model, [(x[:rows], y[:rows])], [(x[held], y[held])], **options)


def waves(rows, noise):
    x = 3 * torch.rand(rows, 3) - 1.5
    signal = (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:]
    return x, signal + torch.as_tensor(noise) * torch.randn(rows, np.size(noise))


def test_the_gaussian_process_is_the_references():
    features = torch.randn(60, 12).double()
    y = features @ torch.randn(12, 2).double() + torch.tensor([0.3, 1.0]) * torch.randn(60, 2)
    found = fit_process(features @ features.T, y)
    each = [reference.gaussian_process((features @ features.T).numpy(), own.numpy()) for own in y.T]
    variance, squares, density = (torch.tensor(np.stack(part, -1)) for part in zip(*each))
    close((found.variance, found.squares), (variance, squares), 0.05)
    # The package takes the noise from a grid, which moves a label in the tail the most.
    assert (found.log_density - np.log(2 * np.pi) / 2 - density.log()).abs().max() < 0.1


def wave(x):
    return (2 * x[:, :1]).sin() + 0.5 * x[:, 1:2] * x[:, 2:3]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("factor", [4, 10])
def test_a_few_far_validation_rows_leave_the_split_of_ordinary_rows(factor, seed):
    torch.manual_seed(seed)
    x = 4 * torch.rand(1900, 3) - 2
    x[600:603] *= factor
    bars = bars_of(mlp(3, width=24), x, wave(x) + 0.3 * torch.randn(1900, 1), 600, 300)
    assert 0.06 < averages(bars, x[900:])[0] < 0.12


@pytest.mark.parametrize("seed", range(2))
def test_closed_days_do_not_hide_the_noise_of_open_ones(seed):
    torch.manual_seed(seed)
    is_open = torch.rand(4000, 1) < 0.25
    x = torch.cat([4 * torch.rand(4000, 3) - 2, is_open], 1)
    y = is_open * (5 + wave(x) + 0.3 * torch.randn(4000, 1))
    bars = bars_of(mlp(4), x, y, 1500, 900, steps=400)
    assert 0.05 < averages(bars, x[2400:][is_open[2400:, 0]])[0] < 0.14


@pytest.mark.parametrize("rows", [100, 300, 1000])
def test_the_error_on_a_function_without_noise_is_mostly_epistemic(rows):
    u = torch.rand(rows + 1200, 6)
    x, y = 3.46 * (u - 0.5), -Hartmann(6).evaluate_true(u.double()).float()[:, None] / 0.4
    bars = bars_of(mlp(6, width=32), x, y, rows)
    noise, epistemic = averages(bars, x[-1000:])
    assert noise < 0.4 * (noise + epistemic) and 0.83 < coverage(bars, x[-1000:], y[-1000:]) < 0.96


def test_what_a_line_cannot_fit_is_no_noise():
    x, y = waves(900, 0.2)
    noise, epistemic = averages(bars_of(nn.Linear(3, 1), x, y, 600, 300), x)
    assert 0.5 < noise / 0.2**2 < 3 and epistemic > 0.5


def test_each_target_has_its_own_split_also_with_gaps():
    x, y = waves(800, [0.0, 0.4])
    model, known = trained(mlp(3, 2), x[:500], y[:500]), torch.rand(800, 2) < 0.8
    loaders = ([Batch(x[rows], y[rows], known[rows])] for rows in (slice(500), slice(500, 800)))
    noise, epistemic = averages(add_error_bars(model, *loaders), x)
    assert noise[0] < 0.5 * epistemic[0] and 0.75 < noise[1] / 0.4**2 < 1.3


def test_the_epistemic_variance_does_not_depend_on_the_number_of_validation_rows():
    x = torch.randn(2200, 100)
    y = x[:, :1].sin() + 0.5 * x[:, 1:2] + 0.5 * torch.randn(2200, 1)
    model = trained(mlp(100), x[:800], y[:800], 15)
    few, many = (
        averages(add_error_bars(model, [(x[:800], y[:800])], [(x[800:n], y[800:n])]), x[1200:])[1]
        for n in (850, 1200)
    )
    assert 0.6 < few / many < 1.6


def test_networks_that_agree_are_no_more_certain_than_one():
    x, y = waves(700, 0.3)
    model, loaders = trained(mlp(3), x[:500], y[:500]), ([(x[:500], y[:500])], [(x[500:], y[500:])])
    twins = [model, *(trained(deepcopy(model), x[:500], y[:500], steps) for steps in (30, 60, 90))]
    one, several = (averages(add_error_bars(own, *loaders), 2 * x)[1] for own in (model, twins))
    assert 0.6 < several / one < 1.5


def test_a_calibration_does_not_end_where_a_variance_underflows():
    torch.manual_seed(2)  # With these rows, one step of the line search is far too long.
    x = torch.cat([torch.randn(rows, 2) + 0 * torch.randn(rows, 1) for rows in (400, 200)])
    y, new = x[:, :1].sin() + 0.5 * x[:, 1:], torch.randn(500, 2)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2, weight_decay=1e-4)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[:400]), y[:400]).backward()
        optimizer.step()
    bars = add_error_bars(model, [(x[:400], y[:400])], [(x[400:], y[400:])])
    p = bars.predict_distribution(new)
    errors = p.mean - new[:, :1].sin() - 0.5 * new[:, 1:]
    assert 0.5 < p.variance.mean() / errors.square().mean() < 2


def test_a_convolutional_surrogate_of_a_solver_has_little_noise():
    x = torch.randn(400, 1, 24)
    y = x
    for _ in range(3):  # Steps of a diffusion with a reaction.
        y = y + 0.25 * (y.roll(1, -1) - 2 * y + y.roll(-1, -1)) + 0.3 * y.sin()
    layers = [
        nn.Conv1d(a, b, 3, padding=1, padding_mode="circular") for a, b in [(1, 8), (8, 8), (8, 1)]
    ]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    noise, epistemic = averages(bars_of(model, x, y, 200, 100), x[300:])
    assert noise.mean() < 0.3 * (noise + epistemic).mean()


@pytest.mark.parametrize("bounds", [None, (-9, 9)])
@pytest.mark.parametrize("noise", [[0.0, 0.3], [0.5, 0.5]])
def test_a_known_noise_is_the_average_aleatoric_variance(noise, bounds):
    x, y = waves(1800, noise)
    known = torch.tensor(noise) ** 2
    bars = bars_of(mlp(3, 2), x, y, 500, 300, 150, noise_variance=known, bounds=bounds)
    loaded = ErrorBars.from_state_dict(bars.fitted_model.network.module, bars.state_dict())
    torch.testing.assert_close(averages(loaded, x[800:])[0], known, rtol=0.1, atol=1e-6)
    close(bars.freeze()(x), bars(x, diagonal_output=True), 1e-3)
    lower, upper = bars.predict_distribution(x[800:]).interval(0.9)
    assert 0.86 < ((lower < y[800:]) & (y[800:] < upper))[:, 1].float().mean() < 0.94


@pytest.mark.parametrize(
    ("given", "message"),
    [(-1, "at least 0"), ([1, 1], "each of the 1"), ("low", "at least 0"), (0.1, "not a standard")],
)
def test_an_impossible_noise_is_refused(given, message):
    model, x = nn.Linear(1, 1), torch.randn(200, 1)
    y = model(x).detach() + 0.1 * torch.randn(200, 1)
    with pytest.raises(ValueError, match=message):
        add_error_bars(model, None, [(x, y)], noise_variance=given)


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
@pytest.mark.parametrize("noise", [0.0, 0.4])
def test_the_estimators_split_means_the_same(noise):
    x, y = waves(500, noise)
    options = {"architectures": [(8,)], "extra_members": True, "max_rounds": 10, "random_state": 0}
    aleatoric, epistemic = averages(
        HeteroscedasticMLPRegressor(**options).fit(x, y), waves(999, 0)[0]
    )
    if noise:
        assert 0.75 < aleatoric / noise**2 < 1.3
    else:
        assert aleatoric < 0.5 * epistemic


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GraphConv(3, 32), GraphConv(32, 8)
        self.last = nn.Linear(8, 1)

    def forward(self, graphs):
        h = self.first(graphs.x, graphs.edge_index).relu()
        h = self.second(h, graphs.edge_index).relu()
        return self.last(global_mean_pool(h, graphs.batch))


def rings(count):
    """Return a batch of graphs, whose labels are their nodes' average signal with some noise."""
    listed = []
    for size in torch.randint(3, 7, (count,)).tolist():
        (x, signal), nodes = waves(size, 0.0), torch.arange(size)
        listed.append(Data(x=x, edge_index=torch.stack([nodes, nodes.roll(1)]), y=signal.mean()))
    graphs = Graphs.from_data_list(listed)
    return graphs, graphs.pop("y").unsqueeze(1) + 0.05 * torch.randn(count, 1)


def test_a_few_new_graphs_remove_little_of_a_deep_networks_error():
    train, valid, further, new = map(rings, (400, 200, 50, 1500))
    bars = add_error_bars(trained(GraphNetwork(), *train, 150), [train], [valid])
    later = bars.condition(*further)
    assert bars.subset_of_weights == "last_layer" and bars.fitted_model.scale > 3
    assert 0.75 < averages(later, new[0])[1] / averages(bars, new[0])[1] < 1
    assert coverage(later, *new) > coverage(bars, *new) - 0.015
