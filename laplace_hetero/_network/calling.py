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
    """Raise inside ``torch.export``, before its fake tensors can get into any cached state."""
    if torch._C._len_torch_dispatch_stack() and active_fake_mode() is not None:
        raise RuntimeError(
            "A Laplace object or `ErrorBars` checks the values of its inputs, so it cannot be "
            "traced. Export or compile the module that `freeze()` returns. If this is that module, "
            "no graph could be recorded for such inputs, so call it as it is."
        )


def standard_modes(device: torch.device, grad: bool = False) -> AbstractContextManager[object]:
    """Return a context without inference mode or autocast, and with gradients on if ``grad``."""
    if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(device.type):
        return _outside_special_modes(device, grad)
    if grad:
        return torch.enable_grad()
    return torch.no_grad()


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
    """Return a context in which attention uses torch's unfused kernel.

    The fused kernels have no second derivative.
    """
    # The choice of kernel is process-wide. The lock makes sure that it is always put back.
    with _ATTENTION_LOCK, sdpa_kernel(SDPBackend.MATH):
        yield


class DifferentiableGradients(TorchFunctionMode):
    """A mode that forces ``create_graph=True`` on a model's calls of ``torch.autograd.grad``.

    A model whose output is a gradient, such as a force from an energy, may set that flag only in
    training. Yet the Laplace approximation has to differentiate its output in the weights. ``used``
    says whether the model has made such a call.
    """

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self.used = True
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return func(*args, **(kwargs or {}))


def _requiring_grad(value: object) -> object:
    """Return a floating-point tensor as one that requires a gradient, and other values as given."""
    if isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad:
        return value.detach().requires_grad_()
    return value


def _arguments(module: nn.Module, x: Inputs) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the positional and the keyword arguments with which ``module`` is called on ``x``."""
    keywords: dict[str, object] = {}
    if isinstance(x, WithKeywords):
        x, keywords = x
    if is_record(x):
        named = named_arguments(module, x)
        if named is not None:
            return (), named | keywords
        x = map_inputs(lambda value: value, x)  # A shallow copy, since the model may write to it.
    return (x,), keywords


def call(
    module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None, layout: Layout = NATURAL
) -> object:
    """Return a module's raw output for ``x``, with the named ``weights`` replaced if given.

    For a subgraph from a neighbour sampler, the output is cut to the seed nodes, around which it
    was sampled. If ``layout`` says that the output is itself a gradient, the module runs with
    autograd on.
    """
    with ExitStack() as stack:
        if WAS_WIDENED in vars(module):
            stack.enter_context(NoHalfPrecision())
        if layout.is_gradient:
            stack.enter_context(torch.enable_grad())
            x = map_inputs(_requiring_grad, x)
            stack.enter_context(DifferentiableGradients())
        args, keywords = _arguments(module, x)
        if weights is None:
            return seeds_only(x, module(*args, **keywords))
        return seeds_only(x, functional_call(module, weights, args, keywords))


def run(
    module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None, layout: Layout = NATURAL
) -> Tensor:
    """Return a module's output for ``x`` as one tensor, with the targets on the last axis.

    ``weights`` replaces parameters by name. ``layout`` says how to read the raw output; by default
    it is taken for a Gaussian's natural parameters.
    """
    return layout.read(call(module, x, weights, layout))


class PassAsKeywords:
    """A forward pre-hook that passes a mapping's entries, less its labels, as keyword arguments."""

    def __init__(self, batches: BatchFormat) -> None:
        self.keys: tuple[Any, ...] = tuple(batches)

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return (), BatchFormat(*self.keys).without_labels(args[0]) | kwargs
        return args, kwargs


def accept_mappings(copy: nn.Module, batches: BatchFormat, x: Inputs | None) -> None:
    """Hook a ``copy`` of a model so that a mapping like ``x`` is unpacked into keyword arguments.

    Hugging Face models are called in that way. The hook is added only if ``forward`` takes some of
    the entries by name, and fails when it is given the mapping as one argument. In an
    ``nn.Sequential``, it goes on the first layer.
    """
    while type(copy).forward is nn.Sequential.forward:
        children = list(copy.children())
        if not children:
            break
        copy = children[0]
    if not isinstance(x, Mapping):
        return

    named = signature(copy.forward).parameters
    if not ({*named} & {*batches.without_labels(x)} or [*named] == ["args", "kwargs"]):
        return
    try:
        with torch.no_grad():
            replicate(copy).eval()(x)
    except Exception:  # The model's own code has met a mapping, and may raise anything.
        hooks = copy._forward_pre_hooks.values()
        if not any(isinstance(hook, PassAsKeywords) for hook in hooks):
            copy.register_forward_pre_hook(PassAsKeywords(batches), prepend=True, with_kwargs=True)
