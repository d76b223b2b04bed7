"""Recognizing a multilayer perceptron, and its steps as modules that know their own derivative.

A *chain* is a model in whose ``forward`` each operation takes the result of the one before, and
nothing else that depends on the input. Each is a linear layer, a common activation, dropout, batch
normalization, a reshape that keeps the rows, or a shift or a scaling by a constant. So a model with
a skip connection or layer normalization is no chain, nor is one that reads its input's size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._network.copies import replicate
from .._network.inputs import Inputs, tensors
from .._network.network import Network
from .._pickles import Stored


class _Elementwise(NamedTuple):
    """An elementwise function ``value``, and its derivative ``slope``.

    ``arguments`` names the function's positional arguments after the input. ``slope`` takes the
    input, the output, and the further arguments by name.
    """

    value: Callable[..., Tensor]
    slope: Callable[..., Tensor | float]
    arguments: tuple[str, ...] = ()


def _leaky_relu_slope(x: Tensor, y: Tensor, negative_slope: float = 0.01) -> Tensor:
    return torch.ones_like(x).where(x > 0, negative_slope)


def _gelu_slope(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)


def _softplus_slope(x: Tensor, y: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return (beta * x).sigmoid().masked_fill(beta * x > threshold, 1)


def _batch_norm_slope(
    x: Tensor, y: Tensor, running_var: Tensor, weight: Tensor | None, eps: float, **_: object
) -> Tensor:
    scale = 1 if weight is None else weight
    return (running_var + eps).rsqrt() * scale


_FUNCTIONS = {
    "relu": _Elementwise(torch.relu, lambda x, y: y.sign()),
    "leaky_relu": _Elementwise(functional.leaky_relu, _leaky_relu_slope, ("negative_slope",)),
    "elu": _Elementwise(functional.elu, lambda x, y, alpha: (y + alpha).masked_fill(x > 0, 1)),
    "gelu": _Elementwise(functional.gelu, _gelu_slope),
    "silu": _Elementwise(functional.silu, lambda x, y: y + x.sigmoid() * (1 - y)),
    "softplus": _Elementwise(functional.softplus, _softplus_slope, ("beta", "threshold")),
    "tanh": _Elementwise(torch.tanh, lambda x, y: 1 - y * y),
    "sigmoid": _Elementwise(torch.sigmoid, lambda x, y: y * (1 - y)),
    "exp": _Elementwise(torch.exp, lambda x, y: y),
    "add": _Elementwise(torch.add, lambda x, y, other: 1, ("other",)),
    "sub": _Elementwise(torch.sub, lambda x, y, other: 1, ("other",)),
    "mul": _Elementwise(torch.mul, lambda x, y, other: other, ("other",)),
    "div": _Elementwise(torch.div, lambda x, y, other: 1 / other, ("other",)),
    "batch_norm": _Elementwise(
        functional.batch_norm, _batch_norm_slope, ("running_mean", "running_var")
    ),
}
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
# The indices `[:, 0]` and `[..., 0]`, which only reshape a tensor that has one column.
_FIRST_COLUMN = ((slice(None), 0), (..., 0))
# Calls that read an attribute of a tensor, such as its dtype. Reading a size is not allowed, since
# the model might then branch on the number of rows.
_METADATA_QUERIES = ("dim", "__get__")


class LinearStep(Stored, nn.Module):
    """A linear layer of a multilayer perceptron, with its backward pass."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def backward(self, grads: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the gradients at the input ``x``, given those at the output ``y``."""
        return grads @ self.weight


class ElementwiseStep(Stored, nn.Module):
    """A step that applies the elementwise function ``name`` with constant ``arguments``."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.name = name
        self.settings = {}
        for key, value in arguments.items():
            if isinstance(value, Tensor):
                self.register_buffer(key, value)
            elif key != "inplace":
                self.settings[key] = value

    def forward(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self.name].value(x, **self.settings, **self._buffers)

    def backward(self, grads: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the gradients at the input ``x``, given those at the output ``y``."""
        return grads * _FUNCTIONS[self.name].slope(x, y, **self.settings, **self._buffers)


