"""The ensemble's eight wide networks, which are trained as one batch under the pinball loss.

Beside the features they get a piecewise-linear encoding of each numeric feature in up to 16 pieces
(``ramps.py``), and they have a learned multiplier, or gate, for each input. AdamW minimizes the
pinball loss of ten quantiles. Their weights are averaged over the steps, and all the networks stop
together, at the best held-out loss.

Their Laplace posteriors cover the last layer, which misses that a slope may change where the data
end. So a feature that lies ``d`` standard deviations outside its training range adds ``r d^3 / 3``
to their epistemic variance. That is the variance under a slope that takes a random walk, and ``r``
is the share of the first layer's squared, gated weights that read this feature or its encoding. The
encoded features saturate beyond their range, so ``d`` is at most 4.
"""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from .._calibration.pooling import MemberPrediction, pooled_alike
from .._host.base import HeteroLaplace
from .._math.student_t import StudentT
from .._network.batches import progress
from .._structures.kron import KronPosterior
from .members import TrainedKind, linear_posterior
from .modes import estimator_settings
from .network import TableNetwork, bounded_precision
from .ramps import Ramps, ramps_of
from .rows import Rows
from .targets import LEVELS, pinball

# Each of the first `FOLDS` folds is held out from `_PER_FOLD` networks, which have two hidden
# layers of `_WIDTH` units.
FOLDS = 4
_PER_FOLD = 2
_WIDTH = 96
_COUNT = FOLDS * _PER_FOLD
# A network predicts the quantiles `median + scale * (_NOISE + tanh(skew) * _STRETCH)`: those of a
# Student-t, with one side stretched.
_NOISE = StudentT(6.0).icdf(LEVELS).float()
_STRETCH = 0.9 * ((1 + _NOISE.square()).sqrt() - 1)
# AdamW's learning rates and weight decay. The gates learn fast and do not decay, so that they pick
# the inputs while the weights stay small.
_RATE = 3e-3
_GATE_RATE = 3.6e-2
_DECAY = 0.2
# The least rate of the exponential moving average of the weights.
_AVERAGING = 0.02
# The most optimizer steps between two looks at the held-out loss.
_STEPS_PER_ROUND = 64
# The most rows that a network's held-out loss and its posterior are computed on, to bound the cost.
_ROWS_FOR_STOPPING = 1500
_ROWS_FOR_POSTERIOR = 6000


