"""The kernel of some hundred positions' gradients in all the weights that training moved.

A last layer sees little of a deep network's freedom. This kernel describes the whole linearized
network, at a cost that does not grow with the data.
"""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._network.copies import differentiable_copy
from .._warnings import CalibrationWarning
from .kept_rows import KeptRows
from .positions import Positions, join
from .sample import Sample, Source

# Gradients are folded, under random signs, into this many numbers. A prime suits any layer's shape.
_SKETCH = 4093


class GradientKernel(NamedTuple):
    """The kernel ``(N, N)`` of some ``positions``, for a random blend of the targets.

    Attributes
    ----------
    held_out : Tensor
        ``(N,)``, true for the validation rows, which come last.
    learned : Tensor
        ``(N,)``: the part of the blend's value that the last layers give.
    """

    matrix: Tensor
    positions: Positions
    held_out: Tensor
    learned: Tensor


def _gradients(
    kept: KeptRows, last_layers: list[str], blend: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each position's sketched gradient in the prior's units, and the last layers' part."""
    network, generator = kept.network, torch.Generator().manual_seed(0)
    layers = [name.removesuffix("weight").rstrip(".") for name in kept.names]
    last = [index for index, layer in enumerate(layers) if layer in last_layers]
    module, leaves = differentiable_copy(network.module, kept.names)
    # Each tensor's prior variance is its own mean square, so that no unit matters.
    scales = [leaf.detach().double().square().mean().sqrt().item() for leaf in leaves]
    size = sum(leaf.numel() for leaf in leaves)
    padding = leaves[0].new_zeros(-size % _SKETCH)
    signs = torch.randint(2, (math.ceil(size / _SKETCH),), generator=generator, device="cpu")
    signs = (2 * signs - 1).to(padding)
    for row in kept.chosen():
        with torch.enable_grad():
            mean = network.layout.mean(network.run(module, row.x))
            values = (mean.flatten(0, -2)[row.index] * blend).sum(1).unbind()
        for value in values:
            grads = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
            learned = sum(((grads[i] * leaves[i]).sum() for i in last), value.new_zeros(()))
            scaled = (grad.flatten() for grad in torch._foreach_mul(grads, scales))
            yield signs @ torch.cat([*scaled, padding]).view(-1, _SKETCH), learned


def gradient_kernel(source: Source, sample: Sample, mean_square: Tensor) -> GradientKernel | None:
    """Return the kernel of the kept rows, if they have gradients.

    Each target is measured in the root of its errors' ``mean_square`` ``(K,)``, unless that is 0.
    """
    has_errors, generator = mean_square > 0, torch.Generator().manual_seed(0)
    if not (sample.kept and has_errors.any()):
        return None
    blend = torch.randn(len(has_errors), generator=generator, dtype=torch.float64, device="cpu")
    blend = (blend.sign() + blend).to(mean_square) * has_errors
    blend = (blend / blend.norm() / mean_square.sqrt()).where(has_errors, 0)
    last_layers = source.choices[0].last_layers
    try:
        found = [pair for kept in sample.kept for pair in _gradients(kept, last_layers, blend)]
    except RuntimeError as error:
        warnings.warn(
            f"The model has no gradient in all its weights ({error}), so error that more data "
            "would remove may count as noise. Set `requires_grad=False` on the layers that have "
            'none, or pass `noise_variance` and subset_of_weights="last_layer".',
            CalibrationWarning,
            stacklevel=3,
        )
        return None
    sketches, learned = (torch.stack(parts).double() for parts in zip(*found))
    sides = [join([row.positions for row in kept.chosen()]) for kept in sample.kept]
    positions, matrix = join(sides), sketches @ sketches.T
    positions = positions._replace(covariates=positions.covariates[:, source.columns])
    held_out = torch.arange(len(matrix), device=matrix.device) >= len(matrix) - len(sides[-1].y)
    if not matrix.isfinite().all():
        return None
    return GradientKernel(matrix, positions, held_out, learned)
