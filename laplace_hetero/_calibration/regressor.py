"""The small noise networks of all cross-validation folds, as one module of plain operations."""

from typing import Self

from torch import Tensor, nn
from torch.nn.functional import gelu, linear, pad

from .features import Projection


class Regressor(nn.Module):
    """A small network from ``F`` features to ``P`` outputs for each target, ``(..., K, P)``.

    The features, which come from the user's network, are clipped and projected on principal
    components. The first rows of ``weight`` give the GELU units, which ``outer`` maps to the
    outputs. Its other rows give linear terms for each target's first few outputs, and
    ``size_slopes`` gives those outputs further terms, which are linear in the log magnitudes of the
    user's network's output and gradient.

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
        """Build the module from the features' PCA ``projection`` and the layers' ``weights``.

        The projection's basis is multiplied into the first layer's weight if that is cheaper.
        """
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
        """Return the clipped, projected features, and ``H`` centred log sizes ``(..., K, H)``.

        The sizes are the magnitudes of each target's output and gradient, to which the noise may be
        proportional.
        """
        inputs = covariates.clamp(*self.ends.unbind()).sub_(self.center)
        if self.basis is not None:
            inputs = inputs @ self.basis
        sizes = covariates[..., self.size_columns].clamp(min=self.least_sizes)
        return inputs, sizes - self.size_center

    def of_reduced(self, inputs: Tensor, sizes: Tensor) -> Tensor:
        """Return the small network's outputs, for features that are already clipped and projected.

        ``sizes`` has the centred log magnitudes of each target's prediction and gradient.
        """
        targets, n_linear, _ = self.size_slopes.shape
        widths = [len(self.hidden_bias), targets * n_linear]
        units, direct = linear(inputs, self.weight).split(widths, -1)
        direct = direct.unflatten(-1, (targets, n_linear))
        direct = direct + (sizes.unsqueeze(-2) * self.size_slopes).sum(-1)
        outputs = linear(gelu(units + self.hidden_bias), self.outer).unflatten(-1, (targets, -1))
        return outputs + pad(direct, (0, outputs.shape[-1] - n_linear))

    def forward(self, covariates: Tensor) -> Tensor:
        return self.of_reduced(*self.reduced(covariates))
