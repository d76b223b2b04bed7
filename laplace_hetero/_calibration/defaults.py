"""Which weights, structure and features a trained network gets, where its owner names none."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._inference.choices import ONLY_FOR, check_pair, options_for, subset_for
from .._inference.fit import Approximation
from .._math.layout import Layout
from .._network.axes import find_layout
from .._network.checks import Opened, check_model, takes_one_size
from .._network.inputs import Inputs
from .._network.last_layers import last_layers, parameters_under
from .._network.layers import Survey, feature_axis, survey
from .._network.network import Network
from .._network.readout import choose_readout
from .._network.subsets import AllWeights, LastLayer, Subset, trained_weights
from .._network.synthetic import layout_of
from .._network.tracer import Tracer
from .._serving.chain_steps import steps_of

# The arguments of `Laplace(...)` that have an effect here.
OPTIONS = {
    *("dict_key_x", "dict_key_y", "dict_key_weight", "prior_precision", "enable_backprop"),
    *("prior_mean", "subnetwork_indices", "last_layer_name"),
    *("damping", "backend_kwargs", "n_subset", "seed"),
}
# All the Linear layers are covered up to these numbers of weights and targets. The curvature is
# full up to this many weights in a block and numbers in all, and Kronecker factors have at most
# this many rows.
_MOST_WEIGHTS = 2_000_000
_MOST_TARGETS = 16
_MOST_FOR_FULL = 1200
_MOST_ELEMENTS = 2**24
_MOST_FOR_KRON = 4096
_MOST_FOR_KERNEL = 1500


@dataclass(frozen=True)
class Request:
    """What ``add_error_bars`` was asked for. None leaves a choice open."""

    spread: str | None
    target_axis: int | None
    output_key: str | None
    subset: str | None
    structure: str | None
    options: Mapping[str, Any]
    has_training_rows: bool
    refit_mean: bool
    noise_variance: Any
    progress_bar: bool

    @property
    def level_from_kernel(self) -> bool:
        """Whether all the weights are to set the level of the epistemic variance."""
        free = self.subset in (None, "all") and "prior_precision" not in self.options
        return free and self.has_training_rows

    def checked(self) -> "Request":
        """Return the request with the subset that its ``options`` name, or refuse them."""
        if unknown := sorted({*self.options} - OPTIONS):
            raise TypeError(f"`add_error_bars` has no use for the arguments {unknown}. Omit them.")
        given = [key for key in ONLY_FOR if self.options.get(key) is not None]
        given = [key for key in given if key != "backend_kwargs" or self.options[key]]
        named = [ONLY_FOR[key] for key in given if ONLY_FOR[key] in ("subnetwork", "last_layer")]
        subset = self.subset or next(iter(named), "all" if self.structure == "lowrank" else None)
        check_pair(subset or "all", self.structure or "diag")
        for key in given:
            if ONLY_FOR[key] not in (subset, self.structure):
                raise TypeError(f"`{key}` is only for {ONLY_FOR[key]!r}. Choose that, or omit it.")
        return replace(self, subset=subset)


class Choice(NamedTuple):
    """The weights to cover and their tracer, all the trained weights, and the last layers."""

    subset: Subset
    tracer: Tracer
    trained: list[str]
    last_layers: list[str]


def _dense_layers(module: nn.Module, trained: list[str], seen: Survey, layout: Layout) -> list[str]:
    """Return the weights of the Linear layers, if training moved no other matrix and they are few.

    The scales of normalization layers add little, and are left out. Adapters, between which there
    are frozen layers, would take a backward pass through all of those.
    """
    owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in trained}
    names = [name for name, layer in owners.items() if feature_axis(layer) == -1]
    others = [module.get_parameter(name) for name in trained if name not in names]
    moved = [own.weight_name in owners for own in seen.calls]
    cheap = (
        all(weight.ndim < 2 for weight in others)
        and moved == sorted(moved)
        and sum(module.get_parameter(name).numel() for name in names) <= _MOST_WEIGHTS
        and layout.width <= layout.parts * _MOST_TARGETS
        and not layout.is_gradient
    )
    return names if cheap else []


def choose_network(
    model: nn.Module, module: nn.Module, opened: Opened, request: Request, with_readout: bool
) -> Choice:
    """Return what to cover in a model's snapshot."""
    x = opened.few
    layout = Layout(request.spread, is_gradient=opened.is_gradient, key=request.output_key)
    seen = survey(module, x, layout)
    layout = find_layout(seen, layout, request.target_axis)
    check_model(module, x, opened.form, layout)
    ends = seen.last(layout)
    output = layout.read(seen.output)
    trained = trained_weights(model)

    def tracer_of(subset: Subset, names: list[str] | None = None) -> Tracer:
        names = (
            names
            or subset.select(model)[0]
            or parameters_under(module, last_layers(module, seen, layout))
        )
        network = Approximation(subset, "diag", batches=opened.form).network(
            module, names, layout_of(x), layout
        )
        if with_readout:
            network = _with_readout(network, x, seen, output, request.refit_mean)
        return Tracer(network)

    subset: Subset = AllWeights(tuple(trained))
    if request.subset is None and ends:
        if request.has_training_rows and (names := _dense_layers(module, trained, seen, layout)):
            rows = [own.output.shape[:-1].numel() for own in seen.calls if own.weight_name in names]
            tracer = tracer_of(subset := AllWeights(tuple(names)))
            if {*rows} == {output.shape[:-1].numel()} and tracer.prepare(x):
                return Choice(subset, tracer, trained, [own.name for own in ends])
        subset = LastLayer()
    elif request.subset not in (None, "all"):
        subset = subset_for(request.subset, model, request.options)
    return Choice(subset, tracer_of(subset), trained, [own.name for own in ends])


