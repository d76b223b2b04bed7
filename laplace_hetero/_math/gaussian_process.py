"""Gaussian processes on a given kernel matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .linalg import cholesky
from .outliers import capped_mean

# The ratios of noise to signal that are tried, as powers of ten.
_RATIOS = torch.arange(-10, 6.05, 0.1, dtype=torch.float64, device="cpu")


class Process(NamedTuple):
    """A fitted process.

    Attributes
    ----------
    variance : Tensor
        ``(K,)``, of the noise.
    squares : Tensor
        ``(N, K)``, the posterior mean of each label's squared noise.
    log_density : Tensor
        ``(N, K)``, of each label given all the others, without the Gaussian's constant.
    """

    variance: Tensor
    squares: Tensor
    log_density: Tensor


def fit_process(kernel: Tensor, y: Tensor) -> Process:
    """Model each column of ``y`` ``(N, K)`` by a multiple of the ``kernel`` plus white noise.

    The evidence chooses the sizes of both.
    """
    values, vectors = torch.linalg.eigh(kernel)
    values = values.clamp(min=0)
    projected = vectors.T @ y
    ratios = values.mean() * 10 ** _RATIOS.to(y.device)
    variances = values + ratios.unsqueeze(1)
    signals = variances.reciprocal() @ projected.square() / len(y)
    best = (variances.log().mean(1, keepdim=True) + signals.log()).argmin(0)
    noise = ratios[best] * signals.gather(0, best[None])[0]
    left = (ratios[best].unsqueeze(1) / variances[best]).T
    residuals = vectors @ (left * projected)
    unexplained = vectors.square() @ left
    squares = residuals.square() + noise * (1 - unexplained).clamp(min=0)
    log_density = ((unexplained / noise).log() - residuals.square() / (noise * unexplained)) / 2
    return Process(noise, squares, log_density)


def extrapolated_variance(kernel: Tensor, weight: Tensor, count: int, rows: float) -> float:
    """Return the average posterior variance of the values after the first ``count``, in unit noise.

    It is for so many ``rows`` like those first values, each of which counts by its ``weight``.
    """

    def variance(seen: Tensor) -> float:
        factor = cholesky(kernel[seen][:, seen] + weight[seen].reciprocal().diag())
        explained = torch.linalg.solve_triangular(factor, kernel[seen, count:], upper=False)
        left = (kernel.diagonal()[count:] - explained.square().sum(0)).clamp(min=1e-300)
        return float(capped_mean(left.unsqueeze(1), weight[count:].unsqueeze(1)))

    index = torch.arange(count, device=kernel.device)
    whole = variance(index)
    quarters = list(map(variance, index.tensor_split(4)))
    power = min(max(math.log(sum(quarters) / 4 / whole, 4), 0.0), 1.0)
    return whole * (float(weight[:count].sum()) / rows) ** power
