"""Symmetric products and factorizations that torch lacks."""

import torch
from torch import Tensor


def add_symmetric_(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add ``left.mT @ right``, known to be symmetric, computing little more than half of it."""
    size = out.shape[-1]
    tile = max(128, size // 8)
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
