"""Calibrating the ensemble: the distribution of its errors, and the part of it that is noise.

The errors get the same Gaussian mixture as those of a trained network in ``add_error_bars``. Its
covariates are the table's features and the members' outputs. The variance of the mean has two
parts, the Laplace variance and the members' disagreement, and each gets a fitted factor. The
mixture's constant shift is then fitted again with the training rows too (up to 20,000 more), since
the held-out labels have an offset by chance. The labels' noise is estimated as for a trained
network as well, from the members' gradient kernels.
"""

import torch
from torch import Tensor

from .._calibration.folds import folds_of
from .._calibration.kept_rows import COUNTS
from .._calibration.mixture import Epistemic, MixtureModel, fit_mixture, recentred
from .._calibration.pooling import MemberPrediction, joined
from .._calibration.scale import Errors
from .._math.label_noise import noise_share, share_weights
from .._math.split import split
from .members import Members
from .model import TableModel, covariates_of
from .rows import MOST_HELD_OUT, Rows


def _noise_share(
    members: Members, rows: Rows, errors: Errors, mixture: MixtureModel, variance: Tensor
) -> Tensor:
    """Return, for each target, the fraction of the mixture's aleatoric part that is label noise.

    ``variance`` ``(N, K)`` is the calibrated variance of the ensemble's mean.
    """
    # Use as many rows as `add_error_bars` keeps for its kernel, up to half of them held out.
    half = sum(COUNTS) // 2
    first = errors.held_out.nonzero().squeeze(1)[:half]
    last = torch.arange(len(first), len(rows.x)).flip(0)[:half]
    index = torch.cat([first, last])
    covariates = errors.covariates.values[index]
    residuals = errors.residuals[index]
    weight = rows.weight[index]
    is_held_out = errors.held_out[index]

    scale = (mixture.log_variance(covariates) / 2).exp()
    kernel = members.kernel(rows.x[index].double())
    share = noise_share(kernel, rows.y[index], residuals, weight, scale, is_held_out)

    moments = split(mixture.components(mixture(covariates), variance[index]), None, None)
    weight = share_weights(weight, scale, residuals) * is_held_out.unsqueeze(1)
    total = (weight * (moments.aleatoric + moments.epistemic)).sum(0)
    return share.of((weight * moments.aleatoric).sum(0) / total)


def with_errors(model: TableModel, held_out: MemberPrediction, rows: Rows) -> TableModel:
    """Return the model with its ``mixture``, ``factors`` and ``noise_share`` fitted.

    ``held_out`` is the pooled prediction of the first rows, by members that did not train on them.
    """
    members = model.members
    targets = model.targets
    count = len(held_out.location)
    rows = rows.take(slice(count + 4 * MOST_HELD_OUT))
    x = rows.x.double()
    index = torch.arange(len(rows.x))

    in_sample = joined([members.pooled_prediction(part) for part in x.split(MOST_HELD_OUT)])
    # The calibration is to hold for the final members, whose own noise may have another level.
    rise = (in_sample.log_noise[:count] - held_out.log_noise).mean(0)
    held_out = held_out._replace(log_noise=held_out.log_noise + rise)
    prediction = joined([held_out, in_sample.take(slice(count, None))])

    is_held_out = (index < count) | (count == 0)  # A tiny table is calibrated on its training rows.
    covariates = covariates_of(x, prediction)
    residuals = rows.y - prediction.location
    errors = Errors(covariates, residuals, rows.weight, folds_of(x, index), is_held_out)
    epistemic = Epistemic(prediction.parts * is_held_out.view(-1, 1, 1), is_free=True)
    mixture, factors = fit_mixture(errors, epistemic, rows.y, targets.warp.bend[targets.varies])

    # The held-out labels have an offset by chance. All the rows locate the errors more exactly.
    mixture = recentred(
        mixture,
        covariates_of(x, in_sample).values,
        rows.y - in_sample.location,
        in_sample.parts @ factors,
        rows.weight,
    )

    share = torch.ones_like(targets.signs)
    share[targets.varies] = _noise_share(members, rows, errors, mixture, epistemic.parts @ factors)
    return model._replace(mixture=mixture, factors=factors, noise_share=share)
