"""Input-dependent error bars for PyTorch regressors, as a plugin for laplace-torch.

Importing this package makes ``Laplace(model, likelihood="heteroscedastic_regression")`` work.
"""

from ._calibration.error_bars import ErrorBars
from ._calibration.trained import add_error_bars
from ._evaluation.comparison import compare_structures
from ._evaluation.conformal import ConformalIntervals, conformalize
from ._evaluation.diagnosis import CalibrationReport, check_calibration
from ._evaluation.online import OnlineIntervals
from ._evaluation.report import Comparison
from ._host.backends import HeteroEF, HeteroGGN
from ._host.classes import (
    HeteroDiagLaplace,
    HeteroDiagLLLaplace,
    HeteroDiagSubnetLaplace,
    HeteroFullLaplace,
    HeteroFullLLLaplace,
    HeteroFullSubnetLaplace,
    HeteroKronLaplace,
    HeteroKronLLLaplace,
    HeteroLowRankLaplace,
)
from ._host.functional import HeteroFunctionalLaplace, HeteroFunctionalLLLaplace
from ._host.likelihood import NaturalGaussianLikelihood, StudentTLikelihood
from ._host.registration import register as _register
from ._math import kl as _kl  # noqa: F401  Registers the KL divergence with torch.
from ._math.heads import NaturalHeteroscedasticHead, ToNatural
from ._math.natural import NaturalGaussianNLLLoss
from ._math.predictive import HeteroscedasticPredictive
from ._network.batches import Batch
from ._storage.old_names import install as _install_old_names
from ._training.evidence import train_by_evidence
from ._training.regressor import HeteroscedasticLaplaceRegressor
from ._warnings import CalibrationWarning, ConvergenceWarning, DataWarning

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "CalibrationReport",
    "CalibrationWarning",
    "Comparison",
    "ConformalIntervals",
    "ConvergenceWarning",
    "DataWarning",
    "ErrorBars",
    "HeteroDiagLLLaplace",
    "HeteroDiagLaplace",
    "HeteroDiagSubnetLaplace",
    "HeteroEF",
    "HeteroFullLLLaplace",
    "HeteroFullLaplace",
    "HeteroFullSubnetLaplace",
    "HeteroFunctionalLLLaplace",
    "HeteroFunctionalLaplace",
    "HeteroGGN",
    "HeteroKronLLLaplace",
    "HeteroKronLaplace",
    "HeteroLowRankLaplace",
    "HeteroscedasticLaplaceRegressor",
    "HeteroscedasticPredictive",
    "NaturalGaussianLikelihood",
    "NaturalGaussianNLLLoss",
    "NaturalHeteroscedasticHead",
    "OnlineIntervals",
    "StudentTLikelihood",
    "ToNatural",
    "add_error_bars",
    "check_calibration",
    "compare_structures",
    "conformalize",
    "train_by_evidence",
]

_register()
_install_old_names()
