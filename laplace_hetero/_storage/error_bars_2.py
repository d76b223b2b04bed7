"""Opening ``ErrorBars`` of format 2, in which one module held the network and its noise model."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._math.layout import Layout
from .._network.calling import accept_mappings
from .._network.readout import FeatureSource, Readout
from .._network.subsets import AllWeights, LastLayer
from . import checkpoint, identity
from .checkpoint import State
from .error_bars_3 import StudentTNoise

LinearNoise = StudentTNoise  # Its name in pickles that format 3 wrote of such a fit.


class WithLearnedNoise(nn.Module):
    """The module that wrapped a user's network in storage format 2. It only holds data to migrate.

    Attributes
    ----------
    model, noise : nn.Module
        The network, and the model of its noise.
    spread : str or None
        What the network returns beside its mean, such as ``"variance"``, if anything.
    layers : dict
        The name and the width of each layer whose features the noise model reads.
    """

    model: nn.Module
    noise: nn.Module
    spread: str | None
    layers: dict[str, int]

    def _layout(self) -> Layout:
        return Layout(self.spread, targets=(len(self.noise.get_buffer("level")),))

    def _readout(self) -> Readout:
        return Readout(
            tuple(FeatureSource(name, "local", width) for name, width in self.layers.items())
        )


def load(state: State, model: nn.Module) -> FittedModel:
    """Return the Laplace fit of ``model`` from a checkpoint in storage format 2.

    If there is a noise model, the fit's module is the wrapper in which that format held both.
    """
    approximation = checkpoint.approximation_of(state["approximation"])
    fit = state["fit"]
    noise = state["noise"]
    if noise is None:
        return checkpoint.load(fit, model, approximation)

    wrapper = WithLearnedNoise()
    wrapper.model = model
    wrapper.noise = StudentTNoise(noise["tensors"]).to(next(model.parameters()).device)
    wrapper.spread = noise["spread"]
    wrapper.layers = dict(noise["layers"])
    return checkpoint.load({**fit, "outputs": None}, wrapper, approximation)


def _inside(names: tuple[str, ...] | list[str]) -> tuple[str, ...]:
    """Strip the prefix ``model.``, which format 2's wrapper module gave a network's names."""
    return tuple(name.removeprefix("model").removeprefix(".") for name in names)


def migrated(fitted: FittedModel, state: State) -> tuple[FittedModel, State]:
    """Convert error bars of storage format 2, whose network and noise model shared a wrapper.

    Return the Laplace fit of the bare network, and the rest of the state as format 3 has it.
    """
    parts = {
        "disagreement": 0.0,
        "noise": None,
        "novelty": None,
        "sampled": 1.0,
        "law": {"df": fitted.fit.approximation.family.df},
        "coupling": {"correlation": state["correlation"]},
        "enable_backprop": state["enable_backprop"],
    }
    fit = fitted.fit
    wrapper = fitted.network.module
    if not isinstance(wrapper, WithLearnedNoise):
        return fitted, parts

    network = replace(
        fit.network,
        module=wrapper.model,
        names=list(_inside(fit.network.names)),
        layout=wrapper._layout(),
        readout=wrapper._readout(),
    )
    accept_mappings(network.module, network.batches, network.example())
    if isinstance(state["fit"], Mapping) and state["fit"]["outputs"] is not None:
        means = state["fit"]["outputs"].chunk(2, -1)[0]
        identity.check_outputs(means, network)

    subset = fit.approximation.subset
    if isinstance(subset, AllWeights):
        subset = AllWeights(tuple(network.names))
    elif isinstance(subset, LastLayer) and subset.layers is not None:
        subset = LastLayer(_inside(subset.layers))
    fit = replace(fit, network=network, approximation=replace(fit.approximation, subset=subset))
    return replace(fitted, fit=fit), parts | {"noise": dict(wrapper.noise.named_buffers())}


def rename_frozen(state: dict[str, Tensor], prefix: str, present: Mapping[str, Tensor]) -> None:
    """Rename, in place, the keys of a format-2 frozen module's ``state`` to those in ``present``.

    Such a module had one network, with the noise model's four buffers as its last weights. The
    state of a later format is left as it is.
    """
    old = [key for key in state if key.startswith(prefix)]
    if any(key.startswith((f"{prefix}members.", f"{prefix}noise.")) for key in old):
        return
    weights = [key for key in old if key.startswith(f"{prefix}weight_")]
    noise = [key for key in present if key.startswith(f"{prefix}noise.")]
    names = dict(zip(reversed(weights), reversed(noise)))
    for key in old:
        state[names.get(key, f"{prefix}members.0.{key.removeprefix(prefix)}")] = state.pop(key)
