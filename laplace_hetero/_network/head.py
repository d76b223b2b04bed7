"""The Jacobian in closed form, for a posterior over a model's final head alone.

The head is a ``NaturalHeteroscedasticHead``: a Linear and a link function, which give a Gaussian's
natural parameters.
"""

from typing import NamedTuple

from torch import Tensor, nn

from .._math.heads import Link, NaturalHeteroscedasticHead
from .._math.jacobian import Block, Jacobian
from .calling import run
from .copies import replicate
from .inputs import Inputs


class HeadPass(NamedTuple):
    """What a ``NaturalHeteroscedasticHead`` computed in one forward pass.

    The ``features`` went into its Linear, whose outputs are ``f`` ``(..., 2K)``. The ``link``
    function turned those into the Gaussian's natural parameters ``eta`` ``(..., 2K)``.
    """

    features: Tensor
    f: Tensor
    eta: Tensor
    link: Link
    has_bias: bool

    def jacobian(self, directions: Tensor, pooled: bool) -> Jacobian:
        """Return the per-row vector-Jacobian products of the head's output, in its weights.

        ``directions`` ``(N, R, 2, K)`` holds ``R`` cotangents for each row, on the two natural
        parameters of each target. Each target gets a product of its own, unless ``pooled`` asks for
        their sum.
        """
        targets = directions.shape[-1]
        slope = self.link.slope(self.f.reshape(-1, 1, 2 * targets)[..., targets:])
        grads = directions.clone()
        grads.select(2, 1).mul_(slope).mul_(-0.5)
        if pooled:
            return self.from_units(grads.flatten(2).unsqueeze(2))
        return self.from_units(grads.mT)

    def from_units(self, grads: Tensor) -> Jacobian:
        """Return the Jacobian in the head's weight and bias, from ``grads`` at its Linear's output.

        The weight's part is kept factored, as the outer product of ``grads`` and the Linear's
        input.
        """
        blocks = [Block(grads, self.features.reshape(-1, self.features.shape[-1])), Block(grads)]
        return Jacobian(blocks[: 1 + self.has_bias], by_target=grads.shape[2] > 1)


class HeadReader:
    """Runs a copy of a model, and records the input and the outputs of its head ``name``.

    The head is a ``NaturalHeteroscedasticHead``, the layer that gives a Gaussian's natural
    parameters.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = replicate(module)
        head = self.module.get_submodule(name)
        assert isinstance(head, NaturalHeteroscedasticHead)
        self.link = head.link
        self.has_bias = head.linear.bias is not None
        self.dtype = head.linear.weight.dtype
        # The Linear's input and output, and the head's result with its version counter.
        self.linear_calls: list[tuple[Tensor, Tensor]] = []
        self.results: list[tuple[Tensor, int]] = []
        linear_calls = self.linear_calls
        results = self.results
        head.linear.register_forward_hook(lambda _, args, f: linear_calls.append((args[0], f)))
        head.register_forward_hook(
            lambda _, args, eta: results.append((eta, eta._version)), prepend=True
        )

    def __call__(self, x: Inputs) -> HeadPass | None:
        """Run the model on ``x``, and return the input and the outputs of its final head.

        Return None unless that head ran exactly once and its result is the model's output.
        """
        output = run(self.module, x)
        linear_calls = self.linear_calls.copy()
        results = self.results.copy()
        self.linear_calls.clear()
        self.results.clear()
        if not len(linear_calls) == len(results) == 1:
            return None
        eta, version = results[0]
        if output is not eta or output._version != version:  # Replaced, or changed in place.
            return None

        features, f = linear_calls[0]
        if output.dtype != self.dtype:  # The model has an autocast of its own.
            features = features.to(self.dtype)
            f = f.to(self.dtype)
            output = output.to(self.dtype)
        return HeadPass(features, f, output, self.link, self.has_bias)
