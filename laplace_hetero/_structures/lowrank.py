"""The leading eigenpairs of the curvature, from one pass over the rows.

The pass sums ``H Omega`` for fixed orthonormal columns ``Omega``, and the Nystrom approximation
``(H Omega) (Omega^T H Omega)^+ (H Omega)^T`` is cut to the rank asked for. It never exceeds ``H``,
so no variance is understated. Up to 2,048 weights ``Omega`` is square and the eigenpairs exact.
"""

import warnings
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import graded_eigh
from .._math.memory import require
from .._warnings import CalibrationWarning
from .base import Curvature, InaccurateError, Posterior

# A sketch of this many elements is cheap, so even a small rank gets one of this size.
_FREE_ELEMENTS = 2048**2
# For an automatic rank: the sketch's number of elements, and the bounds on its number of columns.
_AUTO_ELEMENTS = 2**24
_AUTO_WIDTHS = (64, 2048)
# An automatic rank drops the eigenvalues under this share of the prior precision as negligible.
_AUTO_SHARE = 1e-3


class LowRankPosterior(Posterior):
    """A diagonal prior whose variance shrinks along a few orthonormal directions.

    The root is ``diag(std) (I + basis diag(kept - 1) basis^T)``, applied in float64. ``std`` is the
    prior's standard deviation, and ``kept`` is the share of it that is left along each direction.
    """

    def __init__(self, std: Tensor, basis: Tensor, kept: Tensor) -> None:
        self.std = std
        self.basis = basis
        self.kept = kept
        self.shrink = kept - 1

    def _contract(self, rows: Tensor) -> Tensor:
        """Shrink ``rows`` along each orthonormal column of ``basis`` by its factor in ``kept``."""
        if len(self.kept) == len(self.basis):  # A complete basis needs no subtraction.
            return (rows @ self.basis * self.kept) @ self.basis.T
        return rows + (rows @ self.basis * self.shrink) @ self.basis.T

    def whiten(self, rows: Tensor) -> Tensor:
        return self._contract(rows * self.std).to(rows.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        return (self._contract(noise.double()) * self.std).to(noise.dtype)


class LowRankCurvature(Curvature):
    """A Nystrom sketch of the curvature.

    ``sums`` holds one tensor, the curvature times fixed random orthonormal columns ``Omega``, and
    ``basis`` is ``Omega``, or None for the identity. ``rank=0`` keeps the whole sketch, and lets
    each posterior take the eigenpairs that matter. ``rank=None`` does the same, but raises for a
    sketch that is too small instead of warning.
    """

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        device: torch.device,
        groups: int = 1,
        rank: int | None = None,
    ) -> None:
        super().__init__(shapes, device)
        self.automatic = not rank
        self.is_default = rank is None
        if rank:
            width = max(2 * rank + 10, _FREE_ELEMENTS // self.size)
        else:
            rank = width = min(max(_AUTO_ELEMENTS // self.size, _AUTO_WIDTHS[0]), _AUTO_WIDTHS[1])
        self.rank = min(rank, self.size)
        width = min(width, self.size)
        require(
            8 * 5 * self.size * width,
            device,
            f"Rank {rank:,} over {self.size:,} weights",
            'Lower `low_rank`, or use hessian_structure="kron" or "diag".',
        )

        self._sums = [self._zeros(self.size, width)]
        if width < self.size:
            # Drawn on the CPU, so that every device and every process gets the same columns.
            noise = torch.empty(self.size, width, dtype=torch.float64, device="cpu")
            noise.normal_(generator=torch.Generator().manual_seed(0))
            self.basis = torch.linalg.qr(noise.to(device)).Q

    def _project(self, rows: Tensor) -> Tensor:
        return rows if self.basis is None else rows @ self.basis

    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        for rows in jacobian.double().dense_chunks():
            rows = rows.flatten(0, 2)
            self.sums[0].addmm_(rows.T, self._project(rows))

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """The ``rank`` leading eigenvectors of the Nystrom sketch, and all its eigenvalues."""
        sketch = self.sums[0]
        if self.basis is None:
            values, vectors = graded_eigh(sketch)
            return vectors[:, -self.rank :].flip(1), values.flip(0)
        values, vectors = torch.linalg.eigh(self._project(sketch.T))
        kept = values > 8 * torch.finfo(values.dtype).eps * values[-1]
        root = sketch @ (vectors * torch.where(kept, values.rsqrt(), 0))
        basis, singular, _ = torch.linalg.svd(root, full_matrices=False)
        return basis[:, : self.rank].clone(), singular.square()

    @property
    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """The eigenvectors ``(P, rank)`` and the eigenvalues, largest first."""
        return self._spectrum[0], self._spectrum[1][: self.rank]

    def _check_rank(self, prior: Tensor, scale: float) -> None:
        """Warn or raise if the rank is so low that it drops eigenvalues that outweigh the prior."""
        values = self._spectrum[1]
        needed = int((scale * values > prior.min()).sum())
        # A sketch understates the second half of its eigenvalues.
        reliable = self.size if self.basis is None else len(values) // 2
        if self.rank < self.size and needed >= min(self.rank, reliable):
            enough = f"{2 * needed} or more"
            if needed < reliable:
                enough = f"{min(self.size, needed + 1)}"
            message = (
                f"At rank {self.rank} the smallest kept eigenvalue still outweighs the prior, so "
                f"the epistemic variance is too large. A rank of {enough} would do: pass it as "
                '`backend_kwargs={"low_rank": rank}`, or use hessian_structure="gp" or "kron".'
            )
            if self.is_default:
                raise InaccurateError(message)
            warnings.warn(message, CalibrationWarning, stacklevel=2)

    def _relative_root(self, prior: Tensor, scale: float) -> Tensor:
        """Return a root ``(P, rank)`` of ``scale`` times the curvature, whitened by the prior."""
        vectors, values = self.eigenpairs
        return vectors * (scale * values).sqrt() * prior.rsqrt().unsqueeze(-1)

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        vectors, values = self.eigenpairs
        return scale * (offset @ vectors).square() @ values + (prior * offset.square()).sum()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        if len(prior) == 1:
            inside = (scale * self.eigenpairs[1] + prior).log().sum()
            return inside + (self.size - self.rank) * prior[0].log()
        root = self._relative_root(prior, scale)
        eye = torch.eye(self.rank, dtype=root.dtype, device=root.device)
        # The factor of `root^T root + I`, without the product that would round `I` away.
        factor = torch.linalg.qr(torch.cat([root, eye])).R
        return prior.expand(self.size).log().sum() + 2 * factor.diagonal().abs().log().sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Posterior:
        self._check_rank(prior, scale)
        root = self._relative_root(prior, scale)
        if self.automatic:
            needed = int((scale * self.eigenpairs[1] > _AUTO_SHARE * prior.min()).sum())
            root = root[:, : max(1, needed)]
        basis, singular, _ = torch.linalg.svd(root, False)
        return LowRankPosterior(prior.rsqrt(), basis, (1 + singular.square()).rsqrt())
