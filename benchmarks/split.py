"""The split of the variance beside the truth, for labels whose noise is known or absent.

    python benchmarks/split.py DATA_DIR [--figure FILE]

The first table has the noise's share of the squared error on simulated functions. The second adds
known noise to real tables' labels, and has the rise of the aleatoric variance over that noise.
"""

import argparse
import copy
import json
import warnings
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import tables
import torch
from sizes import ESTIMATOR, RESULTS, sized
from torch import nn

from laplace_hetero import add_error_bars
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

STEPS, REPEATS = sized((600, 10), (10, 1))
TABLES = sized(["concrete", "power", "kin8nm", "wine"], ["wine"])
# Each has a variance of about 1, for five inputs that are uniform with a variance of 1.
FUNCTIONS = {
    "ridges": lambda a, b, c, d, e: (1.5 * a + b).sin() + 0.6 * c * d.tanh() + 0.5 * e,
    "bump": lambda a, b, c, d, e: 4 * (-(a**2 + b**2 + c**2) / 2).exp() + 0.3 * d * e,
    "kinks": lambda a, b, c, d, e: a.maximum(b) + 0.7 * (c - d).abs() + 0.3 * e**2,
}
NOISES = {
    "none": lambda x: 0 * x[:, :1],
    "low": lambda x: 0.05 + 0 * x[:, :1],
    "high": lambda x: 0.4 + 0 * x[:, :1],
    "input-dependent": lambda x: 0.1 * x[:, :1].exp(),
}


def trained(model, train, valid):
    """Return the network at its least validation error."""
    optimizer, checks = torch.optim.AdamW(model.parameters(), fused=True), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, STEPS, pct_start=0.2)
    for step in range(1, STEPS + 1):
        rows = torch.randint(len(train[0]), (128,))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            error = nn.functional.mse_loss(model(valid[0]), valid[1]).item()
            checks.append((error, copy.deepcopy(model)))
    return min(checks, key=lambda check: check[0])[1]


def behind(model, x, y):
    cut = 3 * len(x) // 4
    train, valid = (x[:cut], y[:cut]), (x[cut:], y[cut:])
    return add_error_bars(trained(model, train, valid), [train], [valid])


def behind_an_mlp(x, y):
    hidden = nn.Linear(x.shape[1], 48), nn.GELU(), nn.Linear(48, 48), nn.ReLU()
    return behind(nn.Sequential(*hidden, nn.Linear(48, 1)), x, y)


def estimator(x, y):
    return HeteroscedasticMLPRegressor(random_state=0, **ESTIMATOR).fit(x, y)


METHODS = {"network": behind_an_mlp, "estimator": estimator}


def shares(predictor, x, signal, noise):
    p = predictor.predict_distribution(x)
    error = (p.mean - signal).square().mean() + noise.mean()
    return float(noise.mean() / error), float(p.aleatoric_variance.mean() / p.variance.mean())


def simulated(method, function, noise, rows):
    x = 3.46 * (torch.rand(rows + 3000, 5) - 0.5)
    signal, variance = FUNCTIONS[function](*x.split(1, 1)), NOISES[noise](x)
    y = signal + variance.sqrt() * torch.randn_like(signal)
    return shares(METHODS[method](x[:rows], y[:rows]), x[rows:], signal[rows:], variance[rows:])


def surrogate():
    """A convolutional network learns twenty steps of a reaction with diffusion on a plane."""
    field = nn.functional.avg_pool2d(torch.randn(sized(500, 80), 1, 18, 18), 3, 1)
    y = x = 2 * field.tanh()
    for _ in range(20):
        neighbours = sum(y.roll(step, axis) for step in (1, -1) for axis in (2, 3))
        y = y + 0.05 * (neighbours - 4 * y) + 0.1 * (y - y**3)
    sizes, layers = [(1, 12), (12, 12), (12, 12), (12, 1)], []
    for inputs, outputs in sizes:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="circular"), nn.GELU()]
    cut = 4 * len(x) // 5
    bars = behind(nn.Sequential(*layers[:-1]), x[:cut], y[:cut])
    return shares(bars, x[cut:], y[cut:], torch.zeros(1))


def added_noise(method, data, table, repeat):
    """Add as much noise as the predictor's own squared error, and fit again.

    The ``repeat`` is a part of the run's name, which seeds it.
    """
    x, y, new, truth = (part.float() for part in tables.load(data, table, 0))
    std, mean = torch.std_mean(x, 0)
    x, new, unit = (x[:2000] - mean) / std, (new - mean) / std, y.std()
    y, truth = (y[:2000] - y.mean()) / unit, (truth - y.mean()) / unit
    before = METHODS[method](x, y).predict_distribution(new)
    noise = float((before.mean - truth).square().mean())
    after = METHODS[method](x, y + noise**0.5 * torch.randn_like(y)).predict_distribution(new)
    return float(after.aleatoric_variance.mean() - before.aleatoric_variance.mean()) / noise


def kept(folder, function, *arguments):
    """Return a run's result. It is seeded by its name, and is made only once."""
    name = "_".join([function.__name__, *(str(a) for a in arguments if not isinstance(a, Path))])
    if not (file := folder / f"{name}.json").exists():
        torch.manual_seed(sum(name.encode()))
        with warnings.catch_warnings(action="ignore"):
            file.write_text(json.dumps(function(*arguments)))
    return json.loads(file.read_text())


def draw(runs, file):
    _, axes = plt.subplots(figsize=(4.6, 4.2), layout="constrained")
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
    for (method, own), marker in zip(runs.groupby("method", sort=False), "o^"):
        axes.scatter(own.true, own.predicted, label=method, marker=marker, alpha=0.75)
    axes.set(xlabel="True share of noise in the squared error", ylabel="Predicted aleatoric share")
    axes.legend(frameon=False)
    plt.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--results", type=Path, default=RESULTS / "split")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    cases = list(product(args.methods, FUNCTIONS, NOISES, sized([300, 1200], [90])))
    runs = pd.DataFrame(
        [(*case, *kept(args.results, simulated, *case)) for case in sized(cases, cases[::12])],
        columns=["method", "function", "noise", "rows", "true", "predicted"],
    )
    lines = []
    for method, own in runs.groupby("method", sort=False):
        means = own.groupby("noise", sort=False)[["true", "predicted"]].mean()
        cells = [f"{true:.2f} / {predicted:.2f}" for true, predicted in means.to_numpy()]
        lines.append([method, *cells, f"{(own.true - own.predicted).abs().mean():.2f}"])
    tables.print_table(["Share of noise, true / predicted", *means.index, "Mean distance"], lines)
    print(f"A convolutional surrogate without noise: {kept(args.results, surrogate)[1]:.2f}\n")
    lines = [[method] for method in args.methods]
    for line, table in product(lines, TABLES):
        arguments = args.results, added_noise, line[0], args.data, table
        rises = pd.Series([kept(*arguments, repeat) for repeat in range(REPEATS)])
        line.append(f"{rises.mean():.2f} ({rises.min():.2f} to {rises.max():.2f})")
    tables.print_table(["Rise of the aleatoric variance over the added noise", *TABLES], lines)
    if args.figure:
        draw(runs, args.figure)
