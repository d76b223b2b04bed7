"""A fitted posterior as a BoTorch model. It needs the ``botorch`` extra."""

from copy import copy
from typing import Any

import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform, PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.models.utils import fantasize as fantasizing
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler
from botorch.sampling.pathwise.paths import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from ._calibration.error_bars import ErrorBars
from ._calibration.networks import NetworkAverage
from ._evaluation.predictors import predictor_of
from ._host.base import HeteroLaplace
from ._lookahead import Belief, Observations, linearized, whitened
from ._math.linalg import cholesky
from ._pickles import Stored

__all__ = ["HeteroscedasticLaplaceModel"]


def _check_points(X: Tensor, batch_shape: torch.Size) -> torch.Size:
    """Check that ``X`` is ``(..., q, D)``, and return the batch shape of the results at ``X``.

    ``X`` holds batches of ``q`` candidate points with ``D`` features. Its leading axes are
    broadcast with the model's ``batch_shape``.
    """
    if X.ndim < 2:
        raise ValueError(f"`X` must have the shape (..., q, D), not {tuple(X.shape)}.")
    return _broadcast("X", X, batch_shape)


def _broadcast(name: str, value: Tensor, batch_shape: torch.Size) -> torch.Size:
    """Return the broadcast of ``batch_shape`` and all but the last two axes of ``value``."""
    try:
        return torch.broadcast_shapes(value.shape[:-2], batch_shape)
    except RuntimeError:
        raise ValueError(
            f"`{name}` has the shape {tuple(value.shape)}, whose leading axes do not broadcast "
            f"with the batch shape {tuple(batch_shape)}. Give them those sizes, or size 1."
        ) from None


def _checked_variances(name: str, noise: Tensor, shape: torch.Size) -> Tensor:
    """Check noise variances for values of this ``shape``, and expand their last two axes to it."""
    if not isinstance(noise, Tensor):
        raise TypeError(
            f"`{name}` must be a tensor of variances, not {noise!r}. Leave it out to use the "
            "network's own noise."
        )
    sizes = zip(noise.shape[::-1], shape[::-1])
    if noise.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"`{name}` has the shape {tuple(noise.shape)}. Pass one that expands to {tuple(shape)}."
        )
    if not (noise.isfinite() & (noise >= 0)).all():
        raise ValueError(f"`{name}` holds variances, so it must be finite and not negative.")
    return noise.expand(*noise.shape[:-2], *shape[-2:])


