"""A piecewise-linear encoding of numbers, from which a network learns steps and kinks quickly."""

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
    """Appends centred ramps to the features. Each rises between two quantiles of one number.

    Attributes
    ----------
    columns, starts, slopes, means : Tensor
        For each ramp, the index of its number, its lower knot, the inverse of its width, and its
        mean in training.
    low, high : Tensor
        The ends of each number's training range.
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
        """Sum ``values``, one for each encoded column, over each numeric feature and its ramps."""
        ramps = values[len(values) - len(self.columns) :]
        return values[: len(self.low)].index_add(0, self.columns, ramps)


def ramps_of(numbers: Tensor) -> Ramps:
    """Fit ramps to float32 columns ``(N, D)``. Few rows or many columns get fewer ramps."""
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
