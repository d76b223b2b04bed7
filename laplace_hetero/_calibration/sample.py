"""The random sample that ``add_error_bars`` draws from its loaders, on which later steps work."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._math.layout import Layout
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER, Batch, BatchFormat, Loader, progress, repeatable
from .._network.calling import accept_mappings
from .._network.checks import ExaminedLoader, open_loader
from .._network.copies import snapshot
from .._network.kept_batches import forget_batches
from .._network.network import Network
from .coarse_outputs import hide_rounding
from .defaults import Choice, Request, choose_network
from .exact import is_rounding, predicted_exactly
from .features import Covariates
from .folds import check_validation_rows, folds_of
from .kept_rows import KeptRows, kept_rows
from .overlap import KeyCollector, Overlap, find_overlap
from .positions import Positions, draw_positions, join, merged
from .reader import Reader, Reweigh
from .scale import Errors


@dataclass(frozen=True, eq=False)
class Source:
    """The loaders and the networks, for the steps of ``add_error_bars`` that read the data again.

    Attributes
    ----------
    choices : list of Choice
        For each network, the weights that its posterior is to cover.
    networks : list of Network
        Private copies of the user's networks. The first also says which layers' features the noise
        model reads, less any that failed to give features.
    columns : Tensor
        A mask of the feature columns from ``reader`` that remain without those layers.
    overlap : Overlap or None
        The validation rows that are training rows too.
    """

    request: Request
    train_loader: Loader | None
    val_loader: Loader
    choices: list[Choice]
    networks: list[Network]
    reader: Reader
    columns: Tensor
    overlap: Overlap | None

    def batches(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        """Yield a loader's parsed batches with their numbers, in a further pass."""
        return _read_again(self.networks[0].batches, loader, self.request)

    def stream(self, validation: bool) -> Iterator[Positions]:
        """Yield all the labelled data points of the validation loader, or of the training one."""
        loader = self.train_loader
        if validation or loader is None:
            loader = self.val_loader
        reweigh = None
        if validation and self.overlap:
            reweigh = self.overlap.reweigh
        for part in self.reader.stream(self.batches(loader), reweigh=reweigh):
            yield part._replace(covariates=part.covariates[:, self.columns])


@dataclass(frozen=True, eq=False)
class Sample:
    """A random sample of the training data's positions, followed by one of the validation data's.

    A position is a row of a table, a pixel or a time step, with its labels and features.

    Attributes
    ----------
    held_out : Tensor
        ``(N,)``, true for the positions of the validation rows.
    shares : tuple of float
        The share of each loader's positions that the sample holds.
    kept : list of KeptRows
        A few rows of each loader with their inputs, for the tangent kernel of all the weights. The
        list is empty if no kernel is needed.
    summaries : list of Tensor
        One vector of the network's features for each of up to 2,000 rows of each loader, for
        ``ood_p_value``.
    """

    network: Network
    positions: Positions
    held_out: Tensor
    shares: tuple[float, float]
    kept: list[KeptRows]
    summaries: list[Tensor]

    @cached_property
    def covariates(self) -> Covariates:
        readout = self.network.readout
        layout = self.network.layout
        columns = readout.size_columns(layout)
        return Covariates(self.positions.covariates, readout.widths(layout), columns)

    @cached_property
    def fold(self) -> Tensor:
        """Each data point's cross-validation fold ``(N,)``, assigned within each loader."""
        covariates = self.positions.covariates
        row = self.positions.row
        sides = (~self.held_out, self.held_out)
        return torch.cat([folds_of(covariates[side], row[side]) for side in sides if side.any()])

    @cached_property
    def is_exact(self) -> Tensor:
        """Where the networks predict the label exactly, as behind a closed ReLU, ``(N, K)``."""
        positions = self.positions
        coarse = torch.finfo(self.network.half_dtype or self.network.dtype).eps
        return predicted_exactly(
            positions.residuals, positions.y, positions.weight, self.eps, coarse
        )

    @property
    def eps(self) -> float:
        return torch.finfo(self.network.dtype).eps

    @cached_property
    def varies(self) -> Tensor:
        """Which targets are not constant, ``(K,)``."""
        y = self.positions.y
        known = self.positions.weight > 0
        return y.where(known, -torch.inf).amax(0) > y.where(known, torch.inf).amin(0)

    def noisy_weight(self, positions: Positions) -> Tensor:
        """Return the labels' weights, with 0 for constant targets and exactly predicted labels."""
        is_exact = self.is_exact.any(0) & is_rounding(positions.residuals, positions.y, self.eps)
        return positions.weight * (self.varies & ~is_exact)

    @cached_property
    def errors(self) -> Errors:
        """The residuals of the networks' mean, with a weight of 0 for labels without noise."""
        residuals = self.positions.residuals
        weight = self.noisy_weight(self.positions)
        return Errors(self.covariates, residuals, weight, self.fold, self.held_out)

    def with_validation(self, valid: Positions) -> "Sample":
        """Return the sample with ``valid`` as its validation data, and without Jacobians."""
        train = self.positions.take((~self.held_out).nonzero().squeeze(1))
        positions, held_out = _stacked(train, valid._replace(jacobians=[]))
        return replace(self, positions=positions, held_out=held_out)


