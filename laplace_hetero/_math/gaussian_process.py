"""Gaussian process regression on a precomputed kernel matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .linalg import cholesky
from .outliers import capped_mean

# The noise variances that are tried, as powers of ten of the kernel's mean eigenvalue.
_RATIOS = torch.arange(-10, 6.05, 0.1, dtype=torch.float64, device="cpu")


class ProcessFit(NamedTuple):
    """What a fitted Gaussian process says about the noise of its ``N`` labels.

    Attributes
    ----------
    variance : Tensor
        ``(K,)``, the noise variance.
    squares : Tensor
        ``(N, K)``, the posterior mean of each label's squared noise.
    log_density : Tensor
        ``(N, K)``, each label's leave-one-out log density, without the Gaussian's constant.
    """

    variance: Tensor
    squares: Tensor
    log_density: Tensor


def fit_process(kernel: Tensor, y: Tensor) -> ProcessFit:
    """Fit a Gaussian process to each column of ``y`` ``(N, K)``.

    The covariance is a multiple of the ``kernel`` plus white noise. Both variances maximize the
    marginal likelihood, by a grid search over their ratio.
    """
    values, vectors = torch.linalg.eigh(kernel)
    values = values.clamp(min=0)
    projected = vectors.T @ y

    ratios = values.mean() * 10 ** _RATIOS.to(y.device)
    variances = values + ratios.unsqueeze(1)
    signals = variances.reciprocal() @ projected.square() / len(y)
    best = (variances.log().mean(1, keepdim=True) + signals.log()).argmin(0)
    noise = ratios[best] * signals.gather(0, best[None])[0]

    noise_shares = (ratios[best].unsqueeze(1) / variances[best]).T
    residuals = vectors @ (noise_shares * projected)
    unexplained = vectors.square() @ noise_shares
    squares = residuals.square() + noise * (1 - unexplained).clamp(min=0)
    log_density = ((unexplained / noise).log() - residuals.square() / (noise * unexplained)) / 2
    return ProcessFit(noise, squares, log_density)


def extrapolated_variance(kernel: Tensor, weight: Tensor, count: int, rows: float) -> float:
    """Return a Gaussian process's mean posterior variance, extrapolated to ``rows`` training rows.

    The first ``count`` points of the ``kernel`` are observed, with the noise variance
    ``1 / weight``, and the variance is averaged over the other points. It is computed once with all
    the observations and once with a quarter of them, and a power law through the two leads to a
    total weight of ``rows``.
    """

    def variance(observed: Tensor) -> float:
        factor = cholesky(kernel[observed][:, observed] + weight[observed].reciprocal().diag())
        explained = torch.linalg.solve_triangular(factor, kernel[observed, count:], upper=False)
        remaining = (kernel.diagonal()[count:] - explained.square().sum(0)).clamp(min=1e-300)
        return float(capped_mean(remaining.unsqueeze(1), weight[count:].unsqueeze(1)))

    index = torch.arange(count, device=kernel.device)
    with_all = variance(index)
    quarters = list(map(variance, index.tensor_split(4)))
    power = min(max(math.log(sum(quarters) / 4 / with_all, 4), 0.0), 1.0)
    return with_all * (float(weight[:count].sum()) / rows) ** power
