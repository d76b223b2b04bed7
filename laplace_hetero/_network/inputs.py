"""Walking, slicing and moving a model's input: a tensor, or nested containers of tensors.

The containers are mappings, lists, tuples and *records*, which are objects with attributes, such as
a batch of graphs. A tensor or a list is taken to be per row if it has the batch's length. So a
tensor that is the same for all the rows, such as a causal mask, belongs in a buffer of the model.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from copy import copy
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._math.natural import HALF_PRECISION
from .._math.subsample import subsample


class WithKeywords(NamedTuple):
    """An input together with keyword arguments for the model's ``forward``."""

    x: "Inputs"
    keywords: dict[str, object]


Inputs: TypeAlias = Any


def is_record(x: object) -> bool:
    """Return whether an input is an object with attributes, such as a batch of graphs."""
    if isinstance(x, Tensor | Mapping) or hasattr(x, "__array__"):
        return False
    if isinstance(x, Iterable):  # A loader, unless it is one of torch_geometric's graphs.
        return hasattr(x, "stores")
    return isinstance(x, SimpleNamespace) or is_dataclass(x) or hasattr(x, "y")


def map_inputs(change: Callable[[Any], object], x: Any, rows: int | None = None) -> Any:
    """Apply ``change`` to each leaf of an input, and keep the containers' types.

    If the batch size ``rows`` is given, a list or tuple that has one item per row, such as a list
    of sequence lengths or of ragged tensors, counts as one leaf.
    """
    if isinstance(x, Tensor):
        return change(x)

    def visit(leaf: Any) -> object:
        if is_record(leaf) and hasattr(leaf, "stores"):  # torch_geometric's.
            return copy(leaf).apply(change)
        if is_record(leaf) and hasattr(leaf, "__dict__"):
            record = copy(leaf)
            vars(record).update(map_inputs(change, vars(leaf), rows))
            return record
        if not isinstance(leaf, Mapping):
            return change(leaf)
        # torch's pytrees know only the standard mappings, and not a tokenizer's, say.
        changed = copy(leaf) if isinstance(leaf, MutableMapping) else {}
        changed.update(map_inputs(change, dict(leaf), rows))
        return changed

    if rows is None:
        return tree_map(visit, x)
    return tree_map(visit, x, is_leaf=lambda value: is_row_list(value, rows))


def leaves(x: Inputs, rows: int | None = None) -> list[object]:
    """Return the tensors and other values inside a nested input, in a fixed order.

    The order is that of ``map_inputs``. If the batch size ``rows`` is given, a list with one item
    per row counts as one value.
    """
    found: list[object] = []

    def note(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_inputs(note, x, rows)
    return found


def tensors(x: Inputs) -> list[Tensor]:
    """Return all the tensors of an input."""
    return [leaf for leaf in leaves(x) if isinstance(leaf, Tensor)]


def is_row_tensor(value: object, rows: int) -> bool:
    """Return whether a value is a tensor with one item per row."""
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def is_row_list(value: object, rows: int) -> bool:
    """Return whether a value is a list or tuple with one item per row.

    A list of tensors that each have the batch's length is taken for several inputs instead.
    """
    if not isinstance(value, list | tuple) or hasattr(value, "_fields") or len(value) != rows:
        return False
    return not all(is_row_tensor(item, rows) for item in value)


def splits_by_row(x: Inputs, rows: int) -> bool:
    """Return whether every tensor of the input is a scalar or has one item per row."""
    found = [leaf for leaf in leaves(x, rows) if isinstance(leaf, Tensor)]
    return all(is_row_tensor(leaf, rows) or not leaf.ndim for leaf in found)


def take(x: Inputs, rows: int, index: slice | list[int]) -> Inputs:
    """Return the rows ``index`` of an input that has ``rows`` rows. Other entries stay whole."""

    def pick(value: Any) -> object:
        if is_row_tensor(value, rows):
            return value[index]
        if is_row_list(value, rows):
            chosen = range(rows)[index] if isinstance(index, slice) else index
            return type(value)(value[row] for row in chosen)
        return value

    return map_inputs(pick, x, rows)


def to_device(x: Inputs, device: torch.device, weights: torch.dtype | None) -> Inputs:
    """Move an input to a device, and widen its half-precision tensors to float32.

    ``weights`` is the model's half-precision dtype, if it has one. Then no tensor is widened.
    """

    def move(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        widen = value.dtype in HALF_PRECISION and weights not in HALF_PRECISION
        dtype = torch.float32 if widen else value.dtype
        if (value.device, value.dtype) == (device, dtype) and not value.is_inference():
            return value
        # Autograd cannot record a tensor that was made under `inference_mode`.
        return value.to(device, dtype, copy=value.is_inference())

    return map_inputs(move, x)


def detached(x: Inputs) -> Inputs:
    """Return the input without its autograd graph."""
    return map_inputs(lambda value: value.detach() if isinstance(value, Tensor) else value, x)


def copied(x: Inputs) -> Inputs:
    """Return a clone of an input or a batch, which survives a loader that reuses its tensors."""
    return map_inputs(lambda value: value.clone() if isinstance(value, Tensor) else value, x)


def row_hashes(x: Inputs, rows: int) -> list[int]:
    """Return a 48-bit hash of each row, from at most 1,024 of its values in each tensor."""
    total = torch.zeros(rows, dtype=torch.long, device="cpu")
    for part in tensors(x):
        if is_row_tensor(part, rows) and not part.is_sparse:
            flat = part.detach().real.reshape(rows, -1)
            columns = subsample(torch.arange(flat.shape[1], device=flat.device), 1024)
            bits = flat[:, columns].float().contiguous().view(torch.int32).cpu()
            factors = torch.arange(1, bits.shape[1] + 1, device="cpu") ** 3 * 2654435761 | 1
            total = total * 1_000_003 + (bits * factors).sum(1)
    for _ in range(2):  # Mix the bits.
        total = (total ^ (total >> 29)) * 0x2545F4914F6CDD1D
    return (total >> 8 & (2**48 - 1)).tolist()
