"""What every Hessian structure provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian

Layout = tuple[int, ...]
DAMAGED = "The stored curvature is damaged. Fit again, or use another copy."


class InaccurateError(ValueError):
    """A structure cannot give an accurate posterior under this prior."""


class Root(NamedTuple):
    """A root ``(n, R, K, Q)`` of the covariance within each of ``n`` positions.

    Inner products along ``Q`` are covariances. If ``by_target``, that holds within a target,
    and different targets are independent.
    """

    values: Tensor
    by_target: bool = False


class Posterior(ABC):
    """A Gaussian over ``P`` weights, held as a root ``C`` of its covariance ``C C^T``."""

    @abstractmethod
    def whiten(self, rows: Tensor) -> Tensor:
        """Return ``rows @ C`` for rows ``(..., P)``."""

    @abstractmethod
    def colour(self, noise: Tensor) -> Tensor:
        """Return ``noise @ C^T``: centred draws, for standard normal noise ``(S, P)``."""

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        """Yield the roots of ``J Sigma J^T`` for consecutive positions."""
        for rows in jacobian.dense_chunks():
            yield Root(self.whiten(rows))


class Curvature(ABC):
    """A curvature matrix ``H`` over parameters of the given shapes, summed in float64.

    ``sums`` is additive over rows: that is what lets fits be continued, stored and summed across
    machines. ``basis`` holds the columns that the sums are projected on, if any. ``groups`` is
    the number of diagonal blocks that they are kept in: one per target, or 1.

    ``prior`` is the prior precision, ``(1,)`` or ``(P,)``, and the posterior precision is
    ``scale * H + diag(prior)``. Factorizations are cached, so add no rows after asking for one.
    """

    _sums: list[Tensor]
    basis: Tensor | None = None

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device, groups: int = 1) -> None:
        self.shapes = list(shapes)
        self.sizes = [shape.numel() for shape in shapes]
        self.size = sum(self.sizes)
        self.device = device
        self.groups = groups

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    @property
    def sums(self) -> list[Tensor]:
        """The sums over all rows added so far, in the shapes that the structure states."""
        self.finish()
        return self._sums

    @sums.setter
    def sums(self, sums: list[Tensor]) -> None:
        self.finish()
        self._sums = sums

    @property
    def nbytes(self) -> int:
        """The size of what is stored: ``sums`` and ``basis``."""
        return sum(part.nbytes for part in (*self.sums, self.basis) if part is not None)

    @abstractmethod
    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        """Add the outer product of each of the Jacobian's vectors with itself.

        They are already scaled by the root of the labels' ``weight`` ``(N, K)``, if there is one.
        """

    def wants_second_pass(self) -> bool:
        """Say, once, whether the same rows must now be added again; only ``"gp"`` may ask."""
        return False

    def finish(self) -> None:  # noqa: B027
        """Complete the work that ``add`` has deferred. Reading ``sums`` does so too."""

    def load(self, sums: Sequence[Tensor], basis: Tensor | None) -> None:
        """Fill an empty curvature with copies of stored ``sums`` and ``basis``."""
        own = [*self.sums, self.basis]
        stored = [*sums, basis]
        shapes = [[getattr(part, "shape", None) for part in parts] for parts in (own, stored)]
        if shapes[0] != shapes[1] or not all(p is None or p.isfinite().all() for p in stored):
            raise ValueError(DAMAGED)
        for target, source in zip(own, stored):
            if target is not None and source is not None:
                target.copy_(source)

    def layout(self) -> Layout:
        """Return the form that ``sums`` is in. Sums of equal layouts add elementwise."""
        return ()

    def conform(self, layouts: Iterable[Layout]) -> None:  # noqa: B027
        """Bring ``sums`` into the form shared by all curvatures that conform to ``layouts``.

        The matrix that they stand for stays the same.
        """

    def merge(self, other: "Curvature") -> None:
        """Add the rows that ``other`` has seen, and leave ``other`` as it is."""
        for own, more in zip(self.sums, other.sums):
            own += more

    @abstractmethod
    def quadratic_form(self, offset: Tensor, prior: Tensor, scale: float) -> Tensor:
        """Return ``offset^T (posterior precision) offset``, for a float64 ``offset`` ``(P,)``."""

    @abstractmethod
    def logdet(self, prior: Tensor, scale: float) -> Tensor:
        """Return the log-determinant of the posterior precision, differentiable in ``prior``."""

    @abstractmethod
    def posterior(self, prior: Tensor, scale: float, dtype: torch.dtype) -> Posterior:
        """Factor the posterior in float64, for products in ``dtype``."""


def product_dtype(variance: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return ``dtype`` if it has the range for ``variance`` times squared inputs, else float64."""
    limit = torch.finfo(dtype).max ** 0.4
    least, most = variance.detach().aminmax()
    return dtype if 1 / limit < least and most < limit else torch.float64


def scaled_root(grads: Tensor, inputs: Tensor | None, variance: Tensor, by_target: bool) -> Tensor:
    """Return a block's share of a ``Root`` under independent weights of the given variances."""
    if inputs is None:
        per_unit = variance.reshape(1, -1)
    else:
        per_unit = inputs.to(variance.dtype).square() @ variance.reshape(-1, inputs.shape[-1]).T
    std = per_unit.clamp(min=torch.finfo(per_unit.dtype).tiny).sqrt()
    std = std.unflatten(1, (-1, grads.shape[2] if by_target else 1)).mT
    return (grads * std.unsqueeze(1)).to(grads.dtype)
