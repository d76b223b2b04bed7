"""Linear layers and convolutions: recognizing them, and recording their calls in one pass."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._math.layout import NATURAL, Layout
from .calling import call
from .copies import replicate
from .inputs import Inputs, detached

_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def feature_axis(layer: nn.Module) -> int | None:
    """Return the axis of the features: -1 for a linear layer, 1 for a convolution, else None."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        return 1
    # torch_geometric has a Linear of its own, which is recognized by the shape of its weight.
    sizes = getattr(layer, "out_channels", None), getattr(layer, "in_channels", None)
    like_linear = getattr(layer._parameters.get("weight"), "shape", None) == sizes
    if isinstance(layer, nn.Linear) or (like_linear and not layer._modules):
        return -1
    return None


def has_patches(layer: nn.Module) -> bool:
    """Return whether a layer is linear, or a convolution that is neither grouped nor transposed.

    At each pixel or time step, the output of such a layer is its weight matrix times one vector:
    the input, or for a convolution its unfolded patch (im2col).
    """
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1
    return feature_axis(layer) == -1


def patches(layer: Any, values: Tensor) -> Tensor:
    """Return the vector that the weight multiplies at each position of the layer's output.

    For a linear layer that is the input ``values``. For a convolution it is the unfolded patch of
    the input (im2col), which lies along the channel axis. A position is one row of a linear layer's
    output, or one pixel or time step of a convolution's.
    """
    if feature_axis(layer) == -1:
        return values
    if {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding):
        return values
    shape = layer.weight.shape[1:]
    padding = layer.padding
    if layer.padding_mode != "zeros":
        values = pad(values, layer._reversed_padding_repeated_twice, layer.padding_mode)
        padding = 0

    # A depthwise convolution with one-hot kernels copies each entry of a patch to a channel.
    eye = torch.eye(shape[1:].numel(), dtype=values.dtype, device=values.device)
    kernel = eye.repeat(shape[0], 1).reshape(-1, 1, *shape[1:])
    convolve = _CONVOLUTIONS[len(shape) - 1]
    return convolve(values, kernel, None, layer.stride, padding, layer.dilation, shape[0])


def leaves_behind(output: Tensor) -> set[int]:
    """Return the ``id`` of each leaf tensor that ``output`` was computed from."""
    seen = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Call(NamedTuple):
    """One call of the ``layer`` called ``name``, with its ``input`` and its ``output``."""

    name: str
    layer: nn.Module
    input: Tensor
    output: Tensor

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight".lstrip(".")

    def by_position(self, values: Tensor) -> Tensor:
        """Move the feature axis to the end, in ``values`` laid out like the input or the output."""
        return values.movedim(feature_axis(self.layer) or -1, -1)


class LayerTrace(NamedTuple):
    """A forward pass: the raw ``output``, and the ``calls`` of linear layers and embeddings.

    The calls include convolutions, and are in order. The autograd graph is cut at each call's
    output, so from the model's output it leads back to the last layers alone.
    """

    output: object
    calls: list[Call]

    def last(self, layout: Layout) -> list[Call]:
        """Return the recorded calls of the model's last linear layers or convolutions.

        They are those that reach the model's output through no other such layer.
        """
        calls = [entry for entry in self.calls if feature_axis(entry.layer) is not None]
        if layout.is_gradient:  # Every layer reaches such an output.
            return calls[-1:]
        with torch.enable_grad():
            reached = leaves_behind(layout.read(self.output))
        return [entry for entry in calls if id(entry.output) in reached]


def trace_layers(module: nn.Module, x: Inputs, layout: Layout = NATURAL) -> LayerTrace:
    """Run a copy of the module on ``x``, and record the calls of linear layers and embeddings."""
    copy = replicate(module)
    calls = []
    names = {
        layer: name
        for name, layer in copy.named_modules()
        if feature_axis(layer) is not None or isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    }

    def cut(layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            return output
        if not layout.is_gradient:  # Otherwise the model differentiates through this layer.
            output = output.detach().requires_grad_()
        first_argument = (*args, *kwargs.values())[0]
        calls.append(Call(names[layer], layer, first_argument, output))
        return output.clone()

    # A hook that stayed would form a cycle with `calls`, and keep all the activations alive.
    with ExitStack() as hooks, torch.enable_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(cut, with_kwargs=True))
        return LayerTrace(call(copy, detached(x), layout=layout), calls)
