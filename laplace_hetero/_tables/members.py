"""The ensemble's members, and how their predictions are pooled.

Each member is a Laplace object over a ``TableNetwork``. Members that are built alike form a *kind*:
the narrow networks, the wide networks or the linear model. The ensemble averages the kinds' medians
with one set of weights, and their log-variances and skews with another.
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
    """Return the weighted average of kernel matrices, after scaling them to a common size.

    Each is divided by the mean of its diagonal minus the mean of all its entries.
    """
    scaled = [
        kernel / (kernel.diagonal().mean() - kernel.mean()).clamp(min=1e-12) for kernel in kernels
    ]
    return torch.tensordot(weights, torch.stack(scaled), 1)


class Kind(Protocol):
    """A group of ``M`` ensemble members of one type, such as the wide networks.

    ``members`` has their Laplace objects, and their ``weights`` ``(M,)`` sum to 1.
    """

    @property
    def members(self) -> list[HeteroLaplace]: ...

    @property
    def weights(self) -> Tensor: ...

    def __call__(self, x: Tensor, /) -> MemberPrediction:
        """Return the ``M`` members' predictions ``(M, N, K)`` for float64 features ``(N, D)``."""

    def inputs(self, x: Tensor, member: int) -> Tensor:
        """Map the features ``x`` to what the Laplace object of ensemble member ``member`` takes.

        That is the features, their principal components, or a network's last hidden activations.
        """

    def kernel(self, x: Tensor) -> Tensor:
        """Return these ensemble members' neural tangent kernel ``(N, N)`` at the features ``x``.

        It holds the inner products of the point predictions' gradients in all the weights.
        """


class TrainedKind(NamedTuple):
    """A trained group of ensemble members of one type, with its out-of-fold predictions.

    ``held_out`` has one prediction for each fold that was left out, in the folds' order.
    """

    kind: Kind
    held_out: list[MemberPrediction]


class Members(NamedTuple):
    """The ensemble: ``J`` groups of models (narrow networks, wide networks, a linear model).

    The groups' point predictions and epistemic variances are averaged with ``weights`` ``(J,)``,
    and their noise log-variances and skews with ``noise_weights`` ``(J,)``.
    """

    kinds: list[Kind]
    weights: Tensor
    noise_weights: Tensor

    @property
    def laplace_objects(self) -> list[HeteroLaplace]:
        return [la for kind in self.kinds for la in kind.members]

    @property
    def member_weights(self) -> Tensor:
        """Each model's weight in the ensemble's point prediction.

        The order is that of ``laplace_objects``.
        """
        parts = (weight * kind.weights for weight, kind in zip(self.weights, self.kinds))
        return torch.cat([self.weights[:0], *parts])

    def pooled_prediction(self, x: Tensor) -> MemberPrediction:
        """Return the ensemble's prediction, averaged among models of one type, then over types."""
        kinds = stacked([pooled_alike(kind(x), kind.weights) for kind in self.kinds])
        return pooled(kinds, self.weights, self.noise_weights)

    def kernel(self, x: Tensor) -> Tensor:
        """Return the ensemble's neural tangent kernel ``(N, N)``, averaged over its model types."""
        return _average_kernel((kind.kernel(x) for kind in self.kinds), self.weights)

    def member_predictions(self, x: Tensor) -> list[MemberPrediction]:
        """Return one prediction for each member."""
        each = joined([kind(x) for kind in self.kinds])
        return [each.take(index) for index in range(len(each.location))]

    def predictions(self, x: Tensor, per_member: bool) -> list[MemberPrediction]:
        """Return a list of each model's prediction if ``per_member``, else of the ensemble's."""
        if per_member:
            return self.member_predictions(x)
        return [self.pooled_prediction(x)]


def member_prediction(la: HeteroLaplace, x: Tensor) -> MemberPrediction:
    """Return one ensemble member's linearized Laplace prediction for the inputs ``x``.

    The result's fields for the noise's skew and for the variance between members are zero.
    """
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
    """A group of ensemble members of one type: the narrow networks, or the one linear model.

    They read the features directly, or times a ``projection`` onto principal axes. ``weights``
    averages their predictions.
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

    ``mean`` and ``log_precision`` are the linear maps to the targets' mean and to the noise's
    log-precision, each a pair of slopes ``(D, K)`` and intercepts ``(K,)``. Without a ``prior``
    precision, the one that maximizes the evidence is used.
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
