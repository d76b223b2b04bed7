"""The noise of ``ErrorBars`` in formats 2 and 3: a learned variance under a skewed Student-t."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from .._math.layout import Layout
from .._math.noise import GAUSSIAN, NoiseFamily
from .._math.split import Split
from .._math.student_t import family_with
from .._math.warp import Clip
from .skewed_t import Warped


def _stretch(df: float) -> float:
    """Return ``E sqrt(1 + t^2) - 1`` for Student-t noise ``t`` of unit variance.

    Skewing adds ``skew * (sqrt(1 + t^2) - 1)`` to ``t``, so this is the mean's shift per skew.
    """
    axis = torch.linspace(0.05, 11.95, 120, dtype=torch.float64, device="cpu")
    density = family_with(df).log_prob(axis.sinh()) + axis.cosh().log()
    return float(density.softmax(0) @ axis.cosh() - 1)


def skewed_law(
    moments: Sequence[Tensor],
    skew: Tensor | None,
    bounds: Tensor | None,
    stretch: float,
    family: NoiseFamily = GAUSSIAN,
) -> Warped:
    """Return the skewed Student-t that has the given moments before it is clipped to ``bounds``.

    ``moments`` are the mean, the noise variance and the epistemic variance. The ``skew`` is scaled
    by the noise's share of the variance. ``stretch`` is the shift of the standardized noise's mean
    per unit of skew.
    """
    mean, noise, epistemic = moments
    total = noise + epistemic
    skews = torch.zeros_like(mean)
    if skew is not None:
        skews = skew.to(mean) * noise / total
    scale = (total / (1 + skews.square() * (2 - (1 + stretch) ** 2))).sqrt()
    if bounds is None:
        floor, ceiling = mean.new_tensor([-math.inf, math.inf])
    else:
        floor, ceiling = bounds.to(mean)
    return Warped(mean - scale * skews * stretch, scale, skews, Clip(floor, ceiling), family)


class StudentTNoise(nn.Module):
    """The noise model of storage formats 2 and 3, with the methods of the present ``NoiseModel``.

    It predicts one parameter for each value, the noise variance. In format 2 the log-variance is
    linear in softly clipped features of the network. In format 3 it has GELU units too, and a rule
    for labels that are predicted exactly: the last ``K`` features belong to one target each, and
    where one is under the threshold ``exact[0]``, its target's log-variance is ``exact[1]``.
    """

    # A frozen module's pickle holds none of these.
    df = math.inf
    skew: Tensor | None = None
    bounds: Tensor | None = None

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, value in buffers.items():
            self.register_buffer(name, value)

    @property
    def description(self) -> str:
        return f"Student-t with df={self.df:.3g}"

    def state(self) -> dict[str, Any]:
        law = {"df": self.df, "skew": self.skew, "bounds": self.bounds}
        return {"buffers": dict(self.named_buffers()), "law": law}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        result = cls(state["buffers"])
        vars(result).update(state["law"])
        return result

    def _log_variance(self, covariates: Tensor) -> Tensor:
        stored: dict[str, Any] = self._buffers
        if "slopes" in stored:
            z = (covariates - stored["center"]) * stored["scale"]
            return z * (1 + (z / 4).square()).rsqrt() @ stored["slopes"] + stored["level"]
        outer = stored["outer"]
        exact = stored.get("exact")
        values = linear(covariates.clamp(*stored["ends"]), stored["weight"], stored["bias"])
        units, direct = values.split([outer.shape[1], outer.shape[0]], -1)
        log_variance = direct + linear(gelu(units), outer)
        if exact is None:
            return log_variance
        return torch.where(covariates[..., -exact.shape[1] :] < exact[0], exact[1], log_variance)

    def read(self, covariates: Tensor) -> Tensor:
        return self._log_variance(covariates).exp()

    def average_log_variance(self, summaries: Tensor) -> Tensor:
        return self._log_variance(summaries[:, : self.get_buffer("ends").shape[1]]).mean(1)

    def split(self, mean: Tensor, noise: Tensor, posterior: Tensor) -> Split:
        return Split(mean, noise, posterior)

    def distribution_of(
        self, mean: Tensor, noise: Tensor, posterior: Tensor, layout: Layout
    ) -> Any:
        if self.skew is None and self.bounds is None:
            return None
        skew = None if self.skew is None else layout.per_target(self.skew)
        bounds = None if self.bounds is None else layout.per_target(self.bounds)
        moments = [layout.outward(part) for part in (mean, noise, posterior)]
        return skewed_law(moments, skew, bounds, _stretch(self.df), family_with(self.df))

    def quantiles(self, levels: Tensor, dtype: torch.dtype) -> nn.Module:
        return StudentTQuantiles(self, levels, dtype)


class StudentTQuantiles(nn.Module):
    """Maps a mean, a noise variance and an epistemic variance to skewed Student-t quantiles.

    Each input is ``(..., K)``, and the result has a new first axis for the quantiles' levels.
    """

    noise: Tensor
    skew: Tensor | None
    bounds: Tensor | None

    def __init__(self, model: StudentTNoise, levels: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        standard = family_with(model.df).icdf(levels)
        for name, value in {"noise": standard, "skew": model.skew, "bounds": model.bounds}.items():
            if value is not None:
                value = value.to(levels.device, dtype, copy=True)
            self.register_buffer(name, value)
        self.stretch = _stretch(model.df)

    def forward(self, mean: Tensor, noise: Tensor, epistemic: Tensor, _: object) -> Tensor:
        t = self.noise.reshape(-1, *[1] * mean.ndim)
        if self.skew is None and self.bounds is None:
            return mean + (noise + epistemic).sqrt() * t
        warped = skewed_law((mean, noise, epistemic), self.skew, self.bounds, self.stretch)
        return warped.at_finite(t)


NoiseModel = StudentTNoise  # Its name in pickles.
