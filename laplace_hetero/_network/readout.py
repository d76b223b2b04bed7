"""The readout: the input features of the model that predicts a network's noise.

There is one feature vector for each output position, which is a row, or one of its pixels or time
steps. The features come from the same pass as the mean: the inputs of several layers, the network's
output, the position's coordinates, and the magnitudes of the output and of its gradient in the
weights.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from .._math.jacobian import Jacobian
from .._math.layout import Layout
from .._math.natural import widened
from .graphs import seeds_only
from .inputs import Inputs, tensors
from .layers import Call, feature_axis

# The most layers that are read, which bounds the width of the noise model's input.
_MOST_LAYERS = 8
# For an image, every feature is computed at every pixel. So fewer layers are read, and only some
# evenly spaced channels: more of the first and the last layer than of the layers between.
_MOST_IMAGE_LAYERS = 5
_END_CHANNELS = 24
_MIDDLE_CHANNELS = 12
# The longest axis of positions that is one-hot encoded. The bound is higher if the positions are
# likely to be a forecaster's different series, each with a noise level of its own.
_MOST_SLOTS = 32
_MOST_SERIES_SLOTS = 1024


class FeatureSource(NamedTuple):
    """A ``layer`` of the network whose activations give ``width`` input features to a noise model.

    The activations are the layer's input, or an embedding's output. ``how`` says how they are
    brought to the positions (pixels, time steps) of the network's output:

    - ``"local"``: they are at those positions already, or else are averaged over the row.
    - ``"stretched"``: they are an image of another resolution, which is resized.
    - ``"pooled"``: their mean and standard deviation over the row are repeated at each position.
    - ``"gradient"``: they are read from the mean's gradient in the layer's weight, which follows
      any later step that selects, sums or mixes the layer's outputs.
    """

    layer: str
    how: str
    width: int


def _pooled(values: Tensor, x: Inputs) -> Tensor:
    """Pool each row's activations over its pixels or time steps, to their mean and spread.

    ``values`` ``(rows, ..., channels)`` becomes ``(rows, 2 channels)``. The spread is roughly the
    standard deviation. Steps that the model's input ``x`` marks as padding are left out.
    """
    values = values.flatten(1, -2)
    mask = padding_mask(x, values)
    if mask is None:
        mean = values.mean(1)
        square = torch.linalg.vector_norm(values, dim=1).square() / values.shape[1]
    else:
        shares = (mask / mask.sum(1, keepdim=True).clamp(min=1)).to(values).unsqueeze(1)
        mean = (shares @ values).squeeze(1)
        square = (shares @ values.square()).squeeze(1)
    # With the whole square of the mean taken off, a constant channel would leave only rounding.
    std = (square - 0.99 * mean.square() + 1e-30).sqrt()
    return torch.cat([mean, std], -1)


def padding_mask(x: Inputs, values: Tensor) -> Tensor | None:
    """Return the input's ``attention_mask``, if it fits ``values`` ``(rows, steps, channels)``."""
    if not isinstance(x, Mapping):
        return None
    mask = x.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == values.shape[:2]:
        return mask
    return None


def _can_pool(x: Inputs, values: Tensor, is_fixed: Callable[[], bool]) -> bool:
    """Return whether activations can be averaged over a row's steps or pixels without padding.

    A sequence may be padded in any way, so it needs an attention mask in the input ``x``, or a
    model that takes one length only, as ``is_fixed()`` tells. An image must come without a boolean
    mask.
    """
    if values.ndim == 3:
        return padding_mask(x, values) is not None or is_fixed()
    return not any(part.dtype == torch.bool for part in tensors(x))


