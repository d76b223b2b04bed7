"""A forward pass that records its linear layers, and the check of what is built from them.

Where a layer acts on each output position alone, its per-row gradient is the outer product of its
output gradient and its input. Whether that holds depends on the whole model (tied weights, a
reshaped batch, attention), so it is never assumed: ``Recording.disagreements`` tests it.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.func import vmap

from .._math.jacobian import Block, Jacobian
from .._math.memory import rows_per_chunk
from .._math.natural import HALF_PRECISION
from .checks import tolerance
from .copies import differentiable_copy
from .inputs import Inputs
from .layers import feature_axis, has_patches, leaves_behind, patches
from .network import Network

_PROBES = 8


def _for_each_unit_vector(function: Callable[[Tensor], Tensor], like: Tensor, cost: int) -> Tensor:
    """Stack a linear function's values at the unit vectors, many at a time where vmap can."""
    results = []
    index = torch.arange(like.numel(), device=like.device)
    for some in index.split(min(64, rows_per_chunk(cost))):
        vectors = (some.unsqueeze(1) == index).to(like).view(-1, *like.shape)
        values = None
        with suppress(RuntimeError):
            values = vmap(function)(vectors) if len(some) > 1 else None
        results.append(torch.stack(list(map(function, vectors))) if values is None else values)
    return torch.cat(results)


def _by_position(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, -1).reshape(-1, values.shape[axis])