Step = LinearStep | ElementwiseStep


class _NoChainError(Exception):
    """Raised when the model makes a torch call that a plain multilayer perceptron would not."""


class _StepRecorder(TorchFunctionMode):
    """A mode that records an MLP's forward pass on ``x`` as linear and elementwise ``steps``.

    ``values`` holds the input and every result computed from it, in order. ``weights`` are the
    parameters under the posterior, which only linear layers may use. A call that does not fit such
    a plain sequence raises.
    """

    def __init__(self, x: Tensor, weights: list[Tensor]) -> None:
        super().__init__()
        self.values = [x]
        self.weights = weights
        self.steps: list[Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        latest = self.values[-1]
        version = latest._version
        result = func(*args, **kwargs)
        if name in _METADATA_QUERIES and not isinstance(result, Tensor | torch.Size):
            return result

        given = tensors([args, kwargs])
        if name != "linear" and _among(given, self.weights):
            raise _NoChainError
        varying = _among(given, self.values)
        if not varying:
            return result
        if len(varying) > 1 or varying[0] is not latest:
            raise _NoChainError
        if result is latest and result._version == version:  # Dropout returns its input.
            return result

        keeps_dtype = isinstance(result, Tensor) and result.dtype == latest.dtype
        if not keeps_dtype or result.shape[:1] != latest.shape[:1]:
            raise _NoChainError
        self._add(name.rstrip("_"), latest, args, kwargs)
        self.values.append(result)
        return result

    def _add(self, name: str, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record a call of the torch function ``name`` on ``x`` as the next operation of an MLP.

        A reshape is skipped, and a call that is neither linear nor elementwise raises.
        """
        if name in ("add", "mul") and args[-1] is x:
            args = args[::-1]
        first, *rest = args
        takes_column = name == "__getitem" and x.shape[1:] == (1,) and rest[0] in _FIRST_COLUMN
        if first is not x:
            raise _NoChainError
        if name in _RESHAPES or takes_column:
            return
        if name == "linear" and x.ndim == 2:
            self.steps.append(LinearStep(*rest, **kwargs))
        elif name in _FUNCTIONS and all(_is_per_feature(c, x) for c in tensors([rest, kwargs])):
            arguments = dict(zip(_FUNCTIONS[name].arguments, rest)) | kwargs
            self.steps.append(ElementwiseStep(name, arguments))
        else:
            raise _NoChainError


def _among(given: list[Tensor], known: list[Tensor]) -> list[Tensor]:
    """Return the ``given`` tensors that are also in ``known``, by identity."""
    return [tensor for tensor in given if any(tensor is other for other in known)]


def _is_per_feature(constant: Tensor, x: Tensor) -> bool:
    """Return whether a constant is a scalar, or has one value for each column of a matrix ``x``.

    A recorded MLP is replayed on flattened rows, where only such a constant broadcasts as it does
    on ``x``.
    """
    if constant.ndim == 0:
        return True
    return x.ndim == 2 and constant.shape in ((1,), (1, 1), x.shape[1:], (1, x.shape[1]))


def steps_of(network: Network, x: Inputs) -> list[Step] | None:
    """Return the operations of the model's pass over ``x``, or None unless it is a plain MLP.

    Each is a linear or elementwise module with an explicit backward pass. They work on flattened
    rows, and share their tensors with the model.
    """
    if not isinstance(x, Tensor):
        return None
    recorder = _StepRecorder(x.clone(), network.weights)
    try:
        with recorder:
            output = replicate(network.module)(recorder.values[0])
    except Exception:  # The model's own code meets made-up rows, and may raise anything.
        return None
    if output is not recorder.values[-1]:
        return None
    return recorder.steps
