"""The estimator's distribution, on tables whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from laplace_hetero import conformalize
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

pytestmark = [
    pytest.mark.filterwarnings("ignore:The evidence had not settled"),
    pytest.mark.filterwarnings("error:.* label"),
]


def fit(X, y, **options):
    defaults = {"architectures": [(4,)], "extra_members": True, "max_rounds": 10, "random_state": 0}
    return HeteroscedasticMLPRegressor(**defaults | options).fit(X, y)


@pytest.mark.parametrize("spread", [10.0, 0.0], ids=["noisy", "fixed"])
def test_a_flagged_group_that_costs_far_more_is_predicted(spread):
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(size=(400, 3)), np.arange(400) < 12])
    y = np.where(
        X[:, 3], 5100 + spread * random.normal(size=400), 100 + 10 * random.normal(size=400)
    )
    estimator = fit(X, y)
    mean, (lower, upper) = estimator.predict(X), estimator.predict_interval(X)
    assert mean[:12] == pytest.approx(5100, rel=0.1) and mean.sum() == pytest.approx(
        y.sum(), rel=0.05
    )
    assert (upper - lower)[12:].mean() == pytest.approx(33, rel=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_a_clipped_target_with_many_features_is_not_certain_without_cause(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(4200, 20))
    y = (X @ random.normal(0, 0.25, 20) + 0.5 * random.normal(size=4200)).clip(0)
    estimator = fit(X[:200], y[:200])
    certain = estimator.predict_interval(X[200:], 0.99)[1] == 0
    assert (y[200:][certain] > 0).sum() <= 0.01 * certain.sum() + 2
    assert (y[200:] > estimator.predict_quantiles(X[200:], 0.95)).mean() < 0.1


@pytest.mark.parametrize(("closed", "noise"), [(10, 20.0), (10, 1.0), (25, 20.0)])
def test_a_few_last_days_without_sales_do_not_decide_the_future(closed, noise):
    X = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=430)})
    y = 200 + noise * np.random.default_rng(0).normal(size=365)
    y[-closed:] = 0
    lower, upper = fit(X[:365], y).predict_interval(X[365:], 0.99)
    assert lower[0] == 0 and upper[closed // 2 :].min() > 150


def test_a_smooth_chance_of_zero_comes_with_its_error():
    grid, means, stds = np.column_stack([np.linspace(-2, 2, 41), np.zeros(41)]), [], []
    for seed in range(4):
        random = np.random.default_rng(seed)
        X = random.normal(size=(400, 2))
        y = (random.random(400) < special.expit(1.5 * X[:, 0])) * random.normal(100, 5, 400)
        prediction = fit(X, y, max_rounds=2).predict_distribution(grid)
        means.append(prediction.mean[:, 0].numpy())
        stds.append(prediction.epistemic_variance.mean().sqrt())
    error = np.sqrt(np.mean((means - 100 * special.expit(1.5 * grid[:, 0])) ** 2))
    assert error < 6 and np.abs(np.diff(means)).max() < 8
    assert 0.5 < np.mean(stds) / error < 2


def test_zero_is_a_floor_only_where_the_data_show_it():
    random = np.random.default_rng(0)
    x, noise = random.uniform(0, 10, (300, 1)), random.normal(size=300)
    line = fit(x, 3 + 2 * x[:, 0] + noise)
    lower, upper = line.predict_interval([[-5.0]])
    assert line.support_[0, 0] == -np.inf and lower[0] < -7 < upper[0]
    for y in random.exponential(size=300), np.exp(x[:, 0] / 3 + noise / 2):
        assert fit(x, y, max_rounds=2).support_.tolist() == [[0, np.inf]]
        assert fit(x, -y, max_rounds=2).support_.tolist() == [[-np.inf, 0]]


def test_two_modes():
    random = np.random.default_rng(0)
    X = random.normal(size=(4800, 3))
    errors = random.choice([-1, 1], 4800) + 0.25 * random.normal(size=4800)
    y = np.sin(X[:, 0]) + errors
    prediction = fit(X[:800], y[:800], max_rounds=20).predict_distribution(X[800:])
    truth = np.log(stats.norm(1, 0.25).pdf(np.abs(errors[800:])) / 2).mean()
    assert truth - prediction.log_prob(y[800:]).mean() < 0.2
    assert ((prediction.cdf(y[800:]) - 0.5).abs() < 0.25).double().mean() == pytest.approx(
        0.5, abs=0.06
    )


@pytest.mark.parametrize(("seed", "skew"), [(0, 0.8), (1, 0.4), (2, 0.0)])
def test_each_side_is_calibrated_whatever_skew_was_fitted(seed, skew):
    """The last fit sees symmetric errors, and the calibration rows skewed ones."""
    random = np.random.default_rng(seed)
    X, noise = random.normal(size=(11_500, 4)), random.normal(size=11_500)
    y = np.exp(12 + 0.2 * X[:, 0] + (skew or 0.8) * noise)
    seen = y[:500] if skew else y.mean() + y.std() * noise[:500]
    conformal = conformalize(fit(X[:500], seen, max_rounds=3), [(X[500:1500], y[500:1500])])
    lower, upper = (end[:, 0].numpy() for end in conformal.interval(X[1500:]))
    assert [(y[1500:] < lower).mean(), (y[1500:] > upper).mean()] == pytest.approx(
        [0.05] * 2, abs=0.016
    )


def test_an_exact_value_of_one_target_is_none_of_another():
    random = np.random.default_rng(0)
    X, (a, b) = random.normal(size=(1000, 2)), random.normal(size=(2, 1000))
    y = np.column_stack([(a > 0) * (5 + a), (3 * b).round()])
    prediction = fit(X, y, max_rounds=2).predict_distribution(X)
    at_zero = prediction.log_prob(np.zeros(2)).exp().mean(0).tolist()
    assert at_zero == pytest.approx([0.5, stats.norm(0, 3).pdf(0)], rel=0.25)


@pytest.mark.parametrize("rows", [400, 2000])
def test_the_variance_of_a_log_normal_target(rows):
    random, stds = np.random.default_rng(rows), []
    for _ in range(1 + 1200 // rows):  # With few rows, one fit's error varies by about 0.15.
        X = random.normal(size=(rows, 2))
        estimator = fit(X, np.exp(X[:, 0] + random.normal(size=rows)))
        stds.append(estimator.predict([[-1, 0], [0, 0], [1, 0]], return_std=True)[1])
    assert np.abs(np.log(stds / (2.16 * np.exp([-1, 0, 1])))).mean() < 0.4


def test_a_binary_target_has_the_error_of_its_chance():
    grid, errors, variances = np.linspace(-2, 2, 21)[:, None], [], []
    for seed in range(6):
        random = np.random.default_rng(seed)
        X = random.normal(size=(400, 1))
        y = random.random(400) < special.expit(2 * X[:, 0])
        prediction = fit(X, y).predict_distribution(grid)
        errors.append(prediction.mean.numpy() - special.expit(2 * grid))
        variances.append(prediction.epistemic_variance.mean())
    assert prediction.log_prob(1.0).exp().numpy() == pytest.approx(prediction.mean.numpy())
    assert 0.3 < np.mean(variances) / np.mean(np.square(errors)) < 3


def test_a_rating_with_a_pile_on_one_end_keeps_its_mean_and_variance():
    random = np.random.default_rng(0)
    X = random.normal(size=(3600, 2))
    y = (3.5 + X[:, 0] + 0.8 * random.normal(size=3600)).round().clip(1, 5)
    mean, std = fit(X[:600], y[:600]).predict(X[600:], return_std=True)
    assert abs((mean - y[600:]).mean()) < 0.07
    assert np.mean(std**2) == pytest.approx(np.mean((mean - y[600:]) ** 2), rel=0.25)


def test_one_large_network_on_few_rows_is_calibrated():
    covered = []
    for seed in range(3):
        random = np.random.default_rng(seed)
        X = random.normal(size=(3250, 8))
        y = np.sin(X[:, 0]) + 0.5 * X[:, 1] * X[:, 2] + 0.3 * random.normal(size=3250)
        estimator = HeteroscedasticMLPRegressor([(24, 24)], random_state=seed).fit(X[:250], y[:250])
        lower, upper = estimator.predict_interval(X[250:])
        covered.append(((lower <= y[250:]) & (y[250:] <= upper)).mean())
    assert 0.85 < np.mean(covered) < 0.95 and min(covered) > 0.82, covered


def test_the_variance_is_right_at_each_of_four_decades():
    random = np.random.default_rng(0)
    X = random.normal(size=(4600, 4))
    level = 10 ** (2 + 2 * np.tanh(X[:, 0] / 1.5))
    y = level * (1 + 0.1 * random.normal(size=4600))
    estimator = fit(X[:600], y[:600])
    mean, std = estimator.predict(X[600:], return_std=True)
    for rows in np.split(X[600:, 0].argsort(), 4):
        unit, errors = level[600:][rows], (y[600:] - mean)[rows]
        assert 0.5 < np.mean((std[rows] / unit) ** 2) / np.mean((errors / unit) ** 2) < 2.5


def test_a_far_row_of_a_logarithm_gets_no_variance_from_assumed_tails():
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 2))
    estimator = fit(X, np.exp(2 * X[:, 0] + 0.2 * random.normal(size=500)))
    prediction = estimator.predict_distribution([[-3.0, 5.0]])
    low, median, high = (float(prediction.icdf(level)) for level in (0.16, 0.5, 0.84))
    spread = np.log((high - median) / (median - low))  # That of a shifted log-normal.
    log_normal = (high - median) / np.expm1(spread) * stats.lognorm(spread).std()
    assert float(prediction.stddev) == pytest.approx(log_normal, rel=0.5)
