"""Running a model whatever gradient mode and autocast the caller is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._math.natural import check_layout


class Runner:
    """Calls a model under the caller's autocast, which ``isolated`` keeps from everything else."""

    def __init__(self, device: torch.device) -> None:
        self.kind = device.type
        self.grad = torch.is_grad_enabled()
        self.autocast = torch.is_autocast_enabled(self.kind)
        self.dtype = torch.get_autocast_dtype(self.kind)

    def __call__(self, function: Any, *args: Any) -> Tensor:
        if not self.autocast:
            return check_layout(function(*args))
        with torch.autocast(self.kind, self.dtype):
            return check_layout(function(*args))


@contextmanager
def isolated(device: torch.device) -> Iterator[Runner]:
    """Leave the caller's ``inference_mode``, ``no_grad`` and autocast; turn gradients off."""
    runner = Runner(device)
    with torch.inference_mode(False), torch.no_grad():
        if runner.autocast:
            with torch.autocast(device.type, enabled=False):
                yield runner
        else:
            yield runner
