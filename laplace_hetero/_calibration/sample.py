"""A bounded sample of a loader's output positions, with their features, residuals and Jacobians."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER, Batch, check_targets, labels_of, observed
from .._network.readout import Readout, padding_mask, summaries
from .._network.tracer import Chunk, Tracer
from .anchor import KeptRows

# A sample holds at most this many numbers, and this many positions. It gives up its Jacobians
# before it has fewer than the last number of positions.
_MOST_ELEMENTS, _MOST_POSITIONS, _LEAST_POSITIONS = 2**25, 200_000, 4096


class Sample(NamedTuple):
    """``N`` output positions, of the average of ``M`` networks.

    Attributes
    ----------
    covariates : Tensor
        The first network's readout, ``(N, F)``.
    y, weight : Tensor
        ``(N, K)`` in float64. A missing label is the mean, with weight 0.
    means : Tensor
        ``(N, K, M)`` in float64.
    row : Tensor
        The number of each position's row in the loader, ``(N,)``.
    jacobians : list of Jacobian
        Of each network's mean; empty if they were too large to keep.
    """

    covariates: Tensor
    y: Tensor
    weight: Tensor
    means: Tensor
    row: Tensor
    jacobians: list[Jacobian]

    @property
    def residuals(self) -> Tensor:
        return self.y - self.means.mean(-1)

    def take(self, positions: Tensor) -> "Sample":
        positions = positions.to(self.weight.device)
        tensors = (part[positions] for part in self[:5])
        return Sample._make([*tensors, [jacobian.take(positions) for jacobian in self.jacobians]])


def join(samples: Sequence[Sample]) -> Sample:
    """Return the positions of all the samples, in order."""
    *tensors, jacobians = zip(*samples)
    return Sample._make([*map(torch.cat, tensors), list(map(concatenate, zip(*jacobians)))])


class Reader:
    """Runs the networks over loaders, and notes which of the readout's taps cannot be relied on."""

    def __init__(self, tracers: list[Tracer]) -> None:
        self.tracers, self.network = tracers, tracers[0].network
        self.failed: set[int] = set()
        self.lengths: dict[int, set[int]] = defaultdict(set)

    def _features(self, chunk: Chunk, jacobian: Jacobian) -> Tensor:
        network, shape = self.network, chunk.output.shape[:-1]
        parts = network.readout.features(chunk.seen, chunk.x, chunk.output, jacobian, network.names)
        for index, tap in enumerate(network.readout.taps):
            if parts[index] is None:
                self.failed.add(index)
                parts[index] = chunk.output.new_zeros(*shape, tap.width)
            elif tap.how == "pooled" and padding_mask(chunk.x, chunk.seen[tap.layer]) is None:
                # Sequences of changing length may be padded, which must not move the noise.
                is_image = chunk.seen[tap.layer].ndim > 3
                self.lengths[index].add(0 if is_image else chunk.seen[tap.layer].shape[1])
        return network.readout.covariates(parts)

    def reliable(self, with_gains: bool) -> tuple[Readout, Tensor]:
        """Return the readout without the taps that failed, and the columns that it keeps."""
        readout, layout = self.network.readout, self.network.layout
        failed = self.failed | {index for index, seen in self.lengths.items() if len(seen) > 1}
        widths = readout.widths(layout)
        keeps = [*(index not in failed for index in range(len(widths) - 1)), with_gains]
        columns = [keep for keep, width in zip(keeps, widths) for _ in range(width)]
        taps = tuple(tap for tap, keep in zip(readout.taps, keeps) if keep)
        return readout._replace(taps=taps, gains=with_gains), torch.tensor(
            columns, device=self.network.device
        )

    def _linearize(
        self, tracer: Tracer, chunk: Chunk
    ) -> tuple[tuple[Chunk, Tensor, Jacobian], list[Tensor]]:
        layout, output = tracer.network.layout, chunk.output.to(tracer.network.dtype)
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
    ) -> Iterator[Sample]:
        """Yield the labelled positions of parsed batches, a few at a time.

        ``kept`` is offered each row's input, and ``rows_of`` its summary.
        """
        first, start = self.tracers[0], 0
        for index, raw in batches:
            rows = torch.arange(
                start, start := start + len(torch.atleast_1d(raw.y)), device=self.network.device
            )
            for _, batch in self.network.batches.trimmed([(index, raw)]):
                check_targets(batch.y, batch.weight, index)
                if raw.weight is not None and len(batch.y) < len(raw.y):
                    rows = rows[raw.weight.reshape(len(rows), -1).any(1).to(rows.device)]
                for (chunk, mean, jacobian), _ in first.map(
                    partial(self._linearize, first), batch.x, index
                ):
                    means, jacobians = self._all_members(chunk, mean, jacobian, index)
                    y, weight = self._labels(batch, chunk.rows, means.mean(-1))
                    if kept is not None:
                        kept.offer(chunk.x, weight)
                    covariates = self._features(chunk, jacobian)
                    if rows_of is not None:
                        own = summaries(covariates, chunk.x, self.network.readout.axes)
                        rows_of.add(own := own[weight.flatten(1).any(1)], len(own))
                    sample = Sample(
                        covariates=covariates.flatten(0, -2),
                        y=y.flatten(0, -2),
                        weight=weight.flatten(0, -2),
                        means=means.flatten(0, -3),
                        row=rows[chunk.rows].repeat_interleave(y.shape[1:-1].numel()),
                        jacobians=jacobians,
                    )
                    # The copy outlives a loader that refills its tensors.
                    if weight.any():
                        yield sample.take(sample.weight.any(1).nonzero().squeeze(1))

    def _all_members(
        self, chunk: Chunk, mean: Tensor, jacobian: Jacobian, index: int
    ) -> tuple[Tensor, list[Jacobian]]:
        means, jacobians = [mean], [jacobian]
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


