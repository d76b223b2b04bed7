"""Writes `shapes.pickle` and `shapes.pt`: fits with bounds, exact values, counts and skew.

Run `python tests/stored_shapes.py FOLDER` once for each new format.
"""

import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from laplace_hetero import add_error_bars, conformalize
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


def described(prediction, y):
    moments = prediction.mean, prediction.aleatoric_variance, prediction.epistemic_variance
    scores = prediction.log_prob(y), prediction.cdf(y), prediction.crps(y), prediction.entropy()
    return moments, scores, prediction.interval(0.8)


def tracked(tracker, x, y):
    before = tracker.interval(x)
    tracker.update(x, y)
    return before, tracker.interval(x), tracker.coverage


# What is computed from each kind of stored object, for inputs `x` and targets `y`.
USES = {
    "predictor": lambda source, x, y: described(source.predict_distribution(x), y),
    "members": lambda source, x, y: [described(own, y) for own in source.predict_members(x)],
    "predictive": lambda prediction, x, y: described(prediction, y),
    "moments": lambda bars, x, y: (bars(x), bars.ood_p_value(x), bars.condition(x[:2], y[:2])(x)),
    "frozen": lambda module, x, y: module(x),
    "conformal": lambda band, x, y: (band.interval(x, 0.8), band.interval(x, 0.8, joint=True)),
    "tracker": tracked,
}


def site(x):
    return x.flatten(1)[:, 0] > 0


def networks():
    """Return networks by name, with their input shapes."""
    torch.manual_seed(0)
    found = {
        "skewed": (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), (3,)),
        "closed": (nn.Sequential(nn.Linear(3, 1), nn.ReLU()), (3,)),
        "constant": (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), (3,)),
        "image": (nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh()), (1, 4, 4)),
    }
    return {name: (model.double(), shape) for name, (model, shape) in found.items()}


def error_bars():
    """Yield each predictor with the name of its network, and its rows."""
    for name, (model, shape) in networks().items():
        x = torch.randn(300, *shape).double()
        mean = model(x).detach()
        noise = torch.randn_like(mean)
        y, bounds = {
            "skewed": ((mean + noise.exp() - 1.6).clamp(min=-1.2), (-1.2, None)),
            "closed": (mean * (1 + 0.2 * noise), None),
            "constant": ((mean + 0.2 * noise) * (torch.arange(mean.shape[-1]) == 0), None),
            "image": ((mean + 0.3 * (noise - noise.roll(1, -1))).clamp(-0.5, 0.5), (-0.5, 0.5)),
        }[name]
        loaders = [(x[:100], y[:100])], [(x[100:], y[100:])]
        yield name, add_error_bars(model, *loaders, bounds=bounds), x, y


def estimators():
    """Yield estimators with their rows, of which the first has a new category."""
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, 200))
    X = pd.DataFrame({"x": x, "state": random.choice(["closed", "open", "late"], 200)})
    counts = random.poisson(np.exp(x - 1))
    for y in (
        (X.state != "closed").to_numpy() * (100 + 2 * x + noise),
        np.where(random.random(200) < 0.3, 5.0, 100 + 2 * x + noise),
        np.round(x + noise),
        counts,
        np.column_stack([counts, np.exp(x + 0.5 * noise), 0 * x + 3]),
    ):
        estimator = HeteroscedasticMLPRegressor([(2,), (3,)], max_rounds=2, random_state=0)
        new = X.copy()
        new.loc[0, "state"] = "new"
        yield estimator.fit(X, y), new, 1.0 * y


def kept():
    """Yield `(use, object, x, y)`."""
    fits = [(bars, x, y, site) for _, bars, x, y in error_bars()]
    fits += [(estimator, X, y, "state") for estimator, X, y in estimators()]
    for source, x, y, by in fits:
        few = x[:12].clone() if torch.is_tensor(x) else x[:12].copy(), 1.0 * y[:12]
        yield "predictor", source, *few
        yield "predictive", source.predict_distribution(few[0]), *few
        conformal = conformalize(source, [(x[1:], y[1:])], by=by)
        yield "conformal", conformal, *few
        tracker = conformal.online(0.8)
        tracked(tracker, *few)
        yield "tracker", tracker, *few
        if torch.is_tensor(x):
            yield "moments", source, *few
            yield "frozen", source.freeze(), *few
            yield "frozen", source.freeze([0.1, 0.9]), *few
        else:
            yield "members", source, *few


def as_stored(x):
    """Return a table as lists, since a pickle of pandas need not open in another release."""
    return x.to_dict("list") if isinstance(x, pd.DataFrame) else x


def as_given(x):
    return pd.DataFrame(x) if isinstance(x, dict) else x


def write(folder):
    for name in "shapes.pickle", "shapes.pt":
        assert not (folder / name).exists(), "What was stored must keep opening."
    stored = [
        (use, source, as_stored(x), y, USES[use](deepcopy(source), x, y))
        for use, source, x, y in kept()
    ]
    torch.save(stored, folder / "shapes.pickle")
    models, states = networks(), []
    for name, bars, x, y in error_bars():
        x, y = x[:40].clone(), y[:40].clone()
        tracker = conformalize(bars, [(x, y)]).online(0.8)
        tracked(tracker, x, y)
        own = {
            "weights": models[name][0].state_dict(),
            "bars": bars.state_dict(),
            "frozen": bars.freeze([0.1, 0.9]).state_dict(),
            "tracker": tracker.state_dict(),
        }
        results = USES["predictor"](bars, x, y), bars.freeze([0.1, 0.9])(x), tracker.multiplier
        states.append((name, own, x, y, results))
    torch.save(states, folder / "shapes.pt")


if __name__ == "__main__":
    import stored_shapes  # Pickles then name `site` by this module.

    stored_shapes.write(Path(sys.argv[1]))
