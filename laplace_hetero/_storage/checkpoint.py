"""The stored form of a Laplace fit: tensors and plain values.

It holds no training rows, except with ``hessian_structure="gp"``. ``CONTRIBUTING.md`` describes the
format. A change to it needs a new version number and a step in ``migrated``, since every stored
format must keep opening.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fit import Approximation, Fit, Totals
from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._math.layout import NATURAL, Layout
from .._math.linalg import mirror_
from .._math.student_t import family_with
from .._network.batches import BatchFormat
from .._network.calling import accept_mappings, standard_modes
from .._network.copies import snapshot
from .._network.graphs import FILLED
from .._network.kept_batches import ERASED, erase
from .._network.network import Network
from .._network.readout import FeatureSource, Readout
from .._network.subsets import AllWeights, LastLayer, Subnetwork, Subset
from .._pickles import FORMAT_VERSION, check_version
from . import identity

State = Mapping[str, Any]


def migrated(state: State) -> State:
    """Return a stored fit of any format, with defaults for the keys that later formats added."""
    if check_version(state) == 1:  # Gaussian noise, no weights, and no record of the inputs.
        state = {**state, "n_values": state["n_obs"] * state["n_targets"], "input_layout": None}
        if "identity" in state:
            state = {**state, "identity": {**state["identity"], "df": math.inf}, "outputs": None}
    if state["format_version"] < 3:  # Natural parameters, from inputs that can be sliced.
        state = {**state, "whole": False, "layout": None, "readout": {"taps": []}}
    if state["format_version"] < 4:
        state = {**state, "widened": True}
    return state


def stored_choices(state: State) -> State:
    """Return a checkpoint's ``identity`` entry, which records the arguments of its Laplace fit.

    Among them are the Hessian's structure, the curvature (GGN or empirical Fisher) and options.
    """
    return migrated(state).get("identity", {})


def _sums(fit: Fit) -> dict[str, Any]:
    """Return a Laplace fit's summed curvature, loss and data counts, as storable values.

    They also say how its network takes inputs and gives outputs.
    """
    curvature = fit.curvature
    totals = fit.totals
    network = fit.network
    basis = None if curvature.basis is None else curvature.basis.clone()
    layout = None if network.is_natural else network.layout._asdict()
    return {
        "format_version": FORMAT_VERSION,
        "curvature": [part.clone() for part in curvature.sums],
        "basis": basis,
        "groups": curvature.groups,
        "n_targets": fit.n_targets,
        "input_layout": network.input_layout,
        "whole": network.batches.whole,
        "widened": network.half_dtype is None,
        "layout": layout,
        "readout": network.readout._asdict() | {"taps": list(map(list, network.readout.taps))},
        **{key: getattr(totals, key) for key in ("loss", "n_data", "n_obs", "n_values")},
    }


def _network(
    state: State, module: nn.Module, names: list[str], approximation: Approximation
) -> Network:
    """Wrap ``module`` as a stored fit's ``Network``, whose posterior is over weights ``names``."""
    layout = NATURAL if state["layout"] is None else Layout(**state["layout"])
    return replace(
        approximation.network(module, names, state["input_layout"], layout),
        batches=approximation.batches._replace(whole=state["whole"]),
        readout=Readout(
            **state["readout"] | {"taps": tuple(map(FeatureSource._make, state["readout"]["taps"]))}
        ),
    )


def _restore(state: State, network: Network, approximation: Approximation) -> Fit:
    """Return the ``Fit`` of ``network`` with a checkpoint's curvature, loss and data counts."""
    curvature = approximation.empty_curvature(network, state["groups"])
    curvature.load(state["curvature"], state["basis"])
    totals = Totals(**{key: float(state[key]) for key in ("loss", "n_data", "n_obs", "n_values")})
    return Fit(approximation, network, curvature, int(state["n_targets"]), totals)


def save(fitted: FittedModel) -> dict[str, Any]:
    """Return a fitted model's checkpoint, with what a model must match to load it."""
    fit = fitted.fit
    prior = fitted.prior.frozen()
    with standard_modes(fit.network.device):
        return _sums(fit) | {
            "identity": identity.of_choices(fit.approximation) | identity.of_network(fit.network),
            "outputs": identity.synthetic_outputs(fit.network),
            "filled": vars(fit.network.module).get(FILLED, []),
            "erased": vars(fit.network.module).get(ERASED, []),
            "prior_precision": prior.precision,
            "prior_mean": prior.mean,
            "temperature": prior.temperature,
        }


