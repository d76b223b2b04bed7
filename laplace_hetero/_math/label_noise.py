"""Telling the labels' noise from their signal, by a Gaussian process on a network's gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from .gaussian_process import fit_process
from .outliers import upper_quantile
from .subsample import subsample

# The weights that are tried for the kernel's local term, and its steepness.
_LOCAL_WEIGHTS = (0.03, 0.001, 0.0)
_LOCAL_STEEPNESS = 2.0
# A row with less than this share of the largest scales is left out, and a residual counts as at
# most so many scales.
_QUIET = 0.1
_FAR = 3.0


def _kernels(gradients: Tensor) -> list[Tensor]:
    """Return kernels with a constant, and with local terms for what the network cannot fit."""
    own = gradients.diagonal()
    distances = (own.unsqueeze(1) + own - 2 * gradients).clamp(min=0)
    unit = distances.mean().clamp(min=1e-12 * float(own.mean()) + 1e-300)
    local = unit * (-_LOCAL_STEEPNESS * distances / unit).exp()
    return [gradients + own.mean() + weight * local for weight in _LOCAL_WEIGHTS]


def _noise_squares(kernels: list[Tensor], y: Tensor, std: Tensor, held_out: Tensor) -> Tensor:
    """Return an estimate ``(N, K)`` of each label's noise, for noise like ``std`` ``(N, 1)``."""
    center = (y / std.square()).sum(0) / (std**-2).sum()
    fits = [fit_process(own / (std * std.T), (y - center) / std) for own in kernels]
    variance, squares, log_density = map(torch.stack, zip(*fits))
    # Only held-out labels judge the kernels: the gradients were trained to fit the others.
    chances = log_density[:, held_out].sum(1, keepdim=True).nan_to_num().softmax(0)
    # The fitted variance rests mostly on labels that the network has seen, and so is too small. A
    # held-out label's own square is too large, as the process trusts those labels too much.
    estimates = (variance.unsqueeze(1) + squares) / 2
    return (chances * estimates).sum(0) * std.square()


def _is_loud(scale: Tensor, weight: Tensor) -> Tensor:
    """Return which rows ``(N, 1)`` have errors that matter beside the largest.

    The others may have no noise at all, as closed days have none, and would hide that of the rest.
    """
    size = scale.log().mean(1, keepdim=True).exp()
    return size > _QUIET * upper_quantile(size, weight.amax(1, keepdim=True), 0.98)


def share_weights(weight: Tensor, scale: Tensor, residuals: Tensor) -> Tensor:
    """Return weights ``(N, K)`` under which a few rows cannot decide a ratio of summed squares."""
    unit = scale.maximum(residuals.abs() / _FAR)
    return weight * _is_loud(scale, weight) / unit.square()


class NoiseShare(NamedTuple):
    """The noise's share of the squared errors and its standard error, each ``(K,)``."""

    share: Tensor
    standard_error: Tensor

    def of(self, aleatoric: Tensor) -> Tensor:
        """Return the fraction of a part that is noise, given that part's share of the variance.

        The rest of it is shrunk by the James-Stein rule, so that chance alone seldom makes any.
        """
        rest = aleatoric - self.share
        shrunk = rest * (1 - 2 * (self.standard_error / rest).square()).clamp(min=0)
        return (1 - shrunk / aleatoric).nan_to_num(1.0).clamp(max=1)


def noise_share(
    kernel: Tensor, y: Tensor, residuals: Tensor, weight: Tensor, scale: Tensor, held_out: Tensor
) -> NoiseShare:
    """Return the noise's share of the held-out squared residuals; NaN where it is unknown.

    Parameters
    ----------
    kernel : Tensor
        ``(N, N)``, of the gradients.
    y, residuals, weight, scale : Tensor
        ``(N, K)``. The noise is taken to be proportional to ``scale``.
    held_out : Tensor
        ``(N,)``.
    """
    kernels = _kernels(kernel)
    weight = share_weights(weight, scale, residuals)
    shares, errors = y.new_full((2, y.shape[1]), torch.nan)
    patterns, groups = (weight > 0).unique(dim=1, return_inverse=True)
    # Each pattern of gaps takes its own decompositions. Together they cost as much as two patterns.
    most = round(len(y) * min(1, 2 / patterns.shape[1]) ** (1 / 3))
    for group, known in enumerate(patterns.T):
        rows = subsample(known.nonzero().squeeze(1), most)
        targets = groups == group
        if not held_out[rows].any():
            continue
        labels, misses, counts, sizes = (v[rows][:, targets] for v in (y, residuals, weight, scale))
        std = sizes.log().mean(1, keepdim=True).exp()
        noise = _noise_squares([own[rows][:, rows] for own in kernels], labels, std, held_out[rows])
        counts = counts * held_out[rows].unsqueeze(1)
        total = (counts * misses.square()).sum(0)
        shares[targets] = (counts * noise).sum(0) / total
        errors[targets] = (counts * (noise - shares[targets] * misses.square())).norm(dim=0) / total
    return NoiseShare(shares, errors)
