"""The moments and draws of a linearized Laplace predictive, for one network or an ensemble."""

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
from .._network.calling import standard_modes
from .._network.inputs import Inputs
from .._network.network import Network
from .predictor import TensorTuple, require_result

# Which epistemic covariances are wanted: none, those between a row's targets, or all.
Covariance = Literal["none", "targets", "joint"]
# The name of a `Predictor` method that maps a chunk of rows to a tuple of tensors.
Method = Literal["marginals", "covariances", "whitened", "gradients", "summaries"]


def check_draws(n_samples: int) -> None:
    """Raise unless ``n_samples`` is a positive integer."""
    if not isinstance(n_samples, int | Integral) or n_samples < 1:
        raise ValueError(f"`n_samples` must be a positive integer, not {n_samples!r}.")


class Linearized(ABC):
    """Base class of models whose mean is linear in Gaussian weights, and so is a Gaussian process.

    Results have rows first and targets last. Wherever a method takes ``x``, that is one input or a
    loader. ``differentiable`` keeps the graph from the results to the inputs.
    """

    @property
    @abstractmethod
    def network(self) -> Network:
        """The network (of an ensemble, any one) whose formats of input and output apply."""

    @abstractmethod
    def over(self, batches: Iterable[Inputs], method: Method, differentiable: bool) -> TensorTuple:
        """Apply the ``Predictor`` method named ``method`` to all batches, and join the results.

        These are the mean, the noise variance and a third tensor that depends on the method, such
        as the epistemic variance for ``"marginals"``. ``"summaries"`` gives only one feature vector
        for each row.
        """

    @abstractmethod
    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[TensorTuple, MeanError]:
        """Return ``(mean, noise variance, epistemic variance)``, and a sampler of the mean's error.

        The sampler draws the epistemic error jointly over all the rows.
        """

    def moments(
        self, x: object, covariance: Covariance, differentiable: bool = False
    ) -> TensorTuple:
        """Return the linearized mean, the noise variance, and the epistemic (co)variance.

        The last is ``(..., K)`` if ``covariance`` is ``"none"``, and ``(..., K, K)`` for
        ``"targets"``. With ``"joint"``, all three are flat, in the order of the model's own output.
        """
        network = self.network
        batches = network.batches.read_inputs(x)
        if covariance == "none":
            return self.over(batches, "marginals", differentiable)
        if covariance != "joint":
            return self.over(batches, "covariances", differentiable)

        listed = repeatable(batches)
        rows = sum(map(network.batches.rows, listed))
        require_result(network, rows * max(rows, network.size), "The joint covariance")
        return self._joint(listed, differentiable)

    def _joint(self, batches: Iterable[Inputs], differentiable: bool) -> TensorTuple:
        """Return the flat mean and noise variance, and the covariance between all the outputs."""
        return self._flat(*self.over(batches, "whitened", differentiable))

    def _flat(self, mean: Tensor, variance: Tensor, vectors: Tensor) -> TensorTuple:
        """Flatten the moments in the model's output order, and form the covariance of all outputs.

        ``vectors`` ``(..., K, P)`` is a root of that covariance.
        """
        network = self.network
        outward = self.network.layout.outward
        require_result(network, mean.numel() ** 2, "The joint covariance")
        with standard_modes(network.device, mean.requires_grad or vectors.requires_grad):
            vectors = outward(vectors.movedim(-1, 0)).flatten(1)
            return outward(mean).flatten(), outward(variance).flatten(), vectors.T @ vectors

    def normal(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Return standard normal draws of ``shape``, or raise if they cannot fit in memory."""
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
    ) -> TensorTuple:
        """Return draws ``(S, ..., K)`` of the linearized mean, and the noise variance.

        The draws are correlated ``across_rows`` and ``across_targets`` only where asked.
        """
        network = self.network
        with standard_modes(network.device, differentiable and torch.is_grad_enabled()):
            if across_rows:
                batches = network.batches.read_inputs(x)
                check_draws(n_samples)
                moments, error = self.moments_and_error(batches, differentiable)
                mean, variance, epistemic = moments
                errors = error.draws(n_samples, generator, not across_targets)
                return self._around(mean, errors, epistemic), variance

            kind: Covariance = "targets" if across_targets else "none"
            mean, variance, epistemic = self.moments(x, kind, differentiable)
            noise = self.normal((n_samples, *mean.shape), generator)
            if not across_targets:
                return self._around(mean, epistemic.sqrt() * noise, epistemic), variance
            errors = torch.einsum("...kl,s...l->s...k", cholesky(epistemic), noise)
            return self._around(mean, errors, epistemic.diagonal(0, -2, -1)), variance

    def _around(self, mean: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
        """Return draws of the mean, given draws of its Gaussian error and that error's variance.

        This adds the errors to the mean. A subclass may need the variance to transform them.
        """
        return mean + errors
