"""Helpers of the training loops: restoring a model after a failure, and choosing its modes."""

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
    """Clear the model's gradients for a block of code, and restore them afterwards.

    If the block raises, the parameters and buffers are restored too.
    """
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
    """Return a copy of the model to train, which shares the original's parameters and buffers.

    It is set up like the copy that the Laplace fit takes later, so that both compute the same.
    ``x`` is a few rows of input, which show how the model takes dictionary inputs.
    """
    twin = replicate(model)
    disable_shortcuts(twin)
    accept_mappings(twin, batches, x)
    return twin


def start_training(model: nn.Module) -> None:
    """Enter training mode, except in frozen modules, whose running statistics must not move."""
    model.train()
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            module.eval()
