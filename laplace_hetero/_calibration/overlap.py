"""Validation rows that are training rows too, beyond those that repeat by chance.

Their errors are too small to calibrate on. But discrete data repeat by nature, and the training
rows show how often: a new row matches one that was seen ``c`` times about as often as a training
row is one of ``c + 1`` copies (Good, 1953).
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._network.inputs import row_hashes
from .._warnings import DataWarning


def label_keys(y: Tensor, weight: Tensor) -> Tensor:
    """Return a random number for each row that depends on its known labels alone."""
    return y.new_tensor(row_hashes(y.where(weight > 0, 0), len(y)), dtype=torch.float64) / 2**22


def row_keys(y: Tensor, weight: Tensor, mean: Tensor) -> Tensor:
    """Return ``(N, 2)``: the ``label_keys``, and those plus a number from the network's mean."""
    size = (mean.abs() + y.abs()).where(weight > 0, 0).flatten(1).sum(1)
    labels = label_keys(y, weight)
    return torch.stack([labels, labels + (size + 1e-300).log()], 1)


class Census:
    """Notes the keys of a loader's labelled rows, and how often each counts."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def __call__(self, keys: Tensor, weight: Tensor) -> Tensor:
        counts = weight.flatten(1).amax(1, keepdim=True)
        self.parts.append(torch.cat([keys, counts], 1)[counts[:, 0] > 0])
        return weight

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return both keys and the counts, in the order of the second key."""
        table = torch.cat(self.parts)
        labels, keys, counts = table[table[:, 1].argsort()].T.contiguous()
        return labels, keys, counts if counts.equal(counts.round()) else torch.ones_like(counts)


def _matches(ordered: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    """Sum the ``values`` of the ``ordered`` keys that equal each key but for rounding."""
    slack = 5e-6 if keys.device.type == "cpu" else 2e-3  # A GPU may multiply with 10 bits.
    totals = torch.cat([values.new_zeros(1), values.cumsum(0)])
    below, above = (totals[torch.searchsorted(ordered, keys + step)] for step in (-slack, slack))
    return above - below


class Overlap(NamedTuple):
    """The keys of the copies in order, and the share of each one's weight that chance explains."""

    labels: Tensor
    keys: Tensor
    shares: Tensor

    def reweigh(self, keys: Tensor, weight: Tensor) -> Tensor:
        own = keys[:, 1].contiguous()
        count = _matches(self.keys, torch.ones_like(self.keys), own)
        share = (_matches(self.keys, self.shares, own) / count).nan_to_num(1.0)
        return weight * share.view(-1, *[1] * (weight.ndim - 1))

    def by_labels(self, y: Tensor, weight: Tensor) -> Tensor:
        """Return the weights with 0 for copies, for rows whose many labels identify them."""
        is_copy = torch.isin(label_keys(y, weight), self.labels[self.shares < 0.5])
        return weight * ~is_copy.view(-1, *[1] * (weight.ndim - 1))


def find_overlap(train: Census, valid: Census) -> Overlap | None:
    """Return the validation rows' copies of training rows, if there are more than by chance."""
    seen_labels, seen, seen_counts = train.rows()
    labels, keys, counts = valid.rows()
    # Where different rows share their labels, a few keys can match by accident.
    accidents = float(len(seen_labels.unique()) < len(seen.unique()))
    own, matched = _matches(seen, seen_counts, seen), _matches(seen, seen_counts, keys)
    ratio, shares = counts.sum() / seen_counts.sum(), torch.ones_like(keys)
    for is_copy, is_like in (matched == 1, own == 2), (matched > 1, own > 2):
        expected, found = ratio * seen_counts[is_like].sum(), counts[is_copy].sum()
        if found > expected + 4 * (accidents + expected * (1 + 2 * ratio)).sqrt():
            shares[is_copy] = expected / found
    lost = float((counts * (1 - shares)).sum())
    if not lost:
        return None
    message = f"{lost:.0f} of the {counts.sum():.0f} validation rows are training rows too"
    if lost > 0.95 * counts.sum():
        raise ValueError(f"{message}. Pass rows that the model was not trained on.")
    warnings.warn(f"{message}. They are left out.", DataWarning, stacklevel=4)
    return Overlap(labels[shares < 1], keys[shares < 1], shares[shares < 1])
