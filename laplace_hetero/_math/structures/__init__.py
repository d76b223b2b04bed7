"""The Hessian structures: four ways to keep the sum of ``row row^T`` over a Jacobian's vectors."""

from .base import Curvature, Layout, Posterior, Root
from .diag import DiagCurvature
from .full import FullCurvature
from .kron import KronCurvature
from .lowrank import LowRankCurvature

STRUCTURES: dict[str, type[Curvature]] = {
    "diag": DiagCurvature,
    "kron": KronCurvature,
    "full": FullCurvature,
    "lowrank": LowRankCurvature,
}

__all__ = [
    "STRUCTURES",
    "Curvature",
    "DiagCurvature",
    "FullCurvature",
    "KronCurvature",
    "Layout",
    "LowRankCurvature",
    "Posterior",
    "Root",
]
