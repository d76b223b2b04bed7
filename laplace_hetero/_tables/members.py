"""The ensemble's members, and how their predictions are pooled.

Each member is a Laplace object over a ``TableNetwork``. Members that are built alike form a *kind*:
narrow, wide or linear. The ensemble averages the kinds' medians with one set of weights, and their
log-variances and skews with another.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._calibration.pooling import MemberPrediction, joined, pooled, pooled_alike, stacked
from .._host.base import HeteroLaplace
from .._host.registration import our_class
from .._inference.fitted_model import FittedModel
from .._inference.fitting import fit_curvature
from .._inference.prior import Prior
from .._inference.prior_search import maximize_evidence
from .network import TableNetwork
from .rows import Rows


def _average_kernel(kernels: Iterable[Tensor], weights: Tensor) -> Tensor:
    """Return the weighted average of kernel matrices, each divided by its mean centred diagonal."""
    scaled = [
        kernel / (kernel.diagonal().mean() - kernel.mean()).clamp(min=1e-12) for kernel in kernels
    ]
    return torch.tensordot(weights, torch.stack(scaled), 1)


class Kind(Protocol):
    """A group of ``M`` members that are built alike, with ``weights`` ``(M,)`` that sum to 1."""

    @property
    def members(self) -> list[HeteroLaplace]: ...

    @property
    def weights(self) -> Tensor: ...

    def __call__(self, x: Tensor, /) -> MemberPrediction:
        """Return the members' stacked predictions ``(M, N, K)`` for float64 features ``(N, D)``."""

    def inputs(self, x: Tensor, member: int) -> Tensor:
        """Return the inputs of one member's Laplace object for the features ``x``."""

    def kernel(self, x: Tensor) -> Tensor:
        """Return the kernel ``(N, N)`` of the location's gradients in all the weights."""


class TrainedKind(NamedTuple):
    """A trained group of like members, with their out-of-fold predictions of the first folds."""

    kind: Kind
    held_out: list[MemberPrediction]


class Members(NamedTuple):
    """The ensemble: ``J`` groups of members (narrow, wide or linear), with their weights.

    ``weights`` ``(J,)`` average the locations and the epistemic variances, and ``noise_weights``
    ``(J,)`` the log-variances and the skews.
    """

    kinds: list[Kind]
    weights: Tensor
    noise_weights: Tensor

    @property
    def laplace_objects(self) -> list[HeteroLaplace]:
        return [la for kind in self.kinds for la in kind.members]

    @property
    def member_weights(self) -> Tensor:
        """Each member's weight in the location, in the order of ``laplace_objects``."""
        parts = (weight * kind.weights for weight, kind in zip(self.weights, self.kinds))
        return torch.cat([self.weights[:0], *parts])

    def pooled_prediction(self, x: Tensor) -> MemberPrediction:
        """Return the ensemble's prediction, pooled within each group and then over the groups."""
        kinds = stacked([pooled_alike(kind(x), kind.weights) for kind in self.kinds])
        return pooled(kinds, self.weights, self.noise_weights)

    def kernel(self, x: Tensor) -> Tensor:
        """Return the weighted average ``(N, N)`` of the member groups' gradient kernels."""
        return _average_kernel((kind.kernel(x) for kind in self.kinds), self.weights)

    def member_predictions(self, x: Tensor) -> list[MemberPrediction]:
        """Return one prediction for each member."""
        each = joined([kind(x) for kind in self.kinds])
        return [each.take(index) for index in range(len(each.location))]

    def predictions(self, x: Tensor, per_member: bool) -> list[MemberPrediction]:
        """Return each member's prediction, or a list of the pooled prediction alone."""
        if per_member:
            return self.member_predictions(x)
        return [self.pooled_prediction(x)]


def member_prediction(la: HeteroLaplace, x: Tensor) -> MemberPrediction:
    """Return a member's linearized Laplace prediction, which has no skew and no disagreement."""
    network = la.model
    assert isinstance(network, TableNetwork)
    mean, precision, jacobian = network.linearized(x)
    zeros = torch.zeros_like(mean)
    variance = zeros
    if len(x):
        roots = la.fitted_model.posterior.roots(jacobian)
        variance = torch.cat([root.values.square().sum(-1).squeeze(1) for root in roots])
    return MemberPrediction(mean, -precision.log(), zeros, variance, zeros)


class Networks(NamedTuple):
    """The ``Kind`` of the narrow networks and of the linear member.

    Its members read the features directly, or times a ``projection`` onto principal axes.
    """

    members: list[HeteroLaplace]
    weights: Tensor
    projection: Tensor | None = None

    def __call__(self, x: Tensor) -> MemberPrediction:
        x = self.inputs(x, 0)
        return stacked([member_prediction(la, x) for la in self.members])

    def inputs(self, x: Tensor, member: int) -> Tensor:
        return x if self.projection is None else x @ self.projection

    def kernel(self, x: Tensor) -> Tensor:
        # Together, small networks span more functions than any of them does.
        kernels = (la.model.kernel(self.inputs(x, 0)) for la in self.members)  # type: ignore[operator]
        return _average_kernel(kernels, self.weights)


def linear_posterior(
    mean: tuple[Tensor, Tensor],
    log_precision: tuple[Tensor, Tensor],
    rows: Rows,
    structure: str,
    prior: Tensor | None = None,
) -> HeteroLaplace:
    """Return the Laplace object of a linear model with given weights, whose noise counts as known.

    ``mean`` and ``log_precision`` are each a pair of slopes ``(D, K)`` and intercepts ``(K,)``.
    Without a ``prior`` precision, the one that maximizes the evidence is used.
    """
    network = TableNetwork(len(mean[0]), (), len(mean[1]), torch.Generator())
    for layer, (slopes, intercept) in (network.mean, mean), (network.log_precision, log_precision):
        layer.weight.data.copy_(slopes.T)
        layer.bias.data.copy_(intercept)
    network.log_precision.requires_grad_(False)

    prior_precision = 1.0 if prior is None else prior
    la = our_class("all", structure)(network, prior_precision=prior_precision)
    fit = fit_curvature(network, [rows.batch()], la.approximation)
    fitted = FittedModel(fit, Prior(la.prior_precision, la.prior_mean))
    if prior is None:
        fitted = maximize_evidence(fitted)
    la.fitted_model = fitted
    la.history = []
    return la
