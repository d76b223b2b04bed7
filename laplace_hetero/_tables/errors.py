"""Fitting the distribution of the members' errors, and telling how much of it is noise."""

import torch
from torch import Tensor

from .._calibration.folds import folds_of
from .._calibration.kept_rows import COUNTS
from .._calibration.mixture import Epistemic, MixtureModel, fit_mixture, recentred
from .._calibration.pooling import Opinion, joined
from .._calibration.scale import Errors
from .._math.label_noise import noise_share, share_weights
from .._math.split import split
from .members import Members
from .model import TableModel, covariates_of
from .rows import MOST_HELD_OUT, Rows


def _noise_share(
    members: Members, rows: Rows, errors: Errors, mixture: MixtureModel, variance: Tensor
) -> Tensor:
    """Return how much of the mixture's own spread is noise, for a mean of this ``variance``."""
    half = sum(COUNTS) // 2  # As many rows as behind a network, up to half of them held out.
    first = errors.held_out.nonzero().squeeze(1)[:half]
    index = torch.cat([first, torch.arange(len(first), len(rows.x)).flip(0)[:half]])
    covariates = errors.covariates.values[index]
    weight = rows.weight[index]
    scale = (mixture.log_variance(covariates) / 2).exp()
    kernel = members.kernel(rows.x[index].double())
    is_held_out = errors.held_out[index]
    share = noise_share(kernel, rows.y[index], errors.residuals[index], weight, scale, is_held_out)
    found = split(mixture.components(mixture(covariates), variance[index]), None, None)
    weight = share_weights(weight, scale, errors.residuals[index]) * is_held_out.unsqueeze(1)
    total = (weight * (found.aleatoric + found.epistemic)).sum(0)
    return share.of((weight * found.aleatoric).sum(0) / total)


def with_errors(model: TableModel, held_out: Opinion, rows: Rows) -> TableModel:
    """Return the model with the distribution of its members' errors, and their split.

    ``held_out`` is the opinion of the first rows from members that have not seen them.
    """
    members = model.members
    targets = model.targets
    count = len(held_out.location)
    rows = rows.take(slice(count + 4 * MOST_HELD_OUT))
    x = rows.x.double()
    index = torch.arange(len(rows.x))
    seen = joined([members.together(part) for part in x.split(MOST_HELD_OUT)])
    # The calibration is to hold for the final members, whose own noise may have another level.
    rise = (seen.log_noise[:count] - held_out.log_noise).mean(0)
    held_out = held_out._replace(log_noise=held_out.log_noise + rise)
    opinion = joined([held_out, seen.take(slice(count, None))])
    is_held_out = (index < count) | (count == 0)  # A tiny table has to judge itself.
    covariates = covariates_of(x, opinion)
    residuals = rows.y - opinion.location
    errors = Errors(covariates, residuals, rows.weight, folds_of(x, index), is_held_out)
    epistemic = Epistemic(opinion.parts * is_held_out.view(-1, 1, 1), is_free=True)
    mixture, factors = fit_mixture(errors, epistemic, rows.y, targets.warp.bend[targets.varies])
    # The held-out labels have an offset by chance. All the rows locate the errors more exactly.
    own = covariates_of(x, seen).values, rows.y - seen.location, seen.parts @ factors
    mixture = recentred(mixture, *own, rows.weight)
    share = torch.ones_like(targets.signs)
    share[targets.varies] = _noise_share(members, rows, errors, mixture, epistemic.parts @ factors)
    return model._replace(mixture=mixture, factors=factors, noise_share=share)
