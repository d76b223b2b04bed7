"""The error of a predicted mean as a random function, drawn jointly for all the rows of a call.

It has three independent parts. The first comes from the posterior over the weights. The second has
a low rank, with ``columns`` for the mean's estimated bias and for the disagreement of several
networks. These two are the *spanned* error. The third is the *local* error, which the posterior
does not span. It is correlated between two rows as far as the posterior correlates their means.

For the posterior correlation ``r``, that correlation is ``exp(-8 (1 - r))``. It is approximated by
512 random Fourier features of 32 fixed posterior draws. Within a row, the local error follows the
Gaussian copula of the row's errors.

``C`` counts the columns of the low-rank part.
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

# For a posterior correlation `c`, two rows' local errors correlate by `exp(-STEEPNESS * (1 - c))`.
STEEPNESS = 8.0
# The number of fixed posterior draws that estimate `c`.
PILOTS = 32
# The number of random Fourier features that approximate the local errors' kernel.
FEATURES = 512
# The number of posterior draws that a pickle keeps in place of the model and the inputs.
_STORED_DRAWS = 64


def fixed_normal(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Return standard normal numbers that are the same in every call and on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _normalized(vectors: Tensor) -> Tensor:
    """Scale the vectors on the last axis to length 1. A zero vector stays zero."""
    return vectors * (vectors.square().sum(-1, keepdim=True) + tiny_of(vectors)).rsqrt()


def tiny_of(like: Tensor) -> float:
    """Return a tiny floor for ``like``'s dtype, at which ``rsqrt`` still has a finite gradient."""
    return torch.finfo(like.dtype).tiny ** 0.6


def row_coordinates(pilots: Tensor) -> Tensor:
    """Reduce posterior draws of the means, ``(N, ..., K, draws)``, to a unit vector for each row.

    The inner product of two vectors approximates the two rows' posterior correlation, averaged over
    their targets and any pixels or time steps.
    """
    values = _normalized(pilots.flatten(1, -2).double()).to(pilots.dtype)
    return _normalized((values * fixed_normal(values.shape[1:], values, 1).sign()).sum(1))


