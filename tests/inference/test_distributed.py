"""Two gloo processes on loopback. They start once, and each test reads its part of their report."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import EVERY, batches, build, close, fitted, observe, problem
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from laplace_hetero import Batch, HeteroEF

COUNTS = torch.arange(13) % 3
SHARDS = {"uneven": 10, "first empty": 0, "second empty": 13}


def failure(work):
    try:
        work()
    except Exception as error:
        return str(error)


def normalized():
    model = problem(2)[0]
    return nn.Sequential(nn.BatchNorm1d(3).double(), model)


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    model, x, y = problem(2)
    report, group = {}, dist.group.WORLD

    def shard(cut):
        rows = slice(cut, None) if rank else slice(cut)
        return batches(x[rows], y[rows], 4)

    for pair in EVERY:
        for name, cut in SHARDS.items():
            la = build(DistributedDataParallel(model), *pair)
            la.fit(shard(cut), process_group=group)
            report[pair, name] = observe(la, x)
        la.fit([Batch(x, y, COUNTS * (torch.arange(13) % 2 == rank))], process_group=group)
        report[pair, "weighted"] = observe(la, x)
    la = build(model, backend=HeteroEF)
    for override in True, False:
        la.fit(shard(0), override, process_group=group)
    report["twice"] = observe(la, x)
    report["bad"] = failure(lambda: la.fit([(x, y / (1 - rank))], process_group=group))
    report["empty"] = failure(lambda: la.fit([], process_group=group))
    report["after"] = observe(la, x)
    other = build(problem(2, seed=rank)[0])
    report["weights"] = failure(lambda: other.fit(shard(6), process_group=group))
    la = build(normalized())
    la.model[0].running_mean += rank
    la.fit(shard(6), process_group=group)
    report["buffers"] = observe(la, x), la.model[0].running_mean.tolist()
    report["alone"] = fitted(model, x[: 4 + rank], y[: 4 + rank]).n_data
    torch.save(report, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("shards", SHARDS)
@pytest.mark.parametrize("pair", EVERY)
def test_two_processes_equal_one(reports, pair, shards):
    model, x, y = problem(2)
    for report in reports:
        close(report[pair, shards], observe(fitted(model, x, y, *pair), x), 1e-10)


@pytest.mark.parametrize("pair", EVERY)
def test_weights_count_across_processes(reports, pair):
    model, x, y = problem(2)
    la = fitted(model, x.repeat_interleave(COUNTS, 0), y.repeat_interleave(COUNTS, 0), *pair)
    for report in reports:
        close(report[pair, "weighted"], observe(la, x), 1e-10)


def test_a_continued_fit_counts_the_earlier_rows_once(reports):
    model, x, y = problem(2)
    expected = observe(fitted(model, x.repeat(2, 1), y.repeat(2, 1), backend=HeteroEF), x)
    for report in reports:
        close(report["twice"], expected, 1e-10)


def test_a_failure_on_one_rank_raises_on_all(reports):
    assert "rank 1" in reports[0]["bad"]
    for report in reports:
        assert "targets of batch 0" in report["bad"]
        assert "no rows" in report["empty"]
        assert "different weights" in report["weights"]
        close(report["after"], report["twice"], 0)


def test_the_first_ranks_buffers_count_and_each_model_keeps_its_own(reports):
    _, x, y = problem(2)
    for rank, report in enumerate(reports):
        close(report["buffers"], (observe(fitted(normalized(), x, y), x), [float(rank)] * 3), 1e-10)


def test_summing_is_opt_in(reports):
    assert [report["alone"] for report in reports] == [4, 5]
