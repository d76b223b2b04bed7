"""Every Hessian structure on one network, trained on the diabetes table that scikit-learn ships.

The data are those of Efron, Hastie, Johnstone and Tibshirani (2004): ten measurements of 442
patients, and how far each one's disease had progressed a year later.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes
from torch import nn

from laplace_hetero import (
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    compare_structures,
    plots,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
parser.add_argument("--figure", default="structures.png")
args = parser.parse_args()

torch.manual_seed(0)
x, y = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True))
train, test = torch.randperm(len(x)).tensor_split([300])
x, y = ((part - part[train].mean(0)) / part[train].std(0) for part in (x, y))

model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), NaturalHeteroscedasticHead(16))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=10 / len(train))
for _ in range(30 if args.short else 1000):
    optimizer.zero_grad()
    NaturalGaussianNLLLoss()(model(x[train]), y[train]).backward()
    optimizer.step()

table = compare_structures(model, [(x[train], y[train])], [(x[test], y[test])])
print(table)

figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
for ax, score in zip(axes, ("log_likelihood", "coverage")):
    plots.comparison(table, score, ax=ax)
figure.savefig(args.figure, dpi=110)
print(f"Saved {args.figure}")
