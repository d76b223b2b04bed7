"""Values that a target takes exactly, such as no sales on closed days, and their chances."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fold_networks import Examples, train, untrained
from .folds import FOLDS
from .regressor import Regressor
from .scale import Errors

# A value is exact if it has 1% of the rows, this many, and this many times as many as all values
# close to it. That leaves out round prices.
LEAST_PILE = 8
_PEAK_RATIO = 4
_MOST_VALUES = 4


def _piles_up(count: Tensor, beside: Tensor, total: Tensor) -> Tensor:
    is_common = count >= (total / 100).clamp(min=LEAST_PILE)
    return is_common & (count >= _PEAK_RATIO * beside) | (count == total)


def _peaks(column: Tensor, ends: Tensor) -> Tensor:
    values, counts = column.unique(return_counts=True)
    # Close values are those within a twentieth of the spread, or a rounded target's next steps.
    step = values.diff().median().nan_to_num()
    reach = torch.maximum((values - values.median()).abs().median() / 20, 1.5 * step)
    totals = pad(counts.cumsum(0), (1, 0))
    first = torch.searchsorted(values, values - reach)
    last = torch.searchsorted(values, values + reach, right=True)
    beside = totals[last] - totals[first] - counts
    # An end of the support need not stand out. Labels may have been rounded to float32.
    on_end = (values.float().unsqueeze(1) == ends.float()).any(1)
    found = _piles_up(counts, beside * ~on_end, counts.sum())
    return values[found][counts[found].argsort(descending=True, stable=True)[:_MOST_VALUES]]


def exact_values(y: Tensor, ends: Tensor | None = None) -> Tensor:
    """Return the values ``(A, K)`` at which labels ``(N, K)`` pile up. NaN stands for none.

    ``ends`` ``(2, K)`` are those of the support.
    """
    ends = y[:0] if ends is None else ends
    found = [_peaks(column[~column.isnan()], own) for column, own in zip(y.T, ends.T)]
    most = max(map(len, found))
    return torch.stack([pad(own, (0, most - len(own)), value=math.nan) for own in found], 1)


def is_rounding(residuals: Tensor, y: Tensor, eps: float) -> Tensor:
    """Return which residuals are no more than rounding errors of this relative size."""
    return residuals.abs() <= 4 * eps * y.abs()


def predicted_exactly(
    residuals: Tensor, y: Tensor, weight: Tensor, eps: float, coarse_eps: float
) -> Tensor:
    """Return which labels ``(N, K)`` are predicted exactly, for each target where those pile up.

    An output in half precision meets a rounded label by chance, and as often misses it by a
    spacing of ``coarse_eps``.
    """
    known = weight > 0
    exact = known & is_rounding(residuals, y, eps)
    beside = known & ~exact & is_rounding(residuals, y, max(2 * eps, coarse_eps / 2))
    return exact & _piles_up(exact.sum(0), beside.sum(0), known.sum(0))


class ChanceModel(Regressor):
    """Maps covariates to the chances of ``A`` outcomes and their variances, ``(..., K, 2 A)``.

    The chance is the average of the folds', and its variance is their jackknife estimate. The folds
    share the ``bias`` of the logits, so the effect of its own ``bias_variance`` is added.
    """

    bias: Tensor
    bias_variance: Tensor

    def forward(self, covariates: Tensor) -> Tensor:
        logits = super().forward(covariates).unflatten(-1, (-1, FOLDS)) + self.bias
        chances = pad(logits, (0, 0, 1, 0)).softmax(-2)[..., 1:, :]
        mean = chances.mean(-1)
        variance = (FOLDS - 1) * (chances - mean.unsqueeze(-1)).square().mean(-1)
        variance = variance + self.bias_variance * (mean * (1 - mean)).square()
        return torch.cat([mean, variance], -1)


def _losses(labels: Tensor, variation: Tensor, bias: Tensor) -> Tensor:
    """Return the cross-entropy, for labels ``(..., A)`` that are all 0 for any other value."""
    logits = variation + bias
    chosen = (logits.movedim(0, -1) * labels).sum(-1)
    return torch.logaddexp(logits.logsumexp(0), torch.zeros_like(chosen)) - chosen


def _sharpening(rows: Examples, logits: Tensor) -> Tensor:
    """Return the likeliest factor ``(K,)`` on the logits of held-out rows.

    Training stops short of certainty. If the inputs decide the outcome, the largest factor fits
    best, and the chances become 0 and 1. It is at most the number of rows of the rarer outcome.
    """
    hits = rows.labels.sum(-1)
    logits = logits.double()
    rarer = torch.minimum((rows.weight * hits).sum(0), (rows.weight * (1 - hits)).sum(0))
    factors = torch.arange(5, -1, -0.05, dtype=logits.dtype, device=logits.device).exp()
    zero = logits.new_zeros(())
    losses = [(rows.weight * _losses(rows.labels, own * logits, zero)).sum(0) for own in factors]
    allowed = factors.unsqueeze(1) <= 1 + rarer
    return factors[torch.stack(losses).where(allowed, math.inf).argmin(0)].float()


def fit_chances(errors: Errors, outcomes: Tensor) -> ChanceModel:
    """Learn the chances of ``outcomes`` ``(N, K, A)``, of which each value has at most one."""
    errors = errors._replace(residuals=outcomes.any(-1).double())
    projection, rows = errors.examples(outcomes.float())
    counts = (errors.weight.unsqueeze(-1) * outcomes).sum(0).T
    others = (errors.weight * ~outcomes.any(-1)).sum(0)
    # An outcome that no row has, or that all have, gets a logit that no training moves.
    bias = ((counts + 1e-100) / (others + 1e-50)).log()
    start = untrained(rows, bias)
    start.rates.mul_(2)  # A logit has further to go than a log scale.
    networks = train(start, rows, _losses)
    held = rows.some(rows.held_out, 2**13)
    logits = networks.unseen(held) + networks.bias[:, None]
    factors = _sharpening(held, logits)
    chances = pad(factors * logits, (0, 0, 0, 0, 1, 0)).softmax(0)[1:]
    information = (held.weight * chances * (1 - chances)).sum(1)
    shares = torch.eye(FOLDS, dtype=factors.dtype, device=factors.device)
    regressor = networks.regressor(projection, shares, factors.expand(len(bias), -1))
    # No rounding may leave a chance to an outcome that a target does not have.
    bias = (factors * networks.bias).masked_fill(counts == 0, -1e6)
    bias, variance = (part.T.to(projection.center) for part in (bias, 1 / (1 + information)))
    return ChanceModel(**regressor.state(), bias=bias.unsqueeze(-1), bias_variance=variance)
