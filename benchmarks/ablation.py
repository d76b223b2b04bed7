"""What the estimator loses when each of its mechanisms is switched off, on development splits.

    python benchmarks/ablation.py DATA_DIR

The training part of each table of `frames.py` is cut again, and three small tables of `DATA_DIR`
are read in splits 3 and 4. Scores and trained members are kept under `--results`, and are not
made again, so empty that folder when the estimator changes.
"""

import argparse
import inspect
import json
import pickle
import pkgutil
import textwrap
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import frames
import joblib
import numpy as np
import pandas as pd
import tables
import torch

from laplace_hetero._tables import training
from laplace_hetero._tables.narrow import NarrowTrainer
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

SMALL = [f"{name}-{split}" for name in ("yacht", "boston", "concrete") for split in (3, 4)]
MOST_TRAINING, MOST_SCORED = 1500, 2000
# A switch is a constant with a new value, or a function with an edit of its source.
# These change what the wide networks learn. They are scored without the narrow networks.
EARLY = {
    "emphasis on quiet rows": ("wide:_train", "counts * emphasis", "counts"),
    "averaged weights": ("wide:_AVERAGING", 1.0),
    "gates": ("wide:_GATE_RATE", 0.0),
    "ramps": ("ramps:_MOST_PER_NUMBER", 0),
    "mean targets of categories": ("features:_LEVELS_FOR_MEANS", np.inf),
    "pooling of rare categories": ("features:_LEAST_SEEN", 1),
    "bound on a number's range": ("preparation:SPAN", np.inf),
    "wild features": ("preparation:WILD_RATIO", np.inf),
    "logarithm of the target": ("targets:_ORIGINS", ()),
    "no origin close to the labels": ("targets:_origins", "> nearest", "> 0"),
    "standard error of the logarithm's gain": ("targets:_best_warp", "- gains", "- 0 * gains"),
    "weight decay": ("wide:_DECAY", 0.0),
    "skew of the wide networks": ("wide:_STRETCH", torch.zeros(10)),
}
# These reuse the trained networks, and are scored on the whole ensemble.
LATE = {
    "narrow networks": ("narrow:_MOST_WORK", 0),
    "narrow networks' last rounds": (
        "training:_train_kinds",
        "narrow.finish, network",
        "getattr, network, 'la'",
    ),
    "narrow networks' weights by evidence": ("narrow:_SHARPNESS", 0.0),
    "principal components": ("narrow:_projection", "kept > lost", "False"),
    "dropping unpromising narrow networks": ("training:_PROMISING", 0.0),
    "wide networks": ("training:_LEAST_ROWS_FOR_WIDE", np.inf),
    "random walk beyond the data": ("wide:Wide.__call__", "+ drift", "+ 0 * drift"),
    "linear member": ("training:_train_kinds", "tasks.append(partial(train_linear", "pass  #"),
    "least penalty of a diagonal posterior": ("linear:_fit", "if not full:", "if False:"),
    "levelling off": ("features:_REACH", 1e9),
    "blend for rare categories": ("features:Features._fit_one_hot", "] / _LEAST_ROWS", "]"),
    "weighing of the kinds": ("weighing:SHARPNESS", 0.0),
    "averaging over the grid of weights": ("weighing:SHARPNESS", 1e6),
    "least weight": ("weighing:_posterior_mean", "0.3 /", "0 /"),
    "second pass of the weighing": ("weighing:weigh", "range(2)", "range(1)"),
    "own weights for the noise": (
        "weighing:weigh",
        "_posterior_mean(count, partial(score, weights))",
        "weights",
    ),
    "input-dependent shape": ("_math.mixture_shape:RATES", [1.0, 0, 0, 0, 0, 0, 0]),
    "prior on the shape": ("_math.mixture_shape:_PRIOR_SCALE", 100.0),
    "noise of rounding": ("_calibration.mixture:rounding_variance", "/ 12", "/ 1e12"),
}


