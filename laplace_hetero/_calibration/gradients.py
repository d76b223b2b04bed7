"""The tangent kernel of all the trained weights, at up to 900 data points.

A last layer sees little of a deep network's freedom. This kernel describes the whole linearized
network, at a cost that does not grow with the data. It takes up to 600 training and 300 validation
points, each a row, a pixel or a time step (``kept_rows.py`` has the exceptions). At each, the
gradient of one random linear combination of the targets is sketched (randomly projected). Each
weight tensor's prior variance is its own mean square, so that no unit matters.

``level.py`` uses the kernel to scale the posterior's variance, and ``noise_level.py`` to
tell the labels' noise from the mean's error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._network.sketches import sketched_gradients
from .positions import Positions, join
from .sample import Sample, Source


class GradientKernel(NamedTuple):
    """The Gram ``matrix`` ``(N, N)`` of a network's randomly projected weight gradients.

    The gradients are those of one random linear combination of the targets' means, at the ``N``
    data points ``positions``.

    Attributes
    ----------
    held_out : Tensor
        ``(N,)``, true for the validation rows, which come last.
    learned : Tensor
        ``(N,)``: the part of that combination which the last layers' weights contribute.
    """

    matrix: Tensor
    positions: Positions
    held_out: Tensor
    learned: Tensor


def gradient_kernel(source: Source, sample: Sample, mean_square: Tensor) -> GradientKernel | None:
    """Return the tangent kernel of the few rows whose inputs ``sample`` has kept.

    The gradients are those of one random linear combination of the targets, each in units of the
    root of its errors' ``mean_square`` ``(K,)``. A target without errors is left out. The result is
    None if no rows were kept, or no target has errors.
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
    inputs = ((row.x, row.index) for row in rows)
    try:
        sketches, learned = sketched_gradients(
            sample.network, choice.trained, choice.last_layers, blend, inputs
        )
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
