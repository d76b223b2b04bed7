"""Standardization that wild values do not spoil, and whose result does not depend on the units."""

import numpy as np

# Training amplifies rounding, so its data snap to a grid: other units then give the same bits.
_GRID = 2.0**-24
_EPS = np.finfo(np.float64).eps
_LEAST_DISTINCT = 5


def snapped(values: np.ndarray) -> np.ndarray:
    """Round standardized values to the grid."""
    return np.round(values / _GRID) * _GRID + 0.0


def wild(column: np.ndarray, ratio: float) -> np.ndarray:
    """Return which values lie ``ratio`` times as far from the middle as nearly all the others."""
    distinct = np.unique(column[~np.isnan(column)])
    if len(distinct) < _LEAST_DISTINCT:
        return np.zeros(len(column), bool)
    middle = np.median(distinct)
    farthest = np.sort(np.abs(distinct - middle))[-max(1, len(distinct) // 10) - 1 :]
    jumps = np.flatnonzero(farthest[1:] > ratio * farthest[:-1])
    return np.abs(column - middle) > (farthest[jumps[0]] if len(jumps) else np.inf)


def _statistics(column: np.ndarray, ratio: float, span: float) -> tuple[float, float]:
    """Return a column's centre and scale; the scale is 0 if it is constant up to rounding."""
    values = column[~(np.isnan(column) | wild(column, ratio))]
    if not len(values):
        return 0.0, 0.0
    extent = np.ptp(values)
    size = np.abs(values).max()
    single = size < 1e38 and (values.astype(np.float32) == values).all()
    if extent <= (2 * np.finfo(np.float32).eps if single else 4 * _EPS) * size:
        return values[0], 0.0
    center = np.median(values)
    return center, extent * max(((values - center) / extent).std(), 1 / span)


class Scaling:
    """Maps each column to ``(value - center) / scale``, and a constant one to zero.

    Parameters
    ----------
    table : numpy.ndarray
        With NaN for gaps.
    ratio : float
        As in ``wild``. Such values do not count.
    span : float
        The most units that a column's range may take, which bounds that of a rare flag.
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
        """Let each column's first clear deviation point up, so that its sign is one more unit."""
        z = np.nan_to_num(self(table))
        # The threshold is an odd number that no designed grid of values will hit.
        first = z[(np.abs(z) > 0.361803).argmax(0), np.arange(z.shape[1])]
        self.scale = np.where(first < 0, -self.scale, self.scale)
