"""Private copies of a module tree.

Hooks, modes and swapped weights go on a copy, so the user's model is never written to and threads
share nothing that changes. ``copy.deepcopy`` would not do: it always copies the weights, fails on
a model that keeps an activation as an attribute, and leaves closures pointing at the original.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._math.natural import HALF_PRECISION
from .precision import WAS_WIDENED, accept_any_precision, half_dtype, widen_arguments

_PLAIN = frozenset({bool, int, float, str, type(None)})


def _inside(model: nn.Module) -> nn.Module | None:
    """Return the module inside a ``torch.compile`` or data-parallel wrapper, if this is one."""
    for kind in DistributedDataParallel, nn.DataParallel:
        if isinstance(model, kind):
            if type(model).forward is not kind.forward:
                raise ValueError(
                    f"{type(model).__name__} overrides the `forward` of {kind.__name__}, which "
                    "cannot be copied. Move that code into the module that it wraps."
                )
            return model.module
    return model._modules.get("_orig_mod")


class _Copier:
    """Copies modules and their containers, then points what refers to them at the copies."""

    def __init__(self, convert: Callable[[Tensor], Tensor] | None) -> None:
        self.convert = convert
        self.copies: dict[int, Any] = {}
        self.referrers: list[tuple[Any, object]] = []

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in (dict, OrderedDict, defaultdict, list):
            self.copies[id(value)] = twin = value.copy()
            self._fill(twin)
        elif kind in (tuple, set):
            self.copies[id(value)] = twin = (set if kind is set else tuple)(map(self.visit, value))
        elif isinstance(value, Tensor) and self.convert is not None:
            self.copies[id(value)] = twin = self.convert(value)
        elif isinstance(value, nn.Module):
            if (inner := _inside(value)) is not None:
                self.copies[id(value)] = twin = self.visit(inner)
                self._move_hooks(value, twin)
                return twin
            self.copies[id(value)] = twin = object.__new__(kind)
            vars(twin).update(vars(value), _compiled_call_impl=None)
            self._fill(vars(twin))
        else:
            return value
        return twin

    def _move_hooks(self, wrapper: nn.Module, twin: nn.Module) -> None:
        """Put a wrapper's hooks around those of the module that takes its place."""
        for key, hook in reversed(wrapper._forward_pre_hooks.items()):
            named = key in wrapper._forward_pre_hooks_with_kwargs
            handle = twin.register_forward_pre_hook(hook, prepend=True, with_kwargs=named)
            self.referrers.append((twin._forward_pre_hooks, handle.id))
        for key, hook in wrapper._forward_hooks.items():
            named = key in wrapper._forward_hooks_with_kwargs
            handle = twin.register_forward_hook(hook, with_kwargs=named)
            self.referrers.append((twin._forward_hooks, handle.id))

    def _fill(self, container: dict[object, object] | list[object] | dict[str, object]) -> None:
        entries: Any = container
        for key in list(entries) if isinstance(entries, dict) else range(len(entries)):
            if type(item := entries[key]) not in _PLAIN:
                entries[key] = self.visit(item)
                if entries[key] is item and not isinstance(item, Tensor):
                    self.referrers.append((entries, key))

    def redirect(self, value: Any, depth: int = 3) -> Any:
        """Return a hook, a closure or a helper object as it would be had it been made for the copy.

        What refers to no part of the model is returned as it is, and so stays shared.
        """
        if id(value) in self.copies and type(value) is not tuple:
            return self.copies[id(value)]
        if not depth or isinstance(value, type | ModuleType | Tensor | nn.Module):
            return value
        inner = partial(self.redirect, depth=depth - 1)
        if isinstance(value, MethodType):
            return _rebuilt(value, [value.__func__, value.__self__], inner, MethodType)
        if isinstance(value, partial):
            count = len(value.args)
            return _rebuilt(
                value,
                [value.func, *value.args, *value.keywords.values()],
                inner,
                lambda f, *new: partial(f, *new[:count], **dict(zip(value.keywords, new[count:]))),
            )
        if isinstance(value, FunctionType):
            return _redirected_function(value, inner)
        if attributes := getattr(value, "__dict__", None):

            def with_attributes(*new: object) -> object:
                self.copies[id(value)] = twin = copy(value)
                vars(twin).update(zip(attributes, new))
                return twin

            return _rebuilt(
                value, list(attributes.values()), partial(inner, depth=0), with_attributes
            )
        return value


