"""The curvature in function space: the gradients' Gram matrix in place of their outer products.

The *anchors* are a random subset of the training rows (or pixels or time steps). With their
Jacobian ``A``, the curvature is ``A^T B B^T A``. If the anchors are all the rows, the mixing matrix
``B`` is the identity and the posterior is exact. Otherwise a second pass projects every row's
gradients on the span of the anchors' gradients, and sums their outer products there. The weights
keep their prior outside that span.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._math.jacobian import Block, Jacobian, concatenate
from .._math.linalg import add_upper_, mirror_, shifted_cholesky
from .._math.memory import require
from .._math.reservoir import Reservoir
from .base import DAMAGED, Curvature, InaccurateError
from .reduced import ReducedPosterior

# Eigenvalues under this share of the largest are rounding error, and are dropped.
_LEAST_EIGENVALUE = 1e-13


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a symmetric matrix's eigenvalues and eigenvectors, without those lost to rounding."""
    values, vectors = torch.linalg.eigh(matrix)
    kept = values > _LEAST_EIGENVALUE * values[-1:]
    return values[kept], vectors[:, kept]


def _gram(anchors: Jacobian) -> Tensor:
    """Return the Gram matrix of the stored gradients ``anchors``, computed in chunks."""
    size = anchors.shape.numel()
    return torch.cat([chunk.gram(anchors).flatten(0, 2) for chunk in anchors.chunks(size)])


class KernelCurvature(Curvature):
    """A curvature ``A^T B B^T A``, for the Jacobian ``A`` of at most ``n_subset`` training rows.

    These rows (or pixels or time steps), the *anchors*, are drawn at random with ``seed``. ``sums``
    holds each parameter tensor's output gradients and inputs at the anchors. ``basis`` is the
    mixing matrix ``B``, which accounts for the other rows, or None for the identity.
    """

    anchors: Jacobian

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        device: torch.device,
        groups: int = 1,
        n_subset: int = 1000,
        seed: int = 0,
    ) -> None:
        super().__init__(shapes, device)
        self._reservoir: Reservoir[Jacobian] | None
        self._reservoir = Reservoir(n_subset, seed, concatenate, Jacobian.take)
        # During the second pass: the map to orthonormal coordinates, and the sum in them.
        self._projection: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def check_size(n_subset: int, device: torch.device, vectors: int = 2, width: int = 0) -> None:
        """Raise unless ``n_subset`` rows' gradients, Gram matrix and its factors fit in memory.

        Each stored row has ``vectors`` gradients, of ``width`` numbers each.
        """
        size = n_subset * vectors
        require(
            8 * size * (5 * size + 2 * width),
            device,
            f"A kernel on {n_subset:,} rows ({size:,} x {size:,})",
            'Lower `n_subset`, since the other rows still count, or use hessian_structure="kron".',
        )

    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        jacobian = jacobian.expanded()
        reservoir = self._reservoir
        if reservoir is not None:  # The first pass samples the anchors.
            positions = jacobian.shape[0]
            held = min(reservoir.capacity, reservoir.seen + positions)
            self.check_size(held, self.device, jacobian.shape[1:].numel(), jacobian.units)
            # A copy, since a loader may refill the tensor that is a first layer's input.
            reservoir.add(jacobian.take(torch.arange(positions, device=self.device)), positions)
            return

        assert self._projection is not None
        to_coordinates, total = self._projection
        for chunk in jacobian.double().chunks(len(to_coordinates)):
            coordinates = chunk.gram(self.anchors).flatten(0, 2) @ to_coordinates
            add_upper_(total, coordinates, coordinates)

    def wants_second_pass(self) -> bool:
        reservoir = self._reservoir
        if reservoir is None:
            return False
        self.anchors = reservoir.sample().double()
        self._reservoir = None
        if reservoir.seen <= reservoir.capacity:
            return False

        gram = _gram(self.anchors)
        scale = gram.diagonal().rsqrt().nan_to_num(posinf=0.0)
        values, vectors = _spectrum(scale[:, None] * gram * scale)
        to_coordinates = scale[:, None] * vectors * values.rsqrt()
        self._projection = to_coordinates, self._zeros(len(values), len(values))
        return True

    def finish(self) -> None:
        if self._projection is not None:
            to_coordinates, total = self._projection
            self._projection = None
            mirror_(total)
            values, vectors = _spectrum(total)
            self.basis = to_coordinates @ (vectors * values.sqrt())
            vars(self).update(gram=values.diag(), spectrum=(values, None))

    @property
    def sums(self) -> list[Tensor]:
        self.finish()
        no_inputs = self._zeros(0)
        sums = []
        for grads, inputs in self.anchors.blocks:
            if inputs is None:
                inputs = no_inputs
            sums += [grads, inputs]
        return sums

    @sums.setter
    def sums(self, sums: list[Tensor]) -> None:
        blocks: list[Block] = []
        for grads, inputs in zip(sums[0::2], sums[1::2]):
            if blocks and torch.equal(blocks[-1].grads, grads):  # A weight and its bias.
                grads = blocks[-1].grads
            if inputs.ndim == 2:
                blocks.append(Block(grads, inputs))
            else:
                blocks.append(Block(grads))
        self.anchors = Jacobian(blocks)
        self._reservoir = None

    def load(self, sums: Sequence[Tensor], basis: Tensor | None) -> None:
        self.sums = [part.to(self.device, torch.float64, copy=True) for part in sums]
        self.basis = None
        stored = list(sums)
        if basis is not None:
            self.basis = basis.to(self.device, torch.float64, copy=True)
            stored.append(basis)
        widths = [block.width for block in self.anchors.blocks]
        if widths != self.sizes or not all(part.isfinite().all() for part in stored):
            raise ValueError(DAMAGED)

    def _mixing_matrix(self) -> Tensor:
        """Return ``B`` of the curvature ``A^T B B^T A``, written out even if it is the identity.

        ``A`` is the Jacobian of the stored subset of rows, and ``B`` accounts for the other rows.
        """
        if self.basis is not None:
            return self.basis
        size = self.anchors.shape.numel()
        return self._zeros(size).add(1).diag()

    def merge(self, other: Curvature) -> None:
        assert isinstance(other, KernelCurvature)
        positions = self.anchors.shape[0] + other.anchors.shape[0]
        vectors = self.anchors.shape[1:]
        self.check_size(positions, self.device, vectors.numel())
        if self.basis is not None or other.basis is not None:
            self.basis = torch.block_diag(self._mixing_matrix(), other._mixing_matrix())
        self.anchors = concatenate([self.anchors, other.anchors])
        for cached in "gram", "spectrum":
            vars(self).pop(cached, None)

    def mixed(self, products: Tensor) -> Tensor:
        """Turn inner products with the stored gradients into those with the curvature's root.

        The curvature is ``A^T B B^T A``, where the rows of ``A`` are the stored gradients. So its
        root is ``A^T B``, and the result is ``products @ B``.
        """
        return products if self.basis is None else products @ self.basis

    def products(self, rows: Tensor) -> Tensor:
        """Return ``rows @ V`` for ``rows`` ``(S, P)``, where the curvature is ``V V^T``."""
        chunks = self.anchors.chunks(self.anchors.units * len(rows))
        with_anchors = torch.cat([chunk.times(rows.double().T).flatten(0, 2) for chunk in chunks])
        return self.mixed(with_anchors.T)

    def combined(self, weights: Tensor) -> Tensor:
        """Return ``weights @ V^T``, ``(S, P)``, where the curvature is ``V V^T``."""
        if self.basis is not None:
            weights = weights @ self.basis.T
        by_anchor = weights.T.unflatten(0, self.anchors.shape)
        total = self._zeros(1, 1)
        start = 0
        for chunk in self.anchors.chunks(self.anchors.units * len(weights)):
            stop = start + chunk.shape[0]
            total = total + chunk.combinations(by_anchor[start:stop])
            start = stop
        return total.T

    @cached_property
    def gram(self) -> Tensor:
        """The Gram matrix ``V^T V``, where the curvature is ``V V^T``."""
        return self.mixed(self.mixed(_gram(self.anchors)).T)

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor | None]:
        """The positive eigenvalues and the eigenvectors of ``V^T V``, for the curvature ``V V^T``.

        The eigenvectors are None if that Gram matrix is known to be diagonal.
        """
        return _spectrum(self.gram)

    def weigh(self, rows: Tensor, factors: Tensor) -> Tensor:
        """Multiply ``rows`` ``(..., P)`` by the curvature with ``factors`` as its eigenvalues.

        That matrix has the curvature's eigenvectors, and is zero outside their span.
        """
        values, vectors = self.spectrum
        weights = self.products(rows.reshape(-1, self.size))
        if vectors is not None:
            weights = weights @ vectors
        weights = weights * (factors / values)
        if vectors is not None:
            weights = weights @ vectors.T
        return self.combined(weights).reshape(rows.shape)

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        return scale * self.products(offset[None]).square().sum() + (prior * offset.square()).sum()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return (scale * self.spectrum[0] / prior).log1p().sum() + self.size * prior[0].log()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> "KernelPosterior":
        if len(self.gram) and prior < 10 * _LEAST_EIGENVALUE * scale * self.gram.diagonal().max():
            raise InaccurateError(
                'The prior precision is so small beside the curvature that "gp" would lose its '
                'accuracy to rounding. Raise it, or use hessian_structure="full".'
            )
        return KernelPosterior(self, prior, scale)


