"""Every structure on one trained network per split, beside the host's two Gaussian likelihoods.

python benchmarks/structures.py DATA_DIR
"""

import math

import networks
import torch
from laplace import Laplace
from sizes import sized
from tables import Batches, Split, print_means, scores, small_splits
from torch import nn

from laplace_hetero import HeteroscedasticPredictive, compare_structures


class MeanAndVariance(nn.Module):
    """Natural parameters as the pair that the host's "heteroscedastic_gaussian" takes."""

    def forward(self, eta):
        eta1, eta2 = eta.chunk(2, -1)
        return -eta1 / (2 * eta2), -1 / (2 * eta2)


def tuned(model: nn.Module, likelihood: str, data: Split, **options):
    la = Laplace(model, likelihood, "all", "full", **options)
    la.fit(Batches(data.x, data.y))
    la.optimize_prior_precision(n_steps=sized(300, 2))
    return la


def hosts_predictions(model: nn.Module, data: Split):
    la = tuned(nn.Sequential(model, MeanAndVariance()), "heteroscedastic_gaussian", data)
    yield "host: heteroscedastic_gaussian", la(data.x_test)
    model = networks.mean_only(data.x, data.y)
    noise = (model(data.x) - data.y).detach().square().mean()
    mean, epistemic = tuned(model, "regression", data, sigma_noise=noise.sqrt())(data.x_test)
    yield "host: constant noise", (mean, noise.expand_as(mean), epistemic)


records = []
for name, raw in small_splits(__doc__):
    data, scale = raw.standardized()
    model = networks.natural(data.x, data.y)
    for row in compare_structures(model, [data[:2]], [data[2:]]).rows:
        method = "{subset}, {structure}".format(**row).removeprefix("none, ")
        units = {"test_ll": row["log_likelihood"] - math.log(scale), "crps": row["crps"] * scale}
        records.append(row | units | {"table": name, "method": method})
    for method, (mean, noise, epistemic) in hosts_predictions(model, data):
        with torch.no_grad():
            result = HeteroscedasticPredictive(mean, noise, epistemic.squeeze(-1))
            share = {"epistemic_share": (result.epistemic_variance / result.variance).mean().item()}
            records.append(scores(result, data.y_test, scale) | share)
        records[-1] |= {"table": name, "method": method}
print_means(
    records, {"test_ll": ".2f", "crps": "#.3g", "coverage": ".0%", "epistemic_share": ".0%"}
)
