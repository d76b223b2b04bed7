"""Choosing how to freeze a model, and testing the result against autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._math.natural import mean_and_precision
from .._network.calling import own_modes, run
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


def freeze(
    network: Network, posterior: Posterior, example: Inputs | None, shift: Tensor | None
) -> nn.Module:
    """Return a module from ``x`` to ``(mean, aleatoric, epistemic)``, each ``(..., K)``.

    Parameters
    ----------
    network : Network
        The model and the weights that the posterior covers.
    posterior : Posterior
        The Gaussian over those weights.
    example : Tensor, mapping or None
        A few rows in the shapes of the model's input. Without any, rows as wide as the model's
        first Linear are tried.
    shift : Tensor or None
        A step in those weights that moves the linearized mean.

    Returns
    -------
    nn.Module
        Plain torch operations on its own copy of every tensor.

    Raises
    ------
    ValueError
        If the variance of this model cannot be written in such operations.
    """
    with own_modes(network.device):
        example = _guess_example(network) if example is None else _rows(example, network)
        frozen: FrozenModule | None = None
        if shift is None:
            frozen = freeze_closed_form(network, posterior, example)
        if frozen is None:
            if example is None:
                raise ValueError(
                    "Freezing this model takes the shapes of its inputs, which the stored fit "
                    "lacks. Call `fit` again, and then `freeze`."
                )
            frozen = freeze_traced(network, posterior, example, shift)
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
        eta = run(replicate(network.module), x.clone())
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
            eta = run(module, _rows(example, network))
            mean, precision = mean_and_precision(eta[:count].to(network.dtype))
            for index in torch.linspace(0, mean.numel() - 1, _TESTED_OUTPUTS).long().unique():
                output = mean.flatten()[index]
                grads = torch.autograd.grad(
                    output, leaves, retain_graph=True, materialize_grads=True
                )
                row = torch.cat([grad.flatten() for grad in grads]).to(network.dtype)
                row = row if network.columns is None else row[network.columns]
                noise = 1 / precision.flatten()[index].detach()
                moved = output.detach() + (0 if shift is None else row.double() @ shift)
                expected = (
                    moved.to(network.dtype),
                    noise,
                    posterior.whiten(row[None]).square().sum(),
                )
                _compare([part.flatten()[index] for part in results], expected)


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
