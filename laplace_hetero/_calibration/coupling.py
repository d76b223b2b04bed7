"""Estimating how a row's errors move together, from held-out rows."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.clipped import ClippedMixture
from .._math.correlation import (
    MOST_TARGETS,
    correlation_factors,
    of_normal_scores,
    shrunk_correlation,
)
from .._math.coupling import Coupling, bands_of, hartley, weighted_level
from .._math.hermite import hermite as hermite_of
from .._math.layout import Layout
from .._math.noise import GAUSSIAN
from .._math.subsample import subsample
from .._network.batches import observed
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .sample import Sample, Source

# Each band is as large as makes intervals of this level right.
_LEVEL = 0.9
# A band is damped if the errors there are under this share of those of draws.
_MOST_DAMPING = 0.75


class Labelled(NamedTuple):
    """A prediction and its labels, each ``(B, ..., K)``. Only the ``known`` ones count."""

    law: ClippedMixture
    mean: Tensor
    std: Tensor
    y: Tensor
    known: Tensor


def _labelled(noise: NoiseModel, parts: tuple[Tensor, ...], y: Tensor, weight: Tensor) -> Labelled:
    center, parameters, variance = parts
    law = noise.law(center, parameters, variance, Layout())
    mean, aleatoric, epistemic, *_ = noise.split(center, parameters, variance)
    std = (aleatoric + epistemic).sqrt()
    # A certain prediction, whose error is rounding, says nothing of how errors move.
    known = (weight > 0) & (std.square() > 100 * noise.rounding(mean))
    return Labelled(law, mean.double(), std.double(), y.double(), known)


def _hermite(rows: Labelled) -> Tensor:
    """Return each target's Hermite coefficients ``(H, K)``, as shares of its standard deviation."""
    some = subsample(torch.arange(len(rows.y), device=rows.y.device), 2**12 // rows.y.shape[1] + 8)
    law = rows.law.rearranged(lambda part: part[..., some, :])
    coefficients = hermite_of(law.from_normal, rows.std[some].square().to(law.locs)).double()
    sizes = (coefficients / rows.std[some]).square().mul(rows.known[some]).sum(1) + 1e-30
    return (sizes / sizes.sum(0)).sqrt() * coefficients.sum(1).sign()


def fit_coupling(
    source: Source, sample: Sample, networks: NetworkAverage, residuals: Tensor, variance: Tensor
) -> Coupling:
    """Return the coupling of the targets, and of the positions if the output has any.

    ``residuals`` and ``variance`` ``(N, K)`` belong to the networks' mean, on the sample.
    """
    noise = networks.noise
    axes = sample.network.readout.axes
    targets = residuals.shape[1]
    assert isinstance(noise, NoiseModel)
    if targets == 1 and not axes:
        return Coupling()
    index = subsample(sample.held_out.nonzero().squeeze(1), max(1000, 2**16 // targets))
    covariates, y, weight = (part[index] for part in sample.positions[:3])
    mean = (y - residuals[index]).to(covariates)
    rows = _labelled(noise, (mean, noise.read(covariates), variance[index].to(mean)), y, weight)
    z = (rows.y - rows.mean) / rows.std
    hermite = _hermite(rows)
    # A quantile function that is not linear weakens a moderate correlation by about this factor.
    orders = torch.arange(1, len(hermite) + 1, device=z.device).unsqueeze(1)
    attenuation = (hermite.square() / orders).sum(0).clamp(min=0.1)
    if targets > MOST_TARGETS:
        factors = correlation_factors(z, weight * rows.known) / attenuation.sqrt().unsqueeze(1)
        return Coupling(factors=factors / factors.norm(dim=1, keepdim=True).clamp(min=1))
    correlation = of_normal_scores(shrunk_correlation(z, weight * rows.known), hermite)
    coupling = Coupling(correlation if targets > 1 else None)
    batches = list(_whole_rows(source, networks, noise)) if axes else []
    if not batches:
        return coupling
    coupling = coupling._replace(bands=_bands(batches, hermite, attenuation))
    return coupling._replace(damping=_damping(batches, coupling))


def _whole_rows(source: Source, networks: NetworkAverage, noise: NoiseModel) -> Iterator[Labelled]:
    """Predict validation rows with all their positions, up to 50 rows and a million values."""
    network = networks.network
    rows = 0
    values = 0
    for _, batch in network.batches.trimmed(source.batches(source.val_loader)):
        parts = networks.marginals([batch.x], False)
        y, weight = observed(batch.y, batch.weight, parts[0], network.layout)
        weight = torch.ones_like(y) if weight is None else weight
        if source.overlap is not None:
            weight = source.overlap.without_copies(y, weight)
        if y.ndim == network.readout.axes + 2 and weight.any():
            yield _labelled(noise, parts, y.clone(), weight)
            rows = rows + len(y)
            values = values + y.numel()
        if rows >= 50 and values > 2**20:
            return


def _coefficients(
    errors: Tensor, std: Tensor, known: Tensor, counts: torch.Size
) -> Iterable[tuple[int, Tensor]]:
    """Yield each band with its coefficients ``(n, K)``; NaN for a target that a row lacks."""
    axes = len(counts)
    sizes = errors.shape[1:-1]
    z = (errors / std).nan_to_num(0, 0, 0) * known
    level = weighted_level(z, std * known, axes)
    share = known.flatten(1, -2).double().mean(1, keepdim=True)
    values = hartley((z - level) * known, axes).flatten(1, -2) / share.sqrt()
    values[:, :1] = level.flatten(1, -2) * (share * sizes.numel()).sqrt() / (share > 0)
    band = bands_of(sizes, counts, z.device)
    for index in band.unique().tolist():
        own = values[:, band == index].flatten(0, 1)
        yield index, own[subsample(torch.arange(len(own), device=own.device), 4000)]


def _by_band(fields: Iterable[tuple[Tensor, Tensor, Tensor]], counts: torch.Size) -> list[Tensor]:
    """Return each band's coefficients, of errors that come with their sizes and their mask."""
    found: list[list[Tensor]] = [[] for _ in range(counts.numel())]
    for errors, std, known in fields:
        for band, values in _coefficients(errors, std, known, counts):
            found[band].append(values)
    # A band that no row had, as along an axis of one position, is like the one before it.
    joined: list[Tensor] = []
    for parts in found:
        joined.append(torch.cat(parts) if parts else joined[-1])
    return joined


def _size(values: Tensor) -> Tensor:
    """Return the standard deviation ``(K,)`` of the Gaussian with the same central interval."""
    reach = GAUSSIAN.icdf(values.new_tensor((1 + _LEVEL) / 2))
    size = values.abs().nanquantile(_LEVEL, 0, interpolation="higher") / reach
    return size.nan_to_num(1.0).clamp(min=1e-6)


def _density(batches: list[Labelled]) -> Tensor:
    """Return the chance ``(K,)`` that a known position's neighbour is known.

    It is near 1 for padding, and for scattered labels it is their share.
    """
    pairs = total = torch.full_like(batches[0].y.flatten(0, -2)[0], 1e-9)
    for batch in batches:
        for axis in range(1, batch.y.ndim - 1):
            known = batch.known.movedim(axis, 0)
            pairs = pairs + (known[1:] & known[:-1]).flatten(0, -2).sum(0)
            total = total + known[1:].flatten(0, -2).sum(0)
    return (pairs / total).clamp(min=0.01)


def _bands(batches: list[Labelled], hermite: Tensor, attenuation: Tensor) -> Tensor:
    """Return each band's covariance between the targets' normal scores, ``(..., K, K)``."""
    shapes = [batch.y.shape[1:-1] for batch in batches]
    counts = torch.Size(max(2, 1 + int(math.log2(max(own)))) for own in zip(*shapes))
    fields = ((batch.y - batch.mean, batch.std, batch.known) for batch in batches)
    coefficients = _by_band(fields, counts)
    seen = torch.stack([_size(own) for own in coefficients])
    # Scattered gaps and a bent quantile function both turn a share of the power into white noise.
    powers = seen.square()
    white = powers[bands_of(shapes[0], counts, seen.device)].mean(0)
    restored = white + (powers - white) / (attenuation * _density(batches))
    bands = []
    for own, size, std in zip(coefficients, seen, restored.maximum(powers / 4).sqrt()):
        correlation = shrunk_correlation((own / size).nan_to_num(), own.isfinite().double())
        bands.append(std[:, None] * of_normal_scores(correlation, hermite) * std)
    return torch.stack(bands).unflatten(0, counts)


def _damping(batches: list[Labelled], coupling: Coupling) -> Tensor | None:
    """Return a factor for each band in which the errors are much smaller than those of draws."""
    assert coupling.bands is not None
    counts = coupling.bands.shape[:-2]
    generator = torch.Generator(batches[0].y.device)
    generator.manual_seed(0)

    seen = []
    drawn = []
    positions = 0
    for law, mean, std, y, known in batches:
        # One size for each row, so that uneven sizes within it show.
        size = std.square().mean(tuple(range(1, y.ndim - 1)), True).sqrt().expand_as(y)
        seen.append((y - mean, size, known))
        # A row's first draw costs the most, so a few rows are drawn many times.
        some = slice(max(0, 2**14 - positions) // y[0].numel() + 2 * (not positions))
        law, std = law.rearranged(lambda part, some=some: part[:, some]), std[some]  # type: ignore[misc]
        if len(std):
            draws = law.from_normal(coupling.normal((16, *std.shape), std.to(law.locs), generator))
            drawn += [(own - mean[some], size[some], known[some]) for own in draws]
            positions += std.numel()
    sizes = [torch.stack(list(map(_size, _by_band(own, counts)))) for own in (seen, drawn)]
    ratio = sizes[0] / sizes[1]
    if (ratio >= _MOST_DAMPING).all():
        return None
    return ratio.where(ratio < _MOST_DAMPING, 1).unflatten(0, counts)
