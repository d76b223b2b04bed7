"""The ensemble's narrow members: small networks that are trained by marginal likelihood.

They use Student-t noise with 8 degrees of freedom. The first two networks are trained without the
first fold of the rows, the next two without the second, and so on. After predicting its fold, each
trains four more rounds on all the rows. Each has a Laplace posterior over all its weights, which is
full, or Kronecker-factored for large networks. In their average, those with a higher evidence count
more.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._calibration.mixture import rounding_variance
from .._calibration.pooling import MemberPrediction, pooled_alike, stacked
from .._host.base import HeteroLaplace
from .._host.likelihood import StudentTLikelihood
from .._training.evidence import choose_structure, continue_training, train_by_evidence
from .members import Networks, TrainedKind, member_prediction
from .network import Batches, TableNetwork
from .rows import PARTS, Rows
from .wide import FOLDS

# Networks are weighted by `softmax(_SHARPNESS * log evidence per target value)`. Exact Bayesian
# weights would pick a single one, and the approximate evidence is too rough for that.
_SHARPNESS = 5.0
# The batch size on each route of `train_by_evidence`.
_ROWS_PER_BATCH = {"full": 4096, "kron": 256}
_LIKELIHOOD = StudentTLikelihood(8.0)
# The rounds of training on all the rows, after the held-out prediction.
_LATER_ROUNDS = 4
# Beside other kinds, the networks see at most this many principal components of the features, and
# are tried only if `rows * (targets * weights)^2`, their cost, is at most `_MOST_WORK`.
_MOST_INPUTS = 36
_MOST_WORK = 1e10
# Without other kinds, networks with more weights than rows are calibrated on about this many rows.
_ROWS_TO_CALIBRATE = 120


class FoldNetwork(NamedTuple):
    """A network that was trained without one fold, with its prediction of that fold."""

    la: HeteroLaplace
    prediction: MemberPrediction
    seed: int


def _weights(members: Sequence[HeteroLaplace]) -> Tensor:
    """Return the networks' ensemble weights, a tempered softmax of log evidence per label."""
    fits = [la.fitted_model for la in members]
    evidence = torch.stack([fitted.log_evidence() / fitted.fit.totals.n_values for fitted in fits])
    return (_SHARPNESS * evidence).softmax(0)


def _projection(x: Tensor) -> Tensor | None:
    """Return the leading principal axes ``(D, _MOST_INPUTS)`` of the features.

    Return None if those hold at most half of the variance, or if there are too few rows to tell.
    """
    if len(x) <= 2 * _MOST_INPUTS:
        return None
    some = x[: 2**22 // x.shape[1] + 2 * _MOST_INPUTS].double()
    _, values, axes = torch.linalg.svd(some - some.mean(0), full_matrices=False)
    kept = values[:_MOST_INPUTS].norm()
    lost = values[_MOST_INPUTS:].norm()
    if kept > lost:
        return axes[:_MOST_INPUTS].T.clone()
    return None


class NarrowTrainer:
    """Trains the ensemble's narrow networks: each without one fold, then briefly on all the rows.

    Two networks leave out each fold. ``alone`` says that the ensemble has no wide networks and no
    linear model, so these networks see every feature and not only the leading principal components.

    Attributes
    ----------
    route : str
        The ``hessian_structure`` of all the networks, which the largest decides.
    suitable : bool
        Whether the networks are worth trying on this table.
    spare_folds : range
        Further folds for which networks are trained, so that enough rows are held out.
    projection : Tensor or None
        The principal axes onto which ``rows`` has been projected.
    """

    def __init__(
        self,
        rows: Rows,
        architectures: Sequence[Sequence[int]],
        structure: str,
        max_rounds: int,
        alone: bool,
    ) -> None:
        self.architectures = list(architectures)
        self.max_rounds = max_rounds

        # The noise can collapse onto a value only if the target has few levels, about twenty.
        floor = rounding_variance(rows.y, rows.y, rows.weight)
        floor = floor.where(12 * floor > 0.2**2, 0)
        self.least_noise = floor if floor.any() else None

        inputs = rows.x.shape[1]
        if not alone:
            inputs = min(inputs, _MOST_INPUTS)
        targets = rows.y.shape[1]
        size = max(
            sum((a + 1) * b for a, b in pairwise([inputs, *widths, 2 * targets]))
            for widths in self.architectures
        )
        self.route = choose_structure(structure, size)

        self.spare_folds = range(0)
        if alone and size > len(rows.x) >= _ROWS_TO_CALIBRATE:
            used = math.ceil(len(self.architectures) / 2)
            needed = math.ceil(_ROWS_TO_CALIBRATE / max(1, rows.span(0).stop))
            self.spare_folds = range(used, min(needed, FOLDS))

        affordable = len(rows.x) * (targets * size) ** 2 <= _MOST_WORK
        self.suitable = alone or affordable
        self.rows = rows
        self.projection = None
        if self.suitable and inputs < rows.x.shape[1]:
            self.projection = _projection(rows.x)
            self.suitable = self.projection is not None
        if self.projection is not None:
            self.rows = rows._replace(x=rows.x.double() @ self.projection)

    def _loader(self, rows: Rows, generator: torch.Generator) -> Batches:
        """Return a loader of the rows, shuffled only if training uses Adam (structure "kron")."""
        shuffling = generator if self.route == "kron" else None
        return Batches(rows.batch(), _ROWS_PER_BATCH[self.route], shuffling)

    def train(self, index: int, seed: int) -> FoldNetwork:
        """Train architecture number ``index`` on all but one fold, and predict that fold."""
        return self._train(self.architectures[index], index // 2 % PARTS, seed)

    def train_spare_fold(self, fold: int, seed: int) -> list[FoldNetwork]:
        """Train the first two architectures again without another fold, to hold out more rows."""
        pair = enumerate(self.architectures[:2])
        return [self._train(widths, fold, seed + i) for i, widths in pair]

    def _train(self, widths: Sequence[int], fold: int, seed: int) -> FoldNetwork:
        rows = self.rows
        generator = torch.Generator().manual_seed(seed)
        network = TableNetwork(rows.x.shape[1], widths, rows.y.shape[1], generator)
        network.least_noise = self.least_noise
        la = train_by_evidence(
            network,
            self._loader(rows.without(fold), generator),
            hessian_structure=self.route,
            max_rounds=self.max_rounds,
            likelihood=_LIKELIHOOD,
        )
        return FoldNetwork(la, member_prediction(la, rows.x[rows.span(fold)].double()), seed)

    def finish(self, network: FoldNetwork) -> HeteroLaplace:
        """Train a network for a few more rounds on all the rows, and return its Laplace object."""
        loader = self._loader(self.rows, torch.Generator().manual_seed(network.seed))
        continue_training(network.la, loader, min(self.max_rounds, _LATER_ROUNDS))
        return network.la

    def held_out(self, networks: Sequence[FoldNetwork]) -> list[MemberPrediction]:
        """Return one prediction for each fold, pooled over the networks that left it out."""
        by_fold = []
        for start in range(0, min(len(networks), 2 * PARTS), 2):
            pair = networks[start : start + 2]
            each = stacked([network.prediction for network in pair])
            weights = _weights([network.la for network in pair])
            by_fold.append(pooled_alike(each, weights))
        return by_fold

    def trained(
        self, members: list[HeteroLaplace], held_out: list[MemberPrediction]
    ) -> TrainedKind:
        """Bundle the trained networks and their out-of-fold predictions for the ensemble.

        Within this group, the networks are weighted by their evidence.
        """
        return TrainedKind(Networks(members, _weights(members), self.projection), held_out)
