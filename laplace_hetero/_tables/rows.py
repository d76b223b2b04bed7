"""The training rows in one canonical form, and their folds."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._network.batches import Batch
from .._warnings import DataWarning

# Each fold is this part of the rows.
PARTS = 8
MOST_HELD_OUT = 5000
# A row is one observation however many copies it has, so by those it may outweigh the next
# `sqrt(N)` only this far.
_MOST_RATIO = 5
_NOTABLE = 0.1


def row_hashes(table: np.ndarray) -> np.ndarray:
    """Return an integer for each row that is the same for the same values."""
    factors = pd.util.hash_array(np.arange(table.shape[1])) | np.uint64(1)
    values = np.nan_to_num(table, nan=np.inf).ravel() + 0.0
    return pd.util.hash_array(values).reshape(table.shape) @ factors


def _effective(weight: np.ndarray, copies: np.ndarray, warn: bool) -> np.ndarray:
    """Return weights that sum to the effective number of rows, whatever their scale."""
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


def merged(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, warn: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return indices of rows and their weights.

    Copies of a row become one row, so that none is held out while another is trained on. Where the
    same inputs also come with other targets, they are repeated measurements, and stay many rows.
    """
    inputs = row_hashes(x)
    both = pd.util.hash_array(inputs) + row_hashes(y)
    _, first, inverse, copies = np.unique(
        both, return_index=True, return_inverse=True, return_counts=True
    )
    order = first.argsort()
    first = first[order]
    total = np.bincount(inverse, weight / weight.max())[order]
    measured_again = pd.Series(inputs[first]).duplicated(keep=False).to_numpy()
    pieces = np.where(measured_again, copies[order], 1)
    weight, repeats = (np.repeat(part / pieces, pieces) for part in (total, copies[order]))
    return np.repeat(first, pieces), _effective(weight, repeats, warn)


class Rows(NamedTuple):
    """Encoded features ``(N, D)``, and targets with weights ``(N, K)``, in a random order."""

    x: Tensor
    y: Tensor
    weight: Tensor

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(self.x[index], self.y[index], self.weight[index])

    def span(self, fold: int) -> slice:
        """Return the rows of a fold. It is empty for a tiny table."""
        size = min(len(self.x) // PARTS, MOST_HELD_OUT)
        return slice(fold * size, (fold + 1) * size)

    def without(self, fold: int) -> "Rows":
        span = self.span(fold)
        index = torch.arange(len(self.x))
        return self.take(torch.cat([index[: span.start], index[span.stop :]]))

    def batch(self) -> Batch:
        """Return the rows in float64, with weights only if they differ."""
        return Batch(self.x.double(), self.y, None if (self.weight == 1).all() else self.weight)
