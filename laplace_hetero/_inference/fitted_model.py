"""A fit together with a prior: the evidence, the posterior and the predictions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor, nn

from .._math.linalg import cholesky
from .._math.predictive import HeteroscedasticPredictive, from_draws
from .._network.batches import Batch, observed, progress
from .._network.calling import own_modes
from .._network.copies import snapshot
from .._network.inputs import WithKeywords
from .._serving import freeze
from .._structures import Posterior
from .._structures.head_variance import HeadMoments, head_moments
from .._structures.reduced import ConditionedPosterior
from .._structures.widened import WidenedPosterior
from .fit import Fit
from .predictor import Parts, Predictor, TooWideError
from .prior import Prior

_METHODS = ("linearized", "sampling", "exact")
Covariance = Literal["none", "targets", "joint"]


def check_draws(n_samples: int) -> None:
    """Raise unless ``n_samples`` can be a number of draws."""
    if not isinstance(n_samples, int | Integral) or n_samples < 1:
        raise ValueError(f"`n_samples` must be a positive integer, not {n_samples!r}.")


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A Laplace approximation. It never changes, so threads may share it.

    What takes long to work out, such as the posterior's factor, is kept after its first use.
    Wherever a method takes ``x``, that is one input or a loader; ``differentiable`` keeps the
    graph from the results to the inputs.

    Attributes
    ----------
    shift : Tensor, optional
        A step ``(P,)`` in the weights, which moves the linearized mean.
    bias : Tensor, optional
        Such a step that is not taken, so that its effect's square adds to the epistemic variance.
    observations : Tensor, optional
        ``(M, P + 1)`` for the values that ``condition`` has seen: the mean's gradient and then the
        residual, both over the noise's standard deviation.
    """

    fit: Fit
    prior: Prior
    shift: Tensor | None = None
    bias: Tensor | None = None
    observations: Tensor | None = None

    def __post_init__(self) -> None:
        self.prior.check_lengths(self.sizes, self.fit.approximation.structure)

    def with_prior(self, precision: Tensor) -> "FittedModel":
        """Return the model under another prior precision, with gradients flowing to it."""
        return replace(self, prior=self.prior._replace(precision=precision))

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "FittedModel":
        """Return the model on another device or dtype; ``convert`` is as in ``Module.to``."""
        fit = self.fit
        with own_modes(fit.network.device):
            network = fit.network.with_module(
                snapshot(snapshot(fit.network.module)._apply(convert))
            )
            curvature = fit.approximation.empty_curvature(network, fit.curvature.groups)
            curvature.load(fit.curvature.sums, fit.curvature.basis)
            moved = replace(fit, network=network, curvature=curvature)
            return FittedModel(moved, self.prior.to(network.dtype, network.device))

    @property
    def sizes(self) -> list[int]:
        """The sizes of the covered parameter tensors; a subnetwork is one."""
        return self.fit.curvature.sizes

    @property
    def precision(self) -> Tensor:
        """The prior precision in float64, ``(1,)`` or ``(P,)``."""
        return self.prior.by_weight(self.sizes)

    @cached_property
    def _unconditioned(self) -> Posterior:
        network = self.fit.network
        with own_modes(network.device):
            scale = 1 / self.prior.temperature
            posterior = self.fit.curvature.posterior(self.precision, scale, network.dtype)
        return posterior if self.bias is None else WidenedPosterior(posterior, self.bias)

    @cached_property
    def posterior(self) -> Posterior:
        """The factored Gaussian over the covered weights."""
        if self.observations is None:
            return self._unconditioned
        network, base = self.fit.network, self._unconditioned
        with own_modes(network.device):
            vectors = base.whiten(self.observations[:, :-1].to(network.dtype)).double()
            return ConditionedPosterior(base, vectors, self.observations[:, -1], network.dtype)

    @property
    def total_shift(self) -> Tensor | None:
        """The step in the weights that moves the linearized mean, observations included."""
        if not isinstance(posterior := self.posterior, ConditionedPosterior):
            return self.shift
        return posterior.shift if self.shift is None else self.shift + posterior.shift

    def condition(self, batch: Batch) -> "FittedModel":
        """Return the model after Gaussian conditioning on more rows, under the network's noise."""
        network = self.fit.network
        found = [] if self.observations is None else [self.observations]
        with own_modes(network.device), self.fit.tracers.lend() as tracer:
            predictor = Predictor(tracer, self._unconditioned, self.shift, lambda: None)
            for x, y, weight in network.batches.read_checked([batch]):
                mean, noise, gradients = predictor.over_chunks([x], predictor.gradients)
                y, weight = observed(y, weight, mean.double())
                scale = ((1 if weight is None else weight) / noise.double()).sqrt().unsqueeze(-1)
                rows = (scale * torch.cat([gradients, (y - mean).unsqueeze(-1)], -1)).flatten(0, -2)
                found.append(rows[scale.flatten() > 0])
            result = replace(self, observations=torch.cat(found))
        vars(result)["_unconditioned"] = self._unconditioned  # It need not be factored again.
        return result

    @property
    def log_likelihood(self) -> float:
        """The tempered log-likelihood of the fitted rows, constants included."""
        totals, family = self.fit.totals, self.fit.approximation.family
        return -(totals.loss + totals.n_values * family.constant) / self.prior.temperature

    def log_det(self) -> Tensor:
        """Return the log-determinant of the posterior precision, in float64."""
        with own_modes(self.fit.network.device, torch.is_grad_enabled()):
            return self.fit.curvature.logdet(self.precision, 1 / self.prior.temperature)

    def prior_offset(self) -> Tensor:
        """Return the covered weights minus the prior mean, ``(P,)`` in float64."""
        return self.fit.network.vector().double() - self.prior.mean

    def log_evidence(self) -> Tensor:
        """Return the Laplace approximation to the log marginal likelihood, in float64."""
        offset = self.prior_offset()
        precision = self.precision.expand(len(offset))
        penalty = self.log_det() - precision.log().sum() + (precision * offset.square()).sum()
        return self.log_likelihood - 0.5 * penalty

    def effective_parameters(self) -> Tensor:
        """Return the sum of ``1 - prior * posterior variance`` under each prior precision."""
        with own_modes(self.fit.network.device, grad=True):
            precision = self.prior.precision.detach().double().clone().requires_grad_()
            (variances,) = torch.autograd.grad(self.with_prior(precision).log_det(), precision)
            counts = self.prior.group_sums(torch.ones_like(self.prior_offset()), self.sizes)
            return (counts - precision.detach() * variances).clamp(min=0)

    def square_norm(self, weights: Tensor) -> Tensor:
        """Return the squared distance of covered weights from the mean, under the posterior."""
        offset = (weights - self.fit.network.vector()).double()
        return self.fit.curvature.quadratic_form(offset, self.precision, 1 / self.prior.temperature)

    @cached_property
    def _head_moments(self) -> HeadMoments | None:
        network = self.fit.network
        if network.sole_head is None or self.total_shift is not None or self.bias is not None:
            return None
        head = network.head(network.sole_head)
        with own_modes(network.device):
            return head_moments(self.posterior, head.link, head.linear.weight, head.linear.bias)

    @contextmanager
    def predictor(self, differentiable: bool = False) -> Iterator[Predictor]:
        """Yield a predictor for this thread, in the modes that the network runs in."""
        grad = differentiable and torch.is_grad_enabled()
        with own_modes(self.fit.network.device, grad), self.fit.tracers.lend() as tracer:
            yield Predictor(tracer, self.posterior, self.total_shift, lambda: self._head_moments)

    def predict(
        self,
        x: object,
        method: str = "linearized",
        n_samples: int = 30,
        generator: torch.Generator | None = None,
        progress_bar: bool = False,
        differentiable: bool = False,
    ) -> HeteroscedasticPredictive:
        """Return each target's predictive distribution, by one of the three methods."""
        if method not in _METHODS:
            raise ValueError(f"`method` must be one of {_METHODS}, not {method!r}.")
        check_draws(n_samples)
        family = self.fit.approximation.family
        over_draws = progress_bar and method == "sampling" and isinstance(x, Tensor)
        batches = self.fit.network.batches.read_inputs(x)
        shown = progress(batches, progress_bar and not over_draws, "Predicting")
        with self.predictor(differentiable) as predictor:
            if method == "linearized":
                parts = predictor.over_chunks(shown, predictor.marginals)
                return HeteroscedasticPredictive(*parts, df=family.df)
            if method == "exact":
                result = predictor.exact(shown).predictive(family)
            else:
                offsets = self.weight_offsets(n_samples, generator)
                means, variances = predictor.sampled(shown, offsets, over_draws)
                result = from_draws(means, variances, family)
            if not result.variance.isfinite().all():
                raise TooWideError(f'The moments of method="{method}"')
            return result

    def moments(self, x: object, covariance: Covariance, differentiable: bool = False) -> Parts:
        """Return the linearized mean, the noise variance, and the epistemic (co)variance.

        The last is ``(..., K)`` for ``"none"`` and ``(..., K, K)`` for ``"targets"``. With
        ``"joint"``, all three are flattened over rows and targets.
        """
        batches = self.fit.network.batches.read_inputs(x)
        with self.predictor(differentiable) as predictor:
            if covariance == "joint":
                return predictor.joint(batches)
            method = predictor.marginals if covariance == "none" else predictor.covariances
            return predictor.over_chunks(batches, method)

    def whitened(self, x: object, differentiable: bool = False) -> Parts:
        """Return the mean, the noise, and a root ``(..., K, P)`` of the joint covariance."""
        with self.predictor(differentiable) as predictor:
            return predictor.over_chunks(
                self.fit.network.batches.read_inputs(x), predictor.whitened
            )

    def normal(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Return standard normal draws ``(S, ...)``, unless they cannot fit in memory."""
        network = self.fit.network
        check_draws(shape[0])
        network.require_draws(shape[0], math.prod(shape[1:]))
        empty = torch.empty(shape, dtype=network.dtype, device=network.device)
        return empty.normal_(generator=generator)

    def weight_offsets(self, n_samples: int, generator: torch.Generator | None) -> Tensor:
        """Return centred draws of the covered weights, ``(S, P)``."""
        with own_modes(self.fit.network.device):
            return self.posterior.colour(self.normal((n_samples, sum(self.sizes)), generator))

    def network_draws(
        self, x: object, n_samples: int, generator: torch.Generator | None, differentiable: bool
    ) -> Parts:
        """Return the mean and the noise variance of drawn networks, each ``(S, ..., K)``."""
        with self.predictor(differentiable) as predictor:
            offsets = self.weight_offsets(n_samples, generator)
            return predictor.sampled(self.fit.network.batches.read_inputs(x), offsets, False)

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
        with own_modes(self.fit.network.device, differentiable and torch.is_grad_enabled()):
            if across_rows:
                mean, variance, vectors = self.whitened(x, differentiable)
                targets, size = vectors.shape[-2:]
                self.fit.network.require_draws(n_samples, mean.numel())
                noise = self.normal((n_samples, 1 if across_targets else targets, size), generator)
                offsets = torch.einsum("...kp,skp->s...k", vectors, noise.expand(-1, targets, -1))
                return mean + offsets, variance
            kind: Covariance = "targets" if across_targets else "none"
            mean, variance, spread = self.moments(x, kind, differentiable)
            noise = self.normal((n_samples, *mean.shape), generator)
            if not across_targets:
                return mean + spread.sqrt() * noise, variance
            return mean + torch.einsum("...kl,s...l->s...k", cholesky(spread), noise), variance

    def freeze(self) -> nn.Module:
        """Return a plain module from ``x`` to the three linearized moments."""
        network = self.fit.network
        example = network.example()
        assert not isinstance(example, WithKeywords)
        return freeze(network, self.posterior, example, self.total_shift)
