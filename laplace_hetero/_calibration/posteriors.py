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
from .._math.jacobian import Jacobian
from .._warnings import CalibrationWarning, DataWarning
from .correction import correct_mean
from .defaults import choose_approximation
from .noise import NoiseModel
from .rows import Rows
from .sample import Sample
from .weight_units import WeightUnits, weight_units

# The dimensions in which the mean is corrected: to estimate its error, and to refit it.
_CORRECTION_SIZE = {False: 800, True: 2500}
# A residual beyond this many standard deviations pulls the mean ever less.
_FAR = 6.0


def _units(rows: Rows) -> list[WeightUnits]:
    return [weight_units(n, choice.last_layers) for n, choice in zip(rows.networks, rows.chosen)]


def corrected_means(rows: Rows, log_variance: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """Return each network's step to its linearized optimum, and the residuals after it.

    That is done where it was asked for, or is cheap and says much: for one network's many layers.
    """
    sample, refit = rows.sample, rows.request.refit_mean
    wanted = refit or (len(rows.networks) == 1 and not rows.networks[0].last_layer)
    if not (wanted and sample.jacobians and rows.weight[~rows.held_out].any()):
        return [], None
    if refit and rows.shares[0] < 1:
        warnings.warn(
            f"The mean is refitted on a random {rows.shares[0]:.0%} of the training values, which "
            "is as many as are kept in memory.",
            DataWarning,
            stacklevel=3,
        )
    precision, steps, residuals = (-log_variance).exp(), [], []
    precision /= (precision * sample.residuals.square() / _FAR**2).clamp(min=1)
    each = zip(rows.networks, _units(rows), sample.jacobians, sample.means.unbind(-1))
    for network, units, jacobian, mean in each:
        errors = sample.y - mean
        step, after = correct_mean(
            units.scaled(jacobian),
            errors,
            precision,
            rows.weight,
            rows.held_out,
            _CORRECTION_SIZE[refit],
        )
        steps.append(step if units.uniform else units.restored(step, network.sizes))
        residuals.append(after)
    return steps, torch.stack(residuals, -1)


def _training_rows(
    rows: Rows, noise: NoiseModel, log_variance: Tensor
) -> Iterator[tuple[list[Jacobian], Tensor, Tensor]]:
    """Yield Jacobians, weights and the noise's log-variance. A sample will do for a last layer."""
    alone, share = rows.train_loader is None, rows.shares[0]
    if rows.sample.jacobians and (share == 1 or rows.networks[0].last_layer):
        own = (rows.held_out if alone else ~rows.held_out).nonzero().squeeze(1)
        yield rows.sample.take(own).jacobians, rows.weight[own] / share, log_variance[own]
        return
    if isinstance(rows.train_loader, Iterator):
        raise ValueError(
            "`train_loader` has too many rows to keep, and is used up after one pass. Pass a "
            "DataLoader."
        )
    for part in rows.stream(rows.val_loader if rows.train_loader is None else rows.train_loader):
        gains = part.covariates[:, -part.y.shape[1] :]
        weight = part.weight * (True if rows.exact is None else gains >= rows.exact.threshold)
        yield part.jacobians, weight, noise(part.covariates[:, rows.columns]).double()


def fit_posteriors(rows: Rows, noise: NoiseModel, log_variance: Tensor) -> list[FittedModel]:
    """Sum the Fisher of each network's mean, in the passes that its structure takes."""
    fits, targets = [], rows.weight.shape[1]
    for choice, network in zip(rows.chosen, rows.networks):
        groups = min(
            [targets if choice.tracer.by_target else 1, *(j.groups for j in rows.sample.jacobians)]
        )
        approximation = choose_approximation(rows.request, choice, rows.sample.weight, groups)
        curvature = approximation.empty_curvature(network, groups)
        fits.append(Fit(approximation, network, curvature, targets, Totals()))
    waiting = list(enumerate(fit.curvature for fit in fits))
    while waiting:
        for jacobians, weight, s in _training_rows(rows, noise, log_variance):
            for index, curvature in waiting:
                curvature.add(
                    jacobians[index].scaled(weight.sqrt() * (-s / 2).exp()), weight.amax(1)
                )
        waiting = [pair for pair in waiting if pair[1].wants_second_pass()]
    for fit in fits:
        fit.curvature.finish()
    return [_with_prior(fit, units, rows.request.options) for fit, units in zip(fits, _units(rows))]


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
    if not units.uniform and fit.approximation.structure == "gp":
        warnings.warn(
            'The layers\' weights differ greatly in size, but "gp" has one prior for all, so the '
            "epistemic variance may be far off. Leave `hessian_structure` out.",
            CalibrationWarning,
            stacklevel=3,
        )
    elif not units.uniform:
        prior = prior._replace(precision=prior.precision.new_tensor(units.scales) ** -2)
    return maximize_evidence(FittedModel(fit, prior), together=True)


def laplace_variance(rows: Rows, members: list[FittedModel], noise: NoiseModel) -> Tensor:
    """Return the members' average posterior variance at the validation positions, ``(N, K)``."""

    def average(sample: Sample) -> Tensor:
        total = torch.zeros_like(sample.y)
        for fitted, jacobian in zip(members, sample.jacobians):
            roots = fitted.posterior.roots(jacobian)
            total += torch.cat([root.values.double().square().sum(-1).squeeze(1) for root in roots])
        return total / len(members)

    variance, held_out = rows.held_out_values(average), rows.held_out
    if rows.train_loader is not None:
        return variance
    # The posterior has seen these rows, so each is left out.
    leverage = (
        rows.weight[held_out]
        / rows.shares[0]
        * variance
        / noise.variance(rows.covariates[held_out])
    )
    return variance / (1 - leverage).clamp(min=0.01)
