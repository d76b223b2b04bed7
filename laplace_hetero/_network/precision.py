"""Models in half precision: running them as they are, or with some or all layers in float32.

Pickled models refer to the hooks ``widen_arguments`` and ``cast_to_weight`` by their import paths,
so those must not change. Pickles up to version 3 of this package's format import
``widen_arguments`` from ``copies.py``.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._math.natural import HALF_PRECISION, widened
from .inputs import map_inputs

# Marks a snapshot in which all half precision has become float32.
WAS_WIDENED = "_was_widened"
# The `forward` methods of torch's linear layers, which take only inputs of their weight's dtype.
LINEAR_FORWARDS = nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward


def half_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of a module's weights or buffers in half precision, if it has any."""
    dtypes = (tensor.dtype for tensor in chain(module.parameters(), module.buffers()))
    return next((dtype for dtype in dtypes if dtype in HALF_PRECISION), None)


def widen_arguments(module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """A forward pre-hook that casts half-precision inputs to float32, for a layer in float32."""
    return tuple(map_inputs(widened, args))


def cast_to_weight(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward pre-hook that casts a layer's inputs to the dtype of its weight."""
    return tuple(value.to(layer.weight.dtype) for value in args)


def has_only_casts(layer: nn.Module) -> bool:
    """Return whether a layer has no forward hooks or pre-hooks but this package's dtype casts."""
    casts = widen_arguments, cast_to_weight
    return not layer._forward_hooks and all(h in casts for h in layer._forward_pre_hooks.values())


def accept_any_precision(copy: nn.Module) -> None:
    """Let the layers of a private copy in half precision take inputs of any precision."""
    for layer in copy.modules():
        is_strict = type(layer).forward in LINEAR_FORWARDS and "weight" in layer._parameters
        if is_strict and cast_to_weight not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(cast_to_weight)


def widen_layers(layers: Iterable[nn.Module]) -> None:
    """Turn the weights and the inputs of some layers of a private copy into float32."""
    for layer in layers:
        weights = [w for w in layer.parameters(recurse=False) if w.dtype in HALF_PRECISION]
        for tensor in (*weights, *layer.buffers(recurse=False)):
            tensor.data = widened(tensor.data)
        if weights:
            layer.register_forward_pre_hook(widen_arguments)


class NoHalfPrecision(TorchFunctionMode):
    """A mode that widens every half-precision result to float32.

    A model whose weights were widened may still cast to half precision in its ``forward``.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return widened(func(*args, **(kwargs or {})))
