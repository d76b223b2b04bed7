"""The distribution of the labels around a trained network's output.

It is the fitted Gaussian mixture, beside the probabilities of any *exact values*: values that many
labels equal, such as 0 or the network's own output.

By default the predictive mean must be the network's output. So the whole distribution is moved
until it has that mean, and the square of the move is added to each component's variance, as
epistemic. An exact value then becomes a narrow Gaussian, whose standard deviation is the size of
the move.

With ``bounds`` or ``refit_mean`` nothing is moved. An exact value such as 0 is then a point mass,
and the mean is that of the distribution. With bounds the mixture is clipped, and each component's
clipped variance is split into aleatoric and epistemic in the ratio that it had before.
"""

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
from .._math.split import Components, PointMasses, Split, distribution, split
from .._math.warp import Clip
from .._serving.quantiles import Quantiles
from .distillation import DistilledMixture
from .exact import ExactValueModel
from .mixture import MixtureModel


def _centred(components: Components) -> Components:
    """Shift a Gaussian mixture of errors to a mean of 0, and record the offset that it had.

    The offset estimates the bias of the network's mean, and its square counts as epistemic.
    """
    offset = (components.weights * components.locs).sum(0)
    return components._replace(locs=components.locs - offset, mean_errors=offset)


def _with_narrow_components(
    components: Components, rest: Tensor, locs: Tensor, chances: Tensor, noise: Tensor
) -> Components:
    """Return the mixture with narrow components added at ``locs``, of the variance ``noise``.

    The added components have the probabilities ``chances``, and the others share ``rest``.
    """
    zeros = torch.zeros_like(locs)
    chances = chances.clamp(min=1e-30)  # This keeps their logarithm finite.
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
    """A Gaussian mixture of a network's errors, beside point masses on values that labels repeat.

    Attributes
    ----------
    values : Tensor
        ``(A, K)``: the ``A`` fixed values, such as 0, that have a point mass. One more mass, which
        comes first, lies at the network's own output.
    bounds : Tensor or None
        ``(2, K)``: the lower and upper end of each target's support.
    least : Tensor
        ``(K,)``: the least noise variance: the squared floating-point error of a typical label.
    noise_share : Tensor
        ``(K,)``: the share of the mixture's own spread that is noise. The rest is epistemic.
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
        chances: ExactValueModel | None,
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
            if value is not None:
                value = value.to(mixture.center)
            self.register_buffer(name, value)

    @property
    def description(self) -> str:
        return "a mixture" if self.chances is None else "a mixture with exact values"

    @property
    def is_direct(self) -> bool:
        """Whether the aleatoric and epistemic variances need none of the mixture's components.

        That takes a distilled mixture, which predicts its own mean and standard deviation, no point
        masses, and a predictive mean that is the network's.
        """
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
        chances = None
        if state["chances"] is not None:
            chances = ExactValueModel(**state["chances"])
        rest = (state[key] for key in ("values", "bounds", "least", "noise_share", "keeps_mean"))
        return cls(mixture, chances, *rest)

    def with_share(self, share: Tensor) -> Self:
        """Return a copy in which this share of the mixture's variance is aleatoric.

        A share above 1 widens the mixture instead.
        """
        state = self.state()
        bias = state["mixture"]["bias"].clone()
        bias[0] += share.clamp(min=1).log().to(bias) / 2
        state["mixture"]["bias"] = bias
        return self.from_state(state | {"noise_share": share.clamp(max=1)})

    def read(self, covariates: Tensor) -> Tensor:
        """Map the network's features to the ``parameters`` that the other methods take.

        For each target, the last axis holds the input-dependent part of the Gaussian mixture's
        parameters, and then the probabilities of any point masses and the variances of those
        probabilities.
        """
        variation = self.mixture(covariates)
        if self.chances is None:
            return variation
        return torch.cat([variation, self.chances(covariates)], -1)

    def average_log_variance(self, summaries: Tensor) -> Tensor:
        """Return each row's log noise variance ``(B,)``, roughly, averaged over the targets.

        It is evaluated at the row's features, averaged over any pixels or time steps. That average
        is in the first columns of ``summaries``.
        """
        return self.mixture.log_variance(summaries[:, : len(self.mixture.center)]).mean(1)

    def rounding(self, mean: Tensor) -> Tensor:
        """Return the variance of a certain prediction, which is only floating-point error."""
        return self.least + (4 * torch.finfo(mean.dtype).eps * mean).square()

    def _errors(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor
    ) -> tuple[Components, PointMasses | None]:
        """Return the Gaussian components of ``label - mean``, and any point masses.

        The masses' locations are labels, not errors. ``posterior`` is the variance of ``mean``.
        """
        if self.chances is None:
            components = self.mixture.components(parameters, posterior)
            if self.keeps_mean:
                components = _centred(components)
            return components, None

        count = 2 * (1 + len(self.values))
        variation, outcomes = parameters.split([parameters.shape[-1] - count, count], -1)
        components = self.mixture.components(variation, posterior)
        chances, variances = outcomes.movedim(-1, 0).chunk(2)
        values = self.values.view(len(self.values), *[1] * (mean.ndim - 1), len(self.least))
        rest = (1 - chances.sum(0)).clamp(min=1e-30)
        rounding = self.rounding(mean)
        exact = PointMasses(values, chances[1:], variances[1:])

        if self.keeps_mean:  # A mass that is moved off its value becomes a narrow component.
            components = _centred(
                _with_narrow_components(components, rest, values - mean, chances[1:], rounding)
            )
            rest = rest + chances[1:].sum(0)
        on_output = torch.zeros_like(mean)[None]
        components = _with_narrow_components(components, rest, on_output, chances[:1], rounding)
        if self.keeps_mean or not len(values):
            return components, None
        return components, exact

    def _split_of_errors(self, mean: Tensor, parameters: Tensor, posterior: Tensor) -> Split:
        """Return the moments of ``label - mean``, with all the mixture's spread counted as noise.

        If the predictive mean is to be the network's own (``keeps_mean``), the result's ``mean``
        has no meaning, and ``split`` replaces it.
        """
        mixture = self.mixture
        if self.is_direct:
            assert isinstance(mixture, DistilledMixture)
            std, offset = mixture.std_and_mean(parameters)
            spread = std * std + mixture.rounding
            slope = torch.ones_like(std)
            return Split(mean, spread, posterior + offset * offset, slope, offset)

        components, exact = self._errors(mean, parameters, posterior)
        clip = None
        if self.bounds is not None:
            clip = Clip(self.bounds[0] - mean, self.bounds[1] - mean)
        if exact is not None:
            exact = exact._replace(values=exact.values - mean)
        return split(components, exact, clip)

    def split(self, mean: Tensor, parameters: Tensor, posterior: Tensor) -> Split:
        """Return the predictive mean and the aleatoric and epistemic variances, each ``(..., K)``.

        ``mean`` is the network's, ``posterior`` is its variance, and ``parameters`` are what
        ``read`` predicts from the network's features.
        """
        moments = self._split_of_errors(mean, parameters, posterior)
        if not self.keeps_mean:
            mean = self.clipped(mean + moments.mean)
        moments = moments.with_remainder((1 - self.noise_share) * moments.aleatoric)
        return moments._replace(mean=mean, aleatoric=moments.aleatoric.maximum(self.least))

    def around_network(self, parameters: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``parameters`` with no probability on point masses, and a mask of labels off them.

        This serves to condition the posterior on new labels ``y``. A mass stays where it is when
        the network's mean moves, so a label on it says nothing of that mean.
        """
        if self.chances is None or self.keeps_mean:
            return parameters, torch.ones_like(y, dtype=torch.bool)
        count = 2 * (1 + len(self.values))
        chances = parameters[..., -count : -count // 2][..., 1:]
        on_value = (y.to(self.values).unsqueeze(-1) == self.values.T) & (chances > 0)
        return pad(parameters[..., :-count], (0, count)), ~on_value.any(-1)

    def clipped(self, values: Tensor) -> Tensor:
        """Return the values clamped to the targets' support, if it is bounded."""
        return values if self.bounds is None else values.clamp(*self.bounds)

    def parts(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor
    ) -> tuple[Components, PointMasses | None]:
        """Return the labels' Gaussian components and point masses, not yet clipped to bounds."""
        components, exact = self._errors(mean, parameters, posterior)
        return components._replace(locs=mean + components.locs), exact

    def distribution_of(
        self, mean: Tensor, parameters: Tensor, posterior: Tensor, layout: Layout
    ) -> ClippedMixture:
        """Return the labels' distribution, with its axes in the order that ``layout`` gives.

        ``mean`` is the network's, ``posterior`` is its variance, and ``parameters`` are what
        ``read`` predicts from the network's features.
        """
        ends = self.bounds
        if ends is None:
            ends = mean.new_tensor([[-math.inf], [math.inf]])
        mixture = distribution(*self.parts(mean, parameters, posterior), Clip(*ends))
        return mixture.rearranged(layout.outward)

    def quantiles(self, levels: Tensor, dtype: torch.dtype) -> nn.Module:
        """Return a module that finds the quantiles at ``levels``, with enough bisection steps."""
        score = float(GAUSSIAN.icdf(levels).abs().max())
        # A point mass, or the narrow component that stands for one, has no width.
        span = math.inf
        if self.chances is None:
            span = span_of_quantiles(self.mixture.bias, score)
        return Quantiles(levels, dtype, span)
