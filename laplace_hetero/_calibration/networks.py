"""The mean of ``ErrorBars``: one or more networks, each with its posterior."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._inference.linearized import Linearized, Method
from .._inference.predictor import Noise, Parts, join
from .._network.calling import own_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .pooling import pooled_moments


@dataclass(frozen=True, eq=False)
class Networks(Linearized):
    """The average of the ``members``. The first one's readout serves the noise.

    The epistemic variance is the average of theirs, plus ``disagreement`` times the variance of
    their means. As a root, that has each member's columns and then one more for each member.
    """

    members: tuple[FittedModel, ...]
    disagreement: float = 0.0

    @property
    def network(self) -> Network:
        return self.members[0].network

    @property
    def root_sizes(self) -> list[int]:
        """The number of each member's columns in the root, and then that of the others."""
        own = [sum(fitted.sizes) + (fitted.bias is not None) for fitted in self.members]
        return [*own, len(own) if len(own) > 1 else 0]

    def colour(self, noise: Tensor) -> Tensor:
        """Turn normal draws for the root's columns into steps along the ``"gradients"``."""
        *parts, rest = noise.split(self.root_sizes, -1)
        return torch.cat([*(m.posterior.colour(p) for m, p in zip(self.members, parts)), rest], -1)

    def over(
        self, batches: Iterable[Inputs], method: Method, differentiable: bool, noise: Noise = None
    ) -> Parts:
        first, *others = self.members
        if not others:
            return first.over(batches, method, differentiable, noise)
        results = []
        for x in filter(self.network.batches.rows, batches):  # A loader may shuffle.
            each = [first.over([x], method, differentiable, noise)]
            each += [fitted.over([x], method, differentiable) for fitted in others]
            with own_modes(self.network.device, differentiable and torch.is_grad_enabled()):
                results.append(self._pooled(each, method))
        return join(results)

    def _pooled(self, each: list[Parts], method: Method) -> Parts:
        means, noises, spreads = zip(*each)
        stack, count = torch.stack(means), len(each)
        if method == "marginals":
            mean, variance = pooled_moments(stack, torch.stack(spreads), self.disagreement)
            return mean, noises[0], variance
        mean = stack.mean(0)
        apart = (stack - mean).movedim(0, -1) * (self.disagreement / count) ** 0.5
        if method == "covariances":
            return mean, noises[0], torch.stack(spreads).mean(0) + apart @ apart.mT
        return mean, noises[0], torch.cat([*(root / count**0.5 for root in spreads), apart], -1)
