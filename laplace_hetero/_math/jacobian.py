"""Per-row gradients, kept as outer products wherever a layer allows it."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import rows_per_chunk


class Block(NamedTuple):
    """The gradients with respect to one parameter tensor.

    With a layer's ``inputs`` ``(N, I)``, the gradient of row ``n``, backward pass ``r`` and target
    ``k`` is the outer product of the layer's output gradient ``grads[n, r, k]`` and ``inputs[n]``.
    Without ``inputs``, ``grads`` holds the flat gradients themselves.
    """

    grads: Tensor
    inputs: Tensor | None = None

    @property
    def width(self) -> int:
        """The length of one flat gradient."""
        if self.inputs is None:
            return self.grads.shape[-1]
        return self.grads.shape[-1] * self.inputs.shape[-1]

    def dense(self) -> Tensor:
        """Return the flat gradients, ``(N, R, K, width)``, for ``R`` backward passes per target."""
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
    """Gradient vectors in weight space, ``N x R x K``, for ``R`` backward passes per target.

    ``N`` counts the rows, or all their pixels or time steps, and each backward pass starts from
    another cotangent of the output. The vectors are stored as one ``Block`` per parameter tensor.
    ``by_target`` marks the sparse form of a head, in which output unit ``u K + k`` of each layer
    affects target ``k`` alone. A block's output gradients ``grads[n, r, k, u]`` then hold only the
    units of target ``k``.
    """

    blocks: list[Block]
    by_target: bool = False

    @property
    def shape(self) -> torch.Size:
        """The numbers of rows (or pixels or time steps), backward passes and targets."""
        return self.blocks[0].grads.shape[:3]

    @property
    def groups(self) -> int:
        """The number of diagonal blocks in the curvature that these gradients give.

        It is ``K`` if each weight moves only one target, and else 1.
        """
        return self.shape[2] if self.by_target else 1

    @property
    def width(self) -> int:
        """The length of a stored gradient: ``P``, or ``P / K`` if each weight moves one target."""
        return sum(block.width for block in self.blocks)

    @property
    def units(self) -> int:
        """The number of output units that a gradient is stored for, over all parameter tensors.

        A tensor whose gradient is stored flat, not as an outer product, counts its entries instead.
        """
        return sum(block.grads.shape[-1] for block in self.blocks)

    def layers(self) -> list[tuple[int, ...]]:
        """Return the parameter tensors' indices, grouped by layer.

        A weight and its bias form one group, since they share the gradients at the layer's output.
        """
        return _shared_layers([self])

    def dense(self) -> Tensor:
        """Return the gradients as one tensor ``(N, R, K, P)``, for ``R`` backward passes.

        If each weight moves only one target, the last axis has just that target's ``P / K``
        weights.
        """
        return torch.cat([block.dense() for block in self.blocks], -1)

    def _map_tensors(
        self, of_grads: Callable[[Tensor], Tensor], of_inputs: Callable[[Tensor], Tensor]
    ) -> "Jacobian":
        """Return the Jacobian with functions applied to the two factors of its outer products.

        ``of_grads`` maps each layer's output gradients, once per layer, and ``of_inputs`` its
        inputs.
        """
        blocks: list[Block] = []
        for layer in self.layers():
            grads = of_grads(self.blocks[layer[0]].grads)
            for index in layer:
                inputs = self.blocks[index].inputs
                if inputs is not None:
                    inputs = of_inputs(inputs)
                blocks.append(Block(grads, inputs))
        return Jacobian(blocks, self.by_target)

    def double(self) -> "Jacobian":
        return self._map_tensors(Tensor.double, Tensor.double)

    def copied(self) -> "Jacobian":
        return self._map_tensors(Tensor.clone, Tensor.clone)

    def take(self, positions: slice | Tensor) -> "Jacobian":
        """Return the gradients of the rows (or pixels or time steps) that ``positions`` indexes."""
        return self._map_tensors(lambda grads: grads[positions], lambda inputs: inputs[positions])

    def scaled(self, factors: Tensor) -> "Jacobian":
        """Return the gradients of each row and target multiplied by ``factors`` ``(N, K)``."""
        return self._map_tensors(lambda g: g * factors.to(g.dtype)[:, None, :, None], lambda a: a)

    def expanded(self) -> "Jacobian":
        """Return the same gradients with every output unit stored for every target.

        A head's sparse form leaves out the units that do not affect a target. They become zeros.
        """
        if not self.by_target:
            return self
        wide = self._map_tensors(
            lambda g: torch.diag_embed(g.mT, dim1=2, dim2=4).flatten(-2), lambda a: a
        )
        return Jacobian(wide.blocks)

    def chunks(self, width: int) -> Iterator["Jacobian"]:
        """Yield chunks of rows, small enough to hold ``width`` numbers for each gradient."""
        positions, directions, targets = self.shape
        step = rows_per_chunk(directions * targets * width)
        if step >= positions:
            yield self
            return
        for start in range(0, positions, step):
            yield self.take(slice(start, start + step))

    def dense_chunks(self) -> Iterator[Tensor]:
        """Yield the gradients as dense ``(rows, backward passes, K, P)``, a few rows at a time."""
        for chunk in self.chunks(self.width * self.groups):
            yield chunk.expanded().dense()

    def per_unit(self, values: Tensor) -> Tensor:
        """Return the total of ``values`` for each of a layer's ``O`` output units, ``(N, O)``.

        ``values`` has the shape of the gradients at that layer's output, and is summed over their
        axes of directions (backward passes) and targets.
        """
        # `R` is 1 or 2, and torch adds two slices faster than it reduces so short an axis.
        total = reduce(torch.add, values.unbind(1))
        if self.by_target or self.shape[2] == 1:
            return total.mT.flatten(1)
        return total.sum(1)

    def weighted_sum(self, weights: Tensor) -> list[Tensor]:
        """Return the weighted sum of all the gradients, as one flat part per parameter tensor.

        ``weights`` ``(N, R, K)`` has an entry for each row, backward pass and target.
        """
        sums = []
        for grads, inputs in self.blocks:
            units = self.per_unit(grads * weights.unsqueeze(-1))
            if inputs is None:
                sums.append(units.sum(0))
            else:
                sums.append((units.T @ inputs).flatten())
        return sums

    def times(self, matrix: Tensor) -> Tensor:
        """Return the Jacobian times ``matrix`` ``(P, M)``, as ``(N, R, K, M)``.

        ``R`` counts the backward passes for each row and target.
        """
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

            if inputs is None:
                inputs = grads.new_ones(len(grads), 1)
            inputs = inputs.to(matrix.dtype)
            by_unit = part.reshape(grads.shape[-1], self.groups, inputs.shape[-1], -1)
            moved = torch.einsum("ni,ugim->ngum", inputs, by_unit)
            if self.by_target:
                products.append((grads.unsqueeze(-1) * moved.unsqueeze(1)).sum(-2))
            else:
                products.append(grads @ moved)
        return reduce(torch.add, products)

    def of_target(self, target: int) -> "Jacobian":
        """Return the Jacobian of one target alone, with ``K = 1``."""
        return self.expanded()._map_tensors(lambda grads: grads[:, :, target, None], lambda a: a)

    def combinations(self, weights: Tensor) -> Tensor:
        """Return the transposed Jacobian times ``weights`` ``(N, R, K, M)``, as ``(P, M)``.

        The result has ``M`` linear combinations of the gradients, of which there is one for each
        row, each of ``R`` backward passes and each target.
        """
        sums = []
        for grads, inputs in self.expanded().blocks:
            if inputs is None:
                sums.append(torch.einsum("nrko,nrkm->om", grads, weights))
                continue
            units = torch.einsum("nrko,nrkm->nom", grads, weights)
            sums.append(torch.einsum("nom,ni->oim", units, inputs).flatten(0, 1))
        return torch.cat(sums)

    def gram(self, other: "Jacobian") -> Tensor:
        """Return the gradients' inner products ``(N, R, K, M)`` with all ``M`` of ``other``.

        ``R`` counts the backward passes for each row and target. A layer contributes the
        elementwise product of its inputs' and its output gradients' Gram matrices, so no gradient
        in weight space is written out.
        """
        this, other = in_common_form([self.expanded(), other.expanded()])
        total = None
        for layer in _shared_layers([this, other]):
            left = this.blocks[layer[0]].grads
            right = other.blocks[layer[0]].grads
            product = torch.einsum("nrko,mvo->nrkmv", left, right.flatten(1, 2))
            pairs = [(this.blocks[index].inputs, other.blocks[index].inputs) for index in layer]
            factor = left.new_ones(1, 1) * sum(a is None for a, _ in pairs)
            for a, b in pairs:
                if a is not None and b is not None:
                    factor = torch.addmm(factor, a, b.T)
            factor = factor[:, None, None, :, None]
            total = product * factor if total is None else torch.addcmul(total, product, factor)
        assert total is not None
        return total.flatten(-2)

    def gram_by_position(self) -> Tensor:
        """Return the Gram matrix ``(N, R K, R K)`` of each row's own gradients.

        A row (or pixel or time step) has one for each of ``R`` backward passes and ``K`` targets.
        """
        parts = []
        for grads, inputs in self.expanded().blocks:
            flat = grads.flatten(1, 2)
            scale = 1 if inputs is None else inputs.square().sum(-1)[:, None, None]
            parts.append(flat @ flat.mT * scale)
        return reduce(torch.add, parts)

    def norms(self) -> Tensor:
        """Return the Frobenius norm of each parameter tensor's part of the Jacobian."""
        norms = []
        for grads, inputs in self.blocks:
            rows = grads.flatten(1).norm(dim=1)
            if inputs is not None:
                rows = rows * inputs.norm(dim=1)
            norms.append(rows.norm())
        return torch.stack(norms)


