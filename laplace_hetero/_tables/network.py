"""The multilayer perceptron behind each model of the tabular ensemble, and a loader for it."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._network.batches import Batch

# The bounds on the noise variance, for a target of variance 1.
_LEAST_NOISE = 1e-12
_MOST_NOISE = 10.0


class Batches:
    """A loader of batches of at most ``size`` rows. A ``generator`` shuffles them in each pass."""

    def __init__(self, rows: Batch, size: int, generator: torch.Generator | None) -> None:
        self.rows = rows
        self.generator = generator
        self.count = math.ceil(len(rows.y) / size)

    def __iter__(self) -> Iterator[Batch]:
        if self.count == 1:
            return iter([self.rows])
        total = len(self.rows.y)
        if self.generator is None:
            order = torch.arange(total)
        else:
            order = torch.randperm(total, generator=self.generator)
        return map(self._batch, order.tensor_split(self.count))

    def _batch(self, index: Tensor) -> Batch:
        x, y, weight = self.rows
        assert isinstance(x, Tensor)
        if weight is None:
            return Batch(x[index], y[index], None)
        return Batch(x[index], y[index], weight[index])


def _linear(inputs: int, outputs: int, generator: torch.Generator) -> nn.Linear:
    """Return a float64 layer with torch's usual initialization, drawn from ``generator``."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, dtype=torch.float64)
    for weight in layer.parameters():
        nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5, generator)
    return layer


def bounded_precision(s: Tensor) -> Tensor:
    """Return the noise precision for the log-precision ``s``, bounded on both sides.

    The noise variance stays between about 1e-12 and 10, so the result and its gradient are finite.
    """
    return s.clamp(max=-math.log(_LEAST_NOISE)).exp() + 1 / _MOST_NOISE


class TableNetwork(nn.Module):
    """GELU layers, then one layer for the mean and one for the noise, each under its own prior.

    The mean is a layer's output itself. A head that outputs natural parameters gets its mean by
    dividing by the noise precision, so that mean can blow up where the precision is small.

    Attributes
    ----------
    least_noise : Tensor, optional
        ``(K,)``: a floor that is added to each target's noise variance.
    """

    least_noise: Tensor | None = None

    def __init__(
        self, features: int, widths: Sequence[int], targets: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        sizes = [features, *map(int, widths)]
        self.hidden = nn.ModuleList(_linear(a, b, generator) for a, b in pairwise(sizes))
        self.mean = _linear(sizes[-1], targets, generator)
        self.log_precision = _linear(sizes[-1], targets, generator)

    def _precision(self, features: Tensor) -> Tensor:
        """Return the noise precision ``(N, K)`` for the last hidden layer's outputs."""
        precision = bounded_precision(self.log_precision(features))
        if self.least_noise is None:
            return precision
        return precision / (1 + precision * self.least_noise)

    def forward(self, x: Tensor) -> Tensor:
        """Return the Gaussian's natural parameters, ``(N, 2 K)``."""
        for layer in self.hidden:
            x = nn.functional.gelu(layer(x))
        precision = self._precision(x)
        return torch.cat([self.mean(x) * precision, -0.5 * precision], -1)

    def linearized(self, x: Tensor) -> tuple[Tensor, Tensor, Jacobian]:
        """Return the mean, the precision and the mean's Jacobian in the trainable weights.

        For a few rows this takes a fraction of the time that tracing the network would.
        """
        steps = []
        for layer in self.hidden:
            preactivation = layer(x)
            steps.append((x, preactivation, layer.weight))
            x = nn.functional.gelu(preactivation)
        mean = self.mean(x)

        # Backpropagate by hand. Each layer has a block for its weight and one for its bias.
        weight = self.mean.weight
        grads = torch.eye(len(weight), dtype=x.dtype).expand(len(x), 1, -1, -1)
        blocks = [Block(grads, x), Block(grads)]
        if self.log_precision.weight.requires_grad:
            zeros = torch.zeros_like(grads)
            blocks += [Block(zeros, x), Block(zeros)]
        for inputs, preactivation, layer_weight in reversed(steps):
            grads = torch.ops.aten.gelu_backward(grads @ weight, preactivation[:, None, None])
            blocks = [Block(grads, inputs), Block(grads), *blocks]
            weight = layer_weight
        return mean, self._precision(x), Jacobian(blocks)

    def kernel(self, x: Tensor) -> Tensor:
        """Return the inner products ``(N, N)`` of the means' gradients, summed over the targets.

        Each parameter tensor's part is multiplied by the mean square of its values.
        """
        total = x.new_zeros(len(x), len(x))
        for (grads, inputs), weight in zip(self.linearized(x)[2].blocks, self.parameters()):
            products = grads.flatten(1) @ grads.flatten(1).T * weight.square().mean()
            if inputs is not None:
                products = products * (inputs @ inputs.T)
            total += products
        return total
