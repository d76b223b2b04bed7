"""Telling a label that is plainly an error from a large but real one."""

import torch
from torch import Tensor

from .linalg import nanmedian

# A wild label lies this many spreads off, and at least this many times as far as any other.
_SPREADS = 100.0
_GAP = 4.0
# Of a target's labels, at most this share is wild, with at most this many different values.
MOST_WILD = 0.05
_MOST_CODES = 2
# Up to this many different far values are named, though they are kept.
NAMED_CODES = 10
# The median size of a standard normal error.
NORMAL_SPREAD = 0.6745


def _is_explained(rows: Tensor, inputs: Tensor) -> bool:
    """Return whether some input confines the rows more narrowly than chance would, at 1%."""
    low, high = inputs[rows].aminmax(dim=0)
    share = float(((low <= inputs) & (inputs <= high)).double().mean(0).min())
    count = int(rows.sum())
    return inputs.shape[1] * count * share ** (count - 1) < 0.01


def _wild_column(sizes: Tensor, y: Tensor, inputs: Tensor | None, most_codes: int) -> Tensor:
    """Return the wild labels of one target, whose errors have these sizes in spreads."""
    wild = torch.zeros_like(sizes, dtype=torch.bool)
    others = sizes > 0
    codes: list[Tensor] = []
    most = max(1, MOST_WILD * int(others.sum()))
    while len(codes) < most_codes and others.any():
        codes.append(others & (y == y[sizes.where(others, 0).argmax()]))
        others = others & ~codes[-1]
        far = (sizes > 0) & ~others
        rest = torch.cat([sizes[others], sizes.new_ones(1)]).sort().values
        # Heavy tails need a wider gap: the square of the largest other error over their 90% point.
        gap = (rest[-1] / rest[9 * len(rest) // 10]).square().clamp(min=_GAP)
        if far.sum() <= most and sizes[far].min() > (gap * rest[-1]).clamp(min=_SPREADS):
            wild = far
    for code in codes:
        if inputs is not None and inputs.shape[1] and _is_explained(code, inputs):
            wild = wild & ~code
    return wild


def wild_labels(
    errors: Tensor,
    y: Tensor,
    inputs: Tensor | None = None,
    spread: float | None = None,
    most_codes: int = _MOST_CODES,
) -> Tensor:
    """Return which labels ``(N, K)`` are plainly errors, such as a code of 9999.

    Such a label is lone or repeats one code, lies at least a hundred spreads off and far beyond
    all others, and is not explained by the ``inputs`` ``(N, F)``. An error of 0 does not count. The
    ``spread`` is by default the median size of a target's errors.
    """
    sizes = errors.abs()
    unit = nanmedian(sizes.where(sizes > 0, torch.nan)) if spread is None else spread
    sizes = (sizes / unit).nan_to_num()
    wild = torch.zeros_like(sizes, dtype=torch.bool)
    for target in (sizes > _SPREADS).any(0).nonzero().flatten().tolist():
        wild[:, target] = _wild_column(sizes[:, target], y[:, target], inputs, most_codes)
    return wild


def upper_quantile(values: Tensor, weight: Tensor, level: float) -> Tensor:
    """Return a quantile of each column's values that have a weight, or 0 if none has."""
    known = values.where(weight > 0, torch.nan)
    return known.nanquantile(level, 0, interpolation="higher").nan_to_num()


def capped_mean(squares: Tensor, weight: Tensor) -> Tensor:
    """Return the mean of each column of ``(N, K)``, which a few far rows do not decide.

    The cap is beyond all but one in a million of the squares of a Gaussian.
    """
    most = 5 * upper_quantile(squares, weight, 0.97)
    return (weight * squares.minimum(most)).sum(0) / weight.sum(0).clamp(min=1e-300)
