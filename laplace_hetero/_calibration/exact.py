"""Values that a target takes exactly, such as no sales on closed days, and their probabilities.

Labels may pile up on a fixed value (a zero, a detection limit, a bound), or equal the network's
output, as behind a closed ReLU. Each such *outcome* gets a probability that depends on the
network's features, and the errors' Gaussian mixture is fitted to the other labels as if the
outcomes were not there.

An exact value has at least eight labels and 1% of the labels. Unless it is a bound, it also has
four times as many as all the values close to it. A constant target always counts. A target can have
up to four exact values; other counts and rounded labels stay continuous.

Five small networks, one for each cross-validation fold, learn the logits by cross-entropy. A factor
on the logits is then fitted on the held-out rows. The code calls the outcomes' probabilities
*chances*, as stored fits do.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fold_networks import Examples, train, untrained
from .folds import FOLDS
from .regressor import Regressor
from .scale import Errors

# An exact value has at least this many labels.
LEAST_EXACT_LABELS = 8
# It has this many times as many labels as all the values close to it, which excludes round prices.
_PEAK_RATIO = 4
# The most exact values of one target.
_MOST_VALUES = 4


def _piles_up(count: Tensor, beside: Tensor, total: Tensor) -> Tensor:
    """Return whether a value with ``count`` of the ``total`` labels deserves a point mass.

    ``beside`` is the number of labels on the values close to it.
    """
    is_common = count >= (total / 100).clamp(min=LEAST_EXACT_LABELS)
    return is_common & (count >= _PEAK_RATIO * beside) | (count == total)


def _peaks(column: Tensor, ends: Tensor) -> Tensor:
    """Return the values on which one target's labels pile up, the most frequent first.

    ``ends`` holds the bounds of the target's support, if it has any.
    """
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
    """Return the values ``(A, K)`` at which labels ``(N, K)`` pile up, padded with NaN.

    ``A`` is the most such values that any target has. Missing labels are NaN too. ``ends``
    ``(2, K)`` are the bounds of the targets' support.
    """
    if ends is None:
        ends = y[:0]
    peaks = [_peaks(column[~column.isnan()], bounds) for column, bounds in zip(y.T, ends.T)]
    most = max(map(len, peaks))
    return torch.stack([pad(found, (0, most - len(found)), value=math.nan) for found in peaks], 1)


def is_rounding(residuals: Tensor, y: Tensor, eps: float) -> Tensor:
    """Return which residuals are within floating-point error of 0: at most ``4 * eps * |y|``."""
    return residuals.abs() <= 4 * eps * y.abs()


def predicted_exactly(
    residuals: Tensor, y: Tensor, weight: Tensor, eps: float, coarse_eps: float
) -> Tensor:
    """Return which labels ``(N, K)`` equal the network's output, in targets where that is common.

    An output in half precision may meet a rounded label by accident, but then it as often misses
    the label by its relative spacing ``coarse_eps``. So the hits must outnumber such near misses.
    """
    known = weight > 0
    exact = known & is_rounding(residuals, y, eps)
    beside = known & ~exact & is_rounding(residuals, y, max(2 * eps, coarse_eps / 2))
    return exact & _piles_up(exact.sum(0), beside.sum(0), known.sum(0))


class ExactValueModel(Regressor):
    """Maps features to ``A`` exact values' probabilities and their variances, ``(..., K, 2 A)``.

    An exact value is one that many labels equal, such as 0. Its probability is the average over
    five small networks, one for each cross-validation fold, and its variance is their jackknife
    estimate. The networks share the ``bias`` of the logits, which the jackknife cannot see. So that
    bias's posterior variance, ``bias_variance``, is added by the delta method.
    """

    bias: Tensor
    bias_variance: Tensor

    def forward(self, covariates: Tensor) -> Tensor:
        logits = super().forward(covariates).unflatten(-1, (-1, FOLDS)) + self.bias
        probabilities = pad(logits, (0, 0, 1, 0)).softmax(-2)[..., 1:, :]
        mean = probabilities.mean(-1)
        variance = (FOLDS - 1) * (probabilities - mean.unsqueeze(-1)).square().mean(-1)
        variance = variance + self.bias_variance * (mean * (1 - mean)).square()
        return torch.cat([mean, variance], -1)


def _losses(labels: Tensor, variation: Tensor, bias: Tensor) -> Tensor:
    """Return each label's cross-entropy over ``A`` point masses and a continuous class.

    The masses' logits ``(A, ...)`` are the input-dependent ``variation`` plus the constant
    ``bias``, and the continuous class has the logit 0. ``labels`` ``(..., A)`` are one-hot, or all
    0 for that class.
    """
    logits = variation + bias
    chosen = (logits.movedim(0, -1) * labels).sum(-1)
    return torch.logaddexp(logits.logsumexp(0), torch.zeros_like(chosen)) - chosen


def _logit_factor(rows: Examples, logits: Tensor) -> Tensor:
    """Return the maximum-likelihood factor ``(K,)`` on the held-out logits: an inverse temperature.

    The logits say whether a label lies on a point mass, such as 0, and their training stops short
    of certainty. If the inputs decide that outcome, the largest factor fits best, and the
    probabilities become 0 and 1. So the factor is at most 1 plus the count of the labels on a mass
    or of the other labels, whichever are fewer.
    """
    hits = rows.labels.sum(-1)
    logits = logits.double()
    rarer = torch.minimum((rows.weight * hits).sum(0), (rows.weight * (1 - hits)).sum(0))
    factors = torch.arange(5, -1, -0.05, dtype=logits.dtype, device=logits.device).exp()
    zero = logits.new_zeros(())
    losses = [
        (rows.weight * _losses(rows.labels, factor * logits, zero)).sum(0) for factor in factors
    ]
    allowed = factors.unsqueeze(1) <= 1 + rarer
    return factors[torch.stack(losses).where(allowed, math.inf).argmin(0)].float()


def fit_probabilities(errors: Errors, outcomes: Tensor) -> ExactValueModel:
    """Learn the probability that a label equals each of ``A`` exact values, such as 0.

    ``outcomes`` ``(N, K, A)`` marks the value that each label equals, if any. ``errors`` gives the
    input features, the labels' weights and the cross-validation folds. Its residuals are not used.
    """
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
    factors = _logit_factor(held, logits)
    probabilities = pad(factors * logits, (0, 0, 0, 0, 1, 0)).softmax(0)[1:]
    information = (held.weight * probabilities * (1 - probabilities)).sum(1)

    shares = torch.eye(FOLDS, dtype=factors.dtype, device=factors.device)
    regressor = networks.regressor(projection, shares, factors.expand(len(bias), -1))
    # An outcome that a target does not have gets a probability of exactly 0.
    bias = (factors * networks.bias).masked_fill(counts == 0, -1e6)
    bias = bias.T.to(projection.center)
    variance = (1 / (1 + information)).T.to(projection.center)
    return ExactValueModel(**regressor.state(), bias=bias.unsqueeze(-1), bias_variance=variance)
