"""The choices of ``subset_of_weights``: which weights a posterior covers.

- ``"all"``: every parameter that requires a gradient.
- ``"last_layer"``: the modules ``last_layer_name``, frozen or not. By default they are every Linear
  or convolution that reaches the output through no other one (``last_layers.py``).
- ``"subnetwork"``: the ``subnetwork_indices`` into the vector of all of ``model.parameters()``, as
  laplace-torch's masks give them.

Each class's ``select`` returns the ``Selection`` for a model.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from .copies import replicate
from .last_layers import parameters_under

# The names of the covered parameters, or None if the model must be run to find them; and for a
# subnetwork, the covered entries of their concatenation.
Selection = tuple[list[str] | None, Tensor | None]


@dataclass(frozen=True)
class AllWeights:
    """Selects for the posterior every parameter that requires a gradient, or those in ``names``."""

    names: tuple[str, ...] | None = None
    name: ClassVar[str] = "all"

    def select(self, model: nn.Module) -> Selection:
        if self.names is not None:
            return list(self.names), None
        named = replicate(model).named_parameters()
        names = [name for name, weight in named if weight.requires_grad]
        if not names:
            raise ValueError(
                "Every parameter is frozen. Call `requires_grad_()` on those that the posterior "
                'should cover, or use subset_of_weights="last_layer".'
            )
        return names, None


@dataclass(frozen=True)
class LastLayer:
    """Selects for the posterior the named ``layers``, or by default the model's last layers."""

    layers: tuple[str, ...] | None = None
    name: ClassVar[str] = "last_layer"

    def select(self, model: nn.Module) -> Selection:
        if self.layers is None:
            return None, None
        # A layer may be named with or without the wrappers that the copy drops.
        replica = replicate(model)
        wrapped = dict(model.named_modules())
        names = {id(weight): name for name, weight in replica.named_parameters()}
        found = set()
        for layer in self.layers:
            owner = model if layer in wrapped else replica
            found |= {names[id(owner.get_parameter(n))] for n in parameters_under(owner, [layer])}
        return [name for name in names.values() if name in found], None


@dataclass(frozen=True, eq=False)
class Subnetwork:
    """Selects for the posterior the entries ``indices`` of the vector of all parameters.

    That vector includes the parameters that require no gradient.
    """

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
    """Return the names of the weights that were trained: those that require a gradient, if any do.

    A model that was loaded for inference is wholly frozen. Then the result is the weights of its
    peft adapters, or all its weights if it has no adapters.
    """
    model = replicate(model)
    named = {name: w for name, w in model.named_parameters() if w.is_floating_point()}
    adapters = tuple(
        f"{name}.{part}."
        for name, module in model.named_modules()
        for part in getattr(module, "adapter_layer_names", ())
    )
    unfrozen = [name for name, weight in named.items() if weight.requires_grad]
    adapted = [name for name in named if name.startswith(adapters)]
    return unfrozen or adapted or list(named)
