"""Choosing the prior precision: by the evidence, or by a loss on validation rows."""

import math
import warnings
from collections.abc import Callable, Iterable
from inspect import signature

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric

from .._network.batches import Batch, progress, targets_and_weights
from .._network.calling import standard_modes
from .._structures.base import InaccurateError
from .._warnings import ConvergenceWarning
from .fitted_model import FittedModel
from .predictor import TooWideError, join

Loss = Metric | Callable[[Tensor, Tensor, Tensor], Tensor | float]
# MacKay's iteration has converged when `gamma` and `precision |w|^2`, whose difference is twice the
# evidence's slope, agree within this relative tolerance plus this absolute one.
_RELATIVE_SLOPE = 1e-5
_LEAST_SLOPE = 1e-7
# The limits on the number of iterations, and on the change of a log precision in one of them.
_MOST_STEPS = 200
_LONGEST_STEP = 10.0


def starting_at(
    fitted: FittedModel, start: Tensor, structure: str, got_val_loader: bool
) -> FittedModel:
    """Return the model with the prior precision ``start``, from which the evidence is maximized.

    A single value is repeated to the length that the ``prior_structure`` argument ``structure``
    asks for.
    """
    lengths = {"scalar": 1, "layerwise": len(fitted.sizes), "diag": sum(fitted.sizes)}
    length = next((length for name, length in lengths.items() if structure == name), None)
    if length is None:
        raise ValueError(f"`prior_structure` must be one of {list(lengths)}, not {structure!r}.")
    if got_val_loader:
        warnings.warn(
            'The evidence does not use `val_loader`. Pass method="gridsearch" to tune on it.',
            stacklevel=3,
        )
    if start.shape == (1,):
        start = start.expand(length)
    fitted = fitted.with_prior(start)
    fitted.prior.check_values()
    return fitted


def adam_steps(fitted: FittedModel, n_steps: int, lr: float, show: bool) -> FittedModel:
    """Raise the evidence by Adam steps in the log prior precision, as laplace-torch does."""
    with standard_modes(fitted.fit.network.device, grad=True):
        log_precision = fitted.prior.precision.detach().double().log().requires_grad_()
        optimizer = torch.optim.Adam([log_precision], lr=lr)
        for _ in progress(range(n_steps), show, "Optimizing the evidence"):
            optimizer.zero_grad()
            loss = -fitted.with_prior(log_precision.exp()).log_evidence()
            loss.backward()
            optimizer.step()
        return fitted.with_prior(log_precision.detach().exp())


def maximize_evidence(fitted: FittedModel, together: bool = False) -> FittedModel:
    """Return the model at the evidence's maximum over its prior precisions, or warn.

    The evidence is concave in their logarithms, with the slope ``(gamma - precision |w|^2) / 2``
    for ``gamma`` effective parameters and the weights ``w``, measured from the prior mean. Half of
    MacKay's step ``log(gamma / (precision |w|^2))`` contracts towards the maximum from any start,
    so the units of the data do not matter. With ``together``, the precisions keep their ratios.
    """
    network = fitted.fit.network
    limits = torch.finfo(fitted.fit.network.dtype)
    with standard_modes(network.device):
        squares = fitted.prior.group_sums(fitted.prior_offset().square(), fitted.sizes)
        precision = fitted.prior.precision.detach().double()
        for _ in range(_MOST_STEPS):
            effective = fitted.with_prior(precision).effective_parameters()
            penalty = precision * squares
            if together:
                effective = effective.sum().expand_as(effective)
                penalty = penalty.sum().expand_as(penalty)
            tolerance = _RELATIVE_SLOPE * (effective + penalty) + _LEAST_SLOPE
            unsettled = (effective - penalty).abs() > tolerance
            moving = unsettled & (penalty > 0)
            if not moving.any():
                break
            step = (0.5 * (effective / penalty).log()).clamp(-_LONGEST_STEP, _LONGEST_STEP)
            moved = (precision * step.exp()).clamp(limits.tiny**0.9, limits.max**0.9)
            precision = torch.where(moving, moved, precision)

        if unsettled.any():
            warnings.warn(
                f"The evidence has not reached a maximum in {int(unsettled.sum())} of the "
                f"{len(precision)} prior precisions. It has none for weights that equal the prior "
                'mean. Use prior_structure="scalar", standardize the data, or set the prior.',
                ConvergenceWarning,
                stacklevel=3,
            )
        return fitted.with_prior(precision.to(network.dtype))