def row_features(coordinates: Tensor) -> Tensor:
    """Return random Fourier features ``(N, features)`` of the rows' unit vectors ``coordinates``.

    Their inner products approximate a squared-exponential kernel. It serves as the correlation
    between rows of the epistemic error that draws of the weights do not produce.
    """
    angles = coordinates @ fixed_normal((PILOTS, FEATURES // 2), coordinates, 2) * STEEPNESS**0.5
    return torch.cat([angles.cos(), angles.sin()], -1) / math.sqrt(FEATURES // 2)


def narrowed(root: Tensor) -> Tensor:
    """Return a matrix ``C`` with ``C C^T = root root^T`` and no more columns than rows.

    All but the last axis of ``root`` ``(..., P)`` count as its rows.
    """
    if root.shape[:-1].numel() >= root.shape[-1]:
        return root
    flat = root.flatten(0, -2).double()
    unit = _normalized(flat)
    identity = torch.eye(len(flat), dtype=flat.dtype, device=flat.device)
    factor = cholesky(unit @ unit.T + 1e-14 * identity) * (flat * unit).sum(1, keepdim=True)
    return factor.to(root.dtype).reshape(*root.shape[:-1], -1)


def draws_from_root(
    root: Tensor, count: int, generator: torch.Generator | None, apart: bool
) -> Tensor:
    """Return Gaussian draws ``(S, ..., K)`` whose covariance has the ``root`` ``(..., K, P)``.

    If ``apart``, each target gets noise of its own, so that the targets are independent.
    """
    targets, size = root.shape[-2:]
    copies = targets if apart else 1
    noise = root.new_empty(count, copies, size).normal_(generator=generator)
    if not apart:
        return (root @ noise.squeeze(1).T).movedim(-1, 0)
    return torch.einsum("...kp,skp->s...k", root, noise)


class PosteriorDraws(Protocol):
    """A source of joint draws of ``N`` rows' means under the posterior over the weights."""

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return centred draws ``(S, N, ..., K)``, with independent targets if ``apart``."""

    def coordinates(self) -> Tensor:
        """Return a unit vector for each row, ``(N, PILOTS)``, from ``PILOTS`` fixed draws.

        Their inner products approximate the posterior correlations between the rows' means.
        """


class AveragedDraws(NamedTuple):
    """``PosteriorDraws`` whose covariance is the average over several independent posteriors."""

    parts: Sequence[PosteriorDraws]

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        each = (part.draws(count, generator, apart) for part in self.parts)
        return reduce(torch.add, each) / len(self.parts) ** 0.5

    def coordinates(self) -> Tensor:
        return self.parts[0].coordinates()


class StoredDraws:
    """Gaussian draws of the rows' means that need no model, and stand in for it in a pickle.

    ``root`` ``(N, ..., K, columns)`` is a root of the means' posterior correlation in half
    precision, and ``std`` has their standard deviations.
    """

    def __init__(self, root: Tensor, std: Tensor, coordinates: Tensor) -> None:
        self.root = root
        self.std = std
        self._coordinates = coordinates

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        return self.std * draws_from_root(
            _normalized(self.root.to(self.std)), count, generator, apart
        )

    def coordinates(self) -> Tensor:
        return _normalized(self._coordinates.to(self.std))


class MeanError:
    """Draws the epistemic error of ``N`` rows' predicted means. Tensors have the targets last.

    Attributes
    ----------
    posterior : PosteriorDraws
        Draws the part of the error that comes from the posterior over the weights.
    variance, gain : Tensor
        ``(N, ..., K)``. The posterior's draws have that variance, and are multiplied by the gain.
    columns : Tensor or None
        ``(N, ..., K, rank)``, a covariance root of the mean's estimated bias and of the
        disagreement between several networks.
    local : Tensor or None
        ``(N, ..., K)``, the variance of the rest of the error, the local error.
    coupling : Coupling
        The correlation of the local error within a row.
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
        """Return the state to pickle, with fixed posterior draws in place of model and inputs."""
        posterior = self.posterior
        if not isinstance(posterior, StoredDraws):
            generator = torch.Generator(self.variance.device).manual_seed(0)
            with torch.no_grad():
                draws = posterior.draws(_STORED_DRAWS, generator, False).double()
                coordinates = draws[:0] if self.local is None else self._coordinates
                root = _normalized(draws.movedim(0, -1)).half()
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
        """The variance of the mean's error from the weights' posterior and the low-rank terms.

        Those terms are the mean's estimated bias and the disagreement of several networks. The rest
        of the epistemic variance, ``local``, is left out.
        """
        variance = self.gain**2 * self.variance
        if self.columns is None:
            return variance
        return variance + self.columns.square().sum(-1)

    def spanned(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Draw the mean's error ``(S, N, ..., K)`` from the weights' posterior and low-rank terms.

        Those terms are the mean's estimated bias and the disagreement of several networks. If
        ``apart``, the targets are drawn independently.
        """
        draws = self.gain * self.posterior.draws(count, generator, apart)
        if self.columns is None:
            return draws
        return draws + draws_from_root(self.columns, count, generator, apart)

    def local_scores(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Return draws ``(S, N, ..., K)`` of the local error, divided by its standard deviation.

        The local error is the part of the mean's error that neither draws of the weights nor
        low-rank terms produce. It is correlated between similar rows, and within a row.
        """
        assert self.local is not None
        std = self.local.detach().sqrt()
        coordinates = self._coordinates.to(std)
        values_per_row = std[0].numel()

        # For fewer rows than features, a narrower root of the rows' correlation needs less noise.
        narrow_root = None
        if len(std) < FEATURES:
            narrow_root = narrowed(row_features(coordinates))
        size = min(len(std), FEATURES)

        pieces = []
        step = rows_per_chunk(size * values_per_row // 8)
        for chunk in torch.arange(count, device="cpu").split(step):
            noise = std.new_empty(size, len(chunk) * values_per_row).normal_(generator=generator)
            if narrow_root is None:
                white = torch.cat([row_features(rows) @ noise for rows in coordinates.split(4096)])
            else:
                white = narrow_root @ noise
            pieces.append(white.view(len(std), len(chunk), *std.shape[1:]).movedim(1, 0))
        return self.coupling.suited_to(std).coupled(torch.cat(pieces), std)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return draws ``(S, N, ..., K)`` of the predicted mean's whole epistemic error.

        If ``apart``, its posterior and low-rank parts are drawn independently for each target.
        """
        draws = self.spanned(count, generator, apart)
        if self.local is None:
            return draws
        std = (self.local + torch.finfo(self.local.dtype).tiny).sqrt()
        local = std * self.local_scores(count, generator)
        return draws + self.coupling.suited_to(std).damped(local, std)
