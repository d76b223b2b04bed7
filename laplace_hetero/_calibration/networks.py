"""The predictions of ``ErrorBars``: the average of one or more networks, and its noise model."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._inference.linearized import Linearized, Method
from .._inference.predictor import PredictedRows, TensorTuple, join
from .._math.builders import in_layout, with_error, with_lazy_marginal
from .._math.coupling import Coupling
from .._math.error_parts import ErrorParts, LocalError, error_parts
from .._math.mean_error import FEATURES, AveragedDraws, MeanError, row_coordinates, row_features
from .._math.natural import HALF_PRECISION
from .._math.predictive import HeteroscedasticPredictive
from .._math.warp import Clip
from .._network.calling import standard_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .._storage.error_bars_3 import StudentTNoise
from .noise_model import NoiseModel


class _Average(NamedTuple):
    """The average of the networks on some rows, before the noise model is applied.

    Attributes
    ----------
    mean : Tensor
        ``(..., K)``.
    parameters : Tensor
        The noise model's parameters, from the first network's features.
    spread : Tensor
        The posteriors' average variance or covariance, or a matrix square root of that, whichever
        the caller asked for.
    disagreement_root : Tensor
        ``(..., K, M)``: a root of the covariance between the ``M`` networks' means. It has no
        columns for one network.
    """

    mean: Tensor
    parameters: Tensor
    spread: Tensor
    disagreement_root: Tensor


@dataclass(frozen=True, eq=False)
class NetworkAverage(Linearized):
    """The average of the ``members``' linearized means, with a model of the labels' noise.

    The variance of that average is the average of their posterior variances, plus ``disagreement``
    times the variance between their means. The ``noise`` model reads the first member's features,
    and turns that variance into the epistemic one. Without ``noise`` there is only one member,
    which predicts its own noise.

    A matrix square root of the epistemic covariance has, in this order: each member's posterior
    columns, one column for each member's distance from the average, one for the mean's estimated
    bias, and those of the *local* error, which the posteriors do not span.

    The posteriors overstate the variance of an average of many rows by the factor ``inflation``. So
    only the share ``1 / inflation`` of their variance is drawn from the weights, and the rest is
    local error. ``coupling`` is the copula of the errors within a row.
    """

    members: tuple[FittedModel, ...]
    disagreement: float = 0.0
    noise: NoiseModel | StudentTNoise | None = None
    coupling: Coupling = Coupling()  # noqa: RUF009
    inflation: float = 1.0

    @property
    def network(self) -> Network:
        return self.members[0].network

    @property
    def df(self) -> float:
        return self.members[0].fit.approximation.family.df if self.noise is None else self.noise.df

    @property
    def _has_local(self) -> bool:
        """Whether epistemic covariances include *local* error, which no weight posterior spans.

        Predictors of storage formats 2 and 3, or without a noise model, have none.
        """
        return isinstance(self.noise, NoiseModel)

    @property
    def root_sizes(self) -> list[int]:
        """The widths of the blocks of columns in a square root of the epistemic covariance.

        There is a block for each network's posterior, and a last one for their disagreement, the
        mean's estimated bias, and the further (*local*) error that no posterior spans.
        """
        count = len(self.members)
        targets = self.members[0].fit.n_targets
        others = (count if count > 1 else 0) + self._has_local * (1 + targets * FEATURES)
        return [*(fitted.root_size for fitted in self.members), others]

    def colour(self, noise: Tensor) -> Tensor:
        """Map standard normal draws to coefficients of the linearized mean's gradients.

        The ``noise`` has one entry for each column of the epistemic covariance's square root. Each
        network's part becomes a centred draw from its weight posterior. The entries for other
        sources of error, such as the networks' disagreement, are unchanged.
        """
        *parts, rest = noise.split(self.root_sizes, -1)
        return torch.cat([*(m.posterior.colour(p) for m, p in zip(self.members, parts)), rest], -1)

    def to(self, like: Tensor) -> "NetworkAverage":
        """Return a copy on the device of ``like``, in its dtype or at least float32.

        Weights in half precision keep that if ``like`` has it too.
        """
        dtype = torch.promote_types(like.dtype, torch.float32)

        def convert(tensor: Tensor) -> Tensor:
            stays_half = tensor.dtype in HALF_PRECISION and like.dtype in HALF_PRECISION
            stays = stays_half or not tensor.is_floating_point()
            new_dtype = None if stays else dtype
            return tensor.to(like.device, new_dtype)

        def moved(part: Tensor | None) -> Tensor | None:
            return None if part is None else part.to(like.device)

        members = tuple(fitted.converted(convert) for fitted in self.members)
        noise = self.noise and deepcopy(self.noise)._apply(convert)
        coupling = Coupling._make(map(moved, self.coupling))
        return replace(self, members=members, noise=noise, coupling=coupling)

    def _modes(self, differentiable: bool) -> AbstractContextManager[object]:
        return standard_modes(self.network.device, differentiable and torch.is_grad_enabled())

    def _averaged(
        self,
        x: Inputs,
        method: Method,
        differentiable: bool,
        kept: list[PredictedRows] | None = None,
    ) -> _Average:
        """Return the networks' average prediction for one batch, before the noise model.

        ``method`` asks for variances, covariances or their square roots. ``kept`` collects, for
        each network, what later draws from its posterior at these rows need.
        """
        each = []
        count = len(self.members)
        for index, fitted in enumerate(self.members):
            read = None
            if index == 0 and self.noise is not None:
                read = self.noise.read
            member_kept = None if kept is None else kept[index]
            each.append(fitted.of_batch(x, method, differentiable, read, member_kept))
        means, parameters, spreads = zip(*each)
        if count == 1:
            return _Average(means[0], parameters[0], spreads[0], means[0].unsqueeze(-1)[..., :0])

        stack = torch.stack(means, -1)
        mean = stack.mean(-1)
        disagreement_root = (stack - mean.unsqueeze(-1)) * (self.disagreement / count) ** 0.5
        if method in ("marginals", "covariances"):
            return _Average(mean, parameters[0], torch.stack(spreads).mean(0), disagreement_root)
        return _Average(mean, parameters[0], torch.cat(spreads, -1) / count**0.5, disagreement_root)

    def _average_over(
        self,
        batches: Iterable[Inputs],
        method: Method,
        grad: bool,
        kept: list[PredictedRows] | None = None,
    ) -> _Average:
        """Return the networks' average prediction for all the batches, joined along the rows."""
        # Each batch goes through all the networks before the next, since a loader may shuffle.
        inputs = filter(self.network.batches.rows, batches)
        return _Average._make(join(self._averaged(x, method, grad, kept) for x in inputs))

    def _parts(self, average: _Average, variance: Tensor) -> tuple[TensorTuple, ErrorParts]:
        """Return ``(mean, aleatoric, epistemic)``, and the epistemic error split by source.

        The split serves for draws and covariances. ``variance`` is the posteriors' marginal
        variance, without the networks' disagreement.
        """
        assert self.noise is not None
        mean, parameters, _, disagreement_root = average
        moments = self.noise.split(mean, parameters, variance + disagreement_root.square().sum(-1))
        parts = error_parts(moments, variance, disagreement_root, self.inflation, self.coupling)
        if self._has_local:
            parts = parts.with_bounded_totals(moments.aleatoric + moments.epistemic)
        return moments[:3], parts

    def _with_root(self, x: Inputs, method: Method, differentiable: bool) -> TensorTuple:
        """Return a batch's mean and noise variance, and three tensors for its epistemic covariance.

        The first is a square root of all but the *local* error, which is the epistemic error that
        no weight posterior spans. The others are that error's standard deviation, and the random
        Fourier features that correlate it between rows.
        """
        average = self._averaged(x, method, differentiable)
        first = self.members[0]
        pilots = first.pilots()
        if method == "whitened":
            variance = average.spread.square().sum(-1)
        else:
            variance = self._averaged(x, "marginals", differentiable).spread
            pilots = first.posterior.colour(pilots)
        moments, parts = self._parts(average, variance)
        features = row_features(row_coordinates(average.spread[..., : pilots.shape[1]] @ pilots.T))
        return *moments[:2], parts.spanned_root(average.spread), parts.local_std, features

    def _roots(
        self, batches: Iterable[Inputs], method: Method, differentiable: bool
    ) -> tuple[Tensor, Tensor, Tensor, LocalError]:
        """Return the mean, the noise variance, and the epistemic covariance in two parts.

        One is a square root of its low-rank terms and of those from the weight posteriors. The
        other, a ``LocalError``, is the epistemic error that these do not span.
        """
        inputs = filter(self.network.batches.rows, batches)
        each = (self._with_root(x, method, differentiable) for x in inputs)
        mean, noise, root, std, features = join(each)
        return mean, noise, root, LocalError(std, features, self.coupling)

    def over(self, batches: Iterable[Inputs], method: Method, differentiable: bool) -> TensorTuple:
        """Return the mean, the noise variance, and the epistemic variance, covariance or root.

        ``method`` says which. For outputs with pixels or time steps, a root (a matrix square root
        of the covariance) leaves out the local error: the epistemic error that neither the
        posteriors nor the networks' disagreement give.
        """
        if self.noise is None:
            return self.members[0].over(batches, method, differentiable)
        with self._modes(differentiable):
            if method == "marginals":
                return self.noise.split(*self.marginals(batches, differentiable))[:3]
            if method == "covariances":
                average = self._average_over(batches, method, differentiable)
                variance = average.spread.diagonal(0, -2, -1)
                moments, parts = self._parts(average, variance)
                return *moments[:2], parts.between_targets(average.spread)
            mean, noise, root, local = self._roots(batches, method, differentiable)
            if self._has_local and mean.ndim == 2:
                root = torch.cat([root, local.root()], -1)
            return mean, noise, root

    def _joint(self, batches: Iterable[Inputs], differentiable: bool) -> TensorTuple:
        """Return the flat mean and noise variance, and the joint epistemic covariance."""
        if not self._has_local:
            return super()._joint(batches, differentiable)
        with self._modes(differentiable):
            *spanned, local = self._roots(batches, "whitened", differentiable)
            mean, noise, covariance = self._flat(*spanned)
            return mean, noise, covariance + local.joint(self.network.layout)

    def along_last_positions(self, batches: Iterable[Inputs], differentiable: bool) -> TensorTuple:
        """Return a single target's mean, noise variance and epistemic covariance.

        The covariance is along the output's last axis of pixels or time steps.
        """
        with self._modes(differentiable):
            mean, noise, root, local = self._roots(batches, "whitened", differentiable)
            root = root.squeeze(-2)
            return mean, noise, root @ root.mT + local.along_last_positions()

    def _around(self, mean: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
        """Return draws of the mean from Gaussian ``errors``, within any bounds on the targets."""
        if isinstance(self.noise, NoiseModel) and self.noise.bounds is not None:
            return Clip(*self.noise.bounds).inside(mean, errors, variance)
        return mean + errors

    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[TensorTuple, MeanError]:
        return self._predicted(batches, differentiable)[:2]

    def _predicted(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[TensorTuple, MeanError, _Average | None]:
        """Return ``(mean, aleatoric, epistemic)``, and a sampler of the mean's error.

        A third result is the networks' average before the noise model, or None without that model.
        """
        if self.noise is None:
            return *self.members[0].moments_and_error(batches, differentiable), None
        with self._modes(differentiable):
            kept = [PredictedRows() for _ in self.members]
            average = self._average_over(batches, "marginals", differentiable, kept)
            moments, parts = self._parts(average, average.spread)
            pairs = zip(self.members, kept)
            each = [
                fitted.weight_draws(rows, average.mean, differentiable) for fitted, rows in pairs
            ]
            return moments, MeanError(AveragedDraws(each), average.spread, *parts), average

    def predictive(
        self, batches: Iterable[Inputs], differentiable: bool = False
    ) -> HeteroscedasticPredictive:
        """Return the predictive distribution, with its axes in the order of the model's output."""
        layout = self.network.layout
        moments, error, average = self._predicted(batches, differentiable)
        result = with_error(in_layout(moments, None, self.df, layout, self.coupling), error)
        if self.noise is None or average is None:
            return result
        with self._modes(differentiable):
            mean, parameters, variance = _pooled(average)
            # The caller may write to the mean before the distribution is built.
            build_distribution = partial(
                self.noise.distribution_of, mean.clone(), parameters, variance, layout
            )
        return with_lazy_marginal(result, build_distribution)

    def marginals(self, batches: Iterable[Inputs], differentiable: bool) -> TensorTuple:
        """Return the mean, the noise parameters and the mean's variance, for the noise model."""
        with self._modes(differentiable):
            return _pooled(self._average_over(batches, "marginals", differentiable))


def _pooled(average: _Average) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the noise parameters and the mean's variance, from the networks' average.

    That variance is the posteriors' average variance plus the networks' disagreement.
    """
    return (
        average.mean,
        average.parameters,
        average.spread + average.disagreement_root.square().sum(-1),
    )
