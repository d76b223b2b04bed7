"""Finding "wild" labels: those that are plainly errors, such as a code of 9999 among prices.

They are judged by the residuals of a linear model. Extreme labels are kept, however far out, if
their rows form a rare group that the input features identify. The warning names a row by the pandas
index of ``y``, if it has one.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._calibration.exact import exact_values
from .._calibration.folds import LEAST_ROWS
from .._calibration.screening import warn_of_far_labels
from .._math.outliers import MOST_WILD, NAMED_CODES, wild_labels
from .._math.ridge import ridge
from .._math.subsample import subsample
from .features import SPAN, WILD_RATIO
from .scaling import Scaling
from .targets import PILOT_ROWS


def _errors(table: np.ndarray, y: Tensor, inputs: Tensor) -> tuple[Tensor, float | None]:
    """Return the residuals ``(N, 1)`` that show which labels are gross errors, and their spread.

    They are those of a ridge regression that is fitted without the labels far from the median, or
    all 0 if no label is that far. The spread is None, for the caller to estimate, unless nearly all
    labels sit on a few repeated values. Then the labels' typical size stands in for it, and the
    residuals are taken from the median.
    """
    # A common exact value is no code, and says nothing of the other labels' spread.
    on_value = y == exact_values(y).T
    others = ~on_value[:, on_value.double().mean(0) > MOST_WILD].any(1, keepdim=True)
    if others.sum() < LEAST_ROWS:
        return (y - y.median()) * others, float(y.abs().median()) or 1.0

    distances = (y - y[others].median()) * others
    tiny = 1e-6 * float(distances.abs().max()) or 1.0
    is_suspect = wild_labels(distances, y, inputs, tiny, NAMED_CODES)
    if not is_suspect.any():
        return torch.zeros_like(y), None

    x = torch.tensor(Scaling(table, WILD_RATIO, SPAN)(table)).nan_to_num().clamp(-SPAN, SPAN)
    rows = subsample((others & ~is_suspect).nonzero()[:, 0], PILOT_ROWS)
    line = ridge(x[rows], y[rows], torch.ones_like(y[rows]))
    errors = y - x @ line.slopes - line.intercept
    errors[rows] = line.residuals
    return errors * others, None


def wild_targets(table: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of one target's plainly wrong labels, and of its milder outliers.

    The former, such as a code of 9999 among prices, are to be dropped; the latter only warned of.
    """
    y = torch.tensor(column).unsqueeze(1)
    inputs = torch.tensor(table).nan_to_num(-1e300)
    errors, spread = _errors(table, y, inputs)
    wild = wild_labels(errors, y, inputs, spread)
    far = wild_labels(errors, y, inputs, spread, NAMED_CODES) & ~wild
    return np.flatnonzero(wild), np.flatnonzero(far)


def without_wild(
    table: np.ndarray, y: np.ndarray, names: Sequence[object], rows: pd.Index
) -> np.ndarray:
    """Return targets ``(N, K)`` with NaN for plainly wrong labels, and warn of their rows."""
    y = y.copy()
    for name, column in zip(names, y.T):
        known = np.flatnonzero(~np.isnan(column))
        wild, far = wild_targets(table[known], column[known])
        wild = known[wild]
        far = known[far]
        warn_of_far_labels(f"target {name!r}", rows[wild].tolist(), list(column[wild]), True)
        warn_of_far_labels(f"target {name!r}", rows[far].tolist(), list(column[far]), False)
        column[wild] = math.nan
    return y
