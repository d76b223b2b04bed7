"""`add_error_bars` on five deep networks, beside a variance head and a deep ensemble.

    python benchmarks/deep.py DATA_DIR

`deep_tasks.py` describes the tasks and the data. Tasks, networks and finished runs are kept under
`--results`, and are not made again. Seed 0 is reported, and seed 1 served for development.
"""

import argparse
import json
import math
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import deep_tasks as tasks
import pandas as pd
import torch
from scipy.stats import spearmanr
from sizes import RESULTS, sized
from sklearn.metrics import roc_auc_score
from tables import print_table

from laplace_hetero import HeteroscedasticPredictive, add_error_bars

KEPT, REFITTED, FIVE = (
    "add_error_bars",
    "add_error_bars, mean refitted",
    "add_error_bars, five networks",
)


def simulated(data, seed):
    """A stand-in for trying the script, which needs no data."""
    x = torch.randn(160, 1, 4, 4)
    y = x.movedim(1, -1) + 0.1 * torch.randn(160, 4, 4, 1)
    return tasks.Task(*zip(x.split(40), y.split(40)), tasks.Denoiser, 50, 4)


def prepared(make, data, seed, file):
    """Return the task, a quarter of its rows, seven networks, and the seconds to train one."""
    if not file.exists():
        task = make(data, seed)
        quarter = replace(task, train=tuple(part[: len(part) // 4] for part in task.train))
        five = [tasks.train(task, member) for member in range(5)]
        others = tasks.train(task, 0, tasks.beta_nll), tasks.train(quarter, 0)
        networks = [network for network, _ in (*five, *others)]
        torch.save((replace(task, build=None), quarter.train, networks, five[0][1]), file)
    return torch.load(file, weights_only=False)


def plain(mean, variance, df):
    return HeteroscedasticPredictive(mean, variance, 0 * mean, df=df)


def mean_of(values, y):
    return float(values[y.isfinite()].double().mean())


def auroc(usual, shifted):
    return roc_auc_score([0] * len(usual) + [1] * len(shifted), torch.cat([usual, shifted]))


def scores(predict, task):
    (x, y), (far, far_y) = task.test, task.shifted
    near, away, known = predict(x), predict(far), y.nan_to_num()
    lower, upper = near.interval(0.9)
    return {
        "log-likelihood": mean_of(near.log_prob(known), y),
        "CRPS": mean_of(near.crps(known), y),
        "coverage": mean_of((lower <= y) & (y <= upper), y),
        "log-likelihood, shifted": mean_of(away.log_prob(far_y.nan_to_num()), far_y),
        "AUROC of the variance": auroc(*(p.variance.flatten(1).mean(1) for p in (near, away))),
    }


def totals(prediction, y):
    """Return the coverage of the sum over a row, and over the first half of each of its axes."""
    halves = (slice(None), slice(None), *(slice(max(1, n // 2)) for n in y.shape[1:]))
    draws, found = prediction.sample((399,), torch.Generator().manual_seed(0)), {}
    for name, part in ("whole", ...), ("part", halves):
        truth, sums = (values[part].flatten(2).sum(2) for values in (y[None], draws))
        rank = (sums < truth).sum(0)
        found[f"total, {name}"] = float(((rank >= 20) & (rank < 380)).float().mean())
    return found


def contributions(bars, task, network, loaders):
    """Return the log-likelihood with one part after another added, each calibrated anew."""

    def parts(pick):
        def moments(x):
            mean, noise, epistemic = bars(x, diagonal_output=True)
            return mean, pick(noise, epistemic)

        law = plain(*tasks.calibrated_peer(moments, task)(task.test[0]))
        return mean_of(law.log_prob(task.test[1].nan_to_num()), task.test[1])

    # A peak on a repeated label raises the density there by any amount, and no peer has one.
    with patch("laplace_hetero._calibration.exact.LEAST_EXACT_LABELS", math.inf):
        smooth = add_error_bars(network, *loaders).predict_distribution(task.test[0])
    return {
        "epistemic alone": parts(lambda noise, epistemic: epistemic),
        "aleatoric alone": parts(lambda noise, epistemic: noise),
        "both, symmetric": parts(torch.add),
        "mixture, no exact values": mean_of(
            smooth.log_prob(task.test[1].nan_to_num()), task.test[1]
        ),
    }


def run(task, quarter_rows, networks, training_seconds):
    *five, head, on_a_quarter = networks
    (x, y), loaders = task.test, (tasks.loader(task.train), tasks.loader(task.valid))

    def ensemble(x):
        means = torch.stack([tasks.predict(network, x) for network in five])
        return means.mean(0), means.var(0)

    def variance_head(x):
        mean, log_variance = tasks.predict(head, x).chunk(2, -1)
        return mean, log_variance.exp()

    peers = {"constant width": lambda x: (tasks.predict(five[0], x), None)}
    peers |= {"variance head": variance_head, "five networks": ensemble}
    for name, moments in peers.items():
        law = tasks.calibrated_peer(moments, task)
        yield {"method": name} | scores(lambda x, law=law: plain(*law(x)), task)
    for name in KEPT, REFITTED, FIVE:
        start = time.process_time()
        bars = add_error_bars(
            five if name == FIVE else five[0], *loaders, refit_mean=name == REFITTED
        )
        row = {"method": name, "CPU seconds": time.process_time() - start}
        yield row | scores(bars.predict_distribution, task)
        if name != KEPT:
            continue
        prediction, between = bars.predict_distribution(x), ensemble(x)[1]
        by_row = (own.flatten(1).mean(1) for own in (prediction.epistemic_variance, between))
        fewer = add_error_bars(on_a_quarter, tasks.loader(quarter_rows), loaders[1])
        epistemic, p_values = prediction.epistemic_variance.mean(), bars.ood_p_value(x)
        figures = {
            "epistemic over retrained": epistemic / between.mean(),
            "their rank correlation": spearmanr(*by_row).statistic,
            "its growth on a quarter": fewer(x, diagonal_output=True)[2].mean() / epistemic,
            "aleatoric over label noise": prediction.aleatoric_variance.mean() / task.label_noise,
            "AUROC of the p-value": auroc(-p_values, -bars.ood_p_value(task.shifted[0])),
            "test rows under 0.05": (p_values < 0.05).float().mean(),
            "CPU seconds of training": training_seconds,
        }
        if x.ndim == 4:
            odd = {"blank": 0 * x, "inverted": x.max() + x.min() - x, "unnormalized": 255 * x}
            figures |= {k: (bars.ood_p_value(v) < 0.05).float().mean() for k, v in odd.items()}
        figures |= totals(prediction, y) if y[0].numel() > 4 else {}
        figures |= contributions(bars, task, five[0], loaders)
        yield {"method": "details"} | {key: float(value) for key, value in figures.items()}


def report(runs):
    details = runs[runs.method == "details"].set_index("task").drop(columns="method")
    tables = {
        measure: runs[runs.method != "details"].pivot_table(measure, "method", "task", sort=False)
        for measure in runs.columns.drop(["method", "task"])
    }
    for title, table in (tables | {KEPT: details.T.dropna(how="all")}).items():
        if table.notna().any(axis=None):
            table = table.assign(mean=table.mean(axis=1))
            cells = table.map("{:.3f}".format).replace("nan", "")
            print_table([title, *table], [[name, *row] for name, row in cells.iterrows()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=RESULTS / "deep")
    args, records = parser.parse_args(), []
    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    for name, make in sized(tasks.TASKS, {"simulated": simulated}).items():
        file = args.results / f"{name}_{args.seed}.json"
        if not file.exists():
            parts = prepared(make, args.data, args.seed, file.with_suffix(".pt"))
            file.write_text(json.dumps(list(run(*parts))))
        records += [{"task": name} | row for row in json.loads(file.read_text())]
    report(pd.DataFrame(records))
