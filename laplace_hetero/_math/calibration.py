"""The few numbers that held-out rows decide: scales, tails, and the targets' correlation."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

# Gaussian priors keep a few dozen rows from deciding too much. These are their standard
# deviations: for the logarithm of each factor and of `df - 2`, and for the noise's variation.
_FACTOR_STD, _TAIL_STD, _VARIATION_STD = 1.0, 1.2, 0.3
_USUAL_DF = 6.0
_MOST_STEPS, _TOLERANCE = 200, 1e-3
_LARGEST_RESIDUAL, _LEAST_EIGENVALUE = 4.0, 1e-4


class Calibration(NamedTuple):
    """The variance is ``exp(level + variation * s) + sum(factors * parts)``, under a Student-t.

    ``s`` is the noise's log-variance less its average, and ``parts`` are epistemic variances.
    """

    level: Tensor
    variation: Tensor
    factors: Tensor
    df: Tensor

    def variance(self, s: Tensor, parts: Tensor) -> Tensor:
        return (self.level + self.variation * s).exp() + parts @ self.factors


def calibrate(
    residuals: Tensor, weight: Tensor, level: Tensor, s: Tensor, parts: Tensor
) -> Calibration:
    """Return the calibration of highest posterior density for held-out residuals.

    Parameters
    ----------
    residuals, weight, s : Tensor
        ``(N, K)`` in float64.
    level : Tensor
        The noise's average log-variance before calibration, ``(K,)``.
    parts : Tensor
        ``(N, K, M)``.
    """
    free = level.new_zeros(len(level) + parts.shape[-1] + 2).requires_grad_()
    total = weight.sum()

    def unpack() -> Calibration:
        levels, variation, factors, tail = free.split([len(level), 1, parts.shape[-1], 1])
        return Calibration(
            level + _FACTOR_STD * levels,
            1 + _VARIATION_STD * variation,
            (_FACTOR_STD * factors).exp(),
            2 + (_USUAL_DF - 2) * (_TAIL_STD * tail).exp(),
        )

    def objective() -> Tensor:
        free.grad, fitted = None, unpack()
        # In units of the first level, so that the objective's size does not depend on the targets'.
        scale = (fitted.variance(s, parts) * (-level).exp() * (1 - 2 / fitted.df)).sqrt()
        law = torch.distributions.StudentT(fitted.df, 0.0, scale, validate_args=False)
        log_density = law.log_prob(residuals * (-level / 2).exp())
        loss = (0.5 * free.square().sum() - (weight * log_density).sum()) / total
        loss.backward()
        return loss

    with torch.enable_grad():
        options = {"max_iter": _MOST_STEPS, "tolerance_grad": 1e-6, "tolerance_change": 1e-12}
        torch.optim.LBFGS([free], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
        objective()
    assert free.grad is not None
    if not free.grad.abs().max() < _TOLERANCE:
        warnings.warn(
            "The calibration has not converged. Run `check_calibration` on other held-out rows.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Calibration(*(part.detach() for part in unpack()))


def shrunk_correlation(z: Tensor, weight: Tensor) -> Tensor:
    """Return the correlation ``(K, K)`` of standardized residuals ``(N, K)``, shrunk towards none.

    Each pair uses the rows that have both labels. The shrinkage is the share of the squared
    correlations that sampling error explains.
    """
    root = weight.sqrt()
    z = root * z.clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    squares = (z.square() / root.clamp(min=1e-150)).T @ root
    estimate = (z.T @ z / (squares * squares.T).sqrt()).nan_to_num().clamp(-1, 1).fill_diagonal_(0)
    pairs = (weight > 0).to(z.dtype).T @ (weight > 0).to(z.dtype)
    error = ((1 - estimate.square()).square() / pairs).fill_diagonal_(0).where(pairs > 0, 0)
    estimate *= (1 - error.sum() / estimate.square().sum().clamp(min=1e-150)).clamp(min=0)
    values, vectors = torch.linalg.eigh(estimate.fill_diagonal_(1))
    covariance = vectors * values.clamp(min=_LEAST_EIGENVALUE) @ vectors.T
    scale = covariance.diagonal().rsqrt()
    return scale[:, None] * covariance * scale
