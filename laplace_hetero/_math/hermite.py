"""Functions of a standard normal score, expanded in Hermite polynomials."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .noise import GAUSSIAN


def hermite_weights(nodes: Tensor, orders: int) -> Tensor:
    """Return the map ``(H, G)`` from values on an even grid to their coefficients from order 1."""
    polynomials = [
        torch.special.hermite_polynomial_he(nodes, order) / math.factorial(order) ** 0.5
        for order in range(1, orders + 1)
    ]
    return torch.stack(polynomials) * GAUSSIAN.log_prob(nodes).softmax(0)


def hermite(from_normal: Callable[[Tensor], Tensor], variance: Tensor) -> Tensor:
    """Return the coefficients ``(H, ...)`` of a map from normal scores to draws.

    If two normal scores have the correlation ``r``, the draws have the covariance
    ``sum(a[k] * b[k] * r ** (k + 1))``. The last one holds the rest of the ``variance``.
    """
    nodes = torch.linspace(-7, 7, 201, dtype=variance.dtype, device=variance.device)
    draws = from_normal(nodes.view(-1, *[1] * variance.ndim))
    first = torch.tensordot(hermite_weights(nodes, 16), draws - draws[100], 1)
    rest = variance - first.square().sum(0)
    return torch.cat([first, rest.maximum(1e-12 * variance).sqrt()[None]])
