"""One Kronecker product ``G (x) A`` per weight tensor, and one exact block per vector.

A layer that acts on each output position alone gets the usual KFAC factors: ``G`` sums the outer
products of its output gradients, and ``A`` averages those of its inputs. Any other weight (a
convolution, a recurrent or a tied weight) has a per-row gradient matrix ``J``, and gets
``G = sum J J^T`` and ``A = sum J^T J / sum |J|^2``, which keep both partial traces of its block.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..jacobian import Jacobian
from ..linalg import add_symmetric_
from ..memory import require
from .base import Curvature, Posterior, Root, scaled_root


class _Eigenbasis(NamedTuple):
    """One parameter's eigenvectors, ``(O, O)`` and ``(I, I)``, and its variances ``(O, I)``."""

    left: Tensor
    right: Tensor
    variance: Tensor

    def whiten(self, rows: Tensor) -> Tensor:
        matrices = rows.unflatten(-1, self.variance.shape)
        return (self.left.T @ matrices @ self.right * self.variance.sqrt()).flatten(-2)

    def colour(self, noise: Tensor) -> Tensor:
        matrices = noise.unflatten(-1, self.variance.shape) * self.variance.sqrt()
        return (self.left @ matrices @ self.right.T).flatten(-2)

    def root(self, grads: Tensor, inputs: Tensor | None, by_target: bool) -> Tensor:
        if inputs is None and len(self.right) > 1:
            return self.whiten(grads)
        left = self.left.unflatten(0, (-1, grads.shape[2] if by_target else 1))
        rotated = torch.einsum("nrku,uko->nrko", grads, left) if by_target else grads @ self.left
        inputs = None if inputs is None else inputs @ self.right
        return scaled_root(rotated, inputs, self.variance, by_target=False)


class KronPosterior(Posterior):
    def __init__(self, bases: list[_Eigenbasis]) -> None:
        self.bases = bases
        self.sizes = [basis.variance.numel() for basis in bases]

    def whiten(self, rows: Tensor) -> Tensor:
        return torch.cat([b.whiten(r) for b, r in zip(self.bases, rows.split(self.sizes, -1))], -1)

    def colour(self, noise: Tensor) -> Tensor:
        return torch.cat([b.colour(n) for b, n in zip(self.bases, noise.split(self.sizes, -1))], -1)

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        for chunk in jacobian.chunks(jacobian.units * jacobian.groups):
            parts = [b.root(*block, chunk.by_target) for b, block in zip(self.bases, chunk.blocks)]
            yield Root(torch.cat(parts, -1))


class KronCurvature(Curvature):
    """``sums`` holds, for each parameter in turn, ``G``, the sum behind ``A``, and its divisor."""

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        device: torch.device,
        groups: int = 1,
        damping: bool = False,
    ) -> None:
        super().__init__(shapes, device)
        self.damping = damping
        sides = [(shape[:1].numel(), shape[1:].numel()) for shape in shapes]
        require(
            8 * 4 * sum(left**2 + right**2 for left, right in sides),
            device,
            f"Kronecker factors of up to {max(map(max, sides)):,} rows",
            'Use hessian_structure="diag", or freeze the widest layers.',
        )
        self.sums = [
            part
            for left, right in sides
            for part in (self._zeros(left, left), self._zeros(right, right), self._zeros())
        ]

    def add(self, jacobian: Jacobian) -> None:
        shared = gram = None  # A weight and its bias hold the same grads.
        for index, (grads, inputs) in enumerate(jacobian.blocks):
            left, right, divisor = self.sums[3 * index : 3 * index + 3]
            if inputs is None and len(right) > 1:
                matrices = grads.double().reshape(-1, len(left), len(right))
                for total, rows in (left, matrices.mT), (right, matrices):
                    rows = rows.flatten(0, 1)
                    add_symmetric_(total, rows, rows)
                divisor += matrices.square().sum()
                continue
            if gram is None or grads is not shared:
                shared, gram = grads, self._unit_gram(grads.double(), jacobian.by_target)
            left += gram
            divisor += len(grads)
            if inputs is None:
                right += len(grads)
            else:
                inputs = inputs.double()
                add_symmetric_(right, inputs, inputs)

    def _unit_gram(self, grads: Tensor, by_target: bool) -> Tensor:
        if by_target:
            blocks = torch.einsum("nrku,nrkv->uvk", grads, grads)
            return torch.diag_embed(blocks, dim1=1, dim2=3).flatten(2).flatten(0, 1)
        rows = grads.flatten(0, 2)
        gram = self._zeros(rows.shape[1], rows.shape[1])
        add_symmetric_(gram, rows, rows)
        return gram

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Return ``(G, A)`` for each parameter. ``A`` is ``[[1]]`` for a vector."""
        triples = zip(self.sums[0::3], self.sums[1::3], self.sums[2::3])
        return [(left, right / divisor.clamp(min=1e-300)) for left, right, divisor in triples]

    @cached_property
    def spectra(self) -> list[list[tuple[Tensor, Tensor]]]:
        """The eigenvalues and eigenvectors of each of ``factors()``."""
        return [
            [(values.clamp(min=0), vectors) for values, vectors in map(torch.linalg.eigh, pair)]
            for pair in self.factors()
        ]

    def _precisions(self, prior: Tensor, scale: float) -> Iterator[Tensor]:
        prior = prior.expand(self.size)
        starts = accumulate(self.sizes, initial=0)
        for ((left, _), (right, _)), shape, start in zip(self.spectra, self.shapes, starts):
            if self.damping and len(shape) > 1:
                root = prior[start].sqrt()
                yield torch.outer(scale**0.5 * left + root, scale**0.5 * right + root)
            else:
                yield scale * torch.outer(left, right) + prior[start]

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return torch.stack([part.log().sum() for part in self._precisions(prior, scale)]).sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> KronPosterior:
        pairs = zip(self.spectra, self._precisions(prior, scale))
        return KronPosterior(
            [
                _Eigenbasis(left.to(dtype), right.to(dtype), (1 / precision).to(dtype))
                for ((_, left), (_, right)), precision in pairs
            ]
        )
