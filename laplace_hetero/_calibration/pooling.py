"""The average of several members' predictions, with their disagreement as epistemic variance.

The estimator in ``_tables`` pools its ensemble with these functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Opinion(NamedTuple):
    """A member's or an ensemble's prediction of the standardized targets.

    Each field is ``(N, K)``, or ``(M, N, K)`` for ``M`` stacked members.

    Attributes
    ----------
    location, log_noise : Tensor
        The predicted centre, and the logarithm of the noise variance.
    lean : Tensor
        The skew of the noise, before its link function.
    laplace, disagreement : Tensor
        Epistemic variances: of the Laplace posterior, and between the members that were pooled.
    """

    location: Tensor
    log_noise: Tensor
    lean: Tensor
    laplace: Tensor
    disagreement: Tensor

    def take(self, index: int | slice | Tensor) -> "Opinion":
        return Opinion(*(part[index] for part in self))

    @property
    def parts(self) -> Tensor:
        """The two epistemic variances on a last axis, as ``Epistemic.parts`` takes them."""
        return torch.stack([self.laplace, self.disagreement], -1)


def stacked(opinions: Sequence[Opinion]) -> Opinion:
    """Stack several members' predictions of the same rows on a new first axis."""
    return Opinion(*map(torch.stack, zip(*opinions)))


def joined(opinions: Sequence[Opinion]) -> Opinion:
    """Concatenate predictions of different rows."""
    return Opinion(*map(torch.cat, zip(*opinions)))


def _average(weights: Tensor, values: Tensor) -> Tensor:
    """Return the weighted sum of ``values`` over their first axis."""
    return (weights @ values.flatten(1)).view(*weights.shape[:-1], *values.shape[1:])


def pooled(each: Opinion, weights: Tensor, noise_weights: Tensor, factor: float = 1.0) -> Opinion:
    """Return the weighted average of the stacked predictions ``each``.

    ``noise_weights`` average the log noise and the skew, and ``weights`` the rest. The variance
    between the locations, times ``factor``, is added to the disagreement.
    """
    location = _average(weights, each.location)
    spread = each.disagreement + factor * (each.location - location).square()
    return Opinion(
        location,
        _average(noise_weights, each.log_noise),
        _average(noise_weights, each.lean),
        _average(weights, each.laplace),
        _average(weights, spread),
    )


def pooled_alike(each: Opinion, weights: Tensor) -> Opinion:
    """Pool networks of one kind, with a disagreement that means the same for two as for many.

    It estimates the squared distance of a further such network from their average. For ``M`` equal
    weights, that is ``1 + 1 / M`` times their unbiased variance.
    """
    concentration = min(0.5, float(weights @ weights))
    return pooled(each, weights, weights, (1 + concentration) / (1 - concentration))
