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

_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})


def _wrapped_module(model: nn.Module) -> nn.Module | None:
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
    """Copies a tree of modules and their containers, and then points hooks at the copies.

    ``convert`` maps each tensor; without it, tensors are shared. ``copies`` has each copy by the
    ``id`` of its original. ``referrers`` lists the ``(container, key)`` of every value that was not
    copied but may refer to the model, such as a hook, for ``redirect``.
    """

    def __init__(self, convert: Callable[[Tensor], Tensor] | None) -> None:
        self.convert = convert
        self.copies: dict[int, Any] = {}
        self.referrers: list[tuple[Any, object]] = []

    def visit(self, value: Any) -> Any:
        """Return the copy of a module, container or tensor, and any other value as it is."""
        kind = type(value)
        if kind in _SCALAR_TYPES:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in (dict, OrderedDict, defaultdict, list):
            self.copies[id(value)] = replica = value.copy()
            self._fill(replica)
        elif kind in (tuple, set):
            self.copies[id(value)] = replica = kind(map(self.visit, value))
        elif isinstance(value, Tensor) and self.convert is not None:
            self.copies[id(value)] = replica = self.convert(value)
        elif isinstance(value, nn.Module):
            inner = _wrapped_module(value)
            if inner is not None:
                self.copies[id(value)] = replica = self.visit(inner)
                self._move_hooks(value, replica)
                return replica
            self.copies[id(value)] = replica = object.__new__(kind)
            vars(replica).update(vars(value), _compiled_call_impl=None)
            self._fill(vars(replica))
        else:
            return value
        return replica

    def _move_hooks(self, wrapper: nn.Module, replica: nn.Module) -> None:
        """Move the forward hooks of a compile or data-parallel ``wrapper`` to ``replica``.

        ``replica`` is the copy of the wrapped module, and replaces the wrapper. The moved hooks run
        outside its own, as they did before.
        """
        for key, hook in reversed(wrapper._forward_pre_hooks.items()):
            named = key in wrapper._forward_pre_hooks_with_kwargs
            handle = replica.register_forward_pre_hook(hook, prepend=True, with_kwargs=named)
            self.referrers.append((replica._forward_pre_hooks, handle.id))
        for key, hook in wrapper._forward_hooks.items():
            named = key in wrapper._forward_hooks_with_kwargs
            handle = replica.register_forward_hook(hook, with_kwargs=named)
            self.referrers.append((replica._forward_hooks, handle.id))

    def _fill(self, container: dict[object, object] | list[object] | dict[str, object]) -> None:
        """Replace the items of a shallowly copied list or dictionary by their copies, in place.

        An item that is not copied, such as a hook, is noted, so that its references to the original
        model can later be pointed at the model's copy.
        """
        entries: Any = container
        keys = list(entries) if isinstance(entries, dict) else range(len(entries))
        for key in keys:
            item = entries[key]
            if type(item) not in _SCALAR_TYPES:
                entries[key] = self.visit(item)
                if entries[key] is item and not isinstance(item, Tensor):
                    self.referrers.append((entries, key))

    def redirect(self, value: Any, depth: int = 3) -> Any:
        """Return a hook, closure or helper object that refers to the model's copy, not the model.

        References are followed ``depth`` levels deep. A value that refers to no part of the model
        is returned as it is, and so stays shared.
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
        attributes = getattr(value, "__dict__", None)
        if attributes:

            def with_attributes(*new: object) -> object:
                self.copies[id(value)] = replica = copy(value)
                vars(replica).update(zip(attributes, new))
                return replica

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
    """Apply ``change`` to a value's ``parts``, and ``build`` a new value if any part changed."""
    new = list(map(change, parts))
    if all(a is b for a, b in zip(new, parts)):
        return value
    return build(*new)


