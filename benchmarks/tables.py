"""The regression tables that the benchmarks share, and how their results are printed.

A data folder has one subfolder per table, with `data.txt`, the zero-based columns
`index_features.txt` and `index_target.txt`, and the rows `index_train_S.txt` and
`index_test_S.txt` of each split `S`.
"""

import argparse
import math
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sizes import sized

SMALL = sized(["yacht", "boston", "energy", "concrete", "wine"], ["yacht"])
LARGE = sized(["power", "kin8nm", "naval"], [])


class Split(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    x_test: torch.Tensor
    y_test: torch.Tensor

    def standardized(self) -> tuple["Split", float]:
        """Return the split in the units of its training rows, and the target's scale."""
        std, mean = torch.std_mean(self.x, 0)
        std = torch.where(self.x.amax(0) > self.x.amin(0), std, 1.0)
        scale, center = torch.std_mean(self.y)
        x, x_test = ((part - mean) / std for part in (self.x, self.x_test))
        y, y_test = ((part - center) / scale for part in (self.y, self.y_test))
        return Split(x, y, x_test, y_test), float(scale)

    def far_rows(self) -> torch.Tensor:
        """Shift each feature of the test rows by 3 standard deviations, up or down at random."""
        coins = torch.randint(2, self.x_test.shape, generator=torch.Generator().manual_seed(0))
        return self.x_test + 3 * (2 * coins - 1) * self.x.std(0)


def load(folder: Path, name: str, split: int) -> Split:
    """Return float64 features `(N, D)` and targets `(N, 1)`."""
    data = torch.from_numpy(np.loadtxt(folder / name / "data.txt", encoding="utf-8-sig"))
    features, target, train, test = (
        np.loadtxt(folder / name / f"index_{part}.txt", dtype=int, ndmin=1, encoding="utf-8-sig")
        for part in ("features", "target", f"train_{split}", f"test_{split}")
    )
    x, y = data[:, features], data[:, target]
    return Split(x[train], y[train], x[test], y[test])


class Batches:
    """Shuffled slices of two tensors, which cost far less than a DataLoader's row-wise reads."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor, size: int = 256) -> None:
        self.dataset, self.targets, self.size = x, y, size

    def __len__(self) -> int:
        return -(-len(self.targets) // self.size)

    def __iter__(self):
        for rows in torch.randperm(len(self.targets)).split(self.size):
            yield self.dataset[rows], self.targets[rows]


def scores(prediction, y: torch.Tensor, scale: float = 1.0) -> dict:
    lower, upper = prediction.interval(0.9)
    return {
        "test_ll": prediction.log_prob(y).mean().item() - math.log(scale),
        "rmse": (prediction.mean - y).square().mean().sqrt().item() * scale,
        "crps": prediction.crps(y).mean().item() * scale,
        "coverage": ((lower <= y) & (y <= upper)).double().mean().item(),
    }


def print_table(header: list[str], rows: list[list]) -> None:
    """Print a Markdown table."""
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def print_means(records: list[dict], styles: dict[str, str]) -> None:
    """Print one table per score: its mean for each "method" (rows) and "table" (columns)."""
    frame = pd.DataFrame(records)
    for score, style in styles.items():
        means = frame.pivot_table(score, "method", "table", sort=False)
        rows = [[method, *(format(v, style) for v in row)] for method, row in means.iterrows()]
        print_table([score, *means.columns], rows)


def small_splits(description: str):
    """Read the command line; yield each table's name with its splits 0 to 2, seeded."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", default=SMALL)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The standardized residuals")
    for name in args.tables:
        for split in range(sized(3, 1)):
            torch.manual_seed(split)
            yield name, load(args.data, name, split)
