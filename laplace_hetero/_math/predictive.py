"""The distribution that every prediction returns."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints, kl_divergence, register_kl

from .._pickles import Stored, opened
from .clipped import ClippedMixture
from .coupling import Coupling
from .layout import NATURAL, Layout
from .memory import require
from .mixture import Mixture
from .noise import GAUSSIAN, NoiseFamily
from .student_t import family_with

# Stored predictions of earlier formats have another law, with the methods of `ClippedMixture`.
Law = Mixture | ClippedMixture


class HeteroscedasticPredictive(Stored, Distribution):
    """The predictive distribution of each target, with batch shape ``(..., K)``.

    It is a Gaussian or a Student-t, or a mixture of these where it comes from sampling or
    quadrature. That of ``add_error_bars`` and the estimator is a fitted mixture of Gaussians, which
    may be clipped to bounds and have point masses; on those, ``log_prob`` is a log probability.
    Densities and quantiles describe one target at a time.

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
    # Any law but the plain one of the three moments, and a function that builds it when needed.
    _mixture: Law | None = None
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

    def __getstate__(self) -> dict[str, Any]:
        law = self._mixture if self._components is None else self._law
        return vars(self) | {"_mixture": law, "_components": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(opened(state))
        if "correlation" in state:
            self.correlation = vars(self).pop("correlation")

    @property
    def correlation(self) -> Tensor | None:
        """That of each row's targets, ``(K, K)``, or None."""
        return self._coupling.along_last_axis(self._layout)

    @correlation.setter
    def correlation(self, matrix: Tensor | None) -> None:
        self._coupling = Coupling.of(matrix, self._layout)

    @property
    def _law(self) -> Law:
        if self._mixture is None and self._components is not None:
            # The first use may come under `no_grad`, and a later one may need gradients.
            with torch.inference_mode(False), torch.enable_grad():
                self._mixture = self._components()
        if self._mixture is not None:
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
        layout, correlation = self._layout, self._coupling.matrix
        if correlation is None:
            return layout.along_last_axis(torch.diag_embed(layout.inward(self.variance)))
        law, terms = self._law, self.stddev[None]
        if isinstance(law, ClippedMixture):
            terms = law.hermite(self.variance)
        covariance = terms.new_zeros(())
        for term in map(layout.inward, terms.flip(0)):
            covariance = correlation.to(term) * (
                covariance + term.unsqueeze(-1) * term.unsqueeze(-2)
            )
        return layout.along_last_axis(covariance)

    @property
    def mode(self) -> Tensor:
        """The most probable value, ``(..., K)``, unless it comes from sampling or quadrature."""
        if not isinstance(self._law, Mixture):
            return self._law.mode()
        if not self._law.is_single:
            raise NotImplementedError(
                "This predictive is a mixture, so its mode is unknown. Use `mean` or "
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
            coupling = coupling._replace(bands=None, damping=None)
        if all(part is None for part in coupling):
            return law.sample(count, generator).reshape((*sample_shape, *self.batch_shape))
        z = coupling.normal((*sample_shape, *std.shape), std.detach(), generator)
        if isinstance(law, ClippedMixture):
            draws = law.from_normal(layout.outward(z))
        else:  # One factor for a whole row, so that its values are far out together.
            row = z.new_empty(*z.shape[: -coupling.axes - 1], *[1] * (coupling.axes + 1)).double()
            t = layout.outward(z * self._family.sample_scale(row, generator).to(z.dtype))
            draws = self.mean + self.stddev * t if isinstance(law, Mixture) else law.at_finite(t)
        if coupling.damping is None:
            return draws
        errors = coupling.damped(layout.inward(draws - self.mean), std)
        damped = self.mean + layout.outward(errors)
        return damped if isinstance(law, Mixture) else law.moved(draws, damped)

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
        if self._mixture is not None or self._components is not None:
            new._mixture = self._law.expand(new.batch_shape)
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


def as_like(values: object, other: Tensor) -> Tensor:
    """Return numbers, an array, a Series or a DataFrame as a tensor like ``other``."""
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = values.__array__().copy()
    return torch.as_tensor(values, dtype=other.dtype, device=other.device)


def check_level(level: float) -> None:
    """Raise unless ``level`` can be the coverage of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie strictly between 0 and 1, such as 0.9, not {level}.")


def arranged(
    moments: Sequence[Tensor], law: Law | None, df: float, layout: Layout, coupling: Coupling
) -> HeteroscedasticPredictive:
    """Return a predictive in a model's own layout, which the ``law`` already has."""
    result = HeteroscedasticPredictive(*map(layout.outward, moments), df=df)
    result._layout, result._coupling, result._mixture = layout, coupling, law
    return result


def from_law(moments: Sequence[Tensor], law: Law) -> HeteroscedasticPredictive:
    """Return the predictive ``(..., K)`` that has this law, and its three moments."""
    return arranged(moments, law, math.inf, NATURAL, Coupling())


def from_components(
    moments: tuple[Tensor, Tensor, Tensor],
    components: Callable[[NoiseFamily], Law],
    family: NoiseFamily = GAUSSIAN,
) -> HeteroscedasticPredictive:
    """Return a predictive ``(..., K)`` whose density is a mixture.

    Parameters
    ----------
    moments : tuple of Tensor
        The mean, the aleatoric and the epistemic variance, each ``(..., K)``.
    components : callable
        Builds the law of a family when the density is first needed.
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
