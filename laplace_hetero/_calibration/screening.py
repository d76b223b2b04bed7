"""Checks of the labels: for wild values, against their bounds, and for their units.

A label is *wild*, and left out, only if it is plainly an error, such as a code of 9999. In units of
a preliminary estimate of each error's scale, it must lie at least 100 times the typical error off,
and far beyond all other errors. At most two different values and 5% of a target's labels can be
wild, and a repeated value that some feature explains is kept. ``_math/outliers.py`` applies that
rule.
"""

import math
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._math.outliers import NAMED_CODES, capped_mean, wild_labels
from .._math.subsample import subsample
from .._warnings import DataWarning
from .folds import LEAST_ROWS
from .sample import Sample
from .scale import Scale

# Mean squared errors, in units of the labels' variance. Above the first, the network may have been
# trained in other units. Above the second, it is refused without further evidence.
_POOR = 0.6
_HOPELESS = 30.0


def screened(sample: Sample, scale: Scale) -> Sample:
    """Return the sample with a weight of 0 for each wild label: one that is plainly an error.

    A ``DataWarning`` names the loader, row and value of the first few. Another names labels that
    would be wild but have up to ten different values; those are kept as rare events.
    """
    positions = sample.positions
    errors = sample.errors
    z = errors.residuals / scale(positions.covariates)
    evidence = z * (errors.weight > 0), positions.y, positions.covariates
    wild = wild_labels(*evidence)
    far = wild_labels(*evidence, most_codes=NAMED_CODES) & ~wild

    sides = ("train_loader", ~sample.held_out), ("val_loader", sample.held_out)
    for (name, in_loader), labels in product(sides, (wild, far)):
        position, target = (labels & in_loader.unsqueeze(1)).nonzero().unbind(1)
        rows = positions.row[position]
        values = positions.y[position, target]
        warn_of_far_labels(f"`{name}`", rows.tolist(), values.tolist(), left_out=labels is wild)

    if not wild.any():
        return sample
    y = positions.y.where(~wild, positions.means.mean(-1))
    return replace(sample, positions=positions._replace(y=y, weight=positions.weight * ~wild))


def warn_of_far_labels(
    source: str, rows: list[object], labels: list[float], left_out: bool
) -> None:
    """Warn of any ``labels`` that lie far beyond all other errors, and name the first five."""
    if not rows:
        return
    named = ", ".join(f"{y:g} in row {row!r}" for row, y in zip(rows[:5], labels))
    if left_out:
        fate = "They are left out. If they are real, the error bars do not cover their like."
    else:
        fate = "They are kept as rare events, and decide the variance."
    warnings.warn(
        f"{len(rows)} label(s) of {source} lie far beyond all other errors: {named}. {fate} "
        "If they are wrong, correct them or give them weight 0.",
        DataWarning,
        stacklevel=4,
    )


def check_errors(sample: Sample) -> None:
    """Refuse errors whose squares the dtype cannot hold, or too few noisy validation labels."""
    errors = sample.errors
    limits = torch.finfo(sample.network.dtype)
    largest = (errors.residuals.square() * (errors.weight > 0)).amax(0)
    if ((largest > 0) & (largest < 1e5 * limits.tiny) | (largest > limits.max / 1e3)).any():
        raise ValueError(
            f"The variances of these targets are beyond the range of {limits.dtype}. Rescale "
            "the targets, or use `model.double()`."
        )

    counts = (errors.weight[sample.held_out] > 0).sum(0)[errors.weight.any(0)]
    if sample.is_exact.any() and (counts < LEAST_ROWS).any():
        raise ValueError(
            f"The network predicts most labels of `val_loader` exactly, and only {counts.min()} "
            f"are left to show the noise. Hold out at least {LEAST_ROWS} rows of the noisy kind."
        )


def _predicts_logarithms(y: Tensor, mean: Tensor, weight: Tensor) -> Tensor:
    """Return whether each target's outputs fit the labels' logarithms far better than the labels.

    Both interpretations of the outputs ``mean`` are scored on the logarithmic scale, where the
    largest labels do not decide. The ``weight`` ``(N, K)`` sums to 1 for each target.
    """

    def average(values: Tensor) -> Tensor:
        return (weight * values).where(weight > 0, 0).sum(0)

    least = y.where(weight > 0, math.inf).amin(0)
    found = torch.zeros_like(least, dtype=torch.bool)
    for logarithm in torch.log, torch.log1p, torch.log10:
        logs = logarithm(y)
        center = average(logs)
        variance = average((logs - center).square())
        as_labels = average((logs - logarithm(mean.maximum(least))).square())
        for reading in mean, center + variance.sqrt() * mean:  # They may be standardized too.
            found |= average((logs - reading).square()) < 0.6 * variance.minimum(as_labels)
    return found


