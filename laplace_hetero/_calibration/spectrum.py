"""Estimation of the spectrum of a row's errors, which correlates its pixels or time steps.

Over positions (the output's pixels or time steps), the errors are taken to the frequency domain by
a Hartley transform, and each *band* (an octave of frequencies along each axis) gets a covariance
between the targets. Scattered gaps in the labels turn some of the power into white noise, which is
corrected for. Where errors cancel in sums by more than the copula explains, the bands concerned are
damped. Spectra are compared at a variance of 1, since the marginal distributions set the variance.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.clipped import ClippedMixture
from .._math.correlation import copula_correlation, shrunk_correlation
from .._math.coupling import Coupling, bands_of, hartley, weighted_level
from .._math.interpolation import interpolate
from .._math.subsample import subsample
from .folds import LEAST_ROWS

# A band is damped if the observed errors in it are under this share of the size of drawn errors.
_MOST_DAMPING = 0.75
# An error lies far beyond others if it is this many times as large as the largest of them.
FAR = 2
# A correction leaves a band at least this share of its power, since it might make that negative.
_LEAST_KEPT = 0.25


class LabelledPrediction(NamedTuple):
    """A predictive distribution, its moments and the labels, each ``(B, ..., K)``.

    ``known`` marks the values that have a label and are not predicted with certainty.
    """

    distribution: ClippedMixture
    mean: Tensor
    std: Tensor
    y: Tensor
    known: Tensor

    def within(self, limit: Tensor) -> "LabelledPrediction":
        """Treat labels that are over ``limit`` ``(K,)`` standard deviations off as missing."""
        is_near = (self.y - self.mean).abs() <= limit * self.std
        return self._replace(known=self.known & is_near)


def _coefficients(
    errors: Tensor, std: Tensor, known: Tensor, counts: torch.Size
) -> Iterable[tuple[int, Tensor]]:
    """Yield each frequency band's index, and the standardized errors' Hartley coefficients in it.

    The transform, a real-valued Fourier transform, runs over each row's pixels or time steps.
    ``counts`` has the number of bands (octaves) along each of those axes. A band's ``n``
    coefficients, from all the rows, are ``(n, K)``. The constant coefficient stands for the sum of
    the row's errors, and the others transform the deviations from their average. A target for which
    a row has no label gets NaN.
    """
    axes = len(counts)
    sizes = errors.shape[1:-1]
    z = (errors / std).nan_to_num(0, 0, 0) * known
    level = weighted_level(z, std * known, axes)
    share = known.flatten(1, -2).double().mean(1, keepdim=True)

    values = hartley((z - level) * known, axes).flatten(1, -2) / share.sqrt()
    values[:, :1] = level.flatten(1, -2) * (share * sizes.numel()).sqrt() / (share > 0)

    band = bands_of(sizes, counts, z.device)
    for index in band.unique().tolist():
        in_band = values[:, band == index].flatten(0, 1)
        yield index, in_band[subsample(torch.arange(len(in_band), device=in_band.device), 4000)]


def _by_band(fields: Iterable[tuple[Tensor, Tensor, Tensor]], counts: torch.Size) -> list[Tensor]:
    """Return the errors' Hartley coefficients ``(n, K)`` in each band of frequencies.

    The transform, a real-valued Fourier transform, runs over each row's pixels or time steps, and
    ``counts`` has the number of bands along each of those axes. ``fields`` has batches of errors,
    their predicted standard deviations, and masks of the labelled values.
    """
    found: list[list[Tensor]] = [[] for _ in range(counts.numel())]
    for errors, std, known in fields:
        for band, values in _coefficients(errors, std, known, counts):
            found[band].append(values)

    # A band that no row had, as along an axis of one position, copies the band before it.
    joined: list[Tensor] = []
    for parts in found:
        if parts:
            joined.append(torch.cat(parts))
        else:
            joined.append(joined[-1])
    return joined


def _power(values: Tensor) -> Tensor:
    """Return the mean square ``(K,)`` of one band's coefficients ``(n, K)``, of which some are NaN.

    Of ``LEAST_ROWS`` or more, the largest counts as at most ``FAR`` times the next. Otherwise a
    single image with an offset would decide the interval of every total.
    """
    sizes = values.abs()
    if len(sizes) >= LEAST_ROWS:
        second = sizes.nan_to_num().topk(2, 0).values[1]
        is_capped = sizes.isfinite().sum(0) >= LEAST_ROWS
        sizes = sizes.minimum(FAR * second).where(is_capped, sizes)
    return sizes.square().nanmean(0).nan_to_num(1.0).clamp(min=1e-12)


def _powers(coefficients: list[Tensor]) -> Tensor:
    """Return the spectrum ``(bands, K)`` that each frequency band's ``coefficients`` show."""
    return torch.stack([_power(values) for values in coefficients])


