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

# For each label, the logarithm of the scale moves by this share of its error's relative excess,
# and that of the correction by this much for a miss, less as much of the allowed misses.
_SCALE_RATE = 0.03
_CORRECTION_RATE = 0.03
# The rates of all the rows that await their labels add up to at most this. With more, the
# correction would overshoot before its effect is seen, and swing.
_RATE_IN_FLIGHT = 0.6
# No error counts as more than this many usual ones.
_LARGEST_ERROR = 4.0
# The bound on both logarithms.
_MOST_LOG = 12.0
# The intervals of so many rows are remembered, or more if labels come later, up to so many values.
_LEAST_PENDING = 2**16
_MOST_PENDING_VALUES = 2**22


class Intervals(Protocol):
    """The conformal intervals that a tracker starts from."""

    _predictor: Predicts

    def _band(
        self, level: float, prediction: HeteroscedasticPredictive, x: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a centre, and the distances from there to the lower and the upper end."""


class _State(NamedTuple):
    """The first four have one entry for each of a row's outputs.

    ``keys`` and ``issued`` have the latest rows' fingerprints and log multipliers, last first.
    """

    log_scale: Tensor
    correction: Tensor
    covered: Tensor
    seen: Tensor
    keys: Tensor
    issued: Tensor


def _fingerprints(prediction: HeteroscedasticPredictive) -> Tensor:
    """Return each row's summed mean and standard deviation, by which it is known again."""
    parts = prediction.mean.detach(), prediction.stddev.detach()
    return torch.stack([part.flatten(1).sum(1) for part in parts], 1).double()


def _places(keys: Tensor, remembered: Tensor, eps: float) -> Tensor:
    """Return the first place of each fingerprint among the remembered ones, or their number."""
    if not len(remembered):
        return keys.new_zeros(len(keys), dtype=torch.long)
    blend = keys.new_tensor([1.0, math.pi])
    values, order = (remembered * blend).sum(1).sort(stable=True)
    own = (keys * blend).sum(1)
    above = torch.searchsorted(values, own).clamp(max=len(values) - 1)
    below = (above - 1).clamp(min=0)
    nearest = torch.where(own - values[below] < values[above] - own, values[below], values[above])
    places = order[torch.searchsorted(values, nearest)]
    # In another batch, the same row's prediction may differ by rounding.
    slack = 1e-4 * keys[:, 1:] + 4 * eps * keys.abs()
    return places.where(((keys - remembered[places]).abs() <= slack).all(1), len(remembered))


class OnlineIntervals(Stored):
    """What ``ConformalIntervals.online`` returns. It changes with use, so give it one thread.

    Each output's conformal interval is stretched about its median by a multiplier. One factor of
    that follows the recent size of the errors. The other rises at each miss and falls otherwise,
    which holds the long-run coverage at the ``level``.

    Attributes
    ----------
    level : float
        The coverage that it aims at.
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
        """The present width over the conformal one, for each of a row's outputs."""
        return (self._state.log_scale + self._state.correction).exp()

    def interval(self, x: object) -> tuple[Tensor, Tensor]:
        """Return ``(lower, upper)`` for the input ``x``, as ``ConformalIntervals`` does."""
        state = self._state
        prediction = self._intervals._predictor.predict_distribution(x)
        center, below, above = self._intervals._band(self.level, prediction, x)
        now = state.log_scale + state.correction
        multiplier = self.multiplier.to(center)
        room = self._room
        self._state = state._replace(
            keys=torch.cat([_fingerprints(prediction)[-room:].flip(0), state.keys])[:room].clone(),
            issued=torch.cat([now.expand(min(room, len(center)), *now.shape), state.issued])[
                :room
            ].clone(),
        )
        floor, ceiling = support_of(prediction)
        return (center - multiplier * below).maximum(floor), (center + multiplier * above).minimum(
            ceiling
        )

    @property
    def _room(self) -> int:
        return max(1, _MOST_PENDING_VALUES // self._usual.numel())

    def _issued(self, prediction: HeteroscedasticPredictive) -> tuple[Tensor, Tensor, int]:
        """Return the log multiplier that each row last got, or the present one if it got none.

        Also return which rows may have been forgotten, and the number of rows that have had an
        interval since the earliest of the others.
        """
        state = self._state
        eps = torch.finfo(prediction.mean.dtype).eps
        places = _places(_fingerprints(prediction), state.keys, eps)
        found = places < len(state.keys)
        is_full = len(state.keys) >= min(self._room, _LEAST_PENDING)
        issued = torch.cat([state.issued, (state.log_scale + state.correction)[None]])[places]
        return issued, ~found & is_full, max(len(places), int((places * found).max()) + 1)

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
        if not (known.to_numpy() if hasattr(known, "to_numpy") else known).any():
            return
        ((prediction, y, weight, x),) = held_out_predictions(
            self._intervals._predictor, [Batch(x, y, known)]
        )
        state = self._state
        (center, below, above) = self._intervals._band(self.level, prediction, x)
        scores = torch.where(y < center, (center - y) / below, (y - center) / above).double()
        issued, forgotten, in_flight = self._issued(prediction)
        inside = (scores <= issued.exp()) * (known := weight > 0)
        # A label at the very centre, as an exact zero is, fits any width, and so says nothing.
        telling = known & (scores > 0)
        count = telling.sum(0)
        errors = (scores / (self._usual * state.log_scale.exp())).clamp(max=_LARGEST_ERROR)
        excess = ((errors - 1) * telling).sum(0) / count.clamp(min=1)
        misses = (telling * (self.level - inside.double())).sum(0)
        log_scale = (
            state.log_scale + ((1 - (1 - _SCALE_RATE) ** count) * excess).clamp(min=-0.9).log1p()
        )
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
