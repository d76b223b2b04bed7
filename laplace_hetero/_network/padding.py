"""Whether a model may ignore some of its input as padding. Its error bars then must too."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from .._math.layout import Layout
from .calling import run
from .copies import replicate
from .inputs import Inputs, map_inputs, tensors


def padding_mask(x: Inputs, values: Tensor) -> Tensor | None:
    """Return a tokenizer's mask, if the input has one for these sequences ``(B, T, C)``."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.shape == values.shape[:2] else None


def _padded(value: object, size: int, factor: float) -> object:
    """Extend the first axis of this ``size`` after the rows, by a multiple of its last entries."""
    if not isinstance(value, Tensor) or size not in value.shape[1:]:
        return value
    axis = 1 + value.shape[1:].index(size)
    last = (factor * value.narrow(axis, -1, 1)).to(value.dtype)
    return torch.cat([value, *[last] * max(2, size // 4)], axis)


def may_ignore_padding(module: nn.Module, x: Inputs, inputs: Inputs, layout: Layout) -> bool:
    """Return whether the model takes tokens or a mask, or gives some padded row the same output.

    ``inputs`` is ``x`` without its labels.
    """
    found = [own for own in tensors(inputs) if own.ndim > 1]
    if any(not own.is_floating_point() and own.dtype != torch.uint8 for own in found):
        return True
    module = replicate(module)
    output = run(module, x, layout=layout).flatten(1)
    slack = 1e-4 * (output.amax(0) - output.amin(0)) + 1e-6 * output.abs()
    for size, factor in product({size for own in found for size in own.shape[1:]}, (0, 1)):
        # An axis that cannot grow may fail anywhere in the model's own code.
        with suppress(Exception):
            longer = map_inputs(partial(_padded, size=size, factor=factor), x)
            distance = (run(module, longer, layout=layout).flatten(1) - output).abs()
            if (distance <= slack).all(1).any():
                return True
    return False
