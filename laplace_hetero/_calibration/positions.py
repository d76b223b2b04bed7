"""A bounded sample of a loader's data points, with their features, residuals and Jacobians.

A data point, or *position*, is a row of a table, a pixel or a time step of the output.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER

# A loader's sample holds at most this many numbers, and this many positions. It drops its Jacobians
# if they would leave room for fewer than `_LEAST_POSITIONS`.
_MOST_ELEMENTS = 2**25
_MOST_POSITIONS = 200_000
_LEAST_POSITIONS = 4096


class Positions(NamedTuple):
    """The labels at ``N`` positions (rows, pixels or time steps), and ``M`` networks' results.

    Attributes
    ----------
    covariates : Tensor
        The first network's ``F`` features, from which the noise is predicted, ``(N, F)``.
    y, weight : Tensor
        ``(N, K)`` in float64. A missing label is replaced by the networks' mean, with weight 0.
    means : Tensor
        ``(N, K, M)`` in float64.
    row : Tensor
        The number of each position's row in the loader, ``(N,)``.
    jacobians : list of Jacobian
        The Jacobian of each network's mean. The list is empty if they were too large to keep.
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
    """Concatenate several sets of data points, with their labels, features and Jacobians."""
    *tensors, jacobians = zip(*samples)
    return Positions._make([*map(torch.cat, tensors), list(map(concatenate, zip(*jacobians)))])


def draw_positions(samples: Iterable[Positions], needs_jacobians: bool) -> tuple[Positions, float]:
    """Return a uniform reservoir sample of a stream's data points, and the share that it holds.

    It holds at most 200,000 points (rows, pixels or time steps) or ``2**25`` numbers. Jacobians
    that take too much of that room are dropped, unless the caller ``needs_jacobians``.
    """
    reservoir: Reservoir[Positions] = Reservoir(_MOST_POSITIONS, 0, join, Positions.take)
    too_wide = False
    for sample in samples:
        count = len(sample.y)
        per_position = sum(part.numel() for part in sample[:5]) // count
        blocks = {id(t): t for j in sample.jacobians for b in j.blocks for t in b if t is not None}
        room = _MOST_ELEMENTS // (
            per_position + sum(part.numel() for part in blocks.values()) // count
        )
        too_wide |= room < min(_LEAST_POSITIONS, reservoir.seen + count) and not needs_jacobians
        if too_wide:
            sample = sample._replace(jacobians=[])
            room = _MOST_ELEMENTS // per_position
            reservoir.parts = [part._replace(jacobians=[]) for part in reservoir.parts]
        reservoir.capacity = max(1, min(reservoir.capacity, room))
        reservoir.add(sample, count)

    if not reservoir.seen:
        raise ValueError(EMPTY_LOADER)
    return reservoir.sample(), min(1.0, reservoir.capacity / reservoir.seen)


def first_copies(sample: Positions) -> Tensor:
    """Return, for each data point, the index of the first with the same labels and features.

    The same row may come out a little differently in another batch, so the features need only match
    up to rounding.
    """

    def mixed(values: Tensor) -> Tensor:
        """Project each row on one fixed vector, so that sorting puts near-equal rows together."""
        return values @ (2 + torch.arange(values.shape[1], device=values.device).to(values).sin())

    known = sample.weight > 0
    labels = (
        sample.y.where(known, 0.1).contiguous().view(torch.long) * _hash_multipliers(known)
    ).sum(1)
    inputs = mixed(sample.covariates / sample.covariates.abs().amax(0).clamp(min=1e-30))

    # Sorting by the labels' hash and then by the projection puts copies next to each other.
    order = inputs.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    slack = 16 * torch.finfo(inputs.dtype).eps * sample.covariates.shape[1] ** 0.5
    starts = (labels[order].diff() != 0) | (inputs[order].diff().abs() > slack)
    group = torch.cat([starts.new_zeros(1), starts]).cumsum(0)
    firsts = order.scatter_reduce(0, group, order, "amin", include_self=False)
    return firsts[group][order.argsort()]


def _hash_multipliers(like: Tensor) -> Tensor:
    """Return a large odd integer for each column, by which its bits enter a row's hash."""
    return torch.arange(1, like.shape[1] + 1, device=like.device) ** 3 * 2654435761 | 1


def merged(sample: Positions) -> Positions:
    """Return the sample with duplicate data points merged into one, and their weights summed."""
    if not len(sample.y):
        return sample
    firsts = first_copies(sample)
    weight = torch.zeros_like(sample.weight).index_add_(0, firsts, sample.weight)
    kept = firsts.unique()
    if len(kept) == len(firsts):
        return sample
    return sample._replace(weight=weight).take(kept)
