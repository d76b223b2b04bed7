"""Gaussian conditioning on BoTorch's batches of fantasized observations, differentiably.

The linearized network's mean is ``mean(x) + root(x) z``. Here ``z`` is the ``P`` whitened weights,
which are standard normal, and ``root(x)`` is the Jacobian in them. So observing ``M`` values takes
one ``M x M`` Cholesky factor. Leading axes are batches, and broadcast.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._calibration.error_bars import ErrorBars
from ._inference.linearized import Method
from ._math.linalg import cholesky
from ._math.memory import require
from ._pickles import Stored, opened

# The least noise variance of an observation, relative to its epistemic variance. This jitter keeps
# the covariance above the rounding errors after noiseless or repeated observations.
_LEAST_NOISE = 1e-11
_FEWER = "Pass fewer points or fantasies, or give `optimize_acqf` a smaller `init_batch_limit`."


class Observations(NamedTuple):
    """Observed values ``y`` ``(..., n, K)`` at the inputs ``x``, in the network's units.

    ``targets`` lists the network's targets that the columns of ``y`` belong to. ``noise`` has the
    values' variances, or is None for those that the network predicts.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None
    targets: list[int]


class _Update(NamedTuple):
    """The Gaussian posterior of standard normal weights ``z``, after observing ``A z`` plus noise.

    With ``L L^T`` the observations' covariance, ``directions`` is ``L^-1 A`` and ``innovation`` is
    ``L^-1`` times their residuals. The mean of ``z`` is then ``innovation @ directions``, and its
    covariance is ``I - directions^T directions``.
    """

    directions: Tensor  # L^-1 root(x), (..., M, P).
    innovation: Tensor  # L^-1 (y - mean(x)), (..., M).
    noise_root: Tensor  # L^-1 diag(the noise's standard deviations), (..., M, M).


def _predict_rows(source: ErrorBars, x: Tensor, method: Method) -> Sequence[Tensor]:
    """Run the prediction named ``method`` of the fitted model ``source`` on the points ``x``.

    The points ``(..., n, D)`` are flattened into rows first, and the results stay flat.
    """
    rows = x.flatten(0, -2).to(source.networks.network.dtype)
    return source.networks.over([rows], method, x.requires_grad)


