"""Joint draws of the error in the ensemble's point prediction, which is correlated between rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inference.predictor import PredictedRows
from .._inference.weight_draws import WeightDraws
from .._math.mean_error import draws_from_root
from .features import Features
from .members import Members, member_prediction
from .modes import estimator_settings
from .targets import Targets


class MemberDraws(NamedTuple):
    """Draws the ensemble's epistemic error jointly over rows, scaled to unit variance in each.

    A draw sums three terms: one from the members' Laplace posteriors, one from their disagreement,
    and a Gaussian error that is shared by the rows with the same new or very rare categories.

    Attributes
    ----------
    table, codes : numpy.ndarray
        The rows to predict, from ``Columns.read`` and ``Columns.category_codes``.
    weights : Tensor
        ``(M,)``: the weight of each of the ensemble's ``M`` members.
    factors : Tensor
        ``(2,)``: the calibrated factors on the Laplace variance and on the disagreement.
    unfamiliar : Tensor
        ``(N, K)``: the share of the variance that comes from imputing new or very rare categories
        and unexpected missing values.
    """

    table: np.ndarray
    codes: np.ndarray
    features: Features
    targets: Targets
    members: Members
    weights: Tensor
    factors: Tensor
    unfamiliar: Tensor

    def _encoded(self) -> Tensor:
        """Return each row's input features, averaged over the values imputed for unknown cells."""
        return self.features.over_imputations(lambda x: x, self.table)[0]

    def _member(self, x: Tensor, number: int) -> tuple[WeightDraws, Tensor, Tensor]:
        """Return a sampler of one ensemble member's predicted mean, that mean and its variance.

        ``number`` is the member's index. The draws and the variance at the features ``x`` are those
        of its linearized Laplace posterior.
        """
        pairs = [(kind, i) for kind in self.members.kinds for i in range(len(kind.members))]
        kind, index = pairs[number]
        la = kind.members[index]
        inputs = kind.inputs(x, index)
        prediction = member_prediction(la, inputs)
        source = la.fitted_model.weight_draws(PredictedRows([inputs]), prediction.location, False)
        return source, prediction.location, prediction.laplace

    def _of_members(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return ``count`` draws ``(S, N, K)`` of the ensemble's error, scaled to unit variance.

        Each sums a draw from the members' Laplace posteriors and one from the spread between their
        predictions. The targets are drawn independently if ``apart``.
        """
        chosen = self.weights.nonzero().squeeze(1)
        x = self._encoded()
        locations = []
        weights = self.weights[chosen]
        total = variance = weights.new_zeros(())
        for weight, number in zip(self.factors[0] * weights, chosen.tolist()):
            source, location, laplace = self._member(x, number)
            total = total + weight.sqrt() * source.draws(count, generator, apart)
            variance = variance + weight * laplace
            locations.append(location)

        stack = torch.stack(locations, -1)
        deviations = stack - (stack @ weights).unsqueeze(-1)
        root = deviations * (self.factors[1] * weights).sqrt()
        total = total + draws_from_root(root, count, generator, apart)
        return total / (variance + root.square().sum(-1)).sqrt().clamp(min=1e-150)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return ``count`` unit-variance draws ``(S, N, K)`` of the ensemble's epistemic error.

        They are correlated between rows. The targets are drawn independently if ``apart``.
        """
        _, varies, signs = self.targets
        with estimator_settings():
            of_members = signs.new_zeros(count, *self.unfamiliar.shape)
            of_members[..., varies] = self._of_members(count, generator, apart)
            groups = torch.from_numpy(self.features.groups(self.table, self.codes))
            of_groups = signs.new_empty(count, int(groups.max()) + 1, len(signs))
            of_groups = of_groups.normal_(generator=generator)[:, groups]
        return (
            signs * of_members * (1 - self.unfamiliar).sqrt() + of_groups * self.unfamiliar.sqrt()
        )

    def coordinates(self) -> Tensor:
        """Return a unit vector for each row; inner products approximate the errors' correlations.

        These are the correlations between the rows' predicted means, under the posterior of the
        ensemble member with the largest weight.
        """
        with estimator_settings():
            source, _, _ = self._member(self._encoded(), int(self.weights.argmax()))
            return source.coordinates()
