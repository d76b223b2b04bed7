"""The features of several layers that one pass of a network gives for each output position."""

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

_MOST_LAYERS = 8
# Behind an image, each pixel pays for every feature. So fewer layers are read, and of those only
# some evenly spaced channels: this many of the first and last layer, and of the others.
_MOST_IMAGE_LAYERS = 5
_LAST_CHANNELS = 24
_CHANNELS = 12
# The most positions that get an indicator: of any kind, and where they are likely to be series.
_MOST_SLOTS = {False: 32, True: 1024}


class Tap(NamedTuple):
    """``width`` features from a layer's input, or from an embedding's output.

    ``how`` they come to the output's positions is one of:

    - ``"local"``: they are at those positions, or else they are averaged over the row.
    - ``"stretched"``: they are an image of another resolution.
    - ``"pooled"``: their mean and their spread over the row.
    - ``"gradient"``: through the mean's gradient in the layer's weight, which follows whatever
      selects, sums or mixes the layer's outputs.
    """

    layer: str
    how: str
    width: int


def _pooled(values: Tensor, x: Inputs) -> Tensor:
    """Return the mean and the spread of ``(B, ..., C)`` over each row, without its padding."""
    values = values.flatten(1, -2)
    if (mask := padding_mask(x, values)) is None:
        mean = values.mean(1)
        square = torch.linalg.vector_norm(values, dim=1).square() / values.shape[1]
    else:
        shares = (mask / mask.sum(1, keepdim=True).clamp(min=1)).to(values).unsqueeze(1)
        mean = (shares @ values).squeeze(1)
        square = (shares @ values.square()).squeeze(1)
    # With the whole square of the mean taken off, a constant channel would leave only rounding.
    return torch.cat([mean, (square - 0.99 * mean.square() + 1e-30).sqrt()], -1)


