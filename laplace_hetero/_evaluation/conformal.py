"""Split-conformal intervals on the standardized residual."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._math.outliers import wild_errors
from .._math.predictive import (
    HeteroscedasticPredictive,
    band_around,
    band_scores,
    check_level,
    is_exact,
    median_of,
    own_multiplier,
)
from .._network.batches import Loader
from .._warnings import CalibrationWarning, DataWarning
from .groups import By, groups_of
from .online import OnlineIntervals
from .predictors import Predicts, held_out_predictions, predictor_of

# Keeps a product such as 0.9 * 10 from rounding up past a whole number.
_SLACK = 1e-9
_FAR_OFF, _ROWS_TO_JUDGE = 1.5, 20


class ConformalIntervals:
    """What ``conformalize`` returns.

    Attributes
    ----------
    scores : Tensor
        The calibration rows' ``|y - mean| / stddev``, sorted along axis 0: ``(N, ..., K)``.
        For a skewed or bounded predictive they are normal scores, ``|Phi^-1(cdf(y))|``.
        Missing labels are NaN, and come last.
    """

    # Each row's largest score, sorted. Intervals that an earlier release pickled have none.
    _largest: Tensor | None = None
    # With groups, each one's own intervals.
    _by: By = None
    _groups: Mapping[Hashable, "ConformalIntervals"] = MappingProxyType({})

    def __init__(self, predictor: Predicts, scores: Tensor) -> None:
        self._predictor = predictor
        self._largest = _largest_scores(scores.flatten(1)).sort().values
        # Exact values have the score -1. They are always inside, and must not narrow others.
        others = (scores >= 0).sum(0) >= _ROWS_TO_JUDGE
        self.scores = (
            scores.masked_fill((scores < 0) & others, math.nan).clamp(min=0).sort(0).values
        )

    def _multiplier(self, level: float, joint: bool) -> Tensor:
        scores = self._largest if joint else self.scores
        if scores is None:
            raise ValueError(
                "These intervals were stored without joint scores. Conformalize again."
            )
        return _conformal_quantile(scores, level).expand(self.scores.shape[1:])

    def _ends(
        self, prediction: HeteroscedasticPredictive, x: Any, level: float, joint: bool
    ) -> tuple[Tensor, Tensor]:
        pooled = self._multiplier(level, joint)
        _check_same_outputs(self.scores, prediction.mean)
        if self._by is None:
            return band_around(prediction, pooled)
        own = {}
        for name, group in self._groups.items():
            with suppress(ValueError):  # It has too few rows for this level.
                own[name] = group._multiplier(level, joint)
        names = groups_of(self._by, x, len(prediction.mean))
        if lacking := [name for name in dict.fromkeys(names) if name not in own]:
            warnings.warn(
                f"The groups {lacking[:5]} are new, or have too few calibration rows for a level "
                f"of {level}. They get the largest multiplier of any group, without a guarantee. "
                "Calibrate on more of their rows, or merge them.",
                DataWarning,
                stacklevel=3,
            )
        widest = torch.stack([pooled, *own.values()]).amax(0)
        return band_around(prediction, torch.stack([own.get(name, widest) for name in names]))

    def interval(
        self, x: object, level: float = 0.9, *, joint: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)``, each ``(..., K)``.

        Parameters
        ----------
        x
            What the predictor's ``predict_distribution`` takes.
        level : float
            Each target of a row that is exchangeable with the calibration rows falls inside with
            at least this probability.
        joint : bool
            Whether that is to hold for all of a row's targets and positions at once.
        """
        return self._ends(self._predictor.predict_distribution(x), x, level, joint)

    def _band(
        self, level: float, prediction: HeteroscedasticPredictive, x: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the median, and positive, finite distances from it to the interval's ends."""
        center, std = median_of(prediction), prediction.stddev
        least = 1e-3 * std + torch.finfo(std.dtype).eps * center.abs()
        below, above = ((end - center).abs() for end in self._ends(prediction, x, level, False))
        return center, below.clamp(least, least + 1e3 * std), above.clamp(least, least + 1e3 * std)

    def online(self, level: float = 0.9) -> OnlineIntervals:
        """Return a tracker whose long-run coverage is ``level`` under drift; it starts from here.

        Parameters
        ----------
        level : float
            The share of each target's labels that its intervals are to hold.
        """
        relative = (self.scores / self._multiplier(level, False)).double().clamp(max=2)
        usual = relative.where(relative > 0, math.nan).nanmean(0).nan_to_num(0.5)
        return OnlineIntervals(self._predictor, partial(self._band, level), level, usual)


def _conformal_quantile(scores: Tensor, level: float) -> Tensor:
    """Return the ``ceil((n + 1) level)``-th of each output's ``n`` sorted scores."""
    check_level(level)
    counts = (~scores.isnan()).sum(0, keepdim=True)
    ranks = ((counts + 1).double() * level - _SLACK).ceil().clamp(min=1).long()
    if (ranks > counts).any():
        raise ValueError(
            f"A level of {level} needs at least {math.ceil((level - _SLACK) / (1 - level))} "
            f"calibration rows with a label for each target, but there are {int(counts.min())}. "
            "Add rows, or lower `level`."
        )
    return scores.gather(0, ranks - 1).squeeze(0)


def _largest_scores(scores: Tensor) -> Tensor:
    """Return the largest of each row's scores ``(N, M)``, with missing ones filled in.

    The largest of fewer scores is too small. So a row with gaps borrows scores from a row that
    has those labels and is otherwise most like it.
    """
    known = ~scores.isnan()
    filled = scores.nan_to_num(0.0).clamp(min=0)
    largest = filled.amax(1)
    for row in (~known.all(1)).nonzero().flatten().tolist():
        both, gaps = known & known[row], ~known[row]
        # The donor is the row whose largest score over this row's labels is closest to its own.
        theirs = (filled * both).amax(1)
        missed = (gaps & ~known).sum(1) + (known[row] & ~known).sum(1) / scores.shape[1]
        distance = (theirs - filled[row].max()).abs().argsort().argsort() / len(scores) + missed
        distance[row] = math.inf
        donor = distance.argmin()
        largest[row] = torch.maximum(largest[row], (filled[donor] * gaps).max())
    return largest


def _warn_of_multiplier(scores: Tensor, expected: float) -> None:
    """Warn if the 90% multiplier is far from the predictor's own, by more than chance."""
    known = scores[scores >= 0]
    if min(len(scores), len(known)) < _ROWS_TO_JUDGE:
        return
    ratio = float(known.kthvalue(math.ceil(0.9 * len(known))).values) / expected
    # The relative error of a Gaussian's 90% quantile is about 0.9 / sqrt(rows).
    if not abs(math.log(max(ratio, 1e-300))) < max(math.log(_FAR_OFF), 3 / len(scores) ** 0.5):
        warnings.warn(
            f"The conformal 90% intervals are {ratio:.2g} times as wide as the model's own, so it "
            "is badly calibrated. They hold on average, but may not where it matters. See "
            "`check_calibration`, and repair a network with `add_error_bars`.",
            CalibrationWarning,
            stacklevel=3,
        )


def _warn_of_wild(errors: Tensor) -> None:
    """Name the rows whose largest standardized error ``(N, 1)`` is wild."""
    rows = wild_errors(errors, 3.0).any(1).nonzero().flatten().tolist()
    if rows:
        warnings.warn(
            f"The labels of the calibration rows {rows[:5]} lie far beyond all other errors. They "
            "are kept, and each moves the intervals by one rank, which matters with few rows or a "
            "high level. If they are wrong, correct them or give them weight 0.",
            DataWarning,
            stacklevel=3,
        )


def _check_same_outputs(first: Tensor, other: Tensor) -> None:
    if first.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"Some rows have outputs of shape {tuple(first.shape[1:])} and others of shape "
            f"{tuple(other.shape[1:])}. Each output is calibrated on its own, so pass rows of "
            "one shape."
        )


