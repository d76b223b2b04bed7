"""The predictive of a natural head whose linear outputs ``(f1, f2)`` are jointly Gaussian.

The head predicts the precision ``tau = link(f2)`` and the mean ``f1 / tau``. Given ``f2``, the
target is Gaussian, so everything is a one-dimensional integral over ``f2``. It is taken by the
trapezoid rule, which converges exponentially for these integrands and, unlike Gauss-Hermite, can be
refined cheaply where narrow components would leave gaps in the density. Under Student-t noise each
component is the Student-t with the same mean and variance.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .builders import from_components
from .heads import Link
from .memory import require
from .mixture import Mixture
from .noise import GAUSSIAN, NoiseFamily
from .predictive import HeteroscedasticPredictive

# The most quadrature nodes for one element, which bounds the memory of the mixture.
_MAX_NODES = 2049


class GaussianOutputs(NamedTuple):
    """The Gaussian over a natural head's linear outputs ``(f1, f2)``, and the head's ``link``.

    The head predicts the precision ``tau = link(f2)`` and the mean ``f1 / tau``. ``m1`` and ``m2``
    are the means, ``v1`` and ``v2`` the variances, and ``c`` is the covariance, each ``(..., K)``.
    """

    m1: Tensor
    m2: Tensor
    v1: Tensor
    v2: Tensor
    c: Tensor
    link: Link

    def predictive(self, family: NoiseFamily = GAUSSIAN) -> HeteroscedasticPredictive:
        """Return the targets' distribution ``(..., K)``, with the head's outputs integrated out."""
        if self.link == Link("exp", 0.0):
            moments = self._lognormal_moments()
        else:
            moments = self._integrated_moments()
        return from_components(moments, self._components, family)

    def linearized_variance(self) -> Tensor:
        """Return the variance of the predicted mean by the delta method.

        The mean is ``f1 / link(f2)``, for the head's jointly Gaussian linear outputs ``(f1, f2)``.
        """
        precision = self.link.precision(self.m2)
        ratio = self.m1 / precision * self.link.slope(self.m2)
        return (self.v1 - 2 * ratio * self.c + ratio.square() * self.v2).clamp(min=0) / precision**2

    def _lognormal_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the aleatoric and the epistemic variance in closed form.

        This needs the exponential link, under which the noise precision is log-normal.
        """
        m1, m2, v1, v2, c, _ = self
        aleatoric = torch.exp(0.5 * v2 - m2)
        shifted = m1 - c
        spread = (shifted.square() * v2.expm1()) + (v1 - c * (2 * shifted - c)) * v2.exp()
        return shifted * aleatoric, aleatoric, aleatoric.square() * spread.clamp(min=0)

    def _integrated_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the aleatoric and the epistemic variance by quadrature over ``f2``.

        ``f2`` is the head's Gaussian linear output that sets the noise precision.
        """
        # 1 / tau^2 grows at most as exp(-2 f2), which moves the mass out by two std of f2.
        std = min(float(self.v2.detach().max().sqrt().nan_to_num()), 50.0)
        nodes, weights = self._grid(reach=7.5 + min(2 * std, 30), step=0.7 / max(1, std))
        means, noise, remaining = self._conditional_moments(nodes)
        mean = means @ weights
        epistemic = ((means - mean.unsqueeze(-1)).square() + remaining) @ weights
        dtype = self.m1.dtype
        return mean.to(dtype), (noise @ weights).to(dtype), epistemic.to(dtype)

    def _components(self, family: NoiseFamily = GAUSSIAN) -> Mixture:
        """Return the predictive density as a mixture with one component per quadrature node."""
        # Neighbouring components must overlap: find how fast they move, in their own widths.
        means, noise, remaining = self._conditional_moments(self._grid(reach=5, step=0.5)[0])
        scales = (noise + remaining).sqrt().detach()
        drift = means.detach().diff().abs() / torch.minimum(scales[..., 1:], scales[..., :-1])
        drift = drift * math.sqrt(family.fisher[0])  # Heavier tails come with a sharper peak.
        speed = 2 * float(torch.maximum(drift, scales.log().diff().abs()).nan_to_num().max())
        step = 0.5 / max(1.5, speed)
        if 14 / step > 2 * _MAX_NODES:
            raise ValueError(
                'At some inputs the posterior is too wide to integrate the "exact" density. Use '
                'method="linearized", or raise `prior_precision`.'
            )

        nodes, weights = self._grid(reach=7, step=step)
        means, noise, remaining = self._conditional_moments(nodes)
        dtype = self.m1.dtype
        return Mixture(
            weights.to(dtype), means.to(dtype), (noise + remaining).sqrt().to(dtype), family
        )

    def _grid(self, reach: float, step: float) -> tuple[Tensor, Tensor]:
        """Return float64 nodes on ``[-reach, reach]``, and their standard normal weights."""
        count = min(2 * math.ceil(min(reach / step, _MAX_NODES)) + 1, _MAX_NODES)
        device = self.m1.device
        require(64 * count * self.m1.numel(), device, 'The "exact" quadrature', "Pass fewer rows.")
        nodes = torch.linspace(-reach, reach, count, dtype=torch.float64, device=device)
        return nodes, torch.softmax(-0.5 * nodes.square(), 0)

    def _conditional_moments(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the noise variance and the mean's variance at each quadrature node.

        They are conditional on ``f2``, the head's output that sets the noise precision, lying
        ``nodes`` standard deviations from its mean. Each is ``(..., K, len(nodes))``.
        """
        m1, m2, v1, v2, c = (part.double().unsqueeze(-1) for part in self[:5])
        std = v2.clamp(min=torch.finfo(v2.dtype).tiny).sqrt()
        noise = 1 / self.link.precision(m2 + std * nodes)
        slope = c / std
        remaining = (v1 - slope.square()).clamp(min=0)
        return (m1 + slope * nodes) * noise, noise, remaining * noise.square()
