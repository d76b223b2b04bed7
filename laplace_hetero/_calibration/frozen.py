"""``ErrorBars.freeze``: a module for serving, which runs a recording of each network.

For a network or an input that no recording handles, it calls the original ``ErrorBars``.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from .._inference.predictor import NOISE_POSITIONS, join
from .._math.layout import Layout
from .._math.natural import HALF_PRECISION
from .._math.student_t import family_with
from .._network.calling import standard_modes
from .._network.copies import replicate
from .._network.inputs import Inputs, map_inputs, tensors
from .._network.network import Network
from .._serving.chain import ChainModule
from .._serving.frozen import FrozenModule
from .._serving.quantiles import SymmetricQuantiles
from .._serving.traced import TracedModule
from .._storage import error_bars_2
from .folded_noise import FoldedNoise
from .networks import NetworkAverage
from .noise_model import NoiseModel


class Live(Protocol):
    """The part of ``ErrorBars`` that a frozen module needs to run the model's own code.

    ``error_bars.py`` imports this module, so the protocol stands in for that class.
    """

    @property
    def networks(self) -> NetworkAverage: ...

    def to(self, like: Tensor, /) -> Self: ...


class FrozenErrorBars(FrozenModule):
    """Maps inputs to ``(mean, aleatoric, epistemic)``, or to quantiles if it has ``quantiles``.

    Each of the ``members`` is a frozen network. It gives a mean, the features that the ``noise``
    model reads (or a noise variance if there is no such model), and its posterior variance. Inputs
    that the members do not accept go to ``live``, a copy of the original ``ErrorBars``, if there is
    one.
    """

    def __init__(
        self,
        members: list[nn.Module],
        disagreement: float,
        noise: Any,
        layout: Layout,
        quantiles: nn.Module | None,
        live: Live | None,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.disagreement = disagreement
        self.noise = noise
        self.layout = layout
        self.quantiles = quantiles
        self.live = live

    def _recorded(self, x: Inputs) -> tuple[Tensor, ...]:
        """Return the frozen networks' mean, the noise model's features and the mean's variance."""
        each = [member.moments_of(x) for member in self.members]  # type: ignore[operator]
        mean, readout, variance = each[0]
        if len(each) > 1:
            means = torch.stack([moments[0] for moments in each])
            variances = torch.stack([moments[2] for moments in each])
            mean = means.mean(0)
            variance = variances.mean(0) + self.disagreement * means.var(0, correction=0)
        return mean, readout, variance

    def _results(self, mean: Tensor, readout: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        """Return ``(mean, aleatoric, epistemic)``, or one tensor for each quantile.

        ``readout`` holds the features that the noise model reads, and ``variance`` is the mean's.
        """
        noise = self.noise
        if isinstance(noise, FoldedNoise):
            return mean, *noise.forward(readout, variance)
        parameters = readout
        if noise is not None:
            parameters = noise.read(readout).to(mean.dtype)
        return self._of_parameters(noise, mean, parameters, variance)

    def _of_parameters(self, noise: Any, *parts: Tensor) -> tuple[Tensor, ...]:
        """Return ``(mean, aleatoric, epistemic)`` or the quantiles, under the ``noise`` model.

        ``parts`` are the networks' mean, that model's predicted parameters and the mean's variance.
        """
        if self.quantiles is not None:
            return self.quantiles.forward(*parts, noise).unbind()
        if noise is None:
            return parts
        return noise.split(*parts)[:3]

    def _in_pieces(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Apply the noise model to chunks of the data, unless on a GPU or while compiling."""
        mean = parts[0]
        is_whole = torch.compiler.is_compiling() or mean.shape[:-1].numel() <= NOISE_POSITIONS
        if is_whole or mean.is_cuda:
            return self._results(*parts)
        pieces = (part.flatten(0, -2).split(NOISE_POSITIONS) for part in parts)
        return tuple(part.view(mean.shape) for part in join(map(self._results, *pieces)))

    def moments_of(self, x: Inputs) -> Any:
        if self.live is None or (self.members and all(m.takes(x) for m in self.members)):  # type: ignore[operator]
            results = self._in_pieces(*self._recorded(x))
        else:
            networks = self.live.networks
            differentiable = any(value.requires_grad for value in tensors(x))
            parts = networks.marginals(networks.network.batches.read_inputs(x), differentiable)
            results = self._of_parameters(networks.noise, *parts)
        if self.quantiles is not None:
            return self.layout.outward(torch.stack(results))
        return tuple(map(self.layout.outward, results))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load a state, or refuse one that does not match before any of it is copied."""
        own = self.state_dict(prefix=prefix)
        error_bars_2.rename_frozen(state, prefix, own)
        # The live predictor is no part of the state, so with one, only the same values may load.
        matches = Tensor.is_same_size if self.live is None else Tensor.equal
        given = [key for key in state if key.startswith(prefix)]
        if not all(key in own and matches(own[key], state[key].to(own[key])) for key in given):
            raise ValueError(
                "The `state_dict` is that of another fit, which this module cannot take on. Load "
                "that fit by `ErrorBars.from_state_dict`, and freeze it."
            )
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the buffers and any fallback ``ErrorBars`` for ``to``. Refuse half precision."""
        like = next(self.buffers(), None)
        if like is not None and fn(like.new_empty(0, dtype=torch.float32)).dtype in HALF_PRECISION:
            raise ValueError(
                "The rounding of half precision would swamp the variances. Convert the model "
                "before `add_error_bars`. This module takes inputs in half precision as it is."
            )
        if self.live is not None:
            self.live = self.live.to(fn(self.live.networks.network.empty()))
        return super()._apply(fn, recurse)


def _takes_more(network: Network, member: nn.Module) -> bool:
    """Return whether the model accepts more rows or longer axes than its frozen copy ``member``.

    That is tried on the example input, with some of its axes doubled.
    """
    assert isinstance(member, TracedModule | ChainModule)
    for axes in [0], [1], [2], [3], [2, 3], [1, 2], [2, 3, 4]:

        def longer(value: Any, axes: list[int] = axes) -> Any:
            if isinstance(value, Tensor) and value.ndim > axes[-1]:
                for axis in axes:
                    value = torch.cat([value, value], axis)
            return value

        # A size that the model does not take may fail anywhere in its own code.
        with suppress(Exception):
            x = map_inputs(longer, network.example())
            if not member.takes(x):
                network.run(replicate(network.module), x)
                return True
    return False


def _quantiles(networks: NetworkAverage, levels: Any) -> nn.Module:
    """Check the ``levels``, and return a module that computes the predictive's quantiles."""
    network = networks.network
    levels = torch.as_tensor(levels, dtype=torch.float64, device=network.device).reshape(-1)
    if not (len(levels) and ((levels > 0) & (levels < 1)).all()):
        raise ValueError("`quantiles` must lie strictly between 0 and 1, such as [0.05, 0.95].")
    if networks.noise is None:
        return SymmetricQuantiles(family_with(networks.df).icdf(levels).to(network.dtype))
    return networks.noise.quantiles(levels, network.dtype)


def freeze(bars: Live, levels: Any) -> nn.Module:
    """Return the module of ``ErrorBars.freeze``, which gives quantiles if ``levels`` is not None.

    The module runs a recording of the model's operations. It falls back on a copy of ``bars`` if
    the model cannot be recorded, or accepts more shapes of input than its recording does.
    """
    networks = bars.networks
    network = bars.networks.network
    with standard_modes(network.device):
        quantiles = None
        if levels is not None:
            quantiles = _quantiles(networks, levels)

        members = []
        live = None
        if network.is_natural:
            members = [networks.members[0].freeze()]
        elif not (network.batches.whole or network.layout.is_gradient):
            with suppress(ValueError):  # The model cannot be recorded.
                members = [fitted.freeze() for fitted in networks.members]
        if not members or (not network.is_natural and _takes_more(network, members[0])):
            live = copy(bars)

        noise: Any = deepcopy(networks.noise)
        if levels is None and isinstance(noise, NoiseModel) and noise.is_direct:
            noise = FoldedNoise(noise)
        frozen = FrozenErrorBars(
            members, networks.disagreement, noise, network.layout, quantiles, live
        )
    frozen.takes_half = network.half_dtype is not None
    return frozen
