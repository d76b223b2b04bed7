"""Telling a wrong label from a large error."""

import torch
from torch import Tensor

# An error is wild if it is this many times the next smaller one, and at most this share are.
_RATIO, _MOST_SHARE = 8.0, 0.05


def wild_errors(errors: Tensor, least: float = 0.0) -> Tensor:
    """Return which of each target's errors ``(N, K)`` lie far beyond all the others.

    An error of 0 counts as none. There is taken to be one more, of the size ``least``.
    """
    sizes = torch.cat([errors.abs(), errors.new_zeros(1, errors.shape[1])])
    most = (_MOST_SHARE * (sizes > 0).sum(0)).ceil()
    top = sizes.topk(min(len(sizes), int(most.max()) + 1), 0).values
    below = top[1:].clamp(min=least)
    rank = torch.arange(len(below), device=errors.device).unsqueeze(1)
    jumps = (top[:-1] > _RATIO * below) & (below > 0) & (rank < most)
    return errors.abs() >= torch.cat([top[:-1].where(jumps, torch.inf), top[:1] + torch.inf]).amin(
        0
    )
