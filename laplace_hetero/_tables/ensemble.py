"""The fitted ensemble, and its predictions in the targets' own units."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.law import Calibrated
from .._calibration.pooling import Opinion, joined, pooled, pooled_alike, stacked
from .._host.base import HeteroLaplace
from .._math.memory import rows_per_chunk
from .._math.predictive import HeteroscedasticPredictive, from_components
from .._math.student_t import family_with
from .._math.warped import Warped
from .features import FILLINGS, Features
from .members import Kind
from .targets import Targets

# The numbers that the members hold for each row, beside its features.
_PER_ROW = 256


class Ensemble(NamedTuple):
    """Kinds of members with their weights in the location and in the noise, each ``(J,)``.

    If every target is constant there are no kinds, and nothing is ``calibrated``.
    """

    features: Features
    targets: Targets
    kinds: list[Kind]
    weights: Tensor
    noise_weights: Tensor
    calibrated: Calibrated | None

    @property
    def members(self) -> list[HeteroLaplace]:
        return [la for kind in self.kinds for la in kind.members]

    @property
    def member_weights(self) -> np.ndarray:
        parts = (weight * kind.weights for weight, kind in zip(self.weights, self.kinds))
        return torch.cat([self.weights[:0], *parts]).numpy()

    def _together(self, x: Tensor) -> list[Opinion]:
        kinds = stacked([pooled_alike(kind(x), kind.weights) for kind in self.kinds])
        return [pooled(kinds, self.weights, self.noise_weights)]

    def _apart(self, x: Tensor) -> list[Opinion]:
        each = joined([kind(x) for kind in self.kinds])
        return [each.take(index) for index in range(len(each.location))]

    def _latent(self, table: np.ndarray, apart: bool) -> Tensor:
        """Return what ``Calibrated`` gives, ``(M, 4, N, K)``, for each member or for all as one."""

        def evaluate(rows: np.ndarray) -> Tensor:
            assert self.calibrated is not None
            opinions = (self._apart if apart else self._together)(self.features(rows))
            return torch.stack([torch.stack(self.calibrated(opinion)) for opinion in opinions])

        if not (new := self.features.unfamiliar(table)).any():
            return evaluate(table)
        # What a row could have held in place of something unfamiliar is epistemic too.
        values = evaluate(np.concatenate([table[~new], self.features.versions(table[new])]))
        known = len(table) - int(new.sum())
        versions = values[:, :, known:].unflatten(2, (-1, FILLINGS))
        averages = versions.mean(3)
        averages[:, 3] += versions[:, 0].var(2)
        places = torch.from_numpy(new.argsort(kind="stable").argsort())
        return torch.cat([values[:, :, :known], averages], 2)[:, :, places]

    def _in_units(self, latent: Tensor) -> HeteroscedasticPredictive:
        warp, varies, signs = self.targets
        whole = latent.new_zeros(4, latent.shape[1], len(varies))
        whole[2], whole[..., varies] = 1, latent
        median, skew, noise, epistemic = whole
        total = noise + epistemic
        family = family_with(float(self.calibrated.calibration.df) if self.calibrated else np.inf)
        law = partial(Warped, signs * median, total.sqrt(), signs * skew, warp)
        mean, variance = law(family).moments()
        # A law that lies almost wholly on an end of the support keeps a positive variance.
        variance = variance.clamp(min=1e-12 * total * warp.slope.square())
        moments = (
            mean.where(varies, warp.center),
            variance * noise / total,
            variance * epistemic / total,
        )
        return from_components(moments, law, family)

    def predict(self, table: np.ndarray, apart: bool) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or the ensemble's alone."""
        if not self.kinds:
            return [self._in_units(self.weights.new_zeros(4, len(table), 0))]
        step = rows_per_chunk(_PER_ROW + 16 * table.shape[1])
        parts = [self._latent(table[i : i + step], apart) for i in range(0, len(table), step)]
        return list(map(self._in_units, torch.cat(parts, 2)))
