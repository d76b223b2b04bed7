"""Making a fitted model exportable, by recording its forward and backward passes as an fx graph."""

from collections.abc import Mapping

from torch import Tensor, fx, nn

from .._math.jacobian import Block, Jacobian
from .._network.copies import replicate
from .._network.network import Network
from .._structures import Posterior
from .frozen import USE_THE_FIT, USE_THE_LAST_LAYER, FrozenModule, Inputs, Moments, tensors_of
from .fx_recording import Bounds, record
from .linearization import Linearization
from .variances import AlongDirections, variance_module

# The keys that lead to an entry of a nested mapping; none for a bare tensor.
Path = tuple[str, ...]


def _entries(x: object, path: Path = ()) -> dict[Path, object]:
    """Return the leaves of a nested mapping by their paths."""
    if not isinstance(x, Mapping):
        return {path: x}
    return {p: entry for key in x for p, entry in _entries(x[key], (*path, key)).items()}


def _rebuild(x: object, tensors: dict[Path, Tensor], path: Path = ()) -> object:
    """Return the nested mapping ``x`` with the leaves at the paths of ``tensors`` replaced."""
    if not isinstance(x, Mapping):
        return tensors.get(path, x)
    return {key: _rebuild(value, tensors, (*path, key)) for key, value in x.items()}


