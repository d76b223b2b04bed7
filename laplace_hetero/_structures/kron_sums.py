"""The running float64 sums behind Kronecker factors, in each of their two forms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import add_upper_, mirror_, padded_double


def _zeros(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=device)


class Factors(NamedTuple):
    """One parameter's block ``left (x) right / divisor``: ``(O, O)``, ``(I, I)`` and a scalar."""

    left: Tensor
    right: Tensor
    divisor: Tensor

    def holds_traces(self) -> bool:
        """Whether these are partial traces, for which ``tr left = tr right = divisor > 0``."""
        traces = torch.stack([self.left.trace(), self.right.trace()])
        return bool(((traces - self.divisor).abs() < 1e-10 * self.divisor).all())

    def to_traces_(self) -> None:
        """Rescale to the block's partial traces, which stand for the same block."""
        self.right.div_(self.divisor.clamp(min=1e-300))
        left, right = self.left.trace(), self.right.trace()
        self.left.mul_(right)
        self.right.mul_(left)
        self.divisor.copy_(left * right)


class OuterSums:
    """``sum g g^T`` ``(O, O)`` of one layer, and ``sum a a^T`` ``(I, I)`` for each parameter."""

    def __init__(self, sides: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.left = _zeros(device, sides[0][0], sides[0][0])
        self.rights = [_zeros(device, size, size) for _, size in sides]
        self.count = _zeros(device)

    def add(self, layer: Jacobian, counts: Tensor | None) -> None:
        """Add blocks that share their ``grads``, counting positions by ``counts`` ``(N,)``."""
        grads = layer.blocks[0].grads
        if layer.by_target:
            grads = grads.double()
            targets, units = grads.shape[2:]
            by_target = self.left.view(units, targets, units, targets).diagonal(0, 1, 3)
            by_target += torch.einsum("nrku,nrkv->uvk", grads, grads)
        else:
            rows = padded_double(grads.flatten(0, 2))
            add_upper_(self.left, rows, rows)
        count = len(grads) if counts is None else counts.sum(dtype=torch.float64)
        self.count += count
        for right, (_, inputs) in zip(self.rights, layer.blocks):
            if inputs is None:
                right += count
            else:
                rows = padded_double(inputs)
                add_upper_(right, rows, rows if counts is None else rows * counts.unsqueeze(1))

    def factors(self) -> list[Factors]:
        for matrix in self.left, *self.rights:
            mirror_(matrix)
        return [Factors(self.left, right, self.count) for right in self.rights]


class TraceSums:
    """``sum J J^T`` ``(O, O)`` and ``sum J^T J`` ``(I, I)`` over gradient matrices ``J``."""

    def __init__(self, sides: tuple[int, int], device: torch.device) -> None:
        self.left, self.right = (_zeros(device, size, size) for size in sides)

    def add(self, grads: Tensor) -> None:
        """Add flat gradients ``(..., O I)``."""
        matrices = grads.double().reshape(-1, len(self.left), len(self.right))
        for total, stacked in (self.left, matrices.mT), (self.right, matrices):
            rows = stacked.flatten(0, 1)
            add_upper_(total, rows, rows)

    def factors(self) -> Factors:
        mirror_(self.left)
        mirror_(self.right)
        return Factors(self.left, self.right, self.left.trace())
