"""`add_error_bars` and `check_calibration` on simulated data, whose noise is known.

    python benchmarks/known_noise.py

Both functions have inputs in [-3, 3], and no rows whose first input is within 1 of 0: the gap.
"""

import argparse
import math
from copy import deepcopy

import torch
from sizes import sized
from tables import print_table
from torch import nn
from torch.distributions import Normal

from laplace_hetero import HeteroscedasticPredictive, add_error_bars, check_calibration

N_TRAIN, N_VALID, N_TEST = sized((2000, 500, 5000), (60, 40, 20))
CONSTANT, EPOCHS = 0.3, sized(300, 1)
CHECKED_ROWS, CHECKS_EACH = sized(([50, 100, 200, 500, 2000], 80), ([50], 2))


def curve(x):
    """Return the mean and the noise's standard deviation."""
    return (2 * x).sin() + 0.3 * x, 0.2 * (x / 3).exp()


def surface(x):
    a, b, c, d, _ = x.split(1, 1)
    return a.sin() + 0.2 * b * c + d.tanh(), 0.3 * (b / 4 + d.sin() / 3).exp()


FUNCTIONS = {"1-D": (curve, 1), "5-D": (surface, 5)}
FUNCTIONS = sized(FUNCTIONS, {"5-D": FUNCTIONS["5-D"]})


def inputs(count, width, in_gap=False):
    x = 6 * torch.rand(count, width) - 3
    x[:, 0] = x[:, 0] / 3 if in_gap else x[:, 0].sign() + x[:, 0] * 2 / 3
    return x


def draw(function, width, count, constant):
    """Return inputs, targets and the targets' true distribution."""
    mean, std = function(x := inputs(count, width))
    truth = Normal(mean, CONSTANT if constant else std)
    return x, truth.sample(), truth


def trained(train, valid, epochs=EPOCHS, patience=30):
    """Return the network of the epoch with the least validation error."""
    x, y = train
    model = nn.Sequential(
        nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer, least = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True), math.inf
    for epoch in range(epochs):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if (error := nn.functional.mse_loss(model(valid[0]), valid[1]).item()) < least:
            least, best, best_epoch = error, deepcopy(model), epoch
        elif epoch >= best_epoch + patience:
            break
    return best


def split_scores(bars, x, y, truth):
    prediction = bars.predict_distribution(x)
    in_gap = bars.predict_distribution(gap := inputs(1000, x.shape[1], in_gap=True))
    true_mean = (curve if x.shape[1] == 1 else surface)(gap)[0]
    worse = (in_gap.mean - true_mean).abs().median() / (prediction.mean - truth.loc).abs().median()
    lower, upper = prediction.interval(0.9)
    covered = ((lower <= y) & (y <= upper)).double().flatten()
    error = (prediction.aleatoric_variance.sqrt() / truth.scale - 1).abs()
    rise = in_gap.epistemic_variance.median() / prediction.epistemic_variance.median()
    fifths = covered[truth.scale.flatten().argsort()].view(5, -1).mean(1)
    return {
        "Error of the aleatoric std": (error.median(), ".1%"),
        "Least coverage of a fifth": (fifths.min(), ".1%"),
        "Rise of the epistemic std in the gap": (rise.sqrt(), ".1f"),
        "Rise of the mean's true error": (worse, ".1f"),
    }


def lost_nats(bars, x, y, truth):
    prediction = bars.predict_distribution(x)
    ours, level = prediction.log_prob(y), Normal(prediction.mean, truth.scale).log_prob(y)
    return {
        "Nats lost to the true noise around the same mean": ((level - ours).mean(), ".3f"),
        "Nats lost to the true model": ((truth.log_prob(y) - ours).mean(), ".3f"),
    }


def summary(cells):
    values, style = torch.stack([value for value, _ in cells]), cells[0][1]
    return f"{values.mean():{style}} ({values.min():{style}} to {values.max():{style}})"


def report(score, constant, seeds):
    rows = []
    for name, (function, width) in FUNCTIONS.items():
        runs = {"kept": [], "refitted": []}
        for seed in range(seeds):
            torch.manual_seed(seed)
            train, valid, test = (
                draw(function, width, count, constant) for count in (N_TRAIN, N_VALID, N_TEST)
            )
            model = trained(train[:2], valid[:2])
            for mean, results in runs.items():
                bars = add_error_bars(model, [train[:2]], [valid[:2]], refit_mean=mean != "kept")
                results.append(score(bars, *test))
        for mean, results in runs.items():
            rows.append([name, mean, *(summary([r[key] for r in results]) for key in results[0])])
    print_table(["Function", "Mean", *results[0]], rows)


class Truth:
    """Predicts the very distribution that the targets are drawn from."""

    def predict_distribution(self, x):
        mean, std = surface(x)
        return HeteroscedasticPredictive(mean, std.square(), torch.zeros_like(mean))


def false_alarms():
    torch.manual_seed(0)
    flagged = [
        sum(
            not check_calibration(Truth(), [draw(surface, 5, count, False)[:2]]).calibrated
            for _ in range(CHECKS_EACH)
        )
        for count in CHECKED_ROWS
    ]
    checks = CHECKS_EACH * len(flagged)
    cells = [f"{count} of {CHECKS_EACH}" for count in flagged]
    overall = f"{sum(flagged)} of {checks} ({sum(flagged) / checks:.1%})"
    print_table(["Rows", *(f"{n:,}" for n in CHECKED_ROWS), "All"], [["Flagged", *cells, overall]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=sized(3, 1))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Input-dependent noise: the mean and range over {args.seeds} seeds\n")
    report(split_scores, False, args.seeds)
    print("Constant Gaussian noise\n")
    report(lost_nats, True, args.seeds)
    print("Truly calibrated predictors that `check_calibration` flags\n")
    false_alarms()


if __name__ == "__main__":
    main()
