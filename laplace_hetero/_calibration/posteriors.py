"""Each network's Laplace posterior over its mean, and the step to its linearized optimum.

The noise counts as known here: it is Gaussian, with the preliminary standard deviation that
``scale.py`` predicts. The prior has one precision, which the evidence chooses, after
``weight_units.py`` has rescaled layers with unusually large or small weights.
"""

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

# The most dimensions of the mean's correction, without and with `refit_mean`.
_CORRECTION_SIZE = {False: 800, True: 2500}
# A residual beyond this many standard deviations is weighted down, by the square of its size.
_FAR = 6.0


def _units(source: Source) -> list[WeightUnits]:
    pairs = zip(source.networks, source.choices)
    return [weight_units(network, choice.last_layers) for network, choice in pairs]


def _precision(scale: Scale, positions: Positions) -> Tensor:
    """Return the noise's inverse variance ``(N, K)``, by the preliminary noise model ``scale``."""
    return scale(positions.covariates) ** -2


def fit_corrections(source: Source, sample: Sample, scale: Scale) -> list[Correction]:
    """Return each network's step to its linearized optimum, with the residuals after that step.

    A step is a change of the weights, by ridge regression of the residuals on the Jacobian. Steps
    are fitted if the user asks for ``refit_mean``. They are also fitted for a single network whose
    posterior covers more than its last layer, since the step then estimates the mean's remaining
    error at little cost. Otherwise, or without training rows or their Jacobians, the list is empty.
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
    std = precision.rsqrt()
    precision /= (precision * positions.residuals.square() / _FAR**2).clamp(min=1)
    centring_weight = weight * precision * std * ~sample.held_out.unsqueeze(1)

    corrections = []
    each = zip(source.networks, _units(source), positions.jacobians, positions.means.unbind(-1))
    for network, units, jacobian, mean in each:
        scaled = units.scaled(jacobian)
        size = _CORRECTION_SIZE[refit]
        # Skewed errors have a robust centre off their mean. The noise model learns that offset, so
        # it is taken out of the regression, as a multiple of the noise's scale.
        total = (centring_weight * (positions.y - mean)).sum(0)
        center = std * total / (centring_weight * std).sum(0).clamp(min=1e-300)
        errors = positions.y - mean - center
        correction = correct_mean(scaled, errors, precision, weight, sample.held_out, size)
        step = correction.step
        if not units.uniform:
            step = units.restored(step, network.sizes)
        corrections.append(Correction(step, correction.residuals + center))
    return corrections


def _training_rows(source: Source, sample: Sample) -> Iterator[Positions]:
    """Yield the data points whose curvature is summed: of the training rows, if there are any.

    Otherwise the validation rows stand in. The subsample in memory, ``sample``, serves if it has
    Jacobians and holds the whole loader. For a last-layer posterior a part of the loader will do,
    with its rows' weights scaled up. In any other case the loader is read again.
    """
    only_validation = source.train_loader is None
    share = sample.shares[0]
    if sample.positions.jacobians and (share == 1 or sample.network.last_layer):
        positions = sample.positions.take((sample.held_out == only_validation).nonzero().squeeze(1))
        yield positions._replace(weight=positions.weight / share)
        return
    yield from source.stream(validation=only_validation)


def fit_posteriors(source: Source, sample: Sample, scale: Scale) -> tuple[list[FittedModel], float]:
    """Return each network's posterior, and how far the first overstates an average's variance.

    The Fisher information of each mean is summed in as many passes as its structure takes. The
    overstatement is the posterior variance of the rows' precision-weighted average, over the
    variance that their noise gives that average. It is at most 1 for a full curvature, and can be
    more for an approximate one.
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
            average_weight = root.square() * unit
            jacobian = positions.jacobians[0].double()
            direction = direction + torch.cat(jacobian.weighted_sum(average_weight.unsqueeze(1)))
            information += float((average_weight * unit).sum())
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
    """Return the fit under the user's prior precision, or else under the one of highest evidence.

    The evidence chooses one precision for all the weights, after each tensor is divided by its
    scale in ``units``.
    """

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
    """Return ``sample`` and the networks' average posterior variance at its points, ``(N, K)``.

    The variance is 0 at training points. If the Jacobians were too large to keep, the validation
    rows are read again, and the sample that is returned holds a new draw of their points.
    """

    def average(positions: Positions) -> Tensor:
        total = torch.zeros_like(positions.y)
        for fitted, jacobian in zip(members, positions.jacobians):
            roots = fitted.posterior.roots(jacobian)
            total += torch.cat([root.values.double().square().sum(-1).squeeze(1) for root in roots])
        return total / len(members)

    def with_variance(positions: Positions) -> Positions:
        """Put the posterior variance in the ``jacobians`` field, to be subsampled with the rows."""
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
    if source.train_loader is None:
        # The posterior has seen these rows, so each gets its leave-one-out variance.
        counts = sample.errors.weight / sample.shares[0]
        leverage = counts * variance * _precision(scale, sample.positions)
        variance = variance / (1 - leverage).clamp(min=0.01)
    return sample, variance
