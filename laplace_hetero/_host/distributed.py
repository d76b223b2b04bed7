"""Summing the fits of several processes, each over its own shard."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._math.structures import Curvature
from .._network.batches import EMPTY_LOADER
from .._network.fitting import Fit
from .._network.network import Network

T = TypeVar("T")


def together(group: Any, work: Callable[[], T], report: Callable[[T], Any]) -> tuple[T, list[Any]]:
    """Run ``work`` on every rank; return its result and all ranks' reports, or raise on all."""
    messages: list[Any] = [None] * dist.get_world_size(group)
    try:
        result = work()
        message = None, report(result)
    except BaseException as error:
        dist.all_gather_object(messages, (f"{type(error).__name__}: {error}", None), group)
        raise
    dist.all_gather_object(messages, message, group)
    for rank, (failure, _) in enumerate(messages):
        if failure is not None:
            raise RuntimeError(f"The fit failed on rank {rank}. {failure}")
    return result, [own for _, own in messages]


def _signature(module: nn.Module) -> list[Any]:
    """Return the shapes of all tensors, and a checksum of each parameter's bits."""
    sums = [p.contiguous().flatten().view(torch.int16).sum() for p in module.parameters()]
    shapes = [tuple(tensor.shape) for tensor in (*module.parameters(), *module.buffers())]
    return [shapes, torch.stack(sums).tolist()]


def agree(group: Any, take_snapshot: Callable[[], nn.Module], settings: Any) -> nn.Module:
    """Return a snapshot that is the same on all ranks, with the buffers of the first."""
    module, reports = together(group, take_snapshot, lambda own: (_signature(own), settings))
    if any(report != reports[0] for report in reports):
        raise ValueError(
            "The ranks hold different weights or Laplace settings. Load the same weights on every "
            "rank, or wrap the model in DistributedDataParallel, and pass the same arguments."
        )
    for buffer in module.buffers():  # BatchNorm's statistics drift apart under DDP.
        dist.broadcast(buffer, dist.get_global_rank(group, 0), group)
    return module


def sum_fits(
    group: Any,
    fit_shard: Callable[[], tuple[Fit, float] | None],
    network_for: Callable[[list[str]], Network],
    empty: Callable[[Network, int], Curvature],
) -> tuple[Fit, float]:
    """Return the fit of all the shards, and its mean squared standardized residual."""

    def report(shard: tuple[Fit, float] | None) -> Any:
        if shard is None:
            return None
        fit, squares = shard
        totals = fit.loss, fit.n_data, fit.n_obs, squares * fit.n_obs
        return (fit.network.names, fit.n_targets), fit.curvature.groups, totals

    shard, reports = together(group, fit_shard, report)
    if not any(reports):
        raise ValueError(f"On every rank: {EMPTY_LOADER}")
    layouts, groups, totals = zip(*filter(None, reports))
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError("The ranks found different last layers. Pass `last_layer_name`.")
    names, n_targets = layouts[0]

    def align() -> tuple[Network, Curvature]:
        if shard is None:
            network = network_for(names)
            return network, empty(network, min(groups))
        if shard[0].curvature.groups != min(groups):
            shard[0].curvature.ungroup()
        return shard[0].network, shard[0].curvature

    (network, curvature), _ = together(group, align, lambda _: None)
    for part in curvature.sums:
        dist.all_reduce(part, group=group)
    loss, n_data, n_obs, squares = map(sum, zip(*totals))
    return Fit(network, curvature, n_targets, loss, n_data, n_obs), squares / n_obs
