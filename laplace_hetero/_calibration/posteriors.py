"""Each network's Laplace posterior over its mean, under a noise that counts as known."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._inference.fit import Fit, Totals
from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._inference.prior_search import maximize_evidence
from .._math.jacobian import Block, Jacobian
from .._structures.base import InaccurateError
from .._warnings import DataWarning
from .correction import Correction, correct_mean
from .defaults import choose_approximation
from .positions import Positions, draw_positions, merged
from .sample import Sample, Source
from .scale import Scale
from .screening import screened
from .weight_units import WeightUnits, weight_units

# The dimensions in which the mean is corrected: to estimate its error, and to refit it.
_CORRECTION_SIZE = {False: 800, True: 2500}
# A residual beyond this many standard deviations pulls the mean ever less.
_FAR = 6.0


def _units(source: Source) -> list[WeightUnits]:
    pairs = zip(source.networks, source.choices)
    return [weight_units(network, choice.last_layers) for network, choice in pairs]


def _precision(scale: Scale, positions: Positions) -> Tensor:
    return scale(positions.covariates) ** -2


def fit_corrections(source: Source, sample: Sample, scale: Scale) -> list[Correction]:
    """Return each network's step to its linearized optimum, with the residuals after it.

    That is done where it was asked for, or is cheap and says much: for one network's many layers.
    """
    positions = sample.positions
    weight = sample.errors.weight
    refit = source.request.refit_mean
    wanted = refit or (len(source.networks) == 1 and not sample.network.last_layer)
    if not (wanted and positions.jacobians and weight[~sample.held_out].any()):
        return []
    if refit and sample.shares[0] < 1:
        warnings.warn(
            f"The mean is refitted on a random {sample.shares[0]:.0%} of the training values, "
            "which is as many as are kept in memory.",
            DataWarning,
            stacklevel=3,
        )
    precision = _precision(scale, positions)
    corrections = []
    spread = precision.rsqrt()
    precision /= (precision * positions.residuals.square() / _FAR**2).clamp(min=1)
    pull = weight * precision * spread * ~sample.held_out.unsqueeze(1)
    each = zip(source.networks, _units(source), positions.jacobians, positions.means.unbind(-1))
    for network, units, jacobian, mean in each:
        scaled = units.scaled(jacobian)
        size = _CORRECTION_SIZE[refit]
        # Skewed errors have a robust centre off their mean. That is the noise model's to learn.
        center = (
            spread * (pull * (positions.y - mean)).sum(0) / (pull * spread).sum(0).clamp(min=1e-300)
        )
        errors = positions.y - mean - center
        found = correct_mean(scaled, errors, precision, weight, sample.held_out, size)
        step = found.step if units.uniform else units.restored(found.step, network.sizes)
        corrections.append(Correction(step, found.residuals + center))
    return corrections


def _training_rows(source: Source, sample: Sample) -> Iterator[Positions]:
    """Yield the positions whose curvature is summed. The sample will do for a last layer."""
    alone = source.train_loader is None
    share = sample.shares[0]
    if sample.positions.jacobians and (share == 1 or sample.network.last_layer):
        own = sample.positions.take((sample.held_out == alone).nonzero().squeeze(1))
        yield own._replace(weight=own.weight / share)
        return
    yield from source.stream(validation=alone)


def fit_posteriors(source: Source, sample: Sample, scale: Scale) -> tuple[list[FittedModel], float]:
    """Sum the Fisher of each network's mean, in the passes that its structure takes.

    Also return the first posterior's variance of the rows' weighted average, over the variance that
    their noise gives it. That is at most 1 for a full curvature, and more for an approximate one.
    """
    fits = []
    targets = sample.positions.y.shape[1]
    unit = sample.errors.unit
    for choice, network in zip(source.choices, source.networks):
        most = targets if choice.tracer.by_target else 1
        groups = min([most, *(jacobian.groups for jacobian in sample.positions.jacobians)])
        approximation = choose_approximation(source.request, choice, targets, groups)
        curvature = approximation.empty_curvature(network, groups)
        fits.append(Fit(approximation, network, curvature, targets, Totals()))
    waiting = list(enumerate(fit.curvature for fit in fits))
    while waiting:
        direction = unit.new_zeros(())
        information = 0.0
        for positions in _training_rows(source, sample):
            weight = sample.noisy_weight(positions)
            root = (weight * _precision(scale, positions)).sqrt()
            pull = root.square() * unit
            jacobian = positions.jacobians[0].double()
            direction = direction + torch.cat(jacobian.weighted_sum(pull.unsqueeze(1)))
            information += float((pull * unit).sum())
            for index, curvature in waiting:
                curvature.add(positions.jacobians[index].scaled(root), weight)
        waiting = [pair for pair in waiting if pair[1].wants_second_pass()]
    for fit in fits:
        fit.curvature.finish()
    options = source.request.options
    members = [_with_prior(fit, units, options) for fit, units in zip(fits, _units(source))]
    average = (direction / max(information, 1e-300) ** 0.5).to(sample.network.dtype)
    return members, float(members[0].posterior.whiten(average[None]).square().sum())


def _with_prior(fit: Fit, units: WeightUnits, options: Mapping[str, Any]) -> FittedModel:
    """Return the fit under the given prior, or the evidence's best one in these units."""

    def vector(name: str, usual: float) -> Tensor:
        like = units.center
        value = torch.as_tensor(options.get(name, usual), dtype=like.dtype, device=like.device)
        return torch.atleast_1d(value)

    prior = Prior(vector("prior_precision", 1.0), vector("prior_mean", 0.0)).frozen()
    prior.check_values()
    if "prior_precision" in options:
        return FittedModel(fit, prior)
    if units.center.any() and "prior_mean" not in options:
        prior = prior._replace(mean=units.center)
    if len(set(units.scales)) > 1 and fit.approximation.structure == "gp":
        raise InaccurateError(
            'The layers\' weights differ greatly in size, but "gp" has one prior for all of them. '
            "Leave `hessian_structure` out, or train on standardized inputs and labels."
        )
    if not units.uniform and fit.approximation.structure != "gp":
        prior = prior._replace(precision=prior.precision.new_tensor(units.scales) ** -2)
    return maximize_evidence(FittedModel(fit, prior), together=True)


