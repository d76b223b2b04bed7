"""The classes that ``Laplace(...)`` returns: a subset of weights, a structure, the host's class."""

import laplace

from .structures import Diag, Full, Kronecker, LowRank
from .subsets import AllWeights, LastLayer, Subnetwork


class HeteroDiagLLLaplace(LastLayer, Diag, laplace.DiagLLLaplace):
    """The diagonal of the last layer's curvature."""


class HeteroKronLLLaplace(LastLayer, Kronecker, laplace.KronLLLaplace):
    """Kronecker factors of the last layer's curvature; the default."""


class HeteroFullLLLaplace(LastLayer, Full, laplace.FullLLLaplace):
    """The last layer's whole curvature, kept as one block per target where that is exact."""


class HeteroDiagLaplace(AllWeights, Diag, laplace.DiagLaplace):
    """The diagonal of the curvature of all trainable weights."""


class HeteroKronLaplace(AllWeights, Kronecker, laplace.KronLaplace):
    """Kronecker factors for each trainable parameter."""


class HeteroFullLaplace(AllWeights, Full, laplace.FullLaplace):
    """The whole curvature of all trainable weights."""


class HeteroLowRankLaplace(AllWeights, LowRank, laplace.LowRankLaplace):
    """The curvature's leading eigenpairs: 10, or ``backend_kwargs={"low_rank": rank}``."""


class HeteroDiagSubnetLaplace(Subnetwork, Diag, laplace.DiagSubnetLaplace):
    """The diagonal of a subnetwork's curvature."""


class HeteroFullSubnetLaplace(Subnetwork, Full, laplace.FullSubnetLaplace):
    """A subnetwork's whole curvature."""


CLASSES = {
    (cls._subset, cls._structure): cls
    for subset in (LastLayer, AllWeights, Subnetwork)
    for cls in subset.__subclasses__()
}
