"""The whole curvature matrix, kept as one block per target where it is block-diagonal."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, combinations_with_replacement

import torch
from torch import Tensor

from ..jacobian import Jacobian
from ..linalg import ShiftedLogDet, add_symmetric_, shifted_cholesky
from ..memory import require, rows_per_chunk
from .base import Curvature, Posterior, Root

_REMEDY = (
    'Use hessian_structure="kron", "diag" or "lowrank", or fewer weights: the last layer or a '
    "subnetwork."
)
# Up to this many units per target, as in a head, a product per pair of units beats dense rows.
_FEW_UNITS = 4
# A solve loses about as many digits as the factor's least relative pivot lacks. Below this one,
# float32 would leave fewer than three, so the factor stays in float64.
_LEAST_PIVOT = 1e-4


class FullPosterior(Posterior):
    """``factor`` is the precision's Cholesky factor for the weights ``order``, per group."""

    def __init__(self, factor: Tensor, order: Tensor) -> None:
        self.factor = factor
        self.order = order

    def _solve(self, rows: Tensor, transpose: bool) -> Tensor:
        """Multiply rows ``(..., groups, p)`` by the inverse factor or its transpose."""
        stacked = rows.reshape(-1, *self.order.shape).transpose(0, 1).to(self.factor.dtype)
        factor = self.factor.mT if transpose else self.factor
        solved = torch.linalg.solve_triangular(factor, stacked, upper=transpose, left=False)
        return solved.transpose(0, 1).reshape(rows.shape).to(rows.dtype)

    def whiten(self, rows: Tensor) -> Tensor:
        grouped = rows.unsqueeze(-2) if len(self.order) == 1 else rows[..., self.order]
        return self._solve(grouped, transpose=True).flatten(-2)

    def colour(self, noise: Tensor) -> Tensor:
        draws = self._solve(noise.unflatten(-1, self.order.shape), transpose=False)
        return draws.flatten(-2)[..., self.order.flatten().argsort()]

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        if jacobian.by_target and jacobian.groups == len(self.order):
            for chunk in jacobian.chunks(jacobian.width):
                yield Root(self._solve(chunk.dense(), transpose=True), by_target=True)
        else:
            yield from super().roots(jacobian)


class FullCurvature(Curvature):
    """``sums`` is the stack of diagonal blocks, ``(groups, P / groups, P / groups)``."""

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device, groups: int = 1) -> None:
        super().__init__(shapes, device, groups)
        self.check_size(self.size, device, groups)
        self.sums = [self._zeros(groups, self.size // groups, self.size // groups)]

    @staticmethod
    def check_size(size: int, device: torch.device, groups: int = 1) -> None:
        """Refuse unless the curvature, its factor and one block's precision fit in memory."""
        needed = 8 * (2 * groups + 1) * (size // groups) ** 2
        require(needed, device, f"A full posterior over {size:,} weights", _REMEDY)

    @property
    def order(self) -> Tensor:
        """The index of each block's weights in the parameter vector, ``(groups, P / groups)``."""
        index = torch.arange(self.size, device=self.device)
        if self.groups == 1:
            return index.unsqueeze(0)
        parts = [
            part.reshape(shape[0] // self.groups, self.groups, -1).transpose(0, 1).flatten(1)
            for part, shape in zip(index.split(self.sizes), self.shapes)
        ]
        return torch.cat(parts, 1)

    def matrix(self) -> Tensor:
        """Return the ``(P, P)`` matrix."""
        if self.groups == 1:
            return self.sums[0][0]
        self.check_size(self.size, self.device)
        matrix, order = self._zeros(self.size, self.size), self.order
        matrix[order.unsqueeze(2), order.unsqueeze(1)] = self.sums[0]
        return matrix

    def ungroup(self) -> None:
        self.sums = [self.matrix().unsqueeze(0)]
        self.groups = 1

    def merge(self, other: Curvature) -> None:
        assert isinstance(other, FullCurvature)
        if other.groups != self.groups:
            self.ungroup()
        self.sums[0] += other.sums[0] if other.groups == self.groups else other.matrix()

    def add(self, jacobian: Jacobian) -> None:
        if self.groups not in (1, jacobian.groups):
            self.ungroup()
        jacobian = jacobian.double()
        if self.groups != jacobian.groups or (self.groups == 1 and jacobian.units > _FEW_UNITS):
            for rows in jacobian.dense_chunks():
                rows = rows.flatten(0, 2)
                add_symmetric_(self.sums[0][0], rows, rows)
        else:
            self._add_by_units(jacobian)

    def _add_by_units(self, jacobian: Jacobian) -> None:
        """Add ``sum_n (g_u . g_v) a_u a_v^T`` for each pair of units, with no dense rows."""
        ones = jacobian.blocks[0].grads.new_ones(jacobian.shape[0], 1)
        units = [
            (unit.reshape(len(ones), -1, self.groups), ones if inputs is None else inputs)
            for grads, inputs in jacobian.blocks
            for unit in grads.unbind(-1)
        ]
        edges = list(accumulate((inputs.shape[1] for _, inputs in units), initial=0))
        for u, v in combinations_with_replacement(range(len(units)), 2):
            (grads_u, inputs_u), (grads_v, inputs_v) = units[u], units[v]
            rows, columns = slice(*edges[u : u + 2]), slice(*edges[v : v + 2])
            weights = (grads_u * grads_v).sum(1).T.unsqueeze(-1)
            step = rows_per_chunk(inputs_v.numel())
            for total, weight in zip(self.sums[0].split(step), weights.split(step)):
                block = total[:, rows, columns]
                if inputs_u is inputs_v:
                    add_symmetric_(block, inputs_u, weight * inputs_v)
                else:
                    block += inputs_u.T @ (weight * inputs_v)
                if u != v:
                    total[:, columns, rows] = block.mT

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return torch.cat([torch.linalg.eigvalsh(block) for block in self.sums[0]]).clamp(min=0)

    def _with_priors(self, prior: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the blocks and their prior precisions, a few at a time."""
        step = rows_per_chunk(self.sums[0][0].numel())
        return zip(self.sums[0].split(step), prior.expand(self.size)[self.order].split(step))

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        if len(prior) == 1:  # One decomposition then serves a whole search over the prior.
            return (scale * self._eigenvalues + prior).log().sum()
        pairs = self._with_priors(prior)
        return torch.stack([ShiftedLogDet.apply(part, scale, shift) for part, shift in pairs]).sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> FullPosterior:
        factor = self._factor(prior, scale, dtype)
        if dtype != torch.float64:
            pivots = factor.diagonal(0, -2, -1) / torch.linalg.vector_norm(factor, dim=-1)
            if pivots.min() < _LEAST_PIVOT:
                del factor
                factor = self._factor(prior, scale, torch.float64)
        return FullPosterior(factor, self.order)

    def _factor(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        factor, start = torch.empty_like(self.sums[0], dtype=dtype).mT, 0
        for part, shift in self._with_priors(prior):
            factor[start : start + len(part)] = shifted_cholesky(part, scale, shift)
            start += len(part)
        return factor
