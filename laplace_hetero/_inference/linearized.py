"""What follows from a Gaussian over a linearized mean, whether of one network or of several."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from .._math.linalg import cholesky
from .._math.mean_error import MeanError
from .._network.batches import repeatable
from .._network.calling import own_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .predictor import Parts, require_result

Covariance = Literal["none", "targets", "joint"]
Method = Literal["marginals", "covariances", "whitened", "gradients", "summaries"]


def check_draws(n_samples: int) -> None:
    """Raise unless ``n_samples`` can be a number of draws."""
    if not isinstance(n_samples, int | Integral) or n_samples < 1:
        raise ValueError(f"`n_samples` must be a positive integer, not {n_samples!r}.")


class Linearized(ABC):
    """Results are in the package's layout.

    Wherever a method takes ``x``, that is one input or a loader. ``differentiable`` keeps the graph
    from the results to the inputs.
    """

    @property
    @abstractmethod
    def network(self) -> Network:
        """The network that says how inputs and outputs are read."""

    @abstractmethod
    def over(self, batches: Iterable[Inputs], method: Method, differentiable: bool) -> Parts:
        """Return the mean, the noise variance, and what a ``Predictor``'s ``method`` gives last."""

    @abstractmethod
    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[Parts, MeanError]:
        """Return the three marginal moments, and the mean's error that the rows share."""

    def moments(self, x: object, covariance: Covariance, differentiable: bool = False) -> Parts:
        """Return the linearized mean, the noise variance, and the epistemic (co)variance.

        The last is ``(..., K)`` for ``"none"`` and ``(..., K, K)`` for ``"targets"``. With
        ``"joint"``, all three are flat, in the order of the model's own output.
        """
        network = self.network
        batches = network.batches.read_inputs(x)
        if covariance != "joint":
            method: Method = "marginals" if covariance == "none" else "covariances"
            return self.over(batches, method, differentiable)
        listed = repeatable(batches)
        rows = sum(map(network.batches.rows, listed))
        require_result(network, rows * max(rows, network.size), "The joint covariance")
        return self._joint(listed, differentiable)

    def _joint(self, batches: Iterable[Inputs], differentiable: bool) -> Parts:
        return self._flat(*self.over(batches, "whitened", differentiable))

    def _flat(self, mean: Tensor, variance: Tensor, vectors: Tensor) -> Parts:
        network = self.network
        outward = self.network.layout.outward
        require_result(network, mean.numel() ** 2, "The joint covariance")
        with own_modes(network.device, mean.requires_grad or vectors.requires_grad):
            vectors = outward(vectors.movedim(-1, 0)).flatten(1)
            return outward(mean).flatten(), outward(variance).flatten(), vectors.T @ vectors

    def normal(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Return standard normal draws ``(S, ...)``, unless they cannot fit in memory."""
        network = self.network
        check_draws(shape[0])
        network.require_draws(shape[0], math.prod(shape[1:]))
        empty = torch.empty(shape, dtype=network.dtype, device=network.device)
        return empty.normal_(generator=generator)

    def linearized_draws(
        self,
        x: object,
        n_samples: int,
        generator: torch.Generator | None,
        differentiable: bool,
        across_rows: bool,
        across_targets: bool,
    ) -> Parts:
        """Return draws ``(S, ..., K)`` of the linearized mean, and the noise variance.

        The draws are correlated ``across_rows`` and ``across_targets`` only where asked.
        """
        network = self.network
        with own_modes(network.device, differentiable and torch.is_grad_enabled()):
            if across_rows:
                batches = network.batches.read_inputs(x)
                check_draws(n_samples)
                (mean, variance, spread), error = self.moments_and_error(batches, differentiable)
                errors = error.draws(n_samples, generator, not across_targets)
                return self._around(mean, errors, spread), variance
            kind: Covariance = "targets" if across_targets else "none"
            mean, variance, spread = self.moments(x, kind, differentiable)
            noise = self.normal((n_samples, *mean.shape), generator)
            if not across_targets:
                return self._around(mean, spread.sqrt() * noise, spread), variance
            errors = torch.einsum("...kl,s...l->s...k", cholesky(spread), noise)
            return self._around(mean, errors, spread.diagonal(0, -2, -1)), variance

    def _around(self, mean: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
        """Return draws of the mean, for Gaussian ``errors`` of this ``variance``."""
        return mean + errors