class TracedModule(FrozenModule):
    """Predicts the mean, the noise and the epistemic variance from a recorded fx graph.

    The graph holds the network's forward and backward passes, so no autograd is needed.

    Parameters
    ----------
    graph : fx.GraphModule
        Maps the weights and the inputs to the mean, the noise and the Jacobian's tensors.
    weights : list of Tensor
        The model's tensors.
    inputs : dict
        The bounds on the sizes of each input that the graph takes.
    ignored : set
        The entries of the traced input that the graph does not need, such as the labels.
    factored : list of bool
        Whether each block of the Jacobian is an outer product.
    by_target : bool
        Whether the Jacobian has the sparse form in which each unit moves one target alone.
    variance : nn.Module
        Maps the Jacobian to the variances ``(N, K)``.
    shift : nn.Module or None
        Maps the Jacobian to a correction that is added to the mean.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        weights: list[Tensor],
        inputs: dict[Path, list[Bounds]],
        ignored: set[Path],
        factored: list[bool],
        by_target: bool,
        variance: nn.Module,
        shift: nn.Module | None,
    ) -> None:
        super().__init__()
        self.recorded = graph  # Exporters keep the name `graph` for themselves.
        self.variance = variance
        self.shift = shift
        self.inputs = inputs
        self.ignored = ignored
        self.factored = factored
        self.by_target = by_target
        self.weight_names = [f"weight_{index}" for index in range(len(weights))]
        for name, weight in zip(self.weight_names, weights):
            self.register_buffer(name, weight.detach().clone())

    def _arguments(self, x: Inputs) -> list[Tensor]:
        """Return the tensors of ``x`` that the fx graph takes.

        Raise if ``x`` has entries or shapes for which the graph was not traced.
        """
        entries = _entries(x)
        values = []
        for path, bounds in self.inputs.items():
            value = entries.get(path)
            if not isinstance(value, Tensor) or not _within(value, bounds):
                shape = ", ".join(_describe(*pair) for pair in bounds)
                raise ValueError(
                    f"The model was frozen for {'.'.join(('x', *path))} of shape ({shape}). "
                    f"Reshape the input, fit on inputs like this one, or {USE_THE_FIT}."
                )
            values.append(value)
        if all(value.shape[:1] == (0,) for value in values):
            raise ValueError("There are no rows to predict. Check the input.")
        for path in entries:
            if path not in self.inputs and path not in self.ignored:
                raise ValueError(
                    f"The model was frozen without the entry {'.'.join(path)!r}. Leave it out, "
                    f"fit on inputs that have it, or {USE_THE_FIT}."
                )
        return values

    def takes(self, x: Inputs) -> bool:
        """Return whether the recorded fx graph is valid for the entries and the shapes of ``x``."""
        entries = _entries(x)
        if not all(path in self.inputs or path in self.ignored for path in entries):
            return False
        for path, bounds in self.inputs.items():
            value = entries.get(path)
            if not isinstance(value, Tensor) or not _within(value, bounds):
                return False
        return True

    def moments_of(self, x: Inputs) -> Moments:
        weights = [getattr(self, name) for name in self.weight_names]
        mean, noise, *rest = self.recorded(*weights, *self._arguments(x))
        parts = iter(rest)
        blocks = []
        for is_outer_product in self.factored:
            grads = next(parts)
            inputs = next(parts) if is_outer_product else None
            blocks.append(Block(grads, inputs))
        jacobian = Jacobian(blocks, self.by_target)
        if self.shift is not None:
            mean = mean + self.shift(jacobian).reshape(mean.shape).to(mean.dtype)
        return mean, noise, self.variance(jacobian).reshape(mean.shape)


def _within(value: Tensor, bounds: list[Bounds]) -> bool:
    """Return whether a tensor has one axis for each of the ``bounds``, with a size within them."""
    return value.ndim == len(bounds) and all(
        size >= low and (high is None or size <= high)
        for size, (low, high) in zip(value.shape, bounds)
    )


def _describe(low: int, high: int | None) -> str:
    """Describe the bounds on an axis for an error message."""
    if high is None:
        return f"at least {low}" if low else "any"
    if low == high:
        return str(low)
    return f"{low} to {high}"


def freeze_traced(
    network: Network, posterior: Posterior, example: Inputs, shift: Tensor | None
) -> TracedModule:
    """Trace a network and its Jacobian into a plain module that gives the predictive moments.

    The module takes inputs like ``example``. ``shift`` is a step in the weights that moves the
    linearized mean. Raise ``ValueError`` if the network cannot be traced.
    """
    linearize = Linearization(network, example)
    first = network.weights[0]
    entries = _entries(example)
    weights = [first, *(tensor for tensor in tensors_of(network.module) if tensor is not first)]
    inputs = {path: value for path, value in entries.items() if isinstance(value, Tensor)}
    factored: list[bool] = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        """Map the weights and the inputs to the mean, the noise and the Jacobian's tensors."""
        stand_ins = {id(weight): tensor for weight, tensor in zip(weights, tensors)}
        module = replicate(network.module, lambda tensor: stand_ins[id(tensor)])
        given = tensors[len(weights) :]
        if network.half_dtype:  # The graph records this cast, and so takes inputs of any precision.
            given = tuple(part.to(part.dtype, copy=part.is_floating_point()) for part in given)
        x = _rebuild(example, dict(zip(inputs, given)))
        assert isinstance(x, Tensor | Mapping)
        mean, noise, jacobian = linearize(module, x)
        factored.extend(block.inputs is not None for block in jacobian.blocks)
        return mean, noise, *(part for b in jacobian.blocks for part in b if part is not None)

    try:
        graph, bounds = record(flat, weights, list(inputs.values()))
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise ValueError(
            f"The model cannot be traced ({type(error).__name__}; its cause is above). Its "
            f"`forward` must not branch on the values of tensors. {USE_THE_LAST_LAYER}"
        ) from error

    # Drop the inputs that the graph does not read.
    nodes = [node for node in graph.graph.nodes if node.op == "placeholder"][len(weights) :]
    used = {path: sizes for path, sizes, node in zip(inputs, bounds, nodes) if node.users}
    for node in nodes:
        if not node.users:
            graph.graph.erase_node(node)
    graph.recompile()

    variance = variance_module(network, posterior)
    ignored = {*entries} - {*used}
    along = None
    if shift is not None:
        along = AlongDirections(network, shift[:, None])
    return TracedModule(
        graph, weights, used, ignored, factored, linearize.by_target, variance, along
    )
