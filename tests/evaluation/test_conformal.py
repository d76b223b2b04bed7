import pandas as pd
import pytest
import torch
from helpers import batches, close, fitted, problem

from laplace_hetero import HeteroscedasticLaplaceRegressor, conformalize
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


@pytest.mark.parametrize("degrees", [2.5, 1000.0])
def test_coverage_over_repeated_splits(degrees):
    """With 19 calibration rows, a 90% interval covers exactly 18 / 20 of new rows on average."""
    model, x, y = problem(2)
    la, pool = fitted(model, x, y), torch.randn(300, 119, 3).double()
    truth = la.predict_distribution(pool)
    noise = torch.distributions.StudentT(degrees).sample(truth.mean.shape)
    covered = []
    for x, y in zip(pool, truth.mean + truth.aleatoric_variance.sqrt() * noise):
        lower, upper = conformalize(la, [(x[:19], y[:19])]).interval(x[19:], 0.9)
        covered.append(((lower <= y[19:]) & (y[19:] <= upper)).double().mean(0))
    std, mean = torch.std_mean(torch.stack(covered), 0)
    assert ((mean - 0.9).abs() < 3 * std / 300**0.5).all()


@pytest.mark.parametrize(("level", "rank"), [(0.5, 7), (0.51, 8), (0.9, 13), (0.01, 1)])
def test_each_target_gets_its_own_order_statistic(level, rank):
    model, x, y = problem(2)
    la, query = fitted(model, x, y), torch.randn(4, 3).double()
    seen, new = la.predict_distribution(x), la.predict_distribution(query)
    half = ((y - seen.mean).abs() / seen.stddev).kthvalue(rank, 0).values * new.stddev
    intervals = conformalize(la, iter(batches(x, y)))
    la.prior_precision = 100.0
    la.fit([(x[:2], y[:2])])
    close(intervals.interval(query, level), (new.mean - half, new.mean + half))


@pytest.mark.parametrize(("level", "needed"), [(0.9, 9), (0.8, 4), (0.95, 19), (0.93, 14)])
def test_too_few_rows_are_refused_with_the_number_needed(level, needed):
    model, x, y = problem(rows=20)
    la = fitted(model, x, y)
    with pytest.raises(ValueError, match=f"at least {needed} calibration rows"):
        conformalize(la, [(x[: needed - 1], y[: needed - 1])]).interval(x, level)
    lower, upper = conformalize(la, [(x[:needed], y[:needed, 0])]).interval(x, level)
    assert (lower < upper).all()


def test_the_regressor_and_the_estimator():
    model, x, y = problem()
    regressor = HeteroscedasticLaplaceRegressor(model[:2], model[2])
    with pytest.raises(AttributeError, match="not fitted"):
        conformalize(regressor, [(x, y)])
    regressor.fit([(x, y)])
    close(*(conformalize(la, [(x, y)]).interval(x) for la in (regressor, regressor.laplace)))
    estimator = HeteroscedasticMLPRegressor([(2,)], max_rounds=1, random_state=0).fit(x, y)
    lower, upper = conformalize(estimator, [(x, y)]).interval(x.numpy(), 0.5)
    # Of 14 places, 3 lie below the lower end and 4 above the upper. Each end is a row.
    assert [int((y < lower - 1e-9).sum()), int((y > upper + 1e-9).sum())] == [2, 3]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_estimator_takes_dataframes():
    _, x, y = problem(rows=30)
    X, y = pd.DataFrame(x.numpy(), columns=list("abc")), pd.Series(y[:, 0].numpy())
    estimator = HeteroscedasticMLPRegressor([(2,)], max_rounds=1, random_state=0).fit(X, y)
    prediction = estimator.predict_distribution(X[20:])
    scores = torch.special.ndtri(prediction.cdf(y[20:])).abs().sort(0).values
    close(conformalize(estimator, [(X[20:], y[20:])]).scores, scores, 1e-6)
    for loader, message in [
        ([(X[list("cba")], y)], "feature names"),
        ([(X, y / 0)], "targets of batch 0"),
        ((X, y), "list of pairs"),
        ([], "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            conformalize(estimator, loader)


def test_mistakes():
    model, x, y = problem()
    la = fitted(model, x, y)
    for work, message in [
        (lambda: conformalize(la, []), "no rows"),
        (lambda: conformalize(la, [(x, y / 0)]), "targets of batch 0"),
        (lambda: conformalize(model, [(x, y)]), "Pass a fitted"),
        (lambda: conformalize(la, [(x, y)]).interval(x, 90), "level"),
        (lambda: conformalize(la, [(x, y)]).interval(x.unsqueeze(0)), "one shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            work()
