"""The distribution of the labels around a trained network's output."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._math.clipped import ClippedMixture
from .._math.layout import Layout
from .._math.mixture_shape import span_of_quantiles
from .._math.noise import GAUSSIAN
from .._math.split import Components, Points, Split, distribution, split
from .._math.warp import Clip
from .._serving.quantiles import Quantiles
from .distillation import DistilledMixture
from .exact import ChanceModel
from .mixture import MixtureModel


def _centred(components: Components) -> Components:
    """Move the errors to a mean of 0. By that much the network is known to be off."""
    offset = (components.weights * components.locs).sum(0)
    return components._replace(locs=components.locs - offset, mean_errors=offset)


def _joined(
    components: Components, rest: Tensor, locs: Tensor, chances: Tensor, noise: Tensor
) -> Components:
    """Return the components, which have the probability ``rest``, beside some narrow ones."""
    zeros, chances = torch.zeros_like(locs), chances.clamp(min=1e-30)  # Their logarithm is finite.
    mean_errors = components.mean_errors + torch.zeros_like(components.locs)
    return Components(
        weights=torch.cat([rest * components.weights, chances]) / (rest + chances.sum(0)),
        locs=torch.cat([components.locs, locs]),
        noise=torch.cat([components.noise, noise + zeros]),
        shares=torch.cat([components.shares, zeros]),
        posterior=components.posterior,
        mean_errors=torch.cat([mean_errors, zeros]),
    )


class NoiseModel(nn.Module):
    """A mixture of the errors, beside point masses if some labels are exact.

    Attributes
    ----------
    values : Tensor
        ``(A, K)``: where the point masses lie, after a first one at the network's own output.
    bounds : Tensor or None
        ``(2, K)``.
    least : Tensor
        ``(K,)``: the squared rounding error of a typical label.
    noise_share : Tensor
        ``(K,)``: how much of the spread that the posterior leaves is noise. The rest is epistemic.
    keeps_mean : bool
        Whether the distribution is moved until its mean is the network's.
    """

    df = math.inf
    values: Tensor
    bounds: Tensor | None
    least: Tensor
    noise_share: Tensor

    def __init__(
        self,
        mixture: MixtureModel,
        chances: ChanceModel | None,
        values: Tensor,
        bounds: Tensor | None,
        least: Tensor,
        noise_share: Tensor,
        keeps_mean: bool,
    ) -> None:
        super().__init__()
        self.mixture = mixture
        self.chances = chances
        self.keeps_mean = keeps_mean
        buffers = {"values": values, "bounds": bounds, "least": least, "noise_share": noise_share}
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.to(mixture.center))

    @property
    def description(self) -> str:
        return "a mixture" if self.chances is None else "a mixture with exact values"

    @property
    def is_direct(self) -> bool:
        """Whether the two variances follow from a distilled mixture's moments alone."""
        is_plain = self.keeps_mean and self.chances is None
        return is_plain and isinstance(self.mixture, DistilledMixture)

    def state(self) -> dict[str, Any]:
        """Return tensors and plain values, for ``from_state``."""
        return {
            "mixture": self.mixture.state(),
            "is_distilled": isinstance(self.mixture, DistilledMixture),
            "chances": None if self.chances is None else self.chances.state(),
            "values": self.values,
            "bounds": self.bounds,
            "least": self.least,
            "noise_share": self.noise_share,
            "keeps_mean": self.keeps_mean,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        kind = DistilledMixture if state["is_distilled"] else MixtureModel
        mixture = kind(**state["mixture"])
        chances = None if state["chances"] is None else ChanceModel(**state["chances"])
        rest = (state[key] for key in ("values", "bounds", "least", "noise_share", "keeps_mean"))
        return cls(mixture, chances, *rest)

    def with_share(self, share: Tensor) -> Self:
        """Return the model with this ``noise_share``. Beyond 1, the mixture is widened instead."""
        state = self.state()
        bias = state["mixture"]["bias"].clone()
        bias[0] += share.clamp(min=1).log().to(bias) / 2
        state["mixture"]["bias"] = bias
        return self.from_state(state | {"noise_share": share.clamp(max=1)})

    def read(self, covariates: Tensor) -> Tensor:
        """Map a readout ``(..., F)`` to the parameters ``(..., K, P)`` that the methods take."""
        variation = self.mixture(covariates)
        if self.chances is None:
            return variation
        return torch.cat([variation, self.chances(covariates)], -1)

    def average_log_variance(self, summaries: Tensor) -> Tensor:
        """Return one number for each row, from the mean of its covariates, which comes first."""
        return self.mixture.log_variance(summaries[:, : len(self.mixture.center)]).mean(1)

    def rounding(self, mean: Tensor) -> Tensor:
        """Return the variance of a prediction that is certain."""
        return self.least + (4 * torch.finfo(mean.dtype).eps * mean).square()

    def _errors(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor
    ) -> tuple[Components, Points | None]:
        """Return the components of the labels less ``mean``, and the point masses."""
        if self.chances is None:
            components = self.mixture.components(parameters, posterior)
            return _centred(components) if self.keeps_mean else components, None
        count = 2 * (1 + len(self.values))
        variation, outcomes = parameters.split([parameters.shape[-1] - count, count], -1)
        components = self.mixture.components(variation, posterior)
        chances, variances = outcomes.movedim(-1, 0).chunk(2)
        values = self.values.view(len(self.values), *[1] * (mean.ndim - 1), len(self.least))
        rest = (1 - chances.sum(0)).clamp(min=1e-30)
        rounding = self.rounding(mean)
        exact: Points | None = Points(values, chances[1:], variances[1:])
        if self.keeps_mean:  # A mass that is moved off its value becomes a narrow component.
            components = _centred(_joined(components, rest, values - mean, chances[1:], rounding))
            rest = rest + chances[1:].sum(0)
        on_output = torch.zeros_like(mean)[None]
        components = _joined(components, rest, on_output, chances[:1], rounding)
        return components, None if self.keeps_mean or not len(values) else exact

    def _split_of_errors(self, mean: Tensor, parameters: Tensor, posterior: Tensor) -> Split:
        mixture = self.mixture
        if self.is_direct:
            assert isinstance(mixture, DistilledMixture)
            std, offset = mixture.std_and_mean(parameters)
            spread = std * std + mixture.rounding
            slope = torch.ones_like(std)
            return Split(mean, spread, posterior + offset * offset, slope, offset)
        components, exact = self._errors(mean, parameters, posterior)
        clip = None if self.bounds is None else Clip(self.bounds[0] - mean, self.bounds[1] - mean)
        exact = None if exact is None else exact._replace(values=exact.values - mean)
        return split(components, exact, clip)

    def split(self, mean: Tensor, parameters: Tensor, posterior: Tensor) -> Split:
        """Return the moments, for a network's mean that has the variance ``posterior``."""
        found = self._split_of_errors(mean, parameters, posterior)
        if not self.keeps_mean:
            mean = self.clipped(mean + found.mean)
        found = found.with_remainder((1 - self.noise_share) * found.aleatoric)
        return found._replace(mean=mean, aleatoric=found.aleatoric.maximum(self.least))

    def around_network(self, parameters: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return parameters without the point masses, and which labels lie off those.

        The masses stay where they are when the network's mean moves, so they say nothing of it.
        """
        if self.chances is None or self.keeps_mean:
            return parameters, torch.ones_like(y, dtype=torch.bool)
        count = 2 * (1 + len(self.values))
        chances = parameters[..., -count : -count // 2][..., 1:]
        on_value = (y.to(self.values).unsqueeze(-1) == self.values.T) & (chances > 0)
        return pad(parameters[..., :-count], (0, count)), ~on_value.any(-1)

    def clipped(self, values: Tensor) -> Tensor:
        return values if self.bounds is None else values.clamp(*self.bounds)

    def parts(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor
    ) -> tuple[Components, Points | None]:
        """Return the labels' components and point masses, before the clipping."""
        components, exact = self._errors(mean, parameters, posterior)
        return components._replace(locs=mean + components.locs), exact

    def law(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor, layout: Layout
    ) -> ClippedMixture:
        """Return the distribution in a model's own layout, for arguments in the package's."""
        ends = mean.new_tensor([[-math.inf], [math.inf]]) if self.bounds is None else self.bounds
        law = distribution(*self.parts(mean, parameters, posterior), Clip(*ends))
        return law.rearranged(layout.outward)

    def quantiles(self, levels: Tensor, dtype: torch.dtype) -> nn.Module:
        score = float(GAUSSIAN.icdf(levels).abs().max())
        # A point mass, or the narrow component that stands for one, has no width.
        span = span_of_quantiles(self.mixture.bias, score) if self.chances is None else math.inf
        return Quantiles(levels, dtype, span)
