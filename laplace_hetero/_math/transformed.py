"""The distribution of a prediction after an increasing transform, such as an exponential."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform

from .clipped import ClippedMixture
from .hermite import hermite_weights
from .mixture import Mixture
from .noise import GAUSSIAN

# The tail probability beyond which a fitted or assumed distribution is only a guess.
_TRUSTED_TAIL = 1e-3
# The tail probability out to which a transform is checked for being increasing.
_FAR_TAIL = 1e-12
# The normal scores on which integrals are taken, by the trapezoidal rule, and their weights.
_SCORES = torch.linspace(-10, 10, 81, dtype=torch.float64, device="cpu")
_MASSES = GAUSSIAN.log_prob(_SCORES).softmax(0)


def _log_slope(transform: Transform, y: Tensor) -> Tensor:
    return transform.log_abs_det_jacobian(y, transform(y)).expand_as(y)


class Straightened(NamedTuple):
    """An increasing ``transform`` that is continued linearly beyond its two ``ends``, in float64.

    ``values`` are the transform at the ends, ``slopes`` are the continuations' slopes, and
    ``straight`` says whether each end is continued at all. All four tensors are ``(2, ...)``, with
    the lower end first.
    """

    transform: Transform
    ends: Tensor
    values: Tensor
    slopes: Tensor
    straight: Tensor

    def _clamped(self, y: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``y`` clamped to where the transform is not linearized, and the slope beyond.

        ``ends`` has the lower and the upper point past which the transform may continue as a
        straight line. An end at which it does not is ignored.
        """
        inside = y.clamp(ends[0].where(self.straight[0], -math.inf))
        inside = inside.clamp(max=ends[1].where(self.straight[1], math.inf))
        return inside, torch.where(y < inside, self.slopes[0], self.slopes[1])

    def __call__(self, y: Tensor) -> Tensor:
        inside, slope = self._clamped(y.double(), self.ends)
        return self.transform(inside) + slope * (y - inside).where(y != inside, 0)

    def inverse(self, value: Tensor) -> Tensor:
        inside, slope = self._clamped(value.double(), self.values)
        return self.transform.inv(inside) + (value - inside).where(value != inside, 0) / slope

    def log_slope(self, y: Tensor) -> Tensor:
        inside, slope = self._clamped(y.double(), self.ends)
        return _log_slope(self.transform, inside).where(y == inside, slope.log())


def straightened(transform: Transform, base: Any) -> Straightened:
    """Check a ``transform`` for the ``base`` prediction, and continue it linearly where needed.

    Under an exponential, a guess at the far tails would decide the mean and the variance. So unless
    the base is Gaussian, a transform that grows ever steeper is continued linearly in the tails,
    with the slope that it has in the middle.
    """
    if not isinstance(transform, Transform) or transform.domain.event_dim:
        raise ValueError(
            "`transform` must be an elementwise `torch.distributions.Transform`, such as "
            "`ComposeTransform([AffineTransform(mean, std), ExpTransform()])`."
        )

    marginal = base._marginal
    mean = base.mean.double()
    step = 1e-3 * base.stddev.double()
    ends = torch.stack(marginal.interval(mean.new_tensor(_TRUSTED_TAIL))).double()
    far = torch.stack(marginal.interval(mean.new_tensor(_FAR_TAIL))).double()
    values = transform(ends)
    if values.shape != ends.shape:
        raise ValueError(
            f"`transform` turns the shape {tuple(mean.shape)} into {tuple(values.shape[1:])}. Give "
            "it parameters that broadcast to the prediction's shape."
        )
    inward = torch.stack([step, -step])

    def rises(y: Tensor) -> Tensor:
        return (transform(y + inward) - transform(y)) * inward >= 0

    if not (rises(ends) & values.isfinite()).all():
        raise ValueError(
            "`transform` must be finite and increasing wherever the prediction has mass, here from "
            f"{float(ends.min()):.3g} to {float(ends.max()):.3g}. Choose another one or, if the "
            "labels cannot go that far, pass `bounds` to `add_error_bars`."
        )

    limits = transform(torch.stack([base.icdf(0.0), base.icdf(1.0)]).double())
    slopes = _log_slope(transform, ends.mean(0)).exp().expand_as(ends)
    is_gaussian = marginal.is_single and base.df == math.inf
    steepens = (_log_slope(transform, ends).exp() > slopes) & limits.isinf() & (not is_gaussian)

    # A transform that turns around or ends in a tail, as a square does, is continued too, with a
    # slope that keeps it within its codomain.
    low = getattr(transform.codomain, "lower_bound", -math.inf)
    high = getattr(transform.codomain, "upper_bound", math.inf)
    slopes = slopes.fmin(torch.stack([values[0] - low, high - values[1]]) / (far - ends).abs())
    from_trusted_end = steepens | ~rises(far)
    from_far_end = ~((values - limits) * inward >= 0)
    ends = ends.where(from_trusted_end, far)
    straight = (from_trusted_end | from_far_end) & slopes.isfinite() & (slopes > 0)
    return Straightened(transform, ends, transform(ends), slopes.where(straight, 1), straight)