def _rebuilt(
    value: object,
    parts: list[object],
    change: Callable[[object], object],
    build: Callable[..., object],
) -> object:
    """Build a value anew from its changed parts, unless none of them changes."""
    new = list(map(change, parts))
    return value if all(a is b for a, b in zip(new, parts)) else build(*new)


def _redirected_function(function: FunctionType, change: Callable[[object], object]) -> object:
    """Return a function whose closure and defaults went through ``change``."""

    def cell(old: Any) -> object:
        with suppress(ValueError):  # The cell is empty.
            return _rebuilt(old, [old.cell_contents], change, CellType)
        return old

    cells = function.__closure__ or ()
    defaults = function.__defaults__ or ()

    def build(*new: Any) -> FunctionType:
        code = function.__code__
        names = function.__globals__
        twin = FunctionType(code, names, None, new[len(cells) :], new[: len(cells)])
        twin.__kwdefaults__ = function.__kwdefaults__
        twin.__dict__ = dict(vars(function))
        return twin

    return _rebuilt(
        function,
        [*cells, *defaults],
        lambda part: cell(part) if isinstance(part, CellType) else change(part),
        build,
    )


def replicate(model: nn.Module, convert: Callable[[Tensor], Tensor] | None = None) -> nn.Module:
    """Copy the modules, without wrappers. Tensors are shared, or passed through ``convert``."""
    copier = _Copier(convert)
    twin: nn.Module = copier.visit(model)
    for container, key in copier.referrers:
        container[key] = copier.redirect(container[key])
    return twin


def _check_copyable(model: nn.Module) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("TorchScript modules cannot be hooked. Pass the eager `nn.Module`.")
    if any(hasattr(module, "range_constraints") for module in model.modules()):
        raise ValueError("An exported module has no layers to hook. Pass the eager `nn.Module`.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers without weights. Run it once, and train it.")
    if any(hasattr(weight, "device_mesh") for weight in model.parameters()):
        raise ValueError(
            "The model's weights are sharded, as by FSDP. Load its full state dict into a model "
            "that is not sharded, and pass that."
        )
    if any(weight.is_mps for weight in model.parameters()):
        raise ValueError("The curvature needs float64, which MPS lacks. Pass `model.cpu()`.")


def snapshot(model: nn.Module, widen: bool = False) -> nn.Module:
    """Return a copy with its own frozen weights, in evaluation mode.

    With ``widen``, whatever is in half precision becomes float32.
    """

    def clone(tensor: Tensor) -> Tensor:
        is_widened = widen and tensor.dtype in HALF_PRECISION
        data = tensor.detach().to(torch.float32 if is_widened else tensor.dtype, copy=True)
        return nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data

    _check_copyable(model)
    twin = replicate(model)
    if widen:
        for module in twin.modules():
            if any(weight.dtype in HALF_PRECISION for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(widen_arguments)
                vars(twin)[WAS_WIDENED] = True
    elif half_dtype(twin):
        accept_any_precision(twin)
    twin = replicate(twin, clone)
    twin.eval()
    for module in twin.modules():
        module.training = False
        module._backward_hooks.clear()  # They would make a gradient differ from the derivative.
        module._backward_pre_hooks.clear()
        if isinstance(module, nn.RNNBase):
            # The same function as in evaluation mode, where cuDNN has no backward pass.
            module.training = True
            module.dropout = 0.0
            vars(module).pop("flatten_parameters", None)
            module._init_flat_weights()
            vars(module)["flatten_parameters"] = keep_weights_in_place
    disable_shortcuts(twin)
    return twin


def keep_weights_in_place() -> None:
    """Stands in for a recurrent layer's ``flatten_parameters``, which moves shared weights."""


def disable_shortcuts(twin: nn.Module) -> None:
    """Make a copy compute the function that was trained, with dense gradients.

    torch's fused transformer path zeroes padded positions and reads additive masks as boolean.
    """
    for module in twin.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def differentiable_copy(model: nn.Module, names: list[str]) -> tuple[nn.Module, list[Tensor]]:
    """Return a copy that shares memory with ``model``, and its leaves for the named weights."""
    named = dict(model.named_parameters())
    leaves = {id(named[name]): nn.Parameter(named[name].detach()) for name in names}
    return replicate(model, lambda tensor: leaves.get(id(tensor), tensor)), list(leaves.values())
