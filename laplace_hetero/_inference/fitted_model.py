"""A fit together with a prior: the evidence, the posterior and the predictions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from .._math.builders import from_draws, with_error
from .._math.mean_error import PILOTS, MeanError, fixed_normal
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import progress
from .._network.calling import own_modes
from .._network.copies import replicate
from .._network.inputs import Inputs
from .._network.network import Network
from .._serving import freeze
from .._structures import Posterior
from .._structures.head_variance import HeadMoments, head_moments
from .._structures.reduced import ConditionedPosterior
from .._structures.widened import WidenedPosterior
from .chain_route import ChainRoute, confirmed_route
from .fit import Fit
from .linearized import Linearized, Method, check_draws
from .predictor import Kept, Noise, Parts, Predictor, TooWideError
from .prior import Prior
from .weight_draws import WeightDraws

_METHODS = ("linearized", "sampling", "exact")
# A chain's route copies or inverts any posterior but kron, which pays only up to so many weights.
_FEW_WEIGHTS = 2000


@dataclass(frozen=True, eq=False)
class FittedModel(Linearized):
    """A Laplace approximation. It never changes, so threads may share it.

    What takes long to work out, such as the posterior's factor, is kept after its first use.

    Attributes
    ----------
    shift : Tensor, optional
        A step ``(P,)`` in the weights, which moves the linearized mean.
    bias : Tensor, optional
        Such a step that is not taken, so that its effect's square adds to the epistemic variance.
    observations : Tensor, optional
        ``(M, P + 1)`` for the values that ``condition`` has seen: the mean's gradient and then the
        residual, both over the noise's standard deviation.
    scale : float
        A factor on the posterior's covariance.
    """

    fit: Fit
    prior: Prior
    shift: Tensor | None = None
    bias: Tensor | None = None
    observations: Tensor | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.prior.check_lengths(self.sizes, self.fit.approximation.structure)

    @property
    def network(self) -> Network:
        return self.fit.network

    def with_prior(self, precision: Tensor) -> "FittedModel":
        """Return the model under another prior precision, with gradients flowing to it."""
        return replace(self, prior=self.prior._replace(precision=precision))

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "FittedModel":
        """Return the model on another device or dtype; ``convert`` is as in ``Module.to``."""
        fit = self.fit
        with own_modes(fit.network.device):
            network = fit.network.converted(convert)
            curvature = fit.approximation.empty_curvature(network, fit.curvature.groups)
            curvature.load(fit.curvature.sums, fit.curvature.basis)
            shift, bias, observations = (
                None if part is None else part.to(network.device)
                for part in (self.shift, self.bias, self.observations)
            )
            moved = replace(fit, network=network, curvature=curvature)
            prior = self.prior.to(network.dtype, network.device)
            return FittedModel(moved, prior, shift, bias, observations, self.scale)

    @property
    def sizes(self) -> list[int]:
        """The sizes of the covered parameter tensors; a subnetwork is one."""
        return self.fit.curvature.sizes

    @property
    def precision(self) -> Tensor:
        """The prior precision in float64, ``(1,)`` or ``(P,)``."""
        return self.prior.by_weight(self.sizes)

    @cached_property
    def unconditioned(self) -> Posterior:
        """The posterior before any ``observations``."""
        network = self.fit.network
        with own_modes(network.device):
            share = 1 / (self.prior.temperature * self.scale)
            posterior = self.fit.curvature.posterior(
                self.precision / self.scale, share, network.dtype
            )
        return posterior if self.bias is None else WidenedPosterior(posterior, self.bias)

    @cached_property
    def posterior(self) -> Posterior:
        """The factored Gaussian over the covered weights."""
        if self.observations is None:
            return self.unconditioned
        network = self.fit.network
        base = self.unconditioned
        with own_modes(network.device):
            vectors = base.whiten(self.observations[:, :-1].to(network.dtype)).double()
            return ConditionedPosterior(base, vectors, self.observations[:, -1], network.dtype)

    @property
    def total_shift(self) -> Tensor | None:
        """The step in the weights that moves the linearized mean, observations included."""
        if not isinstance(posterior := self.posterior, ConditionedPosterior):
            return self.shift
        return posterior.shift if self.shift is None else self.shift + posterior.shift

    def gradients(self, x: Inputs, noise: Noise) -> Parts:
        """Return the mean before any conditioning, the noise, and the mean's gradients."""
        with own_modes(self.network.device), self.fit.tracers.lend() as tracer:
            predictor = Predictor(tracer, self.unconditioned, self.shift, lambda: None, noise)
            return predictor.over_chunks([x], predictor.gradients)

    def condition(self, gradients: Tensor, residuals: Tensor, precision: Tensor) -> "FittedModel":
        """Return the model after Gaussian conditioning on the residuals of that mean."""
        found = [] if self.observations is None else [self.observations]
        rows = precision.sqrt().unsqueeze(-1) * torch.cat([gradients, residuals.unsqueeze(-1)], -1)
        result = replace(self, observations=torch.cat([*found, rows[precision > 0]]))
        vars(result)["unconditioned"] = self.unconditioned  # It need not be factored again.
        return result

    @property
    def log_likelihood(self) -> float:
        """The tempered log-likelihood of the fitted rows, constants included."""
        totals = self.fit.totals
        family = self.fit.approximation.family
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

    def _new_chain_route(self) -> ChainRoute | None:
        if self.network.is_natural or self.total_shift is not None:
            return None
        with self.predictor(noise=torch.clone) as predictor:
            return confirmed_route(predictor)

    @cached_property
    def chain_route(self) -> ChainRoute | None:
        """The route without autograd, if the network is a multilayer perceptron that suits it."""
        is_light = self.fit.approximation.structure == "kron" or self.network.size <= _FEW_WEIGHTS
        return self._new_chain_route() if is_light else None

    @contextmanager
    def predictor(
        self, differentiable: bool = False, noise: Noise = None, kept: Kept | None = None
    ) -> Iterator[Predictor]:
        """Yield a predictor for this thread, in the modes that the network runs in."""
        grad = differentiable and torch.is_grad_enabled()
        with own_modes(self.fit.network.device, grad), self.fit.tracers.lend() as tracer:
            yield Predictor(
                tracer, self.posterior, self.total_shift, lambda: self._head_moments, noise, kept
            )

    @property
    def root_size(self) -> int:
        """The number of columns in the posterior's root."""
        return sum(self.sizes) + (self.bias is not None)

    def pilots(self) -> Tensor:
        """Return white noise ``(PILOTS, root_size)`` for the draws that show which rows are alike.

        They leave out the ``bias``. It can dwarf the rest, and would make distant rows look alike.
        """
        like = torch.empty(0, dtype=self.network.dtype, device=self.network.device)
        noise = fixed_normal((PILOTS, sum(self.sizes)), like)
        return torch.nn.functional.pad(noise, (0, self.root_size - noise.shape[1]))

    def weight_draws(self, kept: Kept, mean: Tensor, differentiable: bool) -> WeightDraws:
        """Return the source of the draws for rows that have this ``mean``."""
        separates = kept.by_target and self.bias is None
        lend = partial(self.predictor, differentiable)
        return WeightDraws(lend, kept, mean.shape, self.root_size, separates, self.pilots)

    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[Parts, MeanError]:
        kept = Kept()
        mean, noise, variance = self.over(batches, "marginals", differentiable, None, kept)
        error = MeanError(self.weight_draws(kept, mean, differentiable), variance)
        return (mean, noise, variance), error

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
        if method == "linearized":
            parts, error = self.moments_and_error(shown, differentiable)
            return with_error(HeteroscedasticPredictive(*parts, df=family.df), error)
        kept = Kept()
        with self.predictor(differentiable, kept=kept) as predictor:
            if method == "exact":
                outputs = predictor.exact(shown)
                result = outputs.predictive(family)
                variance = outputs.linearized_variance()
                # The rows are correlated as in the linearized network.
                gain = (result.epistemic_variance / variance).nan_to_num(posinf=0).detach().sqrt()
                draws = self.weight_draws(kept, result.mean, differentiable)
                result = with_error(result, MeanError(draws, variance, gain))
            else:
                offsets = self.weight_offsets(n_samples, generator)
                means, variances = predictor.sampled(shown, offsets, over_draws)
                result = from_draws(means, variances, family)
            if not result.variance.isfinite().all():
                raise TooWideError(f'The moments of method="{method}"')
            return result

    def over(
        self,
        batches: Iterable[Inputs],
        method: Method,
        differentiable: bool,
        noise: Noise = None,
        kept: Kept | None = None,
    ) -> Parts:
        with self.predictor(differentiable, noise, kept) as predictor:
            return predictor.over_chunks(batches, getattr(predictor, method))

    def of_batch(
        self, x: Inputs, method: Method, differentiable: bool, noise: Noise, kept: Kept | None
    ) -> Parts:
        """As ``over`` for one batch, by the route without autograd where that is quicker."""
        is_single = method == "covariances" and self.fit.n_targets == 1
        if (method == "marginals" or is_single) and self.chain_route is not None:
            parts = self.chain_route.marginals(x, noise, kept)
            if parts is not None:
                return parts if method == "marginals" else (*parts[:2], parts[2].unsqueeze(-1))
        return self.over([x], method, differentiable, noise, kept)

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

    def freeze(self) -> nn.Module:
        """Return a plain module from ``x`` to the three linearized moments."""
        route = self._new_chain_route()
        if route is not None:
            return replicate(route.module, lambda tensor: tensor.detach().clone())
        return freeze(self.network, self.posterior, self.total_shift)
