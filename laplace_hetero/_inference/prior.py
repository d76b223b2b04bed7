"""The Gaussian prior over the weights, and the temperature of the likelihood."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Prior(NamedTuple):
    """A Gaussian prior with a diagonal precision, and the likelihood's temperature.

    ``precision`` has one entry, one per parameter tensor or one per weight, and ``mean`` has one
    or one per weight. ``temperature`` divides the log-likelihood.
    """

    precision: Tensor
    mean: Tensor
    temperature: float = 1.0

    def check_values(self) -> None:
        """Raise unless the prior is a proper Gaussian."""
        for name, vector in ("prior_precision", self.precision), ("prior_mean", self.mean):
            if vector.ndim != 1 or not vector.isfinite().all():
                raise ValueError(f"`{name}` must be a finite number or vector, not {vector}.")
        if (self.precision <= 0).any():
            raise ValueError(f"`prior_precision` must be positive, not {self.precision}.")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`temperature` must be positive and finite, not {self.temperature}.")

    def check_lengths(self, sizes: list[int], structure: str) -> None:
        """Raise unless the prior's vectors suit parameter tensors of these ``sizes``."""
        by_weight = {sum(sizes): "one per weight"}
        if structure == "gp" and len(self.precision) != 1:
            raise ValueError('"gp" takes one `prior_precision` for all weights, not a vector.')
        by_tensor = {len(sizes): "one per parameter tensor"}
        allowed = by_tensor
        if structure != "kron":
            allowed = by_tensor | by_weight
        for name, vector, lengths in (
            ("prior_precision", self.precision, allowed),
            ("prior_mean", self.mean, by_weight),
        ):
            if len(vector) != 1 and len(vector) not in lengths:
                choices = " or ".join(f"{length} ({kind})" for length, kind in lengths.items())
                raise ValueError(f"`{name}` has {len(vector)} entries. Give 1, or {choices}.")

    def to(self, dtype: torch.dtype, device: torch.device) -> "Prior":
        """Return the prior in another dtype or on another device."""
        return Prior(
            self.precision.to(device, dtype), self.mean.to(device, dtype), self.temperature
        )

    def frozen(self) -> "Prior":
        """Return a copy that shares no memory and no graph with this one."""
        with torch.inference_mode(False):
            precision = self.precision.detach().clone()
            mean = self.mean.detach().clone()
        return Prior(precision, mean, self.temperature)

    def equals(self, other: "Prior") -> bool:
        """Return whether two priors have the same precision, mean and temperature."""
        return (
            self.temperature == other.temperature
            and torch.equal(self.precision, other.precision)
            and torch.equal(self.mean, other.mean)
        )

    def by_weight(self, sizes: list[int]) -> Tensor:
        """Return each weight's precision in float64: ``(P,)``, or ``(1,)`` if all share one."""
        precision = self.precision.double()
        if len(precision) in (1, sum(sizes)):
            return precision
        return torch.cat([value.expand(size) for value, size in zip(precision, sizes)])

    def group_sums(self, values: Tensor, sizes: list[int]) -> Tensor:
        """Sum ``(P,)`` values over the weights that share each entry of the precision."""
        if len(self.precision) == len(values):
            return values
        if len(self.precision) > 1:
            return torch.stack([part.sum() for part in values.split(sizes)])
        return torch.stack([values.sum()])
