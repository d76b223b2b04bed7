"""float32 against the same weights in float64, on the almost noise-free naval table.

python benchmarks/precision.py DATA_DIR
"""

import copy
import sys
from pathlib import Path

import torch
from laplace import Laplace
from sizes import sized
from tables import load, print_table
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, ToNatural, train_by_evidence

torch.set_num_threads(1)
torch.manual_seed(0)
x, y, query, _ = (part.float() for part in load(Path(sys.argv[1]), "naval", 0).standardized()[0])
heads = {
    "natural": NaturalHeteroscedasticHead(16),
    "mean and log-variance": nn.Sequential(nn.Linear(16, 2), ToNatural("log_variance")),
}
rows = []
for name, head in heads.items():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), head).double()
    prior = train_by_evidence(model, [(x.double(), y)], max_rounds=sized(60, 1)).prior_precision
    model.float()
    for subset, precision in ("last_layer", prior[-2:]), ("all", prior):
        variances = []
        for dtype in torch.float32, torch.float64:
            same = copy.deepcopy(model).to(dtype)
            la = Laplace(same, "heteroscedastic_regression", subset, "full", 1.0, precision)
            la.fit(zip(x.to(dtype).split(256), y.split(256)))
            _, noise, epistemic = la(query.to(dtype))
            variances.append(epistemic)
        error = (variances[0] / variances[1] - 1).abs().max()
        rows.append([name, subset, f"{noise.sqrt().median():.2g}", f"{error:.2%}"])
print_table(["head", "subset", "median noise std", "largest error"], rows)
