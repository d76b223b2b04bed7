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


def circulant(by_lag: Tensor) -> Tensor:
    """Return the matrix over all positions and targets, from ``(..., K, K)`` for each distance."""
    sizes = by_lag.shape[:-2]
    targets = by_lag.shape[-1]
    places = torch.unravel_index(torch.arange(sizes.numel(), device=by_lag.device), (1, *sizes))
    blocks = by_lag[None][tuple(own.unsqueeze(1) - own for own in places)]
    return blocks.transpose(1, 2).reshape(sizes.numel() * targets, -1)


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

    @property
    def design_effect(self) -> float:
        """The variance of a row's total over its positions, over that for independent ones."""
        if self.bands is None:
            return 1.0
        variances = self.bands.flatten(0, -3)[0].diagonal()
        damping = 1 if self.damping is None else self.damping.flatten(0, -2)[0]
        return float((variances * damping**2).mean())

    def total_variance(self, std: Tensor) -> Tensor:
        """Return the variance of each row's total over its positions, before any damping."""
        assert self.bands is not None
        count = std.shape[-self.axes - 1 : -1].numel()
        own = self.bands.flatten(0, -3)[0].diagonal().to(std)
        share = (own / count).clamp(max=1) if count > 1 else 1
        return share * self.total(std).square()

    def total(self, values: Tensor) -> Tensor:
        """Sum ``(..., K)`` over the positions, and keep their axes."""
        return values.sum(tuple(range(-self.axes - 1, -1)), True)

    def with_total(self, scores: Tensor, std: Tensor, factor: Tensor) -> Tensor:
        """Return coupled scores whose total, times ``std``, has ``factor`` times its variance.

        The other frequencies make up for it, so that each position keeps its own.
        """
        share = (self.total_variance(std) / self.total(std).square()).nan_to_num().clamp(max=0.99)
        factor = factor.nan_to_num(1.0).clamp(min=0).minimum(1 / share)
        level = weighted_level(scores, std, self.axes)
        rest = (1 - factor * share).clamp(min=0) / (1 - share)
        return factor.sqrt() * level + rest.sqrt() * (scores - level)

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

    def along_last_axis(self, layout: Layout) -> Tensor | None:
        """Return the correlation, averaged over any other axes of the targets."""
        if (matrix := self.matrix) is None:
            return None
        blocks = layout.along_last_axis(matrix)
        return blocks if blocks.ndim == 2 else blocks.flatten(0, -3).mean(0)

    def suited_to(self, std: Tensor) -> "Coupling":
        """Return it without the positions, if errors of the shape of ``std`` lack those."""
        return self._replace(bands=None, damping=None) if std.ndim < self.axes + 2 else self

    def normal(
        self, shape: tuple[int, ...], std: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Return coupled standard normal draws, for errors whose sizes ``std`` are ``(..., K)``."""
        in_double = self.bands is None and self.correlation is not None
        white = std.new_empty(shape, dtype=torch.float64 if in_double else None)
        return self.coupled(white.normal_(generator=generator), std).to(std.dtype)

    def across_targets(self, white: Tensor) -> Tensor:
        """Give independent standard normal draws ``(..., K)`` the targets' correlation."""
        if self.factors is not None:
            own = (1 - self.factors.square().sum(1, keepdim=True)).clamp(min=1e-6).sqrt()
            basis, singular, _ = torch.linalg.svd(self.factors / own, full_matrices=False)
            stretched = (basis * ((1 + singular.square()).sqrt() - 1)).to(white)
            return (white + white @ basis.to(white) @ stretched.T) * own.to(white).squeeze(1)
        if self.correlation is None:
            return white
        return white @ cholesky(self.correlation.to(white.device, torch.float64)).T.to(white)

    def _band_roots(self, sizes: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each coefficient's band, and a root of each band's covariance."""
        assert self.bands is not None
        band = bands_of(sizes, self.bands.shape[:-2], device)
        covariances = self.bands.to(device).flatten(0, -3)
        # At any size, each position's variance is 1. The total keeps its own as far as it can.
        variances = covariances.diagonal(0, 1, 2)
        total = variances[0].clamp(max=len(band)) if len(band) > 1 else 1
        rest = (len(band) - total) / variances[band[1:]].sum(0).clamp(min=1e-300)
        factors = torch.cat([(total / variances[0])[None], rest.expand(len(variances) - 1, -1)])
        return band, cholesky(covariances) * factors.sqrt().unsqueeze(-1)

    def of_targets(self, like: Tensor) -> Tensor:
        """Return the correlation ``(K, K)`` at one position, for values ``like`` ``(..., K)``."""
        if self.bands is not None and like.ndim == self.axes + 2:
            return self.by_lag(like).flatten(0, -3)[0]
        matrix = self.matrix
        return like.new_ones(like.shape[-1]).diag() if matrix is None else matrix.to(like)

    def by_lag(self, std: Tensor) -> Tensor:
        """Return a row's correlation at each cyclic distance of its positions, ``(..., K, K)``."""
        sizes = std.shape[1:-1]
        targets = std.shape[-1]
        result = std.new_zeros(*sizes, targets, targets)
        if self.bands is None or len(sizes) != self.axes:
            result.view(-1, targets, targets)[0] = self.of_targets(std)
            return result
        band, roots = self._band_roots(sizes, std.device)
        powers = (roots @ roots.mT)[band].reshape(*sizes, -1)
        return (hartley(powers, self.axes) / math.sqrt(len(band))).to(std).view_as(result)

    def coupled(self, white: Tensor, std: Tensor) -> Tensor:
        """Couple the targets and the positions of independent standard normal draws."""
        if self.bands is None:
            return self.across_targets(white)
        axes = self.axes
        sizes = std.shape[-axes - 1 : -1]
        if any(size.bit_length() > count for size, count in zip(sizes, self.bands.shape)):
            warnings.warn(
                f"Outputs of {tuple(sizes)} positions are larger than the validation rows, which "
                "cannot show how errors move together over such distances. Sums of these draws may "
                "vary too little. Validate on rows of this size.",
                CalibrationWarning,
                stacklevel=2,
            )
        band, roots = self._band_roots(sizes, std.device)
        z = white.flatten(-axes - 1, -2)
        if z.shape[-1] == 1:
            z = z * roots.to(z)[band, 0]
        else:
            z = z.clone()
            for index in band.unique().tolist():
                own = (band == index).nonzero().squeeze(1)
                z[..., own, :] = z[..., own, :] @ roots[index].T.to(z)
        level = z[..., 0, :].reshape(*z.shape[:-2], *[1] * axes, -1) / math.sqrt(len(band))
        field = hartley(z.unflatten(-2, sizes), axes)
        return field + (level - weighted_level(field, std, axes))
