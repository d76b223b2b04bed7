"""The kernel of some hundred positions' gradients in all the weights that training moved.

A last layer sees little of a deep network's freedom. This kernel describes the whole linearized
network, at a cost that does not grow with the data.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._network.sketches import sketched_gradients
from .positions import Positions, join
from .sample import Sample, Source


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


def gradient_kernel(source: Source, sample: Sample, mean_square: Tensor) -> GradientKernel | None:
    """Return the kernel of the kept rows, if there are any and the model has errors.

    Each target is measured in the root of its errors' ``mean_square`` ``(K,)``, unless that is 0.
    """
    has_errors = mean_square > 0
    generator = torch.Generator().manual_seed(0)
    if not (sample.kept and has_errors.any()):
        return None
    blend = torch.randn(len(has_errors), generator=generator, dtype=torch.float64, device="cpu")
    blend = (blend.sign() + blend).to(mean_square) * has_errors
    blend = (blend / blend.norm() / mean_square.sqrt()).where(has_errors, 0)
    choice = source.choices[0]
    sides = [kept.chosen() for kept in sample.kept]
    rows = [row for side in sides for row in side]
    arguments = choice.trained, choice.last_layers, blend, ((row.x, row.index) for row in rows)
    try:
        sketches, learned = sketched_gradients(sample.network, *arguments)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"The model has no gradient in some of its weights ({error}), and the split needs "
            "them. Set `requires_grad=False` on those layers, or pass `noise_variance` and "
            'subset_of_weights="last_layer".'
        ) from error
    positions = join([row.positions for row in rows])
    matrix = sketches @ sketches.T
    positions = positions._replace(covariates=positions.covariates[:, source.columns])
    count = sum(len(row.index) for row in sides[-1])
    held_out = torch.arange(len(matrix), device=matrix.device) >= len(matrix) - count
    return GradientKernel(matrix, positions, held_out, learned)
