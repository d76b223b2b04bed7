"""The layers that multiply features by a weight, and what went through them in one pass."""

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
    """Return the axis of the features of a linear layer or a convolution; None for other layers."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        return 1
    # torch_geometric has a Linear of its own, which is known by its weight.
    sizes = getattr(layer, "out_channels", None), getattr(layer, "in_channels", None)
    like_linear = getattr(layer._parameters.get("weight"), "shape", None) == sizes
    return -1 if isinstance(layer, nn.Linear) or (like_linear and not layer._modules) else None


def has_patches(layer: nn.Module) -> bool:
    """Return whether each of the layer's outputs is its weight times one vector of ``patches``."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1
    return feature_axis(layer) == -1


def patches(layer: Any, values: Tensor) -> Tensor:
    """Return the vectors that the weight multiplies, laid out like the layer's output."""
    if feature_axis(layer) == -1 or (
        {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding)
    ):
        return values
    shape = layer.weight.shape[1:]
    padding = layer.padding
    if layer.padding_mode != "zeros":
        values = pad(values, layer._reversed_padding_repeated_twice, layer.padding_mode)
        padding = 0
    eye = torch.eye(shape[1:].numel(), dtype=values.dtype, device=values.device)
    kernel = eye.repeat(shape[0], 1).reshape(-1, 1, *shape[1:])
    convolve = _CONVOLUTIONS[len(shape) - 1]
    return convolve(values, kernel, None, layer.stride, padding, layer.dilation, shape[0])


def leaves_behind(output: Tensor) -> set[int]:
    """Return the ``id`` of each leaf tensor that ``output`` was computed from."""
    seen = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class Call(NamedTuple):
    """One call of the layer ``name``."""

    name: str
    layer: nn.Module
    input: Tensor
    output: Tensor

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight".lstrip(".")

    def by_position(self, values: Tensor) -> Tensor:
        """Return values that are laid out like the input or the output, with the features last."""
        return values.movedim(feature_axis(self.layer) or -1, -1)


class Survey(NamedTuple):
    """A model's own ``output``, and the ``calls`` of its linear layers and embeddings, in order.

    The graph is cut behind each call, so it leads from the output to the last layers alone.
    """

    output: object
    calls: list[Call]

    def last(self, layout: Layout) -> list[Call]:
        """Return the calls that reach the output through no other call."""
        calls = [own for own in self.calls if feature_axis(own.layer) is not None]
        if layout.is_gradient:  # Every layer reaches such an output.
            return calls[-1:]
        with torch.enable_grad():
            reached = leaves_behind(layout.read(self.output))
        return [own for own in calls if id(own.output) in reached]


def survey(module: nn.Module, x: Inputs, layout: Layout = NATURAL) -> Survey:
    """Run a copy of the module, and report on its layers."""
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
        leaf = output if layout.is_gradient else output.detach().requires_grad_()
        calls.append(Call(names[layer], layer, (*args, *kwargs.values())[0], leaf))
        return leaf.clone()

    for layer in names:
        layer.register_forward_hook(cut, with_kwargs=True)
    with torch.enable_grad():
        return Survey(call(copy, detached(x), layout=layout), calls)
