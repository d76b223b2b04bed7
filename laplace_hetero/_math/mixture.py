"""Elementwise mixtures of Gaussians: density, quantiles, draws and CRPS."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import rows_per_chunk
from .natural import HALF_LOG_2PI


def _normal_cdf(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-z / math.sqrt(2))


def _expected_distance(loc: Tensor, scale: Tensor) -> Tensor:
    """Return ``E|X|`` for ``X ~ N(loc, scale^2)``."""
    z = loc / scale
    return loc * torch.erf(z / math.sqrt(2)) + 2 * scale * torch.exp(-0.5 * z * z - HALF_LOG_2PI)


class Mixture(NamedTuple):
    """``M`` Gaussians per element: ``weights`` is ``(M,)``; ``locs``, ``scales`` ``(..., M)``."""

    weights: Tensor
    locs: Tensor
    scales: Tensor

    def _standardize(self, value: Tensor) -> Tensor:
        return (value.unsqueeze(-1) - self.locs) / self.scales

    def log_prob(self, value: Tensor) -> Tensor:
        each = -0.5 * self._standardize(value).square() - self.scales.log() - HALF_LOG_2PI
        return torch.logsumexp(each + self.weights.log(), -1)

    def cdf(self, value: Tensor) -> Tensor:
        return (_normal_cdf(self._standardize(value)) * self.weights).sum(-1).clamp(max=1)

    def icdf(self, level: Tensor) -> Tensor:
        """Bisect between the components' own quantiles, which bracket the mixture's."""
        own = self.locs + self.scales * torch.special.ndtri(level).unsqueeze(-1)
        if len(self.weights) == 1:
            return own.squeeze(-1)
        # Components can differ by many orders of magnitude, so bisect on an asinh axis.
        unit, narrowest = self.scales.min(-1, keepdim=True)
        center, unit = self.locs.gather(-1, narrowest).squeeze(-1), unit.squeeze(-1)
        low, high = (torch.asinh((end - center) / unit) for end in (own.amin(-1), own.amax(-1)))
        for _ in range(64):
            middle = 0.5 * (low + high)
            below = self.cdf(center + unit * middle.sinh()) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return center + unit * high.sinh()

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Return independent draws, ``(count, ...)``."""
        like = self.locs.new_empty(*self.locs.shape[:-1], count)
        uniform = torch.empty_like(like).uniform_(generator=generator)
        chosen = torch.bucketize(uniform, self.weights.cumsum(0)[:-1], right=True)
        noise = like.normal_(generator=generator)
        return (self.locs.gather(-1, chosen) + self.scales.gather(-1, chosen) * noise).movedim(
            -1, 0
        )

    def crps(self, value: Tensor) -> Tensor:
        """Return ``E|X - value| - E|X - X'| / 2``."""
        score = _expected_distance(self.locs - value.unsqueeze(-1), self.scales) @ self.weights
        step = rows_per_chunk(self.locs.numel())
        for weights, locs, scales in zip(*(part.split(step, -1) for part in self)):
            gaps = locs.unsqueeze(-1) - self.locs.unsqueeze(-2)
            spreads = torch.hypot(scales.unsqueeze(-1), self.scales.unsqueeze(-2))
            score = score - 0.5 * _expected_distance(gaps, spreads) @ self.weights @ weights
        return score
