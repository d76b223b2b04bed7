"""The average of several members' predictions, with their disagreement as epistemic variance.

The estimator in ``_tables`` pools its ensemble with these functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class MemberPrediction(NamedTuple):
    """A member's or an ensemble's prediction of the standardized targets.

    Each field is ``(N, K)``, or ``(M, N, K)`` for ``M`` stacked members.

    Attributes
    ----------
    location, log_noise : Tensor
        The predicted centre, and the logarithm of the noise variance.
    raw_skew : Tensor
        The skew of the noise, before its link function.
    laplace, disagreement : Tensor
        Epistemic variances: of the Laplace posterior, and between the members that were pooled.
    """

    location: Tensor
    log_noise: Tensor
    raw_skew: Tensor
    laplace: Tensor
    disagreement: Tensor

    def take(self, index: int | slice | Tensor) -> "MemberPrediction":
        return MemberPrediction(*(part[index] for part in self))

    @property
    def parts(self) -> Tensor:
        """The Laplace variance and the members' disagreement, stacked on a last axis."""
        return torch.stack([self.laplace, self.disagreement], -1)


def stacked(opinions: Sequence[MemberPrediction]) -> MemberPrediction:
    """Stack several members' predictions of the same rows on a new first axis."""
    return MemberPrediction(*map(torch.stack, zip(*opinions)))


def joined(opinions: Sequence[MemberPrediction]) -> MemberPrediction:
    """Concatenate predictions of different rows."""
    return MemberPrediction(*map(torch.cat, zip(*opinions)))


def _average(weights: Tensor, values: Tensor) -> Tensor:
    """Return the weighted sum of ``values`` over their first axis."""
    return (weights @ values.flatten(1)).view(*weights.shape[:-1], *values.shape[1:])


def pooled(
    each: MemberPrediction, weights: Tensor, noise_weights: Tensor, factor: float = 1.0
) -> MemberPrediction:
    """Return the weighted average of the stacked predictions ``each``.

    ``noise_weights`` average the log noise and the skew, and ``weights`` the rest. The variance
    between the locations, times ``factor``, is added to the disagreement.
    """
    location = _average(weights, each.location)
    spread = each.disagreement + factor * (each.location - location).square()
    return MemberPrediction(
        location,
        _average(noise_weights, each.log_noise),
        _average(noise_weights, each.raw_skew),
        _average(weights, each.laplace),
        _average(weights, spread),
    )


def pooled_alike(each: MemberPrediction, weights: Tensor) -> MemberPrediction:
    """Pool similar networks, with a disagreement that means the same for two as for many.

    The disagreement estimates the squared distance of a further such network from their average.
    For ``M`` equal weights, that is ``1 + 1 / M`` times their unbiased variance.
    """
    concentration = min(0.5, float(weights @ weights))
    return pooled(each, weights, weights, (1 + concentration) / (1 - concentration))