def padding_mask(x: Inputs, values: Tensor) -> Tensor | None:
    """Return a tokenizer's mask, if the input has one for these sequences ``(B, T, C)``."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.shape == values.shape[:2] else None


def _can_pool(x: Inputs, values: Tensor, is_fixed: Callable[[], bool]) -> bool:
    """Return whether an average of features over a row is free of padding that the model ignores.

    A sequence may be padded in any way, so it needs a mask or a fixed length. An image must come
    without a mask.
    """
    if values.ndim == 3:
        return padding_mask(x, values) is not None or is_fixed()
    return not any(own.dtype == torch.bool for own in tensors(x))


class Readout(NamedTuple):
    """The ``taps``, then the model's own outputs, then coordinates along ``axes`` of positions.

    The first ``slots`` positions of a single such axis also get an indicator each, as they may be
    different series. Then come the logarithms of two sizes that the noise may be proportional to:
    with ``gains`` the norm of each target's gradient, and with ``magnitudes`` each output's.
    """

    taps: tuple[Tap, ...] = ()
    axes: int = 0
    gains: bool = False
    slots: int = 0
    magnitudes: bool = False

    def widths(self, layout: Layout) -> list[int]:
        """Return the width of each tap, and then those of the other parts."""
        taps = [tap.width for tap in self.taps]
        sizes = self.gains * layout.width // layout.parts + self.magnitudes * layout.width
        return [*taps, layout.width, 2 * self.axes, self.slots, sizes]

    def size_columns(self, layout: Layout) -> Tensor:
        """Return the columns ``(K, H)`` of each target's logarithms of sizes.

        Those are its gain, its magnitude, and the log-precision of a model that gives one.
        """
        *taps, outputs, coordinates, slots, _ = self.widths(layout)
        targets = layout.width // layout.parts
        gains = sum(taps) + outputs + coordinates + slots
        starts = [gains + step * targets for step in range(self.gains + self.magnitudes)]
        starts += [sum(taps) + targets] * (layout.parts - 1)
        return torch.arange(targets, device="cpu").unsqueeze(1) + torch.tensor(starts, device="cpu")

    def watch(self, module: nn.Module) -> dict[str, Tensor]:
        """Hook a disposable copy, and return where its passes leave each tap's features."""
        seen: dict[str, Tensor] = {}

        def keep(name: str, layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> None:
            axis = feature_axis(layer)
            values = output if axis is None else (*args, *kwargs.values())[0].movedim(axis, -1)
            seen.setdefault(name, values)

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
        """Return each part ``(B, ..., width)``; None for a layer that did not run on these rows."""
        shape = output.shape[:-1]

        def read(tap: Tap) -> Tensor | None:
            if tap.how == "gradient":
                grads, inputs = jacobian.blocks[names.index(f"{tap.layer}.weight".lstrip("."))]
                if inputs is None:
                    return grads.reshape(*shape, -1, tap.width).sum(-2)
                return (grads.sum((1, 2, 3)).unsqueeze(1) * inputs).reshape(*shape, -1)
            values = seeds_only(x, seen.get(tap.layer))
            if values is None or values.ndim < 2 or values.shape[0] != shape[0]:
                return None
            if tap.how != "pooled" and values.shape[-1] > tap.width:
                values = values[..., :: values.shape[-1] // tap.width][..., : tap.width]
            values = widened(values)
            if tap.how == "stretched":
                return interpolate(values.movedim(-1, 1), shape[1:]).movedim(1, -1)
            if tap.how == "pooled":
                values = _pooled(values, x)
            elif values.shape[:-1] == shape:
                return values
            else:
                values = values.reshape(shape[0], -1, tap.width).mean(1)
            return values.reshape(shape[0], *[1] * (len(shape) - 1), -1).expand(*shape, -1)

        parts = [
            *map(read, self.taps),
            output,
            *(_coordinates(output, a) for a in range(self.axes)),
        ]
        if self.slots:
            place = torch.arange(shape[-1], device=output.device).unsqueeze(1) * (len(shape) == 2)
            slots = place == torch.arange(self.slots, device=output.device)
            parts.append(slots.to(output.dtype).expand(*shape, -1))
        if self.gains:
            parts.append(log_gains(jacobian).reshape(*shape, -1))
        if self.magnitudes:
            parts.append(log_magnitudes(output.to(jacobian.blocks[0].grads.dtype)))
        return parts

    def covariates(self, parts: list[Tensor | None]) -> Tensor:
        """Join the ``features``, and refuse rows that lack some."""
        if missing := [tap.layer for tap, part in zip(self.taps, parts) if part is None]:
            raise ValueError(
                f"The noise depends on the layer {missing[0]!r}, which does not run on each of "
                "these rows as it did in `add_error_bars`. Include such rows in its loaders."
            )
        return torch.cat([part for part in parts if part is not None], -1)


def log_gains(jacobian: Jacobian) -> Tensor:
    """Return the logarithm of the norm of each target's gradient, ``(N, K)``."""
    squares = [
        grads.square().sum((1, 3)) * (1 if inputs is None else inputs.square().sum(1, True))
        for grads, inputs in jacobian.blocks
    ]
    return (torch.stack(squares).sum(0) + 1e-37).log() / 2


def log_magnitudes(output: Tensor) -> Tensor:
    return (output.abs() + 1e-30).log()


def summaries(covariates: Tensor, x: Inputs, axes: int) -> Tensor:
    """Return each row's covariates, or their mean and then their spread over its positions."""
    by_row = covariates.reshape(len(covariates), -1, covariates.shape[-1])
    return _pooled(by_row, x) if axes else by_row.mean(1)


def _coordinates(output: Tensor, axis: int) -> Tensor:
    """Return the logarithm of each position's distance from both ends of an axis.

    A sequence's far end moves with its padding, so only an image's counts.
    """
    if axis + 2 >= output.ndim:
        return output.new_zeros(*output.shape[:-1], 2)
    steps = torch.arange(output.shape[axis + 1], dtype=output.dtype, device=output.device).log1p()
    both = torch.stack([steps, steps.flip(0) * (output.ndim > 3)], -1)
    return both.reshape(-1, *[1] * (output.ndim - axis - 3), 2).expand(*output.shape[:-1], 2)


def choose_readout(
    calls: list[Call],
    x: Inputs,
    output: Tensor,
    by_gradient: list[Call],
    are_series: bool,
    is_fixed: Callable[[], bool],
) -> Readout:
    """Tap the first layer, the last and some between, of those that keep the output's rows.

    ``is_fixed`` says whether the model takes inputs of one size alone.
    """
    shape = output.shape[:-1]
    taps = {}
    for own in calls:
        axis = feature_axis(own.layer)
        values = own.output if axis is None else own.by_position(own.input)
        if values.ndim < 2 or len(values) != shape[0] or own.name in taps:
            continue
        if values.shape[:-1] == shape or values.ndim == 2:
            taps[own.name] = Tap(own.name, "local", values.shape[-1])
        elif axis == 1 and values.ndim == output.ndim > 3:
            taps[own.name] = Tap(own.name, "stretched", values.shape[-1])
        elif _can_pool(x, values, is_fixed):
            taps[own.name] = Tap(own.name, "pooled", 2 * values.shape[-1])
    is_image = len(shape) > 2 and any(feature_axis(own.layer) == 1 for own in calls)
    listed = list(taps.values())
    count = min(len(taps), _MOST_IMAGE_LAYERS if is_image else _MOST_LAYERS)
    chosen = [listed[round(i * (len(listed) - 1) / max(1, count - 1))] for i in range(count)]
    for index, tap in enumerate(chosen if is_image else ()):
        if tap.how != "pooled":
            most = _LAST_CHANNELS if index in (0, count - 1) else _CHANNELS
            chosen[index] = tap._replace(width=min(tap.width, most))
    chosen += {Tap(c.name, "gradient", c.layer.weight[0].numel()): 0 for c in by_gradient}  # type: ignore[index]
    slots = shape[1] if len(shape) == 2 and shape[1] <= _MOST_SLOTS[are_series] else 0
    return Readout(tuple(chosen), len(shape) - 1, gains=True, slots=slots, magnitudes=True)
