"""The pickle format of the public objects: a class name, a format version, and plain values.

The only import path of this package in a pickle is that of the function ``blank``, which looks the
class up by its name. So the classes are free to move between modules. A change to what one of them
stores needs a new ``FORMAT_VERSION``, and a step that migrates older states in ``opened``, the
function that unpacks them.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, Self

FORMAT_VERSION = 4

# The classes that may be stored, by module. A pickle calls a class by its name, its "kind", so the
# module of a renamed class must keep the old name too.
_MODULES = {
    "": """ErrorBars ConformalIntervals OnlineIntervals CalibrationReport Comparison
        HeteroscedasticPredictive HeteroscedasticLaplaceRegressor NaturalGaussianLikelihood
        StudentTLikelihood HeteroEF HeteroGGN HeteroDiagLaplace HeteroDiagLLLaplace
        HeteroDiagSubnetLaplace HeteroFullLaplace HeteroFullLLLaplace HeteroFullSubnetLaplace
        HeteroKronLaplace HeteroKronLLLaplace HeteroLowRankLaplace HeteroFunctionalLaplace
        HeteroFunctionalLLLaplace""",
    ".estimator": "HeteroscedasticMLPRegressor",
    ".bayesopt": "HeteroscedasticLaplaceModel _Paths",
    "._lookahead": "Belief Observations",
    "._math.clipped": "ClippedMixture",
    "._math.coupling": "Coupling",
    "._math.heads": "Link",
    "._math.layout": "Layout NaturalLayout",
    "._math.mean_error": "MeanError StoredDraws",
    "._math.mixture": "Mixture",
    "._math.noise": "Gaussian",
    "._math.student_t": "StudentT",
    "._math.transformed": "Straightened Transformed",
    "._math.warp": "Clip Warp",
    "._structures.head_variance": "HeadMoments DenseHeadVariance DiagHeadVariance KronHeadVariance",
    "._serving.chain": "ChainModule",
    "._serving.chain_steps": "ElementwiseStep LinearStep",
    "._serving.chain_variance": "JacobianVariance KronLayer KronVariance",
    "._serving.closed_form": "ClosedFormModule SpreadMoments WideHeadVariance",
    "._serving.quantiles": "Quantiles SymmetricQuantiles",
    "._serving.traced": "TracedModule",
    "._serving.variances": """AlongDirections BlockVariance FullVariance KernelVariance
        LowRankVariance ParameterVariance SubnetworkVariance UpdatedVariance""",
    "._calibration.distillation": "DistilledMixture",
    "._calibration.exact": "ExactValueModel",
    "._calibration.folded_noise": "FoldedNoise",
    "._calibration.frozen": "FrozenErrorBars",
    "._calibration.mixture": "MixtureModel",
    "._calibration.noise_model": "NoiseModel",
    "._training.regressor": "_RegressorPredictive",
    "._evaluation.online": "_State",
    "._evaluation.predictors": "Preprocessed",
    "._tables.columns": "Columns",
    "._tables.column_types": "Column",
    "._tables.exact_values": "PointMassModel",
    "._tables.features": "Features",
    "._tables.members": "Networks Members",
    "._tables.model": "TableModel",
    "._tables.network": "TableNetwork",
    "._tables.ramps": "Ramps",
    "._tables.ranges": "Ranges",
    "._tables.scaling": "Scaling",
    "._tables.targets": "Targets",
    "._tables.wide": "Stack Wide",
}
_HOMES = {kind: module for module, kinds in _MODULES.items() for kind in kinds.split()}
# The key that marks a dictionary as a stored object of this package. Its value is the kind.
_TAG = "laplace_hetero"


def check_version(state: object) -> int:
    """Return a stored state's format version, or raise if this release cannot read that format."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError("This is no laplace_hetero checkpoint. Pass what `la.state_dict()` gave.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade laplace_hetero."
        )
    return version


def _class_of(kind: str) -> Any:
    """Import and return the class that is stored under the name ``kind``."""
    if kind not in _HOMES:
        raise ValueError(f"This release cannot open a stored {kind}. Upgrade laplace_hetero.")
    return getattr(import_module(__package__ + _HOMES[kind]), kind)


@cache
def _kind_of(cls: type) -> str | None:
    """Return the name under which pickles store a class, or None if ``_MODULES`` omits it."""
    is_listed = cls.__module__.startswith(f"{__package__}.") and cls.__name__ in _HOMES
    if is_listed and _class_of(cls.__name__) is cls:
        return cls.__name__
    return None


def _plain(value: Any) -> Any:
    """Replace this package's objects and classes within ``value`` by dictionaries, for pickling.

    Each dictionary holds the class's name and, for an object, its state. An object with the
    ``Stored`` mixin is left as it is, since it pickles itself.
    """
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, type):
        kind = _kind_of(value)
        return value if kind is None else {_TAG: kind}

    kind = _kind_of(type(value))  # type: ignore[arg-type]
    if kind is None or isinstance(value, Stored):
        return value
    state = value._asdict() if hasattr(value, "_asdict") else value.__getstate__()
    return {_TAG: kind, "state": _plain(state or {})}


def _revived(value: Any) -> Any:
    """Rebuild the objects and classes that ``_plain`` replaced by tagged dictionaries."""
    if type(value) in (list, tuple):
        return type(value)(map(_revived, value))
    if type(value) is not dict:
        return value
    if _TAG not in value:
        return {key: _revived(item) for key, item in value.items()}
    cls = _class_of(value[_TAG])
    if "state" not in value:
        return cls
    state = _revived(value["state"])
    if issubclass(cls, tuple):
        return cls(**state)
    result = object.__new__(cls)
    getattr(result, "__setstate__", vars(result).update)(state)
    return result


def blank(kind: str | type) -> Any:
    """Return an uninitialized object, for unpickling to fill with its state.

    ``kind`` is the name of one of this package's classes, or a user's subclass itself.
    """
    if isinstance(kind, str):
        return object.__new__(_class_of(kind))
    return object.__new__(kind)


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """Return an object's attributes from its pickled ``state``, after checking the format version.

    Pickles up to format 3 hold the attributes directly, so their state is returned as it is.
    """
    if "plain" not in state:
        return state
    check_version(state)
    return _revived(state["plain"])


class Stored:
    """A mixin that pickles an object as its class name, a format version and plain values.

    The values come from ``__getstate__``. A subclass's ``__setstate__`` must first unpack its
    argument with the function ``opened``.
    """

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = {"format_version": FORMAT_VERSION, "plain": _plain(self.__getstate__())}
        return blank, (_kind_of(type(self)) or type(self),), state  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(opened(state))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
