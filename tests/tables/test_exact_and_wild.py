"""Exact values, constant targets, wild labels and counts, and what they leave unchanged."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close

from laplace_hetero import DataWarning, conformalize
from laplace_hetero._calibration.exact import exact_values
from laplace_hetero._tables.exact_values import with_true_zeros
from laplace_hetero._tables.narrow import NarrowTrainer
from laplace_hetero._tables.rows import Rows
from laplace_hetero._tables.wide import train_wide
from laplace_hetero._tables.wild import wild_targets
from laplace_hetero.estimator import HeteroscedasticMLPRegressor, crps_scorer

pytestmark = pytest.mark.filterwarnings("ignore:The evidence had not settled")


def fit(X, y, weight=None, rounds=1):
    options = {"extra_members": True, "max_rounds": rounds, "random_state": 0}
    return HeteroscedasticMLPRegressor([(4,)], **options).fit(X, y, weight)


def shops(rows, seed=0):
    """Return a table whose state "closed" means no sales, the sales, and the open rows."""
    random = np.random.default_rng(seed)
    state = random.choice(["closed", "open", "late"], rows, p=[0.15, 0.6, 0.25])
    X, is_open = pd.DataFrame({"x": random.normal(size=rows), "state": state}), state != "closed"
    return X, is_open * (100 + 2 * X.x.to_numpy() + 0.5 * random.normal(size=rows)), is_open


@pytest.fixture(scope="module")
def open_shops():
    X, y, is_open = shops(200)
    X, y = X[is_open].reset_index(drop=True), y[is_open]
    return X, y, fit(X, y).predict_interval(X)


def test_explained_zeros_are_points_and_the_other_rows_keep_their_noise():
    estimator, (X, y, is_open) = fit(*shops(500)[:2], rounds=20), shops(2000, seed=1)
    mean, std = estimator.predict(X, return_std=True)
    lower, upper = estimator.predict_interval(X)
    assert abs((mean - y)[is_open].mean()) < 0.1 and (mean - y)[is_open].std() < 0.55
    assert (upper - lower)[is_open].mean() == pytest.approx(1.64, rel=0.15)
    assert not np.any([mean[~is_open], lower[~is_open], upper[~is_open]])
    assert std[~is_open].max() < 1e-4
    prediction = pickle.loads(pickle.dumps(estimator.predict_distribution(X)))
    assert prediction.log_prob(y).isfinite().all()
    assert not prediction.sample((5,))[:, ~is_open].any()
    assert -crps_scorer(estimator, X, y) == pytest.approx(0.85 * 0.5 / np.pi**0.5, rel=0.1)
    lower, upper = (end[:, 0].numpy() for end in conformalize(estimator, [(X, y)]).interval(X))
    assert ((lower <= y) & (y <= upper))[is_open].mean() == pytest.approx(0.9, abs=0.01)
    assert 20 < estimator.predict(X[:1].assign(state="unheard of"))[0] < 90


def test_exact_rows_leave_the_others_as_if_alone(open_shops):
    X, _, expected = open_shops
    close(fit(*shops(200)[:2]).predict_interval(X), expected)


def test_a_constant_target_leaves_the_others_as_if_alone(open_shops):
    X, y, _ = open_shops
    both = np.stack([y, X.x**2], 1)
    three = fit(X, np.column_stack([both, 0 * y])).predict_interval(X)
    close([end[:, :2] for end in three], fit(X, both).predict_interval(X))
    assert np.abs(three)[..., 2].max() < 1e-12


@pytest.mark.parametrize(("label", "state"), [(-9999, "closed"), (140, "open")])
def test_one_wild_label_changes_nothing_and_its_row_is_named(open_shops, label, state):
    X, y, _ = shops(200)
    X.loc[777], y = (0.0, state), np.append(y, label)
    with pytest.warns(DataWarning, match=f": {label} in row 777. They are left out"):
        estimator = fit(X, pd.Series(y, X.index))
    close(estimator.predict_interval(open_shops[0]), open_shops[2])


def test_a_weight_equals_repeats_in_any_order():
    X, y, _ = shops(200)
    random = np.random.default_rng(0)
    weight = random.integers(1, 4, 200)
    rows = random.permutation(np.repeat(np.arange(200), weight))
    close(fit(X.iloc[rows], y[rows]).predict_interval(X), fit(X, y, weight).predict_interval(X))


def test_heavy_tails_are_not_wild_but_a_code_among_few_values_is():
    random, ones = np.random.default_rng(0), np.ones((400, 1))
    tails = [*random.lognormal(0, 1.5, (50, 400)), *random.standard_t(3, (50, 400))]
    assert not any(len(wild_targets(ones, y)[0]) for y in tails)
    for kinds in 1, 2:
        y = np.append(np.arange(399) % kinds, -9999.0)
        assert wild_targets(ones, y)[0].tolist() == [399]


def test_which_values_count_as_exact():
    random = np.random.default_rng(0)
    a, b, e = random.normal(size=(3, 500))
    for expected, y in (
        ([0.25], np.where(a > 1, 0.25, e)),
        ([-999], np.where(a > 1.8, -999, e)),
        ([0, 50], np.select([b > 0.8, b < -1], [0, 50], 100 + e)),
        ([0], (a + e).clip(0)),
        ([], random.poisson(3, 500)),
        ([], (a + e).round()),
        ([], np.where(a > 1.7, 0.0, e)),  # A round number that is a little more common.
    ):
        assert exact_values(torch.tensor(1.0 * y)[:, None]).flatten().tolist() == expected


def test_means_of_counts_add_up_also_where_the_rate_is_small():
    random = np.random.default_rng(0)
    X = random.normal(size=(4000, 3))
    rate = np.exp(X[:, 0] - 1)
    estimator = fit(X[:2000], random.poisson(rate[:2000]), rounds=8)
    prediction, rate = estimator.predict_distribution(X[2000:]), rate[2000:]
    mean, small = prediction.mean[:, 0].numpy(), rate < 0.15
    assert mean.sum() == pytest.approx(rate.sum(), rel=0.05)
    assert mean[small].sum() == pytest.approx(rate[small].sum(), rel=0.3)
    assert float(prediction.sample((200,)).mean()) == pytest.approx(mean.mean(), rel=0.02)


def test_skewed_prices_that_the_inputs_hardly_explain_are_missed_evenly():
    random = np.random.default_rng(5)
    X = random.normal(size=(7000, 4))
    y = np.exp(12 + 0.2 * X[:, 0] + 0.2 * X[:, 1] + 0.8 * random.normal(size=7000))
    conformal = conformalize(fit(X[:500], y[:500], rounds=8), [(X[500:2500], y[500:2500])])
    lower, upper = (end[:, 0].numpy() for end in conformal.interval(X[2500:]))
    assert [(y[2500:] < lower).mean(), (y[2500:] > upper).mean()] == pytest.approx(
        [0.05, 0.05], abs=0.015
    )


def test_one_network_with_more_weights_than_rows_is_calibrated_on_more_folds():
    ones = torch.ones(250, 1).double()
    rows = Rows(torch.randn(250, 8), torch.randn(250, 1).double(), ones)
    for widths, alone, folds in ((100,), True, [1, 2, 3]), ((100,), False, []), ((4,), True, []):
        assert list(NarrowTrainer(rows, [widths], "auto", 1, alone).spare_folds) == folds


@torch.no_grad()
@pytest.mark.parametrize("gaps", [False, True])
def test_the_roots_of_many_targets_are_those_of_the_laplace_object(gaps):
    x, y = torch.randn(64, 2), torch.randn(64, 5).double()
    weight = (torch.rand_like(y) > 0.2 * gaps).double()
    wide = train_wide(Rows(x, y, weight), 2, 1, 0, False).kind
    features = wide.stack.features(wide.ramps(x.double()))
    close(wide(x.double()).laplace[0], wide.members[0](features[0], diagonal_output=True)[2], 1e-6)


def test_zeros_up_to_rounding_are_zeros_but_a_wide_range_is_kept():
    X, y, is_open = shops(200)
    rounded = y + ~is_open * np.random.default_rng(0).normal(0, 1e-9, 200)
    close(fit(X, rounded).predict_interval(X), fit(X, y).predict_interval(X))
    decades = np.logspace(-12, 0, 50)[:, None]
    assert (with_true_zeros(decades) == decades).all()


def test_a_few_rows_that_share_a_value_make_no_exact_region():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(600, 1)), 1.0 * random.integers(50, size=600)
    y[:150], y[x[:, 0].argsort()[-4:]] = 7, 7
    lower, upper = fit(x, y).predict_interval(x)
    assert (upper - lower).min() > 20
