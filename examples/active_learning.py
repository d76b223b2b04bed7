"""Choose what to measure next by epistemic variance, by total variance, or at random.

The function is simulated, so that the error of the mean is known. One end of the range is far
noisier than the rest. Total variance keeps measuring there, although the noise never shrinks.
"""

import argparse

import torch

from laplace_hetero.estimator import HeteroscedasticMLPRegressor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="one brief round")
args = parser.parse_args()
SEEDS, ROUNDS = (2, 1) if args.short else (3, 2)
FIRST, PER_ROUND = 45, 35

torch.set_num_threads(1)  # The networks are too small to gain from more.
grid = torch.linspace(-3, 3, 300).unsqueeze(1).double()
truth, noise = torch.sin(2 * grid[:, 0]), 0.1 + 0.7 * torch.sigmoid(6 * (grid[:, 0] - 2))
RULES = {
    "epistemic variance": lambda prediction: prediction.epistemic_variance[:, 0],
    "total variance": lambda prediction: prediction.variance[:, 0],
    "random": lambda prediction: torch.ones(len(grid)),
}


def measure(points):
    return torch.normal(truth[points], noise[points])


def predict(points, y, seed):
    estimator = HeteroscedasticMLPRegressor([(12,)], max_rounds=8, random_state=seed)
    return estimator.fit(grid[points], y).predict_distribution(grid)


def run(seed):
    """Yield each rule's final error of the mean, and the share of its points in the noisy end."""
    torch.manual_seed(seed)
    points = torch.randint(len(grid), (FIRST,))
    y = measure(points)
    start = points, y, predict(points, y, seed)
    for rule in RULES.values():
        points, y, prediction = start
        for _ in range(ROUNDS):
            # Drawing in proportion to the score spreads a round out; the top scores are neighbours.
            new = torch.multinomial(rule(prediction), PER_ROUND, replacement=True)
            points, y = torch.cat([points, new]), torch.cat([y, measure(new)])
            prediction = predict(points, y, seed)
        error = (prediction.mean[:, 0] - truth).square().mean().sqrt()
        yield error, (grid[points[FIRST:]] > 2).double().mean()


results = torch.tensor([list(run(seed)) for seed in range(SEEDS)])
print(f"{FIRST} random points, then {ROUNDS} rounds of {PER_ROUND}; mean of {SEEDS} seeds\n")
print(f"{'chosen by':18}   RMSE of the mean   chosen in the noisy sixth")
for name, (errors, shares) in zip(RULES, results.permute(1, 2, 0)):
    print(
        f"{name:18} {errors.mean():9.3f} +- {errors.std() / SEEDS**0.5:.3f} {shares.mean():27.0%}"
    )
