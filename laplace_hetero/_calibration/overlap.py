"""Detection of validation rows that are training rows too, beyond those that repeat by chance.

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
    """Return a hash ``(B,)`` of each row's known labels.

    It is small enough that float64 still resolves a number added to it, as ``row_keys`` adds one
    that depends on the row's input.
    """
    return y.new_tensor(row_hashes(y.where(weight > 0, 0), len(y)), dtype=torch.float64) / 2**22


def row_keys(y: Tensor, weight: Tensor, mean: Tensor) -> Tensor:
    """Return two keys ``(B, 2)`` for each row: one of its labels, and one of its labels and inputs.

    The second adds a number from the network's ``mean`` to the first, so that copies of a row have
    nearly equal keys even if the mean is rounded differently.
    """
    size = (mean.abs() + y.abs()).where(weight > 0, 0).flatten(1).sum(1)
    labels = label_keys(y, weight)
    return torch.stack([labels, labels + (size + 1e-300).log()], 1)


class KeyCollector:
    """Records the hash keys and the weights of a loader's labelled rows, to find copies.

    It is called on each batch as the ``reweigh`` hook of ``Reader.stream``, and returns the weights
    unchanged.
    """

    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    def __call__(self, keys: Tensor, weight: Tensor) -> Tensor:
        counts = weight.flatten(1).amax(1, keepdim=True)
        self.parts.append(torch.cat([keys, counts], 1)[counts[:, 0] > 0])
        return weight

    def rows(self, column: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows' label hashes, their keys for finding copies, and their counts.

        ``column`` picks the key: 0 depends on a row's labels, and 1 on its input too. All three
        results are sorted by that key. The counts are the rows' weights if those are all whole
        numbers, and otherwise 1.
        """
        table = torch.cat(self.parts)
        table = table[table[:, column].argsort()].T.contiguous()
        counts = table[2]
        if not counts.equal(counts.round()):
            counts = torch.ones_like(counts)
        return table[0], table[column], counts

    @property
    def labels_differ(self) -> bool:
        """Whether there are many different rows, and hardly any two have the same labels."""
        labels, keys, _ = self.rows(1)
        copies = _matches(keys, torch.ones_like(keys), keys)
        return len(labels.unique()) >= max(LEAST_ROWS, 0.99 * float((1 / copies).sum()))


def _matches(ordered: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    """For each of the ``keys``, sum the ``values`` of the sorted keys ``ordered`` that match it.

    Keys match if they are equal but for rounding.
    """
    slack = 5e-6 if keys.device.type == "cpu" else 2e-3  # A GPU may multiply with 10 bits.
    totals = torch.cat([values.new_zeros(1), values.cumsum(0)])
    below = totals[torch.searchsorted(ordered, keys - slack)]
    above = totals[torch.searchsorted(ordered, keys + slack)]
    return above - below


class Overlap(NamedTuple):
    """The validation rows that copy training rows.

    Attributes
    ----------
    column : int
        Which hash key identifies a copy: 0 for that of the labels, 1 for that of labels and input.
    labels, keys : Tensor
        The copies' label keys, and their identifying keys, sorted by the latter.
    shares : Tensor
        The share of its weight that each copy keeps, because chance explains that many repeats.
    """

    column: int
    labels: Tensor
    keys: Tensor
    shares: Tensor

    def reweigh(self, keys: Tensor, weight: Tensor) -> Tensor:
        """Return the labels' weights, reduced in validation rows that copy training rows.

        ``keys`` identify the rows. A copy keeps the share of its weight that chance repeats
        explain.
        """
        in_column = keys[:, self.column].contiguous()
        count = _matches(self.keys, torch.ones_like(self.keys), in_column)
        share = (_matches(self.keys, self.shares, in_column) / count).nan_to_num(1.0)
        return weight * share.view(-1, *[1] * (weight.ndim - 1))

    def without_copies(self, y: Tensor, weight: Tensor) -> Tensor:
        """Return the weights with 0 for copies of training rows, found by their labels alone.

        That suits rows with many labels, such as images.
        """
        is_copy = torch.isin(label_keys(y, weight), self.labels[self.shares < 0.5])
        return weight * ~is_copy.view(-1, *[1] * (weight.ndim - 1))


def _chance_shares(
    train: KeyCollector, valid: KeyCollector, column: int, may_collide: bool
) -> Tensor:
    """Return the share of each validation row's weight that repeats by chance can explain.

    A row that matches no training row keeps 1. Rows are matched by their hash key number
    ``column``, and are sorted by it. If different rows ``may_collide`` in their keys, matches are
    discounted only where they far exceed the Good-Turing expectation. Otherwise a match is a copy.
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
    copies. So with such a loader, any overlap is refused.
    """
    labels_differ = train.labels_differ and valid.labels_differ
    column = 1
    shares = _chance_shares(train, valid, 1, not labels_differ)
    # Distinct labels identify a row, even if the training loader augments its inputs.
    if labels_differ:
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
