"""The torch and scikit-learn settings under which the estimator works, whatever the caller set."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from sklearn import config_context

from .._network.calling import standard_modes


@contextmanager
def estimator_settings() -> Iterator[None]:
    """Work on the CPU, without gradients, and with arrays from scikit-learn's transformers."""
    cpu = torch.device("cpu")
    # A device context slows every operation, so it is entered only where it changes something.
    device = nullcontext() if torch.empty(0).device == cpu else cpu
    with device, standard_modes(cpu), config_context(transform_output="default"):
        yield
