"""Student-t noise, scaled to variance 1."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from .noise import GAUSSIAN, NoiseFamily


@dataclass(frozen=True)
class StudentT(NoiseFamily):
    """The Student-t distribution, times ``sqrt((df - 2) / df)`` so that its variance is 1."""

    df: float
    constant: float = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 2 < self.df < math.inf:
            raise ValueError(
                f"`df` must be finite and above 2, where a Student-t has a variance, not "
                f"{self.df}. Pass a number such as 4, or use Gaussian noise for an infinite one."
            )
        df = float(self.df)
        object.__setattr__(self, "df", df)
        object.__setattr__(self, "constant", math.log(math.sqrt(df - 2) * _half_beta(df / 2)))

    @property
    def fisher(self) -> tuple[float, float]:
        df = self.df
        return df / (df - 2) * (df + 1) / (df + 3), 0.5 * df / (df + 3)

    @property
    def entropy(self) -> float:
        df = self.df
        if df > 1e4:  # The digammas cancel, and their series is exact to rounding.
            gap = (1 + 0.5 / df) / df
        else:
            gap = float(special.digamma((df + 1) / 2) - special.digamma(df / 2))
        return self.constant + 0.5 * (df + 1) * gap

    @property
    def mean_difference(self) -> float:
        df = self.df
        return 4 * math.sqrt(df - 2) / (df - 1) * _half_beta(df - 0.5) / _half_beta(df / 2) ** 2

    def energy(self, squares: Tensor) -> Tensor:
        return 0.5 * (self.df + 1) * torch.log1p(squares / (self.df - 2))

    def score(self, residual: Tensor, precision: Tensor) -> Tensor:
        return (self.df + 1) * residual / (self.df - 2 + precision * residual.square())

    def cdf(self, z: Tensor) -> Tensor:
        return _ScipyCdf.apply(z, self, False)

    def icdf(self, level: Tensor) -> Tensor:
        return _ScipyCdf.apply(level, self, True)

    def mean_distance(self, z: Tensor) -> Tensor:
        df = self.df
        tail = torch.exp(-self.constant - (df - 1) / (df + 1) * self.energy(z.square()))
        return z * (2 * self.cdf(z) - 1) + 2 * (df - 2) / (df - 1) * tail

    def sample(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        # Bailey's polar method: torch's own Student-t and gamma samplers take no generator.
        exponential = torch.empty_like(like).exponential_(generator=generator)
        angle = torch.empty_like(like).uniform_(0, math.pi, generator=generator)
        return ((self.df - 2) * torch.expm1(2 / self.df * exponential)).sqrt() * angle.cos()

    @property
    def mean_scale(self) -> float:
        return math.sqrt((self.df - 2) / (2 * math.pi)) * _half_beta((self.df - 1) / 2)

    def sample_scale(self, like: Tensor, generator: torch.Generator | None = None) -> Tensor:
        gamma = torch._standard_gamma(torch.full_like(like, self.df / 2), generator=generator)
        return ((self.df - 2) / (2 * gamma)).sqrt()


def family_with(df: float) -> NoiseFamily:
    """Return the noise family with ``df`` degrees of freedom; the Gaussian for ``math.inf``."""
    return GAUSSIAN if df == math.inf else _student_t(float(df))


# Every prediction asks for its family, whose constant takes a call of SciPy.
_student_t = lru_cache(maxsize=64)(StudentT)


def _half_beta(a: float) -> float:
    """Return the beta function ``B(a, 1/2)``, without the cancellation of two large log-gammas."""
    return math.sqrt(math.pi) / float(special.poch(a, 0.5))


class _ScipyCdf(torch.autograd.Function):
    """SciPy's Student-t CDF or its inverse, in float64, differentiated through the density."""

    @staticmethod
    def forward(values: Tensor, family: StudentT, inverse: bool) -> Tensor:
        df = family.df
        array = values.detach().cpu().double().numpy()
        scale = math.sqrt((df - 2) / df)
        if inverse:
            tail = np.minimum(array, 1 - array)
            size = np.where(tail == 0, np.inf, special.stdtrit(df, tail))
            result = np.copysign(scale * size, array - 0.5)
        else:
            result = special.stdtr(df, array / scale)
        return torch.as_tensor(result, device="cpu").to(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, StudentT, bool], output: Tensor) -> None:
        values, ctx.family, ctx.inverse = inputs
        z = output if ctx.inverse else values
        ctx.save_for_backward(z)
        ctx.save_for_forward(z)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        log_density = ctx.family.log_prob(ctx.saved_tensors[0])
        log_slope = -log_density if ctx.inverse else log_density
        return tangents[0] * log_slope.exp()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _ScipyCdf.jvp(ctx, *grads), None, None

    @staticmethod
    def vmap(
        info: object, in_dims: tuple[int | None, ...], *inputs: object
    ) -> tuple[Tensor, int | None]:
        return _ScipyCdf.apply(*inputs), in_dims[0]
