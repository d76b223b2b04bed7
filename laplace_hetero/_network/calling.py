"""How a network is called: its arguments, and the modes it runs in.

One rule holds everywhere. The network runs outside the caller's autocast and inference mode, and
gradients are on exactly where this package needs them.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .._math.layout import NATURAL, Layout
from .batches import BatchFormat
from .copies import replicate
from .graphs import named_arguments, seeds_only
from .inputs import Inputs, WithKeywords, is_record, map_inputs
from .precision import WAS_WIDENED, NoHalfPrecision

_ATTENTION_LOCK = threading.RLock()


def refuse_tracing() -> None:
    """Raise inside ``torch.export``, before its stand-in tensors can get into anything kept."""
    if torch._C._len_torch_dispatch_stack() and active_fake_mode() is not None:
        raise RuntimeError(
            "A Laplace object or `ErrorBars` checks the values of its inputs, so it cannot be "
            "traced. Export or compile the module that `freeze()` returns. If this is that module, "
            "no graph could be recorded for such inputs, so call it as it is."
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


class KeptGraphs(TorchFunctionMode):
    """Keeps a model's own gradients differentiable, which it may ask for only in training."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self.used = True
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return func(*args, **(kwargs or {}))


def _recording(value: object) -> object:
    real = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
    return value.detach().requires_grad_() if real else value  # type: ignore[attr-defined]


def _arguments(module: nn.Module, x: Inputs) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return a ``forward``'s arguments. One that needs several gets a record's tensors by name."""
    x, keywords = x if isinstance(x, WithKeywords) else (x, {})
    if is_record(x):
        if (named := named_arguments(module, x)) is not None:
            return (), named | keywords
        x = map_inputs(lambda value: value, x)  # The model may write to it.
    return (x,), keywords


def call(
    module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None, layout: Layout = NATURAL
) -> object:
    """Return whatever a module returns for ``x``, with some weights replaced if given."""
    with ExitStack() as stack:
        if WAS_WIDENED in vars(module):
            stack.enter_context(NoHalfPrecision())
        if layout.is_gradient:
            stack.enter_context(torch.enable_grad())
            x = map_inputs(_recording, x)
            stack.enter_context(KeptGraphs())
        args, keywords = _arguments(module, x)
        if weights is None:
            return seeds_only(x, module(*args, **keywords))
        return seeds_only(x, functional_call(module, weights, args, keywords))


def run(
    module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None, layout: Layout = NATURAL
) -> Tensor:
    """Return a module's output for ``x`` in the package's layout; by default natural parameters."""
    return layout.read(call(module, x, weights, layout))


class PassAsKeywords:
    """A hook that spreads a mapping, less its labels, over a ``forward``'s arguments."""

    def __init__(self, batches: BatchFormat) -> None:
        self.keys: tuple[Any, ...] = tuple(batches)

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return (), BatchFormat(*self.keys).without_labels(args[0]) | kwargs
        return args, kwargs


def accept_mappings(copy: nn.Module, batches: BatchFormat, x: Inputs | None) -> None:
    """Let a private copy take mappings like ``x`` as keywords, as a Hugging Face model wants them.

    That is done only if its ``forward`` takes some of the entries by name, and fails on the
    mapping whole.
    """
    while type(copy).forward is nn.Sequential.forward and (first := [*copy.children()][:1]):
        copy = first[0]
    if not isinstance(x, Mapping):
        return
    named = signature(copy.forward).parameters
    if {*named} & {*batches.without_labels(x)} or [*named] == ["args", "kwargs"]:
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
