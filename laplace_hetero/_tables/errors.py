"""Calibrating the ensemble: the distribution of its errors, and the part of it that is noise.

The errors get a Gaussian mixture whose parameters depend on the table's features and the ensemble
members' outputs, as in ``add_error_bars``. The variance of the predicted mean has two parts, the
Laplace variance and the members' disagreement, and each gets a fitted factor. The mixture's
constant shift is then fitted again with the training rows too (up to 20,000 more), since the
held-out labels have an offset by chance. How much of the error is label noise is estimated with the
members' gradient (neural tangent) kernels.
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
    """Return, for each target, the fraction of the error mixture's own spread that is label noise.

    ``mixture`` is the Gaussian mixture fitted to the ensemble's errors. The rest of its spread
    counts as epistemic. ``variance`` ``(N, K)`` is the calibrated variance of the ensemble's mean.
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
    """Calibrate the ensemble on its errors, and return ``model`` with the results filled in.

    These are the errors' Gaussian ``mixture``, the ``factors`` on the two parts of the epistemic
    variance, and the ``noise_share`` of the mixture's spread that is label noise. ``held_out``
    predicts the leading ``rows``, each by the ensemble members that did not train on it.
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
