"""The Gaussian in natural parameters: moments, loss, and directions to differentiate along.

``eta`` has shape ``(..., 2K)``: all of ``eta1 = mean / var``, then all of ``eta2 = -1 / (2 var)``.
A *direction* ``d`` of shape ``(N, R, 2, K)`` stands for the ``R`` weight-space vectors
``d[n, r, 0, k] * grad(eta1[n, k]) + d[n, r, 1, k] * grad(eta2[n, k])`` of each position and target.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

OUTPUT_REMEDY = (
    "The model must return natural parameters of shape (..., 2K). End it with "
    "`NaturalHeteroscedasticHead(in_features, K)`. If it returns a mean and a spread, wrap it: "
    '`nn.Sequential(model, ToNatural("variance"))`, or "log_variance" or "std".'
)


def check_layout(eta: Any) -> Tensor:
    """Return ``eta`` if its type and width fit natural parameters, and raise otherwise."""
    if not isinstance(eta, Tensor):
        raise ValueError(f"The model returned a {type(eta).__name__}. {OUTPUT_REMEDY}")
    if eta.ndim == 0 or eta.shape[-1] % 2 or eta.shape[-1] == 0:
        raise ValueError(
            f"The model's output has shape {tuple(eta.shape)}, and its width is not a positive "
            f"even number. {OUTPUT_REMEDY}"
        )
    return eta


def check_sign(eta: Tensor) -> None:
    """Raise unless every ``eta2`` stands for a positive precision."""
    if (eta.chunk(2, -1)[1] >= 0).any():
        raise ValueError(
            f"The second half of the model's output must be negative, but some eta2 >= 0. "
            f"{OUTPUT_REMEDY} If it has such a head, the precision fell to zero: standardize "
            "the data or set `min_precision`."
        )


def match_targets(y: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return ``y`` in the means' shape ``(..., K)``. Only a single target's axis may be absent."""
    if y.shape == shape:
        return y
    if shape[-1] == 1 and y.shape == shape[:-1]:
        return y.unsqueeze(-1)
    raise ValueError(
        f"The targets have shape {tuple(y.shape)}, but the model predicts {tuple(shape)}. "
        "Reshape the targets, or give the model two outputs per target."
    )


def targets_for(eta: Tensor, y: Tensor) -> Tensor:
    """Return ``y`` with the shape and dtype of the means that ``eta`` holds."""
    return match_targets(y, (*eta.shape[:-1], eta.shape[-1] // 2)).to(eta.dtype)


def mean_and_precision(eta: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``mean = eta1 / tau`` and ``tau = -2 eta2``, each ``(..., K)``."""
    eta1, eta2 = eta.chunk(2, -1)
    precision = -2 * eta2
    return eta1 / precision, precision


def nll(mean: Tensor, precision: Tensor, y: Tensor) -> Tensor:
    """Return ``(tau (y - mean)^2 - log tau) / 2`` per element, without ``log(2 pi) / 2``."""
    return 0.5 * (precision * (y - mean).square() - precision.log())


def mean_direction(mean: Tensor, precision: Tensor) -> Tensor:
    """Return the direction of ``dmean``, with ``R = 1``."""
    variance = precision.reciprocal()
    return torch.stack([variance, (mean + mean) * variance], 1).unsqueeze(1)


def fisher_directions(mean: Tensor, precision: Tensor) -> Tensor:
    """Return the Fisher's whitened rows, ``sqrt(tau) dmean`` and ``dlog(tau) / sqrt(2)``."""
    std = precision.rsqrt()
    rows = [std, 2 * mean * std, torch.zeros_like(std), -math.sqrt(2) / precision]
    return torch.stack(rows, 1).unflatten(1, (2, 2))


def gradient_direction(mean: Tensor, precision: Tensor, y: Tensor) -> Tensor:
    """Return the direction of the loss's gradient, with ``R = 1``."""
    error = mean - y
    return torch.stack([error, error * (mean + y) + precision.reciprocal()], 1).unsqueeze(1)


class NaturalGaussianNLLLoss(nn.Module):
    """Gaussian negative log-likelihood ``(tau (y - mean)^2 - log tau) / 2`` of ``(eta, y)``.

    ``eta`` has shape ``(..., 2K)`` and ``y`` has shape ``(..., K)``, or ``(...)`` for one target.

    Parameters
    ----------
    full : bool
        Whether to add the constant ``log(2 pi) / 2`` to each element.
    reduction : {"mean", "sum", "none"}
        Taken over rows and targets alike, as in ``nn.GaussianNLLLoss``.
    """

    def __init__(self, full: bool = False, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}.')
        self.full = full
        self.reduction = reduction

    def forward(self, eta: Tensor, y: Tensor) -> Tensor:
        y = targets_for(check_layout(eta), y)
        # A branch on values cannot be traced by vmap or the compiler.
        if not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
            check_sign(eta)
        loss = nll(*mean_and_precision(eta), y)
        if self.full:
            loss = loss + HALF_LOG_2PI
        if self.reduction == "none":
            return loss
        return loss.mean() if self.reduction == "mean" else loss.sum()
