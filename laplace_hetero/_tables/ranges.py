"""Checks that the numbers at ``predict`` are on the scale that ``fit`` saw."""

import warnings
from collections.abc import Sequence

import numpy as np

from .._warnings import DataWarning

# One value is suspect if it is this many times too large or too small.
_FAR = 20.0
# A column whose range is under this share of its magnitude is constant, and is not checked.
_ROUNDING = 1e-6
# The fewest rows that must be off for a whole column to be suspect.
_ROWS_TO_JUDGE = 10
# The fewest nonzero training values whose least magnitude can show a new value to be too small.
_ROWS_FOR_LEAST = 50


def _limits(column: np.ndarray) -> tuple[float, ...]:
    """Return a column's minimum and maximum, and three statistics of its nonzero magnitudes.

    They are the least magnitude, a small one and the largest. The least is 0 unless the values stay
    clear of zero. The small one is the 5% quantile, or a tenth of the median if that is less. A
    constant column gets NaN.
    """
    values = column[~np.isnan(column)]
    if not len(values) or np.ptp(values) <= _ROUNDING * np.abs(values).max():
        return (np.nan,) * 5
    sizes = np.abs(values[values != 0])
    least, small, median, most = np.quantile(sizes, [0, 0.05, 0.5, 1])
    clear_of_zero = len(sizes) >= _ROWS_FOR_LEAST and _FAR * least > median
    return values.min(), values.max(), least * clear_of_zero, min(small, median / 10), most


class Ranges:
    """The training ranges of a table's numeric columns, to notice a later change of their scale.

    The constructor's mask ``watched`` picks the columns.

    Attributes
    ----------
    watched : numpy.ndarray
        The indices of those ``W`` columns.
    limits : numpy.ndarray
        ``(5, W)``: each column's minimum and maximum, and the least, a small and the largest of its
        nonzero absolute values.
    """

    # Which watched columns held only whole numbers. Estimators up to format 3 did not store this.
    whole: np.ndarray | bool = False

    def __init__(self, table: np.ndarray, watched: np.ndarray) -> None:
        self.watched = np.flatnonzero(watched)
        self.limits = np.reshape([_limits(table[:, index]) for index in self.watched], (-1, 5)).T
        self.whole = ~(table[:, self.watched] % 1 > 0).any(0)

    def sizes(self, column: int) -> tuple[float, float]:
        """Return a low quantile and the maximum of a column's nonzero absolute training values.

        Both are 0 for a column whose scale is not checked.
        """
        small, largest = np.nansum(self.limits[-2:, self.watched == column], 1)
        return small, largest

    def check(self, table: np.ndarray, names: Sequence[object]) -> None:
        """Warn of values that are far off the training scale; raise if 1.200 was read as 1.2."""
        values = table[:, self.watched]
        low, high, least, small, most = self.limits
        sizes = np.where(values == 0, np.nan, np.abs(values))

        is_fraction = (sizes % 1 > 0) & (np.abs(sizes - sizes.round(3)) < 1e-9)
        misread = self.whole & is_fraction & (sizes > 1) & (sizes < small) & (500 * sizes <= most)
        if misread.any():
            row, column = np.argwhere(misread)[0]
            raise ValueError(
                f"Column {names[self.watched[column]]!r} holds {values[row, column]:g}, where "
                f"`fit` saw whole numbers up to {most[column]:g}. If the point stood between "
                "thousands, set `thousands='.'` and `decimal=','` in `pd.read_csv`. If not, round."
            )

        is_suspect = (sizes > _FAR * most) | (sizes < least / _FAR)
        if len(values) >= _ROWS_TO_JUDGE:
            off = (values < 2 * low - high) | (values > 2 * high - low) | (sizes < small)
            counts = np.isfinite(sizes).sum(0)
            varies = (values != values[0]).any(0)
            is_suspect |= (
                off & varies & (off.sum(0) > np.maximum(0.75 * counts, _ROWS_TO_JUDGE - 1))
            )

        columns = np.flatnonzero(is_suspect.any(0))
        if len(columns):
            first = columns[0]
            listed = [repr(names[i]) for i in self.watched[columns[:10]]]
            row = is_suspect[:, first].argmax()
            others = ""
            if len(listed) > 1:
                others = f"So it is with {', '.join(listed[1:])}. "
            warnings.warn(
                f"Column {listed[0]} seems to be on another scale: row {row} holds "
                f"{values[row, first]:g}, and `fit` saw {low[first]:g} to {high[first]:g}. "
                f"{others}Check the units, and `thousands=` and `decimal=` in `pd.read_csv`.",
                DataWarning,
                stacklevel=2,
            )
