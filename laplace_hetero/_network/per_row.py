"""Dense per-row gradients for any module: from ``torch.func``, or from BackPACK.

Both compute vector-Jacobian products with cotangents ``directions`` ``(B, T, R, parts, K)``. The
axes count the rows, the output positions (pixels, time steps) of a row, the cotangents of a
position, the one or two outputs of a target, and the targets. Both return one
``(B T, R, K, numel)`` tensor per parameter, with ``K = 1`` if the targets are ``pooled`` (summed).
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.func import jacrev, vmap

from .copies import differentiable_copy, replicate
from .inputs import Inputs, is_row_list, is_row_tensor, leaves, map_inputs, take, tensors
from .network import Network


def _project(output: Tensor, directions: Tensor, pooled: bool) -> Tensor:
    """Return the inner products ``(..., T, R, K)`` of a model's output with some cotangents.

    ``directions`` ``(..., T, R, parts, K)`` has ``R`` cotangents for each of a row's ``T`` pixels
    or time steps. The sum runs over ``parts``, the one or two outputs of each target, and with
    ``pooled`` over the targets too.
    """
    output = output.reshape(*directions.shape[:-3], 1, *directions.shape[-2:])
    scalars = (output * directions).sum(-2)
    if pooled:
        return scalars.sum(-1, keepdim=True)
    return scalars


def _by_position(rows: list[Tensor], directions: Tensor, pooled: bool) -> list[Tensor]:
    """Reshape each parameter's per-row gradients ``rows`` to ``(B T, R, K, numel)``.

    The sizes are those of the cotangents ``directions``: ``B`` rows, ``T`` pixels or time steps in
    a row, and ``R`` cotangents for each of those. ``K`` is 1 if the targets are ``pooled``
    (summed).
    """
    batch, positions, count, _, targets = directions.shape
    if pooled:
        targets = 1
    return [part.reshape(batch * positions, count, targets, -1) for part in rows]


def functional_rows(
    network: Network, names: list[str], x: Inputs, directions: Tensor, pooled: bool, vectorize: bool
) -> list[Tensor]:
    """Return per-row vector-Jacobian products in the weights ``names``, running each row alone.

    ``directions`` holds the cotangents of each row's output. Each target gets a product of its own,
    unless ``pooled`` asks for their sum. With ``vectorize``, ``vmap`` is tried first. Without, or
    if that fails, the rows run in a loop.
    """
    size = len(directions)
    module = replicate(network.module)
    weights = {name: module.get_parameter(name).detach() for name in names}
    entries = leaves(x, size)
    by_row = [entry for entry in entries if is_row_tensor(entry, size)]

    def scalars(weights: dict[str, Tensor], row: list[Tensor], directions: Tensor) -> Tensor:
        values = iter(row)

        def substitute(entry: object) -> object:
            if is_row_tensor(entry, size):
                return next(values)[None]
            return entry

        single = map_inputs(substitute, x, size)
        return _project(network.run(module, single, weights), directions, pooled)

    rows = None
    # Some of vmap's rules, such as LayerNorm's, give a wrong second derivative.
    second_order = torch.is_grad_enabled() and any(value.requires_grad for value in tensors(x))
    if vectorize and not second_order and not any(is_row_list(e, size) for e in entries):
        with suppress(RuntimeError, ValueError):  # A branch on values, say.
            rows = list(vmap(jacrev(scalars), (None, 0, 0))(weights, by_row, directions).values())
    if rows is None:
        gradients = _looped(network, names, x, directions, pooled)
        rows = [torch.stack(parts) for parts in zip(*gradients)]
    return _by_position(rows, directions, pooled)


def _looped(
    network: Network, names: list[str], x: Inputs, directions: Tensor, pooled: bool
) -> Iterator[tuple[Tensor, ...]]:
    """Yield vector-Jacobian products in the weights ``names``, one backward pass at a time.

    The loops run over the rows of ``x``, their pixels or time steps, the cotangents that
    ``directions`` has for each, and the targets, unless those are ``pooled`` (summed).
    """
    module, weights = differentiable_copy(network.module, names)
    create_graph = torch.is_grad_enabled()
    for index, row_directions in enumerate(directions):
        with torch.enable_grad():
            output = network.run(module, take(x, len(directions), slice(index, index + 1)))
            scalars = _project(output, row_directions, pooled).flatten().unbind()
        for scalar in scalars:
            if not scalar.requires_grad:  # This row's output uses none of these weights.
                yield tuple(map(torch.zeros_like, weights))
                continue
            yield torch.autograd.grad(
                scalar,
                weights,
                retain_graph=True,
                create_graph=create_graph,
                materialize_grads=True,
            )


def backpack_rows(
    network: Network, names: list[str], x: Inputs, directions: Tensor, pooled: bool
) -> list[Tensor]:
    """Return per-row vector-Jacobian products in the weights ``names``, by BackPACK's BatchGrad.

    ``directions`` holds the cotangents of each row's output. This takes one backward pass of the
    batch for each pixel or time step, each cotangent and each target, unless the targets are
    ``pooled`` (summed).
    """
    from backpack import backpack, extend
    from backpack.context import CTX
    from backpack.extensions import BatchGrad

    module, weights = differentiable_copy(network.module, names)
    for part in module.modules():
        if getattr(part, "inplace", False) is True:  # Backward hooks forbid writing into outputs.
            vars(part)["inplace"] = False
    known = len(CTX.hook_handles)
    for name in names:
        extend(module.get_submodule(name.rpartition(".")[0]))
    del CTX.hook_handles[known:]  # The hooks die with the copy; BackPACK need not list them.

    def read(name: str, leaf: Tensor) -> Tensor:
        rows = vars(leaf).pop("grad_batch", None)
        if rows is None and leaf.grad is None:  # The output does not depend on this weight.
            return leaf.new_zeros(len(directions), *leaf.shape)
        if rows is None or len(rows) != len(directions):
            raise ValueError(
                f"BackPACK has no per-row gradient for {name!r}. Use backend=HeteroGGN or "
                "HeteroEF, which take any module."
            )
        return rows

    columns = []
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        for scalar in _project(network.run(module, x), directions, pooled).sum(0).flatten():
            with backpack(BatchGrad(), retain_graph=True):
                scalar.backward(retain_graph=True)
            columns.append([read(name, leaf) for name, leaf in zip(names, weights)])
    return _by_position([torch.stack(parts, 1) for parts in zip(*columns)], directions, pooled)
