"""Makes laplace-torch accept our likelihoods. No other file touches laplace-torch's globals.

laplace-torch has no registry, so two of its functions are wrapped. It looks them up at call time,
which is why a ``Laplace`` imported before this package sees the change too.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from laplace.baselaplace import BaseLaplace
from laplace.utils import HessianStructure, SubsetOfWeights

from .._inference.choices import check_pair
from . import classes, functional
from .base import HeteroLaplace
from .likelihood import NAME, NaturalGaussianLikelihood, is_ours

CLASSES: dict[tuple[str, str], type[HeteroLaplace]] = {
    ("last_layer", "diag"): classes.HeteroDiagLLLaplace,
    ("last_layer", "kron"): classes.HeteroKronLLLaplace,
    ("last_layer", "full"): classes.HeteroFullLLLaplace,
    ("last_layer", "gp"): functional.HeteroFunctionalLLLaplace,
    ("all", "diag"): classes.HeteroDiagLaplace,
    ("all", "kron"): classes.HeteroKronLaplace,
    ("all", "full"): classes.HeteroFullLaplace,
    ("all", "lowrank"): classes.HeteroLowRankLaplace,
    ("all", "gp"): functional.HeteroFunctionalLaplace,
    ("subnetwork", "diag"): classes.HeteroDiagSubnetLaplace,
    ("subnetwork", "full"): classes.HeteroFullSubnetLaplace,
}
# The attribute in which a wrapper holds the function that it replaced.
_ORIGINAL = "_laplace_hetero_original"


def our_class(subset: str, structure: str) -> type[HeteroLaplace]:
    """Return the Laplace class for a subset of weights and a structure, or raise."""
    check_pair(subset, structure)
    return CLASSES[subset, structure]


class _Builder:
    """Takes the place of a class in laplace-torch's table from ``(subset, structure)`` to classes.

    Calling it builds our class for our likelihoods, and laplace-torch's ``stock`` class for all
    others.
    """

    def __init__(self, key: tuple[str, str], stock: type | None) -> None:
        self._key = key
        self._stock = stock

    def __call__(
        self, model: object, likelihood: object, *args: object, **kwargs: object
    ) -> object:
        subset, structure = self._key
        cls = self._stock
        if is_ours(likelihood):
            cls = our_class(subset, structure)
        if cls is None:
            raise ValueError(f"Unsupported Laplace combination: {subset}, {structure}.")
        return cls(model, likelihood, *args, **kwargs)


def _with_builders(all_subclasses: Callable[[type], set[Any]]) -> Callable[[type], object]:
    """Wrap laplace-torch's ``_all_subclasses``, from which ``Laplace(...)`` picks its class.

    The wrapper lists a factory in place of each class. That builds this package's class for our
    likelihoods, and laplace-torch's own for all others.
    """

    def wrapper(cls: type) -> object:
        found = all_subclasses(cls)
        if cls is not BaseLaplace:  # The wrapped function recurses through this wrapper.
            return found
        stock: dict[tuple[str, str], type | None] = {
            (subset.value, structure.value): None
            for subset in SubsetOfWeights
            for structure in HessianStructure
        }
        # A subclass that only inherits its key must not take the place of its parent.
        stock.update({subclass._key: subclass for subclass in found if "_key" in vars(subclass)})
        return [_Builder(key, subclass) for key, subclass in stock.items()]

    return wrapper


def _with_our_name(get_likelihood: Callable[[object], object]) -> Callable[[object], object]:
    """Wrap laplace-torch's ``get_likelihood``, so that it knows "heteroscedastic_regression"."""

    def wrapper(likelihood: object) -> object:
        if isinstance(likelihood, str) and likelihood == NAME:
            return NaturalGaussianLikelihood()
        return get_likelihood(likelihood)

    return wrapper


def register() -> None:
    """Patch laplace-torch so that ``Laplace(...)`` accepts this package's likelihoods.

    It wraps ``_all_subclasses`` and ``get_likelihood``. A second call replaces the wrappers and
    adds none.
    """
    for module_name, name, wrap in (
        ("laplace.laplace", "_all_subclasses", _with_builders),
        ("laplace", "get_likelihood", _with_our_name),
        ("laplace.likelihoods", "get_likelihood", _with_our_name),
        ("laplace.marglik_training", "get_likelihood", _with_our_name),
    ):
        module = import_module(module_name)
        if not hasattr(module, name):
            raise ImportError(
                f"laplace_hetero needs `{module_name}.{name}`, which this laplace-torch lacks. "
                'Install a release that has it: pip install "laplace-torch==0.5.1".'
            )
        current = getattr(module, name)
        original = getattr(current, _ORIGINAL, current)
        wrapper = wraps(original)(wrap(original))
        setattr(wrapper, _ORIGINAL, original)
        setattr(module, name, wrapper)
