"""The constructor, the prior and the attributes that a Laplace object has in laplace-torch."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from laplace.baselaplace import ParametricLaplace
from laplace.likelihoods import Likelihood
from torch import Tensor, nn

from .._inference.choices import options_for
from .._inference.fit import Approximation, Totals
from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._network.batches import BatchFormat
from .._network.calling import refuse_tracing, standard_modes
from .._network.copies import replicate
from .._network.network import working_dtype
from .._network.subsets import AllWeights, Subset
from .._structures import FullCurvature
from . import backends, matrices
from .likelihood import NAME, as_likelihood

Number = Tensor | float


class LaplaceAttributes(ParametricLaplace):
    """The base of ``HeteroLaplace``: its arguments, its prior, and laplace-torch's attributes.

    It holds one ``FittedModel``, or none before ``fit``. What laplace-torch stores while it fits,
    such as ``H``, ``loss`` and ``n_data``, is here a read-only property that is derived from it.
    """

    # `Laplace(...)` finds classes by `_key`. This key matches no request, so that our subclasses do
    # not displace laplace-torch's classes for other likelihoods.
    _key: ClassVar[Any] = (NAME, None)
    _structure: ClassVar[str]
    _fitted: FittedModel | None = None
    dict_key_weight: str | None = None

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: Mapping[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        # laplace-torch's constructor is not called: it assigns attributes that are read-only here.
        if next(model.parameters(), None) is None:
            raise ValueError("The model has no parameters to put a posterior on.")
        self._settings = dict(backend_kwargs or {})
        arguments = self._structure_arguments() | {"asdl_fisher_kwargs": asdl_fisher_kwargs}
        options_for(self._structure, arguments)  # Raises if any is invalid.

        self.model = model
        self.enable_backprop = enable_backprop
        self.is_subset_params = not all(weight.requires_grad for weight in model.parameters())
        self.dict_key_x = dict_key_x
        self.dict_key_y = dict_key_y
        self.dict_key_weight = dict_key_weight
        self._backend_cls, self._backpack = backends.resolve(backend)
        self._backend = None
        self._backend_kwargs = {}
        self._asdl_fisher_kwargs = {}
        self.likelihood = likelihood
        self.sigma_noise = sigma_noise
        self._set_prior(prior_precision, prior_mean, temperature)

        approximation = self.approximation
        # A last layer's size is known once the first batch shows how it splits by target.
        if self._structure == "full" and approximation.subset.name != "last_layer":
            FullCurvature.check_size(sum(self.covered_sizes), self._device)

    # What is approximated. The concrete classes add their subset and their structure's options.

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        """Check and store the constructor's arguments that only some classes have."""

    def _subset(self) -> Subset:
        """Return the subset of weights that the posterior covers."""
        return AllWeights()

    def _structure_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments that configure this Hessian structure, by name."""
        return {"backend_kwargs": self._settings}

    @property
    def approximation(self) -> Approximation:
        """The subset, structure, likelihood and backend that the next ``fit`` will use."""
        return Approximation(
            self._subset(),
            self._structure,
            options_for(self._structure, self._structure_arguments()),
            as_likelihood(self._likelihood).family,
            self._backend_cls is backends.HeteroEF,
            self._backpack,
            BatchFormat(self.dict_key_x, self.dict_key_y, self.dict_key_weight),
        )

    @property
    def likelihood(self) -> Likelihood:
        return self._likelihood

    @likelihood.setter
    def likelihood(self, likelihood: Likelihood | str | nn.Module) -> None:
        new = as_likelihood(likelihood)
        if self._fitted is not None and new.family != self._fitted.fit.approximation.family:
            raise ValueError(
                "The curvature was summed under another `likelihood`. Build a new Laplace object "
                "with this one, and fit it."
            )
        self._likelihood = new

    # The fitted model, and the prior as the user holds it.

    @property
    def fitted_model(self) -> FittedModel:
        """The immutable result of ``fit`` (network and curvature), with the present prior."""
        fitted = self._fitted
        if fitted is None:
            raise AttributeError("Laplace not fitted. Run `fit(train_loader)` first.")
        refuse_tracing()
        # The prior's tensors are handed out, so they may have been changed in place.
        prior = self._prior
        if not prior.equals(fitted.prior):
            prior.check_values()
            fitted = FittedModel(fitted.fit, prior.frozen())
            self._fitted = fitted
        return fitted

    @fitted_model.setter
    def fitted_model(self, fitted: FittedModel) -> None:
        network = fitted.fit.network
        prior = fitted.prior.to(network.dtype, network.device)
        self._fitted = FittedModel(fitted.fit, prior.frozen())
        self._prior_precision, self._prior_mean, self._temperature = prior.frozen()

    @property
    def _device(self) -> torch.device:
        fitted = self._fitted
        if fitted is None:
            return next(self.model.parameters()).device
        return fitted.fit.network.device

    @property
    def _dtype(self) -> torch.dtype:
        fitted = self._fitted
        if fitted is None:
            return working_dtype(list(self.model.parameters()))
        return fitted.fit.network.dtype

    @property
    def _prior(self) -> Prior:
        return Prior(self.prior_precision, self.prior_mean, self._temperature)

    def _as_vector(self, value: Tensor) -> Tensor:
        """Return a tensor with at least one axis, in this object's dtype and on its device."""
        if value.ndim == 0:
            value = value[None]
        device = self._device
        dtype = self._dtype
        if (value.device, value.dtype) == (device, dtype):
            return value
        return value.to(device, dtype)

    def _set_prior(self, precision: Number, mean: Number, temperature: float) -> None:
        """Check the prior and the temperature, and assign them only if all three are valid.

        Values are copied, except for a tensor that requires a gradient, which an optimizer may
        move.
        """

        def to_store(value: Number) -> Tensor:
            if isinstance(value, Tensor) and value.requires_grad:
                return value
            with torch.inference_mode(False):
                tensor = torch.as_tensor(value, dtype=self._dtype, device=self._device)
                return self._as_vector(tensor).clone()

        precision = to_store(precision)
        mean = to_store(mean)
        prior = Prior(self._as_vector(precision), self._as_vector(mean), temperature)
        prior.check_values()
        sizes = self.covered_sizes
        if sizes:
            prior.check_lengths(sizes, self._structure)
        self._prior_precision = precision
        self._prior_mean = mean
        self._temperature = float(temperature)

    @property
    def prior_precision(self) -> Tensor:
        return self._as_vector(self._prior_precision)

    @prior_precision.setter
    def prior_precision(self, value: Number) -> None:
        self._set_prior(value, self._prior_mean, self._temperature)

    @property
    def prior_mean(self) -> Tensor:
        return self._as_vector(self._prior_mean)

    @prior_mean.setter
    def prior_mean(self, value: Number) -> None:
        self._set_prior(self._prior_precision, value, self._temperature)

    @property
    def temperature(self) -> float:
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._set_prior(self._prior_precision, self._prior_mean, value)

    @property
    def sigma_noise(self) -> Tensor:
        return torch.ones((), dtype=self._dtype, device=self._device)

    @sigma_noise.setter
    def sigma_noise(self, value: Number) -> None:
        if isinstance(value, type):
            raise ValueError(f"`sigma_noise` got {value.__name__}. Pass `backend=` by name.")
        if (torch.as_tensor(value, device=self._device) != 1).any():
            raise ValueError(
                f"`sigma_noise` must stay 1, not {value}: the model predicts the noise. To weigh "
                "the data against the prior, set `temperature`."
            )

    # laplace-torch's attributes, each derived from the fit.

    @property
    def params(self) -> list[Tensor]:
        """The parameters that the posterior covers; empty while its last layer is undetected."""
        fitted = self._fitted
        if fitted is None:
            names, _ = self._subset().select(self.model)
        else:
            names = fitted.fit.network.names
        if not names:
            return []
        named = dict(replicate(self.model).named_parameters())
        return [named[name] for name in names]

    @property
    def covered_sizes(self) -> list[int]:
        """The size of each parameter tensor that the posterior covers.

        For a last-layer posterior, the list is empty until that layer has been detected.
        """
        if self._fitted is None:
            return [weight.numel() for weight in self.params]
        return self._fitted.sizes

    @property
    def n_params(self) -> int | None:
        return sum(self.covered_sizes) or None

    @property
    def n_layers(self) -> int | None:
        return len(self.covered_sizes) or None

    @property
    def _totals(self) -> Totals:
        return self._fitted.fit.totals if self._fitted else Totals()

    @property
    def n_data(self) -> float:
        return _count(self._totals.n_data)

    @property
    def n_obs(self) -> float:
        return _count(self._totals.n_obs)

    @property
    def n_outputs(self) -> int:
        if self._fitted is None:
            return 0
        return 2 * self._fitted.fit.n_targets

    @property
    def loss(self) -> Number:
        if self._fitted is None:
            return 0.0
        return self._as_tensor(self._totals.loss)

    @property
    def mean(self) -> Tensor:
        """The weights at which the posterior was fitted."""
        return self.fitted_model.fit.network.vector()

    @property
    def H(self) -> Any:
        return matrices.curvature_matrix(self.fitted_model)

    @property
    def prior_precision_diag(self) -> Tensor:
        sizes = self.covered_sizes or self.fitted_model.sizes
        return self._prior.by_weight(sizes).expand(sum(sizes)).to(self._dtype).clone()

    def _check_H_init(self) -> None:
        """Raise unless the object is fitted. laplace-torch's methods call this by name."""
        self.fitted_model  # noqa: B018

    def _as_tensor(self, value: Number) -> Tensor:
        return torch.as_tensor(value, dtype=self._dtype, device=self._device)

    def _differentiable_in_prior(self) -> FittedModel:
        """Return the fitted model with the user's prior tensors, so that gradients reach them."""
        return FittedModel(self.fitted_model.fit, self._prior)

    @property
    def log_likelihood(self) -> Tensor:
        return self._as_tensor(self.fitted_model.log_likelihood)

    @property
    def log_det_posterior_precision(self) -> Tensor:
        return self._as_tensor(self._differentiable_in_prior().log_det())

    def square_norm(self, value: Tensor) -> Tensor:
        """Return the weights' squared Mahalanobis distance; before `fit`, under the prior."""
        if self._fitted is None:
            return (self.prior_precision_diag * (value - self.prior_mean).square()).sum()
        return self._as_tensor(self._differentiable_in_prior().square_norm(value))

    def log_prob(self, value: Tensor, normalized: bool = True) -> Tensor:
        """Return the posterior's log density at a weight vector; before `fit`, the prior's."""
        log_prob = -0.5 * self.square_norm(value)
        if not normalized:
            return log_prob
        if self._fitted is None:
            log_det = self.log_det_prior_precision
        else:
            log_det = self.log_det_posterior_precision
        return log_prob + 0.5 * (log_det - sum(self.covered_sizes) * math.log(2 * math.pi))

    def functional_variance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` for each row's Jacobian: ``(..., C, P)`` to ``(..., C, C)``.

        ``C`` is the number of outputs, as in laplace-torch.
        """
        with standard_modes(self._device, torch.is_grad_enabled()):
            vectors = self.fitted_model.posterior.whiten(Js)
            return vectors @ vectors.mT

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` between all rows: ``(B, C, P)`` to ``(BC, BC)``.

        ``Js`` has the Jacobians of ``C`` outputs for ``B`` rows; ``Sigma`` is the posterior
        covariance.
        """
        return self.functional_variance(Js.flatten(0, -2))


def _count(value: float) -> float:
    """Return a weighted count as an int if it is a whole number."""
    return int(value) if value == int(value) else value
