"""Fitting the mixture of the errors: its scale, its shape, both together, and a calibration."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._math import mixture_shape as shape
from .._math.split import Components
from .fold_networks import Examples, train
from .folds import FOLDS
from .regressor import Regressor
from .scale import Errors, scale_networks, typical_square


class Epistemic(NamedTuple):
    """What is known of the held-out errors beside the noise.

    Attributes
    ----------
    parts : Tensor
        ``(N, K, C)``: variances of the mean, which are 0 for the other rows.
    is_free : bool
        Whether their level is open. If not, only strong evidence moves it.
    step : Tensor, optional
        A part of the residuals ``(N, K)`` that is no noise. Its square is the last part.
    """

    parts: Tensor
    is_free: bool
    step: Tensor | None = None


class MixtureModel(Regressor):
    """Maps covariates to the variation of the mixture's parameters around ``bias``."""

    bias: Tensor
    rounding: Tensor

    def bias_like(self, variation: Tensor) -> Tensor:
        """Return the bias as ``(Q, ..., K)``, for a variation ``(..., K, P)``."""
        return self.bias.view(len(self.bias), *[1] * (variation.ndim - 2), -1).to(variation)

    def components(self, variation: Tensor, posterior: Tensor) -> Components:
        bias = self.bias_like(variation)
        return shape.components(variation.movedim(-1, 0), bias, posterior, self.rounding.to(bias))

    def log_variance(self, covariates: Tensor) -> Tensor:
        """Return twice the first parameter, which is about the log variance."""
        return 2 * (self(covariates)[..., 0] + self.bias[0])


def recentred(
    model: MixtureModel, covariates: Tensor, residuals: Tensor, variance: Tensor, weight: Tensor
) -> MixtureModel:
    """Return the mixture with each target's constant shift at its posterior mean on these rows."""
    labels = torch.stack([residuals, model.rounding.expand_as(residuals), variance], -1)
    variation = model(covariates).movedim(-1, 0)
    bias = model.bias.unsqueeze(1)
    is_shift = (torch.arange(len(bias)) == 1).view(-1, 1, 1)
    steps = torch.linspace(-0.3, 0.3, 41, dtype=bias.dtype)
    losses = [(weight * shape.losses(labels, variation, bias + s * is_shift)).sum(0) for s in steps]
    step = steps @ torch.stack(losses).neg().softmax(0)
    return MixtureModel(**model.state() | {"bias": (bias + step * is_shift).squeeze(1)})


def rounding_variance(y: Tensor, residuals: Tensor, weight: Tensor) -> Tensor:
    """Return the variance ``(K,)`` of the rounding that repeated labels show, as counts do.

    With that much noise, no component can collapse onto one value. Where the residuals are far
    smaller than the steps, they cannot come from rounding, and it fades.
    """
    found = y.new_zeros(y.shape[1])
    for target, (column, known) in enumerate(zip(y.T, weight.T > 0)):
        values, counts = column[known].unique(return_counts=True)
        gaps = pad(values.diff(), (1, 1), value=torch.inf)
        steps = torch.minimum(gaps[:-1], gaps[1:])[: len(values)]
        found[target] = (counts * steps.square())[counts > 1].sum() / counts.sum() / 12
    return found.minimum(typical_square(residuals, weight).square() / found).nan_to_num(posinf=0)


class Calibration(NamedTuple):
    """Parameters ``(Q, K)``, and factors on their variation and on the epistemic parts.

    ``loss`` ``(K,)`` is each target's negative log posterior density.
    """

    bias: Tensor
    factors: Tensor
    epistemic_factors: Tensor
    loss: Tensor


