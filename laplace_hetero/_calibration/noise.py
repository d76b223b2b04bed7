"""Noise learned from residuals: a ridge regression of their log-variance, robust to outliers."""

import warnings

import torch
from torch import Tensor, nn

from .._math.student_t import StudentT
from .law import typical_square

_FAMILY = StudentT(6.0)
# The features, and the network's own outputs, enter through this many principal components.
_COMPONENTS = 96, 32
# Standardized covariates level off at this size, so that far rows get no extreme noise.
_CLIP = 4.0
_MOST_STEPS, _STEP, _TOLERANCE = 500, 0.7, 1e-3


class NoiseModel(nn.Module):
    """Maps covariates ``(..., F)`` to log-variances ``(..., K)``, in float64."""

    center: Tensor
    scale: Tensor
    slopes: Tensor
    level: Tensor

    def __init__(self, center: Tensor, scale: Tensor, slopes: Tensor, level: Tensor) -> None:
        super().__init__()
        for name, value in zip(
            ("center", "scale", "slopes", "level"), (center, scale, slopes, level)
        ):
            self.register_buffer(name, value)

    def standardized(self, covariates: Tensor) -> Tensor:
        """Return the covariates as the regression sees them."""
        z = (covariates - self.center) * self.scale
        return z * (1 + (z / _CLIP).square()).rsqrt()

    def forward(self, covariates: Tensor) -> Tensor:
        return self.standardized(covariates) @ self.slopes + self.level


def _components(values: Tensor, count: int) -> Tensor:
    """Return orthonormal columns that span about the leading principal components."""
    width = values.shape[1]
    if width <= count:
        return torch.eye(width, dtype=values.dtype, device=values.device)
    basis = torch.empty(width, count, dtype=values.dtype, device="cpu")
    basis = basis.normal_(generator=torch.Generator().manual_seed(0)).to(values.device)
    for _ in range(2):
        basis = torch.linalg.qr(values.T @ (values @ basis)).Q
    return basis


def fit_noise(
    covariates: Tensor, n_features: int, residuals: Tensor, weight: Tensor, held_out: Tensor
) -> NoiseModel:
    """Regress each target's log-variance on the covariates, by Fisher scoring under a Student-t.

    The slopes come from the training rows alone, so that the held-out rows can judge them. Those
    give the level, since training residuals are too small. Each target's ridge follows MacKay's
    fixed point, so the noise is constant unless the residuals say otherwise.

    Parameters
    ----------
    covariates : Tensor
        ``(N, F)``: ``n_features`` features, then the network's own outputs.
    residuals, weight : Tensor
        ``(N, K)`` in float64.
    held_out : Tensor
        ``(N,)``, true for the rows that the network was not trained on.
    """
    counts = weight.amax(1, keepdim=True)
    center = (counts * covariates).sum(0) / counts.sum()
    std = ((counts * (covariates - center).square()).sum(0) / counts.sum()).sqrt()
    varies = std > 16 * torch.finfo(covariates.dtype).eps * center.abs()
    model = NoiseModel(center, torch.where(varies, 1 / std, 0), center[:0], center[:0])
    z = model.standardized(covariates)
    parts = zip((z[:, :n_features], z[:, n_features:]), _COMPONENTS)
    basis = torch.block_diag(*(_components(counts.sqrt() * part, count) for part, count in parts))

    # Centred within each set of rows and rotated, the design makes every scoring step elementwise.
    sets = torch.stack([~held_out, held_out], 1).to(z.dtype)
    design, training = z @ basis, sets[:, :1]
    means = (sets * counts).T @ design / (sets * counts).sum(0).unsqueeze(1)
    design = design - sets @ means
    values, vectors = torch.linalg.eigh(design.T @ (training * counts * design))
    design, information = design @ vectors, _FAMILY.fisher[1] * values.clamp(min=0).unsqueeze(1)
    sizes = _FAMILY.fisher[1] * (sets.T @ weight).clamp(min=1e-12)
    share = (training * weight).sum(0) / (training * counts).sum()

    typical = typical_square(residuals[held_out], weight[held_out])
    squares = residuals.square() + 1e-6 * typical
    levels = (2 * typical).log().expand(2, -1)
    slopes = z.new_zeros(design.shape[1], weight.shape[1])
    ridge, log_variance = torch.full_like(typical, 100.0), sets @ levels
    for _ in range(_MOST_STEPS):
        relative = squares * (-log_variance).exp()
        score = (
            weight * 0.5 * (relative.sqrt() * _FAMILY.score(relative.sqrt(), z.new_ones(())) - 1)
        )
        levels = levels + _STEP * (sets.T @ score) / sizes
        gradient = design.T @ (training * score) - ridge * slopes
        slopes = slopes + _STEP * gradient / (information + ridge)
        effective = (share * information / (share * information + ridge)).sum(0)
        ridge = (ridge * (effective + 0.1) / (slopes.square().sum(0) + 1e-4)).sqrt()
        before, log_variance = log_variance, sets @ levels + design @ slopes
        if (log_variance - before).square().mean(0).max() < _TOLERANCE**2:
            break
    else:
        warnings.warn(
            "The noise model has not converged. Look for extreme outliers among the targets.",
            RuntimeWarning,
            stacklevel=2,
        )
    model.slopes, model.level = basis @ vectors @ slopes, levels[1] - means[1] @ vectors @ slopes
    return model
