"""The narrow members: small networks that are trained by evidence."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._calibration.mixture import rounding_variance
from .._calibration.pooling import Opinion, pooled_alike, stacked
from .._host.base import HeteroLaplace
from .._host.likelihood import StudentTLikelihood
from .._training.evidence import choose_structure, continue_training, train_by_evidence
from .members import Networks, Trained, opinion_of
from .network import Batches, TableNetwork
from .rows import PARTS, Rows
from .wide import FOLDS

# Networks are weighted by `softmax(_SHARPNESS * log evidence per target value)`. Exact Bayesian
# weights would pick a single one, and the approximate evidence is too rough for that.
_SHARPNESS = 5.0
_ROWS_PER_BATCH = {"full": 4096, "kron": 256}
_LIKELIHOOD = StudentTLikelihood(8.0)
_LATER_ROUNDS = 4
_MOST_INPUTS = 36
# Beside other members they are tried only up to this `rows * (targets * weights)^2`.
_MOST_WORK = 1e10
# Alone, networks with more weights than rows are calibrated on about this many rows.
_ROWS_TO_CALIBRATE = 120


class Draft(NamedTuple):
    """A network that has not seen its fold, with its opinion of that fold."""

    la: HeteroLaplace
    opinion: Opinion
    seed: int


def _weights(members: Sequence[HeteroLaplace]) -> Tensor:
    fits = [la.fitted_model for la in members]
    evidence = torch.stack([fitted.log_evidence() / fitted.fit.totals.n_values for fitted in fits])
    return (_SHARPNESS * evidence).softmax(0)


def _projection(x: Tensor) -> Tensor | None:
    """Return the leading principal axes, or None if they would lose most of a new row."""
    if len(x) <= 2 * _MOST_INPUTS:
        return None
    some = x[: 2**22 // x.shape[1] + 2 * _MOST_INPUTS].double()
    _, values, axes = torch.linalg.svd(some - some.mean(0), full_matrices=False)
    kept = values[:_MOST_INPUTS].norm()
    lost = values[_MOST_INPUTS:].norm()
    return axes[:_MOST_INPUTS].T.clone() if kept > lost else None


class NarrowTrainer:
    """Trains each network without a fold, two to a fold, and then briefly on all the rows.

    Attributes
    ----------
    suitable : bool
        Whether they are worth trying beside other members.
    spare_folds : range
        Further folds for which networks are trained, so that enough rows calibrate them.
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
        self.rows = rows
        inputs = rows.x.shape[1] if alone else min(rows.x.shape[1], _MOST_INPUTS)
        targets = rows.y.shape[1]
        size = max(
            sum((a + 1) * b for a, b in pairwise([inputs, *widths, 2 * targets]))
            for widths in self.architectures
        )
        self.route = choose_structure(structure, size)
        needed = math.ceil(_ROWS_TO_CALIBRATE / max(1, rows.span(0).stop))
        erratic = alone and size > len(rows.x) >= _ROWS_TO_CALIBRATE
        used = math.ceil(len(self.architectures) / 2)
        self.spare_folds = range(used, min(needed, FOLDS) if erratic else 0)
        affordable = len(rows.x) * (targets * size) ** 2 <= _MOST_WORK
        self.suitable = alone or affordable
        self.projection = None
        if self.suitable and inputs < rows.x.shape[1]:
            self.projection = _projection(rows.x)
            self.suitable = self.projection is not None
        if self.projection is not None:
            self.rows = rows._replace(x=rows.x.double() @ self.projection)

    def _loader(self, rows: Rows, generator: torch.Generator) -> Batches:
        shuffling = generator if self.route == "kron" else None
        return Batches(rows.batch(), _ROWS_PER_BATCH[self.route], shuffling)

    def draft(self, index: int, seed: int) -> Draft:
        return self._draft(self.architectures[index], index // 2 % PARTS, seed)

    def spare_drafts(self, fold: int, seed: int) -> list[Draft]:
        """Return networks like the first fold's, for another fold."""
        pair = enumerate(self.architectures[:2])
        return [self._draft(widths, fold, seed + i) for i, widths in pair]

    def _draft(self, widths: Sequence[int], fold: int, seed: int) -> Draft:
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
        return Draft(la, opinion_of(la, rows.x[rows.span(fold)].double()), seed)

    def finish(self, draft: Draft) -> HeteroLaplace:
        loader = self._loader(self.rows, torch.Generator().manual_seed(draft.seed))
        continue_training(draft.la, loader, min(self.max_rounds, _LATER_ROUNDS))
        return draft.la

    def held_out(self, drafts: Sequence[Draft]) -> list[Opinion]:
        """Return the opinion of each fold."""
        pairs = [drafts[start : start + 2] for start in range(0, min(len(drafts), 2 * PARTS), 2)]
        return [
            pooled_alike(stacked([d.opinion for d in pair]), _weights([d.la for d in pair]))
            for pair in pairs
        ]

    def trained(self, members: list[HeteroLaplace], held_out: list[Opinion]) -> Trained:
        return Trained(Networks(members, _weights(members), self.projection), held_out)
