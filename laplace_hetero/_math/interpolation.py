"""Linear interpolation of many functions at once, each between knots of its own."""

import torch
from torch import Tensor


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Evaluate a batch of piecewise linear functions at ``x`` ``(batch, points)``.

    Each function has the ``values`` at its sorted ``knots``, both ``(batch, knots)``, and is
    constant beyond its first and its last knot. There must be at least two knots. At a repeated
    knot a function takes the first of its values, and jumps to the last. Intervals narrower than
    1e-12 count as that wide, so the knots should be of the order of 1.
    """
    left = _left_knots(x, knots)
    widths = knots.diff().clamp(min=1e-12)
    fraction = (x - knots.gather(1, left)) / widths.gather(1, left)
    start = values.gather(1, left)
    end = values[:, 1:].gather(1, left)
    return start.lerp(end, fraction.clamp(0, 1))


def _left_knots(x: Tensor, knots: Tensor) -> Tensor:
    """Return the index of the knot at which the interval that holds each ``x`` begins.

    Points beyond the knots belong to the first or the last interval. This binary search takes each
    step for all points together. For many points on a CPU, that is faster than
    ``torch.searchsorted``.
    """
    left = torch.zeros_like(x, dtype=torch.long)
    intervals = knots.shape[1] - 1
    while intervals > 1:
        half = intervals // 2
        is_beyond = knots[:, half:].gather(1, left) < x
        left = left.add(is_beyond, alpha=half)
        intervals -= half
    return left
