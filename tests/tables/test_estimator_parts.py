"""The estimator's encoding of targets and its weighing of members, where the answers are known."""

import math

import numpy as np
import pytest
import torch
from helpers import close
from scipy import stats

from laplace_hetero._calibration.mixture import rounding_variance
from laplace_hetero._calibration.pooling import MemberPrediction
from laplace_hetero._tables.linear import train_linear
from laplace_hetero._tables.ramps import ramps_of
from laplace_hetero._tables.rows import Rows
from laplace_hetero._tables.scaling import Scaling
from laplace_hetero._tables.targets import encode_targets, target_bounds
from laplace_hetero._tables.weighing import weigh
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


def rows_of(y):
    y = torch.as_tensor(y, dtype=torch.float64).reshape(-1, 1)
    return Rows(0 * y, y, torch.ones_like(y))


@pytest.mark.parametrize("unit", [1e3, -0.01])
def test_a_skewed_target_gets_a_logarithm_which_the_warp_undoes(unit):
    x = torch.randn(500, 1).double()
    latent = (x + 0.4 * torch.randn_like(x)).numpy()
    y, weight = unit * (7 + np.hstack([latent, np.exp(latent)])), np.ones(500)
    scaling = Scaling(y)
    scaling.orient(y)
    targets, z, _ = encode_targets(x, y, weight, scaling, target_bounds(y, (None, None)))
    assert targets.warp(targets.signs * z).numpy() == pytest.approx(y, rel=1e-4)
    assert targets.warp.bend[0] == 0
    assert abs(stats.pearsonr(z[:, 1], latent[:, 0])[0]) > 0.995
    assert z.numpy() == pytest.approx(stats.zscore(z.numpy()), abs=1e-6)
    close((targets.warp.low, targets.warp.high), tuple((targets.signs * z).aminmax(dim=0)), 1e-6)


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        (np.linspace(1, 10, 50), [-math.inf, math.inf]),
        (np.linspace(-5, 10, 50).clip(0), [0, math.inf]),
        (np.repeat([7.0, 8, 9], [30, 50, 20]), [7, math.inf]),
        (np.repeat([7.0, 8, 9], [20, 50, 30]), [-math.inf, 9]),
    ],
)
def test_the_inferred_support(values, ends):
    assert target_bounds(values[:, None], "auto")[:, 0].tolist() == ends


def test_repeated_labels_have_the_noise_of_a_uniform_rounding_error():
    y = torch.tensor(np.repeat([3.0, 5, 7], [30, 50, 20])).unsqueeze(1)
    for residuals, expected in (y, stats.uniform(0, 2).var()), (0 * y + 0.01, 0):
        assert float(rounding_variance(y, residuals, y**0)) == pytest.approx(expected, abs=1e-6)
    assert rounding_variance(y + torch.randn_like(y), y, y**0) == 0


def test_members_are_weighed_apart_for_their_locations_and_their_noise():
    log_noise, errors = torch.randn(3000, 1).double(), torch.randn(2, 3000, 1).double()
    y = (log_noise / 2).exp() * torch.randn_like(log_noise)
    # Independent errors are best weighed by their inverse variances, here as four to one.
    locations = errors * torch.tensor([0.3, 0.6]).view(2, 1, 1) * (log_noise / 2).exp()
    zeros = torch.zeros_like(locations)
    noises = torch.stack([0 * log_noise, log_noise / 0.7 - 2])
    weights, noise_weights = weigh(
        MemberPrediction(locations, noises, zeros, zeros, zeros), rows_of(y)
    )
    assert weights.tolist() == pytest.approx([0.8, 0.2], abs=0.06)
    assert noise_weights.tolist() == pytest.approx([0.3, 0.7], abs=0.06)


def test_ramps_are_centred():
    x = 3 + torch.randn(200, 2)
    ramps = ramps_of(x)
    assert len(ramps.columns) == 12 and ramps(x)[:, 2:].mean(0).abs().max() < 1e-6


def test_the_linear_member_has_the_noise_of_its_residuals():
    x = torch.randn(400, 1).double()
    rows = rows_of(x + 0.2 * torch.randn_like(x))._replace(x=x)
    (prediction,) = train_linear(rows, 1).held_out
    assert prediction.log_noise.exp().mean() == pytest.approx(0.04, rel=0.25)


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_the_two_variances_add_up_to_that_of_the_draws():
    X = np.random.default_rng(0).normal(size=(60, 2))
    estimator = HeteroscedasticMLPRegressor([(4,)], max_rounds=2, random_state=0)
    prediction = estimator.fit(X[:, :1], X.sum(1)).predict_distribution(np.array([[30.0]]))
    assert prediction.epistemic_variance > 0.2 * prediction.aleatoric_variance
    total = prediction.aleatoric_variance + prediction.epistemic_variance
    close(prediction.sample((200_000,)).var(0), total, 0.1)
