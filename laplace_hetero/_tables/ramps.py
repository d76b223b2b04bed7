"""A piecewise-linear encoding of numeric features, from which networks learn steps and kinks."""

from typing import NamedTuple

import torch
from torch import Tensor

# Bounds on the number of ramps: for one number, for all together, and by the rows that each needs.
_MOST_PER_NUMBER = 16
_MOST_IN_ALL = 1024
_ROWS_PER_RAMP = 32
# Low ramps leave the smooth part of a function to the numbers themselves.
_HEIGHT = 0.4


class Ramps(NamedTuple):
    """Appends a piecewise-linear encoding of the numeric features to the features.

    Each new column is a ramp: it rises linearly between two neighbouring quantiles of one feature,
    is flat elsewhere, and is centred on its training mean.

    Attributes
    ----------
    columns, starts, slopes, means : Tensor
        For each ramp, the index of its feature, its lower knot, the inverse of its width, and its
        mean in training.
    low, high : Tensor
        The ends of each numeric feature's training range.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor
    low: Tensor
    high: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        ramps = x.index_select(1, self.columns).sub_(self.starts).mul_(self.slopes).clamp_(0, 1)
        return torch.cat([x, ramps.sub_(self.means).mul_(_HEIGHT)], 1)

    def beyond(self, x: Tensor) -> Tensor:
        """Return how far each numeric feature lies outside its training range."""
        numbers = x[:, : len(self.low)]
        return torch.maximum(self.low - numbers, numbers - self.high).clamp(min=0)

    def by_number(self, values: Tensor) -> Tensor:
        """Return, for each numeric feature, the sum of ``values`` over the columns that encode it.

        ``values`` has one entry for each encoded column. A feature's columns are itself and its
        ramps (the pieces of its piecewise-linear encoding).
        """
        ramps = values[len(values) - len(self.columns) :]
        return values[: len(self.low)].index_add(0, self.columns, ramps)


def ramps_of(numbers: Tensor) -> Ramps:
    """Fit a piecewise-linear encoding of float32 columns ``(N, D)``, with knots at quantiles.

    Each piece is a "ramp". With few rows or many columns, a column gets fewer of them.
    """
    rows, width = numbers.shape
    count = min(_MOST_PER_NUMBER, rows // _ROWS_PER_RAMP, _MOST_IN_ALL // max(1, width))
    parts = [numbers.new_empty(4, 0)]
    if count > 1:
        levels = torch.linspace(0, 1, count + 1, dtype=numbers.dtype)
        for index, column in enumerate(numbers[:100_000].T):
            knots = column.quantile(levels, interpolation="nearest").unique()
            if len(knots) > 2:
                starts = knots[:-1]
                slopes = 1 / knots.diff()
                means = ((column.unsqueeze(1) - starts) * slopes).clamp(0, 1).mean(0)
                parts.append(torch.stack([torch.full_like(starts, index), starts, slopes, means]))

    columns, starts, slopes, means = map(Tensor.clone, torch.cat(parts, 1))
    return Ramps(columns.long(), starts, slopes, means, low=numbers.amin(0), high=numbers.amax(0))
