"""The estimator's asymmetric law and its censored likelihood, against the reference."""

import math

import numpy as np
import pytest
import torch
from helpers import close
from reference import WarpedReference
from scipy import stats

from laplace_hetero._calibration.law import log_likelihood
from laplace_hetero._math.ridge import ridge
from laplace_hetero._math.student_t import StudentT
from laplace_hetero._math.warped import Warp, Warped


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("floor", [-math.inf, 1.5])
@pytest.mark.parametrize(("skew", "bend"), [(0.0, 0.0), (0.7, 0.5), (-0.4, -0.3)])
def test_the_law(skew, bend, floor):
    shape = 2.0, 1.5, bend, -1.0, 2.0, floor, math.inf
    law = Warped(tensor(0.3), tensor(0.8), tensor(skew), Warp(*map(tensor, shape)), StudentT(5))
    reference = WarpedReference(0.3, 0.8, skew, 5, *shape[:-1])
    for level in 0.01, 0.4, 0.999:
        close(law.icdf(tensor(level)), tensor(reference.quantile(level)), 1e-7)
    for value in 1.6, 3.0, 9.0:
        level = reference.cdf(value)
        close(law.cdf(tensor(value)), tensor(level), 1e-7)
        density = (reference.cdf(value + 1e-4) - reference.cdf(value - 1e-4)) / 2e-4
        close(law.log_prob(tensor(value)).exp(), tensor(density), 1e-5)
        close(law.normal_scores(tensor(value)), tensor(abs(stats.norm.ppf(level))), 1e-6)
        assert float(law.crps(tensor(value))) == pytest.approx(reference.crps(value), rel=3e-3)
    assert [float(m) for m in law.moments()] == pytest.approx(reference.moments(), rel=2e-3)
    draws = law.sample(100_000, None)
    assert float(law.entropy()) == pytest.approx(-float(law.log_prob(draws).mean()), abs=0.04)
    assert law.icdf(tensor(0, 1)).tolist() == [floor, math.inf]
    if floor == 1.5:
        close(law.log_prob(tensor(1.5, 1.4)).exp(), tensor(reference.cdf(1.5), 0), 1e-7)


@pytest.mark.parametrize("df", [3.2, 40.0])
def test_the_censored_likelihood(df):
    z, law = tensor(-30, -2, 0.1, 3), stats.t(df, scale=math.sqrt(1 - 2 / df))
    for side, expected in (0, law.logpdf), (-1, law.logcdf), (1, law.logsf):
        actual = log_likelihood(z, None, torch.full((4,), side), tensor(df))
        close(actual, torch.tensor(expected(z.numpy())), 1e-5)


@pytest.mark.parametrize("features", [3, 30, 1500])
def test_leave_one_out_residuals_equal_refits(features):
    x, weight = torch.randn(12, features).double(), torch.rand(12, 2).double()
    weight[0] = 3  # The row that is left out has the highest leverage.
    y = x[:, :2] + torch.randn(12, 2)
    result, design = ridge(x, y, weight), np.column_stack([x, np.ones(12)])
    for k in range(2):
        counts, penalty = (
            weight[1:, k].numpy(),
            np.diag([float(result.penalty[k])] * features + [0]),
        )
        normal = design[1:].T * counts
        refit = np.linalg.solve(normal @ design[1:] + penalty, normal @ y[1:, k].numpy())
        close(result.residuals[0, k], y[0, k] - design[0] @ refit, 1e-4)
