"""The distribution that every prediction returns."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints, kl_divergence, register_kl

from .coupling import Coupling
from .layout import NATURAL, Layout
from .memory import require
from .mixture import Mixture
from .noise import GAUSSIAN, NoiseFamily
from .student_t import family_with
from .warped import Clip, Warped, skewed

Law = Mixture | Warped


class HeteroscedasticPredictive(Distribution):
    """The predictive distribution of each target, with batch shape ``(..., K)``.

    It is a Gaussian or a Student-t, or a mixture of these where it comes from sampling or
    quadrature. The estimator's may also be skewed, and clipped to the target's support; on an end
    of that, ``log_prob`` is a log probability. Densities and quantiles describe one target at a
    time.

    Values broadcast as in ``torch.distributions``, except that they may not enlarge the target
    axis, and that ``(N,)`` stands for a column where the batch shape is ``(N, 1)``.

    Parameters
    ----------
    mean, aleatoric_variance, epistemic_variance : Tensor
        The three moments, of one shape.
    df : float
        Degrees of freedom, above 2. The default gives a Gaussian. A finite number gives the
        Student-t with that mean whose variance is the sum of the two.
    correlation : Tensor, optional
        That of each row's targets, ``(K, K)``. Draws and ``covariance_matrix`` carry it.

    Attributes
    ----------
    aleatoric_variance : Tensor
        Noise in the data, which more rows would not remove.
    epistemic_variance : Tensor
        Uncertainty about the mean, which more rows would shrink.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real
    has_rsample = True

    # Pickles may hold none of these.
    _layout: Layout = NATURAL
    _coupling: Coupling = Coupling()
    _family: NoiseFamily = GAUSSIAN
    _components: Callable[[], Law] | None = None

    def __init__(
        self,
        mean: Tensor,
        aleatoric_variance: Tensor,
        epistemic_variance: Tensor,
        *,
        df: float = math.inf,
        correlation: Tensor | None = None,
    ) -> None:
        shape = mean.shape
        if not shape == aleatoric_variance.shape == epistemic_variance.shape:
            raise ValueError("The mean and the two variances must have one shape, (..., K).")
        self._mean = mean
        self.aleatoric_variance = aleatoric_variance
        self.epistemic_variance = epistemic_variance
        self._family = family_with(df)
        if correlation is not None:
            if correlation.shape != (*shape[-1:], *shape[-1:]):
                raise ValueError("`correlation` must have the shape (K, K), for K targets.")
            self._coupling = Coupling(correlation.to(mean.device))
        super().__init__(shape, validate_args=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "correlation" in state:
            self.correlation = vars(self).pop("correlation")

    @property
    def correlation(self) -> Tensor | None:
        """That of each row's targets, ``(K, K)``, or None."""
        return self._coupling.along_last_axis(self._layout)

    @correlation.setter
    def correlation(self, matrix: Tensor | None) -> None:
        self._coupling = Coupling.of(matrix, self._layout)

    @cached_property
    def _mixture(self) -> Law:
        assert self._components is not None
        # The first use may come under `no_grad`, and a later one may need gradients.
        with torch.inference_mode(False), torch.enable_grad():
            return self._components()

    @property
    def _law(self) -> Law:
        if self._components is not None:
            return self._mixture
        locs, scales = self.mean.unsqueeze(-1), self.stddev.unsqueeze(-1)
        return Mixture(locs.new_ones(1), locs, scales, self._family)

    @property
    def df(self) -> float:
        """The degrees of freedom, of each component in a mixture; ``math.inf`` if Gaussian."""
        return self._family.df

    @property
    def mean(self) -> Tensor:
        """The predictive mean, ``(..., K)``."""
        return self._mean

    @property
    def variance(self) -> Tensor:
        """The sum of the aleatoric and the epistemic variance; ``stddev`` is its root."""
        return self.aleatoric_variance + self.epistemic_variance

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the targets' draws under the ``correlation``, ``(..., K, K)``."""
        std = self._layout.inward(self.stddev)
        if (correlation := self._coupling.correlation) is None:
            return self._layout.along_last_axis(
                torch.diag_embed(self._layout.inward(self.variance))
            )
        return self._layout.along_last_axis(
            std.unsqueeze(-1) * correlation.to(std) * std.unsqueeze(-2)
        )

    @property
    def mode(self) -> Tensor:
        """The most probable value, ``(..., K)``, of any predictive but a mixture."""
        if isinstance(law := self._law, Warped) and isinstance(law.warp, Clip):
            return law.mode()
        if not self._law.is_single:
            raise NotImplementedError(
                "This predictive is a mixture or skewed, so its mode is unknown. Use `mean` or "
                'the median `icdf(0.5)`, or predict with method="linearized".'
            )
        return self.mean

    def _align(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        """Return ``values`` as a tensor that broadcasts with the batch and keeps its targets."""
        value, shape = as_like(values, self.mean.new_empty(0, dtype=dtype)), self.batch_shape
        if shape[-1:] == (1,) and value.shape == shape[:-1]:
            return value.unsqueeze(-1)
        pairs = enumerate(zip(reversed(value.shape), reversed(shape)))
        if all(own in (1, size) or (size == 1 and axis > 0) for axis, (own, size) in pairs):
            return value
        raise ValueError(
            f"The values have shape {tuple(value.shape)}, but the model predicts {tuple(shape)}. "
            "Reshape them so that they broadcast with it, with the targets on the last axis."
        )

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density of each target, ``(..., K)``, constants included.

        Parameters
        ----------
        value : Tensor
            The targets.
        """
        return self._law.log_prob(self._align(value))

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability of a target at or below ``value``, ``(..., K)``.

        Parameters
        ----------
        value : Tensor
            The thresholds.
        """
        return self._law.cdf(self._align(value))

    def icdf(self, value: Tensor | float) -> Tensor:
        """Return the quantile of each target, ``(..., K)``.

        Parameters
        ----------
        value : Tensor or float
            Probabilities. 0 and 1 give ``-inf`` and ``inf``.
        """
        level = self._align(value, torch.float64)  # In float32, 1 - 1e-9 is 1.
        if not ((level >= 0) & (level <= 1)).all():
            raise ValueError("`icdf` takes probabilities between 0 and 1.")
        return self._law.icdf(level).to(self.mean.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the central interval ``(lower, upper)``, each ``(..., K)``.

        Parameters
        ----------
        level : float
            The probability that it holds, strictly between 0 and 1.
        """
        check_level(level)
        return self._law.interval(self._align((1 - level) / 2))

    def crps(self, y: Tensor) -> Tensor:
        """Return the continuous ranked probability score, ``(..., K)``; lower is better.

        Parameters
        ----------
        y : Tensor
            The observed targets.
        """
        return self._law.crps(self._align(y))

    def entropy(self) -> Tensor:
        """Return the differential entropy of each target in nats, ``(..., K)``."""
        return self._law.entropy()

    def sample(
        self, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Return targets, noise included: ``(*sample_shape, ..., K)``.

        Rows are drawn independently. After ``add_error_bars``, a row's targets and positions move
        together as its errors do.

        Parameters
        ----------
        sample_shape : sequence of int
            How many draws to take of each target.
        generator : torch.Generator, optional
            The source of randomness; torch's global one by default.
        """
        with torch.no_grad():
            return self.rsample(sample_shape, generator)

    def rsample(
        self, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the draws of ``sample``, ``(*sample_shape, ..., K)``, with pathwise gradients.

        Parameters
        ----------
        sample_shape : sequence of int
            How many draws to take of each target.
        generator : torch.Generator, optional
            The source of randomness; torch's global one by default.
        """
        law, count = self._law, torch.Size(sample_shape).numel()
        size = 96 * law.locs.numel() if law.needs_gradient else 32 * self.mean.numel()
        require(count * size, self.mean.device, f"{count} draws", "Draw fewer.")
        coupling, layout = self._coupling, self._layout
        std = layout.inward(self.stddev)
        if std.ndim < coupling.axes + 2:  # These rows have no such positions.
            coupling = Coupling(coupling.correlation)
        if all(part is None for part in coupling):
            return law.sample(count, generator).reshape((*sample_shape, *self.batch_shape))
        z = coupling.normal((*sample_shape, *std.shape), std.detach(), generator)
        # One factor for a whole row, so that its values are far out together.
        row = z.new_empty(*z.shape[: -coupling.axes - 1], *[1] * (coupling.axes + 1)).double()
        t = layout.outward(z * self._family.sample_scale(row, generator).to(z.dtype))
        if not isinstance(law, Warped):
            return self.mean + layout.outward(coupling.damped(layout.inward(self.stddev * t), std))
        errors = layout.inward(law.locs - self.mean + law.scales * skewed(t, law.skews))
        return law.warp(self.mean + layout.outward(coupling.damped(errors, std)))

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        """Return the same distribution with a larger batch shape, without copying its tensors.

        Parameters
        ----------
        batch_shape : sequence of int
            A shape that the present one broadcasts to.
        """
        new = self._get_checked_instance(HeteroscedasticPredictive, _instance)
        moments = self.mean, self.aleatoric_variance, self.epistemic_variance
        expanded = (moment.expand(tuple(batch_shape)) for moment in moments)
        HeteroscedasticPredictive.__init__(new, *expanded, df=self.df)
        new._layout, new._coupling = self._layout, self._coupling
        if self._components is not None:
            new._components = partial(self._mixture.expand, new.batch_shape)
        return new

    def __repr__(self) -> str:
        tails = "" if self._family == GAUSSIAN else f", df={self.df:g}"
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)}{tails})"


@register_kl(HeteroscedasticPredictive, HeteroscedasticPredictive)
@register_kl(HeteroscedasticPredictive, Normal)
@register_kl(Normal, HeteroscedasticPredictive)
def _gaussian_kl(p: Distribution, q: Distribution) -> Tensor:
    return kl_divergence(_as_normal(p), _as_normal(q))


def _as_normal(distribution: Distribution) -> Distribution:
    if not isinstance(distribution, HeteroscedasticPredictive):
        return distribution
    if distribution.df != math.inf or not distribution._law.is_single:
        raise NotImplementedError(
            "The KL divergence has a closed form only between Gaussians, not for a Student-t or a "
            "mixture. Estimate it: `y = p.rsample((1000,)); (p.log_prob(y) - q.log_prob(y))"
            ".mean(0)`."
        )
    return Normal(distribution.mean, distribution.stddev, validate_args=False)


def _warped(prediction: HeteroscedasticPredictive) -> Warped | None:
    law = None if prediction._components is None else prediction._law
    return law if isinstance(law, Warped) else None


def band_around(prediction: HeteroscedasticPredictive, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``mean +- multiplier * stddev``, or a warped law's interval of that normal score."""
    if (law := _warped(prediction)) is not None:
        lower, upper = law.interval(GAUSSIAN.cdf(-multiplier.double()))
        return lower.to(prediction.mean), upper.to(prediction.mean)
    half_width = multiplier * prediction.stddev
    return prediction.mean - half_width, prediction.mean + half_width


def support_of(prediction: HeteroscedasticPredictive) -> tuple[Tensor, Tensor]:
    """Return the least and the largest value that the prediction allows."""
    if _warped(prediction) is None:
        return prediction.mean.new_tensor(-math.inf), prediction.mean.new_tensor(math.inf)
    return prediction.icdf(0.0), prediction.icdf(1.0)


def median_of(prediction: HeteroscedasticPredictive) -> Tensor:
    """Return the centre of ``band_around``."""
    law = _warped(prediction)
    return prediction.mean if law is None else law.at(law.locs.new_zeros(()))


def is_exact(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return where a prediction that the weights cannot move is right, and so in any interval."""
    return (
        (y == prediction.mean) & (prediction.epistemic_variance == 0) & (prediction.df < math.inf)
    )


def band_scores(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the least multiplier for which ``band_around`` holds each target."""
    if (law := _warped(prediction)) is not None:
        return law.normal_scores(y.double()).to(y)
    return (y - prediction.mean).abs() / prediction.stddev


def own_multiplier(prediction: HeteroscedasticPredictive, level: float) -> float:
    """Return about the multiplier that the prediction itself gives an interval at this level."""
    family = GAUSSIAN if _warped(prediction) else prediction._family
    return float(family.icdf(prediction.mean.new_tensor((1 + level) / 2)))


def level_of(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the probability below each target, which is uniform if calibrated.

    A target on an end of the support gets a seeded random place within that end's probability.
    """
    if (law := _warped(prediction)) is None:
        return prediction.cdf(y)
    below, including = law.levels(prediction._align(y))
    place = torch.rand(
        below.shape, generator=torch.Generator().manual_seed(0), dtype=below.dtype, device="cpu"
    )
    return below.lerp(including, place.to(below.device))


def smallest_level(prediction: HeteroscedasticPredictive, y: Tensor) -> Tensor:
    """Return the level of the central interval that ends on each target."""
    return (2 * level_of(prediction, y) - 1).abs()


def as_like(values: object, other: Tensor) -> Tensor:
    """Return numbers, an array, a Series or a DataFrame as a tensor like ``other``."""
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = values.__array__().copy()
    return torch.as_tensor(values, dtype=other.dtype, device=other.device)


def check_level(level: float) -> None:
    """Raise unless ``level`` can be the coverage of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie strictly between 0 and 1, such as 0.9, not {level}.")


def from_components(
    moments: tuple[Tensor, Tensor, Tensor],
    components: Callable[[NoiseFamily], Law],
    family: NoiseFamily = GAUSSIAN,
) -> HeteroscedasticPredictive:
    """Return a predictive ``(..., K)`` whose density is a mixture or a warped law.

    Parameters
    ----------
    moments : tuple of Tensor
        The mean, the aleatoric and the epistemic variance, each ``(..., K)``.
    components : callable
        Builds the law of a family when the density is first needed. It is pickled with the
        predictive.
    family : NoiseFamily
        The components' standardized distribution.
    """
    result = HeteroscedasticPredictive(*moments, df=family.df)
    result._components = partial(components, family)
    return result


def from_draws(
    means: Tensor, variances: Tensor, family: NoiseFamily = GAUSSIAN
) -> HeteroscedasticPredictive:
    """Return the equal mixture ``(..., K)`` of ``S`` draws of the mean and the noise.

    Parameters
    ----------
    means, variances : Tensor
        Each ``(S, ..., K)``.
    family : NoiseFamily
        The components' standardized distribution.
    """
    count = len(means)
    epistemic = means.var(0) if count > 1 else torch.zeros_like(means[0])
    weights = means.new_full((count,), 1 / count)
    components = partial(Mixture, weights, means.movedim(0, -1), variances.sqrt().movedim(0, -1))
    return from_components((means.mean(0), variances.mean(0), epistemic), components, family)


def from_members(
    weights: Tensor, members: Sequence[HeteroscedasticPredictive]
) -> HeteroscedasticPredictive:
    """Return the weighted mixture ``(..., K)`` of predictives; their disagreement is epistemic.

    Parameters
    ----------
    weights : Tensor
        The members' probabilities, ``(M,)``.
    members : sequence of HeteroscedasticPredictive
        Of one shape and one ``df``. Each becomes one component, with its mean and variance.
    """
    if len(dfs := {member.df for member in members}) > 1:
        raise ValueError(
            f"The members have different degrees of freedom, {sorted(dfs)}, but a mixture has one "
            "noise family. Fit them all with the same likelihood."
        )
    means, aleatoric, epistemic = (
        torch.stack([getattr(member, name) for member in members], -1)
        for name in ("mean", "aleatoric_variance", "epistemic_variance")
    )
    mean = means @ weights
    spread = epistemic + (means - mean.unsqueeze(-1)).square()
    components = partial(Mixture, weights, means, (aleatoric + epistemic).sqrt())
    moments = mean, aleatoric @ weights, spread @ weights
    return from_components(moments, components, members[0]._family)
