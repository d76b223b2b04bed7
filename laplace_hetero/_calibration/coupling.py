"""Estimation of the Gaussian copula that couples a row's errors over its targets and positions.

The copula's correlation is the one that gives the draws the correlation of the held-out
standardized errors, after that has been shrunk towards its mean. The Hermite expansion of each
target's quantile function translates between the two correlations. ``spectrum.py`` estimates the
part over pixels or time steps.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._math.correlation import (
    MOST_TARGETS,
    copula_correlation,
    correlation_factors,
    shrunk_correlation,
)
from .._math.coupling import Coupling
from .._math.hermite import hermite as hermite_of
from .._math.layout import Layout
from .._math.subsample import subsample
from .._network.batches import targets_and_weights
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .sample import Sample, Source
from .spectrum import FAR, LabelledPrediction, with_bands, with_damping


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

    if targets > MOST_TARGETS:
        # A non-linear quantile function weakens a moderate correlation by about this factor.
        orders = torch.arange(1, len(hermite) + 1, device=z.device).unsqueeze(1)
        attenuation = (hermite.square() / orders).sum(0).clamp(min=0.1)
        factors = correlation_factors(z, weight * rows.known) / attenuation.sqrt().unsqueeze(1)
        return Coupling(factors=factors / factors.norm(dim=1, keepdim=True).clamp(min=1))
    correlation = copula_correlation(shrunk_correlation(z, weight * rows.known), hermite)
    coupling = Coupling(correlation if targets > 1 else None)
    if not axes:
        return coupling

    # The loader still has the wild labels, which lie far beyond the screened sample's errors.
    limit = FAR * z.where(rows.known, 0).abs().amax(0)
    batches = [batch.within(limit) for batch in _whole_rows(source, networks, noise)]
    if not batches:
        return coupling
    coupling = with_bands(coupling, batches, hermite)
    return with_damping(coupling, batches)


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