def grid_search(
    fitted: FittedModel,
    grid: Tensor,
    batches: Callable[[], Iterable[Batch]],
    loss: Loss | None,
    method: str,
    n_samples: int,
    show: bool,
) -> FittedModel:
    """Return the model under the scalar precision with the least validation loss.

    The default loss is the negative log-likelihood. A loss that is NaN never wins.
    """
    network = fitted.fit.network
    family = fitted.fit.approximation.family

    def score(candidate: FittedModel) -> float:
        columns = []
        for x, y, weight in batches():
            result = candidate.predict(x, method, n_samples)
            y, weight = targets_and_weights(y, weight, result.mean)
            parts = result.mean, result.variance, y, weight
            columns.append(tuple(part.flatten(0, -2) for part in parts))
        mean, variance, y, weight = join(columns)
        if loss is None:
            return float((weight * family.loss(mean, 1 / variance, y)).sum() / weight.sum())
        mean = _repeated(mean, weight)
        variance = _repeated(variance, weight)
        y = _repeated(y, weight)
        return _evaluate(loss, mean, variance, y)

    scores = []
    with standard_modes(network.device):
        grid = grid.to(network.device, network.dtype).unsqueeze(1)
        for precision in progress(grid, show, "Grid search"):
            try:
                value = score(fitted.with_prior(precision))
            except (TooWideError, InaccurateError):
                value = math.inf
            if math.isnan(value):
                value = math.inf
            scores.append(value)

    if min(scores) == math.inf:
        raise ValueError(
            "The validation `loss` was not finite for any prior precision. Check the loss, or "
            "widen the grid with `log_prior_prec_max`."
        )
    best = scores.index(min(scores))
    if len(scores) > 1 and best in (0, len(scores) - 1) and scores.count(scores[best]) == 1:
        warnings.warn(
            f"The best prior precision, {float(grid[best]):.3g}, is at the end of the grid, so a "
            "better one may lie beyond. Move `log_prior_prec_min` or `log_prior_prec_max`.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return fitted.with_prior(grid[best].clone())


def _repeated(values: Tensor, weight: Tensor) -> Tensor:
    """Repeat the rows of ``values`` ``(N, K)`` by their whole-number weights, for a custom loss.

    If the weights differ within a row, the values are repeated singly and come as one column.
    """
    if not torch.equal(weight, weight.round()):
        raise ValueError(
            "A custom `loss` cannot be given fractional weights. Leave `loss` out, or use whole "
            "numbers as the validation weights."
        )
    if (weight != weight[:, :1]).any():
        values = values.reshape(-1, 1)
        weight = weight.reshape(-1, 1)
    return values.repeat_interleave(weight[:, 0].long(), 0)


def _evaluate(loss: Loss, mean: Tensor, variance: Tensor, y: Tensor) -> float:
    """Return the value of a custom validation loss: a function or a torchmetrics metric."""
    if not isinstance(loss, Metric):
        return float(loss(mean, variance, y))

    def update(metric: object) -> None:
        if isinstance(metric, CompositionalMetric):
            update(metric.metric_a)
            update(metric.metric_b)
        elif isinstance(metric, Metric):
            metric.reset()
            if len(signature(metric.update).parameters) > 2:
                metric.update(mean, variance, y)
            else:
                metric.update(mean, y)

    update(loss)
    return float(loss.compute().sum())
