"""Running the networks over a loader, position by position."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import Batch, check_targets, labels_of, observed
from .._network.readout import Readout, summaries
from .._network.tracer import Chunk, Tracer
from .kept_rows import KeptRows
from .overlap import row_keys
from .positions import Positions

Reweigh = Callable[[Tensor, Tensor], Tensor]


class Reader:
    """Runs the networks over loaders, and notes which of the readout's taps cannot be relied on."""

    def __init__(self, tracers: list[Tracer]) -> None:
        self.tracers = tracers
        self.network = tracers[0].network
        self.failed: set[int] = set()

    def _features(self, chunk: Chunk, jacobian: Jacobian) -> Tensor:
        network = self.network
        shape = chunk.output.shape[:-1]
        parts = network.readout.features(chunk.seen, chunk.x, chunk.output, jacobian, network.names)
        for index, tap in enumerate(network.readout.taps):
            if parts[index] is None:
                self.failed.add(index)
                parts[index] = chunk.output.new_zeros(*shape, tap.width)
        return network.readout.covariates(parts)

    def reliable(self) -> tuple[Readout, Tensor]:
        """Return the readout without the taps that failed, and the columns that it keeps."""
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
        rows_of: Reservoir[Tensor] | None = None,
        reweigh: Reweigh | None = None,
    ) -> Iterator[Positions]:
        """Yield the labelled positions of parsed batches, a few at a time.

        ``kept`` is offered each row's input, and ``rows_of`` its summary. ``reweigh`` gets the
        rows' keys and their labels' weights, and returns the weights to use.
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
                for (chunk, mean, jacobian), _ in first.map(
                    partial(self._linearize, first), batch.x, index
                ):
                    means, jacobians = self._all_members(chunk, mean, jacobian, index)
                    y, weight = self._labels(batch, chunk.rows, means.mean(-1))
                    covariates = self._features(chunk, jacobian)
                    if reweigh is not None:
                        weight = reweigh(self._keys(y, weight, means[..., 0], covariates), weight)
                    if rows_of is not None:
                        own = summaries(covariates, chunk.x, self.network.readout.axes)
                        own = own[weight.flatten(1).any(1)]
                        rows_of.add(own, len(own))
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
        """Return the rows' keys. A mean in half precision has too few values to tell rows apart."""
        if self.network.half_dtype:
            mean = mean.abs() + covariates.abs().mean(-1, keepdim=True)
        return row_keys(y, weight, mean)

    def _all_members(
        self, chunk: Chunk, mean: Tensor, jacobian: Jacobian, index: int
    ) -> tuple[Tensor, list[Jacobian]]:
        means = [mean]
        jacobians = [jacobian]
        for tracer in self.tracers[1:]:
            parts = [p for p, _ in tracer.map(partial(self._linearize, tracer), chunk.x, index)]
            means.append(torch.cat([part[1] for part in parts]))
            jacobians.append(concatenate([part[2] for part in parts]))
        return torch.stack(means, -1).double(), jacobians

    def _labels(self, batch: Batch, rows: slice, mean: Tensor) -> tuple[Tensor, Tensor]:
        layout = self.network.layout
        try:
            y, weight = observed(*labels_of(batch, rows), mean, layout)
        except ValueError as error:
            hint = f" With spread={layout.spread!r} the model has {mean.shape[-1]} means per row."
            raise ValueError(f"{error}{hint} If that is wrong, set `spread`.") from None
        return y, torch.ones_like(y) if weight is None else weight
