"""`add_error_bars` on ordinary trained networks, beside what their owners would do otherwise.

    python benchmarks/trained.py DATA_DIR [--develop]

The report uses splits 0 and 1 of the small tables and split 0 of the large ones; `--develop` uses
splits 3 and 4. Networks and finished runs are kept under `--results`, and are not made again.
"""

import argparse
import json
import math
import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from ensembles import HABITS, ensembles, three_parts, train_together
from laplace import Laplace
from sizes import RESULTS, sized
from tables import LARGE, SMALL, load, print_table, scores
from torch import nn

from laplace_hetero import HeteroscedasticPredictive, ToNatural, add_error_bars, check_calibration

KEPT, REFITTED = "add_error_bars", "add_error_bars, mean refitted"
RESCALED, WITH_TAILS = "five networks, rescaled", "five networks, Student-t tails"


class Fixed:
    """Predicts whatever its function gives."""

    def __init__(self, function):
        self.predict_distribution = function


def law(mean, variance, df=math.inf):
    return HeteroscedasticPredictive(mean, variance, torch.zeros_like(mean), df=df)


def pooled(networks, train, x):
    """The mixture's mean and variance. A mean alone gets its training residuals' variance."""
    outputs = [network(x) for network in networks]
    if isinstance(outputs[0], torch.Tensor):
        noise = [(network(train[0]) - train[1]).square().mean() for network in networks]
        outputs = [(mean, variance.expand_as(mean)) for mean, variance in zip(outputs, noise)]
    means, variances = map(torch.stack, zip(*outputs))
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


def tails(z):
    """The Student-t's degrees of freedom and variance that suit these residuals best."""
    scales = z.abs().median() * torch.logspace(-0.3, 0.6, 40)
    df, scale = torch.cartesian_prod(torch.tensor([2.5, 3, 4, 6, 10, 30]), scales).T
    best = torch.distributions.StudentT(df, 0.0, scale).log_prob(z).sum(0).argmax()
    return float(df[best]), scale[best] ** 2 * df[best] / (df[best] - 2)


class ConstantNoise(nn.Sequential):
    def forward(self, x):
        return (mean := super().forward(x)), self.variance.expand_as(mean)


def plain_laplace(network, train, x):
    """The default `Laplace(...)`. A mean alone is given its training residuals' variance."""
    if isinstance(network(x), torch.Tensor):
        variance = pooled([network], train, x)[1][0]
        network = ConstantNoise(*network)
        network.register_buffer("variance", variance)
    la = Laplace(nn.Sequential(network, ToNatural("variance")), "heteroscedastic_regression")
    la.fit([train])
    la.optimize_prior_precision()
    return la.predict_distribution(x)


@torch.no_grad()
def score_all(networks, habit, train, valid, test, unit):
    predictions, seconds = {}, {}
    for name, members in ("one network", networks[:1]), ("five networks", networks):
        mean, variance = pooled(members, train, valid[0])
        z = (valid[1] - mean) / variance.sqrt()
        (mean, variance), (df, factor) = pooled(members, train, test[0]), tails(z)
        predictions[name] = law(mean, variance)
        predictions[f"{name}, rescaled"] = law(mean, z.square().mean() * variance)
        predictions[f"{name}, Student-t tails"] = law(mean, factor * variance, df)
        if len(members) == 1:
            # Conformal intervals have no density: this is the Gaussian with the same 90% interval.
            multiplier = z.abs().flatten().kthvalue(math.ceil(0.9 * (len(z) + 1))).values
            predictions["split conformal"] = law(mean, (multiplier / 1.644854) ** 2 * variance)
    predictions["`Laplace(...)`"] = plain_laplace(networks[0], train, test[0])
    for name in KEPT, REFITTED:
        options = {"spread": None if habit == "mse" else "variance", "refit_mean": name == REFITTED}
        start = time.process_time()
        bars = add_error_bars(networks[0], [train], [valid], **options)
        seconds[name] = time.process_time() - start
        predictions[name] = bars.predict_distribution(test[0])
    for name, prediction in predictions.items():
        report = check_calibration(Fixed(lambda _, result=prediction: result), [test])
        extra = {"seconds": seconds.get(name), "flagged": not report.calibrated}
        standardized = {"relative_crps": float(prediction.crps(test[1]).mean())}
        yield {"method": name} | scores(prediction, test[1], unit) | standardized | extra


def run(data: Path, results: Path, name: str, split: int) -> list[dict]:
    (train, valid, test), unit = three_parts(load(data, name, split), split)
    habits = ensembles(results / f"{name}_{split}.pt", train, valid, split)
    start = time.process_time()
    train_together(train, valid, 1, split, members=1)
    shared = {"table": name, "split": split, "training_seconds": time.process_time() - start}
    return [
        shared | {"habit": habit} | row
        for habit, networks in habits.items()
        for row in score_all(networks, habit, train, valid, test, unit)
    ]


def report(runs: pd.DataFrame) -> None:
    columns = ["test_ll", "relative_crps", "coverage"]
    by_table = runs.groupby(["method", "habit", "table"], sort=False)[columns].mean()
    means = by_table.groupby(["method", "habit"], sort=False).mean()
    rows = [
        [method, *("{:.3f} / {:.4f} / {:.1%}".format(*means.loc[method, h]) for h in HABITS)]
        for method in runs.method.unique()
    ]
    print_table(["Log-likelihood / CRPS / coverage", *HABITS], rows)
    ll, rows, tables = by_table.test_ll, [], list(runs.table.unique())
    for ours in KEPT, REFITTED:
        for peer in RESCALED, WITH_TAILS:
            lead = (ll[ours] - ll[peer]).unstack().loc[list(HABITS), tables]
            values = *lead.mean(axis=1), lead.mean(axis=None), *lead.mean()
            rows.append([f"{ours}, over {peer}", *(f"{value:+.3f}" for value in values)])
    print_table(["Lead", *HABITS, "mean", *tables], rows)
    costs = runs.groupby(["method", "table"], sort=False)[["seconds", "training_seconds"]].mean()
    rows = [[name, *costs.seconds[name].round(2)] for name in (KEPT, REFITTED)]
    rows.append(["training one network", *costs.training_seconds[KEPT].round(2)])
    print_table(["CPU seconds", *tables], rows)
    narrow = runs[(runs.method == "one network") & (runs.habit == "long") & (runs.coverage < 0.8)]
    print(f"Over-trained networks that cover under 80%: {len(narrow)}.")
    print(f"`check_calibration` flags {narrow.flagged.sum()} of them.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--develop", action="store_true")
    parser.add_argument("--results", type=Path, default=RESULTS / "trained")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The standardized residuals")
    first, records = 3 if args.develop else 0, []
    for name in SMALL + LARGE:
        for split in range(first, first + 1 + sized(name in SMALL, 0)):
            file = args.results / f"{name}_{split}.json"
            if not file.exists():
                file.write_text(json.dumps(run(args.data, args.results, name, split)))
            records += json.loads(file.read_text())
    report(pd.DataFrame(records))