def _gradient_features(
    tap: FeatureSource, jacobian: Jacobian, names: Sequence[str], shape: torch.Size
) -> Tensor:
    """Return features for a noise model from the mean's gradient in the ``tap`` layer's weight.

    The gradient is summed over the layer's output units and over the targets, which leaves one
    feature for each input of the layer. ``names`` are the parameters of the Jacobian's blocks, and
    ``shape`` is that of the network's output without its last axis.
    """
    weight_name = f"{tap.layer}.weight".lstrip(".")
    grads, inputs = jacobian.blocks[names.index(weight_name)]
    if inputs is None:
        return grads.reshape(*shape, -1, tap.width).sum(-2)
    return (grads.sum((1, 2, 3)).unsqueeze(1) * inputs).reshape(*shape, -1)


def _layer_features(
    tap: FeatureSource, values: Tensor | None, x: Inputs, shape: torch.Size
) -> Tensor | None:
    """Turn a layer's recorded activations ``values`` into noise-model features ``(*shape, width)``.

    ``shape`` has the rows of the network's output, and any pixels or time steps. ``tap`` names the
    layer, and says whether to resize or pool the activations to fit. Return None if the layer did
    not run, or ran on another number of rows.
    """
    values = seeds_only(x, values)
    if values is None or values.ndim < 2 or values.shape[0] != shape[0]:
        return None
    if tap.how != "pooled" and values.shape[-1] > tap.width:
        stride = values.shape[-1] // tap.width
        values = values[..., ::stride][..., : tap.width]
    values = widened(values)

    if tap.how == "stretched":
        return interpolate(values.movedim(-1, 1), shape[1:]).movedim(1, -1)
    if tap.how == "pooled":
        per_row = _pooled(values, x)
    elif values.shape[:-1] == shape:
        return values
    else:
        per_row = values.reshape(shape[0], -1, tap.width).mean(1)
    return per_row.reshape(shape[0], *[1] * (len(shape) - 1), -1).expand(*shape, -1)


