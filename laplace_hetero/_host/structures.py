"""Each Hessian structure under the host's attribute names, in the dtype of the results."""

from numbers import Integral
from typing import Any, ClassVar

import torch
from laplace.utils.matrix import Kron, KronDecomposed
from torch import Tensor

from .._math.linalg import cholesky
from .._math.structures import DiagCurvature, FullCurvature, KronCurvature, LowRankCurvature
from .base import HeteroLaplace


class Diag(HeteroLaplace):
    _structure = "diag"
    _curvature = DiagCurvature

    @property
    def H(self) -> Tensor:
        return self._fitted().curvature.sums[0].to(self._dtype, copy=True)

    def _curvature_norm(self, offset: Tensor) -> Tensor:
        return self._fitted().curvature.sums[0] @ offset.square()


class Full(HeteroLaplace):
    _structure = "full"
    _curvature = FullCurvature

    def _matrix(self) -> Tensor:
        curvature = self._fitted().curvature
        assert isinstance(curvature, FullCurvature)
        return curvature.matrix()

    @property
    def H(self) -> Tensor:
        return self._matrix().to(self._dtype, copy=True)

    @property
    def posterior_scale(self) -> Tensor:
        """The lower Cholesky factor of the covariance, computed in float64."""
        precision = self._matrix() / self.temperature + self._prior.expand(sum(self._sizes)).diag()
        reverse = cholesky(precision.flip(0, 1)).flip(0, 1).T
        eye = torch.eye(len(reverse), dtype=reverse.dtype, device=reverse.device)
        return torch.linalg.solve_triangular(reverse, eye, upper=False).to(self._dtype)

    def _curvature_norm(self, offset: Tensor) -> Tensor:
        return offset @ self._matrix() @ offset


class Kronecker(HeteroLaplace):
    """Takes the host's ``damping``: whether the prior's root is added to each factor."""

    _structure = "kron"
    _curvature = KronCurvature

    def __init__(self, *args: Any, damping: bool = False, **kwargs: Any) -> None:
        self._damping = damping
        super().__init__(*args, **kwargs)

    @property
    def damping(self) -> bool:
        """Fixed when the object is built."""
        return self._damping

    def _options(self) -> dict[str, Any]:
        return {"damping": self.damping}

    def _prior_lengths(self) -> dict[int, str]:
        return {len(self._sizes): "one per parameter tensor"}

    def _as_host(self, pairs: Any) -> list[list[Tensor]]:
        """Drop the second factor of each vector, for which the host keeps one."""
        shapes = self._fitted().curvature.shapes
        return [
            [part.to(self._dtype, copy=True) for part in pair][: 2 if len(shape) > 1 else 1]
            for pair, shape in zip(pairs, shapes)
        ]

    @property
    def _kron(self) -> KronCurvature:
        curvature = self._fitted().curvature
        assert isinstance(curvature, KronCurvature)
        return curvature

    @property
    def H_facs(self) -> Kron:
        return Kron(self._as_host(self._kron.factors()))

    @property
    def H(self) -> KronDecomposed:
        values, vectors = zip(*(zip(*pair) for pair in self._kron.spectra))
        return KronDecomposed(self._as_host(vectors), self._as_host(values), damping=self.damping)

    def square_norm(self, value: Tensor) -> Tensor:
        offset = value - self.mean
        return offset @ self.posterior_precision.bmm(offset, exponent=1)


class LowRank(HeteroLaplace):
    _structure = "lowrank"
    _curvature = LowRankCurvature
    _defaults: ClassVar[dict[str, Any]] = {"low_rank": 10}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(rank := self._settings["low_rank"], Integral) or int(rank) < 1:
            raise ValueError(f"`low_rank` must be a positive integer, not {rank!r}.")

    def _options(self) -> dict[str, Any]:
        return {"rank": int(self._settings["low_rank"])}

    def _eigenpairs(self) -> tuple[Tensor, Tensor]:
        curvature = self._fitted().curvature
        assert isinstance(curvature, LowRankCurvature)
        return curvature.eigenpairs

    @property
    def H(self) -> tuple[Tensor, ...]:
        return tuple(part.to(self._dtype, copy=True) for part in self._eigenpairs())

    def _curvature_norm(self, offset: Tensor) -> Tensor:
        vectors, values = self._eigenpairs()
        return (offset @ vectors).square() @ values
