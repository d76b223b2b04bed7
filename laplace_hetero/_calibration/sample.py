"""What is kept of a trained network's rows: residuals, covariates and the mean's Jacobian."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian, concatenate
from .._math.natural import count_targets, mean_direction
from .._math.reservoir import Reservoir
from .._network.batches import EMPTY_LOADER, Batch, check_targets, labels_of, observed
from .._network.inputs import is_row_tensor, tensors
from .._network.learned_noise import WithLearnedNoise
from .._network.tracer import Chunk, Tracer

# A sample holds at most this many numbers, and this many positions.
_MOST_ELEMENTS, _MOST_POSITIONS = 2**25, 200_000


class Sample(NamedTuple):
    """Output positions: the last layers' inputs, the model's own outputs, and ``(N, K)`` labels.

    ``features`` has no columns if some batch had none to give.
    """

    features: Tensor
    outputs: Tensor
    residuals: Tensor
    weight: Tensor
    jacobian: Jacobian

    @property
    def covariates(self) -> Tensor:
        return torch.cat([self.features, self.outputs], 1)

    def take(self, positions: Tensor) -> "Sample":
        positions = positions.to(self.weight.device)
        features, outputs, residuals, weight = (part[positions] for part in self[:4])
        return Sample(features, outputs, residuals, weight, self.jacobian.take(positions))


def join(samples: Sequence[Sample]) -> Sample:
    """Return the positions of all the samples, in order."""
    width = min(sample.features.shape[1] for sample in samples)
    features = torch.cat([sample.features[:, :width] for sample in samples])
    outputs, residuals, weight = (torch.cat(parts) for parts in zip(*(s[1:4] for s in samples)))
    return Sample(features, outputs, residuals, weight, concatenate([s.jacobian for s in samples]))


def stream(tracer: Tracer, batches: Iterator[tuple[int, Batch]]) -> Iterator[Sample]:
    """Yield all the positions of a ``WithLearnedNoise`` network that has no noise model yet."""
    network = tracer.network
    module = network.module
    assert isinstance(module, WithLearnedNoise)

    def work(
        batch: Batch, seen: dict[int | None, tuple[Tensor | None, Tensor]], chunk: Chunk
    ) -> tuple[Sample, list[Tensor]]:
        # A Jacobian may run the network again, so a chunk's covariates are read once, before it.
        features, outputs = seen.setdefault(chunk.rows.start, module.latest[-1])
        mean, precision = chunk.moments(network.dtype)
        shape = (*chunk.output.shape[:-1], count_targets(chunk.output))
        try:
            y, weight = observed(*labels_of(batch, chunk.rows), mean.double().view(shape))
        except ValueError as error:
            hint = f" With spread={module.spread!r} the model has {shape[-1]} means per row."
            raise ValueError(f"{error}{hint} If that is wrong, set `spread`.") from None
        residuals = y.reshape(mean.shape) - mean
        weight = torch.ones_like(residuals) if weight is None else weight.reshape(mean.shape)
        outputs = outputs.detach().flatten(0, -2)
        features = outputs[:, :0] if features is None else features.detach().flatten(0, -2)
        jacobian = chunk.jacobian(mean_direction(mean, precision), False)
        return Sample(features, outputs, residuals, weight, jacobian), [residuals, outputs]

    for index, batch in batches:
        for sample, finite in tracer.map(partial(work, batch, {}), batch.x, index):
            if not finite:
                check_targets(batch.y, batch.weight, index)
                if not sample.outputs.isfinite().all():
                    raise ValueError(
                        f"In batch {index} the model's {module.spread} is negative or NaN. Check "
                        "that `spread` says what the model returns."
                    )
            yield sample


def draw_sample(samples: Iterator[Sample]) -> tuple[Sample, bool]:
    """Return a uniform sample of bounded size, and whether it holds every position."""
    reservoir: Reservoir[Sample] = Reservoir(_MOST_POSITIONS, 0, join, Sample.take)
    for sample in samples:
        held = [*sample[:4], *(part for block in sample.jacobian.blocks for part in block)]
        width = sum(part[0].numel() for part in held if part is not None)
        reservoir.capacity = max(1, min(reservoir.capacity, _MOST_ELEMENTS // width))
        reservoir.add(sample, len(sample.weight))
    if not reservoir.seen:
        raise ValueError(EMPTY_LOADER)
    return reservoir.sample(), reservoir.seen <= reservoir.capacity


def row_hashes(batch: Batch, without_labels: object) -> Tensor:
    """Return an integer per row that is the same for the same input and target, in any batch."""
    rows = len(batch.y)
    total = torch.zeros(rows, dtype=torch.long, device="cpu")
    for part in (*tensors(without_labels), batch.y.nan_to_num()):  # type: ignore[arg-type]
        if is_row_tensor(part, rows):
            bits = part.detach().real.reshape(rows, -1).float().contiguous().view(torch.int32)
            factors = torch.arange(1, bits.shape[1] + 1, device=bits.device) ** 3 * 2654435761 | 1
            total = total * 1_000_003 + (bits * factors).sum(1).cpu()
    return total