def switched(name, *change):
    """Return a context in which the switch holds."""
    name = "laplace_hetero." + (name if name.startswith("_") else f"_tables.{name}")
    if len(change) == 1:
        owner, constant = name.split(":")
        return patch(f"{owner}.{constant}", change[0])
    function, (old, new), scope = pkgutil.resolve_name(name), change, {}
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{name} no longer holds {old!r}."
    exec(source.replace(old, new), function.__globals__, scope)
    stack = ExitStack()
    stack.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = scope[function.__name__].__code__
    return stack


def kept(owner, name, folder, key):
    """Return a context in which a function's results are stored, under `key` of its arguments."""
    function = getattr(owner, name)

    def stored(*args, **options):
        file = folder / f"{name}_{joblib.hash(key(*args, **options))}.pickle"
        if not file.exists():
            file.write_bytes(pickle.dumps(function(*args, **options)))
        return pickle.loads(file.read_bytes())

    return patch.object(owner, name, stored)


def load(data, table):
    if table in SMALL:
        name, split = table.split("-")
        X, y, X_scored, y_scored = (part.numpy() for part in tables.load(data, name, int(split)))
        return X, y[:, 0], X_scored, y_scored[:, 0]
    X, y, _, _ = frames.load(table, 0)
    cut = min(3 * len(y) // 4, MOST_TRAINING)
    return X[:cut], y[:cut], X[cut:][:MOST_SCORED], y[cut:][:MOST_SCORED]


def scores(data, folder, table, mechanisms):
    """Return the quantile score of `frames.py` and the log-likelihood, without `mechanisms`."""
    file = folder / f"{table} without {', '.join(mechanisms) or 'anything'}.json"
    if file.exists():
        return json.loads(file.read_text())
    X, y, new, truth = load(data, table)
    switches = [(EARLY | LATE)[name] for name in mechanisms]
    early = [switch for switch in switches if switch in EARLY.values()]
    of_wide = [switch for switch in early if switch[0].startswith(("wide", "ramps"))]

    def seen(rows):
        return [part.numpy().tobytes() for part in rows]

    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switched(*switch))
        for owner, name, key in (
            (training, "train_wide", lambda rows, *_, **__: (seen(rows), of_wide)),
            (NarrowTrainer, "train", lambda trainer, index, seed: (seen(trainer.rows), seed)),
            (NarrowTrainer, "finish", lambda trainer, net: (seen(trainer.rows), net.seed)),
        ):
            stack.enter_context(kept(owner, name, folder, key))
        prediction = HeteroscedasticMLPRegressor(random_state=0).fit(X, y).predict_distribution(new)
    levels = frames.LEVELS[:, None]
    errors = truth - prediction.icdf(torch.tensor(levels).unsqueeze(-1)).squeeze(-1).numpy()
    score = 2 * np.mean(errors * (levels - (errors < 0)))
    result = score, prediction.log_prob(truth).mean().item()
    file.write_text(json.dumps(result))
    return result


def row(data, folder, mechanism):
    """Summarize the tables on which the mechanism acts. A positive change is a loss without it."""
    base = ["narrow networks"] if mechanism in EARLY else []
    changes = []
    for table in [*frames.TABLES, *([] if base else SMALL)]:
        on, off = (scores(data, folder, table, names) for names in (base, [*base, mechanism]))
        changes.append((table.split("-")[0], off[0] / on[0] - 1, on[1] - off[1]))
    means = pd.DataFrame(changes, columns=["table", "score", "nats"]).groupby("table").mean()
    if (means := means[means.score.abs() > 1e-9]).empty:
        return [mechanism, 0, "", "", ""]
    return [
        mechanism,
        len(means),
        f"{means.score.median():+.2%}",
        f"{means.score.idxmax()} {means.score.max():+.1%}",
        f"{means.nats.idxmax()} {means.nats.max():+.3f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--mechanisms", nargs="+", default=list(EARLY | LATE))
    parser.add_argument("--results", type=Path, default=Path("results/ablation"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    args.results.mkdir(parents=True, exist_ok=True)
    tables.print_table(
        ["Switched off", "Tables", "Median change", "Worst table", "Most nats lost"],
        [row(args.data, args.results, mechanism) for mechanism in args.mechanisms],
    )
