"""Ordinary trained networks, and what their owners would do for error bars without this package.

Five ReLU networks with two layers of 64 units are trained per table, split and habit. The first is
"the user's network", and the five are the deep ensemble. 15% of the training rows validate.
"""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sizes import sized
from tables import Split
from torch import nn

# Squared error with early stopping; likelihood with early stopping; likelihood to the last step.
HABITS = ("mse", "nll", "long")
WIDTH, BATCH, CHECK_EVERY = sized(64, 4), 64, 25


def three_parts(data: Split, seed: int):
    """Return standardized float32 (x, y) for training, validation and test, and y's unit."""
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(data.x)))
    train, valid = order.tensor_split([int(0.85 * len(order))])
    x_std, x_mean = torch.std_mean(data.x[train], 0, correction=0)
    y_std, y_mean = torch.std_mean(data.y[train], correction=0)
    x_std = torch.where(x_std > 1e-9, x_std, 1.0)
    pairs = [(data.x[rows], data.y[rows]) for rows in (train, valid)] + [data[2:]]
    scaled = [(((x - x_mean) / x_std).float(), ((y - y_mean) / y_std).float()) for x, y in pairs]
    return scaled, float(y_std)


class MeanAndVariance(nn.Sequential):
    def forward(self, x):
        return split_output(super().forward(x))


def split_output(output):
    return output[..., :1], nn.functional.softplus(output[..., 1:]) + 1e-6


def train_together(train, valid, outputs: int, seed: int, members: int = 5):
    """Train networks as one batched product; return their best and their last weights."""
    torch.manual_seed(seed)
    weights = []
    for fan_in, fan_out in pairwise([train[0].shape[1], WIDTH, WIDTH, outputs]):
        for rows in fan_in, 1:
            start = (2 * torch.rand(members, rows, fan_out) - 1) / fan_in**0.5
            weights.append(start.requires_grad_())

    def losses(x, y):
        for depth, (matrix, bias) in enumerate(zip(weights[0::2], weights[1::2])):
            x = torch.baddbmm(bias, x.relu() if depth else x, matrix)
        if outputs == 1:
            return (x - y).square().mean((1, 2))
        mean, variance = split_output(x)
        return 0.5 * (variance.log() + (mean - y).square() / variance).mean((1, 2))

    steps = sized(5000 if len(train[0]) > 2000 else 2500, CHECK_EVERY)
    optimizer = torch.optim.Adam(weights, 5e-3, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, 2e-4)
    least, best = torch.full((members,), math.inf), [part.detach().clone() for part in weights]
    for step in range(1, steps + 1):
        rows = torch.randint(len(train[0]), (members, BATCH))
        optimizer.zero_grad()
        losses(train[0][rows], train[1][rows]).sum().backward()
        optimizer.step()
        schedule.step()
        if step % CHECK_EVERY == 0:
            with torch.no_grad():
                score = losses(valid[0].expand(members, -1, -1), valid[1])
                better = (score < least)[:, None, None]
                best = [torch.where(better, new, old) for new, old in zip(weights, best)]
                least = torch.minimum(least, score)
    return best, [part.detach() for part in weights]


def as_module(weights, member: int) -> nn.Sequential:
    layers = []
    for matrix, bias in zip(weights[0::2], weights[1::2]):
        layers += [nn.Linear(*matrix.shape[1:]), nn.ReLU()]
        layers[-2].load_state_dict({"weight": matrix[member].T, "bias": bias[member, 0]})
    return (nn.Sequential if len(bias[member, 0]) == 1 else MeanAndVariance)(*layers[:-1])


def ensembles(file: Path, train, valid, seed: int) -> dict[str, list[nn.Sequential]]:
    """Return each habit's five networks, from `file` if they were trained before."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        by_error, by_likelihood = (train_together(train, valid, width, seed) for width in (1, 2))
        torch.save([by_error[0], *by_likelihood], file)
    stored = zip(HABITS, torch.load(file))
    return {habit: [as_module(weights, m) for m in range(5)] for habit, weights in stored}
