"""Score the estimator on the regression tables, beside its peers and the paper's recipe.

    python benchmarks/uci.py DATA_DIR

Each finished run is appended to `--results`, and is not run again. `DATA_DIR/peers.csv`, with the
columns dataset, split, method and test_ll, gives the splits and the scores to compare with.
"""

import argparse
import json
import math
import time
import warnings
from pathlib import Path

import pandas as pd
import paper
import torch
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


def run_paper(data: Split, progress_bar: bool) -> dict:
    data, scale = data.standardized()
    torch.manual_seed(0)
    start = time.process_time()
    la = paper.train(data.x, data.y, progress_bar)
    seconds = time.process_time() - start
    return {"seconds": seconds} | scores(la.predict_distribution(data.x_test), data.y_test, scale)


def run_estimator(data: Split, progress_bar: bool, structure: str) -> dict:
    estimator = HeteroscedasticMLPRegressor(
        hessian_structure=structure, random_state=0, progress_bar=progress_bar
    )
    start = time.process_time()
    estimator.fit(data.x, data.y)
    result = {"seconds": time.process_time() - start}
    result |= scores(estimator.predict_distribution(data.x_test), data.y_test)
    result |= away_from_the_data(estimator, data)
    alone = zip(map(str, estimator.architectures), estimator.predict_members(data.x_test))
    result["members"] = [{"layers": name} | scores(part, data.y_test) for name, part in alone]
    return result


METHODS = {
    "default": lambda data, bar: run_estimator(data, bar, "auto"),
    "kron": lambda data, bar: run_estimator(data, bar, "kron"),
    "paper": run_paper,
}


def planned(method: str, name: str, splits: list[int]) -> list[int]:
    """The paper's recipe is timed on one split, and the Kronecker route on the small tables."""
    if method == "kron" and name in LARGE:
        return []
    return splits[:1] if method == "paper" else splits


def report(runs: pd.DataFrame, peers: pd.DataFrame) -> None:
    def show(title: str, columns: dict, style: str = ".2f") -> None:
        frame = pd.DataFrame(columns).reindex(runs.dataset.unique()).dropna(how="all")
        rows = [[c, *(f"{v:{style}}".replace("nan", "-") for v in frame[c])] for c in frame]
        if len(frame):
            print_table([title, *frame.index], rows)

    def mean(frame: pd.DataFrame, column: str) -> pd.Series:
        return frame.groupby("dataset")[column].mean()

    ours, kron, baseline = (runs[runs.method == method] for method in METHODS)
    if ours.empty:
        return
    members = pd.DataFrame(
        {"dataset": run.dataset} | member for run in ours.itertuples() for member in run.members
    )
    peers = peers.merge(ours[["dataset", "split"]]).pivot_table("test_ll", "dataset", "method")
    best = peers.filter(regex="^paper_(natural|meanvar)$").max(axis=1)
    rivals = {"paper, better head": best, "NGBoost": peers.get("ngboost", math.nan)}
    fits = {
        "mixture": ours,
        **{f"{h} alone": m for h, m in members.groupby("layers")},
        "kron": kron,
    }
    for column in "test_ll", "rmse", "crps", "coverage":
        own = {label: mean(frame, column) for label, frame in fits.items()}
        style = "#.3g" if column in ("rmse", "crps") else ".2f"
        show(column, own | (rivals if column == "test_ll" else {}), style)
    lead = (mean(ours, "test_ll") - best).dropna()
    print(f"Lead: mean {lead.mean():.3f}, median {lead.median():.3f}, least {lead.min():.3f}\n")
    timed = mean(ours.merge(baseline[["dataset", "split"]]), "seconds")
    paper_seconds = mean(baseline, "seconds")
    show(
        "CPU seconds",
        {
            "ours": timed,
            "paper's recipe": paper_seconds,
            "ratio": paper_seconds / timed,
            "its test_ll": mean(baseline, "test_ll"),
            "kron": mean(kron, "seconds"),
        },
    )
    by_table = ours.groupby("dataset")
    show(
        f"Away from the data (all finite: {ours.finite.all()})",
        {"least AUROC": by_table.auroc.min(), "largest mean, in std": by_table.far_mean.max()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", default=SMALL + LARGE)
    parser.add_argument("--splits", nargs="+", type=int, help="default: those in peers.csv")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--results", type=Path, default=Path("results/uci.jsonl"))
    parser.add_argument("--progress", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The standardized residuals")
    peers = pd.read_csv(args.data / "peers.csv")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    runs = []
    for method in args.methods:
        for name in args.tables:
            splits = args.splits or sorted(set(peers[peers.dataset == name].split)) or [0]
            for split in planned(method, name, splits):
                key = {"dataset": name, "split": split, "method": method}
                run = next((run for run in done if key.items() <= run.items()), None)
                if run is None:
                    run = key | METHODS[method](load(args.data, name, split), args.progress)
                    with args.results.open("a") as file:
                        print(json.dumps(run), file=file)
                    print(key, f"{run['test_ll']:.3f} in {run['seconds']:.1f} s", flush=True)
                runs.append(run)
    report(pd.DataFrame(runs), peers)


if __name__ == "__main__":
    main()
