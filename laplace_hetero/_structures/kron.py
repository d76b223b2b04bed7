"""One Kronecker product ``G (x) A`` per weight tensor, and one exact block per vector.

A layer that acts on each output position alone gets the usual KFAC factors: ``G`` sums the outer
products of its output gradients, and ``A`` averages those of its inputs. Any other weight (a
convolution, a recurrent or a tied weight) has a per-row gradient matrix ``J``, and gets
``G = sum J J^T`` and ``A = sum J^T J / sum |J|^2``, which keep both partial traces of its block.

Sums of the two forms do not add. The partial-trace form can hold any Kronecker product, so it is
the one that is kept where they meet.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Block, Jacobian
from .._math.linalg import graded_eigh
from .._math.memory import require
from .base import Curvature, Layout, Posterior, Root, product_dtype, scaled_root
from .kron_sums import Factors, OuterSums, TraceSums

# A rotation's rounding is magnified by the root of the ratio among the variances. Above this
# ratio float32 would leave fewer than three digits, so the eigenbasis stays in float64.
_MOST_CONDITION = 1e8


class _Eigenbasis(NamedTuple):
    """One parameter's eigenvectors, ``(O, O)`` and ``(I, I)``, and its variances ``(O, I)``."""

    left: Tensor
    right: Tensor
    variance: Tensor

    def whiten(self, rows: Tensor) -> Tensor:
        matrices = rows.unflatten(-1, self.variance.shape).to(self.left.dtype)
        whitened = self.left.T @ matrices @ self.right * self.variance.sqrt()
        return whitened.flatten(-2).to(rows.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        matrices = noise.unflatten(-1, self.variance.shape) * self.variance.sqrt()
        return (self.left @ matrices @ self.right.T).flatten(-2).to(noise.dtype)

    def root(self, block: Block, by_target: bool) -> Tensor:
        grads, inputs = block
        if inputs is None and len(self.right) > 1:
            return self.whiten(grads)
        left = self.left.unflatten(0, (-1, grads.shape[2] if by_target else 1))
        units = grads.to(left.dtype)
        rotated = torch.einsum("nrku,uko->nrko", units, left) if by_target else units @ self.left
        inputs = None if inputs is None else inputs.to(left.dtype) @ self.right
        return scaled_root(rotated, inputs, self.variance, by_target=False).to(grads.dtype)


class KronPosterior(Posterior):
    def __init__(self, bases: list[_Eigenbasis]) -> None:
        self.bases = bases
        self.sizes = [basis.variance.numel() for basis in bases]

    def whiten(self, rows: Tensor) -> Tensor:
        return torch.cat([b.whiten(r) for b, r in zip(self.bases, rows.split(self.sizes, -1))], -1)

    def colour(self, noise: Tensor) -> Tensor:
        return torch.cat([b.colour(n) for b, n in zip(self.bases, noise.split(self.sizes, -1))], -1)

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        for chunk in jacobian.chunks(jacobian.units * jacobian.groups):
            parts = [b.root(block, chunk.by_target) for b, block in zip(self.bases, chunk.blocks)]
            yield Root(torch.cat(parts, -1))


class KronCurvature(Curvature):
    """``sums`` holds, for each parameter in turn, ``G``, the sum behind ``A``, and its divisor."""

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        device: torch.device,
        groups: int = 1,
        damping: bool = False,
    ) -> None:
        super().__init__(shapes, device)
        self.damping = damping
        sides = [(shape[:1].numel(), shape[1:].numel()) for shape in shapes]
        require(
            8 * 4 * sum(left**2 + right**2 for left, right in sides),
            device,
            f"Kronecker factors of up to {max(map(max, sides)):,} rows",
            'Use hessian_structure="diag", or freeze the widest layers.',
        )
        self._sums = [
            part
            for left, right in sides
            for part in (self._zeros(left, left), self._zeros(right, right), self._zeros())
        ]
        self._sides = sides
        # Each form is summed apart until `finish`, so that the order of the batches has no effect.
        self._outer: dict[tuple[int, ...], OuterSums] = {}
        self._traces: dict[int, TraceSums] = {}

    def add(self, jacobian: Jacobian, counts: Tensor | None = None) -> None:
        for layer in jacobian.layers():
            dense = [i for i in layer if jacobian.blocks[i].inputs is None and self._is_matrix(i)]
            for index in dense:
                if index not in self._traces:
                    self._traces[index] = TraceSums(self._sides[index], self.device)
                self._traces[index].add(jacobian.blocks[index].grads)
            if outer := tuple(index for index in layer if index not in dense):
                if outer not in self._outer:
                    self._outer[outer] = OuterSums([self._sides[i] for i in outer], self.device)
                blocks = [jacobian.blocks[index] for index in outer]
                self._outer[outer].add(Jacobian(blocks, jacobian.by_target), counts)

    def finish(self) -> None:
        while self._outer:
            layer, sums = self._outer.popitem()
            for index, factors in zip(layer, sums.factors()):
                self._include(index, factors, traces=False)
        while self._traces:
            index, traces = self._traces.popitem()
            self._include(index, traces.factors(), traces=True)

    def _is_matrix(self, index: int) -> bool:
        return len(self.shapes[index]) > 1

    def _include(self, index: int, more: Factors, traces: bool) -> None:
        """Add to one parameter's sums; ``traces`` says whether ``more`` are partial traces."""
        own = Factors._make(self._sums[3 * index : 3 * index + 3])
        if self._is_matrix(index) and own.holds_traces() != traces:
            if traces:
                own.to_traces_()
            else:
                more = Factors._make(part.clone() for part in more)
                more.to_traces_()
        for total, part in zip(own, more):
            total += part

    def _parameters(self) -> list[Factors]:
        return list(map(Factors, self.sums[0::3], self.sums[1::3], self.sums[2::3]))

    def layout(self) -> Layout:
        """Return, for each parameter, whether it is in the partial-trace form."""
        parameters = enumerate(self._parameters())
        return tuple(self._is_matrix(index) and own.holds_traces() for index, own in parameters)

    def conform(self, layouts: Iterable[Layout]) -> None:
        for factors, own, *others in zip(self._parameters(), self.layout(), *layouts):
            if any(others) and not own:
                factors.to_traces_()

    def merge(self, other: Curvature) -> None:
        assert isinstance(other, KronCurvature)
        self.finish()
        for index, (factors, traces) in enumerate(zip(other._parameters(), other.layout())):
            self._include(index, factors, bool(traces))

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Return ``(G, A)`` for each parameter. ``A`` is ``[[1]]`` for a vector."""
        return [(left, right / n.clamp(min=1e-300)) for left, right, n in self._parameters()]

    @cached_property
    def spectra(self) -> list[list[tuple[Tensor, Tensor]]]:
        """The eigenvalues and eigenvectors of each of ``factors()``."""
        spectra: list[list[tuple[Tensor, Tensor]]] = []
        previous = None
        for left, right in self.factors():
            shared = previous is not None and torch.equal(left, previous)  # A weight and its bias.
            spectra.append([spectra[-1][0] if shared else graded_eigh(left), graded_eigh(right)])
            previous = left
        return spectra

    def _precisions(self, prior: Tensor, scale: float) -> Iterator[Tensor]:
        prior = prior.expand(self.size)
        starts = accumulate(self.sizes, initial=0)
        for ((left, _), (right, _)), shape, start in zip(self.spectra, self.shapes, starts):
            if self.damping and len(shape) > 1:
                root = prior[start].sqrt()
                yield torch.outer(scale**0.5 * left + root, scale**0.5 * right + root)
            else:
                yield scale * torch.outer(left, right) + prior[start]

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        parts = zip(self.spectra, self._precisions(prior, scale), offset.split(self.sizes))
        terms = [
            ((left.T @ part.reshape(precision.shape) @ right).square() * precision).sum()
            for ((_, left), (_, right)), precision, part in parts
        ]
        return torch.stack(terms).sum()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return torch.stack([part.log().sum() for part in self._precisions(prior, scale)]).sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> KronPosterior:
        bases = []
        for ((_, left), (_, right)), precision in zip(self.spectra, self._precisions(prior, scale)):
            variance = 1 / precision
            mild = variance.max() < _MOST_CONDITION * variance.min()
            kept = product_dtype(variance, dtype) if mild else torch.float64
            bases.append(_Eigenbasis(left.to(kept), right.to(kept), variance.to(kept)))
        return KronPosterior(bases)
