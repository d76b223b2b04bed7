"""From the arguments of ``Laplace(...)`` to a subset of weights and the Hessian's options."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._network.subsets import AllWeights, LastLayer, Subnetwork, Subset

# The supported combinations of `subset_of_weights` and `hessian_structure`.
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
    """Raise unless a subset of weights and a Hessian structure can be combined."""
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
        layers = arguments.get("last_layer_name")
        if layers is None:
            return LastLayer()
        if isinstance(layers, str):
            return LastLayer((layers,))
        return LastLayer(tuple(layers))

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
    """Check the ``arguments`` of ``Laplace(...)``, and return a Hessian ``structure``'s options.

    The options are keyword arguments of the structure's ``Curvature`` class. A low-rank ``rank`` is
    None by default, and 0 for ``"auto"``.
    """
    settings = {
        **(arguments.get("backend_kwargs") or {}),
        **(arguments.get("asdl_fisher_kwargs") or {}),
    }
    rank = None
    if structure == "lowrank":
        rank = settings.pop("low_rank", None)
    if settings:
        raise ValueError(f"{sorted(settings)} cannot be set for this structure; leave them out.")

    if structure == "kron":
        return {"damping": bool(arguments.get("damping"))}
    if structure == "lowrank":
        if rank is None:
            return {"rank": None}
        if rank == "auto":
            return {"rank": 0}
        if not _is_positive_integer(rank):
            raise ValueError(f'`low_rank` must be a positive integer or "auto", not {rank!r}.')
        return {"rank": int(rank)}
    if structure != "gp":
        return {}

    n_subset = arguments.get("n_subset")
    if not _is_positive_integer(n_subset):
        raise ValueError(
            f'"gp" needs `n_subset`, the most rows to keep, such as 1000; it got {n_subset!r}.'
        )
    if arguments.get("independent_outputs"):
        raise ValueError("`independent_outputs` would drop the targets' covariance; leave it out.")
    return {"n_subset": int(arguments["n_subset"]), "seed": int(arguments.get("seed", 0))}


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0
