"""Batches: the forms that a loader may yield, read into one type and checked."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from tqdm.auto import tqdm

from .._math.natural import check_weight, match_targets, match_weight
from .inputs import Inputs, WithKeywords, detached, splits_by_row, take, tensors

T = TypeVar("T")
Loader = Iterable[object]
EMPTY_LOADER = (
    "The loader gave no rows. Check the data set, the weights and `drop_last`, and that a one-shot "
    "iterable was not used up before."
)
_PROBE_ROWS = 4


class Batch(NamedTuple):
    """Inputs, targets and their weights; accepted wherever a batch is.

    A ``Dataset`` may return one per row, and a ``DataLoader`` collates them.

    Attributes
    ----------
    x : Tensor or mapping
        The model's input, with the rows on axis 0.
    y : Tensor
        The targets, ``(N, ..., K)``. For one target the last axis may be left out.
    weight : Tensor, optional
        Non-negative or boolean, of shape ``(N,)`` or that of ``y``. It counts repeats: weight 2 is
        the row twice, and weight 0 is no row. A target of weight 0 may be NaN.
    """

    x: Inputs
    y: Tensor
    weight: Tensor | None = None


def labels_of(batch: Batch, rows: slice) -> tuple[Tensor, Tensor | None]:
    """Return the targets and the weights of some of a batch's rows."""
    if rows.stop is None:
        return batch.y, batch.weight
    return batch.y[rows], None if batch.weight is None else batch.weight[rows]


def _collate(rows: Sequence[Batch], *, collate_fn_map: dict | None = None) -> Batch:
    x, y, weight = zip(*rows)
    fields = (x, y) if all(value is None for value in weight) else (x, y, weight)
    return Batch(*(collate(field, collate_fn_map=collate_fn_map) for field in fields))


# torch's table for custom types. Without this entry, a `weight` of None could not be collated.
default_collate_fn_map[Batch] = _collate


