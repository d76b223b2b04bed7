"""From components and point masses to a prediction's mean, and its variance in two parts."""

from typing import NamedTuple

import torch
from torch import Tensor

from .clipped import ClippedMixture
from .warp import Clip, Warp


class Split(NamedTuple):
    """A prediction's three moments, each ``(..., K)``.

    The epistemic variance is ``slope^2`` times the posterior's, plus ``error^2`` for a known
    error of the mean, plus a ``remainder`` that the posterior does not span.
    """

    mean: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    slope: Tensor | None = None
    error: Tensor | None = None
    remainder: Tensor | float = 0.0

    def with_remainder(self, remainder: Tensor) -> "Split":
        """Return it with this much of the aleatoric variance counted as epistemic."""
        aleatoric = self.aleatoric - remainder
        epistemic = self.epistemic + remainder
        return self._replace(aleatoric=aleatoric, epistemic=epistemic, remainder=remainder)


class Components(NamedTuple):
    """The Gaussians of a mixture on the first axis, ``(M, ..., K)``.

    Each has the variance ``noise + shares * posterior``, where ``posterior`` ``(..., K)`` is the
    variance of the mean. The ``shares`` average to 1, and give that error heavy tails too. The
    square of a known error of the mean, in ``mean_errors``, is added too, and counts as epistemic.
    """

    weights: Tensor
    locs: Tensor
    noise: Tensor
    shares: Tensor
    posterior: Tensor
    mean_errors: Tensor | float = 0.0

    @property
    def variances(self) -> Tensor:
        return self.noise + self.shares * self.posterior + self.mean_errors**2


class Points(NamedTuple):
    """Point masses on the first axis, ``(A, ..., K)``, with the variances of their chances."""

    values: Tensor
    chances: Tensor
    variances: Tensor


def split(
    components: Components,
    points: Points | None,
    warp: Warp | Clip | None,
    noise_share: Tensor | None = None,
) -> Split:
    """Return the moments of the distribution that ``distribution`` gives for the same parts.

    A warp changes both parts of a component's variance alike. It takes no ``mean_errors``. Of the
    components' own spread, only the ``noise_share`` is aleatoric.
    """
    weights, means, noise, shares, posterior, mean_errors = components
    if warp is not None:
        before = components.variances
        means, after = warp.moments(means, before.sqrt())
        noise = noise * (after / before)
        shares = shares * (after / before)
    mean = (weights * means).sum(0)
    aleatoric = (weights * (noise + (means - mean).square())).sum(0)
    remainder = None if noise_share is None else (1 - noise_share) * aleatoric
    gain = (weights * shares).sum(0)
    error = (weights * mean_errors).sum(0)
    doubt = (weights * mean_errors**2).sum(0)
    if points is not None:
        values, chances, variances = points
        rest = (1 - chances.sum(0)).clamp(min=0)
        overall = rest * mean + (chances * values).sum(0)
        between = rest * (mean - overall).square() + (chances * (values - overall).square()).sum(0)
        # Of the variance between the outcomes, this much is doubt about their chances.
        of_chances = (variances * (values - mean).square()).sum(0).minimum(between)
        aleatoric = rest * (aleatoric + (1 - rest) * gain * posterior) + (between - of_chances)
        doubt = rest * doubt + of_chances
        gain = rest.square() * gain
        remainder = None if remainder is None else rest.square() * remainder
        mean = overall
    tiny = torch.finfo(mean.dtype).tiny  # The roots' gradients stay finite.
    epistemic = gain * posterior + doubt
    size = (doubt + tiny).sqrt()
    found = Split(mean, aleatoric, epistemic, (gain + tiny).sqrt(), size.where(error >= 0, -size))
    return found if remainder is None else found.with_remainder(remainder)


def distribution(
    components: Components, points: Points | None, warp: Warp | Clip
) -> ClippedMixture:
    """Return the distribution that has these parts."""
    parts = torch.broadcast_tensors(components.weights, components.locs, components.variances)
    weights, locs, variances = (part.movedim(0, -1) for part in parts)
    values = chances = locs[..., :0]
    if points is not None:
        values, order = points.values.expand_as(points.chances).movedim(0, -1).sort(-1)
        chances = points.chances.movedim(0, -1).gather(-1, order)
    return ClippedMixture(weights, locs, variances.sqrt(), values, chances, warp)
