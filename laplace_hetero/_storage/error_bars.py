"""The stored form of ``ErrorBars``: its ``members``, and its other parts as plain values.

``docs/keeping.md`` describes the format.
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
COUPLING = ("correlation", "bands", "damping", "factors")
NOVELTY = ("layers", "center", "scale", "scores")
_STEPS = ("shift", "bias", "observations")


def _own(values: Any, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return map_inputs(lambda v: v.to(device, copy=True) if isinstance(v, Tensor) else v, values)


def _mixed(observations: Tensor | None) -> Tensor | None:
    """Return rows with the same sum of outer products, which depend on that sum alone."""
    if observations is None:
        return None
    with torch.inference_mode(False):
        _, singular, directions = torch.linalg.svd(observations.detach(), full_matrices=False)
        return singular.unsqueeze(1) * directions


def _stored(members: Sequence[FittedModel], fits: list[State], parts: State) -> dict[str, Any]:
    listed = [
        {**fit, "approximation": checkpoint.describe(fitted.fit), "scale": fitted.scale}
        | _own({"shift": fitted.shift, "bias": fitted.bias}, fitted.network.device)
        | {"observations": _mixed(fitted.observations)}
        for fitted, fit in zip(members, fits)
    ]
    return {"format_version": FORMAT_VERSION, "members": listed, **parts}


def _restored(members: list[FittedModel], state: State) -> tuple[list[FittedModel], State]:
    """Return the members with their steps, and the other parts, on the members' device."""
    device = members[0].network.device
    stored = state.get("members", [state])
    members = [
        replace(
            fitted, scale=own.get("scale", 1.0), **_own({key: own[key] for key in _STEPS}, device)
        )
        for fitted, own in zip(members, stored)
    ]
    if "members" not in state:
        members[0], state = error_bars_2.migrated(members[0], state)
    if "law" in state and state["noise"] is not None:  # Up to format 3.
        state = {**state, "noise": {"buffers": state["noise"], "law": state["law"]}}
    keys = "disagreement", "noise", "coupling", "novelty", "sampled", "enable_backprop"
    parts = {key: state[key] for key in keys} | {"inflation": state.get("inflation", 1.0)}
    return members, _own(parts, device)


def save(members: Sequence[FittedModel], parts: State) -> dict[str, Any]:
    """Return a checkpoint, which holds no model."""
    return _stored(members, [{"fit": checkpoint.save(fitted)} for fitted in members], parts)


def load(models: list[nn.Module], state: State) -> tuple[list[FittedModel], State]:
    """Return what ``save`` got, or raise if the checkpoint is about other models."""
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
            checkpoint.load(own["fit"], model, checkpoint.approximation_of(own["approximation"]))
            for model, own in zip(models, stored)
        ]
        return _restored(members, state)
    except KeyError as error:
        raise ValueError(
            f"The checkpoint lacks {error}. Pass it whole; a Laplace object's checkpoint goes "
            "to its `load_state_dict`."
        ) from None


def pack(members: Sequence[FittedModel], parts: State) -> dict[str, Any]:
    """Return what a pickle holds."""
    fits: list[State] = [{"fit": checkpoint.pack(m.fit), "prior": tuple(m.prior)} for m in members]
    return _stored(members, fits, parts)


def unpack(state: State) -> tuple[list[FittedModel], State]:
    """Return what ``pack`` got, in this or an earlier release."""
    members = [
        FittedModel(
            checkpoint.unpack(own["fit"], checkpoint.approximation_of(own["approximation"])),
            Prior._make(own["prior"]).frozen(),
        )
        for own in state.get("members", [state])
    ]
    return _restored(members, state)
