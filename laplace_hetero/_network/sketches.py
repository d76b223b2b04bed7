"""Gradients in many weights, folded into a few thousand numbers that keep their inner products."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .copies import differentiable_copy
from .inputs import Inputs
from .network import Network
from .windows import WindowedBackward

# The length of a sketch. A prime suits any layer's shape.
_SIZE = 4093
# With fewer positions in a row, finding a gradient's window takes longer than it saves.
_MANY_POSITIONS = 1024


def _root_mean_square(weight: Tensor) -> float:
    pieces = weight.detach().flatten().split(rows_per_chunk(1))
    total = sum(float(own.double().square().sum()) for own in pieces)
    return math.sqrt(total / max(1, weight.numel()))


def _fold(sketch: Tensor, grad: Tensor, start: int, signs: Tensor, scale: float) -> None:
    """Add a flat gradient to the sketch, where its entries have the numbers from ``start`` on.

    All the entries are laid out in rows as long as the sketch, and those are summed with ``signs``.
    """
    row, column = divmod(start, _SIZE)
    first = min(len(grad), _SIZE - column)
    sketch[column : column + first].addcmul_(grad[:first], signs[row], value=scale)
    if first == len(grad):
        return
    whole, last = divmod(len(grad) - first, _SIZE)
    rows = grad[first : len(grad) - last].view(whole, _SIZE)
    sketch.add_(signs[row + 1 : row + 1 + whole].to(rows) @ rows, alpha=scale)
    sketch[:last].addcmul_(grad[len(grad) - last :], signs[row + 1 + whole], value=scale)


def sketched_gradients(
    network: Network,
    names: list[str],
    last_layers: list[str],
    blend: Tensor,
    rows: Iterable[tuple[Inputs, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Return the gradients of a ``blend`` ``(K,)`` of the means, in the weights ``names``.

    Each of the ``rows`` is an input and the numbers of its positions. Also return the part of the
    blend that the last layers give. Each weight tensor is measured in its own root mean square, so
    that no unit matters. Both results are in float64.

    Each tensor's gradient is folded and freed as soon as the backward pass has made it.
    """
    module, leaves = differentiable_copy(network.module, names)
    count = math.ceil(sum(leaf.numel() for leaf in leaves) / _SIZE) + 1
    signs = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * signs - 1).to(network.device, network.dtype)
    sketch = signs.new_zeros(_SIZE)
    learned = signs.new_zeros(())

    def take(start: int, scale: float, is_last: bool, leaf: Tensor) -> None:
        grad = leaf.grad
        leaf.grad = None
        assert grad is not None
        _fold(sketch, grad.flatten(), start, signs, scale)
        if is_last:
            learned.add_((grad.to(learned.dtype) * leaf).sum())

    start = 0
    for name, leaf in zip(names, leaves):
        is_last = name.removesuffix("weight").rstrip(".") in last_layers
        hook = partial(take, start, _root_mean_square(leaf), is_last)
        leaf.register_post_accumulate_grad_hook(hook)
        start += leaf.numel()

    results, size = [], blend.norm()  # The range of float16 needs a blend of size 1.
    for x, positions in rows:
        with torch.enable_grad():
            mean = network.layout.mean(network.run(module, x))
            values = (mean.flatten(0, -2)[positions] * (blend / size)).sum(1).unbind()
        has_many_positions = mean.shape[1:-1].numel() >= _MANY_POSITIONS
        for value in values:
            with WindowedBackward() if has_many_positions else nullcontext():
                value.backward(retain_graph=True, inputs=leaves)
            results.append(torch.cat([sketch, learned[None]]))
            sketch.zero_()
            learned.zero_()
    found = size * torch.stack(results).double()
    if not found.isfinite().all():
        raise RuntimeError("some are NaN or inf")
    return found[:, :-1], found[:, -1]
