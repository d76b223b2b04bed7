"""A posterior's second moment about weights that are offset from its mean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .base import Posterior, Root


class WidenedPosterior(Posterior):
    """A posterior with the covariance of ``base`` plus ``offset offset^T``.

    Its covariance root has one more column than that of ``base``, so ``colour``, which turns
    standard normal noise into draws, takes noise ``(S, P + 1)``.
    """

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
                stop = start + len(values)
                column = along[start:stop].to(values.dtype)
                yield Root(torch.cat([values, column], -1))
                start = stop
