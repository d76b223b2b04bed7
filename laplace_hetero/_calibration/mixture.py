"""The fit of a mixture of four Gaussians to a mean's errors.

``_math/mixture_shape.py`` defines the parameters. The components' offsets and widths are constants
of each target. The mixture's log scale and shift, the spread of its offsets and its components'
logits are functions of the network's features: one layer of GELU units, with linear terms for the
first two. The fit has four steps, each by likelihood.

1. The scale alone is learned, under a Student-t (``scale_networks``).
2. The constants are fitted from two starts, one near a Student-t with six degrees of freedom and
   one at the residuals' quantiles. Their prior is a heavy-tailed distribution around the first.
3. Five networks learn all the parameters, each without a fifth of the rows, and their outputs are
   averaged (``fold_networks.py``).
4. On the validation rows, the constants are fitted again, with a factor on each function's
   input-dependent part and on each part of the mean's variance (``calibrate``).

The mixture's mean is left free, since forcing it to 0 would let a rare component absorb the
network's bias. ``NoiseModel`` moves it afterwards if the network's mean is to be kept.
"""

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
    """The variance of the predicted mean, before a Gaussian mixture is fitted to the errors.

    Attributes
    ----------
    parts : Tensor
        ``(N, K, C)``: its ``C`` additive parts, such as the posterior's variance, at the held-out
        rows, and 0 at the other rows.
    is_free : bool
        Whether the calibration factors, which will multiply the parts, get a weak prior. If not,
        they get a tight one around 1, which only strong evidence moves.
    step : Tensor, optional
        ``(N, K)``: the part of the residuals that a ridge refit of the mean would remove, and so is
        no noise. Its square gives the last of the ``parts``.
    """

    parts: Tensor
    is_free: bool
    step: Tensor | None = None


class MixtureModel(Regressor):
    """Maps a network's features to the input-dependent parameters of its errors' Gaussian mixture.

    The result, the *variation*, is added to ``bias`` ``(Q, K)``, the constant parts of the ``Q``
    parameters. ``rounding`` ``(K,)`` is the variance of the labels' rounding, which each component
    includes.
    """

    bias: Tensor
    rounding: Tensor

    def bias_like(self, variation: Tensor) -> Tensor:
        """Return the mixture's ``Q`` constant parameters as ``(Q, ..., K)``, for broadcasting.

        ``variation`` ``(..., K, P)`` has the input-dependent parts of ``P`` of those parameters.
        """
        return self.bias.view(len(self.bias), *[1] * (variation.ndim - 2), -1).to(variation)

    def components(self, variation: Tensor, posterior: Tensor) -> Components:
        """Return the errors' Gaussian components, for a mean with the variance ``posterior``.

        ``variation`` is the input-dependent part of the mixture's parameters.
        """
        bias = self.bias_like(variation)
        return shape.components(variation.movedim(-1, 0), bias, posterior, self.rounding.to(bias))

    def log_variance(self, covariates: Tensor) -> Tensor:
        """Return twice the log scale, ``(..., K)``, which is about the noise's log variance."""
        return 2 * (self(covariates)[..., 0] + self.bias[0])


def recentred(
    model: MixtureModel, covariates: Tensor, residuals: Tensor, variance: Tensor, weight: Tensor
) -> MixtureModel:
    """Return the errors' mixture with each target's constant shift re-estimated on these rows.

    The shift moves all the components. It is set to its posterior mean, which is evaluated on a
    grid within 0.3 of the present shift, under a flat prior. ``variance`` ``(N, K)`` is that of the
    mean whose ``residuals`` are given.
    """
    labels = torch.stack([residuals, model.rounding.expand_as(residuals), variance], -1)
    variation = model(covariates).movedim(-1, 0)
    bias = model.bias.unsqueeze(1)
    is_shift = (torch.arange(len(bias)) == 1).view(-1, 1, 1)
    steps = torch.linspace(-0.3, 0.3, 41, dtype=bias.dtype)
    losses = [(weight * shape.losses(labels, variation, bias + s * is_shift)).sum(0) for s in steps]
    step = steps @ torch.stack(losses).neg().softmax(0)
    return MixtureModel(**model.state() | {"bias": (bias + step * is_shift).squeeze(1)})


def rounding_variance(y: Tensor, residuals: Tensor, weight: Tensor) -> Tensor:
    """Return the variance ``(K,)`` of rounding: ``step**2 / 12`` for labels that repeat on a grid.

    With that much noise, no component can collapse onto one value, such as a count. Residuals that
    are far smaller than the step cannot come from rounding, so the variance then fades to 0.
    """
    variance = y.new_zeros(y.shape[1])
    for target, (column, known) in enumerate(zip(y.T, weight.T > 0)):
        values, counts = column[known].unique(return_counts=True)
        gaps = pad(values.diff(), (1, 1), value=torch.inf)
        steps = torch.minimum(gaps[:-1], gaps[1:])[: len(values)]
        variance[target] = (counts * steps.square())[counts > 1].sum() / counts.sum() / 12
    limit = typical_square(residuals, weight).square() / variance
    return variance.minimum(limit).nan_to_num(posinf=0)


class MixtureCalibration(NamedTuple):
    """The constants and factors that calibrate the errors' Gaussian mixture on held-out rows.

    Attributes
    ----------
    bias : Tensor
        ``(Q, K)``: the constant parts of the mixture's ``Q`` parameters.
    factors : Tensor
        ``(P,)``: a factor on the input-dependent part of each of the ``P`` parameters that have
        one. The components' logits share one.
    epistemic_factors : Tensor
        ``(C,)``: a factor on each of the ``C`` additive parts of the mean's variance.
    loss : Tensor
        ``(K,)``: each target's negative log posterior density.
    """

    bias: Tensor
    factors: Tensor
    epistemic_factors: Tensor
    loss: Tensor


