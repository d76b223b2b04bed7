"""The forms a batch may take, and the errors for bad values in one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

Inputs = Tensor | Mapping[str, Any]
BAD_DATA_REMEDY = "Drop or impute those rows."
BAD_INPUT_REMEDY = f"{BAD_DATA_REMEDY} Pass an attention mask as booleans."
EMPTY_LOADER = (
    "The loader gave no rows. Check the data set and `drop_last`, and that a one-shot iterable "
    "was not used up before."
)


def map_inputs(x: Inputs, change: Callable[[Any], Any]) -> Any:
    """Apply ``change`` to a tensor, or to each entry of a mapping, whose type is kept."""
    if isinstance(x, Tensor):
        return change(x)
    changed = copy(x) if isinstance(x, MutableMapping) else dict(x)
    for key, value in x.items():
        changed[key] = map_inputs(value, change) if isinstance(value, Mapping) else change(value)
    return changed


def tensors(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, Mapping):
        for value in x.values():
            yield from tensors(value)


def to_device(x: Inputs, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        # Autograd cannot record a tensor that was made under `inference_mode`.
        return value.to(device, copy=value.is_inference())

    return map_inputs(x, move)


def is_by_row(value: Any, rows: int) -> bool:
    """Return whether a value is a tensor with one item per row."""
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def take(x: Inputs, rows: int, index: slice | list[int]) -> Any:
    """Index every entry that has one item per row, and pass the others whole."""

    def pick(value: Any) -> Any:
        if is_by_row(value, rows):
            return value[index]
        if isinstance(value, list) and len(value) == rows:
            return value[index] if isinstance(index, slice) else [value[i] for i in index]
        return value

    return map_inputs(x, pick)


def progress(items: Iterable[Any], show: bool, title: str) -> Iterable[Any]:
    return tqdm(items, desc=title) if show else items


def repeatable(loader: Iterable[Any]) -> Iterable[Any]:
    """Return the loader, or a list of its batches if one pass would use it up."""
    return list(loader) if isinstance(loader, Iterator) else loader


def _describe(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a mapping with the keys {list(batch)}"
    if isinstance(batch, tuple | list):
        kinds = ", ".join(type(item).__name__ for item in batch[:5])
        return f"a {type(batch).__name__} of {len(batch)} items ({kinds})"
    return f"a {type(batch).__name__}"


class BatchFormat(NamedTuple):
    """Reads batches. The keys are the host's ``dict_key_x`` and ``dict_key_y``."""

    key_x: str = "input_ids"
    key_y: str = "labels"

    def pair(self, batch: Any, index: int) -> tuple[Inputs, Tensor]:
        """Return the model's input and the targets."""
        match batch:
            case [Tensor() | Mapping() as x, Tensor() as y]:
                return x, y
            case Mapping() if isinstance(batch.get(self.key_y), Tensor):
                return batch, batch[self.key_y]
        raise ValueError(
            f"Batch {index} is {_describe(batch)}. A batch must be a pair `(x, y)` of tensors, or "
            f"a mapping that the model takes whole, with the targets under {self.key_y!r} (set "
            "`dict_key_y` for another key). Put any further inputs in the mapping."
        )

    def pairs(self, loader: Iterable[Any]) -> Iterator[tuple[int, Inputs, Tensor]]:
        """Yield the number, input and targets of each batch that has rows."""
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise ValueError("A Dataset gives rows, not batches. Wrap it in a DataLoader.")
        for index, batch in enumerate(loader):
            x, y = self.pair(batch, index)
            if y.numel() or self.rows(x):
                yield index, x, y

    def labelled(self, loader: Iterable[Any]) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield inputs and targets, and refuse NaN, inf and a loader without rows."""
        index = None
        for index, x, y in self.pairs(loader):
            check_finite(self.real_inputs(x), "inputs", index, BAD_INPUT_REMEDY)
            check_finite([y], "targets", index, BAD_DATA_REMEDY)
            yield x, y
        if index is None:
            raise ValueError(EMPTY_LOADER)

    def inputs(self, x: Any) -> Iterator[Inputs]:
        """Yield the model's inputs from one input or from a loader, with or without targets."""
        if isinstance(x, Tensor | Mapping):
            yield x
            return
        # A list of bare tensors is most likely one `(x, y)` batch, so it is not taken for a loader.
        bare = isinstance(x, tuple | list) and any(isinstance(item, Tensor) for item in x)
        if bare or not isinstance(x, Iterable) or hasattr(x, "__array__"):
            raise ValueError(
                f"`x` is {_describe(x)}. Pass the inputs alone, as a tensor or a mapping, or pass "
                "a DataLoader."
            )
        for index, batch in enumerate(x):
            match batch:
                case Tensor() | Mapping():
                    yield batch
                case [Tensor() | Mapping() as only]:
                    yield only
                case _:
                    yield self.pair(batch, index)[0]

    def rows(self, x: Inputs) -> int:
        """Return the batch size."""
        preferred = [] if isinstance(x, Tensor) else [x.get(self.key_y), x.get(self.key_x)]
        for value in (*preferred, *tensors(x)):
            if isinstance(value, Tensor) and value.ndim:
                return len(value)
        raise ValueError("The input holds no tensor with a batch axis. Put the rows on axis 0.")

    def real_inputs(self, x: Inputs) -> list[Tensor]:
        """Return the floating-point tensors of the input, without the targets."""
        if isinstance(x, Mapping):
            x = {key: value for key, value in x.items() if key != self.key_y}
        return [value for value in tensors(x) if value.is_floating_point()]


def check_finite(values: Iterable[Tensor], what: str, index: int, remedy: str) -> None:
    if not all(value.isfinite().all() for value in values):
        raise ValueError(f"The {what} of batch {index} hold NaN or inf. {remedy}")
