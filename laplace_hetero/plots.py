"""Pictures of predictions. They take and return matplotlib's axes, and need the ``plots`` extra."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ._evaluation.report import COLUMNS, Comparison
from ._math.arguments import as_like, check_level
from ._math.layout import Layout
from ._math.predictive import HeteroscedasticPredictive
from ._math.scores import is_fitted_mixture, smallest_level

__all__ = ["calibration", "comparison", "image", "prediction"]

_ALEATORIC_COLOUR = "#9ecae1"
_EPISTEMIC_COLOUR = "#fdae6b"
_LINE_COLOUR = "#08519c"
# The axis label of each column that `comparison` can draw.
_SCORES = {
    "log_likelihood": "Test log-likelihood (higher is better)",
    "log_evidence": "Log evidence (higher is better)",
    "crps": "CRPS (lower is better)",
    "rmse": "RMSE (lower is better)",
    "coverage": "Coverage of the {level}% intervals",
    "width": "Mean width of the {level}% intervals",
    "epistemic_share": "Epistemic share of the variance",
    "fit_seconds": "Seconds to fit",
    "predict_seconds": "Seconds to predict",
    "megabytes": "Size of the curvature (MB)",
}


def _axes(ax: Axes | None) -> Axes:
    """Return the given axes, or those of a new figure."""
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    return ax


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    return np.asarray(values)


def _column(values: Any, index: int) -> np.ndarray:
    """Return one target's column of values ``(N, K)`` or ``(N,)``, as an array."""
    values = _array(values)
    if values.ndim == 1:
        values = values[:, None]
    if values.ndim != 2 or not 0 <= index < values.shape[1]:
        raise ValueError(f"Values of shape {values.shape} have no `target` {index}; pass (N, K).")
    return values[:, index]


def _position(x: Any) -> np.ndarray:
    """Return the horizontal coordinates ``(N,)``, or raise if ``x`` has several features."""
    x = _array(x)
    if x.size != len(x):
        raise ValueError(f"`x` has shape {x.shape}. Pass the one feature to plot along: `x[:, 0]`.")
    return x.ravel()


