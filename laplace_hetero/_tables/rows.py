"""The training rows: merging their duplicates, and cutting them into folds.

The folds are consecutive eighths of the shuffled rows, of at most 5,000 rows each. Two of the
ensemble's narrow networks and two of its wide ones are trained without the first fold, the next two
of each without the second, and so on.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._network.batches import Batch
from .._warnings import DataWarning

# A fold holds one row in `PARTS`, and at most `MOST_HELD_OUT` rows.
PARTS = 8
MOST_HELD_OUT = 5000
# A row is one observation however many copies it has. So its copies count at most this many times
# as many as those of the `sqrt(N)`-th most copied row.
_MOST_RATIO = 5
# A warning is given if that cap removes over this share of the total weight.
_NOTABLE = 0.1


def table_hashes(table: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash ``(N,)`` of each row's values. All NaNs hash alike, as do 0 and -0."""
    factors = pd.util.hash_array(np.arange(table.shape[1])) | np.uint64(1)
    values = np.nan_to_num(table, nan=np.inf).ravel() + 0.0
    return pd.util.hash_array(values).reshape(table.shape) @ factors


def _effective(weight: np.ndarray, copies: np.ndarray, warn: bool) -> np.ndarray:
    """Cap the weights of rows that had very many duplicates, and normalize the weights.

    ``copies`` counts the duplicates that were merged into each row. The result sums to the
    effective sample size, ``sum(w)^2 / sum(w^2)``.
    """
    most = _MOST_RATIO * np.sort(copies)[-math.ceil(len(copies) ** 0.5)]
    trimmed = weight * (most / copies).clip(max=1)
    if warn and trimmed.sum() < (1 - _NOTABLE) * weight.sum():
        warnings.warn(
            f"A few rows have up to {copies.max():,.0f} exact copies each. Those are no new "
            f"measurements, so each row counts at most {most:,.0f} times.",
            DataWarning,
            stacklevel=2,
        )
    return trimmed * trimmed.sum() / (trimmed @ trimmed)


def merge_duplicates(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, warn: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Merge duplicate rows, and return the indices of the rows to keep with their weights.

    Copies of a row become one row, so that none is held out while another is trained on. Where the
    same inputs also come with other targets, they are repeated measurements, and stay many rows.
    """
    inputs = table_hashes(x)
    both = pd.util.hash_array(inputs) + table_hashes(y)
    _, first, inverse, copies = np.unique(
        both, return_index=True, return_inverse=True, return_counts=True
    )
    order = first.argsort()
    first = first[order]
    total = np.bincount(inverse, weight / weight.max())[order]

    measured_again = pd.Series(inputs[first]).duplicated(keep=False).to_numpy()
    pieces = np.where(measured_again, copies[order], 1)
    weight = np.repeat(total / pieces, pieces)
    repeats = np.repeat(copies[order] / pieces, pieces)
    return np.repeat(first, pieces), _effective(weight, repeats, warn)


class Rows(NamedTuple):
    """Encoded features ``(N, D)``, and targets with weights ``(N, K)``, in a random order."""

    x: Tensor
    y: Tensor
    weight: Tensor

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(self.x[index], self.y[index], self.weight[index])

    def span(self, fold: int) -> slice:
        """Return the slice of rows that make up a fold; empty if the table has under eight rows."""
        size = min(len(self.x) // PARTS, MOST_HELD_OUT)
        return slice(fold * size, (fold + 1) * size)

    def without(self, fold: int) -> "Rows":
        """Return the rows outside a fold."""
        span = self.span(fold)
        index = torch.arange(len(self.x))
        return self.take(torch.cat([index[: span.start], index[span.stop :]]))

    def batch(self) -> Batch:
        """Return the rows as a float64 batch, which has no weights if they are all 1."""
        is_unweighted = (self.weight == 1).all()
        weight = None if is_unweighted else self.weight
        return Batch(self.x.double(), self.y, weight)
