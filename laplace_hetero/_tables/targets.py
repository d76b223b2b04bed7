"""Encoding the targets: their support, and the transformation that removes their skew.

The ensemble trains on each standardized target, or on a shifted logarithm of it. The logarithm is
used if it clearly improves a ridge regression's leave-one-out quantile score. Of the shifts that do
so, the one with the highest likelihood under that regression is taken.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.exact import LEAST_EXACT_LABELS
from .._math.ridge import ridge
from .._math.warp import Warp
from .scaling import Scaling, snapped

# The share of the rows that makes an extreme value an end of the support.
_PILE_SHARE = 0.05
# A logarithm's origin is tried at these distances from an end of the data, in standard deviations.
_ORIGINS = [3 * 10 ** (-step / 2) for step in range(16)]
# A logarithm must cut a linear model's quantile score by this share, plus its standard error.
_LEAST_GAIN = 0.02
# Choices such as that of the warp are made on about this many rows at most, to bound their cost.
PILOT_ROWS = 4000
# The ten quantile levels of the pinball loss.
LEVELS = torch.arange(0.05, 1, 0.1, dtype=torch.float64, device="cpu")


def pinball(error: Tensor) -> Tensor:
    """Return the pinball loss for ``error = y - quantile``, at the levels 0.05, 0.15, ..., 0.95."""
    return error * (LEVELS.to(error.dtype) - (error < 0).to(error.dtype))


def _inferred_support(column: np.ndarray) -> tuple[float, float]:
    """Return a target's minimum and maximum where labels pile up on them, and else infinities."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(values) == 1:
        return -math.inf, math.inf
    least = max(LEAST_EXACT_LABELS, _PILE_SHARE * counts.sum())
    # The last value of a rounded tail is repeated too, but far less than its neighbour.
    low = -math.inf
    if counts[0] >= max(least, counts[1] // 2 + 1):
        low = values[0]
    high = math.inf
    if counts[-1] >= max(least, counts[-2] // 2 + 1):
        high = values[-1]
    return low, high


def target_bounds(y: np.ndarray, support: object) -> np.ndarray:
    """Return each target's lower and upper bound, ``(2, K)``, as ``support`` specifies them.

    ``support`` is the estimator's argument. Under "auto", the bounds are inferred from ``y``.
    """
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
    outside = (y < ends[0]) | (y > ends[1])
    if outside.any():
        raise ValueError(f"`y` holds {y[outside][0]:g}, outside `support={support!r}`. Widen that.")
    return ends


def _logarithm(u: Tensor, origin: float) -> Warp:
    """Return the map from standardized ``log |u - origin|`` back to a target ``u`` ``(N,)``.

    An infinite ``origin`` means no logarithm: the map then only undoes the standardization of
    ``u``.
    """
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


def _origins(values: list[float]) -> list[float]:
    """Return the shifts ``origin`` to try in the transformation ``log |target - origin|``.

    ``values`` has the target's sorted distinct values. The first shift is infinite, and stands for
    no logarithm.
    """
    origins = [math.inf]
    outermost = max(1, len(values) // 50)
    sides = (values[0], values[outermost], -1), (values[-1], values[-1 - outermost], 1)
    for end, inner, side in sides:
        # A nearer origin would tear the outermost values apart, and leave no room for new ones.
        nearest = abs(inner - end)
        origins += [end + side * distance for distance in _ORIGINS if distance > nearest]
    return origins


def _best_warp(x: Tensor, u: Tensor, weight: Tensor) -> Warp:
    """Choose a shifted logarithm, or none, for the standardized target ``u`` ``(N,)``.

    Of the shifts that improve the leave-one-out quantile score of a ridge regression on ``x``, it
    takes the one with the highest likelihood under constant noise (Box and Cox, 1964). The score
    alone could not choose the shift, since the largest labels decide it. The result is the map from
    the transformed values back to ``u``.
    """
    values = u.unique().tolist()
    low = values[0]
    high = values[-1]
    warps = [_logarithm(u, origin) for origin in _origins(values)]

    x = x[:PILOT_ROWS].double()
    u = u[:PILOT_ROWS, None]
    weight = weight[:PILOT_ROWS]
    z = torch.cat([warp.inverse(u) for warp in warps], 1)
    residuals = ridge(x, z, weight.unsqueeze(1).expand_as(z)).residuals

    # Score each warp's leave-one-out quantiles against those of the first, which is linear.
    quantiles = (z - residuals).T.unsqueeze(-1) + residuals.quantile(LEVELS, 0).T.unsqueeze(1)
    losses = torch.stack(
        [pinball(u - w(q).clamp(low, high)).mean(1) for w, q in zip(warps, quantiles)]
    )
    gains = weight * (losses[0] - losses)
    margins = gains.mean(1) - gains.std(1, correction=0) / len(u) ** 0.5
    improves = margins > _LEAST_GAIN * (weight * losses[0]).mean()
    if not improves.any():
        return warps[0]

    # The negative profile log-likelihood, with the Jacobian of each warp.
    log_slopes = torch.stack([warp.log_slope(column) for warp, column in zip(warps, z.T)], 1)
    nll = weight @ log_slopes + weight.sum() * (weight @ residuals.square()).log() / 2
    return warps[int(nll.where(improves, math.inf).argmin())]


class Targets(NamedTuple):
    """The map from the ensemble members' standardized outputs back to the targets.

    Attributes
    ----------
    warp : Warp
        Maps to the targets' units, and clips to their support.
    varies : Tensor
        A mask of the ``K`` targets that are not constant. The members predict only those.
    signs : Tensor
        ``(K,)``. A member's output is multiplied by its sign before ``warp`` is applied.
    """

    warp: Warp
    varies: Tensor
    signs: Tensor


def encode_targets(
    x: Tensor, y: np.ndarray, weight: np.ndarray, scaling: Scaling, ends: np.ndarray
) -> tuple[Targets, Tensor, Tensor]:
    """Standardize the labels ``y`` ``(N, K)`` for training, after a logarithm where that helps.

    Return the map back to the targets' units, and the encoded labels and weights of the targets
    that are not constant. A missing label gets the weight 0. ``ends`` ``(2, K)`` has the targets'
    lower and upper bounds.
    """
    u = torch.from_numpy(snapped(scaling(y)))
    known = torch.from_numpy(~np.isnan(y))
    weights = torch.from_numpy(weight).unsqueeze(1) * known
    varies = torch.tensor(scaling.varies)

    warps = []
    for column, counts, rows, changes in zip(u.T, weights.T, known.T, varies):
        if not changes:
            warps.append(_logarithm(u.new_tensor([-1, 1]), math.inf))  # The identity.
        elif rows.all():  # Spare a copy of the features.
            warps.append(_best_warp(x, column[rows], counts[rows]))
        else:
            warps.append(_best_warp(x[rows], column[rows], counts[rows]))
    warp = Warp._make(map(torch.stack, zip(*warps)))
    z = warp.inverse(u)[:, varies]

    # Compose the warp with the inverse of the standardization.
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
