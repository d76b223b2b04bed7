"""Constructors of ``HeteroscedasticPredictive`` from moments, components, draws or members."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .coupling import Coupling
from .layout import NATURAL, Layout
from .mean_error import MeanError
from .mixture import Mixture
from .noise import GAUSSIAN, NoiseFamily
from .predictive import HeteroscedasticPredictive, Marginal


def with_error(
    prediction: HeteroscedasticPredictive, error: MeanError | None
) -> HeteroscedasticPredictive:
    """Attach ``error``, a sampler of the predicted mean's epistemic error, in place.

    Joint draws use it to correlate their rows. Returns the same ``prediction``.
    """
    prediction._error = error
    return prediction


def with_lazy_marginal(
    prediction: HeteroscedasticPredictive, build: Callable[[], Marginal]
) -> HeteroscedasticPredictive:
    """Attach a function that builds the marginal distribution on first use, in place.

    Returns the same ``prediction``.
    """
    prediction._components = build
    return prediction


def in_layout(
    moments: Sequence[Tensor],
    marginal: Marginal | None,
    df: float,
    layout: Layout,
    coupling: Coupling,
) -> HeteroscedasticPredictive:
    """Return a predictive whose tensors have the ``layout`` of the model's output.

    The ``moments`` are the mean, the aleatoric and the epistemic variance, each ``(..., K)``. The
    ``marginal`` must already be in the model's layout. If it is None, the predictive is the
    Gaussian or Student-t with those moments.
    """
    result = HeteroscedasticPredictive(*map(layout.outward, moments), df=df)
    result._layout = layout
    result._coupling = coupling
    result._mixture = marginal
    return result


def from_marginal(moments: Sequence[Tensor], marginal: Marginal) -> HeteroscedasticPredictive:
    """Return a predictive ``(..., K)`` whose elements follow the distribution ``marginal``.

    The ``moments`` are its mean, its aleatoric variance and its epistemic variance.
    """
    return in_layout(moments, marginal, math.inf, NATURAL, Coupling())


def from_components(
    moments: tuple[Tensor, Tensor, Tensor],
    components: Callable[[NoiseFamily], Marginal],
    family: NoiseFamily = GAUSSIAN,
) -> HeteroscedasticPredictive:
    """Return a predictive ``(..., K)`` whose density is a mixture.

    Parameters
    ----------
    moments : tuple of Tensor
        The mean, the aleatoric and the epistemic variance, each ``(..., K)``.
    components : callable
        Builds the mixture from the ``family`` when the density is first needed.
    family : NoiseFamily
        The components' standardized distribution.
    """
    result = HeteroscedasticPredictive(*moments, df=family.df)
    return with_lazy_marginal(result, partial(components, family))


def from_draws(
    means: Tensor, variances: Tensor, family: NoiseFamily = GAUSSIAN
) -> HeteroscedasticPredictive:
    """Return the equally weighted mixture ``(..., K)`` over ``S`` draws of the weights.

    Parameters
    ----------
    means, variances : Tensor
        The mean and the noise variance under each draw, each ``(S, ..., K)``.
    family : NoiseFamily
        The components' standardized distribution.
    """
    count = len(means)
    epistemic = means.var(0) if count > 1 else torch.zeros_like(means[0])
    weights = means.new_full((count,), 1 / count)
    components = partial(Mixture, weights, means.movedim(0, -1), variances.sqrt().movedim(0, -1))
    moments = means.mean(0), variances.mean(0), epistemic
    result = from_components(moments, components, family)
    result._shares_components = True
    return result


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
    dfs = {member.df for member in members}
    if len(dfs) > 1:
        raise ValueError(
            f"The members have different degrees of freedom, {sorted(dfs)}, but a mixture has one "
            "noise family. Fit them all with the same likelihood."
        )

    means = torch.stack([member.mean for member in members], -1)
    aleatoric = torch.stack([member.aleatoric_variance for member in members], -1)
    epistemic = torch.stack([member.epistemic_variance for member in members], -1)
    mean = means @ weights
    spread = epistemic + (means - mean.unsqueeze(-1)).square()
    components = partial(Mixture, weights, means, (aleatoric + epistemic).sqrt())
    moments = mean, aleatoric @ weights, spread @ weights
    return from_components(moments, components, members[0]._family)
