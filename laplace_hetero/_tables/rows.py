"""The training rows in one canonical form, and their folds."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._network.batches import Batch

# Each fold is this part of the rows.
_PARTS = 8
_MOST_HELD_OUT = 5000
# Repeated measurements are spread over at most this many rows, or four times the distinct ones.
_MOST_REPEATS = 20_000


def row_hashes(table: np.ndarray) -> np.ndarray:
    """Return an integer for each row that is the same for the same values."""
    factors = pd.util.hash_array(np.arange(table.shape[1])) | np.uint64(1)
    values = np.nan_to_num(table, nan=np.inf).ravel() + 0.0
    return pd.util.hash_array(values).reshape(table.shape) @ factors


def merged(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return indices of rows and their weights, which are the same for repeats as for weights.

    Copies of a row become one row, so that none is held out while another is trained on. Where the
    same inputs also come with other targets, they are repeated measurements, and stay many rows.
    """
    inputs = row_hashes(x)
    both = pd.util.hash_array(inputs) + row_hashes(y)
    _, first, inverse = np.unique(both, return_index=True, return_inverse=True)
    order = first.argsort()
    first, total = first[order], np.bincount(inverse, weight)[order]
    unit = max(1, total.sum() / max(4 * len(first), _MOST_REPEATS))
    measured_again = pd.Series(inputs[first]).duplicated(keep=False).to_numpy()
    pieces = np.where(measured_again, np.round(total / unit).clip(1), 1).astype(int)
    weight = np.repeat(total / total.max() / pieces, pieces)
    # The weights sum to the effective number of rows, whatever their own scale.
    return np.repeat(first, pieces), weight * weight.sum() / (weight @ weight)


class Rows(NamedTuple):
    """Encoded features ``(N, D)``, and targets with weights ``(N, K)``, in a random order.

    ``side`` is -1 or 1 where a target lies on the lower or upper end of its support, and else 0.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    side: Tensor

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(*(part[index] for part in self))

    def span(self, fold: int) -> slice:
        """Return the rows of a fold. It is empty for a tiny table."""
        size = min(len(self.x) // _PARTS, _MOST_HELD_OUT)
        return slice(fold * size, (fold + 1) * size)

    def without(self, fold: int) -> "Rows":
        span, index = self.span(fold), torch.arange(len(self.x))
        return self.take(torch.cat([index[: span.start], index[span.stop :]]))

    def batch(self) -> Batch:
        """Return the rows in float64, with weights only if they differ."""
        return Batch(self.x.double(), self.y, None if (self.weight == 1).all() else self.weight)
