"""The overall size (the *level*) of the posterior's variance, before the noise is calibrated.

A Gaussian process with the tangent kernel of all the weights gives the posterior variance at a few
hundred validation points, once given a few hundred training points and once given a quarter of
those. A power law through the two extrapolates to the true number of rows. The kernel's prior is
widened, if need be, until it can produce the spread of the outputs that the last layer has learned.

One factor then scales the Laplace posterior to that level. For ``M`` networks, the variance between
them is subtracted from the level, but at least ``1 / M`` of it is left. Last, all the parts of the
mean's variance are scaled down if they exceed 80% of the held-out squared error.
"""

import torch
from torch import Tensor

from .._math.gaussian_process import extrapolated_variance
from .._math.outliers import capped_mean
from .._math.subsample import subsample
from .gradients import GradientKernel
from .sample import Sample, Source

# The largest share of the held-out squared error that the mean's variance may have before the
# calibration. A known noise variance lowers that limit, but not below `_LEAST_ROOM`.
_MOST_SHARE = 0.8
_LEAST_ROOM = 0.02
# A row of `n` positions counts as `n` to this power: neighbours say much the same.
_POWER_OF_POSITIONS = 0.25


def held_out_average(sample: Sample, values: Tensor) -> Tensor:
    """Return each target's robust mean ``(K,)`` of ``values`` ``(N, K)`` over the validation rows.

    Values are capped at five times their 97% quantile, so that a few far rows do not decide it.
    """
    rows = subsample(sample.held_out.nonzero().squeeze(1), 20_000)
    return capped_mean(values[rows], sample.errors.weight[rows])


def _posterior_share(sample: Sample, kernel: GradientKernel) -> float | None:
    """Return the share of the held-out squared error that a GP's posterior variance explains.

    The Gaussian process has the network's tangent ``kernel``, and its variance is extrapolated to
    the whole training set. The result is None if too few of the kernel's points have a gradient, or
    their gradients are all alike.
    """
    has_gradient = kernel.matrix.diagonal() > 0  # An output without a gradient informs no weight.
    count = int((has_gradient & ~kernel.held_out).sum())
    kept = sample.kept[0]
    if count < 8 or not (has_gradient & kernel.held_out).any():
        return None

    matrix = kernel.matrix[has_gradient][:, has_gradient]
    weight = kernel.positions.weight[has_gradient].amax(1)
    # Weights that stopped early are small. The prior must be wide enough for what they learned.
    training = matrix[:count, :count]
    prior_variation = training.diagonal().mean() - training.mean()
    prior_factor = kernel.learned[has_gradient][:count].var() / prior_variation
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
    """Return a factor ``(C,)`` on each part of the mean's variance, and whether it is only a guess.

    The first of the ``C`` ``parts`` ``(N, K, C)`` is the posteriors' variance. Any second is the
    networks' disagreement, or the squared change that a ridge refit would make to a single
    network's mean. ``mean_square`` ``(K,)`` is the held-out squared error. The factors match the
    variance to that of a Gaussian process with the tangent ``kernel``. Where that is not done, they
    are a guess, which the later calibration is free to change.
    """

    def share_of(variance: Tensor) -> Tensor:
        return (variance / mean_square)[mean_square > 0].mean().nan_to_num()

    shares = torch.stack([share_of(held_out_average(sample, part)) for part in parts.unbind(-1)])
    members = len(source.networks)
    factors = torch.ones_like(shares)
    is_free = True
    if members > 1:
        factors[1] = members / (members - 1)

    share = None
    if kernel and source.request.level_from_kernel:
        share = _posterior_share(sample, kernel)
    if share and shares[0] > 0:
        # Averaging removes only the part of a network's error in which it differs from the others.
        between = factors[1] * shares[1] if members > 1 else 0
        factors[0] = max(share - between, share / members) / shares[0]
        is_free = False

    room = _MOST_SHARE
    if known_noise is not None:
        room = min(room, max(_LEAST_ROOM, 1 - float(share_of(known_noise))))
    return factors / (factors @ shares / room).clamp(min=1), is_free
