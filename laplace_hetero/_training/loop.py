"""What every training loop here owes the user's model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._network.batches import BatchFormat
from .._network.calling import accept_mappings
from .._network.copies import disable_shortcuts, replicate
from .._network.inputs import Inputs


@contextmanager
def restored_on_failure(model: nn.Module) -> Iterator[None]:
    """Put back the gradients afterwards, and after a failure the weights too."""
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
        for weight, grad in grads.items():
            weight.grad = grad


def training_copy(model: nn.Module, batches: BatchFormat, x: Inputs | None) -> nn.Module:
    """Return a copy that shares the model's tensors, and computes what its snapshot will.

    ``x`` is a few rows of input.
    """
    twin = replicate(model)
    disable_shortcuts(twin)
    accept_mappings(twin, batches, x)
    return twin


def start_training(model: nn.Module) -> None:
    """Enter training mode, but leave frozen parts, and so their running statistics, alone."""
    model.train()
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            module.eval()
