"""Estimating how a row's errors move together, from held-out rows."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from .._math.coupling import bands_of, hartley, weighted_level
from .._math.noise import NoiseFamily
from .._warnings import CalibrationWarning

_LARGEST_RESIDUAL, _LEAST_EIGENVALUE = 4.0, 1e-4
_MOST_TARGETS = 2048
# Each band is as large as makes intervals of this level right.
_LEVEL = 0.9
# Rows are read up to this many values, and a band keeps this many coefficients of each batch.
_MOST_VALUES, _MOST_PER_BAND = 2**23, 2000


def shrunk_correlation(z: Tensor, weight: Tensor) -> Tensor:
    """Return the correlation ``(K, K)`` of standardized residuals ``(N, K)``, shrunk towards none.

    Each pair uses the rows that have both labels. The shrinkage is the share of the squared
    correlations that sampling error explains.
    """
    root = weight.sqrt()
    z = root * z.clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    squares = (z.square() / root.clamp(min=1e-150)).T @ root
    estimate = (z.T @ z / (squares * squares.T).sqrt()).nan_to_num().clamp(-1, 1).fill_diagonal_(0)
    pairs = (weight > 0).to(z.dtype).T @ (weight > 0).to(z.dtype)
    error = ((1 - estimate.square()).square() / pairs).fill_diagonal_(0).where(pairs > 0, 0)
    estimate *= (1 - error.sum() / estimate.square().sum().clamp(min=1e-150)).clamp(min=0)
    values, vectors = torch.linalg.eigh(estimate.fill_diagonal_(1))
    covariance = vectors * values.clamp(min=_LEAST_EIGENVALUE) @ vectors.T
    scale = covariance.diagonal().rsqrt()
    return scale[:, None] * covariance * scale


def correlation_of(z: Tensor, weight: Tensor) -> Tensor | None:
    """Return the shrunk correlation of several targets, unless they are too many for a matrix."""
    if z.shape[1] > _MOST_TARGETS:
        warnings.warn(
            f"Draws take the {z.shape[1]:,} targets to be independent, so a sum's interval may be "
            "far off. Calibrate a model that returns that sum.",
            CalibrationWarning,
            stacklevel=4,
        )
    return shrunk_correlation(z, weight) if 1 < z.shape[1] <= _MOST_TARGETS else None


def fit_bands(
    rows: Iterable[tuple[Tensor, Tensor, Tensor]], axes: int, family: NoiseFamily
) -> Tensor | None:
    """Return the ``bands`` of a ``Coupling``, from residuals, their predicted sizes and masks."""
    kept, size = [], 0
    for residuals, std, known in rows:
        if residuals.ndim == axes + 2 and residuals.shape[-1] <= _MOST_TARGETS:
            kept.append((residuals.double(), std.double(), known))
            if (size := size + residuals.numel()) > _MOST_VALUES and sum(
                len(r[0]) for r in kept
            ) >= 50:
                break
    if not kept:
        return None
    sizes = zip(*(residuals.shape[1:-1] for residuals, _, _ in kept))
    counts = torch.Size(max(2, 1 + int(math.log2(max(own)))) for own in sizes)
    found: list[list[Tensor]] = [[] for _ in range(counts.numel())]
    for residuals, std, known in kept:
        for band, values in _coefficients(residuals, std, known, counts):
            found[band].append(values)
    # A band that no row had, as along an axis of one position, is like the one before it.
    reach = float(family.icdf(torch.tensor((1 + _LEVEL) / 2, dtype=torch.float64, device="cpu")))
    covariances: list[Tensor] = []
    for parts in found:
        covariances.append(_covariance(torch.cat(parts), reach) if parts else covariances[-1])
    return torch.stack(covariances).unflatten(0, counts)


def _coefficients(
    residuals: Tensor, std: Tensor, known: Tensor, counts: torch.Size
) -> Iterable[tuple[int, Tensor]]:
    """Yield each band with its coefficients ``(n, K)``; NaN for a target that a row lacks."""
    axes, sizes = len(counts), residuals.shape[1:-1]
    z = (residuals / std).nan_to_num(0, 0, 0) * known
    level, share = (
        weighted_level(z, std * known, axes),
        known.flatten(1, -2).double().mean(1, keepdim=True),
    )
    values = hartley((z - level) * known, axes).flatten(1, -2) / share.sqrt()
    # Gaps are taken to be in stretches, like padding, which leave the known part as it would be.
    values[:, :1] = level.flatten(1, -2) * (share * sizes.numel()).sqrt() / (share > 0)
    band = bands_of(sizes, counts, z.device)
    for index in band.unique().tolist():
        own = values[:, band == index].flatten(0, 1)
        yield index, own[:: 1 + len(own) // _MOST_PER_BAND]


def _covariance(values: Tensor, reach: float) -> Tensor:
    size = (
        values.abs()
        .nanquantile(_LEVEL, 0, interpolation="higher")
        .nan_to_num(reach)
        .clamp(min=1e-6)
        / reach
    )
    correlation = shrunk_correlation((values / size).nan_to_num(), values.isfinite().double())
    return size[:, None] * correlation * size
