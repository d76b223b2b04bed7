"""The three predictives of a network under a Gaussian posterior."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from .._math.exact import GaussianOutputs
from .._math.jacobian import Jacobian
from .._math.memory import require, rows_per_chunk
from .._math.natural import mean_and_precision, mean_direction
from .._math.structures import Posterior, Root
from .batches import Inputs, progress, to_device
from .copies import replicate
from .diagnosis import explain, input_sum
from .network import Network
from .probing import few_rows
from .running import Runner
from .tracer import HeadTap, Tracer, head_jacobian

_DRAWS_PER_PASS = 32
_NO_HEAD = (
    'method="exact" needs a model whose output is that of one NaturalHeteroscedasticHead. '
    'Use method="linearized" or "sampling".'
)
Parts = tuple[Tensor, ...]


class TooWideError(ValueError):
    """A prediction overflowed although its inputs and the model's own outputs are sound."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} overflowed: the posterior is too wide there, or the precision too "
            'small. Use method="linearized", raise `prior_precision`, or set `min_precision`.'
        )


def join(pieces: Iterable[Parts], axis: int = 0) -> Parts:
    """Concatenate tuples of tensors, position by position."""
    listed = list(pieces)
    if not listed:
        raise ValueError("There are no rows to predict. Check the input or the loader.")
    return listed[0] if len(listed) == 1 else tuple(torch.cat(p, axis) for p in zip(*listed))


def _variance(root: Root) -> Parts:
    return (root.values.square().sum(-1).squeeze(1),)


def _covariance(root: Root) -> Parts:
    if root.by_target or root.values.shape[2] == 1:  # A batch of 1 x 1 products would be slow.
        return (torch.diag_embed(_variance(root)[0]),)
    values = root.values.squeeze(1)
    return (values @ values.mT,)


def _pair_moments(root: Root) -> Parts:
    first, second = root.values.unbind(1)
    return first.square().sum(-1), second.square().sum(-1), (first * second).sum(-1)