class Stack(NamedTuple):
    """The weights of ``M`` networks, stacked on the first axis of each tensor.

    ``gate`` ``(M, 1, D)`` multiplies the inputs. The three layers have weights
    ``(M, inputs, outputs)`` and biases ``(M, 1, outputs)``.
    """

    gate: Tensor
    first: Tensor
    first_bias: Tensor
    second: Tensor
    second_bias: Tensor
    last: Tensor
    last_bias: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stack":
        """Return the stack with a function applied to each of its tensors."""
        return Stack._make(map(function, self))

    def features(self, x: Tensor) -> Tensor:
        """Map inputs ``(N, D)`` or ``(M, N, D)`` to the ``M`` networks' last hidden activations.

        The result is ``(M, N, width)``.
        """
        if x.ndim == 2 and len(x) > _WIDTH:  # Then it is cheaper to gate the weights.
            x = x.expand(len(self.gate), -1, -1)
            first = self.gate.mT * self.first
        else:
            x = x * self.gate
            first = self.first
        hidden = gelu(torch.baddbmm(self.first_bias, x, first))
        return gelu(torch.baddbmm(self.second_bias, hidden, self.second))

    def outputs(self, features: Tensor) -> tuple[Tensor, ...]:
        """Apply the ``M`` networks' last layers to their hidden activations ``features``.

        Return the predicted median, the noise's log-precision, and the noise's skew before a tanh
        bounds it, each ``(M, N, K)``.
        """
        return torch.baddbmm(self.last_bias, features, self.last).chunk(3, -1)

    def losses(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pinball loss and the log-precision of each network, row and target."""
        outputs = self.outputs(self.features(x))
        median, log_precision, skew = (output.unsqueeze(-1) for output in outputs)
        shape = torch.addcmul(_NOISE, skew.tanh(), _STRETCH)
        error = y.unsqueeze(-1) - torch.addcmul(median, (-0.5 * log_precision).exp(), shape)
        return pinball(error).mean(-1), log_precision.detach().squeeze(-1)


def _initial(inputs: int, targets: int, generator: torch.Generator) -> Stack:
    """Return the wide networks' initial float32 weights, drawn as torch usually draws them.

    The gates, which are learned multipliers on the inputs, start at 1.
    """

    def uniform(rows: int, columns: int, fan_in: float) -> Tensor:
        values = torch.empty(_COUNT, rows, columns, dtype=torch.float32)
        return values.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    sizes = (inputs, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 3 * targets)
    layers = []
    for fan_in, fan_out in sizes:
        layers.append(uniform(fan_in, fan_out, fan_in))  # The weight.
        layers.append(uniform(1, fan_out, fan_in))  # The bias.
    return Stack._make([torch.ones(_COUNT, 1, inputs, dtype=torch.float32), *layers])


def _batches(count: int, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield the row indices of full batches without end, shuffled anew in each epoch."""
    while True:
        order = torch.randperm(count, generator=generator)
        yield from order[: count - count % size].split(size)


def _train(rows: Rows, ramps: Ramps, rounds: int, generator: torch.Generator, show: bool) -> Stack:
    """Train the wide networks together, and return the moving average of their weights over steps.

    The average is taken as it was in the round of least held-out loss. All networks see the same
    batches, in which the rows of a network's own held-out fold have no weight.
    """
    count = len(rows.x)
    y = rows.y.float()
    weight = rows.weight.float()
    fold_size = rows.span(0).stop
    folds = torch.arange(_COUNT).view(-1, 1) // _PER_FOLD
    held = folds * fold_size + torch.arange(min(fold_size, _ROWS_FOR_STOPPING))
    held_x = ramps(rows.x[held.flatten()]).unflatten(0, held.shape)

    stack = _initial(held_x.shape[-1], y.shape[1], generator)
    average = best = stack.map(Tensor.clone)
    groups: list[dict[str, object]] = [
        {"params": [stack.gate.requires_grad_()], "lr": _GATE_RATE, "weight_decay": 0.0},
        {"params": [part.requires_grad_() for part in stack[1:]]},
    ]
    optimizer = torch.optim.AdamW(groups, _RATE, (0.9, 0.98), weight_decay=_DECAY, fused=True)
    size = min(max(96, count // 256), 512, count)
    batches = _batches(count, size, generator)
    steps = min(_STEPS_PER_ROUND, max(16, 2 * count // size))

    least = math.inf
    stalls = 0
    for number in progress(range(rounds), show, "Wide networks (at most)"):
        for step in range(number * steps, (number + 1) * steps):
            index = next(batches)
            counts = weight[index] * (index // fold_size != folds).unsqueeze(-1)
            with torch.enable_grad():
                losses, log_precision = stack.losses(ramps(rows.x[index]), y[index])
                # Rows of low noise count for more, halfway to what a likelihood would do.
                relative = log_precision - log_precision.mean(1, keepdim=True)
                emphasis = (relative / 4).clamp(-1, 1).exp()
                (counts * emphasis / size * losses).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_lerp_(list(average), list(stack), max(_AVERAGING, 4 / (step + 4)))

        loss = float((weight[held] * average.losses(held_x, y[held])[0]).sum())
        stalls += 1
        if loss < 0.999 * least:
            stalls = 0
        if loss < least:
            least = loss
            best = average.map(Tensor.clone)
        if stalls >= 4 + number // 5:
            break
    return best


def _roots(la: HeteroLaplace) -> Tensor:
    """Return a square root ``(K, I, I)`` of each target's last-layer posterior covariance.

    A target has ``I`` weights: one for each unit of the last hidden layer, and then its bias.
    """
    posterior = la.fitted_model.posterior
    targets = la.fitted_model.fit.n_targets
    if isinstance(posterior, KronPosterior):
        # A target's block of a Kronecker product is diagonal in the inputs' eigenbasis.
        parts = [
            right * (left.square() @ variance).sqrt().unsqueeze(1)
            for left, right, variance in posterior.bases
        ]
        return torch.stack([torch.block_diag(*blocks) for blocks in zip(*parts)])
    if targets == 1:
        identity = torch.eye(_WIDTH + 1, dtype=torch.float64)
        return torch.linalg.qr(posterior.whiten(identity).T, mode="r").R.T.unsqueeze(0)
    std = posterior.whiten(torch.ones(targets * (_WIDTH + 1), dtype=torch.float64))  # Diagonal.
    return torch.cat([std[:-targets].view(targets, -1), std[-targets:, None]], 1).diag_embed()


class Wide:
    """The ensemble's ``M`` wide networks: their weights, and a Laplace object for each last layer.

    Attributes
    ----------
    roots : Tensor
        ``(M, K, I, I)``: for each network and target, a square root of the posterior covariance of
        its ``I`` last-layer weights.
    relevance : Tensor
        Each numeric feature's share of the first layer's squared weights, counting the learned
        input multipliers and the columns of its piecewise-linear encoding.
    """

    def __init__(self, ramps: Ramps, stack: Stack, members: list[HeteroLaplace]) -> None:
        self.ramps = ramps
        self.stack = stack.map(Tensor.double)
        self.members = members
        self.weights = self.stack.gate.new_full((_COUNT,), 1 / _COUNT)
        with estimator_settings():  # A stored estimator is opened under the caller's.
            self.roots = torch.stack(list(map(_roots, members)))
        strengths = (self.stack.gate.mT * self.stack.first).square().sum((0, 2))
        self.relevance = ramps.by_number(strengths / strengths.sum())

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the networks' weights in float32, in which they were trained."""
        return {"ramps": self.ramps, "stack": self.stack.map(Tensor.float), "members": self.members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Wide.__init__(self, **state)

    def inputs(self, x: Tensor, member: int) -> Tensor:
        """Return the last hidden activations ``(N, width)`` of the network number ``member``."""
        return self.stack.map(itemgetter([member])).features(self.ramps(x))[0]

    def kernel(self, x: Tensor) -> Tensor:
        """Return the first network's neural tangent kernel ``(N, N)``, as a proxy for all."""
        first = self.stack.map(itemgetter(0))
        x = self.ramps(x) * first.gate
        targets = first.last.shape[1] // 3
        network = TableNetwork(x.shape[1], (_WIDTH, _WIDTH), targets, torch.Generator())
        weights = first.first, first.second, first.last
        biases = first.first_bias, first.second_bias, first.last_bias
        for layer, weight, bias in zip([*network.hidden, network.mean], weights, biases):
            layer.weight.data.copy_(weight.T[: len(layer.weight)])
            layer.bias.data.copy_(bias[0, : len(layer.weight)])
        return network.kernel(x)

    def __call__(self, x: Tensor, some: slice = slice(None)) -> MemberPrediction:
        """Return the stacked predictions of the networks in the slice ``some``."""
        stack = self.stack.map(itemgetter(some))
        features = stack.features(self.ramps(x))
        median, log_precision, skew = stack.outputs(features)
        inputs = pad(features, (0, 1), value=1.0)
        laplace = [(inputs @ root).square().sum(-1) for root in self.roots[some].unbind(1)]
        log_noise = -bounded_precision(log_precision).log()

        # Beyond its training range, each number's slope takes a random walk.
        drift = self.ramps.beyond(x).pow(3) @ self.relevance / 3
        epistemic = torch.stack(laplace, -1) + drift.unsqueeze(1)
        return MemberPrediction(median, log_noise, skew, epistemic, torch.zeros_like(median))


def train_wide(rows: Rows, n_numbers: int, rounds: int, seed: int, show: bool) -> TrainedKind:
    """Train the ensemble's wide networks, and fit a last-layer Laplace posterior for each.

    Each of four folds is held out from two networks. The result has their predictions of it too.
    """
    ramps = ramps_of(rows.x[:, :n_numbers])
    stack = _train(rows, ramps, rounds, torch.Generator().manual_seed(seed), show)

    if rows.y.shape[1] == 1:
        structure = "full"
    elif (rows.weight != rows.weight[:, :1]).any():
        structure = "diag"  # Kronecker factors would pool targets that have different gaps.
    else:
        structure = "kron"

    members = []
    pairs = [slice(fold * _PER_FOLD, (fold + 1) * _PER_FOLD) for fold in range(FOLDS)]
    for fold, pair in enumerate(pairs):
        seen = rows.without(fold)
        networks = stack.map(itemgetter(pair))
        some = seen.take(slice(_ROWS_FOR_POSTERIOR))
        some = some._replace(weight=some.weight * (len(seen.x) / len(some.x)))
        for x, slopes, bias in zip(
            networks.features(ramps(some.x)), networks.last, networks.last_bias
        ):
            mean, noise, _ = zip(slopes.chunk(3, 1), bias[0].chunk(3))
            members.append(linear_posterior(mean, noise, some._replace(x=x), structure))

    wide = Wide(ramps, stack, members)
    halves = rows.y.new_full((_PER_FOLD,), 1 / _PER_FOLD)
    held_out = [
        pooled_alike(wide(rows.x[rows.span(fold)].double(), pair), halves)
        for fold, pair in enumerate(pairs)
    ]
    return TrainedKind(wide, held_out)
