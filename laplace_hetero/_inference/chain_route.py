"""Linearized predictions of a multilayer perceptron (a "chain" of layers), without autograd."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .._network.inputs import Inputs
from .._network.network import Network
from .._serving.chain import ChainModule, chain_module
from .._serving.chain_variance import KronVariance
from .predictor import NOISE_POSITIONS, Noise, PredictedRows, Predictor, TensorTuple, join


class ChainRoute(NamedTuple):
    """The fast way to predict with a multilayer perceptron.

    ``module`` computes the ``network``'s mean and epistemic variance with an explicit backward
    pass. It is given at most ``rows`` rows at a time.
    """

    network: Network
    module: ChainModule
    rows: int

    def marginals(self, x: Inputs, noise: Noise, kept: PredictedRows | None) -> TensorTuple | None:
        """Return an MLP's mean, noise and epistemic variance for ``x``, computed without autograd.

        ``noise`` is the noise model, if any, and ``kept`` collects the inputs for later joint
        draws. Return None if ``x`` has another shape or dtype than expected, or a result is not
        finite. The caller then falls back on autograd, and names the cause of a failure.
        """
        if not self.module.takes(x):
            return None
        x = self.network.moved(x)
        if x.dtype != self.network.dtype:
            return None

        def predict(chunk: Tensor) -> TensorTuple:
            mean, covariates, variance = self.module.moments_of(chunk)
            if noise is None:
                return mean, torch.zeros_like(mean), variance
            return mean, noise(covariates), variance

        if len(x) <= self.rows:
            parts = predict(x)
        else:
            chunks = x.split(self.rows)
            parts = join(map(predict, chunks))
        if not math.isfinite(sum(part.sum().item() for part in (x, *parts))):
            return None
        if kept is not None:
            kept.chunks.append(x.clone())
            kept.by_target = False
        return parts


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors have the same shape and agree to about three digits."""
    slack = 1e-3 * (expected.abs() + expected.abs().mean())
    return found.shape == expected.shape and bool(((found - expected).abs() <= slack).all())


def confirmed_route(predictor: Predictor) -> ChainRoute | None:
    """Return an autograd-free predictor for an MLP, if it matches ``predictor`` on made-up rows.

    Otherwise return None. The ``predictor`` must return the noise model's input features in place
    of a noise variance, so that those are compared too.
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

    if isinstance(module.variance, KronVariance):
        width = sum(map(len, network.weights))
    else:
        width = network.size
    rows = min(NOISE_POSITIONS, rows_per_chunk(expected[0].shape[1] * width))
    return ChainRoute(network, module, rows)
