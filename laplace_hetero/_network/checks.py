"""Trial runs on the first batch: how a model takes its inputs, and whether it is repeatable."""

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
from .calling import DifferentiableGradients, accept_mappings, call, run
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
# How often a model that draws random numbers is run again, to see whether they change its output.
_REPEATS_IF_RANDOM = 16


class ExaminedLoader(NamedTuple):
    """A loader whose first batch has been examined.

    ``batches`` yields all the numbered batches, the first included. ``form`` reads them, and knows
    whether inputs may be sliced. ``few`` has a few rows of input, on the model's device.
    ``is_gradient`` says whether the model calls ``torch.autograd.grad``.
    """

    batches: Iterator[tuple[int, Batch]]
    form: BatchFormat
    few: Inputs
    is_gradient: bool


def open_loader(
    module: nn.Module, loader: Loader, form: BatchFormat, output_key: str | None = None
) -> ExaminedLoader | None:
    """Examine a loader's first batch, to find out how the model must be called.

    ``module`` is a private copy of the model, and is adapted in place, for example to take a
    mapping as keyword arguments. If it fails on a subset of the batch's rows, or returns another
    number of rows, its inputs are marked as never to be sliced. That is the case for one graph
    whose nodes are chosen by a mask. Return the batches with these findings, or None if the loader
    has no rows.
    """
    parsed = form.parsed(loader)
    moved = partial(to_device, device=next(module.parameters()).device, weights=half_dtype(module))
    first = next(form._replace(whole=True).trimmed(parsed), None)
    if first is None:
        return None
    x, y, _ = first[1]
    accept_mappings(module, form, moved(form.few_rows(x)))
    trial = replicate(module)
    mode = DifferentiableGradients()
    picked = Layout(key=output_key).picked

    def output_rows(rows: Inputs) -> int | None:
        """Return the number of rows that the model gives for an input, or None if it fails."""
        with suppress(Exception), mode:
            output = call(trial, moved(detached(rows)))
            return tensors(picked(output))[0].shape[0]
        if mode.used:  # The model may need inputs that require a gradient.
            with suppress(Exception):
                output = call(trial, moved(detached(rows)), None, Layout(is_gradient=True))
                return tensors(picked(output))[0].shape[0]
        return None

    # Try the last row, repeated to another size than the batch's.
    rows = form.rows(x)
    trial_size = 3 if rows == 2 else 2
    may_slice = form.slices(x) and y.shape[:1] == (rows,)
    if not (may_slice and output_rows(take(x, rows, [rows - 1] * trial_size)) == trial_size):
        form = form._replace(whole=y.shape[:1] == (output_rows(x),))

    ((_, batch),) = form.trimmed([first])
    few = moved(form.few_rows(batch.x))
    layout = Layout(is_gradient=mode.used)
    forget_batches(module, few, layout)
    if is_record(few):
        given = named_arguments(module, few)
        if given is not None:
            _check_edge_values(replicate(module), few, given, layout)
            vars(module)[FILLED] = [name for name in given if "edge" in name or "weight" in name]
    return ExaminedLoader(chain([first], parsed), form, few, mode.used)


def _check_edge_values(module: nn.Module, x: Inputs, given: Container[str], layout: Layout) -> None:
    """Raise if the graph ``x`` seems to store an edge argument of ``forward`` under another name.

    Arguments are filled from the graph's attributes of the same name, and ``given`` lists those
    found. Each of the graph's per-edge tensors is tried in each remaining argument with "edge" or
    "weight" in its name. If that changes the output, training may have passed the tensor there.
    """
    unfilled = [name for name in signature(module.forward).parameters if name not in given]
    arguments = [name for name in unfilled if "edge" in name or "weight" in name]
    for argument, (name, values) in product(arguments, edge_values(x).items()):
        matters = False
        with suppress(Exception):  # The model may not take these values there.
            flat = map_inputs(lambda tensor: tensor.squeeze(-1), values)
            plain = tensors(call(module, x, layout=layout))
            filled = tensors(call(module, WithKeywords(x, {argument: flat}), layout=layout))
            matters = not all(torch.allclose(*pair, 1e-4, 1e-6) for pair in zip(plain, filled))
        if matters:
            raise ValueError(
                f"The model takes `{argument}`, and the graph has `{name}`, which training may "
                f"have passed as that. If it did, store it as `graph.{argument}`. If not, delete "
                "it, or wrap the model in a module whose `forward` takes the whole batch."
            )


def _resized(value: object, old: int, new: int, only_axis: int | None) -> object:
    """Cut or tile a tensor's axes of size ``old`` to size ``new``, or ``only_axis`` among them.

    Axis 0, which has the rows, is left as it is.
    """
    if not isinstance(value, Tensor):
        return value
    index = torch.arange(new, device=value.device) % old
    for axis in range(1, value.ndim):
        if value.shape[axis] == old and only_axis in (None, axis):
            value = value.index_select(axis, index)
    return value


def takes_one_size(module: nn.Module, x: Inputs, layout: Layout) -> bool:
    """Return whether the model takes inputs of one size only, such as one sequence length.

    That is assumed if it fails on ``x`` whenever an axis after the rows is doubled or halved. Axes
    of equal size may have to change together, as a sequence's and its mask's do, or may be equal
    only by accident. So they are tried both together and one by one.
    """
    axes = {(axis, size) for part in tensors(x) for axis, size in enumerate(part.shape) if axis}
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
    """Return the relative error that rounding may leave in a computation with the tensors ``used``.

    A GPU may multiply float32 with a mantissa of 10 bits (TF32, the default in convolutions) or of
    7 (bfloat16), so there the tolerance is wider.
    """
    eps = max(torch.finfo(tensor.dtype).eps for tensor in used)
    coarse = used[0].device.type != "cpu" and any(t.dtype == torch.float32 for t in used)
    return max(eps ** (1 / 3), 4 * torch.finfo(torch.bfloat16).eps * coarse)


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Return whether two outputs differ in shape, or by more than a relative ``tolerance``.

    Each column is compared on its own scale, since the two natural parameters differ in units.
    """
    if first.shape != second.shape:
        return True
    first = first.double().flatten(0, -2)
    second = second.double().flatten(0, -2)
    errors = (first - second).norm(dim=0)
    return bool((errors > tolerance * first.norm(dim=0)).any())


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.cuda.get_rng_state(device)
    return torch.get_rng_state()


def check_model(
    module: nn.Module, x: Inputs, batches: BatchFormat, layout: Layout = NATURAL
) -> None:
    """Raise unless each row's output depends only on that row and on the module's own weights.

    The rows ``x`` are run again, and two of them in a batch of their own. That catches random
    layers, and statistics over the batch unless their effect is tiny.
    """
    device = next(module.parameters()).device
    module = replicate(module)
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
    is_random = False
    if not torch.equal(state, _random_state(device)):
        repeats = (run(module, x, layout=layout) for _ in range(_REPEATS_IF_RANDOM))
        is_random = any(_differ(output, repeat, 10 * eps) for repeat in repeats)
    if rows > 1 and splits_by_row(x, rows):
        chosen = [rows - 1, rows - 2]
        x = take(x, rows, chosen)
        output = output[chosen]
    if is_random or _differ(output, run(module, x, layout=layout), tolerance([output, *weights])):
        raise ValueError(f"The same rows gave other outputs in another batch. {ROW_REMEDY}")
