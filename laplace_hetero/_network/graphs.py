"""Graph data from torch_geometric: seed nodes, and the attributes that a ``forward`` takes."""

from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .inputs import Inputs, is_record, tensors

# The attribute of a snapshot that lists the edge and weight arguments of `forward` which the first
# graph supplied. Every later graph must supply them too.
FILLED = "_filled_arguments"


def seeds_only(x: Inputs, values: Any) -> Any:
    """Cut the per-node tensors in ``values`` to the seed nodes, if ``x`` is a sampled subgraph.

    The seed nodes are those around which a neighbour sampler drew the subgraph, and the others are
    there only as their neighbours. Those others have their own neighbours cut off, and their labels
    may belong to another split.
    """
    if not is_record(x):
        return values
    for store in getattr(x, "stores", ()):
        seeds = store.get("batch_size")
        if isinstance(seeds, int):

            def cut(tensor: Tensor, nodes: int = store.num_nodes, seeds: int = seeds) -> Tensor:
                if tensor.shape[:1] == (nodes,):
                    return tensor[:seeds]
                return tensor

            return tree_map_only(Tensor, cut, values)
    return values


def named_arguments(module: nn.Module, x: Inputs) -> dict[str, object] | None:
    """Return the attributes of ``x``, an object such as a graph, that ``forward`` takes by name.

    A ``forward`` with several required arguments, such as ``(x, edge_index)``, gets the attributes
    of those names, optional ones included. For any other ``forward``, which takes the object
    itself, return None.
    """
    named = signature(module.forward).parameters
    required = [p for p in named.values() if p.default is Parameter.empty]
    if sum(p.kind is Parameter.POSITIONAL_OR_KEYWORD for p in required) < 2:
        return None
    found: dict[str, object] = {}
    for name in named:
        # A heterogeneous graph collects each attribute of its types in a dictionary.
        for attribute in name, f"{name}_dict":
            try:
                value = getattr(x, attribute)
            except (AttributeError, KeyError):
                continue
            if isinstance(value, Tensor | dict):
                found[name] = value
                break

    missing = [name for name in vars(module).get(FILLED, ()) if name not in found]
    if missing:
        raise ValueError(
            f"The model was fitted on graphs that have `{missing[0]}`, and this one lacks it. "
            "Store it under that name."
        )
    return found


def edge_values(x: Inputs) -> dict[str, Any]:
    """Return a graph's floating-point tensors that have one row for each edge, by their names."""
    if hasattr(x, "edge_types"):  # For a heterogeneous graph, each is a dictionary by type.
        names = {name for store in x.edge_stores for name in store.edge_attrs()}
        found = {name: x.collect(name) for name in sorted(names)}
        return {
            name: by_type
            for name, by_type in found.items()
            if tensors(by_type)[0].is_floating_point()
        }
    edges = getattr(x, "edge_index", None)
    if not isinstance(edges, Tensor):
        return {}
    is_geometric = hasattr(x, "stores")
    attributes = x.to_dict() if is_geometric else vars(x)
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, Tensor)
        and value.is_floating_point()
        and value.shape[:1] == edges.shape[1:]
        # With as many edges as nodes, torch_geometric goes by the word "edge" in the name.
        and (not is_geometric or x.is_edge_attr(name) or "weight" in name)
    }
