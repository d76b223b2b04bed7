"""The members' weights and the calibration, from held-out rows."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .._calibration.law import Calibrated, Shape, calibrate, log_likelihood, typical_square
from .._calibration.pooling import Opinion, pooled
from .rows import Rows
from .targets import least_noise

_GRID, _MOST_VALUES = 10, 4000
# Held-out scores are noisy, so the weights are averaged, with `softmax(_SHARPNESS * score)`.
_SHARPNESS = 0.5
_LEAST_WEIGHT = 0.03
_LEAST_DF = 3.0
# The gain in log density, per target, that an asymmetry must bring.
_PRICE_OF_ASYMMETRY = 2.5


def _posterior_mean(count: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the average of a grid of weights, by their held-out log-likelihood."""
    shares = [s for s in product(range(_GRID + 1), repeat=count) if sum(s) == _GRID]
    grid = torch.tensor(shares, dtype=torch.float64) / _GRID
    weights = (_SHARPNESS * torch.stack(list(map(score, grid)))).softmax(0) @ grid
    weights = weights * (weights >= _LEAST_WEIGHT)
    return weights / weights.sum()


def weigh(kinds: Opinion, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return each kind's weight in the location and the noise, from opinions of the first rows."""
    count, rows = len(kinds.location), rows.take(slice(kinds.location.shape[1]))
    weights = noise_weights = rows.y.new_full((count,), 1 / count)
    if count == 1 or not (rows.weight.sum(0) > 0).all():
        return weights, noise_weights
    some = torch.arange(0, len(rows.y), 1 + rows.y.numel() // _MOST_VALUES)
    kinds, rows = Opinion._make(part[:, some] for part in kinds), rows.take(some)
    exact, df = rows.weight * (rows.side == 0), rows.y.new_tensor(5.0)
    factors = rows.y.new_tensor([1.0, 1.4, 2.0, 2.8]).view(-1, 1, 1)

    def score(weights: Tensor, noise_weights: Tensor) -> Tensor:
        opinion = pooled(kinds, weights, noise_weights)
        z = (rows.y - opinion.location) * (-opinion.log_noise / 2).exp()
        scales = factors * typical_square(z, exact).sqrt().nan_to_num(1.0)
        fit = log_likelihood(z / scales, None, rows.side, df)
        totals = (rows.weight * fit - exact * (scales.log() + opinion.log_noise / 2)).sum(1)
        return _peak(totals).sum()

    for _ in range(2):
        weights = _posterior_mean(count, partial(score, noise_weights=noise_weights))
        noise_weights = _posterior_mean(count, partial(score, weights))
    return weights, noise_weights


def _peak(values: Tensor) -> Tensor:
    """Return the maximum over the first axis, refined by a parabola through three grid points."""
    middle = values.argmax(0, keepdim=True).clamp(1, len(values) - 2)
    left, top, right = (values.gather(0, middle + step)[0] for step in (-1, 0, 1))
    slope, bend = (right - left) / 2, (2 * top - left - right).clamp(min=1e-12)
    step = (slope / bend).clamp(-1, 1)
    return top + slope * step - bend * step.square() / 2


def fit_calibration(opinion: Opinion, rows: Rows) -> Calibrated:
    """Calibrate on the first rows. The noise stays symmetric unless they clearly say otherwise."""
    floor = least_noise(rows, rows.side != 0)
    rows = rows.take(slice(len(opinion.location)))
    level = (rows.weight * opinion.log_noise).sum(0) / rows.weight.sum(0).clamp(min=1e-300)
    residuals, start = rows.y - opinion.location, level
    if len(residuals):
        # Noise that was overfitted is too far off for the calibration's prior, so it rises first.
        total = opinion.log_noise.exp() + floor + opinion.parts.sum(-1)
        excess = typical_square(residuals * total.rsqrt(), rows.weight * (rows.side == 0))
        start = level + excess.nan_to_num(1.0).clamp(min=1).log()
    s, shape = opinion.log_noise - level, Shape(None, rows.side, floor, _LEAST_DF)
    plain = calibrate(residuals, rows.weight, start, s, opinion.parts, shape)
    shape = shape._replace(lean=opinion.lean)
    leaning = calibrate(residuals, rows.weight, start, s, opinion.parts, shape)
    clear = leaning.loss + _PRICE_OF_ASYMMETRY * len(level) < plain.loss
    # Members that ignore censoring put such a target's median too high, which the shift undoes.
    return Calibrated(leaning if clear or rows.mostly_censored else plain, level, floor)
