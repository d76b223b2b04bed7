"""Nonconformity scores and PIT values of labels, and the interval ends that belong to a score."""

import math
from typing import Any

import torch
from torch import Tensor

from .clipped import ClippedMixture
from .mixture import Mixture
from .noise import GAUSSIAN
from .predictive import HeteroscedasticPredictive

# Gaussian tails soon underflow, so beyond this normal score a fitted mixture's quantiles continue
# linearly, by one standard deviation for each unit of the score.
_MAX_SCORE = 6.0


def _fitted_marginal(prediction: HeteroscedasticPredictive) -> Any:
    """Return the elementwise distribution, if it was fitted to held-out errors or transformed.

    Such a distribution may be asymmetric. For a plain Gaussian, Student-t or ``Mixture`` of them,
    the result is None.
    """
    marginal = prediction._marginal
    return None if isinstance(marginal, Mixture) else marginal


def is_fitted_mixture(prediction: HeteroscedasticPredictive) -> bool:
    """Return whether the prediction is a Gaussian mixture that was fitted to held-out errors.

    ``add_error_bars`` and the tabular estimator give such predictions.
    """
    return isinstance(prediction._marginal, ClippedMixture)


def at_score(prediction: HeteroscedasticPredictive, score: Tensor) -> Tensor:
    """Return the value that lies at a signed z-``score`` of the prediction.

    That is ``mean + score * stddev``. For a distribution that was fitted to held-out errors or
    transformed, it is the quantile at the level ``Phi(score)`` instead.
    """
    marginal = _fitted_marginal(prediction)
    if marginal is None:
        return prediction.mean + score * prediction.stddev
    if not is_fitted_mixture(prediction):
        return marginal.at_score(score.double()).to(prediction.mean)
    within = score.double().clamp(-_MAX_SCORE, _MAX_SCORE)
    value = marginal.at_score(within) + (score - within) * prediction.stddev
    return value.to(prediction.mean).clamp(marginal.warp.floor, marginal.warp.ceiling)


def side_scores(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the nonconformity scores ``(2, ...)`` of ``y`` for an interval's lower and upper end.

    The first is the least ``q`` with ``at_score(-q) <= y``, and the second is the least ``q`` with
    ``y <= at_score(q)``, where ``at_score`` gives the prediction's value at a signed z-score.
    """
    marginal = _fitted_marginal(prediction)
    if marginal is None:
        z = (y - prediction.mean) / prediction.stddev
        return torch.stack([-z, z])

    below, at, above = marginal.masses(y.double())
    # Each score is taken from the nearer tail, which has kept its digits.
    lower = torch.where(above < 0.5, GAUSSIAN.icdf(above), -GAUSSIAN.icdf(below + at))
    upper = torch.where(below < 0.5, GAUSSIAN.icdf(below), -GAUSSIAN.icdf(above + at))
    scores = torch.stack([lower, upper]).to(y)
    if not is_fitted_mixture(prediction) or not (scores > _MAX_SCORE).any():
        return scores

    last = [at_score(prediction, y.new_tensor(end)) for end in (-_MAX_SCORE, _MAX_SCORE)]
    further = _MAX_SCORE + torch.stack([last[0] - y, y - last[1]]) / prediction.stddev
    is_possible = (marginal.warp.floor <= y) & (y <= marginal.warp.ceiling)
    return further.where((scores > _MAX_SCORE) & is_possible, scores)


def support_of(prediction: HeteroscedasticPredictive) -> tuple[Tensor, Tensor]:
    """Return the least and the largest value that the prediction allows."""
    if _fitted_marginal(prediction) is None:
        return prediction.mean.new_tensor(-math.inf), prediction.mean.new_tensor(math.inf)
    return prediction.icdf(0.0), prediction.icdf(1.0)


def _masses_outside_rounding(
    prediction: HeteroscedasticPredictive, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the predicted probabilities below and above ``y``, beyond a rounding tolerance.

    The prediction must be one that was fitted to held-out errors or transformed.
    """
    marginal: Any = _fitted_marginal(prediction)
    slack = 64 * torch.finfo(prediction.mean.dtype).eps * y.abs() + 1e-3 * prediction.stddev
    if isinstance(marginal, ClippedMixture):
        # A very narrow component at the mean stands for a point mass on the network's output.
        is_narrow = marginal.scales < 1e-3 * marginal.scales.amax(-1, keepdim=True)
        on_output = is_narrow & (marginal.locs == prediction.mean.unsqueeze(-1))
        slack = slack + 6 * (marginal.scales * on_output).amax(-1)
    below = marginal.masses((y - slack).double())[0]
    above = marginal.masses((y + slack).double())[2]
    return below, above


def is_exact(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return a mask of the labels ``y`` on which the prediction puts nearly all its probability."""
    marginal = _fitted_marginal(prediction)
    mean = prediction.mean
    if marginal is None:
        return (y == mean) & (prediction.epistemic_variance == 0) & (prediction.df < math.inf)
    below, above = _masses_outside_rounding(prediction, y)
    return (below + above < 0.01) | ((y == mean) & (not is_fitted_mixture(prediction)))


def own_multiplier(prediction: HeteroscedasticPredictive, level: float) -> float:
    """Return the approximate z-score at which the prediction's central ``level`` interval ends.

    This is the interval's half-width in standard deviations or normal quantiles, before any
    conformal correction.
    """
    family = prediction._family if _fitted_marginal(prediction) is None else GAUSSIAN
    return float(family.icdf(prediction.mean.new_tensor((1 + level) / 2)))


def probability_integral_transform(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the probability integral transform (PIT) of ``y``, which is uniform if calibrated.

    It is randomized, with a fixed seed, for a target that lies on a point mass.
    """
    marginal = _fitted_marginal(prediction)
    if marginal is None:
        return prediction.cdf(y)
    y = prediction._align(y)
    below, at, _ = marginal.masses(y)
    on_mean = y == prediction.mean
    if on_mean.any():
        lower, upper = (part.to(below) for part in _masses_outside_rounding(prediction, y))
        below = lower.where(on_mean, below)
        at = (1 - lower - upper).where(on_mean, at)

    generator = torch.Generator().manual_seed(0)
    place = torch.rand(below.shape, generator=generator, dtype=below.dtype, device="cpu")
    return below + at * place.to(below.device)


def smallest_level(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the coverage of the smallest central interval that contains each label ``y``."""
    return (2 * probability_integral_transform(prediction, y) - 1).abs()
