"""One pass over a loader: the loss and the curvature of every row that it yields."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._math.natural import mean_and_precision, targets_for
from .._math.structures import Curvature
from .batches import EMPTY_LOADER, Inputs
from .diagnosis import explain, input_sum
from .network import Network
from .tracer import Piece, Tracer


@dataclass
class Fit:
    """What a pass has summed. ``loss`` leaves out the constant, as the host's does."""

    network: Network
    curvature: Curvature
    n_targets: int
    loss: float = 0.0
    n_data: int = 0
    n_obs: int = 0

    def merge(self, other: "Fit") -> None:
        self.curvature.merge(other.curvature)
        self.loss += other.loss
        self.n_data += other.n_data
        self.n_obs += other.n_obs


def labelled_pieces(
    tracer: Tracer, x: Inputs, y: Tensor
) -> Iterator[tuple[Piece, Tensor, Tensor, Tensor]]:
    """Yield each piece of a batch with its means, precisions and targets, as ``(N, K)``."""
    y = y.to(tracer.network.device)
    for piece in tracer.pieces(x):
        eta = piece.output
        if piece.rows.start == 0 and len(y) != (rows := tracer.network.batches.rows(x)):
            raise ValueError(f"A batch has {rows} rows of inputs but {len(y)} of targets.")
        targets = targets_for(eta, y[piece.rows] if y.ndim else y)
        mean, precision = mean_and_precision(eta.reshape(-1, eta.shape[-1]))
        yield piece, mean, precision, targets.reshape(mean.shape)


def accumulate(
    batches: Iterable[tuple[int, Inputs, Tensor]],
    tracer: Tracer,
    rows: Callable[[Piece, Tensor, Tensor, Tensor], Any],
    empty: Callable[[Network, int], Curvature],
) -> tuple[Fit, float]:
    """Sum the batches into a new fit; also return their mean squared standardized residual.

    ``rows(piece, mean, precision, y)`` gives the Jacobian whose outer products are summed, and
    ``empty(network, groups)`` the curvature to sum them in. The device is read once per batch.
    """
    network, fit = tracer.network, None
    squares: Any = 0.0
    for index, x, y in batches:
        twice_loss: Any = 0.0
        for piece, mean, precision, targets in labelled_pieces(tracer, x, y):
            jacobian = rows(piece, mean, precision, targets)
            if fit is None:
                fit = Fit(network, empty(network, jacobian.groups), mean.shape[1])
            fit.curvature.add(jacobian)
            fit.n_obs += len(mean)
            residuals = (precision * (targets - mean).square()).sum().double()
            squares = squares + residuals
            twice_loss = twice_loss + (residuals - precision.log().sum())
        assert fit is not None
        # Zero times the inputs' sum is NaN if that is not finite, and otherwise adds nothing.
        if not math.isfinite(value := float(twice_loss + 0 * input_sum(tracer, x))):
            explain(tracer, x, y, index)
            value = float(twice_loss)
        fit.loss += value / 2
        fit.n_data += network.batches.rows(x)
    if fit is None:
        raise ValueError(EMPTY_LOADER)
    if not math.isfinite(fit.loss + float(sum(part.sum() for part in fit.curvature.sums))):
        raise ValueError(
            f"The loss or the curvature overflowed {network.dtype}. Standardize inputs and "
            "targets, set `min_precision`, or use `model.double()`."
        )
    return fit, float(squares) / (fit.n_obs * fit.n_targets)
