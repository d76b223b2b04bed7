"""The recipe of Immer et al. (2023) for a natural head, run through the host's training loop."""

import torch
from laplace import marglik_training
from sizes import sized
from tables import Batches
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead

EPOCHS, BURN_IN, EVERY, HYPERSTEPS = sized((5000, 100, 50, 50), (2, 0, 1, 2))


def train(x: torch.Tensor, y: torch.Tensor, progress_bar: bool = False):
    """Return the Laplace object of the best evidence, for standardized float64 data."""
    head = NaturalHeteroscedasticHead(50, 1, "softplus")
    model = nn.Sequential(nn.Linear(x.shape[1], 50), nn.GELU(), head).double()
    loader = Batches(x, y, 256)
    return marglik_training(
        model,
        loader,
        "heteroscedastic_regression",
        hessian_structure="full",
        optimizer_kwargs={"lr": 1e-2},
        scheduler_cls=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_kwargs={"T_max": EPOCHS * len(loader), "eta_min": 1e-5},
        n_epochs=EPOCHS,
        n_epochs_burnin=BURN_IN,
        marglik_frequency=EVERY,
        n_hypersteps=HYPERSTEPS,
        progress_bar=progress_bar,
    )[0]
