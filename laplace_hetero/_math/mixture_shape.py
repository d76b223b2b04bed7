"""The parametrization of the errors' Gaussian mixture, with its prior and its likelihood.

Each predicted value has ``Q`` parameters on a first axis: ``log scale, shift, spread, M logits``,
then ``M offsets, M log widths``. Component ``m`` is the Gaussian with the weight
``softmax(logits)[m]``, the mean ``scale * (sinh(shift) + (1 + spread) * sinh(offset[m]))`` and the
standard deviation ``scale * width[m]``.

The parameters are the sum of a constant ``bias`` and a ``variation`` that depends on the input. The
variation has only the first ``3 + M``, since the offsets and the widths are constant.

In a second form, *by moments*, the first two parameters are the logarithm of the whole mixture's
standard deviation, and the inverse ``sinh`` of its mean in units of that standard deviation.
"""

import torch
from torch import Tensor

from .split import Components

# The default weights, offsets and widths, which a fit on few rows stays close to. The mixture is
# near a Student-t with six degrees of freedom and a variance of 1.
_DEFAULT_SHAPE = torch.tensor(
    [[0.43, 0.43, 0.135, 0.005], [-0.3, 0.3, 0.0, 0.0], [0.7, 0.7, 1.5, 4.0]],
    dtype=torch.float64,
    device="cpu",
)
M = _DEFAULT_SHAPE.shape[1]
# The scale of the prior on each parameter, a Student-t with two degrees of freedom.
_PRIOR_SCALE = 0.3
# The relative learning rate of each parameter's variation. Data say less about shape than scale.
RATES = [1.0, 0.3, 0.3] + [0.5] * M


def _parameters(level: Tensor, weights: Tensor, offsets: Tensor, widths: Tensor) -> Tensor:
    """Pack the parameters of a Gaussian mixture of errors into one column for each target.

    A column has the log scale ``level`` ``(K,)``, then zeros for a common shift of the components'
    means and for a change of their spread. The log ``weights``, the inverse ``sinh`` of the means
    ``offsets`` and the log standard deviations ``widths`` follow, each broadcast to
    ``(components, K)``.
    """
    zeros = torch.zeros_like(level)
    parts = (part.expand(M, len(level)) for part in (weights.log(), offsets.asinh(), widths.log()))
    return torch.cat([torch.stack([level, zeros, zeros]), *parts])


def default_parameters(level: Tensor, tails: Tensor | float = 1.0) -> Tensor:
    """Return the parameters of the default, heavy-tailed Gaussian mixture of errors.

    There is one column for each target, whose log scale is in ``level`` ``(K,)``. The components'
    relative standard deviations are raised to the power ``tails``, so 0 gives nearly a Gaussian.
    """
    weights, offsets, widths = _DEFAULT_SHAPE.to(level).unsqueeze(-1)
    return _parameters(level, weights, offsets, widths**tails)


def kept_tails(std: Tensor) -> Tensor:
    """Return how heavy, from 0 to 1, the default error tails stay for a target on a log scale.

    ``std`` is the errors' standard deviation on the log scale, and a larger one gives lighter
    tails. Undoing the logarithm makes heavy tails by itself, and a guess at heavier ones would
    decide the variance.
    """
    return 1 / (1 + (4 * std).square())


def from_quantiles(level: Tensor, z: Tensor) -> Tensor:
    """Return starting parameters for a Gaussian mixture of standardized residuals ``z``.

    ``z`` is ``(N, K)``, and ``level`` ``(K,)`` has the log scales. One component lies at each outer
    quartile and one in each tail. From here an optimizer finds separate modes and rare events,
    which it misses from a unimodal start.
    """
    offsets = z.nanquantile(z.new_tensor([0.25, 0.75, 0.99, 0.01]), 0).nan_to_num()
    weights = z.new_tensor([0.47, 0.47, 0.03, 0.03]).unsqueeze(1)
    widths = 0.2 * (offsets - offsets[:2].mean(0)).abs() + 0.3
    return _parameters(level, weights, offsets, widths)


def penalty(change: Tensor) -> Tensor:
    """Return the negative log prior density of a parameter's ``change``, without its constant.

    The parameter is one of the errors' Gaussian mixture, and ``change`` is its distance from the
    prior's centre. The prior has heavy tails, so that a few dozen rows move a parameter little and
    many move it far.
    """
    return 1.5 * (change / _PRIOR_SCALE).square().log1p()


def _sinh(values: Tensor) -> Tensor:
    """Return ``sinh(values.clamp(-10, 10))``, in operations that every exporter has."""
    grown = values.clamp(-10, 10).exp()
    return (grown - 1 / grown) / 2


