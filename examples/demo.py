"""Both ways to error bars on Engel's food-expenditure data, beside one constant noise level.

`add_error_bars` takes a plain network that was trained by squared error. `Laplace(...)` takes a
network that was trained to predict its own noise. Richer households vary more in what they spend
on food, which one noise level cannot express. The data are Ernst Engel's (1857), as statsmodels
ships them.
"""

import argparse
import math
import warnings

# Importing laplace-torch calls a deprecated function of torch.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated", FutureWarning)

import matplotlib.pyplot as plt
import torch
from laplace import Laplace
from statsmodels.datasets import engel
from torch import nn

from laplace_hetero import (
    HeteroscedasticPredictive,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    add_error_bars,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
parser.add_argument("--figure", default="before_after.png")
args = parser.parse_args()
STEPS, FOLDS, PRIOR = (30, 2, 1.0) if args.short else (1000, 5, 1.0)
BEFORE, AFTER, FOOD_UNIT = "constant noise", "add_error_bars", 300

table = torch.tensor(engel.load_pandas().data[["income", "foodexp"]].to_numpy()).float()
income, food = table.split(1, dim=1)


def train(head, loss, x, y):
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), head)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=PRIOR / len(x))
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


def from_a_plain_network(x, y, query):
    """Train by squared error; return the predictions before and after `add_error_bars`."""
    held_out = torch.randperm(len(x)) % 4 == 0
    training, validation = (x[~held_out], y[~held_out]), (x[held_out], y[held_out])
    model = train(nn.Linear(16, 1), nn.MSELoss(), *training)

    bars = add_error_bars(model, [training], [validation])

    with torch.no_grad():
        mean, noise = model(query), nn.MSELoss()(model(validation[0]), validation[1])
    bare = HeteroscedasticPredictive(mean, noise.expand_as(mean), torch.zeros_like(mean))
    return {BEFORE: bare, AFTER: bars.predict_distribution(query)}


def from_a_natural_head(x, y, query):
    """Train the mean and the noise together; return the prediction of `Laplace(...)`."""
    model = train(NaturalHeteroscedasticHead(16, 1), NaturalGaussianNLLLoss(), x, y)

    la = Laplace(model, likelihood="heteroscedastic_regression", hessian_structure="full")
    la.fit([(x, y)])
    la.optimize_prior_precision()
    return {"Laplace(...)": la.predict_distribution(query)}


def scaled(francs):
    """Return food expenditure in the networks' units, in which it is about standard."""
    return (francs - 600) / FOOD_UNIT


def predict(method, rows, query):
    """Fit on some rows, and return the method's predictions at these incomes."""
    return method((income[rows] - 1000) / 500, scaled(food[rows]), (query - 1000) / 500)


torch.manual_seed(0)
fold = torch.randperm(len(table)) % FOLDS
poorer = (income < income.median()).flatten()
results = {}
for method in from_a_plain_network, from_a_natural_head:
    for held_out in (fold == k for k in range(FOLDS)):
        for name, prediction in predict(method, ~held_out, income[held_out]).items():
            (lower, upper), y = prediction.interval(0.9), scaled(food[held_out])
            log_prob, covered = results.setdefault(name, torch.empty(2, len(table)))
            log_prob[held_out] = prediction.log_prob(y).flatten() - math.log(FOOD_UNIT)
            covered[held_out] = ((lower <= y) & (y <= upper)).float().flatten()

print(f"Engel's {len(table)} households, each held out once in {FOLDS} folds\n")
print(f"{'':16} log-likelihood   90% coverage: all   poorer half   richer half")
for name, (log_prob, covered) in results.items():
    print(
        f"{name:16} {log_prob.mean():14.2f} {covered.mean():19.0%} "
        f"{covered[poorer].mean():13.0%} {covered[~poorer].mean():13.0%}"
    )


def draw(ax, x, prediction):
    """Draw the interval for one household, and inside it the interval for the mean."""
    x = x.flatten()
    mean = prediction.mean.flatten()
    lower, upper = prediction.interval(0.9)
    margin = 1.645 * prediction.epistemic_variance.sqrt().flatten()
    outer = {"color": "#9ecae1", "lw": 0, "label": "90% for one household (both variances)"}
    inner = {"color": "#fdae6b", "lw": 0, "label": "90% for the mean (epistemic variance)"}
    ax.fill_between(x, lower.flatten(), upper.flatten(), **outer)
    ax.fill_between(x, mean - margin, mean + margin, **inner)
    ax.plot(x, mean, color="#08519c", label="mean")
    ax.scatter(income, scaled(food), s=7, color="0.15", alpha=0.6, lw=0, label="data")


grid = torch.linspace(300, 3000, 200).unsqueeze(1)
curves = predict(from_a_plain_network, slice(None), grid)
titles = {BEFORE: "Before: a plain network, one noise level", AFTER: "After: add_error_bars"}
figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, (name, title) in zip(axes, titles.items()):
    draw(ax, grid, curves[name])
    ax.set(title=title, xlabel="Income (francs)", xlim=(300, 3000), ylim=(scaled(0), scaled(2400)))
ticks = range(0, 2500, 500)
axes[0].set_yticks(list(map(scaled, ticks)), ticks)
axes[0].set_ylabel("Food expenditure (francs)")
axes[0].legend(loc="upper left")
figure.savefig(args.figure, dpi=100)
print(f"\nSaved {args.figure}")
