"""Joint draws of the error in the ensemble's location, which is correlated between rows."""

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
    """The ensemble's ``PosteriorDraws``, scaled to a variance of 1 for each row and target.

    A draw sums the members' Laplace posteriors, their disagreement, and a Gaussian error that is
    shared by the rows with the same unfamiliar categories.

    Attributes
    ----------
    table, codes : numpy.ndarray
        The rows to predict, from ``Columns.read`` and ``Columns.category_codes``.
    weights : Tensor
        ``(M,)``: each member's weight.
    factors : Tensor
        ``(2,)``: the calibrated factors on the Laplace variance and on the disagreement.
    unfamiliar : Tensor
        ``(N, K)``: the share of the variance that comes from unfamiliar values.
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
        """Return each row's features, averaged over its imputations."""
        return self.features.over_imputations(lambda x: x, self.table)[0]

    def _member(self, x: Tensor, number: int) -> tuple[WeightDraws, Tensor, Tensor]:
        """Return a member's posterior sampler, its location and its Laplace variance."""
        pairs = [(kind, i) for kind in self.members.kinds for i in range(len(kind.members))]
        kind, index = pairs[number]
        la = kind.members[index]
        inputs = kind.inputs(x, index)
        prediction = member_prediction(la, inputs)
        source = la.fitted_model.weight_draws(PredictedRows([inputs]), prediction.location, False)
        return source, prediction.location, prediction.laplace

    def _of_members(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return standardized draws ``(S, N, K)`` from the posteriors and the disagreement."""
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
        """Return ``count`` draws ``(S, N, K)``, with independent targets if ``apart``."""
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
        """Return a unit vector for each row, whose inner products approximate their correlations.

        The correlations are those under the posterior of the member with the largest weight.
        """
        with estimator_settings():
            source, _, _ = self._member(self._encoded(), int(self.weights.argmax()))
            return source.coordinates()
