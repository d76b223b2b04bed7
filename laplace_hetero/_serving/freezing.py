"""Choosing how to freeze a model, and testing the result against autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._math.natural import mean_and_precision
from .._network.calling import own_modes
from .._network.copies import differentiable_copy, replicate
from .._network.network import Network
from .._structures import Posterior
from .closed_form import freeze_closed_form
from .frozen import USE_THE_LAST_LAYER, FrozenModule, Inputs
from .traced import freeze_traced

_ROWS = 4
# How many of the example's variances are tested, and to what relative error. The test is for a
# wrong structure, so it allows for the rounding of an ill-conditioned fit.
_TESTED_OUTPUTS = 4
_TOLERANCE = {torch.float64: 1e-5, torch.float32: 5e-2}


def freeze(network: Network, posterior: Posterior, shift: Tensor | None) -> nn.Module:
    """Return plain operations from ``x`` to ``(mean, noise, epistemic)``, or raise ``ValueError``.

    ``shift`` is a step in the weights that moves the linearized mean. A network that has no noise
    of its own gives its readout in that place.
    """
    with own_modes(network.device):
        example = network.example()
        example = _guess_example(network) if network.input_layout is None else example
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


def _rows(x: Inputs, network: Network, count: int | None = None) -> Inputs:
    """Return a copy of ``x`` on the model's device, cut to ``count`` of its rows."""
    device = next(network.module.parameters()).device

    def copy(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: copy(entry) for key, entry in value.items()}
        if not isinstance(value, Tensor):
            return value
        rows = value[:count] if value.shape[:1] == (_ROWS,) else value
        return rows.detach().to(device, copy=True)

    result = copy(x)
    assert isinstance(result, Tensor | Mapping)
    return result


def _guess_example(network: Network) -> Tensor | None:
    """Return random rows as wide as the first Linear's input, if the model takes them."""
    layers = (layer for layer in network.module.modules() if isinstance(layer, nn.Linear))
    if (first := next(layers, None)) is None:
        return None
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_ROWS, first.in_features, generator=generator, device="cpu").to(first.weight)
    try:
        eta = network.run(replicate(network.module), x.clone())
    except Exception:  # A wrong guess can fail anywhere in the model's own code.
        return None
    return x if eta.ndim > 1 and len(eta) == _ROWS else None


def _check(
    frozen: nn.Module, network: Network, posterior: Posterior, example: Inputs, shift: Tensor | None
) -> None:
    """Refuse unless ``frozen`` agrees with autograd on the example, and on its first row alone."""
    module, leaves = differentiable_copy(network.module, network.names)
    for count in None, 1:
        try:
            results = replicate(frozen)(_rows(example, network, count))
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                "The model's `forward` depends on the number of rows, so that no single graph "
                f"serves every batch. {USE_THE_LAST_LAYER}"
            ) from error
        with torch.enable_grad():
            eta = network.run(module, _rows(example, network, count)).to(network.dtype)
            mean = network.layout.mean(eta).flatten()
            noise = results[2].flatten()
            if network.is_natural:
                noise = 1 / mean_and_precision(eta.detach())[1].flatten()
            for index in (
                torch.linspace(0, len(mean) - 1, _TESTED_OUTPUTS, device="cpu").long().unique()
            ):
                output = mean[index]
                grads = torch.autograd.grad(
                    output, leaves, retain_graph=True, materialize_grads=True
                )
                row = torch.cat([grad.flatten() for grad in grads]).to(network.dtype)
                row = row if network.columns is None else row[network.columns]
                row = row * (int(index) % results[0].shape[-1] not in network.layout.exact)
                moved = output.detach() + (0 if shift is None else row.double() @ shift)
                variance = posterior.whiten(row[None]).square().sum()
                actual = (
                    results[0].flatten(),
                    results[1].flatten() if network.is_natural else noise,
                    results[2].flatten(),
                )
                _compare(
                    [part[index] for part in actual],
                    (moved.to(network.dtype), noise[index], variance),
                )


def _compare(actual: list[Tensor], expected: tuple[Tensor, Tensor, Tensor]) -> None:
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
