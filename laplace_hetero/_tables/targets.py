"""What a table's targets are like: wild values, their support, repeated values, and skew."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._math.ridge import ridge
from .._math.warped import Warp, pinball
from .._warnings import DataWarning
from .rows import Rows
from .scaling import Scaling, snapped, wild

_WILD_RATIO, _MOST_WILD = 20.0, 0.05
_LONE_RATIO, _VALUES_FOR_TAIL = 4.0, 50
# The inputs may explain a value that this many rows share.
LEAST_EXACT = 8
# A value is repeated if it has this share of the rows, and this many.
_REPEATED_SHARE, _REPEATED_ROWS = 0.05, 10
# A logarithm's origin is tried at these distances from an end of the data, in standard deviations.
_ORIGINS = 3.0, 1.0, 0.3, 0.1, 0.03, 0.01
# A bend must cut a linear model's quantile score by this share, plus its sampling error.
_LEAST_GAIN, _PILOT_ROWS = 0.02, 4000
# Noise leans far if its 5% and 95% tails differ in length by this share of their sum.
_FAR_LEAN = 0.2
_LEVELS = torch.arange(0.05, 1, 0.1, dtype=torch.float64, device="cpu")


def _lone(column: np.ndarray) -> np.ndarray:
    """Return whether each value is a single one beyond what the others' tail could bring forth."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(distinct) == 2 and counts.min() == 1 and counts.max() >= _VALUES_FOR_TAIL:
        return column == distinct[counts.argmin()]  # A constant has no tail.
    if len(distinct) < _VALUES_FOR_TAIL:
        return np.zeros(len(column), bool)
    middle = np.median(distinct)
    distances = np.sort(np.abs(distinct - middle))
    second, shoulder = distances[-2], distances[-len(distances) // 10]
    # Under a power law, a last step of twice the tail's own logarithmic length is very rare.
    return np.abs(column - middle) > second * max(_LONE_RATIO, (second / shoulder) ** 2)


def wild_targets(column: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return which of a target's values are a few that lie far beyond all others."""
    for far in wild(column, _WILD_RATIO, least_distinct=3), _lone(column):
        if far.any() and (far.sum() == 1 or weight[far].sum() <= _MOST_WILD * weight.sum()):
            return far
    return np.zeros(len(column), bool)


def without_wild(
    y: np.ndarray, weight: np.ndarray, names: Sequence[object], rows: pd.Index, repeated: bool
) -> np.ndarray:
    """Return targets ``(N, K)`` with NaN for wild values, and warn with the labels of their rows.

    Wild values that many rows share are taken only if ``repeated``.
    """
    y = y.copy()
    for name, column in zip(names, y.T):
        far = wild_targets(column, weight)
        if far.any() and not repeated:
            _, inverse, counts = np.unique(column[far], return_inverse=True, return_counts=True)
            far[far.copy()] = counts[inverse] < LEAST_EXACT
        if far.any():
            listed = ", ".join(map(repr, rows[far][:10].tolist()))
            warnings.warn(
                f"Target {name!r} has {far.sum()} wild value(s), such as {column[far][0]:g}, in "
                f"row {listed}{' and more' * int(far.sum() > 10)}, many times as far out as any "
                "other. They are left out. If they are real, fit a transformed target, such as "
                "its logarithm.",
                DataWarning,
                stacklevel=2,
            )
            column[far] = np.nan
    return y


def _repeated(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's distinct values, and the share of the rows of each that is repeated."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    shares = counts / counts.sum()
    return values, np.where((shares >= _REPEATED_SHARE) & (counts >= _REPEATED_ROWS), shares, 0)


def _inferred_support(column: np.ndarray) -> tuple[float, float]:
    """Return an extreme where rows pile up, or else zero if they come near it from one side."""
    values, shares = _repeated(column)
    low, high = values[0], values[-1]
    if low == high:
        return -math.inf, math.inf
    # The last value of a rounded tail is repeated too, but far less than its neighbour.
    return (
        low if 2 * shares[0] > shares[1] else 0.0 if 0 <= low <= high - low else -math.inf,
        high if 2 * shares[-1] > shares[-2] else 0.0 if low - high <= high <= 0 else math.inf,
    )


def support_of(y: np.ndarray, support: object) -> np.ndarray:
    """Return each target's lower and upper end, ``(2, K)``, from the estimator's argument."""
    if isinstance(support, str) and support == "auto":
        return np.array([_inferred_support(column) for column in y.T]).T
    try:
        ends = np.broadcast_to(np.array(support, dtype=np.float64), (y.shape[1], 2)).T
        ends = np.where(np.isnan(ends), [[-math.inf], [math.inf]], ends)
    except (ValueError, TypeError):
        ends = np.zeros((2, 1))
    if not (ends[0] < ends[1]).all():
        raise ValueError(
            '`support` must be "auto", a pair `(lower, upper)` with None for an open end, or one '
            f"such pair for each target, not {support!r}."
        )
    if (outside := (y < ends[0]) | (y > ends[1])).any():
        raise ValueError(f"`y` holds {y[outside][0]:g}, outside `support={support!r}`. Widen that.")
    return ends


def _logarithm(u: Tensor, origin: float) -> Warp:
    """Return the warp whose inverse standardizes ``log |u - origin|``, or ``u`` for no origin."""
    if math.isinf(origin):
        center, slope, bend = u.mean(), u.std(correction=0), u.new_zeros(())
    else:
        side = 1 if origin < u.min() else -1
        std, mean = torch.std_mean((u - origin).abs().log(), correction=0)
        center, slope, bend = origin + side * mean.exp(), std * mean.exp(), side * std
    far, endless = u.new_tensor(30.0), u.new_tensor(math.inf)
    warp = Warp(center, slope, bend, low=-far, high=far, floor=-endless, ceiling=endless)
    return warp._replace(low=warp.inverse(u.min()), high=warp.inverse(u.max()))


def _best_warp(x: Tensor, u: Tensor, weight: Tensor) -> Warp:
    """Return the warp under which a linear model with constant noise has the best quantiles."""
    low, high = float(u.min()), float(u.max())
    # Near a repeated end, a logarithm would tear a gap that only far too wide a noise could span.
    origins = [math.inf]
    for end, side in (low, -1), (high, 1):
        nearest = 3 * float((u == end).double().mean())
        origins += [end + side * distance for distance in _ORIGINS if distance > nearest]
    warps = [_logarithm(u, origin) for origin in origins]
    x, u, weight = x[:_PILOT_ROWS].double(), u[:_PILOT_ROWS, None], weight[:_PILOT_ROWS]
    z = torch.cat([warp.inverse(u) for warp in warps], 1)
    residuals = ridge(x, z, weight.unsqueeze(1).expand_as(z)).residuals
    quantiles = (z - residuals).T.unsqueeze(-1) + residuals.quantile(_LEVELS, 0).T.unsqueeze(1)
    losses = torch.stack(
        [pinball(u - w(q).clamp(low, high), _LEVELS).mean(1) for w, q in zip(warps, quantiles)]
    )
    gains = weight * (losses[0] - losses)
    margins = gains.mean(1) - gains.std(1, correction=0) / len(u) ** 0.5
    enough = margins.max() > _LEAST_GAIN * (weight * losses[0]).mean()
    if enough:
        return warps[int(margins.argmax())]
    # Where the inputs explain little, no warp improves those quantiles. But noise that leans far
    # is more than the members' skew can follow, so a warp that costs nothing should even it out.
    lower, middle, upper = residuals.quantile(u.new_tensor([0.05, 0.5, 0.95]), 0)
    leans = ((upper + lower - 2 * middle) / (upper - lower)).abs().nan_to_num()
    free = gains.mean(1) > -_LEAST_GAIN / 2 * (weight * losses[0]).mean()
    best = int(leans.where(free, math.inf).argmin())
    evened = leans[0] > _FAR_LEAN + len(u) ** -0.5 and leans[best] < leans[0] / 3
    return warps[best if evened and not _repeated(u.numpy())[1].any() else 0]


def _rounding_variance(z: np.ndarray, censored: np.ndarray) -> float:
    values, shares = _repeated(z)
    if not shares.any():
        return 0.0
    top = shares.argmax()
    step = np.abs(np.delete(values, top) - values[top]).min()
    return max(step, shares[~np.isin(values, z[censored])].max(initial=0)) ** 2 / 12


def least_noise(rows: Rows, censored: Tensor) -> Tensor:
    """Return a floor under each target's noise variance, so that it cannot collapse onto a value.

    It is that of rounding to the most repeated value. A value that is not ``censored`` also stands
    for a cell as wide as its share of the rows.
    """
    columns = zip(rows.y.where(rows.weight > 0, math.nan).numpy().T, censored.numpy().T)
    return rows.y.new_tensor([_rounding_variance(z, on_end) for z, on_end in columns])


class Targets(NamedTuple):
    """How the members' standardized targets relate to the real ones.

    Attributes
    ----------
    varies : Tensor
        Which of the ``K`` targets are not constant. The members predict only those.
    signs : Tensor
        ``(K,)``. A member's target times its sign is what ``warp`` takes.
    """

    warp: Warp
    varies: Tensor
    signs: Tensor


def encode_targets(
    x: Tensor, y: np.ndarray, weight: np.ndarray, scaling: Scaling, ends: np.ndarray
) -> tuple[Targets, Tensor, Tensor, Tensor]:
    """Return the relation, and the ``y``, ``weight`` and ``side`` of ``Rows``."""
    u, known = torch.from_numpy(snapped(scaling(y))), torch.from_numpy(~np.isnan(y))
    weights, varies = torch.from_numpy(weight).unsqueeze(1) * known, torch.tensor(scaling.varies)
    warps = [
        _best_warp(x if rows.all() else x[rows], own[rows], counts[rows])
        if changes
        else _logarithm(u.new_tensor([-1, 1]), math.inf)
        for own, counts, rows, changes in zip(u.T, weights.T, known.T, varies)
    ]
    warp = Warp._make(map(torch.stack, zip(*warps)))
    z = warp.inverse(u)[:, varies]
    center, scale = torch.tensor(scaling.center), torch.tensor(scaling.scale)
    signs = scale.sign()
    low, high = torch.stack([signs * warp.low, signs * warp.high]).aminmax(dim=0)
    center, slope, bend = center + scale * warp.center, scale.abs() * warp.slope, signs * warp.bend
    floor, ceiling = torch.tensor(ends)
    targets = Targets(Warp(center, slope, bend, low, high, floor, ceiling), varies, signs)
    side = signs * torch.from_numpy((y == ends[1]).astype(float) - (y == ends[0]))
    return targets, z.nan_to_num(), weights[:, varies], side[:, varies].to(torch.int8)
