"""A network's predictions under a Gaussian posterior, batch by batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn
from torch.func import vmap

from .._math.exact import GaussianOutputs
from .._math.heads import NaturalHeteroscedasticHead
from .._math.jacobian import Jacobian
from .._math.memory import require, rows_per_chunk
from .._math.natural import count_targets, mean_and_precision
from .._network.batches import progress
from .._network.calling import run
from .._network.copies import replicate
from .._network.head import HeadReader
from .._network.inputs import Inputs, copied, tensors
from .._network.network import Network
from .._network.readout import summaries
from .._network.tracer import Chunk, Tracer
from .._structures import Posterior, Root
from .._structures.full import FullPosterior
from .._structures.head_variance import HeadMoments

# The most weight draws in one vectorized forward pass, which bounds its memory.
_DRAWS_PER_PASS = 32
# The number of positions that the noise model takes at a time, so that its work fits the cache.
NOISE_POSITIONS = 2048
# From this many feature values on, a triangular solve beats the head's dense root.
_LEAST_FOR_A_SOLVE = 2**16
_NO_HEAD = (
    'method="exact" needs a model whose output is that of one '
    "laplace_hetero.NaturalHeteroscedasticHead. "
    'Use method="linearized" or "sampling".'
)
# The tensors of one result, most often the mean, the noise variance and the epistemic variance.
TensorTuple = tuple[Tensor, ...]
# The noise model of a network that predicts only a mean. It maps the network's readout features to
# the noise's parameters, which a result then holds in place of the noise variance.
Noise = Callable[[Tensor], Tensor] | None


@dataclass
class PredictedRows:
    """The rows of a prediction, kept for later joint draws: each chunk's inputs or its Jacobian.

    ``by_target`` says whether, in every chunk, each weight affected only one target.
    """

    chunks: list[Inputs | Jacobian] = field(default_factory=list)
    by_target: bool = True


class TooWideError(ValueError):
    """A prediction overflowed although its inputs and the model's own outputs are sound."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} overflowed: the posterior is too wide there, or the precision too "
            'small. Use method="linearized", raise `prior_precision`, or set `min_precision`.'
        )


def join(pieces: Iterable[TensorTuple], axis: int = 0) -> TensorTuple:
    """Join tuples of tensors into one, by concatenating their first items, their second, etc."""
    listed = list(pieces)
    if not listed:
        raise ValueError("There are no rows to predict. Check the input or the loader.")
    if len(listed) == 1:
        return listed[0]
    return tuple(torch.cat(column, axis) for column in zip(*listed))


def require_result(network: Network, elements: int, what: str) -> None:
    """Raise if a result of ``elements`` numbers cannot fit in memory; ``what`` names the result."""
    remedy = "Pass fewer rows, or ask for marginals: `diagonal_output=True`, `joint=False`."
    require(2 * elements * network.dtype.itemsize, network.device, what, remedy)


def _variance(root: Root) -> TensorTuple:
    """Return the variances ``(N, K)`` from a square root of the predictions' covariance."""
    return (root.values.square().sum(-1).squeeze(1),)


def _covariance(root: Root) -> TensorTuple:
    """Return the targets' covariances ``(N, K, K)`` from a square root of those covariances."""
    if root.by_target or root.values.shape[2] == 1:  # A batch of 1 x 1 products would be slow.
        return (torch.diag_embed(_variance(root)[0]),)
    values = root.values.squeeze(1)
    return (values @ values.mT,)


def _pair_moments(root: Root) -> TensorTuple:
    """Return the variances and the covariance of each target's two linear outputs of the head.

    ``root`` is a square root of their posterior covariance, with the two outputs on axis 1.
    """
    first, second = root.values.unbind(1)
    return first.square().sum(-1), second.square().sum(-1), (first * second).sum(-1)


def _check_result(parts: TensorTuple, index: int) -> None:
    """Raise unless the results for the batch numbered ``index`` are finite."""
    if not all(part.isfinite().all() for part in parts):
        raise TooWideError(f"The prediction for batch {index}")


