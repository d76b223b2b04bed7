"""How an estimator predicts that was pickled in format 2 or 3, under a skewed Student-t."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.builders import from_components
from .._math.predictive import HeteroscedasticPredictive
from .._math.student_t import family_with
from .._math.warp import Warp
from .skewed_t import MOST_SKEW, Warped
from .spiked_t import Spikes, spiked

_LEAST_RATE = 1e-6


class Calibration(NamedTuple):
    """The noise's level and variation, the epistemic factors, the tails, and a shift and skew."""

    level: Tensor
    variation: Tensor
    factors: Tensor
    df: Tensor
    asymmetry: Tensor
    loss: float = math.nan


class Calibrated(NamedTuple):
    """Turns the members' opinion into the median, the skew, and the two variances."""

    calibration: Calibration
    level: Tensor
    least_noise: Tensor

    def __call__(self, opinion: Any) -> Tensor:
        level, variation, factors, _, asymmetry, _ = self.calibration
        noise = (level + variation * (opinion.log_noise - self.level)).exp() + self.least_noise
        epistemic = opinion.parts @ factors
        median = opinion.location
        skew = torch.zeros_like(noise)
        if len(asymmetry):
            shift, offset, factor = asymmetry
            median = median + shift * noise.sqrt()
            skew = MOST_SKEW * ((1 + factor) * opinion.lean + offset).tanh()
        return torch.stack([median, skew * noise / (noise + epistemic), noise, epistemic], -1)


def _average(features: Any, function: Any, table: np.ndarray) -> np.ndarray:
    return features.over_versions(lambda x: torch.from_numpy(function(x)), table)[0].numpy()


class Rule(NamedTuple):
    """A decision tree over the features and their product with ``slopes``."""

    slopes: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    chances: np.ndarray

    def __call__(self, features: Tensor) -> np.ndarray:
        x = np.column_stack([features.numpy(), features.numpy() @ self.slopes])
        nodes = np.zeros(len(x), int)
        while len(rows := np.flatnonzero(self.columns[nodes] >= 0)):
            own = nodes[rows]
            above = x[rows, self.columns[own]] > self.thresholds[own]
            nodes[rows] = self.children[above.astype(int), own]
        return self.chances[nodes]


class Gate(NamedTuple):
    """The chance that a target takes a value, given that it takes no earlier gate's."""

    target: int
    value: float
    features: Any
    rule: Rule


def _spikes(gates: tuple[Gate, ...], table: np.ndarray, targets: int) -> Spikes:
    """Return the exact values of each row's targets, with their chances."""
    depth = np.bincount([gate.target for gate in gates]).max()
    values, chances = np.zeros((2, len(table), targets, depth))
    rest = np.ones((len(table), targets))
    used = np.zeros(targets, int)
    for gate in gates:
        own = gate.target
        chance = _average(gate.features, gate.rule, table)
        values[:, own, used[own]] = gate.value
        chances[:, own, used[own]] = rest[:, own] * chance
        rest[:, own] *= 1 - chance
        used[own] += 1
    ordered, order = torch.from_numpy(values).sort(-1)
    return Spikes.of(ordered, torch.from_numpy(chances).gather(-1, order))


class Rate(NamedTuple):
    """A count's log mean is linear in the features, their ramps and the members' own log mean."""

    target: int
    ramps: Any
    slopes: np.ndarray
    power: float
    intercept: float
    most: float

    def linear(self, x: Tensor) -> np.ndarray:
        return self.ramps(x).numpy() @ self.slopes

    def __call__(self, linear: np.ndarray, mean: np.ndarray) -> np.ndarray:
        log_rate = linear + self.power * np.log(mean.clip(_LEAST_RATE)) + self.intercept
        return np.exp(log_rate.clip(math.log(_LEAST_RATE), np.log(mean.clip(self.most))))


def _moved_to(law: Warped, mean: Tensor) -> Tensor:
    """Return the ``locs`` that give a law on the positive numbers this mean, by secant steps."""

    def miss(locs: Tensor) -> Tensor:
        return (law._replace(locs=locs).moments()[0].clamp(min=_LEAST_RATE**2) / mean).log()

    locs = law.locs
    error = miss(law.locs)
    step = -0.3 * error.sign() * law.scales
    for _ in range(8):
        locs, earlier, error = locs + step, error, miss(locs + step)
        factor = (error / (earlier - error)).nan_to_num(0.0).clamp(-1, 4)
        step = step * factor
    return locs + step


class Ensemble(NamedTuple):
    """Kinds of members with their weights. ``rates`` set the means of counts."""

    features: Any
    targets: Any
    kinds: list[Any]
    weights: Tensor
    noise_weights: Tensor
    calibrated: Calibrated | None
    rates: tuple[Rate, ...] = ()
    gates: tuple[Gate, ...] = ()

    def _law(self, latent: Tensor) -> tuple[Warped, Tensor, Tensor]:
        """Return the law in the targets' units, and the two variances before the warp."""
        warp, varies, signs = self.targets
        whole = latent.new_zeros(4, latent.shape[1], len(varies))
        whole[2] = 1
        whole[..., varies] = latent
        median, skew, noise, epistemic = whole
        family = family_with(float(self.calibrated.calibration.df) if self.calibrated else np.inf)
        scales = (noise + epistemic).sqrt()
        return Warped(signs * median, scales, signs * skew, warp, family), noise, epistemic

    def _at_rates(self, law: Warped, table: np.ndarray) -> Warped:
        """Move the law of each count to where it has the mean that its rate gives."""
        locs = law.locs.clone()
        for rate in self.rates:
            median, scales, skews = (part[:, rate.target] for part in law[:3])
            warp = Warp._make(part[rate.target] for part in self.targets.warp)
            own = Warped(median, scales, skews, warp, law.family)
            mean = rate(_average(self.features, rate.linear, table), own.moments()[0].numpy())
            locs[:, rate.target] = _moved_to(own, torch.from_numpy(mean))
        return law._replace(locs=locs)

    def _in_units(
        self, latent: Tensor, table: np.ndarray, spikes: Spikes | None, apart: bool
    ) -> HeteroscedasticPredictive:
        (warp, varies, _) = self.targets
        (law, noise, epistemic) = self._law(latent)
        law = law if apart else self._at_rates(law, table)
        total = noise + epistemic
        mean, variance = law.moments()
        # A law that lies almost wholly on an end of the support keeps a positive variance.
        variance = variance.clamp(min=1e-12 * total * warp.slope.square())
        moments = (
            mean.where(varies, warp.center),
            variance * noise / total,
            variance * epistemic / total,
        )
        build: Any = partial(Warped, *law[:4]) if spikes is None else partial(spiked, law, spikes)
        return from_components(
            moments if spikes is None else spikes.mixed(*moments), build, law.family
        )

    def predict(
        self, table: np.ndarray, opinions: Callable[[Tensor], list[Any]], apart: bool
    ) -> list[HeteroscedasticPredictive]:
        """Return a predictive for each of the ``opinions`` that the members have of features."""
        latents = self.weights.new_zeros(len(table), 1, 0, 4)
        calibrated = self.calibrated
        if calibrated is not None:
            latents, spreads = self.features.over_versions(
                lambda x: torch.stack([calibrated(own) for own in opinions(x)], 1), table
            )
            latents[..., 3] += spreads[..., 0]
        spikes = _spikes(self.gates, table, len(self.targets.varies)) if self.gates else None
        return [self._in_units(own, table, spikes, apart) for own in latents.permute(1, 3, 0, 2)]
