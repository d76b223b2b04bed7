"""Made-up inputs in the shapes that a fit saw, for running a model without any training row."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._math.natural import HALF_PRECISION
from .inputs import Inputs

# Nested lists of plain values: a kind, and then a shape or the parts' own layouts.
InputShapes = list[Any]
_STAND_INS = {int: 1, float: 0.5, str: ""}


def layout_of(x: object) -> InputShapes:
    """Describe an input's containers, shapes and kinds of number, and none of its values."""
    if isinstance(x, Tensor):
        kind = "float" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        kind = "half" if x.dtype in HALF_PRECISION else kind
        return ["tensor", kind, list(x.shape)]
    if isinstance(x, Mapping):
        return ["mapping", {str(key): layout_of(value) for key, value in x.items()}]
    if isinstance(x, list | tuple):
        return ["list" if isinstance(x, list) else "tuple", [layout_of(item) for item in x]]
    return ["value", x if isinstance(x, bool) else _STAND_INS.get(type(x))]


def synthetic_input(layout: InputShapes, like: Tensor, half: torch.dtype | None) -> Inputs:
    """Return an input of this layout, with real numbers in the dtype and device of ``like``.

    Those that came in half precision get the dtype ``half``, if there is one. Checkpoints store the
    model's outputs for this input, so the formula is part of their format.
    """

    def build(node: InputShapes) -> Any:
        match node:
            case ["tensor", kind, shape]:
                steps = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device="cpu")
                values = (steps * (steps % 97 + 1)).sin().reshape(shape)
                if kind == "half" and half is not None:
                    return (1.5 * values).to(like.device, half)
                if kind in ("float", "half"):
                    return (1.5 * values).to(like)
                # Zeros and ones suit tokens and masks. Each row starts with a one, as lengths and
                # attention masks need.
                values = (values > -0.5).reshape(*shape[:1], -1)
                values[..., :1] = True
                return values.reshape(shape).to(like.device, getattr(torch, kind))
            case ["mapping", parts]:
                return {key: build(part) for key, part in parts.items()}
            case ["list" | "tuple" as kind, parts]:
                return (list if kind == "list" else tuple)(map(build, parts))
        return node[1]

    return build(layout)
