"""Joint posterior draws of the linearized mean, in memory that is linear in the number of rows."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.mean_error import draws_from_root, narrowed, row_coordinates
from .predictor import PredictedRows, Predictor, TensorTuple

# Bounds the memory: the most elements in a dense covariance root, or in one block of weight draws.
_MOST_ELEMENTS = 2**25


class WeightDraws(NamedTuple):
    """Draws one network's error of the mean, ``J (w - w_MAP)``, jointly over the predicted rows.

    ``J`` is the mean's Jacobian, and ``w`` a posterior draw of the weights. The class implements
    the protocol ``PosteriorDraws``.

    Attributes
    ----------
    predictor : callable
        Returns a context manager that yields the network's ``Predictor``.
    kept : PredictedRows
        The rows' inputs or Jacobians.
    shape : torch.Size
        The shape of the rows' mean, ``(N, ..., K)``.
    size : int
        The number of columns in the root of the posterior covariance.
    separates_targets : bool
        Whether the posterior already makes the targets independent.
    pilots : callable
        Returns the standard normal noise of a few fixed draws, which estimate row correlations.
    """

    predictor: Callable[[], AbstractContextManager[Predictor]]
    kept: PredictedRows
    shape: torch.Size
    size: int
    separates_targets: bool
    pilots: Callable[[], Tensor]

    def _mean_changes(self, predictor: Predictor, noise: Tensor, apart: bool = False) -> Tensor:
        """Return the changes ``(N, ..., K, S)`` of the mean under ``S`` draws of the weights.

        The draws are made from standard normal ``noise`` ``(T, S, size)``. ``T`` is 1, or with
        ``apart`` the number of targets, each of which then gets separate draws.
        """
        offsets = predictor.posterior.colour(noise.flatten(0, 1))
        steps = offsets.unflatten(0, noise.shape[:2]).mT

        def times(jacobian: Jacobian) -> TensorTuple:
            pieces = []
            for chunk in jacobian.chunks(min(jacobian.width, jacobian.units * noise.shape[1])):
                blocks: Iterable[Jacobian] = [chunk]
                if apart:
                    blocks = map(chunk.of_target, range(len(steps)))
                pieces.append(torch.cat([part.times(step) for part, step in zip(blocks, steps)], 2))
            return (torch.cat(pieces).squeeze(1),)

        return predictor.over_kept(self.kept, times).reshape(*self.shape, -1)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return ``count`` joint draws ``(S, N, ..., K)`` of the linearized mean's posterior error.

        The targets are drawn independently if ``apart``. With at least as many draws as predicted
        values, a square root of those values' covariance replaces drawn weights, if that root is
        small enough.
        """
        values = self.shape.numel()
        targets = self.shape[-1]
        apart = apart and targets > 1 and not self.separates_targets
        with self.predictor() as predictor:
            network = predictor.network
            network.require_draws(count, values)
            # For few outputs, a dense root of their covariance is cheaper than drawing weights.
            if values <= count and values * self.size <= _MOST_ELEMENTS:
                root = predictor.over_kept(self.kept, predictor.whitened_vectors)
                return draws_from_root(
                    narrowed(root).reshape(*self.shape, -1), count, generator, apart
                )

            groups = targets if apart else 1
            pieces = []
            step = max(1, _MOST_ELEMENTS // (groups * self.size))
            for block in torch.arange(count, device="cpu").split(step):
                noise = torch.empty(
                    groups, len(block), self.size, dtype=network.dtype, device=network.device
                )
                pieces.append(
                    self._mean_changes(predictor, noise.normal_(generator=generator), apart)
                )
            return torch.cat(pieces, -1).movedim(-1, 0)

    def coordinates(self) -> Tensor:
        """Return a unit vector for each predicted row, from a few fixed posterior weight draws.

        The inner product of two rows' vectors approximates the correlation of their epistemic
        errors.
        """
        with self.predictor() as predictor:
            return row_coordinates(self._mean_changes(predictor, self.pilots().unsqueeze(0)))
