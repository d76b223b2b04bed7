"""Predictive quantiles, in operations that can be exported.

In shapes, ``Q`` counts the probabilities at which quantiles are wanted.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._math.split import Components, PointMasses

# The number of bisections that resolve any distribution, by the bytes of the dtype.
_MOST_BISECTIONS = {4: 36, 8: 56}
# The number of Newton steps that suffice from within half a component's width, by the same key.
_NEWTON_STEPS = {4: 3, 8: 5}


class SymmetricQuantiles(nn.Module):
    """Maps a mean, a noise variance and an epistemic variance to ``Q`` predictive quantiles.

    The inputs are ``(..., K)`` and the result is ``(Q, ..., K)``. It serves a network that predicts
    its own noise. ``standard`` ``(Q,)`` has the quantiles of the Gaussian or Student-t noise at
    unit variance, which are scaled by the predictive standard deviation.
    """

    noise: Tensor

    def __init__(self, standard: Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", standard)

    def forward(self, mean: Tensor, noise: Tensor, epistemic: Tensor, _: None) -> Tensor:
        return mean + (noise + epistemic).sqrt() * self.noise.reshape(-1, *[1] * mean.ndim)


class _QuantileEquation:
    """The function ``2 cdf(y) - 2 level``, whose roots ``y`` ``(Q, ..., K)`` are the quantiles.

    ``levels`` has the ``Q`` probabilities. The distribution is a mixture of the Gaussian
    ``components`` and any point masses ``points``.
    """

    def __init__(self, components: Components, points: PointMasses | None, levels: Tensor) -> None:
        self.weights = components.weights.unsqueeze(1)
        self.locs = components.locs.unsqueeze(1)
        self.slopes = (2 * components.variances).rsqrt().unsqueeze(1)
        self.constant = 1 - 2 * levels
        self.points = points
        if points is not None:
            self.weights = self.weights * (1 - points.chances.sum(0))

    def value(self, y: Tensor) -> Tensor:
        """Return ``2 cdf(y) - 2 p``, which is negative for ``y`` below the ``p``-quantile."""
        excess = (self.weights * ((y - self.locs) * self.slopes).erf()).sum(0) + self.constant
        if self.points is None:
            return excess
        values = self.points.values.unsqueeze(1)
        masses = self.points.chances.unsqueeze(1)
        return excess + masses.where(values <= y, -masses).sum(0)

    def newton_step(self, y: Tensor) -> Tensor:
        """Return ``y`` after one Newton step towards the quantiles of a Gaussian mixture.

        The mixture must have no point masses.
        """
        z = (y - self.locs) * self.slopes
        excess = (self.weights * z.erf()).sum(0) + self.constant
        slope = (self.weights * self.slopes * (-z * z).exp()).sum(0)
        return y - (math.sqrt(math.pi) / 2) * excess / slope.clamp(min=1e-30)


class Quantiles(nn.Module):
    """Finds the quantiles of a predictive Gaussian mixture in a fixed number of steps.

    The result is ``(Q, ..., K)`` for the ``Q`` probabilities ``levels``. The components' quantiles
    bracket the mixture's, and bisection narrows that bracket. ``span`` bounds the bracket's initial
    width, relative to the width of the narrowest component. If ``span`` is small enough, Newton's
    method takes over after a few bisections.
    """

    levels: Tensor
    scores: Tensor
    bisections: Tensor

    def __init__(self, levels: Tensor, dtype: torch.dtype, span: float) -> None:
        super().__init__()
        # The count is a buffer's length, so that a state which needs another count does not load.
        count = math.ceil(min(math.log2(2 * span), max(_MOST_BISECTIONS.values())))
        self.register_buffer("bisections", torch.arange(count, device=levels.device))
        self.register_buffer("levels", levels.to(dtype, copy=True))
        self.register_buffer("scores", (2 * levels - 1).erfinv().to(dtype))

    def forward(self, mean: Tensor, parameters: Tensor, posterior: Tensor, model: Any) -> Tensor:
        components, points = model.parts(mean, parameters, posterior)
        shape = (-1, *[1] * mean.ndim)
        equation = _QuantileEquation(components, points, self.levels.view(shape))
        if points is None:
            ends = equation.locs + self.scores.view(shape) / equation.slopes
        else:
            reach = 5 / equation.slopes
            values = points.values.expand_as(points.chances)
            ends = torch.cat([equation.locs - reach, equation.locs + reach, values.unsqueeze(1)])
        low = ends.amin(0)
        high = ends.amax(0)

        most = _MOST_BISECTIONS[mean.element_size()]
        uses_newton = len(self.bisections) < most
        for _ in range(min(most, len(self.bisections))):
            middle = low.lerp(high, 0.5)
            is_low = equation.value(middle) < 0
            low = middle.where(is_low, low)
            high = high.where(is_low, middle)

        y = high
        if uses_newton:
            for _ in range(_NEWTON_STEPS[mean.element_size()]):
                y = equation.newton_step(y).clamp(low, high)
        if points is not None:  # A point mass within the bracket is the quantile.
            values = points.values.unsqueeze(1)
            y = values.where((low <= values) & (values <= high), y).amin(0)
        return model.clipped(y)
