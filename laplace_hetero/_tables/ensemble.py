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
from .._math.warped import Warp, Warped
from .counts import Rate, moved_to
from .exact import Gate, spikes_of
from .features import FILLINGS, Features
from .members import Kind
from .spiked import Spikes, spiked
from .targets import Targets

# The numbers that the members hold for each row, beside its features.
_PER_ROW = 256


class Ensemble(NamedTuple):
    """Kinds of members with their weights in the location and in the noise, each ``(J,)``.

    If every target is constant there are no kinds, and nothing is ``calibrated``. ``rates`` set
    the means of counts, and ``gates`` answer for exact values, which the members have not seen.
    """

    features: Features
    targets: Targets
    kinds: list[Kind]
    weights: Tensor
    noise_weights: Tensor
    calibrated: Calibrated | None
    rates: tuple[Rate, ...] = ()
    gates: tuple[Gate, ...] = ()

    @property
    def members(self) -> list[HeteroLaplace]:
        return [la for kind in self.kinds for la in kind.members]

    @property
    def member_weights(self) -> np.ndarray:
        parts = (weight * kind.weights for weight, kind in zip(self.weights, self.kinds))
        return torch.cat([self.weights[:0], *parts]).numpy()

    def behind(self, gates: list[Gate], ends: np.ndarray) -> "Ensemble":
        """Return it with gates. Their targets keep to the ``ends`` ``(2, K)`` of all rows."""
        warp, own = self.targets.warp, [gate.target for gate in gates]
        floor, ceiling = warp.floor.clone(), warp.ceiling.clone()
        floor[own] = floor[own].maximum(torch.tensor(ends[0, own]))
        ceiling[own] = ceiling[own].minimum(torch.tensor(ends[1, own]))
        targets = self.targets._replace(warp=warp._replace(floor=floor, ceiling=ceiling))
        return self._replace(targets=targets, gates=tuple(gates))

    @property
    def support(self) -> np.ndarray:
        """Each target's lower and upper end ``(K, 2)``, exact values included."""
        ends = np.stack([self.targets.warp.floor, self.targets.warp.ceiling], 1)
        for target, value, *_ in self.gates:
            ends[target] = min(ends[target, 0], value), max(ends[target, 1], value)
        return ends

    def together(self, x: Tensor) -> list[Opinion]:
        kinds = stacked([pooled_alike(kind(x), kind.weights) for kind in self.kinds])
        return [pooled(kinds, self.weights, self.noise_weights)]

    def _apart(self, x: Tensor) -> list[Opinion]:
        each = joined([kind(x) for kind in self.kinds])
        return [each.take(index) for index in range(len(each.location))]

    def _latent(self, table: np.ndarray, apart: bool) -> Tensor:
        """Return what ``Calibrated`` gives, ``(M, 4, N, K)``, for each member or for all as one."""

        def evaluate(rows: np.ndarray) -> Tensor:
            assert self.calibrated is not None
            opinions = (self._apart if apart else self.together)(self.features(rows))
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

    def _law(self, latent: Tensor) -> tuple[Warped, Tensor, Tensor]:
        """Return the law in the targets' units, and the two variances before the warp."""
        warp, varies, signs = self.targets
        whole = latent.new_zeros(4, latent.shape[1], len(varies))
        whole[2], whole[..., varies] = 1, latent
        median, skew, noise, epistemic = whole
        family = family_with(float(self.calibrated.calibration.df) if self.calibrated else np.inf)
        scales = (noise + epistemic).sqrt()
        return Warped(signs * median, scales, signs * skew, warp, family), noise, epistemic

    def means(self, opinion: Opinion) -> np.ndarray:
        """Return the means ``(N, K)`` that a pooled opinion gives, before any rate or gate."""
        assert self.calibrated is not None
        return self._law(torch.stack(self.calibrated(opinion)))[0].moments()[0].numpy()

    def _at_rates(self, law: Warped, table: np.ndarray) -> Warped:
        """Move the law of each count to where it has the mean that its rate gives."""
        locs = law.locs.clone()
        for rate in self.rates:
            median, scales, skews = (part[:, rate.target] for part in law[:3])
            warp = Warp._make(part[rate.target] for part in self.targets.warp)
            own = Warped(median, scales, skews, warp, law.family)
            mean = rate(self.features.average(rate.linear, table), own.moments()[0].numpy())
            locs[:, rate.target] = moved_to(own, torch.from_numpy(mean))
        return law._replace(locs=locs)

    def _in_units(
        self, latent: Tensor, table: np.ndarray, spikes: Spikes | None, apart: bool
    ) -> HeteroscedasticPredictive:
        (warp, varies, _), (law, noise, epistemic) = self.targets, self._law(latent)
        law, total = law if apart else self._at_rates(law, table), noise + epistemic
        mean, variance = law.moments()
        # A law that lies almost wholly on an end of the support keeps a positive variance.
        variance = variance.clamp(min=1e-12 * total * warp.slope.square())
        moments = (
            mean.where(varies, warp.center),
            variance * noise / total,
            variance * epistemic / total,
        )
        if spikes is None:
            return from_components(moments, partial(Warped, *law[:4]), law.family)
        return from_components(spikes.mixed(*moments), partial(spiked, law, spikes), law.family)

    def predict(self, table: np.ndarray, apart: bool) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or the ensemble's alone."""
        latents = self.weights.new_zeros(1, 4, len(table), 0)
        if self.kinds:
            own, step = self.features.recoded(table), rows_per_chunk(_PER_ROW + 16 * table.shape[1])
            parts = [self._latent(own[i : i + step], apart) for i in range(0, len(own), step)]
            latents = torch.cat(parts, 2)
        spikes = spikes_of(self.gates, table, len(self.targets.varies)) if self.gates else None
        return [self._in_units(latent, table, spikes, apart) for latent in latents]
