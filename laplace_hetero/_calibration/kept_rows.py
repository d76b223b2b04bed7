"""A small sample of a loader's rows with their raw inputs, for gradients in all the weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._network.batches import BatchFormat
from .._network.inputs import Inputs, copied, row_hashes, take
from .._network.network import Network
from .positions import Positions

# How many training and validation positions are kept. Each takes a backward pass, so a network with
# more than `_MANY_WEIGHTS` trained weights keeps a quarter as many.
COUNTS = 600, 300
_MANY_WEIGHTS = 4_000_000
# The most batches that are kept of inputs that cannot be cut into rows, such as graphs.
_WHOLE_BATCHES = 32


class Row(NamedTuple):
    """The input ``x`` of one row, or of a batch that cannot be cut, with some of its labels.

    ``positions`` holds the labels and features at some of the output's locations, such as pixels or
    time steps. ``index`` says where those lie in the flattened output for ``x``.
    """

    x: Inputs
    index: Tensor  # type: ignore[assignment]
    positions: Positions


class KeptRows:
    """A sample of a loader's rows with their raw inputs, holding about ``count`` data points.

    A data point (a *position*) is a table's row, a pixel or a time step. The rows with the smallest
    hashes are kept, so the sample does not depend on the order of the rows, and a repeated row adds
    its weight. ``n_rows`` and ``n_positions`` are the weighted counts of everything that was
    offered.
    """

    def __init__(self, batches: BatchFormat, count: int) -> None:
        self.batches = batches
        self.count = count
        self.rows: dict[int, Row] = {}
        self.n_rows = self.n_positions = 0.0

    def offer(self, x: Inputs, positions: Positions, rows: int) -> None:
        """Count a batch of ``rows`` rows, and keep those whose hashes are among the smallest.

        ``positions`` must hold all the batch's data points (rows, pixels or time steps), with or
        without a label.
        """
        weight = positions.weight.amax(1).view(rows, -1)
        self.n_rows += float(weight.amax(1).sum())
        self.n_positions += float(weight.sum())

        # Each row's key is a hash, and the least keys stay. A batch of graphs counts as one row.
        sliced = self.batches.slices(x)
        if sliced:
            inputs = x
            if isinstance(x, dict):
                inputs = self.batches.without_labels(x)
            labels = positions.y.where(positions.weight > 0, 0).reshape(rows, -1)
            keys = row_hashes([inputs, labels], rows)
        else:
            keys = row_hashes(weight.new_full((1,), self.n_rows), 1)
            weight = weight.view(1, -1)
        labelled = {key for key, has_label in zip(keys, weight.any(1).tolist()) if has_label}
        capacity = self.count if sliced else _WHOLE_BATCHES
        kept = set(sorted({*self.rows, *labelled})[:capacity])
        self.rows = {key: row for key, row in self.rows.items() if key in kept}

        positions = positions._replace(jacobians=[])
        width = weight.shape[1]
        for number, key in enumerate(keys):
            if key in self.rows and self.rows[key].index.max() < width:  # A repeated row.
                row = self.rows[key]
                row.positions.weight.add_(positions.weight[number * width + row.index])
            elif key in kept and weight[number].any():
                index = _shuffled(weight[number].nonzero().squeeze(1), key)
                index = index[: math.ceil(self.count / len(kept))].clone()
                row_input = take(x, rows, [number]) if sliced else x
                taken = positions.take(number * width + index)
                self.rows[key] = Row(copied(row_input), index, taken)

    def chosen(self) -> list[Row]:
        """Return the kept rows, thinned to equal shares of ``count`` pixels or time steps."""
        each = self.count // len(self.rows)
        found = []
        for _, row in sorted(self.rows.items()):
            if len(row.index) > each:
                first = torch.arange(each, device=row.index.device)
                row = Row(row.x, row.index[first], row.positions.take(first))
            found.append(row)
        return found


def _shuffled(index: Tensor, seed: int) -> Tensor:
    if len(index) == 1:
        return index
    generator = torch.Generator().manual_seed(seed)
    return index[torch.randperm(len(index), generator=generator, device="cpu").to(index.device)]


def kept_rows(network: Network, names: list[str], has_training_rows: bool) -> list[KeptRows]:
    """Return an empty sample of rows for each loader, on which gradients will be taken.

    Together they keep 900 data points, or a quarter of that if the trained parameters ``names``
    have more than four million weights.
    """
    large = sum(network.module.get_parameter(name).numel() for name in names) > _MANY_WEIGHTS
    counts = COUNTS if has_training_rows else [sum(COUNTS)]
    divisor = 4 if large else 1
    return [KeptRows(network.batches, count // divisor) for count in counts]
