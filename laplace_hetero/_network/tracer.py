"""Outputs and Jacobians of a network, by the cheapest route that is exact for it.

The routes are a closed form, if a final ``NaturalHeteroscedasticHead`` holds the whole posterior
(``head.py``); outer products, for linear layers that act on each row, pixel or time step alone
(``recorder.py``); and dense gradients for every other weight, row by row (``per_row.py``) or from
one recorded forward pass.

A few rows suggest each weight's route. Every later Jacobian is compared with autograd's gradient,
and where the two disagree, the routes are chosen again on those very rows.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._math.jacobian import Block, Jacobian
from .._math.memory import require, rows_per_chunk
from .._math.natural import check_sign, mean_and_precision
from .batches import check_finite
from .calling import twice_differentiable
from .checks import ROW_REMEDY, check_rows_first
from .copies import replicate
from .head import HeadPass, HeadReader
from .inputs import Inputs, take, tensors
from .last_layers import check_last_layers, unused_parameters
from .network import Network
from .per_row import backpack_rows, functional_rows
from .recorder import Recorder, Recording

T = TypeVar("T")
# A guess at how many activations a model makes of each input number.
_ACTIVATIONS_PER_INPUT = 8


class Chunk(NamedTuple):
    """Some ``rows`` of a batch: their input ``x``, and the ``output`` with the targets last.

    ``jacobian(directions, pooled)`` gives the per-row vector-Jacobian products in the weights, for
    the cotangents ``directions``; ``pooled`` sums them over the targets. ``head`` has the final
    head's input and outputs, if the Jacobian follows from those in closed form. ``seen`` has the
    layer activations that a noise model reads.
    """

    rows: slice
    x: Inputs
    output: Tensor
    jacobian: Callable[[Tensor, bool], Jacobian]
    head: HeadPass | None = None
    seen: Mapping[str, Tensor] = {}

    def moments(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the mean and the precision ``(N, K)`` of an output of natural parameters."""
        mean, precision = mean_and_precision(self.output.flatten(0, -2))
        return mean.to(dtype), precision.to(dtype)


class _Routes(NamedTuple):
    """How the parameters' gradients are computed, and how much memory a row needs.

    ``outer`` has the indices of the parameters whose gradients are outer products, and
    ``by_target`` says whether each weight moves one target alone. One row of ``input_size`` numbers
    needs about ``elements`` numbers for its Jacobian and its activations.
    """

    outer: list[int]
    by_target: bool
    elements: int
    input_size: int


