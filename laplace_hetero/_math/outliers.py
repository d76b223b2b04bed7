"""Robust statistics, and the detection of *wild* labels: entry errors, not large real values."""

import torch
from torch import Tensor

from .linalg import nanmedian

# A wild label's error is more than this many spreads (typical errors).
_SPREADS = 100.0
# It is also more than this many times as large as any error that is not wild.
_GAP = 4.0
# The largest share of a target's labels that may be wild.
MOST_WILD = 0.05
# The most distinct values (*codes*, such as 9999) among a target's wild labels.
_MOST_CODES = 2
# The most distinct outlying values that a warning names, though they stay in the data.
NAMED_CODES = 10
# The median size of a standard normal error.
NORMAL_SPREAD = 0.6745


def _is_explained(rows: Tensor, inputs: Tensor) -> bool:
    """Return whether the masked ``rows`` cluster in some input, at a significance level of 1%.

    Outlying labels that do are taken to be real. The test asks how small a share of all the rows
    lies within the masked rows' range of an input, with a Bonferroni correction for the number of
    inputs.
    """
    low, high = inputs[rows].aminmax(dim=0)
    share = float(((low <= inputs) & (inputs <= high)).double().mean(0).min())
    count = int(rows.sum())
    return inputs.shape[1] * count * share ** (count - 1) < 0.01


def _wild_column(sizes: Tensor, y: Tensor, inputs: Tensor | None, most_codes: int) -> Tensor:
    """Return a mask of one target's labels that are plainly entry errors, such as a code of 9999.

    ``sizes`` are the absolute prediction errors, in units of a typical one. The masked labels take
    at most ``most_codes`` distinct values, lie far beyond all others, and do not cluster in
    ``inputs``.
    """
    wild = torch.zeros_like(sizes, dtype=torch.bool)
    others = sizes > 0
    codes: list[Tensor] = []
    max_wild = max(1, MOST_WILD * int(others.sum()))
    while len(codes) < most_codes and others.any():
        codes.append(others & (y == y[sizes.where(others, 0).argmax()]))
        others = others & ~codes[-1]
        far = (sizes > 0) & ~others
        rest = torch.cat([sizes[others], sizes.new_ones(1)]).sort().values
        # Heavy tails need a wider gap: the square of the largest other error over their 90% point.
        gap = (rest[-1] / rest[9 * len(rest) // 10]).square().clamp(min=_GAP)
        if far.sum() <= max_wild and sizes[far].min() > (gap * rest[-1]).clamp(min=_SPREADS):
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
    """Return a mask ``(N, K)`` of the labels that are plainly errors, such as a code of 9999.

    Such labels take at most ``most_codes`` distinct values, and do not cluster in any column of the
    ``inputs``. Their prediction ``errors`` are over a hundred times ``spread`` and far beyond all
    others. Errors of 0 are ignored. The ``spread`` is by default the median size of a target's
    errors.
    """
    sizes = errors.abs()
    unit: Tensor | float | None = spread
    if unit is None:
        unit = nanmedian(sizes.where(sizes > 0, torch.nan))
    sizes = (sizes / unit).nan_to_num()
    wild = torch.zeros_like(sizes, dtype=torch.bool)
    for target in (sizes > _SPREADS).any(0).nonzero().flatten().tolist():
        wild[:, target] = _wild_column(sizes[:, target], y[:, target], inputs, most_codes)
    return wild


def upper_quantile(values: Tensor, weight: Tensor, level: float) -> Tensor:
    """Return each column's quantile over the values of positive weight, or 0 if there are none.

    The quantile is unweighted, and is rounded up to the next value.
    """
    known = values.where(weight > 0, torch.nan)
    return known.nanquantile(level, 0, interpolation="higher").nan_to_num()


def capped_mean(squares: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted mean of each column of ``squares`` ``(N, K)``, winsorized from above.

    The cap is five times the 97% quantile, which about one in a million of a Gaussian's squares
    exceed.
    """
    cap = 5 * upper_quantile(squares, weight, 0.97)
    return (weight * squares.minimum(cap)).sum(0) / weight.sum(0).clamp(min=1e-300)