def _with_readout(
    network: Network, x: Inputs, seen: Survey, output: Tensor, refit: bool
) -> Network:
    """Where the last layers' outputs may be selected or summed, their gradient follows that."""
    calls = seen.calls
    whole = not network.batches.slices(x)
    ends = [
        own
        for own in seen.last(network.layout)
        if own.weight_name in network.names
        and network.columns is None
        and (whole or own.by_position(own.output).shape[:-1] != output.shape[:-1])
        and (whole or not own.output.ndim == output.ndim > 3)  # An image's features are stretched.
    ]
    # That a layer's rows are as many as the output's need not mean that they are the same rows.
    if whole and ends and network.last_layer and not Tracer(network).prepare(x):
        calls = []
    # A forecaster's Linear runs along the time of each series, which are then on the last axis.
    series = network.layout.target_axis not in (-1, None) and any(
        feature_axis(own.layer) == -1 for own in seen.calls[-1:]
    )
    is_fixed = cache(partial(takes_one_size, network.module, x, network.layout))
    readout = choose_readout(calls, x, output, ends, series, is_fixed)
    # The gradient in a perceptron's hidden layers says nothing of the errors that the activations
    # do not, unless the mean is moved along it. A subnetwork's has other columns once it is frozen.
    has_hidden = sum(own.weight_name in network.names for own in seen.calls) > 1
    is_needless = has_hidden and not refit and steps_of(network, x) is not None
    has_gains = network.columns is None and not is_needless
    return replace(network, readout=readout._replace(gains=has_gains))


def choose_approximation(
    request: Request, choice: Choice, targets: int, groups: int
) -> Approximation:
    """Take the full curvature if it is affordable, and otherwise Kronecker factors if they suit.

    They suit only outer products.
    """
    network = choice.tracer.network
    subset = choice.subset
    factored = choice.tracer.is_factored
    structure = request.structure
    block = network.size // groups
    sides = [side for shape in network.shapes for side in (shape[0], shape[1:].numel())]
    if structure is None and block <= _MOST_FOR_FULL and groups * block**2 <= _MOST_ELEMENTS:
        structure = "full"
    elif structure is None:
        suits = factored and max(sides) <= _MOST_FOR_KRON and targets <= _MOST_TARGETS
        structure = "kron" if suits and network.columns is None else "diag"
    arguments = {"n_subset": max(1, _MOST_FOR_KERNEL // targets), **request.options}
    return Approximation(
        subset, structure, options_for(structure, arguments), batches=network.batches
    )
