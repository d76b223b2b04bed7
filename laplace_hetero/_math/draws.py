"""Sampling labels: correlated standard normals, mapped through each value's quantile function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .clipped import ClippedMixture
from .coupling import Coupling
from .hermite import hermite_weights
from .layout import Layout
from .mean_error import MeanError, tiny_of
from .mixture import Mixture
from .noise import NoiseFamily


class Sampler(NamedTuple):
    """Draws labels from the parts of a ``HeteroscedasticPredictive``.

    ``marginal`` is the elementwise distribution. It has the ``layout`` of the model's output, as do
    ``mean``, ``std`` and the draws. ``coupling`` is the copula within a row.
    """

    marginal: Any
    mean: Tensor
    std: Tensor
    family: NoiseFamily
    layout: Layout
    coupling: Coupling

    def independent_rows(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws ``(S, ...)`` that are correlated within a row, but not between rows."""
        if all(part is None for part in self.coupling):
            return self.marginal.sample(count, generator)
        std = self.layout.inward(self.std).detach()
        scores = self.coupling.normal((count, *std.shape), std, generator)
        return self._from_scores(scores, generator)

    def joint_rows(self, error: MeanError, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws ``(S, ...)`` whose rows are correlated through the ``error`` of the mean.

        Each value is its quantile function at a standard normal variable. That variable is the sum
        of fresh noise and standardized draws of the mean's epistemic error, each weighted by the
        square root of its share of the variance. The shares are relative to the squared slope of
        the quantile function, so that two rows' draws have the covariance of their means. Each
        value keeps its marginal distribution, unless the copula damps some frequencies over the
        row's pixels or time steps.
        """
        coupling = self.coupling
        std = self.layout.inward(self.std).detach()
        tiny = tiny_of(std)
        # This floor on a variance keeps gradients finite, and gives way to very small units.
        largest = std.reshape(-1, std.shape[-1]).amax(0)
        floor = (1e-8 * largest.square()).clamp(torch.finfo(std.dtype).tiny, tiny)
        spanned = error.spanned_variance
        shared = spanned if error.local is None else spanned + error.local
        # To first order, two draws have their scores' covariance times their two `_slope`s.
        total = self.layout.inward(self._slope()).square().maximum(shared) + floor

        def weighted(variance: Tensor, scores: Tensor) -> Tensor:
            # A prediction that was expanded has more axes in front.
            scores = scores.view(count, *[1] * (std.ndim + 1 - scores.ndim), *scores.shape[1:])
            return (variance / total + tiny).sqrt() * scores

        scores = weighted(total - shared, coupling.normal((count, *std.shape), std, generator))
        if error.local is not None:
            scores = scores + weighted(error.local, error.local_scores(count, generator))

        # The copula was fitted to the whole error, so its total already includes the known errors.
        if coupling.axes and error.columns is not None:
            known_errors = (
                (error.columns * (std * total.rsqrt()).unsqueeze(-1)).detach().movedim(-1, 0)
            )
            remaining = coupling.total_variance(std) - coupling.total(known_errors).square().sum(0)
            unspanned_std = std * (1 - spanned / total).detach().clamp(min=0).sqrt()
            scores = coupling.with_scaled_total(
                scores, std, remaining / coupling.total_variance(unspanned_std)
            )

        # For the same reason, the targets' correlation is given to every part.
        is_fitted = coupling.correlation is not None or coupling.factors is not None
        draws = error.spanned(count, generator, is_fitted) * (spanned + floor).rsqrt()
        scores = scores + weighted(spanned, coupling.across_targets(draws))
        return self._from_scores(scores, generator)

    def _slope(self) -> Tensor:
        """Return each value's covariance with the standard normal variable that it is drawn from.

        That is the mean slope of the map between the two, and its first Hermite coefficient.
        """
        if not isinstance(self.marginal, ClippedMixture):
            return self.std * self.family.mean_scale
        nodes = torch.linspace(-4.5, 4.5, 19, dtype=self.std.dtype, device=self.std.device)
        values = self.marginal.from_normal(nodes.view(-1, *[1] * self.std.ndim))
        return torch.tensordot(hermite_weights(nodes, 1)[0], values - self.mean, 1)

    def _from_scores(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        """Turn standard normal ``z`` ``(S, ..., K)`` into labels shaped like the model's output."""
        marginal = self.marginal
        coupling = self.coupling
        layout = self.layout
        is_mixture = isinstance(marginal, Mixture) and not marginal.is_single
        if isinstance(marginal, ClippedMixture) or is_mixture:
            draws = marginal.from_normal(layout.outward(z))
        else:
            # Correlated values share one random scale, as in a multivariate Student-t.
            is_coupled = any(part is not None for part in coupling)
            axes = coupling.axes + 1 if is_coupled else 0
            row = z.new_empty(*z.shape[: z.ndim - axes], *[1] * axes).double()
            t = layout.outward(z * self.family.sample_scale(row, generator).to(z.dtype))
            if isinstance(marginal, Mixture):
                draws = self.mean + self.std * t
            else:  # A distribution of an earlier format.
                draws = marginal.at_finite(t)

        if coupling.damping is None:
            return draws
        errors = coupling.damped(layout.inward(draws - self.mean), layout.inward(self.std))
        damped = self.mean + layout.outward(errors)
        if isinstance(marginal, Mixture):
            return damped
        return marginal.moved(draws, damped)
