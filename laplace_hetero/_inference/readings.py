"""Whether a model's outputs are natural parameters, or a mean and a negative log-variance."""

import torch
from torch import Tensor

_LEAST_VALUES = 30
# In nats for each value. Natural parameters early in training lose up to 0.3 to the other reading.
_CLEAR_GAIN = 0.5


def reading_sums(mean: Tensor, precision: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    """Return weighted sums ``(9, K)`` that compare the two readings of outputs ``(N, K)``."""
    mean, precision, y = mean.detach().double(), precision.detach().double(), y.double()
    raw, log_variance = mean * precision, (-precision / 2).clamp(min=-60)
    z_square = (y - raw).square() * (-log_variance).exp()
    natural_loss = precision * (y - mean).square() - precision.log()
    # A few rows that the other reading is too sure of must not hide that it is the right one.
    gain = (natural_loss - z_square - log_variance).clamp(min=-10) / 2
    moments = [torch.ones_like(y), y, raw, y * y, raw * raw, y * raw]
    terms = torch.stack([*moments, z_square, gain, gain.square()])
    return (terms if weight is None else terms * weight).sum(1)


def check_reading(sums: Tensor) -> None:
    """Raise if the outputs predict the labels, and better as a mean and a log-variance.

    A small gain counts only if they look trained for that: rescaling them would gain far less.
    """
    count = sums[0]
    y, raw, y_square, raw_square, product, z_square, gain, gain_square = sums[1:] / count
    variance, error = y_square - y.square(), y_square - 2 * product + raw_square
    explained = (product - y * raw).square() / (raw_square - raw.square())
    gain_by_rescaling = ((error / (variance - explained)).log() + z_square - 1 - z_square.log()) / 2
    predicts = (count >= _LEAST_VALUES) & (error < 0.9 * variance)
    is_better = gain > 3 * (gain_square / count).sqrt()
    if (predicts & is_better & (gain > (10 * gain_by_rescaling).clamp(max=_CLEAR_GAIN))).any():
        raise ValueError(
            "The model's outputs fit the labels better as a mean and a log-variance than as "
            'natural parameters. Pass `nn.Sequential(model, ToNatural("log_variance"))`.'
        )
