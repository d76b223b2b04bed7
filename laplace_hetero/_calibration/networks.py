"""The moments of ``ErrorBars``: one or more networks with their posteriors, and their noise."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._inference.linearized import Linearized, Method
from .._inference.predictor import Parts, join
from .._math.coupling import Coupling
from .._math.predictive import HeteroscedasticPredictive, arranged
from .._network.calling import own_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .._storage.error_bars_3 import StudentTNoise
from .noise_model import NoiseModel
from .pooling import pooled_moments


@dataclass(frozen=True, eq=False)
class NetworkAverage(Linearized):
    """The average of the ``members``. Without ``noise``, the only one gives its own.

    The variance of that average is the average of theirs, plus ``disagreement`` times the variance
    of their means. The noise model reads the first one's readout, and turns that variance into the
    epistemic one. A root has each member's columns, one for each member, and the noise model's.
    """

    members: tuple[FittedModel, ...]
    disagreement: float = 0.0
    noise: NoiseModel | StudentTNoise | None = None

    @property
    def network(self) -> Network:
        return self.members[0].network

    @property
    def df(self) -> float:
        return self.members[0].fit.approximation.family.df if self.noise is None else self.noise.df

    @property
    def root_sizes(self) -> list[int]:
        """The number of each member's columns in the root, and then that of the others."""
        own = [sum(fitted.sizes) + (fitted.bias is not None) for fitted in self.members]
        extra = 0 if self.noise is None else self.noise.extra_columns
        return [*own, extra + (len(own) if len(own) > 1 else 0)]

    def colour(self, noise: Tensor) -> Tensor:
        """Turn normal draws for the root's columns into steps along the ``"gradients"``."""
        *parts, rest = noise.split(self.root_sizes, -1)
        return torch.cat([*(m.posterior.colour(p) for m, p in zip(self.members, parts)), rest], -1)

    def to(self, like: Tensor) -> "NetworkAverage":
        """Return a copy on the device of ``like``, in its dtype or at least float32."""
        dtype = torch.promote_types(like.dtype, torch.float32)

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(like.device, dtype if tensor.is_floating_point() else None)

        members = tuple(fitted.converted(convert) for fitted in self.members)
        return replace(
            self, members=members, noise=self.noise and deepcopy(self.noise)._apply(convert)
        )

    def _averaged(self, x: Inputs, method: Method, differentiable: bool) -> Parts:
        """Return the networks' mean, the noise's parameters, and what ``method`` gives."""
        first, *others = self.members
        each = [first.over([x], method, differentiable, self.noise and self.noise.read)]
        each += [fitted.over([x], method, differentiable) for fitted in others]
        if not others:
            return each[0]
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

    def _with_noise(self, x: Inputs, method: Method, differentiable: bool) -> Parts:
        assert self.noise is not None
        mean, parameters, spread = self._averaged(x, method, differentiable)
        if method == "marginals":
            return self.noise.split(mean, parameters, spread)[:3]
        if method == "covariances":
            variance = spread.diagonal(0, -2, -1)
        elif method == "whitened":
            variance = spread.square().sum(-1)
        else:
            variance = self._averaged(x, "marginals", differentiable)[2]
        mean, noise, _, slope, error = self.noise.split(mean, parameters, variance)
        if slope is None or error is None:
            return mean, noise, spread
        slope, error = slope.unsqueeze(-1), error.unsqueeze(-1)
        if method == "covariances":
            return mean, noise, slope * spread * slope.mT + error * error.mT
        return mean, noise, torch.cat([slope * spread, error], -1)

    def over(self, batches: Iterable[Inputs], method: Method, differentiable: bool) -> Parts:
        if self.noise is None:
            return self.members[0].over(batches, method, differentiable)
        # Each batch goes through all the networks before the next, since a loader may shuffle.
        with own_modes(self.network.device, differentiable and torch.is_grad_enabled()):
            inputs = filter(self.network.batches.rows, batches)
            return join(self._with_noise(x, method, differentiable) for x in inputs)

    def predictive(
        self, batches: Iterable[Inputs], coupling: Coupling, differentiable: bool = False
    ) -> HeteroscedasticPredictive:
        """Return the predictive distribution, in the model's own layout."""
        layout = self.network.layout
        if self.noise is None:
            moments = self.over(batches, "marginals", differentiable)
            return arranged(moments, None, self.df, layout, coupling)
        with own_modes(self.network.device, differentiable and torch.is_grad_enabled()):
            mean, parameters, variance = self.marginals(batches, differentiable)
            moments = self.noise.split(mean, parameters, variance)[:3]
            law = self.noise.law(mean, parameters, variance, layout)
            return arranged(moments, law, self.df, layout, coupling)

    def marginals(self, batches: Iterable[Inputs], differentiable: bool) -> Parts:
        """Return what the noise model takes: the mean, its parameters, and the mean's variance."""
        with own_modes(self.network.device, differentiable and torch.is_grad_enabled()):
            inputs = filter(self.network.batches.rows, batches)
            return join(self._averaged(x, "marginals", differentiable) for x in inputs)
