"""Distillation of the noise model's five networks into a small one, for quick predictions.

The five, one for each cross-validation fold, predict the parameters of a Gaussian mixture of the
errors. The small network keeps 8, 16, 32 or 64 of their 80 GELU units, chosen by forward selection,
and is fitted by ridge regression on those units and on linear terms. It gives the whole mixture's
log standard deviation and mean in place of the log scale and the shift, so the aleatoric and
epistemic variances need none of the mixture's components.

The smallest network is taken whose Kullback-Leibler divergence from the five (by an upper bound) is
under 0.01 nats for each target, in root mean square over up to 2,048 of the data points. If there
is none, or there are more than 16 targets, the five networks stay.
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
# The most positions that are fitted. As many synthetic points near them are added.
_ROWS = 2048
# With more targets, a linear term for each parameter would cost more than the units that it saves.
_MOST_TARGETS = 16


class DistilledMixture(MixtureModel):
    """A model of the errors' Gaussian mixture, whose first two parameters set its std and mean.

    Those two describe the whole mixture, so its moments need none of its components.
    ``mixture_shape.py`` calls this the form *by moments*.
    """

    def std_and_mean(self, variation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixture's std and mean ``(..., K)``, without the labels' rounding noise.

        ``variation`` is the input-dependent part of the mixture's parameters.
        """
        return shape.std_and_mean(variation.movedim(-1, 0), self.bias_like(variation))

    def components(self, variation: Tensor, posterior: Tensor) -> Components:
        bias = self.bias_like(variation)
        by_parameter = variation.movedim(-1, 0)
        return shape.components_by_moments(by_parameter, bias, posterior, self.rounding.to(bias))


def _with_neighbours(rows: Tensor) -> Tensor:
    """Return the rows, followed by random points near them on the lines through pairs of rows.

    The added points keep the regression accurate around the data. Every call picks the same pairs
    and steps.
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
    """Return the indices of ``count`` columns of ``units`` ``(N, U)``, by greedy forward selection.

    Each column explains the most of what the earlier ones left of the ``values`` ``(N, Q)``.
    """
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


def _divergence(model: MixtureModel, other: MixtureModel, rows: Tensor) -> Tensor:
    """Return an upper bound ``(N, K)`` on the Kullback-Leibler divergence of two models' mixtures.

    The bound is the divergence of the weights, plus the weighted average of the divergences between
    corresponding components.
    """
    no_error = rows.new_zeros(len(rows), model.bias.shape[1])
    first = model.components(model(rows), no_error)
    second = other.components(other(rows), no_error)
    ratio = first.noise / second.noise
    each = (ratio - 1 - ratio.log() + (first.locs - second.locs).square() / second.noise) / 2
    return (first.weights * each + first.weights.xlogy(first.weights / second.weights)).sum(0)


def distilled(model: MixtureModel, covariates: Tensor) -> MixtureModel:
    """Return the smallest distillation of ``model`` that is accurate, or else ``model`` itself.

    ``model`` maps features to a Gaussian mixture of the errors. A distillation keeps only some of
    its hidden units. It is accurate if its mixtures at the ``covariates`` are within ``_MOST_LOSS``
    nats of the original's, in Kullback-Leibler divergence.
    """
    targets, n_linear, _ = model.size_slopes.shape
    if targets > _MOST_TARGETS:
        return model

    pieces = subsample(covariates, _ROWS).split(rows_per_chunk(covariates.shape[1]))
    reduced = zip(*map(model.reduced, pieces))
    inputs, sizes = (_with_neighbours(torch.cat(parts)) for parts in reduced)
    hidden, direct = model.weight.double().split([len(model.hidden_bias), targets * n_linear])
    linear = inputs.double() @ hidden.T
    units = gelu(linear + model.hidden_bias)
    linear = pad(linear, (0, 1), value=1.0)

    # The linear terms and the slopes in the sizes stay as they are. The rest is fitted anew.
    variation = model.of_reduced(inputs, sizes).double()
    change = shape.change_to_moments(variation.movedim(-1, 0), model.bias_like(variation))
    wanted = units @ model.outer.double().T + change.movedim(0, -1).flatten(1)
    n_nonlinear = variation.shape[-1] - n_linear
    direct = pad(direct.unflatten(0, (targets, n_linear)), (0, 0, 0, n_nonlinear)).flatten(0, 1)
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
            "size_slopes": pad(model.size_slopes, (0, 0, 0, n_nonlinear)),
            "bias": model.bias + pad(constant, (0, 0, 0, len(model.bias) - len(constant))),
        }
        if model.basis is not None:
            weights["weight"] = weights["weight"] @ model.basis.T.double()
        weights = {name: value.to(model.weight) for name, value in weights.items()}
        smaller = DistilledMixture(**model.state() | weights | {"basis": None})
        losses = torch.cat([_divergence(model, smaller, rows) for rows in pieces])
        if losses.square().mean(0).sqrt().max() < _MOST_LOSS:
            return smaller
    return model
