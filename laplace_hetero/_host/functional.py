"""The classes for ``hessian_structure="gp"``: the same posterior, kept in function space."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import laplace
from laplace.likelihoods import Likelihood
from torch import nn

from .._structures import KernelCurvature
from .base import HeteroLaplace, Number
from .classes import LastLayerLaplace
from .likelihood import NAME


def _checked(n_subset: object, independent_outputs: bool, model: nn.Module) -> int:
    if not isinstance(n_subset, Integral) or int(n_subset) < 1:
        raise ValueError(
            f'"gp" needs `n_subset`, the most rows to keep, such as 1000; it got {n_subset!r}.'
        )
    if independent_outputs:
        raise ValueError("`independent_outputs` would drop the targets' covariance; leave it out.")
    for weight in list(model.parameters())[:1]:
        KernelCurvature.check_size(int(n_subset), weight.device)
    return int(n_subset)


class HeteroFunctionalLaplace(HeteroLaplace, laplace.FunctionalLaplace):
    """The posterior over all trainable weights, from the Gram matrix of some rows.

    Parameters
    ----------
    n_subset : int
        The most rows to keep. With all of them, this is the full posterior. With fewer, a second
        pass projects every row on those that were kept.
    seed : int
        Draws the subset.
    independent_outputs : bool
        laplace-torch's argument. It must be False.
    """

    _structure = "gp"

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        n_subset: int | None = None,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type | None = None,
        backend_kwargs: Mapping[str, Any] | None = None,
        independent_outputs: bool = False,
        seed: int = 0,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        self.n_subset, self.seed = _checked(n_subset, independent_outputs, model), int(seed)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, dict_key_x, dict_key_y, backend),
            backend_kwargs,
            dict_key_weight=dict_key_weight,
        )

    def _options(self) -> dict[str, int | bool]:
        return {"n_subset": self.n_subset, "seed": self.seed}


class HeteroFunctionalLLLaplace(LastLayerLaplace, laplace.FunctionalLLLaplace):
    """The same for the last layer."""

    _structure = "gp"

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str = NAME,
        n_subset: int | None = None,
        sigma_noise: Number = 1.0,
        prior_precision: Number = 1.0,
        prior_mean: Number = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        feature_reduction: str | None = None,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        last_layer_name: str | Sequence[str] | None = None,
        backend: type | None = None,
        backend_kwargs: Mapping[str, Any] | None = None,
        independent_outputs: bool = False,
        seed: int = 0,
        *,
        dict_key_weight: str | None = None,
    ) -> None:
        self.n_subset, self.seed = _checked(n_subset, independent_outputs, model), int(seed)
        super().__init__(
            *(model, likelihood, sigma_noise, prior_precision, prior_mean, temperature),
            *(enable_backprop, feature_reduction, dict_key_x, dict_key_y, backend),
            last_layer_name,
            backend_kwargs,
            dict_key_weight=dict_key_weight,
        )

    def _options(self) -> dict[str, int | bool]:
        return {"n_subset": self.n_subset, "seed": self.seed}
