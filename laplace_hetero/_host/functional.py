"""The classes for ``hessian_structure="gp"``: the Laplace posterior in function space."""

from typing import Any

import laplace

from .._inference.choices import options_for
from .._structures import KernelCurvature
from .arguments import KEYS, PRIOR, constructor
from .base import HeteroLaplace
from .classes import LastLayerLaplace

_LAST = "backend backend_kwargs independent_outputs seed"


class _Functional(HeteroLaplace):
    """Adds the function-space arguments ``n_subset`` and ``seed``, for any subset of weights."""

    _structure = "gp"

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        options = options_for("gp", arguments)
        self.n_subset = options["n_subset"]
        self.seed = options["seed"]
        weight = next(arguments["model"].parameters(), None)
        if weight is not None:
            KernelCurvature.check_size(self.n_subset, weight.device)
        super()._store_arguments(arguments)

    def _structure_arguments(self) -> dict[str, Any]:
        return {"n_subset": self.n_subset, "seed": self.seed}


class HeteroFunctionalLaplace(_Functional, laplace.FunctionalLaplace):
    """The posterior over all trainable weights, from the Gram matrix of some rows.

    Parameters
    ----------
    n_subset : int
        The most rows to keep. With all of them, this is the full posterior. With fewer, a second
        pass projects every row on those that were kept.
    seed : int
        The seed with which the subset of rows is drawn.
    independent_outputs : bool
        laplace-torch's argument. It must be False.
    """

    __init__ = constructor(__qualname__, f"n_subset {PRIOR} {KEYS} {_LAST}")


class HeteroFunctionalLLLaplace(_Functional, LastLayerLaplace, laplace.FunctionalLLLaplace):
    """The posterior over the last layer, from the Gram matrix of at most ``n_subset`` rows."""

    __init__ = constructor(
        __qualname__, f"n_subset {PRIOR} feature_reduction {KEYS} last_layer_name {_LAST}"
    )
