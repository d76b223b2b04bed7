"""Natural parameters: their moments, the loss, and directions to differentiate along.

``eta`` has shape ``(..., 2K)``: all of ``eta1 = mean / var``, then all of ``eta2 = -1 / (2 var)``.
A *direction* ``d`` ``(N, R, 2, K)`` holds cotangents of ``eta`` for ``R`` backward passes. It
stands for the ``R`` weight-space vectors
``d[n, r, 0, k] * grad(eta1[n, k]) + d[n, r, 1, k] * grad(eta2[n, k])`` of each row and target.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .noise import GAUSSIAN, NoiseFamily

HALF_PRECISION = (torch.float16, torch.bfloat16)
OUTPUT_REMEDY = (
    "The model must return natural parameters of shape (..., 2K). End it with "
    "`NaturalHeteroscedasticHead(in_features, K)`. If it returns a mean and a spread, wrap it: "
    '`nn.Sequential(model, ToNatural("variance"))`, or "log_variance" or "std".'
)


def widened(value: Any) -> Any:
    """Return a half-precision tensor in float32, and anything else as it is."""
    if isinstance(value, Tensor) and value.dtype in HALF_PRECISION:
        return value.float()
    return value


def unwrap_logits(output: object) -> object:
    """Return a model's output, or its ``"logits"`` if it is a mapping that has them."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return output


def check_layout(eta: object) -> Tensor:
    """Return a model's output, or its ``"logits"``, as natural parameters ``(..., 2K)``.

    Raise unless it is a tensor whose last axis has a positive, even length.
    """
    if not isinstance(eta, Tensor):
        eta = unwrap_logits(eta)
    if not isinstance(eta, Tensor):
        raise ValueError(f"The model returned a {type(eta).__name__}. {OUTPUT_REMEDY}")
    if eta.ndim == 0 or eta.shape[-1] % 2 or eta.shape[-1] == 0:
        raise ValueError(
            f"The model's output has shape {tuple(eta.shape)}, and its width is not a positive "
            f"even number. {OUTPUT_REMEDY}"
        )
    return eta


def check_sign(eta: Tensor) -> None:
    """Raise unless the second half of the natural parameters, ``-precision / 2``, is negative."""
    if (eta.chunk(2, -1)[1] >= 0).any():
        raise ValueError(
            f"The second half of the model's output must be negative, but some eta2 >= 0. "
            f"{OUTPUT_REMEDY} If it has such a head, the precision fell to zero: standardize "
            "the data or set `min_precision`."
        )


def count_targets(eta: Tensor) -> int:
    """Return the number of targets ``K`` that outputs of shape ``(..., 2K)`` describe."""
    return eta.shape[-1] // 2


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
    """Return ``y`` in the shape ``(..., K)`` and dtype of natural parameters ``eta``'s means."""
    return match_targets(y, (*eta.shape[:-1], count_targets(eta))).to(eta.dtype)


