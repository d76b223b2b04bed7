"""Standardization that is robust to outliers, and whose result does not depend on the units."""

import numpy as np

# Training amplifies rounding, so its data snap to a grid: other units then give the same bits.
_GRID = 2.0**-24
_EPS = np.finfo(np.float64).eps
# A column with fewer distinct values than this has no wild ones.
_LEAST_DISTINCT = 5


def snapped(values: np.ndarray) -> np.ndarray:
    """Round standardized values to multiples of ``2^-24``, with no negative zero.

    This removes rounding errors, so that the same data in other units give the same bits.
    """
    return np.round(values / _GRID) * _GRID + 0.0


def wild(column: np.ndarray, ratio: float) -> np.ndarray:
    """Return a mask of a column's outliers, or "wild" values.

    The distinct values are sorted by their distance from their median. Wild ones lie beyond a jump
    of that distance by over a factor of ``ratio``, within the outermost tenth.
    """
    distinct = np.unique(column[~np.isnan(column)])
    if len(distinct) < _LEAST_DISTINCT:
        return np.zeros(len(column), bool)
    middle = np.median(distinct)
    farthest = np.sort(np.abs(distinct - middle))[-max(1, len(distinct) // 10) - 1 :]
    jumps = np.flatnonzero(farthest[1:] > ratio * farthest[:-1])
    if not len(jumps):
        return np.zeros(len(column), bool)
    return np.abs(column - middle) > farthest[jumps[0]]


def _statistics(column: np.ndarray, ratio: float, span: float) -> tuple[float, float]:
    """Return a column's median and standard deviation, without its gross outliers.

    The latter is at least ``1 / span`` of the range, or 0 if that range is only rounding.
    """
    values = column[~(np.isnan(column) | wild(column, ratio))]
    if not len(values):
        return 0.0, 0.0
    extent = np.ptp(values)
    size = np.abs(values).max()
    rounding: np.floating = 4 * _EPS
    if size < 1e38 and (values.astype(np.float32) == values).all():  # It may come from float32.
        rounding = 2 * np.finfo(np.float32).eps
    if extent <= rounding * size:
        return values[0], 0.0
    center = np.median(values)
    return center, extent * max(((values - center) / extent).std(), 1 / span)


class Scaling:
    """Maps each column to ``(value - center) / scale``, and a constant one to zero.

    Parameters
    ----------
    table : numpy.ndarray
        The training values ``(N, D)``, with NaN for gaps.
    ratio : float
        Outermost values count as outliers if their distance from the median jumps by over this
        factor from that of the next value. They affect neither the centre nor the scale.
    span : float
        The widest that a standardized column's range may be, so that a rare flag stays small.
    """

    def __init__(self, table: np.ndarray, ratio: float = np.inf, span: float = np.inf) -> None:
        self.center = table[0].copy()
        scale = np.zeros(table.shape[1])
        for index in np.flatnonzero((table != table[0]).any(0)):
            self.center[index], scale[index] = _statistics(table[:, index], ratio, span)
        self.varies = scale > 0
        self.scale = np.where(self.varies, scale, _EPS * np.abs(self.center).clip(1))

    def __call__(self, table: np.ndarray) -> np.ndarray:
        return (table - self.center) / self.scale * self.varies

    def orient(self, table: np.ndarray) -> None:
        """Flip the sign of each scale so that the column's first clear deviation is positive.

        That is the first value, in row order, that lies over about 0.36 scales from the centre.
        Negating a column then leaves its standardized values as they are.
        """
        z = np.nan_to_num(self(table))
        # The threshold is an odd number that no designed grid of values will hit.
        first = z[(np.abs(z) > 0.361803).argmax(0), np.arange(z.shape[1])]
        self.scale = np.where(first < 0, -self.scale, self.scale)
