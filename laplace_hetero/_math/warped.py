"""An asymmetric law: symmetric noise that is skewed, scaled, bent, and clipped to a support."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import rows_per_chunk
from .noise import GAUSSIAN, NoiseFamily

MOST_SKEW = 0.9
_NODES, _REACH = 129, 200.0


def skewed(t: Tensor, skew: Tensor) -> Tensor:
    """Stretch one side by ``1 + skew`` and the other by ``1 - skew``, smoothly, around 0.

    Up to a scale and a shift, this is the sinh-arcsinh map with no change of the tails.
    """
    return t + skew * ((1 + t * t).sqrt() - 1)


def unskewed(z: Tensor, skew: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse of ``skewed``, and the logarithm of the slope of ``skewed`` there."""
    v, rest = z + skew, 1 - skew * skew
    t = (v - skew * (v * v + rest).sqrt()) / rest
    return t, (skew * t * (1 + t * t).rsqrt()).log1p()


class Warp(NamedTuple):
    """The increasing map ``center + slope * expm1(bend * z) / bend`` for each target, ``(K,)``.

    It goes on straight where ``z`` leaves ``[low, high]``, so that nothing explodes far from the
    data, and its result is clipped to ``[floor, ceiling]``.
    """

    center: Tensor
    slope: Tensor
    bend: Tensor
    low: Tensor
    high: Tensor
    floor: Tensor
    ceiling: Tensor

    def _curve(self, z: Tensor) -> Tensor:
        return torch.where(self.bend == 0, z, (self.bend * z).expm1() / self.bend)

    def __call__(self, z: Tensor) -> Tensor:
        inside = z.clamp(self.low, self.high)
        curve = self._curve(inside) + (z - inside) * (self.bend * inside).exp()
        return (self.center + self.slope * curve).clamp(self.floor, self.ceiling)

    def inverse(self, y: Tensor) -> Tensor:
        """Return the ``z`` that gives ``y`` before the clipping."""
        curve = (y - self.center) / self.slope
        inside = curve.clamp(self._curve(self.low), self._curve(self.high))
        z = torch.where(self.bend == 0, inside, (self.bend * inside).log1p() / self.bend)
        return z + (curve - inside) / (1 + self.bend * inside)

    def log_slope(self, z: Tensor) -> Tensor:
        return self.slope.log() + self.bend * z.clamp(self.low, self.high)


class Clip(NamedTuple):
    """A warp that only clips."""

    floor: Tensor
    ceiling: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return z.clamp(self.floor, self.ceiling)

    def inverse(self, y: Tensor) -> Tensor:
        return y

    def log_slope(self, z: Tensor) -> float:
        return 0.0


@lru_cache(maxsize=16)
def _quadrature(family: NoiseFamily) -> tuple[Tensor, Tensor, Tensor]:
    """Return nodes, probabilities and the CDF there, with the variance of the noise exactly."""
    with torch.inference_mode(False):
        axis = math.asinh(_REACH) * torch.linspace(-1, 1, _NODES, dtype=torch.float64, device="cpu")
        nodes = axis.sinh()
        weights = (family.log_prob(nodes) + axis.cosh().log()).softmax(0)
        # What the heaviest tails hold beyond the last nodes goes to those.
        weights[[0, -1]] += (1 - weights @ nodes.square()).clamp(min=0) / (2 * _REACH**2)
        return nodes, weights / weights.sum(), family.cdf(nodes)