def match_weight(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast ``weight`` to ``shape``, whose leading axes it must match, or raise."""
    if weight.shape != shape[: weight.ndim]:
        raise ValueError(
            f"The weight has shape {tuple(weight.shape)}, but the model predicts {tuple(shape)}. "
            f"Give one weight per row, {tuple(shape[:1])}, or one per target, {tuple(shape)}."
        )
    return weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim)).expand(shape)


def check_weight(weight: Tensor) -> None:
    """Raise unless every weight is finite and non-negative. A boolean mask always passes."""
    if weight.dtype != torch.bool and not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(
            "Some weights are negative, infinite or NaN, but a weight counts how often a row "
            "occurs. Pass finite, non-negative weights, with 0 to leave a row or a target out."
        )


def mean_and_precision(eta: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the precision, each ``(..., K)``, of natural parameters ``eta``.

    The halves of its last axis are ``mean * precision`` and ``-precision / 2``.
    """
    eta1, eta2 = eta.chunk(2, -1)
    precision = -2 * eta2
    return eta1 / precision, precision


def mean_direction(mean: Tensor, precision: Tensor) -> Tensor:
    """Return the mean's gradient in the two natural parameters, ``(N, 1, 2, K)``.

    Backpropagating it from the model's output gives the mean's gradient in the weights.
    """
    variance = precision.reciprocal()
    return torch.stack([variance, (mean + mean) * variance], 1).unsqueeze(1)


def fisher_directions(mean: Tensor, precision: Tensor, family: NoiseFamily = GAUSSIAN) -> Tensor:
    """Return two cotangents of the natural parameters that give the Fisher, ``(N, 2, 2, K)``.

    Their backward passes give the vectors ``sqrt(a precision) grad(mean)`` and
    ``sqrt(b) grad(log precision)``, with the noise's constants ``(a, b) = family.fisher``. The
    outer products of these vectors sum to the Fisher information. ``mean`` and ``precision`` are
    ``(N, K)``.
    """
    a, b = family.fisher
    std = precision.rsqrt() if a == 1 else (precision / a).rsqrt()
    zeros = torch.zeros_like(std)
    rows = [std, (mean + mean) * std, zeros, zeros.sub(precision.reciprocal(), alpha=2 * b**0.5)]
    return torch.stack(rows, 1).unflatten(1, (2, 2))


def gradient_direction(
    mean: Tensor, precision: Tensor, y: Tensor, family: NoiseFamily = GAUSSIAN
) -> Tensor:
    """Return the negative log-likelihood's gradient in the natural parameters, ``(N, 1, 2, K)``.

    It is a cotangent to backpropagate. ``mean``, ``precision`` and the labels ``y`` are ``(N, K)``.
    """
    score = family.score(mean - y, precision)
    return torch.stack([score, score * (mean + y) + precision.reciprocal()], 1).unsqueeze(1)


class NaturalNLLLoss(nn.Module):
    """The negative log-likelihood of labels, for a model that outputs natural parameters.

    It is ``NaturalGaussianNLLLoss`` for any noise ``family``, such as a Student-t.
    """

    # Pickles of the Gaussian loss may hold no family.
    family: NoiseFamily = GAUSSIAN

    def __init__(self, family: NoiseFamily, full: bool = False, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}.')
        if family != self.family:
            self.family = family
        self.full = full
        self.reduction = reduction

    def forward(self, eta: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the loss: a scalar, or ``(..., K)`` for the reduction ``"none"``.

        Parameters
        ----------
        eta : Tensor
            Natural parameters, ``(B, ..., 2K)``.
        y : Tensor
            Targets, ``(B, ..., K)``, or ``(B, ...)`` for one target.
        weight : Tensor, optional
            How often each row or target counts: ``(B,)`` or the targets' shape, non-negative or
            boolean. ``"mean"`` divides by the sum of the targets' weights, and gives 0 if they
            are all 0. A target of weight 0 may be NaN.
        """
        eta = check_layout(eta)
        y = targets_for(eta, y)
        # A branch on values cannot be traced by vmap or the compiler.
        if not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
            check_sign(eta)
            if weight is not None:
                check_weight(weight)

        mean, precision = mean_and_precision(eta)
        if weight is not None:
            weight = match_weight(weight.to(eta), y.shape)
            y = torch.where(weight == 0, mean.detach(), y)
        loss = self.family.loss(mean, precision, y)
        if self.full:
            loss = loss + self.family.constant
        if weight is not None:
            loss = weight * loss

        if self.reduction == "none":
            return loss
        if self.reduction != "mean":
            return loss.sum()
        if weight is None:
            return loss.mean()
        # A ratio of means, since a sum of many weights overflows in half precision.
        average = weight.mean()
        return loss.mean() / torch.where(average == 0, 1, average)


class NaturalGaussianNLLLoss(NaturalNLLLoss):
    """Gaussian negative log-likelihood ``(tau (y - mean)^2 - log tau) / 2`` of ``(eta, y)``.

    ``eta`` ``(..., 2K)`` has the natural parameters ``tau * mean`` and ``-tau / 2``, for the
    precision ``tau``. ``y`` has shape ``(..., K)``, or ``(...)`` for one target. An optional third
    argument, ``weight``, counts how often each row or target occurs.

    Parameters
    ----------
    full : bool
        Whether to add the constant ``log(2 pi) / 2`` to each element.
    reduction : {"mean", "sum", "none"}
        Taken over rows and targets alike, as in ``nn.GaussianNLLLoss``.
    """

    def __init__(self, full: bool = False, reduction: str = "mean") -> None:
        super().__init__(GAUSSIAN, full, reduction)
