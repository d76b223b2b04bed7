"""Point masses for the values at which labels pile up, such as zero sales on closed days.

A classifier gives each such "exact value" a probability, and the regression ensemble trains on the
other labels. Where a numeric feature is ``d`` standard deviations beyond its training range, the
part of the probability that this feature adds is divided by ``1 + d``. If several features are
beyond, the farthest gives ``d``.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._calibration.exact import ExactValueModel, exact_values, fit_probabilities
from .._calibration.features import Covariates
from .._calibration.folds import folds_of
from .._calibration.scale import Errors
from .._math.split import PointMasses
from .features import Features
from .preparation import canonical_order
from .rows import MOST_HELD_OUT, merge_duplicates


class PointMassModel(NamedTuple):
    """The values on which labels pile up, and the classifier that gives their probabilities.

    Attributes
    ----------
    values : Tensor
        ``(A, K)``: up to ``A`` values for each target.
    features : Features
        The classifier's encoding of the table, which is fitted apart from the regression
        ensemble's.
    chances : ExactValueModel
        Maps those features to the probabilities and their variances.
    """

    values: Tensor
    features: Features
    chances: ExactValueModel

    def _probabilities(self, table: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the probability that a label equals each point mass's value, and its variance.

        Both are ``(A, N, K)``, for up to ``A`` point masses per target. The variance includes that
        from imputing new categories and unexpected missing values.
        """
        outcomes, spread = self.features.over_imputations(self.chances, table)
        probabilities, variances = outcomes.movedim(-1, 0).chunk(2)
        return probabilities, variances + spread.movedim(-1, 0)[: len(probabilities)]

    def __call__(self, table: np.ndarray) -> PointMasses:
        """Return the values at which labels pile up, with each row's probabilities of them.

        What held at the end of a numeric feature's range need not hold beyond it. So there the
        probability shrinks towards the one for a missing value of that feature, if that is lower,
        and its variance grows.
        """
        probabilities, variances = self._probabilities(table)
        beyond = self.features.beyond(table)
        far = np.flatnonzero(beyond.any(1)).tolist()
        if far:
            distance = torch.from_numpy(beyond[far].max(1, keepdims=True))
            share = distance / (1 + distance)
            if_missing = self._probabilities(np.where(beyond > 0, np.nan, table)[far])[0]
            excess = (probabilities[:, far] - if_missing).clamp(min=0)
            probabilities[:, far] -= share * excess
            variances[:, far] += share * (1 - share) * excess.square()
        return PointMasses(self.values.unsqueeze(1), probabilities, variances)


def with_true_zeros(y: np.ndarray) -> np.ndarray:
    """Return the targets ``(N, K)`` with 0 for the values that are zero but for rounding errors.

    Such values are under 1e-8 of a target's largest, and no other value is under 1e-5 of it.
    """
    share = np.abs(y) / np.nanmax(np.abs(y), 0).clip(min=np.finfo(float).tiny)
    tiny = share < 1e-8
    has_small_values = (~tiny & (share < 1e-5)).any(0)
    return np.where(tiny & ~has_small_values, 0.0, y)


def fit_exact_values(
    table: np.ndarray, categorical: np.ndarray, y: np.ndarray, weight: np.ndarray, ends: np.ndarray
) -> tuple[PointMassModel | None, np.ndarray]:
    """Find the values on which the labels ``y`` ``(N, K)`` pile up, and fit their classifier.

    The classifier gives the probability that a row's label is exactly such a value. Return it (or
    None if there are no such values), and ``y`` with NaN in place of those labels. ``ends``
    ``(2, K)`` has the targets' lower and upper bounds.
    """
    rows, weight = merge_duplicates(table, y, weight, warn=False)
    varies = np.nanmin(y, 0) < np.nanmax(y, 0)
    values = exact_values(torch.tensor(np.where(varies, y[rows], np.nan)), torch.tensor(ends))
    if not len(values):
        return None, y

    others = np.where((y[..., None] == values.T.numpy()).any(-1), np.nan, y)
    # If every label is exact, as for a binary target, the members get a constant.
    others = np.where(np.isnan(others).all(0) & (y == np.nanmax(y, 0)), y, others)

    random = np.random.default_rng(0)
    *ordered, scaling, _ = canonical_order(table[rows], categorical, y[rows], weight, random)
    table, y, weight = (part[: 4 * MOST_HELD_OUT] for part in ordered)
    outcomes = torch.tensor(y).unsqueeze(-1) == values.T
    features = Features(categorical, scaling)
    is_exact = outcomes.any(-1)
    x = features.fit(table, is_exact[:, is_exact.any(0)].double().numpy(), random).double()

    covariates = Covariates(x, [x.shape[1]], torch.zeros(y.shape[1], 0, dtype=torch.long))
    errors = Errors(
        covariates,
        residuals=is_exact.double(),
        weight=torch.tensor(weight[:, None] * ~np.isnan(y)),
        fold=folds_of(x, torch.arange(len(x))),
        held_out=torch.ones(len(x), dtype=torch.bool),
    )
    classifier = fit_probabilities(errors, outcomes)
    return PointMassModel(values.nan_to_num(), features, classifier), others