def conformalize(la: object, calibration_loader: Loader, *, by: By = None) -> ConformalIntervals:
    """Calibrate intervals ``mean +- q * stddev`` around the linearized predictive.

    They keep their input-dependent width, and gain coverage in finite samples whatever the
    noise's shape. Each target, and each position of a sequence or an image, gets its own ``q``.
    A skewed or bounded predictive's intervals lie between its own quantiles instead.
    A warning says when ``q`` is so far from the model's own that the model needs repair.
    The result holds its own copy of the fit, so a later ``fit`` or prior does not reach it.

    Parameters
    ----------
    la : Laplace object, ErrorBars, HeteroscedasticLaplaceRegressor or HeteroscedasticMLPRegressor
        Fitted. The estimator may end a ``Pipeline``, or be the best of a parameter search.
    calibration_loader : iterable
        Batches, as for ``fit``, of rows that served neither training nor tuning. For the
        estimator, pass ``[(X, y)]`` with arrays or DataFrames. Weights serve as a mask: a target
        counts once if its weight is positive, since repeats would void the guarantee.
    by : callable or str, optional
        Maps a batch's input to each row's group, or names the column or entry that holds it. The
        coverage then holds in each group. One that is new or too small gets the largest multiplier
        of any, and a warning.
    """
    predictor = copy(predictor_of(la))
    scores: list[Tensor] = []
    errors: list[Tensor] = []
    weights: set[float] = set()
    groups: list[Hashable] = []
    for prediction, y, weight, x in held_out_predictions(predictor, calibration_loader):
        own = band_scores(prediction, y).masked_fill(is_exact(prediction, y), -1)
        scores.append(torch.where(weight > 0, own, math.nan))
        z = ((y - prediction.mean).abs() / prediction.stddev).nan_to_num().where(weight > 0, 0)
        errors.append(z.flatten(1).amax(1, keepdim=True))
        groups += [] if by is None else groups_of(by, x, len(y))
        _check_same_outputs(scores[0], scores[-1])
        weights.update(weight[weight > 0].unique()[:2].tolist())
    if len(weights) > 1:
        warnings.warn(
            "The weights are uneven, but `conformalize` uses them only as a mask: each label of "
            "positive weight has counted once. The intervals hold for rows like these, and not for "
            "a reweighted population. For that, calibrate on rows that are drawn from it.",
            DataWarning,
            stacklevel=2,
        )
    _warn_of_wild(torch.cat(errors))
    joined = torch.cat(scores)
    _warn_of_multiplier(joined, own_multiplier(prediction, 0.9))
    result = ConformalIntervals(predictor, joined)
    if by is not None:
        members = defaultdict(list)
        for row, name in enumerate(groups):
            members[name].append(row)
        result._by = by
        result._groups = {
            name: ConformalIntervals(predictor, joined[rows]) for name, rows in members.items()
        }
    return result
