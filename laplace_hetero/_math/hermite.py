"""Hermite expansions of quantile functions, and the covariance of a Gaussian copula's draws.

``H`` counts the orders of an expansion.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .layout import Layout
from .noise import GAUSSIAN


def hermite_weights(nodes: Tensor, orders: int) -> Tensor:
    """Return quadrature weights for the Hermite coefficients of orders 1 to ``orders``.

    They are ``(orders, len(nodes))``. Their product with a function's values at the evenly spaced
    ``nodes`` gives its coefficients in the polynomials that are orthonormal under a standard
    normal.
    """
    polynomials = [
        torch.special.hermite_polynomial_he(nodes, order) / math.factorial(order) ** 0.5
        for order in range(1, orders + 1)
    ]
    return torch.stack(polynomials) * GAUSSIAN.log_prob(nodes).softmax(0)


def hermite(from_normal: Callable[[Tensor], Tensor], variance: Tensor) -> Tensor:
    """Return the Hermite coefficients ``(orders, ...)`` of a map from standard normals to draws.

    If two standard normals have the correlation ``r``, draws with the coefficients ``a`` and ``b``
    have the covariance ``sum(a[k] * b[k] * r ** (k + 1))``. The last coefficient takes up the part
    of the draws' ``variance`` that the truncated series misses.
    """
    nodes = torch.linspace(-7, 7, 201, dtype=variance.dtype, device=variance.device)
    draws = from_normal(nodes.view(-1, *[1] * variance.ndim))
    first = torch.tensordot(hermite_weights(nodes, 16), draws - draws[100], 1)
    rest = variance - first.square().sum(0)
    return torch.cat([first, rest.maximum(1e-12 * variance).sqrt()[None]])


def copula_covariance(coefficients: Tensor, correlation: Tensor, layout: Layout) -> Tensor:
    """Return the targets' covariance ``(..., K, K)`` under a Gaussian copula.

    ``correlation`` ``(K, K)`` is that of the copula's standard normals. ``coefficients``
    ``(orders, ...)`` are the Hermite coefficients of the map from each normal to its target, in the
    ``layout`` of the model's output. The series is summed by Horner's rule.
    """
    covariance = coefficients.new_zeros(())
    for term in map(layout.inward, coefficients.flip(0)):
        covariance = covariance + term.unsqueeze(-1) * term.unsqueeze(-2)
        covariance = correlation.to(term) * covariance
    return covariance
