"""Ridge regression with its penalty chosen by leave-one-out error."""

from typing import NamedTuple

import torch
from torch import Tensor

# The penalties that are tried, as powers of ten of the largest eigenvalue.
_PENALTIES = torch.arange(-9, 2.1, 0.25, dtype=torch.float64, device="cpu")


class RidgePath(NamedTuple):
    """Ridge regressions under ``L`` ``penalties`` at once, in the eigenbasis of ``X^T W X``.

    ``values`` ``(D,)`` are the ascending eigenvalues. Features and coefficients are in that basis.
    """

    values: Tensor
    penalties: Tensor

    @property
    def variances(self) -> Tensor:
        """``1 / (eigenvalue + penalty)`` for each eigenvalue of ``X^T W X`` and each penalty."""
        return 1 / (self.values.clamp(min=0).unsqueeze(1) + self.penalties)

    def steps(self, gradient: Tensor) -> Tensor:
        """Return the ridge coefficients ``(features, penalties)``, given ``gradient = X^T W y``."""
        return self.variances * gradient.unsqueeze(1)

    def leverages(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return each row's leverage under each ridge penalty, ``(N, penalties)``.

        The features ``x`` are in the eigenbasis of ``X^T W X``, and the rows' ``weight`` is
        ``(N, 1)``.
        """
        return weight * (x.square() @ self.variances)

    def left_out(self, residuals: Tensor, leverages: Tensor) -> Tensor:
        """Return leave-one-out residuals ``(N, penalties)``, ``residuals / (1 - leverages)``."""
        # The floor follows the penalty. A higher one would hide the errors of an interpolation.
        return residuals / (1 - leverages).maximum(0.5 * self.penalties * self.variances[-1])


class Ridge(NamedTuple):
    """A fitted ridge regression for each of ``K`` targets.

    ``slopes`` is ``(D, K)``, and ``intercept`` and the chosen ``penalty`` are ``(K,)``. The
    leave-one-out ``residuals`` and each row's ``leverage`` are ``(N, K)``.
    """

    slopes: Tensor
    intercept: Tensor
    penalty: Tensor
    residuals: Tensor
    leverage: Tensor


def _ridge_with_shared_weights(x: Tensor, y: Tensor, weight: Tensor) -> Ridge:
    """Regress targets ``(N, K)`` that share one ``weight`` ``(N,)``, by one eigendecomposition."""
    total = weight.sum().clamp(min=1e-300)
    root = weight.sqrt().unsqueeze(1)
    x_mean = weight @ x / total
    y_mean = weight @ y / total
    x = x - x_mean
    y = y - y_mean

    scaled = root * x
    if len(x) < x.shape[1]:
        values, vectors = torch.linalg.eigh(scaled @ scaled.T)
        vectors = scaled.T @ vectors * torch.where(values > 1e-12 * values[-1], values.rsqrt(), 0)
    else:
        values, vectors = torch.linalg.eigh(scaled.T @ scaled)
    rotated = x @ vectors
    path = RidgePath(values, values[-1].clamp(min=1) * 10**_PENALTIES)
    leverages = path.leverages(rotated, weight.unsqueeze(1)) + weight.unsqueeze(1) / total

    results = []
    penalties = path.penalties
    for target, moment in zip(y.T, (root.square() * y).T @ rotated):
        steps = path.steps(moment)
        residuals = path.left_out(target.unsqueeze(1) - rotated @ steps, leverages)
        best = (weight @ residuals.square()).argmin()
        results.append((steps[:, best], penalties[best], residuals[:, best], leverages[:, best]))

    steps, penalty, residuals, leverage = (torch.stack(parts, -1) for parts in zip(*results))
    slopes = vectors @ steps
    return Ridge(slopes, y_mean - x_mean @ slopes, penalty, residuals, leverage)


def ridge(x: Tensor, y: Tensor, weight: Tensor) -> Ridge:
    """Regress targets ``(N, K)``, each with its own weights and penalty, on float64 ``x``."""
    if (weight == weight[:, :1]).all():
        return _ridge_with_shared_weights(x, y, weight[:, 0])
    fits = [
        _ridge_with_shared_weights(x, target.unsqueeze(1), target_weight)
        for target, target_weight in zip(y.T, weight.T)
    ]
    return Ridge(*(torch.cat(parts, -1) for parts in zip(*fits)))
