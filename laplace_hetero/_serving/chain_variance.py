"""An MLP's posterior variance, from the inputs and the gradients of its covered layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._math.jacobian import Block, Jacobian
from .._network.network import Network
from .._pickles import Stored
from .._structures import Posterior
from .._structures.kron import KronPosterior
from .._structures.widened import WidenedPosterior
from .chain_steps import LinearStep
from .variances import variance_module

# The most rows, and the most entries of a matrix, for which all the layers are evaluated as one
# block-diagonal layer. Up to there, the operations saved outweigh the products with zeros.
_FEW_ROWS = 8
_MOST_JOINED = 2**15

# Each covered layer's input `(N, I)`, and the gradients `(K, N, O)` at its output. For one target
# they are `(N, O)`. Gradients that are the same for all the rows have 1 in place of `N`.
Layers = Sequence[tuple[Tensor, Tensor]]


def _sum_over_units(terms: Tensor) -> Tensor:
    """Sum terms ``(K, N, O)``, or ``(N, O)`` for one target, over the units, giving ``(N, K)``."""
    if terms.ndim == 2:
        return terms.sum(-1, keepdim=True)
    return terms.sum(-1).T


def _for_each_row(grads: Tensor, rows: int) -> Tensor:
    """Expand gradients that are the same for all the rows to ``rows`` rows."""
    if grads.shape[-2] == rows:
        return grads
    return grads.expand(*grads.shape[:-2], rows, -1)


def jacobian_of(layers: Layers, biased: list[bool]) -> Jacobian:
    """Return the mean's Jacobian. ``biased`` says which of the layers have a bias."""
    blocks = []
    for (inputs, grads), has_bias in zip(layers, biased):
        grads = _for_each_row(grads, inputs.shape[0])
        # A block's gradients are `(N, 1, K, O)`.
        grads = grads[:, None, None] if grads.ndim == 2 else grads.transpose(0, 1)[:, None]
        blocks.append(Block(grads, inputs))
        if has_bias:
            blocks.append(Block(grads))
    return Jacobian(blocks)


class KronLayer(Stored, nn.Module):
    """A linear layer's Kronecker-factored posterior, for its weight and its bias together.

    ``left`` and ``right`` are the eigenvectors of the output and the input factor. In that basis,
    the weight has the ``variance`` ``(O, I)``, and the bias the ``bias_variance``. ``offset`` and
    ``bias_offset`` are the step to the linearized optimum. The mean is not moved by that step, so
    the square of its effect on the mean is added to the variance.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, value in tensors.items():
            self.register_buffer(name, value)

    def forward(self, inputs: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's share of the variance, and of the offset's effect, each ``(N, K)``."""
        buffers: dict[str, Tensor] = self._buffers  # type: ignore[assignment]
        dtype = buffers["variance"].dtype  # Variances that span a wide range are in float64.
        along_inputs = inputs.to(dtype) @ buffers["right"]
        per_unit = linear(
            along_inputs * along_inputs, buffers["variance"], buffers["bias_variance"]
        )
        along_grads = grads.to(dtype) @ buffers["left"]
        variance = _sum_over_units(along_grads * along_grads * per_unit).to(inputs.dtype)
        effect = _sum_over_units(grads * linear(inputs, buffers["offset"], buffers["bias_offset"]))
        return variance, effect


def _joined(layers: list[KronLayer]) -> KronLayer:
    """Return one block-diagonal layer that sums the ``layers``, on their concatenated arguments."""
    tensors = {}
    for name, first in layers[0].named_buffers(remove_duplicate=False):
        parts = [layer.get_buffer(name) for layer in layers]
        if first.ndim == 2:
            tensors[name] = torch.block_diag(*parts)
        else:
            tensors[name] = torch.cat(parts)
    return KronLayer(**tensors)


class KronVariance(nn.Module):
    """The variances ``(N, K)`` under Kronecker factors, plus the squared effect of any offset.

    Narrow layers are also kept as one block-diagonal layer, ``joined``. That serves batches of few
    rows, and every batch of an exported program, which cannot branch on the number of rows.
    """

    def __init__(self, layers: list[KronLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        outputs = sum(layer.get_buffer("offset").shape[0] for layer in layers)
        inputs = sum(layer.get_buffer("offset").shape[1] for layer in layers)
        is_narrow = max(outputs, inputs) ** 2 <= _MOST_JOINED
        self.joined = _joined(layers) if is_narrow else None

    def forward(self, layers: Layers) -> Tensor:
        joined = self.joined
        rows = layers[0][0].shape[0]
        if joined is not None and (torch.compiler.is_exporting() or rows <= _FEW_ROWS):
            inputs, grads = zip(*layers)
            by_row = [_for_each_row(part, rows) for part in grads]
            variance, effect = joined.forward(torch.cat(inputs, -1), torch.cat(by_row, -1))
        else:
            shares = [layer.forward(*pair) for layer, pair in zip(self.layers, layers)]
            variances, effects = zip(*shares)
            variance = sum(variances[1:], variances[0])
            effect = sum(effects[1:], effects[0])
        return variance + effect * effect


class JacobianVariance(nn.Module):
    """An MLP's epistemic variances ``(N, K)`` under any posterior.

    It builds the Jacobian from the layers' inputs and gradients, and ``inner``, a module of
    ``variances.py``, maps that to the variances.
    """

    def __init__(self, inner: nn.Module, biased: list[bool]) -> None:
        super().__init__()
        self.inner = inner
        self.biased = biased

    def forward(self, layers: Layers) -> Tensor:
        return self.inner.forward(jacobian_of(layers, self.biased))


def _kron_layers(posterior: Posterior, covered: list[LinearStep]) -> list[KronLayer] | None:
    """Return a ``KronLayer`` for each covered step, or None if the posterior lacks that form.

    Each layer must have a single pair of Kronecker factors, and its bias the same output factor.
    """
    base = posterior
    if isinstance(posterior, WidenedPosterior):
        base = posterior.base
    if not isinstance(base, KronPosterior):
        return None
    like = covered[0].weight
    offset = like.new_zeros(sum(base.sizes))
    if isinstance(posterior, WidenedPosterior):
        offset = posterior.offset.to(like)

    parts = iter(zip(base.bases, offset.split(base.sizes)))
    layers = []
    for layer in covered:
        (left, right, variance), weight_offset = next(parts)
        bias_variance = bias_offset = like.new_zeros(len(left))
        if layer.bias is not None:
            (bias_left, _, bias_variance), bias_offset = next(parts)
            if not torch.equal(bias_left.float(), left.float()):
                return None
        if right.ndim > 2:
            return None
        dtype = torch.promote_types(variance.dtype, bias_variance.dtype)
        layers.append(
            KronLayer(
                left=left.to(dtype),
                right=right.to(dtype),
                variance=variance.to(dtype),
                bias_variance=bias_variance.flatten().to(dtype),
                offset=weight_offset.view_as(layer.weight),
                bias_offset=bias_offset,
            )
        )
    return layers


def chain_variance(network: Network, posterior: Posterior, covered: list[LinearStep]) -> nn.Module:
    """Return a module from the ``covered`` steps' ``Layers`` to the variances ``(N, K)``."""
    layers = _kron_layers(posterior, covered)
    if layers is not None:
        return KronVariance(layers)
    biased = [step.bias is not None for step in covered]
    return JacobianVariance(variance_module(network, posterior), biased)
