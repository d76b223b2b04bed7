"""The diagonal of the curvature."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .base import Curvature, Posterior, Root, product_dtype, scaled_root


class DiagPosterior(Posterior):
    """A posterior with independent weights. ``sizes`` splits ``variance`` ``(P,)`` by tensor."""

    def __init__(self, variance: Tensor, sizes: list[int]) -> None:
        self.variances = variance.split(sizes)
        self.std = variance.sqrt()

    def whiten(self, rows: Tensor) -> Tensor:
        return (rows * self.std).to(rows.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        return (noise * self.std).to(noise.dtype)

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        parts = [
            scaled_root(grads, inputs, variance, jacobian.by_target)
            for (grads, inputs), variance in zip(jacobian.blocks, self.variances)
        ]
        yield Root(torch.cat(parts, -1), jacobian.by_target)


class DiagCurvature(Curvature):
    """A diagonal curvature. ``sums`` holds one tensor, the diagonal ``(P,)``."""

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device, groups: int = 1) -> None:
        super().__init__(shapes, device)
        self._sums = [self._zeros(self.size)]

    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        start = 0
        total = self._sums[0]
        shared = units = None  # A weight and its bias hold the same grads.
        for grads, inputs in jacobian.blocks:
            if units is None or grads is not shared:
                shared = grads
                units = jacobian.per_unit(grads * grads).T
            part = units.sum(1) if inputs is None else (units @ inputs.square()).view(-1)
            total[start : start + len(part)].add_(part)
            start += len(part)

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        return (scale * self.sums[0] + prior) @ offset.square()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return (scale * self.sums[0] + prior).log().sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Posterior:
        variance = 1 / (scale * self.sums[0] + prior)
        return DiagPosterior(variance.to(product_dtype(variance, dtype)), self.sizes)
