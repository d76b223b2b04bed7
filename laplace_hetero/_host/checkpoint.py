"""The stored form of a fit: tensors and plain values, and no training rows.

Format 1 is described in ``docs/keeping.md``. A change to it needs a new version number and a
migration here, since every stored format must keep opening.
"""

import hashlib
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from .._math.heads import NaturalHeteroscedasticHead, ToNatural
from .._math.structures import Curvature
from .._network.fitting import Fit
from .._network.network import Network

FORMAT_VERSION = 1
# Part of the format. A layer's `repr` would not do, since it changes between releases of torch.
_SETTINGS = (
    *("activation", "alpha", "approximate", "batch_first", "beta", "dilation", "eps", "max_val"),
    *("min_val", "negative_slope", "nonlinearity", "norm_first", "num_groups", "num_heads"),
    *("padding", "stride"),
)


def weights_digest(module: nn.Module) -> str:
    """Hash the values of the parameters and buffers, whatever their names, dtype and device."""
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(value.detach().to("cpu", torch.float64).numpy().astype("<f8").tobytes())
    return digest.hexdigest()


def links(module: nn.Module) -> list[str]:
    """Describe the links, activations and layer settings, which the weights do not reveal."""
    found = []
    for part in module.modules():
        if isinstance(part, NaturalHeteroscedasticHead):
            found.append(f"{part.link_fn} + {float(part.min_precision)}")
        elif isinstance(part, ToNatural):
            found.append(part.spread)
        elif (home := type(part).__module__).startswith("torch.nn.modules."):
            own = [(name, vars(part)[name]) for name in _SETTINGS if name in vars(part)]
            settings = [f"{name}={getattr(value, '__name__', value)}" for name, value in own]
            if settings or home == nn.ReLU.__module__:
                found.append(" ".join([type(part).__name__, *settings]))
    return found


def describe(network: Network) -> dict[str, Any]:
    """Return what a model must match for a stored fit to be about it."""
    return {
        "weights": weights_digest(network.module),
        "links": links(network.module),
        "parameters": list(network.names),
        "columns": None if network.columns is None else network.columns.tolist(),
    }


def dump(fit: Fit) -> dict[str, Any]:
    curvature = fit.curvature
    return {
        "curvature": [part.clone() for part in curvature.sums],
        "basis": None if curvature.basis is None else curvature.basis.clone(),
        "groups": curvature.groups,
        "loss": fit.loss,
        "n_targets": fit.n_targets,
        "n_data": fit.n_data,
        "n_obs": fit.n_obs,
    }


def restore(
    state: Mapping[str, Any], network: Network, empty: Callable[[Network, int], Curvature]
) -> Fit:
    curvature = empty(network, state["groups"])
    own, stored = [*curvature.sums, curvature.basis], [*state["curvature"], state["basis"]]
    if [getattr(part, "shape", None) for part in own] != [
        getattr(part, "shape", None) for part in stored
    ] or not all(part is None or part.isfinite().all() for part in stored):
        raise ValueError("The checkpoint's curvature is damaged. Fit again, or use another copy.")
    for target, source in zip(own, stored):
        if target is not None:
            target.copy_(source)
    counts = (int(state[key]) for key in ("n_data", "n_obs"))
    return Fit(network, curvature, int(state["n_targets"]), float(state["loss"]), *counts)


def check_version(state: Any) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version is None:
        raise ValueError("This is no laplace_hetero checkpoint. Pass what `la.state_dict()` gave.")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade laplace_hetero."
        )


_REMEDIES = {
    "weights": "Load the weights that the posterior was fitted at first, or fit again.",
    "links": "Build the model with the same links, activations and layer settings.",
    "parameters": "Use the same `last_layer_name` and `requires_grad` flags.",
    "columns": "Pass the same `subnetwork_indices`.",
    "structure": "Pass the same `subset_of_weights` and `hessian_structure`.",
    "curvature": "Pass a `backend` of the same kind, GGN or empirical Fisher.",
    "options": "Pass the same `damping` or `low_rank`.",
}


def check_same(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for key, value in own.items():
        if stored[key] != value:
            pair = stored[key], value
            if key == "links":
                pair = next(pair for pair in zip_longest(*pair) if pair[0] != pair[1])
            detail = "" if key in ("weights", "columns") else ": {}, not {}".format(*pair)
            raise ValueError(f"The checkpoint differs in its {key}{detail}. {_REMEDIES[key]}")
