"""``ErrorBars`` as a module: recorded graphs where they can serve, and else the live object."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._math.layout import Layout
from .._math.student_t import family_with
from .._network.calling import own_modes
from .._network.copies import replicate
from .._network.inputs import Inputs, map_inputs, tensors
from .._network.network import Network
from .._serving.frozen import FrozenModule
from .._serving.traced import TracedModule
from .._storage import error_bars_2
from .law import Law, skewed_law
from .noise import NoiseModel
from .pooling import pooled_moments

if TYPE_CHECKING:
    from .error_bars import ErrorBars


class Quantiles(nn.Module):
    """Maps the three moments ``(..., K)`` to quantiles ``(Q, ..., K)``."""

    noise: Tensor
    skew: Tensor | None
    bounds: Tensor | None

    def __init__(self, law: Law, levels: Any, network: Network) -> None:
        super().__init__()
        levels = torch.as_tensor(levels, dtype=torch.float64, device=network.device).reshape(-1)
        if not (len(levels) and ((levels > 0) & (levels < 1)).all()):
            raise ValueError("`quantiles` must lie strictly between 0 and 1, such as [0.05, 0.95].")
        tensors = {
            "noise": family_with(law.df).icdf(levels),
            "skew": law.skew,
            "bounds": law.bounds,
        }
        for name, value in tensors.items():
            self.register_buffer(
                name, None if value is None else value.to(network.dtype, copy=True)
            )
        self.df, self.stretch = law.df, law.stretch

    def forward(self, mean: Tensor, noise: Tensor, epistemic: Tensor) -> Tensor:
        t = self.noise.reshape(-1, *[1] * mean.ndim)
        if self.skew is None and self.bounds is None:
            return mean + (noise + epistemic).sqrt() * t
        return skewed_law((mean, noise, epistemic), self.skew, self.bounds, self.stretch).at_finite(
            t
        )


class FrozenErrorBars(FrozenModule):
    """Each of the ``members`` gives a mean, its noise or readout, and its epistemic variance.

    Inputs that they do not take go to ``live``, if there is one.
    """

    def __init__(
        self,
        members: list[nn.Module],
        disagreement: float,
        noise: NoiseModel | None,
        layout: Layout,
        quantiles: Quantiles | None,
        live: "ErrorBars | None",
    ) -> None:
        super().__init__()
        self.members, self.disagreement = nn.ModuleList(members), disagreement
        self.noise, self.layout, self.quantiles, self.live = noise, layout, quantiles, live

    def _recorded(self, x: Inputs) -> tuple[Tensor, ...]:
        (mean, noise, epistemic), *others = each = [m.moments_of(x) for m in self.members]  # type: ignore[operator]
        if others:
            means, variances = (torch.stack([own[index] for own in each]) for index in (0, 2))
            mean, epistemic = pooled_moments(means, variances, self.disagreement)
        return (
            mean,
            noise if self.noise is None else self.noise.variance(noise).to(mean.dtype),
            epistemic,
        )

    def moments_of(self, x: Inputs) -> Any:
        if self.live is None or (self.members and all(m.takes(x) for m in self.members)):  # type: ignore[operator]
            moments = self._recorded(x)
        else:
            differentiable = any(value.requires_grad for value in tensors(x))
            moments = self.live.networks.moments(x, "none", differentiable, self.live.noise)
        if self.quantiles is None:
            return tuple(self.layout.outward(moment) for moment in moments)
        return self.layout.outward(self.quantiles.forward(*moments))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        own = self.state_dict(prefix=prefix)
        error_bars_2.rename_frozen(state, prefix, own)
        if self.live is not None and not all(
            key in state and value.equal(state[key].to(value)) for key, value in own.items()
        ):
            raise ValueError(
                "This module also runs the model's own code, whose fit is no part of its "
                "`state_dict`. Load the other fit by `ErrorBars.from_state_dict`, and freeze it."
            )
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.live is not None:
            network = self.live.networks.network
            self.live = self.live.to(fn(torch.empty(0, dtype=network.dtype, device=network.device)))
        return super()._apply(fn, recurse)


def _takes_more(network: Network, member: nn.Module) -> bool:
    """Return whether the model runs on more rows or longer axes than its graph does."""
    assert isinstance(member, TracedModule)
    for axes in [0], [1], [2], [3], [2, 3], [1, 2], [2, 3, 4]:

        def longer(value: Any, axes: list[int] = axes) -> Any:
            for axis in axes if isinstance(value, Tensor) and value.ndim > axes[-1] else ():
                value = torch.cat([value, value], axis)
            return value

        # A size that the model does not take may fail anywhere in its own code.
        with suppress(Exception):
            if not member.takes(x := map_inputs(longer, network.example())):
                network.run(replicate(network.module), x)
                return True
    return False


def freeze(bars: "ErrorBars", noise: NoiseModel | None, law: Law, levels: Any) -> nn.Module:
    """Return the module of ``ErrorBars.freeze``."""
    networks, network = bars.networks, bars.networks.network
    with own_modes(network.device):
        quantiles = None if levels is None else Quantiles(law, levels, network)
        members, live = [], None
        if network.is_natural:
            members = [bars.fitted_model.freeze()]
        elif not (network.batches.whole or network.layout.is_gradient):
            with suppress(ValueError):  # The model cannot be recorded.
                members = [fitted.freeze() for fitted in networks.members]
        if not members or (not network.is_natural and _takes_more(network, members[0])):
            live = bars._with_parts()
        return FrozenErrorBars(
            members, networks.disagreement, deepcopy(noise), network.layout, quantiles, live
        )
