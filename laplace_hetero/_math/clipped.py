"""The fitted predictive distribution: a warped and clipped Gaussian mixture, plus point masses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .interpolation import interpolate
from .memory import rows_per_chunk
from .mixture import Mixture
from .noise import GAUSSIAN
from .warp import Clip, Warp

# Knots, in standard deviations from each component's mean. Sampling interpolates the quantile
# function between them, and they are the edges of the quadrature's panels.
_KNOTS = (-6.0, -3.9, -2.7, -1.9, -1.2, -0.6, 0.0, 0.6, 1.2, 1.9, 2.7, 3.9, 6.0)
# The Gauss-Legendre nodes and weights of one panel.
_RULE = np.polynomial.legendre.leggauss(3)
# The least probability that the point masses leave to the mixture. It keeps log densities finite.
_MIN_MIXTURE_MASS = 1e-12


class ClippedMixture(NamedTuple):
    """The distribution of ``warp(X)`` for a Gaussian mixture ``X``, plus point masses.

    Clipping puts probability on the ends of the support. There and on a point mass, ``log_prob`` is
    a log probability instead of a log density. The methods are those of ``Mixture``.

    Attributes
    ----------
    weights, locs, scales : Tensor
        The components' weights, means and standard deviations, ``(..., M)``. The weights sum to 1.
    values, chances : Tensor
        The point masses' locations in rising order, and their probabilities, ``(..., A)``. The
        mixture has the rest of the probability.
    warp : Warp or Clip
        The increasing map from ``X`` to the target's units.
    """

    weights: Tensor
    locs: Tensor
    scales: Tensor
    values: Tensor
    chances: Tensor
    warp: Warp | Clip

    @property
    def is_single(self) -> bool:
        return False

    @property
    def needs_gradient(self) -> bool:
        return self._mixture.needs_gradient

    @property
    def _mixture(self) -> Mixture:
        """The Gaussian mixture alone, before it is warped to the target's units and clipped."""
        return Mixture(self.weights, self.locs, self.scales)

    @property
    def _mixture_mass(self) -> Tensor:
        """The probability ``(...)`` that the point masses leave to the mixture."""
        return (1 - self.chances.sum(-1)).clamp(min=_MIN_MIXTURE_MASS)

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> "ClippedMixture":
        """Return the distribution with ``change`` applied to each of its parameter tensors.

        ``change`` sees the batch axes and one more, which counts the mixture's components or the
        point masses, or has length 1 for a parameter of the warp (the map to the target's units).
        """
        warp = type(self.warp)(*(change(part.unsqueeze(-1)).squeeze(-1) for part in self.warp))
        return ClippedMixture._make([*map(change, self[:5]), warp])

    def expand(self, shape: torch.Size) -> "ClippedMixture":
        return self._map_tensors(lambda part: part.expand(*shape, -1))

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "ClippedMixture":
        """Return the distribution with its batch axes reshaped or permuted by ``change``.

        ``change`` gets tensors with one more leading axis, so it must count axes from the end.
        """
        whole = self.expand(self.locs.shape[:-1])
        return whole._map_tensors(lambda part: change(part.movedim(-1, 0)).movedim(0, -1))

    def _tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixture's probabilities below and above ``value``, before the clipping."""
        z = (self.warp.inverse(value).unsqueeze(-1) - self.locs) / self.scales
        below = (self.weights * GAUSSIAN.cdf(z)).sum(-1)
        above = (self.weights * GAUSSIAN.cdf(-z)).sum(-1)
        return below, above

    def masses(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities below, at and above ``value``."""
        floor = self.warp.floor
        ceiling = self.warp.ceiling
        below, above = self._tails(value)
        at = below * (value == floor) + above * (value == ceiling)
        below = below.masked_fill(value <= floor, 0).masked_fill(value > ceiling, 1)
        above = above.masked_fill(value >= ceiling, 0).masked_fill(value < floor, 1)
        point = value.unsqueeze(-1)
        rest = self._mixture_mass
        return (
            rest * below + (self.chances * (self.values < point)).sum(-1),
            rest * at + (self.chances * (self.values == point)).sum(-1),
            rest * above + (self.chances * (self.values > point)).sum(-1),
        )

    def cdf(self, value: Tensor) -> Tensor:
        below, at, _ = self.masses(value)
        return (below + at).clamp(max=1)

    def _log_density(self, value: Tensor) -> Tensor:
        """Return the log density of the continuous part, by the change-of-variables formula."""
        z = self.warp.inverse(value)
        return self._mixture_mass.log() + self._mixture.log_prob(z) - self.warp.log_slope(z)

    def log_prob(self, value: Tensor) -> Tensor:
        floor = self.warp.floor
        ceiling = self.warp.ceiling
        at = self.masses(value)[1]
        is_point = (at > 0) | (value == floor) | (value == ceiling)
        log_mass = at.clamp(min=torch.finfo(at.dtype).tiny).log()
        result = torch.where(is_point, log_mass, self._log_density(value))
        return result.masked_fill((at == 0) & ((value < floor) | (value > ceiling)), -math.inf)

    def _quantile(self, level: Tensor, mixture_icdf: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the quantile at the probability ``level``, with clipping and point masses.

        ``mixture_icdf`` is the quantile function of the underlying Gaussian mixture alone, before
        it is mapped to the target's units.
        """
        if not self.values.shape[-1]:
            return self.warp(mixture_icdf(level))

        # Find the level at which each point mass begins.
        probabilities = self.chances.double()
        rest = self._mixture_mass.double()
        mixture_below = []
        for value in self.values.unbind(-1):
            below = self._tails(value)[0].masked_fill(value <= self.warp.floor, 0)
            mixture_below.append(below.masked_fill(value > self.warp.ceiling, 1))
        starts = rest.unsqueeze(-1) * torch.stack(mixture_below, -1)
        starts = starts + probabilities.cumsum(-1) - probabilities

        # Without the point masses below it, the level is one of the mixture alone.
        excess = level.unsqueeze(-1) - starts
        mixture_level = (level - excess.clamp(min=0).minimum(probabilities).sum(-1)) / rest
        # Rounding must not carry a level between 0 and 1 to an infinite end.
        mixture_level = mixture_level.clamp(
            level * _MIN_MIXTURE_MASS, 1 - _MIN_MIXTURE_MASS * (level < 1).double()
        )
        result = self.warp(mixture_icdf(mixture_level.masked_fill(level == 1, 1)))

        on_point = (excess >= 0) & (excess < probabilities) & (level > 0).unsqueeze(-1)
        point = self.values.where(on_point, -math.inf).amax(-1)
        return torch.where(on_point.any(-1), point, result)

    def icdf(self, level: Tensor) -> Tensor:
        return self._quantile(level.double(), self._mixture.icdf)

    def at_score(self, score: Tensor) -> Tensor:
        """Return the quantile at the level ``Phi(score)``."""
        score = score.double()
        if self.values.shape[-1]:
            return self.icdf(GAUSSIAN.cdf(score))
        # A level near 1 has lost the digits of its tail, so upper quantiles are reflected.
        sign = 1 - 2 * (score > 0).to(self.locs.dtype)
        return self.warp(sign * self._mixture.reflected(sign).icdf(GAUSSIAN.cdf(-score.abs())))

    def interval(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        score = GAUSSIAN.icdf(tail.double())
        score = score.view(*[1] * (self.locs.ndim - 1 - score.ndim), *score.shape)
        lower, upper = self.at_score(torch.stack([score, -score])).to(self.locs.dtype)
        return lower, upper

    def _in_pieces(
        self, method: Callable[["ClippedMixture", Tensor], Tensor], value: Tensor
    ) -> Tensor:
        """Return ``method(self, value)``, computed in chunks of the batch to bound memory.

        The method gets a flat batch of ``n`` elements, and values ``(S, n)``.
        """
        shape = torch.broadcast_shapes(value.shape, self.locs.shape[:-1])
        elements = shape[len(shape) + 1 - self.locs.ndim :]
        count = elements.numel()
        flat = self.expand(elements)._map_tensors(lambda part: part.reshape(count, part.shape[-1]))
        values = value.expand(shape).reshape(shape[: len(shape) - len(elements)].numel(), count)
        step = rows_per_chunk(len(values) + 8 * len(_KNOTS) * self.locs.shape[-1])
        results = []
        for start in range(0, max(1, count), step):
            chunk = slice(start, start + step)
            piece = flat._map_tensors(lambda part, chunk=chunk: part[chunk])  # type: ignore[misc]
            results.append(method(piece, values[:, chunk].to(self.locs)))
        return torch.cat(results, 1).view(shape)

    def _knots(self) -> Tensor:
        """Return a sorted grid of points at fixed quantiles of every Gaussian component.

        The result has one row of points for each element of a flat batch. The points are in the
        mixture's own units, before it is mapped to the target's.
        """
        knots = self.locs.unsqueeze(-1) + self.scales.unsqueeze(-1) * self.locs.new_tensor(_KNOTS)
        return knots.flatten(1).sort().values

    def _interpolated_quantiles(self, scores: Tensor) -> Tensor:
        """Return the quantiles at the levels ``Phi(scores)``, interpolated on a grid.

        ``scores`` is ``(S, n)``, for a flat batch of ``n`` distributions.
        """
        knots = self._knots()
        levels = self._mixture_cdf(knots.T).T.contiguous()
        least = 4 * torch.finfo(knots.dtype).eps
        knot_scores = (2 * levels.clamp(least, 1 - least) - 1).erfinv() * math.sqrt(2)

        def between_knots(scores: Tensor) -> Tensor:
            scores = scores.T.to(knots).contiguous()
            return interpolate(scores, knot_scores, knots).T

        if not self.values.shape[-1]:
            return self.warp(between_knots(scores))
        return self._quantile(
            GAUSSIAN.cdf(scores.double()), lambda p: between_knots(GAUSSIAN.icdf(p))
        )

    def from_normal(self, scores: Tensor) -> Tensor:
        """Turn standard normal draws into draws of this distribution, by its quantile function.

        The quantiles are interpolated linearly in the normal score, which is exact for one
        Gaussian.
        """
        return self._in_pieces(ClippedMixture._interpolated_quantiles, scores)

    def moved(self, draws: Tensor, to: Tensor) -> Tensor:
        """Move ``draws`` of this distribution to the values ``to``, clipped to the support.

        A draw that lies on a point mass stays where it is.
        """
        on_point = (draws.unsqueeze(-1) == self.values).any(-1)
        return torch.where(on_point, draws, to.clamp(self.warp.floor, self.warp.ceiling))

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        scores = self.locs.new_empty(count, *self.locs.shape[:-1])
        return self.from_normal(scores.normal_(generator=generator))

    def _quadrature_rule(self, *cuts: Tensor) -> tuple[Tensor, Tensor]:
        """Return Gauss-Legendre nodes and weights for integrals over the target's value.

        Both are ``(nodes, n)``, for a flat batch of ``n`` distributions. Panels end at fixed
        quantiles of each component, at the point masses and at the ``cuts``, each ``(n,)``, so the
        integrand may jump there.
        """
        edges = torch.cat([self.warp(self._knots().T), self.values.T, *(cut[None] for cut in cuts)])
        edges = edges.sort(0).values
        points, widths = (edges.new_tensor(part).view(-1, 1, 1) for part in _RULE)
        radius = edges.diff(dim=0) / 2
        nodes = (edges[:-1] + radius * (1 + points)).flatten(0, 1)
        return nodes, (radius * widths).flatten(0, 1)

    def _mixture_cdf(self, z: Tensor) -> Tensor:
        """Return the CDF of the underlying Gaussian mixture at ``z`` ``(points, batch)``.

        ``z`` is in the mixture's own units, not the target's. The components are summed one at a
        time to save memory.
        """
        total = torch.zeros_like(z)
        for weight, loc, scale in zip(self.weights.T, self.locs.T, self.scales.T):
            total = torch.addcmul(total, weight, GAUSSIAN.cdf((z - loc) / scale))
        return total

    def _crps(self, values: Tensor) -> Tensor:
        results = []
        for value in values:
            y, widths = self._quadrature_rule(value)
            level = self._mixture_cdf(self.warp.inverse(y))
            level = (
                self._mixture_mass * level.where(y < self.warp.ceiling, 1) * (y >= self.warp.floor)
            )
            for point, probability in zip(self.values.T, self.chances.T):
                level = level + probability * (y >= point)
            results.append((widths * (level - (y >= value).to(y)).square()).sum(0))
        return torch.stack(results)

    def crps(self, value: Tensor) -> Tensor:
        """Return the CRPS, the integral of ``(cdf(y) - (y >= value))^2``, by quadrature."""
        return self._in_pieces(ClippedMixture._crps, value)

    def _entropy(self, _: Tensor) -> Tensor:
        y, widths = self._quadrature_rule()
        log_density = self._log_density(y)
        continuous = -(widths * log_density * log_density.exp()).sum(0)

        floor = self.warp.floor
        ceiling = self.warp.ceiling
        below = self._tails(floor)[0]
        above = self._tails(ceiling)[1]
        points = torch.cat([self.values.T, floor[None], ceiling[None]])
        masses = torch.cat([self.chances.T, self._mixture_mass * torch.stack([below, above])])
        # A point mass may coincide with another, or with an end of the support.
        mass_at_point = ((points.unsqueeze(1) == points) * masses).sum(1)
        discrete = -(masses * mass_at_point.clamp(min=1e-30).log()).sum(0)
        return (discrete + continuous)[None]

    def entropy(self) -> Tensor:
        """Return the expected value of ``-log_prob``."""
        return self._in_pieces(ClippedMixture._entropy, self.locs.new_zeros(()))

    def mode(self) -> Tensor:
        """Return the likeliest point mass if it outweighs the mixture, or the mixture's peak."""
        if isinstance(self.warp, Warp) and self.warp.bend.any():
            raise NotImplementedError("The mode of this predictive is unknown. Use `icdf(0.5)`.")
        locs = self.locs
        precisions = self.scales**-2
        peaks = locs.movedim(-1, 0)
        for _ in range(50):  # The mean-shift iteration (Carreira-Perpinan, 2000), from each mean.
            squares = (peaks.unsqueeze(-1) - locs).square() * precisions
            shares = (self.weights.log() + 1.5 * precisions.log() - squares / 2).softmax(-1)
            peaks = (shares * locs).sum(-1)

        highest = self._mixture.log_prob(peaks).argmax(0, keepdim=True)
        peak = self.warp(peaks.gather(0, highest).squeeze(0))
        values = torch.cat([peak.unsqueeze(-1), self.values], -1)
        probabilities = torch.cat([self._mixture_mass.unsqueeze(-1), self.chances], -1)
        return values.gather(-1, probabilities.argmax(-1, keepdim=True)).squeeze(-1)
