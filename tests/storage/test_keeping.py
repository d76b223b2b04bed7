"""Checkpoints, pickles and copies."""

import copy
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import stored_shapes
import torch
from helpers import EVERY, batches, build, close, every, fitted, problem
from stored import SOURCES, checkpoint_model, kernel, messy_table, regressor
from stored_results import USES, plain_networks
from torch import nn

from laplace_hetero import ErrorBars, HeteroEF, NaturalHeteroscedasticHead, conformalize
from laplace_hetero._structures import lowrank

FOLDERS = sorted((Path(__file__).parents[1] / "checkpoints").iterdir())
formats = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def leaves(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


@every
@formats
def test_a_checkpoint_opens(folder, subset, structure):
    stored = torch.load(folder / f"{subset}_{structure}.pt", weights_only=True)
    model = checkpoint_model()
    model.load_state_dict(stored["weights"])
    la = build(model, subset, structure)
    la.load_state_dict(stored["state"])
    close(la(stored["x"]), stored["prediction"])
    close(la.log_marginal_likelihood(), stored["evidence"])


@formats
def test_a_fit_of_the_earlier_default_rank_opens_under_the_new_default(folder):
    stored = torch.load(folder / "all_lowrank.pt", weights_only=True)
    model = checkpoint_model()
    model.load_state_dict(stored["weights"])
    la = build(model, "all", "lowrank", backend_kwargs=None)
    la.load_state_dict(stored["state"])
    close(la(stored["x"]), stored["prediction"])


@formats
def test_a_regressor_opens(folder):
    stored = torch.load(folder / "regressor.pt", weights_only=True)
    loaded = regressor()
    loaded.load_state_dict(stored["state"])
    close(loaded.laplace(stored["x"]), stored["prediction"])


@pytest.mark.parametrize("name", SOURCES)
@formats
def test_a_pickle_opens(folder, name):
    source, x, expected = torch.load(folder / f"{name}.pickle", weights_only=False)
    options = {"method": "linearized"} if name == "regressor" else {}
    prediction = source.predict_distribution(x, **options)
    close((prediction.mean, prediction.aleatoric_variance, prediction.epistemic_variance), expected)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_kernels_and_error_bars_open(folder):
    weights, states, x, expected = torch.load(folder / "predictors.pt", weights_only=True)
    model = checkpoint_model()
    model.load_state_dict(weights)
    loaded = [kernel(model), *(ErrorBars.from_state_dict(model, state) for state in states[1:])]
    loaded[0].load_state_dict(states[0])
    for predictors in loaded, torch.load(folder / "predictors.pickle", weights_only=False):
        close([predictor(x) for predictor in predictors], expected)


def test_pickled_results_of_format_1_open():
    stored = torch.load(FOLDERS[0] / "results.pickle", weights_only=False)
    x, y = stored["x"], stored["y"]
    for predictive, expected in stored["predictives"].values():
        close(predictive.log_prob(y), expected)
    for intervals, expected in stored["conformal"].values():
        close(intervals.interval(x, 0.8), expected)
    assert str(stored["comparison"][0]) == stored["comparison"][1]
    close(stored["botorch"][0].posterior(x).variance, stored["botorch"][1])
    la, expected = stored["unfitted"]
    la.fit([(x, y)])
    close(la(x), expected)
    close(stored["loss"][0](la.model(x), y), stored["loss"][1])
    la, expected, rounds = stored["trained"]
    close((la(x), len(la.history)), (expected, rounds))


def test_a_new_process_needs_no_data(tmp_path):
    model, x, y = problem(2)
    query = torch.randn(4, 3).double()
    fits = {pair: fitted(model, x, y, *pair, prior_precision=2.5) for pair in EVERY}
    states = {pair: la.state_dict() for pair, la in fits.items()}
    torch.save((model.state_dict(), states, query), tmp_path / "fit.pt")
    script = """
import sys, torch, helpers
weights, states, query = torch.load(sys.argv[1], weights_only=True)
model, results = helpers.problem(2, seed=1)[0], {}
model.load_state_dict(weights)
for pair, state in states.items():
    la = helpers.build(model, *pair)
    la.load_state_dict(state)
    results[pair] = la(query)
torch.save(results, sys.argv[1])
"""
    command = [sys.executable, "-c", script, tmp_path / "fit.pt"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    results = torch.load(tmp_path / "fit.pt")
    for pair, la in fits.items():
        close(results[pair], la(query), 1e-12)


@every
def test_what_is_stored_is_plain_and_holds_no_rows(subset, structure):
    model, x, y = problem(rows=3000)
    few, many = (build(model, subset, structure) for _ in range(2))
    few.fit([(x[:13].clone(), y[:13].clone())])
    many.fit([(x[:13], y[:13]), (x[13:], y[13:])])
    many(x)
    state = many.state_dict()
    assert state["format_version"] == 4
    assert {type(leaf) for leaf in leaves(state)} <= {
        torch.Tensor,
        int,
        float,
        str,
        bool,
        type(None),
    }
    for stored, smaller in (state, few.state_dict()), (many, few):
        data = pickle.dumps(stored)
        assert len(data) < len(pickle.dumps(smaller)) + 200
        assert x[0].numpy().tobytes() not in data


@every
def test_a_loaded_fit_goes_on_and_shares_nothing(subset, structure):
    model, x, y = problem(2)
    options = {"prior_precision": 3.0, "prior_mean": 0.1, "temperature": 2.0}
    first = fitted(model, x[:7], y[:7], subset, structure, **options)
    state, loaded = first.state_dict(), build(model, subset, structure)
    loaded.load_state_dict(state)
    for part in state["curvature"]:
        part.zero_()
    whole = fitted(model, x, y, subset, structure, **options)
    for la in first, loaded:
        la.fit(batches(x[7:], y[7:]), override=False)
        assert la.n_data == 13
        close(la(x), whole(x))
        close(la.log_marginal_likelihood(), whole.log_marginal_likelihood())


def test_a_sketch_keeps_its_own_columns(monkeypatch):
    monkeypatch.setattr(lowrank, "_FREE_ELEMENTS", 1)
    model, x, y = problem(2)
    options = {"subset": "all", "structure": "lowrank", "backend_kwargs": {"low_rank": 3}}
    la, loaded = fitted(model, x, y, **options), build(model, **options)
    state = la.state_dict()
    state["basis"], state["curvature"] = -state["basis"], [-state["curvature"][0]]
    loaded.load_state_dict(state)
    close(loaded(x), la(x))


@every
def test_a_checkpoint_of_anything_else_is_refused(subset, structure):
    model, x, y = problem()
    la = fitted(model, x, y, subset, structure, prior_precision=2.0)
    before, own = la(x), la.state_dict()

    def state_of(other, **options):
        return fitted(other, x, y, subset, structure, **options).state_dict()

    activation = copy.deepcopy(model)
    activation[1] = nn.ReLU()
    other = next(pair for pair in EVERY if pair[0] == subset and pair[1] != structure)
    for state, message in [
        (state_of(problem(seed=1)[0]), "weights"),
        (state_of(problem(link="softplus")[0]), "links"),
        (state_of(problem(floor=0.1)[0]), "links"),
        (state_of(activation), "links"),
        (state_of(model, backend=HeteroEF), "curvature"),
        (fitted(model, x, y, *other).state_dict(), "structure"),
        (own | {"format_version": 99}, "Upgrade"),
        (own | {"temperature": -1.0}, "temperature"),
        (own | {"curvature": [part * torch.nan for part in own["curvature"]]}, "damaged"),
        ({key: value for key, value in own.items() if key != "loss"}, "lacks 'loss'"),
        (model.state_dict(), "no laplace_hetero checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            la.load_state_dict(state)
        close(la(x), before, 0)


def test_other_layer_settings_are_refused():
    model, x, y = problem()
    model[1] = nn.LeakyReLU(0.01)
    state = fitted(model, x, y).state_dict()
    model[1] = nn.LeakyReLU(0.3)
    with pytest.raises(ValueError, match=r"negative_slope=0.01, not LeakyReLU negative_slope=0.3"):
        build(model).load_state_dict(state)


def test_damping_cannot_go_stale():
    with pytest.raises(AttributeError, match="damping"):
        fitted(*problem(), structure="kron").damping = True


def test_other_covered_weights_are_refused():
    model, x, y = problem()
    state = fitted(model, x, y, "subnetwork").state_dict()
    other = build(model, "subnetwork", subnetwork_indices=torch.tensor([2, 21, 7, 13, 16, 25, 0]))
    with pytest.raises(ValueError, match="subnetwork_indices"):
        other.load_state_dict(state)
    state = fitted(model, x, y, "all").state_dict()
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="requires_grad"):
        build(model, "all").load_state_dict(state)


@every
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda la: pickle.loads(pickle.dumps(la))])
def test_a_copy_predicts_new_inputs(subset, structure, duplicate):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure)
    la.optimize_prior_precision(n_steps=3)
    la(x)
    twin, query = duplicate(la), torch.randn(13, 3).double()
    close(twin(query), la(query), 1e-12)
    unfitted = duplicate(build(model, subset, structure, prior_precision=la.prior_precision))
    unfitted.fit(batches(x, y))
    close(unfitted(query), la(query), 1e-12)


