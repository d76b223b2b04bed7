"""The interfaces of a Hessian structure: a ``Curvature``, and the ``Posterior`` that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian

# Identifies the form in which a curvature stores its sums; see `Curvature.layout`.
SumsForm = tuple[int, ...]
DAMAGED = "The stored curvature is damaged. Fit again, or use another copy."


class InaccurateError(ValueError):
    """A Hessian approximation cannot give an accurate posterior at this prior precision."""


class Root(NamedTuple):
    """A root of the outputs' covariance ``J Sigma J^T`` within each row, pixel or time step.

    ``values`` is ``(rows, backward passes, K, columns)``, with one vector for each gradient in the
    Jacobian ``J``. Inner products along the last axis are covariances. If ``by_target``, this is
    true only within a target, and different targets are independent.
    """

    values: Tensor
    by_target: bool = False


class Posterior(ABC):
    """A Gaussian over ``P`` weights, held as a root ``C`` of its covariance ``C C^T``."""

    @abstractmethod
    def whiten(self, rows: Tensor) -> Tensor:
        """Return ``rows @ C`` for rows ``(..., P)`` and the posterior covariance ``C C^T``."""

    @abstractmethod
    def colour(self, noise: Tensor) -> Tensor:
        """Turn standard normal ``noise`` ``(S, P)`` into centred draws of the weights.

        The draws are ``noise @ C^T``, where ``C C^T`` is the posterior covariance.
        """

    def roots(self, jacobian: Jacobian) -> Iterator[Root]:
        """Yield roots of each row's output covariance ``J Sigma J^T``, a chunk of rows at a time.

        ``J`` is the row's part of the ``jacobian``, and ``Sigma`` is the posterior covariance.
        """
        for rows in jacobian.dense_chunks():
            yield Root(self.whiten(rows))


class Curvature(ABC):
    """A curvature matrix ``H`` over parameters of the given shapes, summed in float64.

    ``sums`` is additive over rows, so that fits can be continued, stored and summed across
    machines. ``basis`` holds the columns that the sums are projected on, if any. ``groups`` is the
    number of diagonal blocks that the sums are kept in: one per target, or 1.

    In the methods, ``prior`` is the prior precision, ``(1,)`` or ``(P,)``, and the posterior
    precision is ``scale * H + diag(prior)``. Factorizations are cached, so add no rows after asking
    for one.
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
        """The tensors that store the curvature of all rows so far; subclasses give their shapes."""
        self.finish()
        return self._sums

    @sums.setter
    def sums(self, sums: list[Tensor]) -> None:
        self.finish()
        self._sums = sums

    @property
    def nbytes(self) -> int:
        """The size in bytes of the curvature's stored sums and of any basis for them."""
        return sum(part.nbytes for part in (*self.sums, self.basis) if part is not None)

    @abstractmethod
    def add(self, jacobian: Jacobian, weight: Tensor | None = None) -> None:
        """Add the outer product of each gradient in the ``jacobian`` with itself to the curvature.

        The gradients are already scaled by the square root of the labels' ``weight`` ``(N, K)``, if
        any.
        """

    def wants_second_pass(self) -> bool:
        """End the first pass over the rows, and return whether they must be added again.

        Only the kernel structure, ``"gp"``, ever asks for a second pass, and at most once.
        """
        return False

    def finish(self) -> None:  # noqa: B027
        """Complete the work that ``add`` has deferred. Reading ``sums`` does so too."""

    def load(self, sums: Sequence[Tensor], basis: Tensor | None) -> None:
        """Fill an empty curvature with copies of stored ``sums`` and ``basis``."""
        current = [*self.sums, self.basis]
        stored = [*sums, basis]
        shapes = [[getattr(part, "shape", None) for part in parts] for parts in (current, stored)]
        if shapes[0] != shapes[1] or not all(p is None or p.isfinite().all() for p in stored):
            raise ValueError(DAMAGED)
        for target, source in zip(current, stored):
            if target is not None and source is not None:
                target.copy_(source)

    def layout(self) -> SumsForm:
        """Return a key for how the curvature is stored, such as its number of diagonal blocks.

        The stored sums of two curvatures with equal keys add elementwise.
        """
        return ()

    def conform(self, layouts: Iterable[SumsForm]) -> None:  # noqa: B027
        """Convert the stored sums so that they can be added to those of other curvatures.

        ``layouts`` has the keys of those curvatures' storage forms. The matrix that the sums
        represent stays the same.
        """

    def merge(self, other: "Curvature") -> None:
        """Add the rows that ``other`` has seen, and leave ``other`` as it is."""
        for total, more in zip(self.sums, other.sums):
            total += more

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
    """Return one parameter tensor's columns of a root of ``J Sigma J^T``, for diagonal ``Sigma``.

    Its Jacobian ``J`` is the outer product of the layer's output gradients ``grads`` and its
    ``inputs``, or ``grads`` alone. ``variance`` has the variance of each weight. If ``by_target``,
    ``grads`` holds only each target's own output units.
    """
    if inputs is None:
        per_unit = variance.reshape(1, -1)
    else:
        per_unit = inputs.to(variance.dtype).square() @ variance.reshape(-1, inputs.shape[-1]).T
    std = per_unit.clamp(min=torch.finfo(per_unit.dtype).tiny).sqrt()
    groups = grads.shape[2] if by_target else 1
    std = std.unflatten(1, (-1, groups)).mT
    return (grads * std.unsqueeze(1)).to(grads.dtype)
