"""Made-up inputs shaped like the training data, for running a model without any real row."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._math.natural import HALF_PRECISION
from .inputs import Inputs

# The description of an input, as nested lists of plain values: ["tensor", dtype, shape],
# ["mapping", parts], ["list", parts], ["tuple", parts] or ["value", stand-in].
InputShapes = list[Any]
# What replaces a Python scalar of each type, so that no value of the data is stored.
_STAND_INS = {int: 1, float: 0.5, str: ""}


def shapes_of(x: object) -> InputShapes:
    """Describe an input's containers, shapes and dtypes, keeping no values but Python booleans."""
    if isinstance(x, Tensor):
        if x.dtype in HALF_PRECISION:
            kind = "half"
        elif x.is_floating_point():
            kind = "float"
        else:
            kind = str(x.dtype).removeprefix("torch.")
        return ["tensor", kind, list(x.shape)]
    if isinstance(x, Mapping):
        return ["mapping", {str(key): shapes_of(value) for key, value in x.items()}]
    if isinstance(x, list):
        return ["list", [shapes_of(item) for item in x]]
    if isinstance(x, tuple):
        return ["tuple", [shapes_of(item) for item in x]]
    if isinstance(x, bool):
        return ["value", x]
    return ["value", _STAND_INS.get(type(x))]


def synthetic_input(layout: InputShapes, like: Tensor, half: torch.dtype | None) -> Inputs:
    """Return a deterministic, made-up input of the shapes ``layout``, on the device of ``like``.

    Floating-point tensors get the dtype of ``like``, or ``half`` if that is given and they came in
    half precision. Checkpoints store the model's outputs for this input, so the formula is part of
    their format.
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
            case ["list", parts]:
                return list(map(build, parts))
            case ["tuple", parts]:
                return tuple(map(build, parts))
        return node[1]

    return build(layout)
