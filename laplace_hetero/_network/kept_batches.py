"""Attributes in which a model keeps its last batch. A stored fit must not hold that."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._math.layout import Layout
from .calling import call
from .copies import replicate
from .inputs import Inputs, copied, leaves, map_inputs, tensors

# The attribute of a snapshot that lists what was erased in it, as pairs of a module and a name.
ERASED = "_erased_attributes"


def _arrays(value: object) -> list[object]:
    found = (own for own in leaves(value) if isinstance(own, Tensor | np.ndarray))
    return [own for own in found if not isinstance(own, nn.Parameter)]


def _attributes(module: nn.Module) -> dict[tuple[str, str], list[object]]:
    """Return the arrays in each plain attribute, but not weights that a hook computes."""
    return {
        (owner, name): arrays
        for owner, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor | np.ndarray | list | tuple | dict) or hasattr(value, "stores")
        if name not in ("_parameters", "_buffers", "_modules")
        if not any(weight.startswith(f"{name}_") for weight in part._parameters)
        if (arrays := _arrays(value))
    }


def _zeros(value: Any) -> object:
    if isinstance(value, Tensor):
        return torch.zeros_like(value)
    return np.zeros_like(value) if isinstance(value, np.ndarray) else value


def erase(module: nn.Module, names: list[Any]) -> None:
    """Put zeros in the named attributes of a private copy."""
    for owner, name in names:
        attributes = vars(module.get_submodule(owner))
        if name in attributes:
            attributes[name] = map_inputs(_zeros, attributes[name])
    if names:
        vars(module)[ERASED] = [list(pair) for pair in names]


def _rewritten(module: nn.Module, x: Inputs, layout: Layout, training: bool) -> set[Any]:
    """Return the attributes that every call writes. A cache would be written only once."""
    trial = replicate(module, lambda own: own if isinstance(own, nn.Parameter) else own.clone())
    trial.train(training)
    call(trial, copied(x), layout=layout)
    before = _attributes(trial)
    call(trial, copied(x), layout=layout)
    return {
        key
        for key, arrays in _attributes(trial).items()
        if list(map(id, arrays)) != list(map(id, before.get(key, ())))
    }


def forget_batches(module: nn.Module, x: Inputs, layout: Layout) -> None:
    """Erase what a snapshot's ``forward`` has kept of earlier inputs, unless it reads that."""
    if not _attributes(module):
        return
    names = set()
    device = next(module.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for training in False, True:
            with suppress(Exception):  # A model that fails is refused by later checks.
                names |= _rewritten(module, x, layout, training)
        if not names:
            return
        erase(twin := replicate(module), sorted(names))
        with suppress(Exception):
            outputs = (tensors(call(own, x, layout=layout)) for own in (replicate(module), twin))
            if all(map(torch.equal, *outputs)):
                erase(module, sorted(names))
