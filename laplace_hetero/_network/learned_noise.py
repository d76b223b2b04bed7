"""A trained network together with a noise model on its last features."""

from collections import deque

import torch
from torch import Tensor, nn

from .._calibration.noise import NoiseModel
from .._math.heads import mean_and_precision_of
from .._math.natural import check_layout, mean_and_precision, unwrap_logits
from .inputs import Inputs, tensors

SPREADS = (None, "variance", "log_variance", "std", "natural")


class WithLearnedNoise(nn.Module):
    """Gives natural parameters from a model's own mean and a learned variance.

    They are in float64, so that the mean comes back out of them exactly.

    Parameters
    ----------
    model : nn.Module
        A private copy of the trained network.
    spread : str or None
        What it returns beside the mean; one of ``SPREADS``.

    Attributes
    ----------
    layers : dict
        The layers whose inputs are covariates of the noise, with those inputs' widths.
    noise : NoiseModel or None
        Without one, the variance is 1 and each pass leaves its covariates in ``latest``.
    """

    noise: NoiseModel | None

    def __init__(self, model: nn.Module, spread: str | None) -> None:
        super().__init__()
        if spread not in SPREADS:
            raise ValueError(f"`spread` must be one of {SPREADS}, not {spread!r}.")
        self.model, self.spread, self.noise = model, spread, None
        self.layers: dict[str, int] = {}
        # Copies of this module share a deque, so its owner sees what any of them computed.
        self.latest: deque[tuple[Tensor | None, Tensor]] = deque(maxlen=1)

    def _moments(self, output: object, one_row: bool) -> list[Tensor]:
        """Return the mean, and the model's own log-precision if it has one."""
        if self.spread == "natural":
            mean, precision = mean_and_precision(check_layout(output))
        elif self.spread is not None:
            mean, precision = mean_and_precision_of(output, self.spread)
        elif isinstance(output := unwrap_logits(output), Tensor):
            # A closing `squeeze()` takes the rows' axis too, if there is one row.
            return [output if output.ndim > 1 else output.reshape((1, -1) if one_row else (-1, 1))]
        else:
            raise ValueError(
                f"The model returned a {type(output).__name__}, not a mean alone. Say what its "
                'second part is: spread="variance", "log_variance" or "std".'
            )
        limits = torch.finfo(precision.dtype)
        return [
            mean,
            torch.where(precision < 0, precision, precision.clamp(limits.tiny, limits.max)).log(),
        ]

    def _features(self, seen: dict[str, list[Tensor]], shape: torch.Size) -> list[Tensor] | None:
        """Return each layer's input at the output's positions, or None if one has no such input."""
        features = []
        for name, width in self.layers.items():
            if len(seen[name]) != 1 or (values := seen[name][0]).shape[0] != shape[0]:
                return None
            if not isinstance(self.model.get_submodule(name), nn.Linear):
                values = values.movedim(1, -1)
            if values.shape[:-1] != shape:  # The layer's outputs are pooled or rearranged.
                pooled = values.reshape(shape[0], -1, width).mean(1)
                values = pooled.reshape(shape[0], *[1] * (len(shape) - 1), width).expand(*shape, -1)
            features.append(values)
        return features

    def forward(self, x: Inputs, **keywords: object) -> Tensor:
        seen: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        hooks = [
            self.model.get_submodule(name).register_forward_pre_hook(
                lambda _, args, calls=calls: calls.extend(args[:1])
            )
            for name, calls in seen.items()
        ]
        try:
            moments = self._moments(
                self.model(x, **keywords), isinstance(x, Tensor) and x.shape[0] == 1
            )
        finally:
            for hook in hooks:
                hook.remove()
        mean, own = moments[0], torch.cat(moments, -1)
        features = self._features(seen, mean.shape[:-1])
        if self.noise is None:
            joined = None if features is None else torch.cat([own[..., :0], *features], -1)
            self.latest.append((joined, own))
            precision = torch.ones_like(mean, dtype=torch.float64)
        elif features is None:
            raise ValueError(
                "For these rows the model's last layers do not each run once on every row, as "
                "they did in `add_error_bars`. Include such rows in its loaders."
            )
        else:
            covariates = torch.cat([*features, own], -1)
            # The noise counts as known, so only a gradient in the inputs has reason to pass here.
            if not any(value.requires_grad for value in tensors(x)):
                covariates = covariates.detach()
            precision = (-self.noise(covariates)).exp()
        return torch.cat([mean * precision, -0.5 * precision], -1)
