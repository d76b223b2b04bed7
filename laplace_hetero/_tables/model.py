"""The fitted estimator's predictions, from its members and the distribution of their errors.

Each target's predictive is the distribution of ``clip(g(location + error))``, beside the point
masses of any exact values. The location is the ensemble's, and the error is the Gaussian mixture
that ``errors.py`` fits. The warp ``g`` undoes the members' standardization and any shifted
logarithm, and is linear beyond the training range; the clipping is to the support. The mean and the
variance come from quadrature.

Under a logarithm, the mixture's default shape and the error of the mean are kept nearer to a
Gaussian (by ``kept_tails``), since a guess at their tails would decide the variance.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.features import Covariates
from .._calibration.mixture import MixtureModel
from .._calibration.pooling import MemberPrediction
from .._math.builders import from_marginal, with_error
from .._math.mean_error import MeanError
from .._math.mixture_shape import kept_tails
from .._math.predictive import HeteroscedasticPredictive
from .._math.split import Components, Split, distribution, split
from .._math.subsample import subsample
from .exact_values import PointMassModel
from .features import Features
from .member_draws import MemberDraws
from .members import Members
from .rows import MOST_HELD_OUT
from .targets import Targets


def covariates_of(x: Tensor, prediction: MemberPrediction) -> Covariates:
    """Return the error mixture's covariates: features, locations, skews and log noise scales."""
    targets = prediction.location.shape[1]
    values = torch.cat([x, prediction.location, prediction.raw_skew, prediction.log_noise / 2], 1)
    log_scales = torch.arange(values.shape[1] - targets, values.shape[1]).unsqueeze(1)
    return Covariates(values, [x.shape[1], targets, targets, targets], log_scales)