def load(state: State, model: nn.Module, approximation: Approximation) -> FittedModel:
    """Return the fitted model of a checkpoint, or raise if it was fitted to another model."""
    try:
        state = migrated(state)
        stored = state["identity"]
        identity.check_same(stored, identity.of_choices(approximation))
        with standard_modes(next(model.parameters()).device):
            module = snapshot(model, state["widened"])
            names = approximation.subset.select(model)[0] or stored["parameters"]
            known = dict(module.named_parameters())
            identity.check_same(stored, {"parameters": [name for name in names if name in known]})
            network = _network(state, module, names, approximation)
            identity.check_network(stored, network)

            vars(module)[FILLED] = state.get("filled", [])
            erase(module, state.get("erased", []))
            accept_mappings(module, approximation.batches, network.example())
            identity.check_outputs(state["outputs"], network)

            prior = Prior(state["prior_precision"], state["prior_mean"], state["temperature"])
            prior.check_values()
            fit = _restore(state, network, approximation)
            return FittedModel(fit, prior.to(network.dtype, network.device))
    except KeyError as error:
        raise ValueError(f"The checkpoint lacks {error}. Pass it whole, as saved.") from None


def describe(fit: Fit) -> dict[str, Any]:
    """Return a Laplace fit's settings as plain values, so that loading it needs no arguments."""
    approximation = fit.approximation
    subset = fit.approximation.subset
    chosen: object = list(fit.network.names)
    if isinstance(subset, LastLayer):
        chosen = None if subset.layers is None else list(subset.layers)
    elif isinstance(subset, Subnetwork):
        chosen = subset.indices.clone()
    return identity.of_choices(approximation) | {
        "chosen": chosen,
        "keys": list(approximation.batches),
    }


def approximation_of(state: State) -> Approximation:
    """Rebuild a Laplace fit's settings from the plain values that ``describe`` stored."""
    name, structure = state["structure"]
    chosen = state["chosen"]
    subset: Subset
    if name == "subnetwork":
        subset = Subnetwork(chosen)
    elif name == "all":
        subset = AllWeights(chosen and tuple(chosen))
    else:
        subset = LastLayer(chosen and tuple(chosen))
    family = family_with(state["df"])
    empirical = state["curvature"] == "ef"
    batches = BatchFormat(*state["keys"])
    return Approximation(subset, structure, state["options"], family, empirical, batches=batches)


def pack(fit: Fit) -> tuple[nn.Module, list[str], State]:
    """Return a Laplace fit for a pickle: its model, its posterior's weight names, and its state.

    The state holds the summed curvature, the loss and the data counts.
    """
    state = _sums(fit)
    if fit.approximation.structure == "full":  # Of symmetric blocks, one triangle will do.
        (blocks,) = state["curvature"]
        state["curvature"] = [blocks[:, _triangle(blocks)]]
    return fit.network.module, fit.network.names, state


def _triangle(blocks: Tensor) -> Tensor:
    """Return the mask of the upper triangle of one of the square ``blocks``."""
    return torch.ones_like(blocks[0], dtype=torch.bool).triu_()


def _from_triangles(triangles: Tensor) -> Tensor:
    """Rebuild symmetric blocks ``(B, P, P)`` from their flattened upper triangles."""
    size = math.isqrt(2 * triangles.shape[1])
    blocks = triangles.new_zeros(len(triangles), size, size)
    blocks[:, _triangle(blocks)] = triangles
    mirror_(blocks)
    return blocks


def unpack(packed: tuple[nn.Module, list[str], State], approximation: Approximation) -> Fit:
    """Rebuild a fit from the result of ``pack``, in this or an earlier release."""
    module, names, state = packed
    state = migrated(state)
    with standard_modes(next(module.parameters()).device):
        if approximation.structure == "full" and state["curvature"][0].ndim == 2:
            state = {**state, "curvature": [_from_triangles(state["curvature"][0])]}
        network = _network(state, snapshot(module), names, approximation)
        return _restore(state, network, approximation)
