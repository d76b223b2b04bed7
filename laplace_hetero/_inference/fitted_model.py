"""A fitted curvature together with a prior: the evidence, the posterior and the predictions."""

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
from .._network.calling import standard_modes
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
from .predictor import Noise, PredictedRows, Predictor, TensorTuple, TooWideError
from .prior import Prior
from .weight_draws import WeightDraws

_METHODS = ("linearized", "sampling", "exact")
# The most weights for which a `ChainRoute` is built. It must copy or invert any posterior that is
# not Kronecker-factored, which does not pay for more.
_FEW_WEIGHTS = 2000


def _on_device(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device)


@dataclass(frozen=True, eq=False)
class FittedModel(Linearized):
    """A Laplace approximation: a network with its summed curvature (``fit``), and a ``prior``.

    It is immutable, so threads may share it. ``J`` below is the mean's Jacobian in the weights.
    Costly results, such as the posterior's factorization, are cached on first use.

    Attributes
    ----------
    shift : Tensor, optional
        A step ``(P,)`` in the weights, which moves the linearized mean by ``J shift``.
    bias : Tensor, optional
        A step ``(P,)`` that leaves the mean alone, and adds ``(J bias)^2`` to the epistemic
        variance.
    observations : Tensor, optional
        ``(M, P + 1)``, one row for each value that ``condition`` has seen: the mean's gradient and
        then the residual, both divided by the noise's standard deviation.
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
        with standard_modes(fit.network.device):
            network = fit.network.converted(convert)
            curvature = fit.approximation.empty_curvature(network, fit.curvature.groups)
            curvature.load(fit.curvature.sums, fit.curvature.basis)
            shift = _on_device(self.shift, network.device)
            bias = _on_device(self.bias, network.device)
            observations = _on_device(self.observations, network.device)
            moved = replace(fit, network=network, curvature=curvature)
            prior = self.prior.to(network.dtype, network.device)
            return FittedModel(moved, prior, shift, bias, observations, self.scale)

    @property
    def sizes(self) -> list[int]:
        """The sizes of the parameter tensors under the posterior; a subnetwork counts as one."""
        return self.fit.curvature.sizes

    @property
    def precision(self) -> Tensor:
        """The prior precision in float64, ``(1,)`` or ``(P,)``."""
        return self.prior.by_weight(self.sizes)

    @cached_property
    def unconditioned(self) -> Posterior:
        """The weight posterior from the training data alone, before conditioning on new values."""
        network = self.fit.network
        with standard_modes(network.device):
            curvature_scale = 1 / (self.prior.temperature * self.scale)
            posterior = self.fit.curvature.posterior(
                self.precision / self.scale, curvature_scale, network.dtype
            )
        if self.bias is None:
            return posterior
        return WidenedPosterior(posterior, self.bias)

    @cached_property
    def posterior(self) -> Posterior:
        """The Gaussian weight posterior, conditioned on any values observed after the fit."""
        if self.observations is None:
            return self.unconditioned
        network = self.fit.network
        base = self.unconditioned
        with standard_modes(network.device):
            vectors = base.whiten(self.observations[:, :-1].to(network.dtype)).double()
            return ConditionedPosterior(base, vectors, self.observations[:, -1], network.dtype)

    @property
    def total_shift(self) -> Tensor | None:
        """The step from the trained weights at which the linearized mean is evaluated, or None.

        It adds the stored ``shift`` and the update from conditioning on values observed after the
        fit.
        """
        posterior = self.posterior
        if not isinstance(posterior, ConditionedPosterior):
            return self.shift
        if self.shift is None:
            return posterior.shift
        return self.shift + posterior.shift

    def gradients(self, x: Inputs, noise: Noise) -> TensorTuple:
        """Return the predicted mean, the noise, and the mean's gradients in the weights, for ``x``.

        The mean leaves out any conditioning on values observed after the fit. ``noise`` is the
        noise model of a network that predicts only a mean.
        """
        with standard_modes(self.network.device), self.fit.tracers.lend() as tracer:
            predictor = Predictor(tracer, self.unconditioned, self.shift, lambda: None, noise)
            return predictor.over_chunks([x], predictor.gradients)

    def condition(self, gradients: Tensor, residuals: Tensor, precision: Tensor) -> "FittedModel":
        """Return the model with its weight posterior conditioned on newly observed target values.

        ``gradients`` ``(..., P)`` are those of the predicted mean in the weights. ``residuals`` are
        measured from the mean before this or any earlier conditioning. ``precision`` is the values'
        noise precision, and 0 skips a value.
        """
        earlier = [] if self.observations is None else [self.observations]
        rows = precision.sqrt().unsqueeze(-1) * torch.cat([gradients, residuals.unsqueeze(-1)], -1)
        result = replace(self, observations=torch.cat([*earlier, rows[precision > 0]]))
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
        with standard_modes(self.fit.network.device, torch.is_grad_enabled()):
            return self.fit.curvature.logdet(self.precision, 1 / self.prior.temperature)

    def prior_offset(self) -> Tensor:
        """Return the posterior mean of the weights minus their prior mean, in float64."""
        return self.fit.network.vector().double() - self.prior.mean

    def log_evidence(self) -> Tensor:
        """Return the Laplace approximation to the log marginal likelihood, in float64."""
        offset = self.prior_offset()
        precision = self.precision.expand(len(offset))
        penalty = self.log_det() - precision.log().sum() + (precision * offset.square()).sum()
        return self.log_likelihood - 0.5 * penalty

    def effective_parameters(self) -> Tensor:
        """Return MacKay's effective number of parameters, for each entry of the prior precision.

        It sums ``1 - prior precision * posterior variance`` over the weights that share the entry.
        The variances are the gradient of the log-determinant in the prior precision.
        """
        with standard_modes(self.fit.network.device, grad=True):
            precision = self.prior.precision.detach().double().clone().requires_grad_()
            (variances,) = torch.autograd.grad(self.with_prior(precision).log_det(), precision)
            counts = self.prior.group_sums(torch.ones_like(self.prior_offset()), self.sizes)
            return (counts - precision.detach() * variances).clamp(min=0)

    def square_norm(self, weights: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance of ``weights`` from the posterior's mean."""
        offset = (weights - self.fit.network.vector()).double()
        return self.fit.curvature.quadratic_form(offset, self.precision, 1 / self.prior.temperature)

    @cached_property
    def _head_moments(self) -> HeadMoments | None:
        """A module that gives the linearized predictive moments in closed form, or None.

        It requires a posterior over one ``NaturalHeteroscedasticHead`` alone, and no correction of
        the mean or the variance by a step in the weights.
        """
        network = self.fit.network
        if network.sole_head is None or self.total_shift is not None or self.bias is not None:
            return None
        head = network.head(network.sole_head)
        with standard_modes(network.device):
            return head_moments(self.posterior, head.link, head.linear.weight, head.linear.bias)

    def _new_chain_route(self) -> ChainRoute | None:
        """Build the autograd-free predictor of an MLP, or return None if it does not apply."""
        if self.network.is_natural or self.total_shift is not None:
            return None
        with self.predictor(noise=torch.clone) as predictor:
            return confirmed_route(predictor)

    @cached_property
    def chain_route(self) -> ChainRoute | None:
        """The autograd-free predictor for a multilayer perceptron, or None if it does not apply."""
        is_light = self.fit.approximation.structure == "kron" or self.network.size <= _FEW_WEIGHTS
        if not is_light:
            return None
        return self._new_chain_route()

    @contextmanager
    def predictor(
        self, differentiable: bool = False, noise: Noise = None, kept: PredictedRows | None = None
    ) -> Iterator[Predictor]:
        """Yield a ``Predictor`` for this thread alone, with autocast and inference mode off.

        Gradients are on only if ``differentiable``. ``noise`` is the noise model of a network that
        predicts only a mean, and ``kept`` collects the predicted rows for later joint draws.
        """
        grad = differentiable and torch.is_grad_enabled()
        with standard_modes(self.fit.network.device, grad), self.fit.tracers.lend() as tracer:
            yield Predictor(
                tracer, self.posterior, self.total_shift, lambda: self._head_moments, noise, kept
            )

    @property
    def root_size(self) -> int:
        """The number of standard normal values that one posterior draw of the weights takes.

        That is ``P``, plus one if the covariance has the extra rank-one term ``bias bias^T``.
        """
        return sum(self.sizes) + (self.bias is not None)

    def pilots(self) -> Tensor:
        """Return the standard normal noise of a few fixed weight draws, one draw in each row.

        The predictions under these draws estimate the correlations between data rows. If the
        covariance has the extra rank-one term ``bias bias^T``, its column is zero: that term can
        dwarf the rest of the posterior, and would make distant rows look correlated.
        """
        like = torch.empty(0, dtype=self.network.dtype, device=self.network.device)
        noise = fixed_normal((PILOTS, sum(self.sizes)), like)
        return torch.nn.functional.pad(noise, (0, self.root_size - noise.shape[1]))

    def weight_draws(self, kept: PredictedRows, mean: Tensor, differentiable: bool) -> WeightDraws:
        """Return a sampler of the linearized mean's posterior error, jointly over predicted rows.

        ``kept`` has those rows' inputs or Jacobians, and their predicted ``mean`` gives the shape.
        """
        separates = kept.by_target and self.bias is None
        lend = partial(self.predictor, differentiable)
        return WeightDraws(lend, kept, mean.shape, self.root_size, separates, self.pilots)

    def moments_and_error(
        self, batches: Iterable[Inputs], differentiable: bool
    ) -> tuple[TensorTuple, MeanError]:
        kept = PredictedRows()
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
        """Return each target's predictive distribution: "linearized", "sampling" or "exact"."""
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

        kept = PredictedRows()
        with self.predictor(differentiable, kept=kept) as predictor:
            if method == "exact":
                outputs = predictor.exact(shown)
                result = outputs.predictive(family)
                variance = outputs.linearized_variance()
                # The rows are correlated as in the linearized network.
                ratio = (result.epistemic_variance / variance).nan_to_num(posinf=0)
                gain = ratio.detach().sqrt()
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
        kept: PredictedRows | None = None,
    ) -> TensorTuple:
        with self.predictor(differentiable, noise, kept) as predictor:
            return predictor.over_chunks(batches, getattr(predictor, method))

    def of_batch(
        self,
        x: Inputs,
        method: Method,
        differentiable: bool,
        noise: Noise,
        kept: PredictedRows | None,
    ) -> TensorTuple:
        """Apply the ``Predictor`` method named ``method``, such as "marginals", to one batch.

        The variances of a multilayer perceptron are computed without autograd where possible.
        ``noise`` is the noise model, if any, and ``kept`` collects the rows for later joint draws.
        """
        is_single = method == "covariances" and self.fit.n_targets == 1
        if (method == "marginals" or is_single) and self.chain_route is not None:
            parts = self.chain_route.marginals(x, noise, kept)
            if parts is not None:
                if is_single:  # The covariance of one target is its variance, as a 1 x 1 matrix.
                    return *parts[:2], parts[2].unsqueeze(-1)
                return parts
        return self.over([x], method, differentiable, noise, kept)

    def weight_offsets(self, n_samples: int, generator: torch.Generator | None) -> Tensor:
        """Return posterior draws of the weights minus their mean, ``(S, P)``."""
        with standard_modes(self.fit.network.device):
            return self.posterior.colour(self.normal((n_samples, sum(self.sizes)), generator))

    def network_draws(
        self, x: object, n_samples: int, generator: torch.Generator | None, differentiable: bool
    ) -> TensorTuple:
        """Return the mean and the noise variance of drawn networks, each ``(S, ..., K)``."""
        with self.predictor(differentiable) as predictor:
            offsets = self.weight_offsets(n_samples, generator)
            return predictor.sampled(self.fit.network.batches.read_inputs(x), offsets, False)

    def freeze(self) -> nn.Module:
        """Return a plain module from ``x`` to the linearized mean, noise and epistemic variance."""
        route = self._new_chain_route()
        if route is not None:
            return replicate(route.module, lambda tensor: tensor.detach().clone())
        return freeze(self.network, self.posterior, self.total_shift)
