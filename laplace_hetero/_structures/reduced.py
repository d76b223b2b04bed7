"""Posteriors whose covariance is a simpler covariance minus a low-rank term from observations."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import cholesky
from .base import Posterior, Root


class ReducedPosterior(Posterior):
    """A posterior whose output covariance is an earlier one minus what observations explain.

    That is ``J Sigma J^T = before - explained explained^T``, where the two methods of those names
    give the terms. This form needs no dense Jacobian ``J``.
    """

    # About how many numbers `explained` holds for each vector.
    cost: int

    @abstractmethod
    def before(self, jacobian: Jacobian) -> Tensor:
        """Return each row's output covariance before conditioning on the observations.

        It is ``(N, R K, R K)``, for a ``jacobian`` with ``R`` backward passes per row and target.
        """

    @abstractmethod
    def explained(self, jacobian: Jacobian) -> Tensor:
        """Return a float64 root of the output covariance that the observations remove.

        It is ``(N, R, K, columns)``, for a ``jacobian`` with ``R`` backward passes per row and
        target.
        """

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        for chunk in jacobian.chunks(self.cost + jacobian.units * jacobian.groups):
            before = self.before(chunk)
            explained = self.explained(chunk).flatten(1, 2)
            covariance = before.double() - explained @ explained.mT

            # The difference has the rounding error of its terms, which is the floor on a variance.
            least = 8 * torch.finfo(before.dtype).eps * before.diagonal(0, -2, -1)
            lift = (least - covariance.diagonal(0, -2, -1)).clamp(min=0) + least
            jitter = lift.detach() + torch.finfo(torch.float64).tiny
            covariance = covariance + torch.diag_embed(jitter)
            root = covariance.sqrt() if covariance.shape[-1] == 1 else _root(covariance)
            yield Root(root.unflatten(1, chunk.shape[1:]).to(chunk.blocks[0].grads.dtype))


def _root(covariance: Tensor) -> Tensor:
    """Return a root of matrices that cancellation may have left slightly indefinite."""
    try:
        return cholesky(covariance)
    except torch.linalg.LinAlgError:
        values, vectors = torch.linalg.eigh(covariance)
        return vectors * values.clamp(min=0).sqrt().unsqueeze(-2)


class ConditionedPosterior(ReducedPosterior):
    """The posterior ``base``, conditioned on ``M`` noisy linear observations of the weights.

    ``vectors`` ``(M, P)`` are the observations' float64 gradients, whitened by ``base``, and
    ``residuals`` ``(M,)`` are their differences from the earlier mean. Both are divided by the
    noise's standard deviation. The mean moves by ``shift`` ``(P,)``, and the covariance falls by
    ``directions directions^T``.
    """

    def __init__(
        self, base: Posterior, vectors: Tensor, residuals: Tensor, dtype: torch.dtype
    ) -> None:
        self.base = base
        self.vectors = vectors
        self.residuals = residuals
        self.dtype = dtype
        self.basis, singular, mixing = torch.linalg.svd(vectors.T, full_matrices=False)
        self.kept = (1 + singular.square()).rsqrt()
        moves = base.colour(self.basis.T.to(dtype)).T.double()
        self.directions = moves * (singular * self.kept)
        self.shift = self.directions @ (self.kept * (mixing @ residuals))
        self.cost = len(singular)

    def _contract(self, rows: Tensor) -> Tensor:
        """Multiply whitened ``rows`` by the symmetric root of ``(I + vectors^T vectors)^-1``.

        ``vectors`` are the new observations' whitened gradients, so that inverse is the conditioned
        covariance in coordinates where the earlier posterior is a standard normal.
        """
        wide = rows.double()
        return (wide + (wide @ self.basis * (self.kept - 1)) @ self.basis.T).to(rows.dtype)

    def whiten(self, rows: Tensor) -> Tensor:
        return self._contract(self.base.whiten(rows))

    def colour(self, noise: Tensor) -> Tensor:
        return self.base.colour(self._contract(noise))

    def before(self, jacobian: Jacobian) -> Tensor:
        parts = []
        for values, by_target in self.base.roots(jacobian):
            flat = values.flatten(1, 2)
            products = flat @ flat.mT
            if by_target:
                same = torch.eye(values.shape[2], dtype=flat.dtype, device=flat.device)
                products = products * same.repeat(values.shape[1], values.shape[1])
            parts.append(products)
        return torch.cat(parts)

    def explained(self, jacobian: Jacobian) -> Tensor:
        chunks = jacobian.chunks(self.cost * jacobian.units)
        return torch.cat([chunk.times(self.directions) for chunk in chunks])
