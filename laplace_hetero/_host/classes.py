"""The classes that ``Laplace(...)`` returns, with laplace-torch's signatures and base classes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import laplace
import torch
from laplace.utils.feature_extractor import FeatureReduction
from torch import Tensor

from .._inference.choices import subset_for
from .._network.batches import Loader
from .._network.subsets import Subnetwork, Subset
from .._storage import checkpoint
from . import matrices
from .arguments import KEYS, PRIOR, constructor
from .base import HeteroLaplace

_KWARGS = "backend_kwargs asdl_fisher_kwargs"
_LAST_LAYER = f"{PRIOR} feature_reduction {KEYS} backend last_layer_name"
_COVARIANCE_FACTOR = property(lambda la: matrices.covariance_factor(la.fitted_model))


class _Kronecker(HeteroLaplace):
    """The base of the Kronecker-factored Laplace classes, for any subset of the weights.

    It adds two attributes of laplace-torch: ``H_facs``, the Kronecker factors, and ``damping``,
    which says whether the square root of the prior precision is added to each factor.
    """

    _structure = "kron"
    H_facs = property(lambda la: matrices.kronecker_factors(la.fitted_model))

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        super()._store_arguments(arguments)
        self._damping = arguments["damping"]

    def _structure_arguments(self) -> dict[str, Any]:
        return super()._structure_arguments() | {"damping": self.damping}

    @property
    def damping(self) -> bool:
        return bool(self._damping)

    @damping.setter
    def damping(self, value: bool) -> None:
        if self._fitted is not None and bool(value) != self.damping:
            raise AttributeError(
                "`damping` cannot change once the object is fitted. Set it before `fit`, or pass "
                "`damping=` to a new Laplace object."
            )
        self._damping = value


class HeteroDiagLaplace(HeteroLaplace, laplace.DiagLaplace):
    """A posterior over all trainable weights, with the diagonal of the curvature."""

    _structure = "diag"


class HeteroFullLaplace(HeteroLaplace, laplace.FullLaplace):
    """A posterior over all trainable weights, with the full curvature matrix."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR


class HeteroKronLaplace(_Kronecker, laplace.KronLaplace):
    """A posterior over all trainable weights, with Kronecker factors for each parameter tensor.

    ``damping`` is laplace-torch's: whether the square root of the prior precision is added to each
    factor.
    """

    __init__ = constructor(__qualname__, f"{PRIOR} {KEYS} backend damping {_KWARGS}")


