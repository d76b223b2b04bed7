"""Where labels fall in a prediction, and the intervals that are built from those places."""

import math
from typing import Any

import torch
from torch import Tensor

from .clipped import ClippedMixture
from .mixture import Mixture
from .noise import GAUSSIAN
from .predictive import HeteroscedasticPredictive

# Gaussian tails soon underflow. Beyond this normal score, a unit is one standard deviation.
_LAST_SCORE = 6.0


def _fitted(prediction: HeteroscedasticPredictive) -> Any:
    """Return the law if its shape was fitted to held-out errors. It may then be asymmetric."""
    law = prediction._law
    return None if isinstance(law, Mixture) else law


def is_fitted_mixture(prediction: HeteroscedasticPredictive) -> bool:
    """Return whether the prediction is the mixture of ``add_error_bars`` or the estimator."""
    return isinstance(prediction._law, ClippedMixture)


def at_score(prediction: HeteroscedasticPredictive, score: Tensor) -> Tensor:
    """Return ``mean + score * stddev``, or a fitted law's quantile of that normal score."""
    law = _fitted(prediction)
    if law is None:
        return prediction.mean + score * prediction.stddev
    if not is_fitted_mixture(prediction):
        return law.at_score(score.double()).to(prediction.mean)
    within = score.double().clamp(-_LAST_SCORE, _LAST_SCORE)
    value = law.at_score(within) + (score - within) * prediction.stddev
    return value.to(prediction.mean).clamp(law.warp.floor, law.warp.ceiling)


def side_scores(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the least ``q`` with ``at_score(-q) <= y``, and that with ``y <= at_score(q)``."""
    law = _fitted(prediction)
    if law is None:
        z = (y - prediction.mean) / prediction.stddev
        return torch.stack([-z, z])
    below, at, above = law.masses(y.double())
    # Each is taken from the nearer tail, which has kept its digits.
    lower = torch.where(above < 0.5, GAUSSIAN.icdf(above), -GAUSSIAN.icdf(below + at))
    upper = torch.where(below < 0.5, GAUSSIAN.icdf(below), -GAUSSIAN.icdf(above + at))
    scores = torch.stack([lower, upper]).to(y)
    if not is_fitted_mixture(prediction) or not (scores > _LAST_SCORE).any():
        return scores
    last = [at_score(prediction, y.new_tensor(end)) for end in (-_LAST_SCORE, _LAST_SCORE)]
    further = _LAST_SCORE + torch.stack([last[0] - y, y - last[1]]) / prediction.stddev
    is_possible = (law.warp.floor <= y) & (y <= law.warp.ceiling)
    return further.where((scores > _LAST_SCORE) & is_possible, scores)


def support_of(prediction: HeteroscedasticPredictive) -> tuple[Tensor, Tensor]:
    """Return the least and the largest value that the prediction allows."""
    if _fitted(prediction) is None:
        return prediction.mean.new_tensor(-math.inf), prediction.mean.new_tensor(math.inf)
    return prediction.icdf(0.0), prediction.icdf(1.0)


def _beside(prediction: HeteroscedasticPredictive, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return a fitted mixture's probabilities below and above what is ``y`` but for rounding."""
    law: Any = _fitted(prediction)
    slack = 64 * torch.finfo(prediction.mean.dtype).eps * y.abs() + 1e-3 * prediction.stddev
    if isinstance(law, ClippedMixture):  # A very narrow component is a mass on the output.
        is_narrow = law.scales < 1e-3 * law.scales.amax(-1, keepdim=True)
        on_output = is_narrow & (law.locs == prediction.mean.unsqueeze(-1))
        slack = slack + 6 * (law.scales * on_output).amax(-1)
    return law.masses((y - slack).double())[0], law.masses((y + slack).double())[2]


def is_exact(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return where the prediction is all but certain of the label, and right."""
    law = _fitted(prediction)
    mean = prediction.mean
    if law is None:
        return (y == mean) & (prediction.epistemic_variance == 0) & (prediction.df < math.inf)
    below, above = _beside(prediction, y)
    return (below + above < 0.01) | ((y == mean) & (not is_fitted_mixture(prediction)))


def own_multiplier(prediction: HeteroscedasticPredictive, level: float) -> float:
    """Return about the score that the prediction itself gives an interval's end at this level."""
    family = prediction._family if _fitted(prediction) is None else GAUSSIAN
    return float(family.icdf(prediction.mean.new_tensor((1 + level) / 2)))


def level_of(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the probability below each target, which is uniform if calibrated.

    A target on a point mass gets a seeded random place within that probability.
    """
    law = _fitted(prediction)
    if law is None:
        return prediction.cdf(y)
    y = prediction._align(y)
    below, at, _ = law.masses(y)
    on_mean = y == prediction.mean
    if on_mean.any():
        lower, upper = (part.to(below) for part in _beside(prediction, y))
        below = lower.where(on_mean, below)
        at = (1 - lower - upper).where(on_mean, at)
    generator = torch.Generator().manual_seed(0)
    place = torch.rand(below.shape, generator=generator, dtype=below.dtype, device="cpu")
    return below + at * place.to(below.device)


def smallest_level(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the level of the central interval that ends on each target."""
    return (2 * level_of(prediction, y) - 1).abs()
