"""Which weights a posterior covers: all that train, the last layer, or a subnetwork."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from .copies import replicate
from .last_layers import parameters_under

# The names of the covered parameters, or None if it takes rows to tell; and for a subnetwork, the
# covered entries of their concatenation.
Selection = tuple[list[str] | None, Tensor | None]


@dataclass(frozen=True)
class AllWeights:
    """Every parameter that requires a gradient, or the ``names`` that did so for a stored fit."""

    names: tuple[str, ...] | None = None
    name: ClassVar[str] = "all"

    def select(self, model: nn.Module) -> Selection:
        if self.names is not None:
            return list(self.names), None
        named = replicate(model).named_parameters()
        if not (names := [name for name, weight in named if weight.requires_grad]):
            raise ValueError(
                "Every parameter is frozen. Call `requires_grad_()` on those that the posterior "
                'should cover, or use subset_of_weights="last_layer".'
            )
        return names, None


@dataclass(frozen=True)
class LastLayer:
    """The parameters of the modules ``layers``, or of those that the model ends in."""

    layers: tuple[str, ...] | None = None
    name: ClassVar[str] = "last_layer"

    def select(self, model: nn.Module) -> Selection:
        if self.layers is None:
            return None, None
        # A name may count the wrappers that the copy has dropped.
        twin = replicate(model)
        wrapped = dict(model.named_modules())
        names = {id(weight): name for name, weight in twin.named_parameters()}
        found = set()
        for layer in self.layers:
            owner = model if layer in wrapped else twin
            found |= {names[id(owner.get_parameter(n))] for n in parameters_under(owner, [layer])}
        return [name for name in names.values() if name in found], None


@dataclass(frozen=True, eq=False)
class Subnetwork:
    """The entries ``indices`` of the vector of all parameters, frozen ones included."""

    indices: Tensor
    name: ClassVar[str] = "subnetwork"

    def select(self, model: nn.Module) -> Selection:
        names, weights = zip(*replicate(model).named_parameters())
        sizes = self.indices.new_tensor([weight.numel() for weight in weights])
        owners = torch.bucketize(self.indices, sizes.cumsum(0), right=True)
        touched = owners.unique()
        skipped = sizes.index_fill(0, touched, 0).cumsum(0)
        return [names[index] for index in touched.tolist()], self.indices - skipped[owners]


Subset = AllWeights | LastLayer | Subnetwork


def trained_weights(model: nn.Module) -> list[str]:
    """Return the weights that were trained: those that require a gradient, if any does.

    A model that was loaded for inference is wholly frozen. Then they are its adapters, as peft
    marks them, and without adapters they are all its weights.
    """
    model = replicate(model)
    named = {name: own for name, own in model.named_parameters() if own.is_floating_point()}
    adapters = tuple(
        f"{name}.{part}."
        for name, module in model.named_modules()
        for part in getattr(module, "adapter_layer_names", ())
    )
    unfrozen = [name for name, weight in named.items() if weight.requires_grad]
    adapted = [name for name in named if name.startswith(adapters)]
    return unfrozen or adapted or list(named)
