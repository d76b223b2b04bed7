"""Split-conformal intervals on the standardized residual."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from copy import copy
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._math.arguments import check_level
from .._math.memory import rows_per_chunk
from .._math.outliers import NORMAL_SPREAD, wild_labels
from .._math.predictive import HeteroscedasticPredictive
from .._math.scores import at_score, is_exact, is_fitted_mixture, own_multiplier, side_scores
from .._math.subsample import subsample
from .._network.batches import Loader
from .._pickles import Stored
from .._warnings import CalibrationWarning, DataWarning
from .groups import By, groups_of
from .online import OnlineIntervals
from .predictors import Predicts, held_out_predictions, predictor_of

# Keeps a product such as 0.9 * 10 from rounding up past a whole number.
_SLACK = 1e-9
# A conformal width that is off the model's own by this factor, either way, gives a warning.
_FAR_OFF = 1.5
# The fewest scores that can support that warning, or calibrate an output without its exact labels.
_ROWS_TO_JUDGE = 20
# The most rows that are searched for a donor of missing scores, which bounds the search's cost.
_MOST_DONORS = 512


class ConformalIntervals(Stored):
    """Split-conformal prediction intervals around a predictor, as ``conformalize`` returns them.

    Attributes
    ----------
    scores : Tensor
        The calibration rows' ``|y - mean| / stddev``, sorted along axis 0: ``(N, ..., K)``. For
        ``ErrorBars`` and ``HeteroscedasticMLPRegressor`` they are normal scores,
        ``|Phi^-1(cdf(y))|``. Missing labels are NaN, and come last.
    """

    # Each row's largest score, sorted. Intervals that an earlier release pickled have none.
    _largest: Tensor | None = None
    # The sorted scores of the lower and of the upper end, if each is calibrated on its own.
    _sides: Tensor | None = None
    # The argument `by`, and the intervals that are calibrated on each group's rows alone.
    _by: By = None
    _groups: Mapping[Hashable, "ConformalIntervals"] = MappingProxyType({})

    def __init__(self, predictor: Predicts, sides: Tensor, exact: Tensor, apart: bool) -> None:
        # `sides` (2, N, ..., K) has each label's score for the lower and the upper end, and `exact`
        # marks the labels that were predicted exactly. `apart` calibrates each end separately.
        self._predictor = predictor
        scores = sides.amax(0).clamp(min=0).masked_fill(exact, 0)
        self._largest = _largest_scores(scores.flatten(1)).sort().values
        # Exact values are inside any interval, and must not narrow the others'.
        n_inexact = (~exact & ~scores.isnan()).sum(0)
        left_out = exact & (n_inexact >= _ROWS_TO_JUDGE)
        self.scores = scores.masked_fill(left_out, math.nan).sort(0).values
        if apart:
            self._sides = sides.masked_fill(exact, 0).masked_fill(left_out, math.nan).sort(1).values

    def _multiplier(self, level: float, joint: bool) -> Tensor:
        """Return the conformal quantiles ``(2, ..., K)`` of the calibration scores at ``level``.

        The first is for an interval's lower end, and the second for its upper end. With ``joint``,
        they are quantiles of each row's largest score, and so cover all of its outputs at once.
        """
        scores = self._largest if joint else self.scores
        if scores is None:
            raise ValueError(
                "These intervals were stored without joint scores. Conformalize again."
            )
        counts, misses = _allowed_misses(scores, level)
        both = scores.gather(0, counts - misses).expand(2, *self.scores.shape[1:])
        if joint or self._sides is None:
            return both

        # Each end gets half of the allowed misses. If only one is allowed, both use one quantile.
        shares = torch.stack([misses // 2, misses - misses // 2]).clamp(min=1)
        # No end passes the median, as it would to spend its misses on labels that lie on a bound.
        apart = self._sides.gather(1, counts - shares).squeeze(1).clamp(min=0)
        return torch.where(misses > 1, apart, both)

    def _multipliers(self, x: Any, mean: Tensor, level: float, joint: bool) -> Tensor:
        """Return the calibration scores' conformal quantiles ``(2, N, ..., K)`` for the rows ``x``.

        The first axis is the interval's lower and upper end. If calibration was by group, each row
        gets its group's quantiles. Otherwise the axis ``N`` has length 1.
        """
        pooled = self._multiplier(level, joint)
        _check_same_outputs(self.scores, mean)
        if self._by is None:
            return pooled.unsqueeze(1)

        by_group = {}
        for name, group in self._groups.items():
            with suppress(ValueError):  # It has too few rows for this level.
                by_group[name] = group._multiplier(level, joint)
        names = groups_of(self._by, x, len(mean))
        lacking = [name for name in dict.fromkeys(names) if name not in by_group]
        if lacking:
            warnings.warn(
                f"The groups {lacking[:5]} are new, or have too few calibration rows for a level "
                f"of {level}. They get the largest multiplier of any group, without a guarantee. "
                "Calibrate on more of their rows, or merge them.",
                DataWarning,
                stacklevel=3,
            )
        widest = torch.stack([pooled, *by_group.values()]).amax(0)
        return torch.stack([by_group.get(name, widest) for name in names], 1)

    def interval(
        self, x: object, level: float = 0.9, *, joint: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the conformal interval ``(lower, upper)``, each ``(..., K)``.

        Parameters
        ----------
        x
            What the predictor's ``predict_distribution`` takes.
        level : float
            Each target of a row that is exchangeable with the calibration rows falls inside with
            at least this probability.
        joint : bool
            Whether that is to hold for all of a row's targets at once, and for all the positions of
            a sequence or an image.
        """
        prediction = self._predictor.predict_distribution(x)
        lower, upper = self._multipliers(x, prediction.mean, level, joint)
        return at_score(prediction, -lower), at_score(prediction, upper)

    def _band(
        self, level: float, prediction: HeteroscedasticPredictive, x: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predictive's median, and its distances to the conformal interval's two ends.

        The distances are clamped to be positive and finite.
        """
        lower, upper = self._multipliers(x, prediction.mean, level, False)
        center = at_score(prediction, torch.zeros_like(upper))
        std = prediction.stddev
        least = 1e-3 * std + torch.finfo(std.dtype).eps * center.abs()
        below = (at_score(prediction, -lower) - center).abs()
        above = (at_score(prediction, upper) - center).abs()
        return center, below.clamp(least, least + 1e3 * std), above.clamp(least, least + 1e3 * std)

    def online(self, level: float = 0.9) -> OnlineIntervals:
        """Return a tracker that adapts these intervals to drift, for long-run coverage ``level``.

        Parameters
        ----------
        level : float
            The share of each target's labels that its intervals are to hold.
        """
        # The tracker compares later errors with the calibration rows' mean score, in half-widths.
        relative = (self.scores / self._multiplier(level, False).mean(0)).double().clamp(max=2)
        usual = relative.where(relative > 0, math.nan).nanmean(0).nan_to_num(0.5)
        return OnlineIntervals(self, level, usual)


def _allowed_misses(scores: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Return each output's number ``n`` of calibration scores, and the misses ``level`` allows.

    The latter is ``n + 1 - ceil((n + 1) * level)``. It raises if ``n`` is too small to allow one.
    """
    check_level(level)
    counts = (~scores.isnan()).sum(0, keepdim=True)
    ranks = ((counts + 1).double() * level - _SLACK).ceil().clamp(min=1).long()
    if (ranks > counts).any():
        raise ValueError(
            f"A level of {level} needs at least {math.ceil((level - _SLACK) / (1 - level))} "
            f"calibration rows with a label for each target, but there are {int(counts.min())}. "
            "Add rows, or lower `level`."
        )
    return counts, counts + 1 - ranks


def _largest_scores(scores: Tensor) -> Tensor:
    """Return each row's largest conformal score over its ``M`` outputs, given scores ``(N, M)``.

    Where labels are missing, the maximum of the other scores would be too small. So such a row
    borrows the missing scores from a donor: a row that has those labels and is otherwise most like
    it (hot-deck imputation).
    """
    known = ~scores.isnan()
    filled = scores.nan_to_num(0.0).clamp(min=0)
    largest = filled.amax(1)
    gaps = (~known).to(filled)
    donors = subsample(torch.arange(len(scores), device=scores.device), _MOST_DONORS)
    step = rows_per_chunk(len(donors) * scores.shape[1])
    for rows in (~known.all(1)).nonzero().flatten().split(step):
        # The donor is the row whose largest score over this row's labels is closest to its own.
        theirs = (filled[donors] * known[rows].unsqueeze(1)).amax(2)
        ranks = (theirs - largest[rows].unsqueeze(1)).abs().argsort(1).argsort(1)
        missed = (gaps[rows] + known[rows] / scores.shape[1]) @ gaps[donors].T
        distance = (ranks / len(donors) + missed).masked_fill(rows[:, None] == donors, math.inf)
        borrowed = filled[donors[distance.argmin(1)]] * gaps[rows]
        largest[rows] = torch.maximum(largest[rows], borrowed.amax(1))
    return largest


def _warn_of_multiplier(scores: Tensor, expected: float) -> None:
    """Warn if the conformal 90% intervals are much wider or narrower than the model's own.

    It compares the calibration scores' 90% quantile with ``expected``, the value that the model
    implies.
    """
    known = scores[scores >= 0]
    # A label on a point mass at the median has a score of 0, and says nothing of the width.
    if min(len(scores), len(known)) < _ROWS_TO_JUDGE or known.median() == 0:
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


def _warn_of_wild(errors: Tensor, y: Tensor) -> None:
    """Warn of rows whose labels are gross outliers, given standardized errors ``(N, ..., K)``."""
    wild = wild_labels(errors.flatten(1), y.flatten(1), spread=NORMAL_SPREAD)
    rows = wild.any(1).nonzero().flatten().tolist()
    if rows:
        warnings.warn(
            f"The labels of the calibration rows {rows[:5]} lie far beyond all other errors. They "
            "are kept, and each moves the intervals by one rank, which matters with few rows or a "
            "high level. If they are wrong, correct them or give them weight 0.",
            DataWarning,
            stacklevel=3,
        )


def _check_same_outputs(first: Tensor, other: Tensor) -> None:
    """Raise unless two tensors have the same shape apart from their number of rows."""
    if first.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"Some rows have outputs of shape {tuple(first.shape[1:])} and others of shape "
            f"{tuple(other.shape[1:])}. Each output is calibrated on its own, so pass rows of "
            "one shape."
        )


