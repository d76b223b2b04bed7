"""A fitted mixture's mean, and its variance split into an aleatoric and an epistemic part."""

from typing import NamedTuple

import torch
from torch import Tensor

from .clipped import ClippedMixture
from .warp import Clip, Warp


class Split(NamedTuple):
    """A prediction's mean, aleatoric variance and epistemic variance, each ``(..., K)``.

    The epistemic variance has three terms: ``slope^2`` times the posterior variance of the
    network's mean, ``error^2`` for the mean's estimated bias, and a ``remainder`` for the error
    that draws of the weights do not produce.
    """

    mean: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    slope: Tensor | None = None
    error: Tensor | None = None
    remainder: Tensor | float = 0.0

    def with_remainder(self, remainder: Tensor) -> "Split":
        """Return the moments with the variance ``remainder`` moved from aleatoric to epistemic."""
        aleatoric = self.aleatoric - remainder
        epistemic = self.epistemic + remainder
        return self._replace(aleatoric=aleatoric, epistemic=epistemic, remainder=remainder)


class Components(NamedTuple):
    """The Gaussian components of a mixture, on the first axis: ``(M, ..., K)``.

    A component's variance is ``noise + shares * posterior + mean_errors^2``. ``posterior``
    ``(..., K)`` is the variance of the network's mean. The ``shares`` average to 1 under the
    ``weights``, and give the mean's error heavy tails too. ``mean_errors`` are estimates of that
    mean's bias, which count as epistemic.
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


class PointMasses(NamedTuple):
    """The values that a label takes with positive probability, ``(point masses, ..., K)``.

    ``chances`` are the estimated probabilities of the ``values``, and ``variances`` are the
    variances of those estimates.
    """

    values: Tensor
    chances: Tensor
    variances: Tensor


def split(
    components: Components,
    points: PointMasses | None,
    warp: Warp | Clip | None,
    noise_share: Tensor | None = None,
) -> Split:
    """Return the mean, aleatoric and epistemic variance of a Gaussian mixture with point masses.

    The ``warp``, an increasing map to the target's units, scales a component's noise and its
    posterior variance by the same factor, and requires the components' estimated biases,
    ``mean_errors``, to be 0. If ``noise_share`` is given, only that share of the mixture's own
    variance is aleatoric, and the rest counts as epistemic.
    """
    weights, means, noise, shares, posterior, mean_errors = components
    if warp is not None:
        before = components.variances
        means, after = warp.moments(means, before.sqrt())
        noise = noise * (after / before)
        shares = shares * (after / before)

    mean = (weights * means).sum(0)
    aleatoric = (weights * (noise + (means - mean).square())).sum(0)
    remainder = None
    if noise_share is not None:
        remainder = (1 - noise_share) * aleatoric
    gain = (weights * shares).sum(0)
    error = (weights * mean_errors).sum(0)
    squared_error = (weights * mean_errors**2).sum(0)

    if points is not None:
        values, probabilities, variances = points
        rest = (1 - probabilities.sum(0)).clamp(min=0)
        overall = rest * mean + (probabilities * values).sum(0)
        between = rest * (mean - overall).square()
        between = between + (probabilities * (values - overall).square()).sum(0)
        # This part of the variance between the outcomes is due to their uncertain probabilities.
        from_probabilities = (variances * (values - mean).square()).sum(0).minimum(between)
        aleatoric = rest * (aleatoric + (1 - rest) * gain * posterior)
        aleatoric = aleatoric + (between - from_probabilities)
        squared_error = rest * squared_error + from_probabilities
        gain = rest.square() * gain
        if remainder is not None:
            remainder = rest.square() * remainder
        mean = overall

    tiny = torch.finfo(mean.dtype).tiny  # The roots' gradients stay finite.
    epistemic = gain * posterior + squared_error
    error_size = (squared_error + tiny).sqrt()
    slope = (gain + tiny).sqrt()
    signed_error = error_size.where(error >= 0, -error_size)
    moments = Split(mean, aleatoric, epistemic, slope, signed_error)
    if remainder is None:
        return moments
    return moments.with_remainder(remainder)


def distribution(
    components: Components, points: PointMasses | None, warp: Warp | Clip
) -> ClippedMixture:
    """Return the distribution of a warped and clipped Gaussian mixture, plus point masses.

    ``warp`` is the increasing map from the ``components``' units to the target's.
    """
    parts = torch.broadcast_tensors(components.weights, components.locs, components.variances)
    weights, locs, variances = (part.movedim(0, -1) for part in parts)
    values = probabilities = locs[..., :0]
    if points is not None:
        values, order = points.values.expand_as(points.chances).movedim(0, -1).sort(-1)
        probabilities = points.chances.movedim(0, -1).gather(-1, order)
    return ClippedMixture(weights, locs, variances.sqrt(), values, probabilities, warp)
