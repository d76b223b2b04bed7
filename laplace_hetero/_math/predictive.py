"""The distribution that every prediction returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from .._pickles import Stored, opened
from .arguments import as_like, check_level
from .clipped import ClippedMixture
from .coupling import Coupling
from .draws import Sampler
from .hermite import copula_covariance, hermite
from .layout import NATURAL, Layout
from .mean_error import MeanError
from .memory import require
from .mixture import Mixture
from .noise import GAUSSIAN, NoiseFamily
from .student_t import family_with
from .transformed import Transformed, straightened

# The elementwise distribution behind a predictive. Stored predictions of earlier formats hold other
# classes, which have the methods of `ClippedMixture`.
Marginal = Mixture | ClippedMixture | Transformed


class HeteroscedasticPredictive(Stored, Distribution):
    """The predictive distribution of each target, with batch shape ``(..., K)``.

    It is a Gaussian or a Student-t, or a mixture of these where it comes from sampling or
    quadrature. ``add_error_bars`` and the estimator give a fitted mixture of Gaussians, which may
    be clipped to bounds and have point masses. On a bound or a point mass, ``log_prob`` is a log
    probability. Densities and quantiles describe one target at a time.

    Values broadcast as in ``torch.distributions``, except that they may not enlarge the target
    axis, and that ``(N,)`` stands for a column where the batch shape is ``(N, 1)``.

    Parameters
    ----------
    mean, aleatoric_variance, epistemic_variance : Tensor
        The three moments, of one shape.
    df : float
        Degrees of freedom, above 2. The default gives a Gaussian. A finite number gives the
        Student-t with that mean whose variance is the sum of the two.

    Attributes
    ----------
    aleatoric_variance : Tensor
        The variance of the labels' noise, which more rows would not remove.
    epistemic_variance : Tensor
        The expected squared error of the mean.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real
    has_rsample = True

    # These are class-level defaults, since a pickle may lack any of them.
    _layout: Layout = NATURAL
    _coupling: Coupling = Coupling()
    _family: NoiseFamily = GAUSSIAN
    # The marginal distribution, unless the three moments define it, and a function that builds it
    # on first use.
    _mixture: Marginal | None = None
    _components: Callable[[], Marginal] | None = None
    # The rows of a joint draw are correlated through the mean's error, or else by all taking the
    # same mixture component, which stands for one draw of the weights.
    _error: MeanError | None = None
    _shares_components: bool = False

    def __init__(
        self,
        mean: Tensor,
        aleatoric_variance: Tensor,
        epistemic_variance: Tensor,
        *,
        df: float = math.inf,
    ) -> None:
        shape = mean.shape
        if not shape == aleatoric_variance.shape == epistemic_variance.shape:
            raise ValueError("The mean and the two variances must have one shape, (..., K).")
        self._mean = mean
        self.aleatoric_variance = aleatoric_variance
        self.epistemic_variance = epistemic_variance
        self._family = family_with(df)
        super().__init__(shape, validate_args=False)

    def __getstate__(self) -> dict[str, Any]:
        marginal = self._mixture if self._components is None else self._marginal
        return vars(self) | {"_mixture": marginal, "_components": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(opened(state))
        if "correlation" in state:  # Format 2.
            self._coupling = Coupling(vars(self).pop("correlation"))

    @property
    def correlation(self) -> Tensor | None:
        """The correlation between a row's targets in the Gaussian copula, ``(K, K)``, or None."""
        return self._coupling.along_last_axis(self._layout)

    @property
    def _marginal(self) -> Marginal:
        """The marginal distribution of each element, which is built on first use."""
        if self._mixture is None and self._components is not None:
            # The first use may come under `no_grad`, and a later one may need gradients.
            with torch.inference_mode(False), torch.enable_grad():
                self._mixture = self._components()
        if self._mixture is not None:
            return self._mixture
        locs = self.mean.unsqueeze(-1)
        scales = self.stddev.unsqueeze(-1)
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
        """The targets' covariance under the ``correlation``, ``(..., K, K)``.

        It is the covariance of draws with ``joint=False``, and is diagonal without a
        ``correlation``. Joint draws also have the covariance that comes from shared weights, which
        is the last result of calling the Laplace object, ``la(x)``.
        """
        layout = self._layout
        correlation = self._coupling.matrix
        if correlation is None:
            return layout.along_last_axis(torch.diag_embed(layout.inward(self.variance)))

        marginal = self._marginal
        if isinstance(marginal, ClippedMixture | Transformed):
            coefficients = hermite(marginal.from_normal, self.variance)
        else:
            coefficients = self.stddev[None]
        return layout.along_last_axis(copula_covariance(coefficients, correlation, layout))

    @property
    def mode(self) -> Tensor:
        """The most probable value, ``(..., K)``; unknown for a mixture over draws or quadrature."""
        if not isinstance(self._marginal, Mixture):
            return self._marginal.mode()
        if not self._marginal.is_single:
            raise NotImplementedError(
                "This predictive is a mixture, so its mode is unknown. Use `mean` or "
                'the median `icdf(0.5)`, or predict with method="linearized".'
            )
        return self.mean

    def _align(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        """Return ``values`` as a tensor that broadcasts with the batch without adding targets."""
        value = as_like(values, self.mean.new_empty(0, dtype=dtype))
        shape = self.batch_shape
        if shape[-1:] == (1,) and value.shape == shape[:-1]:
            return value.unsqueeze(-1)
        pairs = enumerate(zip(reversed(value.shape), reversed(shape)))
        if all(given in (1, size) or (size == 1 and axis > 0) for axis, (given, size) in pairs):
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
        return self._marginal.log_prob(self._align(value))

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability of a target at or below ``value``, ``(..., K)``.

        Parameters
        ----------
        value : Tensor
            The thresholds.
        """
        return self._marginal.cdf(self._align(value))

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
        return self._marginal.icdf(level).to(self.mean.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the central interval ``(lower, upper)``, each ``(..., K)``.

        Parameters
        ----------
        level : float
            The probability within the interval, strictly between 0 and 1.
        """
        check_level(level)
        return self._marginal.interval(self._align((1 - level) / 2))

    def crps(self, y: Tensor) -> Tensor:
        """Return the continuous ranked probability score, ``(..., K)``; lower is better.

        Parameters
        ----------
        y : Tensor
            The observed targets.
        """
        return self._marginal.crps(self._align(y))

    def entropy(self) -> Tensor:
        """Return the differential entropy of each target in nats, ``(..., K)``."""
        return self._marginal.entropy()

    def sample(
        self,
        sample_shape: Sequence[int] = (),
        generator: torch.Generator | None = None,
        *,
        joint: bool = True,
    ) -> Tensor:
        """Return targets, noise included: ``(*sample_shape, ..., K)``.

        The rows of a draw share their epistemic error, so the intervals of sums, differences and
        rankings include it. After ``add_error_bars``, a row's targets, pixels and time steps also
        move together as its errors do.

        Parameters
        ----------
        sample_shape : sequence of int
            How many draws to take of each target.
        generator : torch.Generator, optional
            The source of randomness; torch's global one by default.
        joint : bool
            If False, the rows are drawn independently, which is cheaper.
        """
        with torch.no_grad():
            return self.rsample(sample_shape, generator, joint=joint)

    def rsample(
        self,
        sample_shape: Sequence[int] = (),
        generator: torch.Generator | None = None,
        *,
        joint: bool = True,
    ) -> Tensor:
        """Return the draws of ``sample``, ``(*sample_shape, ..., K)``, with pathwise gradients.

        Parameters
        ----------
        sample_shape, generator, joint
            As in ``sample``.
        """
        marginal = self._marginal
        count = torch.Size(sample_shape).numel()
        if isinstance(marginal, Transformed):
            return marginal(marginal.base.rsample(sample_shape, generator, joint=joint))

        if marginal.needs_gradient:
            bytes_per_draw = 96 * marginal.locs.numel()
        else:
            bytes_per_draw = 32 * self.mean.numel()
        require(count * bytes_per_draw, self.mean.device, f"{count} draws", "Draw fewer.")
        coupling = self._coupling.suited_to(self._layout.inward(self.mean))
        sampler = Sampler(marginal, self.mean, self.stddev, self._family, self._layout, coupling)
        if joint and self._error is not None and count and self.mean.numel():
            draws = sampler.joint_rows(self._error, count, generator)
        elif joint and self._shares_components and isinstance(marginal, Mixture):
            draws = marginal.sample(count, generator, together=True)
        else:
            draws = sampler.independent_rows(count, generator)
        return draws.reshape((*sample_shape, *self.batch_shape))

    def transformed(self, transform: Transform) -> "HeteroscedasticPredictive":
        """Return the prediction in other units, such as those before a logarithm.

        The result has its own mean and two variances, and its draws are the transformed draws of
        this prediction. Unless this prediction is Gaussian, a transform that grows ever steeper is
        continued linearly, with its central slope, beyond the 0.1% and 99.9% quantiles. Otherwise a
        guess at the far tails would decide the moments.

        Parameters
        ----------
        transform : torch.distributions.Transform
            Increasing and elementwise. Its parameters may broadcast with the batch shape.
        """
        marginal = Transformed(self, straightened(transform, self))
        result = HeteroscedasticPredictive(*marginal.moments(), df=self.df)
        result._layout = self._layout
        result._coupling = self._coupling
        result._mixture = marginal
        return result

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
        new._layout = self._layout
        new._coupling = self._coupling
        new._shares_components = self._shares_components
        if new.batch_shape[-len(self.batch_shape) :] == self.batch_shape:
            new._error = self._error
        if self._mixture is not None or self._components is not None:
            new._mixture = self._marginal.expand(new.batch_shape)
        return new

    def __repr__(self) -> str:
        tails = "" if self._family == GAUSSIAN else f", df={self.df:g}"
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)}{tails})"
