"""Per-row gradients from one recorded forward pass, and their check against autograd.

Where a layer acts on each output position (a row, or one of its pixels or time steps) alone, its
per-row gradient is the outer product of its output gradient and its input. Whether that holds
depends on the whole model (tied weights, a reshaped batch, attention), so it is never assumed:
``Recording.disagreements`` tests it.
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

# The number of random directions of its inputs along which a wide layer's gradient is checked.
_PROBES = 8


def _for_each_unit_vector(function: Callable[[Tensor], Tensor], like: Tensor, cost: int) -> Tensor:
    """Stack a linear function's values at all the unit vectors of the shape of ``like``.

    They go through ``vmap`` in chunks where that works. ``cost`` is the number of elements that one
    evaluation needs, which sets the size of a chunk.
    """
    results = []
    index = torch.arange(like.numel(), device=like.device)
    for some in index.split(min(64, rows_per_chunk(cost))):
        vectors = (some.unsqueeze(1) == index).to(like).view(-1, *like.shape)
        values = None
        if len(some) > 1:
            with suppress(RuntimeError):
                values = vmap(function)(vectors)
        if values is None:
            results.append(torch.stack(list(map(function, vectors))))
        else:
            results.append(values)
    return torch.cat(results)


def _by_position(values: Tensor, axis: int) -> Tensor:
    """Return ``values`` as a matrix: ``axis`` gives the columns, and all other axes the rows."""
    return values.movedim(axis, -1).reshape(-1, values.shape[axis])


class Recorder:
    """A differentiable copy of a network that records the inputs and outputs of linear layers.

    It records the layers, convolutions included, whose parameters the posterior is over. ``layers``
    maps the index of such a parameter to its layer, that layer's feature axis, and whether the
    parameter is the weight and not the bias. ``watched`` names parameters outside the posterior, so
    that a recording can tell when the output comes to depend on one.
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
            axis = feature_axis(layer)
            if role in ("weight", "bias") and has_patches(layer) and axis:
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
        """Run the network on ``x`` with gradients on, and return its output and layer calls."""
        self.generator.manual_seed(0)
        with torch.enable_grad():
            output = self.network.run(self.module, x)
        recording = Recording(self, output, dict(self.calls), dict(self.seen))
        self.calls.clear()
        self.seen.clear()
        return recording