def _with_unit_variance(powers: Tensor, band: Tensor) -> Tensor:
    """Scale a spectrum ``(bands, K)`` to the variance 1. ``band`` has each frequency's band."""
    return powers / powers[band].mean(0)


def _neighbour_probability(batches: list[LabelledPrediction]) -> Tensor:
    """Return the probability ``(K,)`` that a labelled pixel or time step has a labelled neighbour.

    It is near 1 if labels are missing only as padding. For scattered labels it is the share of the
    values that have a label.
    """
    pairs = total = torch.full_like(batches[0].y.flatten(0, -2)[0], 1e-9)
    for batch in batches:
        for axis in range(1, batch.y.ndim - 1):
            known = batch.known.movedim(axis, 0)
            pairs = pairs + (known[1:] & known[:-1]).flatten(0, -2).sum(0)
            total = total + known[1:].flatten(0, -2).sum(0)
    return (pairs / total).clamp(min=0.01)


def _score_correlation(correlation: Tensor, hermite: Tensor) -> Tensor:
    """Return the correlation of two normal scores that gives one target's draws ``correlation``.

    That is ``(n, K)``, and ``hermite`` ``(orders, K)`` expands each target's quantile function. The
    map is tabulated and inverted. Below 0 it need not be monotone, so its tangent at 0 is used.
    """
    grid = torch.linspace(0, 1, 1025, dtype=hermite.dtype, device=hermite.device)
    orders = torch.arange(1, len(hermite) + 1, device=hermite.device).unsqueeze(1)
    reached = hermite.square().T @ grid**orders
    knots = torch.cat([-hermite[:1].square().T, reached], 1)
    scores = torch.cat([-grid[-1:], grid]).expand_as(knots)
    return interpolate(correlation.T, knots, scores).T


def score_powers(powers: Tensor, band: Tensor, sizes: torch.Size, hermite: Tensor) -> Tensor:
    """Return the spectrum ``(bands, K)`` of normal scores whose draws have the spectrum ``powers``.

    ``band`` has the band of each frequency, on axes of these ``sizes``. ``hermite`` expands each
    target's quantile function. The correlation is translated at each lag.
    """
    scale = math.sqrt(len(band))
    by_lag = hartley(powers[band].unflatten(0, sizes), len(sizes)) / scale
    translated = _score_correlation(by_lag.flatten(0, -2), hermite).unflatten(0, sizes)
    spectrum = hartley(translated, len(sizes)).flatten(0, -2) * scale
    index = band.unsqueeze(1).expand_as(spectrum)
    return powers.scatter_reduce(0, index, spectrum, "mean", include_self=False)


def _median_sizes(batches: list[LabelledPrediction]) -> torch.Size:
    """Return the shape of the pixels or time steps in a row of median size, weighted by labels."""
    ordered = sorted(batches, key=lambda batch: batch.y[0].numel())
    labels = torch.stack([batch.known.sum() for batch in ordered]).cumsum(0)
    middle = int((2 * labels < labels[-1]).sum())
    return ordered[middle].y.shape[1:-1]


