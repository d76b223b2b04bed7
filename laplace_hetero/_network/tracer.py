"""Outputs and Jacobians of a network, by the cheapest route that is exact for it.

1. A natural head that holds the whole posterior and gives the output: closed form, no autograd.
2. Linear layers that act on each position alone: outer products (``layers.py``).
3. Every other weight: dense per-row gradients (``per_row.py``).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._math.heads import Link
from .._math.jacobian import Block, Jacobian
from .._math.memory import require, rows_per_chunk
from .batches import Inputs, take, tensors, to_device
from .copies import replicate
from .layers import Recorder, Recording
from .network import Network
from .per_row import backpack_rows, functional_rows
from .probing import ROW_REMEDY, check_rows_first, few_rows
from .running import Runner

# A guess at how many activations a model makes of each input number.
_ACTIVATIONS_PER_INPUT = 8


class Piece(NamedTuple):
    """Some ``rows`` of a batch: their output, and ``jacobian(directions, pooled)``.

    ``pooled`` sums each position's vectors over the targets.
    """

    rows: slice
    output: Tensor
    jacobian: Callable[[Tensor, bool], Jacobian]


class _Plan(NamedTuple):
    outer: list[int]
    dense: list[int]
    by_target: bool
    elements_per_row: int


class HeadTap:
    """Runs a copy of a model and reports what went in and out of its natural head."""

    def __init__(self, module: nn.Module, name: str, run: Runner) -> None:
        self.module, self.run = replicate(module), run
        head: Any = self.module.get_submodule(name)
        self.link: Link = head._link
        self.seen: list[Any] = []
        seen = self.seen
        head.linear.register_forward_hook(lambda _, args, f: seen.extend((args[0], f)))
        head.register_forward_hook(
            lambda _, args, eta: seen.extend((eta, eta._version)), prepend=True
        )

    def __call__(self, x: Inputs) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the features, ``f`` and ``eta``, or None unless that ``eta`` is the output."""
        output = self.run(self.module, x)
        seen = self.seen.copy()
        self.seen.clear()
        if len(seen) == 4 and output is seen[2] and output._version == seen[3]:
            return seen[0], seen[1], output
        return None