class KernelPosterior(ReducedPosterior):
    """The posterior by the Woodbury identity: the prior covariance minus a low-rank term."""

    def __init__(self, curvature: KernelCurvature, prior: Tensor, scale: float) -> None:
        self.curvature = curvature
        self.prior = prior
        self.scale = scale
        self.cost = curvature.anchors.shape.numel()
        self.factor = shifted_cholesky(curvature.gram, 1.0, prior / scale)

    def before(self, jacobian: Jacobian) -> Tensor:
        return jacobian.double().gram_by_position() / self.prior

    def solved(self, products: Tensor) -> Tensor:
        """Return a root of the covariance that the data remove from some outputs' prior one.

        ``products`` ``(n, M)`` are the inner products of those ``n`` outputs' gradients with the
        ``M`` stored training gradients.
        """
        mixed = self.curvature.mixed(products)
        root = torch.linalg.solve_triangular(self.factor.mT, mixed, upper=True, left=False)
        return root * self.prior.rsqrt()

    def explained(self, jacobian: Jacobian) -> Tensor:
        products = jacobian.double().gram(self.curvature.anchors)
        return self.solved(products.flatten(0, 2)).unflatten(0, jacobian.shape)

    def whiten(self, rows: Tensor) -> Tensor:
        std_ratios = (1 + self.scale * self.curvature.spectrum[0] / self.prior).rsqrt()
        root = (rows + self.curvature.weigh(rows, std_ratios - 1)) * self.prior.rsqrt()
        return root.to(rows.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        return self.whiten(noise)  # This root is symmetric.
