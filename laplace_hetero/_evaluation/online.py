"""Conformal intervals that follow drift, as the labels arrive."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._math.predictive import HeteroscedasticPredictive
from .._math.scores import support_of
from .._network.batches import Batch
from .._pickles import FORMAT_VERSION, Stored, check_version, opened
from .predictors import Predicts, held_out_predictions, labelled

# The weight of one label in the scale, which is an exponential moving average of the errors' size.
_SCALE_RATE = 0.03
# The step size of quantile tracking: a label adds `rate * (miss - (1 - level))` to the correction.
_CORRECTION_RATE = 0.03
# The rates of all the rows that await their labels add up to at most this. With more, the
# correction would overshoot before its effect is seen, and swing.
_RATE_IN_FLIGHT = 0.6
# In the scale, no error counts as more than this many typical ones, so that outliers do little.
_LARGEST_ERROR = 4.0
# The bound on the size of the log scale and of the correction, which keeps the intervals finite.
_MOST_LOG = 12.0
# The tracker remembers the intervals of this many rows, and of more if labels arrive later than
# that.
_LEAST_PENDING = 2**16
# The most values (rows times outputs) that it remembers in any case, which bounds its memory.
_MOST_PENDING_VALUES = 2**22


class Intervals(Protocol):
    """What ``OnlineIntervals`` needs of the fixed conformal intervals that it adapts to drift."""

    _predictor: Predicts

    def _band(
        self, level: float, prediction: HeteroscedasticPredictive, x: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the conformal interval's centre, and the distances from it to the two ends."""


class _State(NamedTuple):
    """The state of online conformal intervals, which adapt their width as labels arrive.

    The first four fields have one entry for each of a row's outputs. The intervals are stretched by
    ``exp(log_scale + correction)``, where the first term follows the errors' recent size, and the
    second rises at each miss. ``seen`` counts the labels, and ``covered`` those inside their
    intervals. For recent rows, newest first, ``keys`` holds the predicted mean and standard
    deviation that identify each, and ``issued`` the log stretch that it got.
    """

    log_scale: Tensor
    correction: Tensor
    covered: Tensor
    seen: Tensor
    keys: Tensor
    issued: Tensor


def _fingerprints(prediction: HeteroscedasticPredictive) -> Tensor:
    """Return each row's predicted mean and standard deviation ``(N, 2)``, summed over outputs.

    The pair identifies the row, so that a late label can be matched to the interval it was given.
    """
    parts = prediction.mean.detach(), prediction.stddev.detach()
    return torch.stack([part.flatten(1).sum(1) for part in parts], 1).double()


def _find_fingerprints(keys: Tensor, remembered: Tensor, eps: float) -> Tensor:
    """Return the first index of each of the ``keys`` in ``remembered``, or its length if absent.

    A key is a data row's predicted mean and standard deviation, which identify the row. Keys match
    up to rounding. Each is projected to one number, for a binary search.
    """
    if not len(remembered):
        return keys.new_zeros(len(keys), dtype=torch.long)
    blend = keys.new_tensor([1.0, math.pi])
    values, order = (remembered * blend).sum(1).sort(stable=True)
    queries = (keys * blend).sum(1)
    above = torch.searchsorted(values, queries).clamp(max=len(values) - 1)
    below = (above - 1).clamp(min=0)
    below_is_nearer = queries - values[below] < values[above] - queries
    nearest = torch.where(below_is_nearer, values[below], values[above])
    places = order[torch.searchsorted(values, nearest)]
    # In another batch, the same row's prediction may differ by rounding.
    slack = 1e-4 * keys[:, 1:] + 4 * eps * keys.abs()
    return places.where(((keys - remembered[places]).abs() <= slack).all(1), len(remembered))