def _predicts_standardized(y: Tensor, mean: Tensor, weight: Tensor, ratios: Tensor) -> Tensor:
    """Return whether each target's outputs fit the standardized labels far better than the labels.

    ``ratios`` ``(K,)`` is the mean squared error on the labels as they are, over their variance.
    """
    deviations = y - (weight * y).sum(0)
    standardized = deviations / (weight * deviations.square()).sum(0).sqrt()
    error = (weight * (standardized - mean).square()).sum(0)
    # Least squares on standardized labels leaves outputs with a mean of 0 and this mean square.
    looks_trained = ((weight * mean.square()).sum(0) - (1 - error)).abs() < 0.15
    looks_trained &= (weight * mean).sum(0).abs() < 0.1
    is_worse = (ratios > 2) | (looks_trained & (ratios > error + 0.2))
    return (error < 0.75) & is_worse


def _predicts_unit_range(y: Tensor, mean: Tensor, weight: Tensor, ratios: Tensor) -> Tensor:
    """Return whether each target's outputs fit min-max scaled labels far better than the labels.

    ``ratios`` ``(K,)`` is the mean squared error on the labels as they are, over their variance.
    """
    low = y.where(weight > 0, math.inf).amin(0)
    high = y.where(weight > 0, -math.inf).amax(0)
    error = (weight * (y - torch.lerp(low, high, mean)).square()).sum(0)
    variance = (weight * (y - (weight * y).sum(0)).square()).sum(0)
    return (error < 0.5 * variance) & (ratios > 2)


def check_units(sample: Sample) -> None:
    """Refuse a network whose errors say that it predicts the labels in other units."""
    y = sample.positions.y
    mean = sample.positions.means.mean(-1)
    weight = sample.positions.weight / sample.positions.weight.sum(0)
    variance = (weight * (y - (weight * y).sum(0)).square()).sum(0)
    ratios = (weight * (y - mean).square()).sum(0) / variance
    some = subsample(torch.arange(len(y), device=y.device), 20_000)
    usual_ratios = capped_mean((y - mean)[some].square(), weight[some]) / variance

    readings = {
        "fit the logarithms of the labels, perhaps standardized": _predicts_logarithms(
            y, mean, weight
        ),
        "fit the standardized labels": _predicts_standardized(y, mean, weight, ratios),
        "fit the labels scaled from 0 to 1": _predicts_unit_range(y, mean, weight, ratios),
        "seem to be in other units": (usual_ratios[sample.varies] > _HOPELESS).all(),
    }
    for reading, fits in readings.items():
        targets = (fits & sample.varies & (ratios > _POOR)).nonzero().flatten().tolist()
        if targets:
            raise ValueError(
                f"For target {targets[0]}, the network's outputs {reading}. On the labels as they "
                f"are, its squared error is {ratios[targets[0]]:.3g} times their variance. Pass "
                "them in the units of training, and convert predictions with `transformed`."
            )


def _numbers(end: object) -> np.ndarray:
    """Return one end of ``bounds`` as a flat array of floats."""
    plain = tree_map_only(Tensor, Tensor.tolist, end)  # A tensor may be on any device.
    return np.array(plain, float).reshape(-1)


def checked_bounds(bounds: object, y: Tensor, weight: Tensor) -> Tensor | None:
    """Return the argument ``bounds`` as ``(2, K)``, or None if no end is finite.

    Malformed bounds are refused, and so are labels that lie outside them.
    """
    if bounds is None:
        return None
    try:
        ends = zip(bounds, (-math.inf, math.inf), strict=True)  # type: ignore[call-overload]
        listed = [_numbers(usual if end is None else end) for end, usual in ends]
        result = y.new_tensor(np.stack([np.broadcast_to(end, y.shape[1]) for end in listed]))
        result = result.where(~result.isnan(), y.new_tensor([[-math.inf], [math.inf]]))
    except (TypeError, ValueError):
        result = y.new_zeros(2, 1)
    if not (result[0] < result[1]).all():
        raise ValueError(
            "`bounds` must be a pair `(low, high)` with low < high. Each is a number, one number "
            f"for each target, or None for an open end. It got {bounds!r}."
        )

    # Labels in float32 may lie a rounding beyond an end.
    slack = 1e-6 * result.abs().nan_to_num(posinf=0.0)
    outside = ((y < result[0] - slack[0]) | (y > result[1] + slack[1])) & (weight > 0)
    if outside.any():
        raise ValueError(
            f"The labels hold {y[outside][0]:g}, outside `bounds={bounds!r}`. Widen those."
        )
    return result if result.isfinite().any() else None
