"""The quantiles of frozen error bars, in operations that can be exported."""

from typing import Any

import torch
from torch import Tensor, nn


class SymmetricQuantiles(nn.Module):
    """Maps the three moments ``(..., K)`` of a network's own noise to quantiles ``(Q, ..., K)``."""

    noise: Tensor

    def __init__(self, standard: Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", standard)

    def forward(self, mean: Tensor, noise: Tensor, epistemic: Tensor, _: None) -> Tensor:
        return mean + (noise + epistemic).sqrt() * self.noise.reshape(-1, *[1] * mean.ndim)


class Quantiles(nn.Module):
    """Finds a ``NoiseModel``'s quantiles ``(Q, ..., K)`` by a fixed number of bisections."""

    levels: Tensor

    def __init__(self, levels: Tensor) -> None:
        super().__init__()
        self.register_buffer("levels", levels)

    def forward(self, mean: Tensor, parameters: Tensor, posterior: Tensor, model: Any) -> Tensor:
        components, exact = model.parts(mean, parameters, posterior)
        levels = self.levels.view(-1, *[1] * mean.ndim)
        weights, locs = components.weights.unsqueeze(1), components.locs.unsqueeze(1)
        scales = (2 * components.variances).sqrt().unsqueeze(1)
        low, high = (locs - 5 * scales).amin(0), (locs + 5 * scales).amax(0)
        if exact is not None:
            values, chances = exact.values.unsqueeze(1), exact.chances.unsqueeze(1)
            weights = weights * (1 - chances.sum(0))
            low, high = low.minimum(values.amin(0)), high.maximum(values.amax(0))

        def cdf(y: Tensor) -> Tensor:
            below = (weights * (1 + torch.erf((y - locs) / scales))).sum(0) / 2
            return below if exact is None else below + (chances * (values <= y)).sum(0)

        for _ in range(36 if mean.dtype == torch.float32 else 56):
            middle = (low + high) / 2
            is_low = cdf(middle) < levels
            low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
        if exact is not None:
            on = (low <= values) & (values <= high)
            high = torch.where(on, values, high).amin(0)
        return model.clipped(high)
