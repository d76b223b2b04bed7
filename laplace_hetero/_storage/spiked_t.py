"""The estimator's distribution in format 3: a skewed Student-t beside a few exact values."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._math.noise import NoiseFamily
from .skewed_t import Warped

# The continuous part keeps this probability at least, so that every score stays finite.
_LEAST_REST = 1e-12


class Spikes(NamedTuple):
    """Rising ``values`` and their ``chances``, ``(..., K, A)``, and the ``rest``, ``(..., K)``."""

    values: Tensor
    chances: Tensor
    rest: Tensor

    @classmethod
    def of(cls, values: Tensor, chances: Tensor) -> "Spikes":
        rest = (1 - chances.sum(-1)).clamp(min=_LEAST_REST)
        return cls(values, chances * (1 - _LEAST_REST), rest)

    def mixed(
        self, mean: Tensor, noise: Tensor, epistemic: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the whole law's moments from those of its continuous part."""
        rest = self.rest * (self.rest > _LEAST_REST)
        weights = torch.cat([self.chances / (1 - _LEAST_REST), rest.unsqueeze(-1)], -1)
        means = torch.cat([self.values, mean.unsqueeze(-1)], -1)
        total = (weights * means).sum(-1)
        between = (weights * (means - total.unsqueeze(-1)).square()).sum(-1)
        return total, self.rest * noise + between, self.rest * epistemic

    def at(self, value: Tensor) -> Tensor:
        return (self.chances * (self.values == value.unsqueeze(-1))).sum(-1)

    def below(self, value: Tensor) -> Tensor:
        return (self.chances * (self.values < value.unsqueeze(-1))).sum(-1)


class Spiked(Warped):
    """A ``Warped`` that holds only the ``rest`` of the probability. Build it with ``spiked``."""

    spikes: Spikes

    @property
    def _continuous(self) -> Warped:
        return Warped(*self)

    def icdf(self, level: Tensor) -> Tensor:
        (values, chances, rest) = self.spikes
        law = self._continuous
        before = law.levels(values.movedim(-1, 0))[0].movedim(0, -1)
        starts = rest.unsqueeze(-1) * before + chances.cumsum(-1) - chances
        past = level.unsqueeze(-1) - starts
        own = (level - past.clamp(min=0).minimum(chances).sum(-1)) / rest
        # Rounding must not carry a level between 0 and 1 to an infinite end.
        result = law.icdf(
            own.clamp(level * _LEAST_REST, (1 - _LEAST_REST) + level.floor()).clamp(max=1)
        )
        on = (past >= 0) & (past < chances)
        return torch.where(on.any(-1), (values * on).sum(-1) / on.sum(-1), result)

    def at(self, t: Tensor) -> Tensor:
        return self.icdf(self.family.cdf(t))

    at_finite = at

    def levels(self, value: Tensor) -> tuple[Tensor, Tensor]:
        spikes = self.spikes
        (below, including) = self._continuous.levels(value)
        lower = spikes.below(value)
        return spikes.rest * below + lower, spikes.rest * including + lower + spikes.at(value)

    def cdf(self, value: Tensor) -> Tensor:
        return self.levels(value)[1].clamp(max=1)

    def log_prob(self, value: Tensor) -> Tensor:
        below, including = self.levels(value)
        density = self.spikes.rest.log() + self._continuous.log_prob(value)
        return torch.where(self.spikes.at(value) > 0, (including - below).log(), density)

    def expand(self, shape: torch.Size) -> "Spiked":
        values, chances, rest = self.spikes
        spikes = Spikes(values.expand(*shape, -1), chances.expand(*shape, -1), rest.expand(shape))
        return spiked(self._continuous.expand(shape), spikes, self.family)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._continuous.moments()
        return self.spikes.mixed(mean, variance, 0 * variance)[:2]

    def crps(self, value: Tensor) -> Tensor:
        """Return ``E|Y - value| - E|Y - Y'| / 2``, since a quadrature would blur the jumps."""
        (values, chances, rest) = self.spikes
        law = self._continuous
        value = value.expand(torch.broadcast_shapes(value.shape, rest.shape))
        median = law.warp(law.locs)
        half_spread = _distance(law, median) - law.crps(median)

        def to_spikes(point: Tensor) -> Tensor:
            return (chances * (values - point.unsqueeze(-1)).abs()).sum(-1)

        result = rest * (law.crps(value) + half_spread) + to_spikes(value) - rest**2 * half_spread
        for point, chance in zip(values.unbind(-1), chances.unbind(-1)):
            result = result - chance * (rest * _distance(law, point) + to_spikes(point) / 2)
        return result.clamp(min=0)


def _distance(law: Warped, point: Tensor) -> Tensor:
    """Return a law's mean distance from a point."""
    parts = [(w * (law.at(t) - point).abs()).sum(0) for t, w, _ in law._nodes(point)]
    return torch.stack(parts).sum(0)


def spiked(law: Warped, spikes: Spikes, family: NoiseFamily) -> Spiked:
    result = Spiked(*law._replace(family=family))
    result.spikes = spikes
    return result
