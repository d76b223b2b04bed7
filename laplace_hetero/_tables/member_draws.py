"""How the estimator's members move the locations of many rows together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inference.predictor import Kept
from .._inference.weight_draws import WeightDraws
from .._math.mean_error import mixed
from .features import Features
from .members import Members, opinion_of
from .modes import own_settings
from .targets import Targets


class MemberDraws(NamedTuple):
    """A ``PosteriorDraws`` of variance 1, from the members' posteriors and their disagreement.

    Attributes
    ----------
    table, codes : numpy.ndarray
        The rows, and codes of their categories that also tell the new ones apart.
    weights, factors : Tensor
        Those of all the members ``(M,)``, and those of the two parts.
    unfamiliar : Tensor
        ``(N, K)``: the share of the variance that comes from unfamiliar values instead.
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
        return self.features.over_versions(lambda x: x, self.table)[0]

    def _member(self, x: Tensor, number: int) -> tuple[WeightDraws, Tensor, Tensor]:
        """Return a member's source of draws, its location and that location's variance."""
        pairs = [(kind, i) for kind in self.members.kinds for i in range(len(kind.members))]
        kind, index = pairs[number]
        la = kind.members[index]
        inputs = kind.inputs(x, index)
        opinion = opinion_of(la, inputs)
        source = la.fitted_model.weight_draws(Kept([inputs]), opinion.location, False)
        return source, opinion.location, opinion.laplace

    def _of_members(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        chosen = self.weights.nonzero().squeeze(1)
        x = self._encoded()
        locations = []
        weights = self.weights[chosen]
        total = variance = weights.new_zeros(())
        for weight, number in zip(self.factors[0] * weights, chosen.tolist()):
            source, location, own = self._member(x, number)
            total = total + weight.sqrt() * source.draws(count, generator, apart)
            variance = variance + weight * own
            locations.append(location)
        stack = torch.stack(locations, -1)
        root = (stack - (stack @ weights).unsqueeze(-1)) * (self.factors[1] * weights).sqrt()
        total = total + mixed(root, count, generator, apart)
        return total / (variance + root.square().sum(-1)).sqrt().clamp(min=1e-150)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        _, varies, signs = self.targets
        with own_settings():
            known = signs.new_zeros(count, *self.unfamiliar.shape)
            known[..., varies] = self._of_members(count, generator, apart)
            groups = torch.from_numpy(self.features.groups(self.table, self.codes))
            new = signs.new_empty(count, int(groups.max()) + 1, len(signs))
            new = new.normal_(generator=generator)[:, groups]
        return signs * known * (1 - self.unfamiliar).sqrt() + new * self.unfamiliar.sqrt()

    def coordinates(self) -> Tensor:
        with own_settings():
            return self._member(self._encoded(), int(self.weights.argmax()))[0].coordinates()
