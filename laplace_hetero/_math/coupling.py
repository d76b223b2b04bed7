"""The Gaussian copula that correlates the errors of one row, over its targets and its positions.

Over the positions (pixels or time steps), the standardized errors are a stationary random field, so
no dense matrix is needed. The field's Hartley coefficients are independent. Those in one *band*, an
octave of frequencies along each axis, share a covariance between the targets. The coefficient of
frequency 0 stands for the row's *total*, the sum of its errors over the positions.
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
    """Return the Hartley transform of ``(..., K)`` along the ``axes`` axes before the last.

    The transform is real, orthonormal, and its own inverse.
    """
    spectrum = torch.fft.fftn(values, dim=tuple(range(-axes - 1, -1)), norm="ortho")
    return spectrum.real - spectrum.imag


def bands_of(sizes: torch.Size, counts: torch.Size, device: torch.device) -> Tensor:
    """Return the flat index of each Hartley coefficient's frequency band, for axes of ``sizes``.

    The Hartley transform is a real Fourier transform, and a band is an octave of its frequencies.
    ``counts`` has the number of bands along each axis. There, band 0 is frequency 0, band 1 is the
    highest octave, and the last band also takes all the lower octaves.
    """
    band = torch.zeros((), dtype=torch.long, device=device)
    for size, count in zip(sizes, counts):
        frequency = torch.fft.fftfreq(size, dtype=torch.float64, device=device).abs()
        octave = (1e-9 - frequency.log2()).floor().clamp(max=count - 1).where(frequency > 0, 0)
        band = band.unsqueeze(-1) * count + octave.long()
    return band.flatten()


def weighted_level(z: Tensor, std: Tensor, axes: int) -> Tensor:
    """Return the ``std``-weighted mean of ``z`` ``(..., K)`` over a row's pixels or time steps.

    These lie on the ``axes`` axes before the last, which are kept with length 1.
    """
    positions = tuple(range(-axes - 1, -1))
    tiny = torch.finfo(std.dtype).tiny
    return (std * z).sum(positions, True) / std.sum(positions, True).clamp(min=tiny)


def circulant(by_lag: Tensor) -> Tensor:
    """Return the block-circulant matrix over all positions (pixels or time steps) and targets.

    ``by_lag`` ``(..., K, K)`` has the block for each cyclic lag between two positions.
    """
    sizes = by_lag.shape[:-2]
    targets = by_lag.shape[-1]
    places = torch.unravel_index(torch.arange(sizes.numel(), device=by_lag.device), (1, *sizes))
    lags = tuple(index.unsqueeze(1) - index for index in places)
    blocks = by_lag[None][lags]
    return blocks.transpose(1, 2).reshape(sizes.numel() * targets, -1)


class Coupling(NamedTuple):
    """The parameters of a Gaussian copula over a row's targets and its pixels or time steps.

    They describe correlated standard normal variables, which each value's quantile function turns
    into draws. Over the pixels or time steps these are a stationary field, whose spectrum is
    constant within each band (octave) of frequencies. With no attribute set, all values are
    independent.

    Attributes
    ----------
    correlation : Tensor, optional
        ``(K, K)``, between the targets.
    bands : Tensor, optional
        ``(..., K, K)``, the targets' covariance in each band of frequencies.
    damping : Tensor, optional
        ``(..., K)``, a factor on each band of the drawn errors. Where errors cancel in sums, it
        removes the power that uneven variances and a skew would put back, and gives it to the
        other bands.
    factors : Tensor, optional
        ``(K, R)``, loadings that replace ``correlation`` for many targets. Off its diagonal, the
        correlation is ``factors @ factors.T``.
    other_power : Tensor, optional
        ``(K,)``, the mean power of the non-zero frequencies in the validation rows. For rows of
        another size, the power at frequency 0 is scaled with the rest, so their ratio stays the
        same. Without it, as in format 3, the power at frequency 0 is fixed.
    """

    correlation: Tensor | None = None
    bands: Tensor | None = None
    damping: Tensor | None = None
    factors: Tensor | None = None
    other_power: Tensor | None = None

    @property
    def matrix(self) -> Tensor | None:
        """The targets' correlation as a dense matrix ``(K, K)``, or None if there is none."""
        if self.factors is None:
            return self.correlation
        return (self.factors @ self.factors.T).fill_diagonal_(1)

    @property
    def design_effect(self) -> float:
        """The factor by which correlation multiplies the variance of a row's summed errors.

        The sum is over the row's pixels or time steps, and the factor is averaged over the targets.
        """
        if self.bands is None:
            return 1.0
        variances = self.bands.flatten(0, -3)[0].diagonal()
        damping = 1 if self.damping is None else self.damping.flatten(0, -2)[0]
        return float((variances * damping**2).mean())

    def _share_at_zero(self, count: int) -> Tensor:
        """Return the share ``(K,)`` of the variance at frequency 0, for ``count`` positions."""
        assert self.bands is not None
        power = self.bands.flatten(0, -3)[0].diagonal()
        if count == 1:
            return torch.ones_like(power)
        if self.other_power is None:
            return (power / count).clamp(max=1)
        return power / (power + (count - 1) * self.other_power)

    def total_variance(self, std: Tensor) -> Tensor:
        """Return the variance of each row's errors summed over its pixels or time steps.

        ``std`` has the errors' standard deviations. The result leaves out ``damping``, the factors
        that filter the errors after they are drawn.
        """
        count = std.shape[-self.axes - 1 : -1].numel()
        return self._share_at_zero(count).to(std) * self.total(std).square()

    def total(self, values: Tensor) -> Tensor:
        """Sum ``values`` ``(..., K)`` over a row's pixels or time steps, and keep those axes."""
        return values.sum(tuple(range(-self.axes - 1, -1)), True)

    def with_scaled_total(self, scores: Tensor, std: Tensor, factor: Tensor) -> Tensor:
        """Rescale standard normal ``scores`` so that a row's summed error varies more, or less.

        The variance of the sum of ``std * scores`` over the row's pixels or time steps is
        multiplied by ``factor``. The deviations from the row's weighted mean are rescaled too, so
        that each score keeps its variance.
        """
        share = (self.total_variance(std) / self.total(std).square()).nan_to_num().clamp(max=0.99)
        factor = factor.nan_to_num(1.0).clamp(min=0).minimum(1 / share)
        level = weighted_level(scores, std, self.axes)
        rest = (1 - factor * share).clamp(min=0) / (1 - share)
        return factor.sqrt() * level + rest.sqrt() * (scores - level)

    def damped(self, errors: Tensor, std: Tensor) -> Tensor:
        """Return drawn ``errors`` filtered over a row's pixels or time steps.

        Each octave of frequencies is multiplied by its factor in ``damping``. Errors whose ``std``
        is under a thousandth of the row's mean ``std`` are left unchanged.
        """
        if self.damping is None:
            return errors
        sizes = std.shape[-self.axes - 1 : -1]
        band = bands_of(sizes, self.damping.shape[:-1], std.device)
        factors = self.damping.to(errors).flatten(0, -2)[band].unflatten(0, sizes)
        result = hartley(hartley(errors, self.axes) * factors, self.axes)
        mean_std = std.mean(tuple(range(-self.axes - 1, -1)), True)
        return result.where(std > 1e-3 * mean_std, errors)

    @property
    def axes(self) -> int:
        """The number of spatial or time axes of an output along which errors are correlated."""
        return 0 if self.bands is None else self.bands.ndim - 2

    def along_last_axis(self, layout: Layout) -> Tensor | None:
        """Return the correlation along the targets' last axis, averaged over their other axes.

        This is for a model whose ``layout`` arranges its targets on several axes. With one axis the
        result is the whole correlation matrix, and for independent targets it is None.
        """
        matrix = self.matrix
        if matrix is None:
            return None
        blocks = layout.along_last_axis(matrix)
        return blocks if blocks.ndim == 2 else blocks.flatten(0, -3).mean(0)

    def suited_to(self, std: Tensor) -> "Coupling":
        """Return the copula, over the targets alone if ``std`` lacks its spatial or time axes."""
        if std.ndim < self.axes + 2:
            return self._replace(bands=None, damping=None, other_power=None)
        return self

    def normal(
        self, shape: tuple[int, ...], std: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Draw standard normal values of this ``shape``, correlated as the copula says.

        ``std`` ``(..., K)`` has the standard deviations of the errors that they will become.
        """
        in_double = self.bands is None and self.correlation is not None
        dtype = torch.float64 if in_double else None
        white = std.new_empty(shape, dtype=dtype)
        return self.coupled(white.normal_(generator=generator), std).to(std.dtype)

    def across_targets(self, white: Tensor) -> Tensor:
        """Give independent standard normal draws ``(..., K)`` the targets' correlation."""
        if self.factors is not None:
            unique_std = (1 - self.factors.square().sum(1, keepdim=True)).clamp(min=1e-6).sqrt()
            basis, singular, _ = torch.linalg.svd(self.factors / unique_std, full_matrices=False)
            stretched = (basis * ((1 + singular.square()).sqrt() - 1)).to(white)
            return (white + white @ basis.to(white) @ stretched.T) * unique_std.to(white).squeeze(1)
        if self.correlation is None:
            return white
        root = cholesky(self.correlation.to(white.device, torch.float64))
        return white @ root.T.to(white)

    def _band_roots(self, sizes: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each frequency's band (octave), and a root of each band's target covariance.

        The frequencies are those of a real Fourier transform over pixels or time steps, on axes of
        these ``sizes``. The roots are scaled so that the field has the variance 1 everywhere.
        """
        assert self.bands is not None
        band = bands_of(sizes, self.bands.shape[:-2], device)
        covariances = self.bands.to(device).flatten(0, -3)

        # Rescale the bands so that each position has the variance 1, however many there are.
        variances = covariances.diagonal(0, 1, 2)
        total = len(band) * self._share_at_zero(len(band)).to(device)
        rest = (len(band) - total) / variances[band[1:]].sum(0).clamp(min=1e-300)
        factors = torch.cat([(total / variances[0])[None], rest.expand(len(variances) - 1, -1)])
        return band, cholesky(covariances) * factors.sqrt().unsqueeze(-1)

    def target_correlation(self, like: Tensor) -> Tensor:
        """Return the correlation ``(K, K)`` between the targets at one pixel or time step.

        ``like`` ``(..., K)`` gives the output's shape, dtype and device.
        """
        if self.bands is not None and like.ndim == self.axes + 2:
            return self.correlation_by_lag(like).flatten(0, -3)[0]
        matrix = self.matrix
        if matrix is None:
            return like.new_ones(like.shape[-1]).diag()
        return matrix.to(like)

    def correlation_by_lag(self, std: Tensor) -> Tensor:
        """Return the correlation ``(..., K, K)`` at each cyclic lag in pixels or time steps.

        ``std`` ``(N, ..., K)`` gives the output's shape, dtype and device.
        """
        sizes = std.shape[1:-1]
        targets = std.shape[-1]
        result = std.new_zeros(*sizes, targets, targets)
        if self.bands is None or len(sizes) != self.axes:
            result.view(-1, targets, targets)[0] = self.target_correlation(std)
            return result
        band, roots = self._band_roots(sizes, std.device)
        powers = (roots @ roots.mT)[band].reshape(*sizes, -1)
        return (hartley(powers, self.axes) / math.sqrt(len(band))).to(std).view_as(result)

    def coupled(self, white: Tensor, std: Tensor) -> Tensor:
        """Correlate independent standard normal draws ``white`` within each row.

        They are correlated over the targets and over the pixels or time steps. ``std`` ``(..., K)``
        has the errors' standard deviations. The row's mean under these weights, instead of its
        plain mean, gets the variance of frequency 0.
        """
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
                in_band = (band == index).nonzero().squeeze(1)
                z[..., in_band, :] = z[..., in_band, :] @ roots[index].T.to(z)

        # The coefficient of frequency 0 alone decides the field's weighted mean.
        level = z[..., 0, :].reshape(*z.shape[:-2], *[1] * axes, -1) / math.sqrt(len(band))
        field = hartley(z.unflatten(-2, sizes), axes)
        return field + (level - weighted_level(field, std, axes))