class Tracer:
    """Differentiates a network over the batches of one fit or one prediction.

    Parameters
    ----------
    network, run : Network, Runner
        What to differentiate, and how to call it.
    backpack : bool
        Whether every per-row gradient is to come from BackPACK.
    outer_products : bool
        Whether BackPACK's gradients are to be split into outer products where they are such.
    """

    def __init__(
        self, network: Network, run: Runner, backpack: bool = False, outer_products: bool = False
    ) -> None:
        self.network, self.run = network, run
        self.backpack, self.outer_products = backpack, outer_products
        head = None if backpack else network.sole_head
        self.tap = None if head is None else HeadTap(network.module, head, run)
        self._recorder: Recorder | None = None
        self._plan: _Plan | None = None
        # NaN once a Jacobian has disagreed with autograd. It stays on the device, to be read in
        # the caller's one check per batch.
        self.alarm: Tensor | float = 0.0

    def check(self) -> None:
        """Raise if a Jacobian has disagreed with autograd."""
        if self.alarm != 0:
            raise ValueError(
                f"The model's per-row gradients do not add up to its gradient. {ROW_REMEDY} A NaN "
                "gradient, or a dtype too coarse for these data, has this effect too."
                + (" BackPACK also fails on tied weights; use HeteroGGN." if self.backpack else "")
            )

    def pieces(self, x: Inputs) -> Iterator[Piece]:
        """Yield the batch in pieces of bounded memory. Their graph is kept if gradients are on."""
        network = self.network
        x = to_device(x, network.input_device)
        if self.tap is not None:
            if (tapped := self.tap(x)) is not None:
                features, f, eta = (part.to(network.dtype) for part in tapped)
                yield Piece(slice(None), eta, partial(self._head_jacobian, features, f))
                return
            self.tap = None
        if self._recorder is None or self._plan is None:
            self._recorder = Recorder(network, self.run)
            self._plan = self._probe(self._recorder, few_rows(x, network.batches))
        size, step = network.batches.rows(x), rows_per_chunk(self._plan.elements_per_row)
        for start in range(0, size, step):
            rows = slice(None) if step >= size else slice(start, start + step)
            part = x if step >= size else take(x, size, rows)
            recording = self._recorder(part)
            if step < size or self._plan.dense or self.backpack:
                check_rows_first(recording.output, network.batches.rows(part))
            output = recording.output if torch.is_grad_enabled() else recording.output.detach()
            yield Piece(rows, output.to(network.dtype), partial(self._jacobian, recording, part))

    def _head_jacobian(
        self, features: Tensor, f: Tensor, directions: Tensor, pooled: bool
    ) -> Jacobian:
        assert self.tap is not None
        targets = directions.shape[-1]
        slope = self.tap.link.slope(f.reshape(-1, 1, 2 * targets)[..., targets:])
        grads = directions.clone()
        grads.select(2, 1).mul_(slope).mul_(-0.5)
        grads = grads.flatten(2).unsqueeze(2) if pooled else grads.mT
        return head_jacobian(self.network, features, grads)

    @torch.no_grad()
    def _probe(self, recorder: Recorder, x: Inputs) -> _Plan:
        """Find which parameters have outer-product gradients, by testing a few rows."""
        network, recording = self.network, recorder(x)
        targets, everything = recording.targets, list(range(len(network.names)))
        directions = recording.random(recording.positions, 1, 2, targets)

        def passing(indices: list[int], by_target: bool) -> list[int]:
            blocks = recording.blocks(indices, directions, not by_target, by_target)
            errors, sizes = recording.errors(indices, Jacobian(blocks, by_target), directions)
            failed = errors > recording.tolerance * (sizes + 1e-3 * sizes.norm())
            return [index for index, bad in zip(indices, failed.tolist()) if not bad]

        outer = recording.aligned()
        outer = outer and passing(outer, by_target=False)
        by_target = (
            targets > 1
            and outer == everything
            and network.columns is None
            and not self.backpack
            and all(len(weight) % targets == 0 for weight in network.weights)
            and passing(outer, by_target=True) == outer
        )
        dense = [index for index in everything if index not in outer]
        size = network.batches.rows(x)
        positions = max(1, recording.positions // size)
        width = sum(network.sizes[i] for i in (everything if self.backpack else dense))
        width += sum(len(network.weights[index]) for index in outer)
        width += 0 if network.columns is None else len(network.columns)
        elements = positions * width * (2 if by_target else 2 * targets)
        if not network.shallow or dense:
            elements += _ACTIVATIONS_PER_INPUT * sum(value.numel() for value in tensors(x)) // size
        require(
            3 * network.dtype.itemsize * elements,
            network.device,
            f"The Jacobian of one row, with {positions * targets:,} outputs,",
            'Use subset_of_weights="last_layer", or freeze more layers.',
        )
        return _Plan(outer, dense, by_target, elements)

    def _jacobian(
        self, recording: Recording, x: Inputs, directions: Tensor, pooled: bool
    ) -> Jacobian:
        network, plan = self.network, self._plan
        assert plan is not None
        everything = list(range(len(network.names)))
        by_target = plan.by_target and not pooled
        outer, dense = ([], everything) if self.backpack else (plan.outer, plan.dense)
        if not set(plan.outer) <= set(recording.aligned()):
            raise ValueError(
                "The model runs other layers on this batch than on the first. Make `forward` run "
                "every layer of the posterior on every row, and select among their outputs."
            )
        blocks = dict(zip(outer, recording.blocks(outer, directions, pooled, by_target)))
        if dense:
            source = backpack_rows if self.backpack else functional_rows
            by_row = directions.unflatten(0, (network.batches.rows(x), -1))
            rows = source(network, [network.names[i] for i in dense], x, by_row, pooled, self.run)
            blocks.update(zip(dense, (Block(part.to(network.dtype)) for part in rows)))
        if self.backpack and self.outer_products:
            blocks.update(_as_outer_products(blocks, plan.outer, recording))
        jacobian = Jacobian([blocks[index] for index in everything], by_target)
        errors, sizes = recording.errors(everything, jacobian, directions)
        agrees = errors.norm() <= recording.tolerance * sizes.norm()
        self.alarm = self.alarm + torch.where(agrees, 0.0, torch.nan)
        return jacobian if network.columns is None else _select(jacobian, network)


def head_jacobian(network: Network, features: Tensor, grads: Tensor) -> Jacobian:
    """Return the Jacobian of a sole head's weight and bias, given its units' gradients."""
    blocks = [Block(grads, features.reshape(-1, features.shape[-1])), Block(grads)]
    return Jacobian(blocks[: len(network.names)], by_target=grads.shape[2] > 1)


def _as_outer_products(
    blocks: dict[int, Block], indices: list[int], recording: Recording
) -> Iterator[tuple[int, Block]]:
    """Recover each layer's output gradients: they are its bias's, or follow from its weight's."""
    layers = recording.recorder.layers
    biases = {layers[index][0]: blocks[index].grads for index in indices if not layers[index][2]}
    for index in indices:
        if (inputs := recording.inputs(index)) is None:
            continue
        if (grads := biases.get(layers[index][0])) is None:
            dual = (inputs / inputs.square().sum(-1, keepdim=True)).nan_to_num()
            matrices = blocks[index].grads.unflatten(-1, (-1, inputs.shape[-1]))
            grads = torch.einsum("nrkoi,ni->nrko", matrices, dual)
        yield index, Block(grads, inputs)


def _select(jacobian: Jacobian, network: Network) -> Jacobian:
    """Keep a subnetwork's columns, in its order."""
    assert network.columns is not None
    parts = [block.columns(index) for block, index in zip(jacobian.blocks, network.picks[0])]
    return Jacobian([Block(torch.cat(parts, -1)[..., network.picks[1]])])
