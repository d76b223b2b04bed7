"""What a table's targets are like: their support and their skew."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.exact import LEAST_PILE
from .._math.ridge import ridge
from .._math.warp import Warp
from .scaling import Scaling, snapped

# The share of the rows that makes an extreme value an end of the support.
_PILE_SHARE = 0.05
# A logarithm's origin is tried at these distances from an end of the data, in standard deviations.
_ORIGINS = [3 * 10 ** (-step / 2) for step in range(16)]
# A bend must cut a linear model's quantile score by this share, plus its sampling error.
_LEAST_GAIN = 0.02
PILOT_ROWS = 4000
LEVELS = torch.arange(0.05, 1, 0.1, dtype=torch.float64, device="cpu")


def pinball(error: Tensor) -> Tensor:
    """Return the pinball loss of quantiles at the ``LEVELS``, for ``error = y - quantile``."""
    return error * (LEVELS.to(error.dtype) - (error < 0).to(error.dtype))


def _inferred_support(column: np.ndarray) -> tuple[float, float]:
    """Return each extreme at which rows pile up."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(values) == 1:
        return -math.inf, math.inf
    least = max(LEAST_PILE, _PILE_SHARE * counts.sum())
    # The last value of a rounded tail is repeated too, but far less than its neighbour.
    low = values[0] if counts[0] >= max(least, counts[1] // 2 + 1) else -math.inf
    high = values[-1] if counts[-1] >= max(least, counts[-2] // 2 + 1) else math.inf
    return low, high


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
        center = u.mean()
        slope = u.std(correction=0)
        bend = u.new_zeros(())
    else:
        side = 1 if origin < u.min() else -1
        std, mean = torch.std_mean((u - origin).abs().log(), correction=0)
        center = origin + side * mean.exp()
        slope = std * mean.exp()
        bend = side * std
    far = u.new_tensor(30.0)
    endless = u.new_tensor(math.inf)
    warp = Warp(center, slope, bend, low=-far, high=far, floor=-endless, ceiling=endless)
    return warp._replace(low=warp.inverse(u.min()), high=warp.inverse(u.max()))


def _best_warp(x: Tensor, u: Tensor, weight: Tensor) -> Warp:
    """Return the likeliest warp for a linear model with constant noise (Box and Cox, 1964).

    A bend must also improve that model's quantile score. The score alone could not place the
    origin, since the largest labels decide it.
    """
    values = u.unique().tolist()
    low = values[0]
    high = values[-1]
    origins = [math.inf]
    outermost = max(1, len(values) // 50)
    for end, inner, side in (low, values[outermost], -1), (high, values[-1 - outermost], 1):
        # A nearer origin would tear the outermost values apart, and leave no room for new ones.
        nearest = abs(inner - end)
        origins += [end + side * distance for distance in _ORIGINS if distance > nearest]
    warps = [_logarithm(u, origin) for origin in origins]
    x = x[:PILOT_ROWS].double()
    u = u[:PILOT_ROWS, None]
    weight = weight[:PILOT_ROWS]
    z = torch.cat([warp.inverse(u) for warp in warps], 1)
    residuals = ridge(x, z, weight.unsqueeze(1).expand_as(z)).residuals
    quantiles = (z - residuals).T.unsqueeze(-1) + residuals.quantile(LEVELS, 0).T.unsqueeze(1)
    losses = torch.stack(
        [pinball(u - w(q).clamp(low, high)).mean(1) for w, q in zip(warps, quantiles)]
    )
    gains = weight * (losses[0] - losses)
    margins = gains.mean(1) - gains.std(1, correction=0) / len(u) ** 0.5
    improves = margins > _LEAST_GAIN * (weight * losses[0]).mean()
    log_slopes = torch.stack([warp.log_slope(own) for warp, own in zip(warps, z.T)], 1)
    surprise = weight @ log_slopes + weight.sum() * (weight @ residuals.square()).log() / 2
    return warps[int(surprise.where(improves, math.inf).argmin()) if improves.any() else 0]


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
) -> tuple[Targets, Tensor, Tensor]:
    """Return the relation, and the ``y`` and ``weight`` of ``Rows``."""
    u = torch.from_numpy(snapped(scaling(y)))
    known = torch.from_numpy(~np.isnan(y))
    weights = torch.from_numpy(weight).unsqueeze(1) * known
    varies = torch.tensor(scaling.varies)
    warps = [
        _best_warp(x if rows.all() else x[rows], own[rows], counts[rows])
        if changes
        else _logarithm(u.new_tensor([-1, 1]), math.inf)
        for own, counts, rows, changes in zip(u.T, weights.T, known.T, varies)
    ]
    warp = Warp._make(map(torch.stack, zip(*warps)))
    z = warp.inverse(u)[:, varies]
    center = torch.tensor(scaling.center)
    scale = torch.tensor(scaling.scale)
    signs = scale.sign()
    low, high = torch.stack([signs * warp.low, signs * warp.high]).aminmax(dim=0)
    center = center + scale * warp.center
    slope = scale.abs() * warp.slope
    bend = signs * warp.bend
    floor, ceiling = torch.tensor(ends)
    targets = Targets(Warp(center, slope, bend, low, high, floor, ceiling), varies, signs)
    return targets, z.nan_to_num(), weights[:, varies]
