"""Small networks that learn the noise from a network's features, by five-fold cross-validation.

Each of the five networks has one layer of 16 GELU units and is trained without one fold, so every
row can be scored by a network that has not seen it. Their outputs are averaged for prediction. The
user's network has too small residuals on its own training rows, so those rows get an offset and a
gain of their own. The weights are averaged over the steps of training, by the likelihood of
validation rows that each network has not seen.

In shapes, ``L`` counts the numbers that the loss needs of each label.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from .._math.memory import rows_per_chunk
from .._math.subsample import subsample
from .features import Projection
from .folds import FOLDS, SHARPNESS
from .regressor import Regressor

# The GELU units of each network, Adam's learning rate, and the most rows of a batch.
_UNITS = 16
_RATE = 1e-2
_BATCH = 256
# The held-out loss is checked every so many steps. Training stops after so many checks in a row
# without a gain.
_STEPS_PER_CHECK = 10
_PATIENCE = 4


class Examples(NamedTuple):
    """The training data of the cross-validated noise networks, for ``N`` data points.

    Attributes
    ----------
    components, sizes : Tensor
        The inputs: ``D`` principal components of the user's network's features ``(N, D)``, and
        ``H`` log magnitudes of each target's output and gradient ``(N, K, H)``.
    labels : Tensor
        ``(N, K, L)``: the ``L`` numbers that the loss needs of each label, such as its residual.
    weight : Tensor
        ``(N, K)``.
    fold, held_out : Tensor
        ``(N,)``: each point's fold, and whether the user's network was not trained on it.
    """

    components: Tensor
    sizes: Tensor
    labels: Tensor
    weight: Tensor
    fold: Tensor
    held_out: Tensor

    def take(self, index: Tensor) -> "Examples":
        return Examples._make(part[index] for part in self)

    def some(self, among: Tensor, values: int) -> "Examples":
        """Return a subsample of about ``values`` labels, from the labelled rows in ``among``."""
        rows = (among & self.weight.any(1)).nonzero().squeeze(1)
        return self.take(subsample(rows, max(_BATCH // 2, values // self.weight.shape[1])))


def _by_target(weights: Tensor) -> Tensor:
    """Return each target's weights ``(..., K)``, from parameters ``(..., K + 1)``.

    All the targets share the last column. Their own columns are halved, so that they learn slower.
    """
    return weights[..., -1:] + 0.5 * weights[..., :-1]


def _padded(values: Tensor, length: int) -> Tensor:
    """Append zeros along the first axis, up to this ``length``."""
    return pad(values, (0, 0) * (values.ndim - 1) + (0, length - len(values)))


class FoldNetworks(NamedTuple):
    """Small noise networks, one per cross-validation fold, with ``P`` outputs for each target.

    The outputs are added to the first ``P`` of the constants ``bias``, which gives the parameters
    of a label's distribution. The code calls these input-dependent terms the *variation*.

    Attributes
    ----------
    hidden, hidden_bias, outer : Tensor
        The layer of GELU units, and the weights that read it.
    slopes, size_slopes : Tensor
        The first few outputs' linear terms: in the features' principal components, and in the
        logarithms of the sizes of the user's network's output and gradient.
    gain, offset : Tensor
        On the training rows of the user's network, all the outputs are multiplied by ``1 + gain``,
        and the first few get the ``offset``.
    bias : Tensor
        ``(Q, K)``: the constant part of each of the ``Q`` parameters, which the folds share.
    rates : Tensor
        A fixed factor on each output, which sets how fast that output learns.
    """

    hidden: Tensor
    hidden_bias: Tensor
    outer: Tensor
    slopes: Tensor
    size_slopes: Tensor
    gain: Tensor
    offset: Tensor
    bias: Tensor
    rates: Tensor

    def variation(self, rows: Examples) -> Tensor:
        """Return the ``P`` outputs of each fold's network on every row, ``(P, FOLDS, N, K)``.

        They are the input-dependent parts of the parameters of each label's distribution.
        """
        units = gelu(torch.einsum("nd,fdu->fnu", rows.components, self.hidden) + self.hidden_bias)
        linear = torch.einsum("nd,pfdk->pfnk", rows.components, _by_target(self.slopes))
        linear = linear + torch.einsum("pfh,nkh->pfnk", self.size_slopes, rows.sizes)
        result = torch.einsum("fnu,pfuk->pfnk", units, _by_target(self.outer)).contiguous()
        result = self.rates * (result + _padded(linear, len(result)))
        trained_on = (~rows.held_out).to(result).unsqueeze(1)
        return result + trained_on * (self.gain * result + _padded(self.offset, len(result)))

    def widened(self, bias: Tensor, rates: list[float], linear: int) -> "FoldNetworks":
        """Return networks with a new ``bias`` and one output for each of the ``rates``.

        ``rates`` are fixed factors on the outputs. Added outputs start at 0. The first ``linear``
        outputs have linear terms.
        """
        return self._replace(
            outer=_padded(self.outer, len(rates)),
            slopes=_padded(self.slopes, linear),
            size_slopes=_padded(self.size_slopes, linear),
            gain=_padded(self.gain, len(rates)),
            offset=_padded(self.offset, linear),
            bias=bias.to(self.bias, copy=True),
            rates=self.rates.new_tensor(rates).view(-1, 1, 1, 1),
        )

    def unseen(self, rows: Examples) -> Tensor:
        """Return each row's outputs from the fold's network that was trained without that row.

        They are ``(P, N, K)``, for ``P`` outputs for each target.
        """
        index = torch.arange(len(rows.fold), device=rows.fold.device)
        pieces = []
        for some in index.split(rows_per_chunk(self.outer[:, :, 0].numel() + FOLDS * _UNITS)):
            chunk = rows.take(some)
            pieces.append(self.variation(chunk)[:, chunk.fold, index[: len(some)]])
        return torch.cat(pieces, 1)

    def regressor(self, projection: Projection, shares: Tensor, factors: Tensor) -> Regressor:
        """Return a module that averages the folds' networks, and scales the ``P`` outputs.

        ``factors`` ``(P, K)`` are the scales, and ``projection`` maps features to the networks'
        inputs. The module gives ``G`` averages: each row of ``shares`` ``(G, FOLDS)`` holds the
        weights of one.
        """
        factors = factors.to(self.rates) * self.rates.view(-1, 1)
        first = factors[: len(self.slopes)]
        outer = torch.einsum("gf,pk,pfuk->kpgfu", shares, factors, _by_target(self.outer))
        slopes = torch.einsum("gf,pk,pfdk->kpgd", shares, first, _by_target(self.slopes))
        size_slopes = torch.einsum("gf,pk,pfh->kpgh", shares, first, self.size_slopes)
        return Regressor.of(
            projection,
            weight=torch.cat([self.hidden.mT.flatten(0, 1), slopes.flatten(0, 2)]),
            hidden_bias=self.hidden_bias.flatten(),
            outer=outer.flatten(3).flatten(0, 2),
            size_slopes=size_slopes.flatten(1, 2),
        )


def untrained(rows: Examples, bias: Tensor) -> FoldNetworks:
    """Return one initial noise network per fold, with an output of 0 for each row of ``bias``."""
    inputs = rows.components
    generator = torch.Generator().manual_seed(0)
    width = inputs.shape[1]
    outputs, targets = bias.shape

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(inputs)

    size = inputs.square().sum(1).mean().nan_to_num().clamp(min=0.1).rsqrt()
    return FoldNetworks(
        hidden=size * normal(FOLDS, width, _UNITS),
        hidden_bias=0.5 * normal(FOLDS, 1, _UNITS),
        outer=inputs.new_zeros(outputs, FOLDS, _UNITS, targets + 1),
        slopes=inputs.new_zeros(outputs, FOLDS, width, targets + 1),
        size_slopes=inputs.new_zeros(outputs, FOLDS, rows.sizes.shape[2]),
        gain=inputs.new_zeros(outputs, FOLDS, 1, 1),
        offset=inputs.new_zeros(outputs, FOLDS, 1, targets),
        bias=bias.to(inputs, copy=True),
        rates=inputs.new_ones(outputs, 1, 1, 1),
    )


@torch.no_grad()
def train(
    start: FoldNetworks,
    rows: Examples,
    loss: Callable[[Tensor, Tensor, Tensor], Tensor],
    most_checks: int = 40,
    penalty: Callable[[Tensor], Tensor] | None = None,
) -> FoldNetworks:
    """Train each fold's noise network by Adam, and average its weights over periodic checks.

    Each check's weights count by their out-of-fold likelihood on the held-out rows. Those rows make
    up at least 30% of each batch.

    ``loss`` maps labels, the networks' outputs and the constant bias that is added to those to each
    value's negative log-likelihood, and ``penalty`` gives the negative log prior density of the
    bias.
    """
    scored = rows.some(rows.held_out, 2**13)
    if not len(scored.fold):
        return start

    # `recent` is a moving average of the `weights`, and `averaged` averages that over the checks.
    weights, averaged, recent = (
        FoldNetworks._make(part.clone() for part in start) for _ in range(3)
    )
    free = [part.requires_grad_() for part in weights[:-1]]
    optimizer = torch.optim.Adam(free, _RATE, (0.9, 0.99), fused=True)

    generator = torch.Generator().manual_seed(0)
    folds = torch.arange(FOLDS, device=rows.fold.device).view(-1, 1, 1)
    sides = [(rows.weight.any(1) & (rows.held_out == side)).nonzero()[:, 0] for side in (1, 0)]
    size = min(_BATCH, max(_BATCH // 16, 8 * _BATCH // rows.weight.shape[1]))
    n_held_out = round(size * max(0.3, len(sides[0]) / sum(map(len, sides))))
    per_value = 1 / rows.weight.sum()

    def drawn(index: Tensor, count: int) -> Tensor:
        return index[torch.randint(max(1, len(index)), (count,), generator=generator, device="cpu")]

    def descend() -> None:
        batch = rows.take(
            torch.cat([drawn(sides[0], n_held_out), drawn(sides[1], size - n_held_out)])
        )
        counts = batch.weight * (batch.fold.unsqueeze(1) != folds)
        with torch.enable_grad():
            losses = loss(batch.labels, weights.variation(batch), weights.bias[:, None, None])
            total = (counts * losses).sum() / counts.sum().clamp(min=1e-30)
            if penalty is not None:
                total = total + per_value * penalty(weights.bias)
            total.backward()
        torch.nn.utils.clip_grad_norm_(free, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    best = math.inf
    stalls = 0
    log_total = -math.inf
    for check in range(most_checks + 1):
        for step in range(max(0, check - 1) * _STEPS_PER_CHECK, check * _STEPS_PER_CHECK):
            descend()
            torch._foreach_lerp_(list(recent), list(weights), max(0.1, 1 / (step + 1)))
        losses = loss(scored.labels, recent.unseen(scored), recent.bias[:, None])
        losses = scored.weight * losses
        score = float(losses.sum(dtype=torch.float64))
        log_total = np.logaddexp(log_total, -SHARPNESS * score)
        torch._foreach_lerp_(list(averaged), list(recent), math.exp(-SHARPNESS * score - log_total))
        stalls = 0 if score < best - 1 else stalls + 1  # Less than a nat is no gain.
        best = min(best, score)
        if stalls == _PATIENCE:
            break
    return averaged
