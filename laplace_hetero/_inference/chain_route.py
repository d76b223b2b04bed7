"""Predicting behind a multilayer perceptron without autograd."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .._network.inputs import Inputs
from .._network.network import Network
from .._serving.chain import ChainModule, chain_module
from .._serving.chain_variance import KronVariance
from .predictor import NOISE_POSITIONS, Kept, Noise, Parts, Predictor, join


class ChainRoute(NamedTuple):
    """A network's ``module`` of plain operations, which takes so many ``rows`` at a time."""

    network: Network
    module: ChainModule
    rows: int

    def marginals(self, x: Inputs, noise: Noise, kept: Kept | None) -> Parts | None:
        """Return the result of ``Predictor.marginals``, or None if the input needs that route.

        That route names the cause of a result that is not finite.
        """
        if not self.module.takes(x):
            return None
        x = self.network.moved(x)
        if x.dtype != self.network.dtype:
            return None

        def predict(some: Tensor) -> Parts:
            mean, covariates, variance = self.module.moments_of(some)
            return mean, torch.zeros_like(mean) if noise is None else noise(covariates), variance

        parts = predict(x) if len(x) <= self.rows else join(map(predict, x.split(self.rows)))
        if not math.isfinite(sum(part.sum().item() for part in (x, *parts))):
            return None
        if kept is not None:
            kept.chunks.append(x.clone())
            kept.by_target = False
        return parts


def _agree(found: Tensor, expected: Tensor) -> bool:
    slack = 1e-3 * (expected.abs() + expected.abs().mean())
    return found.shape == expected.shape and bool(((found - expected).abs() <= slack).all())


def confirmed_route(predictor: Predictor) -> ChainRoute | None:
    """Return the quick route if the network is a chain, and made-up rows confirm its results.

    The ``predictor`` must give the readout in the noise's place.
    """
    network = predictor.network
    module = chain_module(network, predictor.posterior)
    if module is None:
        return None
    x: Inputs = network.example()
    try:
        expected = predictor.over_chunks([x], predictor.marginals)
        found = module.moments_of(x)
    except (TypeError, ValueError):  # A step has unusual arguments, or made-up rows overflow.
        return None
    if not all(map(_agree, found, expected)):
        return None
    is_factored = isinstance(module.variance, KronVariance)
    width = sum(map(len, network.weights)) if is_factored else network.size
    rows = min(NOISE_POSITIONS, rows_per_chunk(expected[0].shape[1] * width))
    return ChainRoute(network, module, rows)
