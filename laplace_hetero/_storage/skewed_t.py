"""The predictive of storage formats 2 and 3: a skewed Student-t, transformed and clipped."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .._math.noise import GAUSSIAN, NoiseFamily
from .._math.warp import Clip, Warp

# The bound on a skew. At 1, `skewed` would flatten one side and lose its inverse.
MOST_SKEW = 0.9
# The quadrature's number of nodes, and its outermost node in standard deviations of the noise.
_NODES = 129
_REACH = 200.0


def skewed(t: Tensor, skew: Tensor) -> Tensor:
    """Stretch one side by ``1 + skew`` and the other by ``1 - skew``, smoothly, around 0.

    Up to a scale and a shift, this is the sinh-arcsinh map with no change of the tails.
    """
    return t + skew * ((1 + t * t).sqrt() - 1)


def unskewed(z: Tensor, skew: Tensor) -> tuple[Tensor, Tensor]:
    """Solve ``z = t + skew * (sqrt(1 + t^2) - 1)``, and return ``t`` and ``log(dz / dt)``."""
    v = z + skew
    rest = 1 - skew * skew
    t = (v - skew * (v * v + rest).sqrt()) / rest
    return t, (skew * t * (1 + t * t).rsqrt()).log1p()


@lru_cache(maxsize=16)
def _quadrature(family: NoiseFamily) -> tuple[Tensor, Tensor, Tensor]:
    """Return nodes, weights and the CDF at the nodes, for expectations over standardized noise.

    The nodes are evenly spaced in ``asinh(t)``, and the weights keep the noise's variance of 1.
    """
    with torch.inference_mode(False):
        axis = math.asinh(_REACH) * torch.linspace(-1, 1, _NODES, dtype=torch.float64, device="cpu")
        nodes = axis.sinh()
        weights = (family.log_prob(nodes) + axis.cosh().log()).softmax(0)
        # What the heaviest tails hold beyond the last nodes goes to those.
        weights[[0, -1]] += (1 - weights @ nodes.square()).clamp(min=0) / (2 * _REACH**2)
        return nodes, weights / weights.sum(), family.cdf(nodes)


class Warped(NamedTuple):
    """The distribution of ``warp(locs + scales * skewed(t, skews))`` for standardized noise ``t``.

    The three tensors are ``(..., K)``. ``skewed`` stretches one side of the noise, and ``warp`` is
    a monotone map to the targets' units that clips to their support. The clipping puts a point mass
    on each end of the support, and ``log_prob`` there is the logarithm of that mass. The methods
    match those of ``Mixture``.
    """

    locs: Tensor
    scales: Tensor
    skews: Tensor
    warp: Warp | Clip
    family: NoiseFamily = GAUSSIAN

    @property
    def is_single(self) -> bool:
        """Whether this is known to be one symmetric Gaussian or Student-t, which it never is."""
        return False

    @property
    def needs_gradient(self) -> bool:
        return False

    def at_finite(self, t: Tensor) -> Tensor:
        """Return the target's value at the finite standardized noise ``t``: skewed and warped."""
        return self.warp(self.locs + self.scales * skewed(t, self.skews))

    def at(self, t: Tensor) -> Tensor:
        """Return the target's value at the standardized noise ``t``, which may be infinite."""
        infinite = t.isinf()
        if not infinite.any():
            return self.at_finite(t)
        return torch.where(infinite, self.warp(t), self.at_finite(t.masked_fill(infinite, 0)))

    def _noise(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardized noise ``t`` that gives ``value``, and ``log(d value / dt)``."""
        z = self.warp.inverse(value)
        most = torch.finfo(z.dtype).max ** 0.45
        standard = ((z - self.locs) / self.scales).clamp(-most, most)
        t, log_slope = unskewed(standard, self.skews)
        return t, log_slope + self.scales.log() + self.warp.log_slope(z)

    def log_prob(self, value: Tensor) -> Tensor:
        t, log_slope = self._noise(value)
        below = value <= self.warp.floor
        above = value >= self.warp.ceiling
        mass = self.family.cdf(torch.where(above, -t, t)).log()
        result = torch.where(below | above, mass, self.family.log_prob(t) - log_slope)
        outside = (value < self.warp.floor) | (value > self.warp.ceiling)
        return result.masked_fill(outside, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        mass = self.family.cdf(self._noise(value)[0])
        mass = mass.masked_fill(value < self.warp.floor, 0)
        return mass.masked_fill(value >= self.warp.ceiling, 1)

    def levels(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``P(Y < value)`` and ``P(Y <= value)``."""
        below = self.family.cdf(self._noise(value)[0]).masked_fill(value <= self.warp.floor, 0)
        return below.masked_fill(value > self.warp.ceiling, 1), self.cdf(value)

    def icdf(self, level: Tensor) -> Tensor:
        return self.at(self.family.icdf(level))

    def interval(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        t = self.family.icdf(tail)
        return self.at(t), self.at(-t)

    def masses(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities below, at and above ``value``."""
        below, including = self.levels(value)
        return below, including - below, 1 - including

    def at_score(self, score: Tensor) -> Tensor:
        """Return the quantile at the level that a standard normal ``score`` has."""
        return self.at(-score.sign() * self.family.icdf(GAUSSIAN.cdf(-score.abs())))

    def moved(self, draws: Tensor, to: Tensor) -> Tensor:
        return to.clamp(self.warp.floor, self.warp.ceiling)

    def expand(self, shape: torch.Size) -> "Warped":
        locs, scales, skews = (part.expand(shape) for part in self[:3])
        return Warped(locs, scales, skews, self.warp, self.family)

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self.at(self.family.sample(self.locs.new_empty(count, *self.locs.shape), generator))

    def _nodes(self, like: Tensor) -> list[tuple[Tensor, ...]]:
        """Return the quadrature rule in chunks of bounded size, on a new axis before ``like``'s."""
        parts = (p.to(like).view(-1, *[1] * like.ndim) for p in _quadrature(self.family))
        return list(zip(*(part.split(rows_per_chunk(8 * like.numel())) for part in parts)))

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, by quadrature."""
        median = self.warp(self.locs)
        first = torch.zeros_like(median)
        second = torch.zeros_like(median)
        for t, weights, _ in self._nodes(median):
            offsets = self.at_finite(t) - median
            first = first + (weights * offsets).sum(0)
            second = second + (weights * offsets**2).sum(0)
        return median + first, (second - first.square()).clamp(min=0)

    def mode(self) -> Tensor:
        """Return the density's mode before clipping to the support, by a refined grid search."""
        if not isinstance(self.warp, Clip):
            raise NotImplementedError("The mode of this predictive is unknown. Use `icdf(0.5)`.")
        t = torch.zeros_like(self.locs)
        grid = torch.linspace(-1, 1, 9).to(self.locs)
        for step in 2.0 * 0.25 ** torch.arange(6.0, device="cpu"):
            tries = t + float(step) * grid.view(-1, *[1] * t.ndim)
            log_slope = (self.skews * tries / (1 + tries**2).sqrt()).log1p()
            density = self.family.log_prob(tries) - log_slope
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
            error = value - self.at(t)
            total = total + (weights * error * (levels - (error < 0).to(error))).sum(0)
        return 2 * total
