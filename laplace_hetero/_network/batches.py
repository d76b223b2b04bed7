"""Reading a loader: every form of batch becomes a ``Batch``, and is checked.

A loader is any iterable of batches. A batch is one of these:

- a pair ``(x, y)``, where ``x`` is a tensor, a mapping, or an object such as a graph;
- a ``Batch(x, y, weight)``;
- an object with a ``.y``, such as a torch_geometric batch, which is then also the input;
- a mapping, which is the input, with the targets under ``dict_key_y``.

The last two hold any weights under ``dict_key_weight``. Targets have the shape ``(..., K)``, and
for one target the last axis may be left out. Any other batch, and any NaN or inf of positive
weight, raises an error with the batch's number.

``inputs.py`` says which entries of a mapping count as per row, ``checks.open_loader`` when an input
is never sliced, and ``graphs.named_arguments`` how an object reaches a ``forward``.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from tqdm.auto import tqdm

from .._math.layout import NATURAL, Layout
from .._math.natural import check_weight, match_targets, match_weight
from .graphs import seeds_only
from .inputs import (
    Inputs,
    WithKeywords,
    copied,
    detached,
    is_record,
    splits_by_row,
    take,
    tensors,
)

T = TypeVar("T")
Loader = Iterable[object]
EMPTY_LOADER = (
    "The loader gave no rows. Check the data set, the weights and `drop_last`, and that a one-shot "
    "iterable was not used up before."
)
# The number of rows on which a model is examined before the first full batch runs.
_PROBE_ROWS = 4


class Batch(NamedTuple):
    """Inputs, targets and their weights; accepted wherever a batch is.

    A ``Dataset`` may return one ``Batch`` per row, and a ``DataLoader`` collates them. For that,
    importing this package adds ``Batch`` to torch's table of collate functions.

    Attributes
    ----------
    x : Tensor, mapping or object
        The model's input, such as a batch of graphs.
    y : Tensor
        The targets, in the shape of the model's mean. For one target its axis may be left out.
    weight : Tensor, optional
        Finite and non-negative, or boolean. It has one entry per row, ``(N,)``, or the shape of
        ``y``. By default every target has weight 1.

    Notes
    -----
    A weight counts repeats: weight 2 is the row twice, and weight 0 is no row. Weights are not
    normalized, so doubling all of them claims twice the data.

    A target of weight 0 may be NaN, so ``Batch(x, y, weight=y.isfinite())`` leaves out missing
    labels.

    Weights reach the loss (as its third argument), the curvature, the evidence, training, the
    comparison of structures and the grid search. ``conformalize`` uses them only as a mask.
    """

    x: Inputs
    y: Tensor
    weight: Tensor | None = None


def labels_of(batch: Batch, rows: slice) -> tuple[Tensor, Tensor | None]:
    """Return the targets and the weights of some of a batch's rows."""
    if rows.stop is None:
        return batch.y, batch.weight
    if batch.weight is None:
        return batch.y[rows], None
    return batch.y[rows], batch.weight[rows]


def _collate(rows: Sequence[Batch], *, collate_fn_map: dict | None = None) -> Batch:
    """Collate the single rows of a ``Dataset`` into one ``Batch``, with or without weights."""
    x, y, weight = zip(*rows)
    fields = [x, y]
    if any(value is not None for value in weight):
        fields.append(weight)
    return Batch(*(collate(field, collate_fn_map=collate_fn_map) for field in fields))


# torch's table for custom types. Without this entry, a `weight` of None could not be collated.
default_collate_fn_map[Batch] = _collate


def aligned_targets(
    y: Tensor, weight: Tensor | None, mean: Tensor, layout: Layout = NATURAL
) -> tuple[Tensor, Tensor | None]:
    """Return the labels ``y`` and their weights in the shape and dtype of the predicted ``mean``.

    They come with their axes as in the model's own output, which ``layout`` describes, while
    ``mean`` has the targets on its last axis. A label of weight 0, which may be NaN, is replaced by
    the mean, so that its residual is zero.
    """
    mean = layout.outward(mean)
    if mean.ndim > 2 and y.shape == mean.squeeze(1).shape != mean.shape:
        # The model has one channel, and the targets lack that axis.
        if weight is not None:
            weight = match_weight(weight, y.shape).unsqueeze(1)
        y = y.unsqueeze(1)
    y = match_targets(y, mean.shape).to(mean)
    if weight is None:
        return layout.inward(y), None
    weight = match_weight(weight, mean.shape).to(mean)
    y = torch.where(weight > 0, y, mean.detach())
    return layout.inward(y), layout.inward(weight)


