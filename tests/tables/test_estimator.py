import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from laplace_hetero.estimator import HeteroscedasticMLPRegressor, crps_scorer


def small(**options):
    defaults = {"architectures": [(4,), (3, 3)], "max_rounds": 4, "random_state": 0}
    return HeteroscedasticMLPRegressor(**defaults | options)


def table(rows=80, seed=0):
    """Return features, targets, and the targets' true mean and noise."""
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (rows, 3))
    mean, std = 10 * np.sin(X[:, 0]) + 100, np.exp(X[:, 1] / 2)
    return X, mean + std * generator.normal(size=rows), mean, std


def test_scikit_learns_checks():
    results = check_estimator(small(architectures=[(4,)], max_rounds=1), on_skip=None)
    skipped = {result["check_name"] for result in results if result["status"] != "passed"}
    assert skipped <= {"check_array_api_input"}  # It runs only with SCIPY_ARRAY_API set.


def test_the_defaults_recover_mean_and_noise_and_notice_far_rows():
    estimator = HeteroscedasticMLPRegressor(random_state=0).fit(*table(400)[:2])
    X, y, mean, std = table(2000, seed=1)
    near, far = estimator.predict_distribution(X), estimator.predict_distribution(X + 6)
    assert np.sqrt(np.mean((estimator.predict(X) - mean) ** 2)) < 0.4
    assert np.abs(near.aleatoric_variance.sqrt().numpy()[:, 0] / std - 1).mean() < 0.15
    assert 0.86 < ((near.cdf(y) - 0.5).abs() < 0.45).double().mean() < 0.94
    assert far.epistemic_variance.quantile(0.05) > near.epistemic_variance.quantile(0.95)
    assert np.abs(estimator.predict(X + 6) - 100).max() < 30 * y.std()


def test_narrow_networks_are_weighted_by_evidence_and_disagreement_is_epistemic():
    X, y, _, _ = table()
    y = torch.tensor(np.stack([y, X[:, 2] + 0.01 * y], 1))
    estimator = small().fit(X, y)
    evidence = torch.stack([la.log_marginal_likelihood() for la in estimator.members_])
    a, b = weights = torch.softmax(5 * evidence / 160, 0)
    close(torch.tensor(estimator.weights_), weights)
    members, x = estimator._model.members, estimator._model.features(X)
    (first, second), pooled = members.member_predictions(x), members.pooled_prediction(x)
    close(pooled.location, a * first.location + b * second.location)
    close(pooled.laplace, a * first.laplace + b * second.laplace)
    factors = pooled.disagreement / (first.location - second.location) ** 2
    assert 0 < factors.median() < 3
    close(factors.min(), factors.max(), 1e-6)
    # The rest of the epistemic variance follows each member's own noise, so it is left out here.
    estimator._model = estimator._model._replace(noise_share=torch.ones(2))
    first, second = estimator.predict_members(X)
    mixed = estimator.predict_distribution(X)
    assert ((mixed.mean - a * first.mean - b * second.mean).abs() < 0.1 * mixed.stddev).all()
    within = a * first.epistemic_variance + b * second.epistemic_variance
    assert mixed.epistemic_variance.mean() > within.mean()
    close(estimator.predict(X, return_std=True), (mixed.mean.numpy(), mixed.stddev.numpy()))


def test_the_laplace_variance_of_each_kind_is_its_laplace_objects():
    X, y, _, _ = table()
    for targets in y, np.stack([y, X[:, 2] + 0.01 * y], 1):
        model = small(extra_members=True).fit(X, targets)._model
        x = model.features(X)
        for kind in model.members.kinds:
            wide = hasattr(kind, "stack")
            inputs = kind.stack.features(kind.ramps(x)) if wide else [x] * len(kind.members)
            for index, (la, own) in enumerate(zip(kind.members, inputs)):
                prediction = kind(x).take(index)
                actual = prediction.location, prediction.log_noise.exp(), prediction.laplace
                close(actual, la(own, diagonal_output=True))


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_units_change_only_the_units(structure):
    X, y, _, _ = table()
    scale, shift = np.array([1e6, -3.0, 1e-5]), np.array([7.0, 1e3, 0.0])
    options = {"hessian_structure": structure, "max_rounds": 2}
    mean, std = small(**options).fit(X, y).predict(X, return_std=True)
    other = small(**options).fit(X * scale + shift, 5 - 1e4 * y)
    close(other.predict(X * scale + shift, return_std=True), (5 - 1e4 * mean, 1e4 * std))


