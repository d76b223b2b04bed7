"""Conversion and validation of arguments: array-like values, and the level of an interval."""

import torch
from torch import Tensor


def as_like(values: object, other: Tensor) -> Tensor:
    """Return numbers, an array or a pandas object as a tensor of ``other``'s dtype and device."""
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = values.__array__().copy()
    return torch.as_tensor(values, dtype=other.dtype, device=other.device)


def check_level(level: float) -> None:
    """Raise unless ``level`` can be the coverage of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie strictly between 0 and 1, such as 0.9, not {level}.")
