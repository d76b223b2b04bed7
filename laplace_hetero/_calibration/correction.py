"""How far the linearized network is from its own optimum: a ridge regression of its residuals."""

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

# The regression's features and rows are bounded by this many numbers.
_MOST_ELEMENTS = 2**24
# The ridges that are tried, as powers of ten of the largest eigenvalue.
_RIDGES = torch.arange(-11, 1.1, 0.5, dtype=torch.float64, device="cpu")


class Correction(NamedTuple):
    """A step ``(P,)`` in the weights, and the residuals ``(N, K)`` after it.

    Each residual is what it would be had the step been found without that target value. It
    rests on no held-out value at all, since those may share their noise with each other.
    """

    step: Tensor
    residuals: Tensor


def _coordinates(
    jacobian: Jacobian, size: int
) -> tuple[Callable[[Jacobian], Tensor], Callable[[Tensor], Tensor]]:
    """Return maps to and from orthonormal coordinates, in a subspace of about ``size`` weights.

    That is all the weights if they are so few, or else the span of some positions' vectors.
    """
    (positions, _, targets) = jacobian.shape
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
        Of the mean, with ``R = 1``.
    residuals, precision, weight : Tensor
        ``(N, K)`` in float64.
    held_out : Tensor
        ``(N,)``, true for the rows that the network was not trained on.
    size : int
        The most dimensions to move in.
    """
    from_vectors, to_weights = _coordinates(jacobian.take(~held_out), size)

    def features(positions: Tensor) -> Tensor:
        chunks = jacobian.take(positions).chunks(size)
        return torch.cat([from_vectors(c.double()).reshape(c.shape.numel(), -1) for c in chunks])

    def flat(values: Tensor, positions: Tensor) -> Tensor:
        return values[positions].reshape(-1, 1)

    step = max(1, _MOST_ELEMENTS // (size * residuals.shape[1]))
    blocks = torch.arange(len(residuals), device=residuals.device).split(step)
    kept = features(blocks[0])
    root = (weight * precision).sqrt() * ~held_out.unsqueeze(1)
    information = kept.new_zeros(kept.shape[1], kept.shape[1])
    gradient = torch.zeros_like(kept[0])
    for number, positions in enumerate(blocks):
        scaled = (features(positions) if number else kept) * flat(root, positions)
        information.addmm_(scaled.T, scaled)
        gradient.addmv_(scaled.T, flat(root * residuals, positions).squeeze(1))
    values, vectors = torch.linalg.eigh(information)
    path = RidgePath(values, values[-1].clamp(min=1e-300) * 10 ** _RIDGES.to(values.device))
    steps = path.steps(gradient @ vectors)
    left_out = []
    for number, positions in enumerate(blocks):
        rotated = (features(positions) if number else kept) @ vectors
        leverages = path.leverages(rotated, flat(root, positions).square())
        left_out.append(path.left_out(flat(residuals, positions) - rotated @ steps, leverages))
    candidates = torch.cat(left_out).unflatten(0, residuals.shape)

    standardized = (residuals * precision.sqrt())[held_out]
    counts = weight[held_out]
    squares = precision[held_out, :, None] * candidates[held_out].square()
    relative = squares / (4 * typical_square(standardized, counts).nan_to_num(1.0).unsqueeze(1))
    # The log-likelihood under a Student-t with 4 degrees of freedom.
    scores = -2.5 * (counts.unsqueeze(-1) * relative.log1p()).sum((0, 1))
    shares = (SHARPNESS * scores).softmax(0)
    return Correction(to_weights(vectors @ (steps @ shares)), candidates @ shares)
