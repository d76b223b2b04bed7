"""Building a predictive distribution from its parts."""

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
from .predictive import HeteroscedasticPredictive, Law


def with_error(
    prediction: HeteroscedasticPredictive, error: MeanError | None
) -> HeteroscedasticPredictive:
    """Let the rows of a new prediction share this error of their mean, and return it."""
    prediction._error = error
    return prediction


def with_later_law(
    prediction: HeteroscedasticPredictive, build: Callable[[], Law]
) -> HeteroscedasticPredictive:
    """Let a new prediction ``build`` its law when that is first needed, and return it."""
    prediction._components = build
    return prediction


def arranged(
    moments: Sequence[Tensor], law: Law | None, df: float, layout: Layout, coupling: Coupling
) -> HeteroscedasticPredictive:
    """Return a predictive in a model's own layout, which the ``law`` already has."""
    result = HeteroscedasticPredictive(*map(layout.outward, moments), df=df)
    result._layout = layout
    result._coupling = coupling
    result._mixture = law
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
    return with_later_law(result, partial(components, family))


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
    result = from_components((means.mean(0), variances.mean(0), epistemic), components, family)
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
