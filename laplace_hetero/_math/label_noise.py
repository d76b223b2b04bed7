"""Estimating the labels' noise, by a Gaussian process on the kernel of a network's gradients.

Each target's labels are modelled with a multiple of that kernel, plus noise in proportion to a
given scale, and the evidence chooses both sizes. Three kernels are averaged by the held-out labels'
leave-one-out likelihood, since the evidence favours gradients that were trained on the labels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .gaussian_process import fit_process
from .outliers import upper_quantile
from .subsample import subsample

# The weights that are tried for the kernel's squared-exponential term, and that term's decay rate
# in units of the mean squared distance between gradients.
_LOCAL_WEIGHTS = (0.03, 0.001, 0.0)
_LOCAL_STEEPNESS = 2.0
# A row is left out if its scale is under this share of the scales' 98% quantile.
_MIN_RELATIVE_SCALE = 0.1
# A residual counts as at most so many scales, so that no outlier decides a sum of squares.
_MAX_RESIDUAL = 3.0


def _kernels(gradients: Tensor) -> list[Tensor]:
    """Return candidate kernels, from the Gram matrix ``gradients`` ``(N, N)``.

    Each adds a constant, and a multiple of a squared-exponential kernel for signal that the network
    cannot fit.
    """
    diagonal = gradients.diagonal()
    distances = (diagonal.unsqueeze(1) + diagonal - 2 * gradients).clamp(min=0)
    unit = distances.mean().clamp(min=1e-12 * float(diagonal.mean()) + 1e-300)
    local = unit * (-_LOCAL_STEEPNESS * distances / unit).exp()
    return [gradients + diagonal.mean() + weight * local for weight in _LOCAL_WEIGHTS]


def _noise_squares(kernels: list[Tensor], y: Tensor, std: Tensor, held_out: Tensor) -> Tensor:
    """Return an estimate ``(N, K)`` of each label's squared noise, averaged over the ``kernels``.

    The noise's standard deviation is taken to be proportional to ``std`` ``(N, 1)``.
    """
    center = (y / std.square()).sum(0) / (std**-2).sum()
    fits = [fit_process(kernel / (std * std.T), (y - center) / std) for kernel in kernels]
    variance, squares, log_density = map(torch.stack, zip(*fits))
    # Only held-out labels judge the kernels: the gradients were trained to fit the others.
    kernel_weights = log_density[:, held_out].sum(1, keepdim=True).nan_to_num().softmax(0)
    # The fitted variance rests mostly on labels that the network has seen, and so is too small. A
    # held-out label's own square is too large, as the process trusts those labels too much.
    estimates = (variance.unsqueeze(1) + squares) / 2
    return (kernel_weights * estimates).sum(0) * std.square()


def _has_large_scale(scale: Tensor, weight: Tensor) -> Tensor:
    """Return a mask ``(N, 1)`` of the rows whose noise ``scale`` is not negligible.

    A row's scale, the geometric mean over its targets, is compared with a high quantile of all the
    rows'. The other rows may have no noise at all, like the sales of a closed shop, and would hide
    the noise of the rest.
    """
    size = scale.log().mean(1, keepdim=True).exp()
    return size > _MIN_RELATIVE_SCALE * upper_quantile(size, weight.amax(1, keepdim=True), 0.98)


def share_weights(weight: Tensor, scale: Tensor, residuals: Tensor) -> Tensor:
    """Return weights ``(N, K)`` under which a few rows cannot decide a ratio of summed squares.

    The squares are those of ``residuals`` and of estimated noise. Each label's ``weight`` is
    divided by its squared noise ``scale``, or by more if its residual is an outlier. Rows of
    negligible scale get the weight 0.
    """
    unit = scale.maximum(residuals.abs() / _MAX_RESIDUAL)
    return weight * _has_large_scale(scale, weight) / unit.square()


class NoiseShare(NamedTuple):
    """The share of a model's squared errors that is label noise, and its standard error.

    Each is ``(K,)``.
    """

    share: Tensor
    standard_error: Tensor

    def of(self, aleatoric: Tensor) -> Tensor:
        """Return the fraction of the nominally aleatoric variance that is really noise, ``(K,)``.

        ``aleatoric`` is that variance as a share of the total. Its excess over the noise's share is
        shrunk by the James-Stein rule, so that sampling error alone seldom makes any of it
        epistemic.
        """
        excess = aleatoric - self.share
        shrunk = excess * (1 - 2 * (self.standard_error / excess).square()).clamp(min=0)
        return (1 - shrunk / aleatoric).nan_to_num(1.0).clamp(max=1)


def noise_share(
    kernel: Tensor, y: Tensor, residuals: Tensor, weight: Tensor, scale: Tensor, held_out: Tensor
) -> NoiseShare:
    """Return the noise's share of the held-out squared residuals; NaN where it is unknown.

    Parameters
    ----------
    kernel : Tensor
        ``(N, N)``, the Gram matrix of the network's gradients.
    y, residuals, weight, scale : Tensor
        ``(N, K)``. The noise is taken to be proportional to ``scale``.
    held_out : Tensor
        ``(N,)``, a mask of the rows that the network was not trained on.
    """
    kernels = _kernels(kernel)
    weight = share_weights(weight, scale, residuals)
    shares, errors = y.new_full((2, y.shape[1]), torch.nan)

    # Targets with the same missing labels share their eigendecompositions. Rows are subsampled so
    # that all the patterns together cost as much as two.
    patterns, groups = (weight > 0).unique(dim=1, return_inverse=True)
    max_rows = round(len(y) * min(1, 2 / patterns.shape[1]) ** (1 / 3))
    for group, known in enumerate(patterns.T):
        rows = subsample(known.nonzero().squeeze(1), max_rows)
        targets = groups == group
        if not held_out[rows].any():
            continue

        labels = y[rows][:, targets]
        std = scale[rows][:, targets].log().mean(1, keepdim=True).exp()
        noise = _noise_squares([k[rows][:, rows] for k in kernels], labels, std, held_out[rows])

        squares = residuals[rows][:, targets].square()
        counts = weight[rows][:, targets] * held_out[rows].unsqueeze(1)
        total = (counts * squares).sum(0)
        shares[targets] = (counts * noise).sum(0) / total
        errors[targets] = (counts * (noise - shares[targets] * squares)).norm(dim=0) / total
    return NoiseShare(shares, errors)
