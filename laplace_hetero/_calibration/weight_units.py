"""The units that a trained network's weights are in, so that one prior can suit them all.

A layer may have the data's units folded into it, such as a last layer that predicts dollars.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._network.network import Network

# A layer whose gain is within this factor of 1 has no units of its own.
_USUAL = 10.0
# These layers read one row of their weight, and do not sum over it.
_LOOKUPS = nn.Embedding, nn.EmbeddingBag


class WeightUnits(NamedTuple):
    """A scale for each covered tensor, and a centre ``(P,)`` for each covered weight."""

    scales: list[float]
    center: Tensor

    @property
    def uniform(self) -> bool:
        return all(scale == 1 for scale in self.scales)

    def scaled(self, jacobian: Jacobian) -> Jacobian:
        """Return the Jacobian in the weights over their scales."""
        if self.uniform:
            return jacobian
        pairs = zip(jacobian.blocks, self.scales)
        blocks = [Block(grads.double() * scale, inputs) for (grads, inputs), scale in pairs]
        return Jacobian(blocks, jacobian.by_target)

    def restored(self, step: Tensor, sizes: list[int]) -> Tensor:
        """Turn a step in the scaled weights into one in the weights."""
        return torch.cat([part * scale for part, scale in zip(step.split(sizes), self.scales)])


def weight_units(network: Network, last_layers: Collection[str]) -> WeightUnits:
    """Return a layer's gain as its scale if that is unusual, and a large bias as its own centre."""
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
            scale = gains[layer] = 1.0 if gain == 0 or 1 / _USUAL < gain < _USUAL else gain
        else:
            scale = gains.get(layer, 1.0) if layer in last_layers else 1.0
        scales.append(scale)
        centers.append(values * (weight.ndim < 2 and size > _USUAL * scale))
    return WeightUnits(scales, torch.cat(centers))
