"""Builds each Laplace class's constructor, with its arguments in laplace-torch's order."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, make_dataclass
from functools import wraps
from inspect import Parameter, signature
from typing import Any

from torch import Tensor

from .base import HeteroLaplace

# Runs of argument names that many of the signatures share.
PRIOR = "sigma_noise prior_precision prior_mean temperature enable_backprop"
KEYS = "dict_key_x dict_key_y"


def _default(parameter: Parameter) -> object:
    """Return a parameter's default as a dataclass field takes it."""
    return MISSING if parameter.default is Parameter.empty else parameter.default


# The type and the default of each of `HeteroLaplace`'s arguments, and then of all arguments.
_COMMON = {
    name: (parameter.annotation, _default(parameter))
    for name, parameter in signature(HeteroLaplace).parameters.items()
}
_ARGUMENTS = _COMMON | {
    "damping": (bool, False),
    "feature_reduction": (str | None, None),
    "last_layer_name": (str | Sequence[str] | None, None),
    "subnetwork_indices": (Tensor | None, None),
    "n_subset": (int | None, None),
    "independent_outputs": (bool, False),
    "seed": (int, 0),
}


def constructor(owner: str, positional: str, by_name: str = "") -> Callable[..., None]:
    """Return an ``__init__`` for the class named ``owner``.

    ``positional`` and ``by_name`` list its arguments, separated by spaces; the latter are
    keyword-only. ``model`` and ``likelihood`` come first, and ``dict_key_weight`` last. The
    ``__init__`` passes all of them to the class's ``_store_arguments``, and those that every
    Laplace class has on to ``HeteroLaplace.__init__``.
    """
    names = ["model", "likelihood", *positional.split()]
    fields = []
    for name in *names, *by_name.split(), "dict_key_weight":
        annotation, default = _ARGUMENTS[name]
        fields.append((name, annotation, field(default=default, kw_only=name not in names)))
    # A dataclass has a real signature, and refuses a wrong call in Python's own words.
    call: Any = make_dataclass(owner, fields)

    @wraps(call.__init__)
    def __init__(self: HeteroLaplace, *args: object, **kwargs: object) -> None:
        given = vars(call(*args, **kwargs))
        self._store_arguments(given)
        HeteroLaplace.__init__(self, **{name: given[name] for name in _COMMON if name in given})

    return __init__