def prediction(
    x: Any,
    predictive: HeteroscedasticPredictive,
    *,
    data: tuple[Any, Any] | None = None,
    level: float = 0.9,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean along one feature, the noise band, and what the epistemic variance adds to it.

    The outer band is the central interval, and the inner one is narrower by the ratio of the
    standard deviations. A Laplace object's mixture of Gaussians is drawn as one Gaussian.

    Parameters
    ----------
    x : array of shape (N,) or (N, 1)
        Each prediction's place on the horizontal axis, in any order.
    predictive : HeteroscedasticPredictive
        With batch shape ``(N, K)``.
    data : (x, y), optional
        Points to show.
    level : float
        The mass within each band.
    target : int
        Which target to show.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    check_level(level)
    x = _position(x)
    if len(x) != len(predictive.mean):
        raise ValueError(f"`x` has {len(x)} rows, but the prediction has {len(predictive.mean)}.")

    order = x.argsort()
    moments = predictive.mean, predictive.aleatoric_variance, predictive.epistemic_variance
    is_sampled = predictive.df == math.inf and not is_fitted_mixture(predictive)
    if is_sampled:
        predictive = HeteroscedasticPredictive(*moments)
    noise_share = predictive.aleatoric_variance / predictive.variance
    parts = predictive.mean, predictive.icdf(0.5), *predictive.interval(level), noise_share
    mean, median, lower, upper, share = (_column(part, target)[order] for part in parts)

    ax = _axes(ax)
    for size, colour, name in (
        (1, _EPISTEMIC_COLOUR, "aleatoric + epistemic"),
        (share**0.5, _ALEATORIC_COLOUR, "aleatoric"),
    ):
        bounds = median + size * (lower - median), median + size * (upper - median)
        ax.fill_between(x[order], *bounds, color=colour, lw=0, label=f"{level * 100:g}%, {name}")
    ax.plot(x[order], mean, color=_LINE_COLOUR, label="mean")
    if data is not None:
        points = _position(data[0]), _column(data[1], target)
        ax.scatter(*points, s=7, color="0.15", alpha=0.6, lw=0, label="data")
    ax.set(xlabel=ax.get_xlabel() or "Input", ylabel=ax.get_ylabel() or "Target")
    ax.legend()
    return ax


def _channels_last(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return images in the model's own layout as ``(N, height, width, channels)``."""
    if len(layout.targets) <= 1:
        return layout.inward(values)
    # A Linear's outputs were reshaped into an image. Its channels, if it has any, come first.
    if values.ndim > 3:
        return values.movedim(1, -1)
    return values[..., None]


def image(
    predictive: HeteroscedasticPredictive,
    y: Any = None,
    *,
    row: int = 0,
    target: int = 0,
    axes: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """Draw one image's mean, its error, and both standard deviations; the last three on one scale.

    Parameters
    ----------
    predictive : HeteroscedasticPredictive
        For images, with the channels wherever the model has them.
    y : Tensor, optional
        The true images. Without them the error is left out.
    row, target : int
        Which image to show, and which of its channels.
    axes : sequence of matplotlib.axes.Axes, optional
        One for each panel; by default a new figure.
    """
    panels = {"Mean": predictive.mean}
    if y is not None:
        y = as_like(y, predictive.mean)
        if y.squeeze().shape != predictive.mean.squeeze().shape:
            shapes = tuple(y.shape), tuple(predictive.mean.shape)
            raise ValueError("`y` has shape {}. Pass the prediction's, {}.".format(*shapes))
        panels["Absolute error"] = (y.reshape(predictive.mean.shape) - predictive.mean).abs()
    panels["Aleatoric std"] = predictive.aleatoric_variance.sqrt()
    panels["Epistemic std"] = predictive.epistemic_variance.sqrt()

    shape = predictive.mean.shape
    images = [_channels_last(values, predictive._layout) for values in panels.values()]
    if images[0].ndim != 4:
        raise ValueError(f"A prediction of shape {tuple(shape)} holds no images. Use `prediction`.")
    mean, *sizes = (_array(values[row, ..., target]) for values in images)

    if axes is None:
        axes = plt.subplots(1, len(panels), figsize=(3.2 * len(panels), 3), layout="constrained")[1]
    if len(axes) != len(panels):
        raise ValueError(f"`axes` must hold {len(panels)} axes, one for each of {list(panels)}.")
    top = max(np.nanquantile(values, 0.99) for values in sizes)
    shown = [axes[0].imshow(mean, cmap="gray")]
    shown += [ax.imshow(values, vmin=0, vmax=top) for ax, values in zip(axes[1:], sizes)]
    for ax, title in zip(axes, panels):
        ax.set(title=title, xticks=[], yticks=[])
    axes[-1].figure.colorbar(shown[-1], ax=axes[-1], shrink=0.8)
    return axes


def calibration(
    predictive: HeteroscedasticPredictive,
    y: Any,
    *,
    label: str = "predictive",
    ax: Axes | None = None,
) -> Axes:
    """Draw the share of targets within each central interval, against the share it promises.

    A curve below the diagonal means intervals that are too narrow. All targets are pooled. Call
    it again with the same ``ax`` and another ``label`` to compare predictions.
    """
    needed = np.sort(_array(smallest_level(predictive, y)), None)
    if np.isnan(needed).any():
        raise ValueError("`y` holds NaN. Drop those rows, from the prediction too.")
    levels = np.linspace(0, 1, 101)
    ax = _axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], "--", color="0.5", lw=1, label="calibrated")
        ax.text(0.25, 0.7, "too wide", color="0.4", ha="center")
        ax.text(0.75, 0.4, "too narrow", color="0.4", ha="center")
    covered = np.searchsorted(needed, levels, side="right") / len(needed)
    ax.plot(levels, covered, label=label)
    ax.set(xlabel="Mass of the central interval", ylabel="Share of targets inside")
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.legend(loc="lower right")
    return ax


def comparison(table: Comparison, score: str = "log_likelihood", *, ax: Axes | None = None) -> Axes:
    """Plot the column ``score`` of a ``compare_structures`` table, with a dot per posterior."""
    if score not in _SCORES:
        raise ValueError(f"`score` must be one of {list(_SCORES)}, not {score!r}.")
    ax = _axes(ax)
    style = COLUMNS[score][1]
    for place, row in enumerate(table.rows):
        value = row[score]
        if value is None:
            note = "skipped" if row["reason"] else "does not apply"
            ax.text(0.02, place, note, color="0.4", va="bottom", transform=ax.get_yaxis_transform())
            continue
        colour = _LINE_COLOUR if place else "0.4"  # The first row, the MAP, is grey.
        ax.plot(value, place, "o", color=colour)
        text = format(value, style)
        ax.annotate(text, (value, place), (0, 6), textcoords="offset points", ha="center")

    if style.endswith("%"):
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    if score == "coverage":
        ax.axvline(table.level, ls="--", color="0.5", lw=1)
    names = ["{subset}, {structure}".format(**row).replace("_", " ") for row in table.rows[1:]]
    ax.set_yticks(range(len(table.rows)), ["MAP alone", *names])
    ax.set(xlabel=_SCORES[score].format(level=f"{table.level * 100:g}"))
    ax.set_ylim(len(table.rows) - 0.5, -0.8)
    ax.margins(x=0.12)
    ax.grid(axis="y", color="0.9")
    return ax
