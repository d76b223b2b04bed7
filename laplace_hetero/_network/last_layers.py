"""Where a model ends: the Linear and convolutional layers that reach its output directly."""

import torch
from torch import Tensor, nn

from .calling import run
from .copies import differentiable_copy, replicate
from .inputs import Inputs, detached

_WEIGHT_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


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


def _weight_layers(module: nn.Module) -> dict[nn.Module, str]:
    return {part: name for name, part in module.named_modules() if isinstance(part, _WEIGHT_LAYERS)}


def leaves_behind(output: Tensor) -> set[int]:
    """Return the ``id`` of each leaf tensor that ``output`` was computed from."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def find_last_layers(module: nn.Module, x: Inputs) -> list[str]:
    """Return the layers that reach the output for these rows through no other such layer."""
    copy = replicate(module)
    names = _weight_layers(copy)
    cuts: list[tuple[str, Tensor]] = []

    def cut(layer: nn.Module, args: object, output: Tensor) -> Tensor:
        cuts.append((names[layer], output.detach().requires_grad_()))
        return cuts[-1][1].clone()

    for layer in names:
        layer.register_forward_hook(cut)
    with torch.enable_grad():
        reached = leaves_behind(run(copy, detached(x)))
    if not (found := [name for name, leaf in cuts if id(leaf) in reached]):
        raise ValueError(
            "No Linear or convolution reaches the model's output differentiably. Name the head "
            "with `last_layer_name`, and check that `forward` does not detach its result."
        )
    return found


def unused_parameters(module: nn.Module, x: Inputs) -> list[str]:
    """Return the layers' parameters that these rows do not use, though other rows might."""
    names = parameters_under(module, list(_weight_layers(module).values()))
    copy, leaves = differentiable_copy(module, names)
    with torch.enable_grad():
        reached = leaves_behind(run(copy, x))
    return [name for name, leaf in zip(names, leaves) if id(leaf) not in reached]


def check_last_layers(module: nn.Module, x: Inputs, covered: list[str]) -> None:
    """Raise if these rows end in a layer whose parameters are not ``covered``."""
    for layer in find_last_layers(module, x):
        if not {*parameters_under(module, [layer])} <= {*covered}:
            known = sorted({name.rpartition(".")[0] for name in covered} | {layer})
            raise ValueError(
                f"Some rows end in the layer {layer!r}, which the first batch did not use, so the "
                f"posterior does not cover it. Name every head: `last_layer_name={known}`."
            )
