"""Random sketches of gradients in all the weights, which roughly keep their inner products.

A gradient is cut into pieces of a few thousand entries, and those are summed with random signs.
That is a count sketch in which an entry's bucket is its index modulo the sketch's length.
"""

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

# The length of a sketch. It is prime, so that the buckets do not line up with a layer's shape.
_SIZE = 4093
# With fewer positions in a row, finding a gradient's window takes longer than it saves.
_MANY_POSITIONS = 1024


def _root_mean_square(weight: Tensor) -> float:
    pieces = weight.detach().flatten().split(rows_per_chunk(1))
    total = sum(float(piece.double().square().sum()) for piece in pieces)
    return math.sqrt(total / max(1, weight.numel()))


def _fold(sketch: Tensor, grad: Tensor, start: int, signs: Tensor, scale: float) -> None:
    """Add ``scale`` times one parameter's flat gradient to a count ``sketch``, in place.

    The concatenated gradient of all the parameters, in which ``grad`` begins at ``start``, is cut
    into pieces as long as the sketch. Each piece is added with its own random sign from ``signs``.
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
    """Return count sketches of the gradients of some predictions, in the weights ``names``.

    Each item of ``rows`` is an input and the flat indices of the outputs (rows, pixels or time
    steps) to differentiate. The prediction there is the sum of the targets' means, weighted by
    ``blend`` ``(K,)``. A weight tensor's gradient is scaled by that tensor's root mean square, so
    that its units do not matter. It is sketched and freed as soon as the backward pass has made it.

    Also return the part of each prediction that the weights of the ``last_layers`` give: their
    inner product with their gradient. Both results are in float64.
    """
    module, leaves = differentiable_copy(network.module, names)
    count = math.ceil(sum(leaf.numel() for leaf in leaves) / _SIZE) + 1
    signs = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    signs = (2 * signs - 1).to(network.device, network.dtype)
    sketch = signs.new_zeros(_SIZE)
    last_layer_part = signs.new_zeros(())

    def add_to_sketch(start: int, scale: float, is_last: bool, leaf: Tensor) -> None:
        grad = leaf.grad
        leaf.grad = None
        assert grad is not None
        _fold(sketch, grad.flatten(), start, signs, scale)
        if is_last:
            last_layer_part.add_((grad.to(last_layer_part.dtype) * leaf).sum())

    start = 0
    for name, leaf in zip(names, leaves):
        is_last = name.removesuffix("weight").rstrip(".") in last_layers
        hook = partial(add_to_sketch, start, _root_mean_square(leaf), is_last)
        leaf.register_post_accumulate_grad_hook(hook)
        start += leaf.numel()

    results = []
    size = blend.norm()  # The narrow range of float16 needs a blend of norm 1.
    for x, positions in rows:
        with torch.enable_grad():
            mean = network.layout.mean(network.run(module, x))
            values = (mean.flatten(0, -2)[positions] * (blend / size)).sum(1).unbind()
        has_many_positions = mean.shape[1:-1].numel() >= _MANY_POSITIONS
        backward_mode = WindowedBackward if has_many_positions else nullcontext
        for value in values:
            with backward_mode():
                value.backward(retain_graph=True, inputs=leaves)
            results.append(torch.cat([sketch, last_layer_part[None]]))
            sketch.zero_()
            last_layer_part.zero_()

    found = size * torch.stack(results).double()
    if not found.isfinite().all():
        raise RuntimeError("some are NaN or inf")
    return found[:, :-1], found[:, -1]
