"""Split-conformal intervals on the standardized residual."""

import math
from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from .._math.natural import match_targets
from .._math.predictive import as_like, check_level
from .._network.batches import BAD_DATA_REMEDY, EMPTY_LOADER, check_finite
from .regressor import laplace_of

# Keeps a product such as 0.9 * 10 from rounding up past a whole number.
_SLACK = 1e-9


class ConformalIntervals:
    """What ``conformalize`` returns.

    Attributes
    ----------
    scores : Tensor
        The calibration rows' ``|y - mean| / stddev``, sorted along axis 0: ``(N, ..., K)``.
    """

    def __init__(self, predictor: Any, scores: Tensor) -> None:
        self._predictor = predictor
        self.scores = scores

    def interval(self, x: Any, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)``, each ``(..., K)``.

        Each target of a row that is exchangeable with the calibration rows falls inside with
        probability at least ``level``.
        """
        check_level(level)
        rows = len(self.scores)
        rank = max(1, math.ceil((rows + 1) * level - _SLACK))
        if rank > rows:
            raise ValueError(
                f"A level of {level} needs at least {math.ceil((level - _SLACK) / (1 - level))} "
                f"calibration rows, but there are {rows}. Add rows, or lower `level`."
            )
        prediction = self._predictor.predict_distribution(x)
        _check_same_outputs(self.scores, prediction.mean)
        half_width = self.scores[rank - 1] * prediction.stddev
        return prediction.mean - half_width, prediction.mean + half_width


def _check_same_outputs(first: Tensor, other: Tensor) -> None:
    if first.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"Some rows have outputs of shape {tuple(first.shape[1:])} and others of shape "
            f"{tuple(other.shape[1:])}. Each output is calibrated on its own, so pass rows of "
            "one shape."
        )


def _pairs(predictor: Any, loader: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Return the batches in the form that the predictor's own ``fit`` takes."""
    if hasattr(predictor, "_batches"):
        return predictor._batches.labelled(loader)
    batches = list(loader)
    if not all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in batches):
        raise ValueError("Pass the calibration rows as a list of pairs, such as `[(X, y)]`.")
    return batches


def conformalize(la: Any, calibration_loader: Iterable[Any]) -> ConformalIntervals:
    """Calibrate intervals ``mean +- q * stddev`` around the linearized predictive.

    They keep their input-dependent width, and gain coverage in finite samples whatever the
    noise's shape. Each target, and each position of a sequence or an image, gets its own ``q``.
    The result holds its own copy of the fit, so a later ``fit`` or prior does not reach it.

    Parameters
    ----------
    la : Laplace object, HeteroscedasticLaplaceRegressor or HeteroscedasticMLPRegressor
        Fitted.
    calibration_loader : iterable
        Batches, as for ``fit``, of rows that served neither training nor tuning. For the
        estimator, pass ``[(X, y)]`` with arrays or DataFrames.
    """
    predictor = copy(laplace_of(la))
    scores: list[Tensor] = []
    for index, (x, y) in enumerate(_pairs(predictor, calibration_loader)):
        with torch.no_grad():
            prediction = predictor.predict_distribution(x)
        y = match_targets(as_like(y, prediction.mean), prediction.mean.shape)
        check_finite([y], "targets", index, BAD_DATA_REMEDY)
        scores.append((y - prediction.mean).abs() / prediction.stddev)
        _check_same_outputs(scores[0], scores[-1])
    if not scores:
        raise ValueError(EMPTY_LOADER)
    return ConformalIntervals(predictor, torch.cat(scores).sort(0).values)
