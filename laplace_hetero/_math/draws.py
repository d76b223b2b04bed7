"""Drawing labels: normal scores that move together, which each value's own law turns into draws."""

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
    """Draws from a prediction, whose ``law``, ``mean`` and ``std`` have the model's layout."""

    law: Any
    mean: Tensor
    std: Tensor
    family: NoiseFamily
    layout: Layout
    coupling: Coupling

    def independent_rows(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws ``(S, ...)`` in which only a row's own values move together."""
        if all(part is None for part in self.coupling):
            return self.law.sample(count, generator)
        std = self.layout.inward(self.std).detach()
        return self._from_scores(
            self.coupling.normal((count, *std.shape), std, generator), generator
        )

    def sharing(self, error: MeanError, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws ``(S, ...)`` whose rows share the ``error`` of the mean."""
        coupling = self.coupling
        std = self.layout.inward(self.std).detach()
        tiny = tiny_of(std)
        # This floor on a variance keeps gradients finite, and gives way to very small units.
        largest = std.reshape(-1, std.shape[-1]).amax(0)
        least = (1e-8 * largest.square()).clamp(torch.finfo(std.dtype).tiny, tiny)
        spanned = error.spanned_variance
        shared = spanned if error.local is None else spanned + error.local
        # Two draws have the covariance of their scores times the slopes of their laws.
        whole = self.layout.inward(self._slope()).square().maximum(shared) + least

        def weighted(variance: Tensor, scores: Tensor) -> Tensor:
            # A prediction that was expanded has more axes in front.
            scores = scores.view(count, *[1] * (std.ndim + 1 - scores.ndim), *scores.shape[1:])
            return (variance / whole + tiny).sqrt() * scores

        scores = weighted(whole - shared, coupling.normal((count, *std.shape), std, generator))
        if error.local is not None:
            scores = scores + weighted(error.local, error.local_scores(count, generator))
        # The coupling was fitted to the whole error, so it holds the known errors' total already.
        if coupling.axes and error.columns is not None:
            known = (error.columns * (std * whole.rsqrt()).unsqueeze(-1)).detach().movedim(-1, 0)
            left = coupling.total_variance(std) - coupling.total(known).square().sum(0)
            own = std * (1 - spanned / whole).detach().clamp(min=0).sqrt()
            scores = coupling.with_total(scores, std, left / coupling.total_variance(own))
        # For the same reason, the targets' correlation is given to every part.
        is_fitted = coupling.correlation is not None or coupling.factors is not None
        draws = error.spanned(count, generator, is_fitted) * (spanned + least).rsqrt()
        scores = scores + weighted(spanned, coupling.across_targets(draws))
        return self._from_scores(scores, generator)

    def _slope(self) -> Tensor:
        """Return the covariance of each value with its own normal score."""
        if not isinstance(self.law, ClippedMixture):
            return self.std * self.family.mean_scale
        nodes = torch.linspace(-4.5, 4.5, 19, dtype=self.std.dtype, device=self.std.device)
        values = self.law.from_normal(nodes.view(-1, *[1] * self.std.ndim))
        return torch.tensordot(hermite_weights(nodes, 1)[0], values - self.mean, 1)

    def _from_scores(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        law = self.law
        coupling = self.coupling
        layout = self.layout
        if isinstance(law, ClippedMixture) or (isinstance(law, Mixture) and not law.is_single):
            draws = law.from_normal(layout.outward(z))
        else:  # Coupled values have one factor, so that they are far out together.
            axes = coupling.axes + 1 if any(part is not None for part in coupling) else 0
            row = z.new_empty(*z.shape[: z.ndim - axes], *[1] * axes).double()
            t = layout.outward(z * self.family.sample_scale(row, generator).to(z.dtype))
            draws = self.mean + self.std * t if isinstance(law, Mixture) else law.at_finite(t)
        if coupling.damping is None:
            return draws
        errors = coupling.damped(layout.inward(draws - self.mean), layout.inward(self.std))
        damped = self.mean + layout.outward(errors)
        return damped if isinstance(law, Mixture) else law.moved(draws, damped)
