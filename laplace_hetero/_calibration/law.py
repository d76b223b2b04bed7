"""The few numbers that held-out rows decide: scales, tails and skew."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.coupling import Coupling
from .._math.layout import Layout
from .._math.noise import GAUSSIAN, NoiseFamily
from .._math.predictive import HeteroscedasticPredictive
from .._math.warped import MOST_SKEW, Clip, Warped, unskewed
from .._warnings import ConvergenceWarning
from .pooling import Opinion

# Gaussian priors keep a few dozen rows from deciding too much. These are their standard
# deviations: for the logarithm of each factor and of the degrees of freedom above their least, and
# for the noise's variation and each number of the asymmetry.
_FACTOR_STD, _TAIL_STD, _VARIATION_STD, _SHAPE_STD = 1.0, 1.2, 0.3, 0.4
_USUAL_DF = 6.0
_MOST_STEPS, _TOLERANCE = 200, 1e-3
# The gain in log density, per target, that an asymmetry must bring.
_PRICE_OF_ASYMMETRY = 2.5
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
    keeps_mean : bool
        Whether a skewed law has the residuals' origin as its mean, and keeps its variance.
    keeps_factors : bool
        Whether the epistemic variance stays as it is.
    """

    lean: Tensor | None = None
    side: Tensor | None = None
    least_noise: Tensor | float = 0.0
    least_df: float = 2.0
    keeps_mean: bool = False
    keeps_factors: bool = False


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

    @property
    def skew(self) -> Tensor | None:
        """The skew ``(K,)`` of the noise alone, where no lean is predicted."""
        return MOST_SKEW * self.asymmetry[1].tanh() if len(self.asymmetry) else None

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
    return typical.clamp(min=1e-60)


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
            (_FACTOR_STD * factors * (not shape.keeps_factors)).exp(),
            shape.least_df + (_USUAL_DF - shape.least_df) * (_TAIL_STD * tail).exp(),
            _SHAPE_STD * asymmetry.view(-1, len(level)),
        )

    def objective() -> Tensor:
        free.grad, fitted = None, unpack()
        noise = fitted.noise(s) + shape.least_noise
        variance, errors, skew = noise + parts @ fitted.factors, residuals, None
        if shape.lean is not None:
            shift, skew = fitted.shift_and_skew(shape.lean, noise, variance)
            if shape.keeps_mean:
                shift, scale = _centred(variance, skew, _stretch(fitted.df))
                variance = scale.square()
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


def fit_law(
    residuals: Tensor, weight: Tensor, level: Tensor, s: Tensor, parts: Tensor, shape: Shape
) -> Calibration:
    """Calibrate, and keep the noise symmetric unless the residuals clearly say otherwise."""
    plain = calibrate(residuals, weight, level, s, parts, shape._replace(lean=None))
    z = (residuals * plain.variance(s, parts).rsqrt()).clamp(-3, 3)
    scores = z**3 - 3 * z
    # A score test of the skew, which is 1 on average without any, spares most second fits.
    if not ((weight * scores).sum(0).square() / (weight * scores.square()).sum(0)).nanmean() > 1.5:
        return plain
    leaning, targets = calibrate(residuals, weight, level, s, parts, shape), weight.any(0).sum()
    return leaning if leaning.loss + _PRICE_OF_ASYMMETRY * targets < plain.loss else plain


def _stretch(df: Tensor) -> Tensor:
    """Return ``E sqrt(1 + t^2) - 1`` for Student-t noise: the mean of ``skewed(t, 1)``."""
    axis = torch.linspace(0.05, 11.95, 120, dtype=df.dtype, device=df.device)
    density = log_likelihood(axis.sinh(), None, None, df) + axis.cosh().log()
    return density.softmax(0) @ axis.cosh() - 1


def _centred(variance: Tensor, skew: Tensor, stretch: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the shift and the scale that give skewed noise the mean 0 and this variance."""
    scale = (variance / (1 + skew.square() * (2 - (1 + stretch) ** 2))).sqrt()
    return -scale * skew * stretch, scale


def skewed_law(
    moments: Sequence[Tensor],
    skew: Tensor | None,
    bounds: Tensor | None,
    stretch: float,
    family: NoiseFamily = GAUSSIAN,
) -> Warped:
    """Return the law that has these moments before it is clipped. Only its noise is skewed."""
    mean, noise, epistemic = moments
    total = noise + epistemic
    skews = torch.zeros_like(mean) if skew is None else skew.to(mean) * noise / total
    shift, scale = _centred(total, skews, stretch)
    floor, ceiling = mean.new_tensor([-math.inf, math.inf]) if bounds is None else bounds.to(mean)
    return Warped(mean + shift, scale, skews, Clip(floor, ceiling), family)


class Law(NamedTuple):
    """A predictive's shape: its tails, ``skew`` ``(K,)``, ``bounds`` ``(2, K)``."""

    df: float
    skew: Tensor | None = None
    bounds: Tensor | None = None

    @property
    def stretch(self) -> float:
        return 0.0 if self.skew is None else float(_stretch(self.skew.new_tensor(self.df)))

    def predictive(
        self, moments: Sequence[Tensor], layout: Layout, coupling: Coupling
    ) -> HeteroscedasticPredictive:
        """Return the predictive in a model's own layout, for moments in the package's."""
        mean, noise, epistemic = map(layout.outward, moments)
        result = HeteroscedasticPredictive(mean, noise, epistemic, df=self.df)
        result._layout, result._coupling = layout, coupling
        if self.skew is not None or self.bounds is not None:
            skew, bounds = (None if part is None else layout.per_target(part) for part in self[1:])
            law = partial(skewed_law, (mean, noise, epistemic), skew, bounds, self.stretch)
            result._components = partial(law, result._family)
        return result


def checked_bounds(bounds: object, y: Tensor, weight: Tensor) -> Tensor | None:
    """Return the argument ``bounds`` as ``(2, K)``, or refuse it or labels that lie outside."""
    if bounds is None:
        return None
    try:
        ends = zip(bounds, (-math.inf, math.inf), strict=True)  # type: ignore[call-overload]
        listed = [np.array(usual if end is None else end, float).reshape(-1) for end, usual in ends]
        result = y.new_tensor(np.stack([np.broadcast_to(end, y.shape[1]) for end in listed]))
        result = result.where(~result.isnan(), y.new_tensor([[-math.inf], [math.inf]]))
    except (TypeError, ValueError):
        result = y.new_zeros(2, 1)
    if not (result[0] < result[1]).all():
        raise ValueError(
            "`bounds` must be a pair `(low, high)` with low < high. Each is a number, one number "
            f"for each target, or None for an open end. It got {bounds!r}."
        )
    # Labels in float32 may lie a rounding beyond an end.
    slack = 1e-6 * result.abs().nan_to_num(posinf=0.0)
    if (outside := ((y < result[0] - slack[0]) | (y > result[1] + slack[1])) & (weight > 0)).any():
        raise ValueError(
            f"The labels hold {y[outside][0]:g}, outside `bounds={bounds!r}`. Widen those."
        )
    return result
