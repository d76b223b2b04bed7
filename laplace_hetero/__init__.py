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
from ._host.likelihood import NaturalGaussianLikelihood, StudentTLikelihood
from ._host.registration import register as _register
from ._math.heads import NaturalHeteroscedasticHead, ToNatural
from ._math.natural import NaturalGaussianNLLLoss
from ._math.predictive import HeteroscedasticPredictive
from ._network.batches import Batch
from ._workflows.comparison import compare_structures
from ._workflows.conformal import conformalize
from ._workflows.evidence import train_by_evidence
from ._workflows.regressor import HeteroscedasticLaplaceRegressor

__all__ = [
    "Batch",
    "HeteroDiagLLLaplace",
    "HeteroDiagLaplace",
    "HeteroDiagSubnetLaplace",
    "HeteroEF",
    "HeteroFullLLLaplace",
    "HeteroFullLaplace",
    "HeteroFullSubnetLaplace",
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
    "compare_structures",
    "conformalize",
    "train_by_evidence",
]

_register()
