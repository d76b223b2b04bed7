"""Conformal 90% intervals on the standardized residual, beside constant-width ones.

    python benchmarks/conformal.py DATA_DIR

The estimator trains on 60% of a table's rows. The rest are cut at random, 100 times, into a
calibration half and a test half. The noisiest fifth is that of the largest predicted noise.
"""

import math
import warnings

import torch
from sizes import ESTIMATOR, sized
from tables import print_means, small_splits

from laplace_hetero import conformalize
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

LEVEL, CUTS = 0.9, sized(100, 2)
warnings.filterwarnings("ignore", "The conformal 90% intervals")

records = []
for name, data in small_splits(__doc__):
    x, y = torch.cat([data.x, data.x_test]), torch.cat([data.y, data.y_test])
    train, rest = torch.randperm(len(x)).tensor_split([len(x) * 6 // 10])
    estimator = HeteroscedasticMLPRegressor(random_state=0, **ESTIMATOR).fit(x[train], y[train])
    x, y = x[rest], y[rest]
    prediction = estimator.predict_distribution(x)
    mean, noise = prediction.mean, prediction.aleatoric_variance
    noisy = noise >= noise.quantile(0.8)
    for _ in range(CUTS):
        known, test = torch.randperm(len(x)).chunk(2)
        half = (y - mean)[known].abs().kthvalue(math.ceil((len(known) + 1) * LEVEL), 0).values
        for method, (lower, upper) in {
            "standardized": conformalize(estimator, [(x[known], y[known])]).interval(
                x[test], LEVEL
            ),
            "constant width": (mean[test] - half, mean[test] + half),
        }.items():
            inside = ((lower <= y[test]) & (y[test] <= upper)).double()
            records.append(
                {
                    "table": name,
                    "method": method,
                    "coverage": inside.mean().item(),
                    "noisiest fifth": inside[noisy[test]].mean().item(),
                    "width": (upper - lower).mean().item(),
                }
            )
print_means(records, {"coverage": ".1%", "noisiest fifth": ".1%", "width": "#.3g"})