class HeteroscedasticLaplaceModel(Stored, Model, FantasizeMixin):
    """The linearized posterior over the mean function, for BoTorch's acquisition functions.

    BoTorch's ``draw_matheron_paths``, ``get_matheron_path_model`` and ``PathwiseThompsonSampling``
    take it too. Each path is the linearized network at one draw of the weights.

    Parameters
    ----------
    la : Laplace object, HeteroscedasticLaplaceRegressor or ErrorBars
        Fitted, for a model that maps ``(N, D)`` to ``(N, 2K)``. It need not have
        ``enable_backprop=True``. A later ``fit`` of it takes effect here too. An
        ``input_transform`` or ``outcome_transform`` that is assigned to this model is applied as
        BoTorch's own models apply it, so the network must have been trained in those units.
    """

    # Defaults on the class, since older pickles hold neither.
    _targets: list[int] | None = None
    _belief: Belief | None = None

    def __init__(self, la: object) -> None:
        super().__init__()
        self.__dict__["_source"] = la  # Not a submodule: `eval()` and `to()` must not reach it.
        self._error_bars()

    def __getattr__(self, name: str) -> Any:
        if name in ("train_inputs", "train_targets"):
            raise AttributeError(
                f"A Laplace posterior keeps no rows, so it has no `{name}`, which predictive "
                "entropy search needs. Use max-value entropy search, or noisy expected improvement."
            )
        return super().__getattr__(name)

    def _error_bars(self) -> ErrorBars:
        """Return the wrapped predictor, as it is fitted now, in the form of an ``ErrorBars``.

        That class gives the joint posterior over several points, which BoTorch needs.
        """
        predictor = predictor_of(self._source)
        if isinstance(predictor, HeteroLaplace):
            return ErrorBars(NetworkAverage((predictor.fitted_model,)))
        if not isinstance(predictor, ErrorBars):
            raise ValueError(
                f"A {type(predictor).__name__} has no joint Gaussian posterior. Pass a Laplace "
                "object, such as `train_by_evidence` returns."
            )
        return predictor

    def _current_belief(self) -> Belief:
        """Return the posterior over the weights that this model predicts with.

        That is the one fixed in this model, as by conditioning on observations, or else that of the
        wrapped predictor as it is fitted now.
        """
        return self._belief or Belief(self._error_bars())

    def _copy(self) -> "HeteroscedasticLaplaceModel":
        """Return a shallow copy with its own dictionaries of submodules, parameters and buffers."""
        result = copy(self)
        for name in "_modules", "_parameters", "_buffers":
            result.__dict__[name] = dict(vars(self)[name])
        return result

    def _with_belief(self, belief: Belief) -> "HeteroscedasticLaplaceModel":
        """Return a copy that keeps the posterior ``belief``, even if the predictor is refitted."""
        result = self._copy()
        result.__dict__.update(_source=belief.source, _belief=belief)
        return result

    def _set_transformed_inputs(self) -> None:
        """Do nothing, where BoTorch would warn that there are no training inputs to transform."""

    def _outcome_transform(self, targets: list[int]) -> OutcomeTransform | None:
        """Return the ``outcome_transform``, if any, restricted to the network's ``targets``."""
        transform = getattr(self, "outcome_transform", None)
        if transform is None:
            return None
        n_targets = self._error_bars().fitted_model.fit.n_targets
        if targets == list(range(n_targets)):
            return transform
        return transform.subset_output(targets)

    def _target_indices(self, indices: list[int] | None) -> list[int]:
        """Map indices of this model's outputs to the network's targets. None means all outputs."""
        targets = self._targets or list(range(self._error_bars().fitted_model.fit.n_targets))
        if indices is None:
            return targets
        count = len(targets)
        if not indices or not all(-count <= index < count for index in indices):
            raise ValueError(f"Choose some of the {count} outputs by index, not {indices}.")
        return [targets[index] for index in indices]

    @property
    def num_outputs(self) -> int:
        """The number of targets."""
        return len(self._target_indices(None))

    def subset_output(self, idcs: list[int]) -> "HeteroscedasticLaplaceModel":
        """Return a model of the targets ``idcs`` alone."""
        subset = self._copy()
        subset._targets = self._target_indices(list(idcs))
        return subset

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape of the observations and fantasies in this model; empty without any."""
        return torch.Size() if self._belief is None else self._belief.batch_shape

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Return the Gaussian over ``(..., q, K)``, joint over the ``q`` points and the targets.

        Parameters
        ----------
        X : Tensor
            ``(..., q, D)``. Gradients flow to it. It is cast to the network's dtype, and the
            result to that of ``X``. Its leading axes broadcast with ``batch_shape``.
        output_indices : list of int, optional
            The targets to keep.
        observation_noise : bool or Tensor
            True adds the predicted noise variance. A tensor ``(..., q, K)`` is added in its place.
        posterior_transform : botorch.acquisition.objective.PosteriorTransform, optional
            Applied to the result.
        """
        batch_shape = _check_points(X, self.batch_shape)
        self.eval()
        belief = self._current_belief()
        targets = self._target_indices(output_indices)
        points = X
        X = self.transform_inputs(X)
        mean, noise, rows = whitened(belief.source, X, targets)

        # `ExpectationPosteriorTransform` needs the covariance ordered by target, and then by point.
        by_point = not isinstance(posterior_transform, ExpectationPosteriorTransform)
        if by_point:
            shift, covariance = belief.joint(rows.flatten(-3, -2))
            shift = shift.unflatten(-1, (-1, len(targets)))
        else:
            shift, covariance = belief.joint(rows.transpose(-3, -2).flatten(-3, -2))
            shift = shift.unflatten(-1, (len(targets), -1)).mT
        mean = (mean + shift).expand(*batch_shape, -1, -1)

        if observation_noise is not False:
            if observation_noise is not True:
                noise = _checked_variances("observation_noise", observation_noise, mean.shape).to(
                    mean
                )
            if not by_point:
                noise = noise.mT
            covariance = covariance + torch.diag_embed(noise.flatten(-2))

        # With more points than weights the covariance is singular, which `cholesky` allows for.
        factor = cholesky(covariance).to(X).expand(*batch_shape, -1, -1)
        root = CholLinearOperator(TriangularLinearOperator(factor))
        if mean.shape[-1] == 1:
            distribution = MultivariateNormal(mean.squeeze(-1).to(X), root)
        else:
            distribution = MultitaskMultivariateNormal(mean.to(X), root, interleaved=by_point)
        posterior = GPyTorchPosterior(distribution)

        outcome_transform = self._outcome_transform(targets)
        if outcome_transform is not None:
            posterior = outcome_transform.untransform_posterior(posterior, X=X)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=points)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> "HeteroscedasticLaplaceModel":
        """Return a model that has also seen these rows, by Gaussian conditioning.

        This model is unchanged. The result keeps the fit as it is now, and can be conditioned
        again. The network is not retrained, so its predicted noise stays as it was.

        Parameters
        ----------
        X : Tensor
            ``(..., n, D)``. Gradients flow to it, and to ``Y`` and ``noise``.
        Y : Tensor
            ``(..., n, K)``, in the units of ``posterior``. The leading axes of ``X`` and ``Y``
            broadcast with ``batch_shape``, which gives that of the result.
        noise : Tensor, optional
            The variances of ``Y``, in place of the network's own. As in BoTorch, they are in the
            units after the ``outcome_transform``.
        """
        batch_shape = _check_points(X, self.batch_shape)
        self.eval()
        X = self.transform_inputs(X)
        targets = self._target_indices(None)
        if Y.shape[-2:] != (X.shape[-2], len(targets)):
            raise ValueError(
                f"`Y` must have the shape (..., {X.shape[-2]}, {len(targets)}), a row for each "
                f"point and a column for each output, not {tuple(Y.shape)}."
            )
        transform = self._outcome_transform(targets)
        if transform is not None:
            Y, _ = transform(Y, X=X)
        if not Y.isfinite().all():
            raise ValueError(
                "`Y` is not finite, or its `outcome_transform` is not. Leave those rows out."
            )

        Y = Y.clone().expand(*_broadcast("Y", Y, batch_shape), -1, -1)
        if noise is not None:
            noise = _checked_variances("noise", noise, Y.shape).clone()
        observations = Observations(X.clone(), Y, noise, targets)
        return self._with_belief(self._current_belief().after(observations))

    def fantasize(
        self,
        X: Tensor,
        sampler: MCSampler,
        observation_noise: Tensor | None = None,
        propagate_grads: bool = True,
    ) -> "HeteroscedasticLaplaceModel":
        """Return a batch of models, each conditioned on one draw of noisy values at ``X``.

        Its ``batch_shape`` is the sampler's ``sample_shape``, and then the leading axes of ``X``
        broadcast with this model's ``batch_shape``.

        Parameters
        ----------
        X : Tensor
            ``(..., n, D)``. Gradients flow to it, also through the noise that is predicted there.
        sampler : botorch.sampling.MCSampler
            Draws the values.
        observation_noise : Tensor, optional
            Their noise variances, as ``noise`` in ``condition_on_observations``.
        propagate_grads : bool
            Ignored: gradients also flow to the points of earlier fantasies.
        """
        shape = torch.Size([*_check_points(X, self.batch_shape), X.shape[-2], self.num_outputs])
        noise = observation_noise
        if noise is not None:
            noise = _checked_variances("observation_noise", noise, shape)
        with fantasizing():
            if X.shape[-2] == 0:
                Y = X.new_empty(sampler.sample_shape + shape)
            else:
                added_noise = True if noise is None else noise
                Y = sampler(self.posterior(X, observation_noise=added_noise))
            return self.condition_on_observations(X, Y, noise)


