"""How the estimator's cost grows with rows, features and targets, on simulated tables.

    python benchmarks/growth.py [ROWS,FEATURES,TARGETS ...]

At 100,000 rows, CatBoost's `RMSEWithUncertainty` runs beside it. Memory is read from `/proc`.
"""

import argparse
import pickle
import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from frames import boosted
from scipy.stats import norm
from sizes import ESTIMATOR, sized
from speed import extra_megabytes, seconds

from laplace_hetero.estimator import HeteroscedasticMLPRegressor

SIZES = ["1000,20,1", "1000,200,1", "1000,20,10", "10000,20,1", "100000,20,1", "1000000,20,1"]
TEST_ROWS, ROWS_FOR_CATBOOST = sized((10_000, 100_000), (20, 60))


def simulated(rows, features, targets):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows + TEST_ROWS, features))
    a, b, c, d = (np.roll(X, -shift, 1)[:, :targets] for shift in range(4))
    y = np.sin(a) + b * c + 0.3 * np.exp(d / 2) * random.normal(size=a.shape)
    return X[:rows], y[:rows], X[rows:], y[rows:]


def run(rows, features, targets):
    X, y, X_test, y_test = simulated(rows, features, targets)
    model, times = HeteroscedasticMLPRegressor(random_state=0, **ESTIMATOR), []

    def fit():
        start = time.process_time()
        model.fit(X, y)
        times.append(time.process_time() - start)

    memory, score = extra_megabytes(fit), model.predict_distribution(X_test).log_prob(y_test).mean()
    (one_row,) = seconds(partial(model.predict, X_test[:1], return_std=True), budget=0.5)
    sizes = f"{memory:,.0f} | {len(pickle.dumps(model)) / 1e6:.1f} | {one_row * 1e3:.1f}"
    print(f"| {rows:,} x {features} x {targets} | {score:.3f} | {times[0]:.0f} | {sizes} |")
    if (rows, targets) == (ROWS_FOR_CATBOOST, 1):
        start = time.process_time()
        moments = boosted(pd.DataFrame(X), y[:, 0], pd.DataFrame(X_test), 0, "RMSEWithUncertainty")
        score = norm.logpdf(y_test[:, 0], moments[:, 0], moments[:, 1] ** 0.5).mean()
        print(f"| The same, CatBoost | {score:.3f} | {time.process_time() - start:.0f} | | | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=sized(SIZES, ["60,4,1"]))
    torch.set_num_threads(1)
    print("| Table | Test log-likelihood | CPU seconds | Extra MB | Pickle, MB | One row, ms |")
    print("| --- " * 6 + "|")
    for size in parser.parse_args().sizes:
        run(*map(int, size.split(",")))
