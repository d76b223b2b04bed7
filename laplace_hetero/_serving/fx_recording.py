"""Recording a function, with the backward passes inside it, as an fx graph of plain operations."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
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

# The sizes of an axis at which the trace's guards, its assumptions about shapes, are tested.
_TRIAL_SIZES = (*range(2, 34), 63, 64, 65, 127, 128, 129, 1000, 4097)
# An upper bound on a size that is at least this large counts as no bound.
_UNBOUNDED = 2**24

# The least and the greatest size of an axis; None if there is no greatest.
Bounds = tuple[int, int | None]


class RecordedFunction(NamedTuple):
    """A function as an fx ``module``, with the ``bounds`` on each axis of each of its inputs.

    The module takes the weights and then the inputs, and follows the weights' dtype and device. It
    computes the function only for sizes within the bounds.
    """

    module: fx.GraphModule
    bounds: list[list[Bounds]]


class _WholeUpsampling(TorchFunctionMode):
    """A mode that keeps nearest and bilinear upsampling of images as one operation in a trace.

    Tracing would otherwise decompose them into indexing, pixel by pixel.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not interpolate or result.ndim != 4 or kwargs["antialias"]:
            return result
        factors: Any = None if kwargs["recompute_scale_factor"] else kwargs["scale_factor"]
        if not isinstance(factors, Sequence):
            factors = factors, factors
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
) -> RecordedFunction:
    """Record ``function(*weights, *inputs)``, with symbols for the sizes of the inputs."""
    shape_env = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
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

    example_sizes = {}
    for fake, value in zip(fake_inputs, inputs):
        for symbolic, size in zip(fake.shape, value.shape):
            symbol = _symbol(symbolic)
            if symbol is not None:
                example_sizes[symbol] = size
    bounds = partial(_bounds, shape_env, example_sizes)
    return RecordedFunction(
        fx.GraphModule(module, module.graph),
        [list(map(bounds, fake.shape, value.shape)) for fake, value in zip(fake_inputs, inputs)],
    )


def _bounds(
    shape_env: ShapeEnv, example_sizes: dict[Hashable, int], symbolic: int | torch.SymInt, size: int
) -> Bounds:
    """Return the least and the greatest size of one input axis for which an fx trace is valid.

    The traced example had ``size`` there. The trace's guards, its assumptions about shapes, are
    tested at trial sizes, with the other axes at their ``example_sizes``. A failure below ``size``
    raises the lower bound, and a failure above it fixes the axis at ``size``.
    """
    symbol = _symbol(symbolic)
    if symbol is None:
        return size, size
    known = shape_env.var_to_range[symbol]
    low = int(known.lower)
    high = None
    if known.upper < _UNBOUNDED:
        high = int(known.upper)

    guards = [shape_env.replace(guard.expr) for guard in shape_env.guards]
    for trial in _TRIAL_SIZES:
        if not low <= trial <= (high or trial):
            continue
        sizes = example_sizes | {symbol: trial}
        if not all(guard.xreplace(sizes) for guard in guards if symbol in guard.free_symbols):
            if trial > size:
                return size, size
            low = trial + 1
    if low <= 2:  # Tracing assumes of every symbolic size that it is at least 2.
        low = 0
    return low, high


def _symbol(size: int | torch.SymInt) -> Hashable | None:
    """Return the symbol that stands for a size, or None if the trace has fixed it."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
        return size.node.expr
    return None


@contextmanager
def _portable_kernels() -> Iterator[None]:
    """Turn off the kernels that tie a trace to a device or a batch size, as exporting does."""
    with ExitStack() as stack:
        for backend in torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn:
            stack.callback(backend.set_flags, *backend.set_flags(False))
        yield


def _follow_weights(graph: fx.Graph, weights: Sequence[Tensor]) -> None:
    """Make an fx graph take its dtypes and devices from its weights, so that ``.to()`` works.

    Tracing records them as constants, which are replaced here.
    """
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
