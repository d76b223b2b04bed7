"""The linearized moments of a natural head in closed form, in few operations.

The head's linear outputs ``(f1, f2)`` give the noise precision ``tau(f2)``. With
``mean = f1 / tau(f2)``, ``dmean = (df1 - ratio * df2) / tau`` for ``ratio = mean * tau'``. Each
form below gives ``Var(f1 - ratio * f2)`` as a sum of squares. Expanding the square instead would
cancel where the noise is low, since ``f1`` and ``f2`` are then almost collinear.

``Q`` counts the columns of a covariance root.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._math.heads import Link
from .._math.memory import rows_per_chunk
from . import Posterior
from .diag import DiagPosterior
from .full import FullPosterior
from .kron import KronPosterior
from .lowrank import LowRankPosterior

# The most elements in the root of a `DenseHeadVariance`, which bounds its memory and its cost.
_DENSE_ELEMENTS = 2**22


class DiagHeadVariance(nn.Module):
    """A natural head's epistemic variance times its squared precision, for a diagonal posterior.

    That is ``Var(f1 - ratio * f2)``, ``(..., K)``, for the head's linear outputs ``(f1, f2)``. The
    mean is ``f1 / precision(f2)``, and ``ratio`` is the mean times the precision's derivative.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, posterior: DiagPosterior, units: int) -> None:
        super().__init__()
        weight, *bias = posterior.variances
        self.register_buffer("weight", weight.reshape(units, -1))
        bias_variance = bias[0] if bias else None
        self.register_buffer("bias", bias_variance)

    def forward(self, features: Tensor, ratio: Tensor) -> Tensor:
        first, second = linear(features * features, self.weight, self.bias).chunk(2, -1)
        return torch.addcmul(first, ratio * ratio, second)


class KronHeadVariance(nn.Module):
    """A natural head's epistemic variance times its squared precision, under Kronecker factors.

    That is ``Var(f1 - ratio * f2)``, ``(..., K)``, for the head's linear outputs ``(f1, f2)``. The
    mean is ``f1 / precision(f2)``, and ``ratio`` is the mean times the precision's derivative.

    Along each eigenvector of the input factor, and for the bias, the weights are independent of all
    others. There a target's term is ``residual + (offset - ratio * scale)^2``, with three
    precomputed constants, times the squared coordinate of the features.
    """

    rotation: Tensor
    constant: Tensor
    offset: Tensor
    scale: Tensor
    residual: Tensor

    def __init__(self, posterior: KronPosterior) -> None:
        super().__init__()
        right = posterior.bases[0].right
        inputs = len(right)
        biases = len(posterior.bases) - 1
        self.register_buffer("rotation", torch.cat([right.T, right.new_zeros(biases, inputs)]))
        self.register_buffer(
            "constant", torch.cat([right.new_zeros(inputs), right.new_ones(biases)])
        )
        factors = [_pair_factors(basis.left, basis.variance) for basis in posterior.bases]
        for name, parts in zip(("offset", "scale", "residual"), zip(*factors)):
            self.register_buffer(name, torch.cat(parts, -1).to(right.dtype))

    def forward(self, features: Tensor, ratio: Tensor) -> Tensor:
        rotated = linear(features, self.rotation, self.constant).unsqueeze(-2)
        root = torch.addcmul(self.offset, ratio.unsqueeze(-1), self.scale, value=-1)
        return (torch.addcmul(self.residual, root, root) * (rotated * rotated)).sum(-1)


