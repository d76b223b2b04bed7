"""A table's labels that are plainly errors."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from .._calibration.exact import exact_values
from .._calibration.folds import LEAST_ROWS
from .._math.outliers import MOST_WILD, wild_labels
from .._math.ridge import ridge
from .._math.subsample import subsample
from .._warnings import DataWarning
from .features import SPAN, WILD_RATIO
from .scaling import Scaling
from .targets import PILOT_ROWS


def wild_targets(table: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Return which of a target's labels are wild, judged by the errors of a linear model."""
    y, inputs = torch.tensor(column).unsqueeze(1), torch.tensor(table).nan_to_num(-1e300)
    # A common exact value is no code, and says nothing of the other labels' spread.
    on_value = y == exact_values(y).T
    others = ~on_value[:, on_value.double().mean(0) > MOST_WILD].any(1)
    if others.sum() < LEAST_ROWS:
        spread = float(y.abs().median()) or 1.0
        return wild_labels((y - y.median()) * others[:, None], y, inputs, spread)[:, 0].numpy()
    distances = (y - y[others].median()) * others[:, None]
    apart = wild_labels(distances, y, inputs, spread=1e-6 * float(distances.abs().max()) or 1.0)
    if not apart.any():
        return apart[:, 0].numpy()
    x = torch.tensor(Scaling(table, WILD_RATIO, SPAN)(table)).nan_to_num().clamp(-SPAN, SPAN)
    rows = subsample((others & ~apart[:, 0]).nonzero().squeeze(1), PILOT_ROWS)
    line = ridge(x[rows], y[rows], torch.ones_like(y[rows]))
    errors = y - x @ line.slopes - line.intercept
    errors[rows] = line.residuals
    return (apart & wild_labels(errors * others[:, None], y))[:, 0].numpy()


def without_wild(
    table: np.ndarray, y: np.ndarray, names: Sequence[object], rows: pd.Index
) -> np.ndarray:
    """Return targets ``(N, K)`` with NaN for wild values, and name their rows in a warning."""
    y = y.copy()
    for name, column in zip(names, y.T):
        far = ~np.isnan(column)
        far[far.copy()] = wild_targets(table if far.all() else table[far], column[far])
        if far.any():
            listed = ", ".join(map(repr, rows[far][:10].tolist()))
            warnings.warn(
                f"Target {name!r} has {far.sum()} wild value(s), such as {column[far][0]:g}, in "
                f"row {listed}{' and more' * int(far.sum() > 10)}, many times as far out as any "
                "other. They are left out. If they are real, fit a transformed target, such as "
                "its logarithm.",
                DataWarning,
                stacklevel=2,
            )
            column[far] = np.nan
    return y
