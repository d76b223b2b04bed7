"""A fast form of the distilled noise model, whose constants are multiplied into its weights.

It gives a frozen predictor's aleatoric and epistemic variances.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from .noise_model import NoiseModel


class FoldedNoise(nn.Module):
    """Gives the aleatoric and epistemic variances in few operations, for a frozen predictor.

    They equal those of ``NoiseModel.split``. The errors' Gaussian mixture has the standard
    deviation ``exp(s)`` and the mean ``exp(s) sinh(a)``, where ``s`` and ``a`` depend on the input.
    One layer gives the exponents ``s``, ``s + a`` and ``s - a``. The standard deviation and the
    mean are linear in their exponentials, and both variances are linear in the squares of those two
    moments.
    """

    def __init__(self, noise: NoiseModel) -> None:
        super().__init__()
        model = noise.mixture
        share = noise.noise_share
        count = len(model.hidden_bias)
        targets = len(share)
        identity = torch.eye(targets, dtype=share.dtype, device=share.device)
        exponents = share.new_tensor([[1, 0], [1, 1], [1, -1]])
        moments = share.new_tensor([[1, 0, 0], [0, 0.5, -0.5]])

        def folded(weight: Tensor) -> Tensor:
            """Map each target's weights for ``s`` and ``a`` to ones for ``s, s + a, s - a``.

            The errors have the standard deviation ``exp(s)`` and the mean ``exp(s) sinh(a)``.
            """
            by_target = weight.unflatten(0, (targets, -1))[:, :2]
            return torch.einsum("ep,kpd->ekd", exponents, by_target).flatten(0, 1)

        size_slopes = folded(torch.block_diag(*model.size_slopes))
        bias = (exponents @ model.bias[:2]).flatten() - size_slopes @ model.size_center.flatten()
        buffers = {
            "low": model.ends[0],
            "high": model.ends[1],
            "center": model.center,
            "size_columns": model.size_columns.flatten(),
            "least_sizes": model.least_sizes.flatten(),
            "hidden": model.weight[:count],
            "hidden_bias": model.hidden_bias,
            "outer": folded(model.outer).T,
            "direct": folded(model.weight[count:]),
            "size_slopes": size_slopes.T,
            "bias": bias,
            "moments": torch.kron(moments, identity).T,
            "aleatoric": torch.cat([share.diag(), 0 * identity], 1),
            "aleatoric_bias": share * model.rounding + noise.least,
            "epistemic": torch.cat([(1 - share).diag(), identity], 1),
            "epistemic_bias": (1 - share) * model.rounding,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))

    def forward(self, covariates: Tensor, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """Return the aleatoric and epistemic variances, from the network's features.

        ``covariates`` holds those features, and ``posterior`` ``(..., K)`` is the mean's variance.
        """
        buffers: dict[str, Tensor] = self._buffers  # type: ignore[assignment]
        inputs = covariates.clamp(buffers["low"], buffers["high"]).sub_(buffers["center"])
        sizes = covariates.index_select(-1, buffers["size_columns"]).maximum(buffers["least_sizes"])
        units = gelu(linear(inputs, buffers["hidden"], buffers["hidden_bias"]))
        exponents = linear(inputs, buffers["direct"], buffers["bias"])
        exponents = units @ buffers["outer"] + exponents
        exponents = sizes @ buffers["size_slopes"] + exponents
        moments = exponents.exp() @ buffers["moments"]
        squares = moments * moments
        aleatoric = linear(squares, buffers["aleatoric"], buffers["aleatoric_bias"])
        return aleatoric, linear(
            squares, buffers["epistemic"], buffers["epistemic_bias"]
        ) + posterior
