"""One pass of the networks over a loader, which gives labels, means, features and Jacobians."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import Batch, aligned_targets, check_targets, labels_of
from .._network.readout import Readout, summaries
from .._network.tracer import Chunk, Tracer
from .kept_rows import KeptRows
from .overlap import row_keys
from .positions import Positions

# Maps the `row_keys` of a batch and its labels' weights to the weights to use.
Reweigh = Callable[[Tensor, Tensor], Tensor]


class Reader:
    """Runs the networks over loaders, and turns their batches into ``Positions``.

    ``failed`` collects the indices of the readout's layers that gave no features for some batch.
    Their features are filled with zeros, and ``reliable`` drops them afterwards.
    """

    def __init__(self, tracers: list[Tracer]) -> None:
        self.tracers = tracers
        self.network = tracers[0].network
        self.failed: set[int] = set()

    def _features(self, chunk: Chunk, jacobian: Jacobian) -> Tensor:
        """Return a chunk's covariates ``(B, ..., F)``, and note any layer that gave no features."""
        network = self.network
        shape = chunk.output.shape[:-1]
        parts = network.readout.features(chunk.seen, chunk.x, chunk.output, jacobian, network.names)
        for index, tap in enumerate(network.readout.taps):
            if parts[index] is None:
                self.failed.add(index)
                parts[index] = chunk.output.new_zeros(*shape, tap.width)
        return network.readout.covariates(parts)

    def reliable(self) -> tuple[Readout, Tensor]:
        """Return the choice of features without the failed layers, and a mask of its columns."""
        readout = self.network.readout
        layout = self.network.layout
        widths = readout.widths(layout)
        keeps = [index not in self.failed for index in range(len(widths))]
        columns = [keep for keep, width in zip(keeps, widths) for _ in range(width)]
        taps = tuple(tap for tap, keep in zip(readout.taps, keeps) if keep)
        return readout._replace(taps=taps), torch.tensor(columns, device=self.network.device)

    def _linearize(
        self, tracer: Tracer, chunk: Chunk
    ) -> tuple[tuple[Chunk, Tensor, Jacobian], list[Tensor]]:
        """Return ``(chunk, mean, the mean's Jacobian)``, and the output for the tracer to check."""
        layout = tracer.network.layout
        output = chunk.output.to(tracer.network.dtype)
        if output.shape[-1] != layout.width:
            raise ValueError(
                f"The first batch had {layout.width} outputs on the targets' axis, and a later one "
                f"has {output.shape[-1]}. Give the output an axis for the targets, even for one, "
                "and name it with `target_axis`."
            )
        jacobian = chunk.jacobian(layout.mean_direction(output.flatten(0, -2)), False)
        return (chunk, layout.mean(output), jacobian), [output]

    def stream(
        self,
        batches: Iterable[tuple[int, Batch]],
        kept: KeptRows | None = None,
        row_summaries: Reservoir[Tensor] | None = None,
        reweigh: Reweigh | None = None,
    ) -> Iterator[Positions]:
        """Yield the labelled positions of parsed batches, a few at a time.

        ``kept`` samples the rows' inputs, and ``row_summaries`` their summaries. ``reweigh`` gets
        the rows' keys and their labels' weights, and returns the weights to use.
        """
        first = self.tracers[0]
        start = 0
        for index, raw in batches:
            rows = start + torch.arange(len(torch.atleast_1d(raw.y)), device=self.network.device)
            start += len(rows)
            for _, batch in self.network.batches.trimmed([(index, raw)]):
                check_targets(batch.y, batch.weight, index)
                if raw.weight is not None and len(batch.y) < len(raw.y):
                    rows = rows[raw.weight.reshape(len(rows), -1).any(1).to(rows.device)]

                chunks = first.map(partial(self._linearize, first), batch.x, index)
                for (chunk, mean, jacobian), _ in chunks:
                    means, jacobians = self._all_members(chunk, mean, jacobian, index)
                    y, weight = self._labels(batch, chunk.rows, means.mean(-1))
                    covariates = self._features(chunk, jacobian)
                    if reweigh is not None:
                        weight = reweigh(self._keys(y, weight, means[..., 0], covariates), weight)
                    if row_summaries is not None:
                        summary = summaries(covariates, chunk.x, self.network.readout.axes)
                        summary = summary[weight.flatten(1).any(1)]
                        row_summaries.add(summary, len(summary))

                    sample = Positions(
                        covariates=covariates.flatten(0, -2),
                        y=y.flatten(0, -2),
                        weight=weight.flatten(0, -2),
                        means=means.flatten(0, -3),
                        row=rows[chunk.rows].repeat_interleave(y.shape[1:-1].numel()),
                        jacobians=jacobians,
                    )
                    if kept is not None:
                        kept.offer(chunk.x, sample, len(y))
                    # The copy outlives a loader that refills its tensors.
                    if weight.any():
                        yield sample.take(sample.weight.any(1).nonzero().squeeze(1))

    def _keys(self, y: Tensor, weight: Tensor, mean: Tensor, covariates: Tensor) -> Tensor:
        """Return the ``row_keys``, which identify copies of a row.

        A mean in half precision has too few values to tell rows apart, so the covariates help.
        """
        if self.network.half_dtype:
            mean = mean.abs() + covariates.abs().mean(-1, keepdim=True)
        return row_keys(y, weight, mean)

    def _all_members(
        self, chunk: Chunk, mean: Tensor, jacobian: Jacobian, index: int
    ) -> tuple[Tensor, list[Jacobian]]:
        """Return all networks' means ``(B, ..., K, M)`` and Jacobians, given the first one's."""
        means = [mean]
        jacobians = [jacobian]
        for tracer in self.tracers[1:]:
            parts = [p for p, _ in tracer.map(partial(self._linearize, tracer), chunk.x, index)]
            means.append(torch.cat([part[1] for part in parts]))
            jacobians.append(concatenate([part[2] for part in parts]))
        return torch.stack(means, -1).double(), jacobians

    def _labels(self, batch: Batch, rows: slice, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels and weights of some of a batch's ``rows``, in the shape of ``mean``."""
        layout = self.network.layout
        try:
            y, weight = aligned_targets(*labels_of(batch, rows), mean, layout)
        except ValueError as error:
            hint = f" With spread={layout.spread!r} the model has {mean.shape[-1]} means per row."
            raise ValueError(f"{error}{hint} If that is wrong, set `spread`.") from None
        if weight is None:
            weight = torch.ones_like(y)
        return y, weight