def calibrate(
    rows: Examples, variation: Tensor, start: Tensor, center: Tensor, is_free: bool, steps: int
) -> MixtureCalibration:
    """Return the MAP constants and factors of the errors' Gaussian mixture, by L-BFGS.

    Each of the mixture's ``Q`` parameters has a constant, and ``P`` of them have an input-dependent
    part too. The factors multiply those parts, and the parts of the mean's variance. The targets
    share one change of the constants, and each has a change of its own.

    Parameters
    ----------
    rows : Examples
        Their labels are the residual, the variance of rounding, and the parts of the mean's
        variance.
    variation : Tensor
        ``(P, N, K)``: the input-dependent parts, predicted out of fold.
    start, center : Tensor
        ``(Q, K)``: the constants at which the search starts, and the centre of their prior.
    is_free : bool
        Whether the log factors on the mean's variance have a standard normal prior, or a tight one.
    steps : int
        The most iterations.
    """
    labels = rows.labels.double()
    weight = rows.weight.double()
    variation = variation.double()
    fixed = labels[..., :2]
    parts = labels[..., 2:]
    size, targets = start.shape
    sizes = [size * targets, size, 4, parts.shape[-1]]
    unknowns = pad((start - center).flatten(), (0, sum(sizes[1:]))).requires_grad_()

    def evaluate() -> tuple[MixtureCalibration, Tensor]:
        per_target, shared, slopes, log_factors = unknowns.split(sizes)
        # What all the targets share sees that many more values, so it takes shorter steps.
        shared = shared / targets**0.5
        slopes = slopes / targets**0.5
        log_factors = log_factors / targets**0.5
        per_target = per_target.view(size, targets)
        bias = center + per_target + shared.unsqueeze(1) * (targets > 1)
        factors = 1 + torch.cat([slopes[:3], slopes[3:].expand(shape.M)])

        total = torch.cat([fixed, parts @ log_factors.exp().unsqueeze(1)], -1)
        losses = shape.losses(total, factors.view(-1, 1, 1) * variation, bias.unsqueeze(1))
        loss = (weight * losses).sum(0) + shape.penalty(per_target).sum(0)
        prior = shape.penalty(torch.cat([shared, slopes])).sum()
        if is_free:
            prior = prior + (log_factors.square() / 2).sum()
        else:
            prior = prior + (3 * shape.penalty(log_factors)).sum()
        return MixtureCalibration(bias, factors, log_factors.exp(), loss), loss.sum() + prior

    def objective() -> Tensor:
        unknowns.grad = None
        loss = evaluate()[1] * targets / weight.sum().clamp(min=1)
        loss.backward()
        # After too long a step, a variance may underflow to 0. The line search must then turn back.
        return loss.where(loss.isfinite(), torch.inf)

    options = {"max_iter": steps, "tolerance_change": 1e-5 * targets}
    with torch.enable_grad():
        torch.optim.LBFGS([unknowns], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
    return MixtureCalibration._make(part.detach() for part in evaluate()[0])


def _first_shape(rows: Examples, variation: Tensor, usual: Tensor) -> Tensor:
    """Fit the ``Q`` constant parameters ``(Q, K)`` of the errors' mixture, from two starts.

    Each target takes the better result. One start is the default parameters ``usual``, which give
    one mode. The other has its components at the residuals' quantiles, from where separate modes
    and rare events are found.
    """
    z = rows.labels[..., 0] * (-variation[0] - usual[0]).exp()
    apart = shape.from_quantiles(usual[0], z.where(rows.weight > 0, torch.nan))
    first = calibrate(rows, variation, usual, usual, is_free=False, steps=12)
    second = calibrate(rows, variation, apart, usual, is_free=False, steps=12)
    return torch.where(first.loss <= second.loss, first.bias, second.bias)


def fit_mixture(
    errors: Errors, epistemic: Epistemic, y: Tensor, bend: Tensor | float = 0.0
) -> tuple[MixtureModel, Tensor]:
    """Fit the errors' Gaussian mixture, and a factor on each additive part of the mean's variance.

    ``y`` ``(N, K)`` has the labels. If they are logarithms, ``bend`` ``(K,)`` converts a difference
    of labels to natural log units. The wider the errors are in those units, the lighter are the
    tails of the shape on which the mixture's prior is centred.
    """
    residuals = errors.residuals
    parts, is_free, step = epistemic
    rounding = rounding_variance(y, residuals, errors.weight)
    # The networks learn from the residuals without the step, which would pass for noise.
    if step is None:
        noise = errors
        known = parts.sum(-1)
    else:
        noise = errors._replace(residuals=residuals - step)
        known = parts[..., :-1].sum(-1)
    unit = noise.unit
    rounded = (rounding / unit.square()).expand_as(y)
    for_training = [noise.residuals / unit, rounded, known / unit.square()]
    for_calibration = [residuals / unit, rounded, *(parts / unit.square().unsqueeze(1)).unbind(-1)]
    projection, both = errors.examples(torch.stack([*for_training, *for_calibration], -1))
    training_labels, calibration_labels = both.labels.tensor_split([len(for_training)], -1)
    rows = both._replace(labels=training_labels)

    networks = scale_networks(rows)
    level = networks.bias[0].double()
    usual = shape.default_parameters(level, shape.kept_tails(bend * unit * level.exp()))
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
