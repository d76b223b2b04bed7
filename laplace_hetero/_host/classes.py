"""The classes that ``Laplace(...)`` returns, with the host's signatures and base classes."""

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
    """What Kronecker factors add, whatever the subset of weights."""

    _structure = "kron"
    H_facs = property(lambda la: matrices.kronecker_factors(la.fitted_model))

    def _take(self, arguments: dict[str, Any]) -> None:
        super()._take(arguments)
        self._damping = arguments["damping"]

    def _choices(self) -> dict[str, Any]:
        return super()._choices() | {"damping": self.damping}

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
    """The diagonal of the curvature of all trainable weights."""

    _structure = "diag"


class HeteroFullLaplace(HeteroLaplace, laplace.FullLaplace):
    """The whole curvature of all trainable weights."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR


class HeteroKronLaplace(_Kronecker, laplace.KronLaplace):
    """Kronecker factors for each trainable parameter.

    ``damping`` is laplace-torch's: whether the prior's root is added to each factor.
    """

    __init__ = constructor(__qualname__, f"{PRIOR} {KEYS} backend damping {_KWARGS}")


class HeteroLowRankLaplace(HeteroLaplace, laplace.LowRankLaplace):
    """The curvature's leading eigenpairs.

    By default it keeps those that matter beside the prior. ``backend_kwargs={"low_rank": rank}``
    fixes their number.
    """

    _structure = "lowrank"
    _stored_settings: dict[str, Any] = {}  # noqa: RUF012 (those of a loaded fit)

    def _choices(self) -> dict[str, Any]:
        return {"backend_kwargs": self._stored_settings | self._settings}

    @contextmanager
    def _with_stored(self, settings: dict[str, Any]) -> Iterator[None]:
        earlier = self._stored_settings
        self._stored_settings = settings
        try:
            yield
        except BaseException:
            self._stored_settings = earlier
            raise

    @wraps(HeteroLaplace.fit)
    def fit(self, train_loader: Loader, override: bool = True, *args: Any, **kwargs: Any) -> None:
        with self._with_stored({} if override else self._stored_settings):
            super().fit(train_loader, override, *args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a stored fit. Unless this object was given a rank, that fit keeps its own."""
        rank = checkpoint.stored_choices(state_dict).get("options", {}).get("rank")
        with self._with_stored({} if rank is None else {"low_rank": rank or "auto"}):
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

    def _take(self, arguments: dict[str, Any]) -> None:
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
    """The diagonal of the last layer's curvature."""

    _structure = "diag"


class HeteroFullLLLaplace(LastLayerLaplace, laplace.FullLLLaplace):
    """The last layer's whole curvature, kept as one block per target where that is exact."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR


class HeteroKronLLLaplace(_Kronecker, LastLayerLaplace, laplace.KronLLLaplace):
    """Kronecker factors of the last layer's curvature; the default."""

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

    def _take(self, arguments: dict[str, Any]) -> None:
        subset = subset_for("subnetwork", arguments["model"], arguments)
        assert isinstance(subset, Subnetwork)
        self._subnetwork_indices = subset.indices
        self.n_params_subnet = len(subset.indices)
        if isinstance(backend := arguments["enable_backprop"], type):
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
        """All of the model's weights, as in the host; ``mean_subnet`` has the covered ones."""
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
        """Draw the covered weights, and return them among all of the model's, as the host does."""
        return self.assemble_full_samples(super().sample(n_samples, generator))

    def square_norm(self, value: Tensor) -> Tensor:
        """As for all weights; ``value`` holds the covered weights, or all of the model's."""
        whole = len(value) == self.n_params
        indices = self._subnetwork_indices.to(value.device)
        return super().square_norm(value[indices] if whole else value)


class HeteroDiagSubnetLaplace(SubnetworkLaplace, laplace.DiagSubnetLaplace):
    """The diagonal of a subnetwork's curvature."""

    _structure = "diag"


class HeteroFullSubnetLaplace(SubnetworkLaplace, laplace.FullSubnetLaplace):
    """A subnetwork's whole curvature."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR
