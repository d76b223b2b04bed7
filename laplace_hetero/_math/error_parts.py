"""Covariances of the three parts of a predicted mean's error, which ``mean_error.py`` defines.

``C`` counts the columns of the low-rank part, and ``L`` the positions along the last axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .coupling import Coupling, circulant
from .layout import Layout
from .memory import require
from .split import Split


class ErrorParts(NamedTuple):
    """The parameters of the three independent parts of a predicted mean's error.

    ``gain`` ``(..., K)`` multiplies the first, the posterior's draws. ``columns`` ``(..., K, C)``
    is a root of the covariance of the second, low-rank part: known errors and the disagreement of
    several networks. ``local`` ``(..., K)`` is the variance of the rest, the local error.
    """

    gain: Tensor
    columns: Tensor
    local: Tensor
    coupling: Coupling

    @property
    def local_std(self) -> Tensor:
        return (self.local + torch.finfo(self.local.dtype).tiny).sqrt()

    def with_bounded_totals(self, variance: Tensor) -> "ErrorParts":
        """Limit the low-rank error, whose root is ``columns``, in a row's sum over its positions.

        That sum's variance may not exceed the one that the copula gives errors with this
        elementwise ``variance``. The variance that is taken from the low-rank error goes to the
        local error, the part that is neither low-rank nor drawn from the weights.
        """
        coupling = self.coupling.suited_to(variance)
        if not coupling.axes:
            return self
        bound = coupling.total_variance(variance.sqrt())
        totals = coupling.total(self.columns.movedim(-1, 0)).square().sum(0)
        kept = (bound / totals.maximum(bound)).detach()
        local = self.local + (1 - kept) * self.columns.square().sum(-1)
        return self._replace(columns=self.columns * kept.sqrt().unsqueeze(-1), local=local)

    def between_targets(self, posterior: Tensor) -> Tensor:
        """Return the error's covariance ``(..., K, K)``, from the ``posterior`` covariance."""
        gain = self.gain.unsqueeze(-1)
        std = self.local_std.unsqueeze(-1)
        spanned = gain * posterior * gain.mT + self.columns @ self.columns.mT
        return spanned + std * self.coupling.target_correlation(self.gain) * std.mT

    def spanned_root(self, posterior: Tensor) -> Tensor:
        """Return a covariance root ``(..., K, R)`` of the posterior's and the low-rank error.

        ``posterior`` is a root of the posterior covariance of the means.
        """
        return torch.cat([self.gain.unsqueeze(-1) * posterior, self.columns], -1)


def error_parts(
    found: Split, variance: Tensor, columns: Tensor, inflation: float, coupling: Coupling
) -> ErrorParts:
    """Divide the epistemic variance of ``found`` into a posterior, a low-rank and a local part.

    ``variance`` ``(..., K)`` is the posterior variance of the mean, and ``columns`` ``(..., K, C)``
    a root of the networks' disagreement. The posterior is right for one row, but its variance is
    ``inflation`` times too large for an average of many. So only the share ``1 / inflation`` is
    drawn from the weights, and the rest is local.
    """
    slope = torch.ones_like(variance) if found.slope is None else found.slope
    columns = slope.unsqueeze(-1) * columns
    if found.error is not None:
        columns = torch.cat([columns, found.error.unsqueeze(-1)], -1)
    local = found.remainder + (1 - 1 / inflation) * slope.square() * variance
    return ErrorParts(slope / inflation**0.5, columns, local, coupling)


class LocalError(NamedTuple):
    """The factored covariance of the local error: what neither weights nor low-rank terms give.

    ``std`` ``(N, ..., K)`` is its standard deviation, ``features`` ``(N, D)`` is a root of the
    correlation between rows, and ``coupling`` gives the correlation within a row.
    """

    std: Tensor
    features: Tensor
    coupling: Coupling

    def root(self) -> Tensor:
        """Return a root ``(N, K, K * D)`` of the covariance, for outputs without positions."""
        size = self.std.numel() * self.std.shape[1] * self.features.shape[1] * self.std.itemsize
        require(4 * size, self.std.device, "A root of the covariance", "Pass fewer points.")
        identity = torch.eye(self.std.shape[1], dtype=self.std.dtype, device=self.std.device)
        columns = self.std.unsqueeze(-1) * self.coupling.across_targets(identity).T
        return (columns.unsqueeze(-1) * self.features[:, None, None]).flatten(-2)

    def joint(self, layout: Layout) -> Tensor:
        """Return the covariance of all the values, in the order of the model's own output."""
        row = self.std[:1]
        order = layout.outward(torch.arange(row.numel(), device=row.device).view_as(row)).flatten()
        within = circulant(self.coupling.correlation_by_lag(row))[order][:, order]
        std = layout.outward(self.std).flatten()
        return std.unsqueeze(1) * torch.kron(self.features @ self.features.T, within) * std

    def along_last_positions(self) -> Tensor:
        """Return one target's covariance ``(..., L, L)`` along the last axis of positions."""
        by_lag = self.coupling.correlation_by_lag(self.std).flatten(0, -3)
        return self.std * circulant(by_lag[: self.std.shape[-2]]) * self.std.mT
