"""The check that there are enough validation rows, and the assignment of rows to five folds."""

import warnings

import torch
from torch import Tensor

from .._warnings import DataWarning
from .positions import Positions, first_copies

FOLDS = 5
# The fewest validation labels of each target that a calibration accepts.
LEAST_ROWS = 20
# Held-out scores are noisy, so candidates are averaged, with `softmax(SHARPNESS * log-likelihood)`.
SHARPNESS = 0.5


def check_validation_rows(valid: Positions) -> None:
    """Refuse too few validation labels, counted plainly or as an effective sample size.

    Warn if there are enough labels but few distinct rows.
    """
    count = int((valid.weight > 0).sum(0).min())
    if count < LEAST_ROWS:
        raise ValueError(
            f"Calibration needs at least {LEAST_ROWS} validation rows with a label for "
            f"each target, but `val_loader` has {count}. Hold out more rows from training."
        )

    total = valid.weight.sum(0)
    effective = float(total.minimum(total.square() / valid.weight.square().sum(0)).min())
    if round(effective) < min(LEAST_ROWS, count / 2):
        raise ValueError(
            f"With their weights, the validation rows count as only {effective:.2g} rows. A weight "
            "counts repeats: scale the weights of both loaders to a mean of 1, and cap the largest."
        )

    distinct = len(valid.row[first_copies(valid)].unique())
    if distinct < LEAST_ROWS:
        warnings.warn(
            f"`val_loader` has only {distinct} distinct rows. Unless the data are discrete, or a "
            "row's positions have independent noise, that is too few. Hold out more rows.",
            DataWarning,
            stacklevel=4,
        )


def _nearest(rows: Tensor, anchors: Tensor, generator: torch.Generator) -> Tensor:
    """Return the index of each row's nearest row in ``anchors``, with ties broken at random.

    The anchors are randomly drawn rows, and the rows nearest to one share a cross-validation fold.
    A discrete input that many rows share is drawn as several anchors, and so reaches every fold.
    """
    distances = torch.cdist(rows.double(), anchors.double())
    jitter = torch.rand(distances.shape, generator=generator, dtype=torch.float64, device="cpu")
    return (distances + 1e-4 * jitter.to(distances.device)).argmin(1)


def folds_of(values: Tensor, row: Tensor) -> Tensor:
    """Return the cross-validation fold ``(N,)`` of each data point, from its features ``values``.

    Points with the same ``row`` number, such as an image's pixels, stay together unless there are
    very few rows. Rows that are alike may share their noise, as near-copies and neighbours in time
    do. So each row goes with the nearest of some randomly drawn rows (the anchors), and the anchors
    are dealt out to the folds.
    """
    rows, owner = row.unique(return_inverse=True)
    if len(rows) < 2 * FOLDS:  # A few long sequences or large images are cut into stretches.
        return torch.arange(len(owner), device=owner.device) * FOLDS // len(owner)

    centres = values.new_zeros(len(rows), values.shape[1]).index_add_(0, owner, values)
    centres /= owner.bincount().unsqueeze(1)
    std, mean = torch.std_mean(centres, 0)
    z = ((centres - mean) / std).clamp(-3, 3).where(std > 1e-4 * mean.abs(), 0)

    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(z), generator=generator, device="cpu")
    # A rare kind of row must reach several folds, or no fold could show that it was learned.
    anchors = z[order[: min(max(8 * FOLDS, len(z) // 24), 400)]]
    cell = torch.cat([_nearest(part, anchors, generator) for part in z.split(4096)])

    # An anchor's rows form a cell. From the largest down, each goes to the fold with fewest rows.
    sizes = cell.bincount()
    loads = [0] * FOLDS
    fold = torch.zeros_like(sizes)
    for index in sizes.argsort(descending=True, stable=True).tolist():
        lightest = loads.index(min(loads))
        fold[index] = lightest
        loads[lightest] += int(sizes[index])
    return fold[cell][owner]
