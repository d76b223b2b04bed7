"""The interface of symmetric noise with mean 0 and variance 1, and its Gaussian case.

A target is ``mean + z / sqrt(tau)``, where ``z`` is the noise and ``tau`` the precision. Every
method acts elementwise and keeps its argument's dtype and device.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class NoiseFamily(ABC):
    """A symmetric, unimodal distribution with mean 0 and variance 1.

    Instances are immutable, hashable, comparable and picklable.

    Attributes
    ----------
    df : float
        Degrees of freedom of the tails; ``math.inf`` for the Gaussian.
    constant : float
        The negative log density at 0, which ``energy`` and ``loss`` leave out.
    """

    df: float
    constant: float

    @property
    @abstractmethod
    def fisher(self) -> tuple[float, float]:
        """The constants ``(a, b)`` of the Fisher information.

        The Fisher is ``a tau dmean dmean^T + b dlog(tau) dlog(tau)^T``, where ``tau`` is the noise
        precision and ``d`` takes the gradient in the weights.
        """

    @property
    @abstractmethod
    def entropy(self) -> float:
        """The differential entropy, in nats."""

    @property
    @abstractmethod
    def mean_difference(self) -> float:
        """The mean distance ``E|Z - Z'|`` between two independent draws."""

    @abstractmethod
    def energy(self, squares: Tensor) -> Tensor:
        """Return the negative log density without its constant, at noise with these ``squares``."""

    @abstractmethod
    def score(self, residual: Tensor, precision: Tensor) -> Tensor:
        """Return the negative log-likelihood's derivative in the mean, over the precision.

        For the Gaussian that is ``residual = mean - y``; heavy tails shrink a large one.
        """

    @abstractmethod
    def cdf(self, z: Tensor) -> Tensor:
        """Return the probability of noise at or below ``z``."""

    @abstractmethod
    def icdf(self, level: Tensor) -> Tensor:
        """Return the quantile at the probability ``level``; infinite at 0 and 1."""

    @abstractmethod
    def mean_distance(self, z: Tensor) -> Tensor:
        """Return the mean distance ``E|Z - z|`` of the noise ``Z`` from ``z``."""

    @abstractmethod
    def sample(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return independent draws with the shape, dtype and device of ``like``."""

    def sample_scale(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Draw factors, shaped like ``like``, that turn standard normal draws into this noise."""
        return torch.ones_like(like)

    @property
    def mean_scale(self) -> float:
        """The mean of the random factor that turns a standard normal draw into this noise."""
        return 1.0

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the log density at ``z``, constant included."""
        return -self.constant - self.energy(z.square())

    def loss(self, mean: Tensor, precision: Tensor, y: Tensor) -> Tensor:
        """Return the negative log-likelihood of each target ``y``, without ``constant``."""
        return self.energy(precision * (y - mean).square()) - 0.5 * precision.log()


@dataclass(frozen=True)
class Gaussian(NoiseFamily):
    """The standard normal distribution."""

    df = math.inf
    constant = HALF_LOG_2PI

    @property
    def fisher(self) -> tuple[float, float]:
        return 1.0, 0.5

    @property
    def entropy(self) -> float:
        return HALF_LOG_2PI + 0.5

    @property
    def mean_difference(self) -> float:
        return 2 / math.sqrt(math.pi)

    def energy(self, squares: Tensor) -> Tensor:
        return 0.5 * squares

    def score(self, residual: Tensor, precision: Tensor) -> Tensor:
        return residual

    def cdf(self, z: Tensor) -> Tensor:
        return 0.5 * torch.erfc(-z / math.sqrt(2))

    def icdf(self, level: Tensor) -> Tensor:
        return torch.special.ndtri(level)

    def mean_distance(self, z: Tensor) -> Tensor:
        return z * torch.erf(z / math.sqrt(2)) + 2 * self.log_prob(z).exp()

    def sample(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return torch.empty_like(like).normal_(generator=generator)


GAUSSIAN = Gaussian()
