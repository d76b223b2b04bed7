"""Finding a model's last layers, which ``subset_of_weights="last_layer"`` covers.

They are every Linear or convolution that reaches the output through no other one, frozen or not. A
model with two heads has two. They are found by running a few rows, so later rows that end in
another head raise an error, which asks for ``last_layer_name``.
"""

import torch
from torch import nn

from .._math.layout import Layout
from .calling import run
from .copies import differentiable_copy
from .inputs import Inputs
from .layers import LayerTrace, feature_axis, leaves_behind, trace_layers


def parameters_under(module: nn.Module, layers: list[str]) -> list[str]:
    """Return the names of the parameters inside the named modules, in the model's order."""
    known = dict(module.named_modules(remove_duplicate=False))
    for layer in layers:
        if layer not in known or next(known[layer].parameters(), None) is None:
            owners = [name for name, part in known.items() if list(part.parameters(recurse=False))]
            raise ValueError(
                f"`last_layer_name` {layer!r} names no module with parameters. The model ends "
                f"with {owners[-4:]}."
            )
    inside = {id(weight) for layer in layers for weight in known[layer].parameters()}
    return [name for name, weight in module.named_parameters() if id(weight) in inside]


def last_layers(module: nn.Module, seen: LayerTrace, layout: Layout) -> list[str]:
    """Return the names of the last layers in the forward pass ``seen``, or raise if it has none."""
    calls = seen.last(layout)
    if not calls:
        raise ValueError(
            "No Linear or convolution reaches the model's output differentiably. Name the head "
            "with `last_layer_name`, and check that `forward` does not detach its result."
        )

    def including_bias(name: str) -> str:
        """Return a layer's ``name``, or its enclosing graph convolution's if that has the bias."""
        owner = name.rpartition(".")[0]
        parent = module.get_submodule(owner)
        if hasattr(parent, "propagate") and "bias" in parent._parameters:
            return owner
        return name

    return [including_bias(call.name) for call in calls]


def unused_parameters(module: nn.Module, x: Inputs, layout: Layout) -> list[str]:
    """Return the parameters of linear layers that the rows ``x`` do not use, but others might."""
    layers = [name for name, part in module.named_modules() if feature_axis(part) is not None]
    names = parameters_under(module, layers)
    copy, leaves = differentiable_copy(module, names)
    with torch.enable_grad():
        reached = leaves_behind(run(copy, x, layout=layout))
    return [name for name, leaf in zip(names, leaves) if id(leaf) not in reached]


def check_last_layers(module: nn.Module, x: Inputs, layout: Layout, covered: list[str]) -> None:
    """Raise if, on the input ``x``, the model's output comes from a last layer with no posterior.

    ``covered`` names the parameters that the posterior is over. A model with several heads may send
    some rows through a head that the first batch did not use.
    """
    for layer in last_layers(module, trace_layers(module, x, layout), layout):
        if not {*parameters_under(module, [layer])} <= {*covered}:
            known = sorted({name.rpartition(".")[0] for name in covered} | {layer})
            raise ValueError(
                f"Some rows end in the layer {layer!r}, which the first batch did not use, so the "
                f"posterior does not cover it. Name every head: `last_layer_name={known}`."
            )
