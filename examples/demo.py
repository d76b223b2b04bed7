"""Error bars for Engel's food-expenditure data, beside those of constant-noise Laplace.

Richer households vary more in what they spend on food, which one noise level cannot express.
The data are Ernst Engel's (1857), as statsmodels ships them.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from laplace import Laplace
from statsmodels.datasets import engel
from torch import nn

from laplace_hetero import (
    HeteroscedasticPredictive,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    plots,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
parser.add_argument("--figure", default="demo.png")
args = parser.parse_args()
STEPS, FOLDS, PRIOR = (30, 2, 1.0) if args.short else (1000, 5, 1.0)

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


def heteroscedastic(x, y, query):
    model = train(NaturalHeteroscedasticHead(16, 1), NaturalGaussianNLLLoss(), x, y)
    la = Laplace(model, likelihood="heteroscedastic_regression", hessian_structure="full")
    la.fit([(x, y)])
    la.optimize_prior_precision()
    return la(query, diagonal_output=True)


def constant_noise(x, y, query):
    model = train(nn.Linear(16, 1), nn.MSELoss(), x, y)
    noise = (model(x) - y).detach().square().mean()
    la = Laplace(model, "regression", hessian_structure="full", sigma_noise=noise.sqrt())
    la.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)))
    la.optimize_prior_precision()
    mean, epistemic = la(query)
    return mean, noise.expand_as(mean), epistemic.squeeze(-1)


def predict(method, rows, query):
    """Fit on standardized rows; return the mean and the two variances in francs."""
    (x_std, x_mean), (y_std, y_mean) = torch.std_mean(income[rows]), torch.std_mean(food[rows])
    x, y = (income[rows] - x_mean) / x_std, (food[rows] - y_mean) / y_std
    mean, aleatoric, epistemic = method(x, y, (query - x_mean) / x_std)
    return HeteroscedasticPredictive(
        mean * y_std + y_mean, aleatoric * y_std**2, epistemic * y_std**2
    )


torch.manual_seed(0)
fold = torch.randperm(len(table)) % FOLDS
poorer = (income < income.median()).flatten()
methods = {"heteroscedastic": heteroscedastic, "constant noise": constant_noise}
grid = torch.linspace(300, 5200, 200).unsqueeze(1)
figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")

print(f"Engel's {len(table)} households, each held out once in {FOLDS} folds\n")
print(f"{'':16} log-likelihood   90% coverage: all   poorer half   richer half")
for ax, (name, method) in zip(axes, methods.items()):
    log_prob, covered = torch.empty(len(table)), torch.empty(len(table))
    for held_out in (fold == k for k in range(FOLDS)):
        prediction, y = predict(method, ~held_out, income[held_out]), food[held_out]
        lower, upper = prediction.interval(0.9)
        log_prob[held_out] = prediction.log_prob(y).flatten()
        covered[held_out] = ((lower <= y) & (y <= upper)).float().flatten()
    print(
        f"{name:16} {log_prob.mean():14.2f} {covered.mean():19.0%} "
        f"{covered[poorer].mean():13.0%} {covered[~poorer].mean():13.0%}"
    )
    plots.prediction(grid, predict(method, slice(None), grid), data=(income, food), ax=ax)
    ax.set(title=f"Laplace, {name}", xlabel="Income (francs)", xlim=(300, 5200), ylim=(0, 3000))
axes[0].set_ylabel("Food expenditure (francs)")
axes[1].set_ylabel("")
axes[1].get_legend().remove()
figure.savefig(args.figure, dpi=110)
print(f"\nSaved {args.figure}")
