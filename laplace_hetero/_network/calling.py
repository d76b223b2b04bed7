"""How a network is called: its arguments, and the modes it runs in.

One rule holds everywhere. The network runs in at least float32, outside the caller's autocast and
inference mode, and gradients are on exactly where this package needs them.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from inspect import Parameter, signature

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._math.natural import check_layout
from .batches import BatchFormat
from .inputs import Inputs, WithKeywords

_ATTENTION_LOCK = threading.RLock()


def refuse_tracing() -> None:
    """Raise inside ``torch.export``, before its stand-in tensors can get into anything kept."""
    if torch._C._len_torch_dispatch_stack() and active_fake_mode() is not None:
        raise RuntimeError(
            "A Laplace object checks the values of its inputs, so it cannot be traced. Export or "
            "compile the module that `la.freeze()` returns."
        )


def own_modes(device: torch.device, grad: bool = False) -> AbstractContextManager[object]:
    """Leave the caller's inference mode and autocast, and turn gradients on or off."""
    if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(device.type):
        return _outside_special_modes(device, grad)
    return torch.enable_grad() if grad else torch.no_grad()


@contextmanager
def _outside_special_modes(device: torch.device, grad: bool) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.set_grad_enabled(grad),
    ):
        yield


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Use plain attention, since the fused kernels have no second derivative."""
    # The choice of kernel is process-wide. The lock makes sure that it is always put back.
    with _ATTENTION_LOCK, sdpa_kernel(SDPBackend.MATH):
        yield


def call(module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> object:
    """Return whatever a module returns for ``x``, with some weights replaced if given."""
    x, keywords = x if isinstance(x, WithKeywords) else (x, {})
    if weights is None:
        return module(x, **keywords)
    return functional_call(module, weights, (x,), keywords)


def run(module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Return a module's natural parameters ``(B, ..., 2K)`` for ``x``."""
    return check_layout(call(module, x, weights))


class PassAsKeywords:
    """A hook that spreads a mapping over a ``forward`` that takes its entries by name."""

    def __init__(self, names: list[str], least: int, batches: BatchFormat) -> None:
        self.names, self.least, self.batches = names, least, tuple(batches)

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            entries = BatchFormat._make(self.batches).without_labels(args[0])
            if sum(name in entries for name in self.names) >= self.least:
                return (), entries | kwargs
        return args, kwargs


def accept_mappings(copy: nn.Module, batches: BatchFormat) -> None:
    """Let a private copy take mappings as keywords, as a Hugging Face model wants them.

    A ``forward`` with one required argument could mean to take the mapping whole, and gets it so
    unless at least two entries are named like its arguments.
    """
    while type(copy).forward is nn.Sequential.forward and (first := list(copy.children())[:1]):
        copy = first[0]
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    named = [p for p in signature(copy.forward).parameters.values() if p.kind not in variadic]
    hooks = copy._forward_pre_hooks.values()
    if len(named) > 1 and not any(isinstance(hook, PassAsKeywords) for hook in hooks):
        least = 2 if sum(p.default is Parameter.empty for p in named) == 1 else 1
        hook = PassAsKeywords([p.name for p in named], least, batches)
        copy.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