class Tracer:
    """Differentiates a network, batch by batch. It keeps state, so it serves one call at a time.

    Parameters
    ----------
    network : Network
        What to differentiate.
    backpack : bool
        Whether every per-row gradient is to come from BackPACK.
    outer_products : bool
        Whether BackPACK's gradients are to be factored into outer products where that is exact.
    """

    def __init__(
        self, network: Network, backpack: bool = False, outer_products: bool = False
    ) -> None:
        self.network = network
        self.backpack = backpack
        self.outer_products = outer_products
        self.head: HeadReader | None = None
        if not backpack and network.sole_head is not None:
            self.head = HeadReader(network.module, network.sole_head)
        self._recorder: Recorder | None = None
        self._routes = _Routes([], False, 0, 1)
        self._vectorize = network.vectorizes
        self._disagreements: list[Tensor] = []

    def map(
        self, work: Callable[[Chunk], tuple[T, Sequence[Tensor]]], x: Inputs, index: int
    ) -> Iterator[tuple[T, bool]]:
        """Apply ``work`` to the input ``x`` of batch number ``index``, in chunks of bounded memory.

        ``work`` returns a result, and tensors to check for NaN and inf. Each result is yielded with
        whether those are known to be finite. Bad inputs and outputs raise. If a Jacobian disagreed
        with autograd, the way to compute each gradient is chosen again and ``work`` is repeated. A
        chunk synchronizes with the device once.
        """
        x = self.network.moved(x)
        for chunk, recording in self._chunks(x):
            result, to_check = work(chunk)
            total = self.checksum(chunk.x, to_check, chunk.head)
            if self._disagreements:
                any_disagreement = torch.cat(self._disagreements).any().to(total)
                value, disagrees = torch.stack([total, any_disagreement]).tolist()
            else:
                value = float(total)
                disagrees = False

            finite = math.isfinite(value)
            if not finite:
                self.check_inputs_and_outputs(chunk.x, index, chunk.output)
            if disagrees and recording is not None:
                self._choose_routes(recording, chunk.x, self._routes.outer, verify=True)
                result = work(chunk)[0]
                finite = False
            self._disagreements.clear()
            yield result, finite

    def checksum(self, x: Inputs, values: Sequence[Tensor], head: HeadPass | None = None) -> Tensor:
        """Return the sum of the inputs and the ``values``, which is finite only if they all are.

        ``head`` is the record of the final layer's pass. If ``x`` went straight into that layer, it
        is left out of the sum, since a NaN in it shows in the ``values``.
        """
        # An activation can hide a bad input, but one that goes straight into the head shows.
        if head is not None and head.features is x:
            inputs = []
        else:
            inputs = self.network.batches.real_inputs(x)
        if len(values) > 1 and all(value.shape == values[0].shape for value in values):
            values = [torch.stack(tuple(values))]
        first, *others = (value.sum() for value in (*values, *inputs))
        return sum(others, first).detach()

    def check_inputs_and_outputs(self, x: Inputs, index: int, output: Tensor | None = None) -> None:
        """Raise if the inputs or the model's outputs hold NaN or inf, or an invalid variance.

        It is called once a result for batch number ``index`` is found not finite, to name the
        cause.
        """
        network = self.network
        network.batches.check_inputs(x, index)
        if output is None:
            output = network.run(replicate(network.module), x)
        remedy = "Check the weights for NaN, and standardize inputs and targets against overflow."
        checked = output if network.is_natural else network.layout.mean(output)
        check_finite([checked], "model's outputs", index, remedy)
        try:
            if network.is_natural:
                check_sign(output)
            elif not output.isfinite().all():
                raise ValueError(
                    f"The model's {network.layout.spread} is negative or NaN. Check that `spread` "
                    "says what the model returns."
                )
        except ValueError as error:
            raise ValueError(f"In batch {index}: {error}") from None

    def check_covered(self, x: Inputs) -> None:
        """Raise if the rows ``x`` end in a last layer that the posterior does not cover."""
        network = self.network
        if network.discovered:
            check_last_layers(network.module, x, network.layout, network.names)

    def prepare(self, x: Inputs) -> bool:
        """Choose, on a few rows of ``x``, how to compute each parameter's per-row gradients.

        Return whether all of them are outer products of a layer's output gradient and its input.
        """
        network = self.network
        few = network.batches.few_rows(x)
        self.check_covered(few)
        unused = []
        if network.discovered:
            unused = unused_parameters(network.module, few, network.layout)
        self._recorder = Recorder(network, [n for n in unused if n not in network.names])
        self._choose_routes(self._record(few), few, range(len(network.names)), verify=False)
        return self.is_factored

    @property
    def is_factored(self) -> bool:
        """Whether every per-row gradient so far factored as output gradient times layer input."""
        return len(self._routes.outer) == len(self.network.names)

    @property
    def by_target(self) -> bool:
        """Whether, on all rows so far, each weight in the posterior affected only one target."""
        return self._routes.by_target

    def _chunks(self, x: Inputs) -> Iterator[tuple[Chunk, Recording | None]]:
        """Run the network on a batch in chunks of rows, and yield each with its recorded pass.

        If the Jacobian has a closed form, the batch is one chunk, and None replaces the recording.
        """
        network = self.network
        if self.head is not None:
            head = self.head(x)
            if head is not None:
                yield Chunk(slice(None), x, head.eta, head.jacobian, head), None
                return
        self.head = None
        if self._recorder is None:
            self.prepare(x)

        size = network.batches.rows(x)
        # These rows may be longer sequences or larger images than those that set the routes.
        growth = math.ceil(_input_size(x) / size / self._routes.input_size)
        step = rows_per_chunk(self._routes.elements * max(1, growth))
        for start in range(0, size, step):
            if step >= size:
                rows = slice(None)
                part = x
            else:
                rows = slice(start, start + step)
                part = take(x, size, rows)
            recording = self._record(part)
            if not {*self._routes.outer} <= {*recording.aligned()}:
                self._choose_routes(recording, part, self._routes.outer, verify=False)
            output = recording.output
            if not torch.is_grad_enabled():
                output = output.detach()
            jacobian = partial(self._jacobian, recording, part)
            yield Chunk(rows, part, output, jacobian, seen=recording.seen), recording

    def _record(self, x: Inputs) -> Recording:
        """Run the network on ``x``, and return the recorded pass with its autograd graph.

        Raise unless the output has the input's rows on axis 0, and depends on the weights that the
        posterior is over.
        """
        network = self.network
        assert self._recorder is not None
        with self._attention():
            recording = self._recorder(x)
        if network.batches.slices(x):
            check_rows_first(recording.output, network.batches.rows(x))
        if recording.uses_watched() or len(recording.aligned()) < len(network.names):
            self.check_covered(x)
        if not recording.output.requires_grad:
            raise ValueError(
                f"The model's output does not depend on the posterior's weights, such as "
                f"{network.names[-1]!r}. Choose other weights, or stop detaching the output."
            )
        return recording

    def _attention(self) -> AbstractContextManager[None]:
        """Return a context that turns off fused attention, if second derivatives may be needed."""
        if torch.is_grad_enabled() and not self.network.last_layer:
            return twice_differentiable()
        return nullcontext()

    @torch.no_grad()
    def _choose_routes(
        self, recording: Recording, x: Inputs, candidates: Sequence[int], verify: bool
    ) -> None:
        """Decide which of the ``candidates`` have per-row gradients that are outer products.

        The candidates are indices of parameters, and qualify if that form agrees with autograd on
        ``x``. With ``verify``, raise unless the whole Jacobian then agrees with autograd too.
        """
        network = self.network
        targets = recording.targets
        directions = _random_directions(recording, network.layout.parts)

        def passing(indices: list[int], by_target: bool) -> list[int]:
            blocks = recording.blocks(indices, directions, not by_target, by_target)
            failed = recording.disagreements(indices, Jacobian(blocks, by_target), directions)
            return [index for index, bad in zip(indices, failed.tolist()) if not bad]

        outer = [index for index in recording.aligned() if index in candidates]
        if outer:
            outer = passing(outer, by_target=False)
        by_target = (
            targets > 1
            and outer == list(range(len(network.names)))
            and network.columns is None
            and not self.backpack
            and all(len(weight) % targets == 0 for weight in network.weights)
            and passing(outer, by_target=True) == outer
        )

        size = network.batches.rows(x)
        positions = max(1, recording.positions // size)
        input_size = max(1, _input_size(x) // size)
        vectors = positions * network.layout.parts
        if not by_target:
            vectors *= targets
        elements = self._elements_per_row(outer, vectors, input_size)
        rows_at_once = size if verify else 1
        require(
            3 * network.dtype.itemsize * elements * rows_at_once,
            network.device,
            f"The Jacobian of {rows_at_once} x {positions * targets:,} outputs",
            'Use subset_of_weights="last_layer", smaller batches, or freeze more layers.',
        )

        self._routes = _Routes(outer, by_target, elements, input_size)
        if verify:
            self._verify(recording, x, directions)

    def _elements_per_row(self, outer: list[int], vectors: int, input_size: int) -> int:
        """Estimate how many numbers a row needs for its activations and ``vectors`` gradients.

        ``outer`` lists the parameters whose gradients are stored factored, as outer products, and
        ``input_size`` counts the numbers in one row of input.
        """
        network = self.network
        everything = list(range(len(network.names)))
        dense = [index for index in everything if self.backpack or index not in outer]
        width = sum(network.sizes[index] for index in dense)
        width += sum(len(network.weights[index]) for index in outer)
        if network.columns is not None:
            width += len(network.columns)
        elements = vectors * width
        if not network.last_layer or outer != everything:
            elements += _ACTIVATIONS_PER_INPUT * input_size
        return elements

    def _verify(self, recording: Recording, x: Inputs, directions: Tensor) -> None:
        """Raise unless the per-row gradients for the cotangents ``directions`` match autograd's.

        If they disagree under ``vmap``, it is turned off for good and they are tried once more.
        """
        while True:
            self._jacobian(recording, x, directions, pooled=True)
            if not self._disagreements.pop().any():
                return
            if not self._vectorize:
                raise ValueError(
                    f"The model's per-row gradients do not add up to its gradient. {ROW_REMEDY}"
                    + " BackPACK also fails on tied weights; use HeteroGGN." * self.backpack
                )
            self._vectorize = False  # One of vmap's rules may be at fault, and not the model.

    def _jacobian(
        self, recording: Recording, x: Inputs, directions: Tensor, pooled: bool
    ) -> Jacobian:
        """Return the per-row vector-Jacobian products with the cotangents ``directions``.

        They are kept as outer products where that is exact, and ``pooled`` sums them over the
        targets. Their comparison with autograd is stored, to be read with the chunk's other checks.
        """
        network = self.network
        routes = self._routes
        everything = list(range(len(network.names)))
        by_target = routes.by_target and not pooled
        outer = [] if self.backpack else routes.outer
        blocks = dict(zip(outer, recording.blocks(outer, directions, pooled, by_target)))
        dense = [index for index in everything if index not in blocks]
        if dense:
            blocks.update(zip(dense, self._dense_blocks(recording, x, dense, directions, pooled)))
        if self.backpack and self.outer_products:
            blocks.update(_as_outer_products(blocks, routes.outer, recording))

        jacobian = Jacobian([blocks[index] for index in everything], by_target)
        self._disagreements.append(recording.disagreements(everything, jacobian, directions))
        if network.columns is None:
            return jacobian
        return _select(jacobian, network)

    def _dense_blocks(
        self, recording: Recording, x: Inputs, indices: list[int], directions: Tensor, pooled: bool
    ) -> list[Block]:
        """Return dense per-row gradients of the parameters ``indices``, which do not factor.

        They are vector-Jacobian products with the cotangents ``directions``, summed over the
        targets if ``pooled``.
        """
        network = self.network
        # A last layer's recorded graph is short, so that running each row again would cost more.
        rerun_rows = network.is_natural or not (network.last_layer or network.layout.is_gradient)
        if not (self.backpack or (rerun_rows and network.batches.slices(x))):
            return [Block(part) for part in recording.dense(indices, directions, pooled)]

        names = [network.names[index] for index in indices]
        by_row = directions.unflatten(0, (network.batches.rows(x), -1))
        with self._attention():
            if self.backpack:
                rows = backpack_rows(network, names, x, by_row, pooled)
            else:
                rows = functional_rows(network, names, x, by_row, pooled, self._vectorize)
        return [Block(part.to(network.dtype)) for part in rows]


class TracerPool:
    """Keeps ``Tracer`` objects, which compute a network's Jacobians, for reuse between calls.

    Each has its own working copy of the network, and is lent to one thread at a time.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._idle: deque[Tracer] = deque()

    @contextmanager
    def lend(self) -> Iterator[Tracer]:
        """Yield an idle or new ``Tracer``, which computes Jacobians, for one ``with`` block.

        If the block raises, the tracer is dropped and not reused.
        """
        try:
            tracer = self._idle.pop()
        except IndexError:
            tracer = Tracer(self.network)
        yield tracer
        self._idle.append(tracer)


def _input_size(x: Inputs) -> int:
    return sum(value.numel() for value in tensors(x))


def _random_directions(recording: Recording, parts: int) -> Tensor:
    """Return random cotangents ``(N, 1, parts, K)``, to test the Jacobian against autograd.

    ``parts`` is the number of outputs for each target. A meaningful cotangent would not do, since
    its gradient may cancel to rounding error, as the mean's does in a weight that sets only the
    noise.
    """
    directions = recording.random(recording.positions, 1, parts, recording.targets)
    # Bring all the outputs to one scale, whatever the targets' units.
    scales = recording.output.reshape(-1, 1, parts, recording.targets).abs().mean(0)
    directions /= torch.where(scales > 0, scales, 1).to(directions.dtype)
    return directions


def _as_outer_products(
    blocks: dict[int, Block], indices: list[int], recording: Recording
) -> Iterator[tuple[int, Block]]:
    """Factor dense per-row weight gradients into the layer's output gradient and its input.

    Yield the index and the factored block of each weight among the parameters ``indices``. The
    gradients at a layer's output equal those of its bias. Without a bias, they are recovered by
    projecting the weight's gradients on the layer's input.
    """
    layers = recording.recorder.layers
    biases = {layers[index][0]: blocks[index].grads for index in indices if not layers[index][2]}
    for index in indices:
        inputs = recording.inputs(index)
        if inputs is None:
            continue
        grads = biases.get(layers[index][0])
        if grads is None:
            dual = (inputs / inputs.square().sum(-1, keepdim=True)).nan_to_num()
            matrices = blocks[index].grads.unflatten(-1, (-1, inputs.shape[-1]))
            grads = torch.einsum("nrkoi,ni->nrko", matrices, dual)
        yield index, Block(grads, inputs)


def _select(jacobian: Jacobian, network: Network) -> Jacobian:
    """Return the Jacobian's columns for a subnetwork, in the order of ``network.columns``."""
    assert network.columns is not None
    indices, order = network.picks
    parts = [block.columns(index) for block, index in zip(jacobian.blocks, indices)]
    return Jacobian([Block(torch.cat(parts, -1)[..., order])])
