"""Symmetric products and factorizations that torch lacks."""

from typing import Any

import torch
from torch import Tensor

_TILE = 128


def add_symmetric_(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add ``left.mT @ right``, known to be symmetric, computing little more than half of it."""
    size = out.shape[-1]
    tile = max(_TILE, size // 8)
    for start in range(0, size, tile):
        stop = start + tile
        strip = left[..., start:stop].mT @ right[..., start:]
        out[..., start:stop, start:] += strip
        out[..., stop:, start:stop] += strip[..., tile:].mT


def cholesky(matrix: Tensor) -> Tensor:
    """Factor matrices that are positive semi-definite up to rounding.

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


def inverse_diagonal(factor: Tensor) -> Tensor:
    """Return the diagonal of ``(L L^T)^-1``, without computing the zeros of ``L^-1``."""
    size, parts = factor.shape[-1], []
    for start in range(0, size, _TILE):
        shape = size - start, min(_TILE, size - start)
        eye = torch.eye(*shape, dtype=factor.dtype, device=factor.device)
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
    """Factor ``scale * matrix + diag(shift)``."""
    shifted = scale * matrix
    shifted.diagonal(0, -2, -1).add_(shift)
    return cholesky(shifted.mT)  # The same matrix, in the memory order that LAPACK wants.
