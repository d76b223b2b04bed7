"""A fitted posterior as a BoTorch model. It needs the ``botorch`` extra."""

from copy import copy

import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform, PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from ._inference.fitted_model import FittedModel
from ._math.linalg import cholesky
from ._math.memory import require
from ._workflows.predictors import predictor_of

__all__ = ["HeteroscedasticLaplaceModel"]


class HeteroscedasticLaplaceModel(Model):
    """The linearized posterior over the mean function, for BoTorch's acquisition functions.

    Parameters
    ----------
    la : Laplace object or HeteroscedasticLaplaceRegressor
        Fitted, for a model that maps ``(N, D)`` to ``(N, 2K)``. It need not have
        ``enable_backprop=True``. A later ``fit`` of it takes effect here too. An
        ``input_transform`` or ``outcome_transform`` that is assigned to this model is applied as
        BoTorch's own models apply it, so the network must have been trained in those units.
    """

    _targets: list[int] | None = None

    def __init__(self, la: object) -> None:
        super().__init__()
        self.__dict__["_source"] = la  # Not a submodule: `eval()` and `to()` must not reach it.
        self._fitted_model()

    def _fitted_model(self) -> FittedModel:
        predictor = predictor_of(self._source)
        if not hasattr(type(predictor), "fitted_model"):
            raise ValueError(
                f"A {type(predictor).__name__} has no joint Gaussian posterior. Pass a Laplace "
                "object, such as `train_by_evidence` returns."
            )
        return predictor.fitted_model  # type: ignore[attr-defined]

    def _kept(self, indices: list[int] | None) -> list[int]:
        """Return the network's targets that these of the model's outputs stand for."""
        own = self._targets or list(range(self._fitted_model().fit.n_targets))
        if indices is not None and not (
            indices and all(-len(own) <= i < len(own) for i in indices)
        ):
            raise ValueError(f"Choose some of the {len(own)} outputs by index, not {indices}.")
        return own if indices is None else [own[index] for index in indices]

    @property
    def num_outputs(self) -> int:
        """The number of targets."""
        return len(self._kept(None))

    def subset_output(self, idcs: list[int]) -> "HeteroscedasticLaplaceModel":
        """Return a model of the targets ``idcs`` alone."""
        subset = copy(self)
        subset._modules, subset._targets = dict(self._modules), self._kept(list(idcs))
        return subset

    @property
    def batch_shape(self) -> torch.Size:
        """Empty: this is one model."""
        return torch.Size()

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
            result to that of ``X``.
        output_indices : list of int, optional
            The targets to keep.
        observation_noise : bool or Tensor
            True adds the predicted noise variance. A tensor ``(..., q, K)`` is added in its place.
        posterior_transform : botorch.acquisition.objective.PosteriorTransform, optional
            Applied to the result.
        """
        if X.ndim < 2:
            raise ValueError(f"`X` must have the shape (..., q, D), not {tuple(X.shape)}.")
        self.eval()
        fitted, points, X = self._fitted_model(), X, self.transform_inputs(X)
        parts = fitted.whitened(X.flatten(0, -2).to(fitted.fit.network.dtype), X.requires_grad)
        if parts[0].ndim != 2:
            raise ValueError("BoTorch needs a model with one output row per input row: (N, 2K).")
        kept = self._kept(output_indices)
        mean, noise, rows = (part[:, kept].unflatten(0, X.shape[:-1]).double() for part in parts)
        # That transform reads only a covariance that is ordered by target first.
        by_point = not isinstance(posterior_transform, ExpectationPosteriorTransform)
        rows = (rows if by_point else rows.transpose(-3, -2)).flatten(-3, -2)
        size = 4 * 8 * mean.numel() * rows.shape[-2]
        require(size, X.device, "The joint covariance", "Pass fewer points.")
        covariance = rows @ rows.mT
        if observation_noise is not False:
            noise = noise if observation_noise is True else observation_noise.expand_as(noise)
            covariance = covariance + torch.diag_embed(
                (noise if by_point else noise.mT).flatten(-2)
            )
        # With more points than weights the covariance is singular, which `cholesky` allows for.
        root = CholLinearOperator(TriangularLinearOperator(cholesky(covariance).to(X)))
        if mean.shape[-1] == 1:
            distribution = MultivariateNormal(mean.squeeze(-1).to(X), root)
        else:
            distribution = MultitaskMultivariateNormal(mean.to(X), root, interleaved=by_point)
        posterior = GPyTorchPosterior(distribution)
        if (outcome_transform := getattr(self, "outcome_transform", None)) is not None:
            if kept != list(range(fitted.fit.n_targets)):
                outcome_transform = outcome_transform.subset_output(kept)
            posterior = outcome_transform.untransform_posterior(posterior, X=X)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=points)
