"""Reproducible random subsampling of rows, to bound the cost of fitting a model to them."""

import torch
from torch import Tensor


def subsample(index: Tensor, most: int) -> Tensor:
    """Return at most ``most`` entries of ``index`` in their order, drawn at random with one seed.

    A stride could fall in step with a period of the rows, such as the time steps of a sequence.
    """
    if len(index) <= most:
        return index
    order = torch.randperm(len(index), generator=torch.Generator().manual_seed(0), device="cpu")
    return index[order[: max(1, most)].sort().values.to(index.device)]
