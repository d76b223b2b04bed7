"""Symmetric products and factorizations that torch lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# The number of columns of an inverse that `inverse_diagonal` solves for at once.
_TILE = 128
# The number of rows in a strip of a triangle. Narrower strips waste fewer products below the
# diagonal, and wider ones run at a higher rate.
_STRIP = 96
# The fewest rows in a strip when it is taken from a stack of matrices at once.
_LEAST_STRIP = 4
# The largest ratio of diagonal entries at which a plain eigendecomposition is still accurate.
_MOST_GRADING = 1e8


def padded_double(rows: Tensor) -> Tensor:
    """Return ``rows`` ``(N, I)`` in float64, with a padded stride if ``I`` is a multiple of 64.

    At a stride of a power of two, a column's entries compete for the same place in the CPU's cache.
    The padding puts the rows an odd number of cache lines apart.
    """
    count, size = rows.shape
    if size % 64:
        return rows.double()
    return rows.new_empty(count, size + 8, dtype=torch.float64)[:, :size].copy_(rows)


def add_upper_(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the upper triangle of ``left.mT @ right`` to ``out``, at about half the cost.

    ``out`` is ``(P, P)`` or a stack of such. Its lower triangle is undefined until ``mirror_``.
    """
    size = out.shape[-1]
    strip = max(_STRIP, size // 16)
    add_product_ = Tensor.addmm_ if out.ndim == 2 else Tensor.baddbmm_
    for start in range(0, size, strip):
        rows = slice(start, start + strip)
        add_product_(out[..., rows, start:], left[..., rows].mT, right[..., start:])


def mirror_(matrix: Tensor) -> None:
    """Overwrite the lower triangle of ``(..., P, P)`` with the transpose of the upper."""
    strip = max(4 * _LEAST_STRIP, _STRIP // matrix.shape[:-2].numel())
    for start in range(0, matrix.shape[-1], strip):
        stop = start + strip
        corner = matrix[..., start:stop, start:stop]
        corner.triu_().add_(corner.triu(1).mT)
        matrix[..., stop:, start:stop] = matrix[..., start:stop, stop:].mT


class WeightedGrams:
    """``M`` running sums ``A^T diag(w) A``, each ``(I, I)``, with one ``A`` and different ``w``.

    Only strips of the upper triangles are kept, and one product adds to a strip of all ``M``.
    """

    def __init__(self, size: int, count: int, device: torch.device) -> None:
        step = max(_LEAST_STRIP, _STRIP // count)
        self.strips = {
            start: torch.zeros(
                min(step, size - start), count, size - start, dtype=torch.float64, device=device
            )
            for start in range(0, size, step)
        }

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Add float64 ``rows`` ``(N, I)`` under ``weights`` ``(M, N)``."""
        weights = weights.contiguous()
        for start, strip in self.strips.items():
            columns = rows[:, start : start + len(strip)].T.contiguous()
            weighted = columns.unsqueeze(1) * weights
            strip.flatten(0, 1).addmm_(weighted.flatten(0, 1), rows[:, start:])

    def add_to_(self, out: Tensor, which: slice) -> None:
        """Add the slice ``which`` of the ``M`` sums to ``out`` ``(m, I, I)``, in both triangles."""
        for start, strip in self.strips.items():
            stop = start + len(strip)
            part = strip[:, which].transpose(0, 1)
            out[:, start:stop, start:] += part
            out[:, stop:, start:stop] += part[..., len(strip) :].mT


def cholesky(matrix: Tensor) -> Tensor:
    """Return the Cholesky factors of matrices that are positive semi-definite up to rounding.

    Where rounding breaks the factorization, the diagonal is raised by the least relative amount,
    from machine precision upwards, that repairs it.
    """
    info = torch.finfo(matrix.dtype)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    jitter = info.eps
    while failed.any():
        if jitter > 1e-2:
            raise torch.linalg.LinAlgError(
                "The matrix is not positive definite. Standardize the data, or raise "
                "`prior_precision`."
            )
        lift = (jitter * matrix.diagonal(0, -2, -1) + info.tiny) * (failed > 0).unsqueeze(-1)
        matrix = matrix + torch.diag_embed(lift)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        jitter *= 10
    return factor


def graded_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues ``(P,)`` and eigenvectors of a semi-definite matrix.

    ``torch.linalg.eigh`` is exact to a rounding of the largest eigenvalue, which wipes out the
    small eigenvalues of a *graded* matrix, whose rows have very different scales. Such a matrix is
    decomposed by the SVD of a Cholesky factor, whose condition number is the square root of the
    matrix's. Rows of zeros give exact zeros.
    """
    diagonal, order = matrix.diagonal().sort(descending=True, stable=True)
    n_nonzero = int(diagonal.count_nonzero())
    if n_nonzero == 0 or diagonal[0] <= _MOST_GRADING * diagonal[-1]:
        values, vectors = torch.linalg.eigh(matrix)
        return values.clamp(min=0), vectors

    rows = order[:n_nonzero]
    n_zero = len(matrix) - n_nonzero
    core = matrix[rows.unsqueeze(1), rows]
    if diagonal[0] <= _MOST_GRADING * diagonal[n_nonzero - 1]:
        values, vectors = torch.linalg.eigh(core)
    else:
        scales = diagonal[:n_nonzero].sqrt().unsqueeze(1)
        root = scales * cholesky(core / scales / scales.T)
        vectors, singular, _ = torch.linalg.svd(root)
        values = singular.square().flip(0)
        vectors = vectors.flip(1)

    basis = torch.zeros_like(matrix)
    basis[rows, n_zero:] = vectors
    basis[order[n_nonzero:], :n_zero] = torch.eye(n_zero, dtype=matrix.dtype, device=matrix.device)
    return torch.cat([values.new_zeros(n_zero), values.clamp(min=0)]), basis


def inverse_diagonal(factor: Tensor) -> Tensor:
    """Return the diagonal of ``(L L^T)^-1`` for the Cholesky ``factor`` ``L``.

    The zeros in the upper triangle of ``L^-1`` are not computed.
    """
    size = factor.shape[-1]
    parts = []
    for start in range(0, size, _TILE):
        rest = size - start
        eye = torch.eye(rest, min(_TILE, rest), dtype=factor.dtype, device=factor.device)
        columns = torch.linalg.solve_triangular(factor[..., start:, start:], eye, upper=False)
        parts.append(columns.square().sum(-2))
    return torch.cat(parts, -1)


class ShiftedLogDet(torch.autograd.Function):
    """``log det(scale * matrix + diag(shift))``, differentiable in ``shift`` alone.

    Its gradient is the inverse's diagonal, at a tenth of the cost of autograd through Cholesky.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, scale: float, shift: Tensor) -> Tensor:
        factor = shifted_cholesky(matrix, scale, shift)
        ctx.scale = scale
        ctx.save_for_backward(matrix, shift, factor)
        return 2 * factor.diagonal(0, -2, -1).log().sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, Tensor]:
        matrix, shift, factor = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the factor's graph.
            factor = shifted_cholesky(matrix, ctx.scale, shift)
        return None, None, grads[0] * inverse_diagonal(factor)


def shifted_cholesky(matrix: Tensor, scale: float, shift: Tensor) -> Tensor:
    """Return the Cholesky factor of ``scale * matrix + diag(shift)``."""
    shifted = scale * matrix
    shifted.diagonal(0, -2, -1).add_(shift)
    return cholesky(shifted.mT)  # The same matrix, in the memory order that LAPACK wants.


def nanmedian(values: Tensor) -> Tensor:
    """Return the lower median of each column, ignoring NaN; NaN if a column has nothing else.

    ``torch.nanmedian`` has no deterministic kernel on CUDA.
    """
    ordered = pad(values, (0, 0, 0, 1), value=torch.nan).sort(0).values
    middle = ((~values.isnan()).sum(0, keepdim=True) - 1).clamp(min=0) // 2
    return ordered.gather(0, middle).squeeze(0)


def leading_directions(values: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return at most ``count`` orthonormal columns near the leading right singular subspace.

    They come from two steps of randomized subspace iteration on ``values`` ``(N, D)``.
    """
    width = values.shape[1]
    if width <= count:
        return torch.eye(width, dtype=values.dtype, device=values.device)
    basis = torch.randn(width, count, generator=generator, dtype=torch.float32, device="cpu")
    basis = basis.to(values)
    for _ in range(2):
        basis = torch.linalg.qr(values.T @ (values @ basis)).Q
    return basis
