"""Root finding and quadrature for many univariate distributions at once, in float64.

Neither is differentiated. Both work on the axis ``asinh(x)``, which is linear near 0 and
logarithmic far from it, so a distribution should have its bulk near 0, at a scale of about 1.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

NODES_PER_PANEL = 10

_EPS = torch.finfo(torch.float64).eps
_MAX_STEPS = 200

Elementwise = Callable[[Tensor], Tensor]


def find_quantile(
    cdf: Elementwise, density: Elementwise, level: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """Return the ``x`` between the finite ``low`` and ``high`` with ``cdf(x) = level <= 1/2``.

    Newton's method on ``log cdf``, with a bisection wherever a step leaves the bracket or is not
    half as long as the one before the last. For an upper level, reflect the distribution.
    """
    x = _halfway(low, high)
    last = before_last = high - low
    for _ in range(_MAX_STEPS):
        mass = cdf(x)
        excess = (mass / level).log()
        low = torch.where(excess < 0, x, low)
        high = torch.where(excess < 0, high, x)
        step = excess * mass / density(x)
        resolution = 2 * _EPS * x.abs()
        settled = (excess.abs() < 64 * _EPS) | (step.abs() <= resolution)
        active = ~settled & (high - low > resolution)
        if not active.any():
            break

        newton = x - step
        trusted = (low < newton) & (newton < high) & (2 * step.abs() < before_last)
        moved = torch.where(active, torch.where(trusted, newton, _halfway(low, high)), x)
        before_last = last
        last = (moved - x).abs()
        x = moved
    return x


def _halfway(low: Tensor, high: Tensor) -> Tensor:
    """Return the midpoint of an interval on the ``asinh`` axis.

    If rounding puts that outside the interval, return the plain midpoint.
    """
    middle = (0.5 * (low.asinh() + high.asinh())).sinh()
    return torch.where((low < middle) & (middle < high), middle, 0.5 * (low + high))


def quadrature_rule(
    cdf: Elementwise,
    density: Elementwise,
    low: Tensor,
    high: Tensor,
    tolerance: float,
    max_panels: int,
) -> tuple[Tensor, Tensor]:
    """Return nodes and weights, each ``(panels, NODES_PER_PANEL, N)``, for ``N`` distributions.

    Gauss-Legendre panels from ``low`` to ``high``, each ``(N,)``, are halved until the rule's
    integral of the density is within ``tolerance`` of the CDF's on each, so that no narrow peak can
    hide between the nodes. ``max_panels`` ends this if rounding keeps the two from agreeing.
    """
    points, weights = (
        low.new_tensor(part).unsqueeze(-1)
        for part in np.polynomial.legendre.leggauss(NODES_PER_PANEL)
    )

    def rule(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        radius = 0.5 * (right - left).unsqueeze(-2)
        axis = left.unsqueeze(-2) + radius * (1 + points)
        return axis.sinh(), radius * weights * axis.cosh()

    def panel(left: Tensor, right: Tensor) -> Tensor:
        nodes, widths = rule(left, right)
        error = (density(nodes) * widths).sum(-2) - (cdf(right.sinh()) - cdf(left.sinh()))
        return torch.stack([left, right, error.abs().nan_to_num()]).unsqueeze(1)

    start = low.asinh()
    stop = high.asinh()
    edges = [start.lerp(stop, index / 8) for index in range(9)]
    panels = torch.cat(list(map(panel, edges[:-1], edges[1:])), 1)
    while panels.shape[1] < max_panels and (panels[2] > tolerance).any():
        worst = panels[2].argmax(0).expand(3, 1, -1)
        left, right, _ = panels.gather(1, worst).squeeze(1)
        middle = 0.5 * (left + right)
        panels = torch.cat([panels.scatter(1, worst, panel(left, middle)), panel(middle, right)], 1)
    return rule(panels[0], panels[1])
