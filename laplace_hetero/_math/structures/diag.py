"""The diagonal of the curvature."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..jacobian import Jacobian
from .base import Curvature, Posterior, Root, scaled_root


class DiagPosterior(Posterior):
    def __init__(self, variance: Tensor, sizes: list[int]) -> None:
        self.variances = variance.split(sizes)
        self.std = variance.sqrt()

    def whiten(self, rows: Tensor) -> Tensor:
        return rows * self.std

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self.std

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        parts = [
            scaled_root(grads, inputs, variance, jacobian.by_target)
            for (grads, inputs), variance in zip(jacobian.blocks, self.variances)
        ]
        yield Root(torch.cat(parts, -1), jacobian.by_target)


class DiagCurvature(Curvature):
    """``sums`` is the diagonal alone, ``(P,)``."""

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device, groups: int = 1) -> None:
        super().__init__(shapes, device)
        self.sums = [self._zeros(self.size)]

    def add(self, jacobian: Jacobian) -> None:
        shared = units = None  # A weight and its bias hold the same grads.
        for (grads, inputs), total in zip(jacobian.blocks, self.sums[0].split(self.sizes)):
            if units is None or grads is not shared:
                shared, units = grads, jacobian.per_unit(grads.square())
            total += units.sum(0) if inputs is None else (units.T @ inputs.square()).flatten()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return (scale * self.sums[0] + prior).log().sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Posterior:
        return DiagPosterior((1 / (scale * self.sums[0] + prior)).to(dtype), self.sizes)
