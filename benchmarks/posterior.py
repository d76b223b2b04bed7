"""How close the posterior is to the true one, for a fixed feature map and a natural head.

    python benchmarks/posterior.py [mcmc] [calibration]

The features are 8 tanh units of 3 Gaussian inputs. The head's weights are drawn from the prior,
and the targets from the model, so the true posterior is the right answer.
"""

import argparse

import pyro
import torch
from laplace import Laplace
from sizes import sized
from tables import print_means

from laplace_hetero import NaturalGaussianNLLLoss, NaturalHeteroscedasticHead

FEATURES, PRIOR, QUERIES = 8, 4.0, 200
STRUCTURES = "full", "kron", "diag"
DRAWS, WARM_UP = sized((2000, 500), (8, 2))


def moments(weights: torch.Tensor, features: torch.Tensor):
    """Return the mean and the noise std for weights `(..., 2, FEATURES + 1)`, the bias last."""
    f1, f2 = (weights[..., :-1] @ features.T + weights[..., -1:]).unbind(-2)
    return f1 * (-f2).exp(), (-f2 / 2).exp()


def simulate(seed: int, rows: int):
    """Return training features and targets, then query features, their targets and true mean."""
    torch.manual_seed(seed)
    layer, weights = torch.randn(4, FEATURES), torch.randn(2, FEATURES + 1) / PRIOR**0.5
    features = (torch.randn(QUERIES + rows, 3) @ layer[:3] + layer[3]).tanh()
    mean, std = moments(weights, features)
    y = torch.normal(mean, std)
    return features[QUERIES:], y[QUERIES:], features[:QUERIES], y[:QUERIES], mean[:QUERIES]


def predictions(features: torch.Tensor, y: torch.Tensor, query: torch.Tensor):
    """Find the posterior's mode, and yield each structure's linearized predictive."""
    head, loss = NaturalHeteroscedasticHead(FEATURES), NaturalGaussianNLLLoss(reduction="sum")
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        value = loss(head(features), y) + PRIOR / 2 * sum(
            w.square().sum() for w in head.parameters()
        )
        value.backward()
        return value

    optimizer.step(objective)
    for structure in STRUCTURES:
        la = Laplace(head, "heteroscedastic_regression", "last_layer", structure, 1.0, PRIOR)
        la.fit([(features, y)])
        yield structure, la.predict_distribution(query)


def nuts(features: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    def energy(values):
        likelihood = torch.distributions.Normal(*moments(values["w"], features), False)
        return PRIOR / 2 * values["w"].square().sum() - likelihood.log_prob(y).sum()

    kernel = pyro.infer.NUTS(potential_fn=energy, full_mass=True, max_tree_depth=sized(7, 2))
    start = {"w": torch.zeros(2, FEATURES + 1)}
    chain = pyro.infer.MCMC(kernel, DRAWS, WARM_UP, initial_params=start, disable_progbar=True)
    chain.run()
    return chain.get_samples()["w"]


def mcmc() -> None:
    records, r_hat = [], 0.0
    for rows in sized([100, 1000, 10_000], [30]):
        for seed in range(sized(3, 1)):
            features, y, query, *_ = simulate(seed, rows)
            means = moments(nuts(features, y), query)[0]
            r_hat = max(r_hat, pyro.ops.stats.split_gelman_rubin(means[None]).max().item())
            ratios = {
                "MCMC, one half over the other": means[: DRAWS // 2].std(0)
                / means[DRAWS // 2 :].std(0)
            }
            for structure, result in predictions(features, y, query):
                ratios[structure] = result.epistemic_variance.sqrt()[:, 0] / means.std(0)
            records += [
                {
                    "table": f"{rows:,} rows",
                    "method": method,
                    "mean relative error": (ratio - 1).abs().mean().item(),
                    "median ratio": ratio.median().item(),
                }
                for method, ratio in ratios.items()
            ]
    print_means(records, {"mean relative error": ".1%", "median ratio": ".2f"})
    print(f"Largest split R-hat: {r_hat:.3f}\n")


def calibration() -> None:
    records, z = [], torch.special.ndtri(torch.tensor(0.95))
    for rows in sized([100, 1000], [30]):
        for seed in range(sized(400, 1)):
            features, y, query, new, truth = simulate(seed, rows)
            for structure, result in predictions(features, y, query):
                for what, value, variance in [
                    ("true mean", truth, result.epistemic_variance),
                    ("new targets", new, result.variance),
                ]:
                    inside = (value[:, None] - result.mean).abs() < z * variance.sqrt()
                    key = {"table": f"{what}, {rows:,} rows", "method": structure}
                    records.append(key | {"90% coverage": inside.double().mean().item()})
    print_means(records, {"90% coverage": ".1%"})


if __name__ == "__main__":
    parts = {"mcmc": mcmc, "calibration": calibration}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    for part in parser.parse_args().parts:
        parts[part]()
