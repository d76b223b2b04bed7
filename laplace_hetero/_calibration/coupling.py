"""Estimating how a row's errors move together, from held-out rows."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.coupling import Coupling, bands_of, hartley, weighted_level
from .._math.predictive import HeteroscedasticPredictive
from .._math.student_t import family_with
from .._warnings import CalibrationWarning

_LARGEST_RESIDUAL, _LEAST_EIGENVALUE = 4.0, 1e-4
_MOST_TARGETS = 2048
# Each band is as large as makes intervals of this level right.
_LEVEL = 0.9
# Rows are read up to this many values, and a band keeps this many coefficients of each batch.
_MOST_VALUES, _MOST_PER_BAND = 2**22, 2000
# A band is damped if the errors there are under this share of those of so many draws.
_MOST_DAMPING, _DRAWS = 0.75, 2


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


class Labelled(NamedTuple):
    """A prediction of whole rows. The labels and which of them count are ``(B, ..., K)``."""

    prediction: HeteroscedasticPredictive
    y: Tensor
    known: Tensor

    @property
    def std(self) -> Tensor:
        return self.prediction._layout.inward(self.prediction.stddev).double()

    def errors(self, values: Tensor) -> Tensor:
        return (values - self.prediction._layout.inward(self.prediction.mean)).double()


def with_positions(coupling: Coupling, batches: Iterable[Labelled], axes: int) -> Coupling:
    """Return the coupling with the ``bands`` and the ``damping`` that held-out rows show."""
    kept: list[Labelled] = []
    for batch in batches:
        if batch.y.ndim == axes + 2 and batch.y.shape[-1] <= _MOST_TARGETS:
            kept.append(batch)
        if (
            sum(own.y.numel() for own in kept) > _MOST_VALUES
            and sum(len(own.y) for own in kept) >= 50
        ):
            break
    if not kept:
        return coupling
    sizes = zip(*(own.y.shape[1:-1] for own in kept))
    counts = torch.Size(max(2, 1 + int(math.log2(max(own)))) for own in sizes)

    def by_band(fields: Iterable[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
        found: list[list[Tensor]] = [[] for _ in range(counts.numel())]
        for errors, std, known in fields:
            for band, values in _coefficients(errors, std, known, counts):
                found[band].append(values)
        # A band that no row had, as along an axis of one position, is like the one before it.
        joined: list[Tensor] = []
        for parts in found:
            joined.append(torch.cat(parts) if parts else joined[-1])
        return joined

    level = torch.tensor((1 + _LEVEL) / 2, dtype=torch.float64, device="cpu")
    reach = float(family_with(kept[0].prediction.df).icdf(level))
    bands = [
        _covariance(own, reach) for own in by_band((b.errors(b.y), b.std, b.known) for b in kept)
    ]
    coupling = coupling._replace(bands=torch.stack(bands).unflatten(0, counts))

    # The errors themselves, over one size for each row, are compared with those of draws.
    generator, positions = (
        torch.Generator(kept[0].y.device).manual_seed(0),
        tuple(range(1, axes + 1)),
    )

    def fields(drawn: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in kept:
            size = batch.std.square().mean(positions, True).sqrt().expand_as(batch.y)
            batch.prediction._coupling = coupling
            values = batch.prediction.sample((_DRAWS,), generator) if drawn else None
            for own in (
                [batch.y] if values is None else map(batch.prediction._layout.inward, values)
            ):
                yield batch.errors(own), size, batch.known

    seen, drawn = (torch.stack(list(map(_size, by_band(fields(own))))) for own in (False, True))
    damping = (seen / drawn).where(seen < _MOST_DAMPING * drawn, 1)
    return coupling._replace(damping=damping.unflatten(0, counts) if (damping < 1).any() else None)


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


def _size(values: Tensor) -> Tensor:
    return (
        values.abs().nanquantile(_LEVEL, 0, interpolation="higher").nan_to_num(1.0).clamp(min=1e-6)
    )


def _covariance(values: Tensor, reach: float) -> Tensor:
    size = _size(values) / reach
    correlation = shrunk_correlation((values / size).nan_to_num(), values.isfinite().double())
    return size[:, None] * correlation * size
