"""One pass of the networks over a loader, which gives labels, means, features and Jacobians."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import Batch, check_targets, labels_of, targets_and_weights
from .._network.readout import Readout, summaries
from .._network.tracer import Chunk, Tracer
from .kept_rows import KeptRows
from .overlap import row_keys
from .positions import Positions

# Maps the `row_keys` of a batch and its labels' weights to the weights to use.
Reweigh = Callable[[Tensor, Tensor], Tensor]


class Reader:
    """Runs the networks over loaders, and collects labels, means, features and Jacobians.

    ``failed`` collects the indices of the layers that the noise model is to read, but that gave no
    features for some batch. Their features are filled with zeros, and ``reliable`` drops them
    afterwards.
    """

    def __init__(self, tracers: list[Tracer]) -> None:
        self.tracers = tracers
        self.network = tracers[0].network
        self.failed: set[int] = set()

    def _features(self, chunk: Chunk, jacobian: Jacobian) -> Tensor:
        """Return the noise model's input features for a chunk of rows, on a last axis.

        A layer that gave no features is noted in ``failed``, and its columns are zeros.
        """
        network = self.network
        shape = chunk.output.shape[:-1]
        parts = network.readout.features(chunk.seen, chunk.x, chunk.output, jacobian, network.names)
        for index, tap in enumerate(network.readout.taps):
            if parts[index] is None:
                self.failed.add(index)
                parts[index] = chunk.output.new_zeros(*shape, tap.width)
        return network.readout.covariates(parts)

    def reliable(self) -> tuple[Readout, Tensor]:
        """Return the noise model's feature sources, less the layers that failed on some batch.

        The second result is a mask of the feature columns that remain.
        """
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
        """Return ``(chunk, mean, the mean's Jacobian)`` for a chunk of rows, and the raw output.

        The raw output is for the ``tracer``, which ran the network, to check.
        """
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
        """Yield the batches' labelled data points, with their features, means and Jacobians.

        ``kept`` samples the rows' raw inputs, and ``row_summaries`` one feature vector for each
        row. ``reweigh`` gets hash keys that identify the rows, and their labels' weights, and
        returns the weights to use.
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
        """Return hash keys of each row's labels and predicted mean, which identify its copies.

        A mean in half precision has too few values to tell rows apart, so the network's features
        ``covariates`` then enter too.
        """
        if self.network.half_dtype:
            mean = mean.abs() + covariates.abs().mean(-1, keepdim=True)
        return row_keys(y, weight, mean)

    def _all_members(
        self, chunk: Chunk, mean: Tensor, jacobian: Jacobian, index: int
    ) -> tuple[Tensor, list[Jacobian]]:
        """Return the ``M`` networks' means ``(B, ..., K, M)`` and Jacobians, given the first's."""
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
            return targets_and_weights(*labels_of(batch, rows), mean, layout)
        except ValueError as error:
            hint = f" With spread={layout.spread!r} the model has {mean.shape[-1]} means per row."
            raise ValueError(f"{error}{hint} If that is wrong, set `spread`.") from None
