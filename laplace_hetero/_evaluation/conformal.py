"""Split-conformal intervals on the standardized residual."""

import math
import warnings
from copy import copy

import torch
from torch import Tensor

from .._math.predictive import band_around, band_scores, check_level, own_multiplier
from .._network.batches import Loader
from .._warnings import CalibrationWarning, DataWarning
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
        For the estimator they are normal scores, ``|Phi^-1(cdf(y))|``. Missing labels are NaN, and
        come last.
    """

    # Each row's largest score, sorted. Intervals that an earlier release pickled have none.
    _largest: Tensor | None = None

    def __init__(self, predictor: Predicts, scores: Tensor) -> None:
        self._predictor = predictor
        self.scores = scores.sort(0).values
        self._largest = _largest_scores(scores.flatten(1)).sort().values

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
        scores = self._largest if joint else self.scores
        if scores is None:
            raise ValueError(
                "These intervals were stored without joint scores. Conformalize again."
            )
        multiplier = _conformal_quantile(scores, level)
        prediction = self._predictor.predict_distribution(x)
        _check_same_outputs(self.scores, prediction.mean)
        return band_around(prediction, multiplier)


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
    filled = scores.nan_to_num(0.0)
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
    known = scores[~scores.isnan()]
    if len(scores) < _ROWS_TO_JUDGE:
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


def _check_same_outputs(first: Tensor, other: Tensor) -> None:
    if first.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"Some rows have outputs of shape {tuple(first.shape[1:])} and others of shape "
            f"{tuple(other.shape[1:])}. Each output is calibrated on its own, so pass rows of "
            "one shape."
        )


def conformalize(la: object, calibration_loader: Loader) -> ConformalIntervals:
    """Calibrate intervals ``mean +- q * stddev`` around the linearized predictive.

    They keep their input-dependent width, and gain coverage in finite samples whatever the
    noise's shape. Each target, and each position of a sequence or an image, gets its own ``q``.
    The estimator's intervals lie between its own quantiles instead, and so follow its skew.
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
    """
    predictor = copy(predictor_of(la))
    scores: list[Tensor] = []
    weights: set[float] = set()
    for prediction, y, weight, _ in held_out_predictions(predictor, calibration_loader):
        scores.append(torch.where(weight > 0, band_scores(prediction, y), math.nan))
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
    joined = torch.cat(scores)
    _warn_of_multiplier(joined, own_multiplier(prediction, 0.9))
    return ConformalIntervals(predictor, joined)