class Recorder:
    """A differentiable copy of the network, with hooks on the linear layers of its posterior.

    It also notices when the output comes to depend on one of the ``watched`` parameters.
    """

    def __init__(self, network: Network, watched: list[str]) -> None:
        self.network = network
        self.module, leaves = differentiable_copy(network.module, network.names + watched)
        self.leaves = leaves[: len(network.names)]
        self.watched = {id(leaf) for leaf in leaves[len(network.names) :]}
        self.generator = torch.Generator(network.device).manual_seed(0)
        self.calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.layers: dict[int, tuple[nn.Module, int, bool]] = {}
        for index, name in enumerate(network.names):
            owner, _, role = name.rpartition(".")
            layer = self.module.get_submodule(owner)
            if role in ("weight", "bias") and has_patches(layer) and (axis := feature_axis(layer)):
                self.layers[index] = layer, axis, role == "weight"
        calls = self.calls
        self.seen = network.readout.watch(self.module)

        def keep(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if args:
                calls[layer] = args[0], output
            return output.clone()  # An in-place activation must not overwrite what is kept.

        for layer in {layer for layer, _, _ in self.layers.values()}:
            layer.register_forward_hook(keep, prepend=True)

    def __call__(self, x: Inputs) -> "Recording":
        self.generator.manual_seed(0)
        with torch.enable_grad():
            output = self.network.run(self.module, x)
        recording = Recording(self, output, dict(self.calls), dict(self.seen))
        self.calls.clear()
        self.seen.clear()
        return recording


class Recording:
    """One recorded forward pass. ``seen`` has what the network's readout watches."""

    def __init__(
        self,
        recorder: Recorder,
        output: Tensor,
        calls: dict[nn.Module, tuple[Tensor, Tensor]],
        seen: dict[str, Tensor],
    ) -> None:
        self.recorder = recorder
        self.output = output
        self.calls = calls
        self.seen = seen
        self._found: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.positions = output.shape[:-1].numel()
        self.targets = output.shape[-1] // recorder.network.layout.parts
        used = [output, *recorder.leaves, *(kept for _, kept in calls.values())]
        half = [tensor.dtype for tensor in used if tensor.dtype in HALF_PRECISION]
        if half and recorder.network.is_natural:
            raise ValueError(
                f"The model computes natural parameters in {half[0]}, which is too coarse for "
                "their gradients. Move `torch.autocast` and any such cast out of its `forward`."
            )
        self.tolerance = tolerance(used)

    def uses_watched(self) -> bool:
        """Return whether the output depends on a parameter that the recorder watches."""
        return bool(self.recorder.watched and self.recorder.watched & leaves_behind(self.output))

    def _positions_of(self, layer: nn.Module, axis: int) -> int:
        return self.calls[layer][1].numel() // self.calls[layer][1].shape[axis]

    def aligned(self) -> list[int]:
        """Return the parameters whose layer may serve each output position from one of its own."""
        network = self.recorder.network

        def serves(layer: nn.Module, axis: int) -> bool:
            own = self._positions_of(layer, axis)
            kept = self.calls[layer][1]
            shuffled = own < self.positions and kept.numel() == self.output.numel()
            return own == self.positions or (
                shuffled and network.last_layer and not network.is_natural
            )

        return [
            index
            for index, (layer, axis, _) in self.recorder.layers.items()
            if layer in self.calls and self.calls[layer][1].requires_grad and serves(layer, axis)
        ]

    def _origins(self, layer: nn.Module, axis: int) -> tuple[Tensor, Tensor] | None:
        """Follow units that are dealt out to several positions, as by a pixel shuffle.

        Returns each output position's place in the layer, ``(N,)``, and its own units ``(N, O)``.
        """
        if self._positions_of(layer, axis) == self.positions:
            return None
        if layer not in self._found:
            numbers = torch.arange(self.positions, device=self.output.device)
            ones = torch.ones_like(self.output).flatten(0, -2)
            slope, numbered = (
                _by_position(self._backward(cotangent, [self.calls[layer][1]], False)[0], axis)
                for cotangent in (ones, ones * numbers.unsqueeze(1))
            )
            ends = (
                (numbered / slope)
                .nan_to_num(-1, -1, -1)
                .round()
                .long()
                .clamp(-1, self.positions - 1)
            )
            places = numbers.new_zeros(self.positions + 1)
            places[ends] = numbers[: len(ends)].unsqueeze(1)
            self._found[layer] = places[:-1], ends[places[:-1]] == numbers.unsqueeze(1)
        return self._found[layer]

    def inputs(self, index: int) -> Tensor | None:
        """Return the input ``(N, I)`` that multiplies a weight, or None for a bias."""
        layer, axis, is_weight = self.recorder.layers[index]
        if not is_weight:
            return None
        values = _by_position(patches(layer, self.calls[layer][0]), axis).to(
            self.recorder.network.dtype
        )
        return values if (origins := self._origins(layer, axis)) is None else values[origins[0]]

    def _backward(self, cotangent: Tensor, sources: list[Tensor], graph: bool) -> list[Tensor]:
        cotangent = cotangent.reshape(self.output.shape).to(self.output.dtype)
        grads = torch.autograd.grad(
            self.output,
            sources,
            cotangent,
            retain_graph=True,
            create_graph=graph,
            allow_unused=True,
        )
        return [
            (torch.zeros_like(source) if grad is None else grad).to(self.recorder.network.dtype)
            for source, grad in zip(sources, grads)
        ]

    def blocks(
        self, indices: list[int], directions: Tensor, pooled: bool, by_target: bool
    ) -> list[Block]:
        """Return the parameters' outer-product blocks, from one backward pass per vector."""
        if not indices:
            return []
        axes = dict(self.recorder.layers[index][:2] for index in indices)
        cotangents = directions.unbind(1)
        passes_per_direction = 1 if pooled or by_target else self.targets
        masks = torch.eye(passes_per_direction, dtype=directions.dtype, device=directions.device)
        outputs = [self.calls[layer][1] for layer in axes]
        passes = [
            self._backward(cotangent * mask, outputs, torch.is_grad_enabled())
            for cotangent in cotangents
            for mask in masks
        ]
        grads = {}
        for (layer, axis), parts in zip(axes.items(), zip(*passes)):
            stacked = torch.stack([_by_position(part, axis) for part in parts], 1)
            if (origins := self._origins(layer, axis)) is not None:
                stacked = stacked[origins[0]] * origins[1].unsqueeze(1)
            if by_target:
                grads[layer] = stacked.unflatten(-1, (-1, self.targets)).mT
            else:
                grads[layer] = stacked.unflatten(1, (len(cotangents), -1))
        return [Block(grads[self.recorder.layers[i][0]], self.inputs(i)) for i in indices]

    def dense(self, indices: list[int], directions: Tensor, pooled: bool) -> list[Tensor]:
        """Return the parameters' gradients ``(N, R, K, numel)``, from this pass of the whole batch.

        It takes a backward pass for each vector, or for each weight if those are fewer: the
        gradient is linear in the cotangent, so differentiating it again gives the columns.
        """
        leaves = [self.recorder.leaves[i] for i in indices]
        graph = torch.is_grad_enabled()
        sizes = [leaf.numel() for leaf in leaves]
        shares = directions.new_zeros(*directions.shape[:2], 1 if pooled else self.targets)
        cost = sum(sizes) + sum(kept.numel() for _, kept in self.calls.values()) + shares.numel()

        def pull(shares: Tensor, graph: bool = graph) -> Tensor:
            cotangent = (directions * shares.unsqueeze(2)).sum(1)
            return torch.cat([grad.flatten() for grad in self._backward(cotangent, leaves, graph)])

        def push(step: Tensor) -> Tensor:
            return torch.autograd.grad(total, shares, step, True, graph)[0]

        if shares.numel() > sum(sizes):
            with torch.enable_grad(), suppress(RuntimeError):  # No second derivative.
                total = pull(shares.requires_grad_(), True)
                return list(
                    _for_each_unit_vector(push, total, cost).movedim(0, -1).split(sizes, -1)
                )
        rows = _for_each_unit_vector(pull, shares.detach(), cost)
        return list(rows.unflatten(0, shares.shape).split(sizes, -1))

    def random(self, *shape: int) -> Tensor:
        """Return standard normal numbers from the recorder's own generator."""
        network = self.recorder.network
        empty = torch.empty(shape, dtype=network.dtype, device=network.device)
        return empty.normal_(generator=self.recorder.generator)

    @torch.no_grad()
    def disagreements(self, indices: list[int], jacobian: Jacobian, directions: Tensor) -> Tensor:
        """Compare a random combination of the Jacobian's vectors with autograd's.

        Returns, for each parameter, whether the two differ by more than rounding.
        """
        weights = self.random(*jacobian.shape)
        cotangent = (directions * weights.unsqueeze(2)).sum(1)
        truths = self._backward(cotangent, [self.recorder.leaves[i] for i in indices], False)
        blocks = list(jacobian.blocks)
        for index, (grads, inputs) in enumerate(blocks):
            # A wide layer's gradient is compared along a few random directions of its inputs.
            if inputs is not None and (width := inputs.shape[1]) > 8 * _PROBES:
                probes = self.random(width, _PROBES) / _PROBES**0.5
                blocks[index] = Block(grads, inputs @ probes)
                truths[index] = truths[index].reshape(-1, width) @ probes
        claims = Jacobian(blocks, jacobian.by_target).weighted_sum(weights)
        errors = [(truth.flatten() - claim).norm() for truth, claim in zip(truths, claims)]
        sizes = jacobian.norms()
        return torch.stack(errors) > self.tolerance * (sizes + 1e-3 * sizes.norm())
