"""The Jacobian of the mean, from the inputs and output gradients of the covered layers.

A Linear or a convolution multiplies its weight with ``T`` input vectors for each output position,
and its gradient there is the sum of ``T`` outer products. ``Linearization`` verifies on an example
that the weights act in no other way, and that each of these vectors reaches its position alone.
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

# Up to this many targets, each gets its own backward pass, which assumes nothing about them.
_FEW_TARGETS = 4


def _by_position(call: Call, values: Tensor, positions: int) -> Tensor:
    """Return values laid out like a call's output, with ``C`` channels, as ``(N, T, C)``."""
    values = call.by_position(values)
    return values.reshape(positions, -1, values.shape[-1])


def _owner(network: Network, name: str) -> str:
    """Return the name of the layer that has the parameter ``name``, or refuse it."""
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
    """Return the gradient ``(N, T, O)`` at each call's output, for a cotangent ``(N, 2, K)``."""
    outputs = [call.output for call in calls]
    grads = torch.autograd.grad(
        eta, outputs, cotangent.reshape(eta.shape), retain_graph=True, materialize_grads=True
    )
    return [_by_position(call, grad, cotangent.shape[0]) for call, grad in zip(calls, grads)]


def _halves(count: int, device: torch.device) -> Iterator[Tensor]:
    """Yield masks ``(count,)`` such that any index is in one that lacks any given other."""
    index = torch.arange(count, device=device)
    for bit in range((count - 1).bit_length()):
        yield from ((index >> bit) % 2 == side for side in (0, 1))


class Linearization:
    """Differentiates a network's mean, once the structure that this takes is verified.

    Parameters
    ----------
    network : Network
        The model and its covered weights.
    example : Tensor or mapping
        An input of several rows.

    Attributes
    ----------
    by_target : bool
        Whether the Jacobians have the sparse form of a head, which takes one backward pass.
    """

    def __init__(self, network: Network, example: Inputs) -> None:
        self.network = network
        self.owners = [_owner(network, name) for name in network.names]
        self._check_uses(example)
        eta, calls = self._record(replicate(network.module), example)
        positions = eta.shape[:-1].numel()
        targets = eta.shape[-1] // network.layout.parts
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(
            positions, network.layout.parts, targets, generator=generator, device="cpu"
        )
        self._check_positions(eta, calls, noise.to(eta))
        self.by_target = targets > _FEW_TARGETS and self._splits(eta, calls, noise.to(eta))

    def _record(
        self, module: nn.Module, x: Inputs, layers_of: nn.Module | None = None
    ) -> tuple[Tensor, list[Call]]:
        """Run a disposable ``module``, with its covered layers replaced by ``layers_of``'s."""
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
        """Refuse a covered weight that reaches the output other than by its own layer's call."""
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

    def _check_positions(self, eta: Tensor, calls: list[Call], noise: Tensor) -> None:
        """Refuse a layer whose output at one position moves the model's at another."""

        def refuse(call: Call) -> ValueError:
            return ValueError(
                f"The layer {call.name!r} does not act on each output position alone: a later "
                "step mixes or reorders the positions, as attention or a recurrent layer does, or "
                f"the gradient is NaN. {USE_THE_LAST_LAYER}"
            )

        for call in calls:
            if call.output.numel() % (len(noise) * call.by_position(call.output).shape[-1]):
                raise refuse(call)
        for mask in _halves(len(noise), noise.device):
            for call, grads in zip(calls, _gradients(eta, calls, noise * mask[:, None, None])):
                if grads[~mask].any():
                    raise refuse(call)

    def _splits(self, eta: Tensor, calls: list[Call], noise: Tensor) -> bool:
        """Return whether unit ``u K + k`` of each layer moves target ``k`` and no other."""
        targets = noise.shape[-1]
        if sorted(call.name for call in calls) != sorted({*self.owners}):
            return False
        for grads in _gradients(eta, calls, noise):
            # A unit without any gradient on the example could move any target elsewhere.
            if grads.shape[1] > 1 or grads.shape[2] % targets or not grads.any(0).all():
                return False
        return not any(
            grads.unflatten(-1, (-1, targets))[..., ~mask].any()
            for mask in _halves(targets, noise.device)
            for grads in _gradients(eta, calls, noise * mask)
        )

    def __call__(self, module: nn.Module, x: Inputs) -> tuple[Tensor, Tensor, Jacobian]:
        """Return the mean, the noise variance or else the readout, and the mean's Jacobian.

        ``module`` is a disposable copy of the network's.
        """
        network = self.network
        dtype = self.network.dtype
        seen = network.readout.watch(module)
        eta, calls = self._record(module, x)
        output = eta.to(dtype)
        mean = network.layout.mean(output)
        targets = mean.shape[-1]
        direction = network.layout.mean_direction(output.reshape(-1, output.shape[-1]))[:, 0]
        positions = direction.shape[0]
        index = torch.arange(targets, device=eta.device)
        cotangents = (
            [direction] if self.by_target else [direction * (index == k) for k in range(targets)]
        )
        passes = [_gradients(eta, calls, cotangent) for cotangent in cotangents]
        if self.by_target:
            stacked = [g.unflatten(-1, (-1, targets)).permute(0, 3, 1, 2) for g in passes[0]]
        else:
            stacked = [torch.stack(grads, 1) for grads in zip(*passes)]
        blocks = []
        for name, owner, weight in zip(self.network.names, self.owners, self.network.weights):
            own = [(call, grads) for call, grads in zip(calls, stacked) if call.name == owner]
            if not own:
                blocks.append(Block(direction.new_zeros(positions, 1, targets, weight.numel())))
                continue
            grads = torch.cat([grads for _, grads in own], 2).to(dtype)
            if name.endswith("bias"):
                blocks.append(Block(grads.sum(2).unsqueeze(1)))
                continue
            inputs = torch.cat(
                [_by_position(call, patches(call.layer, call.input), positions) for call, _ in own],
                1,
            )
            blocks.append(_weight_block(grads, inputs.to(dtype)))
        jacobian = Jacobian(blocks, self.by_target)
        if network.is_natural:
            return mean, mean_and_precision(output)[1].reciprocal(), jacobian
        parts = network.readout.features(seen, x, output, jacobian, network.names)
        return mean, network.readout.covariates(parts), jacobian


def _weight_block(grads: Tensor, inputs: Tensor) -> Block:
    """Return the sum over ``T`` of the products of ``(N, K, T, O)`` and ``(N, T, I)``."""
    if inputs.shape[1] == 1:
        return Block(grads.transpose(1, 2), inputs[:, 0])
    return Block((grads.mT @ inputs.unsqueeze(1)).flatten(2).unsqueeze(1))
