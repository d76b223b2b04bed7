"""The backward pass of a convolution, within the window where its output's gradient is not zero.

The gradient of one pixel of an output reaches only that pixel's receptive field, which in a large
image is a small part of every layer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

_BACKWARD = torch.ops.aten.convolution_backward.default


def _window(grad: Tensor) -> list[slice]:
    """Return the bounding box of the nonzero entries of ``grad``, as slices.

    ``grad`` is ``(rows, channels, ...)``, and there is one slice for each spatial axis. If all the
    entries are zero, the box is one pixel.
    """
    reached = (grad.abs().sum((0, 1)) != 0).nonzero()
    if not len(reached):
        return [slice(0, 1)] * reached.shape[1]
    return [slice(int(indices.min()), int(indices.max()) + 1) for indices in reached.T]


def _in_window(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *options: Any,
) -> tuple[Tensor | None, ...]:
    """Return a convolution's gradients in its input, weight and bias, skipping zeros in ``grad``.

    Only the bounding box of the nonzero entries of the output gradient ``grad`` is backpropagated.
    The arguments and the results are those of ``aten.convolution_backward``.
    """
    window = _window(grad)
    receptive_field = []
    margins: list[int] = []
    for axis, span in enumerate(window):
        # One number may stand for all the axes.
        step, margin, gap = (sizes[axis % len(sizes)] for sizes in (stride, padding, dilation))
        reach = gap * (weight.shape[2 + axis] - 1) + 1
        receptive_field.append(slice(span.start * step, (span.stop - 1) * step + reach))
        margins = [margin, margin, *margins]

    padded = pad(x, margins)
    arguments = grad[:, :, *window], padded[:, :, *receptive_field], weight, bias_shape
    of_window, *of_weights = _BACKWARD(*arguments, stride, [0] * len(window), dilation, *options)
    if of_window is None:
        return None, *of_weights
    of_padded = torch.zeros_like(padded)
    of_padded[:, :, *receptive_field] = of_window
    return pad(of_padded, [-margin for margin in margins]), *of_weights


class WindowedBackward(TorchDispatchMode):
    """A mode that restricts a convolution's backward pass to where its output gradient is nonzero.

    The gradients are the same, and cost less if only a few pixels of a large image are
    differentiated.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _BACKWARD and not args[7]:  # That argument marks a transposed convolution.
            return _in_window(*args)
        return func(*args, **(kwargs or {}))