class Predictor:
    """Predicts the batches of one call. It shares nothing that changes with any other call."""

    def __init__(self, network: Network, posterior: Posterior, run: Runner) -> None:
        self.network, self.posterior, self.run = network, posterior, run
        self.tracer = Tracer(network, run)

    def each(self, batches: Iterable[Inputs], method: Callable[..., Parts], axis: int = 0) -> Parts:
        """Apply a method to every batch, check that its results are finite, and join them."""

        def checked() -> Iterator[Parts]:
            for index, x in enumerate(batches):
                if not self.network.batches.rows(x):
                    continue
                parts = method(x)
                total = sum(part.detach().sum() for part in parts) + input_sum(self.tracer, x)
                if not math.isfinite(total):
                    explain(self.tracer, x, None, index)
                    if not all(part.isfinite().all() for part in parts):
                        raise TooWideError(f"The prediction for batch {index}")
                yield parts

        return join(checked(), axis)

    def _linearize(self, x: Inputs, reduce: Callable[[Jacobian], Parts]) -> Parts:
        def pieces() -> Iterator[Parts]:
            for piece in self.tracer.pieces(x):
                eta = piece.output
                mean, precision = mean_and_precision(eta.reshape(-1, eta.shape[-1]))
                spread = reduce(piece.jacobian(mean_direction(mean, precision), False))
                parts = mean, _noise(precision), *spread
                yield tuple(part.reshape(*eta.shape[:-1], *part.shape[1:]) for part in parts)

        return join(pieces())

    def _reduce(self, reduce: Callable[[Root], Parts], jacobian: Jacobian) -> Parts:
        return join(map(reduce, self.posterior.roots(jacobian)))

    def marginals(self, x: Inputs) -> Parts:
        """Return the linearized mean, noise and epistemic variance, each ``(..., K)``."""
        return self._linearize(x, partial(self._reduce, _variance))

    def covariances(self, x: Inputs) -> Parts:
        """As ``marginals``, with the covariance ``(..., K, K)`` between the targets last."""

        def reduce(jacobian: Jacobian) -> Parts:
            positions, _, targets = jacobian.shape
            self._require(positions * targets**2, "The covariance between the targets")
            return self._reduce(_covariance, jacobian)

        return self._linearize(x, reduce)

    def whitened(self, x: Inputs) -> Parts:
        """As ``marginals``, with rows ``(..., K, P)`` last, whose products are covariances."""
        rows = self.network.batches.rows(x)

        def reduce(jacobian: Jacobian) -> Parts:
            positions, _, targets = jacobian.shape
            size = max(rows, positions) * targets
            self._require(size * jacobian.width * jacobian.groups, f"A joint of {size:,} outputs")
            return join((self.posterior.whiten(c).squeeze(1),) for c in jacobian.dense_chunks())

        return self._linearize(x, reduce)

    def joint(self, batches: Iterable[Inputs]) -> Parts:
        """Return the flat mean and noise, and the epistemic covariance of all the outputs."""
        listed = list(batches)
        self._require(sum(map(self.network.batches.rows, listed)) ** 2, "The joint covariance")
        mean, noise, rows = self.each(listed, self.whitened)
        self._require(mean.numel() ** 2, "The joint covariance")
        rows = rows.flatten(0, -2)
        return mean.flatten(), noise.flatten(), rows @ rows.T

    def _require(self, elements: int, what: str) -> None:
        remedy = "Pass fewer rows, or ask for marginals: `diagonal_output=True`, `joint=False`."
        require(2 * elements * self.network.dtype.itemsize, self.network.device, what, remedy)

    def exact(self, batches: Iterable[Inputs]) -> GaussianOutputs:
        """Return the Gaussian over the head's linear outputs."""
        network = self.network
        if len(network.heads) != 1:
            raise ValueError(_NO_HEAD)
        tap = self.tracer.tap or HeadTap(network.module, network.heads[0], self.run)
        unlinked = None if self.tracer.tap else Tracer(_without_link(network), self.run)

        def pieces(x: Inputs) -> Iterator[tuple[Tensor, Jacobian]]:
            x = to_device(x, network.input_device)
            if (tapped := tap(x if unlinked is None else few_rows(x, network.batches))) is None:
                raise ValueError(_NO_HEAD)
            if unlinked is None:
                features, f = (part.to(network.dtype) for part in tapped[:2])
                yield f, head_jacobian(network, features, _selectors(f).mT)
                return
            for piece in unlinked.pieces(x):
                yield piece.output, piece.jacobian(_selectors(piece.output), False)
            self.tracer.alarm = unlinked.alarm

        def moments(f: Tensor, jacobian: Jacobian) -> Parts:
            m1, m2 = f.chunk(2, -1)
            return m1, m2, *(v.reshape(m1.shape) for v in self._reduce(_pair_moments, jacobian))

        m1, m2, v1, v2, c = self.each(batches, lambda x: join(moments(*p) for p in pieces(x)))
        return GaussianOutputs(m1, m2, v1, v2, c, tap.link)

    def sampled(self, offsets: Tensor, show_progress: bool, x: Inputs) -> Parts:
        """Return the mean and the noise variance under each weight draw, ``(S, ..., K)``."""
        network = self.network
        x = to_device(x, network.input_device)
        if self.tracer.tap is not None and (tapped := self.tracer.tap(x)) is not None:
            features, f = (part.to(network.dtype) for part in tapped[:2])
            network.require_draws(len(offsets), f.numel())
            weight, *bias = offsets.split(network.sizes, -1)
            shift = features @ weight.reshape(-1, features.shape[-1]).T
            shift = shift + bias[0].flatten() if bias else shift
            f = f + shift.unflatten(-1, (len(offsets), -1)).movedim(-2, 0)
            eta = self.tracer.tap.link.natural(f)
        else:
            eta = torch.cat(list(self._forward_draws(offsets, show_progress, x)))
        mean, precision = mean_and_precision(eta)
        return mean, _noise(precision)

    def _forward_draws(self, offsets: Tensor, show_progress: bool, x: Inputs) -> Iterator[Tensor]:
        network = self.network
        if self.run.autocast or any(weight.dtype != network.dtype for weight in network.weights):
            raise ValueError(
                "Half precision would round the weight draws away. Use the linearized predictive, "
                "or fit on `model.float()` and predict outside autocast."
            )
        module = replicate(network.module)

        def forward(offset: Tensor) -> Tensor:
            return self.run(functional_call, module, network.shifted(offset), (x,))

        # Under vmap, the part of the model before the drawn weights runs once for many draws.
        step = min(_DRAWS_PER_PASS, rows_per_chunk(offsets.shape[1])) if network.shallow else 1
        for number, chunk in enumerate(progress(offsets.split(step), show_progress, "Draws")):
            outputs = None
            if len(chunk) > 1:
                with suppress(RuntimeError, ValueError):  # No rule for vmap: a loop will do.
                    outputs = vmap(forward)(chunk)
            outputs = torch.stack(list(map(forward, chunk))) if outputs is None else outputs
            if number == 0:
                network.require_draws(len(offsets), outputs[0].numel())
            yield outputs.to(network.dtype)


def _noise(precision: Tensor) -> Tensor:
    """Return the noise variance; it is inf, and so gets refused, for a precision below zero."""
    return precision.clamp(min=0).reciprocal()


def _selectors(f: Tensor) -> Tensor:
    """Return the directions of ``f1`` and of ``f2``."""
    eye = torch.eye(2, dtype=f.dtype, device=f.device).unsqueeze(-1)
    return eye.expand(f.shape[:-1].numel(), 2, 2, f.shape[-1] // 2)


def _linear_only(head: Any, features: Tensor) -> Tensor:
    return head.linear(features)


def _without_link(network: Network) -> Network:
    """Return the network with a head that gives ``f`` in place of ``eta``."""
    module = replicate(network.module)
    head: nn.Module = module.get_submodule(network.heads[0])
    vars(head)["forward"] = MethodType(_linear_only, head)
    return Network(module, network.names, network.batches, network.columns, network.shallow)
