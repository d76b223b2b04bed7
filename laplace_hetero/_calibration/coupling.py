"""Estimation of the Gaussian copula that couples a row's errors over its targets and positions.

The copula's correlation is the one that gives the draws the correlation of the held-out
standardized errors, after that has been shrunk towards its mean. The Hermite expansion of each
target's quantile function translates between the two correlations.

Over positions (the output's pixels or time steps), the errors are taken to the frequency domain by
a Hartley transform, and each *band* (an octave of frequencies along each axis) gets a covariance
between the targets. Scattered gaps in the labels turn some of the power into white noise, which is
corrected for. Where errors cancel in sums by more than the copula explains, the bands concerned are
damped.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.clipped import ClippedMixture
from .._math.correlation import (
    MOST_TARGETS,
    copula_correlation,
    correlation_factors,
    shrunk_correlation,
)
from .._math.coupling import Coupling, bands_of, hartley, weighted_level
from .._math.hermite import hermite as hermite_of
from .._math.layout import Layout
from .._math.noise import GAUSSIAN
from .._math.subsample import subsample
from .._network.batches import targets_and_weights
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .sample import Sample, Source

# A band's standard deviation is chosen so that central intervals of this level cover rightly.
_LEVEL = 0.9
# A band is damped if the observed errors in it are under this share of the size of drawn errors.
_MOST_DAMPING = 0.75


class LabelledPrediction(NamedTuple):
    """A predictive distribution, its moments and the labels, each ``(B, ..., K)``.

    ``known`` marks the values that have a label and are not predicted with certainty.
    """

    distribution: ClippedMixture
    mean: Tensor
    std: Tensor
    y: Tensor
    known: Tensor


def _labelled(
    noise: NoiseModel, parts: tuple[Tensor, ...], y: Tensor, weight: Tensor
) -> LabelledPrediction:
    """Pair the labels ``y`` with the predictive distribution that the ``noise`` model gives.

    ``parts`` are the networks' mean, the noise model's parameters and the mean's variance.
    """
    center, parameters, variance = parts
    distribution = noise.distribution_of(center, parameters, variance, Layout())
    mean, aleatoric, epistemic, *_ = noise.split(center, parameters, variance)
    std = (aleatoric + epistemic).sqrt()
    # A certain prediction, whose error is rounding, says nothing of how errors move.
    known = (weight > 0) & (std.square() > 100 * noise.rounding(mean))
    return LabelledPrediction(distribution, mean.double(), std.double(), y.double(), known)


def _hermite_coefficients(rows: LabelledPrediction) -> Tensor:
    """Return the Hermite coefficients ``(H, K)`` of each target's standardized quantile function.

    ``H`` counts the orders of the expansion, in the normal score. The coefficients are root mean
    squares over a subsample of the rows, and their squares sum to 1.
    """
    some = subsample(torch.arange(len(rows.y), device=rows.y.device), 2**12 // rows.y.shape[1] + 8)
    distribution = rows.distribution.rearranged(lambda part: part[..., some, :])
    variance = rows.std[some].square().to(distribution.locs)
    coefficients = hermite_of(distribution.from_normal, variance).double()
    sizes = (coefficients / rows.std[some]).square().mul(rows.known[some]).sum(1) + 1e-30
    return (sizes / sizes.sum(0)).sqrt() * coefficients.sum(1).sign()


def fit_coupling(
    source: Source, sample: Sample, networks: NetworkAverage, residuals: Tensor, variance: Tensor
) -> Coupling:
    """Fit the Gaussian copula of a row's errors, over its targets and any pixels or time steps.

    ``residuals`` and ``variance`` ``(N, K)`` are the errors of the networks' mean on the rows in
    ``sample``, and that mean's calibrated variance. Beyond ``MOST_TARGETS`` targets, the
    correlation is kept as low-rank factors, and pixels or time steps are not coupled.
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
    hermite = _hermite_coefficients(rows)
    # A quantile function that is not linear weakens a moderate correlation by about this factor.
    orders = torch.arange(1, len(hermite) + 1, device=z.device).unsqueeze(1)
    attenuation = (hermite.square() / orders).sum(0).clamp(min=0.1)

    if targets > MOST_TARGETS:
        factors = correlation_factors(z, weight * rows.known) / attenuation.sqrt().unsqueeze(1)
        return Coupling(factors=factors / factors.norm(dim=1, keepdim=True).clamp(min=1))
    correlation = copula_correlation(shrunk_correlation(z, weight * rows.known), hermite)
    coupling = Coupling(correlation if targets > 1 else None)
    if not axes:
        return coupling

    batches = list(_whole_rows(source, networks, noise))
    if not batches:
        return coupling
    coupling = coupling._replace(bands=_band_covariances(batches, hermite, attenuation))
    return coupling._replace(damping=_damping(batches, coupling))