def test_a_regressor_refuses_another_link_and_stays_as_it_was():
    _, x, y = problem(2)
    source, target = regressor().fit([(x, y)]), regressor()
    target.head = NaturalHeteroscedasticHead(4, 2, "exp").double()
    target.fit([(x, y)])
    before = target(x), target.laplace(x)
    with pytest.raises(ValueError, match="links"):
        target.load_state_dict(source.state_dict())
    close((target(x), target.laplace(x)), before, 0)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_a_stored_ensemble_opens(folder):
    estimator, quantiles = torch.load(folder / "ensemble.pickle", weights_only=False)
    for twin in estimator, pickle.loads(pickle.dumps(estimator)):
        close(twin.predict_quantiles(messy_table()[0][:5]), quantiles)


@pytest.mark.filterwarnings("ignore:The groups", "ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda folder: folder.name)
def test_pickles_with_bounds_exact_values_and_counts_open(folder):
    for use, kept, x, y, expected in torch.load(folder / "shapes.pickle", weights_only=False):
        for twin in pickle.loads(pickle.dumps(kept)), kept:
            close(stored_shapes.USES[use](twin, stored_shapes.as_given(x), y), expected, 1e-6)


@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda folder: folder.name)
def test_checkpoints_with_bounds_and_exact_values_open(folder):
    networks = stored_shapes.networks()
    for name, states, x, y, expected in torch.load(folder / "shapes.pt"):
        model = networks[name][0]
        model.load_state_dict(states["weights"])
        loaded = ErrorBars.from_state_dict(model, states["bars"])
        bars = ErrorBars.from_state_dict(model, loaded.state_dict())
        frozen, tracker = bars.freeze([0.1, 0.9]), conformalize(bars, [(x, y)]).online(0.8)
        frozen.load_state_dict(states["frozen"])
        tracker.load_state_dict(states["tracker"])
        actual = stored_shapes.USES["predictor"](bars, x, y), frozen(x), tracker.multiplier
        close(actual, expected, 1e-6)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_every_other_kind_of_pickle_opens(folder):
    stored = torch.load(folder / "results.pickle", weights_only=False)
    assert {use for use, *_ in stored} >= {"frozen", "predictive", "conformal", "botorch", "paths"}
    for use, kept, x, y, expected in stored:
        for twin in kept, pickle.loads(pickle.dumps(kept)):
            close(USES[use](twin, x, y), expected, 1e-6)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_error_bars_of_plain_networks_open_and_can_be_stored_again(folder):
    networks = plain_networks()
    for name, weights, state, x, y, expected in torch.load(folder / "error_bars.pt"):
        model = networks[name][0]
        model.load_state_dict(weights)
        loaded = ErrorBars.from_state_dict(model, state)
        for bars in loaded, ErrorBars.from_state_dict(model, loaded.state_dict()):
            close(USES["predictor"](bars, x, y), expected, 1e-6)


