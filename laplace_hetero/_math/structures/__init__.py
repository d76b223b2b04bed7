"""The Hessian structures: four ways to keep the sum of ``row row^T`` over a Jacobian's vectors."""

from .base import Curvature, Posterior, Root
from .diag import DiagCurvature
from .full import FullCurvature
from .kron import KronCurvature
from .lowrank import LowRankCurvature

__all__ = [
    "Curvature",
    "DiagCurvature",
    "FullCurvature",
    "KronCurvature",
    "LowRankCurvature",
    "Posterior",
    "Root",
]
