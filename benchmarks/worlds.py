"""Simulated problems whose true distribution is known, behind a network and for the estimator.

    python benchmarks/worlds.py [WORLD ...] [--rows 600 3000] [--seeds 0 1 2]

A run is wrong if an interval misses its level in some group of rows, if it is certain of a wrong
value, if its quantile score is over 1.25 times the truth's, or if its variance is off by a factor
of 1.75. Finished runs are kept under `--results`, and are not made again.
"""

import argparse
import copy
import json
import math
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from sizes import ESTIMATOR, RESULTS, sized
from tables import print_table
from torch import nn

from laplace_hetero import add_error_bars
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

RARE, COMMON = 6, 5  # The columns of a flag that 3% of the rows have, and of one that 20% have.


class World(NamedTuple):
    """`draw` maps inputs to one draw of the labels, and coverage must hold along the input `by`.

    The network is told the `bounds`, and the estimator is not. The network's output is multiplied
    by the `unit`. The `codes` replace some of the labels that a fit sees.
    """

    draw: Callable
    by: int = 0
    bounds: tuple | None = None
    unit: Callable = lambda x: torch.ones(len(x))
    codes: tuple = ()


def inputs(rows):
    flags = torch.rand(rows, 2) < torch.tensor([0.2, 0.03])
    return torch.cat([torch.randn(rows, 5), flags], 1)


def signal(x):
    return x[:, 0].tanh() + 0.5 * x[:, 1].mul(1.5).cos() + 0.25 * x[:, 2] * x[:, 3]


def normal(x):
    return torch.randn(len(x))


def student(x, df):
    return torch.distributions.StudentT(df).sample((len(x),))


def event(x, chance):
    return (torch.rand(len(x)) < chance).float()


def growing(x):
    return 0.3 * (0.45 * x[:, 0]).exp()


def decades(x):
    return 10 ** (2 + 2 * x[:, 0].div(1.5).tanh())


def unlike_tails(x):
    return signal(x)[:, None] + 0.3 * torch.stack([normal(x), student(x, 3.0)], 1)


WORLDS = {
    "Gaussian": World(lambda x: signal(x) + growing(x) * normal(x)),
    "heavy tails": World(lambda x: signal(x) + growing(x) * student(x, 3.5)),
    "unlike tails": World(unlike_tails),
    "log-normal": World(lambda x: (signal(x) / 2 + 0.6 * normal(x)).exp(), bounds=(0, None)),
    "turning skew": World(lambda x: signal(x) + 0.4 * x[:, 0].sign() * normal(x).square().sub(1)),
    "shares": World(lambda x: (0.4 + 0.4 * signal(x) + 0.25 * normal(x)).clamp(0, 1), 0, (0, 1)),
    "counts": World(lambda x: torch.poisson((signal(x).clamp(max=2) - 0.7).exp()), 0, (0, None)),
    "decades": World(lambda x: decades(x) * (2 + signal(x) / 4 + 0.2 * normal(x)), unit=decades),
    "spikes": World(lambda x: signal(x) + 0.3 * normal(x) - 8 * event(x, 0.025)),
    "rare kind": World(lambda x: signal(x) + (0.3 + 6 * x[:, RARE]) * normal(x), RARE),
    "rare level": World(lambda x: signal(x) + 0.4 * normal(x) + 40 * x[:, RARE], RARE),
    "two modes": World(lambda x: signal(x) + 0.3 * normal(x) + 2.5 * event(x, 0.35)),
    "fork": World(lambda x: signal(x) + 0.2 * normal(x) + x[:, 0].relu() * normal(x).sign()),
    "closed": World(
        lambda x: (1 - x[:, COMMON]) * (20 + signal(x) + 0.5 * normal(x)), COMMON, (0, None)
    ),
    "hurdle": World(
        lambda x: event(x, x[:, 0].sigmoid()) * (6 + signal(x) + 0.4 * normal(x)), 0, (0, None)
    ),
    "no change": World(lambda x: event(x, 0.6) * (signal(x) + normal(x))),
    "typos": World(lambda x: signal(x) + growing(x) * normal(x), codes=(-999.0, -999.0, 1e5)),
}


def labels(world, x):
    return world.draw(x).reshape(len(x), -1)


class Network(nn.Module):
    """An MLP that works on standardized labels, and answers in their own units."""

    def __init__(self, world, x, y):
        super().__init__()
        hidden = nn.Linear(x.shape[1], 24), nn.GELU(), nn.Linear(24, 24), nn.GELU()
        self.unit, self.body = world.unit, nn.Sequential(*hidden, nn.Linear(24, y.shape[1]))
        self.std, self.mean = torch.std_mean(y / self.unit(x)[:, None], 0)

    def forward(self, x):
        return self.unit(x)[:, None] * (self.mean + self.std * self.body(x))

    def loss(self, x, y):
        return ((self(x) - y) / (self.unit(x)[:, None] * self.std)).square().mean()


def trained(world, train, valid, steps):
    """Return a network that was trained by squared error, at its best on the validation rows."""
    network, checks = Network(world, *train), []
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, steps, pct_start=0.1)
    for step in range(1, steps + 1):
        rows = torch.randint(len(train[0]), (200,))
        optimizer.zero_grad()
        network.loss(train[0][rows], train[1][rows]).backward()
        optimizer.step()
        schedule.step()
        if step % 25 == 0:
            checks.append((network.loss(*valid).item(), copy.deepcopy(network)))
    return min(checks, key=lambda check: check[0])[1]


