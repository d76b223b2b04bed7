"""How the estimator's members move the locations of many rows together."""

from collections.abc import Iterator
from typing import NamedTuple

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

    ``weights`` ``(M,)`` are those of all the members, and ``factors`` those of the two parts.
    """

    table: Tensor
    features: Features
    targets: Targets
    members: Members
    weights: Tensor
    factors: Tensor

    def _each(self, chosen: Tensor) -> Iterator[tuple[WeightDraws, Tensor, Tensor]]:
        """Yield the source of draws, the location and its variance for each chosen member."""
        x = self.features.over_versions(lambda x: x, self.table.numpy())[0]
        pairs = [(kind, i) for kind in self.members.kinds for i in range(len(kind.members))]
        for kind, index in (pairs[number] for number in chosen.tolist()):
            la, inputs = kind.members[index], kind.inputs(x, index)
            opinion = opinion_of(la, inputs)
            source = la.fitted_model.weight_draws(Kept([inputs]), opinion.location, False)
            yield source, opinion.location, opinion.laplace

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        _, varies, signs = self.targets
        chosen = self.weights.nonzero().squeeze(1)
        weights, locations = self.weights[chosen], []
        total = weights.new_zeros(count, len(self.table), int(varies.sum()))
        variance = torch.zeros_like(total[0])
        with own_settings():
            for weight, (source, location, own) in zip(
                self.factors[0] * weights, self._each(chosen)
            ):
                total += weight.sqrt() * source.draws(count, generator, False)
                variance += weight * own
                locations.append(location)
        stack = torch.stack(locations, -1)
        root = (stack - (stack @ weights).unsqueeze(-1)) * (self.factors[1] * weights).sqrt()
        total += mixed(root, count, generator, False)
        variance += root.square().sum(-1)
        result = total.new_zeros(count, len(self.table), len(varies))
        result[..., varies] = total / variance.sqrt().clamp(min=1e-150)
        return signs * result

    def coordinates(self) -> Tensor:
        with own_settings():
            return next(self._each(self.weights.argmax()[None]))[0].coordinates()
