"""Score the estimator on the regression tables, beside its peers and the paper's recipe.

    python benchmarks/uci.py DATA_DIR

`--methods paper` trains the paper's recipe instead, which takes minutes per run. Each finished run
is appended to `--results`, and is not run again. `peers.py` has the scores to compare with, and
their splits are the default ones.
"""

import argparse
import json
import math
import time
import warnings
from itertools import product
from pathlib import Path

import pandas as pd
import paper
import torch
from peers import TEST_LOG_LIKELIHOOD
from sizes import ESTIMATOR, RESULTS, sized
from sklearn.metrics import roc_auc_score
from tables import LARGE, SMALL, Split, load, print_table, scores

from laplace_hetero.estimator import HeteroscedasticMLPRegressor


def away_from_the_data(estimator, data: Split) -> dict:
    near = estimator.predict_distribution(data.x_test)
    far = estimator.predict_distribution(data.far_rows())
    variances = torch.cat([near.epistemic_variance, far.epistemic_variance]).flatten()
    return {
        "auroc": roc_auc_score(torch.arange(len(variances)) >= len(data.x_test), variances),
        "finite": bool(far.mean.isfinite().all() and far.variance.isfinite().all()),
        "far_mean": ((far.mean - data.y.mean()).abs().max() / data.y.std()).item(),
    }


def run_paper(data: Split, seed: int) -> dict:
    data, scale = data.standardized()
    torch.manual_seed(seed)
    start = time.process_time()
    la = paper.train(data.x, data.y, False)
    seconds = time.process_time() - start
    return {"seconds": seconds} | scores(la.predict_distribution(data.x_test), data.y_test, scale)


def run_estimator(data: Split, seed: int) -> dict:
    estimator = HeteroscedasticMLPRegressor(random_state=seed, **ESTIMATOR)
    start = time.process_time()
    estimator.fit(data.x, data.y)
    result = {"seconds": time.process_time() - start}
    result |= scores(estimator.predict_distribution(data.x_test), data.y_test)
    return result | away_from_the_data(estimator, data)


METHODS = {"estimator": run_estimator, "paper": run_paper}


def peer_scores() -> pd.DataFrame:
    rows = [
        (name, split, method, score)
        for method, tables in TEST_LOG_LIKELIHOOD.items()
        for name, by_split in tables.items()
        for split, score in enumerate(by_split)
    ]
    return pd.DataFrame(rows, columns=["dataset", "split", "method", "test_ll"])


def report(runs: pd.DataFrame, peers: pd.DataFrame) -> None:
    for method, own in runs.groupby("method"):
        by_table = own.groupby("dataset", sort=False)
        means = by_table.mean(numeric_only=True)
        by_seed = own.pivot_table("test_ll", "dataset", "seed")
        same = peers.merge(own[["dataset", "split"]].drop_duplicates())
        rivals = same.pivot_table("test_ll", "dataset", "method").reindex(means.index)
        best = rivals.filter(regex="^paper_(natural|meanvar)$").max(axis=1)
        lines = {
            "Test log-likelihood": (means.test_ll, ".2f"),
            "Its range over the seeds": (by_seed.max(axis=1) - by_seed.min(axis=1), ".2f"),
            "The paper's better head": (best, ".2f"),
            "NGBoost": (rivals.get("ngboost", best * math.nan), ".2f"),
            "RMSE": (means.rmse, "#.3g"),
            "CRPS": (means.crps, "#.3g"),
            "90% coverage": (means.coverage, ".0%"),
            "CPU seconds": (means.seconds, ".0f"),
        }
        if method == "estimator":
            lines["Far rows: least AUROC"] = by_table.auroc.min(), ".2f"
            lines["Far rows: largest mean, in std"] = by_table.far_mean.max(), ".0f"
        rows = [
            [title, *(f"{values[table]:{style}}" for table in means.index)]
            for title, (values, style) in lines.items()
        ]
        print_table([method, *means.index], rows)
        lead = means.test_ll - best
        print(f"Lead: mean {lead.mean():.3f}, median {lead.median():.3f}, least {lead.min():.3f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", default=SMALL + LARGE)
    parser.add_argument("--splits", nargs="+", type=int, help="default: those in peers.py")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["estimator"])
    parser.add_argument("--seeds", nargs="+", type=int, default=sized([0, 1, 2], [0]))
    parser.add_argument("--results", type=Path, default=RESULTS / "uci.jsonl")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The standardized residuals")
    peers = peer_scores()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    runs = []
    for method in args.methods:
        for name in args.tables:
            known = sorted(set(peers[peers.dataset == name].split))
            splits = args.splits or sized(known, []) or [0]
            for split, seed in product(splits, args.seeds):
                key = {"dataset": name, "split": split, "seed": seed, "method": method}
                run = next((run for run in done if key.items() <= run.items()), None)
                if run is None:
                    run = key | METHODS[method](load(args.data, name, split), seed)
                    with args.results.open("a") as file:
                        print(json.dumps(run), file=file)
                    print(key, f"{run['test_ll']:.3f} in {run['seconds']:.1f} s", flush=True)
                runs.append(run)
    report(pd.DataFrame(runs), peers)


if __name__ == "__main__":
    main()
