"""The classes that ``Laplace(...)`` returns, with the host's signatures and base classes."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar

import laplace
import torch
from laplace.likelihoods import Likelihood
from laplace.utils.feature_extractor import FeatureReduction
from torch import Tensor, nn

from .._network.subsets import LastLayer, Subnetwork
from . import matrices
from .base import HeteroLaplace, Number
from .likelihood import NAME


def _set_damping(la: "HeteroKronLaplace | HeteroKronLLLaplace", value: bool) -> None:
    if la._fitted is not None and bool(value) != la.damping:
        raise AttributeError(
            "`damping` cannot change once the object is fitted. Set it before `fit`, or pass "
            "`damping=` to a new Laplace object."
        )
    la._damping = value


# Attributes that one structure has, whatever the subset of weights.
_DAMPING = property(lambda la: bool(la._damping), _set_damping)
_FACTORS = property(lambda la: matrices.kronecker_factors(la.fitted_model))
_COVARIANCE_FACTOR = property(lambda la: matrices.covariance_factor(la.fitted_model))


class HeteroDiagLaplace(HeteroLaplace, laplace.DiagLaplace):
    """The diagonal of the curvature of all trainable weights."""

    _structure = "diag"


class HeteroFullLaplace(HeteroLaplace, laplace.FullLaplace):
    """The whole curvature of all trainable weights."""

    _structure = "full"
    posterior_scale = _COVARIANCE_FACTOR


class HeteroKronLaplace(HeteroLaplace, laplace.KronLaplace):
    """Kronecker factors for each trainable parameter.

    ``damping`` is laplace-torch's: whether the prior's root is added to each factor.
    """

    _structure = "kron"
    damping, H_facs = _DAMPING, _FACTORS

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
        damping: bool = False,
        backend_kwargs: Mapping[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        self._damping = damping
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, dict_key_x, dict_key_y, backend),
            *(backend_kwargs, asdl_fisher_kwargs),
            dict_key_weight=dict_key_weight,
        )

    def _options(self) -> dict[str, int | bool]:
        return {"damping": self.damping}


class HeteroLowRankLaplace(HeteroLaplace, laplace.LowRankLaplace):
    """The curvature's leading eigenpairs: 10, or ``backend_kwargs={"low_rank": rank}``."""

    _structure = "lowrank"
    _default_settings: ClassVar[dict[str, int]] = {"low_rank": 10}

    def _options(self) -> dict[str, int | bool]:
        if (rank := self._settings["low_rank"]) == "auto":
            return {"rank": 0}
        if not isinstance(rank, Integral) or int(rank) < 1:
            raise ValueError(f'`low_rank` must be a positive integer or "auto", not {rank!r}.')
        return {"rank": int(rank)}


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

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        feature_reduction: str | None = None,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        last_layer_name: str | Sequence[str] | None = None,
        backend_kwargs: Mapping[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        if feature_reduction is not None:
            FeatureReduction(feature_reduction)
        self._last_layer_name = last_layer_name
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, dict_key_x, dict_key_y, backend),
            *(backend_kwargs, asdl_fisher_kwargs),
            dict_key_weight=dict_key_weight,
        )

    def _subset(self) -> LastLayer:
        if (layers := self._last_layer_name) is None:
            return LastLayer()
        return LastLayer((layers,) if isinstance(layers, str) else tuple(layers))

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


class HeteroKronLLLaplace(LastLayerLaplace, laplace.KronLLLaplace):
    """Kronecker factors of the last layer's curvature; the default."""

    _structure = "kron"
    damping, H_facs = _DAMPING, _FACTORS

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        feature_reduction: str | None = None,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        last_layer_name: str | Sequence[str] | None = None,
        damping: bool = False,
        backend_kwargs: Mapping[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        self._damping = damping
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, feature_reduction, dict_key_x, dict_key_y, backend),
            *(last_layer_name, backend_kwargs, asdl_fisher_kwargs),
            dict_key_weight=dict_key_weight,
        )

    def _options(self) -> dict[str, int | bool]:
        return {"damping": self.damping}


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

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        subnetwork_indices: Tensor | None = None,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        *,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: Mapping[str, Any] | None = None,
        asdl_fisher_kwargs: None = None,
        dict_key_weight: str | None = None,
    ) -> None:
        total, indices = sum(weight.numel() for weight in model.parameters()), subnetwork_indices
        if not (
            isinstance(indices, Tensor)
            and indices.dtype == torch.long
            and indices.ndim == 1
            and 0 < len(indices) == len(indices.unique())
            and 0 <= indices.min() <= indices.max() < total
        ):
            raise ValueError(
                f"`subnetwork_indices` must be a non-empty int64 vector of distinct values from 0 "
                f"to {total - 1}, such as a mask's `select()` gives."
            )
        if isinstance(enable_backprop, type):
            if backend is not None:
                raise ValueError("`backend` was given twice. Pass it once, by name.")
            backend, enable_backprop = enable_backprop, False
        self._subnetwork_indices = indices.clone()
        self.n_params_subnet = len(indices)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, dict_key_x, dict_key_y, backend),
            *(backend_kwargs, asdl_fisher_kwargs),
            dict_key_weight=dict_key_weight,
        )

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
        mean, indices = self.mean, self._subnetwork_indices.to(self._device)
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
