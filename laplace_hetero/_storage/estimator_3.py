"""Predictions of an estimator that was pickled in format 2 or 3, under a skewed Student-t."""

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

# The least mean of a count, which keeps its logarithm finite.
_LEAST_RATE = 1e-6


class Calibration(NamedTuple):
    """The parameters that an estimator of storage format 2 or 3 fitted to its held-out errors.

    Attributes
    ----------
    level, variation : Tensor
        The intercept and the slope that map the ensemble's centred log noise variance to the
        calibrated one.
    factors : Tensor
        The factors on the Laplace variance and on the variance between the ensemble's members.
    df : Tensor
        The Student-t's degrees of freedom.
    asymmetry : Tensor
        A shift of the median, and an offset and a gain for the skew. It is empty for no skew.
    """

    level: Tensor
    variation: Tensor
    factors: Tensor
    df: Tensor
    asymmetry: Tensor
    loss: float = math.nan


class Calibrated(NamedTuple):
    """Calibrates an ensemble's prediction, for an estimator of storage format 2 or 3.

    The result ``(N, K, 4)`` has the median, the skew, and the noise and epistemic variances.
    ``level`` centres the members' log noise variance, and ``least_noise`` is added to the noise.
    """

    calibration: Calibration
    level: Tensor
    least_noise: Tensor

    def __call__(self, prediction: Any) -> Tensor:
        level, variation, factors, _, asymmetry, _ = self.calibration
        noise = (level + variation * (prediction.log_noise - self.level)).exp() + self.least_noise
        epistemic = prediction.parts @ factors
        median = prediction.location
        skew = torch.zeros_like(noise)
        if len(asymmetry):
            shift, offset, factor = asymmetry
            median = median + shift * noise.sqrt()
            skew = MOST_SKEW * ((1 + factor) * prediction.raw_skew + offset).tanh()
        return torch.stack([median, skew * noise / (noise + epistemic), noise, epistemic], -1)


def _average(features: Any, function: Any, table: np.ndarray) -> np.ndarray:
    """Return a NumPy-valued function of the features, averaged over each row's imputations."""
    return features.over_imputations(lambda x: torch.from_numpy(function(x)), table)[0].numpy()


class DecisionTree(NamedTuple):
    """A decision tree that maps features, and their product with ``slopes``, to a probability.

    The other arrays are indexed by node. A leaf has a negative entry in ``columns``.
    """

    slopes: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    chances: np.ndarray

    def __call__(self, features: Tensor) -> np.ndarray:
        x = np.column_stack([features.numpy(), features.numpy() @ self.slopes])
        nodes = np.zeros(len(x), int)
        while True:
            rows = np.flatnonzero(self.columns[nodes] >= 0)
            if not len(rows):
                return self.chances[nodes]
            current = nodes[rows]
            above = x[rows, self.columns[current]] > self.thresholds[current]
            nodes[rows] = self.children[above.astype(int), current]


class ExactValueClassifier(NamedTuple):
    """The classifier of whether one ``target`` exactly equals one ``value``, such as 0.

    Its ``rule`` gives that value's probability, given that the target takes none of the earlier
    classifiers' values.
    """

    target: int
    value: float
    features: Any
    rule: DecisionTree


def _spikes(gates: tuple[ExactValueClassifier, ...], table: np.ndarray, targets: int) -> Spikes:
    """Return the point masses of each row and target, from the classifiers ``gates``.

    Each classifier gives the probability that a target equals one value, such as 0, given that it
    equals none of the earlier classifiers' values.
    """
    depth = np.bincount([gate.target for gate in gates]).max()
    values, probabilities = np.zeros((2, len(table), targets, depth))
    rest = np.ones((len(table), targets))
    used = np.zeros(targets, int)
    for gate in gates:
        target = gate.target
        conditional = _average(gate.features, gate.rule, table)
        values[:, target, used[target]] = gate.value
        probabilities[:, target, used[target]] = rest[:, target] * conditional
        rest[:, target] *= 1 - conditional
        used[target] += 1
    ordered, order = torch.from_numpy(values).sort(-1)
    return Spikes.of(ordered, torch.from_numpy(probabilities).gather(-1, order))


class CountModel(NamedTuple):
    """A log-linear model of the mean of a count ``target``.

    The log mean is linear in the features, their ramps (piecewise linear functions of them), and
    the logarithm of the ensemble's mean. The result is capped at the larger of ``most`` and the
    ensemble's mean.
    """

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


