"""How a network is called: its arguments, and the modes it runs in.

One rule holds everywhere. The network runs in at least float32, outside the caller's autocast and
inference mode, and gradients are on exactly where this package needs them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .._math.natural import check_layout
from .batches import BatchFormat
from .copies import WAS_WIDENED, replicate, widened
from .inputs import Inputs, WithKeywords
from .learned_noise import WithLearnedNoise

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


class _NoHalfPrecision(TorchFunctionMode):
    """Undoes the casts to half precision that a model makes for weights that had it."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        return widened(func(*args, **(kwargs or {})))


def call(module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> object:
    """Return whatever a module returns for ``x``, with some weights replaced if given."""
    x, keywords = x if isinstance(x, WithKeywords) else (x, {})
    with _NoHalfPrecision() if WAS_WIDENED in vars(module) else nullcontext():
        if weights is None:
            return module(x, **keywords)
        return functional_call(module, weights, (x,), keywords)


def run(module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Return a module's natural parameters ``(B, ..., 2K)`` for ``x``."""
    return check_layout(call(module, x, weights))


class PassAsKeywords:
    """A hook that spreads a mapping, less its labels, over a ``forward``'s arguments."""

    def __init__(self, batches: BatchFormat) -> None:
        self.keys = tuple(batches)

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return (), BatchFormat._make(self.keys).without_labels(args[0]) | kwargs
        return args, kwargs


def accept_mappings(copy: nn.Module, batches: BatchFormat, x: Inputs | None) -> None:
    """Let a private copy take mappings like ``x`` as keywords, as a Hugging Face model wants them.

    That is done only if its ``forward`` names some of the entries and fails on the mapping whole.
    """
    while first := [*copy.children()][:1]:
        if type(copy).forward is not nn.Sequential.forward and not isinstance(
            copy, WithLearnedNoise
        ):
            break
        copy = first[0]
    if isinstance(x, Mapping) and {*signature(copy.forward).parameters} & {
        *batches.without_labels(x)
    }:
        try:
            with torch.no_grad():
                replicate(copy).eval()(x)
        except Exception:  # The model's own code has met a mapping, and may raise anything.
            if not any(
                isinstance(hook, PassAsKeywords) for hook in copy._forward_pre_hooks.values()
            ):
                copy.register_forward_pre_hook(
                    PassAsKeywords(batches), prepend=True, with_kwargs=True
                )