def calibrate(
    rows: Examples, variation: Tensor, start: Tensor, center: Tensor, is_free: bool, steps: int
) -> Calibration:
    """Return the calibration of highest posterior density, for a prior around ``center``.

    The labels are those of ``shape.losses``, with the mean's variance in its parts. The targets
    share one change of their parameters, and each has one of its own.
    """
    labels = rows.labels.double()
    weight = rows.weight.double()
    variation = variation.double()
    fixed = labels[..., :2]
    parts = labels[..., 2:]
    size, targets = start.shape
    sizes = [size * targets, size, 4, parts.shape[-1]]
    free = pad((start - center).flatten(), (0, sum(sizes[1:]))).requires_grad_()

    def evaluate() -> tuple[Calibration, Tensor]:
        own, shared, slopes, logs = free.split(sizes)
        # What all the targets share sees that many more values, so it takes shorter steps.
        shared, slopes, logs = (part / targets**0.5 for part in (shared, slopes, logs))
        own = own.view(size, targets)
        bias = center + own + shared.unsqueeze(1) * (targets > 1)
        factors = 1 + torch.cat([slopes[:3], slopes[3:].expand(shape.M)])
        total = torch.cat([fixed, parts @ logs.exp().unsqueeze(1)], -1)
        losses = shape.losses(total, factors.view(-1, 1, 1) * variation, bias.unsqueeze(1))
        loss = (weight * losses).sum(0) + shape.penalty(own).sum(0)
        prior = shape.penalty(torch.cat([shared, slopes])).sum()
        prior = prior + (logs.square() / 2 if is_free else 3 * shape.penalty(logs)).sum()
        return Calibration(bias, factors, logs.exp(), loss), loss.sum() + prior

    def objective() -> Tensor:
        free.grad = None
        loss = evaluate()[1] * targets / weight.sum().clamp(min=1)
        loss.backward()
        # After too long a step, a variance may underflow to 0. The line search must then turn back.
        return loss.where(loss.isfinite(), torch.inf)

    options = {"max_iter": steps, "tolerance_change": 1e-5 * targets}
    with torch.enable_grad():
        torch.optim.LBFGS([free], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
    return Calibration._make(part.detach() for part in evaluate()[0])


def _first_shape(rows: Examples, variation: Tensor, usual: Tensor) -> Tensor:
    """Return each target's better parameters from two starts: one mode, and the quantiles."""
    z = rows.labels[..., 0] * (-variation[0] - usual[0]).exp()
    apart = shape.from_quantiles(usual[0], z.where(rows.weight > 0, torch.nan))
    first, second = (calibrate(rows, variation, s, usual, False, 12) for s in (usual, apart))
    return torch.where(first.loss <= second.loss, first.bias, second.bias)


def fit_mixture(
    errors: Errors, epistemic: Epistemic, y: Tensor, bend: Tensor | float = 0.0
) -> tuple[MixtureModel, Tensor]:
    """Return the mixture of the errors, and a factor on each part of their epistemic variance.

    ``y`` ``(N, K)`` has the labels. If they are logarithms, ``bend`` ``(K,)`` is their unit.
    """
    residuals = errors.residuals
    (parts, is_free, step) = epistemic
    rounding = rounding_variance(y, residuals, errors.weight)
    # The networks learn from the residuals without the step, which would pass for noise.
    noise = errors if step is None else errors._replace(residuals=residuals - step)
    known = (parts if step is None else parts[..., :-1]).sum(-1)
    unit = noise.unit
    rounded = (rounding / unit.square()).expand_as(y)
    for_training = [noise.residuals / unit, rounded, known / unit.square()]
    for_calibration = [residuals / unit, rounded, *(parts / unit.square().unsqueeze(1)).unbind(-1)]
    projection, both = errors.examples(torch.stack([*for_training, *for_calibration], -1))
    training_labels, calibration_labels = both.labels.tensor_split([len(for_training)], -1)
    rows = both._replace(labels=training_labels)

    networks = scale_networks(rows)
    level = networks.bias[0].double()
    usual = shape.usual(level, shape.kept_tails(bend * unit * level.exp()))
    networks = networks.widened(usual, shape.RATES, linear=2)
    if len(rows.fold):
        some = rows.some(rows.weight.any(1), 2**12)
        networks.bias[:] = _first_shape(some, networks.unseen(some), usual)
    networks = train(
        networks, rows, shape.losses, penalty=lambda bias: shape.penalty(bias - usual).sum()
    )

    held = both._replace(labels=calibration_labels).some(both.held_out, 2**14)
    bias = networks.bias.double()
    final = calibrate(held, networks.unseen(held), bias, bias, is_free, 25)
    shares = networks.bias.new_full((1, FOLDS), 1 / FOLDS)
    regressor = networks.regressor(
        projection, shares, final.factors.unsqueeze(1).expand(-1, len(unit))
    )
    bias = torch.cat([final.bias[:1] + unit.log(), final.bias[1:]]).to(projection.center)
    model = MixtureModel(**regressor.state(), bias=bias, rounding=rounding.to(bias))
    return model, final.epistemic_factors
