"""How drawn weights move the linearized mean of some rows, in memory linear in their number."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.jacobian import Jacobian
from .._math.mean_error import mixed, narrowed, row_coordinates
from .predictor import Kept, Parts, Predictor

# The most numbers in a root that is written out, and in the weights that are drawn at once.
_MOST_ELEMENTS = 2**25


class WeightDraws(NamedTuple):
    """A ``PosteriorDraws`` for one network.

    Attributes
    ----------
    predictor : callable
        Lends the network's predictor.
    kept : Kept
        What a prediction has kept of its rows.
    shape : torch.Size
        That of their mean, ``(N, ..., K)``.
    size : int
        The number of columns in the posterior's root.
    separates_targets : bool
        Whether the targets are independent as they are.
    pilots : callable
        Returns the white noise ``(PILOTS, size)`` of the draws that give the rows' coordinates.
    """

    predictor: Callable[[], AbstractContextManager[Predictor]]
    kept: Kept
    shape: torch.Size
    size: int
    separates_targets: bool
    pilots: Callable[[], Tensor]

    def _moved(self, predictor: Predictor, noise: Tensor, apart: bool = False) -> Tensor:
        """Return the mean's changes ``(N, ..., K, S)`` for white ``noise`` ``(T, S, size)``.

        ``T`` is 1, or the number of targets if each has its own.
        """
        steps = predictor.posterior.colour(noise.flatten(0, 1)).unflatten(0, noise.shape[:2]).mT

        def times(jacobian: Jacobian) -> Parts:
            pieces = []
            for chunk in jacobian.chunks(min(jacobian.width, jacobian.units * noise.shape[1])):
                each = map(chunk.of_target, range(len(steps))) if apart else [chunk]
                pieces.append(torch.cat([own.times(step) for own, step in zip(each, steps)], 2))
            return (torch.cat(pieces).squeeze(1),)

        return predictor.over_kept(self.kept, times).reshape(*self.shape, -1)

    def draws(self, count: int, generator: torch.Generator | None, apart: bool) -> Tensor:
        """Return centred draws ``(S, N, ..., K)``, with independent targets if ``apart``."""
        values = self.shape.numel()
        targets = self.shape[-1]
        apart = apart and targets > 1 and not self.separates_targets
        with self.predictor() as predictor:
            network = predictor.network
            network.require_draws(count, values)
            if values <= count and values * self.size <= _MOST_ELEMENTS:
                root = predictor.over_kept(self.kept, predictor.whitened_vectors)
                return mixed(narrowed(root).reshape(*self.shape, -1), count, generator, apart)
            groups = targets if apart else 1
            pieces = []
            step = max(1, _MOST_ELEMENTS // (groups * self.size))
            for some in torch.arange(count, device="cpu").split(step):
                noise = torch.empty(
                    groups, len(some), self.size, dtype=network.dtype, device=network.device
                )
                pieces.append(self._moved(predictor, noise.normal_(generator=generator), apart))
            return torch.cat(pieces, -1).movedim(-1, 0)

    def coordinates(self) -> Tensor:
        with self.predictor() as predictor:
            return row_coordinates(self._moved(predictor, self.pilots().unsqueeze(0)))