@pytest.mark.parametrize("name", ["results.pickle", "shapes.pickle", "ensemble.pickle"])
def test_a_pickle_of_the_newest_format_names_no_class_of_the_fit(name):
    """Only the layers inside a user's own model are named, and those that stand in for them."""
    with zipfile.ZipFile(FOLDERS[-1] / name) as archive:
        data = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    named = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    modules = {own.split()[0] for own in named if own.startswith("laplace_hetero")}
    allowed = (
        "_pickles",
        "_math.heads",
        "_serving.closed_form",
        "_training.regressor",
    )
    assert modules <= {f"laplace_hetero.{module}" for module in allowed}


def test_a_pickle_of_a_later_format_is_refused():
    blank, arguments, state = fitted(*problem()).__reduce_ex__(4)
    with pytest.raises(ValueError, match="Upgrade"):
        blank(*arguments).__setstate__(state | {"format_version": 99})


def test_the_state_of_a_frozen_module_of_format_2_loads():
    stored = torch.load(FOLDERS[1] / "results.pickle", weights_only=False)
    triples = zip(stored, stored[2:])
    pairs = [(a[1], b) for a, b in triples if (a[0], b[0]) == ("predictor", "frozen")]
    assert len(pairs) == 7
    for bars, (_, old, x, _, expected) in pairs[:3]:
        frozen = bars.freeze()
        for value in frozen.state_dict().values():
            value.zero_()
        frozen.load_state_dict(old.state_dict())
        close(frozen(x), expected, 1e-6)


class TenBits(torch.overrides.TorchFunctionMode):
    """Rounds the factors of each product as a GPU's TF32 does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (nn.functional.linear, torch.conv1d):
            rounded = (
                (v.detach().view(torch.int32) + 2**12 & -(2**13)).view(v.dtype) for v in args[:2]
            )
            args = *(v + (r - v.detach()) for v, r in zip(args, rounded)), *args[2:]
        return func(*args, **(kwargs or {}))


def test_a_checkpoint_opens_on_a_device_that_multiplies_with_ten_bits():
    for _ in range(25):
        layers = nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.Sigmoid()
        model = nn.Sequential(*layers, nn.Linear(8, 8), nn.Sigmoid(), NaturalHeteroscedasticHead(8))
        x, y = torch.randn(6, 2, 4), torch.randn(6)
        exact, loaded = fitted(model, x, y), build(model)
        with TenBits():
            coarse = fitted(model, x, y).state_dict()
        loaded.load_state_dict(coarse)
        close(loaded(x), exact(x), 0.05)