def targets_and_weights(
    y: Tensor, weight: Tensor | None, mean: Tensor, layout: Layout = NATURAL
) -> tuple[Tensor, Tensor]:
    """Return the labels and weights of ``aligned_targets``, with weights of 1 if there are none."""
    y, weight = aligned_targets(y, weight, mean, layout)
    if weight is None:
        weight = torch.ones_like(y)
    return y, weight


def progress(items: Iterable[T], show: bool, title: str) -> Iterable[T]:
    """Return the items, behind a progress bar if ``show``."""
    return tqdm(items, desc=title) if show else items


def repeatable(loader: Iterable[T]) -> Iterable[T]:
    """Return the loader, or a list of copies of its batches if it is an iterator.

    One pass would use an iterator up.
    """
    if isinstance(loader, Iterator):
        return list(map(copied, loader))
    return loader


def check_finite(values: Iterable[Tensor], what: str, index: int, remedy: str) -> None:
    """Raise if any of batch ``index``'s ``values`` is NaN or infinite."""
    if not all(value.isfinite().all() for value in values):
        raise ValueError(f"The {what} of batch {index} hold NaN or inf. {remedy}")


def check_targets(y: Tensor, weight: Tensor | None, index: int) -> None:
    """Raise if a target of positive weight is NaN or inf; ``weight`` has the shape of ``y``."""
    remedy = (
        "To leave out missing labels, give them weight 0: `Batch(x, y, weight=y.isfinite())`. "
        "A mapping holds its weights under `dict_key_weight`."
    )
    counted = y if weight is None else y[weight > 0]
    check_finite([counted], "targets", index, remedy)


def _describe(batch: object) -> str:
    """Describe a batch's type and contents for an error message."""
    if isinstance(batch, Mapping):
        return f"a mapping with the keys {list(batch)}"
    if isinstance(batch, tuple | list):
        kinds = ", ".join(type(item).__name__ for item in batch[:5])
        return f"a {type(batch).__name__} of {len(batch)} items ({kinds})"
    return f"a {type(batch).__name__}"


def _is_input(x: object) -> bool:
    """Return whether ``x`` is one input of a model, and not a loader or an ``(x, y)`` pair."""
    return isinstance(x, Tensor | Mapping | WithKeywords) or is_record(x)


def _broadcast_weight(weight: Tensor, y: Tensor) -> Tensor:
    """Check a batch's weights, and return them in the shape and on the device of its targets."""
    check_weight(weight)
    if weight.shape == (*y.shape, 1):
        weight = weight.squeeze(-1)
    if weight.ndim == y.ndim and all(a in (1, b) for a, b in zip(weight.shape, y.shape)):
        weight = weight.expand_as(y)
    return match_weight(weight.detach().to(y.device), y.shape)


