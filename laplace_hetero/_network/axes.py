"""Finding the axis of a model's output that lists the targets, as opposed to positions.

Different targets come from different output units of the last layers, while different positions
(pixels, time steps) share those units. Gradients show which units feed which entries.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._math.layout import Layout
from .._math.natural import unwrap_logits
from .layers import Call, LayerTrace, feature_axis


def _units_behind(values: Tensor, calls: list[Call]) -> Tensor:
    """Return a mask of the layers' output units on which some of the ``values`` depend.

    ``values`` are entries of a model's output, and ``calls`` the recorded calls of its last layers.
    A unit is an output feature or channel. The layers' masks are concatenated.
    """
    # Unequal entries keep the gradients of different values from cancelling.
    cotangent = 2 + torch.arange(values.numel(), device=values.device).sin().view(values.shape)
    sources = [call.output for call in calls]
    grads = torch.autograd.grad(
        values, sources, cotangent.to(values), retain_graph=True, materialize_grads=True
    )
    by_layer: dict[str, Tensor] = {}
    for call, grad in zip(calls, grads):
        has_effect = (call.by_position(grad) != 0).flatten(0, -2).any(0)
        by_layer[call.name] = has_effect | by_layer.get(call.name, False)
    return torch.cat(list(by_layer.values()))


@torch.enable_grad()
def feature_axes(output: Tensor, calls: list[Call]) -> tuple[list[int], int]:
    """Return the axes of ``output`` along which entries come from different last-layer units.

    ``calls`` are the recorded calls of the last layers, and a unit is one of their output features
    or channels. The axes are counted from the end. Also return the number of units that reach the
    output.
    """
    units = int(_units_behind(output, calls).sum())
    axes = []
    for axis, size in enumerate(output.shape[1:], 1 - output.ndim):
        if 1 < size <= units:
            first, *others = (_units_behind(output.select(axis, i), calls) for i in (0, 1, -1))
            if first.any() and any(other.any() and not other.equal(first) for other in others):
                axes.append(axis)
    return axes, units


def _default_axis(output: Tensor, calls: list[Call]) -> tuple[int | None, bool]:
    """Infer which axis of a model's ``output`` lists the targets, or raise if that is ambiguous.

    ``calls`` are the recorded calls of the last layers, since different targets come from different
    units of those. Return that axis, or None for a single target without an axis. Also return
    whether all the axes after the rows list targets, as when a Linear's output is reshaped.
    """
    sizes = dict(enumerate(output.shape[1:], 1 - output.ndim))
    axes: list[int] = []
    units = 0
    if calls:
        axes, units = feature_axes(output, calls)

    if output.ndim == 2:
        if units == 1 and sizes[-1] > 1:
            return None, False
        return -1, False
    if axes and all(call.output.ndim == 2 for call in calls) and output[0].numel() <= units:
        return -1, True

    # If the gradients show no axis, look for one with an entry per unit, then for one of size 1.
    for wanted in units, 1:
        axes = axes or [axis for axis, size in sizes.items() if size == wanted]
    if not axes and units == 1:
        return None, False

    preferred = -1
    if any(feature_axis(call.layer) == 1 for call in calls):  # A convolution's channels.
        preferred = 1 - output.ndim
    choice = min(axes or [preferred], key=lambda axis: (sizes[axis], axis != preferred))
    if len(axes) != 1 and sizes[choice] > 1:
        raise ValueError(
            f"It is not clear which axis of the model's output {tuple(output.shape)} lists the "
            "targets, and which list positions. Set `target_axis`."
        )
    return choice, False


def find_layout(seen: LayerTrace, layout: Layout, target_axis: int | None) -> Layout:
    """Return ``layout``, which says how to read a model's output, with the targets' axis and shape.

    The axis is the user's ``target_axis``, or else is inferred from the recorded forward pass
    ``seen``.
    """
    output = layout.picked(seen.output)
    # Whether the mean and the spread come concatenated in one tensor, and not as a pair.
    is_joined = layout.spread is not None and isinstance(output, Tensor)
    if isinstance(output, Sequence) and layout.spread:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim < 2:
        layout.read(seen.output)  # This raises if the output cannot be read at all.
        return layout

    axis = target_axis
    has_several_axes = False
    if axis is None and layout.is_gradient:  # A gradient's axes do not come from the last layers.
        axis = -1
    elif axis is None:
        calls = LayerTrace(output, seen.calls).last(Layout())
        axis, has_several_axes = _default_axis(output, calls)
        if is_joined and output.ndim == 3 and all(feature_axis(call.layer) == -1 for call in calls):
            axis = -1  # A forecaster concatenates its mean and its spread on this axis.
    elif not (isinstance(axis, int) and 0 < abs(axis) < output.ndim):
        raise ValueError(
            f"`target_axis` must be an axis after the rows of the model's output, which has the "
            f"shape {tuple(output.shape)}, not {axis!r}."
        )
    if axis is None:
        return layout._replace(target_axis=None)

    axis = axis % output.ndim - output.ndim
    count = output.shape[axis]
    if is_joined:
        count //= 2
    leading = output.shape[1:-1] if has_several_axes else ()
    return layout._replace(target_axis=axis, targets=(*leading, count))


def refuse_channels_first(seen: LayerTrace) -> None:
    """Raise if the forward pass ``seen`` gave its output with a convolution's channels on axis 1.

    The channels hold the Gaussian's natural parameters, which must be on the last axis.
    """
    output = unwrap_logits(seen.output)
    if not isinstance(output, Tensor) or output.ndim <= 2:
        return
    calls = seen.last(Layout())
    if not calls:
        return
    axes, _ = feature_axes(output, calls)
    if axes == [1 - output.ndim] and all(feature_axis(call.layer) == 1 for call in calls):
        raise ValueError(
            f"The model's output {tuple(output.shape)} has its channels on axis 1, but natural "
            "parameters go on the last axis. End the model with `.movedim(1, -1)` and move the "
            "targets' axis too, or use `add_error_bars`, which takes channels first."
        )
