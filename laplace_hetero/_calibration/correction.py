"""The step from a trained network to the optimum of its linearization, by ridge regression.

The training residuals are regressed on the mean's Jacobian, with weights, within the span of a
sample of the Jacobian's rows. Ridge penalties over twelve decades are averaged by how well they
predict the validation rows. The step either refits the mean or estimates the mean's error.

In shapes, ``L`` counts the penalties.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import cholesky
from .._math.ridge import RidgePath
from .._math.subsample import subsample
from .folds import SHARPNESS
from .scale import typical_square

# The most entries (rows times features) of the design matrix that are built at a time.
_MOST_ELEMENTS = 2**24
# The ridges that are tried, as powers of ten of the largest eigenvalue.
_RIDGES = torch.arange(-11, 1.1, 0.5, dtype=torch.float64, device="cpu")


class Correction(NamedTuple):
    """A ridge-regression ``step`` ``(P,)`` in the weights, and the ``residuals`` ``(N, K)`` left.

    The step moves the linearized network towards its optimum. A training label has its
    leave-one-out residual ``r / (1 - h)``, for the leverage ``h``. Held-out labels only weigh the
    candidate ridge penalties and never enter the regression, since they may share their noise with
    each other.
    """

    step: Tensor
    residuals: Tensor


def _coordinates(
    jacobian: Jacobian, size: int
) -> tuple[Callable[[Jacobian], Tensor], Callable[[Tensor], Tensor]]:
    """Return maps from Jacobians to orthonormal coordinates, and from coordinates to weights.

    The coordinates span at most about ``size`` dimensions: all the weights if there are so few, and
    otherwise the Jacobian's rows (the gradients) at a subsample of the data.
    """
    positions, _, targets = jacobian.shape
    device = jacobian.blocks[0].grads.device
    if jacobian.width * jacobian.groups <= min(size, positions * targets):
        return (lambda chunk: chunk.expanded().dense()), (lambda coordinates: coordinates)

    some = subsample(torch.arange(positions, device=device), size // targets)
    anchors = jacobian.take(some).double()
    gram = anchors.gram(anchors).flatten(0, 2)
    factor = cholesky(gram + 1e-10 * gram.diagonal().diag())

    def to_weights(coordinates: Tensor) -> Tensor:
        mixing = torch.linalg.solve_triangular(factor.T, coordinates[:, None], upper=True)
        return anchors.combinations(mixing.unflatten(0, anchors.shape)).squeeze(1)

    def from_vectors(chunk: Jacobian) -> Tensor:
        products = chunk.gram(anchors).flatten(0, 2)
        return torch.linalg.solve_triangular(factor.T, products, upper=True, left=False)

    return from_vectors, to_weights


def correct_mean(
    jacobian: Jacobian,
    residuals: Tensor,
    precision: Tensor,
    weight: Tensor,
    held_out: Tensor,
    size: int,
) -> Correction:
    """Regress the training residuals on the mean's Jacobian, and let held-out rows pick the ridge.

    Parameters
    ----------
    jacobian : Jacobian
        The Jacobian of the predicted mean in the weights, with one gradient for each label.
    residuals, precision, weight : Tensor
        Each label's residual, the inverse variance of its noise, and its weight, ``(N, K)`` in
        float64.
    held_out : Tensor
        ``(N,)``, true for the rows that the network was not trained on.
    size : int
        The most dimensions of the subspace in which the step lies.
    """
    from_vectors, to_weights = _coordinates(jacobian.take(~held_out), size)

    def features(positions: Tensor) -> Tensor:
        chunks = jacobian.take(positions).chunks(size)
        return torch.cat([from_vectors(c.double()).reshape(c.shape.numel(), -1) for c in chunks])

    def flat(values: Tensor, positions: Tensor) -> Tensor:
        return values[positions].reshape(-1, 1)

    block_size = max(1, _MOST_ELEMENTS // (size * residuals.shape[1]))
    blocks = torch.arange(len(residuals), device=residuals.device).split(block_size)
    first_features = features(blocks[0])

    def block_features(number: int) -> Tensor:
        """Return a block's design matrix. The first, often the only one, serves both passes."""
        return features(blocks[number]) if number else first_features

    # The first pass sums the normal equations of the training rows.
    root = (weight * precision).sqrt() * ~held_out.unsqueeze(1)
    information = first_features.new_zeros(first_features.shape[1], first_features.shape[1])
    gradient = torch.zeros_like(first_features[0])
    for number, positions in enumerate(blocks):
        scaled = block_features(number) * flat(root, positions)
        information.addmm_(scaled.T, scaled)
        gradient.addmv_(scaled.T, flat(root * residuals, positions).squeeze(1))
    values, vectors = torch.linalg.eigh(information)
    path = RidgePath(values, values[-1].clamp(min=1e-300) * 10 ** _RIDGES.to(values.device))
    steps = path.steps(gradient @ vectors)

    # The second pass finds the leave-one-out residuals under each penalty.
    left_out = []
    for number, positions in enumerate(blocks):
        rotated = block_features(number) @ vectors
        leverages = path.leverages(rotated, flat(root, positions).square())
        left_out.append(path.left_out(flat(residuals, positions) - rotated @ steps, leverages))
    candidates = torch.cat(left_out).unflatten(0, residuals.shape)

    shares = _ridge_shares(candidates, residuals, precision, weight, held_out)
    return Correction(to_weights(vectors @ (steps @ shares)), candidates @ shares)


def _ridge_shares(
    candidates: Tensor, residuals: Tensor, precision: Tensor, weight: Tensor, held_out: Tensor
) -> Tensor:
    """Return averaging weights ``(L,)`` for the ridge penalties, from their held-out likelihood.

    ``candidates`` ``(N, K, L)`` has the residuals under each penalty. The likelihood is that of a
    Student-t with four degrees of freedom, whose scale comes from the uncorrected ``residuals``.
    """
    standardized = (residuals * precision.sqrt())[held_out]
    counts = weight[held_out]
    squares = precision[held_out, :, None] * candidates[held_out].square()
    relative = squares / (4 * typical_square(standardized, counts).nan_to_num(1.0).unsqueeze(1))
    scores = -2.5 * (counts.unsqueeze(-1) * relative.log1p()).sum((0, 1))
    return (SHARPNESS * scores).softmax(0)
