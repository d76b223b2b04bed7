"""Exporting a model as a plain module, if the posterior is over its final Linear alone.

That Linear is inside a ``NaturalHeteroscedasticHead``, or it feeds ``ToNatural``; both give a
Gaussian's natural parameters. In a copy of the model, stand-ins replace these layers and pass on
the Linear's input in a ``CapturedInput``, which no torch operation accepts. So if that wrapper
comes out of the model, nothing else has used the layer's output. The predictive moments then follow
from the Linear's input in closed form.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._math.heads import Link, NaturalHeteroscedasticHead, ToNatural
from .._math.jacobian import Block, Jacobian
from .._math.natural import unwrap_logits, widened
from .._network.copies import frozen_clone, replicate
from .._network.network import Network
from .._network.precision import has_only_casts
from .._structures import Posterior
from .._structures.head_variance import HeadMoments, head_variance
from .frozen import USE_THE_FIT, FrozenModule, Inputs, Moments, tensors_of
from .variances import variance_module


class CapturedInput:
    """A wrapper around the last Linear's input ``values``, which travels in place of its output.

    No torch operation accepts it, so if it comes out of the model, nothing else has used the
    layer's output. ``natural`` says whether the original model would have natural parameters at
    this point.
    """

    def __init__(self, values: Tensor, natural: bool) -> None:
        self.values = values
        self.natural = natural


class HeadStandIn(nn.Module):
    """Replaces a ``NaturalHeteroscedasticHead``, so that the model returns that head's input.

    The input comes in a wrapper that no torch operation accepts, so any further use of it fails.
    """

    def forward(self, features: Tensor) -> CapturedInput:
        return CapturedInput(features, True)


class LinearStandIn(nn.Module):
    """Replaces a model's last Linear, so that the model returns that layer's input.

    The input comes in a wrapper that only the stand-in for the following ``ToNatural`` layer
    accepts, so any other use of it fails.
    """

    def forward(self, input: Tensor) -> CapturedInput:
        return CapturedInput(input, False)


class ToNaturalStandIn(nn.Module):
    """Replaces ``ToNatural``, the layer that turns a mean and a spread into natural parameters.

    It gets the last Linear's input in a wrapper, in place of that Linear's output. It passes that
    on, marked as having gone through the conversion.
    """

    def forward(self, output: object) -> CapturedInput:
        return CapturedInput(_unwrap(output, natural=False), True)


def _unwrap(output: object, natural: bool) -> Tensor:
    """Return the last Linear's input from the ``CapturedInput`` that replaces that layer's output.

    Raise if ``output`` is no such wrapper, or unless its flag equals ``natural``, which says
    whether the original model would have natural parameters at this point.
    """
    if not isinstance(output, CapturedInput):
        output = unwrap_logits(output)
    if not isinstance(output, CapturedInput) or output.natural != natural:
        raise ValueError(
            "On this input the model's output does not come straight from its last layer. Fit "
            f"again on such inputs before freezing, or {USE_THE_FIT}."
        )
    return output.values


class WideHeadVariance(nn.Module):
    """The posterior variance ``(..., K)`` of ``f1 - ratio * f2``, through the head's Jacobian.

    ``f1`` and ``f2`` are the two halves of the last Linear's output, and the linearized mean is
    proportional to this combination for a given ``ratio``. This module serves the posteriors for
    which ``head_variance`` cannot precompute a compact form.
    """

    def __init__(self, network: Network, posterior: Posterior) -> None:
        super().__init__()
        self.variance = variance_module(network, posterior)
        self.biased = len(network.weights) > 1

    def forward(self, features: Tensor, ratio: Tensor) -> Tensor:
        ratio = ratio.expand(*features.shape[:-1], -1)
        flat = ratio.reshape(-1, 1, ratio.shape[-1])
        grads = torch.stack([torch.ones_like(flat), -flat], -1)
        blocks = [Block(grads, features.reshape(-1, features.shape[-1]))]
        if self.biased:
            blocks.append(Block(grads))
        return self.variance(Jacobian(blocks, by_target=True)).reshape(ratio.shape)


class SpreadMoments(nn.Module):
    """Computes the predictive moments from a last Linear that outputs a mean and a noise level.

    The Linear's output ``f`` holds the mean and then the noise, whose form ``spread`` names, such
    as a log-variance. The results are the mean, the noise variance and the epistemic variance, each
    ``(..., K)``.
    """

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
    """Runs the model's own code up to its last Linear, and then predicts in closed form.

    ``body`` is the model, changed so that it returns that Linear's input, and ``weight`` and
    ``bias`` are the Linear's. ``moments`` maps the Linear's input and output to the mean, the noise
    variance and the epistemic variance.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, body: nn.Module, weight: Tensor, bias: Tensor | None, moments: nn.Module
    ) -> None:
        super().__init__()
        self.body = body
        self.moments = moments
        self.register_buffer("weight", weight.detach().clone())
        if bias is not None:
            bias = bias.detach().clone()
        self.register_buffer("bias", bias)

    def moments_of(self, x: Inputs) -> Moments:
        features = widened(_unwrap(self.body(x), natural=True))
        return self.moments.forward(features, linear(features, self.weight, self.bias))


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether calling ``module`` runs just the class ``kind``'s ``forward``, unhooked.

    This package's own dtype casts are the only hooks allowed.
    """
    return getattr(module.forward, "__func__", None) is kind.forward and has_only_casts(module)


def _sole_linear(network: Network) -> nn.Linear | None:
    """Return the Linear whose parameters are exactly those under the posterior, or None.

    It must have torch's own ``forward``, no tied weights, and an even number of outputs.
    """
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


def _turn_into(module: nn.Module, stand_in: type[nn.Module]) -> None:
    """Strip ``module`` of its parameters and children, and change its class to ``stand_in``.

    This happens in place, so that every reference to the module sees the change.
    """
    for name, _ in [*module.named_children(), *module.named_parameters(recurse=False)]:
        delattr(module, name)
    module._forward_pre_hooks.clear()
    module.__class__ = stand_in


def _runs_without_state(frozen: ClosedFormModule, example: Inputs) -> bool:
    """Return whether ``frozen`` runs on the example, and stores no new tensor on its modules."""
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
    """Return a plain module from inputs to predictive moments, for a last-layer posterior.

    Return None unless the posterior is over exactly one Linear, whose output goes straight into the
    model's natural parameters. The module is tried on the ``example`` input, if there is one.
    """
    layer = _sole_linear(network)
    if layer is None:
        return None
    body = replicate(network.module, frozen_clone)
    converters = [module for module in body.modules() if isinstance(module, ToNatural)]
    head = None
    if network.sole_head is not None:
        head = body.get_submodule(network.sole_head)

    def variance() -> nn.Module:
        compact = head_variance(posterior, layer.weight, layer.bias)
        if compact is None:
            return WideHeadVariance(network, posterior)
        return deepcopy(compact)

    moments: nn.Module
    if isinstance(head, NaturalHeteroscedasticHead) and _is_plain(head, NaturalHeteroscedasticHead):
        moments = HeadMoments(Link(head.link_fn, head.min_precision), variance())
        _turn_into(head, HeadStandIn)
    elif head is None and len(converters) == 1 and _is_plain(converters[0], ToNatural):
        moments = SpreadMoments(converters[0].spread, variance(), layer.weight)
        _turn_into(body.get_submodule(network.names[0].rpartition(".")[0]), LinearStandIn)
        _turn_into(converters[0], ToNaturalStandIn)
    else:
        return None

    frozen = ClosedFormModule(body, layer.weight, layer.bias, moments)
    if example is not None and not _runs_without_state(frozen, example):
        return None
    return frozen
