"""Modules that map the mean's Jacobian ``J`` to the variances ``diag(J Sigma J^T)``, ``(N, K)``.

There is one for each structure of the posterior covariance ``Sigma``. Unlike ``Posterior.roots``,
they neither loop over chunks of rows nor solve linear systems, so they export with any batch size
and to ONNX.
"""

from functools import reduce

import torch
from torch import Tensor, nn

from .._math.jacobian import Block, Jacobian
from .._network.network import Network
from .._pickles import Stored
from .._structures import Posterior
from .._structures.diag import DiagPosterior
from .._structures.full import FullPosterior
from .._structures.kernel import KernelPosterior
from .._structures.kron import KronPosterior, rotated, unit_variances
from .._structures.lowrank import LowRankPosterior
from .._structures.reduced import ConditionedPosterior
from .._structures.widened import WidenedPosterior


def _contiguous_clone(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.contiguous().clone()


class ParameterVariance(Stored, nn.Module):
    """One parameter's share of the epistemic variances, for a diagonal or Kronecker posterior.

    ``variance`` ``(outputs, inputs)`` is the posterior variance of each entry of the parameter. If
    ``left`` and ``right`` are given, the eigenvectors of the output and the input Kronecker factor,
    it is that of each coordinate in their basis. ``right`` may hold one matrix for each target.
    """

    variance: Tensor
    left: Tensor | None
    right: Tensor | None

    def __init__(
        self, variance: Tensor, left: Tensor | None = None, right: Tensor | None = None
    ) -> None:
        super().__init__()
        for name, value in ("variance", variance), ("left", left), ("right", right):
            self.register_buffer(name, _contiguous_clone(value))

    def forward(self, block: Block, by_target: bool) -> Tensor:
        variance = self.variance  # If it spans a wide range, it stays in float64.
        grads = block.grads[:, 0].to(variance.dtype)
        inputs = None if block.inputs is None else block.inputs.to(variance.dtype)
        left = self.left
        right = self.right
        targets = grads.shape[1]

        if inputs is None and variance.shape[1] > 1:  # A weight's dense gradients.
            matrices = torch.unflatten(grads, -1, (-1, variance.shape[1]))
            if left is not None and right is not None:
                matrices = rotated(left.T @ matrices, right)
            return (matrices.square() * variance).sum((-2, -1))

        # The variance of each of the layer's output units.
        if inputs is None:
            per_unit = variance.T
        elif right is None:
            per_unit = inputs.square() @ variance.T
        else:
            per_unit = unit_variances(inputs, right, variance)

        if by_target and left is None:
            return (grads.square() * torch.unflatten(per_unit, 1, (-1, targets)).mT).sum(-1)
        if left is not None and by_target:
            by_unit = torch.unflatten(left, 0, (-1, targets)).transpose(0, 1)
            grads = (grads.transpose(0, 1) @ by_unit).transpose(0, 1)
        elif left is not None:
            grads = grads @ left
        return (grads.square() * per_unit.unsqueeze(1)).sum(-1)


class BlockVariance(nn.Module):
    """The variances ``(N, K)`` under a diagonal or Kronecker posterior: a sum over parameters."""

    def __init__(self, parts: list[ParameterVariance]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, jacobian: Jacobian) -> Tensor:
        pairs = zip(self.parts, jacobian.blocks)
        dtype = jacobian.blocks[0].grads.dtype
        return torch.stack([part(b, jacobian.by_target).to(dtype) for part, b in pairs]).sum(0)


class FullVariance(nn.Module):
    """The variances ``(N, K)`` under a full posterior, by its precision's inverse Cholesky factor.

    ``root`` has one factor for each group of weights that are independent of the others, and
    ``order`` has the indices of each group's weights.
    """

    root: Tensor
    order: Tensor

    def __init__(self, posterior: FullPosterior) -> None:
        super().__init__()
        self.register_buffer("root", posterior.inverse_factor())
        self.register_buffer("order", posterior.order.clone())

    def forward(self, jacobian: Jacobian) -> Tensor:
        root = self.root
        dtype = jacobian.blocks[0].grads.dtype
        if jacobian.by_target and jacobian.groups == root.shape[0]:
            rows = jacobian.dense()[:, 0].to(root.dtype)
            return (rows.transpose(0, 1) @ root).square().sum(-1).T.to(dtype)
        rows = jacobian.expanded().dense()[:, 0].to(root.dtype)
        if root.shape[0] == 1:
            return (rows @ root[0]).square().sum(-1).to(dtype)
        roots = torch.einsum("nkgp,gpq->nkgq", rows[..., self.order], root)
        return roots.square().sum((-2, -1)).to(dtype)


class LowRankVariance(nn.Module):
    """The variances ``(N, K)`` under a low-rank posterior, computed in float64.

    They are computed from the mean's Jacobian and a square root of the weights' covariance,
    ``diag(std) (I + basis diag(shrink) basis^T)``.
    """

    std: Tensor
    basis: Tensor
    shrink: Tensor

    def __init__(self, posterior: LowRankPosterior) -> None:
        super().__init__()
        self.register_buffer("std", posterior.std.clone())
        self.register_buffer("basis", posterior.basis.contiguous().clone())
        self.register_buffer("shrink", posterior.shrink.clone())

    def forward(self, jacobian: Jacobian) -> Tensor:
        rows = jacobian.expanded().dense()[:, 0]
        scaled = rows.to(self.std.dtype) * self.std
        root = scaled + (scaled @ self.basis * self.shrink) @ self.basis.T
        return root.square().sum(-1).to(rows.dtype)


class SubnetworkVariance(nn.Module):
    """The variances ``(N, K)`` of a subnetwork: ``inner`` applied to the Jacobian's ``columns``.

    ``sizes`` has the number of entries of each parameter that the columns run over.
    """

    picks: Tensor
    order: Tensor

    def __init__(self, inner: nn.Module, columns: Tensor, sizes: list[int]) -> None:
        super().__init__()
        self.inner = inner
        ordered, source = columns.sort()
        lengths = columns.new_tensor(sizes)
        owners = torch.bucketize(ordered, lengths.cumsum(0), right=True)
        self.counts: list[int] = owners.bincount(minlength=len(sizes)).tolist()
        self.register_buffer("picks", ordered - (lengths.cumsum(0) - lengths)[owners])
        self.register_buffer("order", source.argsort())

    def forward(self, jacobian: Jacobian) -> Tensor:
        pairs = zip(jacobian.expanded().blocks, self.picks.split(self.counts))
        rows = torch.cat([block.columns(index) for block, index in pairs], -1)
        return self.inner(Jacobian([Block(rows[..., self.order])]))


class KernelVariance(nn.Module):
    """The variances ``(N, K)`` under a posterior in function space, computed in float64.

    By the Woodbury identity they are the prior variance, less the part that the stored gradients of
    a subset of the training rows explain.
    """

    root: Tensor
    prior: Tensor

    def __init__(self, posterior: KernelPosterior) -> None:
        super().__init__()
        anchors = posterior.curvature.anchors
        eye = torch.eye(posterior.cost, dtype=torch.float64, device=posterior.factor.device)
        self.register_buffer("root", posterior.solved(eye))
        self.register_buffer("prior", posterior.prior.clone())
        for index, (grads, inputs) in enumerate(anchors.blocks):
            self.register_buffer(f"grads_{index}", grads.clone())
            if inputs is not None:
                inputs = inputs.clone()
            self.register_buffer(f"inputs_{index}", inputs)

    def forward(self, jacobian: Jacobian) -> Tensor:
        dtype = jacobian.blocks[0].grads.dtype
        products = []
        squares = []
        for index, block in enumerate(jacobian.expanded().blocks):
            anchors = Block(getattr(self, f"grads_{index}"), getattr(self, f"inputs_{index}"))
            if block.inputs is None or anchors.inputs is None:
                block = Block(block.dense())
                anchors = Block(anchors.dense())
            grads = block.grads[:, 0].to(self.root.dtype)
            product = torch.einsum("nko,mvo->nkmv", grads, anchors.grads.flatten(1, 2))
            square = grads.square().sum(-1)
            if block.inputs is not None and anchors.inputs is not None:
                inputs = block.inputs.to(self.root.dtype)
                product = product * (inputs @ anchors.inputs.T)[:, None, :, None]
                square = square * inputs.square().sum(-1, keepdim=True)
            products.append(product.flatten(-2))
            squares.append(square)
        explained = (reduce(torch.add, products) @ self.root).square().sum(-1)
        return (reduce(torch.add, squares) / self.prior - explained).clamp(min=0).to(dtype)


class AlongDirections(nn.Module):
    """Multiplies the mean's Jacobian by ``M`` vectors in weight space, giving ``(N, K, M)``.

    The vectors are the columns of ``directions`` ``(P, M)``.
    """

    directions: Tensor

    def __init__(self, network: Network, directions: Tensor) -> None:
        super().__init__()
        if network.columns is not None:
            wide = directions.new_zeros(sum(network.sizes), directions.shape[1])
            directions = wide.index_copy(0, network.columns, directions)
        self.register_buffer("directions", directions.contiguous().clone())

    def forward(self, jacobian: Jacobian) -> Tensor:
        return jacobian.times(self.directions)[:, 0]


class UpdatedVariance(nn.Module):
    """The epistemic variances ``(N, K)`` after adding ``sign * D D^T`` to the weights' covariance.

    ``inner`` maps the mean's Jacobian ``J`` to the variances before that low-rank update, and
    ``along`` maps it to ``J D``.
    """

    def __init__(self, inner: nn.Module, along: AlongDirections, sign: int) -> None:
        super().__init__()
        self.inner = inner
        self.along = along
        self.sign = sign

    def forward(self, jacobian: Jacobian) -> Tensor:
        before = self.inner(jacobian)
        after = before + self.sign * self.along(jacobian).square().sum(-1)
        return after.clamp(min=0).to(before.dtype)


def variance_module(network: Network, posterior: Posterior) -> nn.Module:
    """Return a module from the Jacobian of ``network.weights`` to the variances ``(N, K)``."""
    columns = network.columns
    module: nn.Module
    if isinstance(posterior, WidenedPosterior | ConditionedPosterior):
        inner = variance_module(network, posterior.base)
        if isinstance(posterior, WidenedPosterior):
            return UpdatedVariance(inner, AlongDirections(network, posterior.offset[:, None]), 1)
        return UpdatedVariance(inner, AlongDirections(network, posterior.directions), -1)
    if isinstance(posterior, KernelPosterior):
        module = KernelVariance(posterior)
    elif isinstance(posterior, DiagPosterior):
        parameters = network.weights if columns is None else [columns]
        pairs = zip(posterior.variances, parameters)
        module = BlockVariance([ParameterVariance(v.reshape(len(w), -1)) for v, w in pairs])
    elif isinstance(posterior, KronPosterior):
        bases = posterior.bases
        module = BlockVariance([ParameterVariance(b.variance, b.left, b.right) for b in bases])
    elif isinstance(posterior, FullPosterior):
        module = FullVariance(posterior)
    else:
        assert isinstance(posterior, LowRankPosterior)
        module = LowRankVariance(posterior)
    if columns is None:
        return module
    return SubnetworkVariance(module, columns, network.sizes)