def _standardized(variation: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the error mixture's log scale, and its log weights, means, variances and shares.

    The mixture's parameters are an input-dependent ``variation`` plus a constant ``bias``. The
    components' means and variances are those of the errors divided by the scale. A component's
    share multiplies the posterior variance of the network's mean in it, and the shares average to
    1.
    """
    first, offsets, log_widths = bias.split([3 + M, M, M])
    varying = variation + first[: len(variation)]
    log_scale, shift, spread = varying[:3]
    log_weights = varying[3:].log_softmax(0)
    locs = _sinh(shift) + (1 + spread) * _sinh(offsets)
    variances = (2 * log_widths).exp()
    # The mean's error has the tails of the noise, but none heavier than the default ones.
    default_variances = _DEFAULT_SHAPE[2].to(log_scale).square().view(-1, *[1] * log_scale.ndim)
    shares = torch.maximum(variances.minimum(default_variances), default_variances[:1])
    shares = shares / (log_weights.exp() * shares).sum(0)
    return log_scale, log_weights, locs, variances, shares


def components(variation: Tensor, bias: Tensor, posterior: Tensor, rounding: Tensor) -> Components:
    """Return the components of the errors' Gaussian mixture.

    Its parameters are an input-dependent ``variation`` plus a constant ``bias``. ``posterior`` is
    the variance of the network's mean. Each component's noise includes ``rounding``, the variance
    of the labels' rounding error.
    """
    log_scale, log_weights, locs, variances, shares = _standardized(variation, bias)
    scale = log_scale.exp()
    noise = scale.square() * variances + rounding
    return Components(log_weights.exp(), scale * locs, noise, shares, posterior)


def _mean_and_std(weights: Tensor, locs: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of a mixture with components on the first axis."""
    mean = (weights * locs).sum(0)
    return mean, (weights * (variances + (locs - mean).square())).sum(0).sqrt()


def change_to_moments(variation: Tensor, bias: Tensor) -> Tensor:
    """Return what to add to ``variation`` to parametrize the error mixture by its std and mean.

    The mixture's parameters are an input-dependent ``variation`` plus a constant ``bias``. The
    first two change from the components' common log scale and shift to the log standard deviation
    and the inverse ``sinh`` of the mean over it. The mixture itself stays the same.
    """
    _, log_weights, locs, variances, _ = _standardized(variation, bias)
    mean, std = _mean_and_std(log_weights.exp(), locs, variances)
    change = torch.zeros_like(variation)
    change[0] = std.log()
    change[1] = (mean / std).asinh() - variation[1] - bias[1]
    return change


def std_and_mean(variation: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixture's standard deviation and mean, from parameters that encode them directly.

    The parameters are an input-dependent ``variation`` plus a constant ``bias``. The first two are
    the log standard deviation, and the inverse ``sinh`` of the mean over the standard deviation.
    """
    log_std, shift = (variation[:2] + bias[:2]).unbind()
    return log_std.exp(), ((log_std + shift).exp() - (log_std - shift).exp()) / 2


def components_by_moments(
    variation: Tensor, bias: Tensor, posterior: Tensor, rounding: Tensor
) -> Components:
    """Return the components of an error mixture that is parametrized by its std and mean.

    The parameters are an input-dependent ``variation`` plus a constant ``bias``, and the first two
    encode those moments. ``posterior`` is the variance of the network's mean, and ``rounding`` that
    of the labels' rounding error.
    """
    _, log_weights, locs, variances, shares = _standardized(variation, bias)
    weights = log_weights.exp()
    center, unit = _mean_and_std(weights, locs, variances)
    std, mean = std_and_mean(variation, bias)
    scale = std / unit
    noise = scale.square() * variances + rounding
    return Components(weights, mean + scale * (locs - center), noise, shares, posterior)


def span_of_quantiles(bias: Tensor, score: float) -> float:
    """Bound how far apart the components' quantiles lie, in units of the narrowest one's std.

    The bound sets the number of bisection steps for the mixture's quantile. The quantiles are those
    at the level ``Phi(score)``, and ``bias`` has the mixture's constant parameters. It allows for
    inputs that spread the components' means by a factor of up to 10. The mean's error widens the
    components, but cannot raise the ratio of their widths beyond the larger of the fitted ratio and
    that of the default shape.
    """
    offsets, log_widths = bias[3 + M :].split(M)
    locs = _sinh(offsets)
    widths = log_widths.exp()
    default_ratio = float(_DEFAULT_SHAPE[2].max() / _DEFAULT_SHAPE[2].min())
    ratio = (widths.amax(0) / widths.amin(0)).clamp(min=default_ratio)
    range_of_means = 10 * (locs.amax(0) - locs.amin(0)) / widths.amin(0)
    return float((1 + range_of_means + score * ratio).max())


def losses(labels: Tensor, variation: Tensor, bias: Tensor) -> Tensor:
    """Return the negative log-likelihood of each residual, without its constant.

    The residuals follow a Gaussian mixture, whose parameters are an input-dependent ``variation``
    plus a constant ``bias``. ``labels`` ``(..., 3)`` has the residual, the variance of the label's
    rounding error, and the variance of the network's mean.
    """
    residuals, rounding, posterior = labels.unbind(-1)
    log_scale, log_weights, locs, variances, shares = _standardized(variation, bias)
    log_scale = log_scale.clamp(min=-15)
    inverse = (-log_scale).exp()
    variances = variances + (shares * posterior + rounding) * inverse.square()
    z = ((residuals * inverse - locs) * variances.rsqrt()).clamp(-1e4, 1e4)
    log_densities = -0.5 * (z.square() + variances.log()) - log_scale
    return -(log_weights + log_densities).logsumexp(0)
