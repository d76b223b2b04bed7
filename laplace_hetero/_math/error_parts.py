"""Covariances of the three independent parts of a predicted mean's error.

One part comes from the posterior over the weights. One has a low rank, and holds the mean's
estimated bias and the disagreement of several networks. The rest is called the *local* error.

``C`` counts the columns of the low-rank part, and ``L`` the pixels or time steps along the last
axis.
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
    is a root of the covariance of the second, low-rank part: the mean's estimated bias and the
    disagreement of several networks. ``local`` ``(..., K)`` is the variance of the rest, and
    ``coupling`` is the copula that correlates that rest within a row.
    """

    gain: Tensor
    columns: Tensor
    local: Tensor
    coupling: Coupling

    @property
    def local_std(self) -> Tensor:
        return (self.local + torch.finfo(self.local.dtype).tiny).sqrt()

    def with_bounded_totals(self, variance: Tensor) -> "ErrorParts":
        """Limit the low-rank part of the mean's error in a row's sum over pixels or time steps.

        The part's covariance root, ``columns``, is scaled down until that sum varies no more than
        it does for errors with this elementwise ``variance`` under the copula. The variance that is
        taken away goes to ``local``, the part that is neither low-rank nor drawn from the weights.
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
        """Return the covariance ``(..., K, K)`` of the mean's whole error between the targets.

        ``posterior`` is the covariance of the means under the posterior over the weights alone.
        """
        gain = self.gain.unsqueeze(-1)
        std = self.local_std.unsqueeze(-1)
        spanned = gain * posterior * gain.mT + self.columns @ self.columns.mT
        return spanned + std * self.coupling.target_correlation(self.gain) * std.mT

    def spanned_root(self, posterior: Tensor) -> Tensor:
        """Return a covariance root ``(..., K, columns)`` of two parts of the mean's error.

        One comes from the posterior over the weights, and ``posterior`` is a root of the means'
        covariance under it. The other is the low-rank part, for the mean's estimated bias and the
        disagreement of several networks.
        """
        return torch.cat([self.gain.unsqueeze(-1) * posterior, self.columns], -1)


def error_parts(
    found: Split, variance: Tensor, columns: Tensor, inflation: float, coupling: Coupling
) -> ErrorParts:
    """Divide the epistemic variance of a prediction's moments, ``found``, into three parts.

    One is drawn from the posterior over the weights, one has a low rank, and the *local* part is
    the rest. ``variance`` ``(..., K)`` is the posterior variance of the mean, and ``columns``
    ``(..., K, rank)`` a covariance root of several networks' disagreement. The posterior is right
    for one row, but its variance is ``inflation`` times too large for an average of many. So only
    the share ``1 / inflation`` is drawn from the weights, and the rest is local.
    """
    slope = torch.ones_like(variance) if found.slope is None else found.slope
    columns = slope.unsqueeze(-1) * columns
    if found.error is not None:
        columns = torch.cat([columns, found.error.unsqueeze(-1)], -1)
    local = found.remainder + (1 - 1 / inflation) * slope.square() * variance
    return ErrorParts(slope / inflation**0.5, columns, local, coupling)


class LocalError(NamedTuple):
    """The factored covariance of the *local* part of a predicted mean's error.

    That is the epistemic error that neither draws of the weights nor low-rank terms produce.
    ``std`` ``(N, ..., K)`` is its standard deviation, the inner products of ``features`` ``(N, D)``
    are its correlations between rows, and the copula ``coupling`` gives those within a row.
    """

    std: Tensor
    features: Tensor
    coupling: Coupling

    def root(self) -> Tensor:
        """Return a root ``(N, K, K * D)`` of this error's covariance over all rows and targets.

        ``D`` counts the features whose inner products correlate the rows. The output must have no
        axes of pixels or time steps.
        """
        size = self.std.numel() * self.std.shape[1] * self.features.shape[1] * self.std.itemsize
        require(4 * size, self.std.device, "A root of the covariance", "Pass fewer points.")
        identity = torch.eye(self.std.shape[1], dtype=self.std.dtype, device=self.std.device)
        columns = self.std.unsqueeze(-1) * self.coupling.across_targets(identity).T
        return (columns.unsqueeze(-1) * self.features[:, None, None]).flatten(-2)

    def joint(self, layout: Layout) -> Tensor:
        """Return this error's dense covariance between all the values of all the rows.

        The values are in the order of the model's flattened output, which ``layout`` describes.
        """
        row = self.std[:1]
        order = layout.outward(torch.arange(row.numel(), device=row.device).view_as(row)).flatten()
        within = circulant(self.coupling.correlation_by_lag(row))[order][:, order]
        std = layout.outward(self.std).flatten()
        return std.unsqueeze(1) * torch.kron(self.features @ self.features.T, within) * std

    def along_last_positions(self) -> Tensor:
        """Return a single target's covariance ``(..., L, L)`` along its last spatial or time axis.

        ``L`` is the length of that axis.
        """
        by_lag = self.coupling.correlation_by_lag(self.std).flatten(0, -3)
        return self.std * circulant(by_lag[: self.std.shape[-2]]) * self.std.mT
