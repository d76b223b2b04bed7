"""Totals over many new rows from one region, for each kind of predictor, on simulated data.

    python benchmarks/sums.py [--fits 20]

Each fit has new training rows. Its totals are those of 1,000 new rows in each of twelve regions.
Six are broad, and hold a quarter of the inputs each. Six are small, and span a quarter of each
input's range. Finished fits are kept under `--results`.
"""

import argparse
import json
import warnings
from itertools import product
from pathlib import Path

import torch
from sizes import ESTIMATOR, RESULTS, sized
from tables import print_table
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, add_error_bars, train_by_evidence
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

ROWS, NEW_ROWS, STEPS = sized((600, 1000, 500), (90, 20, 5))
NOISES = {"noisy": 0.3, "no noise": 0.0}


def labels(x, noise):
    signal = (1.5 * x[:, :1]).sin() + 0.5 * x[:, 1:2] * x[:, 2:3] + 0.3 * x[:, 3:].abs()
    return signal + noise * (x[:, :1] / 3).exp() * torch.randn(len(x), 1)


def inputs(rows):
    return 3.46 * (torch.rand(rows, 4) - 0.5)


def broad():
    """Yield inputs from the outer quarters of the first three inputs."""
    for column, side in product(range(3), (-1, 1)):
        x = inputs(NEW_ROWS)
        x[:, column] = side * (x[:, column] / 4 + 1.3)
        yield x


def small():
    for _ in range(6):
        yield 0.75 * inputs(1) + 0.25 * inputs(NEW_ROWS)


def behind(network, x, y):
    cut = 2 * len(x) // 3
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x[:cut]), y[:cut]).backward()
        optimizer.step()
        schedule.step()
    return add_error_bars(network, [(x[:cut], y[:cut])], [(x[cut:], y[cut:])])


def mlp(x, y):
    layers = nn.Linear(4, 40), nn.SiLU(), nn.Linear(40, 40), nn.SiLU(), nn.Linear(40, 1)
    return behind(nn.Sequential(*layers), x, y)


def convolutional(x, y):
    first = nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 32, 1), nn.SiLU(), nn.Flatten()
    return behind(nn.Sequential(*first, nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)), x, y)


def laplace(x, y):
    hidden = nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU()
    network = nn.Sequential(*hidden, NaturalHeteroscedasticHead(16))
    return train_by_evidence(network, [(x, y)], max_rounds=sized(40, 1))


def estimator(x, y):
    return HeteroscedasticMLPRegressor(random_state=0, **ESTIMATOR).fit(x, y)


METHODS = {
    "`add_error_bars`, all weights": mlp,
    "`add_error_bars`, last layer": convolutional,
    "`train_by_evidence`": laplace,
    "the estimator": estimator,
}


def run(method, noise, seed):
    """Return whether each total is covered, by joint and by independent draws."""
    torch.manual_seed(seed)
    x = inputs(ROWS)
    with warnings.catch_warnings(action="ignore"):
        predictor = method(x, labels(x, noise))
    found = []
    for x in *broad(), *small():
        prediction, total = predictor.predict_distribution(x), labels(x, noise).sum()
        draws = (prediction.sample((199,), joint=joint) for joint in (True, False))
        found.append([10 <= int((own.sum((1, 2)) < total).sum()) < 190 for own in draws])
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fits", type=int, default=sized(20, 1))
    parser.add_argument("--results", type=Path, default=RESULTS / "sums")
    args, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    for title, method in METHODS.items():
        rows.append([title])
        for noise in NOISES.values():
            found = []
            for seed in range(args.fits):
                file = args.results / f"{method.__name__}_{noise}_{seed}.json"
                if not file.exists():
                    file.write_text(json.dumps(run(method, noise, seed)))
                found.append(json.loads(file.read_text()))
            for covered in torch.tensor(found).float().chunk(2, 1):
                rows[-1].append("{:.0%} / {:.0%}".format(*covered.mean((0, 1))))
    titles = [f"{noise}, {size}" for noise, size in product(NOISES, ["broad", "small"])]
    print_table(["90% coverage, joint / independent draws", *titles], rows)
