"""The rows of one call of ``add_error_bars``: read, screened, and cut into folds."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER, Batch, BatchFormat, Loader, progress, repeatable
from .._network.calling import accept_mappings
from .._network.checks import open_loader
from .._network.copies import snapshot
from .anchor import Anchor
from .defaults import Request, choose_network
from .folds import check_validation_rows, folds_of
from .noise import NoiseModel
from .novelty import Novelty, fit_novelty
from .sample import Reader, Sample, draw_sample, join, merged
from .screening import screen

_MOST_SUMMARIES = 2000


class Rows:
    """A ``sample`` of the training rows and then of the validation rows, with their networks.

    Attributes
    ----------
    chosen : list of Choice
        Each network, with the weights that its posterior is to cover.
    shares : list of float
        How much of each loader the sample holds.
    weight : Tensor
        The sample's weights, but 0 for wild labels and for values that are ``exact``.
    fold : Tensor
        Each position's, and -1 for a training row.
    anchor : Anchor or None
        The rows that set the level of the epistemic variance.
    """

    def __init__(
        self, models: list[nn.Module], train: Loader | None, valid: Loader, request: Request
    ) -> None:
        self.request, self.train_loader, self.val_loader = request, train, repeatable(valid)
        modules, form = list(map(snapshot, models)), BatchFormat.of(request.options)
        opened = open_loader(
            modules[0], self._shown(self.val_loader if train is None else train), form
        )
        if opened is None:
            raise ValueError(EMPTY_LOADER)
        self.chosen = []
        for model, module in zip(models, modules):
            if module is not modules[0]:
                accept_mappings(module, opened.form, opened.few)
            self.chosen.append(choose_network(model, module, opened, request, module is modules[0]))
        self.networks = [choice.tracer.network for choice in self.chosen]
        if len({network.layout for network in self.networks}) > 1:
            raise ValueError(
                "The networks' outputs differ in shape. Pass networks for the same targets."
            )
        self.reader = Reader([choice.tracer for choice in self.chosen])
        self.anchor = (
            Anchor(self.networks[0], self.chosen[0].trained, self.chosen[0].last_layers)
            if request.is_anchored
            else None
        )
        self.summaries: list[Reservoir[Tensor]] = [
            Reservoir(_MOST_SUMMARIES, 0, lambda parts: torch.cat(list(parts)), Tensor.__getitem__)
            for _ in range(2)
        ]
        kept = [None, None] if self.anchor is None else self.anchor.kept
        first, share = draw_sample(
            self.reader.stream(opened.batches, kept[0], self.summaries[0]), request.refit_mean
        )
        self.shares, second = [share, share], first
        if train is None:
            first = first.take(first.row[:0])
        else:
            stream = self.reader.stream(self.batches(self.val_loader), kept[1], self.summaries[1])
            second, self.shares[1] = draw_sample(stream, request.refit_mean)
        check_validation_rows(first, second)
        self._keep(merged(first), merged(second))

    def _shown(self, loader: Loader) -> Loader:
        return progress(loader, self.request.progress_bar, "Reading rows")

    def batches(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        return self.networks[0].batches.parsed(self._shown(loader))

    def stream(self, loader: Loader) -> Iterator[Sample]:
        """Yield all of a loader's positions. The noise model reads their ``columns``."""
        return self.reader.stream(self.batches(loader))

    def _keep(self, train: Sample, valid: Sample) -> None:
        self.sample = sample = join([train, valid])
        self.held_out = torch.arange(len(sample.y), device=sample.y.device) >= len(train.y)
        self.wild, exact, self.exact = screen(sample, self.held_out)
        self.weight = sample.weight * ~(self.wild | exact)
        errors, limits = (
            sample.residuals.abs() * (self.weight > 0),
            torch.finfo(self.networks[0].dtype),
        )
        largest = errors.amax(0).square()
        if ((largest > 0) & (largest < 1e5 * limits.tiny) | (largest > limits.max / 1e3)).any():
            raise ValueError(
                f"The variances of these targets are beyond the range of {limits.dtype}. Rescale "
                "the targets, or use `model.double()`."
            )
        readout, self.columns = self.reader.reliable(with_gains=self.exact is not None)
        layout = self.networks[0].layout._replace(exact=self.exact.targets if self.exact else ())
        # The noise is learned as if the exact targets and the gains were not there.
        self.covariates, targets = sample.covariates[:, self.columns], self.weight.shape[1]
        *taps, outputs, _, _, gains = readout.widths(layout)
        self.covariates[
            :, [sum(taps) + j for j in range(outputs) if j % targets in layout.exact]
        ] = 0
        self.covariates[:, self.covariates.shape[1] - gains :] = 0
        self.fold = torch.where(self.held_out, 0, -1)
        if (own := self.held_out & self.weight.any(1)).any():
            self.fold[own] = folds_of(self.covariates[own], sample.row[own])
        self.networks = [replace(network, layout=layout) for network in self.networks]
        self.networks[0] = replace(self.networks[0], readout=readout)

    def novelty(self, noise: NoiseModel) -> Novelty:
        """Return the score of unusual inputs. Without training rows, half the others stand in."""
        network, first = self.networks[0], self.summaries[0].sample()
        if self.train_loader is None:
            train, valid = first[0::2], first[1::2]
        else:
            train, valid = first, self.summaries[1].sample()
        halves = 2 if network.readout.axes else 1  # A mean and a spread.
        columns = self.columns.repeat(halves)
        index = torch.arange(int(columns.sum()), device=columns.device).view(halves, -1)
        parts = index.split(network.readout.widths(network.layout), 1)
        # The outputs count only if no layer could be read.
        layers = [part.flatten() for part in parts[: max(1, len(network.readout.taps))]]
        return fit_novelty(train[:, columns], valid[:, columns], layers, noise.average_log_variance)

    def held_out_values(self, function: Callable[[Sample], Tensor]) -> Tensor:
        """Return a function of the Jacobians, ``(N, K)``, at the validation positions.

        If the sample lacks the Jacobians, those positions are drawn anew.
        """
        if self.sample.jacobians:
            return function(self.sample.take(self.held_out.nonzero().squeeze(1)))

        def with_values(part: Sample) -> Sample:
            return part._replace(jacobians=[Jacobian([Block(function(part).unsqueeze(1))])])

        valid = merged(draw_sample(map(with_values, self.stream(self.val_loader)), True)[0])
        self._keep(self.sample.take((~self.held_out).nonzero().squeeze(1)), valid)
        return valid.jacobians[0].blocks[0].grads.squeeze(1)
