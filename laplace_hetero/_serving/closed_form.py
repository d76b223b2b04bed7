"""Freezing a model whose output comes straight from the one Linear under the posterior.

That Linear is a natural head's, or it feeds ``ToNatural``. In a copy of the model, these layers
pass on their features in a wrapper that no torch operation accepts. If the wrapper comes out of
the model, nothing else used the layer's output, for any input; and no state is written on the way.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._math.heads import Link, NaturalHeteroscedasticHead, ToNatural
from .._math.jacobian import Block, Jacobian
from .._math.natural import unwrap_logits, widened
from .._network.copies import replicate
from .._network.network import Network
from .._network.precision import has_only_casts
from .._structures import Posterior
from .._structures.head_variance import HeadMoments, head_variance
from .frozen import USE_THE_FIT, FrozenModule, Inputs, Moments, tensors_of
from .variances import variance_module


class Features:
    """The last layer's input, and whether it stands for natural parameters yet."""

    def __init__(self, values: Tensor, natural: bool) -> None:
        self.values = values
        self.natural = natural


class HeadStandIn(nn.Module):
    def forward(self, features: Tensor) -> Features:
        return Features(features, True)


class LinearStandIn(nn.Module):
    def forward(self, input: Tensor) -> Features:
        return Features(input, False)


class ToNaturalStandIn(nn.Module):
    def forward(self, output: object) -> Features:
        return Features(_features(output, natural=False), True)


def _features(output: object, natural: bool) -> Tensor:
    features = output if isinstance(output, Features) else unwrap_logits(output)
    if not isinstance(features, Features) or features.natural != natural:
        raise ValueError(
            "On this input the model's output does not come straight from its last layer. Fit "
            f"again on such inputs before freezing, or {USE_THE_FIT}."
        )
    return features.values


class WideHeadVariance(nn.Module):
    """``Var(f1 - ratio * f2)``, ``(..., K)``, where ``head_variance`` has no compact form."""

    def __init__(self, network: Network, posterior: Posterior) -> None:
        super().__init__()
        self.variance = variance_module(network, posterior)
        self.biased = len(network.weights) > 1

    def forward(self, features: Tensor, ratio: Tensor) -> Tensor:
        ratio = ratio.expand(*features.shape[:-1], -1)
        flat = ratio.reshape(-1, 1, ratio.shape[-1])
        grads = torch.stack([torch.ones_like(flat), -flat], -1)
        blocks = [Block(grads, features.reshape(-1, features.shape[-1]))]
        blocks += [Block(grads)] if self.biased else []
        return self.variance(Jacobian(blocks, by_target=True)).reshape(ratio.shape)


class SpreadMoments(nn.Module):
    """The three moments, each ``(..., K)``, of a Linear that gives a mean and a ``spread``."""

    zeros: Tensor

    def __init__(self, spread: str, variance: nn.Module, weight: Tensor) -> None:
        super().__init__()
        self.spread = spread
        self.variance = variance
        self.register_buffer("zeros", weight.new_zeros(len(weight) // 2))

    def forward(self, features: Tensor, f: Tensor) -> Moments:
        mean, noise = f.chunk(2, -1)
        if self.spread == "log_variance":
            noise = noise.exp()
        elif self.spread == "std":
            noise = noise * noise.abs()
        return mean, noise, self.variance.forward(features, self.zeros)


class ClosedFormModule(FrozenModule):
    """Runs the model up to its last layer, and then that layer's ``moments``."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, body: nn.Module, weight: Tensor, bias: Tensor | None, moments: nn.Module
    ) -> None:
        super().__init__()
        self.body = body
        self.moments = moments
        self.register_buffer("weight", weight.detach().clone())
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    def moments_of(self, x: Inputs) -> Moments:
        features = widened(_features(self.body(x), natural=True))
        return self.moments.forward(features, linear(features, self.weight, self.bias))


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether calling ``module`` runs the ``forward`` of ``kind`` and nothing else."""
    return getattr(module.forward, "__func__", None) is kind.forward and has_only_casts(module)


def _sole_linear(network: Network) -> nn.Linear | None:
    """Return the plain Linear whose weights are the posterior's, if no other layer has them."""
    layer = network.module.get_submodule(network.names[0].rpartition(".")[0])
    covered = [id(weight) for weight in network.weights]
    uses = [id(weight) for _, weight in network.module.named_parameters(remove_duplicate=False)]
    if (
        isinstance(layer, nn.Linear)
        and _is_plain(layer, nn.Linear)
        and network.columns is None
        and covered == [id(weight) for weight in (layer.weight, layer.bias) if weight is not None]
        and all(uses.count(weight) == 1 for weight in covered)
        and layer.weight.dtype == network.dtype
        and layer.out_features % 2 == 0
    ):
        return layer
    return None


def _replace(module: nn.Module, stand_in: type[nn.Module]) -> None:
    """Turn ``module`` into ``stand_in`` in place, so that every reference to it follows."""
    for name, _ in [*module.named_children(), *module.named_parameters(recurse=False)]:
        delattr(module, name)
    module._forward_pre_hooks.clear()
    module.__class__ = stand_in


def _runs_without_state(frozen: ClosedFormModule, example: Inputs) -> bool:
    """Return whether the wrapper gets through the model, which stores no tensor on the way."""
    trial = replicate(frozen)
    before = tensors_of(trial)
    try:
        trial(example)
    except Exception:  # The model's own code has met the wrapper, and may raise anything.
        return False
    return {id(tensor) for tensor in tensors_of(trial)} <= {id(tensor) for tensor in before}


def freeze_closed_form(
    network: Network, posterior: Posterior, example: Inputs | None
) -> ClosedFormModule | None:
    """Return the frozen module, or None if the model does not have this form."""
    if (layer := _sole_linear(network)) is None:
        return None
    body = replicate(network.module, _own_copy)
    converters = [module for module in body.modules() if isinstance(module, ToNatural)]
    head = None if network.sole_head is None else body.get_submodule(network.sole_head)

    def variance() -> nn.Module:
        compact = head_variance(posterior, layer.weight, layer.bias)
        return WideHeadVariance(network, posterior) if compact is None else deepcopy(compact)

    moments: nn.Module
    if isinstance(head, NaturalHeteroscedasticHead) and _is_plain(head, NaturalHeteroscedasticHead):
        moments = HeadMoments(Link(head.link_fn, head.min_precision), variance())
        _replace(head, HeadStandIn)
    elif head is None and len(converters) == 1 and _is_plain(converters[0], ToNatural):
        moments = SpreadMoments(converters[0].spread, variance(), layer.weight)
        _replace(body.get_submodule(network.names[0].rpartition(".")[0]), LinearStandIn)
        _replace(converters[0], ToNaturalStandIn)
    else:
        return None
    frozen = ClosedFormModule(body, layer.weight, layer.bias, moments)
    return frozen if example is None or _runs_without_state(frozen, example) else None


def _own_copy(tensor: Tensor) -> Tensor:
    data = tensor.detach().clone()
    return nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data
