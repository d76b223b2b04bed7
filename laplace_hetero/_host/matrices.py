"""Converts a fitted model's curvature to the matrix types of laplace-torch's attributes."""

import torch
from laplace.utils.matrix import Kron, KronDecomposed
from torch import Tensor

from .._inference.fitted_model import FittedModel
from .._math.linalg import cholesky
from .._structures import FullCurvature, KernelCurvature, KronCurvature, LowRankCurvature


def curvature_matrix(fitted: FittedModel) -> Tensor | KronDecomposed | tuple[Tensor, ...]:
    """Return laplace-torch's ``H``: a diagonal, a matrix, decomposed factors, or eigenpairs."""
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
    if isinstance(curvature, FullCurvature):
        return curvature.matrix().to(dtype, copy=True)
    return curvature.sums[0].to(dtype, copy=True)


def kronecker_factors(fitted: FittedModel) -> Kron:
    """Return laplace-torch's ``H_facs``: the Kronecker factors of each covered parameter."""
    curvature = fitted.fit.curvature
    assert isinstance(curvature, KronCurvature)
    return Kron(_by_parameter(fitted, [list(pair) for pair in curvature.factors()]))


def _by_parameter(fitted: FittedModel, pairs: list[list[Tensor]]) -> list:
    """Return copies of the Kronecker factors, as the nested lists that laplace-torch takes.

    A weight matrix has two factors there, and a vector such as a bias has only the first.
    """
    network = fitted.fit.network
    if any(part.ndim > 2 for pair in pairs for part in pair):
        raise AttributeError(
            "The labels have gaps, so each target has its own input factor, which laplace-torch's "
            'Kronecker classes cannot hold. Use hessian_structure="full" to get `H`.'
        )
    factors = []
    for pair, shape in zip(pairs, network.shapes):
        count = 2 if len(shape) > 1 else 1
        factors.append([part.to(network.dtype, copy=True) for part in pair[:count]])
    return factors


def covariance_factor(fitted: FittedModel) -> Tensor:
    """Return the lower Cholesky factor of a full posterior's covariance, computed in float64."""
    curvature = fitted.fit.curvature
    assert isinstance(curvature, FullCurvature)
    precision = curvature.matrix() / fitted.prior.temperature
    precision = precision + fitted.precision.expand(curvature.size).diag()
    # Factoring in reverse order gives a lower triangular R with precision = R^T R. Its inverse is
    # the covariance's lower factor.
    reverse = cholesky(precision.flip(0, 1)).flip(0, 1).T
    eye = torch.eye(len(reverse), dtype=reverse.dtype, device=reverse.device)
    return torch.linalg.solve_triangular(reverse, eye, upper=False).to(fitted.fit.network.dtype)
