"""A posterior's spread about other weights than its own mean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .base import Posterior, Root


class WidenedPosterior(Posterior):
    """The covariance of ``base`` plus ``offset offset^T``. Its root has one more column."""

    def __init__(self, base: Posterior, offset: Tensor) -> None:
        self.base = base
        self.offset = offset

    def whiten(self, rows: Tensor) -> Tensor:
        along = (rows.to(self.offset.dtype) @ self.offset).to(rows.dtype)
        return torch.cat([self.base.whiten(rows), along.unsqueeze(-1)], -1)

    def colour(self, noise: Tensor) -> Tensor:
        return self.base.colour(noise[..., :-1]) + (noise[..., -1:] * self.offset).to(noise.dtype)

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        for chunk in jacobian.chunks(jacobian.units * jacobian.groups):
            along = chunk.times(self.offset.unsqueeze(1))
            start = 0
            for values, _ in self.base.roots(chunk.expanded()):
                own = along[start : (start := start + len(values))]
                yield Root(torch.cat([values, own.to(values.dtype)], -1))
