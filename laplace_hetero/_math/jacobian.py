"""Per-row gradients, kept as outer products wherever a layer allows it."""

from collections.abc import Callable, Iterator, Sequence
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
        return _shared_layers([self])

    def dense(self) -> Tensor:
        return torch.cat([block.dense() for block in self.blocks], -1)

    def _changed(
        self, of_grads: Callable[[Tensor], Tensor], of_inputs: Callable[[Tensor], Tensor]
    ) -> "Jacobian":
        """Change every tensor. A weight and its bias go on sharing their ``grads``."""
        blocks: list[Block] = []
        for layer in self.layers():
            grads = of_grads(self.blocks[layer[0]].grads)
            inputs = (self.blocks[index].inputs for index in layer)
            blocks += [Block(grads, a if a is None else of_inputs(a)) for a in inputs]
        return Jacobian(blocks, self.by_target)

    def double(self) -> "Jacobian":
        return self._changed(Tensor.double, Tensor.double)

    def copied(self) -> "Jacobian":
        return self._changed(Tensor.clone, Tensor.clone)

    def take(self, positions: slice | Tensor) -> "Jacobian":
        """Return the vectors of some positions."""
        return self._changed(lambda grads: grads[positions], lambda inputs: inputs[positions])

    def scaled(self, factors: Tensor) -> "Jacobian":
        """Return the vectors times ``factors`` ``(N, K)``."""
        return self._changed(lambda g: g * factors.to(g.dtype)[:, None, :, None], lambda a: a)

    def expanded(self) -> "Jacobian":
        """Return the same vectors with the zeros of the sparse form written out."""
        if not self.by_target:
            return self
        wide = self._changed(
            lambda g: torch.diag_embed(g.mT, dim1=2, dim2=4).flatten(-2), lambda a: a
        )
        return Jacobian(wide.blocks)

    def chunks(self, width: int) -> Iterator["Jacobian"]:
        """Split the positions, so that ``width`` numbers per vector are affordable."""
        positions, directions, targets = self.shape
        step = rows_per_chunk(directions * targets * width)
        if step >= positions:
            yield self
            return
        for start in range(0, positions, step):
            yield self.take(slice(start, start + step))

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

    def times(self, matrix: Tensor) -> Tensor:
        """Return each vector's products with the columns of ``(P, M)``, as ``(N, R, K, M)``."""
        products = []
        sizes = [block.width * self.groups for block in self.blocks]
        for block, part in zip(self.blocks, matrix.split(sizes)):
            grads = block.grads.to(matrix.dtype)
            inputs = block.inputs
            # For many columns, it is cheaper to write a position's only vector out.
            if inputs is not None and self.shape[1:].numel() == 1 and inputs.shape[1] < len(part.T):
                grads = block.dense().to(matrix.dtype)
                inputs = None
            if inputs is None and not self.by_target:
                products.append(grads @ part)
                continue
            inputs = grads.new_ones(len(grads), 1) if inputs is None else inputs.to(matrix.dtype)
            by_unit = part.reshape(grads.shape[-1], self.groups, inputs.shape[-1], -1)
            moved = torch.einsum("ni,ugim->ngum", inputs, by_unit)
            if self.by_target:
                products.append((grads.unsqueeze(-1) * moved.unsqueeze(1)).sum(-2))
            else:
                products.append(grads @ moved)
        return reduce(torch.add, products)

    def of_target(self, target: int) -> "Jacobian":
        """Return one target's vectors, with ``K = 1``."""
        return self.expanded()._changed(lambda grads: grads[:, :, target, None], lambda a: a)

    def combinations(self, weights: Tensor) -> Tensor:
        """Return sums of the vectors under ``weights`` ``(N, R, K, M)``, as ``(P, M)``."""
        sums = []
        for grads, inputs in self.expanded().blocks:
            if inputs is None:
                sums.append(torch.einsum("nrko,nrkm->om", grads, weights))
                continue
            units = torch.einsum("nrko,nrkm->nom", grads, weights)
            sums.append(torch.einsum("nom,ni->oim", units, inputs).flatten(0, 1))
        return torch.cat(sums)

    def gram(self, other: "Jacobian") -> Tensor:
        """Return the products of these vectors with all ``M`` of the other's, ``(N, R, K, M)``.

        For a layer they are ``(inputs inputs^T) * (grads grads^T)``, so no vector is written out.
        """
        own, other = in_common_form([self.expanded(), other.expanded()])
        total = None
        for layer in _shared_layers([own, other]):
            left = own.blocks[layer[0]].grads
            right = other.blocks[layer[0]].grads
            product = torch.einsum("nrko,mvo->nrkmv", left, right.flatten(1, 2))
            pairs = [(own.blocks[index].inputs, other.blocks[index].inputs) for index in layer]
            factor = left.new_ones(1, 1) * sum(a is None for a, _ in pairs)
            for a, b in pairs:
                factor = factor if a is None or b is None else torch.addmm(factor, a, b.T)
            factor = factor[:, None, None, :, None]
            total = product * factor if total is None else torch.addcmul(total, product, factor)
        assert total is not None
        return total.flatten(-2)

    def own_gram(self) -> Tensor:
        """Return the products among each position's own vectors, ``(N, R K, R K)``."""
        parts = []
        for grads, inputs in self.expanded().blocks:
            flat = grads.flatten(1, 2)
            scale = 1 if inputs is None else inputs.square().sum(-1)[:, None, None]
            parts.append(flat @ flat.mT * scale)
        return reduce(torch.add, parts)

    def norms(self) -> Tensor:
        """Return the Frobenius norm of each block."""
        norms = []
        for grads, inputs in self.blocks:
            rows = grads.flatten(1).norm(dim=1)
            norms.append((rows if inputs is None else rows * inputs.norm(dim=1)).norm())
        return torch.stack(norms)


def in_common_form(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
    """Return the same vectors, with each block as an outer product only if it is one in all."""
    if len({jacobian.by_target for jacobian in jacobians}) > 1:
        jacobians = [jacobian.expanded() for jacobian in jacobians]
    dense = [any(b.inputs is None for b in same) for same in zip(*(j.blocks for j in jacobians))]
    return [
        Jacobian([Block(b.dense()) if d else b for b, d in zip(j.blocks, dense)], j.by_target)
        for j in jacobians
    ]


def _shared_layers(jacobians: Sequence[Jacobian]) -> list[tuple[int, ...]]:
    """Return the runs of blocks that share their ``grads`` in every one of the Jacobians."""
    owners = [[id(block.grads) for block in jacobian.blocks] for jacobian in jacobians]
    runs = groupby(range(len(owners[0])), lambda index: [own[index] for own in owners])
    return [tuple(run) for _, run in runs]


def concatenate(jacobians: Sequence[Jacobian]) -> Jacobian:
    """Return the positions of all the Jacobians, in order."""
    parts = in_common_form(jacobians)
    blocks = []
    for layer in _shared_layers(parts):
        grads = torch.cat([part.blocks[layer[0]].grads for part in parts])
        for index in layer:
            inputs = [a for part in parts if (a := part.blocks[index].inputs) is not None]
            blocks.append(Block(grads, torch.cat(inputs) if inputs else None))
    return Jacobian(blocks, parts[0].by_target)
