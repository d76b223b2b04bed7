"""Add the split to a mean-and-variance network that was trained already, without retraining.

The network predicts food expenditure from income in Engel's (1857) data, as statsmodels ships them.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from laplace import Laplace
from statsmodels.datasets import engel
from torch import nn

from laplace_hetero import ToNatural, plots

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
parser.add_argument("--figure", default="trained_network.png")
args = parser.parse_args()


# What you have: two heads, trained with torch's own loss.
class MeanAndVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(1, 16), nn.Softplus())
        self.mean, self.raw = nn.Linear(16, 1), nn.Linear(16, 1)

    def forward(self, x):
        features = self.trunk(x)
        return self.mean(features), nn.functional.softplus(self.raw(features)) + 1e-6


torch.manual_seed(0)
table = torch.tensor(engel.load_pandas().data[["income", "foodexp"]].to_numpy()).float() / 1000
(x, y), (x_test, y_test) = (
    table[rows].split(1, dim=1) for rows in torch.randperm(len(table)).tensor_split([150])
)
network = MeanAndVariance()
optimizer = torch.optim.Adam(network.parameters(), lr=1e-2, weight_decay=0.1 / len(x))
for _ in range(30 if args.short else 2000):
    optimizer.zero_grad()
    mean, variance = network(x)
    nn.functional.gaussian_nll_loss(mean, y, variance).backward()
    optimizer.step()

# What you add. "Last layer" covers both heads.
model = nn.Sequential(network, ToNatural("variance"))
la = Laplace(model, likelihood="heteroscedastic_regression", hessian_structure="full")
la.fit([(x, y)])
la.optimize_prior_precision()

incomes = torch.tensor([[0.5], [1.0], [2.0], [4.0], [8.0]])
result = la.predict_distribution(incomes)
torch.testing.assert_close((result.mean, result.aleatoric_variance), network(incomes))
print("The mean and the noise are the network's own. In thousands of francs:\n")
print("income   mean   aleatoric std   epistemic std")
stds = result.aleatoric_variance.sqrt(), result.epistemic_variance.sqrt()
for row in torch.cat([incomes, result.mean, *stds], 1).tolist():
    print("{:6.1f} {:6.2f} {:15.3f} {:15.3f}".format(*row))

figure, (left, right) = plt.subplots(
    1, 2, figsize=(9, 4), width_ratios=[3, 2], layout="constrained"
)
grid = torch.linspace(0.3, 5, 200).unsqueeze(1)
plots.prediction(grid, la.predict_distribution(grid), data=(x, y), ax=left)
left.set(xlabel="Income (1,000 francs)", ylabel="Food expenditure (1,000 francs)")
plots.calibration(la.predict_distribution(x_test), y_test, label="held-out households", ax=right)
figure.savefig(args.figure, dpi=110)
print(f"\nSaved {args.figure}")