def _nodes(marginal: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield quadrature nodes and weights for expectations under the distribution ``marginal``.

    They come a few at a time, with the mixture's components or point masses on the first axis.
    """
    if isinstance(marginal, Transformed):
        yield from ((marginal.change(y), mass) for y, mass in _nodes(marginal.base._marginal))
        return
    if isinstance(marginal, ClippedMixture):
        yield marginal.values.movedim(-1, 0), marginal.chances.movedim(-1, 0)
    for score, mass in zip(_SCORES.to(marginal.locs.device), _MASSES.tolist()):
        if isinstance(marginal, ClippedMixture):
            weights = marginal.weights * (1 - marginal.chances.sum(-1, keepdim=True))
            y = marginal.warp((marginal.locs.double() + marginal.scales * score).movedim(-1, 0))
        elif isinstance(marginal, Mixture):
            noise = -score.sign() * marginal.family.icdf(GAUSSIAN.cdf(-score.abs()))
            weights = marginal.weights.expand_as(marginal.locs)
            y = (marginal.locs.double() + marginal.scales * noise).movedim(-1, 0)
        else:  # A distribution of an earlier format.
            y = marginal.at_score(score)[None]
            weights = torch.ones_like(y).movedim(0, -1)
        yield y, mass * weights.double().movedim(-1, 0)


def _nonlinear_epistemic_share(values: Tensor, share: Tensor) -> Tensor:
    """Return the epistemic share of the variance of a function's nonlinear part.

    The function of a Gaussian has these ``values`` on a fixed grid of z-scores, and ``share`` of
    the Gaussian's variance is epistemic. By Mehler's formula, the Hermite term of order ``k`` is
    then epistemic by ``share ** k``.
    """
    values = values - values[len(values) // 2]
    squares = torch.tensordot(hermite_weights(_SCORES.to(values.device), 30), values, 1)[1:] ** 2
    series = torch.zeros_like(share)
    for square in squares.flip(0):
        series = square + share * series
    return share.square() * (series + 1e-300) / (squares.sum(0) + 1e-300)


class Transformed(NamedTuple):
    """The distribution of ``change(Y)``, where ``Y`` follows the ``base`` prediction.

    The methods are those of ``Mixture``.
    """

    base: Any
    change: Straightened

    @property
    def is_single(self) -> bool:
        return False

    def __call__(self, y: Tensor) -> Tensor:
        return self.change(y).to(self.base.mean.dtype)

    @property
    def _support(self) -> Tensor:
        """The ends of the prediction's support before the transform, ``(2, ...)``, lower first."""
        return torch.stack([self.base.icdf(0.0), self.base.icdf(1.0)])

    def _mean_and_variance_ratio(self) -> tuple[Tensor, Tensor]:
        """Return the mean after the transform, and the variance after it over that before it."""
        center = self.base.mean.double()
        origin = self.change(center)
        old = new = old_square = new_square = product = torch.zeros_like(center)
        for y, mass in _nodes(self.base._marginal):
            before = y - center
            after = self.change(y) - origin
            old = old + (mass * before).sum(0)
            new = new + (mass * after).sum(0)
            old_square = old_square + (mass * before.square()).sum(0)
            new_square = new_square + (mass * after.square()).sum(0)
            product = product + (mass * before * after).sum(0)

        # The base's own moments correct the quadrature, so that an affine transform is exact.
        spread = old_square - old.square() + 1e-300
        mean = origin + new - old * (product - old * new) / spread
        variance_ratio = (new_square - new.square()).clamp(min=0) / spread
        return mean, variance_ratio.where(spread > 1e-200, 1)

    def _mean_slope(self, on_bounds: Tensor) -> Tensor:
        """Return the transform's expected slope under the untransformed prediction.

        For the probability that lies on an end of the support, the slope is taken to be
        ``on_bounds``.
        """
        floor, ceiling = self._support
        total = on_bounds
        for y, mass in _nodes(self.base._marginal):
            inside = (floor < y.to(floor)) & (y.to(floor) < ceiling)
            slope = self.change.log_slope(y.where(inside, self.base.mean)).exp()
            total = total + (mass * (slope - on_bounds)).where(inside, 0).sum(0)
        return total

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, aleatoric and epistemic variance, by the law of total variance."""
        base = self.base
        mean, variance_ratio = self._mean_and_variance_ratio()
        variance = variance_ratio * base.variance

        # An error of the mean moves every outcome, so to first order it takes the average slope.
        mean_slope = self._mean_slope((variance_ratio + 1e-300).sqrt())
        linear = mean_slope.square() / (variance_ratio + 1e-300)
        scores = _SCORES.to(mean.device).view(-1, *[1] * mean.ndim)
        y = (base.mean + base.stddev * scores).clamp(*self._support.double())
        share = base.epistemic_variance.double() / base.variance
        nonlinear_share = _nonlinear_epistemic_share(self.change(y), share)
        share = torch.lerp(nonlinear_share, share, linear).clamp(0, 1)
        aleatoric = (1 - share).maximum(1e-3 * base.aleatoric_variance / base.variance) * variance
        epistemic = share * variance

        mean = mean.to(base.mean.dtype)
        aleatoric = aleatoric.to(base.mean.dtype)
        epistemic = epistemic.to(base.mean.dtype)
        if not (mean.isfinite() & (aleatoric + epistemic).isfinite()).all():
            raise ValueError(
                f"The transformed mean or variance is beyond the range of {mean.dtype}. Check "
                "the transform's units, or use `model.double()`."
            )
        return mean, aleatoric.clamp(min=torch.finfo(mean.dtype).tiny), epistemic

    def _to_base(self, value: Tensor) -> Tensor:
        """Undo the transform on ``value``; a support's end or a point mass maps back exactly."""
        marginal = self.base._marginal
        floor, ceiling = self._support
        y = self.change.inverse(value)
        points = [floor, ceiling]
        if hasattr(marginal, "values"):
            points += marginal.values.unbind(-1)
        for point in points:
            y = torch.where(value == self(point), point, y)
        y = y.masked_fill(value < self(floor), -math.inf)
        return y.masked_fill(value > self(ceiling), math.inf)

    def masses(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities below, at and above ``value``."""
        marginal = self.base._marginal
        y = self._to_base(value)
        if not isinstance(marginal, Mixture):
            return marginal.masses(y.to(value.dtype))
        below = marginal.cdf(y).to(value.dtype)
        return below, torch.zeros_like(below), 1 - below

    def cdf(self, value: Tensor) -> Tensor:
        below, at, _ = self.masses(value)
        return (below + at).clamp(max=1)

    def log_prob(self, value: Tensor) -> Tensor:
        y = self._to_base(value)
        is_possible = y.isfinite()
        y = y.where(is_possible, self.base.mean)
        log_slope = self.change.log_slope(y).masked_fill(self.masses(value)[1] > 0, 0)
        result = self.base.log_prob(y) - log_slope.to(value.dtype)
        return result.masked_fill(~is_possible, -math.inf).masked_fill(value.isnan(), math.nan)

    def icdf(self, level: Tensor) -> Tensor:
        return self(self.base._marginal.icdf(level))

    def interval(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = self.base._marginal.interval(tail)
        return self(lower), self(upper)

    def from_normal(self, scores: Tensor) -> Tensor:
        marginal = self.base._marginal
        if hasattr(marginal, "from_normal"):
            return self(marginal.from_normal(scores))
        return self(marginal.at_score(scores))

    def at_score(self, score: Tensor) -> Tensor:
        return self.icdf(GAUSSIAN.cdf(score.double()))

    def expand(self, shape: torch.Size) -> "Transformed":
        return self._replace(base=self.base.expand(shape))

    def crps(self, value: Tensor) -> Tensor:
        """Return the CRPS, as twice the quantiles' pinball loss averaged over their levels."""
        mean = self.base.mean
        total = value.new_zeros(())
        scores = torch.linspace(-5, 5, 201, dtype=mean.dtype, device=mean.device)
        quantiles = self.from_normal(scores.view(-1, *[1] * mean.ndim))
        levels = GAUSSIAN.cdf(scores)
        masses = GAUSSIAN.log_prob(scores).softmax(0)
        for quantile, level, mass in zip(quantiles, levels, masses):
            total = total + 2 * mass * (value - quantile) * (level - (value < quantile).to(level))
        return total

    def entropy(self) -> Tensor:
        marginal = self.base._marginal
        total = self.base.entropy()
        for y, mass in _nodes(marginal):
            log_slope = self.change.log_slope(y)
            if not isinstance(marginal, Mixture):
                log_slope = log_slope.masked_fill(marginal.masses(y.to(total))[1] > 0, 0)
            total = total + (mass * log_slope).sum(0).to(total)
        return total

    def mode(self) -> Tensor:
        raise NotImplementedError("The mode of this predictive is unknown. Use `icdf(0.5)`.")