def observed(y: Tensor, weight: Tensor | None, mean: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return targets and weights like ``mean``. A target of weight 0 becomes the mean itself."""
    y = match_targets(y, mean.shape).to(mean)
    if weight is None:
        return y, None
    weight = match_weight(weight, mean.shape).to(mean)
    return torch.where(weight > 0, y, mean.detach()), weight


def progress(items: Iterable[T], show: bool, title: str) -> Iterable[T]:
    """Return the items, behind a progress bar if ``show``."""
    return tqdm(items, desc=title) if show else items


def repeatable(loader: Iterable[T]) -> Iterable[T]:
    """Return the loader, or a list of its batches if one pass would use it up."""
    return list(loader) if isinstance(loader, Iterator) else loader


def check_finite(values: Iterable[Tensor], what: str, index: int, remedy: str) -> None:
    """Raise if any of batch ``index``'s ``values`` is NaN or infinite."""
    if not all(value.isfinite().all() for value in values):
        raise ValueError(f"The {what} of batch {index} hold NaN or inf. {remedy}")


def check_targets(y: Tensor, weight: Tensor | None, index: int) -> None:
    """Raise if a target that counts is NaN or infinite; ``weight`` has the shape of ``y``."""
    remedy = (
        "To leave out missing labels, give them weight 0: `Batch(x, y, weight=y.isfinite())`. "
        "A mapping holds its weights under `dict_key_weight`."
    )
    check_finite([y if weight is None else y[weight > 0]], "targets", index, remedy)


def _describe(batch: object) -> str:
    if isinstance(batch, Mapping):
        return f"a mapping with the keys {list(batch)}"
    if isinstance(batch, tuple | list):
        kinds = ", ".join(type(item).__name__ for item in batch[:5])
        return f"a {type(batch).__name__} of {len(batch)} items ({kinds})"
    return f"a {type(batch).__name__}"


class BatchFormat(NamedTuple):
    """Reads loaders. The keys are ``dict_key_x``, ``dict_key_y`` and ``dict_key_weight``."""

    key_x: str = "input_ids"
    key_y: str = "labels"
    key_weight: str | None = None

    def _parse(self, batch: object, index: int) -> Batch:
        match batch:
            case Batch(Tensor() | Mapping(), Tensor(), Tensor() | None):
                return batch
            case [Tensor() | Mapping() as x, Tensor() as y]:
                return Batch(x, y)
            case Mapping() if isinstance(batch.get(self.key_y), Tensor):
                if self.key_weight is None:
                    return Batch(batch, batch[self.key_y])
                if isinstance(batch.get(self.key_weight), Tensor):
                    return Batch(batch, batch[self.key_y], batch[self.key_weight])
                raise ValueError(
                    f"Batch {index} has no tensor under `dict_key_weight` = {self.key_weight!r}. "
                    f"It is {_describe(batch)}."
                )
        raise ValueError(
            f"Batch {index} is {_describe(batch)}. A batch must be a pair `(x, y)` of tensors, a "
            "`Batch(x, y, weight)` of tensors, or a mapping that the model takes whole, with the "
            f"targets under {self.key_y!r} (set `dict_key_y` for another key). Put any further "
            "inputs in a mapping."
        )

    def read(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        """Yield each batch that has rows, with its number.

        Weights come in the shape of the targets, and rows of weight 0 are left out.
        """
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise ValueError("A Dataset gives rows, not batches. Wrap it in a DataLoader.")
        for index, raw in enumerate(loader):
            x, y, weight = self._parse(raw, index)
            if (rows := self.rows(x)) != (len(y) if y.ndim else 1):
                raise ValueError(
                    f"Batch {index} has {rows} rows of inputs, but its targets have shape "
                    f"{tuple(y.shape)}. Put the rows on axis 0 of both."
                )
            if not rows:
                continue
            if weight is None:
                yield index, Batch(x, y)
                continue
            try:
                check_weight(weight)
                weight = weight.squeeze(-1) if weight.shape == (*y.shape, 1) else weight
                weight = match_weight(weight.detach().to(y.device), y.shape)
            except ValueError as error:
                raise ValueError(f"In batch {index}: {error}") from None
            kept = weight.reshape(rows, -1).any(1).nonzero().flatten().tolist()
            if 0 < len(kept) < rows and splits_by_row(x, rows):
                x, y, weight = take(x, rows, kept), y[kept], weight[kept]
            if kept:
                yield index, Batch(x, y, weight)

    def read_checked(self, loader: Loader) -> Iterator[Batch]:
        """Yield the batches as ``read`` does, and refuse NaN, inf and a loader without rows."""
        index = None
        for index, batch in self.read(loader):
            self.check_inputs(batch.x, index)
            check_targets(batch.y, batch.weight, index)
            yield batch
        if index is None:
            raise ValueError(EMPTY_LOADER)

    def read_inputs(self, x: object) -> Iterator[Inputs]:
        """Yield the model's inputs from one input or from a loader, with or without targets."""
        if isinstance(x, Tensor | Mapping | WithKeywords):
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
                    yield self._parse(batch, index).x

    def rows(self, x: Inputs) -> int:
        """Return the batch size."""
        if isinstance(x, Tensor) and x.ndim:
            return x.shape[0]
        if isinstance(x, WithKeywords):
            return self.rows(x.x)
        preferred = [] if isinstance(x, Tensor) else [x.get(self.key_y), x.get(self.key_x)]
        for value in (*preferred, *tensors(x)):
            if isinstance(value, Tensor) and value.ndim:
                return len(value)
        raise ValueError("The input holds no tensor with a batch axis. Put the rows on axis 0.")

    def few_rows(self, x: Inputs) -> Inputs:
        """Return four rows of ``x``, repeated if need be; all of it if it cannot be split."""
        rows = self.rows(x)
        if splits_by_row(x, rows):
            x = take(x, rows, [row % rows for row in range(_PROBE_ROWS)])
        return detached(x)

    def without_labels(self, x: Mapping[str, T]) -> dict[str, T]:
        """Return a mapping's entries other than the targets and their weights."""
        return {key: value for key, value in x.items() if key not in (self.key_y, self.key_weight)}

    def real_inputs(self, x: Inputs) -> list[Tensor]:
        """Return the floating-point tensors of the input, without targets and keywords."""
        if isinstance(x, WithKeywords):
            return self.real_inputs(x.x)
        found = [x] if isinstance(x, Tensor) else tensors(self.without_labels(x))
        return [value for value in found if value.is_floating_point()]

    def check_inputs(self, x: Inputs, index: int) -> None:
        """Raise if an input is NaN or infinite."""
        remedy = "Drop or impute those rows. Pass an attention mask as booleans."
        check_finite(self.real_inputs(x), "inputs", index, remedy)
