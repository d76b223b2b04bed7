"""Choosing how to freeze a model, and testing the result against autograd.

To freeze a fitted model is to turn it into a plain, exportable module from inputs to the predictive
moments. Every Hessian structure can be frozen. The route depends on the weights that the posterior
covers:

- One ``NaturalHeteroscedasticHead``, or one Linear before ``ToNatural``, that gives the model's
  output: in closed form, after the model's own code has run (``closed_form.py``). This is the
  fastest, and takes any input that the model takes. It does not serve after ``refit_mean`` or
  ``condition``, or for a model that stores activations.
- Any other Linear layers and convolutions: the forward and backward passes are traced into one fx
  graph (``traced.py``). That takes inputs with the axes and keys seen in ``fit``: any number of
  rows, and other lengths or image sizes unless the trace depends on them.

A model that must be traced is refused with ``ValueError`` if:

- a covered weight is in another kind of layer (normalization, embedding, recurrent, attention, a
  grouped or transposed convolution), is tied to another layer, or is read outside its own;
- a covered layer's pixels or time steps are mixed into several outputs, as by attention;
- its ``forward`` branches on a tensor's values or loops over the rows;
- its input is an object such as a graph, or has unknown shapes and is not rows for a Linear.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._math.natural import mean_and_precision
from .._network.calling import standard_modes
from .._network.copies import differentiable_copy, replicate
from .._network.network import Network
from .._structures import Posterior
from .closed_form import freeze_closed_form
from .frozen import USE_THE_LAST_LAYER, FrozenModule, Inputs, Moments
from .traced import freeze_traced

# The number of rows of the example input, as `BatchFormat.few_rows` takes them.
_ROWS = 4
# How many of the example's variances are tested, and to what relative error. The test is for a
# wrong structure, so it allows for the rounding of an ill-conditioned fit.
_TESTED_OUTPUTS = 4
_TOLERANCE = {torch.float64: 1e-5, torch.float32: 5e-2}


def freeze(network: Network, posterior: Posterior, shift: Tensor | None) -> nn.Module:
    """Return a plain module from ``x`` to the mean, the noise variance and the epistemic variance.

    ``shift`` is a step in the weights that moves the linearized mean. For a network that gives no
    natural parameters, the module returns the input features of a separate noise model in place of
    the noise variance. Raise ``ValueError`` if the network cannot be turned into such a module.
    """
    with standard_modes(network.device):
        example = network.example()
        if network.input_layout is None:
            example = _guess_example(network)
        frozen: FrozenModule | None = None
        if shift is None and network.is_natural:
            frozen = freeze_closed_form(network, posterior, example)
        if frozen is None:
            if example is None:
                raise ValueError(
                    "Freezing this model takes inputs that are tensors or mappings, and their "
                    "shapes. If a stored fit lacks those, call `fit` again, and then `freeze`."
                )
            frozen = freeze_traced(network, posterior, example, shift)

        frozen.takes_half = network.half_dtype is not None
        if example is not None:
            _check(frozen, network, posterior, example, shift)
    return frozen


def _copy_of_rows(x: Inputs, network: Network, count: int | None = None) -> Inputs:
    """Return a copy of the example ``x`` on the model's device, cut to its first ``count`` rows."""
    device = next(network.module.parameters()).device

    def copy(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: copy(entry) for key, entry in value.items()}
        if not isinstance(value, Tensor):
            return value
        if value.shape[:1] == (_ROWS,):
            value = value[:count]
        return value.detach().to(device, copy=True)

    result = copy(x)
    assert isinstance(result, Tensor | Mapping)
    return result


def _guess_example(network: Network) -> Tensor | None:
    """Return random rows as wide as the first Linear's input, if the model takes them."""
    layers = (layer for layer in network.module.modules() if isinstance(layer, nn.Linear))
    first = next(layers, None)
    if first is None:
        return None
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_ROWS, first.in_features, generator=generator, device="cpu").to(first.weight)
    try:
        eta = network.run(replicate(network.module), x.clone())
    except Exception:  # A wrong guess can fail anywhere in the model's own code.
        return None
    if eta.ndim > 1 and len(eta) == _ROWS:
        return x
    return None


def _check(
    frozen: nn.Module, network: Network, posterior: Posterior, example: Inputs, shift: Tensor | None
) -> None:
    """Raise unless the exportable module ``frozen`` gives the same predictions as autograd.

    The mean and the two variances are compared on the ``example`` input, and on its first row
    alone.
    """
    module, leaves = differentiable_copy(network.module, network.names)
    for count in None, 1:
        try:
            results = replicate(frozen)(_copy_of_rows(example, network, count))
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                "The model's `forward` depends on the number of rows, so that no single graph "
                f"serves every batch. {USE_THE_LAST_LAYER}"
            ) from error
        with torch.enable_grad():
            output = network.run(module, _copy_of_rows(example, network, count)).to(network.dtype)
            _check_results(results, output, leaves, network, posterior, shift)


def _check_results(
    results: Moments,
    output: Tensor,
    leaves: list[Tensor],
    network: Network,
    posterior: Posterior,
    shift: Tensor | None,
) -> None:
    """Raise unless a few of an exportable module's ``results`` match moments computed by autograd.

    ``results`` are the mean, the noise variance and the epistemic variance. ``output`` is the
    original model's for the same rows, and is differentiable in ``leaves``, the weights under the
    posterior.
    """
    targets = results[0].shape[-1]
    frozen_mean = results[0].flatten()
    frozen_variance = results[2].flatten()
    mean = network.layout.mean(output).flatten()
    if network.is_natural:
        frozen_noise = results[1].flatten()
        noise = 1 / mean_and_precision(output.detach())[1].flatten()
    else:  # There is no noise to compare. The variance stands in for it in the tolerances.
        frozen_noise = noise = frozen_variance

    for index in torch.linspace(0, len(mean) - 1, _TESTED_OUTPUTS, device="cpu").long().unique():
        value = mean[index]
        grads = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
        row = torch.cat([grad.flatten() for grad in grads]).to(network.dtype)
        if network.columns is not None:
            row = row[network.columns]
        has_error = int(index) % targets not in network.layout.exact
        row = row * has_error

        shifted = value.detach()
        if shift is not None:
            shifted = shifted + row.double() @ shift
        variance = posterior.whiten(row[None]).square().sum()
        actual = [frozen_mean[index], frozen_noise[index], frozen_variance[index]]
        _compare(actual, (shifted.to(network.dtype), noise[index], variance))


def _compare(actual: list[Tensor], expected: tuple[Tensor, Tensor, Tensor]) -> None:
    """Raise unless one output's mean, noise and epistemic variance are close to the expected."""
    mean, noise, epistemic = expected
    scales = mean.abs() + noise.abs().sqrt(), noise.abs(), epistemic + 1e-6 * noise.abs()
    for name, got, wanted, scale in zip(("mean", "noise", "variance"), actual, expected, scales):
        # Made-up inputs may overflow, in the model itself.
        if scale.isfinite() and not (got - wanted).abs() <= _TOLERANCE[wanted.dtype] * scale:
            raise ValueError(
                f"The frozen {name} is {float(got):.6g} on a test row, where the model gives "
                f"{float(wanted):.6g}, so its `forward` does something that freezing cannot "
                f"follow. {USE_THE_LAST_LAYER}"
            )
