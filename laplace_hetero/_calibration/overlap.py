"""Validation rows that are training rows too, beyond those that repeat by chance.

Their errors are too small to calibrate on. But discrete data repeat by nature, and the training
rows show how often: a new row matches one that was seen ``c`` times about as often as a training
row is one of ``c + 1`` copies (Good, 1953). Continuous labels do not repeat by nature, so there the
training rows' copies come from resampling, and explain nothing.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._network.inputs import row_hashes
from .._warnings import DataWarning
from .folds import LEAST_ROWS


def label_keys(y: Tensor, weight: Tensor) -> Tensor:
    """Return a random number for each row that depends on its known labels alone.

    It is small enough for float64 to resolve what ``row_keys`` adds to it.
    """
    return y.new_tensor(row_hashes(y.where(weight > 0, 0), len(y)), dtype=torch.float64) / 2**22


def row_keys(y: Tensor, weight: Tensor, mean: Tensor) -> Tensor:
    """Return ``(N, 2)``: the ``label_keys``, and those plus a number from the network's mean."""
    size = (mean.abs() + y.abs()).where(weight > 0, 0).flatten(1).sum(1)
    labels = label_keys(y, weight)
    return torch.stack([labels, labels + (size + 1e-300).log()], 1)


class KeyCollector:
    """Notes the keys of a loader's labelled rows, and how often each counts."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def __call__(self, keys: Tensor, weight: Tensor) -> Tensor:
        counts = weight.flatten(1).amax(1, keepdim=True)
        self.parts.append(torch.cat([keys, counts], 1)[counts[:, 0] > 0])
        return weight

    def rows(self, column: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the labels' keys, one ``column`` of the keys in its order, and the counts."""
        table = torch.cat(self.parts)
        table = table[table[:, column].argsort()].T.contiguous()
        are_counts = table[2].equal(table[2].round())
        return table[0], table[column], table[2] if are_counts else torch.ones_like(table[2])

    @property
    def labels_differ(self) -> bool:
        """Whether there are many different rows, and hardly any two have the same labels."""
        labels, keys, _ = self.rows(1)
        copies = _matches(keys, torch.ones_like(keys), keys)
        return len(labels.unique()) >= max(LEAST_ROWS, 0.99 * float((1 / copies).sum()))


def _matches(ordered: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    """Sum the ``values`` of the ``ordered`` keys that equal each key but for rounding."""
    slack = 5e-6 if keys.device.type == "cpu" else 2e-3  # A GPU may multiply with 10 bits.
    totals = torch.cat([values.new_zeros(1), values.cumsum(0)])
    below, above = (totals[torch.searchsorted(ordered, keys + step)] for step in (-slack, slack))
    return above - below


class Overlap(NamedTuple):
    """The keys of the copies in order, and the share of each one's weight that chance explains."""

    column: int
    labels: Tensor
    keys: Tensor
    shares: Tensor

    def reweigh(self, keys: Tensor, weight: Tensor) -> Tensor:
        own = keys[:, self.column].contiguous()
        count = _matches(self.keys, torch.ones_like(self.keys), own)
        share = (_matches(self.keys, self.shares, own) / count).nan_to_num(1.0)
        return weight * share.view(-1, *[1] * (weight.ndim - 1))

    def without_copies(self, y: Tensor, weight: Tensor) -> Tensor:
        """Return the weights with 0 for copies, for rows whose many labels identify them."""
        is_copy = torch.isin(label_keys(y, weight), self.labels[self.shares < 0.5])
        return weight * ~is_copy.view(-1, *[1] * (weight.ndim - 1))


def _chance_shares(
    train: KeyCollector, valid: KeyCollector, column: int, may_collide: bool
) -> Tensor:
    """Return the share of each validation row's weight that chance explains, in ``rows``' order.

    Unless keys ``may_collide``, by nature or by accident, a match is a copy.
    """
    _, seen, seen_counts = train.rows(column)
    _, keys, counts = valid.rows(column)
    copies = _matches(seen, seen_counts, seen)
    matched = _matches(seen, seen_counts, keys)
    ratio = counts.sum() / seen_counts.sum()
    shares = torch.ones_like(keys)
    if not may_collide:  # Only a very common row, such as an idle machine's, can recur.
        return shares.masked_fill((matched > 0) & (matched < seen_counts.sum().sqrt()), 0)
    seen_once = (matched == 1, copies == 2)
    seen_often = (matched > 1, copies > 2)
    for in_validation, in_training in seen_once, seen_often:
        expected = ratio * seen_counts[in_training].sum()
        found = counts[in_validation].sum()
        if found > expected + 4 * (1 + expected * (1 + 2 * ratio)).sqrt():
            shares[in_validation] = expected / found
    return shares


def find_overlap(train: KeyCollector, valid: KeyCollector, loader: object) -> Overlap | None:
    """Return the validation rows' copies of training rows, if there are more than by chance.

    One pass of a training ``loader`` that draws with replacement misses some rows, and so their
    copies. It is refused if there are any.
    """
    labels_differ = train.labels_differ and valid.labels_differ
    column = 1
    shares = _chance_shares(train, valid, 1, not labels_differ)
    if labels_differ:  # Then they give a row away, also if training has augmented its inputs.
        by_labels = _chance_shares(train, valid, 0, True)
        if by_labels.sum() < shares.sum():
            column = 0
            shares = by_labels
    labels, keys, counts = valid.rows(column)
    lost = float((counts * (1 - shares)).sum())
    if not lost:
        return None
    message = f"{lost:.0f} of the {counts.sum():.0f} validation rows are training rows too"
    if lost > 0.95 * counts.sum():
        raise ValueError(f"{message}. Pass rows that the model was not trained on.")
    if getattr(getattr(loader, "sampler", None), "replacement", False):
        raise ValueError(
            f"{message}, and more may be, since `train_loader` draws with replacement. Hold out "
            "other rows, or pass the training rows without that sampler."
        )
    warnings.warn(f"{message}. They are left out.", DataWarning, stacklevel=4)
    return Overlap(column, labels[shares < 1], keys[shares < 1], shares[shares < 1])
