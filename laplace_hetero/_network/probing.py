"""What a few rows reveal about a model: whether it is fit for Laplace, and where it ends."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .batches import BatchFormat, Inputs, is_by_row, map_inputs, take, tensors, to_device
from .copies import replicate
from .running import Runner

ROW_REMEDY = (
    "Each row's output must depend on that row alone, and be repeatable in evaluation mode. Look "
    "for statistics over the batch, attention without `batch_first=True`, `F.dropout` without "
    "`training=self.training`, and activations kept outside the model."
)
_WEIGHT_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_PROBE_ROWS = 4


def _lines_up(x: Inputs, rows: int) -> bool:
    return all(is_by_row(value, rows) or not value.ndim for value in tensors(x))


def few_rows(x: Inputs, batches: BatchFormat) -> Inputs:
    """Return two to four rows of ``x``, or all of it if its entries do not line up by row."""
    rows = batches.rows(x)
    if not _lines_up(x, rows):
        return x
    few = take(x, rows, [0, 0] if rows == 1 else slice(_PROBE_ROWS))
    return map_inputs(few, lambda value: value.detach() if isinstance(value, Tensor) else value)


def check_rows_first(output: Tensor, rows: int) -> None:
    if output.ndim < 2 or len(output) != rows:
        raise ValueError(
            f"The model turned {rows} rows into an output of shape {tuple(output.shape)}. Keep "
            "the rows on axis 0 of both its input and its output."
        )


def check_model(module: nn.Module, x: Inputs, batches: BatchFormat, run: Runner) -> None:
    """Raise unless each row's output is a function of that row and the snapshot's own weights."""
    with torch.enable_grad():
        output = run(replicate(module), x)
    if output.requires_grad:
        raise ValueError(
            "The model reaches weights through a global or an outside object, so they cannot be "
            "tracked. Register every layer as a submodule and call it as `self.layer(...)`."
        )
    check_rows_first(output, rows := batches.rows(x))
    if rows > 1 and _lines_up(x, rows):
        chosen = [rows - 1, rows - 2]
        x, output = take(x, rows, chosen), output[chosen]
    again = run(replicate(module), x)
    dtypes = output.dtype, *(w.dtype for w in module.parameters() if w.is_floating_point())
    eps = max(torch.finfo(kind).eps for kind in (*dtypes, *[run.dtype] * run.autocast))
    gap = (again.double() - output).norm() if again.shape == output.shape else math.inf
    if gap > eps ** (1 / 3) * output.double().norm():
        raise ValueError(f"The same rows gave other outputs in another batch. {ROW_REMEDY}")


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


def find_last_layers(module: nn.Module, x: Inputs, run: Runner) -> list[str]:
    """Return each Linear or convolution that reaches the output through no other one."""
    copy, cuts = replicate(module), []

    def cut(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        cuts.append((names[layer], output.detach().requires_grad_()))
        return cuts[-1][1].clone()

    names: dict[nn.Module, str] = {
        part: name for name, part in copy.named_modules() if isinstance(part, _WEIGHT_LAYERS)
    }
    for layer in names:
        layer.register_forward_hook(cut)
    with torch.enable_grad():
        total = run(copy, to_device(x, next(module.parameters()).device)).sum()
    if not total.requires_grad:
        raise ValueError(
            "No Linear or convolution reaches the model's output differentiably. Name the head "
            "with `last_layer_name`, and check that `forward` does not detach its result."
        )
    grads = torch.autograd.grad(total, [leaf for _, leaf in cuts], allow_unused=True)
    return [name for (name, _), grad in zip(cuts, grads) if grad is not None]