def with_bands(coupling: Coupling, batches: list[LabelledPrediction], hermite: Tensor) -> Coupling:
    """Add the covariance of the targets' normal scores in each frequency band to a ``coupling``.

    The bands are octaves of frequency over a row's pixels or time steps. ``hermite`` expands each
    target's quantile function, to turn the errors' covariance into that of their normal scores.
    """
    shapes = [batch.y.shape[1:-1] for batch in batches]
    counts = torch.Size(max(2, *lengths).bit_length() for lengths in zip(*shapes))
    sizes = _median_sizes(batches)
    band = bands_of(sizes, counts, hermite.device)
    fields = ((batch.y - batch.mean, batch.std, batch.known) for batch in batches)
    coefficients = _by_band(fields, counts)
    observed = _powers(coefficients)

    # Scattered gaps turn some power of the deviations from a row's average into white noise.
    white = observed[band[1:]].mean(0).nan_to_num()
    restored = white + (observed - white) / _neighbour_probability(batches)
    powers = _with_unit_variance(restored.maximum(_LEAST_KEPT * observed), band)
    of_scores = score_powers(powers, band, sizes, hermite).maximum(_LEAST_KEPT * powers)
    stds = _with_unit_variance(of_scores, band).sqrt()

    bands = []
    for values, power, std in zip(coefficients, observed, stds):
        z = (values / power.sqrt()).nan_to_num()
        correlation = shrunk_correlation(z, values.isfinite().double())
        bands.append(std[:, None] * copula_correlation(correlation, hermite) * std)
    other_power = stds.square()[band[1:]].mean(0).nan_to_num(1.0)
    return coupling._replace(bands=torch.stack(bands).unflatten(0, counts), other_power=other_power)


def with_damping(coupling: Coupling, batches: list[LabelledPrediction]) -> Coupling:
    """Add factors to a ``coupling`` that shrink the frequency bands in which draws vary too much.

    The frequencies are over a row's pixels or time steps. A band is damped to the size of the
    observed errors, if that is under ``_MOST_DAMPING`` times the size of errors drawn from the
    copula. All the factors are then scaled so that rows of the median size keep their variance.
    """
    assert coupling.bands is not None
    counts = coupling.bands.shape[:-2]
    generator = torch.Generator(batches[0].y.device)
    generator.manual_seed(0)

    # The rows to draw come first, and should have about the size that the spectrum was fitted for.
    sizes = _median_sizes(batches)
    batches = sorted(batches, key=lambda batch: abs(batch.y.shape[1:-1].numel() - sizes.numel()))

    seen = []
    drawn = []
    positions = 0
    for distribution, mean, std, y, known in batches:
        # Each row is standardized by one size, so that uneven sizes within the row show.
        size = std.square().mean(tuple(range(1, y.ndim - 1)), True).sqrt().expand_as(y)
        seen.append((y - mean, size, known))
        # A row's first draw costs the most, so a few rows are drawn many times.
        some = slice(max(0, 2**14 - positions) // y[0].numel() + 2 * (not positions))
        distribution = distribution.rearranged(lambda part, some=some: part[:, some])  # type: ignore[misc]
        std = std[some]
        if len(std):
            scores = coupling.normal((16, *std.shape), std.to(distribution.locs), generator)
            draws = distribution.from_normal(scores)
            drawn += [(draw - mean[some], size[some], known[some]) for draw in draws]
            positions += std.numel()

    band = bands_of(sizes, counts, coupling.bands.device)
    seen_powers = _with_unit_variance(_powers(_by_band(seen, counts)), band)
    drawn_powers = _with_unit_variance(_powers(_by_band(drawn, counts)), band)
    is_damped = seen_powers < _MOST_DAMPING**2 * drawn_powers
    if not is_damped.any():
        return coupling
    powers = _with_unit_variance(seen_powers.where(is_damped, drawn_powers), band)
    return coupling._replace(damping=(powers / drawn_powers).sqrt().unflatten(0, counts))
