"""The base class of the exportable modules that ``freeze`` returns, and hints for their errors."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from .._math.natural import widened
from .._network.copies import replicate
from .._pickles import Stored

Inputs = Tensor | Mapping[str, object]
Moments = tuple[Tensor, Tensor, Tensor]

USE_THE_FIT = "predict with `la(x, diagonal_output=True)`, which needs no freezing"
USE_THE_LAST_LAYER = (
    'Fit with subset_of_weights="last_layer" on a model that ends in a '
    f"`NaturalHeteroscedasticHead`, or {USE_THE_FIT}."
)


class FrozenModule(Stored, nn.Module):
    """Maps ``x`` to the mean, aleatoric variance and epistemic variance, each ``(..., K)``.

    It takes what the model takes, a mapping included, and ``train()`` does not change its results.
    """

    # Whether the model has weights in half precision. If not, such an input becomes float32.
    takes_half = False

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def moments_of(self, x: Inputs) -> Moments:
        """Return the mean and the aleatoric and epistemic variances; autocast is off here."""
        raise NotImplementedError

    def forward(self, x: Inputs) -> Moments:
        for device in "cpu", "cuda":
            if torch.is_autocast_enabled(device):  # Its rounding would swamp the variance.
                with torch.autocast(device, enabled=False):
                    return self.forward(x)
        if not self.takes_half:
            x = widened(x)
        return self.moments_of(x)

    def train(self, mode: bool = True) -> Self:
        """Set this module's flag alone: dropout and batch statistics stay off inside it."""
        self.training = mode
        return self


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters, its buffers, and the tensors among its other attributes."""
    found: dict[int, Tensor] = {}
    replicate(module, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())
