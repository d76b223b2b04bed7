"""The mixture's parameters: their meaning, their prior, and their likelihood.

A value has the parameters ``log scale, shift, spread, M logits, M offsets, M log widths``, on a
first axis. Component ``m`` is the Gaussian with the weight ``softmax(logits)[m]``, the mean
``scale * (sinh(shift) + (1 + spread) * sinh(offset[m]))`` and the standard deviation
``scale * width[m]``. The offsets and the widths do not vary with the input.

In a second form, *by moments*, the first two parameters are the logarithm of the whole mixture's
standard deviation, and the inverse ``sinh`` of its mean in units of that.
"""

import torch
from torch import Tensor

from .split import Components

# The weights, offsets and widths that few rows fall back to. They are near a Student-t with six
# degrees of freedom and a variance of 1.
_USUAL = torch.tensor(
    [[0.43, 0.43, 0.135, 0.005], [-0.3, 0.3, 0.0, 0.0], [0.7, 0.7, 1.5, 4.0]],
    dtype=torch.float64,
    device="cpu",
)
M = _USUAL.shape[1]
# The scale of the prior on each parameter, a Student-t with two degrees of freedom.
_PRIOR_SCALE = 0.3
# How fast the parameters' variation is learned. The shape is harder to see than the scale.
RATES = [1.0, 0.3, 0.3] + [0.5] * M


def _parameters(level: Tensor, weights: Tensor, offsets: Tensor, widths: Tensor) -> Tensor:
    """Return parameters ``(Q, K)``, from log scales ``(K,)`` and parts that fit ``(M, K)``."""
    zeros = torch.zeros_like(level)
    parts = (part.expand(M, len(level)) for part in (weights.log(), offsets.asinh(), widths.log()))
    return torch.cat([torch.stack([level, zeros, zeros]), *parts])


def usual(level: Tensor, tails: Tensor | float = 1.0) -> Tensor:
    """Return the usual parameters for log scales ``(K,)``. With ``tails=0`` that is a Gaussian."""
    weights, offsets, widths = _USUAL.to(level).unsqueeze(-1)
    return _parameters(level, weights, offsets, widths**tails)


def kept_tails(std: Tensor) -> Tensor:
    """Return how much to keep of the assumed tails of a logarithm that has this spread.

    Its exponential has heavy tails by itself, and a guess at more would decide the variance.
    """
    return 1 / (1 + (4 * std).square())


def from_quantiles(level: Tensor, z: Tensor) -> Tensor:
    """Return parameters with a narrow component on each side and in each tail of ``z`` ``(N, K)``.

    From here an optimizer finds separate modes and rare events, which it misses from one mode.
    """
    offsets = z.nanquantile(z.new_tensor([0.25, 0.75, 0.99, 0.01]), 0).nan_to_num()
    weights = z.new_tensor([0.47, 0.47, 0.03, 0.03]).unsqueeze(1)
    widths = 0.2 * (offsets - offsets[:2].mean(0)).abs() + 0.3
    return _parameters(level, weights, offsets, widths)


def penalty(change: Tensor) -> Tensor:
    """Return the negative log prior density of a change of any parameter.

    Its tails are heavy, so that a few dozen rows move a parameter little and many move it far.
    """
    return 1.5 * (change / _PRIOR_SCALE).square().log1p()


def _sinh(values: Tensor) -> Tensor:
    """Return a ``sinh`` that stays finite, in operations that every exporter has."""
    grown = values.clamp(-10, 10).exp()
    return (grown - 1 / grown) / 2


def _standardized(variation: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the log scale, and in its units the log weights, means, variances and shares."""
    first, offsets, log_widths = bias.split([3 + M, M, M])
    varying = variation + first[: len(variation)]
    log_scale, shift, spread = varying[:3]
    log_weights = varying[3:].log_softmax(0)
    locs = _sinh(shift) + (1 + spread) * _sinh(offsets)
    variances = (2 * log_widths).exp()
    # The mean's error has the tails of the noise, but none heavier than the usual ones.
    most = _USUAL[2].to(log_scale).square().view(-1, *[1] * log_scale.ndim)
    shares = torch.maximum(variances.minimum(most), most[:1])
    shares = shares / (log_weights.exp() * shares).sum(0)
    return log_scale, log_weights, locs, variances, shares


def components(variation: Tensor, bias: Tensor, posterior: Tensor, rounding: Tensor) -> Components:
    """Return the components of the errors, for a mean that has the variance ``posterior``.

    Each one's noise includes the variance of the labels' ``rounding``.
    """
    log_scale, log_weights, locs, variances, shares = _standardized(variation, bias)
    scale = log_scale.exp()
    noise = scale.square() * variances + rounding
    return Components(log_weights.exp(), scale * locs, noise, shares, posterior)


def _mean_and_std(weights: Tensor, locs: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    mean = (weights * locs).sum(0)
    return mean, (weights * (variances + (locs - mean).square())).sum(0).sqrt()


def change_to_moments(variation: Tensor, bias: Tensor) -> Tensor:
    """Return what must be added to a variation to give the same mixture by moments."""
    _, log_weights, locs, variances, _ = _standardized(variation, bias)
    mean, std = _mean_and_std(log_weights.exp(), locs, variances)
    change = torch.zeros_like(variation)
    change[0] = std.log()
    change[1] = (mean / std).asinh() - variation[1] - bias[1]
    return change


def std_and_mean(variation: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean of a mixture that is given by moments."""
    log_std, shift = (variation[:2] + bias[:2]).unbind()
    return log_std.exp(), ((log_std + shift).exp() - (log_std - shift).exp()) / 2


def components_by_moments(
    variation: Tensor, bias: Tensor, posterior: Tensor, rounding: Tensor
) -> Components:
    """As ``components``, for a mixture that is given by moments."""
    _, log_weights, locs, variances, shares = _standardized(variation, bias)
    weights = log_weights.exp()
    center, unit = _mean_and_std(weights, locs, variances)
    std, mean = std_and_mean(variation, bias)
    scale = std / unit
    noise = scale.square() * variances + rounding
    return Components(weights, mean + scale * (locs - center), noise, shares, posterior)


def span_of_quantiles(bias: Tensor, score: float) -> float:
    """Return how far apart the components' quantiles may lie, over the least of their widths.

    Those are the quantiles at a normal ``score``. It allows for a tenfold ``1 + spread``. The
    mean's error makes the widths no more unlike than they are, or than the usual ones are.
    """
    offsets, log_widths = bias[3 + M :].split(M)
    locs = _sinh(offsets)
    widths = log_widths.exp()
    ratio = (widths.amax(0) / widths.amin(0)).clamp(min=float(_USUAL[2].max() / _USUAL[2].min()))
    apart = 10 * (locs.amax(0) - locs.amin(0)) / widths.amin(0)
    return float((1 + apart + score * ratio).max())


def losses(labels: Tensor, variation: Tensor, bias: Tensor) -> Tensor:
    """Return the negative log-likelihood of each value, without its constant.

    ``labels`` ``(..., 3)`` has the residual, the variance of rounding, and that of the mean.
    """
    residuals, rounding, posterior = labels.unbind(-1)
    log_scale, log_weights, locs, variances, shares = _standardized(variation, bias)
    log_scale = log_scale.clamp(min=-15)
    inverse = (-log_scale).exp()
    variances = variances + (shares * posterior + rounding) * inverse.square()
    z = ((residuals * inverse - locs) * variances.rsqrt()).clamp(-1e4, 1e4)
    each = -0.5 * (z.square() + variances.log()) - log_scale
    return -(log_weights + each).logsumexp(0)
