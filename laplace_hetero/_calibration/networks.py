"""The moments of ``ErrorBars``: one or more networks with their posteriors, and their noise."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._inference.linearized import Linearized, Method
from .._inference.predictor import Kept, Parts, join
from .._math.builders import arranged, with_error
from .._math.coupling import Coupling, circulant
from .._math.mean_error import (
    FEATURES,
    PILOTS,
    MeanError,
    SummedDraws,
    fixed_normal,
    row_coordinates,
    row_features,
)
from .._math.predictive import HeteroscedasticPredictive
from .._network.calling import own_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .._storage.error_bars_3 import StudentTNoise
from .noise_model import NoiseModel


class _Average(NamedTuple):
    """The networks' mean, the noise's parameters, and the two parts of that mean's error.

    ``spread`` is what a method gives for the posteriors, and ``apart`` ``(..., K, M)`` is a root of
    the disagreement.
    """

    mean: Tensor
    parameters: Tensor
    spread: Tensor
    apart: Tensor


class _Parts(NamedTuple):
    """The three moments, and the last one's parts, as in ``MeanError``."""

    mean: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    gain: Tensor
    columns: Tensor
    local: Tensor


@dataclass(frozen=True, eq=False)
class NetworkAverage(Linearized):
    """The average of the ``members``. Without ``noise``, the only one gives its own.

    The variance of that average is the average of theirs, plus ``disagreement`` times the variance
    of their means. The noise model reads the first one's readout, and turns that variance into the
    epistemic one. A root has each member's columns, one for each member, the noise model's, and
    those of the local error.

    The posteriors have the right variance for one row, but ``widening`` times too much for an
    average of many. So that excess counts as local error.
    """

    members: tuple[FittedModel, ...]
    disagreement: float = 0.0
    noise: NoiseModel | StudentTNoise | None = None
    coupling: Coupling = Coupling()  # noqa: RUF009
    widening: float = 1.0

    @property
    def network(self) -> Network:
        return self.members[0].network

    @property
    def df(self) -> float:
        return self.members[0].fit.approximation.family.df if self.noise is None else self.noise.df

    @property
    def _has_local(self) -> bool:
        """Whether covariances have a local part. Those of formats 2 and 3 have none."""
        return isinstance(self.noise, NoiseModel)

    @property
    def root_sizes(self) -> list[int]:
        """The number of each member's columns in the root, and then that of the others."""
        count, targets = len(self.members), self.members[0].fit.n_targets
        others = (count if count > 1 else 0) + self._has_local * (1 + targets * FEATURES)
        return [*(fitted.root_size for fitted in self.members), others]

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
        noise = self.noise and deepcopy(self.noise)._apply(convert)
        coupling = Coupling._make(p if p is None else p.to(like.device) for p in self.coupling)
        return replace(self, members=members, noise=noise, coupling=coupling)

    def _modes(self, differentiable: bool) -> AbstractContextManager[object]:
        return own_modes(self.network.device, differentiable and torch.is_grad_enabled())

    def _averaged(
        self, x: Inputs, method: Method, differentiable: bool, kept: list[Kept] | None = None
    ) -> _Average:
        each, count = [], len(self.members)
        for index, fitted in enumerate(self.members):
            read = None if index or self.noise is None else self.noise.read
            each.append(fitted.over([x], method, differentiable, read, kept and kept[index]))  # type: ignore[arg-type]
        means, parameters, spreads = zip(*each)
        if count == 1:
            return _Average(means[0], parameters[0], spreads[0], means[0].unsqueeze(-1)[..., :0])
        stack = torch.stack(means, -1)
        mean = stack.mean(-1)
        apart = (stack - mean.unsqueeze(-1)) * (self.disagreement / count) ** 0.5
        if method in ("marginals", "covariances"):
            return _Average(mean, parameters[0], torch.stack(spreads).mean(0), apart)
        return _Average(mean, parameters[0], torch.cat(spreads, -1) / count**0.5, apart)

    def _average_over(
        self, batches: Iterable[Inputs], differentiable: bool, kept: list[Kept] | None = None
    ) -> _Average:
        # Each batch goes through all the networks before the next, since a loader may shuffle.
        inputs = filter(self.network.batches.rows, batches)
        return _Average._make(
            join(self._averaged(x, "marginals", differentiable, kept) for x in inputs)
        )

    def _parts(self, average: _Average, variance: Tensor, widening: float) -> _Parts:
        """Split the error of a mean whose posteriors have this ``variance``."""
        assert self.noise is not None
        mean, parameters, _, apart = average
        found = self.noise.split(mean, parameters, variance + apart.square().sum(-1))
        slope = torch.ones_like(mean) if found.slope is None else found.slope
        columns = slope.unsqueeze(-1) * apart
        if found.error is not None:
            columns = torch.cat([columns, found.error.unsqueeze(-1)], -1)
        local = found.remainder + (1 - 1 / widening) * slope.square() * variance
        coupling = self.coupling.suited_to(mean)
        if coupling.axes and self._has_local:
            # The known errors cannot move a row's total by more than its whole error does.
            most = coupling.total_variance((found.aleatoric + found.epistemic).sqrt())
            totals = coupling.total(columns.movedim(-1, 0)).square().sum(0)
            kept = (most / totals.maximum(most)).detach()
            local = local + (1 - kept) * columns.square().sum(-1)
            columns = columns * kept.sqrt().unsqueeze(-1)
        return _Parts(*found[:3], slope / widening**0.5, columns, local)

    def _with_noise(self, x: Inputs, method: Method, differentiable: bool) -> Parts:
        """Return what ``over`` does. A root lacks the local error, whose two factors follow it."""
        average = self._averaged(x, method, differentiable)
        spread = variance = average.spread
        if method == "covariances":
            variance = spread.diagonal(0, -2, -1)
        elif method == "whitened":
            variance = spread.square().sum(-1)
        elif method == "gradients":
            variance = self._averaged(x, "marginals", differentiable).spread
        parts = self._parts(average, variance, self.widening if self._has_local else 1.0)
        if method == "marginals":
            return parts[:3]
        gain, columns = parts.gain.unsqueeze(-1), parts.columns
        std = (parts.local + torch.finfo(gain.dtype).tiny).sqrt().unsqueeze(-1)
        if method == "covariances":
            covariance = gain * spread * gain.mT + columns @ columns.mT
            return *parts[:2], covariance + std * self.coupling.of_targets(parts.mean) * std.mT
        first = self.members[0]
        pilots = fixed_normal((PILOTS, first.root_size), spread)
        pilots = pilots if method == "whitened" else first.posterior.colour(pilots)
        features = row_features(row_coordinates(spread[..., : pilots.shape[1]] @ pilots.T))
        return *parts[:2], torch.cat([gain * spread, columns], -1), std, features

    def _with_noise_over(self, batches: Iterable[Inputs], method: Method, grad: bool) -> Parts:
        inputs = filter(self.network.batches.rows, batches)
        return join(self._with_noise(x, method, grad) for x in inputs)

    def over(self, batches: Iterable[Inputs], method: Method, differentiable: bool) -> Parts:
        """As for any ``Linearized``. Only outputs without positions get a whole root."""
        if self.noise is None:
            return self.members[0].over(batches, method, differentiable)
        with self._modes(differentiable):
            mean, noise, spread, *local = self._with_noise_over(batches, method, differentiable)
            if not (local and self._has_local and mean.ndim == 2):
                return mean, noise, spread
            std, features = local
            identity = torch.eye(mean.shape[1], dtype=mean.dtype, device=mean.device)
            columns = std * self.coupling.across_targets(identity).T
            columns = (columns.unsqueeze(-1) * features[:, None, None]).flatten(-2)
            return mean, noise, torch.cat([spread, columns], -1)

    def _joint(self, batches: Iterable[Inputs], differentiable: bool) -> Parts:
        if not self._has_local:
            return super()._joint(batches, differentiable)
        with self._modes(differentiable):
            *parts, std, features = self._with_noise_over(batches, "whitened", differentiable)
            mean, noise, covariance = self._flat(*parts)
            outward, std = self.network.layout.outward, std.squeeze(-1)
            order = outward(
                torch.arange(std[0].numel(), device=std.device).view_as(std[:1])
            ).flatten()
            within = circulant(self.coupling.by_lag(std))[order][:, order]
            correlation, std = torch.kron(features @ features.T, within), outward(std).flatten()
            return mean, noise, covariance + std.unsqueeze(1) * correlation * std

    def along_last_positions(self, batches: Iterable[Inputs], differentiable: bool) -> Parts:
        """Return one target's moments, with its covariance along the last axis of positions."""
        with self._modes(differentiable):
            *parts, root, std, _ = self._with_noise_over(batches, "whitened", differentiable)
            root, std = root.squeeze(-2), std.squeeze(-1)
            by_lag = self.coupling.by_lag(std)
            within = circulant(by_lag.flatten(0, -3)[: std.shape[-2]])
            return *parts, root @ root.mT + std * within * std.mT

    def _error(self, average: _Average, parts: _Parts, kept: list[Kept], grad: bool) -> MeanError:
        each = [m.weight_draws(own, parts.mean, grad) for m, own in zip(self.members, kept)]
        posterior = SummedDraws(each, [1 / len(each)] * len(each))
        return MeanError(posterior, average.spread, *parts[3:], self.coupling)

    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[Parts, MeanError]:
        return self._predicted(batches, differentiable)[:2]

    def _predicted(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[Parts, MeanError, _Average | None]:
        if self.noise is None:
            return *self.members[0].moments_and_error(batches, differentiable), None
        with self._modes(differentiable):
            kept = [Kept() for _ in self.members]
            average = self._average_over(batches, differentiable, kept)
            parts = self._parts(average, average.spread, self.widening)
            return parts[:3], self._error(average, parts, kept, differentiable), average

    def predictive(
        self, batches: Iterable[Inputs], differentiable: bool = False
    ) -> HeteroscedasticPredictive:
        """Return the predictive distribution, in the model's own layout."""
        layout, law = self.network.layout, None
        moments, error, average = self._predicted(batches, differentiable)
        if self.noise is not None and average is not None:
            with self._modes(differentiable):
                law = self.noise.law(*_pooled(average), layout)
        return with_error(arranged(moments, law, self.df, layout, self.coupling), error)

    def marginals(self, batches: Iterable[Inputs], differentiable: bool) -> Parts:
        """Return what the noise model takes: the mean, its parameters, and the mean's variance."""
        with self._modes(differentiable):
            return _pooled(self._average_over(batches, differentiable))


def _pooled(average: _Average) -> tuple[Tensor, Tensor, Tensor]:
    return average.mean, average.parameters, average.spread + average.apart.square().sum(-1)
