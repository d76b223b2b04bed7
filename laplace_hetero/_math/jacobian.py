"""Per-row gradients, kept as outer products wherever a layer allows it."""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import rows_per_chunk


class Block(NamedTuple):
    """The gradients of one parameter tensor.

    With ``inputs`` of shape ``(N, I)``, the gradient at ``[n, r, k]`` is the outer product of
    ``grads[n, r, k]`` and ``inputs[n]``. Without, ``grads`` holds the gradients themselves.
    """

    grads: Tensor
    inputs: Tensor | None = None

    @property
    def width(self) -> int:
        return self.grads.shape[-1] * (1 if self.inputs is None else self.inputs.shape[-1])

    def dense(self) -> Tensor:
        if self.inputs is None:
            return self.grads
        return (self.grads.unsqueeze(-1) * self.inputs[:, None, None, None]).flatten(-2)

    def columns(self, index: Tensor) -> Tensor:
        """Return ``dense()[..., index]`` without building the other columns."""
        if self.inputs is None:
            return self.grads[..., index]
        size = self.inputs.shape[-1]
        return self.grads[..., index // size] * self.inputs[:, None, None, index % size]


class Jacobian(NamedTuple):
    """``N x R x K`` vectors in weight space, one block per parameter tensor.

    ``by_target`` marks the sparse form of a head, in which output unit ``u K + k`` of each layer
    moves target ``k`` alone. ``grads[n, r, k, u]`` then holds only that target's own units.
    """

    blocks: list[Block]
    by_target: bool = False

    @property
    def shape(self) -> torch.Size:
        """``(N, R, K)``."""
        return self.blocks[0].grads.shape[:3]

    @property
    def groups(self) -> int:
        """The number of sets of weights that share no row."""
        return self.shape[2] if self.by_target else 1

    @property
    def width(self) -> int:
        """The length of a row of ``dense()``: ``P / groups``."""
        return sum(block.width for block in self.blocks)

    @property
    def units(self) -> int:
        """The length of a row of all the ``grads``."""
        return sum(block.grads.shape[-1] for block in self.blocks)

    def layers(self) -> list[tuple[int, ...]]:
        """Return the blocks' indices, in runs of the same ``grads``: a weight and its bias."""
        runs = groupby(range(len(self.blocks)), lambda index: id(self.blocks[index].grads))
        return [tuple(run) for _, run in runs]

    def dense(self) -> Tensor:
        return torch.cat([block.dense() for block in self.blocks], -1)

    def double(self) -> "Jacobian":
        blocks = [Block(g.double(), a if a is None else a.double()) for g, a in self.blocks]
        return Jacobian(blocks, self.by_target)

    def expanded(self) -> "Jacobian":
        """Return the same vectors with the zeros of the sparse form written out."""
        if not self.by_target:
            return self
        return Jacobian(
            [
                Block(torch.diag_embed(grads.mT, dim1=2, dim2=4).flatten(-2), inputs)
                for grads, inputs in self.blocks
            ]
        )

    def chunks(self, width: int) -> Iterator["Jacobian"]:
        """Split the positions, so that ``width`` numbers per vector are affordable."""
        positions, directions, targets = self.shape
        step = rows_per_chunk(directions * targets * width)
        if step >= positions:
            yield self
            return
        for start in range(0, positions, step):
            rows = slice(start, start + step)
            blocks = [Block(g[rows], a if a is None else a[rows]) for g, a in self.blocks]
            yield Jacobian(blocks, self.by_target)

    def dense_chunks(self) -> Iterator[Tensor]:
        """Yield the vectors as ``(n, R, K, P)``, a few positions at a time."""
        for chunk in self.chunks(self.width * self.groups):
            yield chunk.expanded().dense()

    def per_unit(self, values: Tensor) -> Tensor:
        """Sum ``(N, R, K, units)`` over each position's vectors, giving ``(N, O)``."""
        # `R` is 1 or 2, and torch adds two slices faster than it reduces so short an axis.
        total = reduce(torch.add, values.unbind(1))
        return total.mT.flatten(1) if self.by_target or self.shape[2] == 1 else total.sum(1)

    def weighted_sum(self, weights: Tensor) -> list[Tensor]:
        """Return the sum of the vectors under ``weights`` ``(N, R, K)``, flat, for each block."""
        sums = []
        for grads, inputs in self.blocks:
            units = self.per_unit(grads * weights.unsqueeze(-1))
            sums.append(units.sum(0) if inputs is None else (units.T @ inputs).flatten())
        return sums

    def norms(self) -> Tensor:
        """Return the Frobenius norm of each block."""
        norms = []
        for grads, inputs in self.blocks:
            rows = grads.flatten(1).norm(dim=1)
            norms.append((rows if inputs is None else rows * inputs.norm(dim=1)).norm())
        return torch.stack(norms)
