"""What all the Laplace classes share: construction, fitting, and keeping a fit."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from laplace.baselaplace import BaseLaplace
from torch import Tensor, nn

from .._math.structures import Curvature, FullCurvature
from .._network.batches import EMPTY_LOADER, BatchFormat, Inputs, progress, to_device
from .._network.copies import snapshot, unwrap
from .._network.fitting import Fit, accumulate
from .._network.network import Network
from .._network.probing import check_model, few_rows
from .._network.running import Runner, isolated
from .._network.tracer import Tracer
from . import backends, checkpoint, distributed
from .likelihood import NAME, NaturalGaussianLikelihood, is_ours
from .predicting import PredictingMixin
from .search import SearchMixin

# Bounds on the mean squared standardized residual, and the rows it takes to judge it.
_USUAL_RESIDUALS = 0.1, 3.0
_ROWS_TO_JUDGE = 16


class HeteroLaplace(SearchMixin, PredictingMixin):
    """A Laplace approximation for the natural-parameter Gaussian.

    ``fit`` takes a private copy of the model in evaluation mode. Predictions use that copy, so
    the model is never written to, and later training takes effect at the next ``fit``.

    Parameters
    ----------
    model : nn.Module
        Returns natural parameters ``(..., 2K)``.
    likelihood : str or NaturalGaussianLikelihood
        ``"heteroscedastic_regression"``.
    sigma_noise : float
        The host's argument. It must be 1, since the model predicts the noise.
    prior_precision : float or Tensor
        Positive: one value, one per parameter tensor, or (except for kron) one per weight.
    prior_mean : float or Tensor
        One value, or one per weight.
    temperature : float
        Divides the log-likelihood, and so its curvature.
    enable_backprop : bool
        Whether predictions are differentiable in the inputs.
    dict_key_x, dict_key_y : str
        The keys of the inputs and the targets in mapping batches.
    backend : type, optional
        ``HeteroGGN`` (the default), ``HeteroEF``, or the host's Curvlinops or BackPACK GGN or EF.
    backend_kwargs : dict, optional
        ``{"low_rank": rank}`` for the low-rank structure; no other takes any.
    """

    # The host finds classes by `_key`. This one matches no request, so its own keep their classes.
    _key: ClassVar[Any] = (NAME, None)
    _subset: ClassVar[str]
    _structure: ClassVar[str]
    _curvature: ClassVar[type[Curvature]]
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        model: nn.Module,
        likelihood: Any = NAME,
        sigma_noise: Tensor | float = 1.0,
        prior_precision: Tensor | float = 1.0,
        prior_mean: Tensor | float = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        *,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
    ) -> None:
        if not is_ours(likelihood):
            raise ValueError(f"{type(self).__name__} takes likelihood={NAME!r} only.")
        if next(model.parameters(), None) is None:
            raise ValueError("The model has no parameters to put a posterior on.")
        if unknown := {*(backend_kwargs or ()), *(asdl_fisher_kwargs or ())} - {*self._defaults}:
            raise ValueError(f"{sorted(unknown)} cannot be set for this structure; leave them out.")
        kind, self._backpack = backends.resolve(backend)
        self._settings = self._defaults | (backend_kwargs or {})
        self._sizes = []
        BaseLaplace.__init__(
            self,
            model,
            NaturalGaussianLikelihood(),
            sigma_noise,
            prior_precision,
            prior_mean,
            temperature,
            enable_backprop,
            dict_key_x,
            dict_key_y,
            kind,
        )
        self._cover(self._names(unwrap(model)))
        if self._structure == "full" and self._subset != "last_layer":
            # A last layer's size is known once the first batch shows how it splits by target.
            FullCurvature.check_size(sum(self._sizes), self._device)

    def _names(self, model: nn.Module) -> list[str] | None:
        """Return the names of the posterior's parameters, or None if it takes data to tell."""
        raise NotImplementedError

    def _discover(self, module: nn.Module, x: Inputs, run: Runner) -> list[str]:
        names = self._names(unwrap(self.model))
        assert names is not None
        return names

    @property
    def _batches(self) -> BatchFormat:
        return BatchFormat(self.dict_key_x, self.dict_key_y)

    def _network(self, module: nn.Module, names: list[str]) -> Network:
        return Network(module, names, self._batches, shallow=self._subset == "last_layer")

    def _options(self) -> dict[str, Any]:
        """Return the structure's own arguments."""
        return {}

    def _empty(self, network: Network, groups: int) -> Curvature:
        return self._curvature(network.shapes, network.device, groups, **self._options())

    def _cover(self, names: list[str] | None) -> None:
        """Set the host's description of the posterior's parameters, and check the prior by it."""
        named = dict(unwrap(self.model).named_parameters())
        self.params = [named[name] for name in names or ()]
        self._sizes = [weight.numel() for weight in self.params]
        self.n_params = sum(self._sizes) if names else None
        self.n_layers = len(self._sizes) if names else None
        self._recheck_prior()

    def _adopt(self, fit: Fit) -> None:
        """Make ``fit`` the object's own. This can fail midway, so call it on a twin."""
        self._fit, self._cache, self._backend = fit, None, None
        self._cover(fit.network.names)
        self.loss = torch.tensor(fit.loss, dtype=self._dtype, device=self._device)
        self.n_data, self.n_obs, self.n_outputs = fit.n_data, fit.n_obs, 2 * fit.n_targets

    @property
    def mean(self) -> Tensor:
        """The weights at which the posterior was fitted."""
        return self._fitted().network.vector()

    def fit(
        self,
        train_loader: Iterable[Any],
        override: bool = True,
        progress_bar: bool = False,
        *,
        process_group: Any = None,
    ) -> None:
        """Sum the curvature over one pass, at the model's present weights.

        If it fails or is interrupted, the earlier posterior stays as it was.

        Parameters
        ----------
        train_loader : iterable
            Batches ``(x, y)``, or mappings with the targets under ``dict_key_y``.
        override : bool
            Whether to start afresh. If not, the rows are added to those seen before.
        progress_bar : bool
            Whether to show progress.
        process_group : torch.distributed.ProcessGroup, optional
            Every rank of the group passes its own shard, and gets the posterior of all of them.
        """
        loader = progress(train_loader, progress_bar, "Computing the curvature")
        self._refit(loader, override, process_group, warn=True)

    def _refit(
        self, loader: Iterable[Any], override: bool = True, group: Any = None, warn: bool = False
    ) -> None:
        with isolated(next(self.model.parameters()).device) as run:
            if group is None:
                result = self._fit_shard(snapshot(self.model), loader, run)
            else:
                settings = self._identity(), override
                module = distributed.agree(group, lambda: snapshot(self.model), settings)
                result = distributed.sum_fits(
                    group,
                    lambda: self._fit_shard(module, loader, run),
                    lambda names: self._network(module, names),
                    self._empty,
                )
            if result is None:
                raise ValueError(EMPTY_LOADER)
            fit, squares = result
            if warn:
                _warn_of_residuals(squares, fit.n_obs * fit.n_targets)
            if not override and self._fit is not None:
                _check_continues(fit, self._fit)
                fit.merge(self._fit)
            twin = self._clone()
            twin._adopt(fit)
        self.__dict__.update(vars(twin))

    def _fit_shard(
        self, module: nn.Module, loader: Iterable[Any], run: Runner
    ) -> tuple[Fit, float] | None:
        batches = self._batches.pairs(loader)
        if (first := next(batches, None)) is None:
            return None
        x = to_device(few_rows(first[1], self._batches), next(module.parameters()).device)
        check_model(module, x, self._batches, run)
        network = self._network(module, self._discover(module, x, run))
        self._clone()._cover(network.names)  # A prior of the wrong length fails before the pass.
        tracer = Tracer(network, run, self._backpack, outer_products=self._structure == "kron")
        return accumulate(chain([first], batches), tracer, self._backend_cls._rows, self._empty)

    def _identity(self) -> dict[str, Any]:
        return {
            "structure": [self._subset, self._structure],
            "curvature": "ggn" if self._backend_cls is backends.HeteroGGN else "ef",
            "options": self._options(),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the fit as tensors and plain values, without the model or any training row."""
        fit = self._fitted()
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "identity": self._identity() | checkpoint.describe(fit.network),
            "prior_precision": self.prior_precision.detach().clone(),
            "prior_mean": self.prior_mean.detach().clone(),
            "temperature": self.temperature,
            **checkpoint.dump(fit),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a stored fit, with its prior and temperature.

        The model must hold the weights that the fit was made at. If anything differs, this
        raises and the object stays as it was.
        """
        checkpoint.check_version(state_dict)
        twin = self._clone()
        try:
            with isolated(next(self.model.parameters()).device):
                twin._load(state_dict, snapshot(self.model))
        except KeyError as error:
            raise ValueError(f"The checkpoint lacks {error}. Pass it whole, as saved.") from None
        self.__dict__.update(vars(twin))

    def _load(self, state: Mapping[str, Any], module: nn.Module) -> None:
        stored = state["identity"]
        checkpoint.check_same(stored, self._identity())
        names = self._names(unwrap(self.model)) or stored["parameters"]
        known = dict(module.named_parameters())
        checkpoint.check_same(stored, {"parameters": [name for name in names if name in known]})
        network = self._network(module, names)
        checkpoint.check_same(stored, checkpoint.describe(network))
        self.prior_precision, self.prior_mean = 1.0, 0.0
        self._adopt(checkpoint.restore(state, network, self._empty))
        self.prior_precision, self.prior_mean = state["prior_precision"], state["prior_mean"]
        self.temperature = state["temperature"]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fit in the checkpoint format, so that no private class is stored."""
        state = vars(self) | {"_cache": None, "_backend": None}
        state["_prior_precision"] = self.prior_precision.detach()
        state["_prior_mean"] = self.prior_mean.detach()
        if (fit := self._fit) is not None:
            stored = {"format_version": checkpoint.FORMAT_VERSION, **checkpoint.dump(fit)}
            state["_fit"] = fit.network.module, fit.network.names, stored
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with torch.inference_mode(False):
            self._prior_precision = self._prior_precision.clone()
            if state.get("_fit") is not None:
                module, names, stored = state["_fit"]
                checkpoint.check_version(stored)
                self._fit = checkpoint.restore(stored, self._network(module, names), self._empty)


def _warn_of_residuals(squares: float, count: int) -> None:
    if count >= _ROWS_TO_JUDGE and not _USUAL_RESIDUALS[0] < squares < _USUAL_RESIDUALS[1]:
        warnings.warn(
            f"The standardized residuals have a root mean square of {squares**0.5:.3g}, far from "
            "1, so the error bars will be wrong. Likely causes: the model returns a mean and a "
            'log-variance (append `ToNatural("log_variance")`), it is not trained, or the targets '
            "are scaled differently than in training.",
            stacklevel=4,
        )


def _check_continues(new: Fit, old: Fit) -> None:
    def layout(fit: Fit) -> Any:
        return fit.network.names, fit.network.shapes, fit.network.device, fit.n_targets

    if layout(new) != layout(old):
        raise ValueError(
            "`override=False` needs the same parameters, device and targets as the earlier fit. "
            "Fit with `override=True`."
        )
    if not all(map(torch.equal, *(fit.network.module.parameters() for fit in (new, old)))):
        warnings.warn(
            "The weights changed since the earlier fit, so `override=False` adds curvature and "
            "loss from two different networks. Unless you mean that, as in continual learning, "
            "fit all the rows with `override=True`.",
            stacklevel=4,
        )
