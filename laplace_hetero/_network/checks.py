"""What the first batch shows of a model: how it takes its inputs, and whether it is repeatable."""

from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from inspect import signature
from itertools import chain, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._math.layout import NATURAL, Layout
from .batches import Batch, BatchFormat, Loader
from .calling import KeptGraphs, accept_mappings, call, run
from .copies import replicate
from .graphs import FILLED, edge_values, named_arguments
from .inputs import (
    Inputs,
    WithKeywords,
    detached,
    is_record,
    map_inputs,
    splits_by_row,
    take,
    tensors,
    to_device,
)
from .kept_batches import forget_batches
from .precision import half_dtype

ROW_REMEDY = (
    "Each row's output must depend on that row alone, and be repeatable in evaluation mode. Look "
    "for statistics over the batch, attention without `batch_first=True`, `F.dropout` without "
    "`training=self.training`, and state or activations that are kept between calls."
)
_REPEATS_IF_RANDOM = 16


class Opened(NamedTuple):
    """A loader's parsed ``batches``, their format ``form``, and a ``few`` rows of input.

    ``is_gradient`` says whether the model calls ``torch.autograd.grad``.
    """

    batches: Iterator[tuple[int, Batch]]
    form: BatchFormat
    few: Inputs
    is_gradient: bool


def open_loader(
    module: nn.Module, loader: Loader, form: BatchFormat, output_key: str | None = None
) -> Opened | None:
    """Start to read a loader for a snapshot, or return None if it has no rows."""
    parsed = form.parsed(loader)
    moved = partial(to_device, device=next(module.parameters()).device, weights=half_dtype(module))
    if (first := next(form._replace(whole=True).trimmed(parsed), None)) is None:
        return None
    x, y, _ = first[1]
    accept_mappings(module, form, moved(form.few_rows(x)))
    trial = replicate(module)
    mode = KeptGraphs()
    picked = Layout(key=output_key).picked

    def output_rows(rows: Inputs) -> int | None:
        # Some of a graph's rows may fail anywhere in the model's own code.
        with suppress(Exception), mode:
            output = call(trial, moved(detached(rows)))
            return tensors(picked(output))[0].shape[0]
        if mode.used:
            with suppress(Exception):
                output = call(trial, moved(detached(rows)), None, Layout(is_gradient=True))
                return tensors(picked(output))[0].shape[0]
        return None

    rows = form.rows(x)
    some = 3 if form.rows(x) == 2 else 2
    sliced = form.slices(x) and y.shape[:1] == (rows,)
    if not (sliced and output_rows(take(x, rows, [rows - 1] * some)) == some):
        form = form._replace(whole=y.shape[:1] == (output_rows(x),))
    ((_, batch),) = form.trimmed([first])
    few = moved(form.few_rows(batch.x))
    layout = Layout(is_gradient=mode.used)
    forget_batches(module, few, layout)
    if is_record(few) and (given := named_arguments(module, few)) is not None:
        _check_edge_values(replicate(module), few, given, layout)
        vars(module)[FILLED] = [name for name in given if "edge" in name or "weight" in name]
    return Opened(chain([first], parsed), form, few, mode.used)


def _check_edge_values(module: nn.Module, x: Inputs, given: Container[str], layout: Layout) -> None:
    """Raise if the graph has edge values that an unfilled argument of the model could be for."""
    unfilled = [name for name in signature(module.forward).parameters if name not in given]
    arguments = [name for name in unfilled if "edge" in name or "weight" in name]
    for argument, (name, values) in product(arguments, edge_values(x).items()):
        matters = False
        with suppress(Exception):  # The model may not take these values there.
            flat = map_inputs(lambda own: own.squeeze(-1), values)
            inputs = x, WithKeywords(x, {argument: flat})
            plain, filled = (tensors(call(module, own, layout=layout)) for own in inputs)
            matters = not all(torch.allclose(*pair, 1e-4, 1e-6) for pair in zip(plain, filled))
        if matters:
            raise ValueError(
                f"The model takes `{argument}`, and the graph has `{name}`, which training may "
                f"have passed as that. If it did, store it as `graph.{argument}`. If not, delete "
                "it, or wrap the model in a module whose `forward` takes the whole batch."
            )


