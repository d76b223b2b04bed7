"""The inputs of the small networks that learn the noise, standardized and reduced.

They come from the *readout* of the user's network: the inputs of several of its layers, its
outputs, and the location of the pixel or time step, if any. Each of these parts is reduced to its
leading principal components. Up to four single columns that clearly correlate with the errors' size
are added.

The readout also holds *sizes*: the logarithms of each output's magnitude and of its gradient's
norm. The noise's log scale is linear in them, which carries it over any number of decades.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.linalg import leading_directions
from .._math.memory import rows_per_chunk
from .._math.subsample import subsample

# Covariates are clipped at this many standard deviations, so that far rows get no extreme noise.
_CLIP = 4.0
# Each part of the readout enters through this many principal components.
_COMPONENTS = 32


class Covariates(NamedTuple):
    """The features that the noise may depend on, for ``N`` rows, pixels or time steps.

    Attributes
    ----------
    values : Tensor
        ``(N, F)``, for ``F`` features.
    widths : list of int
        The number of columns in each part, such as a layer's features.
    size_columns : Tensor
        ``(K, H)``: for each target, the ``H`` columns that hold the log magnitudes of its output
        and gradient. Its noise may be proportional to those magnitudes.
    """

    values: Tensor
    widths: list[int]
    size_columns: Tensor


class Projection(NamedTuple):
    """The map from ``F`` features to the noise networks' inputs: a clipping, then an affine map.

    Attributes
    ----------
    ends, center, basis : Tensor
        The clipping ``(2, F)``, and the map ``(covariates - center) @ basis`` to ``D`` components.
    size_columns, least_sizes, size_center : Tensor
        ``(K, H)``: the columns of each target's ``H`` log sizes (the magnitudes of its output and
        gradient), their lower limits and their means. Sizes are clipped from below only, so that
        the noise can grow with them.
    """

    ends: Tensor
    center: Tensor
    basis: Tensor
    size_columns: Tensor
    least_sizes: Tensor
    size_center: Tensor

    def components(self, covariates: Tensor) -> Tensor:
        """Return the features, clipped and projected to ``D`` components, ``(N, D)`` in float32."""
        pieces = covariates.split(rows_per_chunk(covariates.shape[1]))
        return torch.cat([(p.clamp(*self.ends) - self.center) @ self.basis for p in pieces]).float()

    def sizes(self, covariates: Tensor) -> Tensor:
        """Return the ``H`` centred log magnitudes of each target's output and gradient.

        They are columns of the features ``covariates``. The result is ``(N, K, H)``.
        """
        sizes = covariates[:, self.size_columns].clamp(min=self.least_sizes)
        return (sizes - self.size_center).float()


def _basis(raw: Tensor, z: Tensor, generator: torch.Generator) -> Tensor:
    """Return a basis of the approximate leading principal components of a group of features.

    ``raw`` holds the group's columns, such as one layer's, and ``z`` the same, standardized. The
    basis is scaled so that the components' total variance is 2, or 1 for a single column.
    """
    width = z.shape[1]
    # One-hot indicators have no leading components, so all their directions are kept.
    is_one_hot = ((raw == 0) | (raw == 1)).all() and raw.sum(1).max() <= 1
    count = width if is_one_hot else _COMPONENTS
    basis = leading_directions(z, count, generator)
    total = (z @ basis).square().sum(1).mean()
    return basis * (min(2, width) / total.clamp(min=1e-6)).sqrt()


def _correlated_columns(z: Tensor, signal: Tensor) -> Tensor:
    """Return a matrix that selects up to four columns of ``z`` that correlate with the ``signal``.

    The z-score of a column's correlation must exceed the largest that so many unrelated columns
    would give, by about 1. Principal components would lose such a column among many others, as they
    do a rare flag.
    """
    centred = signal - signal.mean()
    scores = (centred @ z).abs() / (centred.square() @ z.square()).sqrt().clamp(min=1e-30)
    best = scores.topk(min(len(scores), _COMPONENTS // 8))
    chosen = best.indices[best.values > 1 + math.sqrt(2 * math.log(1 + len(scores)))]
    return (torch.arange(len(scores), device=z.device).unsqueeze(1) == chosen).to(z) / 2


def fit_projection(covariates: Covariates, weight: Tensor, signal: Tensor) -> Projection:
    """Fit the standardization and PCA of the noise model's inputs, on rows with a ``weight``.

    ``signal`` ``(N,)`` is a proxy for what the noise networks are to learn, such as the errors'
    size. Columns that correlate with it are kept beside the principal components.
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
    bases = [_basis(raw[:, keep], scores[:, keep], generator) for raw, scores, keep in parts]
    reduced = torch.block_diag(*bases)
    reduced = torch.cat([reduced, _correlated_columns(z[:, varies], signal[rows].float())], 1)
    basis = center.new_zeros(len(center), max(1, reduced.shape[1]))
    basis[varies, : reduced.shape[1]] = reduced.to(basis) * scale[varies].unsqueeze(1)

    sizes = some[:, size_columns]
    counts = (weight[rows] > 0).unsqueeze(-1)
    size_center = sizes.where(counts, torch.nan).nanmean(0).nan_to_num()
    least_sizes = sizes.where(counts, size_center).amin(0)
    ends = torch.stack([center - reach, center + reach])
    return Projection(ends, center, basis, size_columns, least_sizes, size_center)
