"""Which axis of a model's output lists the targets: that of its last layers' features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._math.layout import Layout
from .._math.natural import unwrap_logits
from .layers import Call, Survey, feature_axis


def _units_behind(values: Tensor, calls: list[Call]) -> Tensor:
    """Return which of the calls' output units move some of the values."""
    uneven = 2 + torch.arange(values.numel(), device=values.device).sin().view(values.shape)
    sources = [own.output for own in calls]
    grads = torch.autograd.grad(
        values, sources, uneven.to(values), retain_graph=True, materialize_grads=True
    )
    by_layer: dict[str, Tensor] = {}
    for own, grad in zip(calls, grads):
        moves = (own.by_position(grad) != 0).flatten(0, -2).any(0)
        by_layer[own.name] = moves | by_layer.get(own.name, False)
    return torch.cat(list(by_layer.values()))


@torch.enable_grad()
def feature_axes(output: Tensor, calls: list[Call]) -> tuple[list[int], int]:
    """Return the axes whose entries come from different units, and how many units there are."""
    units = int(_units_behind(output, calls).sum())
    axes = []
    for axis, size in enumerate(output.shape[1:], 1 - output.ndim):
        if 1 < size <= units:
            first, *others = (_units_behind(output.select(axis, i), calls) for i in (0, 1, -1))
            if first.any() and any(other.any() and not other.equal(first) for other in others):
                axes.append(axis)
    return axes, units


def _default_axis(output: Tensor, calls: list[Call]) -> tuple[int | None, bool]:
    """Return the target axis, and whether it is only the last of several that all list targets."""
    sizes = dict(enumerate(output.shape[1:], 1 - output.ndim))
    axes, units = feature_axes(output, calls) if calls else ([], 0)
    if output.ndim == 2:
        return None if units == 1 < sizes[-1] else -1, False
    if axes and all(own.output.ndim == 2 for own in calls) and output[0].numel() <= units:
        return -1, True
    # Without a trace of the units, their number tells, and then an axis with a single entry.
    for wanted in units, 1:
        axes = axes or [axis for axis, size in sizes.items() if size == wanted]
    if not axes and units == 1:
        return None, False
    first = 1 - output.ndim if any(feature_axis(own.layer) == 1 for own in calls) else -1
    choice = min(axes or [first], key=lambda axis: (sizes[axis], axis != first))
    if len(axes) != 1 and sizes[choice] > 1:
        raise ValueError(
            f"It is not clear which axis of the model's output {tuple(output.shape)} lists the "
            "targets, and which list positions. Set `target_axis`."
        )
    return choice, False


def find_layout(seen: Survey, layout: Layout, target_axis: int | None) -> Layout:
    """Return the ``layout`` with its targets, which are on ``target_axis`` if that is given."""
    output = layout.picked(seen.output)
    joined = layout.spread is not None and isinstance(output, Tensor)
    output = output[0] if isinstance(output, Sequence) and layout.spread else output
    if not isinstance(output, Tensor) or output.ndim < 2:
        layout.read(seen.output)  # It refuses what is no output at all.
        return layout
    axis = target_axis
    several = False
    if axis is None and layout.is_gradient:  # Its last layers say nothing of its axes.
        axis = -1
    elif axis is None:
        calls = Survey(output, seen.calls).last(Layout())
        axis, several = _default_axis(output, calls)
        if joined and output.ndim == 3 and all(feature_axis(own.layer) == -1 for own in calls):
            axis = -1  # Where a forecaster joins its spread to its mean.
    elif not (isinstance(axis, int) and 0 < abs(axis) < output.ndim):
        raise ValueError(
            f"`target_axis` must be an axis after the rows of the model's output, which has the "
            f"shape {tuple(output.shape)}, not {axis!r}."
        )
    if axis is None:
        return layout._replace(target_axis=None)
    axis = axis % output.ndim - output.ndim
    count = output.shape[axis] // (2 if joined else 1)
    return layout._replace(
        target_axis=axis, targets=(*(output.shape[1:-1] if several else ()), count)
    )


def refuse_channels_first(seen: Survey) -> None:
    """Raise if natural parameters, which belong on the last axis, are on the channels' axis."""
    output = unwrap_logits(seen.output)
    if isinstance(output, Tensor) and output.ndim > 2 and (calls := seen.last(Layout())):
        axes = feature_axes(output, calls)[0]
        if axes == [1 - output.ndim] and all(feature_axis(own.layer) == 1 for own in calls):
            raise ValueError(
                f"The model's output {tuple(output.shape)} has its channels on axis 1, but natural "
                "parameters go on the last axis. End the model with `.movedim(1, -1)` and move the "
                "targets' axis too, or use `add_error_bars`, which takes channels first."
            )
