"""Bayesian optimization under input-dependent noise, beside BoTorch's `SingleTaskGP`.

    python benchmarks/optimization.py

All models are fitted anew in each step, and pick a batch by pathwise Thompson sampling from the
same kind of candidates. The regret is that of the candidate with the best posterior mean. Finished
runs are kept under `--results`, and are not made again.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.sampling.pathwise import draw_matheron_paths
from botorch.test_functions import Branin, Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from sizes import RESULTS, sized
from tables import print_table
from torch import nn

from laplace_hetero import ToNatural, train_by_evidence
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel

# Each function with its largest noise. The noise falls thirtyfold along the first input.
FUNCTIONS = {"Branin": (Branin(negate=True), 30.0), "Hartmann-6": (Hartmann(negate=True), 1.0)}
FUNCTIONS = sized(FUNCTIONS, {"Branin": FUNCTIONS["Branin"]})
FIRST, BATCH, LAST, MANY, CANDIDATES = sized((50, 50, 300, 2000, 1000), (12, 2, 12, 16, 20))
ROUNDS, WAVES = sized((20, 64), (1, 2))
# The numbers of points at which the regret and the seconds are shown.
SHOWN = sized(
    {"regret": (FIRST, 100, 200, LAST), "seconds": (200, MANY)},
    {"regret": (LAST,), "seconds": (MANY,)},
)


def truth(name, x):
    function = FUNCTIONS[name][0]
    low, high = function.bounds
    return function(low + (high - low) * x, noise=False).unsqueeze(1)


def observe(name, x):
    return truth(name, x) + FUNCTIONS[name][1] * 30 ** (x[:, :1] - 1) * torch.randn_like(x[:, :1])


class Centred(nn.Module):
    def forward(self, x):
        return (x - 0.5) * 12**0.5


class FourierNetwork(nn.Module):
    """Fixed waves of three lengths, each length under its own prior, and a log-linear noise."""

    def __init__(self, inputs, lengths=(0.15, 0.3, 0.6), waves=WAVES):
        super().__init__()
        lengths = torch.tensor(lengths).view(-1, 1, 1)
        self.register_buffer("frequencies", torch.randn(len(lengths), inputs, waves) / lengths)
        self.means = nn.ModuleList(nn.Linear(2 * waves, 1) for _ in lengths)
        self.noise = nn.Sequential(Centred(), nn.Linear(inputs, 1))

    def forward(self, x):
        phases = x @ self.frequencies
        waves = torch.cat([phases.cos(), phases.sin()], -1) / phases.shape[-1] ** 0.5
        return sum(layer(own) for layer, own in zip(self.means, waves)), self.noise(x)


def fourier_network(x, y):
    model = nn.Sequential(FourierNetwork(x.shape[1]), ToNatural("log_variance")).double()
    return HeteroscedasticLaplaceModel(train_by_evidence(model, [(x, y)], max_rounds=ROUNDS))


def network(x, y):
    layers = nn.Linear(x.shape[1], 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2)
    model = nn.Sequential(Centred(), *layers, ToNatural("log_variance")).double()
    return HeteroscedasticLaplaceModel(train_by_evidence(model, [(x, y)], max_rounds=ROUNDS))


def gaussian_process(x, y):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


MODELS = {"MLP": network, "Fourier": fourier_network, "SingleTaskGP": gaussian_process}


def step(fit, x, y):
    """Return the next batch, the best guess so far, and the seconds that both took."""
    start = time.process_time()
    model = fit(x, (y - y.mean()) / y.std())
    with torch.no_grad():

        def best(points, count):
            mean = torch.cat([model.posterior(part).mean for part in points.split(250)])
            return points[mean.flatten().topk(count).indices]

        near = best(x, 10).repeat(CANDIDATES // 20, 1)
        near = (near + 0.1 * torch.rand_like(near[:, :1]) * torch.randn_like(near)).clamp(0, 1)
        candidates = torch.cat([near, torch.rand_like(near)])
        picks = draw_matheron_paths(model, torch.Size([BATCH]))(candidates).argmax(-1)
        return candidates[picks], best(candidates, 1), time.process_time() - start


def run(name, model, seed, first=FIRST, last=LAST):
    torch.manual_seed(seed)
    function, records = FUNCTIONS[name][0], []
    x = torch.rand(first, function.dim, dtype=torch.float64)
    y = observe(name, x)
    while len(x) <= last:
        batch, guess, seconds = step(MODELS[model], x, y)
        regret = float(function.optimal_value - truth(name, guess))
        records.append({"points": len(x), "regret": regret, "seconds": seconds})
        x, y = torch.cat([x, batch]), torch.cat([y, observe(name, batch)])
    return [{"function": name, "model": model} | record for record in records]


def report(runs):
    for column, sizes in SHOWN.items():
        groups = runs.groupby(["function", "model", "points"], sort=False)[column]
        cells = groups.mean().map("{:.3g}".format) + " +- " + groups.sem().map("{:.2g}".format)
        rows = [[*key, *row] for key, row in cells.unstack()[list(sizes)].iterrows()]
        print_table([column, "Model", *(f"{size:,} points" for size in sizes)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=sized(10, 1))
    parser.add_argument("--results", type=Path, default=RESULTS / "optimization")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The evidence had not settled")
    args.results.mkdir(parents=True, exist_ok=True)
    plans = [(seed, FIRST, LAST) for seed in range(args.seeds)]
    plans += [(seed, MANY, MANY) for seed in range(sized(2, 1))]
    records = []
    for plan in plans:
        for name in FUNCTIONS:
            for model in MODELS:
                file = args.results / f"{name}_{model}_{plan[0]}_{plan[1]}.json"
                if not file.exists():
                    file.write_text(json.dumps(run(name, model, *plan)))
                records += json.loads(file.read_text())
    report(pd.DataFrame(records))