class HeteroLowRankLaplace(HeteroLaplace, laplace.LowRankLaplace):
    """A posterior over all trainable weights, with the curvature's leading eigenpairs.

    By default it keeps the eigenvalues that matter beside the prior precision.
    ``backend_kwargs={"low_rank": rank}`` fixes their number.
    """

    _structure = "lowrank"
    _stored_settings: dict[str, Any] = {}  # noqa: RUF012 (a loaded fit's `backend_kwargs`)

    def _structure_arguments(self) -> dict[str, Any]:
        return {"backend_kwargs": self._stored_settings | self._settings}

    @contextmanager
    def _with_stored(self, settings: dict[str, Any]) -> Iterator[None]:
        """Use a checkpoint's low-rank ``settings``; restore the old ones if the block raises."""
        earlier = self._stored_settings
        self._stored_settings = settings
        try:
            yield
        except BaseException:
            self._stored_settings = earlier
            raise

    @wraps(HeteroLaplace.fit)
    def fit(self, train_loader: Loader, override: bool = True, *args: Any, **kwargs: Any) -> None:
        settings = {} if override else self._stored_settings
        with self._with_stored(settings):
            super().fit(train_loader, override, *args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a stored fit, and adopt its ``low_rank`` unless this object was given one."""
        rank = checkpoint.stored_choices(state_dict).get("options", {}).get("rank")
        settings = {}
        if rank is not None:
            settings["low_rank"] = rank or "auto"
        with self._with_stored(settings):
            super().load_state_dict(state_dict)


class LastLayerLaplace(HeteroLaplace):
    """A posterior over the last layer, or over all the heads, whether frozen or not.

    Parameters
    ----------
    last_layer_name : str or sequence of str, optional
        The modules whose parameters are covered. By default: every Linear or convolution that
        reaches the output through no other one.
    feature_reduction : str, optional
        laplace-torch's argument. It changes nothing, as any pooling is differentiated exactly.
    """

    __init__ = constructor(__qualname__, f"{_LAST_LAYER} {_KWARGS}")

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        if arguments["feature_reduction"] is not None:
            FeatureReduction(arguments["feature_reduction"])
        self._last_layer_name = arguments["last_layer_name"]

    def _subset(self) -> Subset:
        return subset_for("last_layer", self.model, {"last_layer_name": self._last_layer_name})

    def functional_variance_fast(self, X: object) -> tuple[Tensor, Tensor]:
        """Return the mean and its epistemic variance for the input ``X``, each ``(..., K)``."""
        mean, _, epistemic = self(X, diagonal_output=True)
        return mean, epistemic


class HeteroDiagLLLaplace(LastLayerLaplace, laplace.DiagLLLaplace):
    """A posterior over the last layer, with the diagonal of the curvature."""

    _structure = "diag"


class HeteroFullLLLaplace(LastLayerLaplace, laplace.FullLLLaplace):
    """A posterior over the last layer, with the full curvature.

    Where the curvature is exactly block-diagonal by target, only those blocks are stored.
    """

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR


class HeteroKronLLLaplace(_Kronecker, LastLayerLaplace, laplace.KronLLLaplace):
    """A posterior over the last layer, with a Kronecker-factored curvature; the default."""

    __init__ = constructor(__qualname__, f"{_LAST_LAYER} damping {_KWARGS}")


class SubnetworkLaplace(HeteroLaplace):
    """A posterior over chosen weights; the others stay at their values.

    Parameters
    ----------
    subnetwork_indices : Tensor
        Distinct indices into the vector of all of ``model.parameters()``, frozen ones included,
        as laplace-torch's masks give them.
    enable_backprop : bool
        In laplace-torch this position holds ``backend``, so a class given here is taken for that.
    """

    __init__ = constructor(__qualname__, f"subnetwork_indices {PRIOR}", f"{KEYS} backend {_KWARGS}")

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        subset = subset_for("subnetwork", arguments["model"], arguments)
        assert isinstance(subset, Subnetwork)
        self._subnetwork_indices = subset.indices
        self.n_params_subnet = len(subset.indices)
        backend = arguments["enable_backprop"]  # laplace-torch has `backend` in this position.
        if isinstance(backend, type):
            if arguments["backend"] is not None:
                raise ValueError("`backend` was given twice. Pass it once, by name.")
            arguments.update(backend=backend, enable_backprop=False)

    def _subset(self) -> Subnetwork:
        return Subnetwork(self._subnetwork_indices)

    @property
    def covered_sizes(self) -> list[int]:
        return [self.n_params_subnet]

    @property
    def params(self) -> list[Tensor]:
        return list(self.model.parameters())

    @property
    def n_params(self) -> int:
        return sum(weight.numel() for weight in self.params)

    @property
    def n_layers(self) -> int:
        return len(self.params)

    @property
    def mean(self) -> Tensor:
        """All of the model's weights, as in laplace-torch; ``mean_subnet`` has the covered ones."""
        weights = self.fitted_model.fit.network.module.parameters()
        return torch.cat([weight.flatten() for weight in weights]).to(self._dtype)

    @property
    def mean_subnet(self) -> Tensor:
        return self.fitted_model.fit.network.vector()

    def assemble_full_samples(self, subnet_samples: Tensor) -> Tensor:
        """Put draws ``(S, n_params_subnet)`` among the other weights, giving ``(S, n_params)``."""
        mean = self.mean
        indices = self._subnetwork_indices.to(self._device)
        self.fitted_model.fit.network.require_draws(len(subnet_samples), len(mean))
        return mean.expand(len(subnet_samples), -1).index_copy(1, indices, subnet_samples)

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draw weight vectors ``(S, n_params)``, in which only the covered weights vary."""
        return self.assemble_full_samples(super().sample(n_samples, generator))

    def square_norm(self, value: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance; ``value`` has the covered weights, or all."""
        if len(value) == self.n_params:
            value = value[self._subnetwork_indices.to(value.device)]
        return super().square_norm(value)


class HeteroDiagSubnetLaplace(SubnetworkLaplace, laplace.DiagSubnetLaplace):
    """A posterior over a subnetwork, with the diagonal of the curvature."""

    _structure = "diag"


class HeteroFullSubnetLaplace(SubnetworkLaplace, laplace.FullSubnetLaplace):
    """A posterior over a subnetwork, with the full curvature matrix."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR
