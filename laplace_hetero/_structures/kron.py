"""One Kronecker product ``G (x) A`` per weight tensor, and one exact block per vector.

A layer that acts on each row, pixel or time step alone gets the usual KFAC factors: ``G`` sums the
outer products of its output gradients, and ``A`` averages those of its inputs. Any other weight (a
convolution, a recurrent or a tied weight) has a per-row gradient matrix ``J``, and gets
``G = sum J J^T`` and ``A = sum J^T J / sum |J|^2``, which keep both partial traces of its block.

Sums of the two forms do not add. The partial-trace form can hold any Kronecker product, so it is
the one that is kept where they meet.

If targets are missing in different rows, each target of a head gets an ``A`` from its own rows.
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
from .base import Curvature, Posterior, Root, SumsForm, product_dtype
from .kron_sums import Factors, OuterSums, TraceSums, layer_counts

# A rotation's rounding error grows with the root of the posterior's condition number. Above this
# one, float32 would leave fewer than three digits, so the eigenbasis stays in float64.
_MOST_CONDITION = 1e8
_REMEDY = 'Use hessian_structure="diag", or freeze the widest layers.'


def rotated(matrices: Tensor, right: Tensor) -> Tensor:
    """Multiply ``matrices`` ``(..., O, I)`` by an input factor's eigenvectors ``right`` ``(I, I)``.

    The factor is the Kronecker factor for the ``I`` inputs of a layer with ``O`` outputs. If
    ``right`` is ``(K, I, I)``, with one matrix per target, row ``u K + k`` takes ``right[k]``.
    """
    if right.ndim == 2:
        return matrices @ right
    by_target = torch.unflatten(matrices, -2, (-1, right.shape[0]))
    return torch.einsum("...uki,kij->...ukj", by_target, right).flatten(-3, -2)


def unit_variances(inputs: Tensor, right: Tensor, variance: Tensor) -> Tensor:
    """Return the posterior variances ``(N, O)`` of a layer's ``O`` outputs, under KFAC.

    The outputs are taken in the eigenbasis of the output factor. ``inputs`` is ``(N, I)``.
    ``right`` has the input factor's eigenvectors, ``(I, I)`` or one such matrix per target, and
    ``variance`` ``(O, I)`` has the weights' variances in the Kronecker eigenbasis.
    """
    squares = (inputs @ right).square()
    if right.ndim == 2:
        return squares @ variance.T
    by_target = torch.unflatten(variance, 0, (-1, right.shape[0]))
    return torch.einsum("kni,uki->nuk", squares, by_target).flatten(1)


class _Eigenbasis(NamedTuple):
    """One parameter tensor's posterior, which is diagonal in a Kronecker eigenbasis.

    For a layer with ``O`` outputs and ``I`` inputs, ``left`` ``(O, O)`` has the eigenvectors of
    KFAC's output-gradient factor, and ``right`` ``(I, I)`` those of its input factor, or
    ``(K, I, I)`` with one set for each target. ``variance`` ``(O, I)`` is the diagonal.
    """

    left: Tensor
    right: Tensor
    variance: Tensor

    def whiten(self, rows: Tensor) -> Tensor:
        matrices = rows.unflatten(-1, self.variance.shape).to(self.left.dtype)
        whitened = rotated(self.left.T @ matrices, self.right) * self.variance.sqrt()
        return whitened.flatten(-2).to(rows.dtype)

    def colour(self, noise: Tensor) -> Tensor:
        matrices = noise.unflatten(-1, self.variance.shape) * self.variance.sqrt()
        return rotated(self.left @ matrices, self.right.mT).flatten(-2).to(noise.dtype)

    def root(self, block: Block, by_target: bool) -> Tensor:
        """Return this parameter tensor's columns of a root of the covariance ``J Sigma J^T``.

        ``block`` is its part of the Jacobian ``J``. If ``by_target``, the block holds only each
        target's own output units.
        """
        grads, inputs = block
        if inputs is None and self.variance.shape[1] > 1:
            return self.whiten(grads)

        units = grads.to(self.left.dtype)
        if by_target:
            left = self.left.unflatten(0, (-1, grads.shape[2]))
            units = torch.einsum("nrku,uko->nrko", units, left)
        else:
            units = units @ self.left

        variances = self.variance.T
        if inputs is not None:
            variances = unit_variances(inputs.to(self.left.dtype), self.right, self.variance)
        std = variances.clamp(min=torch.finfo(self.left.dtype).tiny).sqrt()
        return (units * std[:, None, None]).to(grads.dtype)


def _spectra_by_target(left: Tensor, right: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the eigenvalues and eigenvectors of KFAC factors with one input factor per target.

    ``left`` is the output-gradient factor, which is block-diagonal by target. Each block is
    decomposed alone, so that eigenvector ``u K + k`` belongs to target ``k``. ``right`` stacks the
    ``K`` input factors.
    """
    values = torch.empty_like(left[0])
    vectors = torch.zeros_like(left)
    targets = len(right)
    for target in range(targets):
        units = slice(target, None, targets)
        values[units], vectors[units, units] = graded_eigh(left[units, units])
    right_values, right_vectors = map(torch.stack, zip(*map(graded_eigh, right)))
    return [(values, vectors), (right_values.repeat(len(left) // targets, 1), right_vectors)]


class KronPosterior(Posterior):
    """A posterior with one independent, Kronecker-factored block for each parameter tensor."""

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
    """A Kronecker-factored curvature (KFAC).

    ``sums`` holds three tensors for each parameter in turn: the output-gradient factor ``G``, and
    the sum and the divisor whose ratio is the input factor ``A``. With ``damping``, the root of the
    prior precision is added to each factor, instead of the prior precision to their product.
    """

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
            _REMEDY,
        )
        self._sums = [
            part
            for left, right in sides
            for part in (self._zeros(left, left), self._zeros(right, right), self._zeros())
        ]
        self._sides = sides
        # Each form is summed apart until `finish`, so that the order of the batches has no effect.
        self._outer: dict[tuple[tuple[int, ...], int], OuterSums] = {}
        self._traces: dict[int, TraceSums] = {}

    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        for layer in jacobian.layers():
            dense = [i for i in layer if jacobian.blocks[i].inputs is None and self._is_matrix(i)]
            for index in dense:
                if index not in self._traces:
                    self._traces[index] = TraceSums(self._sides[index], self.device)
                self._traces[index].add(jacobian.blocks[index].grads)

            outer = tuple(index for index in layer if index not in dense)
            if outer:
                blocks = [jacobian.blocks[index] for index in outer]
                self._add_outer(outer, Jacobian(blocks, jacobian.by_target), weight)

    def _add_outer(self, indices: tuple[int, ...], layer: Jacobian, weight: Tensor | None) -> None:
        """Add the usual KFAC sums of one ``layer``, whose parameters have these ``indices``."""
        counts = None if weight is None else layer_counts(layer, weight)
        targets = 1 if counts is None else counts.shape[1]
        if (indices, targets) not in self._outer:
            sides = [self._sides[index] for index in indices]
            if targets > 1:
                size = 8 * 4 * targets * sum(right**2 for _, right in sides)
                require(size, self.device, f"Kronecker factors for {targets:,} targets", _REMEDY)
            self._outer[indices, targets] = OuterSums(sides, targets, self.device)
        self._outer[indices, targets].add(layer, counts)

    def finish(self) -> None:
        while self._outer:
            (layer, _), sums = self._outer.popitem()
            for index, factors in zip(layer, sums.factors()):
                self._include(index, factors, traces=False)
        while self._traces:
            index, traces = self._traces.popitem()
            self._include(index, traces.factors(), traces=True)

    def _is_matrix(self, index: int) -> bool:
        return len(self.shapes[index]) > 1

    def _include(self, index: int, more: Factors, traces: bool) -> None:
        """Add the Kronecker sums ``more`` to those of parameter ``index``, in a common form.

        ``traces`` says whether ``more`` holds the two partial traces of the parameter's curvature
        block, instead of the usual KFAC factors. Where the two forms meet, both become partial
        traces.
        """
        current = Factors._make(self._sums[3 * index : 3 * index + 3])
        if not self._is_matrix(index):
            more = more.for_targets(1)
        elif current.holds_traces() and not traces:
            more = more.as_traces()
        elif traces and not current.holds_traces():
            current = current.as_traces()
        targets = max(current.targets, more.targets)
        pairs = zip(current.for_targets(targets), more.for_targets(targets))
        self._sums[3 * index : 3 * index + 3] = [total.add_(part) for total, part in pairs]

    def _parameters(self) -> list[Factors]:
        return list(map(Factors, self.sums[0::3], self.sums[1::3], self.sums[2::3]))

    def layout(self) -> SumsForm:
        """Return a key for how each parameter's Kronecker factors are stored.

        An entry is the number of input factors, 1 or one per target. It is 0 if the factors are the
        partial traces of the parameter's curvature block, instead of the usual KFAC sums.
        """
        forms = []
        for index, factors in enumerate(self._parameters()):
            if self._is_matrix(index) and factors.holds_traces():
                forms.append(0)
            else:
                forms.append(factors.targets)
        return tuple(forms)

    def conform(self, layouts: Iterable[SumsForm]) -> None:
        sums: list[Tensor] = []
        for factors, targets, *others in zip(self._parameters(), self.layout(), *layouts):
            if targets and 0 in others:
                factors = factors.as_traces()
            elif targets:
                factors = factors.for_targets(max([targets, *others]))
            sums += factors
        self.sums = sums

    def load(self, sums: Sequence[Tensor], basis: Tensor | None) -> None:
        if len(sums) == len(self.sums):
            self.conform([tuple(divisor.numel() for divisor in sums[2::3])])
        super().load(sums, basis)

    def merge(self, other: Curvature) -> None:
        assert isinstance(other, KronCurvature)
        self.finish()
        for index, (factors, targets) in enumerate(zip(other._parameters(), other.layout())):
            self._include(index, factors, traces=not targets)

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter's KFAC factors: that of the output gradients, then of the inputs.

        The input factor of a vector, such as a bias, is ``[[1]]``.
        """
        pairs = []
        for sums in self._parameters():
            if sums.targets > 1:
                # A hidden layer can pass for a head in a few rows. Its `G` then links the units of
                # different targets, and it gets one `A` for all of them.
                owners = torch.arange(len(sums.left), device=self.device) % sums.targets
                if sums.left[owners != owners[:, None]].any():
                    sums = sums.for_targets(1)
            divisor = sums.divisor.clamp(min=1e-300)[..., None, None]
            pairs.append((sums.left, sums.right / divisor))
        return pairs

    @cached_property
    def spectra(self) -> list[list[tuple[Tensor, Tensor]]]:
        """For each parameter, the eigendecompositions of its output and its input factor."""
        spectra: list[list[tuple[Tensor, Tensor]]] = []
        previous = None
        for left, right in self.factors():
            shared = previous is not None and torch.equal(left, previous)  # A weight and its bias.
            if right.ndim > 2:
                spectra.append(_spectra_by_target(left, right))
            elif shared:
                spectra.append([spectra[-1][0], graded_eigh(right)])
            else:
                spectra.append([graded_eigh(left), graded_eigh(right)])
            previous = left
        return spectra

    def _precisions(self, prior: Tensor, scale: float) -> Iterator[Tensor]:
        """Yield the eigenvalues ``(outputs, inputs)`` of each parameter's posterior precision."""
        prior = prior.expand(self.size)
        starts = accumulate(self.sizes, initial=0)
        for ((left, _), (right, _)), shape, start in zip(self.spectra, self.shapes, starts):
            if self.damping and len(shape) > 1:
                root = prior[start].sqrt()
                yield (scale**0.5 * left + root).unsqueeze(1) * (scale**0.5 * right + root)
            else:
                yield scale * (left.unsqueeze(1) * right) + prior[start]

    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        parts = zip(self.spectra, self._precisions(prior, scale), offset.split(self.sizes))
        terms = [
            (rotated(left.T @ part.reshape(precision.shape), right).square() * precision).sum()
            for ((_, left), (_, right)), precision, part in parts
        ]
        return torch.stack(terms).sum()

    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        return torch.stack([part.log().sum() for part in self._precisions(prior, scale)]).sum()

    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> KronPosterior:
        bases = []
        for ((_, left), (_, right)), precision in zip(self.spectra, self._precisions(prior, scale)):
            variance = 1 / precision
            is_well_conditioned = variance.max() < _MOST_CONDITION * variance.min()
            basis_dtype = product_dtype(variance, dtype) if is_well_conditioned else torch.float64
            bases.append(
                _Eigenbasis(left.to(basis_dtype), right.to(basis_dtype), variance.to(basis_dtype))
            )
        return KronPosterior(bases)
