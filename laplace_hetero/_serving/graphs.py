"""Recording a function, with the backward passes inside it, as a graph of plain operations."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from .._math.natural import HALF_PRECISION

# The sizes at which the recorded branches are tested, and a bound that counts as none.
_TRIAL_SIZES = (*range(2, 34), 63, 64, 65, 127, 128, 129, 1000, 4097)
_UNBOUNDED = 2**24

Bounds = tuple[int, int | None]


class Graph(NamedTuple):
    """A recorded function, and for each axis of each input the sizes that it holds for.

    ``module`` takes the weights and then the inputs, and follows the weights' dtype and
    device.
    """

    module: fx.GraphModule
    bounds: list[list[Bounds]]


class _WholeUpsampling(TorchFunctionMode):
    """Keeps the usual upsampling of images as one operation. Tracing would index pixel by pixel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not interpolate or result.ndim != 4 or kwargs["antialias"]:
            return result
        factor = None if kwargs["recompute_scale_factor"] else kwargs["scale_factor"]
        factors = factor if isinstance(factor, Sequence) else (factor, factor)
        size = result.shape[2:]
        corners = bool(kwargs["align_corners"])
        with no_python_dispatcher():
            if kwargs["mode"] == "nearest":
                return torch.ops.aten.upsample_nearest2d.default(args[0], size, *factors)
            if kwargs["mode"] == "bilinear":
                return torch.ops.aten.upsample_bilinear2d.default(args[0], size, corners, *factors)
        return result


def record(
    function: Callable[..., tuple[Tensor, ...]], weights: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Graph:
    """Record ``function(*weights, *inputs)``, with symbols for the sizes of the inputs."""
    sizes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    fake_weights = [mode.from_tensor(weight.detach(), static_shapes=True) for weight in weights]
    fake_inputs = [
        mode.from_tensor(value.detach().contiguous().clone(), static_shapes=False)
        for value in inputs
    ]
    # Other runtimes lack torch's backward kernels, and autograd's `detach` would cut gradients.
    rules: dict[torch._ops.OpOverload, Callable[..., object]] = {
        op: rule for op, rule in core_aten_decompositions().items() if "backward" in str(op)
    }
    rules[torch.ops.aten.detach.default] = torch.ops.aten.alias.default

    def with_whole_upsampling(*tensors: Tensor) -> tuple[Tensor, ...]:
        with _WholeUpsampling():
            return function(*tensors)

    with _portable_kernels():
        module = make_fx(with_whole_upsampling, rules, "symbolic")(*fake_weights, *fake_inputs)
    _follow_weights(module.graph, weights)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        node.meta.clear()
    examples = {
        symbol: size
        for fake, value in zip(fake_inputs, inputs)
        for symbolic, size in zip(fake.shape, value.shape)
        if (symbol := _symbol(symbolic)) is not None
    }

    def bounds(symbolic: int | torch.SymInt, size: int) -> Bounds:
        if (symbol := _symbol(symbolic)) is None:
            return size, size
        known = sizes.var_to_range[symbol]
        low = int(known.lower)
        high = int(known.upper) if known.upper < _UNBOUNDED else None
        guards = [sizes.replace(guard.expr) for guard in sizes.guards]
        for trial in _TRIAL_SIZES:
            values = examples | {symbol: trial}
            if low <= trial <= (high or trial) and not all(
                guard.xreplace(values) for guard in guards if symbol in guard.free_symbols
            ):
                if trial > size:
                    return size, size
                low = trial + 1
        return (low if low > 2 else 0), high

    return Graph(
        fx.GraphModule(module, module.graph),
        [list(map(bounds, fake.shape, value.shape)) for fake, value in zip(fake_inputs, inputs)],
    )


def _symbol(size: int | torch.SymInt) -> Hashable | None:
    """Return the symbol that stands for a size, or None if the trace has fixed it."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


@contextmanager
def _portable_kernels() -> Iterator[None]:
    """Turn off the kernels that tie a trace to a device or a batch size, as exporting does."""
    with ExitStack() as stack:
        for backend in torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn:
            stack.callback(backend.set_flags, *backend.set_flags(False))
        yield


def _follow_weights(graph: fx.Graph, weights: Sequence[Tensor]) -> None:
    """Replace each recorded dtype and device by that of a weight, so that ``.to()`` works."""
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    followed = [(0, "device"), (0, "dtype")]
    half = [index for index, weight in enumerate(weights) if weight.dtype in HALF_PRECISION]
    followed += [(index, "dtype") for index in half[:1]]
    for index, name in followed:
        with graph.inserting_after(arguments[-1]):
            current = graph.call_function(getattr, (arguments[index], name))
        for node in graph.nodes:
            if node.kwargs.get(name) == getattr(weights[index], name):
                node.update_kwarg(name, current)
