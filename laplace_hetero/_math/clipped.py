"""The fitted predictive distribution: a clipped mixture of Gaussians beside some point masses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .memory import rows_per_chunk
from .mixture import Mixture
from .noise import GAUSSIAN
from .warp import Clip, Warp

# Draws interpolate between these points of each component, and integrals are cut there.
_KNOTS = (-6.0, -3.9, -2.7, -1.9, -1.2, -0.6, 0.0, 0.6, 1.2, 1.9, 2.7, 3.9, 6.0)
_RULE = np.polynomial.legendre.leggauss(3)
# The mixture keeps this probability at least, so that every score stays finite.
_LEAST_REST = 1e-12


class ClippedMixture(NamedTuple):
    """The distribution of ``warp(X)`` for a Gaussian mixture ``X``, beside point masses.

    A point mass and an end of the support are values of their own: ``log_prob`` there is the
    logarithm of a probability. The methods are those of ``Mixture``.

    Attributes
    ----------
    weights, locs, scales : Tensor
        The components, ``(..., M)``. Their weights sum to 1.
    values, chances : Tensor
        The point masses in rising order, ``(..., A)``. The mixture has the rest of the probability.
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
        return Mixture(self.weights, self.locs, self.scales)

    @property
    def _rest(self) -> Tensor:
        return (1 - self.chances.sum(-1)).clamp(min=_LEAST_REST)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "ClippedMixture":
        """Apply ``change`` to every tensor, each with one axis after those of the elements."""
        warp = type(self.warp)(*(change(part.unsqueeze(-1)).squeeze(-1) for part in self.warp))
        return ClippedMixture._make([*map(change, self[:5]), warp])

    def expand(self, shape: torch.Size) -> "ClippedMixture":
        return self._changed(lambda part: part.expand(*shape, -1))

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "ClippedMixture":
        """Return it after a ``change`` of the elements' axes, which counts them from the end."""
        whole = self.expand(self.locs.shape[:-1])
        return whole._changed(lambda part: change(part.movedim(-1, 0)).movedim(0, -1))

    def _tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixture's probabilities below and above ``value``, before the clipping."""
        z = (self.warp.inverse(value).unsqueeze(-1) - self.locs) / self.scales
        return (self.weights * GAUSSIAN.cdf(z)).sum(-1), (self.weights * GAUSSIAN.cdf(-z)).sum(-1)

    def masses(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities below, at and above ``value``."""
        floor = self.warp.floor
        ceiling = self.warp.ceiling
        below, above = self._tails(value)
        at = below * (value == floor) + above * (value == ceiling)
        below = below.masked_fill(value <= floor, 0).masked_fill(value > ceiling, 1)
        above = above.masked_fill(value >= ceiling, 0).masked_fill(value < floor, 1)
        point = value.unsqueeze(-1)
        rest = self._rest
        return (
            rest * below + (self.chances * (self.values < point)).sum(-1),
            rest * at + (self.chances * (self.values == point)).sum(-1),
            rest * above + (self.chances * (self.values > point)).sum(-1),
        )

    def cdf(self, value: Tensor) -> Tensor:
        below, at, _ = self.masses(value)
        return (below + at).clamp(max=1)

    def _log_density(self, value: Tensor) -> Tensor:
        z = self.warp.inverse(value)
        return self._rest.log() + self._mixture.log_prob(z) - self.warp.log_slope(z)

    def log_prob(self, value: Tensor) -> Tensor:
        floor = self.warp.floor
        ceiling = self.warp.ceiling
        at = self.masses(value)[1]
        is_point = (at > 0) | (value == floor) | (value == ceiling)
        log_mass = at.clamp(min=torch.finfo(at.dtype).tiny).log()
        result = torch.where(is_point, log_mass, self._log_density(value))
        return result.masked_fill((at == 0) & ((value < floor) | (value > ceiling)), -math.inf)

    def _quantile(self, level: Tensor, of_mixture: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the quantile, given the quantile function of the mixture alone."""
        if not self.values.shape[-1]:
            return self.warp(of_mixture(level))
        chances = self.chances.double()
        rest = self._rest.double()
        beside = []
        for value in self.values.unbind(-1):
            below = self._tails(value)[0].masked_fill(value <= self.warp.floor, 0)
            beside.append(below.masked_fill(value > self.warp.ceiling, 1))
        starts = rest.unsqueeze(-1) * torch.stack(beside, -1) + chances.cumsum(-1) - chances
        past = level.unsqueeze(-1) - starts
        own = (level - past.clamp(min=0).minimum(chances).sum(-1)) / rest
        # Rounding must not carry a level between 0 and 1 to an infinite end.
        own = own.clamp(level * _LEAST_REST, 1 - _LEAST_REST * (level < 1).double())
        result = self.warp(of_mixture(own.masked_fill(level == 1, 1)))
        on = (past >= 0) & (past < chances) & (level > 0).unsqueeze(-1)
        point = self.values.where(on, -math.inf).amax(-1)
        return torch.where(on.any(-1), point, result)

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
        """Apply a method to a few of ``n`` elements at a time, with values ``(S, n)``."""
        shape = torch.broadcast_shapes(value.shape, self.locs.shape[:-1])
        elements = shape[len(shape) + 1 - self.locs.ndim :]
        count = elements.numel()
        flat = self.expand(elements)._changed(lambda part: part.reshape(count, part.shape[-1]))
        values = value.expand(shape).reshape(shape[: len(shape) - len(elements)].numel(), count)
        step = rows_per_chunk(len(values) + 8 * len(_KNOTS) * self.locs.shape[-1])
        results = []
        for start in range(0, max(1, count), step):
            some = slice(start, start + step)
            piece = flat._changed(lambda part, some=some: part[some])  # type: ignore[misc]
            results.append(method(piece, values[:, some].to(self.locs)))
        return torch.cat(results, 1).view(shape)

    def _knots(self) -> Tensor:
        """Return rising points ``(n, G)`` of the mixture's axis that resolve every component."""
        knots = self.locs.unsqueeze(-1) + self.scales.unsqueeze(-1) * self.locs.new_tensor(_KNOTS)
        return knots.flatten(1).sort().values

    def _interpolated(self, scores: Tensor) -> Tensor:
        knots = self._knots()
        levels = self._below(knots.T).T.contiguous()
        least = 4 * torch.finfo(knots.dtype).eps
        known = (2 * levels.clamp(least, 1 - least) - 1).erfinv() * math.sqrt(2)

        def between_knots(scores: Tensor) -> Tensor:
            scores = scores.T.to(knots).contiguous()
            right = torch.searchsorted(known, scores).clamp(1, knots.shape[1] - 1)
            start = known.gather(1, right - 1)
            share = (scores - start) / (known.gather(1, right) - start).clamp(min=1e-12)
            return knots.gather(1, right - 1).lerp(knots.gather(1, right), share.clamp(0, 1)).T

        if not self.values.shape[-1]:
            return self.warp(between_knots(scores))
        return self._quantile(
            GAUSSIAN.cdf(scores.double()), lambda p: between_knots(GAUSSIAN.icdf(p))
        )

    def from_normal(self, scores: Tensor) -> Tensor:
        """Turn standard normal draws into draws of this distribution, by its quantile function.

        That is interpolated on the normal scale, where it is exact for one Gaussian.
        """
        return self._in_pieces(ClippedMixture._interpolated, scores)

    def moved(self, draws: Tensor, to: Tensor) -> Tensor:
        """Return draws that are moved within the support, but not off a point mass."""
        on_point = (draws.unsqueeze(-1) == self.values).any(-1)
        return torch.where(on_point, draws, to.clamp(self.warp.floor, self.warp.ceiling))

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        scores = self.locs.new_empty(count, *self.locs.shape[:-1])
        return self.from_normal(scores.normal_(generator=generator))

    def _rule(self, *cuts: Tensor) -> tuple[Tensor, Tensor]:
        """Return nodes and weights ``(G, n)`` for integrals over the target, where it has mass.

        The integrand may jump at the point masses and at the ``cuts``, each ``(n,)``.
        """
        edges = torch.cat([self.warp(self._knots().T), self.values.T, *(cut[None] for cut in cuts)])
        edges = edges.sort(0).values
        points, widths = (edges.new_tensor(part).view(-1, 1, 1) for part in _RULE)
        radius = edges.diff(dim=0) / 2
        return (edges[:-1] + radius * (1 + points)).flatten(0, 1), (radius * widths).flatten(0, 1)

    def _below(self, z: Tensor) -> Tensor:
        """Return the mixture's CDF at many points ``(G, n)`` of its own axis, in little memory."""
        total = torch.zeros_like(z)
        for weight, loc, scale in zip(self.weights.T, self.locs.T, self.scales.T):
            total = torch.addcmul(total, weight, GAUSSIAN.cdf((z - loc) / scale))
        return total

    def _crps(self, values: Tensor) -> Tensor:
        results = []
        for value in values:
            y, widths = self._rule(value)
            level = self._below(self.warp.inverse(y))
            level = self._rest * level.where(y < self.warp.ceiling, 1) * (y >= self.warp.floor)
            for point, chance in zip(self.values.T, self.chances.T):
                level = level + chance * (y >= point)
            results.append((widths * (level - (y >= value).to(y)).square()).sum(0))
        return torch.stack(results)

    def crps(self, value: Tensor) -> Tensor:
        """Return the integral of ``(cdf(y) - (y >= value))^2``."""
        return self._in_pieces(ClippedMixture._crps, value)

    def _entropy(self, _: Tensor) -> Tensor:
        y, widths = self._rule()
        log_density = self._log_density(y)
        continuous = -(widths * log_density * log_density.exp()).sum(0)
        floor = self.warp.floor
        ceiling = self.warp.ceiling
        below = self._tails(floor)[0]
        above = self._tails(ceiling)[1]
        points = torch.cat([self.values.T, floor[None], ceiling[None]])
        masses = torch.cat([self.chances.T, self._rest * torch.stack([below, above])])
        # Two of these may lie on one value.
        together = ((points.unsqueeze(1) == points) * masses).sum(1)
        discrete = -(masses * together.clamp(min=1e-30).log()).sum(0)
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
        chances = torch.cat([self._rest.unsqueeze(-1), self.chances], -1)
        return values.gather(-1, chances.argmax(-1, keepdim=True)).squeeze(-1)