class _Paths(Stored, SamplePath):
    """Sample paths of a model's mean function: the linearized network at fixed weight draws.

    ``steps`` has the draws' offsets from the fitted weights. The results have the same axes as
    BoTorch's paths of a Gaussian process.
    """

    steps: Tensor

    def __init__(self, model: HeteroscedasticLaplaceModel, sample_shape: torch.Size) -> None:
        super().__init__()
        belief = model._current_belief()
        self.model = model._with_belief(belief).eval()
        self.register_buffer("steps", belief.draw(sample_shape))

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Do nothing: the model is no ensemble."""

    def forward(self, x: Tensor) -> Tensor:
        """Evaluate the sampled functions at the points ``x`` ``(..., n, D)``, giving ``(..., n)``.

        If the model has several outputs, they make up the last batch axis.
        """
        model = self.model
        steps = self.steps
        targets = model._target_indices(None)
        batch_shape = steps.shape[:-1]
        if len(targets) > 1:
            steps = steps.unsqueeze(-2)
            batch_shape = torch.Size([*batch_shape, len(targets)])
        batch_shape = _check_points(x, batch_shape)
        x = model.transform_inputs(x)
        values = linearized(model._error_bars(), x, steps, targets).to(x)
        transform = model._outcome_transform(targets)
        if transform is not None:
            values, _ = transform.untransform(values, X=x)
        if len(targets) == 1:
            return values.squeeze(-1)
        return values.expand(*batch_shape, -1, -1).diagonal(0, -3, -1).mT


@DrawMatheronPaths.register(HeteroscedasticLaplaceModel)
def _draw_paths(
    model: HeteroscedasticLaplaceModel, sample_shape: torch.Size, **_: object
) -> _Paths:
    """Draw sample paths of the model's mean function, for BoTorch's ``draw_matheron_paths``.

    Each is the linearized network at one draw of the weights, which is exact. So BoTorch's
    arguments for a prior sampler and an update strategy are ignored.
    """
    return _Paths(model, sample_shape)
