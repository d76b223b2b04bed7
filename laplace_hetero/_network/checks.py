"""Whether a model is fit for a Laplace approximation: a repeatable function of each row alone."""

import torch
from torch import Tensor, nn

from .batches import BatchFormat
from .calling import run
from .copies import replicate
from .inputs import Inputs, splits_by_row, take

ROW_REMEDY = (
    "Each row's output must depend on that row alone, and be repeatable in evaluation mode. Look "
    "for statistics over the batch, attention without `batch_first=True`, `F.dropout` without "
    "`training=self.training`, and state or activations that are kept between calls."
)
_REPEATS_IF_RANDOM = 16


def check_rows_first(output: Tensor, rows: int) -> None:
    """Raise unless the output has the input's rows on axis 0."""
    if output.ndim < 2 or len(output) != rows:
        raise ValueError(
            f"The model turned {rows} rows into an output of shape {tuple(output.shape)}. Keep "
            "the rows on axis 0 of both its input and its output."
        )


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Compare each output on its own scale, since the two natural parameters differ in units."""
    if first.shape != second.shape:
        return True
    first, second = (part.double().flatten(0, -2) for part in (first, second))
    return bool(((first - second).norm(dim=0) > tolerance * first.norm(dim=0)).any())


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def check_model(module: nn.Module, x: Inputs, batches: BatchFormat) -> None:
    """Raise unless each row's output is a function of that row and the snapshot's own weights."""
    module, device = replicate(module), next(module.parameters()).device
    state = _random_state(device)
    with torch.enable_grad():
        output = run(module, x)
    if output.requires_grad:
        raise ValueError(
            "The model reaches weights through a global or an outside object, so they cannot be "
            "tracked. Register every layer as a submodule and call it as `self.layer(...)`."
        )
    check_rows_first(output, rows := batches.rows(x))
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, *weights))
    repeats = 0 if torch.equal(state, _random_state(device)) else _REPEATS_IF_RANDOM
    random = any(_differ(output, run(module, x), 10 * eps) for _ in range(repeats))
    if rows > 1 and splits_by_row(x, rows):
        chosen = [rows - 1, rows - 2]
        x, output = take(x, rows, chosen), output[chosen]
    if random or _differ(output, run(module, x), eps ** (1 / 3)):
        raise ValueError(f"The same rows gave other outputs in another batch. {ROW_REMEDY}")
