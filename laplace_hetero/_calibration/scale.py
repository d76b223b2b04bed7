"""A quick first model of the errors' scale, under a Student-t with five degrees of freedom.

This *rough scale* serves the steps that come before the errors' full Gaussian mixture: the
screening for wrong labels and the Laplace posteriors. It also helps to estimate how much of the
error is noise. The mixture's own fit starts in the same way.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._math.linalg import nanmedian
from .._math.memory import rows_per_chunk
from .._math.subsample import subsample
from .features import Covariates, Projection, fit_projection
from .fold_networks import Examples, FoldNetworks, train, untrained
from .folds import FOLDS
from .regressor import Regressor


class Errors(NamedTuple):
    """The residuals of a predicted mean at ``N`` data points, with features they may depend on.

    Attributes
    ----------
    residuals, weight : Tensor
        ``(N, K)`` in float64.
    fold, held_out : Tensor
        ``(N,)``: each point's cross-validation fold, and whether the mean was not trained on it.
    """

    covariates: Covariates
    residuals: Tensor
    weight: Tensor
    fold: Tensor
    held_out: Tensor

    @property
    def unit(self) -> Tensor:
        """Each target's typical absolute residual ``(K,)``, or 1 if it has no errors.

        That is the root of its median squared residual.
        """
        return typical_square(self.residuals, self.weight).nan_to_num(1.0).sqrt()

    def examples(self, labels: Tensor) -> tuple[Projection, Examples]:
        """Fit the features' PCA, and return it with training data for the small noise networks.

        The data are a subsample of the labelled points. ``labels`` ``(N, K, L)`` has the ``L``
        numbers that the networks' loss needs of each residual.
        """
        sizes = (self.residuals / self.unit).abs().log1p()
        signal = _average(sizes.T, self.weight.T)
        # Training rows have smaller residuals, and may differ in their features too.
        for side in self.held_out, ~self.held_out:
            signal[side] -= _average(signal[side], self.weight[side].any(1).double())
        projection = fit_projection(self.covariates, self.weight, signal)

        masks = (self.weight.any(1) & (self.held_out == is_held) for is_held in (False, True))
        rows = torch.cat([subsample(mask.nonzero().squeeze(1), 2**15) for mask in masks])
        values = self.covariates.values[rows]
        weight = self.weight[rows].float()
        labels = labels[rows].where(weight.unsqueeze(-1) > 0, 0).clamp(-1e12, 1e12).float()
        inputs = projection.components(values), projection.sizes(values)
        return projection, Examples(*inputs, labels, weight, self.fold[rows], self.held_out[rows])


def typical_square(residuals: Tensor, weight: Tensor) -> Tensor:
    """Return each target's median nonzero squared residual ``(K,)``, or NaN if all are 0."""
    squares = residuals.square().where((weight > 0) & (residuals != 0), torch.nan)
    return nanmedian(squares)


def _student_losses(labels: Tensor, variation: Tensor, bias: Tensor) -> Tensor:
    """Return negative log-likelihoods under a Student-t with five degrees of freedom.

    The noise's log standard deviation is the input-dependent ``variation`` plus the constant
    ``bias``. The last axis of ``labels`` holds ``log(residual**2 / 3)`` and the logarithm of the
    mean's variance, which is added to the noise variance.
    """
    log_variance = (2 * (variation[0] + bias[0])).logaddexp(labels[..., 1])
    return log_variance / 2 + 3 * softplus(labels[..., 0] - log_variance)


def _average(values: Tensor, weight: Tensor) -> Tensor:
    return (weight * values).sum(0) / weight.sum(0).clamp(min=1e-30)


def scale_networks(rows: Examples) -> FoldNetworks:
    """Return briefly trained networks, one per fold, for the noise's log standard deviation.

    They start from a ridge regression of the log absolute residuals on the log magnitudes of the
    user's network's output and gradient. The last axis of ``rows.labels`` must begin with the
    residual, and end with the mean's variance.
    """
    log_square = (rows.labels[..., 0].square() / 3 + 1e-12).log()
    log_known = (rows.labels[..., -1] + 1e-20).log()
    rows = rows._replace(labels=torch.stack([log_square, log_known], -1))

    some = rows.some(rows.weight.any(1), 2**15)
    logs = some.labels[..., 0] / 2
    held_out = some.held_out.unsqueeze(1)
    weights = some.weight * held_out, some.weight * ~held_out
    centred = logs - torch.where(held_out, _average(logs, weights[0]), _average(logs, weights[1]))
    weighted = (some.weight.unsqueeze(-1) * some.sizes).flatten(0, 1).T
    information = weighted @ some.sizes.flatten(0, 1)
    information.diagonal().add_(30)  # That is a prior standard deviation of 0.2 for each slope.
    slopes = torch.linalg.solve(information, weighted @ centred.flatten())

    # A third of the squared residual has a median of a ninth of the variance.
    unexplained = (logs - some.sizes @ slopes).exp()
    held_out_level = (9 * typical_square(unexplained, weights[0])).log() / 2
    training_level = (9 * typical_square(unexplained, weights[1])).log() / 2
    held_out_level = held_out_level.where(held_out_level.isfinite(), training_level).nan_to_num()
    # The mean's variance is taken off the held-out level, but at most half of that level.
    ratio = (some.labels[..., 1] / 2 - held_out_level - some.sizes @ slopes).exp()
    epistemic_share = typical_square(ratio, weights[0]).nan_to_num().clamp(max=0.5)
    level = held_out_level + (-epistemic_share).log1p() / 2

    start = untrained(some, level.unsqueeze(0))
    start.size_slopes[0] = slopes
    start.offset[0] = (training_level - level).nan_to_num()
    return train(start, rows, _student_losses, most_checks=3)


class Scale(NamedTuple):
    """Maps a network's features to its errors' rough standard deviations ``(N, K)``, in float64."""

    regressor: Regressor
    level: Tensor

    def __call__(self, covariates: Tensor) -> Tensor:
        pieces = covariates.split(rows_per_chunk(8 * covariates.shape[1]))
        variation = torch.cat([self.regressor(piece)[..., 0] for piece in pieces])
        return (self.level + variation).exp()


def fit_scale(errors: Errors) -> Scale:
    """Return a rough model of the held-out errors' standard deviation."""
    z = errors.residuals / errors.unit
    projection, rows = errors.examples(torch.stack([z, torch.zeros_like(z)], -1))
    networks = scale_networks(rows)
    shares = networks.bias.new_full((1, FOLDS), 1 / FOLDS)
    regressor = networks.regressor(projection, shares, torch.ones_like(networks.bias))
    return Scale(regressor, networks.bias[0] + errors.unit.log())
