"""The closed form for a natural head that holds the whole posterior and gives the output."""

from typing import NamedTuple

from torch import Tensor, nn

from .._math.heads import Link, NaturalHeteroscedasticHead
from .._math.jacobian import Block, Jacobian
from .calling import run
from .copies import replicate
from .inputs import Inputs


class HeadPass(NamedTuple):
    """A head's ``features``, its Linear's outputs ``f``, and its natural parameters ``eta``."""

    features: Tensor
    f: Tensor
    eta: Tensor
    link: Link
    has_bias: bool

    def jacobian(self, directions: Tensor, pooled: bool) -> Jacobian:
        """Return the weight-space vectors of ``directions`` in ``eta``."""
        targets = directions.shape[-1]
        slope = self.link.slope(self.f.reshape(-1, 1, 2 * targets)[..., targets:])
        grads = directions.clone()
        grads.select(2, 1).mul_(slope).mul_(-0.5)
        return self.from_units(grads.flatten(2).unsqueeze(2) if pooled else grads.mT)

    def from_units(self, grads: Tensor) -> Jacobian:
        """Return the Jacobian of the weight and the bias, given the gradients of the units."""
        blocks = [Block(grads, self.features.reshape(-1, self.features.shape[-1])), Block(grads)]
        return Jacobian(blocks[: 1 + self.has_bias], by_target=grads.shape[2] > 1)


class HeadReader:
    """Runs a copy of a model, and reports what went in and out of its natural head."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = replicate(module)
        head = self.module.get_submodule(name)
        assert isinstance(head, NaturalHeteroscedasticHead)
        self.link = head.link
        self.has_bias = head.linear.bias is not None
        self.dtype = head.linear.weight.dtype
        self.seen: list[tuple[Tensor, Tensor]] = []
        self.results: list[tuple[Tensor, int]] = []
        seen = self.seen
        results = self.results
        head.linear.register_forward_hook(lambda _, args, f: seen.append((args[0], f)))
        head.register_forward_hook(
            lambda _, args, eta: results.append((eta, eta._version)), prepend=True
        )

    def __call__(self, x: Inputs) -> HeadPass | None:
        """Return the head's pass, or None unless it ran once and its result is the output."""
        output = run(self.module, x)
        seen = self.seen.copy()
        results = self.results.copy()
        self.seen.clear()
        self.results.clear()
        if not (len(seen) == len(results) == 1 and output is results[0][0]):
            return None
        if output._version != results[0][1]:
            return None
        features, f = seen[0]
        if output.dtype != self.dtype:  # The model has an autocast of its own.
            features, f, output = (part.to(self.dtype) for part in (features, f, output))
        return HeadPass(features, f, output, self.link, self.has_bias)
