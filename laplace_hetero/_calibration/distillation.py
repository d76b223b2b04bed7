"""Distilling the fold networks into one small network, which gives the mixture's moments directly.

It keeps a few of their units, and linear terms stand in for the others. The two variances then
need neither all the units nor the mixture's components, which makes them quick.
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from .._math import mixture_shape as shape
from .._math.memory import rows_per_chunk
from .._math.split import Components
from .._math.subsample import subsample
from .mixture import MixtureModel

# The numbers of units that are tried, and the most nats that a value may lose, in root mean square.
_UNITS = (8, 16, 32, 64)
_MOST_LOSS = 0.01
# This ridge keeps the weights from growing large and cancelling only on the rows at hand.
_RIDGE = 1e-4
_ROWS = 2048
# With more targets, a linear term for each parameter would cost more than the units that it saves.
_MOST_TARGETS = 16


class DistilledMixture(MixtureModel):
    """A mixture whose parameters are given by moments, as ``mixture_shape.py`` describes."""

    def std_and_mean(self, variation: Tensor) -> tuple[Tensor, Tensor]:
        return shape.std_and_mean(variation.movedim(-1, 0), self.bias_like(variation))

    def components(self, variation: Tensor, posterior: Tensor) -> Components:
        bias = self.bias_like(variation)
        own = variation.movedim(-1, 0)
        return shape.components_by_moments(own, bias, posterior, self.rounding.to(bias))


def _with_neighbours(rows: Tensor) -> Tensor:
    """Return the rows, and random points on the lines between them and beyond their ends.

    Every call picks the same points.
    """
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(len(rows), (2, _ROWS), generator=generator, device="cpu")
    steps = 0.3 * torch.randn(_ROWS, generator=generator, device="cpu")
    start, end = rows[pairs.to(rows.device)]
    steps = steps.to(rows).view(-1, *[1] * (rows.ndim - 1))
    return torch.cat([rows, start.lerp(end, steps)])


def _regression(features: Tensor, values: Tensor) -> Tensor:
    """Return the ridge coefficients of ``values`` ``(N, Q)`` on ``features`` ``(N, D)``."""
    gram = features.T @ features / len(features)
    gram.diagonal().add_(_RIDGE)
    return torch.linalg.solve(gram, features.T @ values / len(features))


def _forward_selection(units: Tensor, values: Tensor, count: int) -> list[int]:
    """Return units in the order in which each explains the most of what is left of the values."""
    gram = units.T @ units / len(units)
    products = units.T @ values / len(units)
    chosen: list[int] = []
    for _ in range(count):
        gains = products.square().sum(1) / (gram.diagonal() + _RIDGE)
        gains[chosen] = -1
        best = int(gains.argmax())
        slopes = gram[best] / (gram[best, best] + _RIDGE)
        products = products - slopes.outer(products[best])
        gram = gram - slopes.outer(gram[best])
        chosen.append(best)
    return chosen


def _loss(model: MixtureModel, other: MixtureModel, rows: Tensor) -> Tensor:
    """Return a bound ``(N, K)`` on the Kullback-Leibler divergence of two models' mixtures.

    It is that of their weights, plus the average of those of their components.
    """
    no_error = rows.new_zeros(len(rows), model.bias.shape[1])
    first, second = (own.components(own(rows), no_error) for own in (model, other))
    ratio = first.noise / second.noise
    each = (ratio - 1 - ratio.log() + (first.locs - second.locs).square() / second.noise) / 2
    return (first.weights * each + first.weights.xlogy(first.weights / second.weights)).sum(0)


def distilled(model: MixtureModel, covariates: Tensor) -> MixtureModel:
    """Return the smallest model that loses next to nothing on these rows; else ``model`` itself."""
    targets, first, _ = model.size_slopes.shape
    if targets > _MOST_TARGETS:
        return model
    pieces = subsample(covariates, _ROWS).split(rows_per_chunk(covariates.shape[1]))
    inputs, sizes = (_with_neighbours(torch.cat(own)) for own in zip(*map(model.reduced, pieces)))
    hidden, direct = model.weight.double().split([len(model.hidden_bias), targets * first])
    linear = inputs.double() @ hidden.T
    units = gelu(linear + model.hidden_bias)
    linear = pad(linear, (0, 1), value=1.0)

    # The linear terms and the slopes in the sizes stay as they are. The rest is fitted anew.
    variation = model.of_reduced(inputs, sizes).double()
    change = shape.change_to_moments(variation.movedim(-1, 0), model.bias_like(variation))
    wanted = units @ model.outer.double().T + change.movedim(0, -1).flatten(1)
    more = variation.shape[-1] - first
    direct = pad(direct.unflatten(0, (targets, first)), (0, 0, 0, more)).flatten(0, 1)
    order = _forward_selection(units - linear @ _regression(linear, units), wanted, max(_UNITS))

    for count in _UNITS:
        chosen = order[:count]
        fitted = _regression(torch.cat([units[:, chosen], linear], 1), wanted).T
        outer, slopes, constant = fitted.split([count, len(hidden), 1], 1)
        constant = constant.view(targets, -1).T
        weights = {
            "weight": torch.cat([hidden[chosen], direct + slopes @ hidden]),
            "hidden_bias": model.hidden_bias[chosen],
            "outer": outer,
            "size_slopes": pad(model.size_slopes, (0, 0, 0, more)),
            "bias": model.bias + pad(constant, (0, 0, 0, len(model.bias) - len(constant))),
        }
        if model.basis is not None:
            weights["weight"] = weights["weight"] @ model.basis.T.double()
        weights = {name: value.to(model.weight) for name, value in weights.items()}
        smaller = DistilledMixture(**model.state() | weights | {"basis": None})
        losses = torch.cat([_loss(model, smaller, rows) for rows in pieces])
        if losses.square().mean(0).sqrt().max() < _MOST_LOSS:
            return smaller
    return model
