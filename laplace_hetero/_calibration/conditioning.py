"""Gaussian conditioning of the linearized networks on new rows."""

from dataclasses import replace

import torch

from .._math.outliers import NORMAL_SPREAD, wild_labels
from .._network.batches import Batch, observed
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .screening import warn_of_far_labels


def conditioned(networks: NetworkAverage, batch: Batch) -> NetworkAverage:
    """Return the networks after they have seen the batch, without any wild label."""
    first, *others = networks.members
    each = [first.gradients(batch.x, networks.noise and networks.noise.read)]
    each += [fitted.gradients(batch.x, None) for fitted in others]
    center, noise, gradients = each[0]
    y, weight = observed(batch.y, batch.weight, center.double(), networks.network.layout)
    variance = first.unconditioned.whiten(gradients).square().sum(-1)
    shift = torch.zeros_like(center)
    slope = torch.ones_like(center)
    weight = torch.ones_like(y) if weight is None else weight
    if isinstance(networks.noise, NoiseModel):
        noise, is_continuous = networks.noise.around_network(noise, y)
        weight = weight * is_continuous
    if networks.noise is not None:
        # The predictive's mean follows the network's only in part, as near a bound.
        found = networks.noise.split(center, noise, variance)
        shift = found.mean - center
        noise = found.aleatoric
        if found.slope is not None and found.error is not None:
            slope = found.slope
            noise = noise + found.error.square() + found.remainder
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
        for fitted, (mean, _, gradients) in zip(networks.members, each)
    )
    return replace(networks, members=members)
