"""What every training loop here owes the user's model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[None]:
    """Put back the modes and gradients afterwards, and after a failure the weights too."""
    modes = {module: module.training for module in model.modules()}
    grads = {weight: weight.grad for weight in model.parameters()}
    values = {t: t.detach().clone() for t in (*model.parameters(), *model.buffers())}
    for weight in grads:
        weight.grad = None
    try:
        yield
    except BaseException:
        with torch.no_grad():
            for tensor, value in values.items():
                tensor.copy_(value)
        raise
    finally:
        for module, mode in modes.items():
            module.training = mode
        for weight, grad in grads.items():
            weight.grad = grad


def start_training(model: nn.Module) -> None:
    """Enter training mode, but leave frozen parts, and so their running statistics, alone."""
    model.train()
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            module.eval()
