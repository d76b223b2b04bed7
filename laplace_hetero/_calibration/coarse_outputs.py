"""Jitter for outputs that lie on a coarse grid, because a layer computed them in half precision.

Together with the features, such an output reveals its own rounding error. The noise model would
take that error for a known offset of each row, and would misjudge the spread around it.
"""

import torch

from .._math.mean_error import fixed_normal
from .._math.subsample import subsample
from .._network.network import Network
from .mixture import rounding_variance
from .positions import Positions

# The grid's spacing is estimated from at most this many positions.
_ROWS = 4096


def hide_rounding(positions: Positions, network: Network) -> None:
    """Jitter a network's half-precision outputs among the noise model's inputs, in place.

    The jitter's standard deviation is twice the outputs' spacing. Without it, the noise model could
    learn each output's rounding error. The spacing between the outputs' possible values is
    estimated from rows that have different features and the same output. It is capped at the
    relative spacing of bfloat16. Only the noise model's training sees the jitter; predictions do
    not.
    """
    means = positions.means[..., 0]
    rows = subsample(torch.arange(len(means), device=means.device), _ROWS)
    # Copies of one row repeat their output on any grid, so only one of them counts.
    sums, order = positions.covariates[rows].sum(1, dtype=torch.float64).sort()
    rows = rows[order][sums != sums.roll(1)]
    variance = rounding_variance(means[rows], positions.residuals[rows], positions.weight[rows])
    spacing = ((12 * variance).sqrt() / means.abs()).nan_to_num()
    spacing = spacing.clamp(max=torch.finfo(torch.bfloat16).eps)
    jitter = 2 * spacing * fixed_normal(means.shape, means)

    first = sum(tap.width for tap in network.readout.taps)
    targets = means.shape[1]
    outputs = positions.covariates[:, first : first + targets]
    log_magnitudes = positions.covariates[:, -network.layout.width :][:, :targets]
    outputs *= 1 + jitter
    log_magnitudes += jitter
