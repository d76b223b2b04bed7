"""What the estimator needs for a table: units, batches and a network.

Pickled estimators name ``Units`` and ``TableNetwork``, so both must stay importable from here.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._math.predictive import HeteroscedasticPredictive

_EPS = torch.finfo(torch.float64).eps
# Training amplifies rounding, so its data snap to a grid: other units then give the same bits.
_GRID = 2.0**-24
# The bounds on the noise variance, for a target of variance 1.
_LEAST_NOISE, _MOST_NOISE = 1e-12, 10.0


class Units:
    """Standardizes each column of a table. A constant column becomes zero, whatever it holds."""

    def __init__(self, table: Tensor) -> None:
        size = table.abs().amax(0)
        self.varies = table.amax(0) - table.amin(0) > 4 * _EPS * size
        self.center = torch.where(self.varies, table.mean(0), table[0])
        std = table.std(0, correction=0)
        # The first clear deviation points up, so a column's sign is one more unit. The threshold
        # is an odd number that no designed grid of values will hit.
        first = ((table - self.center).abs() > 0.61803 * std).byte().argmax(0, keepdim=True)
        sign = (table.gather(0, first)[0] - self.center).sign()
        self.scale = torch.where(self.varies, sign * std, _EPS * size.clamp(min=1))

    def standardize(self, table: Tensor) -> Tensor:
        return torch.where(self.varies, (table - self.center) / self.scale, 0.0)

    def for_training(self, table: Tensor) -> Tensor:
        return (self.standardize(table) / _GRID).round() * _GRID

    def restore(self, prediction: HeteroscedasticPredictive) -> HeteroscedasticPredictive:
        """Turn a prediction of the columns that vary into one of all, in their own units."""

        def widen(values: Tensor, fill: float) -> Tensor:
            result = values.new_full((len(values), len(self.varies)), fill)
            result[:, self.varies] = values
            return result

        return HeteroscedasticPredictive(
            widen(prediction.mean, 0.0) * self.scale + self.center,
            widen(prediction.aleatoric_variance, 1.0) * self.scale.square(),
            widen(prediction.epistemic_variance, 0.0) * self.scale.square(),
        )


class Rows:
    """Batches of a table, shuffled anew in each pass if there is a generator."""

    def __init__(self, x: Tensor, y: Tensor, size: int, generator: torch.Generator | None) -> None:
        self.x, self.y, self.generator = x, y, generator
        self.count = math.ceil(len(x) / size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.generator is None or self.count == 1:
            return zip(self.x.tensor_split(self.count), self.y.tensor_split(self.count))
        order = torch.randperm(len(self.x), generator=self.generator)
        return ((self.x[rows], self.y[rows]) for rows in order.tensor_split(self.count))


def _linear(inputs: int, outputs: int, generator: torch.Generator) -> nn.Module:
    """Return a float64 layer with torch's usual initialization, drawn from ``generator``."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, dtype=torch.float64)
    for weight in layer.parameters():
        nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5, generator)
    return layer


class TableNetwork(nn.Module):
    """GELU layers, then one layer for the mean and one for the noise, each under its own prior.

    Unlike a natural head's mean, this one is not divided by the precision, so it does not run off
    where the precision falls.
    """

    def __init__(
        self, features: int, widths: Sequence[int], targets: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        sizes = [features, *map(int, widths)]
        self.hidden = nn.ModuleList(_linear(*pair, generator) for pair in pairwise(sizes))
        self.mean = _linear(sizes[-1], targets, generator)
        self.log_precision = _linear(sizes[-1], targets, generator)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = nn.functional.gelu(layer(x))
        # `exp(s) + 1 / most`, which stays finite, as does its gradient.
        precision = self.log_precision(x).clamp(max=-math.log(_LEAST_NOISE)).exp() + 1 / _MOST_NOISE
        return torch.cat([self.mean(x) * precision, -0.5 * precision], -1)