class TableModel(NamedTuple):
    """The fitted estimator behind the parsing of columns: it predicts from a numeric table.

    Attributes
    ----------
    features, targets : Features, Targets
        The encodings of the table and of the targets.
    members : Members
        The ensemble.
    exact : PointMassModel or None
        The point masses, if the targets have exact values.
    mixture : MixtureModel or None
        The distribution of the members' errors, in their units. If every target is constant, there
        are no members and no mixture.
    factors : Tensor or None
        ``(2,)``: the calibrated factors on the members' Laplace variance and their disagreement.
    noise_share : Tensor or None
        ``(K,)``: the fraction of the mixture's own spread that is noise. The rest is epistemic.
    """

    features: Features
    targets: Targets
    members: Members
    exact: PointMassModel | None
    mixture: MixtureModel | None = None
    factors: Tensor | None = None
    noise_share: Tensor | None = None

    def _parameters(self, x: Tensor, per_member: bool) -> Tensor:
        """Return the location, its variance and the mixture's parameters, ``(N, J, K, 2 + P)``.

        ``J`` is the number of members if ``per_member``, and otherwise 1.
        """
        assert self.mixture is not None and self.factors is not None
        each = []
        for prediction in self.members.predictions(x, per_member):
            moments = torch.stack([prediction.location, prediction.parts @ self.factors], -1)
            each.append(torch.cat([moments, self.mixture(covariates_of(x, prediction).values)], -1))
        return torch.stack(each, 1)

    def _components(self, table: np.ndarray, per_member: bool) -> list[tuple[Components, Tensor]]:
        """Return the Gaussian components before the warp, for each member or for the ensemble.

        Each comes with the location's variance ``(N, K)`` from imputing new categories and
        unexpected gaps. A constant target's components are standard normal.
        """
        warp, varies, signs = self.targets
        ones = signs.new_ones(1, len(table), len(varies))
        if self.mixture is None:
            return [(Components(ones, 0 * ones, ones, ones, 0 * ones[0]), 0 * ones[0])]

        def widened(values: Tensor, fill: float) -> Tensor:
            """Insert columns of ``fill`` for the constant targets."""
            result = values.new_full((*values.shape[:-1], len(varies)), fill)
            result[..., varies] = values
            return result

        results = []
        averages, spreads = self.features.over_imputations(
            partial(self._parameters, per_member=per_member), table
        )
        for average, spread in zip(averages.unbind(1), spreads.unbind(1)):
            location = average[..., 0]
            variance = average[..., 1]
            imputation = spread[..., 0]  # This variance is epistemic too, with Gaussian tails.
            weights, locs, noise, shares, *_ = self.mixture.components(average[..., 2:], variance)
            tails = variance / (variance + imputation + 1e-300)
            tails = tails * kept_tails(warp.bend[varies] * variance.sqrt())
            shares = 1 + tails * (shares - 1)
            components = Components(
                weights=widened(weights, 1 / len(weights)),
                locs=signs * widened(location + locs, 0.0),
                noise=widened(noise, 1.0),
                shares=widened(shares, 1.0),
                posterior=widened(variance + imputation, 0.0),
            )
            results.append((components, widened(imputation, 0.0)))
        return results

    def _mean_error(
        self, draws: MemberDraws, moments: Split, of_members: Tensor, imputation: Tensor
    ) -> MeanError:
        """Return the error of the predicted mean as a random function, for joint draws over rows.

        The location's variance ``(N, K)`` comes in two parts: ``of_members`` from their posteriors
        and disagreement, and ``imputation`` from unfamiliar values.

        If the calibrated factor on the posteriors exceeds 1, they overstate the variance of an
        average over many rows. So only ``of_members`` over that factor is drawn from the members,
        and the rest is local error.
        """
        assert moments.slope is not None and moments.error is not None
        # A factor over 1 on the posteriors is right for one row, but not for an average of many.
        spanned = of_members / draws.factors[0].clamp(min=1)
        local = moments.remainder + moments.slope.square() * (of_members - spanned)
        draws = draws._replace(unfamiliar=imputation / (spanned + imputation + 1e-300))
        gain = moments.slope * (spanned + imputation).sqrt()
        ones = self.targets.varies.expand_as(gain).to(gain)
        return MeanError(draws, ones, gain, moments.error.unsqueeze(-1), local)

    def predict(
        self, table: np.ndarray, codes: np.ndarray, per_member: bool
    ) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or a list of the ensemble's alone.

        ``table`` comes from ``Columns.read``, and ``codes`` from ``Columns.category_codes``.
        """
        warp = self.targets.warp
        sources = (self.features, self.targets, self.members)
        weights = self.members.member_weights[None]
        if per_member:
            weights = torch.ones_like(weights[0]).diag()
        points = None
        if self.exact is not None:
            points = self.exact(table)

        predictives = []
        for member, (components, imputation) in enumerate(self._components(table, per_member)):
            parts = split(components, points, warp, self.noise_share)
            mean, aleatoric, epistemic = parts[:3]
            is_constant = ~self.targets.varies & ((mean - warp.center).abs() <= warp.slope)
            mean = warp.center.where(is_constant, mean)  # Without the quadrature's rounding.
            # A prediction that is certain keeps a positive variance.
            moments = mean, aleatoric.maximum(1e-16 * warp.slope.square()), epistemic
            predictive = from_marginal(moments, distribution(components, points, warp))

            if self.factors is not None:
                draws = MemberDraws(
                    table.copy(), codes, *sources, weights[member], self.factors, imputation
                )
                of_members = (components.posterior - imputation).clamp(min=0)
                error = self._mean_error(draws, parts, of_members, imputation)
                predictive = with_error(predictive, error)
            predictives.append(predictive)
        return predictives


def with_zero_as_end(model: TableModel, table: np.ndarray, y: np.ndarray) -> TableModel:
    """Return the model with zero as an end of the support, for each target that stops there.

    Such a target's labels keep to one side of zero, and the nearest is under half as far from it as
    the farthest. Also, either the members work on their logarithm, or the fit expects at least five
    labels on the other side.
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
    has_floor = above & ((warp.bend > 0) | (counts * negative >= 5))
    has_ceiling = below & ((warp.bend < 0) | (counts * (1 - negative) >= 5))

    floor = warp.floor.masked_fill(has_floor, 0)
    ceiling = warp.ceiling.masked_fill(has_ceiling, 0)
    targets = model.targets._replace(warp=warp._replace(floor=floor, ceiling=ceiling))
    return model._replace(targets=targets)