def in_common_form(jacobians: Sequence[Jacobian]) -> list[Jacobian]:
    """Return the Jacobians in one storage form, so that they can be joined or multiplied.

    A parameter's gradients stay factored as outer products only if all the Jacobians have them so.
    The same goes for a head's sparse form, which stores only each target's own output units.
    """
    if len({jacobian.by_target for jacobian in jacobians}) > 1:
        jacobians = [jacobian.expanded() for jacobian in jacobians]

    by_parameter = zip(*(jacobian.blocks for jacobian in jacobians))
    is_dense = [any(block.inputs is None for block in blocks) for blocks in by_parameter]
    results = []
    for jacobian in jacobians:
        blocks = []
        for block, needs_dense in zip(jacobian.blocks, is_dense):
            if needs_dense:
                block = Block(block.dense())
            blocks.append(block)
        results.append(Jacobian(blocks, jacobian.by_target))
    return results


def _shared_layers(jacobians: Sequence[Jacobian]) -> list[tuple[int, ...]]:
    """Return the parameter tensors' indices, grouped into layers such as a weight and its bias.

    A group is a run of tensors that share their output gradients in every one of the Jacobians.
    """
    identities = [[id(block.grads) for block in jacobian.blocks] for jacobian in jacobians]
    runs = groupby(range(len(identities[0])), lambda index: [ids[index] for ids in identities])
    return [tuple(run) for _, run in runs]


def concatenate(jacobians: Sequence[Jacobian]) -> Jacobian:
    """Join Jacobians along their first axis, that of the rows (or pixels or time steps)."""
    parts = in_common_form(jacobians)
    blocks = []
    for layer in _shared_layers(parts):
        grads = torch.cat([part.blocks[layer[0]].grads for part in parts])
        for index in layer:
            candidates = [part.blocks[index].inputs for part in parts]
            inputs = [tensor for tensor in candidates if tensor is not None]
            joined = torch.cat(inputs) if inputs else None
            blocks.append(Block(grads, joined))
    return Jacobian(blocks, parts[0].by_target)
