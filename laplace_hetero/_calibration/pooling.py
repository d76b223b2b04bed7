"""One prediction from several members, whose disagreement is epistemic."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Opinion(NamedTuple):
    """A prediction of the standardized targets, each part ``(N, K)`` or stacked ``(M, N, K)``.

    ``lean`` is the skew before its link. ``laplace`` and ``disagreement`` are epistemic variances.
    """

    location: Tensor
    log_noise: Tensor
    lean: Tensor
    laplace: Tensor
    disagreement: Tensor

    def take(self, index: int | slice | Tensor) -> "Opinion":
        return Opinion(*(part[index] for part in self))

    @property
    def parts(self) -> Tensor:
        return torch.stack([self.laplace, self.disagreement], -1)


def stacked(opinions: Sequence[Opinion]) -> Opinion:
    return Opinion(*map(torch.stack, zip(*opinions)))


def joined(opinions: Sequence[Opinion]) -> Opinion:
    return Opinion(*map(torch.cat, zip(*opinions)))


def _average(weights: Tensor, values: Tensor) -> Tensor:
    return (weights @ values.flatten(1)).view(*weights.shape[:-1], *values.shape[1:])


def pooled(each: Opinion, weights: Tensor, noise_weights: Tensor, factor: float = 1.0) -> Opinion:
    """Average stacked opinions. The variance of their locations, times ``factor``, is added."""
    location = _average(weights, each.location)
    spread = each.disagreement + factor * (each.location - location).square()
    noise = _average(noise_weights, each.log_noise), _average(noise_weights, each.lean)
    return Opinion(location, *noise, _average(weights, each.laplace), _average(weights, spread))


def pooled_alike(each: Opinion, weights: Tensor) -> Opinion:
    """Pool networks of one kind, with a disagreement that means the same for two as for many."""
    overlap = min(0.5, float(weights @ weights))
    return pooled(each, weights, weights, (1 + overlap) / (1 - overlap))