class BatchFormat(NamedTuple):
    """The settings by which a loader's batches are read, and the methods that read them.

    ``key_x``, ``key_y`` and ``key_weight`` name the entries of a dictionary batch that hold the
    main input, the targets and their weights. ``whole`` is set if the model needs each input in one
    piece, as on a single graph. Such an input is never sliced, and its rows are not counted.
    """

    key_x: str = "input_ids"
    key_y: str = "labels"
    key_weight: str | None = None
    whole: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "BatchFormat":
        """Return the batch format given by the ``dict_key_*`` arguments of ``Laplace(...)``."""
        given = {name: arguments.get(f"dict_{name}") for name in cls._fields[:3]}
        return cls(**{name: key for name, key in given.items() if key is not None})

    def _parse(self, batch: object, index: int) -> Batch:
        """Return the loader's item number ``index`` as a ``Batch``, or raise if it is no batch."""
        match batch:
            case Batch(x, Tensor(), Tensor() | None) if _is_input(x):
                return batch
            case [x, Tensor() as y] if _is_input(x):
                return Batch(x, y)
            case object(y=Tensor() as y) if is_record(batch):
                return Batch(batch, y, self._weight_of(batch, index))
            case Mapping() if isinstance(batch.get(self.key_y), Tensor):
                return Batch(batch, batch[self.key_y], self._weight_of(batch, index))
        raise ValueError(
            f"Batch {index} is {_describe(batch)}. A batch must be a pair `(x, y)` of tensors, a "
            "`Batch(x, y, weight)`, an object with a `.y`, or a mapping that the model takes "
            f"whole, with the targets under {self.key_y!r} (set `dict_key_y` for another key). "
            "Put any further inputs in a mapping."
        )

    def parsed(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with its number, and with weights in the shape of the targets."""
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise ValueError("A Dataset gives rows, not batches. Wrap it in a DataLoader.")
        if is_record(loader):
            raise ValueError("A loader gives batches. Put a single batch or graph in a list.")
        for index, raw in enumerate(loader):
            x, y, weight = self._parse(raw, index)
            y, weight = seeds_only(x, (y, weight))
            if weight is not None:
                try:
                    weight = _broadcast_weight(weight, y)
                except ValueError as error:
                    raise ValueError(f"In batch {index}: {error}") from None
            yield index, Batch(x, y, weight)

    def trimmed(self, batches: Iterable[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
        """Yield the numbered batches, less their rows of weight 0 if the input can be sliced.

        A batch without any row of positive weight is skipped.
        """
        for index, (x, y, weight) in batches:
            rows = len(y) if y.ndim else 1
            if self.slices(x) and self.rows(x) != rows:
                raise ValueError(
                    f"Batch {index} has {self.rows(x)} rows of inputs, but its targets have shape "
                    f"{tuple(y.shape)}. Put the rows on axis 0 of both."
                )
            if weight is not None and rows:
                has_weight = weight.reshape(rows, -1).any(1)
                kept = has_weight.nonzero().flatten().tolist()
                if 0 < len(kept) < rows and self.slices(x) and splits_by_row(x, rows):
                    x = take(x, rows, kept)
                    y = y[kept]
                    weight = weight[kept]
                rows = len(kept)
            if rows:
                yield index, Batch(x, y, weight)

    def read(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with its number, as a ``Batch`` without its rows of weight 0."""
        return self.trimmed(self.parsed(loader))

    def read_checked(self, loader: Loader) -> Iterator[Batch]:
        """Yield each ``Batch`` less its rows of weight 0; raise on NaN, inf or an empty loader."""
        index = None
        for index, batch in self.read(loader):
            self.check_inputs(batch.x, index)
            check_targets(batch.y, batch.weight, index)
            yield batch
        if index is None:
            raise ValueError(EMPTY_LOADER)

    def read_inputs(self, x: object) -> Iterator[Inputs]:
        """Yield the model's inputs from one input or from a loader, with or without targets."""
        if _is_input(x):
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
                case _ if _is_input(batch):
                    yield batch
                case [only] if _is_input(only):
                    yield only
                case _:
                    yield self._parse(batch, index).x

    def slices(self, x: Inputs) -> bool:
        """Return whether the model may be run on a subset of the input's rows."""
        return not (self.whole or is_record(x))

    def rows(self, x: Inputs) -> int:
        """Return the batch size, or 1 for an input that cannot be sliced, such as one graph."""
        if not self.slices(x):
            return 1
        if isinstance(x, Tensor) and x.ndim:
            return x.shape[0]
        if isinstance(x, WithKeywords):
            return self.rows(x.x)
        preferred = []
        if not isinstance(x, Tensor):
            preferred = [x.get(self.key_y), x.get(self.key_x)]
        for value in (*preferred, *tensors(x)):
            if isinstance(value, Tensor) and value.ndim:
                return len(value)
        raise ValueError("The input holds no tensor with a batch axis. Put the rows on axis 0.")

    def few_rows(self, x: Inputs) -> Inputs:
        """Return four rows of ``x``, repeated if need be; all of it if it cannot be split."""
        rows = self.rows(x)
        if self.slices(x) and splits_by_row(x, rows):
            x = take(x, rows, [row % rows for row in range(_PROBE_ROWS)])
        return detached(x)

    def _weight_of(self, batch: object, index: int) -> Tensor | None:
        """Return the label weights that a batch holds under the user's ``dict_key_weight``.

        Return None if the user named no such key, and raise if the batch lacks it.
        """
        if self.key_weight is None:
            return None
        if isinstance(batch, Mapping):
            weight = batch.get(self.key_weight)
        else:
            weight = getattr(batch, self.key_weight, None)
        if not isinstance(weight, Tensor):
            raise ValueError(
                f"Batch {index} has no tensor under `dict_key_weight` = {self.key_weight!r}. "
                f"It is {_describe(batch)}."
            )
        return weight

    def without_labels(self, x: Mapping[str, T]) -> dict[str, T]:
        """Return a mapping's entries other than the targets and their weights."""
        return {key: value for key, value in x.items() if key not in (self.key_y, self.key_weight)}

    def real_inputs(self, x: Inputs) -> list[Tensor]:
        """Return the floating-point tensors of an input, which are to be checked for NaN and inf.

        Targets and extra keyword arguments are left out, and an object such as a graph gives none.
        """
        if isinstance(x, WithKeywords):
            return self.real_inputs(x.x)
        if is_record(x):  # A record may hold values that the model never reads.
            return []
        if isinstance(x, Tensor):
            return [x] if x.is_floating_point() else []
        return [value for value in tensors(self.without_labels(x)) if value.is_floating_point()]

    def check_inputs(self, x: Inputs, index: int) -> None:
        """Raise if an input is NaN or infinite."""
        remedy = "Drop or impute those rows. Pass an attention mask as booleans."
        check_finite(self.real_inputs(x), "inputs", index, remedy)
