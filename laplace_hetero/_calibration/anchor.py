"""The level of the epistemic variance, from all the weights that training moved.

Held-out rows show only the total error, and a last layer sees little of a deep network's freedom.
So a few hundred training values, and some validation values, get their gradient in all the weights.
Their kernel gives the linearized network's posterior variance at the latter, after that many
training values and after a quarter as many. A power law through the two leads to all the rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._math.linalg import cholesky
from .._math.subsample import subsample
from .._network.copies import differentiable_copy
from .._network.inputs import Inputs, copied, is_row_tensor, take, tensors
from .._network.network import Network

# The gradients of training and of validation values, of which a network beyond this size gets half.
_VALUES, _MANY_WEIGHTS = (256, 96), 4_000_000
_WHOLE_BATCHES = 32
# Gradients are folded, under random signs, into this many numbers. A prime suits any layer's shape.
_SKETCH = 8191
# A row of `n` positions counts as `n` to this power: neighbours say much the same.
_POWER_OF_POSITIONS = 0.25


def _hashes(x: Inputs, rows: int) -> list[int]:
    """Return a random number for each row that depends on its input alone."""
    total = torch.zeros(rows, dtype=torch.long, device="cpu")
    for part in tensors(x):
        if is_row_tensor(part, rows) and not part.is_sparse:
            flat = part.detach().real.reshape(rows, -1)
            columns = subsample(torch.arange(flat.shape[1], device=flat.device), 1024)
            bits = flat[:, columns].float().contiguous().view(torch.int32).cpu()
            factors = torch.arange(1, bits.shape[1] + 1, device="cpu") ** 3 * 2654435761 | 1
            total = total * 1_000_003 + (bits * factors).sum(1)
    for _ in range(2):
        total = (total ^ (total >> 29)) * 0x2545F4914F6CDD1D
    return (total >> 8 & (2**48 - 1)).tolist()


@dataclass
class _Row:
    """A row's input, or a whole batch's, with the summed weights of its copies, ``(B, ..., K)``."""

    x: Inputs
    weight: Tensor


class KeptRows:
    """Some of a loader's rows: the same ones in any order, and with a weight for copies."""

    def __init__(self, network: Network, names: list[str], count: int) -> None:
        self.network, self.names, self.count = network, names, count
        self.rows: dict[int, _Row] = {}
        self.n_rows = self.n_positions = 0.0

    def offer(self, x: Inputs, weight: Tensor) -> None:
        """Take note of a batch, whose weights are in the package's layout."""
        rows, batches = len(weight), self.network.batches
        self.n_rows += float(weight.flatten(1).amax(1).sum())
        self.n_positions += float(weight.amax(-1).sum())
        sliced = batches.slices(x)
        inputs = batches.without_labels(x) if isinstance(x, dict) else x
        keys = _hashes(inputs, rows) if sliced else _hashes(weight.new_full((1,), self.n_rows), 1)
        kept = {*sorted({*self.rows, *keys})[: self.count if sliced else _WHOLE_BATCHES]}
        self.rows = {key: row for key, row in self.rows.items() if key in kept}
        for index, key in enumerate(keys):
            own = weight[index : index + 1] if sliced else weight
            if key in self.rows and self.rows[key].weight.shape == own.shape:
                self.rows[key].weight += own
            elif key in kept:
                self.rows[key] = _Row(copied(take(x, rows, [index]) if sliced else x), own.clone())


