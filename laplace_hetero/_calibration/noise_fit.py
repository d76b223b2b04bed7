"""Fitting the distribution of the labels around a trained network, from sampled residuals."""

import torch
from torch import Tensor

from .._math.linalg import nanmedian
from .distillation import distilled
from .exact import exact_values, fit_probabilities
from .mixture import Epistemic, fit_mixture
from .noise_model import NoiseModel
from .sample import Sample


def fit_noise(
    sample: Sample, residuals: Tensor, epistemic: Epistemic, bounds: Tensor | None, refit: bool
) -> tuple[NoiseModel, Tensor]:
    """Return the noise model, and a calibration factor on each part of the mean's variance.

    Values that many labels equal exactly get their probabilities first. A Gaussian mixture is then
    fitted to the other labels' errors, and its networks are distilled into a small one. The
    ``residuals`` ``(N, K)`` are those of the mean that the predictor will have. The model counts
    all of its spread as noise, until ``NoiseModel.with_share`` makes a part of it epistemic.
    """
    y = sample.positions.y
    weight = sample.positions.weight
    keeps_mean = bounds is None and not refit
    known = weight > 0

    # A label may equal both the network's output and a fixed value. It counts as the output if the
    # mean is kept, and otherwise as the fixed value, since that outcome is then not moved.
    on_output = sample.is_exact & known
    values = exact_values(y.where(known & ~(on_output & keeps_mean), torch.nan), bounds)
    on_value = (y.unsqueeze(-1) == values.T) & ~(on_output & keeps_mean).unsqueeze(-1)
    on_output = on_output & ~on_value.any(-1)
    outcomes = torch.cat([on_output.unsqueeze(-1), on_value], -1) & known.unsqueeze(-1)
    chances = None
    if outcomes.any():
        chances = fit_probabilities(sample.errors._replace(weight=weight), outcomes)

    errors = sample.errors._replace(residuals=residuals, weight=weight * ~outcomes.any(-1))
    mixture, factors = fit_mixture(errors, epistemic, y)
    mixture = distilled(mixture, sample.positions.covariates)

    size = nanmedian(y.where(known & (y != 0), torch.nan).abs()).nan_to_num(1.0)
    least = (sample.eps * size).square().clamp(min=torch.finfo(sample.network.dtype).tiny)
    values = values.nan_to_num()
    if bounds is not None:
        values = values.clamp(*bounds)
    share = torch.ones_like(least)
    return NoiseModel(mixture, chances, values, bounds, least, share, keeps_mean), factors
