"""Reservoir sampling: a uniform sample of bounded size from a stream of items."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Reservoir(Generic[T]):
    """A uniform random sample of at most ``capacity`` items of a stream, in the stream's order.

    It keeps the items that drew the smallest random keys. The stream arrives in parts, such as
    batches of rows. ``join`` concatenates parts, and ``take`` selects items of a part by index.
    """

    def __init__(
        self,
        capacity: int,
        seed: int,
        join: Callable[[Sequence[T]], T],
        take: Callable[[T, Tensor], T],
    ) -> None:
        self.capacity = capacity
        self.join = join
        self.take = take
        self.generator = torch.Generator().manual_seed(seed)
        self.parts: list[T] = []
        self.keys: list[Tensor] = []
        self.seen = self.held = 0

    def add(self, part: T, size: int) -> None:
        """Offer the stream's next ``part``, a batch of ``size`` items, to the random sample."""
        self.parts.append(part)
        self.keys.append(
            torch.rand(size, generator=self.generator, dtype=torch.float64, device="cpu")
        )
        self.seen += size
        self.held += size
        if self.held > 1.25 * self.capacity:
            self.sample()

    def sample(self) -> T:
        """Return a uniform random sample of the items added so far, and discard the others."""
        whole = self.join(self.parts)
        keys = torch.cat(self.keys)
        self.parts.clear()
        if self.held > self.capacity:
            kept = keys.topk(self.capacity, largest=False).indices.sort().values
            whole = self.take(whole, kept)
            keys = keys[kept]
        self.parts = [whole]
        self.keys = [keys]
        self.held = len(keys)
        return whole
