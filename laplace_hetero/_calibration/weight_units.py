"""The units of a trained network's weights, so that one prior precision can suit them all.

A layer may have the data's units folded into it, such as a last layer that predicts dollars. Two
rules make the prior independent of those units. A layer with a very large or very small gain is
measured in units of that gain, and a very large bias is its own prior mean. The *gain* is the root
mean square of the layer's weights, times the square root of its number of inputs (which is 1 for an
embedding).
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._network.network import Network

# A gain is unusual beyond this factor from 1, and a bias is large beyond this many of its units.
_USUAL = 10.0
# These layers read one row of their weight, and do not sum over it.
_LOOKUPS = nn.Embedding, nn.EmbeddingBag


class WeightUnits(NamedTuple):
    """The prior's scale for each weight tensor in the posterior, and the prior mean ``(P,)``."""

    scales: list[float]
    center: Tensor

    @property
    def uniform(self) -> bool:
        return all(scale == 1 for scale in self.scales)

    def scaled(self, jacobian: Jacobian) -> Jacobian:
        """Return the Jacobian with respect to the weights divided by their scales."""
        if self.uniform:
            return jacobian
        pairs = zip(jacobian.blocks, self.scales)
        blocks = [Block(grads.double() * scale, inputs) for (grads, inputs), scale in pairs]
        return Jacobian(blocks, jacobian.by_target)

    def restored(self, step: Tensor, sizes: list[int]) -> Tensor:
        """Turn a step in the weights divided by their scales into one in the original weights."""
        return torch.cat([part * scale for part, scale in zip(step.split(sizes), self.scales)])


def weight_units(network: Network, last_layers: Collection[str]) -> WeightUnits:
    """Return a prior scale for each weight tensor in the posterior, and the prior mean.

    A matrix whose gain (its root mean square times the root of its fan-in) is far from 1 has that
    gain as its scale, and a very large bias is its own prior mean. The bias of one of the
    ``last_layers`` has the scale of that layer's weights. All else, and any subnetwork, has the
    scale 1 and the mean 0.
    """
    if network.columns is not None:
        return WeightUnits([1.0], torch.zeros_like(network.vector()))

    gains: dict[str, float] = {}
    scales = []
    centers = []
    for name, weight in zip(network.names, network.weights):
        layer = name.rpartition(".")[0]
        values = weight.detach().flatten().to(network.dtype)
        size = float(values.double().square().mean().sqrt())
        if weight.ndim > 1:
            is_lookup = isinstance(network.module.get_submodule(layer), _LOOKUPS)
            gain = size if is_lookup else size * weight[0].numel() ** 0.5
            is_usual = gain == 0 or 1 / _USUAL < gain < _USUAL
            scale = 1.0 if is_usual else gain
            gains[layer] = scale
        elif layer in last_layers:
            scale = gains.get(layer, 1.0)
        else:
            scale = 1.0
        scales.append(scale)
        centers.append(values * (weight.ndim < 2 and size > _USUAL * scale))
    return WeightUnits(scales, torch.cat(centers))
