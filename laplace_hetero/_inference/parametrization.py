"""Detects a model that outputs a mean and a log-variance where natural parameters are expected.

A negative log-variance is also a valid second natural parameter, so the outputs alone do not show
this mistake. The two readings of the outputs are therefore compared by how well they fit the
labels.
"""

import torch
from torch import Tensor

# A target with fewer labels than this is not tested.
_LEAST_VALUES = 30
# The gain in log-likelihood, in nats per label, that clearly favours the log-variance reading. True
# natural parameters lose up to 0.3 to that reading early in training.
_CLEAR_GAIN = 0.5


def parametrization_sums(
    mean: Tensor, precision: Tensor, y: Tensor, weight: Tensor | None
) -> Tensor:
    """Return weighted sums ``(10, K)`` that show which of two readings of the outputs fits ``y``.

    A target's two outputs are read either as natural parameters, which gives ``mean`` and
    ``precision`` ``(N, K)``, or as a mean and a log-variance. The sums over the rows are of: 1; the
    five first and second moments of ``y`` and the first output; the squared error under the first
    reading; the squared standardized error under the second; and the second's gain in
    log-likelihood, with its square.
    """
    mean = mean.detach().double()
    precision = precision.detach().double()
    y = y.double()
    raw = mean * precision
    log_variance = (-precision / 2).clamp(min=-60)

    natural_error = (y - mean).square()
    z_square = (y - raw).square() * (-log_variance).exp()
    natural_loss = precision * natural_error - precision.log()
    # The clamp keeps a few overconfident rows from hiding that the log-variance reading is right.
    gain = (natural_loss - z_square - log_variance).clamp(min=-10) / 2

    moments = [y, raw, y * y, raw * raw, y * raw]
    terms = torch.stack([torch.ones_like(y), *moments, natural_error, z_square, gain, gain**2])
    if weight is not None:
        terms = terms * weight
    return terms.sum(1)


def check_parametrization(sums: Tensor) -> None:
    """Raise if supposed natural parameters fit significantly better as a mean and a log-variance.

    ``sums`` has each target's statistics of the training labels under both readings of the model's
    two outputs, and one target suffices. The first output must also predict the labels. And either
    the squared error and the likelihood are both far better as a mean and a log-variance, or the
    outputs look trained as such, in that rescaling them would gain next to nothing.
    """
    count = sums[0]
    averages = sums[1:] / sums[0]
    y, raw, y_square, raw_square, product = averages[:5]
    natural_error, z_square, gain, gain_square = averages[5:]
    variance = y_square - y.square()
    error = y_square - 2 * product + raw_square
    explained = (product - y * raw).square() / (raw_square - raw.square())
    gain_by_rescaling = ((error / (variance - explained)).log() + z_square - 1 - z_square.log()) / 2

    predicts = (count >= _LEAST_VALUES) & (error < 0.9 * variance)
    is_better = gain > 3 * (gain_square / count).sqrt()
    is_far_better = (gain > _CLEAR_GAIN) & (natural_error > 2 * error)
    looks_trained = gain > 30 * gain_by_rescaling
    if (predicts & is_better & (is_far_better | looks_trained)).any():
        raise ValueError(
            "The model's outputs fit the labels better as a mean and a log-variance than as "
            'natural parameters. Pass `nn.Sequential(model, ToNatural("log_variance"))`.'
        )
