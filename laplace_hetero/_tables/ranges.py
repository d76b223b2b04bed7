"""Noticing numbers that come on another scale than in training."""

import warnings
from collections.abc import Sequence

import numpy as np

from .._warnings import DataWarning

# One value is suspect if it is this many times too large or too small.
_FAR = 20.0
_ROUNDING = 1e-6
_ROWS_TO_JUDGE = 10
_ROWS_FOR_LEAST = 50


def _limits(column: np.ndarray) -> tuple[float, ...]:
    values = column[~np.isnan(column)]
    if not len(values) or np.ptp(values) <= _ROUNDING * np.abs(values).max():
        return (np.nan,) * 5
    sizes = np.abs(values[values != 0])
    least, small, median, most = np.quantile(sizes, [0, 0.05, 0.5, 1])
    clear_of_zero = len(sizes) >= _ROWS_FOR_LEAST and _FAR * least > median
    return values.min(), values.max(), least * clear_of_zero, min(small, median / 10), most


class Ranges:
    """The range and the sizes of each training column ``(N, D)`` that is ``watched``."""

    # Which of them held whole numbers alone. Estimators up to format 3 do not know.
    whole: np.ndarray | bool = False

    def __init__(self, table: np.ndarray, watched: np.ndarray) -> None:
        self.watched = np.flatnonzero(watched)
        self.limits = np.reshape([_limits(table[:, index]) for index in self.watched], (-1, 5)).T
        self.whole = ~(table[:, self.watched] % 1 > 0).any(0)

    def sizes(self, column: int) -> tuple[float, float]:
        """Return a size that is small for a column, and its largest; 0 if it is not watched."""
        small, largest = np.nansum(self.limits[-2:, self.watched == column], 1)
        return small, largest

    def check(self, table: np.ndarray, names: Sequence[object]) -> None:
        """Refuse thousands that were read as decimals, and warn of values that are far off."""
        values = table[:, self.watched]
        (low, high, least, small, most) = self.limits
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
        odd = (sizes > _FAR * most) | (sizes < least / _FAR)
        if len(values) >= _ROWS_TO_JUDGE:
            off = (values < 2 * low - high) | (values > 2 * high - low) | (sizes < small)
            counts = np.isfinite(sizes).sum(0)
            varies = (values != values[0]).any(0)
            odd |= off & varies & (off.sum(0) > np.maximum(0.75 * counts, _ROWS_TO_JUDGE - 1))
        if len(columns := np.flatnonzero(odd.any(0))):
            first = columns[0]
            listed = [repr(names[i]) for i in self.watched[columns[:10]]]
            row = odd[:, first].argmax()
            warnings.warn(
                f"Column {listed[0]} seems to be on another scale: row {row} holds "
                f"{values[row, first]:g}, and `fit` saw {low[first]:g} to {high[first]:g}. "
                + (f"So it is with {', '.join(listed[1:])}. " if listed[1:] else "")
                + "Check the units, and `thousands=` and `decimal=` in `pd.read_csv`.",
                DataWarning,
                stacklevel=2,
            )
