"""What all members share: each is a Laplace object over a ``TableNetwork``."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._calibration.pooling import Opinion, joined, pooled, pooled_alike, stacked
from .._host.base import HeteroLaplace
from .._host.registration import our_class
from .._inference.fitted_model import FittedModel
from .._inference.fitting import fit_curvature
from .._inference.prior import Prior
from .._inference.prior_search import maximize_evidence
from .network import TableNetwork
from .rows import Rows


def _average_kernel(kernels: Iterable[Tensor], weights: Tensor) -> Tensor:
    """Return the weighted average of kernels, each in units of its own spread."""
    scaled = [own / (own.diagonal().mean() - own.mean()).clamp(min=1e-12) for own in kernels]
    return torch.tensordot(weights, torch.stack(scaled), 1)


class Kind(Protocol):
    """Members that are built alike, with their weights ``(M,)`` among themselves."""

    @property
    def members(self) -> list[HeteroLaplace]: ...

    @property
    def weights(self) -> Tensor: ...

    def __call__(self, x: Tensor, /) -> Opinion:
        """Return the members' stacked opinions of float64 features."""

    def inputs(self, x: Tensor, member: int) -> Tensor:
        """Return what a member's Laplace object takes for these features."""

    def kernel(self, x: Tensor) -> Tensor:
        """Return the kernel of the gradients in all the weights."""


class Trained(NamedTuple):
    """A kind, and for each of the first folds the opinion of members that have not seen it."""

    kind: Kind
    held_out: list[Opinion]


class Members(NamedTuple):
    """The kinds, with their weights in the location and in the noise, each ``(J,)``."""

    kinds: list[Kind]
    weights: Tensor
    noise_weights: Tensor

    @property
    def laplace_objects(self) -> list[HeteroLaplace]:
        return [la for kind in self.kinds for la in kind.members]

    @property
    def member_weights(self) -> Tensor:
        parts = (weight * kind.weights for weight, kind in zip(self.weights, self.kinds))
        return torch.cat([self.weights[:0], *parts])

    def together(self, x: Tensor) -> Opinion:
        kinds = stacked([pooled_alike(kind(x), kind.weights) for kind in self.kinds])
        return pooled(kinds, self.weights, self.noise_weights)

    def kernel(self, x: Tensor) -> Tensor:
        return _average_kernel((kind.kernel(x) for kind in self.kinds), self.weights)

    def apart(self, x: Tensor) -> list[Opinion]:
        each = joined([kind(x) for kind in self.kinds])
        return [each.take(index) for index in range(len(each.location))]

    def opinions(self, x: Tensor, apart: bool) -> list[Opinion]:
        return self.apart(x) if apart else [self.together(x)]


def opinion_of(la: HeteroLaplace, x: Tensor) -> Opinion:
    """Return a member's linearized prediction."""
    network = la.model
    assert isinstance(network, TableNetwork)
    mean, precision, jacobian = network.linearized(x)
    zeros = torch.zeros_like(mean)
    roots = la.fitted_model.posterior.roots(jacobian) if len(x) else ()
    variances = [root.values.square().sum(-1).squeeze(1) for root in roots]
    return Opinion(mean, -precision.log(), zeros, torch.cat(variances) if len(x) else zeros, zeros)


class Networks(NamedTuple):
    """Members that read the features directly, or through a ``projection``."""

    members: list[HeteroLaplace]
    weights: Tensor
    projection: Tensor | None = None

    def __call__(self, x: Tensor) -> Opinion:
        x = self.inputs(x, 0)
        return stacked([opinion_of(la, x) for la in self.members])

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
    """Return the posterior of a linear mean, under a noise that counts as known.

    Both layers come as slopes ``(D, K)`` and intercepts. Without a ``prior`` precision, the
    evidence sets one.
    """
    network = TableNetwork(len(mean[0]), (), len(mean[1]), torch.Generator())
    for layer, (slopes, intercept) in (network.mean, mean), (network.log_precision, log_precision):
        layer.weight.data.copy_(slopes.T)
        layer.bias.data.copy_(intercept)
    network.log_precision.requires_grad_(False)
    la = our_class("all", structure)(network, prior_precision=1.0 if prior is None else prior)
    fit = fit_curvature(network, [rows.batch()], la.approximation)
    fitted = FittedModel(fit, Prior(la.prior_precision, la.prior_mean))
    la.fitted_model = maximize_evidence(fitted) if prior is None else fitted
    la.history = []
    return la