def whitened(source: ErrorBars, x: Tensor, targets: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean and the noise variance ``(..., n, K)`` at ``x``, and a covariance root.

    The root ``(..., n, K, P)`` is the mean's Jacobian in the whitened weights, so that its product
    with its transpose is the epistemic covariance. All three are in float64.
    """
    parts = _predict_rows(source, x, "whitened")
    mean, noise, root = _by_point(parts, x, targets)
    return mean, noise, root


def _by_point(parts: Sequence[Tensor], x: Tensor, targets: list[int]) -> list[Tensor]:
    """Reshape predictions for the flattened points ``x`` back to the batch axes of ``x``.

    Each of the ``parts`` has one row for each point. Only its columns ``targets`` are kept.
    """
    if parts[0].ndim != 2:
        raise ValueError("BoTorch needs a model with one output row per input row: (N, 2K).")
    return [part[:, targets].unflatten(0, x.shape[:-1]).double() for part in parts]


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate along a negative axis, and broadcast the axes before it."""
    batch = torch.broadcast_shapes(*(part.shape[:axis] for part in parts))
    return torch.cat([part.expand(*batch, *part.shape[axis:]) for part in parts], axis)


class Belief(Stored):
    """The posterior of a fitted model ``source``, conditioned on the observations ``seen``.

    It is immutable: ``after`` returns a new one.
    """

    def __init__(self, source: ErrorBars, seen: tuple[Observations, ...] = ()) -> None:
        self.source = source
        self.seen = seen
        self.batch_shape = torch.broadcast_shapes((), *(rows.y.shape[:-2] for rows in seen))
        filled = [rows for rows in seen if rows.y.shape[-2]]
        self._update: _Update | None = None
        if filled:
            self._update = self._factor(filled)

    def __getstate__(self) -> dict[str, Any]:
        # Another machine may find another root of the posterior, so the update is not stored.
        return {"source": self.source, "seen": self.seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Belief.__init__(self, **opened(state))

    def _factor(self, seen: list[Observations]) -> _Update:
        """Condition the whitened weights on all the observations, by one Cholesky factorization.

        The whitened weights are the network's weights in coordinates in which their Laplace
        posterior is standard normal.
        """
        roots = []
        residuals = []
        noises = []
        for x, y, given, targets in seen:
            mean, noise, root = whitened(self.source, x, targets)
            roots.append(root.flatten(-3, -2))
            residuals.append((y.to(mean) - mean).flatten(-2))
            if given is not None:
                noise = given.to(noise)
            noises.append(noise.flatten(-2))
        root = _join(roots, -2)
        residual = _join(residuals, -1)
        noise = _join(noises, -1)

        count, size = root.shape[-2:]
        batch = torch.broadcast_shapes(root.shape[:-2], noise.shape[:-1])
        needed = 8 * batch.numel() * count * (4 * count + 2 * size)
        require(needed, root.device, f"Conditioning on {count:,} values", _FEWER)

        covariance = root @ root.mT
        least = _LEAST_NOISE * covariance.detach().diagonal(0, -2, -1)
        noise = noise.maximum(least + torch.finfo(noise.dtype).tiny)
        factor = cholesky(covariance + torch.diag_embed(noise))

        eye = torch.eye(count, dtype=root.dtype, device=root.device)
        inverse = torch.linalg.solve_triangular(factor, eye, upper=False)
        # Unlike a solve, `einsum` does not copy the factor for each fantasy.
        innovation = torch.einsum("...mn,...n->...m", inverse, residual)
        directions = torch.linalg.solve_triangular(factor, root, upper=False)
        return _Update(directions, innovation, inverse * noise.sqrt().unsqueeze(-2))

    def after(self, observations: Observations) -> "Belief":
        """Return a new posterior that is also conditioned on these ``observations``."""
        return Belief(self.source, (*self.seen, observations))

    def joint(self, root: Tensor) -> tuple[Tensor, Tensor]:
        """Return the conditioned mean ``(..., N)`` and covariance of the ``N`` values ``root @ z``.

        ``z`` is the whitened weights, which were standard normal before the observations, and
        ``root`` ``(..., N, P)`` is the values' Jacobian in them.
        """
        update = self._update
        count = root.shape[-2]
        shared = () if update is None else update.directions.shape[:-2]
        batch = torch.broadcast_shapes(root.shape[:-2], shared)
        require(4 * 8 * batch.numel() * count**2, root.device, "The joint covariance", _FEWER)
        before = root @ root.mT
        if update is None:
            return root.new_zeros(count), before

        explained = torch.einsum("...np,...mp->...nm", root, update.directions)
        # Jitter of the size of the subtraction's rounding error keeps the variances positive.
        least = 8 * count * torch.finfo(root.dtype).eps * before.detach().diagonal(0, -2, -1)
        covariance = before + torch.diag_embed(least) - explained @ explained.mT
        return torch.einsum("...nm,...m->...n", explained, update.innovation), covariance

    def draw(self, sample_shape: torch.Size) -> Tensor:
        """Draw offsets of the weights, ``(*sample_shape, *batch_shape, P)``, by Matheron's rule."""
        networks = self.source.networks
        shape = (*sample_shape, *self.batch_shape)
        network = networks.network
        count = torch.Size(shape).numel()
        size = sum(networks.root_sizes)
        z = networks.normal((count, size), None).view(*shape, size)
        update = self._update
        if update is not None:
            noise = networks.normal((count, update.innovation.shape[-1]), None).view(*shape, -1)
            drawn = torch.einsum("...mp,...p->...m", update.directions, z.double())
            drawn = drawn + torch.einsum("...mn,...n->...m", update.noise_root, noise.double())
            z = z + torch.einsum("...mp,...m->...p", update.directions, update.innovation - drawn)
        return networks.colour(z.reshape(count, size).to(network.dtype)).view(*shape, -1)


def linearized(source: ErrorBars, x: Tensor, steps: Tensor, targets: list[int]) -> Tensor:
    """Return the linearized network's mean ``(..., n, K)`` at the points ``x``, in float64.

    It is evaluated at the fitted weights plus the offsets ``steps`` ``(..., P)``.
    """
    mean, _, gradients = _by_point(_predict_rows(source, x, "gradients"), x, targets)
    return mean + torch.einsum("...nkp,...p->...nk", gradients, steps.to(gradients))
