"""The estimator's encoding of targets and its weighing of members, where the answers are known."""

import math

import numpy as np
import pytest
import torch
from helpers import close
from scipy import stats

from laplace_hetero._calibration.pooling import Opinion
from laplace_hetero._tables.rows import Rows
from laplace_hetero._tables.scaling import Scaling
from laplace_hetero._tables.targets import encode_targets, least_noise, support_of
from laplace_hetero._tables.weighing import _peak, weigh


def rows_of(y):
    y = torch.as_tensor(y, dtype=torch.float64).reshape(-1, 1)
    return Rows(0 * y, y, torch.ones_like(y), torch.zeros_like(y, dtype=torch.int8))


@pytest.mark.parametrize("unit", [1e3, -0.01])
def test_a_skewed_target_gets_a_logarithm_which_the_warp_undoes(unit):
    x = torch.randn(500, 1).double()
    latent = (x + 0.4 * torch.randn_like(x)).numpy()
    y, weight = unit * (7 + np.hstack([latent, np.exp(latent)])), np.ones(500)
    scaling = Scaling(y)
    scaling.orient(y)
    targets, z, _, _ = encode_targets(x, y, weight, scaling, support_of(y, (None, None)))
    assert targets.warp(targets.signs * z).numpy() == pytest.approx(y, rel=1e-4)
    assert targets.warp.bend[0] == 0
    assert abs(stats.pearsonr(z[:, 1], latent[:, 0])[0]) > 0.995
    assert z.numpy() == pytest.approx(stats.zscore(z.numpy()), abs=1e-6)
    close((targets.warp.low, targets.warp.high), tuple((targets.signs * z).aminmax(dim=0)), 1e-6)


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        (np.linspace(1, 10, 50), [0, math.inf]),
        (np.linspace(6, 10, 50), [-math.inf, math.inf]),
        (np.linspace(-10, -1, 50), [-math.inf, 0]),
        (np.linspace(-10, -6, 50), [-math.inf, math.inf]),
        (np.repeat([7.0, 8, 9], [30, 50, 20]), [7, math.inf]),
        (np.repeat([7.0, 8, 9], [20, 50, 30]), [-math.inf, 9]),
    ],
)
def test_the_inferred_support(values, ends):
    assert support_of(values[:, None], "auto")[:, 0].tolist() == ends


def test_the_least_noise_is_that_of_a_uniform_rounding_error():
    rows = rows_of(np.repeat([3.0, 5, 8], [30, 50, 20]))
    assert float(least_noise(rows, rows.side != 0)) == pytest.approx(stats.uniform(0, 2).var())


def test_the_peak_of_a_parabola_is_exact():
    grid = torch.arange(4.0).double().unsqueeze(1)
    peaks = _peak(5 - 3 * (grid - torch.tensor([0.3, 1.4, 2.8])) ** 2)
    assert peaks.tolist() == pytest.approx([5, 5, 5])


def test_members_are_weighed_apart_for_their_locations_and_their_noise():
    log_noise, errors = torch.randn(3000, 1).double(), torch.randn(2, 3000, 1).double()
    y = (log_noise / 2).exp() * torch.randn_like(log_noise)
    # Independent errors are best weighed by their inverse variances, here as four to one.
    locations = errors * torch.tensor([0.3, 0.6]).view(2, 1, 1) * (log_noise / 2).exp()
    zeros = torch.zeros_like(locations)
    noises = torch.stack([0 * log_noise, log_noise / 0.7 - 2])
    weights, noise_weights = weigh(Opinion(locations, noises, zeros, zeros, zeros), rows_of(y))
    assert weights.tolist() == pytest.approx([0.8, 0.2], abs=0.06)
    assert noise_weights.tolist() == pytest.approx([0.3, 0.7], abs=0.06)
