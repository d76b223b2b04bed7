"""Private copies of a module tree.

Hooks, modes and swapped weights go on a copy, so the user's model is never written to and threads
share nothing that changes. ``copy.deepcopy`` would not do: it copies every weight on every call,
and fails on a model that keeps an activation as an attribute.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})
_PLAIN = frozenset({bool, int, float, str, type(None)})


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside ``torch.compile`` and data-parallel wrappers."""
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def replicate(model: nn.Module, convert: Callable[[Tensor], Tensor] | None = None) -> nn.Module:
    """Copy the modules and their containers. Tensors are shared, or passed through ``convert``."""
    copies: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _CONTAINERS:
            if not value:
                return kind()
            if isinstance(value, dict):
                return kind({key: visit(item) for key, item in value.items()})
            return kind(map(visit, value))
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            return value if convert is None else copies.setdefault(id(value), convert(value))
        if isinstance(value, nn.Module):
            value = unwrap(value)
            if id(value) not in copies:
                copies[id(value)] = twin = object.__new__(type(value))
                vars(twin).update(visit(vars(value)), _compiled_call_impl=None)
            return copies[id(value)]
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if kind is FunctionType and value.__closure__:
            return _rebind(value, copies)
        return value

    return visit(model)


def _rebind(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Make a closure over the model, such as a hook that stores into ``self``, see the copy."""

    def cell(old: CellType) -> CellType:
        with suppress(ValueError, KeyError):  # The cell is empty, or holds no part of the model.
            return CellType(copies[id(old.cell_contents)])
        return old

    cells = tuple(map(cell, function.__closure__ or ()))
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__dict__.update(function.__dict__)
    return twin


def snapshot(model: nn.Module) -> nn.Module:
    """Return a copy with its own frozen weights, in evaluation mode."""

    def clone(tensor: Tensor) -> Tensor:
        data = tensor.detach().clone()
        return nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data

    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("TorchScript modules cannot be hooked. Pass the eager `nn.Module`.")
    copy = replicate(model, clone).eval()
    for module in copy.modules():
        if isinstance(module, nn.RNNBase):
            # The same function as in evaluation mode, where cuDNN has no backward pass.
            module.training, module.dropout = True, 0.0
    return copy


def differentiable_copy(model: nn.Module, names: list[str]) -> tuple[nn.Module, list[Tensor]]:
    """Return a copy that shares memory with ``model``, and its leaves for the named weights."""
    named = dict(model.named_parameters())
    leaves = {id(named[name]): nn.Parameter(named[name].detach()) for name in names}
    return replicate(model, lambda tensor: leaves.get(id(tensor), tensor)), list(leaves.values())
