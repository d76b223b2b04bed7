"""``HeteroLaplace``: laplace-torch's methods to fit, predict and store, on a ``FittedModel``."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from laplace.utils import LinkApprox
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._calibration.error_bars import ErrorBars
from .._calibration.networks import NetworkAverage
from .._inference import distributed, prior_search
from .._inference.fitted_model import FittedModel, check_draws
from .._inference.fitting import fit_curvature, merge_fits, warn_of_residuals
from .._inference.linearized import Covariance
from .._inference.prior import Prior
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import Loader, progress, repeatable
from .._network.copies import replicate
from .._network.inputs import Inputs, WithKeywords
from .._network.kept_batches import ERASED, erase
from .._pickles import Stored, opened
from .._storage import checkpoint
from .attributes import LaplaceAttributes, Number


class HeteroLaplace(Stored, LaplaceAttributes):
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
    dict_key_x : str
        The key of the inputs in mapping batches.
    dict_key_y : str
        The key of the targets in mapping batches.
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

    history: list[dict[str, float | list[float]]]  # Set by `train_by_evidence`.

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

        With ``override=False``, two fits at the same weights equal one fit of all their rows, and a
        warning says if the weights have changed in between.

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
            Without this argument, nothing is shared between processes.

        Notes
        -----
        These rules hold with a ``process_group``:

        - Every structure but ``"gp"`` works. The model may be a ``DistributedDataParallel``.
        - Shards may be uneven, and some may be empty. A bad batch on one rank raises on all.
        - The weights and the Laplace settings must be equal on all ranks, which is checked.
          Buffers, such as BatchNorm's statistics, are taken from the first rank.
        - ``DistributedSampler`` evens out the shards by repeating up to ``world_size - 1`` rows.
          Those count twice, in the curvature and in ``n_data``. With ``drop_last=True``, it leaves
          out up to as many. For an exact fit, use
          ``Subset(dataset, range(rank, len(dataset), world_size))``.
        """
        if process_group is not None:
            distributed.check_agreement(process_group, override)
        if self._structure == "gp":
            train_loader = repeatable(train_loader)
        loader = progress(train_loader, progress_bar, "Computing the curvature")
        check = partial(self._prior.check_lengths, structure=self._structure)
        fit = fit_curvature(
            self.model, loader, self.approximation, process_group, check, check_outputs=True
        )
        warn_of_residuals(fit)

        if not override and self._fitted is not None:
            fit = merge_fits(fit, self._fitted.fit)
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
            Replaces the object's prior precision, as in laplace-torch. The result is
            differentiable in it.
        sigma_noise : float, optional
            Must be 1.
        """
        self._check_H_init()
        if sigma_noise is not None:
            self.sigma_noise = sigma_noise
        if prior_precision is not None:
            self.prior_precision = prior_precision
        return self._as_tensor(self._differentiable_in_prior().log_evidence())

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
        """Tune the prior precision. If this fails, the prior stays as it was.

        Parameters
        ----------
        pred_type, link_approx, n_samples
            How a grid search predicts, as in ``__call__``.
        method : {"marglik", "gridsearch"}
            ``"marglik"`` maximizes the evidence, whatever the data's units, and warns if it has
            not converged. ``"gridsearch"`` takes the least loss on ``val_loader``, and warns if
            that is at an end of the grid.
        n_steps : int
            The number of Adam steps that come first, as in laplace-torch. MacKay's fixed-point
            iteration then converges, unless ``n_steps`` is 0.
        lr : float
            Adam's learning rate.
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
        predictive = self._prediction_method(pred_type, n_samples, link_approx)
        if method == "marglik":
            start = self._as_vector(self._as_tensor(init_prior_prec).detach())
            fitted = prior_search.starting_at(
                fitted, start, prior_structure, val_loader is not None
            )
            fitted = prior_search.adam_steps(fitted, n_steps, lr, progress_bar)
            if n_steps:
                fitted = prior_search.maximize_evidence(fitted)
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

    def _prediction_method(
        self, pred_type: str, n_samples: int, link_approx: str = "probit"
    ) -> str:
        """Check laplace-torch's prediction arguments, and return "sampling" or "linearized"."""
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

        Moments that overflow raise an error. With ``method="sampling"``, all the rows of a later
        draw come from one of the ``n_samples`` networks.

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

        ``B`` counts the rows of ``x``. The last two parts are the noise variance and the covariance
        of the mean.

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
        if self._prediction_method(pred_type, n_samples, link_approx) == "sampling":
            if joint:
                raise ValueError('`joint=True` needs pred_type="glm".')
            result = self.predict_distribution(x, "sampling", n_samples, generator)
            return result.mean, result.aleatoric_variance, result.epistemic_variance

        covariance: Covariance = "targets"
        if joint:
            covariance = "joint"
        elif diagonal_output:
            covariance = "none"
        mean, aleatoric, epistemic = self.fitted_model.moments(x, covariance, self.enable_backprop)
        return mean, aleatoric, epistemic

    def condition(self, x: Inputs, y: Tensor, weight: Tensor | None = None) -> ErrorBars:
        """Return a predictor whose linearized mean and variance are conditioned on new rows.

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
        """Return draws ``(S, ..., K)`` of the mean, and the noise variance that goes with them."""
        fitted = self.fitted_model
        differentiable = self.enable_backprop
        if self._prediction_method(pred_type, n_samples) == "sampling":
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

    # Storing a fit.

    def state_dict(self) -> dict[str, Any]:
        """Return the fit as tensors and plain values, without the model.

        It holds no training row, except under ``"gp"``, which stores its subset's inputs to each
        covered layer.
        """
        return checkpoint.save(self.fitted_model) | {"enable_backprop": bool(self.enable_backprop)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a stored fit, with its prior and temperature.

        Parameters
        ----------
        state_dict : mapping
            What ``state_dict()`` gave. The model must hold the weights that the fit was made at.
            If anything differs, this raises and the object stays as it was.

        Notes
        -----
        Load the model's weights first. A checkpoint is refused if any of these differ from the
        fit's: the weights and buffers; the links, activations and common layer settings; the
        covered parameters; the subset, the structure and its options; the likelihood; or the kind
        of curvature (GGN or empirical Fisher).

        It is also refused if the model computes something else. The checkpoint holds the model's
        outputs for a few made-up rows, and those must agree up to rounding. A change that these
        rows do not reach goes unnoticed. There are no such outputs in a checkpoint of format 1, or
        if the model refused the made-up rows.

        A checkpoint of one release loads in every later one. If it was stored with
        ``enable_backprop=True``, loading turns that on.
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
        if fitted is None:
            return state | {"_fit": None}
        if ERASED in vars(fitted.network.module):  # The model keeps a batch, which is not stored.
            model = replicate(self.model)
            erase(model, vars(fitted.network.module)[ERASED])
            state["model"] = model
        return state | {"_fit": checkpoint.pack(fitted.fit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = opened(state)
        # Pickles of earlier formats also hold derived attributes and a cache, which are dropped.
        derived = {"_fit", "_cache", "_sizes", "params", "loss"}
        derived |= {"n_params", "n_layers", "n_outputs", "n_data", "n_obs"}
        vars(self).update({key: value for key, value in state.items() if key not in derived})
        prior = Prior(self._prior_precision, self._prior_mean, self._temperature).frozen()
        self._prior_precision, self._prior_mean, _ = prior
        if state.get("_fit") is not None:
            self.fitted_model = FittedModel(
                checkpoint.unpack(state["_fit"], self.approximation), prior
            )
