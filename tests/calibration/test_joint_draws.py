"""The rows of one draw share their epistemic error."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Lambda, close, every, fitted, mlp, problem, trained
from laplace import Laplace
from torch import nn

from laplace_hetero import StudentTLikelihood, add_error_bars
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


def assert_covariance(draws, expected, tolerance=0.05):
    std = expected.diagonal().sqrt()
    found = draws.flatten(1).T.cov()
    assert ((found - expected) / (std * std[:, None])).abs().max() < tolerance


def covers(draws, total):
    return 10 <= int((draws.flatten(1).sum(1) < total).sum()) < 190


def rough_bars(members=1, **options):
    x = torch.randn(300, 2)
    y = torch.cat([(2 * x).sin().sum(1, True), (2 * x[:, :1]).sin()], 1) + 0.1 * torch.randn(300, 1)
    models = [trained(mlp(2, 2, 6), x[:150], y[:150], 60) for _ in range(members)]
    return add_error_bars(models, [(x[:150], y[:150])], [(x[150:], y[150:])], **options)


@every
@pytest.mark.parametrize("at_once", [5, 20_000], ids=["in the weights", "by a root"])
def test_a_laplace_predictions_draws_have_the_joint_covariance(subset, structure, at_once):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure)
    x = x[:3] if at_once > 5 else x[:3].repeat(4000, 1)
    _, noise, covariance = la(x[:3], joint=True)
    draws = la.predict_distribution(x).sample((20_000 if at_once > 5 else 300,))
    if at_once > 5:
        assert_covariance(draws, covariance + noise.diag())
    else:  # The copies' noise averages out.
        assert_covariance(
            draws.unflatten(1, (4000, 3)).mean(1), covariance + noise.diag() / 4000, 0.3
        )


@pytest.mark.parametrize("method", ["linearized", "exact", "sampling"])
@pytest.mark.parametrize("likelihood", ["heteroscedastic_regression", StudentTLikelihood(4)])
def test_copies_of_a_row_share_their_epistemic_variance(method, likelihood):
    model, x, y = problem(rows=40)
    la = Laplace(model, likelihood, "last_layer", "full", prior_precision=10.0)
    la.fit([(x, y)])
    p = la.predict_distribution(x[:1].expand(40, -1), method, 300)
    for joint, shared in (True, p.epistemic_variance[0]), (False, 0):
        draws = p.sample((1500 if method == "exact" else 6000,), joint=joint)
        close(draws.mean(1).var(0), shared + (p.variance[0] - shared) / 40, 0.15)
        lower, upper = p.interval(0.9)
        assert ((lower < draws) & (draws < upper)).double().mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_all_forms_of_the_error_bars_covariance_agree(members, subset):
    bars, x = (
        rough_bars(members, subset_of_weights=subset),
        torch.randn(1, 2) + torch.randn(4, 2) / 5,
    )
    assert bars.networks.noise.noise_share.min() < 0.8
    joint = bars(x, joint=True)[2]
    close(joint.diagonal(), bars(x, diagonal_output=True)[2].flatten(), 1e-4)
    close(joint.view(4, 2, 4, 2).diagonal(0, 0, 2).permute(2, 0, 1), bars(x)[2], 1e-3)
    root = bars.networks.over([x], "whitened", False)[2].flatten(0, 1)
    close(root @ root.T, joint, 1e-3)
    assert_covariance(bars.functional_samples(x, n_samples=20_000), joint)
    p = bars.predict_distribution(x)
    assert_covariance(p.sample((40_000,))[:, 0], p.covariance_matrix[0], 0.08)


def test_the_joint_covariance_over_positions_is_that_of_the_draws():
    model, x = nn.Conv1d(1, 2, 1), torch.randn(200, 1, 6)
    y = model(x).detach() + (2 * x).sin().mean(2, True) + 0.3 * x.square()
    bars = add_error_bars(model, [(x[:100], y[:100])], [(x[100:], y[100:])], noise_variance=0)
    draws = bars.functional_samples(x[:3], n_samples=20_000)
    assert_covariance(draws, bars(x[:3], joint=True)[2], 0.15)


@pytest.mark.parametrize("draws", [3, 100])
def test_one_input_has_one_value_in_a_draw_of_the_function(draws):
    model, x, y = problem(2)
    for predictor, row in (fitted(model, x, y, "all"), x[:1]), (rough_bars(), torch.randn(1, 2)):
        first, second = predictor.functional_samples(row.repeat(2, 1), n_samples=draws).unbind(1)
        assert (first - second).abs().max() < 1e-3 * first.std()
        apart = predictor.functional_samples(row.repeat(2, 1), n_samples=100, joint=False)
        assert apart.diff(dim=1).std(0).min() > apart.std(0).min()


def test_a_total_over_a_region_is_covered_over_many_fits():
    covered = {True: [], False: []}
    for _ in range(12):
        x, slopes = torch.randn(200, 3), torch.randn(3, 1)
        y, model = x @ slopes + torch.randn(200, 1), nn.Linear(3, 1, bias=True)
        solution = torch.linalg.lstsq(nn.functional.pad(x[:120], (0, 1), value=1), y[:120]).solution
        model.load_state_dict({"weight": solution[:3].T, "bias": solution[3]})
        bars = add_error_bars(model, [(x[:120], y[:120])], [(x[120:], y[120:])])
        for centre in torch.cat([torch.eye(3), -torch.eye(3)]):
            new = 1.5 * centre + 0.5 * torch.randn(600, 3)
            total = (new @ slopes + torch.randn(600, 1)).sum()
            for joint, own in covered.items():
                own.append(covers(bars.predictive_samples(new, n_samples=199, joint=joint), total))
    assert 0.8 < sum(covered[True]) / 72 < 0.99 and sum(covered[False]) / 72 < 0.6


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_the_estimators_total_has_the_variance_of_least_squares():
    x, new = torch.randn(400, 2), 0.3 * torch.randn(1000, 2) + torch.tensor([1.0, 0.0])
    y = torch.cat([x[:, :1] + torch.randn(400, 1), torch.ones(400, 1)], 1)
    options = {"architectures": [(4,)], "extra_members": True, "max_rounds": 8, "random_state": 0}
    estimator = HeteroscedasticMLPRegressor(**options).fit(x, y)
    p = estimator.predict_distribution(new)
    for own in p, pickle.loads(pickle.dumps(p)), estimator.predict_members(new)[-1]:
        draws = own.sample((500,))
        assert 0.6 < draws[..., 0].sum(1).var() / (1000 + 1000**2 * 2 / 400) < 2.5
        assert (draws[..., 1] - 1).abs().max() < 1e-9


def small_estimator():
    return HeteroscedasticMLPRegressor([(4,)], extra_members=True, max_rounds=4, random_state=0)


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_the_estimators_average_is_as_exact_as_that_of_all_its_labels():
    distances = []
    for _ in range(6):
        x, y = torch.randn(400, 1), torch.randn(400)
        distances.append(small_estimator().fit(x, y).predict(x).mean() - float(y.mean()))
    # The held-out rows' average is about 0.09 from it.
    assert np.square(distances).mean() ** 0.5 < 0.035


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_a_total_includes_the_error_in_the_chance_of_a_zero():
    ratios = []
    for _ in range(3):
        y = (torch.rand(400) < 0.5) * (10 + 0.3 * torch.randn(400))
        p = small_estimator().fit(torch.randn(400, 1), y).predict_distribution(torch.randn(2000, 1))
        # The share of zeros is known from 400 rows, and varies by chance among the 2,000.
        ratios.append(p.sample((300,)).mean(1).var() / (25 / 400 + 25 / 2000))
    assert min(ratios) > 0.7 and max(ratios) < 3


def test_draws_of_the_mean_keep_to_the_bounds_and_to_its_moments():
    x = torch.randn(600, 1)
    y = (2 * x + 0.3 * torch.randn(600, 1)).clamp(min=0)
    model = trained(mlp(), x[:300], y[:300], 100)
    bars = add_error_bars(model, [(x[:300], y[:300])], [(x[300:], y[300:])], bounds=(0, None))
    p = bars.predict_distribution(x[:100])
    for joint in True, False:
        draws = bars.functional_samples(x[:100], n_samples=10_000, joint=joint)
        assert draws.min() >= 0
        assert ((draws.mean(0) - p.mean) / p.epistemic_variance.sqrt()).abs().max() < 0.05
        assert (draws.var(0) / p.epistemic_variance).median() == pytest.approx(1, abs=0.05)


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_only_rows_of_the_same_new_category_share_its_error():
    shop, size = torch.randint(6, (400,)), torch.randn(400)
    table = pd.DataFrame({"shop": [f"shop {number}" for number in shop], "size": size})
    estimator = small_estimator().fit(table, shop + 2 * size + 0.1 * torch.randn(400))
    shops = ["north", "north", "south", "shop 1", "shop 1"]
    rows = pd.DataFrame({"shop": shops, "size": [0.0, 0.1, 0.0, np.nan, np.nan]})
    correlation = estimator.predict_distribution(rows).sample((4000,)).squeeze(2).T.corrcoef()
    assert correlation[0, 1] > 0.9
    assert correlation[0, 2].abs() < 0.1 and correlation[3, 4].abs() < 0.1


@pytest.mark.parametrize("width", [3, 40], ids=["keeps the inputs", "keeps the features"])
def test_draws_outlive_a_loader_that_is_used_up_and_refills_its_tensor(width):
    model, x = (
        nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1)),
        torch.randn(90, width),
    )
    y = model(x).detach() + torch.randn(90, 1)
    bars = add_error_bars(model, None, [(x, y)], subset_of_weights="last_layer")
    buffer = torch.empty(30, width)
    streamed = bars.predict_distribution(buffer.copy_(part) for part in x.split(30))
    buffer.zero_()
    first, second = (
        p.sample((20,), torch.Generator().manual_seed(0))
        for p in (streamed, bars.predict_distribution(x))
    )
    close(first, second, 1e-2)


def test_a_pickled_prediction_shares_its_error_but_holds_no_input():
    bars, x = rough_bars(), 0.3 * torch.randn(200, 2) + 1
    p = bars.predict_distribution(x)
    stored = pickle.dumps(p)
    assert x[0].numpy().tobytes() not in stored and b"Linear" not in stored
    before, after = (own.sample((3000,)).sum(1).std(0) for own in (p, pickle.loads(stored)))
    close(after, before, 0.25)


def test_an_earlier_draw_does_not_change_the_gradients():
    bars, x, found = rough_bars(enable_backprop=True), torch.randn(3, 2).requires_grad_(), []
    for earlier in 0, 1:
        p = bars.predict_distribution(x)
        p.sample((earlier,))
        found += torch.autograd.grad(p.rsample((2,), torch.Generator().manual_seed(0)).sum(), x)
    close(*found)


def test_joint_draws_have_gradients_in_the_inputs():
    bars, x = rough_bars(enable_backprop=True).to(torch.float64), torch.randn(3, 2).double()

    def draws(x):
        return bars.functional_samples(x, n_samples=2, generator=torch.Generator().manual_seed(0))

    assert torch.autograd.gradcheck(draws, x.requires_grad_(), atol=1e-4)
    (gradient,) = torch.autograd.grad(bars.predictive_samples(x).sum(), x)
    assert gradient.isfinite().all() and gradient.any()


def test_draws_do_not_depend_on_very_small_units():
    x = torch.randn(500, 2)
    y = x[:, :1].sin() + 0.2 * torch.randn(500, 1)
    body, spreads = trained(mlp(2), x[:200], y[:200]), []
    for unit in 1.0, 2.0**-43:
        model = nn.Sequential(body, Lambda(lambda output, unit=unit: unit * output))
        bars = add_error_bars(model, [(x[:200], unit * y[:200])], [(x[200:], unit * y[200:])])
        draws = (
            bars.functional_samples(x, n_samples=1000),
            bars.predictive_samples(x, n_samples=1000),
        )
        spreads.append([float((own / unit).sum(1).std()) for own in draws])
    assert spreads[1] == pytest.approx(spreads[0], rel=0.15)
