"""From the arguments of ``Laplace(...)`` to a subset of weights and a structure's options."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._network.subsets import AllWeights, LastLayer, Subnetwork, Subset

PAIRS = [
    *(("last_layer", structure) for structure in ("diag", "kron", "full", "gp")),
    *(("all", structure) for structure in ("diag", "kron", "full", "lowrank", "gp")),
    *(("subnetwork", structure) for structure in ("diag", "full")),
]
# The arguments that only one subset or structure takes.
ONLY_FOR = {
    "subnetwork_indices": "subnetwork",
    "last_layer_name": "last_layer",
    "feature_reduction": "last_layer",
    "damping": "kron",
    "backend_kwargs": "lowrank",
    "n_subset": "gp",
    "seed": "gp",
    "independent_outputs": "gp",
}


def check_pair(subset: str, structure: str) -> None:
    """Refuse a pair that does not work, with those that do."""
    if (subset, structure) not in PAIRS:
        raise ValueError(
            f"'heteroscedastic_regression' does not work with subset_of_weights={subset!r} and "
            f"hessian_structure={structure!r}. These pairs do: {', '.join(map(str, PAIRS))}."
        )


def subset_for(name: str, model: nn.Module, arguments: Mapping[str, Any]) -> Subset:
    """Return the weights that a ``subset_of_weights`` and the other arguments choose."""
    if name == "all":
        return AllWeights()
    if name == "last_layer":
        if (layers := arguments.get("last_layer_name")) is None:
            return LastLayer()
        return LastLayer((layers,) if isinstance(layers, str) else tuple(layers))
    total = sum(weight.numel() for weight in model.parameters())
    indices = arguments.get("subnetwork_indices")
    if not (
        isinstance(indices, Tensor)
        and indices.dtype == torch.long
        and indices.ndim == 1
        and 0 < len(indices) == len(indices.unique())
        and 0 <= indices.min() <= indices.max() < total
    ):
        raise ValueError(
            f"`subnetwork_indices` must be a non-empty int64 vector of distinct values from 0 "
            f"to {total - 1}, such as a mask's `select()` gives."
        )
    return Subnetwork(indices.clone())


def options_for(structure: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checked arguments of a ``hessian_structure``'s curvature."""
    settings = {
        **(arguments.get("backend_kwargs") or {}),
        **(arguments.get("asdl_fisher_kwargs") or {}),
    }
    rank = settings.pop("low_rank", None) if structure == "lowrank" else None
    if settings:
        raise ValueError(f"{sorted(settings)} cannot be set for this structure; leave them out.")
    if structure == "kron":
        return {"damping": bool(arguments.get("damping"))}
    if structure == "lowrank":
        if rank is None:
            return {"rank": None}
        if rank != "auto" and not _is_count(rank):
            raise ValueError(f'`low_rank` must be a positive integer or "auto", not {rank!r}.')
        return {"rank": 0 if rank == "auto" else int(rank)}
    if structure != "gp":
        return {}
    if not _is_count(n_subset := arguments.get("n_subset")):
        raise ValueError(
            f'"gp" needs `n_subset`, the most rows to keep, such as 1000; it got {n_subset!r}.'
        )
    if arguments.get("independent_outputs"):
        raise ValueError("`independent_outputs` would drop the targets' covariance; leave it out.")
    return {"n_subset": int(arguments["n_subset"]), "seed": int(arguments.get("seed", 0))}


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0