class Warped(NamedTuple):
    """The law of ``warp(locs + scales * skewed(t, skews))`` for noise ``t``, each ``(..., K)``.

    An end of the support is a value of its own: ``log_prob`` there is that of its probability.
    The methods are those of ``Mixture``.
    """

    locs: Tensor
    scales: Tensor
    skews: Tensor
    warp: Warp | Clip
    family: NoiseFamily = GAUSSIAN

    @property
    def is_single(self) -> bool:
        """Whether this is known to be a single symmetric component."""
        return False

    @property
    def needs_gradient(self) -> bool:
        return False

    def at_finite(self, t: Tensor) -> Tensor:
        """Return the target for the finite noise ``t``."""
        return self.warp(self.locs + self.scales * skewed(t, self.skews))

    def at(self, t: Tensor) -> Tensor:
        """Return the target for the noise ``t``."""
        if not (infinite := t.isinf()).any():
            return self.at_finite(t)
        return torch.where(infinite, self.warp(t), self.at_finite(t.masked_fill(infinite, 0)))

    def _noise(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise that gives ``value``, and the logarithm of the map's slope there."""
        z = self.warp.inverse(value)
        most = torch.finfo(z.dtype).max ** 0.45
        standard = ((z - self.locs) / self.scales).clamp(-most, most)
        t, log_slope = unskewed(standard, self.skews)
        return t, log_slope + self.scales.log() + self.warp.log_slope(z)

    def log_prob(self, value: Tensor) -> Tensor:
        t, log_slope = self._noise(value)
        below, above = value <= self.warp.floor, value >= self.warp.ceiling
        mass = self.family.cdf(torch.where(above, -t, t)).log()
        result = torch.where(below | above, mass, self.family.log_prob(t) - log_slope)
        return result.masked_fill(
            (value < self.warp.floor) | (value > self.warp.ceiling), -math.inf
        )

    def cdf(self, value: Tensor) -> Tensor:
        mass = self.family.cdf(self._noise(value)[0])
        return mass.masked_fill(value < self.warp.floor, 0).masked_fill(
            value >= self.warp.ceiling, 1
        )

    def levels(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities below ``value``, without and with the value itself."""
        below = self.family.cdf(self._noise(value)[0]).masked_fill(value <= self.warp.floor, 0)
        return below.masked_fill(value > self.warp.ceiling, 1), self.cdf(value)

    def icdf(self, level: Tensor) -> Tensor:
        return self.at(self.family.icdf(level))

    def interval(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        t = self.family.icdf(tail)
        return self.at(t), self.at(-t)

    def normal_scores(self, value: Tensor) -> Tensor:
        """Return the least ``q`` for which ``interval(Phi(-q))`` holds ``value``."""
        t = self._noise(value)[0]
        t = torch.where(value == self.warp.floor, t.clamp(max=0), t)
        t = torch.where(value == self.warp.ceiling, t.clamp(min=0), t)
        scores = GAUSSIAN.icdf(self.family.cdf(-t.abs())).abs()
        return scores.masked_fill((value < self.warp.floor) | (value > self.warp.ceiling), math.inf)

    def expand(self, shape: torch.Size) -> "Warped":
        locs, scales, skews = (part.expand(shape) for part in self[:3])
        return Warped(locs, scales, skews, self.warp, self.family)

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self.at(self.family.sample(self.locs.new_empty(count, *self.locs.shape), generator))

    def _nodes(self, like: Tensor) -> list[tuple[Tensor, ...]]:
        """Return the quadrature in pieces of bounded size, each along a new first axis."""
        parts = (p.to(like).view(-1, *[1] * like.ndim) for p in _quadrature(self.family))
        return list(zip(*(part.split(rows_per_chunk(8 * like.numel())) for part in parts)))

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, by quadrature."""
        median = self.warp(self.locs)
        first, second = torch.zeros_like(median), torch.zeros_like(median)
        for t, weights, _ in self._nodes(median):
            offsets = self.at_finite(t) - median
            first, second = (
                first + (weights * offsets).sum(0),
                second + (weights * offsets**2).sum(0),
            )
        return median + first, (second - first.square()).clamp(min=0)

    def mode(self) -> Tensor:
        """Return the most probable value before the clipping, by a search in the noise."""
        t, grid = torch.zeros_like(self.locs), torch.linspace(-1, 1, 9).to(self.locs)
        for step in 2.0 * 0.25 ** torch.arange(6.0, device="cpu"):
            tries = t + float(step) * grid.view(-1, *[1] * t.ndim)
            density = (
                self.family.log_prob(tries) - (self.skews * tries / (1 + tries**2).sqrt()).log1p()
            )
            t = tries.gather(0, density.argmax(0, keepdim=True)).squeeze(0)
        return self.at_finite(t)

    def entropy(self) -> Tensor:
        pieces = self._nodes(self.locs)
        terms = [(w * self.log_prob(self.at(t)).nan_to_num()).sum(0) for t, w, _ in pieces]
        return -torch.stack(terms).sum(0)

    def crps(self, value: Tensor) -> Tensor:
        """Return twice the pinball loss of the quantiles, averaged over their levels."""
        value = value.expand(torch.broadcast_shapes(value.shape, self.locs.shape))
        total = torch.zeros_like(value)
        for t, weights, levels in self._nodes(value):
            total = total + (weights * pinball(value - self.at(t), levels)).sum(0)
        return 2 * total


def pinball(error: Tensor, levels: Tensor) -> Tensor:
    """Return the pinball loss of quantiles at ``levels``, for ``error = y - quantile``."""
    return error * (levels - (error < 0).to(error.dtype))
