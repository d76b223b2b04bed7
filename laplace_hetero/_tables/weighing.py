"""The ensemble weights of the narrow networks, the wide networks and the linear model.

One set of weights averages their point predictions, and another their noise log-variances and
skews. To find a set, a grid of candidates is scored on the held-out rows, and the candidates are
averaged in proportion to the square root of their likelihood. That overfits less than taking the
best. The two sets are found in turn, twice.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .._calibration.folds import SHARPNESS
from .._calibration.pooling import MemberPrediction, pooled
from .._calibration.scale import typical_square
from .._math.student_t import StudentT
from .rows import Rows
from .targets import PILOT_ROWS

# Candidate weights are multiples of `1 / _GRID`. A final weight under 0.3 such steps is dropped.
_GRID = 10


def _posterior_mean(count: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the posterior mean of ``count`` ensemble weights, over a grid on the simplex.

    ``score`` gives a candidate's held-out log-likelihood, which is multiplied by the constant
    ``SHARPNESS`` to temper it.
    """
    shares = [s for s in product(range(_GRID + 1), repeat=count) if sum(s) == _GRID]
    grid = torch.tensor(shares, dtype=torch.float64) / _GRID
    scores = torch.stack([score(candidate) for candidate in grid])
    weights = (SHARPNESS * scores).softmax(0) @ grid
    weights = weights * (weights >= 0.3 / _GRID)
    return weights / weights.sum()


def weigh(kinds: MemberPrediction, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return two sets of ensemble weights ``(J,)`` for ``J`` groups of models.

    The first averages the groups' point predictions, and the second their noise log-variances and
    skews. ``kinds`` has their held-out predictions ``(J, N, K)`` of the first ``N`` of the
    ``rows``.
    """
    count = len(kinds.location)
    rows = rows.take(slice(kinds.location.shape[1]))
    weights = noise_weights = rows.y.new_full((count,), 1 / count)
    if count == 1 or not (rows.weight.sum(0) > 0).all():
        return weights, noise_weights

    some = slice(1 + PILOT_ROWS // rows.y.shape[1])  # The rows are in a random order.
    kinds = MemberPrediction._make(part[:, some] for part in kinds)
    rows = rows.take(some)
    family = StudentT(5.0)
    factors = torch.logspace(0, 1.5, 16, base=2, dtype=rows.y.dtype).view(-1, 1, 1)

    def score(weights: Tensor, noise_weights: Tensor) -> Tensor:
        """Return the ensemble's held-out Student-t log-likelihood under these candidate weights.

        Each target's predicted noise scale is first multiplied by the factor that fits best.
        """
        prediction = pooled(kinds, weights, noise_weights)
        z = (rows.y - prediction.location) * (-prediction.log_noise / 2).exp()
        scales = factors * typical_square(z, rows.weight).sqrt().nan_to_num(1.0)
        fit = family.log_prob(z / scales)
        totals = (rows.weight * (fit - scales.log() - prediction.log_noise / 2)).sum(1)
        return totals.amax(0).sum()

    for _ in range(2):
        weights = _posterior_mean(count, partial(score, noise_weights=noise_weights))
        noise_weights = _posterior_mean(count, partial(score, weights))
    return weights, noise_weights
