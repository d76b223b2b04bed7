"""Increasing maps from a mixture's variable to a target's units, clipped to the target's bounds."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .noise import GAUSSIAN

# A Gaussian is taken to end this many standard deviations from its mean.
_REACH = 8.0
# The Gauss-Legendre nodes and weights for the moments of a warped Gaussian.
_RULE = np.polynomial.legendre.leggauss(32)


def _standardized(value: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Return ``(value - loc) / scale`` clipped to ``+-_REACH``; gradients stay finite at inf."""
    reach = _REACH * scale
    return torch.maximum(torch.minimum(value - loc, reach), -reach) / scale


def _normal_cdf(z: Tensor) -> Tensor:
    return 0.5 + 0.5 * torch.erf(z / math.sqrt(2))  # ONNX has no `erfc`.


class Clip(NamedTuple):
    """The identity, clipped to ``floor`` and ``ceiling``, which may be infinite."""

    floor: Tensor
    ceiling: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return z.clamp(self.floor, self.ceiling)

    def inverse(self, y: Tensor) -> Tensor:
        return y

    def inside(self, mean: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
        """Turn Gaussian ``errors`` of a ``mean`` into draws that stay within the bounds.

        The draws' distance from the nearer bound is log-normal, with the same mean and
        ``variance``.
        """
        to_bound = torch.where(
            mean - self.floor < self.ceiling - mean, mean - self.floor, mean - self.ceiling
        )
        tiny = torch.finfo(mean.dtype).tiny ** 0.4
        usable = to_bound.isfinite() & (to_bound.abs() > tiny)
        distance = to_bound.where(usable, 1)

        std = (variance + tiny**2).sqrt()
        log_std = ((std / distance).clamp(-1e15, 1e15).square() + tiny).log1p().sqrt()
        logs = log_std * errors / std * distance.sign() - log_std.square() / 2
        return self(mean + (distance * logs.expm1()).where(usable, errors))

    def log_slope(self, z: Tensor) -> float:
        return 0.0

    def moments(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of a clipped Gaussian, in closed form."""
        median = torch.maximum(torch.minimum(loc, self.ceiling), self.floor)
        low = _standardized(self.floor, loc, scale)
        high = _standardized(self.ceiling, loc, scale)
        # Moments about the median lose no digits where nearly all the mass is clipped.
        origin = _standardized(median, loc, scale)
        below = _normal_cdf(low)
        above = _normal_cdf(-high)
        inside = 1 - below - above
        at_low = GAUSSIAN.log_prob(low).exp()
        at_high = GAUSSIAN.log_prob(high).exp()

        first = (low - origin) * below + (high - origin) * above
        first = first - origin * inside + at_low - at_high
        second = (low - origin).square() * below + (high - origin).square() * above
        second = second + (1 + origin.square()) * inside
        second = second + (low - 2 * origin) * at_low - (high - 2 * origin) * at_high
        return median + scale * first, scale.square() * (second - first.square()).clamp(min=0)


class Warp(NamedTuple):
    """The increasing map ``center + slope * expm1(bend * z) / bend``, with parameters ``(K,)``.

    It undoes a shifted logarithm, and is affine for ``bend = 0``. It continues linearly where ``z``
    leaves ``[low, high]``, so that nothing explodes far from the data, and its result is clipped to
    ``[floor, ceiling]``.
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
        """Return the value ``z`` that the warp, without its clipping, maps to ``y``."""
        curve = (y - self.center) / self.slope
        inside = curve.clamp(self._curve(self.low), self._curve(self.high))
        z = torch.where(self.bend == 0, inside, (self.bend * inside).log1p() / self.bend)
        return z + (curve - inside) / (1 + self.bend * inside)

    def log_slope(self, z: Tensor) -> Tensor:
        return self.slope.log() + self.bend * z.clamp(self.low, self.high)

    def moments(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of a warped Gaussian, by Gauss-Legendre quadrature."""
        low = _standardized(self.inverse(self.floor), loc, scale)
        high = _standardized(self.inverse(self.ceiling), loc, scale)
        points, widths = (loc.new_tensor(part).view(-1, *[1] * loc.ndim) for part in _RULE)
        radius = (high - low) / 2
        inside = low + radius * (1 + points)
        masses = radius * widths * GAUSSIAN.log_prob(inside).exp()
        nodes = torch.cat([inside, low[None], high[None]])
        masses = torch.cat([masses, GAUSSIAN.cdf(low)[None], GAUSSIAN.cdf(-high)[None]])

        median = self(loc)
        offsets = self(loc + scale * nodes) - median
        first = (masses * offsets).sum(0)
        return median + first, (masses * (offsets - first).square()).sum(0)
