"""The running float64 sums behind Kronecker factors: the usual KFAC sums, or partial traces."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import add_upper_, mirror_, padded_double


def _zeros(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=device)


class Factors(NamedTuple):
    """The sums for one parameter's curvature block, ``left (x) right / divisor``.

    For a layer with ``O`` outputs and ``I`` inputs, the Kronecker factor ``left`` is ``(O, O)``,
    ``right`` is ``(I, I)`` and ``divisor`` is a scalar. If each target has an input factor of its
    own, the last two are ``(K, I, I)`` and ``(K,)``.
    """

    left: Tensor
    right: Tensor
    divisor: Tensor

    @property
    def targets(self) -> int:
        """The number of Kronecker factors for the layer's inputs: 1, or one per target."""
        return self.divisor.numel()

    def for_targets(self, targets: int) -> "Factors":
        """Return the sums with the input factor repeated ``targets`` times, or averaged for 1."""
        if targets == self.targets:
            return self
        if targets == 1:
            return Factors(self.left, self.right.mean(0), self.divisor.mean())
        return Factors(self.left, self.right.repeat(targets, 1, 1), self.divisor.repeat(targets))

    def holds_traces(self) -> bool:
        """Whether the two Kronecker factors are the partial traces of the block they represent.

        In that case ``tr left = tr right = divisor > 0``.
        """
        if self.targets > 1:
            return False
        traces = torch.stack([self.left.trace(), self.right.trace()])
        return bool(((traces - self.divisor).abs() < 1e-10 * self.divisor).all())

    def as_traces(self) -> "Factors":
        """Return the same Kronecker product, with its two partial traces as its factors."""
        left, right, divisor = self.for_targets(1)
        right = right / divisor.clamp(min=1e-300)
        return Factors(left * right.trace(), right * left.trace(), left.trace() * right.trace())


def layer_counts(layer: Jacobian, weight: Tensor) -> Tensor:
    """Return each row's weight in a layer's KFAC input factor, from the labels' ``weight``.

    ``weight`` is ``(N, K)``. So is the result if the targets' weights differ and output unit
    ``u K + k`` moves target ``k`` alone, as in a head. Otherwise it is ``(N, 1)``: the largest
    weight of the targets that the layer moves.
    """
    grads = layer.blocks[0].grads
    targets = weight.shape[1]
    if (weight == weight[:, :1]).all() or grads.shape[2] != targets:
        return weight.amax(1, keepdim=True)
    if layer.by_target:
        return weight
    moves = (grads != 0).flatten(0, 1).any(0)
    owners = torch.arange(moves.shape[1], device=moves.device) % targets
    others = owners != torch.arange(targets, device=moves.device).unsqueeze(1)
    if moves.shape[1] % targets == 0 and not (moves & others).any():
        return weight
    return (weight * moves.any(1)).amax(1, keepdim=True)


class OuterSums:
    """The KFAC sums of one layer, over its output gradients ``g`` and its inputs ``a``.

    ``left`` is ``sum g g^T`` ``(O, O)``, and ``rights`` has ``sum a a^T`` for each parameter and
    target. ``sides`` lists each parameter's numbers of outputs and inputs, ``(O, I)``.
    """

    def __init__(
        self, sides: Sequence[tuple[int, int]], targets: int, device: torch.device
    ) -> None:
        self.left = _zeros(device, sides[0][0], sides[0][0])
        self.rights = [_zeros(device, targets, size, size) for _, size in sides]
        self.count = _zeros(device, targets)

    def add(self, layer: Jacobian, counts: Tensor | None) -> None:
        """Add the outer products of one ``layer``'s output gradients and inputs to the KFAC sums.

        ``counts``, ``(N, 1)`` or ``(N, K)``, weights each row's inputs, and None weights all by 1.
        """
        grads = layer.blocks[0].grads
        if layer.by_target:
            grads = grads.double()
            targets, units = grads.shape[2:]
            by_target = self.left.view(units, targets, units, targets).diagonal(0, 1, 3)
            by_target += torch.einsum("nrku,nrkv->uvk", grads, grads)
        else:
            rows = padded_double(grads.flatten(0, 2))
            add_upper_(self.left, rows, rows)

        count = len(grads) if counts is None else counts.sum(0, dtype=torch.float64)
        self.count += count
        for right, (_, inputs) in zip(self.rights, layer.blocks):
            if inputs is None:
                right[:, 0, 0] += count
                continue
            rows = padded_double(inputs)
            for target, total in enumerate(right):
                if counts is None:
                    add_upper_(total, rows, rows)
                else:
                    add_upper_(total, rows, rows * counts[:, target, None])

    def factors(self) -> list[Factors]:
        for matrix in self.left, *self.rights:
            mirror_(matrix)
        count = self.count.squeeze(0)
        return [Factors(self.left, right.squeeze(0), count) for right in self.rights]


class TraceSums:
    """The partial traces of one weight's curvature block, summed over gradient matrices ``J``.

    Each ``J`` has the weight's shape, ``O`` outputs by ``I`` inputs. ``left`` is ``sum J J^T``
    ``(O, O)``, and ``right`` is ``sum J^T J`` ``(I, I)``.
    """

    def __init__(self, sides: tuple[int, int], device: torch.device) -> None:
        outputs, inputs = sides
        self.left = _zeros(device, outputs, outputs)
        self.right = _zeros(device, inputs, inputs)

    def add(self, grads: Tensor) -> None:
        """Add a weight matrix's flattened gradients ``(..., outputs * inputs)`` to both sums."""
        matrices = grads.double().reshape(-1, len(self.left), len(self.right))
        for total, stacked in (self.left, matrices.mT), (self.right, matrices):
            rows = stacked.flatten(0, 1)
            add_upper_(total, rows, rows)

    def factors(self) -> Factors:
        mirror_(self.left)
        mirror_(self.right)
        return Factors(self.left, self.right, self.left.trace())
