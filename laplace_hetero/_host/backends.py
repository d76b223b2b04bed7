"""Which rows the curvature is summed from, and which library computes them."""

from laplace.curvature import CurvlinopsEF, CurvlinopsGGN, EFInterface, GGNInterface
from laplace.curvature.backpack import BackPackEF, BackPackGGN
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.natural import fisher_directions, gradient_direction
from .._network.tracer import Piece


class HeteroGGN(GGNInterface):
    """The generalized Gauss-Newton matrix, which equals the Fisher; the default backend.

    It is ``sum of tau dmean dmean^T + ds ds^T / 2`` over rows and targets, with ``s = log tau``.
    """

    @staticmethod
    def _rows(piece: Piece, mean: Tensor, precision: Tensor, y: Tensor) -> Jacobian:
        return piece.jacobian(fisher_directions(mean, precision), False)


class HeteroEF(EFInterface):
    """The empirical Fisher: ``sum of g g^T``, for the gradient ``g`` of each row's loss.

    Each position of a sequence or an image counts as a row of its own.
    """

    @staticmethod
    def _rows(piece: Piece, mean: Tensor, precision: Tensor, y: Tensor) -> Jacobian:
        return piece.jacobian(gradient_direction(mean, precision, y), True)


Backend = type[HeteroGGN] | type[HeteroEF]

_SELECTS: dict[type, Backend] = {
    HeteroGGN: HeteroGGN,
    HeteroEF: HeteroEF,
    CurvlinopsGGN: HeteroGGN,
    CurvlinopsEF: HeteroEF,
    BackPackGGN: HeteroGGN,
    BackPackEF: HeteroEF,
}


def resolve(backend: type | None) -> tuple[Backend, bool]:
    """Return the curvature that a ``backend=`` argument selects, and whether BackPACK runs it."""
    backend = HeteroGGN if backend is None else backend
    if backend not in _SELECTS:
        raise ValueError(
            f"`backend={getattr(backend, '__name__', repr(backend))}` does not work with this "
            f"likelihood. Pass one of these classes: {', '.join(c.__name__ for c in _SELECTS)}."
        )
    return _SELECTS[backend], backend in (BackPackGGN, BackPackEF)
