"""The error of a predicted mean as a random function, which all the rows of one call share.

It has three independent parts. The posterior over the weights gives one, and a few ``columns``
give known errors and the disagreement of several networks. The last is *local*: error that the
posterior does not span. Two rows share it as far as the posterior moves them alike.
"""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .coupling import Coupling
from .linalg import cholesky
from .memory import rows_per_chunk

# Rows whose posterior correlation is `c` share their local error by `exp(-STEEPNESS * (1 - c))`.
STEEPNESS = 8.0
# That kernel is built from so many fixed posterior draws, and so many random features.
PILOTS = 32
FEATURES = 512
# A pickle keeps so many draws in place of the model and the inputs.
_STORED_DRAWS = 64


def fixed_normal(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Return standard normal numbers that are the same in every call and on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + tiny_of(vectors)).rsqrt()


def tiny_of(like: Tensor) -> float:
    return torch.finfo(like.dtype).tiny ** 0.6  # The gradient of its inverse root is finite.


def row_coordinates(pilots: Tensor) -> Tensor:
    """Reduce posterior draws ``(N, ..., K, PILOTS)`` to a unit vector for each row.

    The product of two is about the rows' posterior correlation, averaged over their values.
    """
    values = _unit(pilots.flatten(1, -2).double()).to(pilots.dtype)
    return _unit((values * fixed_normal(values.shape[1:], values, 1).sign()).sum(1))


def row_features(coordinates: Tensor) -> Tensor:
    """Return a root ``(N, D)`` of the rows' correlation in the local error."""
    angles = coordinates @ fixed_normal((PILOTS, FEATURES // 2), coordinates, 2) * STEEPNESS**0.5
    return torch.cat([angles.cos(), angles.sin()], -1) / math.sqrt(FEATURES // 2)


def narrowed(root: Tensor) -> Tensor:
    """Return a root ``(..., P)`` of the same covariance, with no more columns than it has rows."""
    if root.shape[:-1].numel() >= root.shape[-1]:
        return root
    flat = root.flatten(0, -2).double()
    unit = _unit(flat)
    identity = torch.eye(len(flat), dtype=flat.dtype, device=flat.device)
    factor = cholesky(unit @ unit.T + 1e-14 * identity) * (flat * unit).sum(1, keepdim=True)
    return factor.to(root.dtype).reshape(*root.shape[:-1], -1)


def mixed(root: Tensor, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
    """Return draws ``(S, ..., K)`` for a root ``(..., K, P)``. ``apart`` unties the targets."""
    targets, size = root.shape[-2:]
    noise = root.new_empty(count, targets if apart else 1, size).normal_(generator=generator)
    if not apart:
        return (root @ noise.squeeze(1).T).movedim(-1, 0)
    return torch.einsum("...kp,skp->s...k", root, noise)


class PosteriorDraws(Protocol):
    """How the posterior over the weights moves the means of ``N`` rows."""

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return centred draws ``(S, N, ..., K)``, with independent targets if ``apart``."""

    def coordinates(self) -> Tensor:
        """Return the rows' ``row_coordinates``."""


class AveragedDraws(NamedTuple):
    """Independent posteriors, whose variances are averaged."""

    parts: Sequence[PosteriorDraws]

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        each = (part.draws(count, generator, apart) for part in self.parts)
        return reduce(torch.add, each) / len(self.parts) ** 0.5

    def coordinates(self) -> Tensor:
        return self.parts[0].coordinates()


class StoredDraws:
    """Stands for the posterior in a pickle: a ``root`` ``(N, ..., K, R)`` in half precision."""

    def __init__(self, root: Tensor, std: Tensor, coordinates: Tensor) -> None:
        self.root = root
        self.std = std
        self._coordinates = coordinates

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        return self.std * mixed(_unit(self.root.to(self.std)), count, generator, apart)

    def coordinates(self) -> Tensor:
        return _unit(self._coordinates.to(self.std))


class MeanError:
    """Draws the error for ``N`` rows. All tensors are in the package's layout.

    Attributes
    ----------
    variance, gain : Tensor
        ``(N, ..., K)``. The posterior's draws have that variance, and are multiplied by the gain.
    columns : Tensor
        ``(N, ..., K, C)``, a root of the second part.
    local : Tensor or None
        The variance of the third.
    coupling : Coupling
        How that moves a row's own values.
    """

    def __init__(
        self,
        posterior: PosteriorDraws,
        variance: Tensor,
        gain: Tensor | float = 1.0,
        columns: Tensor | None = None,
        local: Tensor | None = None,
        coupling: Coupling = Coupling(),  # noqa: B008
    ) -> None:
        self.posterior = posterior
        self.variance = variance
        self.gain = gain
        self.columns = columns
        self.local = local
        self.coupling = coupling

    def __getstate__(self) -> dict[str, Any]:
        """Return it without the model and the inputs."""
        posterior = self.posterior
        if not isinstance(posterior, StoredDraws):
            generator = torch.Generator(self.variance.device).manual_seed(0)
            with torch.no_grad():
                draws = posterior.draws(_STORED_DRAWS, generator, False).double()
                coordinates = draws[:0] if self.local is None else self._coordinates
                root = _unit(draws.movedim(0, -1)).half()
                std = self.variance.sqrt()
            posterior = StoredDraws(root, std, coordinates.detach().half())
        names = "variance", "gain", "columns", "local", "coupling"
        return {name: getattr(self, name) for name in names} | {"posterior": posterior}

    @cached_property
    def _coordinates(self) -> Tensor:
        # The first draw may come under `no_grad`, and a later one may need gradients.
        with torch.inference_mode(False), torch.enable_grad():
            return self.posterior.coordinates()

    @property
    def spanned_variance(self) -> Tensor:
        """The variance of the first two parts."""
        variance = self.gain**2 * self.variance
        return variance if self.columns is None else variance + self.columns.square().sum(-1)

    def spanned(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return draws ``(S, N, ..., K)`` of the first two parts."""
        draws = self.gain * self.posterior.draws(count, generator, apart)
        if self.columns is None:
            return draws
        return draws + mixed(self.columns, count, generator, apart)

    def local_scores(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws of the third part, in units of its standard deviation."""
        assert self.local is not None
        std = self.local.detach().sqrt()
        coordinates = self._coordinates.to(std)
        values = std[0].numel()
        few = narrowed(row_features(coordinates)) if len(std) < FEATURES else None
        size = min(len(std), FEATURES)
        pieces = []
        for some in torch.arange(count, device="cpu").split(rows_per_chunk(size * values // 8)):
            noise = std.new_empty(size, len(some) * values).normal_(generator=generator)
            roots = map(row_features, coordinates.split(4096)) if few is None else [few]
            white = torch.cat([root @ noise for root in roots])
            pieces.append(white.view(len(std), len(some), *std.shape[1:]).movedim(1, 0))
        return self.coupling.suited_to(std).coupled(torch.cat(pieces), std)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return draws ``(S, N, ..., K)`` of the whole error."""
        draws = self.spanned(count, generator, apart)
        if self.local is None:
            return draws
        std = (self.local + torch.finfo(self.local.dtype).tiny).sqrt()
        local = std * self.local_scores(count, generator)
        return draws + self.coupling.suited_to(std).damped(local, std)