def posterior_variance(
    source: Source, sample: Sample, scale: Scale, members: list[FittedModel]
) -> tuple[Sample, Tensor]:
    """Return the members' average posterior variance ``(N, K)``, or 0 at a training position.

    If the Jacobians were too large to keep, the validation rows are read again. So the sample that
    the variance belongs to is returned with it.
    """

    def average(positions: Positions) -> Tensor:
        total = torch.zeros_like(positions.y)
        for fitted, jacobian in zip(members, positions.jacobians):
            roots = fitted.posterior.roots(jacobian)
            total += torch.cat([root.values.double().square().sum(-1).squeeze(1) for root in roots])
        return total / len(members)

    def with_variance(positions: Positions) -> Positions:
        return positions._replace(jacobians=[Jacobian([Block(average(positions).unsqueeze(1))])])

    if sample.positions.jacobians:
        held = average(sample.positions.take(sample.held_out.nonzero().squeeze(1)))
    else:
        stream = map(with_variance, source.stream(validation=True))
        valid = merged(draw_positions(stream, needs_jacobians=True)[0])
        held = valid.jacobians[0].blocks[0].grads.squeeze(1)
        sample = screened(sample.with_validation(valid), scale)
    variance = torch.zeros_like(sample.positions.y)
    variance[sample.held_out] = held
    if source.train_loader is None:  # The posterior has seen these rows, so each is left out.
        counts = sample.errors.weight / sample.shares[0]
        leverage = counts * variance * _precision(scale, sample.positions)
        variance = variance / (1 - leverage).clamp(min=0.01)
    return sample, variance
