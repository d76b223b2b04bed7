"""Whether a model's outputs are natural parameters, or a mean and a negative log-variance."""

import torch
from torch import Tensor

_LEAST_VALUES = 30
# In nats for each value. Natural parameters early in training lose up to 0.3 to the other reading.
_CLEAR_GAIN = 0.5


def reading_sums(mean: Tensor, precision: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    """Return weighted sums ``(10, K)`` that compare the two readings of outputs ``(N, K)``.

    They are the count; five moments of the labels and the ``raw`` first output; the squared error
    of the natural reading, and the standardized one of the other; and the other's gain in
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
    # A few rows that the other reading is too sure of must not hide that it is the right one.
    gain = (natural_loss - z_square - log_variance).clamp(min=-10) / 2
    moments = [y, raw, y * y, raw * raw, y * raw]
    terms = torch.stack([torch.ones_like(y), *moments, natural_error, z_square, gain, gain**2])
    return (terms if weight is None else terms * weight).sum(1)


def check_reading(sums: Tensor) -> None:
    """Raise if the outputs predict the labels, and better as a mean and a log-variance.

    Either the mean and the likelihood are both far better, or the outputs look trained for that
    reading: rescaling them would gain next to nothing.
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
