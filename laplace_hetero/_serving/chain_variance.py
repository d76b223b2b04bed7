"""An MLP's predictive variance under a weight posterior, from its layers' inputs and gradients."""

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
    """Sum ``(K, N, units)``, or ``(N, units)`` for one target, over the units, to ``(N, K)``."""
    if terms.ndim == 2:
        return terms.sum(-1, keepdim=True)
    return terms.sum(-1).T


def _for_each_row(grads: Tensor, rows: int) -> Tensor:
    """Expand gradients that are the same for all the rows to ``rows`` rows."""
    if grads.shape[-2] == rows:
        return grads
    return grads.expand(*grads.shape[:-2], rows, -1)


def jacobian_of(layers: Layers, biased: list[bool]) -> Jacobian:
    """Return the Jacobian of an MLP's mean in its weights, as factored outer products.

    ``layers`` has each linear layer's input and the mean's gradients at its output. ``biased`` says
    which of the layers have a bias.
    """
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
    the weight has the ``variance`` ``(outputs, inputs)``, and the bias the ``bias_variance``.
    ``offset`` and ``bias_offset`` are the step from the trained weights to the optimum of the
    linearized model. The predicted mean does not take that step, so the square of the change that
    it would make is added to the variance.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, value in tensors.items():
            self.register_buffer(name, value)

    def forward(self, inputs: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Return one layer's share of the predictive variance and of the mean's bias, ``(N, K)``.

        ``inputs`` is the layer's input, and ``grads`` the mean's gradients at its output. The bias
        is the change of the mean under the stored step ``offset`` in the weights.
        """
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
    """Merge several layers' Kronecker-factored posteriors into one with block-diagonal factors.

    Given the layers' concatenated inputs and gradients, it returns the sum of their results in
    fewer operations.
    """
    tensors = {}
    for name, first in layers[0].named_buffers(remove_duplicate=False):
        parts = [layer.get_buffer(name) for layer in layers]
        if first.ndim == 2:
            tensors[name] = torch.block_diag(*parts)
        else:
            tensors[name] = torch.cat(parts)
    return KronLayer(**tensors)


class KronVariance(nn.Module):
    """An MLP's epistemic variances ``(N, K)`` under a Kronecker-factored posterior.

    If the layers store a step from the trained weights to a better optimum, the square of that
    step's effect on the mean is added. Narrow layers are also kept as one block-diagonal layer,
    ``joined``. That serves batches of few rows, and every batch of an exported program, which
    cannot branch on the number of rows.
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
    """Split a Kronecker-factored posterior into one module for each linear layer in ``covered``.

    Return None unless each layer has a single pair of Kronecker factors, and its bias the same
    output factor.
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
    """Return a module that computes an MLP's epistemic variances ``(N, K)`` under ``posterior``.

    The module takes the input and the output gradients of each linear layer in ``covered``, which
    are those that the posterior is over.
    """
    layers = _kron_layers(posterior, covered)
    if layers is not None:
        return KronVariance(layers)
    biased = [step.bias is not None for step in covered]
    return JacobianVariance(variance_module(network, posterior), biased)
