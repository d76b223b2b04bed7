"""The level of the epistemic variance, from all the weights that training moved.

Held-out rows show only the total error, and a last layer sees little of a deep network's freedom.
So a few hundred training values get their gradient in all the weights. Their kernel gives the
linearized network's posterior variance at a value that is left out, for that many values and for a
quarter as many. A power law through the two leads to the variance for all the training rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._network.copies import differentiable_copy
from .._network.inputs import Inputs, copied, is_row_tensor, take, tensors
from .._network.network import Network

# The number of gradients, which is halved for a network beyond this size, and of whole batches.
_VALUES, _MANY_WEIGHTS, _WHOLE_BATCHES = 256, 4_000_000, 32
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
            bits = (
                flat[:, :: 1 + flat.shape[1] // 1021].float().contiguous().view(torch.int32).cpu()
            )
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


class Anchor:
    """Keeps some training rows: the same ones in any order, and with a weight for copies."""

    def __init__(self, network: Network, names: list[str]) -> None:
        self.network, self.names = network, names
        size = sum(network.module.get_parameter(name).numel() for name in names)
        self.count = _VALUES if size <= _MANY_WEIGHTS else _VALUES // 2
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

    def _gradients(self, std: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Yield sketched gradients over the noise, in the prior's units, each with its weight."""
        network, generator = self.network, torch.Generator().manual_seed(0)
        module, leaves = differentiable_copy(network.module, self.names)
        # Each tensor's prior variance is its own mean square, so that no unit matters.
        scales = [leaf.detach().double().square().mean().sqrt().item() for leaf in leaves]
        size = sum(leaf.numel() for leaf in leaves)
        padding = leaves[0].new_zeros(-size % _SKETCH)
        signs = torch.randint(2, (math.ceil(size / _SKETCH),), generator=generator, device="cpu")
        signs = (2 * signs - 1).to(padding)
        for key in sorted(self.rows):
            x, weight = self.rows[key].x, self.rows[key].weight * (std > 0)
            labelled = weight.flatten().nonzero().squeeze(1)
            order = torch.randperm(len(labelled), generator=generator, device="cpu")
            with torch.enable_grad():
                values = (
                    network.layout.mean(network.run(module, x)) / std.where(std > 0, 1)
                ).flatten()
                chosen = [(values[i], i) for i in labelled[order[: self.count // len(self.rows)]]]
            for value, index in chosen:
                grads = torch.autograd.grad(
                    value, leaves, retain_graph=True, materialize_grads=True
                )
                flat = torch.cat([*((g * s).flatten() for g, s in zip(grads, scales)), padding])
                yield signs @ flat.view(-1, _SKETCH), float(weight.flatten()[index])

    def share(self, mean_square: Tensor) -> float | None:
        """Return the epistemic share of the held-out errors' ``mean_square`` ``(K,)``, if any.

        A target whose mean square is 0 is left out.
        """
        pairs = list(self._gradients(mean_square.sqrt()))
        if len(pairs) < 8:
            return None
        gradients = torch.stack([gradient for gradient, _ in pairs]).double()
        weight = gradients.new_tensor([weight for _, weight in pairs])
        moving = gradients.any(1)
        if moving.sum() < 8 or not gradients.isfinite().all():
            return None
        rows = self.n_rows * (self.n_positions / self.n_rows) ** _POWER_OF_POSITIONS
        rows *= float(weight[moving].sum() / weight.sum())
        ratio = extrapolated_variance(gradients[moving] @ gradients[moving].T, weight[moving], rows)
        return ratio / (1 + ratio)


def _left_out_variance(kernel: Tensor, weight: Tensor) -> float:
    """Return the average posterior variance at a value without one of its copies, in unit noise."""
    root = weight.sqrt()
    values, vectors = torch.linalg.eigh(root[:, None] * kernel * root)
    rest = vectors.square() @ (1 + values.clamp(min=0)).reciprocal()  # 1 - leverage
    taken = weight.clamp(max=1) / weight
    return float(((1 - rest) / (1 - taken + taken * rest)).sum() / weight.sum())


def extrapolated_variance(kernel: Tensor, weight: Tensor, rows: float) -> float:
    """Return the posterior variance at a new value, in unit noise, after so many ``rows``."""
    whole, parts = (
        _left_out_variance(kernel, weight),
        torch.arange(len(kernel), device=kernel.device).chunk(4),
    )
    quarter = sum(_left_out_variance(kernel[own][:, own], weight[own]) for own in parts) / len(
        parts
    )
    power = math.log(max(quarter, 1e-300) / max(whole, 1e-300), len(parts))
    return whole * (float(weight.sum()) / rows) ** min(max(power, 0.0), 1.0)
