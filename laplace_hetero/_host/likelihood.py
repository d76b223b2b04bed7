"""The natural-parameter Gaussian as one of the host's likelihoods."""

from typing import Any, ClassVar

import torch
from laplace.likelihoods import Likelihood
from torch import Tensor, nn

from .._math import natural

NAME = "heteroscedastic_regression"


class NaturalGaussianLikelihood(Likelihood):
    """A Gaussian over ``K`` targets whose natural parameters are the model's ``2K`` outputs.

    ``Laplace`` and ``marglik_training`` take it, or the string ``"heteroscedastic_regression"``.
    The host's own classes, such as ``FullLaplace``, give no split of the variance with it.
    """

    name: ClassVar[str] = NAME

    def distribution(self, f: Tensor) -> torch.distributions.Normal:
        mean, precision = natural.mean_and_precision(natural.check_layout(f))
        return torch.distributions.Normal(mean, precision.rsqrt(), validate_args=False)

    def loss_fn(self, reduction: str = "sum") -> nn.Module:
        return natural.NaturalGaussianNLLLoss(reduction=reduction)

    def check_targets(self, f: Tensor, y: Tensor) -> None:
        natural.targets_for(natural.check_layout(f), y)

    def log_normalizer(self, n_obs: int, n_outputs: int, sigma_noise: Any) -> Tensor:
        constant = n_obs * (n_outputs // 2) * natural.HALF_LOG_2PI
        return constant * torch.ones_like(torch.as_tensor(sigma_noise))

    def output_hessian(self, f: Tensor, y: Tensor | None = None) -> Tensor:
        """Return the loss's Hessian in ``eta``, ``(..., 2K, 2K)``, which is the Fisher."""
        rows = natural.fisher_directions(*natural.mean_and_precision(f.reshape(-1, f.shape[-1])))
        blocks = torch.einsum("nrck,nrdk->ncdk", rows, rows)
        return torch.diag_embed(blocks, dim1=2, dim2=4).reshape(*f.shape, f.shape[-1])

    def output_gradient(self, f: Tensor, y: Tensor) -> Tensor:
        """Return the loss's gradient in ``eta``."""
        mean, precision = natural.mean_and_precision(f.reshape(-1, f.shape[-1]))
        y = natural.targets_for(f, y).reshape(mean.shape)
        return natural.gradient_direction(mean, precision, y).reshape(f.shape)


def is_ours(likelihood: Any) -> bool:
    """Return whether an argument names this package's likelihood."""
    named = isinstance(likelihood, str) and likelihood == NAME
    return named or isinstance(likelihood, NaturalGaussianLikelihood)
