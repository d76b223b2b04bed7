"""The distribution that every prediction returns."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .memory import require
from .mixture import Mixture
from .natural import match_targets


class HeteroscedasticPredictive(Distribution):
    """The predictive distribution of each target, with batch shape ``(..., K)``.

    Its density is Gaussian, or a mixture of Gaussians where it comes from sampling, quadrature
    or several networks. Targets are described one at a time; ``la(x)`` gives their covariance.

    Parameters
    ----------
    mean, aleatoric_variance, epistemic_variance : Tensor
        The three moments, of one shape. Built from these, the distribution is Gaussian.

    Attributes
    ----------
    aleatoric_variance : Tensor
        Noise in the data, which more rows would not remove.
    epistemic_variance : Tensor
        Uncertainty about the mean, which more rows would shrink.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(
        self, mean: Tensor, aleatoric_variance: Tensor, epistemic_variance: Tensor
    ) -> None:
        if not mean.shape == aleatoric_variance.shape == epistemic_variance.shape:
            raise ValueError("The mean and the two variances must have one shape, (..., K).")
        self._mean = mean
        self.aleatoric_variance = aleatoric_variance
        self.epistemic_variance = epistemic_variance
        self._components: Callable[[], Mixture] | None = None
        super().__init__(mean.shape, validate_args=False)

    def _with_density(self, components: Callable[[], Mixture]) -> Self:
        """Replace the Gaussian density by a mixture, which is built on first use."""
        self._components = components
        return self

    @cached_property
    def _mixture(self) -> Mixture:
        if self._components is not None:
            return self._components()
        return Mixture(self.mean.new_ones(1), self.mean.unsqueeze(-1), self.stddev.unsqueeze(-1))

    @property
    def mean(self) -> Tensor:
        """The predictive mean."""
        return self._mean

    @property
    def variance(self) -> Tensor:
        """The sum of the aleatoric and the epistemic variance; ``stddev`` is its root."""
        return self.aleatoric_variance + self.epistemic_variance

    def _align(self, value: Any) -> Tensor:
        """Accept a scalar, one value per target, or a stack of either; refuse other broadcasts."""
        value = as_like(value, self.mean)
        shape = self.batch_shape
        trailing = zip(value.shape[value.ndim - len(shape) :], shape)
        stacked = value.ndim > len(shape) and all(own in (1, size) for own, size in trailing)
        return value if value.ndim == 0 or stacked else match_targets(value, shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density of each target, constants included."""
        return self._mixture.log_prob(self._align(value))

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability of a target at or below ``value``."""
        return self._mixture.cdf(self._align(value))

    def icdf(self, value: Tensor | float) -> Tensor:
        """Return the quantile at the probability ``value``."""
        level = self._align(value)
        if not ((level >= 0) & (level <= 1)).all():
            raise ValueError("`icdf` takes probabilities between 0 and 1.")
        return self._mixture.icdf(level)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)``, the central interval that holds the mass ``level``."""
        check_level(level)
        return self.icdf((1 - level) / 2), self.icdf((1 + level) / 2)

    def crps(self, y: Tensor) -> Tensor:
        """Return the continuous ranked probability score of each target; lower is better."""
        return self._mixture.crps(self._align(y))

    def sample(
        self, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw targets, noise included, independently per element: ``(*sample_shape, ..., K)``."""
        count = torch.Size(sample_shape).numel()
        require(32 * count * self.mean.numel(), self.mean.device, f"{count} draws", "Draw fewer.")
        with torch.no_grad():
            draws = self._mixture.sample(count, generator)
        return draws.reshape((*sample_shape, *self.batch_shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


def as_like(values: Any, other: Tensor) -> Tensor:
    """Return numbers, an array, a Series or a DataFrame as a tensor like ``other``."""
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = values.__array__().copy()
    return torch.as_tensor(values, dtype=other.dtype, device=other.device)


def check_level(level: float) -> None:
    """Raise unless ``level`` can be the coverage of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie strictly between 0 and 1, such as 0.9, not {level}.")


def from_draws(means: Tensor, variances: Tensor) -> HeteroscedasticPredictive:
    """Return the equal mixture of ``S`` Gaussians, given as ``(S, ..., K)``."""
    count = len(means)
    epistemic = means.var(0) if count > 1 else torch.zeros_like(means[0])
    weights = means.new_full((count,), 1 / count)
    components = partial(Mixture, weights, means.movedim(0, -1), variances.sqrt().movedim(0, -1))
    result = HeteroscedasticPredictive(means.mean(0), variances.mean(0), epistemic)
    return result._with_density(components)


def from_members(
    weights: Tensor, members: Sequence[HeteroscedasticPredictive]
) -> HeteroscedasticPredictive:
    """Return the weighted mixture of Gaussian predictives; their disagreement is epistemic."""
    means, aleatoric, epistemic = (
        torch.stack([getattr(member, name) for member in members], -1)
        for name in ("mean", "aleatoric_variance", "epistemic_variance")
    )
    mean = means @ weights
    spread = epistemic + (means - mean.unsqueeze(-1)).square()
    result = HeteroscedasticPredictive(mean, aleatoric @ weights, spread @ weights)
    return result._with_density(partial(Mixture, weights, means, (aleatoric + epistemic).sqrt()))
