"""The fitted estimator's predictions, from its ensemble and the distribution of its errors.

Each target's predictive is the distribution of ``clip(g(location + error))``, beside point masses
on any values at which labels pile up. The location is the ensemble's point prediction, and the
error is the Gaussian mixture that ``errors.py`` fits. The warp ``g`` undoes the target's
standardization and any shifted logarithm, and is linear beyond the training range; the clipping is
to the support. The mean and the variance come from quadrature.

For a target that is modelled on a log scale, the heavy tails that the errors get by default are
shrunk towards a Gaussian's (by ``kept_tails``), since a guess at them would decide the variance.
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
    """Return the inputs of the model that predicts the ensemble's errors as a Gaussian mixture.

    They are the features ``x``, and the ensemble's point predictions, skews and log noise scales.
    """
    targets = prediction.location.shape[1]
    values = torch.cat([x, prediction.location, prediction.raw_skew, prediction.log_noise / 2], 1)
    log_scales = torch.arange(values.shape[1] - targets, values.shape[1]).unsqueeze(1)
    return Covariates(values, [x.shape[1], targets, targets, targets], log_scales)


class TableModel(NamedTuple):
    """The fitted tabular model: it predicts from a table whose columns are already parsed.

    Attributes
    ----------
    features, targets : Features, Targets
        The encodings of the table and of the targets.
    members : Members
        The ensemble.
    exact : PointMassModel or None
        The point masses, if the labels pile up on some values.
    mixture : MixtureModel or None
        The Gaussian mixture for the ensemble's errors, on the transformed and standardized targets.
        If every target is constant, there are no members and no mixture.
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
        """Return the point prediction, its variance, and the parameters of its error distribution.

        They are joined on the last axis of ``(N, J, K, 2 + P)``, where ``P`` counts the parameters
        of the errors' Gaussian mixture. ``J`` is the number of ensemble members if ``per_member``,
        and otherwise 1.
        """
        assert self.mixture is not None and self.factors is not None
        each = []
        for prediction in self.members.predictions(x, per_member):
            moments = torch.stack([prediction.location, prediction.parts @ self.factors], -1)
            each.append(torch.cat([moments, self.mixture(covariates_of(x, prediction).values)], -1))
        return torch.stack(each, 1)

    def _components(self, table: np.ndarray, per_member: bool) -> list[tuple[Components, Tensor]]:
        """Return the predictive's Gaussian mixture components, on the standardized targets' scale.

        The list has an entry for each ensemble member if ``per_member``, and else one for the
        ensemble. Each comes with the point prediction's variance ``(N, K)`` from imputing new
        categories and unexpected missing values. A constant target's components are standard
        normal.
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

        The point prediction's variance ``(N, K)`` comes in two parts: ``of_members`` from the
        ensemble members' posteriors and disagreement, and ``imputation`` from imputing new
        categories and unexpected missing values.

        If calibration multiplied the posteriors' variance by a factor over 1, that is right for one
        row but too much for an average over many. So only ``of_members`` divided by that factor is
        drawn from the members, and the rest as error that only similar rows share.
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
        """Return a list of each ensemble member's predictive, or else of the ensemble's alone.

        ``per_member`` chooses between the two. ``table`` is the parsed numeric table from
        ``Columns.read``, and ``codes`` has its category codes from ``Columns.category_codes``.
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
    the farthest. Also, either the target is modelled on a log scale, or ``model`` predicts that at
    least five of the training labels would lie on the other side.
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