def _pair_factors(left: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``offset``, ``scale`` and ``residual`` that give a variance as a sum of squares.

    For a head's two linear outputs per target, ``Var(f1 - ratio * f2)`` is
    ``residual + (offset - ratio * scale)^2`` along each of the ``I`` eigenvectors of the Kronecker
    input factor. ``left`` ``(2K, 2K)`` has the output factor's eigenvectors, and ``variance``
    ``(2K, I)`` one parameter tensor's posterior variances in the eigenbasis. The results, each
    ``(K, I)`` in float64, come from regressing ``f1`` on ``f2``.
    """
    first, second = left.double().chunk(2)
    variance = variance.double()
    f2_variance = second.square() @ variance
    slope = (first * second) @ variance / f2_variance

    # Summed as squares, since the difference of two sums would lose digits under low noise.
    residual = torch.empty_like(f2_variance)
    step = rows_per_chunk(variance.numel())
    for targets in torch.arange(len(f2_variance), device=f2_variance.device).split(step):
        roots = first[targets, :, None] - slope[targets, None] * second[targets, :, None]
        residual[targets] = (roots.square() * variance).sum(1)
    return slope * f2_variance.sqrt(), f2_variance.sqrt(), residual


class DenseHeadVariance(nn.Module):
    """A natural head's epistemic variance times its squared precision, from a covariance root.

    That is ``Var(f1 - ratio * f2)``, ``(..., K)``, for the head's linear outputs ``(f1, f2)``. The
    mean is ``f1 / precision(f2)``, and ``ratio`` is the mean times the precision's derivative.

    The root of the posterior covariance is dense, and comes as ``(2, K, inputs, columns)`` for the
    ``weight`` and ``(2, K, columns)`` for the ``bias``.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.targets = weight.shape[1]
        self.register_buffer("weight", weight.mT.flatten(0, 2).contiguous())
        if bias is not None:
            bias = bias.flatten()
        self.register_buffer("bias", bias)

    def forward(self, features: Tensor, ratio: Tensor) -> Tensor:
        weight = self.weight
        dtype = features.dtype
        if weight.dtype != dtype:  # An ill-conditioned root stays in float64.
            features = features.to(weight.dtype)
            ratio = ratio.to(weight.dtype)
        roots = torch.unflatten(linear(features, weight, self.bias), -1, (2, self.targets, -1))
        first, second = roots.unbind(-3)
        root = torch.addcmul(first, ratio.unsqueeze(-1), second, value=-1)
        variance = (root * root).sum(-1)
        return variance if weight.dtype == dtype else variance.to(dtype)


def _dense_variance(posterior: Posterior, weight: Tensor, has_bias: bool) -> nn.Module | None:
    """Return a module that computes a head's epistemic variance from a dense covariance root.

    The result is None if that root of the ``posterior`` would be too large to write out.
    """
    units, inputs = weight.shape
    targets = units // 2
    size = units * (inputs + has_bias)
    width = posterior.order.shape[1] if isinstance(posterior, FullPosterior) else size
    if size * width > _DENSE_ELEMENTS:
        return None
    if isinstance(posterior, FullPosterior):
        root = posterior.inverse_factor().flatten(0, 1)[posterior.order.flatten().argsort()]
    else:
        root = posterior.whiten(torch.eye(width, dtype=torch.float64, device=weight.device))

    weight_root = root[: weight.numel()].reshape(2, targets, inputs, width)
    bias_root = None
    if has_bias:
        bias_root = root[weight.numel() :].reshape(2, targets, width).clone()
    return DenseHeadVariance(weight_root, bias_root)


def head_variance(posterior: Posterior, weight: Tensor, bias: Tensor | None) -> nn.Module | None:
    """Return a module from ``(features, ratio)`` to ``Var(f1 - ratio * f2)``, ``(..., K)``.

    ``posterior`` covers exactly the ``weight`` and ``bias`` of the layer that gives ``(f1, f2)``,
    and may share memory with the module. The result is None if a full or low-rank root is too large
    to write out, if diag or kron needs more precision than the weights have, if each target has its
    own Kronecker factors, or for any other kind of posterior.

    ``f1`` and ``f2`` are the head's linear outputs, which give the mean ``f1 / tau`` and the
    precision ``tau(f2)``. ``ratio`` is the mean times ``dtau / df2``, so the result is the mean's
    linearized variance times ``tau^2``.
    """
    if isinstance(posterior, DiagPosterior):
        fits = posterior.std.dtype == weight.dtype
        return DiagHeadVariance(posterior, len(weight)) if fits else None
    if isinstance(posterior, KronPosterior):
        fits = all(b.variance.dtype == weight.dtype and b.right.ndim == 2 for b in posterior.bases)
        return KronHeadVariance(posterior) if fits else None
    if isinstance(posterior, FullPosterior | LowRankPosterior):
        return _dense_variance(posterior, weight, bias is not None)
    return None


class HeadMoments(nn.Module):
    """The mean, aleatoric and epistemic variance of a natural head, each ``(..., K)``.

    Such a head outputs a Gaussian's natural parameters. The module is called with the head's ``I``
    features ``(..., I)`` and its layer's output ``f``, ``(..., 2K)``, both in the posterior's
    dtype. A row takes memory for about ``K I`` numbers.
    """

    def __init__(self, link: Link, variance: nn.Module) -> None:
        super().__init__()
        self.link = link
        self.variance = variance
        self.slope_is_precision = link.name == "exp" and not link.floor

    def forward(self, features: Tensor, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        f1, f2 = f.chunk(2, -1)
        noise = self.link.precision(f2).reciprocal()
        mean = f1 * noise
        ratio = f1 if self.slope_is_precision else mean * self.link.slope(f2)
        return mean, noise, self.variance.forward(features, ratio) * noise * noise


def head_moments(
    posterior: Posterior, link: Link, weight: Tensor, bias: Tensor | None
) -> HeadMoments | None:
    """Return a module for a head's mean, aleatoric and epistemic variance, in closed form.

    ``posterior`` covers exactly the head's ``weight`` and ``bias``, and ``link`` maps its output to
    the noise precision. The result is None if that posterior has no cheap, accurate closed form.
    """
    variance = head_variance(posterior, weight, bias)
    return None if variance is None else HeadMoments(link, variance)
