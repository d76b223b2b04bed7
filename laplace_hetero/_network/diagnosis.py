"""One read per batch tells that something is not finite; only then is the cause looked for."""

from typing import Any

from torch import Tensor

from .._math.natural import check_sign
from .batches import BAD_DATA_REMEDY, BAD_INPUT_REMEDY, Inputs, check_finite
from .tracer import Tracer


def explain(tracer: Tracer, x: Inputs, y: Tensor | None, index: int) -> None:
    """Raise the error that names why a batch gave a result that is not finite, if there is one."""
    check_finite(tracer.network.batches.real_inputs(x), "inputs", index, BAD_INPUT_REMEDY)
    check_finite([] if y is None else [y], "targets", index, BAD_DATA_REMEDY)
    for piece in tracer.pieces(x):
        remedy = "Check the weights for NaN, and standardize inputs and targets against overflow."
        check_finite([piece.output], "model's outputs", index, remedy)
        try:
            check_sign(piece.output)
        except ValueError as error:
            raise ValueError(f"In batch {index}: {error}") from None
    tracer.check()


def input_sum(tracer: Tracer, x: Inputs) -> Any:
    """Return a scalar that is not finite if an input is not, or if a Jacobian was wrong."""
    network, total = tracer.network, tracer.alarm
    for value in network.batches.real_inputs(x):
        total = value.detach().sum(dtype=network.dtype).to(network.device) + total
    return total
