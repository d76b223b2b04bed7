"""The trained fold networks as one module of plain operations."""

from typing import Self

from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad

from .features import Projection


class Regressor(nn.Module):
    """Maps covariates ``(..., F)`` to ``P`` outputs for each target, ``(..., K, P)``.

    The covariates are clipped and reduced as in ``Projection``. The first rows of ``weight`` give
    the GELU units, which ``outer`` maps to the outputs. Its other rows give linear terms for each
    target's first few outputs, and ``size_slopes`` adds terms in the log sizes to those.

    The whole state is in the buffers, which are the constructor's arguments.
    """

    ends: Tensor
    center: Tensor
    basis: Tensor | None
    size_columns: Tensor
    least_sizes: Tensor
    size_center: Tensor
    weight: Tensor
    hidden_bias: Tensor
    outer: Tensor
    size_slopes: Tensor

    def __init__(self, **tensors: Tensor | None) -> None:
        super().__init__()
        for name, value in tensors.items():
            if value is not None:
                value = value.contiguous()
            self.register_buffer(name, value)

    @classmethod
    def of(cls, projection: Projection, **weights: Tensor) -> Self:
        """Return the module, with the basis multiplied into the weight where that is cheaper."""
        basis = projection.basis
        weight = weights["weight"]
        tensors = projection._asdict() | {name: part.to(basis) for name, part in weights.items()}
        if len(basis) * len(weight) <= basis.numel() + weight.numel():
            tensors |= {"basis": None, "weight": tensors["weight"] @ basis.T}
        return cls(**tensors)

    def state(self) -> dict[str, Tensor | None]:
        """Return the buffers by name, from which the constructor rebuilds the module."""
        return dict(self._buffers)

    def reduced(self, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clipped, projected covariates, and the centred log sizes ``(..., K, H)``.

        The sizes are those of each target's output and gradient, to which the noise may be
        proportional.
        """
        inputs = covariates.clamp(*self.ends.unbind()).sub_(self.center)
        if self.basis is not None:
            inputs = inputs @ self.basis
        sizes = covariates[..., self.size_columns].clamp(min=self.least_sizes)
        return inputs, sizes - self.size_center

    def of_reduced(self, inputs: Tensor, sizes: Tensor) -> Tensor:
        """Return the outputs for covariates that ``reduced`` has already clipped and projected."""
        targets, n_linear, _ = self.size_slopes.shape
        widths = [len(self.hidden_bias), targets * n_linear]
        units, direct = linear(inputs, self.weight).split(widths, -1)
        direct = direct.unflatten(-1, (targets, n_linear))
        direct = direct + (sizes.unsqueeze(-2) * self.size_slopes).sum(-1)
        outputs = linear(gelu(units + self.hidden_bias), self.outer).unflatten(-1, (targets, -1))
        return outputs + pad(direct, (0, outputs.shape[-1] - n_linear))

    def forward(self, covariates: Tensor) -> Tensor:
        return self.of_reduced(*self.reduced(covariates))
