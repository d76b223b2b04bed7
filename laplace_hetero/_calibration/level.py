"""The level of the posterior's variance, before the held-out errors calibrate the noise.

The kernel of the gradients in all the weights gives the linearized network's posterior variance at
some validation positions, after a few hundred training positions and after a quarter as many. A
power law through the two leads to all the rows.
"""

import torch
from torch import Tensor

from .._math.gaussian_process import extrapolated_variance
from .._math.outliers import capped_mean
from .._math.subsample import subsample
from .gradients import GradientKernel
from .sample import Sample, Source

# The most of the held-out error that the posterior may stand for before the calibration. A known
# noise lowers that, but not below the second share.
_MOST_SHARE = 0.8
_LEAST_ROOM = 0.02
# A row of `n` positions counts as `n` to this power: neighbours say much the same.
_POWER_OF_POSITIONS = 0.25


def held_out_average(sample: Sample, values: Tensor) -> Tensor:
    """Return each target's mean of values ``(N, K)``, which a few large ones do not decide."""
    rows = subsample(sample.held_out.nonzero().squeeze(1), 20_000)
    return capped_mean(values[rows], sample.errors.weight[rows])


def _posterior_share(sample: Sample, kernel: GradientKernel) -> float | None:
    """Return the share of the held-out error that the posterior over all the weights has."""
    moves = kernel.matrix.diagonal() > 0  # Exact values teach nothing.
    count = int((moves & ~kernel.held_out).sum())
    kept = sample.kept[0]
    if count < 8 or not (moves & kernel.held_out).any():
        return None
    matrix = kernel.matrix[moves][:, moves]
    weight = kernel.positions.weight[moves].amax(1)
    # Weights that stopped early are small. The prior must be wide enough for what they learned.
    own = matrix[:count, :count]
    prior_factor = kernel.learned[moves][:count].var() / (own.diagonal().mean() - own.mean())
    if not prior_factor.isfinite():
        return None
    rows = kept.n_rows * (kept.n_positions / kept.n_rows) ** _POWER_OF_POSITIONS
    rows *= count / int((~kernel.held_out).sum())
    ratio = extrapolated_variance(matrix * prior_factor.clamp(min=1), weight, count, rows)
    return ratio / (1 + ratio)


def fit_level(
    source: Source,
    sample: Sample,
    kernel: GradientKernel | None,
    parts: Tensor,
    mean_square: Tensor,
    known_noise: Tensor | None,
) -> tuple[Tensor, bool]:
    """Return a factor on each epistemic part ``(N, K, C)``, and whether it may still be fitted.

    The first part is the posteriors', and with several networks the second is their disagreement.
    """

    def share_of(variance: Tensor) -> Tensor:
        return (variance / mean_square)[mean_square > 0].mean().nan_to_num()

    shares = torch.stack([share_of(held_out_average(sample, part)) for part in parts.unbind(-1)])
    members = len(source.networks)
    factors = torch.ones_like(shares)
    is_free = True
    if members > 1:
        factors[1] = members / (members - 1)
    share = (
        _posterior_share(sample, kernel) if kernel and source.request.level_from_kernel else None
    )
    if share and shares[0] > 0:
        # Averaging removes only the part of a network's error in which it differs from the others.
        between = factors[1] * shares[1] if members > 1 else 0
        factors[0] = max(share - between, share / members) / shares[0]
        is_free = False
    room = _MOST_SHARE
    if known_noise is not None:
        room = min(room, max(_LEAST_ROOM, 1 - float(share_of(known_noise))))
    return factors / (factors @ shares / room).clamp(min=1), is_free
