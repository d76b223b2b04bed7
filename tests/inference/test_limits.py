"""Memory refusals, and what a fit asks of the device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import batches, build, close, every, fitted, problem
from torch.overrides import TorchFunctionMode

UNDER_A_CAP = """
import psutil, pytest, resource, torch
from helpers import build, fitted, problem
from torch import nn
from laplace_hetero import NaturalHeteroscedasticHead, compare_structures

torch.set_num_threads(1)
model, x, y = problem()
la, many = fitted(model, x, y), torch.randn(20_000, 3).double()
before = la(x)
wide = nn.Sequential(nn.Linear(3, 5000), nn.Tanh(), NaturalHeteroscedasticHead(5000)).double()
limit = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for work, remedy in [
    (lambda: build(wide, "all"), "30,002 weights would need 21.60 GB.*kron"),
    (lambda: fitted(wide, x, y), "10,002 weights.*GB.*kron"),
    (lambda: la(many, joint=True), "GB.*diagonal_output"),
    (lambda: la.sample(10**8), "GB.*n_samples"),
    (lambda: la.predict_distribution(many, "sampling", 10**4), "GB.*linearized"),
    (lambda: la.predictive_samples(many, n_samples=10**4), "GB.*n_samples"),
    (lambda: la.predict_distribution(many).sample((10**4,)), "GB.*fewer"),
]:
    with pytest.raises(MemoryError, match=remedy):
        work()
torch.testing.assert_close(la(x), before)
table = compare_structures(wide, [(x, y)], [(x, y)], [("last_layer", "full"), ("all", "diag")])
assert "GB" in table.rows[1]["reason"] and table.rows[2]["reason"] is None
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's address-space limit")
def test_refusals_under_a_memory_cap():
    command = [sys.executable, "-c", UNDER_A_CAP]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Reads(TorchFunctionMode):
    """Counts the calls that wait for a device and bring values back from it."""

    NAMES = (
        *("item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal", "allclose"),
        *("__bool__", "__float__", "__int__", "__index__"),
    )
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **(kwargs or {}))


@every
def test_each_batch_is_one_synchronization(subset, structure):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure)

    def reads(work, repeats):
        la(x)
        with Reads() as mode:
            work([(x, y)] * repeats)
        return mode.count

    for work in la.fit, la.predict_distribution:
        assert reads(work, 7) - reads(work, 2) == 5


@every
def test_tensors_follow_the_model_and_not_the_default_device(subset, structure):
    """A tensor made without a device would land on "meta", and fail or lose its values."""
    model, x, y = problem(2)

    def run():
        la, generator = fitted(model, x, y, subset, structure), torch.Generator().manual_seed(0)
        methods = "linearized", "sampling", "exact"
        results = [la.predict_distribution(x, method, 3, generator) for method in methods]
        scores = [
            (r.log_prob(y), r.crps(y), r.interval(), r.sample((2,), generator)) for r in results
        ]
        return scores, la(x, joint=True), la.log_marginal_likelihood(), la.sample(2, generator)

    with torch.device("meta"):
        results = run()
    close(results, run(), 0)


@every
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_equals_the_cpu(subset, structure):
    model, x, y = problem(2)
    on_cpu = fitted(model, x, y, subset, structure)
    la = build(model.cuda(), subset, structure)
    la.fit(batches(x, y))
    assert all(part.is_cuda for part in (*la(x), la.sample(2), la.log_marginal_likelihood()))
    close([part.cpu() for part in la(x)], on_cpu(x))