def kept_rows(network: Network, names: list[str]) -> list[KeptRows]:
    """Return empty stores for training and validation rows, for the trained weights ``names``."""
    large = sum(network.module.get_parameter(name).numel() for name in names) > _MANY_WEIGHTS
    return [KeptRows(network, names, count // (1 + large)) for count in _VALUES]


def _gradients(
    kept: KeptRows, last_layers: list[str], std: Tensor
) -> Iterator[tuple[Tensor, float, float]]:
    """Yield sketched gradients over the noise, in the prior's units.

    Each comes with its weight, and with the part of its value that the last layers give.
    """
    network, generator = kept.network, torch.Generator().manual_seed(0)
    layers = [name.removesuffix("weight").rstrip(".") for name in kept.names]
    last = [index for index, layer in enumerate(layers) if layer in last_layers]
    module, leaves = differentiable_copy(network.module, kept.names)
    # Each tensor's prior variance is its own mean square, so that no unit matters.
    scales = [leaf.detach().double().square().mean().sqrt().item() for leaf in leaves]
    size = sum(leaf.numel() for leaf in leaves)
    padding = leaves[0].new_zeros(-size % _SKETCH)
    signs = torch.randint(2, (math.ceil(size / _SKETCH),), generator=generator, device="cpu")
    signs = (2 * signs - 1).to(padding)
    for key in sorted(kept.rows):
        x, weight = kept.rows[key].x, kept.rows[key].weight * (std > 0)
        labelled = weight.flatten().nonzero().squeeze(1)
        order = torch.randperm(len(labelled), generator=generator, device="cpu")
        with torch.enable_grad():
            mean = network.layout.mean(network.run(module, x))
            values = (mean / std.where(std > 0, 1)).flatten()
            chosen = [(values[i], i) for i in labelled[order[: kept.count // len(kept.rows)]]]
        for value, index in chosen:
            grads = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
            flat = torch.cat([*((g * s).flatten() for g, s in zip(grads, scales)), padding])
            learned = sum(float((grads[i] * leaves[i]).sum()) for i in last)
            yield signs @ flat.view(-1, _SKETCH), float(weight.flatten()[index]), learned


def epistemic_share(
    kept: list[KeptRows], last_layers: list[str], mean_square: Tensor
) -> float | None:
    """Return the epistemic share of the held-out errors' ``mean_square`` ``(K,)``, if any.

    A target whose mean square is 0 is left out.
    """
    drawn = [list(_gradients(own, last_layers, mean_square.sqrt())) for own in kept]
    train, valid = ([value for value in own if value[0].any()] for own in drawn)
    if len(train) < 8 or not valid:
        return None
    sketches, weights, learned = zip(*train, *valid)
    gradients, count = torch.stack(sketches).double(), len(train)
    kernel, weight = gradients @ gradients.T, gradients.new_tensor(weights)
    # Weights that stopped early are small. The prior must be wide enough for what they learned.
    own = kernel[:count, :count]
    widening = gradients.new_tensor(learned[:count]).var() / (own.diagonal().mean() - own.mean())
    kernel *= widening.clamp(min=1)
    if not kernel.isfinite().all():
        return None
    rows = kept[0].n_rows * (kept[0].n_positions / kept[0].n_rows) ** _POWER_OF_POSITIONS
    rows *= count / len(drawn[0])  # Exact values teach nothing.
    ratio = extrapolated_variance(kernel, weight, count, rows)
    return ratio / (1 + ratio)


def extrapolated_variance(kernel: Tensor, weight: Tensor, count: int, rows: float) -> float:
    """Return the average posterior variance of the values after the first ``count``, in unit noise.

    It is for so many ``rows`` like those first values, each of which counts by its ``weight``.
    """

    def variance(seen: Tensor) -> float:
        factor = cholesky(kernel[seen][:, seen] + weight[seen].reciprocal().diag())
        explained = torch.linalg.solve_triangular(factor, kernel[seen, count:], upper=False)
        left = (kernel.diagonal()[count:] - explained.square().sum(0)).clamp(min=1e-300)
        return float(left @ weight[count:] / weight[count:].sum())

    index = torch.arange(count, device=kernel.device)
    whole, quarters = variance(index), list(map(variance, index.tensor_split(4)))
    power = min(max(math.log(sum(quarters) / 4 / whole, 4), 0.0), 1.0)
    return whole * (float(weight[:count].sum()) / rows) ** power