def _redirected_function(function: FunctionType, change: Callable[[object], object]) -> object:
    """Return a function with ``change`` applied to its closure's variables and its defaults."""

    def change_part(part: object) -> object:
        if not isinstance(part, CellType):
            return change(part)
        with suppress(ValueError):  # The cell is empty.
            return _rebuilt(part, [part.cell_contents], change, CellType)
        return part

    cells = function.__closure__ or ()
    defaults = function.__defaults__ or ()

    def build(*new: Any) -> FunctionType:
        closure = new[: len(cells)]
        new_defaults = new[len(cells) :]
        replica = FunctionType(function.__code__, function.__globals__, None, new_defaults, closure)
        replica.__kwdefaults__ = function.__kwdefaults__
        replica.__dict__ = dict(vars(function))
        return replica

    return _rebuilt(function, [*cells, *defaults], change_part, build)


def replicate(model: nn.Module, convert: Callable[[Tensor], Tensor] | None = None) -> nn.Module:
    """Return a copy of a model's modules, without ``torch.compile`` or data-parallel wrappers.

    The copy shares the model's tensors, unless ``convert`` is given to map each of them.
    """
    copier = _Copier(convert)
    replica: nn.Module = copier.visit(model)
    for container, key in copier.referrers:
        container[key] = copier.redirect(container[key])
    return replica


def _check_copyable(model: nn.Module) -> None:
    """Raise for a model that is scripted, exported, lazy, sharded, or on Apple's MPS."""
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


def frozen_clone(tensor: Tensor, widen: bool = False) -> Tensor:
    """Return a copy of a weight or buffer that requires no gradient.

    A parameter stays a parameter. With ``widen``, half precision becomes float32.
    """
    dtype = tensor.dtype
    if widen and dtype in HALF_PRECISION:
        dtype = torch.float32
    data = tensor.detach().to(dtype, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, requires_grad=False)
    return data


def snapshot(model: nn.Module, widen: bool = False) -> nn.Module:
    """Return a copy of the model with its own frozen weights, in evaluation mode.

    The copy costs one more set of weights in memory. The model's weights, buffers, modes, gradients
    and hooks are not touched, and training it further does not change the copy. With ``widen``,
    every tensor in half precision becomes float32.
    """
    _check_copyable(model)
    replica = replicate(model)
    if widen:
        for module in replica.modules():
            if any(weight.dtype in HALF_PRECISION for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(widen_arguments)
                vars(replica)[WAS_WIDENED] = True
    elif half_dtype(replica):
        accept_any_precision(replica)

    replica = replicate(replica, lambda tensor: frozen_clone(tensor, widen))
    replica.eval()
    for module in replica.modules():
        module.training = False
        module._backward_hooks.clear()  # They would make a gradient differ from the derivative.
        module._backward_pre_hooks.clear()
        if isinstance(module, nn.RNNBase):
            # cuDNN has no backward pass in evaluation mode. Without dropout, training mode
            # computes the same function.
            module.training = True
            module.dropout = 0.0
            vars(module).pop("flatten_parameters", None)
            module._init_flat_weights()
            vars(module)["flatten_parameters"] = keep_weights_in_place
    disable_shortcuts(replica)
    return replica


def keep_weights_in_place() -> None:
    """Do nothing. It replaces an RNN's ``flatten_parameters``, which would move shared weights."""


def disable_shortcuts(replica: nn.Module) -> None:
    """Turn off the fused transformer path and sparse embedding gradients in a copy of a model.

    torch's fused inference path computes another function than was trained: it zeroes padded
    positions, and reads additive masks as boolean.
    """
    for module in replica.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def differentiable_copy(model: nn.Module, names: list[str]) -> tuple[nn.Module, list[Tensor]]:
    """Return a copy in which the weights ``names`` are new autograd leaves, and those leaves.

    All the tensors share their memory with ``model``.
    """
    named = dict(model.named_parameters())
    leaves = {id(named[name]): nn.Parameter(named[name].detach()) for name in names}
    return replicate(model, lambda tensor: leaves.get(id(tensor), tensor)), list(leaves.values())
