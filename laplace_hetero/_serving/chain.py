"""Fast predictions for a multilayer perceptron: its mean, noise features and posterior variance.

For a small network, the time goes into the number of operations and not into arithmetic. Here the
backward pass is written out, so a prediction needs no autograd, no hooks and no checks.

``chain_steps.py`` says which models count as such a plain *chain* of layers, and ``chain_module``
what else is required. Any other model is differentiated by autograd, which gives the same kind of
result more slowly. So is one whose mean was moved by ``refit_mean`` or ``condition`` and, except in
``freeze``, one with a posterior over more than 2,000 weights that is not Kronecker-factored.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._math.layout import Layout
from .._network.network import Network
from .._network.readout import log_gains, log_magnitudes
from .._structures import Posterior
from .chain_steps import LinearStep, Step, steps_of
from .chain_variance import Layers, chain_variance, jacobian_of
from .frozen import USE_THE_FIT, FrozenModule, Inputs, Moments

# The cost grows with the number of targets. Beyond this many, the general route is quicker.
_MOST_TARGETS = 16


class ChainModule(FrozenModule):
    """Maps an MLP's input to its mean, a noise model's input features, and its posterior variance.

    Parameters
    ----------
    network : Network
        The model, whose output is not natural parameters.
    steps : list of Step
        The operations of the model's ``forward``, in order.
    shape : torch.Size
        The shape of one row of input.
    covered, tapped : list of int
        The indices of the steps that the posterior covers, and of those whose inputs are features
        for the noise model.
    variance : nn.Module
        Maps the covered layers' inputs and gradients to the variances ``(N, K)``.
    """

    # The gradient of each target's mean at the output, from which the backward pass starts.
    seeds: Tensor

    def __init__(
        self,
        network: Network,
        steps: list[Step],
        shape: torch.Size,
        covered: list[int],
        tapped: list[int],
        variance: nn.Module,
    ) -> None:
        super().__init__()
        self.steps = nn.ModuleList(steps)
        self.variance = variance
        self.shape = tuple(shape)
        self.covered = covered
        self.tapped = tapped
        layout = network.layout
        self.layout = Layout(layout.spread)
        self.gains = network.readout.gains
        self.biased = [steps[index].bias is not None for index in covered]
        identity = torch.eye(layout.width, dtype=network.dtype, device=network.device)
        seeds = identity[: layout.width // layout.parts]
        seeds[list(layout.exact)] = 0
        if len(seeds) != 1:
            seeds = seeds.unsqueeze(1)
        self.register_buffer("seeds", seeds)

    def takes(self, x: Inputs) -> bool:
        """Return whether ``x`` is a tensor whose rows have the shape that this MLP takes."""
        return isinstance(x, Tensor) and x.ndim > 0 and x.shape[1:] == self.shape

    def moments_of(self, x: Inputs) -> Moments:
        if not (isinstance(x, Tensor) and self.takes(x)):
            raise ValueError(
                f"The model was frozen for rows of shape {self.shape}. Reshape the input, fit on "
                f"inputs like this one, or {USE_THE_FIT}."
            )
        steps: list[Any] = list(self.steps)
        flat = x.flatten(1) if self.shape else x.unsqueeze(1)
        values = [flat]
        for step in steps:
            values.append(step.forward(values[-1]))
        layers = self._backward(steps, values)

        output = self.layout.read(values[-1])
        parts = [*(values[index] for index in self.tapped), output]
        if self.gains:
            parts.append(log_gains(jacobian_of(layers, self.biased)))
        covariates = torch.cat([*parts, log_magnitudes(output)], -1)
        return self.layout.mean(output), covariates, self.variance.forward(layers)

    def _backward(self, steps: list[Step], values: list[Tensor]) -> Layers:
        """Backpropagate an MLP's means through its operations ``steps``, without autograd.

        ``values[i]`` is the input of step ``i``. Return the input and the output gradients of each
        linear layer that the posterior is over.
        """
        grads = self.seeds
        layers = []
        for index in range(len(steps) - 1, self.covered[0], -1):
            if index in self.covered:
                layers.append((values[index], grads))
            grads = steps[index].backward(grads, values[index], values[index + 1])
        return [(values[self.covered[0]], grads), *reversed(layers)]


def chain_module(network: Network, posterior: Posterior) -> ChainModule | None:
    """Return an autograd-free predictor for a multilayer perceptron, or None for any other model.

    The predictor shares the network's weights. The model must apply linear layers and elementwise
    functions in sequence to one tensor, in float32 or float64. It must have at most 16 targets and
    no axes of pixels or time steps, and return neither natural parameters nor a gradient. The
    posterior must be over the weights and biases of whole linear layers.
    """
    x = network.example()
    layout = network.layout
    readout = network.readout
    if (
        not isinstance(x, Tensor)
        or x.dtype != network.dtype
        or network.batches.whole
        or layout.spread == "natural"
        or layout.is_gradient
        or layout.width > layout.parts * _MOST_TARGETS
        or readout.axes
        or not readout.magnitudes
    ):
        return None

    steps = steps_of(network, x) or []
    linear = {index: step for index, step in enumerate(steps) if isinstance(step, LinearStep)}
    weights = list(map(id, network.weights))
    covered = {index: step for index, step in linear.items() if id(step.weight) in weights}
    used = [id(tensor) for step in covered.values() for tensor in step.buffers()]
    # The first step that uses each weight.
    places = {id(step.weight): index for index, step in reversed(linear.items())}
    taps = (network.module.get_submodule(tap.layer) for tap in readout.taps if tap.how == "local")
    tapped = [places[id(layer.weight)] for layer in taps if id(layer.weight) in places]
    if used != weights or len(tapped) < len(readout.taps):
        return None
    variance = chain_variance(network, posterior, list(covered.values()))
    return ChainModule(network, steps, x.shape[1:], list(covered), tapped, variance)