class OnlineIntervals(Stored):
    """A tracker that adapts conformal intervals to drift, as ``ConformalIntervals.online`` returns.

    Each output's conformal interval is stretched about its median by a multiplier. One factor of
    that follows the recent size of the errors. The other rises at each miss and falls otherwise,
    which holds the long-run coverage at the ``level``.

    Attributes
    ----------
    level : float
        The coverage that it aims at.

    Notes
    -----
    The rules:

    - Labels may come late or in batches, with NaN for those that are missing. Each is judged by the
      interval that its row last got.
    - The tracker recognizes a row by its predicted mean and standard deviation. If the same input
      recurs before its label arrives, ``coverage`` and the guarantee are only approximate.
    - It remembers at least the last 65,536 rows, or fewer if they have over 64 outputs. Labels of
      rows that it may have forgotten move the multiplier, but do not count in ``coverage``.
    - Each target and position has its own multiplier, so all rows need outputs of one shape. There
      is nothing to tune, and units do not matter.
    - The multiplier is positive and finite, so no interval is empty or infinite.
    - A failed update changes nothing. A tracker changes with use, so give it to one thread.
    - To resume, pickle it, or pass its ``state_dict()`` to a new tracker's ``load_state_dict``.

    The guarantee is that of quantile tracking (Angelopoulos, Candès and Tibshirani, *Conformal PID
    Control for Time Series Prediction*, 2023), which builds on adaptive conformal inference (Gibbs
    and Candès, 2021). The multiplier is the recent size of the errors times a correction
    ``exp(c)``, and each label adds ``0.03 * (miss - (1 - level))`` to ``c``. So after ``T`` labels
    of an output, their coverage is off the level by exactly ``|c| / (0.03 T)``. That holds for any
    sequence, as long as ``c`` stays within its limits of ±12. It is a long-run average, and says
    nothing of the next label.

    While more than 20 rows await their labels, the step of 0.03 shrinks in proportion, so that
    ``c`` does not swing. The bound then holds for the coverage weighted by the steps. Labels that
    equal their median, as exact zeros do, move nothing and are not among the ``T``. They count as
    covered, so with them ``coverage`` can stay above the level.
    """

    def __init__(self, intervals: Intervals, level: float, usual_error: Tensor) -> None:
        self._intervals = intervals
        self.level = level
        self._usual = usual_error
        zeros = torch.zeros_like(usual_error)
        self._state = _State(zeros, zeros, zeros, zeros, zeros.new_zeros(0, 2), zeros[None][:0])

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(opened(state))
        if "_band" in state:  # Format 3 held the intervals' method.
            state["_intervals"] = state.pop("_band").func.__self__
            del state["_predictor"]
        vars(self).update(state)

    @property
    def coverage(self) -> float:
        """The share of all the labels so far that were inside their intervals; NaN before any."""
        return float(self._state.covered.sum() / self._state.seen.sum())

    @property
    def multiplier(self) -> Tensor:
        """Each output's present interval width, divided by the fixed conformal interval's."""
        return (self._state.log_scale + self._state.correction).exp()

    def interval(self, x: object) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)`` for the input ``x``, as ``ConformalIntervals`` does."""
        state = self._state
        prediction = self._intervals._predictor.predict_distribution(x)
        center, below, above = self._intervals._band(self.level, prediction, x)
        log_multiplier = state.log_scale + state.correction
        multiplier = self.multiplier.to(center)

        # Remember what these rows got, to judge their labels by it later.
        room = self._room
        new_keys = _fingerprints(prediction)[-room:].flip(0)
        new_issued = log_multiplier.expand(min(room, len(center)), *log_multiplier.shape)
        self._state = state._replace(
            keys=torch.cat([new_keys, state.keys])[:room].clone(),
            issued=torch.cat([new_issued, state.issued])[:room].clone(),
        )

        floor, ceiling = support_of(prediction)
        lower = (center - multiplier * below).maximum(floor)
        upper = (center + multiplier * above).minimum(ceiling)
        return lower, upper

    @property
    def _room(self) -> int:
        """The most rows whose issued intervals can be remembered until their labels arrive."""
        return max(1, _MOST_PENDING_VALUES // self._usual.numel())

    def _issued(self, prediction: HeteroscedasticPredictive) -> tuple[Tensor, Tensor, int]:
        """Return the log of the factor by which each row's last issued interval was stretched.

        A row that is not remembered gets the present factor. Also return a mask of the rows that
        may have been forgotten, and an estimate of how many rows await their labels: those that got
        an interval since this batch's oldest remembered row did, or the batch's size if that is
        larger.
        """
        state = self._state
        eps = torch.finfo(prediction.mean.dtype).eps
        places = _find_fingerprints(_fingerprints(prediction), state.keys, eps)
        found = places < len(state.keys)
        is_full = len(state.keys) >= min(self._room, _LEAST_PENDING)
        present = state.log_scale + state.correction
        issued = torch.cat([state.issued, present[None]])[places]
        in_flight = max(len(places), int((places * found).max()) + 1)
        return issued, ~found & is_full, in_flight

    def update(self, x: object, y: Any) -> None:
        """Learn from labels, which may be late. After a failure the tracker is as it was.

        Parameters
        ----------
        x
            The inputs, as they went to ``interval``. Each label is judged by the interval that its
            row got. Without one, it is judged by the present interval, and once the tracker's
            memory is full, it does not count in ``coverage``.
        y : Tensor or array-like
            Their labels, with NaN for those that are missing.
        """
        if isinstance(x, Tensor) and isinstance(y, list | np.ndarray):
            y = torch.as_tensor(np.array(y, float))
        known = labelled(y)
        mask = known.to_numpy() if hasattr(known, "to_numpy") else known
        if not mask.any():
            return
        ((prediction, y, weight, x),) = held_out_predictions(
            self._intervals._predictor, [Batch(x, y, known)]
        )

        # A score is the least multiplier whose interval holds the label.
        state = self._state
        center, below, above = self._intervals._band(self.level, prediction, x)
        scores = torch.where(y < center, (center - y) / below, (y - center) / above).double()
        issued, forgotten, in_flight = self._issued(prediction)
        known = weight > 0
        inside = (scores <= issued.exp()) * known

        # A label at the very centre, as an exact zero is, fits any width, and so says nothing.
        informative = known & (scores > 0)
        count = informative.sum(0)
        errors = (scores / (self._usual * state.log_scale.exp())).clamp(max=_LARGEST_ERROR)
        excess = ((errors - 1) * informative).sum(0) / count.clamp(min=1)
        misses = (informative * (self.level - inside.double())).sum(0)
        batch_rate = 1 - (1 - _SCALE_RATE) ** count
        log_scale = state.log_scale + (batch_rate * excess).clamp(min=-0.9).log1p()
        correction = state.correction + min(_CORRECTION_RATE, _RATE_IN_FLIGHT / in_flight) * misses

        counted = known & ~forgotten.view(-1, *[1] * (known.ndim - 1))
        room = max(_LEAST_PENDING, 4 * in_flight)
        self._state = _State(
            log_scale=log_scale.clamp(-_MOST_LOG, _MOST_LOG),
            correction=correction.clamp(-_MOST_LOG, _MOST_LOG),
            covered=state.covered + (inside & counted).sum(0),
            seen=state.seen + counted.sum(0),
            keys=state.keys[:room].clone(),
            issued=state.issued[:room].clone(),
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what the tracker has learned, as tensors and plain values."""
        tensors = {key: value.clone() for key, value in self._state._asdict().items()}
        return {"format_version": FORMAT_VERSION, "level": self.level, **tensors}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a ``state_dict()`` of a tracker with the same level and outputs."""
        check_version(state_dict)
        shape = getattr(state_dict.get("log_scale"), "shape", None)
        if not math.isclose(state_dict.get("level", 0), self.level) or shape != self._usual.shape:
            raise ValueError(
                "This is not the state of a tracker with the same level and outputs. Build the "
                "tracker as the stored one was built."
            )
        self._state = _State._make(
            state_dict[key].to(self._usual, copy=True) for key in _State._fields
        )

    def __repr__(self) -> str:
        covered = f"{self.coverage:.1%} of {int(self._state.seen.sum()):,} labels"
        return f"OnlineIntervals(level={self.level:g}, coverage={covered})"
