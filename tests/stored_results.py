"""Writes `results.pickle`: everything else that a user can keep, each with what it computed."""

import sys
from pathlib import Path

import numpy as np
import torch
from helpers import fitted, problem
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stored import regressor
from torch import nn

from laplace_hetero import (
    ErrorBars,
    StudentTLikelihood,
    ToNatural,
    add_error_bars,
    check_calibration,
    compare_structures,
    conformalize,
    train_by_evidence,
)
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

# What is computed from each kind of stored object, for inputs `x` and targets `y`.
USES = {
    "predictor": lambda bars, x, y: (bars(x), bars.predict_distribution(x).log_prob(y)),
    "conditioned": lambda bars, x, y: bars.condition(x[:2], y[:2])(x, diagonal_output=True),
    "frozen": lambda module, x, y: module(x),
    "predictive": lambda p, x, y: (p.log_prob(y), p.interval(0.8), p.covariance_matrix),
    "conformal": lambda band, x, y: (band.interval(x, 0.8), band.interval(x, 0.8, joint=True)),
    "tracker": lambda tracker, x, y: (tracker.interval(x), tracker.coverage),
    "novelty": lambda bars, x, y: bars.ood_p_value(x),
    "text": lambda report, x, y: torch.tensor(list(str(report).encode())),
    "botorch": lambda model, x, y: (model.posterior(x).mean, model.posterior(x).variance),
    "paths": lambda paths, x, y: paths(x),
    "estimator": lambda estimator, x, y: estimator.predict_quantiles(x),
}


def plain_networks():
    """Return networks that give a mean, or a mean and a log-variance, with their input shapes."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 1)
    networks = {
        "mlp": (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), (3,)),
        "sequence": (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), (5, 3)),
        "spread": (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4)), (3,)),
        "pooled": (nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32, 1)), (1, 4, 4)),
        "image": (nn.Sequential(*convolutions), (1, 4, 4)),
    }
    return {name: (model.double(), shape) for name, (model, shape) in networks.items()}


def error_bars():
    """Yield each predictor with the name of its network, and some rows."""
    kinds = [
        {},
        {"refit_mean": True},
        {"subset_of_weights": "last_layer"},
        {"hessian_structure": "gp", "n_subset": 8},
    ]
    for name, (model, shape) in plain_networks().items():
        x, spread = torch.randn(70, *shape).double(), "log_variance" if name == "spread" else None
        mean = model(x).detach()[..., : 2 if spread else None]
        y = mean + 0.1 * (3 * mean).exp() * torch.randn_like(mean)
        for options in kinds if name == "mlp" else kinds[:1]:
            loaders = [(x[:40], y[:40])], [(x[40:], y[40:])]
            yield name, add_error_bars(model, *loaders, spread=spread, **options), x[:12], y[:12]


def deployed():
    """Yield two networks' bounded error bars, conformal intervals by group, and a tracker."""
    networks, x = plain_networks(), torch.randn(120, 3).double()
    models = [networks[name][0] for name in ("mlp", "sequence")]
    y = (models[0](x).detach() + torch.randn(120, 2).exp()).clamp(min=0)
    bars = add_error_bars(models, [(x[:60], y[:60])], [(x[60:], y[60:])], bounds=(0, None))
    yield "predictor", bars, x[:12], y[:12]
    conformal = conformalize(bars, [(x, y)], by=site)
    yield "conformal", conformal, x[:12], y[:12]
    tracker = conformal.online(0.8)
    tracker.interval(x[:5])
    tracker.update(x[:3], y[:3])
    yield "tracker", tracker, x[:12], y[:12]


def site(x):
    return x[:, 0] > 0


def results():
    """Yield `(use, object, x, y)`."""
    from botorch.sampling.pathwise import draw_matheron_paths

    model, x, y = problem(2, "softplus", 0.1, rows=24)
    pairs = [("last_layer", s) for s in ("diag", "kron", "full", "gp")] + [("subnetwork", "full")]
    pairs += [("all", s) for s in ("diag", "kron", "full", "lowrank", "gp")]
    fits = [fitted(model, x, y, *pair) for pair in pairs]
    spread = nn.Sequential(plain_networks()["spread"][0], ToNatural("log_variance"))
    conditioned = fits[1].condition(x[:2], y[:2])
    for la in *fits, fitted(spread, x, y), conditioned:
        yield "frozen", la.freeze(), x, y
    for source in fits[1], conditioned, regressor().fit([(x, y)]):
        yield "conformal", conformalize(source, [(x, y)]), x, y
    heavy = train_by_evidence(problem(2)[0], [(x, y)], likelihood=StudentTLikelihood(5))
    for method in "linearized", "sampling", "exact":
        yield "predictive", heavy.predict_distribution(x, method), x, y
    yield "predictive", regressor().fit([(x, y)]).predict_distribution(x), x, y
    yield "text", check_calibration(heavy, [(x, y)]), x, y
    yield "text", compare_structures(model, [(x, y)], [(x, y)], pairs[:1]), x, y
    for name, bars, rows, labels in error_bars():
        for use in "predictor", "conditioned":
            yield use, bars, rows, labels
        yield "frozen", bars.freeze(), rows, labels
        yield "frozen", bars.freeze(quantiles=[0.1, 0.9]), rows, labels
        yield "novelty", bars, rows, labels
        yield "predictive", bars.predict_distribution(rows), rows, labels
        yield "conformal", conformalize(bars, [(rows, labels)]), rows, labels
        if name == "mlp":
            seen = HeteroscedasticLaplaceModel(bars).condition_on_observations(x[:2], y[:2])
            yield "botorch", seen, rows, labels
            yield "paths", draw_matheron_paths(seen, torch.Size([3])), rows, labels
    yield from deployed()
    X, target = x.numpy(), np.exp(y.numpy()).clip(1)
    estimator = HeteroscedasticMLPRegressor([(2,)], max_rounds=2, random_state=0)
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, target)
    yield "estimator", estimator, X, target
    yield "predictive", estimator.predict_distribution(X), X, target
    for source in estimator, pipeline:
        yield "conformal", conformalize(source, [(X, target)]), X, target


def write(folder):
    for name in "results.pickle", "error_bars.pt":
        assert not (folder / name).exists(), "What was stored must keep opening."
    stored = [(use, kept, x, y, USES[use](kept, x, y)) for use, kept, x, y in results()]
    torch.save(stored, folder / "results.pickle")
    networks, states = plain_networks(), []
    for name, bars, x, y in error_bars():
        loaded = ErrorBars.from_state_dict(networks[name][0], state := bars.state_dict())
        weights = networks[name][0].state_dict()
        states.append((name, weights, state, x, y, USES["predictor"](loaded, x, y)))
    torch.save(states, folder / "error_bars.pt")


if __name__ == "__main__":
    import stored_results  # Pickles then name `site` by this module.

    stored_results.write(Path(sys.argv[1]))
