"""The quantiles of frozen error bars, in operations that can be exported."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._math.split import Components, Points

# So many bisections resolve any distribution in float32 and in float64.
_MOST_BISECTIONS = {4: 36, 8: 56}
# From within half a component's width, so many steps of Newton's method do.
_NEWTON_STEPS = {4: 3, 8: 5}


class SymmetricQuantiles(nn.Module):
    """Maps the three moments ``(..., K)`` of a network's own noise to quantiles ``(Q, ..., K)``."""

    noise: Tensor

    def __init__(self, standard: Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", standard)

    def forward(self, mean: Tensor, noise: Tensor, epistemic: Tensor, _: None) -> Tensor:
        return mean + (noise + epistemic).sqrt() * self.noise.reshape(-1, *[1] * mean.ndim)


class _Equation:
    """``2 cdf(y) - 2 level`` at ``y`` ``(Q, ..., K)``, for a mixture beside point masses."""

    def __init__(self, components: Components, points: Points | None, levels: Tensor) -> None:
        self.weights = components.weights.unsqueeze(1)
        self.locs = components.locs.unsqueeze(1)
        self.slopes = (2 * components.variances).rsqrt().unsqueeze(1)
        self.constant = 1 - 2 * levels
        self.points = points
        if points is not None:
            self.weights = self.weights * (1 - points.chances.sum(0))

    def value(self, y: Tensor) -> Tensor:
        excess = (self.weights * ((y - self.locs) * self.slopes).erf()).sum(0) + self.constant
        if self.points is None:
            return excess
        values = self.points.values.unsqueeze(1)
        chances = self.points.chances.unsqueeze(1)
        return excess + chances.where(values <= y, -chances).sum(0)

    def newton_step(self, y: Tensor) -> Tensor:
        z = (y - self.locs) * self.slopes
        excess = (self.weights * z.erf()).sum(0) + self.constant
        slope = (self.weights * self.slopes * (-z * z).exp()).sum(0)
        return y - (math.sqrt(math.pi) / 2) * excess / slope.clamp(min=1e-30)


class Quantiles(nn.Module):
    """Finds a ``NoiseModel``'s quantiles ``(Q, ..., K)`` in a fixed number of steps.

    The components' own quantiles bracket each one, and bisections narrow that bracket. If it starts
    at most ``span`` times as wide as the narrowest component, Newton's method soon takes over.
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
        equation = _Equation(components, points, self.levels.view(shape))
        if points is None:
            ends = equation.locs + self.scores.view(shape) / equation.slopes
        else:
            reach = 5 / equation.slopes
            values = points.values.expand_as(points.chances)
            ends = torch.cat([equation.locs - reach, equation.locs + reach, values.unsqueeze(1)])
        low = ends.amin(0)
        high = ends.amax(0)

        most = _MOST_BISECTIONS[mean.element_size()]
        is_smooth = len(self.bisections) < most
        for _ in range(min(most, len(self.bisections))):
            middle = low.lerp(high, 0.5)
            is_low = equation.value(middle) < 0
            low = middle.where(is_low, low)
            high = high.where(is_low, middle)
        y = high
        for _ in range(_NEWTON_STEPS[mean.element_size()] if is_smooth else 0):
            y = equation.newton_step(y).clamp(low, high)
        if points is not None:
            values = points.values.unsqueeze(1)
            y = values.where((low <= values) & (values <= high), y).amin(0)
        return model.clipped(y)
