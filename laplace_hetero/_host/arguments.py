"""Constructors that take the common arguments and a class's own, in the host's order."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, make_dataclass
from functools import wraps
from inspect import Parameter, signature
from typing import Any

from torch import Tensor

from .base import HeteroLaplace

PRIOR = "sigma_noise prior_precision prior_mean temperature enable_backprop"
KEYS = "dict_key_x dict_key_y"

# Each argument's type and default.
_COMMON = {
    name: (found.annotation, MISSING if found.default is Parameter.empty else found.default)
    for name, found in signature(HeteroLaplace).parameters.items()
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
    """Return the ``__init__`` of the class ``owner``, with the arguments that the strings list.

    ``model`` and ``likelihood`` come first, and ``dict_key_weight`` last. All of them go to the
    class's ``_take``, and the common ones then to ``HeteroLaplace``.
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
        self._take(given)
        HeteroLaplace.__init__(self, **{name: given[name] for name in _COMMON if name in given})

    return __init__
