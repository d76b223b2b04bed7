"""Intervals for the S&P 500's daily return that stay honest through a crash and a calm.

The network and its error bars are fitted on the years up to 2006. The prices come with `arch`.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
import torch
from arch.data import sp500
from torch import nn

from laplace_hetero import add_error_bars, conformalize

torch.manual_seed(0)
prices = sp500.load()["Adj Close"][: 2300 if "--short" in sys.argv else None]
returns = 100 * torch.tensor(prices.to_numpy()).log().diff().float()
x, y = returns.unfold(0, 21, 1).split([20, 1], 1)  # Twenty days, and the next one.
train, valid, calibration, (x, y) = zip(*(v.tensor_split([1200, 1600, 1950]) for v in (x, y)))

model = nn.Sequential(nn.Linear(20, 16), nn.GELU(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(50):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(train[0]), train[1]).backward()
    optimizer.step()

conformal = conformalize(add_error_bars(model, [train], [valid]), [calibration])
lower, upper = conformal.interval(x, level=0.9)
inside = {"fixed": ((lower <= y) & (y <= upper)).flatten().tolist(), "tracker": []}

tracker = conformal.online(level=0.9)
for today, outcome in zip(x.split(1), y.split(1)):
    lower, upper = tracker.interval(today)
    inside["tracker"].append(bool(lower <= outcome <= upper))
    tracker.update(today, outcome)

coverage = pd.DataFrame(inside, prices.index[-len(y) :]).rolling(250).mean().dropna()
print(coverage.agg(["min", "mean", "max"]).T.round(2))
ax = coverage.plot(figsize=(8, 3), ylabel="Coverage in the last 250 days", xlabel="")
ax.axhline(0.9, color="0.5", linestyle="--", linewidth=1)
plt.savefig("drift.png", dpi=90, bbox_inches="tight")
print("Saved drift.png")
