"""The whole curvature matrix, kept as one block per target where it is block-diagonal."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, combinations_with_replacement, product

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.linalg import (
    ShiftedLogDet,
    WeightedGrams,
    add_upper_,
    mirror_,
    padded_double,
    shifted_cholesky,
)
from .._math.memory import require, rows_per_chunk
from .base import Curvature, Posterior, Root, SumsForm

_REMEDY = (
    'Use hessian_structure="kron", "diag" or "lowrank", or fewer weights: the last layer or a '
    "subnetwork."
)
# Up to this many output units, as in a head, one product per pair of units beats dense rows.
_FEW_UNITS = 4
# A solve loses about as many digits as the factor's least relative pivot lacks. Below this one,
# float32 would leave fewer than three, so the factor stays in float64.
_LEAST_PIVOT = 1e-4
# Eigenvalues are exact to a rounding of the largest. Past this condition number that shows in the
# log-determinant, which then comes from a Cholesky factor, whatever the scales of the weights.
_MOST_CONDITION = 1e9


def _span(start: int, index: int, size: int) -> slice:
    """Return the ``index``-th run of ``size`` entries from ``start`` on."""
    return slice(start + index * size, start + (index + 1) * size)


class FullPosterior(Posterior):
    """A posterior given by the Cholesky factors of the diagonal blocks of its precision.

    ``factor`` is ``(groups, p, p)``, for ``groups`` blocks of ``p`` weights, and ``order``
    ``(groups, p)`` has the indices of each block's weights in the parameter vector.
    """

    def __init__(self, factor: Tensor, order: Tensor) -> None:
        self.factor = factor
        self.order = order

    def _solve(self, rows: Tensor, transpose: bool) -> Tensor:
        """Multiply ``rows`` by the inverse of the precision's Cholesky factor, or its transpose.

        ``rows`` is ``(..., blocks, weights per block)``, for the precision's diagonal blocks.
        """
        stacked = rows.reshape(-1, *self.order.shape).transpose(0, 1).to(self.factor.dtype)
        factor = self.factor.mT if transpose else self.factor
        solved = torch.linalg.solve_triangular(factor, stacked, upper=transpose, left=False)
        return solved.transpose(0, 1).reshape(rows.shape).to(rows.dtype)

    def inverse_factor(self) -> Tensor:
        """Return a root of each diagonal block of the covariance, each solved in float64."""
        root = self.factor.new_empty(self.factor.shape)
        eye = torch.eye(root.shape[1], dtype=torch.float64, device=root.device)
        for index, block in enumerate(self.factor):
            root[index] = torch.linalg.solve_triangular(block.double(), eye, upper=False).T
        return root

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
    """A dense curvature, stored as its diagonal blocks.

    ``sums`` holds one tensor, the stack of blocks ``(groups, P / groups, P / groups)``. ``groups``
    is ``K`` if each weight moves only one target, and else 1.
    """

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device, groups: int = 1) -> None:
        super().__init__(shapes, device, groups)
        self.check_size(self.size, device, groups)
        self._sums = [self._zeros(groups, self.size // groups, self.size // groups)]
        # Until `finish`, only the upper triangle is summed, and `_add_by_units` keeps each
        # parameter tensor's diagonal block in `_grams`.
        self._unfinished = False
        self._grams: dict[tuple[int, int, int], WeightedGrams] = {}

    @staticmethod
    def check_size(size: int, device: torch.device, groups: int = 1) -> None:
        """Raise unless the curvature, its factor and one block's precision fit in memory."""
        needed = 8 * (2 * groups + 1) * (size // groups) ** 2
        require(needed, device, f"A full posterior over {size:,} weights", _REMEDY)

    @property
    def order(self) -> Tensor:
        """The parameter indices of each diagonal block's weights, ``(blocks, P / blocks)``."""
        index = torch.arange(self.size, device=self.device)
        if self.groups == 1:
            return index.unsqueeze(0)
        parts = [
            part.reshape(shape[0] // self.groups, self.groups, -1).transpose(0, 1).flatten(1)
            for part, shape in zip(index.split(self.sizes), self.shapes)
        ]
        return torch.cat(parts, 1)

    def matrix(self) -> Tensor:
        """Return the curvature as one dense matrix, ``(P, P)``."""
        if self.groups == 1:
            return self.sums[0][0]
        self.check_size(self.size, self.device)
        matrix = self._zeros(self.size, self.size)
        order = self.order
        matrix[order.unsqueeze(2), order.unsqueeze(1)] = self.sums[0]
        return matrix

    def layout(self) -> SumsForm:
        return (self.groups,)

    def conform(self, layouts: Iterable[SumsForm]) -> None:
        if self.groups > 1 and any(layout != self.layout() for layout in layouts):
            self._sums = [self.matrix().unsqueeze(0)]
            self.groups = 1

    def merge(self, other: Curvature) -> None:
        assert isinstance(other, FullCurvature)
        self.conform([other.layout()])
        if other.groups == self.groups:
            self.sums[0] += other.sums[0]
        else:
            self.sums[0] += other.matrix()

    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        self.conform([(jacobian.groups,)])
        self._unfinished = True
        if self.groups != jacobian.groups or (self.groups == 1 and jacobian.units > _FEW_UNITS):
            for rows in jacobian.double().dense_chunks():
                rows = rows.flatten(0, 2)
                add_upper_(self._sums[0][0], rows, rows)
        else:
            for chunk in jacobian.chunks(jacobian.units**2 // 4):
                self._add_by_units(chunk)

    def _add_by_units(self, jacobian: Jacobian) -> None:
        """Add the outer products of the Jacobian's gradients, without writing the gradients out.

        The block of two output units ``u`` and ``v`` is ``sum_n (g_u . g_v) a_u a_v^T``, for their
        output gradients ``g`` and their layers' inputs ``a``.
        """
        positions = jacobian.shape[0]
        ones = self._zeros(positions, 1) + 1
        starts = accumulate((block.width for block in jacobian.blocks), initial=0)
        blocks = []
        for start, (grads, block_inputs) in zip(starts, jacobian.blocks):
            grads = grads.double().reshape(positions, -1, self.groups, grads.shape[-1])
            inputs = ones if block_inputs is None else padded_double(block_inputs)
            blocks.append((start, grads, inputs))

        for index, (start, grads, inputs) in enumerate(blocks):
            # The parameter tensor's block with itself.
            units = grads.unbind(-1)
            size = inputs.shape[1]
            pairs = combinations_with_replacement(units, 2)
            weights = torch.cat([(first * second).sum(1).T for first, second in pairs])
            key = (start, len(units), size)
            if key not in self._grams:
                self._grams[key] = WeightedGrams(size, len(weights), self.device)
            self._grams[key].add(inputs, weights)

            # Its blocks with the later parameter tensors.
            for other_start, other_grads, other_inputs in blocks[index + 1 :]:
                step = rows_per_chunk(other_inputs.numel())
                for u, v in product(range(len(units)), range(other_grads.shape[-1])):
                    rows = _span(start, u, size)
                    columns = _span(other_start, v, other_inputs.shape[1])
                    weights = (units[u] * other_grads[..., v]).sum(1).T.unsqueeze(1)
                    for total, weight in zip(self._sums[0].split(step), weights.split(step)):
                        total[:, rows, columns] += ((weight * other_inputs.T) @ inputs).mT

    def finish(self) -> None:
        if not self._unfinished:
            return
        for (start, units, size), grams in self._grams.items():
            for pair, (u, v) in enumerate(combinations_with_replacement(range(units), 2)):
                block = self._sums[0][:, _span(start, u, size), _span(start, v, size)]
                grams.add_to_(block, _span(0, pair, self.groups))
        self._grams.clear()
        mirror_(self._sums[0])
        self._unfinished = False

    @cached_property
    def _eigenvalues(self) -> Tensor:
        """The eigenvalues of each diagonal block, ascending, ``(blocks, P / blocks)``."""
        return torch.stack([torch.linalg.eigvalsh(block) for block in self.sums[0]]).clamp(min=0)

    def _with_priors(self, prior: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the curvature's diagonal blocks and their prior precisions, a few at a time."""
        step = rows_per_chunk(self.sums[0][0].numel())
        return zip(self.sums[0].split(step), prior.expand(self.size)[self.order].split(step))

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        grouped = offset[self.order].unsqueeze(1)
        return scale * (grouped @ self.sums[0] * grouped).sum() + (prior * offset.square()).sum()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        if len(prior) == 1:  # One decomposition then serves a whole search over the prior.
            values = scale * self._eigenvalues + prior
            if (values[:, -1] < _MOST_CONDITION * values[:, 0]).all():
                return values.log().sum()
        pairs = self._with_priors(prior)
        return torch.stack([ShiftedLogDet.apply(part, scale, shift) for part, shift in pairs]).sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> FullPosterior:
        factor = self._factor(prior, scale, dtype)
        if dtype != torch.float64:
            pivots = factor.diagonal(0, -2, -1) / torch.linalg.vector_norm(factor, dim=-1)
            if not pivots.min() >= _LEAST_PIVOT:
                del factor
                factor = self._factor(prior, scale, torch.float64)
        return FullPosterior(factor, self.order)

    def _factor(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        """Return the Cholesky factor of each block of the posterior precision, in ``dtype``."""
        factor = torch.empty_like(self.sums[0], dtype=dtype).mT
        start = 0
        for part, shift in self._with_priors(prior):
            factor[start : start + len(part)] = shifted_cholesky(part, scale, shift)
            start += len(part)
        return factor
