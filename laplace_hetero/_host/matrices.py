"""A fitted model's curvature in the forms that the host's attributes have."""

import torch
from laplace.utils.matrix import Kron, KronDecomposed
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._math.linalg import cholesky
from .._structures import FullCurvature, KernelCurvature, KronCurvature, LowRankCurvature


def curvature_matrix(fitted: FittedModel) -> Tensor | KronDecomposed | tuple[Tensor, ...]:
    """Return the host's ``H``: a diagonal, a matrix, decomposed factors, or eigenpairs."""
    curvature = fitted.fit.curvature
    dtype = fitted.fit.network.dtype
    if isinstance(curvature, KronCurvature):
        values = [[value for value, _ in pair] for pair in curvature.spectra]
        vectors = [[vector for _, vector in pair] for pair in curvature.spectra]
        return KronDecomposed(
            _by_parameter(fitted, vectors), _by_parameter(fitted, values), damping=curvature.damping
        )
    if isinstance(curvature, KernelCurvature):
        raise AttributeError('"gp" keeps no matrix over the weights. Use "full" to get `H`.')
    if isinstance(curvature, LowRankCurvature):
        return tuple(part.to(dtype, copy=True) for part in curvature.eigenpairs)
    matrix = curvature.matrix() if isinstance(curvature, FullCurvature) else curvature.sums[0]
    return matrix.to(dtype, copy=True)


def kronecker_factors(fitted: FittedModel) -> Kron:
    """Return the host's ``H_facs``."""
    curvature = fitted.fit.curvature
    assert isinstance(curvature, KronCurvature)
    return Kron(_by_parameter(fitted, [list(pair) for pair in curvature.factors()]))


def _by_parameter(fitted: FittedModel, pairs: list[list[Tensor]]) -> list:
    """Drop the second factor of each vector, for which the host keeps one."""
    network = fitted.fit.network
    if any(part.ndim > 2 for pair in pairs for part in pair):
        raise AttributeError(
            "The labels have gaps, so each target has its own input factor, which laplace-torch's "
            'Kronecker classes cannot hold. Use hessian_structure="full" to get `H`.'
        )
    return [
        [part.to(network.dtype, copy=True) for part in pair][: 2 if len(shape) > 1 else 1]
        for pair, shape in zip(pairs, network.shapes)
    ]


def covariance_factor(fitted: FittedModel) -> Tensor:
    """Return the lower Cholesky factor of a full posterior's covariance, computed in float64."""
    curvature = fitted.fit.curvature
    assert isinstance(curvature, FullCurvature)
    precision = curvature.matrix() / fitted.prior.temperature
    precision = precision + fitted.precision.expand(curvature.size).diag()
    reverse = cholesky(precision.flip(0, 1)).flip(0, 1).T
    eye = torch.eye(len(reverse), dtype=reverse.dtype, device=reverse.device)
    return torch.linalg.solve_triangular(reverse, eye, upper=False).to(fitted.fit.network.dtype)
