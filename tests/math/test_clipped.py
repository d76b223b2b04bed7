"""The fitted distribution and its likelihood, against the reference."""

import math

import numpy as np
import pytest
import reference
import torch
from helpers import close
from scipy import stats

from laplace_hetero._math import mixture_shape
from laplace_hetero._math.builders import from_marginal
from laplace_hetero._math.correlation import copula_correlation
from laplace_hetero._math.hermite import hermite as hermite_of
from laplace_hetero._math.scores import at_score, side_scores
from laplace_hetero._math.split import Components, PointMasses, distribution, split
from laplace_hetero._math.warp import Clip, Warp

WEIGHTS, LOCS, SCALES = [0.6, 0.37, 0.03], [-0.5, 1.2, 4.0], [0.5, 0.3, 2.0]


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def column(values):
    return tensor(*list(values)).view(-1, 1)


def both(bend, ends, points):
    """Return a prediction of one value, and its reference. Without a bend it is only clipped."""
    curve = (0.0, 1.0, 0.0, -1.0, 2.0) if bend is None else (2.0, 1.5, bend, -1.0, 2.0)
    warp = Clip(*map(tensor, ends)) if bend is None else Warp(*map(tensor, (*curve, *ends)))
    noise = column(SCALES).square() - 0.05
    components = Components(column(WEIGHTS), column(LOCS), noise, noise**0, tensor(0.05))
    masses = (
        PointMasses(column(points), column(points.values()), 0 * column(points)) if points else None
    )
    prediction = from_marginal(
        split(components, masses, warp)[:3], distribution(components, masses, warp)
    )
    return prediction, reference.MixtureReference(WEIGHTS, LOCS, SCALES, points, *curve, ends)


@pytest.mark.parametrize("points", [{}, {2.5: 0.1, 0.5: 0.2}], ids=["continuous", "point masses"])
@pytest.mark.parametrize("ends", [(-math.inf, math.inf), (0.5, 6.0)], ids=["open", "clipped"])
@pytest.mark.parametrize("bend", [None, 0.5, -0.3])
def test_every_quantity(bend, ends, points):
    prediction, truth = both(bend, ends, points)
    moments = [float(prediction.mean), float(prediction.variance)]
    assert moments == pytest.approx(truth.moments(), rel=2e-3)
    for level in 0.01, 0.2, 0.45, 0.7, 0.999:
        assert float(prediction.icdf(level)) == pytest.approx(truth.quantile(level), abs=2e-3)
        score = tensor(stats.norm.ppf(level))
        close(at_score(prediction, score), prediction.icdf(level), 1e-7)
    for value in 0.8, 1.6, 3.0:
        assert float(prediction.cdf(value)) == pytest.approx(truth.cdf(value), abs=1e-6)
        density = (truth.cdf(value + 2e-3) - truth.cdf(value - 2e-3)) / 4e-3
        assert float(prediction.log_prob(value).exp()) == pytest.approx(density, rel=1e-3)
        score = stats.norm.ppf(truth.cdf(value))
        scores = side_scores(prediction, tensor(value)).flatten().tolist()
        assert scores == pytest.approx([-score, score], abs=1e-4)
    for value in -9.0, 0.5, 1.6, 2.5, 30.0:
        assert float(prediction.crps(value)) == pytest.approx(truth.crps(value), rel=1e-3)
    for value in {*points, *filter(math.isfinite, ends)}:
        mass = truth.cdf(value) - truth.cdf(value - 1e-9)
        assert float(prediction.log_prob(value).exp()) == pytest.approx(mass, rel=1e-4)
    assert [float(prediction.icdf(level)) for level in (0.0, 1.0)] == list(ends)
    assert (prediction.log_prob(0.0) == -math.inf) == (ends[0] > 0)
    draws = prediction.sample((100_000,))
    for value in 0.5, 1.0, 2.5, 4.0:
        assert (draws <= value).double().mean() == pytest.approx(truth.cdf(value), abs=0.007)
    assert float(prediction.entropy()) == pytest.approx(
        -float(prediction.log_prob(draws).mean()), abs=0.02
    )


@pytest.mark.parametrize("correlation", [-0.5, 0.3, 0.9])
def test_the_covariance_of_coupled_draws_and_its_inverse(correlation):
    prediction, truth = both(None, (0.0, math.inf), {})
    hermite = hermite_of(prediction._marginal.from_normal, prediction.variance)
    covariance = hermite[:, 0].square() @ correlation ** torch.arange(1, 18).double()
    assert float(covariance) == pytest.approx(truth.covariance(correlation), rel=0.02)
    seen = torch.full((2, 2), float(covariance / prediction.variance), dtype=torch.float64)
    found = copula_correlation(seen, (hermite / prediction.stddev).expand(-1, 2))
    assert float(found[0, 1]) == pytest.approx(correlation, abs=1e-3)


def test_the_mode_is_the_highest_peak_or_a_likelier_point_mass():
    prediction, grid = both(None, (-math.inf, math.inf), {})[0], torch.linspace(-2, 3, 50_001)
    peak = grid[prediction.log_prob(grid.view(-1, 1)).argmax()]
    assert float(prediction.mode) == pytest.approx(float(peak), abs=2e-4)
    assert both(None, (-math.inf, math.inf), {7.0: 0.6})[0].mode == 7


def test_the_split_of_a_mixture_with_a_point_mass():
    """With the chance p the value is 0, and otherwise it is Gaussian around 10."""
    one = torch.ones(1, 1).double()
    components = Components(one, 10 * one, 4 * one, one, tensor(0.5))
    found = split(components, PointMasses(0 * one, 0.3 * one, 0.002 * one), None)
    # To first order, the mean 10 (1 - p) varies with the Gaussian's mean and with the chance.
    assert float(found.epistemic) == pytest.approx(0.7**2 * 0.5 + 10**2 * 0.002)
    assert float(found.aleatoric + found.epistemic) == pytest.approx(0.7 * 4.5 + 0.21 * 100)


@pytest.mark.parametrize("ends", [(-math.inf, math.inf), (0.0, 3.0)])
def test_quantiles_and_draws_have_gradients(ends):
    def quantities(locs, noise):
        components = Components(column(WEIGHTS), locs, noise, noise**0, tensor(0.05))
        parts = components, None, Clip(*map(tensor, ends))
        prediction = from_marginal(split(*parts)[:3], distribution(*parts))
        draws = prediction.rsample((3,), torch.Generator().manual_seed(0))
        return prediction.mean, prediction.variance, prediction.icdf(0.7), draws

    inputs = column(LOCS).requires_grad_(), column(SCALES).requires_grad_()
    assert torch.autograd.gradcheck(quantities, inputs)


def test_the_likelihood():
    variation, bias = 0.5 * torch.randn(7, 40, 2).double(), 0.5 * torch.randn(15, 1, 2).double()
    residual = 2 * torch.randn(40, 2).double()
    labels = residual, *torch.rand(2, 40, 2).double()
    parameters = bias.numpy() + np.pad(variation.numpy(), ((0, 8), (0, 0), (0, 0)))
    expected = reference.mixture_log_likelihood(parameters, *(part.numpy() for part in labels))
    losses = mixture_shape.losses(torch.stack(labels, -1), variation, bias)
    close(-losses, torch.from_numpy(expected))
    components = mixture_shape.components(variation, bias, labels[2], labels[1])
    density = distribution(components, None, Clip(tensor(-math.inf), tensor(math.inf)))
    close(density.log_prob(residual), -losses - math.log(2 * math.pi) / 2)
