"""The estimator on tables and targets as they come."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close
from reference import integrated_walk_variance
from scipy import sparse
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import r2_score

from laplace_hetero import DataWarning, check_calibration, conformalize
from laplace_hetero._tables.rows import Rows
from laplace_hetero._tables.wide import train_wide
from laplace_hetero.estimator import HeteroscedasticMLPRegressor, crps_scorer

pytestmark = pytest.mark.filterwarnings("ignore:The evidence had not settled")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def fit(X, y, weight=None, **options):
    defaults = {"architectures": [(4,)], "extra_members": True, "max_rounds": 8, "random_state": 0}
    return HeteroscedasticMLPRegressor(**defaults | options).fit(X, y, weight)


def fit_briefly(*data):
    """For fits that must be equal, however far they have come."""
    return fit(*data, max_rounds=1)


def misses(bounds, y):
    lower, upper = (np.asarray(bound).reshape(y.shape) for bound in bounds)
    return np.array([(y < lower).mean(), (y > upper).mean()])


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def wave(random, rows):
    X = random.uniform(-2, 2, (rows, 2))
    return X, np.sin(X[:, 0]) + 0.2 * random.normal(size=rows)


@pytest.mark.filterwarnings("ignore:.*none of its categories")
def test_every_kind_of_column_counts_and_something_new_widens_the_band(random):
    n = 900
    town, flag, size, day, wait = random.integers([12, 2, 5, 28, 9], size=(n, 5)).T
    gap, grade = random.random(n) < 0.2, random.integers(3, size=n)
    X = pd.DataFrame(
        {
            "town": [f"town {number}" for number in town],
            "grade": pd.Categorical(np.array(["a", "b", None])[grade]),
            "flag": pd.array(flag > 0, "boolean"),
            "size": pd.Series(size, dtype="Int64").mask(gap),
            "day": pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(day, "D"),
            "wait": pd.to_timedelta(wait, "h"),
        }
    )
    mean = town % 3 + grade + flag + np.where(gap, -1, size / 3) + (day % 7 > 4) + wait / 5
    y = mean + 0.2 * random.normal(size=n)
    estimator, test = fit(X[:600], y[:600], max_rounds=20), X[600:]
    assert rmse(estimator.predict(test), mean[600:]) < 0.2
    known = estimator.predict_distribution(test)
    for changed in test.assign(town="elsewhere"), test.assign(wait=pd.NaT):
        new = estimator.predict_distribution(changed)
        assert (new.epistemic_variance > known.epistemic_variance).double().mean() > 0.95
        assert misses(new.interval(0.9), y[600:]).sum() < 0.12
    mixed = pd.concat([test[:2], test[2:3].assign(town="elsewhere"), test[3:5]])
    close(estimator.predict(mixed)[[0, 1, 3, 4]], estimator.predict(test)[[0, 1, 3, 4]])
    stored = pickle.dumps(estimator)
    assert len(stored) < 3e6
    close(pickle.loads(stored).predict(mixed, True), estimator.predict(mixed, True))
    for name, value in ("day", 3), ("size", "large"), ("size", np.inf):
        with pytest.raises(ValueError, match=name):
            estimator.predict(test.assign(**{name: value}))


def test_text_numbers_and_identifiers_are_named(random):
    X, y = wave(random, 120)
    clean = pd.DataFrame({"price": np.round(1000 * X[:, 0])})
    messy = pd.DataFrame({"price": clean.price.map("${:,.0f}".format), "key": map(hex, range(120))})
    with pytest.warns(UserWarning) as caught:
        estimator = fit_briefly(messy, y)
    assert [str(w.message)[:22] for w in caught if w.category is DataWarning] == [
        "Column 'key' has anoth",
    ]
    close(estimator.predict(messy), fit_briefly(clean, y).predict(clean))
    with pytest.warns(UserWarning, match="'row' counts the rows"):
        fit(clean.assign(row=range(120)), y, max_rounds=1)


def test_dates_mean_the_same_in_any_zone_and_as_text(random):
    hours = pd.to_timedelta(random.integers(24 * 30, size=100), "h")
    X = pd.DataFrame({"time": pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + hours})
    y = (X.time.dt.hour > 11) + 0.1 * random.normal(size=100)
    estimator, text = fit(X, y, max_rounds=2), X.astype(str)
    close(estimator.predict(X.assign(time=X.time.dt.tz_convert("UTC"))), estimator.predict(X))
    close(fit(text, y, max_rounds=2).predict(text), estimator.predict(X))
    with pytest.raises(ValueError, match="time zone"):
        estimator.predict(X.assign(time=X.time.dt.tz_localize(None)))


def test_a_category_that_one_row_had_is_uncertain():
    stds = []
    for seed in range(4):  # One fit calibrates on 37 rows, whose own spread varies widely.
        random = np.random.default_rng(seed)
        group = random.integers(3, size=300)
        X = pd.DataFrame({"group": np.array(["a", "b", "c"], object)[group]})
        X.loc[0, "group"] = None
        estimator = fit(X, 5 * group + 0.5 * random.normal(size=300))
        stds.append(estimator.predict(pd.DataFrame({"group": [None, "b"]}), return_std=True)[1])
    rare, usual = np.transpose(stds)
    assert rare.min() > 3
    assert usual.mean() == pytest.approx(0.5, abs=0.1)


def test_more_categories_than_one_hot_columns_are_told_apart(random):
    group, means = random.integers(200, size=2000), random.normal(size=200)
    X = pd.DataFrame({"group": pd.Categorical(group)})
    estimator = fit(X, means[group] + 0.3 * random.normal(size=2000), max_rounds=2)
    assert rmse(estimator.predict(X), means[group]) < 0.4


def test_values_that_cannot_be_read_are_named(random):
    X, y = wave(random, 60)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1].astype(str), "c": pd.Categorical(y > 0)})
    estimator = fit(table, y, max_rounds=1)
    with pytest.raises(ValueError, match=r"'a'.*'85 m2'"):
        estimator.predict(table[:1].assign(a="85 m2"))
    with pytest.raises(ValueError, match=r"'b'.*'0,125'"):
        estimator.predict(table[:2].assign(b=["0,125", "1"]))
    with pytest.warns(UserWarning, match="'c' holds none of its categories"):
        estimator.predict(table.assign(c=np.where(table.c, "yes", "no")))
    with pytest.raises(ValueError, match="'b' holds lists"):
        fit(table.assign(b=[[1], [2]] * 30), y)


@pytest.mark.parametrize("extra_members", [True, False])
def test_counts_that_are_mostly_zero_do_not_collapse(random, extra_members):
    X = random.normal(size=(3000, 3))
    y = random.poisson(random.gamma(0.7, 0.35 * np.exp(0.6 * X[:, 0])))
    estimator = fit(X[:1000], y[:1000], extra_members=extra_members)
    prediction = estimator.predict_distribution(X[1000:])
    assert -prediction.log_prob(y[1000:]).mean() < 0.5 * np.log(2 * np.pi * np.e * y.var())
    assert estimator.support_.tolist() == [[0, np.inf]]
    if extra_members:
        assert 0.5 < prediction.variance.mean() / rmse(estimator.predict(X), y) ** 2 < 2
        assert 0.02 < misses(estimator.predict_interval(X[1000:]), y[1000:])[1] < 0.08


def test_zeros_beside_continuous_values_are_calibrated_at_every_level(random):
    X = random.normal(size=(6000, 3))
    y = random.gamma(2 * random.poisson(0.3 * np.exp(0.6 * X[:, 0])))
    report = check_calibration(fit(X[:3000], y[:3000]), [(X[3000:], y[3000:])])
    assert all(abs(row["coverage"] - row["level"]) < 0.03 for row in report.rows[:5])


def test_intervals_keep_to_the_support(random):
    X = random.normal(size=(600, 1))
    y = random.gamma(2 * random.poisson(np.exp(0.9 + X[:, 0])))
    assert fit(X, y).predict_interval(X, 0.99)[0].min() == 0
    assert fit(X, y, support=(None, None), max_rounds=1).predict_quantiles(X, 1e-9).min() < 0
    shares = fit(X, y / (1 + y), support=(0, 1), max_rounds=1).predict_distribution(5 * X)
    assert [float(end) for end in shares.sample((100,)).aminmax()] == [0, 1]


def test_many_zeros_leave_the_other_rows_their_own_noise(random):
    X = random.uniform(-1, 1, (600, 1))
    y = (100 * (X[:, 0] - 0.3) + random.normal(size=600)).clip(0)
    assert fit(X, y, max_rounds=30).predict([[0.6]], return_std=True)[1] < 2


def test_the_last_value_of_a_rounded_tail_is_no_end():
    y = np.repeat([-2, -1, 0, 1, 2], [12, 50, 70, 38, 30])
    assert fit(np.arange(200)[:, None], y, max_rounds=1).support_.tolist() == [[-np.inf, 2]]


def test_skewed_targets_are_missed_evenly_on_both_sides(random):
    X = random.normal(size=(9000, 2))
    y = np.exp(12 + 0.5 * X[:, 0] + 0.7 * random.normal(size=9000))
    estimator = fit(X[:2000], y[:2000])
    conformal = conformalize(estimator, [(X[2000:4000], y[2000:4000])])
    for bounds in estimator.predict_interval(X[4000:]), conformal.interval(X[4000:]):
        assert np.abs(misses(bounds, y[4000:]) - 0.05).max() < 0.02
    assert estimator.predict(X).mean() == pytest.approx(y.mean(), rel=0.1)


def test_rows_of_no_weight_and_wild_targets_are_as_if_dropped(random):
    X, y = wave(random, 200)
    expected = fit_briefly(X[:150], y[:150]).predict(X, True)
    weight, corrupt = np.arange(200) < 150, np.where(np.arange(200) < 150, y, np.nan)
    close(fit_briefly(X, corrupt, weight).predict(X, True), expected)
    with pytest.warns(UserWarning, match="1 label.* left out"):
        close(fit_briefly(X[:151], np.append(y[:150], 1e4)).predict(X, True), expected)


def test_weights_count_and_copies_do_not_narrow_the_band(random):
    X, y = wave(random, 150)
    close(
        fit_briefly(X.repeat(3, 0), y.repeat(3)).predict(X, True),
        fit_briefly(X, y).predict(X, True),
    )
    up = np.arange(150) % 2
    assert np.mean(fit(X, y + up, 1 + 19 * up).predict(X) - y) > 0.8


def test_only_the_ratios_of_weights_count_and_no_row_takes_over(random):
    X, y = wave(random, 700)
    X[1] = X[0]
    train = X[:200], y[:200]
    close(
        fit_briefly(*train, np.full(200, 50)).predict(X, True), fit_briefly(*train).predict(X, True)
    )
    idle = np.vstack([X[:200], np.full((100, 2), 3.0)]), np.append(y[:200], np.full(100, 0.1))
    with pytest.warns(UserWarning, match="up to 100 exact copies"):
        mean, std = fit(*idle, max_rounds=20).predict(X[200:], return_std=True)
    assert rmse(mean, y[200:]) < 0.25 and std.mean() < 0.3
    with pytest.raises(ValueError, match="200 rows count as 10"):
        fit(*train, 1 + 199 * (np.arange(200) < 8))


def test_a_few_heavy_rows_keep_their_weight(random):
    X, is_heavy = random.normal(size=(1500, 1)), np.arange(1500) < 30
    y, weight = 3 * is_heavy + 0.3 * random.normal(size=1500), 1 + 199 * is_heavy
    predicted = fit(X, y, weight, max_rounds=10).predict(X).mean()
    assert predicted == pytest.approx(np.average(y, weights=weight), abs=0.3)


def test_awkward_features_spoil_nothing(random):
    X, y = wave(random, 700)
    flat = np.where(random.random(700) < 0.5, np.float32(0.3), np.nextafter(np.float32(0.3), 1))
    X = np.column_stack([X, flat, np.arange(700) == 0])
    train = X[:300].copy()
    train[1:4, 0] = -9999
    estimator, query = fit(train, y[:300]), X[300:] + np.array([0, 0, 0.01, 0])
    assert rmse(estimator.predict(query), y[300:]) < 0.25
    mean, std = estimator.predict(query + np.array([0, 0, 0, 1]), return_std=True)
    assert np.abs(mean).max() < 3
    assert np.median(std / estimator.predict(query, return_std=True)[1]) > 1.1


def test_far_rows_are_uncertain_even_where_the_trend_leaves_the_support(random):
    X = random.uniform(0, 1, (300, 1))
    y = 10 * X[:, 0] ** 3 * random.lognormal(0, 0.03, 300)
    estimator = fit(X, y, architectures=[(1,)], max_rounds=20)
    near, far = (estimator.predict_distribution(rows).epistemic_variance for rows in (X, X - 1.5))
    assert far.min() > near.quantile(0.9)


@torch.no_grad()
def test_beyond_the_data_the_slope_of_a_wide_network_takes_a_random_walk():
    x, ones = torch.linspace(-1, 1, 64).unsqueeze(1), torch.ones(64, 1).double()
    wide = train_wide(Rows(x, x.double(), ones), 1, 1, 0, False).kind
    wide.roots.zero_()
    variances = wide(torch.tensor([[-3.0], [0.3], [1.5]]).double()).laplace[0, :, 0]
    expected = [integrated_walk_variance(distance) for distance in (2, 0, 0.5)]
    assert variances.tolist() == pytest.approx(expected, rel=1e-6)


def test_many_sparse_features_are_level_with_bayesian_ridge(random):
    X = (random.random((2400, 256)) < 0.05).astype(float)
    y = X @ random.normal(0, 0.3, 256) + 0.5 * random.normal(size=2400)
    estimator, test = fit(sparse.csr_matrix(X[:400]), y[:400]), sparse.coo_array(X[400:])
    ridge = BayesianRidge().fit(X[:400], y[:400]).predict(X[400:])
    assert rmse(estimator.predict(test), y[400:]) < 1.05 * rmse(ridge, y[400:])
    assert 0.05 < misses(estimator.predict_interval(test), y[400:]).sum() < 0.15


def test_far_more_features_than_rows(random):
    X = random.normal(size=(540, 4000))
    y = X[:, 0] + 0.3 * random.normal(size=540)
    mean, std = fit(X[:40], y[:40]).predict(X[40:], return_std=True)
    assert 0.7 < std.mean() / rmse(mean, y[40:]) < 1.6


def test_ten_targets_with_gaps(random):
    X = random.normal(size=(2000, 10))
    y = np.sin(X) + 0.3 * random.normal(size=X.shape)
    gappy = pd.DataFrame(y[:1000]).astype("Float64").mask(random.random((1000, 10)) < 0.3)
    estimator = HeteroscedasticMLPRegressor(random_state=0).fit(X[:1000], gappy)
    assert rmse(estimator.predict(X[1000:]), y[1000:]) < 0.36
    assert 0.07 < misses(estimator.predict_interval(X[1000:]), y[1000:]).sum() < 0.13
    each = [
        r2_score(own.dropna(), mean[own.notna()])
        for (_, own), mean in zip(gappy.items(), estimator.predict(X[:1000]).T)
    ]
    assert estimator.score(X[:1000], gappy) == pytest.approx(np.mean(each))
    weighted = crps_scorer(estimator, X[:1000], gappy, np.arange(1000) < 300)
    assert weighted == pytest.approx(crps_scorer(estimator, X[:300], gappy[:300]))


def test_one_wide_member_on_few_rows_does_not_overstate_the_noise(random):
    X, y = wave(random, 250)
    estimator = fit(X, y, architectures=[(128,)], extra_members=False, max_rounds=60)
    assert 0.16 < estimator.predict_distribution(X).aleatoric_variance.sqrt().median() < 0.24


@pytest.mark.filterwarnings("ignore:With 2 distinct rows")
@pytest.mark.parametrize("rows", [2, 9])
def test_tiny_tables_and_constant_features(random, rows):
    X, y = wave(random, rows)
    for features in X, np.ones_like(X):
        std = fit(features, y, max_rounds=2).predict(features, return_std=True)[1]
        assert (0.1 * y.std() < std).all() and (std < 20 * y.std()).all()