class Predictor:
    """Computes a network's predictions under a Gaussian posterior, for the batches of one call.

    Parameters
    ----------
    tracer : Tracer
        Runs the network in chunks of rows, and gives their Jacobians.
    posterior : Posterior
        The Gaussian posterior over the weights.
    shift : Tensor or None
        A step ``(P,)`` in the weights that moves the linearized mean.
    head_moments : callable
        Returns None, or a closed form from the input and output of the final head's Linear to
        the linearized moments. That takes fewer operations than the Jacobian, and more memory.
    noise : callable, optional
        The noise model, for a network that predicts only a mean.
    kept : PredictedRows, optional
        Is filled with the rows' inputs or Jacobians, for later draws.
    """

    def __init__(
        self,
        tracer: Tracer,
        posterior: Posterior,
        shift: Tensor | None,
        head_moments: Callable[[], HeadMoments | None],
        noise: Noise = None,
        kept: PredictedRows | None = None,
    ) -> None:
        self.tracer = tracer
        self.network = tracer.network
        self.noise = noise
        self.kept = kept
        self.posterior = posterior
        self.shift = shift
        self.head_moments = head_moments

    def _numbered(self, batches: Iterable[Inputs]) -> Iterator[tuple[int, Inputs]]:
        """Yield each batch that has any rows, with its index."""
        return ((index, x) for index, x in enumerate(batches) if self.network.batches.rows(x))

    def over_chunks(
        self,
        batches: Iterable[Inputs],
        method: Callable[[Chunk], TensorTuple],
        tracer: Tracer | None = None,
    ) -> TensorTuple:
        """Apply ``method`` to each chunk of rows, and join the results, which must be finite."""
        results = []
        tracer = tracer or self.tracer
        kept = self.kept

        def work(chunk: Chunk) -> tuple[tuple[TensorTuple, object], TensorTuple]:
            parts = method(chunk)
            rows = None
            if kept is not None:
                rows = self._smaller_form(chunk, tracer)
            return (parts, rows), parts

        for index, x in self._numbered(batches):
            for (parts, rows), finite in tracer.map(work, x, index):
                if not finite:
                    _check_result(parts, index)
                results.append(parts)
                if kept is not None:
                    kept.chunks.append(rows)
                    kept.by_target &= tracer.by_target
        return join(results)

    def _smaller_form(self, chunk: Chunk, tracer: Tracer) -> Inputs | Jacobian:
        """Return what to store of a chunk of rows, so that joint draws can be made later.

        That is a copy of its inputs or, for a last-layer posterior, its Jacobian if that is
        smaller.
        """
        size = chunk.output.shape[:-1].numel() * self.network.size
        can_keep_jacobian = self.network.last_layer and tracer is self.tracer
        if can_keep_jacobian and size < sum(part.numel() for part in tensors(chunk.x)):
            return self._jacobian(chunk).copied()
        return copied(chunk.x)

    def _jacobian(self, chunk: Chunk) -> Jacobian:
        """Return the Jacobian of a chunk of rows' predicted means, in the posterior's weights."""
        output = chunk.output.flatten(0, -2).to(self.network.dtype)
        return chunk.jacobian(self.network.layout.mean_direction(output), False)

    def over_kept(self, kept: PredictedRows, reduce: Callable[[Jacobian], TensorTuple]) -> Tensor:
        """Apply ``reduce`` to the mean's Jacobian of rows predicted earlier, and join the results.

        For each chunk of those rows, ``kept`` has the Jacobian, or the inputs to compute it from.
        """

        def reduced(rows: Inputs | Jacobian) -> TensorTuple:
            if isinstance(rows, Jacobian):
                return reduce(rows)
            return self.over_chunks([rows], lambda chunk: reduce(self._jacobian(chunk)))

        return join(map(reduced, kept.chunks))[0]

    def linearize(self, chunk: Chunk, reduce: Callable[[Jacobian], TensorTuple]) -> TensorTuple:
        """Return a chunk's mean, its noise, and the tensors ``reduce(Jacobian of the mean)``."""
        network = self.network
        output = chunk.output.flatten(0, -2).to(network.dtype)
        if not network.is_natural and output.shape[-1] != network.layout.width:
            raise ValueError(
                f"The fit had {network.layout.width} outputs on the targets' axis, but this input "
                f"gives {output.shape[-1]}. Pass inputs with the axes of the fit's."
            )

        mean = network.layout.mean(output)
        jacobian = self._jacobian(chunk)
        if network.is_natural:
            noise = _noise_variance(mean_and_precision(output)[1])
        elif self.noise is None:
            noise = torch.zeros_like(mean)
        else:
            pieces = self._covariates(chunk, jacobian).flatten(0, -2).split(NOISE_POSITIONS)
            noise = torch.cat([self.noise(piece) for piece in pieces]).to(mean.dtype)

        if self.shift is not None:
            blocks = jacobian.chunks(jacobian.units * jacobian.groups)
            moves = [block.times(self.shift.unsqueeze(1)) for block in blocks]
            mean = mean + torch.cat(moves).view_as(mean).to(mean.dtype)
        results = mean, noise, *reduce(jacobian)
        return tuple(part.reshape(*chunk.output.shape[:-1], *part.shape[1:]) for part in results)

    def _covariates(self, chunk: Chunk, jacobian: Jacobian) -> Tensor:
        """Return the noise model's input features for each row, pixel or time step of a chunk."""
        readout = self.network.readout
        names = self.network.names
        return readout.covariates(
            readout.features(chunk.seen, chunk.x, chunk.output, jacobian, names)
        )

    def summaries(self, chunk: Chunk) -> TensorTuple:
        """Return one vector for each row, which summarizes the noise model's input features."""
        covariates = self._covariates(chunk, self._jacobian(chunk))
        return (summaries(covariates, chunk.x, self.network.readout.axes),)

    def _reduce(self, reduce: Callable[[Root], TensorTuple], jacobian: Jacobian) -> TensorTuple:
        """Apply ``reduce`` to a square root of ``J Sigma J^T`` for each chunk of rows, and join.

        ``J`` is the ``jacobian``, and ``Sigma`` the posterior covariance of the weights.
        """
        return join(map(reduce, self.posterior.roots(jacobian)))

    def marginals(self, chunk: Chunk) -> TensorTuple:
        """Return the linearized mean, noise and epistemic variance, each ``(..., K)``."""
        head = chunk.head
        if head is not None:
            small = rows_per_chunk(head.features.numel() * count_targets(head.f) ** 2) > 1
            if isinstance(self.posterior, FullPosterior):
                small = small and head.features.numel() < _LEAST_FOR_A_SOLVE
            if small:
                moments = self.head_moments()
                if moments is not None:
                    return moments.forward(head.features, head.f)
        return self.linearize(chunk, partial(self._reduce, _variance))

    def covariances(self, chunk: Chunk) -> TensorTuple:
        """Return the mean, the noise, and the targets' epistemic covariance ``(..., K, K)``."""
        mean = self.network.layout.mean(chunk.output)
        if mean.shape[-1] == 1:
            mean, noise, variance = self.marginals(chunk)
            return mean, noise, variance.unsqueeze(-1)
        require_result(
            self.network, mean.numel() * mean.shape[-1], "The covariance between the targets"
        )
        return self.linearize(chunk, partial(self._reduce, _covariance))

    def _dense(self, change: Callable[[Tensor], Tensor], jacobian: Jacobian) -> TensorTuple:
        """Return the Jacobian as a dense ``(N, K, P)``, after the linear map ``change``."""
        size = jacobian.shape.numel()
        require_result(
            self.network, size * jacobian.width * jacobian.groups, f"A joint of {size:,} outputs"
        )
        return join((change(vectors).squeeze(1),) for vectors in jacobian.dense_chunks())

    def gradients(self, chunk: Chunk) -> TensorTuple:
        """Return the mean, the noise, and the mean's gradients ``(..., K, P)`` in the weights."""
        return self.linearize(chunk, partial(self._dense, lambda vectors: vectors))

    def whitened(self, chunk: Chunk) -> TensorTuple:
        """Return the mean, the noise, and a root ``(..., K, P)`` of the epistemic covariance."""
        return self.linearize(chunk, self.whitened_vectors)

    def whitened_vectors(self, jacobian: Jacobian) -> TensorTuple:
        """Return ``J C``, where ``C C^T`` is the posterior covariance of the weights."""
        return self._dense(self.posterior.whiten, jacobian)

    def exact(self, batches: Iterable[Inputs]) -> GaussianOutputs:
        """Return the Gaussian posterior over the two linear outputs of the final head, per target.

        The head is a ``NaturalHeteroscedasticHead``, and these are its outputs before the link
        function makes natural parameters of them. Any earlier layers under the posterior are
        linearized.
        """
        network = self.network
        if len(network.heads) != 1:
            raise ValueError(_NO_HEAD)
        covers_only_head = self.tracer.head is not None
        reader = self.tracer.head or HeadReader(network.module, network.heads[0])

        def checked(x: Inputs) -> Inputs:
            if not covers_only_head and network.batches.rows(x):
                head = reader(network.moved(x))
                if head is None:
                    raise ValueError(_NO_HEAD)
            return x

        def moments(chunk: Chunk) -> TensorTuple:
            if chunk.head is not None:
                f = chunk.head.f
                jacobian = chunk.head.from_units(_selectors(f).mT)
            elif covers_only_head:
                raise ValueError(_NO_HEAD)
            else:
                f = chunk.output.to(network.dtype)
                jacobian = chunk.jacobian(_selectors(f), False)
            m1, m2 = f.chunk(2, -1)
            second_moments = self._reduce(_pair_moments, jacobian)
            return m1, m2, *(part.reshape(m1.shape) for part in second_moments)

        tracer = self.tracer
        if not covers_only_head:
            tracer = Tracer(_without_link(network))
        m1, m2, v1, v2, c = self.over_chunks(map(checked, batches), moments, tracer)
        return GaussianOutputs(m1, m2, v1, v2, c, reader.link)

    def sampled(
        self, batches: Iterable[Inputs], offsets: Tensor, show_progress: bool
    ) -> TensorTuple:
        """Return the mean and the noise variance under each weight draw, ``(S, ..., K)``."""
        results = []
        for index, x in self._numbered(batches):
            x = self.network.moved(x)
            mean, precision = mean_and_precision(self._draws(x, offsets, show_progress))
            parts = mean.to(offsets.dtype), _noise_variance(precision).to(offsets.dtype)
            if not math.isfinite(self.tracer.checksum(x, parts)):
                self.tracer.check_inputs_and_outputs(x, index)
                _check_result(parts, index)
            results.append(parts)
        return join(results, axis=1)

    def _draws(self, x: Inputs, offsets: Tensor, show_progress: bool) -> Tensor:
        """Return the natural parameters ``(S, ..., 2K)`` at the weights plus each of ``offsets``.

        If the posterior is over the final head alone, that head's input is computed once for all
        the draws.
        """
        network = self.network
        head = None
        if self.tracer.head is not None:
            head = self.tracer.head(x)
        if head is None:
            self.tracer.check_covered(x)
            return torch.cat(list(self._forward_draws(x, offsets, show_progress)))

        network.require_draws(len(offsets), head.f.numel())
        weight, *bias = offsets.split(network.sizes, -1)
        shift = head.features @ weight.reshape(-1, head.features.shape[-1]).T
        if bias:
            shift = shift + bias[0].flatten()
        shift = shift.unflatten(-1, (len(offsets), -1)).movedim(-2, 0)
        return head.link.natural(head.f + shift)

    def _forward_draws(self, x: Inputs, offsets: Tensor, show_progress: bool) -> Iterator[Tensor]:
        """Yield the outputs of whole forward passes at drawn weights, some draws at a time."""
        network = self.network
        module = replicate(network.module)

        def forward(offset: Tensor) -> Tensor:
            return run(module, x, network.shifted(offset))

        # Under vmap, the part of the model before the drawn weights runs once for many draws.
        step = 1
        if network.last_layer:
            step = min(_DRAWS_PER_PASS, rows_per_chunk(offsets.shape[1]))
        for number, chunk in enumerate(progress(offsets.split(step), show_progress, "Draws")):
            outputs = None
            if len(chunk) > 1:
                with suppress(RuntimeError, ValueError):  # No rule for vmap: a loop will do.
                    outputs = vmap(forward)(chunk)
            if outputs is None:
                outputs = torch.stack(list(map(forward, chunk)))
            if number == 0:
                network.require_draws(len(offsets), outputs[0].numel())
            yield outputs


def _noise_variance(precision: Tensor) -> Tensor:
    """Return the noise variance. A negative precision gives inf, which later checks refuse."""
    return precision.clamp(min=0).reciprocal()


def _selectors(f: Tensor) -> Tensor:
    """Return one-hot cotangents ``(N, 2, 2, K)`` that pick each target's first or second output.

    ``f`` ``(..., 2K)`` is the output of the head's Linear. Backpropagating them gives its Jacobian.
    """
    eye = torch.eye(2, dtype=f.dtype, device=f.device).unsqueeze(-1)
    return eye.expand(f.shape[:-1].numel(), 2, 2, count_targets(f))


def _linear_only(head: NaturalHeteroscedasticHead, features: Tensor) -> Tensor:
    return head.linear(features)


def _without_link(network: Network) -> Network:
    """Return a copy of the network whose head stops after its Linear, before the link function."""
    module = replicate(network.module)
    head: nn.Module = module.get_submodule(network.heads[0])
    vars(head)["forward"] = MethodType(_linear_only, head)
    return replace(network, module=module)
