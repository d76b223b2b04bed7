"""The stored form of ``ErrorBars``: a fit for each network, and the other parts as plain values.

Here ``members`` are those fits, and ``parts`` is the dictionary of all the rest, such as the noise
model and the errors' copula. ``CONTRIBUTING.md`` describes the format.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._network.inputs import map_inputs
from .._pickles import FORMAT_VERSION, check_version
from . import checkpoint, error_bars_2
from .checkpoint import State

# The keys under which the coupling and the score of unusual inputs store their fields, in order.
COUPLING = ("correlation", "bands", "damping", "factors", "other_power")
NOVELTY = ("layers", "center", "scale", "scores")
# The tensors of a `FittedModel` that are stored beside its checkpoint.
_STEPS = ("shift", "bias", "observations")


def _copied(values: Any, device: torch.device) -> Any:
    """Return nested values with each tensor copied to ``device``, outside inference mode."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, copy=True)
        return value

    with torch.inference_mode(False):
        return map_inputs(copy, values)


def _without_rows(observations: Tensor | None) -> Tensor | None:
    """Return a square root of ``observations.T @ observations``, which hides the single rows.

    Each row of ``observations`` comes from a data point that the posterior was conditioned on. The
    posterior's covariance needs only their Gram matrix.
    """
    if observations is None:
        return None
    with torch.inference_mode(False):
        _, singular, directions = torch.linalg.svd(observations.detach(), full_matrices=False)
        return singular.unsqueeze(1) * directions


def _stored(members: Sequence[FittedModel], fits: list[State], parts: State) -> dict[str, Any]:
    """Return the whole stored state of an ``ErrorBars``, given each network's stored Laplace fit.

    ``members`` are the fitted networks, and ``parts`` is all the rest, such as the noise model.
    """
    entries = []
    for fitted, fit in zip(members, fits):
        entry = {**fit, "approximation": checkpoint.describe(fitted.fit), "scale": fitted.scale}
        entry |= _copied({"shift": fitted.shift, "bias": fitted.bias}, fitted.network.device)
        entry["observations"] = _without_rows(fitted.observations)
        entries.append(entry)
    return {"format_version": FORMAT_VERSION, "members": entries, **parts}


def _restored(members: list[FittedModel], state: State) -> tuple[list[FittedModel], State]:
    """Complete each network's Laplace fit from ``state``, and return the rest of the state too.

    A fit gets its variance's scale, its mean's shift and estimated bias, and its conditioning on
    new rows. Earlier formats are migrated, and all tensors are copied to the networks' device.
    """
    device = members[0].network.device
    restored = []
    for fitted, entry in zip(members, state.get("members", [state])):
        steps = _copied({key: entry[key] for key in _STEPS}, device)
        restored.append(replace(fitted, scale=entry.get("scale", 1.0), **steps))

    if "members" not in state:  # Format 2.
        restored[0], state = error_bars_2.migrated(restored[0], state)
    if "law" in state and state["noise"] is not None:  # Up to format 3.
        state = {**state, "noise": {"buffers": state["noise"], "law": state["law"]}}

    keys = "disagreement", "noise", "coupling", "novelty", "sampled", "enable_backprop"
    parts = {key: state[key] for key in keys} | {"inflation": state.get("inflation", 1.0)}
    return restored, _copied(parts, device)


def save(members: Sequence[FittedModel], parts: State) -> dict[str, Any]:
    """Return a checkpoint of the error bars, which holds no model."""
    return _stored(members, [{"fit": checkpoint.save(fitted)} for fitted in members], parts)


def load(models: list[nn.Module], state: State) -> tuple[list[FittedModel], State]:
    """Return a checkpoint's Laplace fits of ``models``, and the rest, such as the noise model.

    A checkpoint of other models is refused.
    """
    try:
        stored = [state] if check_version(state) < 3 else state["members"]
        if len(models) != len(stored):
            raise ValueError(
                f"The checkpoint is of {len(stored)} network(s), not {len(models)}. Pass them all, "
                "in their order."
            )
        if state["format_version"] < 3:
            return _restored([error_bars_2.load(state, models[0])], state)
        members = [
            checkpoint.load(
                entry["fit"], model, checkpoint.approximation_of(entry["approximation"])
            )
            for model, entry in zip(models, stored)
        ]
        return _restored(members, state)
    except KeyError as error:
        raise ValueError(
            f"The checkpoint lacks {error}. Pass it whole; a Laplace object's checkpoint goes "
            "to its `load_state_dict`."
        ) from None


def pack(members: Sequence[FittedModel], parts: State) -> dict[str, Any]:
    """Return the state for a pickle, which unlike a checkpoint holds the networks too."""
    fits: list[State] = [{"fit": checkpoint.pack(m.fit), "prior": tuple(m.prior)} for m in members]
    return _stored(members, fits, parts)


def unpack(state: State) -> tuple[list[FittedModel], State]:
    """Rebuild the fitted networks and other state of an ``ErrorBars`` pickled by any release."""
    members = [
        FittedModel(
            checkpoint.unpack(entry["fit"], checkpoint.approximation_of(entry["approximation"])),
            Prior._make(entry["prior"]).frozen(),
        )
        for entry in state.get("members", [state])
    ]
    return _restored(members, state)
