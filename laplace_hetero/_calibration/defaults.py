"""The default choice of a posterior's weights and curvature, and of the noise model's inputs.

The posterior covers the Linear layers of a multilayer perceptron with at most two million weights
and 16 targets, all the weights of a model that has no Linear layer or convolution, and otherwise
the last layer. The curvature is full if that is affordable, else Kronecker-factored or diagonal.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._inference.choices import ONLY_FOR, check_pair, options_for, subset_for
from .._inference.fit import Approximation
from .._math.layout import Layout
from .._network.axes import find_layout
from .._network.checks import ExaminedLoader, check_model, takes_one_size
from .._network.inputs import Inputs
from .._network.last_layers import last_layers, parameters_under
from .._network.layers import LayerTrace, feature_axis, trace_layers
from .._network.network import Network
from .._network.readout import choose_readout
from .._network.subsets import AllWeights, LastLayer, Subset, trained_weights
from .._network.synthetic import shapes_of
from .._network.tracer import Tracer
from .._serving.chain_steps import steps_of

# The arguments of `Laplace(...)` that have an effect here.
OPTIONS = {
    *("dict_key_x", "dict_key_y", "dict_key_weight", "prior_precision", "enable_backprop"),
    *("prior_mean", "subnetwork_indices", "last_layer_name"),
    *("damping", "backend_kwargs", "n_subset", "seed"),
}
# All the Linear layers are covered up to these numbers of weights and targets. The limit on the
# targets holds for Kronecker factors too.
_MOST_WEIGHTS = 2_000_000
_MOST_TARGETS = 16
# The curvature is full up to this many weights in a block, and this many entries in all the blocks.
_MOST_FOR_FULL = 1200
_MOST_ELEMENTS = 2**24
# The most rows of a Kronecker factor.
_MOST_FOR_KRON = 4096
# The structure "gp" keeps this many target values, unless `n_subset` is given.
_MOST_FOR_KERNEL = 1500


@dataclass(frozen=True)
class Request:
    """The arguments of ``add_error_bars`` that its steps consult. None asks for the default.

    ``subset`` is ``subset_of_weights``, ``structure`` is ``hessian_structure``, ``output_key`` is
    ``dict_key_output``, and ``options`` holds the further arguments of ``Laplace(...)``.
    """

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
        """Whether the posterior's variance is rescaled to that of a GP on the network's gradients.

        The Gaussian process (GP) uses the gradients in all the weights. The rescaling happens if
        there are training rows, and the user chose no subset of the weights or prior precision.
        """
        free = self.subset in (None, "all") and "prior_precision" not in self.options
        return free and self.has_training_rows

    def checked(self) -> "Request":
        """Refuse unknown or conflicting Laplace ``options``, and fill in the subset of weights.

        An option may imply that subset, as ``last_layer_name`` implies ``"last_layer"``.
        """
        unknown = sorted({*self.options} - OPTIONS)
        if unknown:
            raise TypeError(f"`add_error_bars` has no use for the arguments {unknown}. Omit them.")

        given = [key for key in ONLY_FOR if self.options.get(key) is not None]
        given = [key for key in given if key != "backend_kwargs" or self.options[key]]
        named = [ONLY_FOR[key] for key in given if ONLY_FOR[key] in ("subnetwork", "last_layer")]
        subset: str | None = None
        if self.subset:
            subset = self.subset
        elif named:
            subset = named[0]
        elif self.structure == "lowrank":
            subset = "all"

        check_pair(subset or "all", self.structure or "diag")
        for key in given:
            if ONLY_FOR[key] not in (subset, self.structure):
                raise TypeError(f"`{key}` is only for {ONLY_FOR[key]!r}. Choose that, or omit it.")
        return replace(self, subset=subset)


class Choice(NamedTuple):
    """The weights that one network's posterior covers, and the ``tracer`` of their Jacobians.

    ``trained`` names all the model's trained parameters, and ``last_layers`` the modules that give
    its output. The kernel of the gradients in all the weights, which scales the posterior, needs
    both, whatever the ``subset`` is.
    """

    subset: Subset
    tracer: Tracer
    trained: list[str]
    last_layers: list[str]


def _dense_layers(
    module: nn.Module, trained: list[str], seen: LayerTrace, layout: Layout
) -> list[str]:
    """Return the Linear layers' parameter names if a posterior over all is cheap, else no names.

    That posterior is cheap if the layers' weights and the targets are few, and training moved no
    other matrix. The scales of normalization layers add little, and are left out. Adapters with
    frozen layers between them are not cheap, since they would take a backward pass through all of
    those layers.
    """
    owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in trained}
    names = [name for name, layer in owners.items() if feature_axis(layer) == -1]
    others = [module.get_parameter(name) for name in trained if name not in names]
    is_trained = [call.weight_name in owners for call in seen.calls]
    cheap = (
        all(weight.ndim < 2 for weight in others)
        and is_trained == sorted(is_trained)
        and sum(module.get_parameter(name).numel() for name in names) <= _MOST_WEIGHTS
        and layout.width <= layout.parts * _MOST_TARGETS
        and not layout.is_gradient
    )
    return names if cheap else []


def choose_network(
    model: nn.Module,
    module: nn.Module,
    opened: ExaminedLoader,
    request: Request,
    with_readout: bool,
) -> Choice:
    """Choose the weights of ``module``, a copy of the user's ``model``, that get a posterior.

    ``opened`` gives a few example rows. With ``with_readout``, the features that the noise model
    reads are chosen too.
    """
    x = opened.few
    layout = Layout(request.spread, is_gradient=opened.is_gradient, key=request.output_key)
    seen = trace_layers(module, x, layout)
    layout = find_layout(seen, layout, request.target_axis)
    check_model(module, x, opened.form, layout)
    last_calls = seen.last(layout)
    output = layout.read(seen.output)
    trained = trained_weights(model)

    def tracer_of(subset: Subset, names: list[str] | None = None) -> Tracer:
        names = (
            names
            or subset.select(model)[0]
            or parameters_under(module, last_layers(module, seen, layout))
        )
        network = Approximation(subset, "diag", batches=opened.form).network(
            module, names, shapes_of(x), layout
        )
        if with_readout:
            network = _with_readout(network, x, seen, output, request.refit_mean)
        return Tracer(network)

    subset: Subset = AllWeights(tuple(trained))
    if request.subset is None and last_calls:
        names = []
        if request.has_training_rows:
            names = _dense_layers(module, trained, seen, layout)
        if names:
            covered = [call for call in seen.calls if call.weight_name in names]
            rows = [call.output.shape[:-1].numel() for call in covered]
            subset = AllWeights(tuple(names))
            tracer = tracer_of(subset)
            # Each covered layer must run once for each position of the output.
            if {*rows} == {output.shape[:-1].numel()} and tracer.prepare(x):
                return Choice(subset, tracer, trained, [call.name for call in last_calls])
        subset = LastLayer()
    elif request.subset not in (None, "all"):
        subset = subset_for(request.subset, model, request.options)
    return Choice(subset, tracer_of(subset), trained, [call.name for call in last_calls])


def _with_readout(
    network: Network, x: Inputs, seen: LayerTrace, output: Tensor, refit: bool
) -> Network:
    """Return the network with its readout: the features that the noise model will depend on.

    If a last layer's outputs may be selected or summed on their way to the model's output, its
    features are read through the mean's gradient, which follows those operations. The norm of the
    mean's gradient in the weights is a feature too. Behind a multilayer perceptron whose hidden
    layers are in the posterior, that norm is used only if the mean is to be refitted (``refit``).
    """
    calls = seen.calls
    whole = not network.batches.slices(x)
    by_gradient = [
        call
        for call in seen.last(network.layout)
        if call.weight_name in network.names
        and network.columns is None
        and (whole or call.by_position(call.output).shape[:-1] != output.shape[:-1])
        and (whole or not call.output.ndim == output.ndim > 3)  # An image is interpolated.
    ]
    # A layer may have as many rows as the output and yet not the same rows.
    if whole and by_gradient and network.last_layer and not Tracer(network).prepare(x):
        calls = []
    # A forecaster's Linear runs along the time of each series, which are then on the last axis.
    series = network.layout.target_axis not in (-1, None) and any(
        feature_axis(call.layer) == -1 for call in seen.calls[-1:]
    )
    is_fixed = cache(partial(takes_one_size, network.module, x, network.layout))
    readout = choose_readout(calls, x, output, by_gradient, series, is_fixed)

    # The gradient in a perceptron's hidden layers says nothing of the errors that the activations
    # do not, unless the mean is moved along it. A subnetwork's has other columns once it is frozen.
    has_hidden = sum(call.weight_name in network.names for call in seen.calls) > 1
    is_needless = has_hidden and not refit and steps_of(network, x) is not None
    has_gains = network.columns is None and not is_needless
    return replace(network, readout=readout._replace(gains=has_gains))


def choose_approximation(
    request: Request, choice: Choice, targets: int, groups: int
) -> Approximation:
    """Return the Laplace approximation's settings, with a structure chosen for the curvature.

    The structure is the requested one, or else the first of "full", "kron" and "diag" that suits. A
    full curvature must be affordable, in ``groups`` diagonal blocks. Kronecker factors must be
    small enough, and need gradients that are outer products.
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