def _whole_rows(
    source: Source, networks: NetworkAverage, noise: NoiseModel
) -> Iterator[LabelledPrediction]:
    """Yield predictions of whole validation rows, until there are 50 rows and a million values.

    A whole row has all its pixels or time steps, which their correlation is estimated from.
    """
    network = networks.network
    rows = 0
    values = 0
    for _, batch in network.batches.trimmed(source.batches(source.val_loader)):
        parts = networks.marginals([batch.x], False)
        y, weight = targets_and_weights(batch.y, batch.weight, parts[0], network.layout)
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


def _interval_std(values: Tensor) -> Tensor:
    """Return a robust standard deviation ``(K,)`` of zero-mean ``values`` ``(n, K)``.

    A Gaussian with that deviation has the same central interval of probability ``_LEVEL`` as the
    values.
    """
    reach = GAUSSIAN.icdf(values.new_tensor((1 + _LEVEL) / 2))
    size = values.abs().nanquantile(_LEVEL, 0, interpolation="higher") / reach
    return size.nan_to_num(1.0).clamp(min=1e-6)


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


def _band_covariances(
    batches: list[LabelledPrediction], hermite: Tensor, attenuation: Tensor
) -> Tensor:
    """Return the covariance ``(..., K, K)`` of the targets' normal scores, by frequency band.

    The bands are octaves of frequency over a row's pixels or time steps. ``hermite`` expands each
    target's quantile function, and ``attenuation`` is the factor by which that function weakens a
    correlation. Both serve to turn the errors' covariance into that of their normal scores.
    """
    shapes = [batch.y.shape[1:-1] for batch in batches]
    counts = torch.Size(max(2, 1 + int(math.log2(max(lengths)))) for lengths in zip(*shapes))
    fields = ((batch.y - batch.mean, batch.std, batch.known) for batch in batches)
    coefficients = _by_band(fields, counts)
    observed_stds = torch.stack([_interval_std(values) for values in coefficients])

    # Scattered gaps and a non-linear quantile function turn some of the power into white noise.
    powers = observed_stds.square()
    white = powers[bands_of(shapes[0], counts, powers.device)].mean(0)
    restored = white + (powers - white) / (attenuation * _neighbour_probability(batches))
    stds = restored.maximum(powers / 4).sqrt()

    bands = []
    for values, observed_std, std in zip(coefficients, observed_stds, stds):
        z = (values / observed_std).nan_to_num()
        correlation = shrunk_correlation(z, values.isfinite().double())
        bands.append(std[:, None] * copula_correlation(correlation, hermite) * std)
    return torch.stack(bands).unflatten(0, counts)


def _damping(batches: list[LabelledPrediction], coupling: Coupling) -> Tensor | None:
    """Return factors ``(..., K)`` that shrink the frequency bands in which draws vary too much.

    The frequencies are over a row's pixels or time steps. A band's factor is the ratio of the
    observed errors' size to the size of errors drawn from the copula ``coupling``, or 1 if the
    ratio is at least ``_MOST_DAMPING``. The result is None if no band is damped.
    """
    assert coupling.bands is not None
    counts = coupling.bands.shape[:-2]
    generator = torch.Generator(batches[0].y.device)
    generator.manual_seed(0)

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

    seen_stds = torch.stack([_interval_std(values) for values in _by_band(seen, counts)])
    drawn_stds = torch.stack([_interval_std(values) for values in _by_band(drawn, counts)])
    ratio = seen_stds / drawn_stds
    if (ratio >= _MOST_DAMPING).all():
        return None
    return ratio.where(ratio < _MOST_DAMPING, 1).unflatten(0, counts)
