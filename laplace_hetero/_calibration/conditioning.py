"""Gaussian conditioning of the linearized networks on new rows."""

from dataclasses import replace

import torch

from .._math.outliers import NORMAL_SPREAD, wild_labels
from .._network.batches import Batch, targets_and_weights
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .screening import warn_of_far_labels


def conditioned(networks: NetworkAverage, batch: Batch) -> NetworkAverage:
    """Return the networks with their posteriors conditioned on a batch, less its gross errors.

    Epistemic variance that the posterior does not span (the share of the fitted residual spread
    that is not label noise, and any estimated bias of the mean) counts as noise of the new rows,
    and conditioning does not shrink it. If the calibrated factor on the posterior's variance
    exceeds 1, the new rows' noise is multiplied by it too, since that is how the scaled posterior
    counts the training rows.
    """
    first, *others = networks.members
    linearized = [first.gradients(batch.x, networks.noise and networks.noise.read)]
    linearized += [fitted.gradients(batch.x, None) for fitted in others]
    center, noise, gradients = linearized[0]
    y, weight = targets_and_weights(batch.y, batch.weight, center.double(), networks.network.layout)
    variance = first.unconditioned.whiten(gradients).square().sum(-1)

    # A label is modelled as `center + shift + slope * (error of the mean)`, plus Gaussian noise.
    shift = torch.zeros_like(center)
    slope = torch.ones_like(center)
    if isinstance(networks.noise, NoiseModel):
        noise, is_continuous = networks.noise.around_network(noise, y)
        weight = weight * is_continuous
    if networks.noise is not None:
        # The predictive's mean follows the network's only in part, as near a bound.
        moments = networks.noise.split(center, noise, variance)
        shift = moments.mean - center
        noise = moments.aleatoric
        if moments.slope is not None and moments.error is not None:
            slope = moments.slope
            noise = noise + moments.error.square() + moments.remainder

    z = (y - center - shift) / (noise + slope.square() * variance).double().sqrt()
    z = z * (weight > 0)
    wild = wild_labels(z.flatten(0, -2), y.flatten(0, -2), spread=NORMAL_SPREAD).view_as(z)
    warn_of_far_labels("the new rows", wild.nonzero()[:, 0].tolist(), y[wild].tolist(), True)

    precision = weight * ~wild / noise.double()
    if isinstance(networks.noise, NoiseModel):
        # The posterior's covariance was multiplied by `scale`, so the new rows' noise is too.
        precision = precision / max(1.0, first.scale)
    members = tuple(
        fitted.condition(slope.unsqueeze(-1) * gradients, y - mean - shift, precision)
        for fitted, (mean, _, gradients) in zip(networks.members, linearized)
    )
    return replace(networks, members=members)
