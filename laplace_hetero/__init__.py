"""Input-dependent error bars for PyTorch regressors, as a plugin for laplace-torch.

Importing this package makes ``Laplace(model, likelihood="heteroscedastic_regression")`` work.
"""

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
from ._host.error_bars import ErrorBars
from ._host.functional import HeteroFunctionalLaplace, HeteroFunctionalLLLaplace
from ._host.likelihood import NaturalGaussianLikelihood, StudentTLikelihood
from ._host.registration import register as _register
from ._math.heads import NaturalHeteroscedasticHead, ToNatural
from ._math.natural import NaturalGaussianNLLLoss
from ._math.predictive import HeteroscedasticPredictive
from ._network.batches import Batch
from ._workflows.comparison import compare_structures
from ._workflows.conformal import conformalize
from ._workflows.diagnosis import check_calibration
from ._workflows.evidence import train_by_evidence
from ._workflows.regressor import HeteroscedasticLaplaceRegressor
from ._workflows.trained import add_error_bars

__all__ = [
    "Batch",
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
    "StudentTLikelihood",
    "ToNatural",
    "add_error_bars",
    "check_calibration",
    "compare_structures",
    "conformalize",
    "train_by_evidence",
]

_register()