def behind_a_network(world, x, y, seen):
    cut = 2 * len(x) // 3
    network = trained(world, (x[:cut], y[:cut]), (x[cut:], y[cut:]), sized(600, 25))
    loaders = [(x[:cut], seen[:cut])], [(x[cut:], seen[cut:])]
    return add_error_bars(network, *loaders, bounds=world.bounds)


def estimator(world, x, y, seen):
    return HeteroscedasticMLPRegressor(random_state=0, **ESTIMATOR).fit(x, seen)


METHODS = {"network": behind_a_network, "estimator": estimator}


def coverage_faults(prediction, y, cue, tolerance):
    """Yield each interval that misses its level in a quarter of the rows, or for a flag's value.

    A label within the `tolerance` of an end counts as inside or outside, whichever is better.
    """
    is_flag = len(cue.unique()) == 2
    groups = [cue == 0, cue == 1] if is_flag else cue.argsort().chunk(4)
    for level, slack in (0.9, 0.06), (0.99, 0.02):
        lower, upper = prediction.interval(level)
        margin = torch.minimum(y - lower, upper - y)
        for number, rows in enumerate(groups):
            allowed = slack + 0.055 * (len(cue[rows]) < len(cue) / 10)
            most = (margin >= -tolerance)[:, rows].double().mean((0, 1)).min()
            least = (margin > tolerance)[:, rows].double().mean((0, 1)).max()
            if most < level - allowed or least > level + allowed:
                covered = most if most < level - allowed else least
                yield f"{level:.0%} covers {covered:.0%} in group {number}"


def judged(world, predictor, rows):
    """Return the quantile score and the variance, each over the truth's, and the faults."""
    x = inputs(rows)
    prediction, unit = predictor.predict_distribution(x), world.unit(x)[:, None]
    draws = labels(world, x.repeat(400, 1)).view(400, rows, -1).double()
    y, levels = labels(world, x.repeat(10, 1)).view(10, rows, -1), torch.linspace(0.025, 0.975, 20)

    def score(quantiles):
        errors = (y[:, None] - quantiles) / unit
        return (errors * (levels.view(-1, 1, 1) - (errors < 0).float())).mean()

    best = draws.sort(0).values[(400 * levels).long()]
    ratio = float(score(prediction.icdf(levels.view(-1, 1, 1))) / score(best))
    tolerance = 0.03 * unit * (draws.std(0) / unit).median(0).values
    faults = list(coverage_faults(prediction, y, x[:, world.by], tolerance))
    lower, upper = prediction.interval(0.99)
    if ((upper - lower < tolerance) & ((y - lower).abs() > 10 * tolerance)).double().mean() > 0.002:
        faults.append("certain and wrong")
    squared_error = ((draws - prediction.mean) / unit).square().mean((0, 1))
    logs = ((prediction.variance / unit**2).mean(0) / squared_error).log()
    off = float(logs[logs.abs().argmax()])
    faults += ["score"] * (ratio > 1.25) + ["variance"] * (abs(off) > math.log(1.75))
    return {"score": ratio, "variance": math.exp(off), "faults": faults}


def run(name, method, rows, seed, judged_rows=4000):
    torch.manual_seed(seed)
    world, x = WORLDS[name], inputs(rows)
    y = labels(world, x)
    seen = y.clone()
    seen[torch.randperm(rows)[: len(world.codes)], 0] = torch.tensor(world.codes)
    with warnings.catch_warnings(action="ignore"):
        return judged(world, METHODS[method](world, x, y, seen), judged_rows)


def report(runs):
    runs["wrong"] = runs.faults.map(bool)
    for row in runs[runs.wrong].itertuples():
        print(
            f"{row.world}, {row.method}, {row.rows} rows, seed {row.seed}:", "; ".join(row.faults)
        )
    columns = {
        f"{key[0]}, {key[1]:,} rows": own
        for key, own in runs.groupby(["method", "rows"], sort=False)
    }

    def cell(own):
        return f"{own.score.mean():.2f} / {own.variance.mean():.2f} / {own.wrong.sum()}"

    cells = [
        [name, *(cell(own[own.world == name]) for own in columns.values())]
        for name in runs.world.unique()
    ]
    totals = [f"{own.wrong.sum()} of {len(own)}" for own in columns.values()]
    print_table(["Score / variance / wrong runs", *columns], [*cells, ["Wrong in all", *totals]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("worlds", nargs="*", default=sized(list(WORLDS), ["hurdle"]))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rows", nargs="+", type=int, default=sized([3000, 600], [100]))
    parser.add_argument("--seeds", nargs="+", type=int, default=sized([0, 1, 2], [0]))
    parser.add_argument("--results", type=Path, default=RESULTS / "worlds")
    args, records = parser.parse_args(), []
    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    for method, rows, name, seed in product(args.methods, args.rows, args.worlds, args.seeds):
        file = args.results / f"{name}_{method}_{rows}_{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(run(name, method, rows, seed, sized(4000, 100))))
        key = {"world": name, "method": method, "rows": rows, "seed": seed}
        records.append(key | json.loads(file.read_text()))
    report(pd.DataFrame(records))