def draw_sample(samples: Iterable[Sample], needs_jacobians: bool) -> tuple[Sample, float]:
    """Return a uniform sample of bounded size, and the share of the positions that it holds."""
    reservoir: Reservoir[Sample] = Reservoir(_MOST_POSITIONS, 0, join, Sample.take)
    too_wide = False
    for sample in samples:
        count = len(sample.y)
        plain = sum(part.numel() for part in sample[:5]) // count
        blocks = {id(t): t for j in sample.jacobians for b in j.blocks for t in b if t is not None}
        room = _MOST_ELEMENTS // (plain + sum(part.numel() for part in blocks.values()) // count)
        too_wide |= room < min(_LEAST_POSITIONS, reservoir.seen + count) and not needs_jacobians
        if too_wide:
            sample, room = sample._replace(jacobians=[]), _MOST_ELEMENTS // plain
            reservoir.parts = [part._replace(jacobians=[]) for part in reservoir.parts]
        reservoir.capacity = max(1, min(reservoir.capacity, room))
        reservoir.add(sample, count)
    if not reservoir.seen:
        raise ValueError(EMPTY_LOADER)
    return reservoir.sample(), min(1.0, reservoir.capacity / reservoir.seen)


def first_copies(sample: Sample) -> Tensor:
    """Return, for each position, the first one with the same labels, mean and features.

    The same row may come out a little differently in another batch, so that allows for rounding.
    """

    def mixed(values: Tensor) -> Tensor:
        return values @ (2 + torch.arange(values.shape[1], device=values.device).to(values).sin())

    known = sample.weight > 0
    labels = (sample.y.where(known, 0.1).contiguous().view(torch.long) * _odd(known)).sum(1)
    inputs = mixed(sample.covariates / sample.covariates.abs().amax(0).clamp(min=1e-30))
    order = inputs.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    slack = 16 * torch.finfo(inputs.dtype).eps * sample.covariates.shape[1] ** 0.5
    starts = (labels[order].diff() != 0) | (inputs[order].diff().abs() > slack)
    group = torch.cat([starts.new_zeros(1), starts]).cumsum(0)
    firsts = order.scatter_reduce(0, group, order, "amin", include_self=False)
    return firsts[group][order.argsort()]


def _odd(like: Tensor) -> Tensor:
    return torch.arange(1, like.shape[1] + 1, device=like.device) ** 3 * 2654435761 | 1


def merged(sample: Sample) -> Sample:
    """Return the sample with the copies of a position as its weight."""
    if not len(sample.y):
        return sample
    firsts = first_copies(sample)
    weight = torch.zeros_like(sample.weight).index_add_(0, firsts, sample.weight)
    kept = firsts.unique()
    return sample if len(kept) == len(firsts) else sample._replace(weight=weight).take(kept)
