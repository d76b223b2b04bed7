"""A chain's posterior variance, from the inputs and the gradients of its covered layers."""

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

# Up to so many rows and so many weights in a block-diagonal matrix, saving operations is worth
# multiplying by its zeros.
_FEW_ROWS = 8
_MOST_JOINED = 2**15

# Each covered layer's input `(N, I)`, and the gradients `(K, N, O)` at its output. One target has
# no axis there, and gradients that are the same for all the rows have one row.
Layers = Sequence[tuple[Tensor, Tensor]]


def _by_target(terms: Tensor) -> Tensor:
    """Sum terms that are laid out like the gradients over their units, giving ``(N, K)``."""
    return terms.sum(-1, keepdim=True) if terms.ndim == 2 else terms.sum(-1).T


def _for_each_row(grads: Tensor, rows: int) -> Tensor:
    return grads if grads.shape[-2] == rows else grads.expand(*grads.shape[:-2], rows, -1)


def jacobian_of(layers: Layers, biased: list[bool]) -> Jacobian:
    """Return the mean's Jacobian. ``biased`` says which of the layers have a bias."""
    blocks = []
    for (inputs, grads), has_bias in zip(layers, biased):
        grads = _for_each_row(grads, inputs.shape[0])
        grads = grads[:, None, None] if grads.ndim == 2 else grads.transpose(0, 1)[:, None]
        blocks.append(Block(grads, inputs))
        if has_bias:
            blocks.append(Block(grads))
    return Jacobian(blocks)


class KronLayer(Stored, nn.Module):
    """A linear layer's Kronecker-factored posterior, for its weight and its bias together.

    Along the eigenvectors ``left`` and ``right``, the weight has the ``variance`` ``(O, I)``, and
    the bias the ``bias_variance``. ``offset`` and ``bias_offset`` lead to the linearized optimum.
    The mean is not moved there, so their squared effect adds to the variance.
    """

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, value in tensors.items():
            self.register_buffer(name, value)

    def forward(self, inputs: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's share of the variance, and of the offset's effect, each ``(N, K)``."""
        own: dict[str, Tensor] = self._buffers  # type: ignore[assignment]
        dtype = own["variance"].dtype  # If that spans a wide range, it is float64.
        along_inputs = inputs.to(dtype) @ own["right"]
        per_unit = linear(along_inputs * along_inputs, own["variance"], own["bias_variance"])
        along_grads = grads.to(dtype) @ own["left"]
        variance = _by_target(along_grads * along_grads * per_unit).to(inputs.dtype)
        return variance, _by_target(grads * linear(inputs, own["offset"], own["bias_offset"]))


def _joined(layers: list[KronLayer]) -> KronLayer:
    """Return the one layer that does the work of several on their concatenated arguments."""
    tensors = {}
    for name, first in layers[0].named_buffers(remove_duplicate=False):
        parts = [layer.get_buffer(name) for layer in layers]
        tensors[name] = torch.block_diag(*parts) if first.ndim == 2 else torch.cat(parts)
    return KronLayer(**tensors)


class KronVariance(nn.Module):
    """The variances ``(N, K)`` under Kronecker factors, plus the squared effect of any offset.

    Narrow layers are also kept as one, for few rows and for an export, which must choose.
    """

    def __init__(self, layers: list[KronLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        outputs, inputs = map(sum, zip(*(layer.get_buffer("offset").shape for layer in layers)))
        self.joined = _joined(layers) if max(outputs, inputs) ** 2 <= _MOST_JOINED else None

    def forward(self, layers: Layers) -> Tensor:
        joined = self.joined
        rows = layers[0][0].shape[0]
        if joined is not None and (torch.compiler.is_exporting() or rows <= _FEW_ROWS):
            inputs, grads = zip(*layers)
            by_row = [_for_each_row(own, rows) for own in grads]
            variance, effect = joined.forward(torch.cat(inputs, -1), torch.cat(by_row, -1))
        else:
            shares = [own.forward(*pair) for own, pair in zip(self.layers, layers)]
            variance, effect = (sum(parts[1:], parts[0]) for parts in zip(*shares))
        return variance + effect * effect


class JacobianVariance(nn.Module):
    """The variances ``(N, K)`` that a module of ``variances.py`` gives for any posterior."""

    def __init__(self, inner: nn.Module, biased: list[bool]) -> None:
        super().__init__()
        self.inner = inner
        self.biased = biased

    def forward(self, layers: Layers) -> Tensor:
        return self.inner.forward(jacobian_of(layers, self.biased))


def _kron_layers(posterior: Posterior, covered: list[LinearStep]) -> list[KronLayer] | None:
    """Return None unless each layer has one pair of Kronecker factors, which its bias shares."""
    base = posterior.base if isinstance(posterior, WidenedPosterior) else posterior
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
