"""The Hessian structures: five ways to store a sum of outer products of per-row gradients."""

from .base import Curvature
from .base import Posterior as Posterior
from .base import Root as Root
from .diag import DiagCurvature
from .full import FullCurvature
from .kernel import KernelCurvature
from .kron import KronCurvature
from .lowrank import LowRankCurvature

STRUCTURES: dict[str, type[Curvature]] = {
    "diag": DiagCurvature,
    "kron": KronCurvature,
    "full": FullCurvature,
    "gp": KernelCurvature,
    "lowrank": LowRankCurvature,
}
