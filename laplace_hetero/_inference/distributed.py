"""Summing the curvature and the loss over several processes, each with a shard of the data."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._network.batches import EMPTY_LOADER
from .._network.calling import accept_mappings
from .fit import Approximation, Fit, Totals

T = TypeVar("T")
R = TypeVar("R")


def run_on_all_ranks(
    group: dist.ProcessGroup, work: Callable[[], T], report: Callable[[T], R]
) -> tuple[T, list[R]]:
    """Run ``work`` on every rank, and return this rank's result and a list of all ranks' reports.

    ``report`` maps a result to the picklable summary that the other ranks receive. If any rank
    fails, all of them raise, so that none is left waiting.
    """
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
    return result, [summary for _, summary in messages]


def check_agreement(group: dist.ProcessGroup, settings: object) -> None:
    """Raise on every rank unless all of them pass equal ``settings``."""
    _, all_settings = run_on_all_ranks(group, lambda: settings, lambda value: value)
    if any(other != settings for other in all_settings):
        raise ValueError(
            "The ranks hold different weights or Laplace settings. Load the same weights on every "
            "rank, or wrap the model in DistributedDataParallel, and pass the same arguments."
        )


def _signature(module: nn.Module, approximation: Approximation) -> object:
    """Return what must be equal on all the ranks of a distributed fit.

    That is the Laplace settings, the shapes of the model's tensors, and a checksum of each
    parameter's bits.
    """
    sums = [p.contiguous().flatten().view(torch.int16).sum() for p in module.parameters()]
    shapes = [tuple(tensor.shape) for tensor in (*module.parameters(), *module.buffers())]
    indices = getattr(approximation.subset, "indices", None)
    if indices is not None:
        indices = indices.tolist()
    subset = approximation.subset.name, indices
    structure = approximation.structure, dict(approximation.options)
    settings = subset, structure, approximation.family, approximation.empirical
    return settings, shapes, torch.stack(sums).tolist()


def fit_on_all_ranks(
    group: dist.ProcessGroup,
    model: nn.Module,
    approximation: Approximation,
    fit_shard: Callable[[nn.Module], Fit | None],
) -> Fit:
    """Fit each rank's shard, and return on every rank the sum of all the shards' fits.

    ``fit_shard`` takes a private copy of the model, which has the first rank's buffers. It returns
    None if this rank's shard is empty.
    """
    module, _ = run_on_all_ranks(group, lambda: approximation.snapshot(model), lambda _: None)
    check_agreement(group, _signature(module, approximation))
    for buffer in module.buffers():  # BatchNorm's statistics drift apart under DDP.
        dist.broadcast(buffer, dist.get_global_rank(group, 0), group)

    def report(fit: Fit | None) -> tuple[object, ...]:
        if fit is None:
            return ()
        network = fit.network
        curvature = fit.curvature
        covered = network.names, fit.n_targets
        return covered, network.input_layout, curvature.groups, curvature.layout(), fit.totals

    shard, reports = run_on_all_ranks(group, lambda: fit_shard(module), report)
    if not any(reports):
        raise ValueError(f"On every rank: {EMPTY_LOADER}")
    covered, input_layouts, groups, layouts, totals = zip(*filter(None, reports))
    if any(other != covered[0] for other in covered):
        raise ValueError("The ranks found different last layers. Pass `last_layer_name`.")
    names, n_targets = covered[0]

    def conform() -> Fit:
        """Return this rank's fit with its curvature in the tensor shapes that all ranks share.

        That readies it for ``all_reduce``. A rank without data gets a zero curvature.
        """
        network = approximation.network(module, names, input_layouts[0])
        if shard is None:
            accept_mappings(module, approximation.batches, network.example())
            curvature = approximation.empty_curvature(network, min(groups))
        else:
            curvature = shard.curvature
        curvature.conform(layouts)
        return Fit(approximation, network, curvature, n_targets, reduce(Totals.plus, totals))

    fit, _ = run_on_all_ranks(group, conform, lambda _: None)
    for part in fit.curvature.sums:
        dist.all_reduce(part, group=group)
    return fit