def _with_progress(loader: Loader, request: Request) -> Loader:
    """Wrap a loader in a progress bar, if the request asks for one."""
    return progress(loader, request.progress_bar, "Reading rows")


def _read_again(form: BatchFormat, loader: Loader, request: Request) -> Iterator[tuple[int, Batch]]:
    """Yield a loader's batches once more, or refuse one that the first pass has used up."""
    index = None
    for index, batch in form.parsed(_with_progress(loader, request)):
        yield index, batch
    if index is None:
        raise ValueError(
            "This fit needs a second pass, but a loader gave no rows for it. If it reads a stream "
            "that one pass uses up, pass `list(loader)`, or open the stream in `__iter__`."
        )


def _stacked(train: Positions, valid: Positions) -> tuple[Positions, Tensor]:
    """Return the training and validation data points joined, and a mask of the latter."""
    both = join([train, valid])
    return both, torch.arange(len(both.y), device=both.y.device) >= len(train.y)


def _open_and_choose(
    models: list[nn.Module], loader: Loader, request: Request
) -> tuple[ExaminedLoader, list[Choice]]:
    """Start to read a loader, and choose on its first batch which weights get a posterior."""
    modules = list(map(snapshot, models))
    form = BatchFormat.of(request.options)
    opened = open_loader(modules[0], _with_progress(loader, request), form, request.output_key)
    if opened is None:
        raise ValueError(EMPTY_LOADER)
    for module in modules[1:]:
        accept_mappings(module, opened.form, opened.few)
        forget_batches(module, opened.few, Layout(is_gradient=opened.is_gradient))
    choices = [
        choose_network(model, module, opened, request, module is modules[0])
        for model, module in zip(models, modules)
    ]
    if len({choice.tracer.network.layout for choice in choices}) > 1:
        raise ValueError(
            "The networks' outputs differ in shape. Pass networks for the same targets."
        )
    return opened, choices


class _Pass(NamedTuple):
    """What one pass keeps of one loader.

    That is a random sample of its data points, the ``share`` of them that the sample holds, a few
    rows with their raw inputs (``kept``), and one feature vector for each of some rows
    (``summaries``).
    """

    positions: Positions
    share: float
    kept: KeptRows | None
    summaries: Tensor


def draw_sample(
    models: list[nn.Module], train_loader: Loader | None, val_loader: Loader, request: Request
) -> tuple[Source, Sample]:
    """Run the networks over each loader, and keep a random sample of labels and features.

    The ``Source`` that is returned with that sample can read the loaders again. Validation rows
    that copy training rows are weighted down, which takes a second pass over their loader.
    Duplicate data points within a loader are merged.
    """
    val_loader = repeatable(val_loader)
    first_loader = val_loader if train_loader is None else train_loader
    opened, choices = _open_and_choose(models, first_loader, request)
    reader = Reader([choice.tracer for choice in choices])

    def read(batches: Iterable[tuple[int, Batch]], side: int, reweigh: Reweigh) -> _Pass:
        kept = None
        if request.level_from_kernel or request.noise_variance is None:
            kept = kept_rows(reader.network, choices[0].trained, request.has_training_rows)[side]
        rows: Reservoir[Tensor] = Reservoir(2000, 0, torch.cat, Tensor.__getitem__)  # type: ignore[arg-type]
        stream = reader.stream(batches, kept, rows, reweigh)
        return _Pass(*draw_positions(stream, request.refit_mean), kept, rows.sample())

    train_keys = KeyCollector()
    valid_keys = KeyCollector()
    overlap = None
    passes = [read(opened.batches, 0, train_keys)]
    if train_loader is not None:
        passes.append(read(opened.form.parsed(_with_progress(val_loader, request)), 1, valid_keys))
        overlap = find_overlap(train_keys, valid_keys, train_loader)
    if overlap is not None:
        passes[1] = read(_read_again(opened.form, val_loader, request), 1, overlap.reweigh)
    valid = passes[-1].positions
    train = passes[0].positions
    if train_loader is None:
        train = valid.take(valid.row[:0])
    check_validation_rows(valid)

    readout, columns = reader.reliable()
    networks = [replace(reader.network, readout=readout)]
    networks += [choice.tracer.network for choice in choices[1:]]
    positions, held_out = _stacked(merged(train), merged(valid))
    positions = positions._replace(covariates=positions.covariates[:, columns])
    hide_rounding(positions, networks[0])

    summaries = []
    for result in passes:
        repeats = result.summaries.shape[1] // len(columns)  # A mean, and perhaps a spread.
        summaries.append(result.summaries[:, columns.repeat(repeats)])
    kept = [result.kept for result in passes if result.kept is not None]
    shares = passes[0].share, passes[-1].share
    source = Source(request, train_loader, val_loader, choices, networks, reader, columns, overlap)
    return source, Sample(networks[0], positions, held_out, shares, kept, summaries)
