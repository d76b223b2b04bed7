"""The ensemble's linear model: Bayesian ridge regression, for many features and few rows."""

import torch

from .._host.base import HeteroLaplace
from .._math.memory import rows_per_chunk
from .._math.ridge import ridge
from .members import Networks, TrainedKind, linear_posterior, member_prediction
from .rows import Rows

# The most weights that get a full posterior. Its size is quadratic, so more get a diagonal one.
_MOST_FOR_FULL = 400


def _fit(rows: Rows) -> HeteroLaplace:
    """Return the Laplace object of a ridge regression, whose prior follows from the penalty.

    The noise variance is constant: the mean square of the leave-one-out residuals.
    """
    rows = rows.take(slice(max(1000, 2 * rows_per_chunk(rows.x.shape[1]))))
    line = ridge(rows.x.double(), rows.y, rows.weight)
    slopes = line.slopes
    intercept = line.intercept
    penalty = line.penalty

    full = slopes.numel() + len(intercept) <= _MOST_FOR_FULL
    squares = rows.weight * line.residuals.square()
    noise = (squares.sum(0) / rows.weight.sum(0)).nan_to_num(1.0).clamp(min=1e-12)
    if not full:  # A diagonal posterior keeps the whole of a weak prior, however well rows fit.
        penalty = penalty.clamp(min=rows.x.double().var(0, correction=0).sum())
    prior = torch.cat([(penalty / noise).repeat_interleave(len(slopes)), torch.ones_like(noise)])

    log_precision = torch.zeros_like(slopes), -noise.log()
    structure = "full" if full else "diag"
    return linear_posterior((slopes, intercept), log_precision, rows, structure, prior)


def train_linear(rows: Rows, folds: int) -> TrainedKind:
    """Fit the ensemble's ridge regression on all the rows, and predict ``folds`` folds held out."""
    held_out = [
        member_prediction(_fit(rows.without(fold)), rows.x[rows.span(fold)].double())
        for fold in range(folds)
    ]
    return TrainedKind(Networks([_fit(rows)], rows.y.new_ones(1)), held_out)
