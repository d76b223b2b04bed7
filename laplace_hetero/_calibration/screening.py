"""Values that say nothing of the others' noise: wild labels, and exact predictions."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.outliers import wild_errors
from .._warnings import DataWarning
from .folds import LEAST_ROWS
from .sample import Sample

# A value is flat if the weights move it by less than this share of what they do for others, as
# behind a closed ReLU. Flat values are set apart if their errors are this share of the others'.
_FLAT, _SMALL, _LEAST_FLAT = 1e-3, 0.1, 3
_EPS = torch.finfo(torch.float32).eps


class Exact(NamedTuple):
    """Values whose log-gain is under their target's ``threshold`` have its ``log_variance``.

    Each is ``(K,)``. The threshold is infinite for a target that is exact throughout.
    """

    threshold: Tensor
    log_variance: Tensor

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple((self.threshold == torch.inf).nonzero().flatten().tolist())


def _quantile(values: Tensor, among: Tensor, level: float) -> Tensor:
    return values.where(among, torch.nan)[:: 1 + len(values) // 20_000].nanquantile(level, 0)


def screen(rows: Sample, held_out: Tensor) -> tuple[Tensor, Tensor, Exact | None]:
    """Return which values ``(N, K)`` are wild, which are exact, and the rule for the latter."""
    known, errors = rows.weight > 0, rows.residuals
    gains = rows.covariates[:, -errors.shape[1] :].double()
    threshold = _quantile(gains, known, 0.98) + torch.tensor(_FLAT, device="cpu").log()
    flat = known & (gains < threshold)
    wild = wild_errors(errors * (errors.abs() > _EPS * rows.y.abs()))
    known = known & ~wild
    usual = _quantile(errors.abs(), known & ~flat, 0.5)
    apart = _quantile(errors.abs(), flat, 0.5) < _SMALL * usual
    threshold = threshold.where(apart & (flat.sum(0) >= _LEAST_FLAT), -torch.inf)
    constant = rows.y.where(known, -torch.inf).amax(0) == rows.y.where(known, torch.inf).amin(0)
    threshold[constant | ((errors.abs() <= 2 * _EPS * rows.y.abs()) | ~known).all(0)] = torch.inf
    exact = known & (gains < threshold)
    # Among exact values, an error that is merely large for the others is wild.
    wild |= wild_errors((errors * exact / usual).where(apart & threshold.isfinite(), 0), 0.5)
    exact &= ~wild
    _warn_of_few((known & ~exact & held_out.unsqueeze(1)).sum(0)[threshold.isfinite()])
    _warn_of_wild(rows, wild, held_out)
    if not exact.any():
        return wild, exact, None
    # The network may have been trained into its exact values, so held-out ones come first.
    judged = exact & (held_out.unsqueeze(1) | ((exact & held_out.unsqueeze(1)).sum(0) < LEAST_ROWS))
    weight = rows.weight * judged
    variance = (weight * errors.square()).sum(0) / weight.sum(0).clamp(min=1e-300)
    size = rows.y.where(known, 0).abs().amax(0)
    return wild, exact, Exact(threshold, (variance + (_EPS * size.where(size > 0, 1)) ** 2).log())


def _warn_of_few(counts: Tensor) -> None:
    if (counts < LEAST_ROWS).any():
        warnings.warn(
            "The network predicts most labels of `val_loader` exactly, and only "
            f"{int(counts.min())} are left to show the noise, so the error bars may be far off. "
            "Hold out more rows of the noisy kind.",
            DataWarning,
            stacklevel=3,
        )


def _warn_of_wild(rows: Sample, wild: Tensor, held_out: Tensor) -> None:
    for name, own in ("train_loader", ~held_out), ("val_loader", held_out):
        position, target = (wild & own.unsqueeze(1)).nonzero().unbind(1)
        if len(position):
            warn_of_wild_labels(f"`{name}`", rows.row[position], rows.y[position, target])


def warn_of_wild_labels(source: str, rows: Tensor, labels: Tensor) -> None:
    """Name the first few of the labels that are left out."""
    named = ", ".join(f"{y:g} in row {row}" for row, y in zip(rows[:5].tolist(), labels.tolist()))
    warnings.warn(
        f"{len(rows)} label(s) of {source} lie far beyond all other errors, and are left out: "
        f"{named}. Correct them, or give them weight 0. If they are real, the error bars do not "
        "cover their like.",
        DataWarning,
        stacklevel=3,
    )


def tame_values(z: Tensor, y: Tensor) -> Tensor:
    """Return which standardized errors of new rows ``(B, ..., K)`` are not wild; warn of others."""
    # The predictive itself vouches for errors of 3 standard deviations. Few rows get more slack.
    wild = wild_errors(z.flatten(0, -2), max(3.0, 24 / z.shape[:-1].numel())).view_as(z)
    if wild.any():
        warn_of_wild_labels("the new rows", wild.nonzero()[:, 0], y[wild])
    return ~wild
