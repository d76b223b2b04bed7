"""Means of counts that are often zero. A law that is fitted to quantiles misses them."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import PoissonRegressor
from torch import Tensor

from .._math.warped import Warped
from .ramps import Ramps
from .rows import Rows
from .targets import Targets

_LEAST_ZEROS, _LEAST_ROWS = 0.2, 48
# The prior precisions that are tried for the slopes of the log rate, and the folds that judge them.
_PRECISIONS, _FOLDS = (1000.0, 100.0, 10.0, 1.0), 4
_SHARES = np.linspace(0, 1, 11)
_LEAST_RATE, _STEPS = 1e-6, 8


class Rate(NamedTuple):
    """A count's log mean is linear in the features, their ramps and the members' own log mean."""

    target: int
    ramps: Ramps
    slopes: np.ndarray
    power: float
    intercept: float
    most: float

    def linear(self, x: Tensor) -> np.ndarray:
        return self.ramps(x).numpy() @ self.slopes

    def __call__(self, linear: np.ndarray, mean: np.ndarray) -> np.ndarray:
        log_rate = linear + self.power * np.log(mean.clip(_LEAST_RATE)) + self.intercept
        return np.exp(log_rate.clip(math.log(_LEAST_RATE), np.log(mean.clip(self.most))))


def counts_of(targets: Targets, rows: Rows) -> dict[int, np.ndarray]:
    """Return the targets that are counts with many zeros, with NaN for gaps."""
    warp, varies, signs = targets
    y = rows.y.new_full((len(rows.y), len(varies)), math.nan)
    y[:, varies] = rows.y.where(rows.weight > 0, math.nan)
    found = {}
    for target, column in enumerate(warp(signs * y).numpy().T):
        known = column[~np.isnan(column)]
        if len(known) >= _LEAST_ROWS and (warp.floor[target], warp.ceiling[target]) == (
            0,
            math.inf,
        ):
            whole = np.abs(known - known.round()).max() < 1e-3 and known.max() > 0.5
            if whole and (known < 0.5).mean() >= _LEAST_ZEROS:
                found[target] = column.round()
    return found


def _poisson(x: np.ndarray, y: np.ndarray, weight: np.ndarray, precision: float) -> np.ndarray:
    """Return the slopes and then the intercept of the log rate."""
    if not weight @ y > 0:
        return np.append(np.zeros(x.shape[1]), math.log(0.5 / max(weight.sum(), 1)))
    model = PoissonRegressor(alpha=precision / weight.sum(), max_iter=1000).fit(x, y, weight)
    return np.append(model.coef_, model.intercept_)


def _applied(line: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ line[:-1] + line[-1]


def _penalized(
    x: np.ndarray, scales: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best regression under priors of these ``scales``, and its left-out log rates."""
    used, folds = np.append(scales > 0, True), np.arange(len(y)) % _FOLDS
    x, tries = (x * scales)[:, used[:-1]], np.empty((len(_PRECISIONS), len(y)))
    for (index, precision), fold in product(enumerate(_PRECISIONS), range(_FOLDS)):
        out = folds == fold
        tries[index, out] = _applied(_poisson(x[~out], y[~out], weight[~out], precision), x[out])
    best, line = _log_likelihood(tries, y, weight).argmax(), np.zeros(len(used))
    line[used] = _poisson(x, y, weight, _PRECISIONS[best])
    return line * np.append(scales, 1), tries[best]


def _regression(
    x: np.ndarray, ramps: Ramps, y: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Poisson regression, and each row's log rate from the other folds.

    It averages, by their held-out likelihood, one on the plain features, one with their ramps, and
    one in which the numbers that mattered there have the most freedom.
    """
    plain = np.arange(x.shape[1]) < x.shape[1] - len(ramps.columns)
    fits = [_penalized(x, scales, y, weight) for scales in (1.0 * plain, np.ones(len(plain)))]
    if len(owners := ramps.columns.numpy()):
        sizes = np.bincount(owners, fits[1][0][:-1][~plain] ** 2)[owners]
        scales = np.append(np.ones(plain.sum()), 2 * sizes / max(sizes.max(), 1e-300))
        fits.append(_penalized(x, scales, y, weight))
    lines, left_out = map(np.stack, zip(*fits))
    shares = softmax(_log_likelihood(left_out, y, weight))
    return shares @ lines, shares @ left_out


def _log_likelihood(log_rates: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the Poisson score of each of several log rates of the first rows."""
    log_rates, rows = log_rates.clip(max=math.log(y.max())), log_rates.shape[-1]
    return (y[:rows] * log_rates - np.exp(log_rates)) @ weight[:rows]


def fit_rate(
    target: int,
    features: Tensor,
    ramps: Ramps,
    y: np.ndarray,
    weight: np.ndarray,
    means: np.ndarray,
    held: np.ndarray,
) -> Rate:
    """Blend a Poisson regression with a power of the members' ``means``, so that the total is met.

    ``held`` are the means of the first rows from members that have not seen them.
    """
    x, y = ramps(features).numpy(), np.nan_to_num(y)
    line, left_out = _regression(x, ramps, y, weight)
    logs, count = np.log(held.clip(_LEAST_RATE))[:, None], len(held)
    curve = _poisson(logs, y[:count], weight[:count], _PRECISIONS[-1])
    blends = np.outer(_SHARES, left_out[:count]) + np.outer(1 - _SHARES, _applied(curve, logs))
    # The curve has seen these rows, which flatters it by a nat for each of its numbers.
    share = softmax(_log_likelihood(blends, y, weight) + len(curve) * _SHARES) @ _SHARES
    intercept = share * line[-1] + (1 - share) * curve[-1]
    rate = Rate(target, ramps, share * line[:-1], float((1 - share) * curve[0]), intercept, y.max())
    total = weight @ rate(x @ rate.slopes, means)
    return rate._replace(intercept=float(intercept + math.log(weight @ y / total)))


def moved_to(law: Warped, mean: Tensor) -> Tensor:
    """Return the ``locs`` that give a law on the positive numbers this mean, by secant steps."""

    def miss(locs: Tensor) -> Tensor:
        return (law._replace(locs=locs).moments()[0].clamp(min=_LEAST_RATE**2) / mean).log()

    locs, error = law.locs, miss(law.locs)
    step = -0.3 * error.sign() * law.scales
    for _ in range(_STEPS):
        locs, earlier, error = locs + step, error, miss(locs + step)
        factor = (error / (earlier - error)).nan_to_num(0.0).clamp(-1, 4)
        step = step * factor
    return locs + step