class Recording:
    """One forward pass with its autograd graph, from which per-row gradients are computed.

    ``calls`` has the input and output of each layer under the posterior, and ``seen`` the
    activations that a noise model reads. The methods take parameters by their index in
    ``network.names``. Their ``directions`` ``(N, R, parts, K)`` are ``R`` cotangents for each row
    (or pixel or time step) of the output, which has one or two ``parts`` for each target.
    """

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
        self._known_origins: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.positions = output.shape[:-1].numel()
        self.targets = output.shape[-1] // recorder.network.layout.parts
        used = [output, *recorder.leaves, *(layer_output for _, layer_output in calls.values())]
        half = [tensor.dtype for tensor in used if tensor.dtype in HALF_PRECISION]
        if half and recorder.network.is_natural:
            raise ValueError(
                f"The model computes natural parameters in {half[0]}, which is too coarse for "
                "their gradients. Move `torch.autocast` and any such cast out of its `forward`."
            )
        self.tolerance = tolerance(used)

    def uses_watched(self) -> bool:
        """Return whether this pass used a layer outside the posterior that earlier rows did not.

        The recorder watches such layers' parameters, since one of them may be another output head.
        """
        return bool(self.recorder.watched and self.recorder.watched & leaves_behind(self.output))

    def _positions_of(self, layer: nn.Module, axis: int) -> int:
        """Return the number of vectors in a layer's output, whose features are on ``axis``."""
        _, layer_output = self.calls[layer]
        return layer_output.numel() // layer_output.shape[axis]

    def aligned(self) -> list[int]:
        """Return the indices of the parameters whose per-row gradients may be outer products.

        This is judged by shapes alone. Their layer gives one vector for each row, pixel or time
        step of the model's output. Or it is a last layer with fewer vectors but as many entries as
        the output, as before a pixel shuffle.
        """
        network = self.recorder.network

        def is_aligned(layer: nn.Module, axis: int) -> bool:
            positions = self._positions_of(layer, axis)
            if positions == self.positions:
                return True
            _, layer_output = self.calls[layer]
            is_shuffled = positions < self.positions and layer_output.numel() == self.output.numel()
            return is_shuffled and network.last_layer and not network.is_natural

        return [
            index
            for index, (layer, axis, _) in self.recorder.layers.items()
            if layer in self.calls
            and self.calls[layer][1].requires_grad
            and is_aligned(layer, axis)
        ]

    def _origins(self, layer: nn.Module, axis: int) -> tuple[Tensor, Tensor] | None:
        """Find where each pixel of the output comes from, in a layer that a pixel shuffle follows.

        For each of the ``N`` output pixels in the batch, return the index of its pixel in the
        layer, ``(N,)``, and a mask ``(N, channels)`` of the layer's channels that feed it. Return
        None if the layer has as many pixels as the output.
        """
        if self._positions_of(layer, axis) == self.positions:
            return None
        if layer not in self._known_origins:
            # Pass back ones, and then each output position's number. At every unit, the ratio of
            # the two gradients is the number of the position that it feeds, or -1 stands for none.
            sources = [self.calls[layer][1]]
            numbers = torch.arange(self.positions, device=self.output.device)
            ones = torch.ones_like(self.output).flatten(0, -2)
            numbered = ones * numbers.unsqueeze(1)
            of_ones = _by_position(self._backward(ones, sources, False)[0], axis)
            of_numbers = _by_position(self._backward(numbered, sources, False)[0], axis)
            ratios = (of_numbers / of_ones).nan_to_num(-1, -1, -1)
            destinations = ratios.round().long().clamp(-1, self.positions - 1)

            places = numbers.new_zeros(self.positions + 1)  # The last entry takes the index -1.
            places[destinations] = numbers[: len(destinations)].unsqueeze(1)
            places = places[:-1]
            self._known_origins[layer] = places, destinations[places] == numbers.unsqueeze(1)
        return self._known_origins[layer]

    def inputs(self, index: int) -> Tensor | None:
        """Return the layer inputs that the parameter number ``index`` multiplies; None for a bias.

        The matrix has one row for each row, pixel or time step of the model's output. For a
        convolution these are the unfolded patches.
        """
        layer, axis, is_weight = self.recorder.layers[index]
        if not is_weight:
            return None
        layer_input, _ = self.calls[layer]
        values = _by_position(patches(layer, layer_input), axis).to(self.recorder.network.dtype)
        origins = self._origins(layer, axis)
        if origins is None:
            return values
        places, _ = origins
        return values[places]

    def _backward(
        self, cotangent: Tensor, sources: list[Tensor], create_graph: bool
    ) -> list[Tensor]:
        """Return the output's vector-Jacobian product at each source; zeros at an unused one."""
        cotangent = cotangent.reshape(self.output.shape).to(self.output.dtype)
        grads = torch.autograd.grad(
            self.output,
            sources,
            cotangent,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        results = []
        for source, grad in zip(sources, grads):
            if grad is None:
                grad = torch.zeros_like(source)
            results.append(grad.to(self.recorder.network.dtype))
        return results

    def blocks(
        self, indices: list[int], directions: Tensor, pooled: bool, by_target: bool
    ) -> list[Block]:
        """Return per-row vector-Jacobian products in the parameters ``indices``, in factored form.

        Each is the outer product of a layer's output gradient and its input. This takes one
        backward pass for each cotangent in ``directions`` and each target. One pass serves all the
        targets if they are ``pooled`` (summed), or if ``by_target`` says that each output unit of a
        layer affects only one target.
        """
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
            origins = self._origins(layer, axis)
            if origins is not None:
                places, units = origins
                stacked = stacked[places] * units.unsqueeze(1)
            if by_target:
                grads[layer] = stacked.unflatten(-1, (-1, self.targets)).mT
            else:
                grads[layer] = stacked.unflatten(1, (len(cotangents), -1))
        return [Block(grads[self.recorder.layers[i][0]], self.inputs(i)) for i in indices]

    def dense(self, indices: list[int], directions: Tensor, pooled: bool) -> list[Tensor]:
        """Return dense per-row vector-Jacobian products in the parameters ``indices``.

        Each is ``(N, R, K, numel)``, for the ``R`` cotangents that ``directions`` has for each row,
        with ``K = 1`` if the targets are ``pooled`` (summed). This takes one backward pass of the
        whole batch for each row of the Jacobian, or for each column if those are fewer. A gradient
        is linear in the cotangent, so differentiating it with respect to the cotangent gives the
        columns (the double-backward trick).
        """
        leaves = [self.recorder.leaves[i] for i in indices]
        create_graph = torch.is_grad_enabled()
        sizes = [leaf.numel() for leaf in leaves]
        targets = 1 if pooled else self.targets
        coefficients = directions.new_zeros(*directions.shape[:2], targets)
        activations = sum(layer_output.numel() for _, layer_output in self.calls.values())
        cost = sum(sizes) + activations + coefficients.numel()

        def vjp(coefficients: Tensor, create_graph: bool = create_graph) -> Tensor:
            cotangent = (directions * coefficients.unsqueeze(2)).sum(1)
            grads = self._backward(cotangent, leaves, create_graph)
            return torch.cat([grad.flatten() for grad in grads])

        def jvp(step: Tensor) -> Tensor:
            return torch.autograd.grad(
                gradient, coefficients, step, retain_graph=True, create_graph=create_graph
            )[0]

        if coefficients.numel() > sum(sizes):
            with torch.enable_grad(), suppress(RuntimeError):  # No second derivative.
                gradient = vjp(coefficients.requires_grad_(), True)
                columns = _for_each_unit_vector(jvp, gradient, cost)
                return list(columns.movedim(0, -1).split(sizes, -1))
        rows = _for_each_unit_vector(vjp, coefficients.detach(), cost)
        return list(rows.unflatten(0, coefficients.shape).split(sizes, -1))

    def random(self, *shape: int) -> Tensor:
        """Return standard normal numbers from the recorder's own generator."""
        network = self.recorder.network
        empty = torch.empty(shape, dtype=network.dtype, device=network.device)
        return empty.normal_(generator=self.recorder.generator)

    @torch.no_grad()
    def disagreements(self, indices: list[int], jacobian: Jacobian, directions: Tensor) -> Tensor:
        """Return, for each parameter, whether its block of ``jacobian`` disagrees with autograd.

        ``jacobian`` holds the per-row vector-Jacobian products with the cotangents ``directions``,
        in the parameters ``indices``. One random linear combination of the Jacobian's rows is
        compared, up to rounding.
        """
        coefficients = self.random(*jacobian.shape)
        cotangent = (directions * coefficients.unsqueeze(2)).sum(1)
        expected = self._backward(cotangent, [self.recorder.leaves[i] for i in indices], False)

        blocks = list(jacobian.blocks)
        for index, (grads, inputs) in enumerate(blocks):
            # A wide layer's gradient is compared along a few random directions of its inputs.
            if inputs is not None and inputs.shape[1] > 8 * _PROBES:
                width = inputs.shape[1]
                probes = self.random(width, _PROBES) / _PROBES**0.5
                blocks[index] = Block(grads, inputs @ probes)
                expected[index] = expected[index].reshape(-1, width) @ probes

        actual = Jacobian(blocks, jacobian.by_target).weighted_sum(coefficients)
        errors = [(wanted.flatten() - got).norm() for wanted, got in zip(expected, actual)]
        sizes = jacobian.norms()
        return torch.stack(errors) > self.tolerance * (sizes + 1e-3 * sizes.norm())
