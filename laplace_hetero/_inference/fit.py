"""The settings of a Laplace approximation, and the result of one pass over the training rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import nn

from .._math.layout import NATURAL, Layout
from .._math.noise import GAUSSIAN, NoiseFamily
from .._network.batches import BatchFormat
from .._network.copies import snapshot
from .._network.network import Network
from .._network.precision import widen_layers
from .._network.subsets import LastLayer, Subnetwork, Subset
from .._network.synthetic import InputShapes
from .._network.tracer import TracerPool
from .._structures import STRUCTURES, Curvature


@dataclass(frozen=True)
class Approximation:
    """The choices that define a Laplace approximation, apart from its prior.

    Attributes
    ----------
    subset : Subset
        Which weights the posterior is over.
    structure, options : str, mapping
        The name of the Hessian structure, and its own arguments.
    family : NoiseFamily
        The distribution of the standardized noise: Gaussian or Student-t.
    empirical : bool
        Whether the curvature is the empirical Fisher, and not the Fisher.
    backpack : bool
        Whether BackPACK computes the per-row gradients.
    batches : BatchFormat
        How loaders are read.
    """

    subset: Subset
    structure: str
    options: Mapping[str, int | bool | None] = field(default_factory=dict)
    family: NoiseFamily = GAUSSIAN
    empirical: bool = False
    backpack: bool = False
    batches: BatchFormat = field(default_factory=BatchFormat)

    def snapshot(self, model: nn.Module) -> nn.Module:
        """Return a private copy of the model, in evaluation mode and with frozen weights.

        Half precision becomes float32, unless the posterior is over the last layer only.
        """
        return snapshot(model, widen=not isinstance(self.subset, LastLayer))

    def network(
        self,
        module: nn.Module,
        names: list[str],
        input_layout: InputShapes | None,
        layout: Layout = NATURAL,
    ) -> Network:
        """Wrap a model's copy as a ``Network`` with a posterior over the parameters ``names``.

        If the model outputs natural parameters, the layers that hold ``names`` go from half
        precision to float32. The mean is a ratio of two outputs, and the small changes of drawn
        weights would be rounded away.
        """
        subset = self.subset
        if layout is NATURAL:
            widen_layers(module.get_submodule(name.rpartition(".")[0]) for name in names)
        columns = None
        if isinstance(subset, Subnetwork):
            _, columns = subset.select(module)
        return Network(
            module,
            names,
            self.batches,
            columns=columns,
            last_layer=isinstance(subset, LastLayer),
            discovered=subset == LastLayer(),
            input_layout=input_layout,
            layout=layout,
        )

    def empty_curvature(self, network: Network, groups: int) -> Curvature:
        """Return a zero curvature of the chosen Hessian structure, to accumulate the data into.

        It has ``groups`` diagonal blocks: one for each target if no weight affects two, and else 1.
        """
        return STRUCTURES[self.structure](network.shapes, network.device, groups, **self.options)


class Totals(NamedTuple):
    """Weighted sums over the training rows.

    ``loss`` is the negative log-likelihood without its constant, and ``squares`` sums the squared
    standardized residuals. ``n_data`` counts rows, ``n_obs`` output vectors (one for each row, or
    for each of its pixels or time steps), and ``n_values`` target values.
    """

    loss: float = 0.0
    squares: float = 0.0
    n_data: float = 0.0
    n_obs: float = 0.0
    n_values: float = 0.0

    def plus(self, other: "Totals") -> "Totals":
        """Return the field-by-field sum of two totals."""
        return Totals(*(first + second for first, second in zip(self, other)))


@dataclass(frozen=True, eq=False)
class Fit:
    """A private copy of a network, with its curvature and loss summed over the training rows.

    A fit has no prior. ``FittedModel`` adds one.
    """

    approximation: Approximation
    network: Network
    curvature: Curvature
    n_targets: int
    totals: Totals

    @cached_property
    def tracers(self) -> TracerPool:
        """The pool of working copies of the network, from which each prediction borrows one."""
        return TracerPool(self.network)