def conformalize(la: object, calibration_loader: Loader, *, by: By = None) -> ConformalIntervals:
    """Calibrate intervals ``mean +- q * stddev`` around the linearized predictive.

    They keep their input-dependent width, and gain coverage in finite samples whatever the noise's
    shape. Each target, and each position of a sequence or an image, gets its own ``q``. For
    ``ErrorBars`` and the estimator ``HeteroscedasticMLPRegressor``, the ends are the predictive's
    own quantiles instead, and each side is calibrated on its own, and gets at most about half of
    the misses. A warning says when ``q`` is so far from the model's own that the model needs
    repair. The result holds its own copy of the fit, so a later ``fit`` or prior does not reach it.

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
    parts: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
    weights: set[float] = set()
    groups: list[Hashable] = []
    for prediction, y, weight, x in held_out_predictions(predictor, calibration_loader):
        known = weight > 0
        scores = side_scores(prediction, y).where(known, math.nan).movedim(0, 1)
        z = ((y - prediction.mean) / prediction.stddev).nan_to_num().where(known, 0)
        on_output = (y == prediction.mean) & is_fitted_mixture(prediction)
        parts.append((y.clone(), z, scores, known & (is_exact(prediction, y) | on_output)))
        if by is not None:
            groups += groups_of(by, x, len(y))
        _check_same_outputs(parts[0][0], y)
        weights.update(weight[weight > 0].unique()[:2].tolist())
    if len(weights) > 1:
        warnings.warn(
            "The weights are uneven, but `conformalize` uses them only as a mask: each label of "
            "positive weight has counted once. The intervals hold for rows like these, and not for "
            "a reweighted population. For that, calibrate on rows that are drawn from it.",
            DataWarning,
            stacklevel=2,
        )

    y, z, scores, exact = map(torch.cat, zip(*parts))
    sides = scores.movedim(1, 0)
    apart = is_fitted_mixture(prediction)
    _warn_of_wild(z, y)
    _warn_of_multiplier(
        sides.amax(0).clamp(min=0).masked_fill(exact, -1), own_multiplier(prediction, 0.9)
    )

    result = ConformalIntervals(predictor, sides, exact, apart)
    if by is not None:
        members = defaultdict(list)
        for row, name in enumerate(groups):
            members[name].append(row)
        result._by = by
        result._groups = {
            name: ConformalIntervals(predictor, sides[:, rows], exact[rows], apart)
            for name, rows in members.items()
        }
    return result
