"""Which curvature is summed, and which library computes its per-row gradients."""

from laplace.curvature import CurvlinopsEF, CurvlinopsGGN, EFInterface, GGNInterface
from laplace.curvature.backpack import BackPackEF, BackPackGGN


class HeteroGGN(GGNInterface):
    """The Fisher, which for Gaussian noise is the generalized Gauss-Newton matrix; the default.

    It sums ``a tau dmean dmean^T + b ds ds^T`` over rows and targets, where ``tau`` is the noise
    precision, and ``dmean`` and ``ds`` are the gradients of the mean and of ``s = log tau`` in the
    weights. The constants depend on the noise's distribution: for a Gaussian, ``a = 1`` and
    ``b = 1/2``.
    """


class HeteroEF(EFInterface):
    """The empirical Fisher: ``sum of g g^T``, for the gradient ``g`` of each row's loss.

    Each position of a sequence or an image counts as a row of its own.
    """


Backend = type[HeteroGGN] | type[HeteroEF]

# The curvature that each accepted `backend=` class stands for.
_CURVATURES: dict[type, Backend] = {
    HeteroGGN: HeteroGGN,
    HeteroEF: HeteroEF,
    CurvlinopsGGN: HeteroGGN,
    CurvlinopsEF: HeteroEF,
    BackPackGGN: HeteroGGN,
    BackPackEF: HeteroEF,
}


def resolve(backend: type | None) -> tuple[Backend, bool]:
    """Return the curvature that a ``backend=`` argument selects, and whether BackPACK runs it."""
    if backend is None:
        backend = HeteroGGN
    if backend not in _CURVATURES:
        raise ValueError(
            f"`backend={getattr(backend, '__name__', repr(backend))}` does not work with this "
            f"likelihood. Pass one of these classes: {', '.join(c.__name__ for c in _CURVATURES)}."
        )
    return _CURVATURES[backend], backend in (BackPackGGN, BackPackEF)
