"""Erasing the last batch, which some models keep in an attribute, from a model's copy.

Otherwise a saved Laplace approximation would contain training data.
"""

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
    """Return the tensors and NumPy arrays inside a value, other than parameters."""
    found = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray))
    return [array for array in found if not isinstance(array, nn.Parameter)]


def _attributes(module: nn.Module) -> dict[tuple[str, str], list[object]]:
    """Return the arrays in each plain attribute, by the names of the submodule and the attribute.

    A weight that a hook computes from parameters, as under weight normalization, is left out.
    """
    found = {}
    for owner, part in module.named_modules():
        for name, value in vars(part).items():
            is_container = isinstance(value, Tensor | np.ndarray | list | tuple | dict)
            if not (is_container or hasattr(value, "stores")):
                continue
            if name in ("_parameters", "_buffers", "_modules"):
                continue
            if any(weight.startswith(f"{name}_") for weight in part._parameters):
                continue
            arrays = _arrays(value)
            if arrays:
                found[owner, name] = arrays
    return found


def _zeros(value: Any) -> object:
    if isinstance(value, Tensor):
        return torch.zeros_like(value)
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    return value


def erase(module: nn.Module, names: list[Any]) -> None:
    """Zero the arrays in some attributes of a model's copy, so that it keeps no training data.

    ``names`` lists the attributes as pairs of a submodule's name and an attribute's name.
    """
    for owner, name in names:
        attributes = vars(module.get_submodule(owner))
        if name in attributes:
            attributes[name] = map_inputs(_zeros, attributes[name])
    if names:
        vars(module)[ERASED] = [list(pair) for pair in names]


def _clone_unless_parameter(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def _rewritten(module: nn.Module, x: Inputs, layout: Layout, training: bool) -> set[Any]:
    """Return the array attributes that ``forward`` sets on every call, as (submodule, name) pairs.

    A copy of the model runs twice on ``x``, so that a cache, which is written only once, does not
    count.
    """
    trial = replicate(module, _clone_unless_parameter)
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
    """Zero the attributes in which a model's ``forward`` keeps values of its last input.

    ``module`` is a private copy of the model, which should hold no training data when it is saved.
    Nothing is erased if that would change the output for ``x``.
    """
    if not _attributes(module):
        return
    names = set()
    device = next(module.parameters()).device
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for training in False, True:
            with suppress(Exception):  # A model that fails is refused by later checks.
                names |= _rewritten(module, x, layout, training)
        if not names:
            return

        erased = replicate(module)
        erase(erased, sorted(names))
        with suppress(Exception):
            before = tensors(call(replicate(module), x, layout=layout))
            after = tensors(call(erased, x, layout=layout))
            if all(map(torch.equal, before, after)):
                erase(module, sorted(names))
