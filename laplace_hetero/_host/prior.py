"""The prior, the temperature and the evidence, with the host's names and stricter checks."""

import math
from typing import Any

import torch
from laplace.baselaplace import ParametricLaplace
from torch import Tensor

from .._math.natural import HALF_LOG_2PI
from .._math.structures import Posterior
from .._network.fitting import Fit
from .._network.network import working_dtype


class PriorMixin(ParametricLaplace):
    """Everything that turns a fit's curvature into a posterior."""

    _fit: Fit | None = None
    _cache: tuple[Any, ...] | None = None
    # The sizes of the posterior's parameter tensors; empty until the last layer is known.
    _sizes: list[int]

    def _fitted(self) -> Fit:
        if self._fit is None:
            raise AttributeError("Laplace not fitted. Run `fit(train_loader)` first.")
        return self._fit

    def _check_H_init(self) -> None:
        self._fitted()

    @property
    def _device(self) -> torch.device:
        return self._fit.network.device if self._fit else next(self.model.parameters()).device

    @property
    def _dtype(self) -> torch.dtype:
        return (
            self._fit.network.dtype if self._fit else working_dtype(list(self.model.parameters()))
        )

    def _vector(self, value: Any, name: str) -> Tensor:
        with torch.inference_mode(False):
            vector = torch.as_tensor(value, dtype=self._dtype, device=self._device)
            if vector.ndim > 1 or not vector.isfinite().all():
                raise ValueError(f"`{name}` must be a finite number or vector, not {value}.")
            return vector.reshape(-1).clone()

    def _prior_lengths(self) -> dict[int, str]:
        return {sum(self._sizes): "one per weight", len(self._sizes): "one per parameter tensor"}

    def _check_length(self, vector: Tensor, name: str, lengths: dict[int, str]) -> None:
        if self._sizes and len(vector) != 1 and len(vector) not in lengths:
            choices = " or ".join(f"{length} ({meaning})" for length, meaning in lengths.items())
            raise ValueError(f"`{name}` has {len(vector)} entries. Give 1, or {choices}.")

    @property
    def prior_precision(self) -> Tensor:
        return self._prior_precision

    @prior_precision.setter
    def prior_precision(self, value: Tensor | float) -> None:
        vector = self._vector(value, "prior_precision")
        if (vector <= 0).any():
            raise ValueError(f"`prior_precision` must be positive, not {value}.")
        self._check_length(vector, "prior_precision", self._prior_lengths())
        self._prior_precision = vector

    @property
    def prior_mean(self) -> Tensor:
        return self._prior_mean

    @prior_mean.setter
    def prior_mean(self, value: Tensor | float) -> None:
        vector = self._vector(value, "prior_mean")
        self._check_length(vector, "prior_mean", {sum(self._sizes): "one per weight"})
        self._prior_mean = vector

    def _recheck_prior(self) -> None:
        """Check the prior against the parameters, and move it to their device and dtype."""
        self.prior_precision, self.prior_mean = self.prior_precision, self.prior_mean

    @property
    def temperature(self) -> float:
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not 0 < value < math.inf:
            raise ValueError(f"`temperature` must be positive and finite, not {value}.")
        self._temperature = float(value)

    @property
    def sigma_noise(self) -> Tensor:
        return torch.ones((), dtype=self._dtype, device=self._device)

    @sigma_noise.setter
    def sigma_noise(self, value: Tensor | float) -> None:
        if (torch.as_tensor(value, device=self._device) != 1).any():
            raise ValueError(
                f"`sigma_noise` must stay 1, not {value}: the model predicts the noise. To weigh "
                "the data against the prior, set `temperature`."
            )

    @property
    def _prior(self) -> Tensor:
        """The prior precision in float64, ``(1,)`` or ``(P,)``."""
        prior = self.prior_precision.double()
        if len(prior) in (1, sum(self._sizes)):
            return prior
        return torch.cat([value.expand(size) for value, size in zip(prior, self._sizes)])

    @property
    def prior_precision_diag(self) -> Tensor:
        if not self._sizes:
            self._fitted()
        return self._prior.expand(sum(self._sizes)).to(self._dtype).clone()

    @property
    def _posterior(self) -> Posterior:
        """The factored posterior, rebuilt whenever anything that it depends on has changed."""
        fit, prior, cache = self._fitted(), self.prior_precision, self._cache
        key = prior._version, self.temperature
        if cache is None or cache[0] is not fit or cache[1] is not prior or cache[2] != key:
            self._cache = cache = None  # Free the old factor before the new one is built.
            with torch.inference_mode(False), torch.no_grad():
                posterior = fit.curvature.posterior(self._prior, 1 / self.temperature, self._dtype)
            self._cache = cache = fit, prior, key, posterior
        return cache[3]

    def _log_likelihood(self) -> float:
        fit = self._fitted()
        return -(fit.loss + fit.n_obs * fit.n_targets * HALF_LOG_2PI) / self.temperature

    def _log_det(self) -> Tensor:
        with torch.inference_mode(False):  # What gets cached must serve later gradients too.
            return self._fitted().curvature.logdet(self._prior, 1 / self.temperature)

    @property
    def log_likelihood(self) -> Tensor:
        return torch.tensor(self._log_likelihood(), dtype=self._dtype, device=self._device)

    @property
    def log_det_posterior_precision(self) -> Tensor:
        return self._log_det().to(self._dtype)

    def _covered(self, value: Tensor) -> Tensor:
        """Return the entries of a weight vector that the posterior covers."""
        return value

    def _curvature_norm(self, offset: Tensor) -> Tensor:
        """Return ``offset^T H offset`` in float64."""
        raise NotImplementedError

    def square_norm(self, value: Tensor) -> Tensor:
        """Return the squared distance of weights from the mean, under the posterior precision."""
        offset = (self._covered(value) - self._fitted().network.vector()).double()
        norm = self._curvature_norm(offset) / self.temperature
        return (norm + (self._prior * offset.square()).sum()).to(self._dtype)

    def log_prob(self, value: Tensor, normalized: bool = True) -> Tensor:
        """Return the posterior's log density at a weight vector."""
        log_prob = -0.5 * self.square_norm(value)
        if not normalized:
            return log_prob
        return log_prob + 0.5 * self.log_det_posterior_precision - sum(self._sizes) * HALF_LOG_2PI

    def _clone(self) -> Any:
        """Return a twin that shares the fit, to try changes on."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def log_marginal_likelihood(
        self,
        prior_precision: Tensor | float | None = None,
        sigma_noise: Tensor | float | None = None,
    ) -> Tensor:
        """Return the Laplace approximation to the log evidence, constants included.

        It is differentiable in the prior. As in the host, a ``prior_precision`` that is passed
        becomes the object's own.
        """
        offset = self._fitted().network.vector().double() - self.prior_mean
        if sigma_noise is not None:
            self.sigma_noise = sigma_noise
        if prior_precision is not None:
            self.prior_precision = prior_precision
        prior = self._prior.expand(len(offset))
        penalty = self._log_det() - prior.log().sum() + (prior * offset.square()).sum()
        return (self._log_likelihood() - 0.5 * penalty).to(self._dtype)
