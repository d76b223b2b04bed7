"""Intervals under drift, beside MAPIE's adaptive conformal inference, and coverage in groups.

    python benchmarks/deployment.py DATA_DIR

`DATA_DIR` is that of `deep.py`. The second series is the S&P 500's daily return, from `arch`.
"""

import argparse
import time
import warnings
from pathlib import Path

import deep_tasks as tasks
import numpy as np
import torch
from arch.data import sp500
from mapie.regression import TimeSeriesRegressor
from sizes import sized
from sklearn.base import BaseEstimator, RegressorMixin
from tables import print_table
from torch import nn

from laplace_hetero import add_error_bars, conformalize

LEVEL, RATES = 0.9, sized((0.005, 0.05), (0.05,))


def returns():
    """An MLP on the last 20 days. The rows from late 2006 on are the shifted ones."""
    series = 100 * torch.tensor(sp500.load()["Adj Close"].to_numpy()).log().diff().float()
    x, y = series.unfold(0, 21, 1).split([20, 1], 1)
    sets = zip(*(v.tensor_split([1200, 1600, 1950, sized(len(x), 1980)]) for v in (x, y)))

    def build(outputs):
        return nn.Sequential(nn.Linear(20, 32), nn.GELU(), nn.Linear(32, outputs))

    return tasks.Task(*list(sets)[:4], build, 100, 64)


class Given(RegressorMixin, BaseEstimator):
    """Hands MAPIE the network's predictions, which come as the only feature."""

    def fit(self, X, y):
        self.n_features_in_ = 1
        return self

    def predict(self, X):
        return X[:, 0]


def followed(interval, update, count, delay):
    """Return the bounds `(2, N, ...)` that were given before each row's label was known."""
    bounds = []
    for now in range(count):
        if now >= delay:
            update(slice(now - delay, now - delay + 1))
        bounds.append(interval(slice(now, now + 1)))
    return torch.cat(bounds, 1)


def by_tracker(conformal, x, y, delay):
    tracker = conformal.online(LEVEL)
    return followed(
        lambda rows: torch.stack(tracker.interval(x[rows])),
        lambda rows: tracker.update(x[rows], y[rows]),
        len(x),
        delay,
    )


def by_mapie(known, later, rate, delay):
    """Each label adapts MAPIE's level, and then replaces its oldest conformity score.

    An infinite interval is cut to twice the largest calibration error, in MAPIE's favour.
    """
    (mean, y), widest = later, 2 * np.abs(known[0][:, 0] - known[1]).max()
    mapie = TimeSeriesRegressor(Given().fit(*known), method="aci", cv="prefit").fit(*known)

    def interval(rows):
        ends = mapie.predict(mean[rows], confidence_level=LEVEL, allow_infinite_bounds=True)[1]
        return torch.tensor(ends[0].clip(mean[rows] - widest, mean[rows] + widest))

    def update(rows):
        mapie.adapt_conformal_inference(mean[rows], y[rows], rate, confidence_level=LEVEL)
        mapie.update(mean[rows], y[rows])

    return followed(interval, update, len(y), delay)


def scores(bounds, y):
    """Return the coverage, and the interval score of Gneiting and Raftery; lower is better."""
    outside = (bounds[0] - y).clamp(min=0) + (y - bounds[1]).clamp(min=0)
    score = bounds[1] - bounds[0] + 2 / (1 - LEVEL) * outside
    return f"{(outside == 0).float().mean():.1%} / {score.mean():.3f}"


def on_a_series(task, steps, delay):
    """Score these steps of the horizon. The task's test rows calibrate both methods."""
    network, (x, y) = tasks.train(task, 0)[0], task.shifted
    bars = add_error_bars(network, [task.train], [task.valid])
    conformal = conformalize(bars, [task.test])
    ours = torch.stack(conformal.interval(x, LEVEL)), by_tracker(conformal, x, y, delay)
    found = [scores(bounds[..., steps], y[:, steps]) for bounds in ours]

    def pair(rows, step):
        return tasks.predict(network, rows[0])[:, [step]].double().numpy(), rows[1][:, step].numpy()

    for rate in RATES:
        each = [by_mapie(pair(task.test, k), pair(task.shifted, k), rate, delay) for k in steps]
        found.append(scores(torch.stack(each, -1), y[:, steps]))
    tracker, times = conformal.online(LEVEL), [0.0, 0.0]
    for row in range(sized(300, 3)):
        tracker.interval(one := x[row : row + 1])
        for index, work in enumerate([bars.predict_distribution, tracker.update]):
            start = time.process_time()
            work(*(one, y[row : row + 1])[: index + 1])
            times[index] += time.process_time() - start
    return [*found, f"{times[1] / times[0]:.2f}"]


def simulated(seed):
    """Return coverages when the noise triples and then halves, and at two sites."""
    torch.manual_seed(seed)
    model, count = nn.Linear(2, 1).requires_grad_(False), sized(1000, 100)

    def rows(factor):
        x = torch.randn(len(factor), 2)
        return x, model(x) + factor[:, None] * (x[:, :1] / 3).exp() * torch.randn(len(x), 1)

    bars = add_error_bars(model, None, [rows(torch.ones(300))])
    x, y = rows(torch.tensor([1, 3, 0.5]).repeat_interleave(count))
    lower, upper = by_tracker(conformalize(bars, [rows(torch.ones(300))]), x, y, 5)
    inside = ((lower <= y) & (y <= upper)).float().flatten()
    found = [inside.mean(), *inside.unfold(0, 300, 1).mean(1).aminmax()]

    def site(x):
        return x[:, 1] > 1

    def at_sites(count):
        x, y = rows(torch.ones(count))
        return x, y + 1.2 * site(x)[:, None] * (y - model(x))

    known, (x, y) = at_sites(2 * count), at_sites(20 * count)
    for by in None, site:
        lower, upper = conformalize(bars, [known], by=by).interval(x)
        found += [((lower <= y) & (y <= upper))[site(x) == own].float().mean() for own in (0, 1)]
    return [f"{value:.1%}" for value in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # MAPIE warns of each infinite interval.
    header = ["Seed", "Overall", "Worst window", "Best window", "One multiplier: quiet", "noisy"]
    rows = [[seed, *simulated(seed)] for seed in range(sized(3, 1))]
    print_table([*header, "By site: quiet", "noisy"], rows)
    rows = [["S&P 500", *on_a_series(returns(), [0], 1)]]
    if sized(True, False):
        rows.append(["Load", *on_a_series(tasks.forecast(data, 0), [0, 11], 6)])
    header = ["Coverage / interval score", "Fixed", "Tracker", *(f"MAPIE, {r}" for r in RATES)]
    print_table([*header, "Update, in predictions"], rows)
