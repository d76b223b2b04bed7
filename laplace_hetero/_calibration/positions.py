"""A bounded sample of a loader's output positions, with their features, residuals and Jacobians."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER

# A sample holds at most this many numbers, and this many positions. It gives up its Jacobians
# before it has fewer than the last number of positions.
_MOST_ELEMENTS = 2**25
_MOST_POSITIONS = 200_000
_LEAST_POSITIONS = 4096


class Positions(NamedTuple):
    """``N`` output positions, of the average of ``M`` networks.

    Attributes
    ----------
    covariates : Tensor
        The first network's readout, ``(N, F)``.
    y, weight : Tensor
        ``(N, K)`` in float64. A missing label is the mean, with weight 0.
    means : Tensor
        ``(N, K, M)`` in float64.
    row : Tensor
        The number of each position's row in the loader, ``(N,)``.
    jacobians : list of Jacobian
        Of each network's mean; empty if they were too large to keep.
    """

    covariates: Tensor
    y: Tensor
    weight: Tensor
    means: Tensor
    row: Tensor
    jacobians: list[Jacobian]

    @property
    def residuals(self) -> Tensor:
        return self.y - self.means.mean(-1)

    def take(self, positions: Tensor) -> "Positions":
        positions = positions.to(self.weight.device)
        tensors = (part[positions] for part in self[:5])
        return Positions._make(
            [*tensors, [jacobian.take(positions) for jacobian in self.jacobians]]
        )


def join(samples: Sequence[Positions]) -> Positions:
    """Return the positions of all the samples, in order."""
    *tensors, jacobians = zip(*samples)
    return Positions._make([*map(torch.cat, tensors), list(map(concatenate, zip(*jacobians)))])


def draw_positions(samples: Iterable[Positions], needs_jacobians: bool) -> tuple[Positions, float]:
    """Return a uniform sample of bounded size, and the share of the positions that it holds."""
    reservoir: Reservoir[Positions] = Reservoir(_MOST_POSITIONS, 0, join, Positions.take)
    too_wide = False
    for sample in samples:
        count = len(sample.y)
        plain = sum(part.numel() for part in sample[:5]) // count
        blocks = {id(t): t for j in sample.jacobians for b in j.blocks for t in b if t is not None}
        room = _MOST_ELEMENTS // (plain + sum(part.numel() for part in blocks.values()) // count)
        too_wide |= room < min(_LEAST_POSITIONS, reservoir.seen + count) and not needs_jacobians
        if too_wide:
            sample = sample._replace(jacobians=[])
            room = _MOST_ELEMENTS // plain
            reservoir.parts = [part._replace(jacobians=[]) for part in reservoir.parts]
        reservoir.capacity = max(1, min(reservoir.capacity, room))
        reservoir.add(sample, count)
    if not reservoir.seen:
        raise ValueError(EMPTY_LOADER)
    return reservoir.sample(), min(1.0, reservoir.capacity / reservoir.seen)


def first_copies(sample: Positions) -> Tensor:
    """Return, for each position, the first one with the same labels, mean and features.

    The same row may come out a little differently in another batch, so that allows for rounding.
    """

    def mixed(values: Tensor) -> Tensor:
        return values @ (2 + torch.arange(values.shape[1], device=values.device).to(values).sin())

    known = sample.weight > 0
    labels = (sample.y.where(known, 0.1).contiguous().view(torch.long) * _odd(known)).sum(1)
    inputs = mixed(sample.covariates / sample.covariates.abs().amax(0).clamp(min=1e-30))
    order = inputs.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    slack = 16 * torch.finfo(inputs.dtype).eps * sample.covariates.shape[1] ** 0.5
    starts = (labels[order].diff() != 0) | (inputs[order].diff().abs() > slack)
    group = torch.cat([starts.new_zeros(1), starts]).cumsum(0)
    firsts = order.scatter_reduce(0, group, order, "amin", include_self=False)
    return firsts[group][order.argsort()]


def _odd(like: Tensor) -> Tensor:
    return torch.arange(1, like.shape[1] + 1, device=like.device) ** 3 * 2654435761 | 1


def merged(sample: Positions) -> Positions:
    """Return the sample with the copies of a position as its weight."""
    if not len(sample.y):
        return sample
    firsts = first_copies(sample)
    weight = torch.zeros_like(sample.weight).index_add_(0, firsts, sample.weight)
    kept = firsts.unique()
    return sample if len(kept) == len(firsts) else sample._replace(weight=weight).take(kept)