class Readout(NamedTuple):
    """Which features of a network's forward pass are the input of the model of its noise.

    Each output position (a row, or one of its pixels or time steps) gets one vector. Its columns
    are the activations of the layers ``taps``, the network's output, the position's coordinates,
    its one-hot index, the ``gains`` and the ``magnitudes``. The last two are logarithms of sizes to
    which the noise may be proportional.

    Attributes
    ----------
    taps : tuple of FeatureSource
        The layers whose features are read.
    axes : int
        The number of axes of positions. Each gives two coordinates.
    gains : bool
        Whether to add the log-norm of each target's gradient in the covered weights.
    slots : int
        How many positions of a single axis are one-hot encoded, as they may be different series.
    magnitudes : bool
        Whether to add the logarithm of each output's absolute value.
    """

    taps: tuple[FeatureSource, ...] = ()
    axes: int = 0
    gains: bool = False
    slots: int = 0
    magnitudes: bool = False

    def widths(self, layout: Layout) -> list[int]:
        """Return the number of columns in each group of a noise model's input features.

        There is one group for each layer whose activations are read, and four more: the network's
        output, the coordinates of the pixel or time step, its one-hot index, and the logarithms of
        the gradient's norm and of the output's absolute value.
        """
        taps = [tap.width for tap in self.taps]
        sizes = self.gains * layout.width // layout.parts + self.magnitudes * layout.width
        return [*taps, layout.width, 2 * self.axes, self.slots, sizes]

    def size_columns(self, layout: Layout) -> Tensor:
        """Return the columns of a noise model's input that may set the scale of a target's noise.

        The result has one row of indices for each target. They point to the logarithms of its
        gradient's norm and of its output's absolute value, and to the log-precision of a network
        that gives one.
        """
        *taps, outputs, coordinates, slots, _ = self.widths(layout)
        targets = layout.width // layout.parts
        first_gain = sum(taps) + outputs + coordinates + slots
        starts = [first_gain + step * targets for step in range(self.gains + self.magnitudes)]
        starts += [sum(taps) + targets] * (layout.parts - 1)
        return torch.arange(targets, device="cpu").unsqueeze(1) + torch.tensor(starts, device="cpu")

    def watch(self, module: nn.Module) -> dict[str, Tensor]:
        """Hook a disposable copy of a network, to record the activations that a noise model reads.

        Return the dictionary that the next forward pass will fill. By layer name, it gets the input
        of each chosen layer's first call (an embedding's output), with the channels last.
        """
        seen: dict[str, Tensor] = {}

        def keep(name: str, layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> None:
            axis = feature_axis(layer)
            if axis is None:  # An embedding.
                seen.setdefault(name, output)
            else:
                layer_input = (*args, *kwargs.values())[0]
                seen.setdefault(name, layer_input.movedim(axis, -1))

        for name in {tap.layer for tap in self.taps if tap.how != "gradient"}:
            module.get_submodule(name).register_forward_hook(partial(keep, name), with_kwargs=True)
        return seen

    def features(
        self,
        seen: Mapping[str, Tensor],
        x: Inputs,
        output: Tensor,
        jacobian: Jacobian,
        names: Sequence[str],
    ) -> list[Tensor | None]:
        """Return a noise model's input features, as a list of groups ``(rows, ..., width)``.

        ``seen`` has the layer activations recorded in the pass from ``x`` to ``output``, and a
        layer that did not run gives None. ``jacobian`` is that of the predicted mean in the
        parameters ``names``.
        """
        shape = output.shape[:-1]
        parts: list[Tensor | None] = []
        for tap in self.taps:
            if tap.how == "gradient":
                parts.append(_gradient_features(tap, jacobian, names, shape))
            else:
                parts.append(_layer_features(tap, seen.get(tap.layer), x, shape))
        parts.append(output)
        parts.extend(_coordinates(output, axis) for axis in range(self.axes))
        if self.slots:
            place = torch.arange(shape[-1], device=output.device).unsqueeze(1) * (len(shape) == 2)
            one_hot = place == torch.arange(self.slots, device=output.device)
            parts.append(one_hot.to(output.dtype).expand(*shape, -1))
        if self.gains:
            parts.append(log_gains(jacobian).reshape(*shape, -1))
        if self.magnitudes:
            parts.append(log_magnitudes(output.to(jacobian.blocks[0].grads.dtype)))
        return parts

    def covariates(self, parts: list[Tensor | None]) -> Tensor:
        """Concatenate the groups of features ``parts`` into the input of a noise model.

        Raise if a group is None, which means that the layer whose activations it holds did not run.
        """
        missing = [tap.layer for tap, part in zip(self.taps, parts) if part is None]
        if missing:
            raise ValueError(
                f"The noise depends on the layer {missing[0]!r}, which does not run on each of "
                "these rows as it did in `add_error_bars`. Include such rows in its loaders."
            )
        return torch.cat([part for part in parts if part is not None], -1)


def log_gains(jacobian: Jacobian) -> Tensor:
    """Return the log-norm ``(N, K)`` of each predicted mean's gradient in the weights."""
    squares = []
    for grads, inputs in jacobian.blocks:
        of_grads = grads.square().sum((1, 3))
        of_inputs = 1 if inputs is None else inputs.square().sum(1, True)
        squares.append(of_grads * of_inputs)
    return (torch.stack(squares).sum(0) + 1e-37).log() / 2


def log_magnitudes(output: Tensor) -> Tensor:
    """Return the logarithm of each output's absolute value, kept finite at zero."""
    return (output.abs() + 1e-30).log()


def summaries(covariates: Tensor, x: Inputs, axes: int) -> Tensor:
    """Summarize a noise model's input features ``(rows, ..., features)`` in one vector per row.

    ``axes`` counts the output's axes of pixels or time steps. If there are any, the vector has the
    features' mean and standard deviation over them, without the padding that the input ``x`` marks.
    Otherwise it is the row's features themselves.
    """
    by_row = covariates.reshape(len(covariates), -1, covariates.shape[-1])
    if axes:
        return _pooled(by_row, x)
    return by_row.mean(1)


def _coordinates(output: Tensor, axis: int) -> Tensor:
    """Return ``log(1 + distance)`` of each pixel or time step from both ends of an output's axis.

    The result is ``(rows, ..., 2)``, and ``axis`` is counted after the rows. A sequence's far end
    moves with its padding, so the second column is zero except for images.
    """
    if axis + 2 >= output.ndim:
        return output.new_zeros(*output.shape[:-1], 2)
    steps = torch.arange(output.shape[axis + 1], dtype=output.dtype, device=output.device).log1p()
    both = torch.stack([steps, steps.flip(0) * (output.ndim > 3)], -1)
    return both.reshape(-1, *[1] * (output.ndim - axis - 3), 2).expand(*output.shape[:-1], 2)


def _candidate_taps(
    calls: list[Call], x: Inputs, output: Tensor, is_fixed: Callable[[], bool]
) -> list[FeatureSource]:
    """Return a ``FeatureSource`` for each called layer whose activations a noise model can read.

    The activations must have the rows of ``output``, and either match its pixels or time steps or
    be fit for resizing or pooling. ``is_fixed()`` says whether the model takes inputs of one size
    only, so that sequences hold no padding.
    """
    shape = output.shape[:-1]
    taps = {}
    for call in calls:
        axis = feature_axis(call.layer)
        is_embedding = axis is None
        values = call.output if is_embedding else call.by_position(call.input)
        if values.ndim < 2 or len(values) != shape[0] or call.name in taps:
            continue
        if values.shape[:-1] == shape or values.ndim == 2:
            taps[call.name] = FeatureSource(call.name, "local", values.shape[-1])
        elif axis == 1 and values.ndim == output.ndim > 3:
            taps[call.name] = FeatureSource(call.name, "stretched", values.shape[-1])
        elif _can_pool(x, values, is_fixed):
            taps[call.name] = FeatureSource(call.name, "pooled", 2 * values.shape[-1])
    return list(taps.values())


def choose_readout(
    calls: list[Call],
    x: Inputs,
    output: Tensor,
    by_gradient: list[Call],
    are_series: bool,
    is_fixed: Callable[[], bool],
) -> Readout:
    """Choose the layers whose activations a noise model reads, and return them as a ``Readout``.

    They are the first usable layer, the last, and evenly spaced ones between, among the ``calls``
    of the pass from ``x`` to ``output``. The layers ``by_gradient`` also give features from the
    mean's gradient in their weight. ``are_series`` says whether the output's middle axis is likely
    to list different time series, and ``is_fixed()`` whether the model takes inputs of one size
    only.
    """
    shape = output.shape[:-1]
    candidates = _candidate_taps(calls, x, output, is_fixed)
    is_image = len(shape) > 2 and any(feature_axis(call.layer) == 1 for call in calls)
    most_layers = _MOST_IMAGE_LAYERS if is_image else _MOST_LAYERS
    count = min(len(candidates), most_layers)
    last = len(candidates) - 1
    chosen = [candidates[round(i * last / max(1, count - 1))] for i in range(count)]
    for index, tap in enumerate(chosen):
        if is_image and tap.how != "pooled":
            most = _END_CHANNELS if index in (0, count - 1) else _MIDDLE_CHANNELS
            chosen[index] = tap._replace(width=min(tap.width, most))

    for call in by_gradient:
        tap = FeatureSource(call.name, "gradient", call.layer.weight[0].numel())  # type: ignore[index]
        if tap not in chosen:
            chosen.append(tap)

    most_slots = _MOST_SERIES_SLOTS if are_series else _MOST_SLOTS
    slots = 0
    if len(shape) == 2 and shape[1] <= most_slots:
        slots = shape[1]
    return Readout(tuple(chosen), len(shape) - 1, gains=True, slots=slots, magnitudes=True)
