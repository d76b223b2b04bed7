"""A network as a user might bring it: 50 GELU units, Adam, and early stopping."""

import copy

import torch
from sizes import sized
from tables import Batches
from torch import nn

from laplace_hetero import NaturalGaussianNLLLoss, NaturalHeteroscedasticHead

WIDTH, STEPS = sized((50, 4000), (4, 40))


def trained(x: torch.Tensor, y: torch.Tensor, head: nn.Module, loss: nn.Module) -> nn.Sequential:
    """Train on nine tenths of standardized rows; keep the weights that suit the rest best."""
    model = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.GELU(), head).to(x.dtype)
    held_out, rest = torch.randperm(len(x)).tensor_split([len(x) // 10])
    loader = Batches(x[rest], y[rest])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1 / len(rest), fused=True)
    epochs, best = STEPS // len(loader), (torch.inf, model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        schedule.step()
        if (score := loss(model(x[held_out]), y[held_out]).item()) < best[0]:
            best = score, copy.deepcopy(model)
    return best[1]


def natural(x: torch.Tensor, y: torch.Tensor, min_precision: float = 0.1) -> nn.Sequential:
    head = NaturalHeteroscedasticHead(WIDTH, min_precision=min_precision)
    return trained(x, y, head, NaturalGaussianNLLLoss())


def mean_only(x: torch.Tensor, y: torch.Tensor) -> nn.Sequential:
    return trained(x, y, nn.Linear(WIDTH, 1), nn.MSELoss())
