"""Split-conformal intervals on the standardized residual."""

import math
from copy import copy

import torch
from torch import Tensor

from .._math.predictive import check_level
from .._network.batches import Loader
from .predictors import Predicts, held_out_predictions, predictor_of

# Keeps a product such as 0.9 * 10 from rounding up past a whole number.
_SLACK = 1e-9


class ConformalIntervals:
    """What ``conformalize`` returns.

    Attributes
    ----------
    scores : Tensor
        The calibration rows' ``|y - mean| / stddev``, sorted along axis 0: ``(N, ..., K)``.
        Missing labels are NaN, and come last.
    """

    def __init__(self, predictor: Predicts, scores: Tensor) -> None:
        self._predictor = predictor
        self.scores = scores

    def interval(self, x: object, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)``, each ``(..., K)``.

        Parameters
        ----------
        x
            What the predictor's ``predict_distribution`` takes.
        level : float
            Each target of a row that is exchangeable with the calibration rows falls inside with
            at least this probability.
        """
        multiplier = _conformal_quantile(self.scores, level)
        prediction = self._predictor.predict_distribution(x)
        _check_same_outputs(self.scores, prediction.mean)
        half_width = multiplier * prediction.stddev
        return prediction.mean - half_width, prediction.mean + half_width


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
    The result holds its own copy of the fit, so a later ``fit`` or prior does not reach it.

    Parameters
    ----------
    la : Laplace object, HeteroscedasticLaplaceRegressor or HeteroscedasticMLPRegressor
        Fitted. The estimator may end a ``Pipeline``, or be the best of a parameter search.
    calibration_loader : iterable
        Batches, as for ``fit``, of rows that served neither training nor tuning. For the
        estimator, pass ``[(X, y)]`` with arrays or DataFrames. Weights serve as a mask: a target
        counts once if its weight is positive, since repeats would void the guarantee.
    """
    predictor = copy(predictor_of(la))
    scores: list[Tensor] = []
    for prediction, y, weight in held_out_predictions(predictor, calibration_loader):
        scores.append(
            torch.where(weight > 0, (y - prediction.mean).abs() / prediction.stddev, math.nan)
        )
        _check_same_outputs(scores[0], scores[-1])
    return ConformalIntervals(predictor, torch.cat(scores).sort(0).values)
