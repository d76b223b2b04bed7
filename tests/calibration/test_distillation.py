"""The distilled noise model, its folded form, and the frozen quantiles."""

import math

import numpy as np
import pytest
import torch
from helpers import close, mlp, trained
from reference import mixture_log_likelihood
from torch import nn

from laplace_hetero import add_error_bars
from laplace_hetero._calibration import distillation, noise_fit
from laplace_hetero._math import mixture_shape
from laplace_hetero._math.split import Components
from laplace_hetero._serving.quantiles import Quantiles

NOISES = {
    "growing": lambda x, z: (x[:, :1] / 2).exp() * z,
    "skewed": lambda x, z: (0.7 * z).exp() - 1.28,
    "rare spikes": lambda x, z: z * (1 + 10 * (torch.rand_like(z) < 0.02)),
}


def problem(noise, targets=1):
    x = torch.randn(4000, 3)
    y = x[:, :targets].sin() + 0.2 * NOISES[noise](x, torch.randn(4000, targets))
    model = trained(mlp(3, targets), x[:1000], x[:1000, :targets].sin())
    return model, [(x[:1000], y[:1000])], [(x[1000:2000], y[1000:2000])], (x[2000:], y[2000:])


def test_a_mixture_by_moments_is_the_same_distribution():
    bias = 0.5 * torch.randn(3 + 3 * mixture_shape.M, 1, 1).double()
    variation = 0.5 * torch.randn(3 + mixture_shape.M, 6, 1).double()
    residual, rounding, posterior = torch.rand(3, 6, 1).double()
    changed = variation + mixture_shape.change_to_moments(variation, bias)
    found = mixture_shape.components_by_moments(changed, bias, posterior, rounding)
    each = torch.distributions.Normal(found.locs, found.variances.sqrt()).log_prob(residual)
    parameters = bias.numpy() + np.pad(variation.numpy(), ((0, 8), (0, 0), (0, 0)))
    labels = (part.numpy() for part in (residual, rounding, posterior))
    expected = mixture_log_likelihood(parameters, *labels) - np.log(2 * np.pi) / 2
    close((found.weights.log() + each).logsumexp(0), torch.from_numpy(expected))
    std, mean = mixture_shape.std_and_mean(changed, bias)
    close(mean, (found.weights * found.locs).sum(0))
    close(std**2 + rounding, (found.weights * (found.noise + (found.locs - mean) ** 2)).sum(0))


@pytest.mark.parametrize("noise", NOISES)
def test_distilling_changes_the_score_and_the_variance_little(noise, monkeypatch):
    *arguments, (x, y) = problem(noise)
    bars = add_error_bars(*arguments)
    assert bars.networks.noise.is_direct
    monkeypatch.setattr(noise_fit, "distilled", lambda model, covariates: model)
    whole = add_error_bars(*arguments)
    small, large = bars.predict_distribution(x), whole.predict_distribution(x)
    assert abs((small.log_prob(y) - large.log_prob(y)).mean()) < 0.005
    for rows, most in (x, 1.3), (3 * x, 2.0):
        small, large = bars.predict_distribution(rows), whole.predict_distribution(rows)
        assert (small.variance / large.variance).log().abs().quantile(0.99) < math.log(most)


def test_a_model_that_would_lose_too_much_is_kept_whole(monkeypatch):
    monkeypatch.setattr(distillation, "_MOST_LOSS", 0.0)
    *arguments, (x, _) = problem("growing")
    bars = add_error_bars(*arguments)
    assert len(bars.networks.noise.mixture.hidden_bias) == 80
    close(bars.freeze()(x), bars(x, diagonal_output=True), 1e-4)


@pytest.mark.parametrize(("targets", "noise_variance"), [(1, 0.0), (1, 0.09), (3, 0.02)])
def test_the_direct_variances_are_those_of_the_distribution(targets, noise_variance):
    *arguments, (x, _) = problem("skewed", targets)
    bars = add_error_bars(*arguments, noise_variance=noise_variance).to(torch.float64)
    assert bars.networks.noise.is_direct
    prediction = bars.predict_distribution(x := 2 * x.double())
    law = prediction._marginal
    squares = law.scales**2 + (law.locs - prediction.mean.unsqueeze(-1)) ** 2
    close((law.weights * law.locs).sum(-1), prediction.mean)
    close((law.weights * squares).sum(-1), prediction.variance)
    close(bars.freeze()(x), bars(x, diagonal_output=True))


def test_the_state_of_a_fit_with_other_shapes_is_refused_whole():
    x = torch.randn(80, 2)
    fits = (add_error_bars(mlp(2, 1, w), None, [(x, torch.randn(80))]) for w in (4, 5))
    first, second = (bars.freeze() for bars in fits)
    before = first(x)
    with pytest.raises(ValueError, match="from_state_dict"):
        first.load_state_dict(second.state_dict())
    assert first.load_state_dict({}, strict=False).missing_keys
    close(first(x), before)


class Given(nn.Module):
    """Stands for a noise model, with components that are given."""

    def __init__(self, components):
        super().__init__()
        self.parts = lambda *_: (components, None)
        self.clipped = lambda values: values


@pytest.mark.parametrize("size", [0.3, 1.0, 2.5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_frozen_quantiles_hold_their_levels_for_any_shape(size, dtype, tolerance):
    levels = torch.tensor([0.001, 0.05, 0.5, 0.7, 0.999], dtype=torch.float64)
    for _ in range(20):
        bias = size * torch.randn(3 + 3 * mixture_shape.M, 1).double()
        variation = torch.randn(3 + mixture_shape.M, 200, 1).double()
        posterior = (4 * torch.randn(200, 1).double() - 6).exp()
        exact = mixture_shape.components(variation, bias[:, None], posterior, 0 * posterior)
        given = Given(Components(*(part.to(dtype) for part in exact[:5])))
        module = Quantiles(levels, dtype, mixture_shape.span_of_quantiles(bias, 3.1))
        found = module(posterior.to(dtype), None, None, given).double()

        def cdf(y, own=exact):
            z = (y.unsqueeze(1) - own.locs) / own.variances.sqrt()
            return (own.weights * torch.special.ndtr(z)).sum(1)

        step, wanted = 4 * torch.finfo(dtype).eps * found.abs(), levels.view(-1, 1, 1)
        assert (cdf(found - step) < wanted + tolerance).all()
        assert (cdf(found + step) > wanted - tolerance).all()