def _moved_to(warped: Warped, mean: Tensor) -> Tensor:
    """Return the locations that give the distribution this positive ``mean``, by secant steps."""

    def miss(locs: Tensor) -> Tensor:
        return (warped._replace(locs=locs).moments()[0].clamp(min=_LEAST_RATE**2) / mean).log()

    locs = warped.locs
    error = miss(warped.locs)
    step = -0.3 * error.sign() * warped.scales
    for _ in range(8):
        locs = locs + step
        earlier = error
        error = miss(locs)
        factor = (error / (earlier - error)).nan_to_num(0.0).clamp(-1, 4)
        step = step * factor
    return locs + step


class Ensemble(NamedTuple):
    """A tabular estimator's fitted ensemble in storage formats 2 and 3, with its calibration.

    ``kinds`` are its families of models, which ``weights`` and ``noise_weights`` average. ``rates``
    are log-linear models of the means of count targets, and ``gates`` give the probabilities that a
    target equals a fixed value, such as 0.
    """

    features: Any
    targets: Any
    kinds: list[Any]
    weights: Tensor
    noise_weights: Tensor
    calibrated: Calibrated | None
    rates: tuple[CountModel, ...] = ()
    gates: tuple[ExactValueClassifier, ...] = ()

    def _distribution(self, latent: Tensor) -> tuple[Warped, Tensor, Tensor]:
        """Return the distribution in the targets' units, and the noise and epistemic variances.

        ``latent`` ``(4, N, K)`` has the median, the skew and those two variances of the targets
        that are not constant. All four, and the returned variances, are on the transformed scale on
        which the ensemble was trained.
        """
        warp, varies, signs = self.targets
        whole = latent.new_zeros(4, latent.shape[1], len(varies))
        whole[2] = 1
        whole[..., varies] = latent
        median, skew, noise, epistemic = whole
        df = np.inf
        if self.calibrated:
            df = float(self.calibrated.calibration.df)
        family = family_with(df)
        scales = (noise + epistemic).sqrt()
        return Warped(signs * median, scales, signs * skew, warp, family), noise, epistemic

    def _at_rates(self, warped: Warped, table: np.ndarray) -> Warped:
        """Shift each count target's distribution to the mean that its log-linear model predicts."""
        locs = warped.locs.clone()
        for rate in self.rates:
            median, scales, skews = (part[:, rate.target] for part in warped[:3])
            warp = Warp._make(part[rate.target] for part in self.targets.warp)
            count = Warped(median, scales, skews, warp, warped.family)
            mean = rate(_average(self.features, rate.linear, table), count.moments()[0].numpy())
            locs[:, rate.target] = _moved_to(count, torch.from_numpy(mean))
        return warped._replace(locs=locs)

    def _predictive(
        self, latent: Tensor, table: np.ndarray, spikes: Spikes | None, per_member: bool
    ) -> HeteroscedasticPredictive:
        """Return the predictive in the targets' units, with any point masses ``spikes``.

        ``latent`` has the median, the skew, and the noise and epistemic variances on the training
        scale. Unless it is a single member's (``per_member``), count targets are shifted to the
        means of their log-linear models.
        """
        warp, varies, _ = self.targets
        warped, noise, epistemic = self._distribution(latent)
        if not per_member:
            warped = self._at_rates(warped, table)

        total = noise + epistemic
        mean, variance = warped.moments()
        # A distribution that lies almost wholly on an end of the support keeps a positive variance.
        variance = variance.clamp(min=1e-12 * total * warp.slope.square())
        moments = (
            mean.where(varies, warp.center),
            variance * noise / total,
            variance * epistemic / total,
        )

        build: Any = partial(Warped, *warped[:4])
        if spikes is not None:
            build = partial(spiked, warped, spikes)
            moments = spikes.mixed(*moments)
        return from_components(moments, build, warped.family)

    def predict(
        self, table: np.ndarray, predictions: Callable[[Tensor], list[Any]], per_member: bool
    ) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive if ``per_member``, or else a list of the ensemble's one.

        ``predictions`` maps features to the matching list of uncalibrated predictions.
        """
        latents = self.weights.new_zeros(len(table), 1, 0, 4)
        calibrated = self.calibrated
        if calibrated is not None:
            latents, spreads = self.features.over_imputations(
                lambda x: torch.stack([calibrated(raw) for raw in predictions(x)], 1), table
            )
            latents[..., 3] += spreads[..., 0]

        spikes = None
        if self.gates:
            spikes = _spikes(self.gates, table, len(self.targets.varies))
        latents = latents.permute(1, 3, 0, 2)
        return [self._predictive(latent, table, spikes, per_member) for latent in latents]
