"""Elementwise mixtures of one noise family: density, quantiles, draws, entropy and CRPS."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import rows_per_chunk
from .noise import GAUSSIAN, NoiseFamily
from .univariate import NODES_PER_PANEL, find_quantile, quadrature_rule


class Mixture(NamedTuple):
    """A batch ``(...)`` of mixtures, each with ``M`` components of one noise ``family``.

    The components have probabilities ``weights`` ``(M,)``, and means ``locs`` and standard
    deviations ``scales``, each ``(..., M)``. For the density, the CDF and the quantiles, the
    weights may be ``(..., M)`` too. Methods take values that broadcast with the batch.
    """

    weights: Tensor
    locs: Tensor
    scales: Tensor
    family: NoiseFamily = GAUSSIAN

    @property
    def is_single(self) -> bool:
        """Whether there is one component."""
        return self.weights.shape[-1] == 1

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density at ``value``."""
        each = self.family.log_prob(self._standardize(value)) - self.scales.log()
        return torch.logsumexp(each + self.weights.log(), -1)

    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability at or below ``value``."""
        return self._mass_below(value).clamp(max=1)

    def icdf(self, level: Tensor) -> Tensor:
        """Return the quantile at the probability ``level``; infinite at 0 and 1."""
        upper = level > 0.5
        extreme = (level == 0) | (level == 1)
        sign = 1 - 2 * upper.to(level.dtype)
        tail = torch.where(extreme, 0.25, torch.where(upper, 1 - level, level))
        # A CDF near 1 has lost the digits of its tail, so upper quantiles are reflected.
        quantile = self.reflected(sign)._lower_quantile(tail)
        return sign * torch.where(extreme, -math.inf, quantile)

    def interval(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantiles with the probability ``tail``, at most 1/2, below and above."""
        # `1 - tail` would round a small tail away.
        lower = self._lower_quantile(tail)
        upper = -self._replace(locs=-self.locs)._lower_quantile(tail)
        return lower, upper

    def reflected(self, sign: Tensor) -> "Mixture":
        """Return the distribution of ``sign * X``, where each ``sign`` is 1 or -1."""
        locs, scales = torch.broadcast_tensors(sign.unsqueeze(-1) * self.locs, self.scales)
        return self._replace(locs=locs, scales=scales)

    def expand(self, shape: torch.Size) -> "Mixture":
        """Return a view with the elements broadcast to ``shape``."""
        locs = self.locs.expand(*shape, -1)
        scales = self.scales.expand(*shape, -1)
        return self._replace(locs=locs, scales=scales)

    def from_normal(self, scores: Tensor) -> Tensor:
        """Return the quantiles at the levels ``Phi(scores)``, for scores ``(S, ...)``."""
        if self.is_single and self.family == GAUSSIAN:
            return self.locs.squeeze(-1) + self.scales.squeeze(-1) * scores
        results = []
        for chunk in scores.split(rows_per_chunk(self.locs.numel())):
            sign = 1 - 2 * (chunk > 0).to(self.locs.dtype)  # The nearer tail keeps its digits.
            results.append(sign * self.reflected(sign).icdf(GAUSSIAN.cdf(sign * chunk.double())))
        return torch.cat(results).to(self.locs.dtype)

    def sample(
        self, count: int, generator: torch.Generator | None, together: bool = False
    ) -> Tensor:
        """Return draws ``(count, ...)``, reparameterized where autograd records.

        The elements are independent, unless ``together`` makes a draw use one component for all.
        """
        like = self.locs.new_empty(*self.locs.shape[:-1], count)
        shape = (count,) if together else like.shape
        uniform = like.new_empty(shape).uniform_(generator=generator)
        chosen = torch.bucketize(uniform, self.weights.detach().cumsum(0)[:-1], right=True)
        chosen = chosen.expand(like.shape)
        noise = self.family.sample(like, generator)
        draws = self.locs.gather(-1, chosen) + self.scales.gather(-1, chosen) * noise
        draws = draws.movedim(-1, 0)
        if self.is_single or together or not self.needs_gradient:
            return draws

        # The choice of a component has no gradient, so use implicit reparameterization.
        return self._in_float64()._as_quantile(draws.detach().double(), 0.0).to(draws.dtype)

    @property
    def needs_gradient(self) -> bool:
        """Whether autograd records what is computed from the components."""
        parts = self.weights, self.locs, self.scales
        return torch.is_grad_enabled() and any(part.requires_grad for part in parts)

    def entropy(self) -> Tensor:
        """Return the differential entropy, ``(...)``; by quadrature for several components."""
        if self.is_single:
            return self.family.entropy + self.scales.squeeze(-1).log()
        integral, unit = self._integrate(Mixture._entropy_integrand)
        return (integral + unit.log()).to(self.locs.dtype)

    def crps(self, value: Tensor) -> Tensor:
        """Return the continuous ranked probability score, ``E|X - value| - E|X - X'| / 2``."""
        distances = self.scales * self.family.mean_distance(self._standardize(value))
        return (distances * self.weights).sum(-1) - 0.5 * self._mean_difference()

    def _mean_difference(self) -> Tensor:
        """Return the mean distance ``E|X - X'|`` between two independent draws, ``(...)``."""
        if self.is_single:
            return self.family.mean_difference * self.scales.squeeze(-1)
        if self.family != GAUSSIAN:
            integral, unit = self._integrate(Mixture._difference_integrand)
            return (unit * integral).to(self.locs.dtype)
        # The difference of two Gaussian components is Gaussian.
        total = torch.zeros_like(self.locs[..., 0])
        step = rows_per_chunk(self.locs.numel())
        for weights, locs, scales in zip(*(part.split(step, -1) for part in self[:3])):
            gaps = locs.unsqueeze(-1) - self.locs.unsqueeze(-2)
            spreads = torch.hypot(scales.unsqueeze(-1), self.scales.unsqueeze(-2))
            distances = spreads * GAUSSIAN.mean_distance(gaps / spreads)
            total = total + ((distances * self.weights).sum(-1) * weights).sum(-1)
        return total

    def _standardize(self, value: Tensor) -> Tensor:
        return (value.unsqueeze(-1) - self.locs) / self.scales

    def _mass_below(self, value: Tensor) -> Tensor:
        return (self.family.cdf(self._standardize(value)) * self.weights).sum(-1)

    def _density(self, value: Tensor) -> Tensor:
        each = self.family.log_prob(self._standardize(value)).exp()
        return (each * self.weights / self.scales).sum(-1)

    def _component_quantiles(self, level: Tensor) -> Tensor:
        """Return each component's quantile at ``level``, ``(..., M)``."""
        return self.locs + self.scales * self.family.icdf(level).unsqueeze(-1)

    def _in_float64(self) -> "Mixture":
        weights, locs, scales = (part.double() for part in self[:3])
        return Mixture(weights / weights.sum(-1, keepdim=True), locs, scales, self.family)

    def _detached(self) -> "Mixture":
        return Mixture(self.weights.detach(), self.locs.detach(), self.scales.detach(), self.family)

    def _standardized(self) -> tuple["Mixture", Tensor, Tensor]:
        """Return the mixture of ``(X - center) / unit``, the ``center`` and the ``unit``.

        Both weight the components by their peak density, so that the bulk has a width of about 1.
        """
        heights = (self.weights / self.scales).detach()
        unit = heights.sum(-1, keepdim=True).reciprocal()
        center = (unit * heights * self.locs.detach()).sum(-1, keepdim=True)
        standard = self._replace(locs=(self.locs - center) / unit, scales=self.scales / unit)
        return standard, center.squeeze(-1), unit.squeeze(-1)

    def _lower_quantile(self, level: Tensor) -> Tensor:
        """Return the quantile at a ``level`` in ``(0, 1/2]``."""
        if self.is_single:
            return self._component_quantiles(level).squeeze(-1)
        standard, center, unit = self._in_float64()._standardized()
        fixed = standard._detached()
        target = level.detach().double()
        # The components' quantiles bracket the mixture's.
        low, high = fixed._component_quantiles(target).aminmax(dim=-1)
        root = find_quantile(fixed._mass_below, fixed._density, target, low, high)
        if self.needs_gradient or level.requires_grad:
            root = standard._as_quantile(root, level.double() - target)
        return (center + unit * root).to(self.locs.dtype)

    def _as_quantile(self, root: Tensor, level_change: Tensor | float) -> Tensor:
        """Attach a quantile's derivatives to ``root``, a solution of ``cdf(root) = level``.

        They are the derivatives of that implicit function. ``level_change`` has the value 0, and
        carries the level's gradient. Each Newton step here leaves the value as it is, and makes the
        derivatives of one more order right.
        """
        density = self._detached()._density(root).clamp(min=torch.finfo(root.dtype).tiny)
        for _ in range(2):
            mass = self._mass_below(root)
            root = root - (mass - mass.detach() - level_change) / density
        return root

    def _entropy_integrand(self, nodes: Tensor) -> Tensor:
        log_density = self.log_prob(nodes)
        return -log_density * log_density.exp()

    def _difference_integrand(self, nodes: Tensor) -> Tensor:
        """Return ``2 F (1 - F)`` for the CDF ``F``, whose integral is ``E|X - X'|``.

        ``F`` is taken from the nearer tail, which keeps its digits.
        """
        tail = self.reflected(-torch.ones_like(nodes).copysign(nodes))._mass_below(-nodes.abs())
        return 2 * tail * (1 - tail)

    def _integrate(self, integrand: Callable[["Mixture", Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Integrate ``integrand(mixture, x)`` over ``x`` by adaptive quadrature.

        The mixture is standardized first. Returns the integral and the standardization's unit, each
        ``(...)``.
        """
        standard, _, unit = self._in_float64()._standardized()
        count = len(self.weights)
        tolerance = 1e-10 if self.locs.dtype == torch.float64 else 1e-5
        # The heaviest tails hold a share of the CRPS that is about the root of their mass.
        reach = -self.family.icdf(unit.new_tensor(tolerance**2))
        step = rows_per_chunk(NODES_PER_PANEL * count)
        max_panels = min(64 * count, 2048)

        totals = []
        for locs, scales in zip(*(part.reshape(-1, count).split(step) for part in standard[1:3])):
            chunk = standard._replace(locs=locs, scales=scales)
            fixed = chunk._detached()
            low = (fixed.locs - reach * fixed.scales).amin(-1)
            high = (fixed.locs + reach * fixed.scales).amax(-1)
            rule = quadrature_rule(
                fixed._mass_below, fixed._density, low, high, tolerance, max_panels
            )
            panels = [(integrand(chunk, nodes) * widths).sum(0) for nodes, widths in zip(*rule)]
            totals.append(torch.stack(panels).sum(0))
        return torch.cat(totals).reshape(unit.shape), unit