def _resized(value: object, old: int, new: int, only_axis: int | None) -> object:
    """Cut or repeat a tensor along the axes of the ``old`` size, other than the rows'."""
    if not isinstance(value, Tensor):
        return value
    index = torch.arange(new, device=value.device) % old
    for axis in range(1, value.ndim):
        if value.shape[axis] == old and only_axis in (None, axis):
            value = value.index_select(axis, index)
    return value


def takes_one_size(module: nn.Module, x: Inputs, layout: Layout) -> bool:
    """Return whether the model fails on inputs that are longer or shorter along any axis.

    Axes of one size may have to change together, as a mask's do, or may match only by chance.
    """
    axes = {(axis, size) for own in tensors(x) for axis, size in enumerate(own.shape) if axis}
    trials = axes | {(None, size) for _, size in axes}
    for (axis, size), factor in product(trials, (2, 0.5)):
        if size < 2:
            continue
        resize = partial(_resized, old=size, new=int(factor * size), only_axis=axis)
        # Another size may fail anywhere in the model's own code.
        with suppress(Exception):
            run(replicate(module), map_inputs(resize, x), layout=layout)
            return False
    return True


def check_rows_first(output: Tensor, rows: int) -> None:
    """Raise unless the output has the input's rows on axis 0."""
    if output.ndim < 2 or len(output) != rows:
        raise ValueError(
            f"The model turned {rows} rows into an output of shape {tuple(output.shape)}. Keep "
            "the rows on axis 0 of both its input and its output."
        )


def tolerance(used: list[Tensor]) -> float:
    """Return the relative error that rounding may leave in a network of these tensors.

    A GPU may multiply float32 with 10 bits, as it does by default in convolutions, or with 7.
    """
    eps = max(torch.finfo(tensor.dtype).eps for tensor in used)
    coarse = used[0].device.type != "cpu" and any(t.dtype == torch.float32 for t in used)
    return max(eps ** (1 / 3), 4 * torch.finfo(torch.bfloat16).eps * coarse)


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Compare each output on its own scale, since the two natural parameters differ in units."""
    if first.shape != second.shape:
        return True
    first, second = (part.double().flatten(0, -2) for part in (first, second))
    return bool(((first - second).norm(dim=0) > tolerance * first.norm(dim=0)).any())


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def check_model(
    module: nn.Module, x: Inputs, batches: BatchFormat, layout: Layout = NATURAL
) -> None:
    """Raise unless each row's output is a function of that row and the snapshot's own weights."""
    module, device = replicate(module), next(module.parameters()).device
    state = _random_state(device)
    with torch.enable_grad():
        output = run(module, x, layout=layout)
    if output.requires_grad and not layout.is_gradient:
        raise ValueError(
            "The model reaches weights through a global or an outside object, so they cannot be "
            "tracked. Register every layer as a submodule and call it as `self.layer(...)`."
        )
    rows = batches.rows(x)
    if batches.slices(x):
        check_rows_first(output, rows)
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, *weights))
    repeats = 0 if torch.equal(state, _random_state(device)) else _REPEATS_IF_RANDOM
    random = any(_differ(output, run(module, x, layout=layout), 10 * eps) for _ in range(repeats))
    if rows > 1 and splits_by_row(x, rows):
        chosen = [rows - 1, rows - 2]
        x = take(x, rows, chosen)
        output = output[chosen]
    if random or _differ(output, run(module, x, layout=layout), tolerance([output, *weights])):
        raise ValueError(f"The same rows gave other outputs in another batch. {ROW_REMEDY}")
