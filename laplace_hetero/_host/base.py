"""The one adapter between laplace-torch's interface and a fitted model."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from laplace.baselaplace import ParametricLaplace
from laplace.likelihoods import Likelihood
from laplace.utils import LinkApprox
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._calibration.error_bars import ErrorBars
from .._calibration.networks import NetworkAverage
from .._inference import distributed, prior_search
from .._inference.choices import options_for
from .._inference.fit import Approximation, Totals
from .._inference.fitted_model import FittedModel, check_draws
from .._inference.fitting import continued, fit_curvature, warn_of_residuals
from .._inference.prior import Prior
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import BatchFormat, Loader, progress, repeatable
from .._network.calling import own_modes, refuse_tracing
from .._network.copies import replicate
from .._network.inputs import Inputs, WithKeywords
from .._network.kept_batches import ERASED, erase
from .._network.network import working_dtype
from .._network.subsets import AllWeights, Subset
from .._pickles import Stored, opened
from .._storage import checkpoint
from .._structures import FullCurvature
from . import backends, matrices
from .likelihood import NAME, as_likelihood

Number = Tensor | float


class HeteroLaplace(Stored, ParametricLaplace):
    """A Laplace approximation for a network that predicts its own noise.

    ``fit`` takes a private copy of the model in evaluation mode. Predictions use that copy, so
    the model is never written to, and later training takes effect at the next ``fit``.

    Parameters
    ----------
    model : nn.Module
        Returns natural parameters ``(..., 2K)``.
    likelihood : str, NaturalGaussianLikelihood or StudentTLikelihood
        ``"heteroscedastic_regression"`` is Gaussian noise.
    sigma_noise : float
        laplace-torch's argument. It must be 1, since the model predicts the noise.
    prior_precision : float or Tensor
        Positive: one value, one per parameter tensor, or (except for kron) one per weight. A
        tensor that requires a gradient is kept itself, so an optimizer can move it.
    prior_mean : float or Tensor
        One value, or one per weight.
    temperature : float
        Divides the log-likelihood, and so its curvature.
    enable_backprop : bool
        Whether predictions are differentiable in the inputs.
    dict_key_x, dict_key_y : str
        The keys of the inputs and the targets in mapping batches.
    backend : type, optional
        ``HeteroGGN`` (the default), ``HeteroEF``, or laplace-torch's Curvlinops or BackPACK GGN
        or EF.
    backend_kwargs : dict, optional
        ``{"low_rank": rank}``, for the low-rank structure alone.
    asdl_fisher_kwargs : None
        laplace-torch's argument, for a backend that is not used here.
    dict_key_weight : str, optional
        The key of the weights in mapping batches; see ``Batch``.
    """

    # The host finds classes by `_key`. This one matches no request, so its own keep their classes.
    _key: ClassVar[Any] = (NAME, None)
    _structure: ClassVar[str]
    _fitted: FittedModel | None = None
    dict_key_weight: str | None = None
    history: list[dict[str, float | list[float]]]  # Set by `train_by_evidence`.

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
        # The host's own constructor would assign what is derived from the fit here.
        if next(model.parameters(), None) is None:
            raise ValueError("The model has no parameters to put a posterior on.")
        self._settings = dict(backend_kwargs or {})
        options_for(self._structure, self._choices() | {"asdl_fisher_kwargs": asdl_fisher_kwargs})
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

    def _take(self, arguments: dict[str, Any]) -> None:
        """Check and store the constructor's arguments that only some classes have."""

    def _subset(self) -> Subset:
        return AllWeights()

    def _choices(self) -> dict[str, Any]:
        return {"backend_kwargs": self._settings}

    @property
    def approximation(self) -> Approximation:
        """The choices that the next ``fit`` will use."""
        return Approximation(
            self._subset(),
            self._structure,
            options_for(self._structure, self._choices()),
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
        """The immutable fit under the present prior."""
        if (fitted := self._fitted) is None:
            raise AttributeError("Laplace not fitted. Run `fit(train_loader)` first.")
        refuse_tracing()
        # The prior's tensors are handed out, so they may have been changed in place.
        if not (prior := self._prior).equals(fitted.prior):
            prior.check_values()
            self._fitted = fitted = FittedModel(fitted.fit, prior.frozen())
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
        return fitted.fit.network.device if fitted else next(self.model.parameters()).device

    @property
    def _dtype(self) -> torch.dtype:
        fitted = self._fitted
        return fitted.fit.network.dtype if fitted else working_dtype(list(self.model.parameters()))

    @property
    def _prior(self) -> Prior:
        return Prior(self.prior_precision, self.prior_mean, self._temperature)

    def _vector(self, value: Tensor) -> Tensor:
        value = value if value.ndim else value[None]
        device = self._device
        dtype = self._dtype
        return value if (value.device, value.dtype) == (device, dtype) else value.to(device, dtype)

    def _set_prior(self, precision: Number, mean: Number, temperature: float) -> None:
        def kept(value: Number) -> Tensor:
            if isinstance(value, Tensor) and value.requires_grad:
                return value
            with torch.inference_mode(False):
                tensor = torch.as_tensor(value, dtype=self._dtype, device=self._device)
                return self._vector(tensor).clone()

        precision = kept(precision)
        mean = kept(mean)
        prior = Prior(self._vector(precision), self._vector(mean), temperature)
        prior.check_values()
        if sizes := self.covered_sizes:
            prior.check_lengths(sizes, self._structure)
        self._prior_precision = precision
        self._prior_mean = mean
        self._temperature = float(temperature)

    @property
    def prior_precision(self) -> Tensor:
        return self._vector(self._prior_precision)

    @prior_precision.setter
    def prior_precision(self, value: Number) -> None:
        self._set_prior(value, self._prior_mean, self._temperature)

    @property
    def prior_mean(self) -> Tensor:
        return self._vector(self._prior_mean)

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

    # The host's attributes, each derived from the fit.

    @property
    def params(self) -> list[Tensor]:
        fitted = self._fitted
        names = fitted.fit.network.names if fitted else self._subset().select(self.model)[0]
        named = dict(replicate(self.model).named_parameters()) if names else {}
        return [named[name] for name in names or ()]

    @property
    def covered_sizes(self) -> list[int]:
        """The sizes of the covered parameter tensors; empty until the last layer is known."""
        return self._fitted.sizes if self._fitted else [weight.numel() for weight in self.params]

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
        return 2 * self._fitted.fit.n_targets if self._fitted else 0

    @property
    def loss(self) -> Number:
        return self._result(self._totals.loss) if self._fitted else 0.0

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
        self.fitted_model  # noqa: B018

    def _result(self, value: Number) -> Tensor:
        return torch.as_tensor(value, dtype=self._dtype, device=self._device)

    def _differentiable_in_prior(self) -> FittedModel:
        return FittedModel(self.fitted_model.fit, self._prior)

    @property
    def log_likelihood(self) -> Tensor:
        return self._result(self.fitted_model.log_likelihood)

    @property
    def log_det_posterior_precision(self) -> Tensor:
        return self._result(self._differentiable_in_prior().log_det())

    def square_norm(self, value: Tensor) -> Tensor:
        """Return the squared distance of weights from the mean, under the posterior precision."""
        if self._fitted is None:
            return (self.prior_precision_diag * (value - self.prior_mean).square()).sum()
        return self._result(self._differentiable_in_prior().square_norm(value))

    def log_prob(self, value: Tensor, normalized: bool = True) -> Tensor:
        """Return the posterior's log density at a weight vector; before `fit`, the prior's."""
        log_prob = -0.5 * self.square_norm(value)
        if not normalized:
            return log_prob
        log_det = self.log_det_posterior_precision if self._fitted else self.log_det_prior_precision
        return log_prob + 0.5 * (log_det - sum(self.covered_sizes) * math.log(2 * math.pi))

    def functional_variance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` for each row's Jacobian: ``(..., C, P)`` to ``(..., C, C)``."""
        with own_modes(self._device, torch.is_grad_enabled()):
            vectors = self.fitted_model.posterior.whiten(Js)
            return vectors @ vectors.mT

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` between all rows: ``(B, C, P)`` to ``(BC, BC)``."""
        return self.functional_variance(Js.flatten(0, -2))

    # Fitting.

    def fit(
        self,
        train_loader: Loader,
        override: bool = True,
        progress_bar: bool = False,
        *,
        process_group: ProcessGroup | None = None,
    ) -> None:
        """Sum the curvature over one pass, at the model's present weights.

        If it fails or is interrupted, the earlier posterior stays as it was.

        Parameters
        ----------
        train_loader : iterable
            Pairs ``(x, y)``, ``Batch`` tuples, or mappings with the targets under ``dict_key_y``.
        override : bool
            Whether to start afresh. If not, the rows are added to those seen before.
        progress_bar : bool
            Whether to show progress.
        process_group : torch.distributed.ProcessGroup, optional
            Every rank of the group passes its own shard, and gets the posterior of all of them.
        """
        if process_group is not None:
            distributed.check_agreement(process_group, override)
        train_loader = repeatable(train_loader) if self._structure == "gp" else train_loader
        loader = progress(train_loader, progress_bar, "Computing the curvature")
        check = partial(self._prior.check_lengths, structure=self._structure)
        fit = fit_curvature(
            self.model, loader, self.approximation, process_group, check, check_outputs=True
        )
        warn_of_residuals(fit)
        if not override and self._fitted is not None:
            fit = continued(fit, self._fitted.fit)
        prior = self._prior.to(fit.network.dtype, fit.network.device)
        prior.check_values()
        self._fitted = FittedModel(fit, prior.frozen())

    def log_marginal_likelihood(
        self, prior_precision: Number | None = None, sigma_noise: Number | None = None
    ) -> Tensor:
        """Return the Laplace approximation to the log evidence, constants included.

        Parameters
        ----------
        prior_precision : float or Tensor, optional
            Becomes the object's own, as in laplace-torch. The result is differentiable in it.
        sigma_noise : float, optional
            Must be 1.
        """
        self._check_H_init()
        if sigma_noise is not None:
            self.sigma_noise = sigma_noise
        if prior_precision is not None:
            self.prior_precision = prior_precision
        return self._result(self._differentiable_in_prior().log_evidence())

    def optimize_prior_precision(
        self,
        pred_type: str = "glm",
        method: str = "marglik",
        n_steps: int = 100,
        lr: float = 0.1,
        init_prior_prec: Number = 1.0,
        prior_structure: str = "scalar",
        val_loader: Loader | None = None,
        loss: prior_search.Loss | None = None,
        log_prior_prec_min: float = -4,
        log_prior_prec_max: float = 4,
        grid_size: int = 100,
        link_approx: str = "probit",
        n_samples: int = 100,
        verbose: bool = False,
        progress_bar: bool = False,
        log_prior_prec_base: float = 10.0,
    ) -> None:
        """Tune the prior precision. After a failure it is as it was.

        Parameters
        ----------
        pred_type, link_approx, n_samples
            How a grid search predicts, as in ``__call__``.
        method : {"marglik", "gridsearch"}
            The evidence's maximum, in any units, or the least loss on ``val_loader``. Either warns
            if it has not arrived.
        n_steps, lr : int, float
            laplace-torch's Adam steps, which come first. A fixed-point iteration then converges,
            unless ``n_steps`` is 0.
        init_prior_prec : float or Tensor
            Where the search starts. A vector also sets the prior's structure.
        prior_structure : {"scalar", "layerwise", "diag"}
            One precision, one per parameter tensor, or one per weight.
        val_loader : iterable, optional
            The grid search's batches.
        loss : callable or torchmetrics.Metric, optional
            Takes ``(mean, variance, y)`` with the total variance; a metric may take ``(mean, y)``.
            The default is the negative log-likelihood.
        log_prior_prec_min, log_prior_prec_max, grid_size, log_prior_prec_base
            The grid, as in ``torch.logspace``.
        verbose, progress_bar : bool
            Whether to print the result, and to show progress.
        """
        fitted = self.fitted_model
        predictive = self._method(pred_type, n_samples, link_approx)
        if method == "marglik":
            start = self._vector(self._result(init_prior_prec).detach())
            fitted = prior_search.starting_at(
                fitted, start, prior_structure, val_loader is not None
            )
            fitted = prior_search.adam_steps(fitted, n_steps, lr, progress_bar)
            fitted = prior_search.maximize_evidence(fitted) if n_steps else fitted
        elif method == "gridsearch" and val_loader is not None:
            grid = torch.logspace(
                log_prior_prec_min, log_prior_prec_max, grid_size, log_prior_prec_base, device="cpu"
            )
            batches = partial(fitted.network.batches.read_checked, repeatable(val_loader))
            fitted = prior_search.grid_search(
                fitted, grid, batches, loss, predictive, n_samples, progress_bar
            )
        else:
            raise ValueError('`method` must be "marglik", or "gridsearch" with a `val_loader`.')
        self.prior_precision = fitted.prior.precision
        if verbose:
            print(f"Optimized prior precision is {self.prior_precision}.")

    # Predicting.

    def _method(self, pred_type: str, n_samples: int, link_approx: str = "probit") -> str:
        """Check the host's arguments of a prediction, and return our name for ``pred_type``."""
        check_draws(n_samples)
        if pred_type not in ("glm", "nn") and not pred_type == self._structure == "gp":
            raise ValueError(f'`pred_type` must be "glm" or "nn", not {pred_type!r}.')
        if link_approx != "probit" and link_approx not in list(LinkApprox):
            raise ValueError(f"Unsupported `link_approx` {link_approx!r}; leave it out.")
        return "sampling" if pred_type == "nn" else "linearized"

    def predict_distribution(
        self,
        x: object,
        method: str = "linearized",
        n_samples: int = 30,
        generator: torch.Generator | None = None,
        *,
        progress_bar: bool = False,
    ) -> HeteroscedasticPredictive:
        """Predict each target's distribution, split into aleatoric and epistemic variance.

        Parameters
        ----------
        x : Tensor, mapping or DataLoader
            One input, or batches of inputs with or without targets.
        method : {"linearized", "sampling", "exact"}
            ``"linearized"`` is centred on the trained network's prediction. ``"sampling"`` mixes
            the predictions of ``n_samples`` weight draws. ``"exact"`` integrates over the
            Gaussian outputs of a ``NaturalHeteroscedasticHead``'s layer.
        n_samples : int
            Number of weight draws for ``"sampling"``; all batches get the same draws.
        generator : torch.Generator, optional
            Source of the draws.
        progress_bar : bool
            Whether to show progress over the batches, or over the draws for one input.
        """
        return self.fitted_model.predict(
            x, method, n_samples, generator, progress_bar, differentiable=self.enable_backprop
        )

    def __call__(
        self,
        x: object,
        pred_type: str = "glm",
        joint: bool = False,
        link_approx: str = "probit",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        fitting: bool = False,
        **model_kwargs: object,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``(mean, aleatoric, epistemic)``, of shapes ``(B, K), (B, K), (B, K, K)``.

        Parameters
        ----------
        x : Tensor, mapping or DataLoader
            One input, or batches of inputs.
        pred_type : {"glm", "nn"}
            Linearize, or draw ``n_samples`` weights from ``generator``; then the last part is
            ``(B, K)``.
        joint : bool
            Whether to give the covariance of all outputs: ``(BK,), (BK,), (BK, BK)``.
        diagonal_output : bool
            Whether to give the last part as ``(B, K)``.
        link_approx, fitting
            laplace-torch's arguments, which have no effect in regression.
        **model_kwargs
            Passed on to the model's ``forward``.
        """
        if model_kwargs:
            if not isinstance(x, Tensor | Mapping):
                raise ValueError(f"{list(model_kwargs)} can go with one input, not with a loader.")
            x = WithKeywords(x, model_kwargs)
        if self._method(pred_type, n_samples, link_approx) == "sampling":
            if joint:
                raise ValueError('`joint=True` needs pred_type="glm".')
            result = self.predict_distribution(x, "sampling", n_samples, generator)
            return result.mean, result.aleatoric_variance, result.epistemic_variance
        mean, aleatoric, epistemic = self.fitted_model.moments(
            x, "joint" if joint else "none" if diagonal_output else "targets", self.enable_backprop
        )
        return mean, aleatoric, epistemic

    def condition(self, x: Inputs, y: Tensor, weight: Tensor | None = None) -> ErrorBars:
        """Return a predictor whose linearized mean and variance have also seen these rows.

        This object is unchanged. The cost does not depend on the rows that were fitted, and the
        result can be conditioned again.

        Parameters
        ----------
        x, y, weight
            The new rows, as in ``Batch``. They are taken to have the network's own noise.
        """
        bars = ErrorBars(NetworkAverage((self.fitted_model,)), enable_backprop=self.enable_backprop)
        return bars.condition(x, y, weight)

    def freeze(self) -> nn.Module:
        """Return a plain module from ``x`` to ``(mean, aleatoric, epistemic)``, each ``(..., K)``.

        It gives the linearized prediction, holds its own copy of everything, and can be exported
        or compiled. A posterior that plain operations cannot express is refused.
        """
        return self.fitted_model.freeze()

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``n_samples`` weight vectors from the posterior, ``(S, P)``, using ``generator``."""
        fitted = self.fitted_model
        return fitted.fit.network.vector() + fitted.weight_offsets(n_samples, generator)

    def _draws(
        self,
        x: object,
        pred_type: str,
        n_samples: int,
        diagonal: bool,
        generator: torch.Generator | None,
        joint: bool,
    ) -> tuple[Tensor, ...]:
        fitted = self.fitted_model
        differentiable = self.enable_backprop
        if self._method(pred_type, n_samples) == "sampling":
            return fitted.network_draws(x, n_samples, generator, differentiable)
        return fitted.linearized_draws(
            x, n_samples, generator, differentiable, across_rows=joint, across_targets=not diagonal
        )

    def functional_samples(
        self,
        x: object,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = True,
    ) -> Tensor:
        """Draw the mean function, ``(S, ..., K)``.

        Parameters
        ----------
        x, pred_type, n_samples, generator
            As in ``__call__``. With ``"nn"``, each draw is one network.
        diagonal_output : bool
            Whether ``"glm"`` draws the targets independently.
        joint : bool
            Whether ``"glm"`` draws the rows together, so that sums and differences of rows get
            the right spread. If not, it draws them independently, which is cheaper.
        """
        return self._draws(x, pred_type, n_samples, diagonal_output, generator, joint)[0]

    def predictive_samples(
        self,
        x: object,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = True,
    ) -> Tensor:
        """Draw targets, ``(S, ..., K)``: ``functional_samples``, with its arguments, plus noise."""
        means, variance = self._draws(x, pred_type, n_samples, diagonal_output, generator, joint)
        family = self.fitted_model.fit.approximation.family
        return means + variance.sqrt() * family.sample(means, generator)

    # Keeping a fit.

    def state_dict(self) -> dict[str, Any]:
        """Return the fit as tensors and plain values, without the model or any training row."""
        return checkpoint.save(self.fitted_model) | {"enable_backprop": bool(self.enable_backprop)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a stored fit, with its prior and temperature.

        Parameters
        ----------
        state_dict : mapping
            What ``state_dict()`` gave. The model must hold the weights that the fit was made at.
            If anything differs, this raises and the object stays as it was.
        """
        self.fitted_model = checkpoint.load(state_dict, self.model, self.approximation)
        self.enable_backprop = self.enable_backprop or state_dict.get("enable_backprop", False)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._prior_precision, twin._prior_mean, _ = self._prior.frozen()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fit in the checkpoint format, so that no private class is stored."""
        state = vars(self.__copy__()) | {"_backend": None}
        fitted = state.pop("_fitted", None)
        if fitted is not None and ERASED in vars(fitted.network.module):
            state["model"] = model = replicate(self.model)
            erase(model, vars(fitted.network.module)[ERASED])
        return state | {"_fit": None if fitted is None else checkpoint.pack(fitted.fit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases also stored what is now derived, or a cache.
        state = opened(state)
        derived = {"_fit", "_cache", "_sizes", "params", "loss"}
        derived |= {"n_params", "n_layers", "n_outputs", "n_data", "n_obs"}
        vars(self).update({key: value for key, value in state.items() if key not in derived})
        prior = Prior(self._prior_precision, self._prior_mean, self._temperature).frozen()
        self._prior_precision, self._prior_mean, _ = prior
        if state.get("_fit") is not None:
            self.fitted_model = FittedModel(
                checkpoint.unpack(state["_fit"], self.approximation), prior
            )


def _count(value: float) -> float:
    return int(value) if value == int(value) else value
