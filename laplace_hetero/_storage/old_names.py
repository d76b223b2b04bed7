"""Aliases for modules that pickles up to storage format 3 name, but that no longer exist.

Such a pickle names each class and function by its module. Add a row to ``MOVED`` whenever one of
them moves, and never remove a row.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]
# The released module, the present one, and the names that moved between them.
MOVED = [
    ("_calibration.freezing", "_calibration.frozen", "FrozenErrorBars"),
    ("_calibration.freezing", "_storage.error_bars_3", "Quantiles"),
    ("_calibration.law", "_storage.error_bars_3", "skewed_law"),
    ("_calibration.law", "_storage.estimator_3", "Calibrated Calibration"),
    ("_calibration.noise", "_storage.error_bars_3", "NoiseModel"),
    ("_host.error_bars", "_calibration.error_bars", "ErrorBars"),
    ("_math.calibration", "_storage.estimator_3", "Calibration"),
    ("_math.head_variance", "_structures.head_variance", "HeadMoments DenseHeadVariance"),
    ("_math.head_variance", "_structures.head_variance", "DiagHeadVariance KronHeadVariance"),
    ("_math.noise_regression", "_storage.error_bars_3", "NoiseModel"),
    ("_math.warped", "_math.warp", "Clip Warp"),
    ("_math.warped", "_storage.skewed_t", "Warped"),
    ("_network.learned_noise", "_storage.error_bars_2", "WithLearnedNoise"),
    ("_tables.counts", "_storage.estimator_3", "Rate"),
    ("_tables.ensemble", "_storage.estimator_3", "Ensemble"),
    ("_tables.exact", "_storage.estimator_3", "Gate"),
    ("_tables.format_1", "_storage.estimator_1", "GaussianMixture"),
    ("_tables.pooling", "_storage.estimator_3", "Calibrated"),
    ("_tables.rules", "_storage.estimator_3", "Rule"),
    ("_tables.spiked", "_storage.spiked_t", "Spiked Spikes spiked"),
    ("_workflows.conformal", "_evaluation.conformal", "ConformalIntervals"),
    ("_workflows.diagnosis", "_evaluation.diagnosis", "CalibrationReport"),
    ("_workflows.predictors", "_evaluation.predictors", "Preprocessed"),
    ("_workflows.regressor", "_training.regressor", "HeteroscedasticLaplaceRegressor"),
    ("_workflows.regressor", "_training.regressor", "_RegressorPredictive _load_posterior"),
    ("_workflows.report", "_evaluation.report", "Comparison"),
    ("_workflows.tabular", "_storage.estimator_1", "Units"),
    ("_workflows.tabular", "_tables.network", "TableNetwork"),
]
# The released names that have changed too, and the present ones.
RENAMED = {
    "Gate": "ExactValueClassifier",
    "Quantiles": "StudentTQuantiles",
    "Rate": "CountModel",
    "Rule": "DecisionTree",
}


def _find(released: str, name: str) -> object:
    """Return the object that an earlier release's module ``released`` had as ``name``."""
    for old, new, names in MOVED:
        if old == released and name in names.split():
            return getattr(import_module(f"{_PACKAGE}.{new}"), RENAMED.get(name, name))
    raise AttributeError(f"module '{_PACKAGE}.{released}' has no attribute {name!r}")


def install() -> None:
    """Make earlier releases' module names importable, so that their pickles open.

    Each alias imports the present module only when one of its names is asked for.
    """
    for released in "_workflows", *(old for old, _, _ in MOVED):
        module = ModuleType(f"{_PACKAGE}.{released}")
        vars(module).update(__getattr__=partial(_find, released), __path__=[])
        sys.modules.setdefault(module.__name__, module)
