"""A fitted posterior as a BoTorch model. It needs the ``botorch`` extra."""

from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from ._math.linalg import cholesky
from ._math.memory import require
from ._workflows.regressor import laplace_of

__all__ = ["HeteroscedasticLaplaceModel"]


class HeteroscedasticLaplaceModel(Model):
    """The linearized posterior over the mean function, for BoTorch's acquisition functions.

    Parameters
    ----------
    la : Laplace object or HeteroscedasticLaplaceRegressor
        Fitted, for a model that maps ``(N, D)`` to ``(N, 2K)``. It need not have
        ``enable_backprop=True``. A later ``fit`` of it takes effect here too.
    """

    def __init__(self, la: Any) -> None:
        super().__init__()
        self.__dict__["_source"] = la  # Not a submodule: `eval()` and `to()` must not reach it.
        self._laplace()._fitted()

    def _laplace(self) -> Any:
        la = laplace_of(self._source)
        if not hasattr(la, "_predictor"):
            raise ValueError(
                f"A {type(la).__name__} has no joint Gaussian posterior. Pass a Laplace object, "
                "such as `train_by_evidence` returns."
            )
        return la

    @property
    def num_outputs(self) -> int:
        """The number of targets."""
        return self._laplace().n_outputs // 2

    @property
    def batch_shape(self) -> torch.Size:
        """Empty: this is one model."""
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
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
        la = self._laplace()
        with la._predictor(differentiable=X.requires_grad) as predictor:
            x = X.flatten(0, -2).to(next(predictor.network.module.parameters()).dtype)
            parts = predictor.each([x], predictor.whitened)
        if parts[0].ndim != 2:
            raise ValueError("BoTorch needs a model with one output row per input row: (N, 2K).")
        kept = slice(None) if output_indices is None else output_indices
        mean, noise, rows = (part[:, kept].unflatten(0, X.shape[:-1]).double() for part in parts)
        rows = rows.flatten(-3, -2)
        size = 4 * 8 * mean.numel() * rows.shape[-2]
        require(size, X.device, "The joint covariance", "Pass fewer points.")
        covariance = rows @ rows.mT
        if observation_noise is not False:
            noise = noise if observation_noise is True else observation_noise.expand_as(noise)
            covariance = covariance + torch.diag_embed(noise.flatten(-2))
        # With more points than weights the covariance is singular, which `cholesky` allows for.
        root = CholLinearOperator(TriangularLinearOperator(cholesky(covariance).to(X)))
        if mean.shape[-1] == 1:
            distribution = MultivariateNormal(mean.squeeze(-1).to(X), root)
        else:
            distribution = MultitaskMultivariateNormal(mean.to(X), root)
        posterior = GPyTorchPosterior(distribution)
        return posterior if posterior_transform is None else posterior_transform(posterior)
