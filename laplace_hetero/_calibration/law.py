"""The few numbers that held-out rows decide: scales, tails, and the targets' correlation."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.warped import MOST_SKEW, unskewed
from .._warnings import ConvergenceWarning
from .pooling import Opinion

# Gaussian priors keep a few dozen rows from deciding too much. These are their standard
# deviations: for the logarithm of each factor and of the degrees of freedom above their least, and
# for the noise's variation and each number of the asymmetry.
_FACTOR_STD, _TAIL_STD, _VARIATION_STD, _SHAPE_STD = 1.0, 1.2, 0.3, 0.4
_USUAL_DF = 6.0
_MOST_STEPS, _TOLERANCE = 200, 1e-3
_LARGEST_RESIDUAL, _LEAST_EIGENVALUE = 4.0, 1e-4
_RULE = np.polynomial.legendre.leggauss(24)


class Shape(NamedTuple):
    """What is known of the noise beside its variance.

    Attributes
    ----------
    lean : Tensor, optional
        The predicted skew before its link, ``(N, K)``. Without it the noise is symmetric.
    side : Tensor, optional
        ``(N, K)``: -1 or 1 where the uncensored residual is at most or at least the given one.
    least_noise : Tensor or float
        Is added to the noise variance.
    least_df : float
        A bound on the degrees of freedom.
    """

    lean: Tensor | None = None
    side: Tensor | None = None
    least_noise: Tensor | float = 0.0
    least_df: float = 2.0


class Calibration(NamedTuple):
    """The variance is ``exp(level + variation * s) + sum(factors * parts)``, under a Student-t.

    ``s`` is the noise's log-variance less its average, and ``parts`` are epistemic variances.
    ``asymmetry`` is empty, or has each target's shift, skew, and factor on the predicted skew.
    ``loss`` is the negative log posterior density that these numbers reach.
    """

    level: Tensor
    variation: Tensor
    factors: Tensor
    df: Tensor
    asymmetry: Tensor
    loss: float = math.nan

    def noise(self, s: Tensor) -> Tensor:
        return (self.level + self.variation * s).exp()

    def variance(self, s: Tensor, parts: Tensor) -> Tensor:
        return self.noise(s) + parts @ self.factors

    def shift_and_skew(self, lean: Tensor, noise: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        """Return the median's move and the skew, of which only the noise has any."""
        if not len(self.asymmetry):
            return torch.zeros_like(noise), torch.zeros_like(noise)
        shift, offset, factor = self.asymmetry
        return shift * noise.sqrt(), MOST_SKEW * (
            (1 + factor) * lean + offset
        ).tanh() * noise / total


class Calibrated(NamedTuple):
    """Turns an opinion into a law's parameters. ``level`` is the held-out rows' log noise."""

    calibration: Calibration
    level: Tensor
    least_noise: Tensor

    def __call__(self, opinion: Opinion) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the median, the skew, and the aleatoric and epistemic variance."""
        noise = self.calibration.noise(opinion.log_noise - self.level) + self.least_noise
        epistemic = opinion.parts @ self.calibration.factors
        shift, skew = self.calibration.shift_and_skew(opinion.lean, noise, noise + epistemic)
        return opinion.location + shift, skew, noise, epistemic


def typical_square(residuals: Tensor, weight: Tensor) -> Tensor:
    """Return a positive, robust size of each target's squared residuals, ``(K,)``."""
    squares = torch.where(weight > 0, residuals.square(), torch.nan)
    typical = torch.maximum(squares.nanmedian(0).values, 1e-6 * squares.nanmean(0))
    return typical.clamp(min=1e-30)


def _log_cdf(t: Tensor, df: Tensor) -> Tensor:
    """Return a Student-t's log CDF, by a quadrature that is differentiable in ``df`` too."""
    nodes, weights = (t.new_tensor(part) for part in _RULE)
    angle = torch.atan2(df.sqrt(), t.abs()).unsqueeze(-1) / 2
    terms = (df - 1) * (angle * (1 + nodes)).sin().log() + (angle * weights).log()
    tail = terms.logsumexp(-1) + ((df + 1) / 2).lgamma() - (df / 2).lgamma() - math.log(math.pi) / 2
    return torch.where(t < 0, tail, (-tail.exp()).log1p())


def log_likelihood(z: Tensor, skew: Tensor | None, side: Tensor | None, df: Tensor) -> Tensor:
    """Return the log density of ``z`` under skewed Student-t noise, or its log tail if censored."""
    t, log_slope = (z, 0.0) if skew is None else unskewed(z, skew)
    scale = (1 - 2 / df).sqrt()
    law = torch.distributions.StudentT(df, 0.0, scale, validate_args=False)
    density = law.log_prob(t) - log_slope
    if side is None or not (censored := (side != 0).expand_as(t)).any():
        return density
    return density.masked_scatter(censored, _log_cdf((-side * t)[censored] / scale, df))


def calibrate(
    residuals: Tensor,
    weight: Tensor,
    level: Tensor,
    s: Tensor,
    parts: Tensor,
    shape: Shape = Shape(),  # noqa: B008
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
    shape : Shape
        Skew, censoring and bounds.
    """
    sizes = [len(level), 1, parts.shape[-1], 1, 0 if shape.lean is None else 3 * len(level)]
    free = level.new_zeros(sum(sizes)).requires_grad_()
    total = weight.sum().clamp(min=1)

    def unpack() -> Calibration:
        levels, variation, factors, tail, asymmetry = free.split(sizes)
        return Calibration(
            level + _FACTOR_STD * levels,
            1 + _VARIATION_STD * variation,
            (_FACTOR_STD * factors).exp(),
            shape.least_df + (_USUAL_DF - shape.least_df) * (_TAIL_STD * tail).exp(),
            _SHAPE_STD * asymmetry.view(-1, len(level)),
        )

    def objective() -> Tensor:
        free.grad, fitted = None, unpack()
        noise = fitted.noise(s) + shape.least_noise
        variance, errors, skew = noise + parts @ fitted.factors, residuals, None
        if shape.lean is not None:
            shift, skew = fitted.shift_and_skew(shape.lean, noise, variance)
            errors = residuals - shift
        # In units of the first level, so that the objective's size does not depend on the targets'.
        log_scale = (variance.log() - level) / 2 * (1 if shape.side is None else shape.side == 0)
        fit = log_likelihood(errors * variance.rsqrt(), skew, shape.side, fitted.df) - log_scale
        loss = (0.5 * free.square().sum() - (weight * fit).sum()) / total
        loss.backward()
        return loss

    with torch.enable_grad():
        options = {"max_iter": _MOST_STEPS, "tolerance_grad": 1e-6, "tolerance_change": 1e-12}
        torch.optim.LBFGS([free], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
        loss = float(objective().detach() * total)
    assert free.grad is not None
    if not free.grad.abs().max() < _TOLERANCE:
        warnings.warn(
            "The calibration has not converged. Run `check_calibration` on other held-out rows.",
            ConvergenceWarning,
            stacklevel=2,
        )
    level, variation, factors, df, asymmetry = (part.detach() for part in unpack()[:5])
    return Calibration(level, variation, factors, df, asymmetry, loss)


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
