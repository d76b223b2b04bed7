"""The Jacobian of the mean, from the inputs and output gradients of the posterior's layers.

For each output position (a row, or one of its pixels or time steps), a Linear or a convolution
multiplies its weight with some number ``T`` of input vectors, so its gradient there is the sum of
``T`` outer products. ``Linearization`` verifies on an example that the weights act in no other way,
and that each of these vectors affects only its own position.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._math.natural import mean_and_precision
from .._network.copies import replicate
from .._network.layers import Call, has_patches, patches
from .._network.network import Network
from .._network.precision import LINEAR_FORWARDS
from .frozen import USE_THE_LAST_LAYER, Inputs

# Up to this many targets, each gets its own backward pass. Beyond, one pass serves them all if each
# unit is found to move one target alone.
_FEW_TARGETS = 4


def _by_position(call: Call, values: Tensor, positions: int) -> Tensor:
    """Reshape values that are laid out like a layer's output to ``(positions, vectors, channels)``.

    ``positions`` counts the rows, pixels or time steps of the model's output over the whole batch.
    The middle axis has the layer's vectors that feed each of them.
    """
    values = call.by_position(values)
    return values.reshape(positions, -1, values.shape[-1])


def _owner(network: Network, name: str) -> str:
    """Return the name of the layer that has the parameter ``name``.

    Raise unless it is a plain Linear or an ungrouped convolution, the only layers whose Jacobian
    can be exported.
    """
    owner, _, role = name.rpartition(".")
    layer = network.module.get_submodule(owner)
    if (
        role not in ("weight", "bias")
        or getattr(layer.forward, "__func__", None) not in LINEAR_FORWARDS
        or not has_patches(layer)
    ):
        raise ValueError(
            f"The posterior covers {name!r} of a {type(layer).__name__}, but only plain Linear "
            "layers and ungrouped convolutions can be frozen under one. Leave it out "
            f"with `requires_grad_(False)` and fit again. {USE_THE_LAST_LAYER}"
        )
    return owner


def _gradients(eta: Tensor, calls: list[Call], cotangent: Tensor) -> list[Tensor]:
    """Backpropagate a ``cotangent`` from the model's output ``eta`` to each layer call's output.

    The cotangent is ``(N, outputs per target, K)``, where ``N`` counts the rows, pixels or time
    steps of ``eta``. Each result is ``(N, vectors, units)``, with the layer's output vectors that
    feed each of those.
    """
    outputs = [call.output for call in calls]
    grads = torch.autograd.grad(
        eta, outputs, cotangent.reshape(eta.shape), retain_graph=True, materialize_grads=True
    )
    return [_by_position(call, grad, cotangent.shape[0]) for call, grad in zip(calls, grads)]


def _separating_masks(count: int, device: torch.device) -> Iterator[Tensor]:
    """Yield about ``2 log2(count)`` masks ``(count,)``, two for each bit of an index.

    For any two indices ``i`` and ``j``, some mask includes ``i`` and excludes ``j``.
    """
    index = torch.arange(count, device=device)
    for bit in range((count - 1).bit_length()):
        yield from ((index >> bit) % 2 == side for side in (0, 1))


class Linearization:
    """Computes the Jacobian of a network's mean, in operations that can be traced.

    The constructor raises ``ValueError`` unless the model has the structure that this needs.

    Parameters
    ----------
    network : Network
        The model and its covered weights.
    example : Tensor or mapping
        An input of several rows, on which the structure is verified.

    Attributes
    ----------
    by_target : bool
        Whether each unit moves one target alone, so that one backward pass serves all the targets.
    """

    def __init__(self, network: Network, example: Inputs) -> None:
        self.network = network
        self.owners = [_owner(network, name) for name in network.names]
        self._check_uses(example)
        eta, calls = self._record(replicate(network.module), example)
        positions = eta.shape[:-1].numel()
        targets = eta.shape[-1] // network.layout.parts
        generator = torch.Generator().manual_seed(0)
        shape = positions, network.layout.parts, targets
        cotangent = torch.randn(shape, generator=generator, device="cpu").to(eta)
        self._check_positions(eta, calls, cotangent)
        self.by_target = targets > _FEW_TARGETS and self._is_by_target(eta, calls, cotangent)

    def _record(
        self, module: nn.Module, x: Inputs, layers_of: nn.Module | None = None
    ) -> tuple[Tensor, list[Call]]:
        """Run a disposable ``module``; return its output and the calls of the posterior's layers.

        ``layers_of`` is another copy of the model. If it is given, each of those layers' outputs is
        computed by its counterpart in that copy.
        """
        calls: list[Call] = []

        def keep(
            name: str,
            layer: nn.Module,
            args: tuple[Tensor, ...],
            kwargs: dict[str, Tensor],
            output: Tensor,
        ) -> Tensor:
            (value,) = (*args, *kwargs.values())
            if layers_of is not None:
                output = layers_of.get_submodule(name).forward(value)
            if not output.requires_grad:
                output = output.detach().requires_grad_()
            # The copies keep in-place operations from overwriting what is recorded.
            calls.append(Call(name, layer, value.clone(), output))
            return output.clone()

        for name in dict.fromkeys(self.owners):
            hook: Callable[..., Tensor] = partial(keep, name)
            module.get_submodule(name).register_forward_hook(hook, prepend=True, with_kwargs=True)
        with torch.enable_grad():
            return self.network.layout.read(module(x)), calls

    def _check_uses(self, example: Inputs) -> None:
        """Raise if a weight in the posterior affects the output outside its own layer's call."""
        network = self.network
        leaves = {id(weight): nn.Parameter(weight.detach()) for weight in network.weights}
        module = replicate(network.module, lambda tensor: leaves.get(id(tensor), tensor))
        detached = replicate(module)
        for name, owner, weight in zip(network.names, self.owners, network.weights):
            setattr(detached.get_submodule(owner), name.rpartition(".")[2], weight)
        eta, _ = self._record(module, example, layers_of=detached)
        grads = torch.autograd.grad(
            eta, list(leaves.values()), torch.ones_like(eta), allow_unused=True
        )
        for name, grad in zip(network.names, grads):
            if grad is not None:
                raise ValueError(
                    f"The weight {name!r} is used outside a call of its layer: it is tied to "
                    f"another layer, or read directly, as attention does. {USE_THE_LAST_LAYER}"
                )

    def _check_positions(self, eta: Tensor, calls: list[Call], cotangent: Tensor) -> None:
        """Raise if a layer's output at one row, pixel or time step affects ``eta`` at another.

        ``eta`` is the model's output. Its random ``cotangent`` is zeroed at some of those places,
        and the gradients at the outputs of the layer ``calls`` must then be zero there too.
        """

        def refuse(call: Call) -> ValueError:
            return ValueError(
                f"The layer {call.name!r} does not act on each output position alone: a later "
                "step mixes or reorders the positions, as attention or a recurrent layer does, or "
                f"the gradient is NaN. {USE_THE_LAST_LAYER}"
            )

        positions = len(cotangent)
        for call in calls:
            units = call.by_position(call.output).shape[-1]
            if call.output.numel() % (positions * units):
                raise refuse(call)
        for mask in _separating_masks(positions, cotangent.device):
            for call, grads in zip(calls, _gradients(eta, calls, cotangent * mask[:, None, None])):
                if grads[~mask].any():
                    raise refuse(call)

    def _is_by_target(self, eta: Tensor, calls: list[Call], cotangent: Tensor) -> bool:
        """Return whether output unit ``j`` of each called layer affects only target ``j mod K``.

        This is tested by backpropagating the random ``cotangent`` from the model's output ``eta``,
        with some targets masked.
        """
        targets = cotangent.shape[-1]
        if sorted(call.name for call in calls) != sorted({*self.owners}):
            return False
        for grads in _gradients(eta, calls, cotangent):
            # A unit without any gradient on the example could move any target elsewhere.
            if grads.shape[1] > 1 or grads.shape[2] % targets or not grads.any(0).all():
                return False
        return not any(
            grads.unflatten(-1, (-1, targets))[..., ~mask].any()
            for mask in _separating_masks(targets, cotangent.device)
            for grads in _gradients(eta, calls, cotangent * mask)
        )

    def __call__(self, module: nn.Module, x: Inputs) -> tuple[Tensor, Tensor, Jacobian]:
        """Return the mean, the noise variance and the mean's Jacobian.

        ``module`` is a disposable copy of the network's. For a model that gives no natural
        parameters, the input features of a separate noise model take the place of the noise
        variance.
        """
        network = self.network
        seen = network.readout.watch(module)
        eta, calls = self._record(module, x)
        output = eta.to(network.dtype)
        mean = network.layout.mean(output)
        targets = mean.shape[-1]
        direction = network.layout.mean_direction(output.reshape(-1, output.shape[-1]))[:, 0]
        jacobian = self._jacobian(eta, calls, direction, targets)
        if network.is_natural:
            return mean, mean_and_precision(output)[1].reciprocal(), jacobian
        parts = network.readout.features(seen, x, output, jacobian, network.names)
        return mean, network.readout.covariates(parts), jacobian

    def _jacobian(
        self, eta: Tensor, calls: list[Call], direction: Tensor, targets: int
    ) -> Jacobian:
        """Return the Jacobian of each target's mean in the weights, from the layer ``calls``.

        ``direction`` ``(N, outputs per target, K)`` is the mean's gradient in the model's output
        ``eta``, and is backpropagated from there.
        """
        network = self.network
        positions = direction.shape[0]
        index = torch.arange(targets, device=eta.device)
        # For each call, the gradients `(N, K, T, O)` at its output.
        if self.by_target:
            of_all = _gradients(eta, calls, direction)
            stacked = [grads.unflatten(-1, (-1, targets)).permute(0, 3, 1, 2) for grads in of_all]
        else:
            cotangents = [direction * (index == k) for k in range(targets)]
            passes = [_gradients(eta, calls, cotangent) for cotangent in cotangents]
            stacked = [torch.stack(grads, 1) for grads in zip(*passes)]

        blocks = []
        for name, owner, weight in zip(network.names, self.owners, network.weights):
            uses = [(call, grads) for call, grads in zip(calls, stacked) if call.name == owner]
            if not uses:
                blocks.append(Block(direction.new_zeros(positions, 1, targets, weight.numel())))
                continue
            grads = torch.cat([grads for _, grads in uses], 2).to(network.dtype)
            if name.endswith("bias"):
                blocks.append(Block(grads.sum(2).unsqueeze(1)))
                continue
            inputs = torch.cat(
                [
                    _by_position(call, patches(call.layer, call.input), positions)
                    for call, _ in uses
                ],
                1,
            )
            blocks.append(_weight_block(grads, inputs.to(network.dtype)))
        return Jacobian(blocks, self.by_target)


def _weight_block(grads: Tensor, inputs: Tensor) -> Block:
    """Return a weight's per-row gradients, from its layer's output gradients and ``inputs``.

    ``grads`` is ``(N, K, T, units)`` and ``inputs`` is ``(N, T, features)``, where the weight is
    applied ``T`` times for each row. The result sums their outer products over ``T``, and for
    ``T = 1`` is kept as the two factors.
    """
    if inputs.shape[1] == 1:
        return Block(grads.transpose(1, 2), inputs[:, 0])
    return Block((grads.mT @ inputs.unsqueeze(1)).flatten(2).unsqueeze(1))
