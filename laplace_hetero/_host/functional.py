"""The classes for ``hessian_structure="gp"``: the same posterior, kept in function space."""

from typing import Any

import laplace

from .._inference.choices import options_for
from .._structures import KernelCurvature
from .arguments import KEYS, PRIOR, constructor
from .base import HeteroLaplace
from .classes import LastLayerLaplace

_LAST = "backend backend_kwargs independent_outputs seed"


class _Functional(HeteroLaplace):
    """What function space adds, whatever the subset of weights."""

    _structure = "gp"

    def _take(self, arguments: dict[str, Any]) -> None:
        options = options_for("gp", arguments)
        self.n_subset = options["n_subset"]
        self.seed = options["seed"]
        if (weight := next(arguments["model"].parameters(), None)) is not None:
            KernelCurvature.check_size(self.n_subset, weight.device)
        super()._take(arguments)

    def _choices(self) -> dict[str, Any]:
        return {"n_subset": self.n_subset, "seed": self.seed}


class HeteroFunctionalLaplace(_Functional, laplace.FunctionalLaplace):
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

    __init__ = constructor(__qualname__, f"n_subset {PRIOR} {KEYS} {_LAST}")


class HeteroFunctionalLLLaplace(_Functional, LastLayerLaplace, laplace.FunctionalLLLaplace):
    """The same for the last layer."""

    __init__ = constructor(
        __qualname__, f"n_subset {PRIOR} feature_reduction {KEYS} last_layer_name {_LAST}"
    )
