"""The fitted estimator: its members, the distribution of their errors, and its predictions."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.features import Covariates
from .._calibration.folds import folds_of
from .._calibration.mixture import Epistemic, MixtureModel, fit_mixture
from .._calibration.pooling import Opinion, joined
from .._calibration.scale import Errors
from .._math.mixture_shape import kept_tails
from .._math.predictive import HeteroscedasticPredictive, from_law
from .._math.split import Components, distribution, split
from .._math.subsample import subsample
from .exact_values import ExactValues
from .features import Features
from .members import Members
from .rows import MOST_HELD_OUT, Rows
from .targets import Targets


def _covariates(x: Tensor, opinion: Opinion) -> Covariates:
    """Return what the errors' distribution may depend on: features and members' outputs."""
    targets = opinion.location.shape[1]
    values = torch.cat([x, opinion.location, opinion.lean, opinion.log_noise / 2], 1)
    log_scales = torch.arange(values.shape[1] - targets, values.shape[1]).unsqueeze(1)
    return Covariates(values, [x.shape[1], targets, targets, targets], log_scales)


def fit_errors(
    members: Members, held_out: Opinion, rows: Rows, targets: Targets
) -> tuple[MixtureModel, Tensor]:
    """Return the mixture of the errors, and the factors on the two epistemic variances.

    ``held_out`` is the opinion of the first rows from members that have not seen them.
    """
    count = len(held_out.location)
    rows = rows.take(slice(count + 4 * MOST_HELD_OUT))
    x, index = rows.x.double(), torch.arange(len(rows.x))
    seen = joined([members.together(part) for part in x.split(MOST_HELD_OUT)])
    # The calibration is to hold for the final members, whose own noise may have another level.
    rise = (seen.log_noise[:count] - held_out.log_noise).mean(0)
    held_out = held_out._replace(log_noise=held_out.log_noise + rise)
    opinion = joined([held_out, seen.take(slice(count, None))])
    is_held_out = (index < count) | (count == 0)  # A tiny table has to judge itself.
    covariates, residuals = _covariates(x, opinion), rows.y - opinion.location
    errors = Errors(covariates, residuals, rows.weight, folds_of(x, index), is_held_out)
    epistemic = Epistemic(opinion.parts * is_held_out.view(-1, 1, 1), is_free=True)
    return fit_mixture(errors, epistemic, rows.y, targets.warp.bend[targets.varies])


class TableModel(NamedTuple):
    """Predicts from a table of numbers and codes.

    Attributes
    ----------
    mixture : MixtureModel or None
        The distribution of the members' errors, in their units. If every target is constant, there
        are no members and no mixture.
    factors : Tensor or None
        On the members' Laplace variance and on their disagreement.
    """

    features: Features
    targets: Targets
    members: Members
    mixture: MixtureModel | None
    factors: Tensor | None
    exact: ExactValues | None

    def _parameters(self, x: Tensor, apart: bool) -> Tensor:
        """Return the location, its variance and the mixture's parameters, ``(N, J, K, 2 + P)``."""
        assert self.mixture is not None and self.factors is not None
        each = []
        for opinion in self.members.opinions(x, apart):
            moments = torch.stack([opinion.location, opinion.parts @ self.factors], -1)
            each.append(torch.cat([moments, self.mixture(_covariates(x, opinion).values)], -1))
        return torch.stack(each, 1)

    def _components(self, table: np.ndarray, apart: bool) -> list[Components]:
        """Return the components on the warp's axis. A constant target's are standard normal."""
        warp, varies, signs = self.targets
        ones = signs.new_ones(1, len(table), len(varies))
        if self.mixture is None:
            return [Components(ones, 0 * ones, ones, ones, 0 * ones[0])]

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
            location, variance, unknown = own[..., 0], own[..., 1], spread[..., 0]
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
            found.append(components)
        return found

    def predict(self, table: np.ndarray, apart: bool) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or the ensemble's alone."""
        warp, found = self.targets.warp, []
        points = None if self.exact is None else self.exact(table)
        for components in self._components(table, apart):
            mean, aleatoric, epistemic, *_ = split(components, points, warp)
            is_constant = ~self.targets.varies & ((mean - warp.center).abs() <= warp.slope)
            mean = warp.center.where(is_constant, mean)  # Without the quadrature's rounding.
            # A prediction that is certain keeps a positive variance.
            moments = mean, aleatoric.maximum(1e-16 * warp.slope.square()), epistemic
            found.append(from_law(moments, distribution(components, points, warp)))
        return found


def with_zero_as_end(model: TableModel, table: np.ndarray, y: np.ndarray) -> TableModel:
    """Return the model with an end at zero for each target that the data show to stop there.

    Its labels keep to one side, and come near zero. Either the members work on their logarithm, or
    the fit expects at least five of them on the other side.
    """
    warp, low, high = model.targets.warp, np.nanmin(y, 0), np.nanmax(y, 0)
    above = torch.tensor((low >= 0) & (2 * low < high)) & warp.floor.isinf()
    below = torch.tensor((high <= 0) & (2 * high > low)) & warp.ceiling.isinf()
    if not (above | below).any():
        return model
    rows = subsample(torch.arange(len(y)), MOST_HELD_OUT).numpy()
    negative = model.predict(table[rows], False)[0].cdf(torch.zeros(())).mean(0)
    counts = torch.tensor(np.isfinite(y).sum(0))
    floor = warp.floor.masked_fill(above & ((warp.bend > 0) | (counts * negative >= 5)), 0)
    ceiling = warp.ceiling.masked_fill(
        below & ((warp.bend < 0) | (counts * (1 - negative) >= 5)), 0
    )
    targets = model.targets._replace(warp=warp._replace(floor=floor, ceiling=ceiling))
    return model._replace(targets=targets)
