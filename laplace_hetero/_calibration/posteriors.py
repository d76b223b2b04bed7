"""Each network's Laplace posterior over its mean, under a noise that counts as known."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._inference.fit import Fit
from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._inference.prior_search import maximize_evidence
from .._math.jacobian import Jacobian
from .._warnings import CalibrationWarning
from .weight_units import WeightUnits

# Each network's Jacobian at some positions, their weights, and the precision of their noise.
Rows = tuple[list[Jacobian], Tensor, Tensor]


def sum_curvatures(fits: list[Fit], rows: Callable[[], Iterable[Rows]]) -> None:
    """Add the Fisher of the mean to each empty fit, in the passes that their structure takes."""
    waiting = list(enumerate(fit.curvature for fit in fits))
    while waiting:
        for jacobians, weight, precision in rows():
            for index, curvature in waiting:
                curvature.add(jacobians[index].scaled((weight * precision).sqrt()), weight.amax(1))
        waiting = [pair for pair in waiting if pair[1].wants_second_pass()]
    for fit in fits:
        fit.curvature.finish()


def with_prior(fit: Fit, units: WeightUnits, options: Mapping[str, Any]) -> FittedModel:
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


def variances(fitted: FittedModel, jacobian: Jacobian) -> Tensor:
    """Return the posterior variance of the mean, ``(N, K)`` in float64."""
    roots = fitted.posterior.roots(jacobian)
    return torch.cat([root.values.double().square().sum(-1).squeeze(1) for root in roots])
