"""The correlation of a row's targets, from standardized held-out errors.

In shapes, ``H`` counts the orders of a Hermite expansion.
"""

import torch
from torch import Tensor

from .linalg import leading_directions

# With more targets than this, a factor model replaces the dense correlation matrix.
MOST_TARGETS = 2048
# The number of principal components in that factor model.
_FACTORS = 64


def _winsorized(z: Tensor, weight: Tensor) -> Tensor:
    """Return weighted residuals, clipped at 4 so that no single one decides a correlation."""
    return weight.sqrt() * z.clamp(-4, 4)


def positive_definite(matrix: Tensor) -> Tensor:
    """Return a positive definite correlation matrix near ``matrix``, by clipping eigenvalues.

    The diagonal of ``matrix`` is overwritten with ones.
    """
    values, vectors = torch.linalg.eigh(matrix.fill_diagonal_(1))
    covariance = vectors * values.clamp(min=1e-4) @ vectors.T
    scale = covariance.diagonal().rsqrt()
    return scale[:, None] * covariance * scale


def shrunk_correlation(z: Tensor, weight: Tensor) -> Tensor:
    """Return a shrinkage estimate ``(K, K)`` of the correlation of residuals ``z`` ``(N, K)``.

    The residuals are standardized, and each pair of targets uses the rows that have both labels.
    The off-diagonal entries shrink towards their mean, by the share of their variance that sampling
    error explains. The mean is kept, since it decides the variance of a sum over targets.
    """
    root = weight.sqrt()
    z = _winsorized(z, weight)
    squares = (z.square() / root.clamp(min=1e-150)).T @ root
    estimate = (z.T @ z / (squares * squares.T).sqrt()).nan_to_num().clamp(-1, 1)

    pairs = ((weight > 0).to(z.dtype).T @ (weight > 0).to(z.dtype)).fill_diagonal_(0)
    is_observed = pairs > 0
    mean = estimate[is_observed].mean().nan_to_num()
    sampling_variance = ((1 - estimate.square()).square() / pairs)[is_observed].sum()
    deviations = (estimate - mean) * is_observed
    kept = (1 - sampling_variance / deviations.square().sum().clamp(min=1e-150)).clamp(min=0)
    return positive_definite(mean + kept * deviations)


def correlation_factors(z: Tensor, weight: Tensor) -> Tensor:
    """Return loadings ``(K, R)`` of a factor model for standardized residuals ``z`` ``(N, K)``.

    ``R`` counts the factors. The first is common to all the targets, and the others are principal
    components. Each component's variance is reduced by the largest that independent errors would
    give, which is the edge of the Marchenko-Pastur distribution.
    """
    rows, targets = z.shape
    z = _winsorized(z, weight)
    z = z / z.square().mean(0).sqrt().clamp(min=1e-150)
    common = z.mean(1, keepdim=True)
    shared = ((targets * common.square().mean() - 1) / (targets - 1)).clamp(0, 1)

    directions = leading_directions(z - common, _FACTORS, torch.Generator().manual_seed(0))
    projected = (z - common) @ directions
    variances, vectors = torch.linalg.eigh(projected.T @ projected / rows)
    unexplained = (1 - shared - variances.sum() / targets).clamp(min=0)
    excess = (variances - unexplained * (1 + (targets / rows) ** 0.5) ** 2).clamp(min=0)
    factors = torch.cat([shared.sqrt().expand(targets, 1), directions @ vectors * excess.sqrt()], 1)

    # Missing labels have scaled each product down by the share of the rows that have both.
    observed_share = (weight > 0).double().mean(0).clamp(min=1 / rows)
    return factors / observed_share.sqrt().unsqueeze(1)


def copula_correlation(correlation: Tensor, hermite: Tensor) -> Tensor:
    """Return the Gaussian copula's correlation ``(K, K)`` that gives draws this ``correlation``.

    ``hermite`` ``(orders, K)`` has the Hermite coefficients of each target's quantile function,
    scaled to a variance of 1. Each entry is found by bisection.
    """
    low = -torch.ones_like(correlation)
    high = torch.ones_like(correlation)
    for _ in range(14):
        middle = (low + high) / 2
        reached = torch.zeros_like(middle)
        for coefficients in hermite.flip(0):
            reached = middle * (reached + coefficients.unsqueeze(1) * coefficients)
        low = middle.where(reached < correlation, low)
        high = high.where(reached < correlation, middle)
    return positive_definite((low + high) / 2)
