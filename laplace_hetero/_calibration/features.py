"""The inputs of the small networks that learn the noise: a readout, standardized and reduced."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.linalg import leading_directions
from .._math.memory import rows_per_chunk
from .._math.subsample import subsample

# Standardized covariates are clipped at this size, so that far rows get no extreme noise.
_CLIP = 4.0
# Each part of the readout enters through this many principal components.
_COMPONENTS = 32


class Covariates(NamedTuple):
    """What the noise may depend on.

    Attributes
    ----------
    values : Tensor
        ``(N, F)``.
    widths : list of int
        The number of columns in each part, such as a layer's features.
    size_columns : Tensor
        ``(K, H)``: for each target, the columns that are logarithms of sizes, to which its noise
        may be proportional.
    """

    values: Tensor
    widths: list[int]
    size_columns: Tensor


class Projection(NamedTuple):
    """An affine map of the covariates, which are clipped first.

    Attributes
    ----------
    ends, center, basis : Tensor
        The clipping ``(2, F)``, and the map ``(covariates - center) @ basis`` to ``D`` components.
    size_columns, least_sizes, size_center : Tensor
        ``(K, H)``. Sizes are clipped from below only, so that the noise can grow with them.
    """

    ends: Tensor
    center: Tensor
    basis: Tensor
    size_columns: Tensor
    least_sizes: Tensor
    size_center: Tensor

    def components(self, covariates: Tensor) -> Tensor:
        """Return ``(N, D)`` in float32."""
        pieces = covariates.split(rows_per_chunk(covariates.shape[1]))
        return torch.cat([(p.clamp(*self.ends) - self.center) @ self.basis for p in pieces]).float()

    def sizes(self, covariates: Tensor) -> Tensor:
        """Return ``(N, K, H)`` in float32."""
        sizes = covariates[:, self.size_columns].clamp(min=self.least_sizes)
        return (sizes - self.size_center).float()


def _basis(raw: Tensor, z: Tensor, generator: torch.Generator) -> Tensor:
    """Return columns that span about the leading principal components of one part."""
    width = z.shape[1]
    # Indicators of which at most one is set have no leading components.
    is_one_hot = ((raw == 0) | (raw == 1)).all() and raw.sum(1).max() <= 1
    basis = leading_directions(z, width if is_one_hot else _COMPONENTS, generator)
    total = (z @ basis).square().sum(1).mean()
    return basis * (min(2, width) / total.clamp(min=1e-6)).sqrt()


def _telling_columns(z: Tensor, signal: Tensor) -> Tensor:
    """Return selectors for the few columns that correlate with the signal beyond any chance.

    Principal components would lose such a column among many others, as they do a rare flag.
    """
    centred = signal - signal.mean()
    scores = (centred @ z).abs() / (centred.square() @ z.square()).sqrt().clamp(min=1e-30)
    best = scores.topk(min(len(scores), _COMPONENTS // 8))
    chosen = best.indices[best.values > 1 + math.sqrt(2 * math.log(1 + len(scores)))]
    return (torch.arange(len(scores), device=z.device).unsqueeze(1) == chosen).to(z) / 2


def fit_projection(covariates: Covariates, weight: Tensor, signal: Tensor) -> Projection:
    """Standardize and reduce the covariates of the rows that have a ``weight`` ``(N, K)``.

    The ``signal`` ``(N,)`` is like what is to be learned from them.
    """
    values, widths, size_columns = covariates
    size_columns = size_columns.to(values.device)
    rows = subsample((weight.any(1) | ~weight.any()).nonzero().squeeze(1), 5000)
    some = values[rows]
    std, center = torch.std_mean(some, 0, correction=0)
    varies = std > 16 * torch.finfo(std.dtype).eps * center.abs()
    scale = torch.where(varies, 1 / std, 0)
    reach = _CLIP * std * varies
    z = (some - center).mul_(scale).clamp_(-_CLIP, _CLIP).float()

    generator = torch.Generator().manual_seed(0)
    parts = zip(some.split(widths, 1), z.split(widths, 1), varies.split(widths))
    reduced = torch.block_diag(*(_basis(a[:, own], b[:, own], generator) for a, b, own in parts))
    reduced = torch.cat([reduced, _telling_columns(z[:, varies], signal[rows].float())], 1)
    basis = center.new_zeros(len(center), max(1, reduced.shape[1]))
    basis[varies, : reduced.shape[1]] = reduced.to(basis) * scale[varies].unsqueeze(1)

    sizes = some[:, size_columns]
    counts = (weight[rows] > 0).unsqueeze(-1)
    size_center = sizes.where(counts, torch.nan).nanmean(0).nan_to_num()
    least_sizes = sizes.where(counts, size_center).amin(0)
    ends = torch.stack([center - reach, center + reach])
    return Projection(ends, center, basis, size_columns, least_sizes, size_center)
