"""The values that a table's targets take exactly. The members train on the other labels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.exact import ChanceModel, exact_values, fit_chances
from .._calibration.features import Covariates
from .._calibration.folds import folds_of
from .._calibration.scale import Errors
from .._math.split import Points
from .features import Features
from .preparation import canonical
from .rows import MOST_HELD_OUT, merged


class ExactValues(NamedTuple):
    """The ``values`` ``(A, K)``, and a model of their chances on features of its own."""

    values: Tensor
    features: Features
    chances: ChanceModel

    def _over_versions(self, table: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the chances and their variances, to which a row's versions add."""
        outcomes, spread = self.features.over_versions(self.chances, table)
        chances, variances = outcomes.movedim(-1, 0).chunk(2)
        return chances, variances + spread.movedim(-1, 0)[: len(chances)]

    def __call__(self, table: np.ndarray) -> Points:
        """Return the point masses of each row.

        What held at the end of a number's range need not hold beyond it. At ``d`` standard
        deviations from there, what that number adds to a chance is divided by ``1 + d``.
        """
        chances, doubt = self._over_versions(table)
        beyond = self.features.beyond(table)
        far = np.flatnonzero(beyond.any(1)).tolist()
        if far:
            distance = torch.from_numpy(beyond[far].max(1, keepdims=True))
            share = distance / (1 + distance)
            without = self._over_versions(np.where(beyond > 0, np.nan, table)[far])[0]
            excess = (chances[:, far] - without).clamp(min=0)
            chances[:, far] -= share * excess
            doubt[:, far] += share * (1 - share) * excess.square()
        return Points(self.values.unsqueeze(1), chances, doubt)


def with_true_zeros(y: np.ndarray) -> np.ndarray:
    """Return the targets ``(N, K)`` with 0 for what is zero but for rounding.

    Those values are tiny beside the largest, and a wide gap parts them from all the others.
    """
    share = np.abs(y) / np.nanmax(np.abs(y), 0).clip(min=np.finfo(float).tiny)
    tiny = share < 1e-8
    return np.where(tiny & ~(~tiny & (share < 1e-5)).any(0), 0.0, y)


def fit_exact_values(
    table: np.ndarray, categorical: np.ndarray, y: np.ndarray, weight: np.ndarray, ends: np.ndarray
) -> tuple[ExactValues | None, np.ndarray]:
    """Return the exact values if there are any, and the targets ``(N, K)`` with NaN for those."""
    rows, weight = merged(table, y, weight, warn=False)
    varies = np.nanmin(y, 0) < np.nanmax(y, 0)
    values = exact_values(torch.tensor(np.where(varies, y[rows], np.nan)), torch.tensor(ends))
    if not len(values):
        return None, y
    others = np.where((y[..., None] == values.T.numpy()).any(-1), np.nan, y)
    # If every label is exact, as for a binary target, the members get a constant.
    others = np.where(np.isnan(others).all(0) & (y == np.nanmax(y, 0)), y, others)
    random = np.random.default_rng(0)
    *ordered, scaling, _ = canonical(table[rows], categorical, y[rows], weight, random)
    table, y, weight = (part[: 4 * MOST_HELD_OUT] for part in ordered)
    outcomes = torch.tensor(y).unsqueeze(-1) == values.T
    features = Features(categorical, scaling)
    is_any = outcomes.any(-1)
    x = features.fit(table, is_any[:, is_any.any(0)].double().numpy(), random).double()
    covariates = Covariates(x, [x.shape[1]], torch.zeros(y.shape[1], 0, dtype=torch.long))
    errors = Errors(
        covariates,
        residuals=is_any.double(),
        weight=torch.tensor(weight[:, None] * ~np.isnan(y)),
        fold=folds_of(x, torch.arange(len(x))),
        held_out=torch.ones(len(x), dtype=torch.bool),
    )
    chances = fit_chances(errors, outcomes)
    return ExactValues(values.nan_to_num(), features, chances), others
