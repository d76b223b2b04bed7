"""Which weights a posterior covers: all that train, the last layer, or a subnetwork."""

from collections.abc import Sequence
from typing import Any

import torch
from laplace.utils.feature_extractor import FeatureReduction
from torch import Tensor, nn

from .._network.batches import Inputs
from .._network.copies import unwrap
from .._network.network import Network
from .._network.probing import find_last_layers, parameters_under
from .._network.running import Runner
from .base import HeteroLaplace
from .likelihood import NAME


class AllWeights(HeteroLaplace):
    """A posterior over every parameter that requires a gradient."""

    _subset = "all"

    def _names(self, model: nn.Module) -> list[str]:
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        if not names:
            raise ValueError(
                "Every parameter is frozen. Call `requires_grad_()` on those that the posterior "
                'should cover, or use subset_of_weights="last_layer".'
            )
        return names


class LastLayer(HeteroLaplace):
    """A posterior over the last layer, or over all the heads, whether frozen or not.

    Parameters
    ----------
    last_layer_name : str or sequence of str, optional
        The modules whose parameters are covered. By default: every Linear or convolution that
        reaches the output through no other one.
    feature_reduction : str, optional
        The host's argument. It changes nothing, as any pooling is differentiated exactly.
    """

    _subset = "last_layer"

    def __init__(
        self,
        *args: Any,
        last_layer_name: str | Sequence[str] | None = None,
        feature_reduction: str | None = None,
        **kwargs: Any,
    ) -> None:
        if feature_reduction is not None:
            FeatureReduction(feature_reduction)
        self._last_layer_name = last_layer_name
        super().__init__(*args, **kwargs)

    def _names(self, model: nn.Module) -> list[str] | None:
        if (layers := self._last_layer_name) is None:
            return None
        return parameters_under(model, [layers] if isinstance(layers, str) else list(layers))

    def _discover(self, module: nn.Module, x: Inputs, run: Runner) -> list[str]:
        return self._names(module) or parameters_under(module, find_last_layers(module, x, run))


class Subnetwork(HeteroLaplace):
    """A posterior over chosen weights; the others stay at their values.

    Parameters
    ----------
    subnetwork_indices : Tensor
        Distinct indices into the vector of all of ``model.parameters()``, frozen ones included,
        as the host's masks give them.
    """

    _subset = "subnetwork"

    def __init__(
        self,
        model: nn.Module,
        likelihood: Any = NAME,
        subnetwork_indices: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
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
        self._subnetwork_indices = indices.clone()
        self.n_params_subnet = len(indices)
        super().__init__(model, likelihood, *args, **kwargs)

    def _locate(self, model: nn.Module) -> tuple[list[str], Tensor]:
        """Return the parameters that the indices touch, and the indices among those alone."""
        names, weights = zip(*model.named_parameters())
        indices = self._subnetwork_indices
        sizes = indices.new_tensor([weight.numel() for weight in weights])
        owners = torch.bucketize(indices, sizes.cumsum(0), right=True)
        touched = owners.unique()
        skipped = sizes.index_fill(0, touched, 0).cumsum(0)
        return [names[index] for index in touched.tolist()], indices - skipped[owners]

    def _names(self, model: nn.Module) -> list[str]:
        return self._locate(model)[0]

    def _network(self, module: nn.Module, names: list[str]) -> Network:
        return Network(module, names, self._batches, self._locate(module)[1])

    def _cover(self, names: list[str] | None) -> None:
        self.params = list(unwrap(self.model).parameters())
        self._sizes = [self.n_params_subnet]
        self.n_params = sum(weight.numel() for weight in self.params)
        self.n_layers = len(self.params)
        self._recheck_prior()

    @property
    def mean(self) -> Tensor:
        """All of the model's weights, as in the host; ``mean_subnet`` has the covered ones."""
        weights = self._fitted().network.module.parameters()
        return torch.cat([weight.flatten() for weight in weights]).to(self._dtype)

    @property
    def mean_subnet(self) -> Tensor:
        return self._fitted().network.vector()

    def assemble_full_samples(self, subnet_samples: Tensor) -> Tensor:
        mean, indices = self.mean, self._subnetwork_indices.to(self._device)
        self._fitted().network.require_draws(len(subnet_samples), len(mean))
        return mean.expand(len(subnet_samples), -1).index_copy(1, indices, subnet_samples)

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draw the covered weights, and return them among all of the model's, as the host does."""
        return self.assemble_full_samples(super().sample(n_samples, generator))

    def _covered(self, value: Tensor) -> Tensor:
        whole = len(value) == self.n_params
        return value[self._subnetwork_indices.to(value.device)] if whole else value
