"""The estimator's distribution in format 3: a skewed Student-t beside a few point masses."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._math.noise import NoiseFamily
from .skewed_t import Warped

# The continuous part keeps this probability at least, so that every score stays finite.
_LEAST_REST = 1e-12


class Spikes(NamedTuple):
    """The point masses of a distribution.

    Attributes
    ----------
    values, chances : Tensor
        ``(..., K, A)``: the ``A`` masses' locations in increasing order, and their probabilities.
    rest : Tensor
        ``(..., K)``: the probability of the continuous part.
    """

    values: Tensor
    chances: Tensor
    rest: Tensor

    @classmethod
    def of(cls, values: Tensor, chances: Tensor) -> "Spikes":
        """Return point masses that leave the continuous part at least a tiny probability."""
        rest = (1 - chances.sum(-1)).clamp(min=_LEAST_REST)
        return cls(values, chances * (1 - _LEAST_REST), rest)

    def mixed(
        self, mean: Tensor, noise: Tensor, epistemic: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, noise variance and epistemic variance with the point masses mixed in.

        The arguments are those of the continuous part. The spread that the masses add is noise.
        """
        rest = self.rest * (self.rest > _LEAST_REST)
        weights = torch.cat([self.chances / (1 - _LEAST_REST), rest.unsqueeze(-1)], -1)
        means = torch.cat([self.values, mean.unsqueeze(-1)], -1)
        total = (weights * means).sum(-1)
        between = (weights * (means - total.unsqueeze(-1)).square()).sum(-1)
        return total, self.rest * noise + between, self.rest * epistemic

    def at(self, value: Tensor) -> Tensor:
        """Return the probability of the point masses at ``value``."""
        return (self.chances * (self.values == value.unsqueeze(-1))).sum(-1)

    def below(self, value: Tensor) -> Tensor:
        """Return the probability of the point masses strictly below ``value``."""
        return (self.chances * (self.values < value.unsqueeze(-1))).sum(-1)


class Spiked(Warped):
    """A mixture of a transformed, skewed Student-t and the point masses ``spikes``.

    The function ``spiked`` builds it.
    """

    spikes: Spikes

    @property
    def _continuous(self) -> Warped:
        return Warped(*self)

    def icdf(self, level: Tensor) -> Tensor:
        values, chances, rest = self.spikes
        continuous = self._continuous
        before = continuous.levels(values.movedim(-1, 0))[0].movedim(0, -1)
        starts = rest.unsqueeze(-1) * before + chances.cumsum(-1) - chances
        past = level.unsqueeze(-1) - starts
        inner_level = (level - past.clamp(min=0).minimum(chances).sum(-1)) / rest
        # Rounding must not carry a level between 0 and 1 to an infinite end.
        inner_level = inner_level.clamp(level * _LEAST_REST, (1 - _LEAST_REST) + level.floor())
        result = continuous.icdf(inner_level.clamp(max=1))
        on_spike = (past >= 0) & (past < chances)
        return torch.where(on_spike.any(-1), (values * on_spike).sum(-1) / on_spike.sum(-1), result)

    def at(self, t: Tensor) -> Tensor:
        return self.icdf(self.family.cdf(t))

    at_finite = at

    def levels(self, value: Tensor) -> tuple[Tensor, Tensor]:
        spikes = self.spikes
        below, including = self._continuous.levels(value)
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
        values, chances, rest = self.spikes
        continuous = self._continuous
        value = value.expand(torch.broadcast_shapes(value.shape, rest.shape))
        median = continuous.warp(continuous.locs)
        half_spread = _distance(continuous, median) - continuous.crps(median)

        def to_spikes(point: Tensor) -> Tensor:
            return (chances * (values - point.unsqueeze(-1)).abs()).sum(-1)

        result = (
            rest * (continuous.crps(value) + half_spread) + to_spikes(value) - rest**2 * half_spread
        )
        for point, probability in zip(values.unbind(-1), chances.unbind(-1)):
            result = result - probability * (
                rest * _distance(continuous, point) + to_spikes(point) / 2
            )
        return result.clamp(min=0)


def _distance(warped: Warped, point: Tensor) -> Tensor:
    """Return ``E|Y - point|`` under a distribution, by quadrature."""
    parts = [(w * (warped.at(t) - point).abs()).sum(0) for t, w, _ in warped._nodes(point)]
    return torch.stack(parts).sum(0)


def spiked(warped: Warped, spikes: Spikes, family: NoiseFamily) -> Spiked:
    """Return the mixture of ``warped``, with noise of this ``family``, and the point masses."""
    result = Spiked(*warped._replace(family=family))
    result.spikes = spikes
    return result