def test_constant_columns_and_targets():
    X, y, _, _ = table()
    X[:, 2] = 0.1
    both = small().fit(X, np.stack([np.full(80, 0.3), y], 1))
    mean, std = both.predict(X, return_std=True)
    close((mean[:, 1], std[:, 1]), small().fit(X, y).predict(X, return_std=True))
    assert np.abs(mean[:, 0] - 0.3).max() < 1e-15
    assert 0 < std[:, 0].min() <= std[:, 0].max() < 1e-12
    constant = small().fit(X, np.zeros(80))
    assert (constant.predict(X) == 0).all()
    assert constant.predict_distribution(X).log_prob(np.zeros(80)).isfinite().all()


def test_dataframes_pipelines_and_pickles():
    X, y, _, _ = table()
    frame = pd.DataFrame(X, columns=list("abc"))
    assert cross_val_score(make_pipeline(StandardScaler(), small()), frame, y, cv=2).min() > 0.8
    estimator = small().fit(frame, pd.Series(y))
    twin = pickle.loads(pickle.dumps(estimator))
    close(twin.predict(frame + 1, return_std=True), estimator.predict(frame + 1, return_std=True))
    with pytest.raises(ValueError, match="feature names"):
        estimator.predict(frame[list("cba")])


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_random_state(structure):
    X, y, _, _ = table(300)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), np.random.get_state()[2]
    first, same, *others = (
        small(random_state=seed, hessian_structure=structure, max_rounds=1).fit(X, y).predict(X)
        for seed in (1, 1, 2, None)
    )
    assert (first == same).all() and all((first != other).any() for other in others)
    close((torch.get_rng_state(), *np.random.get_state()[1:3]), before, 0)


def test_a_wide_table_takes_the_kronecker_route():
    X = np.random.default_rng(0).normal(size=(10, 1000))
    assert small(architectures=[(4,)], max_rounds=1).fit(X, X[:, 0]).hessian_structure_ == "kron"


def test_a_refused_fit_keeps_the_earlier_one():
    X, y, _, _ = table()
    estimator = small().fit(X, y)
    before = estimator.predict(X)
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(X[:, :2], y * np.nan)
    with pytest.raises(ValueError, match="architectures"):
        estimator.set_params(architectures=(16, 16)).fit(X, y)
    assert (estimator.predict(X) == before).all()


def test_units_and_the_order_of_rows_do_not_reach_the_extra_members():
    X, y, _, _ = table()
    y, order = np.exp((y - 100) / 5), np.random.default_rng(0).permutation(80)
    options = {"extra_members": True, "support": (None, None)}
    lower, upper = small(**options).fit(X, y).predict_interval(X)
    other = small(**options, n_jobs=2).fit(1 - 1e6 * X[order], 5 - 1e-4 * y[order])
    close([(5 - end) * 1e4 for end in other.predict_interval(1 - 1e6 * X)], [upper, lower], 1e-6)


def test_intervals_and_quantiles_are_shaped_like_y_and_the_scorer_is_the_crps():
    X, y, _, _ = table()
    for targets in y, y[:, None], np.stack([y, -y], 1):
        estimator = small(max_rounds=1).fit(X, targets)
        lower, upper = estimator.predict_interval(X, 0.8)
        quantiles = estimator.predict_quantiles(X, [0.1, 0.5, 0.9])
        assert lower.shape == estimator.predict_quantiles(X, 0.3).shape == targets.shape
        close((quantiles[..., 0], quantiles[..., 2]), (lower, upper))
        crps = estimator.predict_distribution(X).crps(targets).mean()
        assert crps_scorer(estimator, X, targets) == pytest.approx(-float(crps))
    search = GridSearchCV(make_pipeline(StandardScaler(), small()), {}, scoring=crps_scorer, cv=2)
    assert -3 < search.fit(X, y).best_score_ < 0


def test_progress_and_bad_arguments(capsys):
    X, y, _, _ = table()
    small(extra_members=True, progress_bar=True, max_rounds=1).fit(X, y)
    assert "Wide networks" in capsys.readouterr().err
    for name, value in (
        ("support", (1, 0)),
        ("support", (0, 1)),
        ("extra_members", 3),
        ("max_rounds", 0),
    ):
        with pytest.raises(ValueError, match=name):
            small(**{name: value}).fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        small().fit(X, y, -np.ones(80))
