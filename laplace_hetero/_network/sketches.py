"""Gradients in many weights, folded into a few thousand numbers that keep their inner products."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .copies import differentiable_copy
from .inputs import Inputs
from .network import Network

# The length of a sketch. A prime suits any layer's shape.
_SIZE = 4093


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
    """
    layers = [name.removesuffix("weight").rstrip(".") for name in names]
    last = [index for index, layer in enumerate(layers) if layer in last_layers]
    module, leaves = differentiable_copy(network.module, names)
    scales = [leaf.detach().double().square().mean().sqrt().item() for leaf in leaves]
    size, generator = sum(leaf.numel() for leaf in leaves), torch.Generator().manual_seed(0)
    padding = leaves[0].new_zeros(-size % _SIZE)
    signs = torch.randint(2, (math.ceil(size / _SIZE),), generator=generator, device="cpu")
    signs = (2 * signs - 1).to(padding)
    sketches, learned = [], []
    for x, positions in rows:
        with torch.enable_grad():
            mean = network.layout.mean(network.run(module, x))
            values = (mean.flatten(0, -2)[positions] * blend).sum(1).unbind()
        for value in values:
            grads = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
            learned.append(sum(((grads[i] * leaves[i]).sum() for i in last), value.new_zeros(())))
            scaled = (grad.flatten() for grad in torch._foreach_mul(grads, scales))
            sketches.append(signs @ torch.cat([*scaled, padding]).view(-1, _SIZE))
    gradients = torch.stack(sketches).double()
    if not gradients.isfinite().all():
        raise RuntimeError("some are NaN or inf")
    return gradients, torch.stack(learned).double()
