"""How the standardized errors of one row move together, over its targets and its positions.

Over the positions they are a stationary field, so no matrix over those is needed. Its Hartley
coefficients are independent, and those in one *band*, an octave of frequencies along each axis,
share a covariance between the targets. The constant coefficient stands for the row's total.
"""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._warnings import CalibrationWarning
from .layout import Layout
from .linalg import cholesky


def hartley(values: Tensor, axes: int) -> Tensor:
    """Transform the position axes of ``(..., K)``. It is orthonormal, and its own inverse."""
    spectrum = torch.fft.fftn(values, dim=tuple(range(-axes - 1, -1)), norm="ortho")
    return spectrum.real - spectrum.imag


def bands_of(sizes: torch.Size, counts: torch.Size, device: torch.device) -> Tensor:
    """Return each coefficient's band, flat. Along an axis, 0 is constant and 1 the top octave."""
    band = torch.zeros((), dtype=torch.long, device=device)
    for size, count in zip(sizes, counts):
        frequency = torch.fft.fftfreq(size, dtype=torch.float64, device=device).abs()
        octave = (1e-9 - frequency.log2()).floor().clamp(max=count - 1).where(frequency > 0, 0)
        band = band.unsqueeze(-1) * count + octave.long()
    return band.flatten()


def weighted_level(z: Tensor, std: Tensor, axes: int) -> Tensor:
    """Return the constant field with the same total of ``std * z`` as ``z``."""
    positions = tuple(range(-axes - 1, -1))
    return (std * z).sum(positions, True) / std.sum(positions, True).clamp(
        min=torch.finfo(std.dtype).tiny
    )


class Coupling(NamedTuple):
    """The targets' ``correlation`` ``(K, K)``, and each band's covariance, ``(..., K, K)``.

    Where errors cancel, uneven sizes and a skew would put back power that the field lacks. So each
    band of the finished errors may be multiplied by a ``damping`` of at most 1, ``(..., K)``.

    For many targets, ``factors`` ``(K, R)`` stand for the correlation: off its diagonal, that is
    their product with themselves. All of these describe normal scores, which each value's quantile
    function turns into draws.
    """

    correlation: Tensor | None = None
    bands: Tensor | None = None
    damping: Tensor | None = None
    factors: Tensor | None = None

    @property
    def matrix(self) -> Tensor | None:
        """The targets' correlation ``(K, K)``, however it is kept."""
        if self.factors is None:
            return self.correlation
        return (self.factors @ self.factors.T).fill_diagonal_(1)

    def damped(self, errors: Tensor, std: Tensor) -> Tensor:
        """Return drawn errors after the ``damping``. Exact positions stay as they are."""
        if self.damping is None:
            return errors
        sizes = std.shape[-self.axes - 1 : -1]
        band = bands_of(sizes, self.damping.shape[:-1], std.device)
        factors = self.damping.to(errors).flatten(0, -2)[band].unflatten(0, sizes)
        result = hartley(hartley(errors, self.axes) * factors, self.axes)
        return result.where(std > 1e-3 * std.mean(tuple(range(-self.axes - 1, -1)), True), errors)

    @property
    def axes(self) -> int:
        """The number of position axes that are coupled."""
        return 0 if self.bands is None else self.bands.ndim - 2

    @classmethod
    def of(cls, matrix: Tensor | None, layout: Layout) -> "Coupling":
        """Return the coupling with this correlation along the last axis of the targets."""
        if matrix is None or len(layout.targets) == 1:
            return cls(matrix)
        return cls(torch.block_diag(*[matrix] * math.prod(layout.targets[:-1])))

    def along_last_axis(self, layout: Layout) -> Tensor | None:
        """Return the correlation, averaged over any other axes of the targets."""
        if (matrix := self.matrix) is None:
            return None
        blocks = layout.along_last_axis(matrix)
        return blocks if blocks.ndim == 2 else blocks.flatten(0, -3).mean(0)

    def normal(
        self, shape: tuple[int, ...], std: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Return coupled standard normal draws, for errors whose sizes ``std`` are ``(..., K)``."""
        axes = self.axes
        if self.factors is not None:
            factors = self.factors.to(std)
            shared = std.new_empty(*shape[:-1], factors.shape[1]).normal_(generator=generator)
            own = std.new_empty(shape).normal_(generator=generator)
            return shared @ factors.T + own * (1 - factors.square().sum(1)).clamp(min=0).sqrt()
        if self.bands is None:
            assert self.correlation is not None
            z = std.new_empty(shape, dtype=torch.float64).normal_(generator=generator)
            return (z @ cholesky(self.correlation.to(z)).T).to(std.dtype)
        sizes = std.shape[-axes - 1 : -1]
        if any(size.bit_length() > count for size, count in zip(sizes, self.bands.shape)):
            warnings.warn(
                f"Outputs of {tuple(sizes)} positions are larger than the validation rows, which "
                "cannot show how errors move together over such distances. Sums of these draws may "
                "vary too little. Validate on rows of this size.",
                CalibrationWarning,
                stacklevel=2,
            )
        band = bands_of(sizes, self.bands.shape[:-2], std.device)
        covariances = self.bands.to(std.device).flatten(0, -3)
        # At any size, each position's variance is 1. The total keeps its own as far as it can.
        variances = covariances.diagonal(0, 1, 2)
        total = variances[0].clamp(max=len(band))
        rest = (len(band) - total) / variances[band[1:]].sum(0).clamp(min=1e-300)
        roots = cholesky(covariances) * rest.sqrt().unsqueeze(-1)
        roots[0] = cholesky(covariances[0]) * (
            (total if len(band) > 1 else 1) / variances[0]
        ).sqrt().unsqueeze(-1)
        z = std.new_empty(*shape[: -axes - 1], len(band), shape[-1]).normal_(generator=generator)
        if shape[-1] == 1:
            z *= roots.to(z)[band, 0]
        else:
            for index in band.unique().tolist():
                own = (band == index).nonzero().squeeze(1)
                z[..., own, :] = z[..., own, :] @ roots[index].T.to(z)
        level = z[..., 0, :].reshape(*z.shape[:-2], *[1] * axes, -1) / math.sqrt(len(band))
        field = hartley(z.unflatten(-2, sizes), axes)
        return field + (level - weighted_level(field, std, axes))
