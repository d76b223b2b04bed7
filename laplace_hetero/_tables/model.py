"""The fitted estimator: its members and the distribution of their errors make its predictions."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.features import Covariates
from .._calibration.mixture import MixtureModel
from .._calibration.pooling import Opinion
from .._math.builders import from_law, with_error
from .._math.mean_error import MeanError
from .._math.mixture_shape import kept_tails
from .._math.predictive import HeteroscedasticPredictive
from .._math.split import Components, Split, distribution, split
from .._math.subsample import subsample
from .exact_values import ExactValues
from .features import Features
from .member_draws import MemberDraws
from .members import Members
from .rows import MOST_HELD_OUT
from .targets import Targets


def covariates_of(x: Tensor, opinion: Opinion) -> Covariates:
    """Return what the errors' distribution may depend on: features and members' outputs."""
    targets = opinion.location.shape[1]
    values = torch.cat([x, opinion.location, opinion.lean, opinion.log_noise / 2], 1)
    log_scales = torch.arange(values.shape[1] - targets, values.shape[1]).unsqueeze(1)
    return Covariates(values, [x.shape[1], targets, targets, targets], log_scales)


class TableModel(NamedTuple):
    """Predicts from a table of numbers and codes.

    Attributes
    ----------
    mixture : MixtureModel or None
        The distribution of the members' errors, in their units. If every target is constant, there
        are no members and no mixture.
    factors : Tensor or None
        On the members' Laplace variance and on their disagreement.
    noise_share : Tensor or None
        ``(K,)``: how much of the mixture's own spread is noise. The rest is epistemic.
    """

    features: Features
    targets: Targets
    members: Members
    exact: ExactValues | None
    mixture: MixtureModel | None = None
    factors: Tensor | None = None
    noise_share: Tensor | None = None

    def _parameters(self, x: Tensor, apart: bool) -> Tensor:
        """Return the location, its variance and the mixture's parameters, ``(N, J, K, 2 + P)``."""
        assert self.mixture is not None and self.factors is not None
        each = []
        for opinion in self.members.opinions(x, apart):
            moments = torch.stack([opinion.location, opinion.parts @ self.factors], -1)
            each.append(torch.cat([moments, self.mixture(covariates_of(x, opinion).values)], -1))
        return torch.stack(each, 1)

    def _components(self, table: np.ndarray, apart: bool) -> list[tuple[Components, Tensor]]:
        """Return the components on the warp's axis, and the variance from unfamiliar values.

        A constant target's components are standard normal.
        """
        warp, varies, signs = self.targets
        ones = signs.new_ones(1, len(table), len(varies))
        if self.mixture is None:
            return [(Components(ones, 0 * ones, ones, ones, 0 * ones[0]), 0 * ones[0])]

        def widened(values: Tensor, fill: float) -> Tensor:
            result = values.new_full((*values.shape[:-1], len(varies)), fill)
            result[..., varies] = values
            return result

        found = []
        averages, spreads = self.features.over_versions(
            partial(self._parameters, apart=apart), table
        )
        for own, spread in zip(averages.unbind(1), spreads.unbind(1)):
            # What a row could have held in place of something unfamiliar is epistemic too.
            location = own[..., 0]
            variance = own[..., 1]
            unknown = spread[..., 0]
            weights, locs, noise, shares, *_ = self.mixture.components(own[..., 2:], variance)
            tails = variance / (variance + unknown + 1e-300)
            tails = tails * kept_tails(warp.bend[varies] * variance.sqrt())
            shares = 1 + tails * (shares - 1)
            components = Components(
                weights=widened(weights, 1 / len(weights)),
                locs=signs * widened(location + locs, 0.0),
                noise=widened(noise, 1.0),
                shares=widened(shares, 1.0),
                posterior=widened(variance + unknown, 0.0),
            )
            found.append((components, widened(unknown, 0.0)))
        return found

    def _error(self, draws: MemberDraws, found: Split, known: Tensor, unknown: Tensor) -> MeanError:
        """Return the error that the rows share, for these two variances of the location."""
        assert found.slope is not None and found.error is not None
        # A factor over 1 on the posteriors is right for one row, but not for an average of many.
        spanned = known / draws.factors[0].clamp(min=1)
        local = found.remainder + found.slope.square() * (known - spanned)
        draws = draws._replace(unfamiliar=unknown / (spanned + unknown + 1e-300))
        gain = found.slope * (spanned + unknown).sqrt()
        ones = self.targets.varies.expand_as(gain).to(gain)
        return MeanError(draws, ones, gain, found.error.unsqueeze(-1), local)

    def predict(
        self, table: np.ndarray, codes: np.ndarray, apart: bool
    ) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or the ensemble's alone.

        ``codes`` are those of ``Columns.category_codes``.
        """
        warp = self.targets.warp
        predictions = []
        own = self.members.member_weights
        sources = (self.features, self.targets, self.members)
        weights = torch.ones_like(own).diag() if apart else own[None]
        points = None if self.exact is None else self.exact(table)
        for member, (components, unknown) in enumerate(self._components(table, apart)):
            found = split(components, points, warp, self.noise_share)
            mean, aleatoric, epistemic = found[:3]
            is_constant = ~self.targets.varies & ((mean - warp.center).abs() <= warp.slope)
            mean = warp.center.where(is_constant, mean)  # Without the quadrature's rounding.
            # A prediction that is certain keeps a positive variance.
            moments = mean, aleatoric.maximum(1e-16 * warp.slope.square()), epistemic
            prediction = from_law(moments, distribution(components, points, warp))
            if self.factors is not None:
                draws = MemberDraws(
                    table.copy(), codes, *sources, weights[member], self.factors, unknown
                )
                known = (components.posterior - unknown).clamp(min=0)
                prediction = with_error(prediction, self._error(draws, found, known, unknown))
            predictions.append(prediction)
        return predictions


def with_zero_as_end(model: TableModel, table: np.ndarray, y: np.ndarray) -> TableModel:
    """Return the model with an end at zero for each target that the data show to stop there.

    Its labels keep to one side, and come near zero. Either the members work on their logarithm, or
    the fit expects at least five of them on the other side.
    """
    warp = model.targets.warp
    low = np.nanmin(y, 0)
    high = np.nanmax(y, 0)
    above = torch.tensor((low >= 0) & (2 * low < high)) & warp.floor.isinf()
    below = torch.tensor((high <= 0) & (2 * high > low)) & warp.ceiling.isinf()
    if not (above | below).any():
        return model
    rows = subsample(torch.arange(len(y)), MOST_HELD_OUT).numpy()
    (prediction,) = model.predict(table[rows], table[rows][:, model.features.categorical], False)
    negative = prediction.cdf(torch.zeros(())).mean(0)
    counts = torch.tensor(np.isfinite(y).sum(0))
    floor = warp.floor.masked_fill(above & ((warp.bend > 0) | (counts * negative >= 5)), 0)
    ceiling = warp.ceiling.masked_fill(
        below & ((warp.bend < 0) | (counts * (1 - negative) >= 5)), 0
    )
    targets = model.targets._replace(warp=warp._replace(floor=floor, ceiling=ceiling))
    return model._replace(targets=targets)
