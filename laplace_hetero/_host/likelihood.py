"""Gaussian and Student-t noise on natural parameters, as laplace-torch likelihoods."""

import math
from inspect import getattr_static
from typing import ClassVar

import torch
from laplace.likelihoods import Likelihood
from torch import Tensor, nn

from .._math import natural
from .._math.noise import GAUSSIAN, NoiseFamily
from .._math.student_t import StudentT

NAME = "heteroscedastic_regression"

# The attributes of a likelihood that a subclass must not override. A fit derives them all from
# `family`, so it would ignore an override.
_MATHEMATICS = (
    "distribution",
    "fit_likelihood",
    "inverse_link",
    "is_gaussian",
    "log_normalizer",
    "loss",
    "loss_factor",
    "loss_fn",
    "n_observations",
    "output_gradient",
    "output_hessian",
    "predictive_likelihood",
    "sample",
)


class NaturalLikelihood(Likelihood):
    """A likelihood of ``K`` targets whose means and variances the model's ``2K`` outputs give."""

    family: NoiseFamily  # The distribution of the standardized noise.

    def check_targets(self, f: Tensor, y: Tensor) -> None:
        """Raise unless the targets ``y`` have the shape that the outputs ``f`` predict."""
        natural.targets_for(natural.check_layout(f), y)

    def log_normalizer(self, n_obs: int, n_outputs: int, sigma_noise: Tensor | float) -> Tensor:
        """Return the log-density's normalizing constant, which the loss leaves out, summed up.

        The sum is over ``n_obs`` rows (or positions of sequences or images) of ``K`` targets, and
        ``n_outputs`` is ``2K``. ``sigma_noise`` gives only the result's shape: the model predicts
        the noise.
        """
        targets = natural.count_targets(torch.empty(0, n_outputs))
        return (
            n_obs * targets * self.family.constant * torch.ones_like(torch.as_tensor(sigma_noise))
        )

    def output_hessian(self, f: Tensor, y: Tensor | None = None) -> Tensor:
        """Return the Fisher information ``(..., 2K, 2K)`` in the natural parameters ``f``.

        For Gaussian noise, it is the loss's Hessian. ``f`` is ``(..., 2K)``. ``y`` is not used: the
        Fisher is an expectation over it.
        """
        mean, precision = natural.mean_and_precision(f.reshape(-1, f.shape[-1]))
        rows = natural.fisher_directions(mean, precision, self.family)
        blocks = torch.einsum("nrck,nrdk->ncdk", rows, rows)
        return torch.diag_embed(blocks, dim1=2, dim2=4).reshape(*f.shape, f.shape[-1])

    def output_gradient(self, f: Tensor, y: Tensor) -> Tensor:
        """Return the loss's gradient in the natural parameters ``f``, ``(..., 2K)``, at ``y``."""
        mean, precision = natural.mean_and_precision(f.reshape(-1, f.shape[-1]))
        y = natural.targets_for(f, y).reshape(mean.shape)
        return natural.gradient_direction(mean, precision, y, self.family).reshape(f.shape)


class NaturalGaussianLikelihood(NaturalLikelihood):
    """A Gaussian over ``K`` targets whose natural parameters are the model's ``2K`` outputs.

    ``Laplace`` and ``marglik_training`` take it, or the string ``"heteroscedastic_regression"``.
    The classes of laplace-torch, such as ``FullLaplace``, do not split the variance into aleatoric
    and epistemic parts with it.
    """

    name: ClassVar[str] = NAME
    family: NoiseFamily = GAUSSIAN

    def distribution(self, f: Tensor) -> torch.distributions.Normal:
        """Return the targets' distribution, ``(..., K)``, given the outputs ``f``."""
        mean, precision = natural.mean_and_precision(natural.check_layout(f))
        return torch.distributions.Normal(mean, precision.rsqrt(), validate_args=False)

    def loss_fn(self, reduction: str = "sum") -> nn.Module:
        """Return the loss of ``(eta, y, weight=None)``, reduced by "sum", "mean" or "none".

        ``eta`` is the model's output, the natural parameters.
        """
        return natural.NaturalGaussianNLLLoss(reduction=reduction)


class StudentTLikelihood(NaturalLikelihood):
    """A Student-t over ``K`` targets, for noise with outliers or heavy tails.

    The model's ``2K`` outputs mean what they do for the Gaussian, ``mean / var`` and
    ``-1 / (2 var)``. ``var`` is the noise's variance, not the square of the Student-t's scale.

    Parameters
    ----------
    df : float
        Degrees of freedom, finite and above 2. Fewer give heavier tails.
    """

    name: ClassVar[str] = "heteroscedastic_student_t"

    def __init__(self, df: float) -> None:
        self.family = StudentT(df)

    @property
    def df(self) -> float:
        """The degrees of freedom."""
        return self.family.df

    def hyperparameters(self) -> dict[str, float]:
        """Return the arguments that build an equal likelihood."""
        return {"df": self.df}

    def distribution(self, f: Tensor) -> torch.distributions.StudentT:
        """Return the targets' distribution, ``(..., K)``, given the outputs ``f``."""
        mean, precision = natural.mean_and_precision(natural.check_layout(f))
        scale = math.sqrt((self.df - 2) / self.df) * precision.rsqrt()
        return torch.distributions.StudentT(self.df, mean, scale, validate_args=False)

    def loss_fn(self, reduction: str = "sum") -> nn.Module:
        """Return the loss of ``(eta, y, weight=None)``, reduced by "sum", "mean" or "none".

        ``eta`` is the model's output, the natural parameters.
        """
        return natural.NaturalNLLLoss(self.family, reduction=reduction)


def is_ours(likelihood: object) -> bool:
    """Return whether an argument is, or names, one of this package's likelihoods."""
    named = isinstance(likelihood, str) and likelihood == NAME
    return named or isinstance(likelihood, NaturalLikelihood)


def likelihood_for(family: NoiseFamily) -> NaturalLikelihood:
    """Return the likelihood object for a noise distribution ``family``, Gaussian or Student-t."""
    if family == GAUSSIAN:
        return NaturalGaussianLikelihood()
    return StudentTLikelihood(family.df)


def as_likelihood(likelihood: object) -> NaturalLikelihood:
    """Return the likelihood that an argument is or names.

    Raise if it is not one of this package's, or overrides a method that the fit would ignore.
    """
    if not is_ours(likelihood):
        raise ValueError(
            f"`likelihood` must be {NAME!r}, a NaturalGaussianLikelihood or a StudentTLikelihood, "
            f"not {likelihood!r}. For any other, use `laplace.Laplace`."
        )
    if not isinstance(likelihood, NaturalLikelihood):
        return NaturalGaussianLikelihood()

    stock = type(likelihood_for(likelihood.family))
    overridden = ["family"]
    if isinstance(likelihood, stock):
        overridden = [
            name
            for name in _MATHEMATICS
            if getattr_static(likelihood, name) is not getattr_static(stock, name)
        ]
    if overridden:
        raise ValueError(
            f"This {type(likelihood).__name__} overrides `{'`, `'.join(overridden)}`, which the "
            "fit would ignore, since it uses its own closed forms. Remove the override (to scale "
            "the likelihood, use `temperature` or row weights), or pass the likelihood to a class "
            "of laplace-torch, such as `FullLaplace`."
        )
    return likelihood
