"""The correlation of a row's targets, from standardized held-out errors."""

import torch
from torch import Tensor

from .linalg import leading_directions

# The targets beyond which the correlation is kept as factors, and the number of those.
MOST_TARGETS = 2048
_FACTORS = 64


def _bounded(z: Tensor, weight: Tensor) -> Tensor:
    """Return weighted residuals, of which no single one decides a correlation."""
    return weight.sqrt() * z.clamp(-4, 4)


def positive_definite(matrix: Tensor) -> Tensor:
    """Return a correlation matrix near this one, with no eigenvalue at or under 0."""
    values, vectors = torch.linalg.eigh(matrix.fill_diagonal_(1))
    covariance = vectors * values.clamp(min=1e-4) @ vectors.T
    scale = covariance.diagonal().rsqrt()
    return scale[:, None] * covariance * scale


def shrunk_correlation(z: Tensor, weight: Tensor) -> Tensor:
    """Return the correlation ``(K, K)`` of standardized residuals ``(N, K)``, shrunk to its mean.

    Each pair uses the rows that have both labels. The shrinkage is the share of the correlations'
    variance that sampling error explains. Their mean stays, since it decides a total's variance.
    """
    root = weight.sqrt()
    z = _bounded(z, weight)
    squares = (z.square() / root.clamp(min=1e-150)).T @ root
    estimate = (z.T @ z / (squares * squares.T).sqrt()).nan_to_num().clamp(-1, 1)
    pairs = ((weight > 0).to(z.dtype).T @ (weight > 0).to(z.dtype)).fill_diagonal_(0)
    seen = pairs > 0
    mean = estimate[seen].mean().nan_to_num()
    error = ((1 - estimate.square()).square() / pairs)[seen].sum()
    deviations = (estimate - mean) * seen
    kept = (1 - error / deviations.square().sum().clamp(min=1e-150)).clamp(min=0)
    return positive_definite(mean + kept * deviations)


def correlation_factors(z: Tensor, weight: Tensor) -> Tensor:
    """Return factors ``(K, R)``: one that all the targets share, and principal components.

    A component counts by how far it exceeds the largest that independent errors would give.
    """
    z, (rows, targets) = _bounded(z, weight), z.shape
    z = z / z.square().mean(0).sqrt().clamp(min=1e-150)
    common = z.mean(1, keepdim=True)
    shared = ((targets * common.square().mean() - 1) / (targets - 1)).clamp(0, 1)
    directions = leading_directions(z - common, _FACTORS, torch.Generator().manual_seed(0))
    projected = (z - common) @ directions
    variances, vectors = torch.linalg.eigh(projected.T @ projected / rows)
    unexplained = (1 - shared - variances.sum() / targets).clamp(min=0)
    excess = (variances - unexplained * (1 + (targets / rows) ** 0.5) ** 2).clamp(min=0)
    factors = torch.cat([shared.sqrt().expand(targets, 1), directions @ vectors * excess.sqrt()], 1)
    # Gaps in the labels have thinned each product by the share of the rows that have both.
    return factors / (weight > 0).double().mean(0).clamp(min=1 / rows).sqrt().unsqueeze(1)


def of_normal_scores(correlation: Tensor, hermite: Tensor) -> Tensor:
    """Return the correlation of normal scores whose draws have this one.

    ``hermite`` ``(H, K)`` has the standardized coefficients of each target's quantile function.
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
