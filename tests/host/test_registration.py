"""The plugin's hold on the host: either import order, and nothing else changed."""

import inspect
import subprocess
import sys
from importlib import import_module

import laplace
import pytest
from helpers import build, problem
from laplace.baselaplace import BaseLaplace
from torch import nn

from laplace_hetero._host.registration import register

STOCK_RESULTS = """
import sys, torch
from laplace import Laplace, marglik_training
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def results():
    for likelihood in "regression", "classification":
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 3)
        y = torch.randn(8, 2) if likelihood == "regression" else torch.randint(2, (8,))
        loader = DataLoader(TensorDataset(x, y), 4)
        for subset in "last_layer", "all":
            for structure in "diag", "kron", "full":
                la = Laplace(model, likelihood, subset, structure)
                la.fit(loader)
                yield type(la), la.log_marginal_likelihood().item(), [p.tolist() for p in la(x)]
        yield marglik_training(model, loader, likelihood, n_epochs=1)[2]

before, state = list(results()), torch.get_rng_state()
import laplace_hetero
assert torch.equal(state, torch.get_rng_state())
assert list(results()) == before
la = Laplace(laplace_hetero.NaturalHeteroscedasticHead(2), "heteroscedastic_regression")
assert type(la) is laplace_hetero.HeteroKronLLLaplace
"""
PLUGIN_FIRST = """
import sys
import laplace_hetero
from laplace import Laplace
la = Laplace(laplace_hetero.NaturalHeteroscedasticHead(2), "heteroscedastic_regression")
assert type(la) is laplace_hetero.HeteroKronLLLaplace
# Matplotlib itself is no sign: the host's torchmetrics loads it wherever it is installed.
assert not {"sklearn", "botorch", "pandas", "laplace_hetero.plots"} & set(sys.modules)
"""


@pytest.mark.parametrize("script", [STOCK_RESULTS, PLUGIN_FIRST], ids=["host", "plugin"])
def test_imports(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_registering_again_adds_no_wrapper():
    register()
    assert not hasattr(import_module("laplace.laplace")._all_subclasses.__wrapped__, "__wrapped__")
    assert build(problem()[0]).approximation.subset.name == "last_layer"


def test_a_host_without_the_hooks_is_named(monkeypatch):
    monkeypatch.delattr(import_module("laplace.laplace"), "_all_subclasses")
    with pytest.raises(ImportError, match="_all_subclasses"):
        register()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (laplace.Laplace, "_all_subclasses(BaseLaplace)"),
        (laplace.Laplace, "._key"),
        (laplace.marglik_training, "get_likelihood(likelihood)"),
        (laplace.marglik_training, "lap.log_marginal_likelihood("),
        (BaseLaplace._H_factor.fget, "self._backend_cls"),
        (BaseLaplace._H_factor.fget, "self._loss_factor"),
    ],
)
def test_the_host_internals_we_rely_on(function, text):
    assert text in inspect.getsource(function), (
        f"laplace-torch's {function.__qualname__} no longer contains `{text}`, which "
        "laplace_hetero/_host relies on. See contrib/upstream/README.md."
    )


def test_the_order_of_the_hosts_arguments():
    expected = (
        "self model likelihood sigma_noise prior_precision prior_mean temperature enable_backprop "
        "dict_key_x dict_key_y backend"
    )
    found = " ".join(inspect.signature(BaseLaplace.__init__).parameters)
    assert found.startswith(expected), "BaseLaplace.__init__ changed: update _host/base.py."


def test_a_subclass_that_inherits_its_key_takes_over_no_other_likelihood():
    # Subclasses are found in arbitrary order, so one of many would come last.
    subclasses = [type(f"Mine{i}", (laplace.FullLaplace,), {}) for i in range(50)]
    built = laplace.Laplace(nn.Linear(2, 1), "regression", "all", "full")
    assert subclasses[0]._key == ("all", "full")
    assert type(built) is laplace.FullLaplace
