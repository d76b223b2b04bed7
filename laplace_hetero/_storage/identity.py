"""Fingerprints by which a checkpoint recognizes the model that it was fitted to.

They are stored, so how they are computed is part of the format.
"""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fit import Approximation
from .._math.heads import NaturalHeteroscedasticHead, ToNatural
from .._math.memory import rows_per_chunk
from .._math.natural import mean_and_precision
from .._network.copies import replicate
from .._network.network import Network

# The attributes of torch's layers that are compared. A layer's `repr` would not do, since it
# changes between releases of torch.
_SETTINGS = (
    *("activation", "alpha", "approximate", "batch_first", "beta", "dilation", "eps", "max_val"),
    *("min_val", "negative_slope", "nonlinearity", "norm_first", "num_groups", "num_heads"),
    *("padding", "stride"),
)
# The most rows of outputs for made-up inputs that a checkpoint stores, to keep it small.
_MOST_OUTPUTS = 256


def _values(module: nn.Module) -> Iterator[tuple[str, bytes]]:
    """Yield each tensor's name with its values in float64, a piece at a time."""
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            for piece in value.detach().to_dense().real.flatten().split(rows_per_chunk(1)):
                yield name, piece.to("cpu", torch.float64).numpy().astype("<f8").tobytes()


def weights_digest(module: nn.Module) -> str:
    """Hash the values of the parameters and buffers, whatever their names, dtype and device."""
    digest = hashlib.sha256()
    for _, values in _values(module):
        digest.update(values)
    return digest.hexdigest()


def _checksums(module: nn.Module) -> dict[str, int]:
    """Return one checksum for each tensor, but not for the unused layers that peft has replaced."""
    replaced = tuple(
        f"{name}.original_module."
        for name, part in module.named_modules()
        if getattr(part, "modules_to_save", None) and "original_module" in part._modules
    )
    checksums: dict[str, int] = {}
    for name, values in _values(module):
        if not name.startswith(replaced):
            checksums[name] = zlib.crc32(values, checksums.get(name, 0))
    return checksums


def links(module: nn.Module) -> list[str]:
    """Describe the link functions, activations and layer settings, which no weight reveals."""
    descriptions = []
    for part in module.modules():
        home = type(part).__module__
        if isinstance(part, NaturalHeteroscedasticHead):
            descriptions.append(f"{part.link_fn} + {float(part.min_precision)}")
        elif isinstance(part, ToNatural):
            descriptions.append(part.spread)
        elif home.startswith("torch.nn.modules."):
            pairs = [(name, vars(part)[name]) for name in _SETTINGS if name in vars(part)]
            settings = [f"{name}={getattr(value, '__name__', value)}" for name, value in pairs]
            if settings or home == nn.ReLU.__module__:
                descriptions.append(" ".join([type(part).__name__, *settings]))
    return descriptions


def of_network(network: Network) -> dict[str, object]:
    """Return the weights' hash, the layers' settings, and which weights are in the posterior."""
    return {
        "weights": weights_digest(network.module),
        "checksums": list(_checksums(network.module).values()),
        "links": links(network.module),
        "parameters": list(network.names),
        "columns": None if network.columns is None else network.columns.tolist(),
    }


def of_choices(approximation: Approximation) -> dict[str, object]:
    """Return the arguments of an approximation that its curvature depends on, as plain values."""
    return {
        "structure": [approximation.subset.name, approximation.structure],
        "curvature": "ef" if approximation.empirical else "ggn",
        "options": dict(approximation.options),
        "df": float(approximation.family.df),
    }


def synthetic_outputs(network: Network, module: nn.Module | None = None) -> Tensor | None:
    """Return the means, and any log-precisions, for made-up inputs; None if those cannot be run.

    A ``module`` is run in place of the network's own.
    """
    x = network.example()
    if x is None:
        return None
    # Made-up values need not be valid: a model may check its token ids, say.
    with suppress(Exception):
        if module is None:
            module = replicate(network.module)
        output = network.run(module, x).detach().flatten(0, -2)
        if network.is_natural:
            mean, precision = mean_and_precision(output)
            output = torch.cat([mean, precision.log()], -1)
        return output[:_MOST_OUTPUTS].double().cpu()
    return None


def _rounding(network: Network, outputs: Tensor) -> Tensor:
    """Return a tolerance for each column of ``outputs`` under half precision or TF32 products.

    It is four times the largest change under three random perturbations of the weights.
    """
    generator = torch.Generator().manual_seed(0)
    most = torch.zeros_like(outputs[0])

    def shaken(tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() and tensor.ndim > 1):
            return tensor
        size = max(2**-10, torch.finfo(tensor.dtype).eps)
        noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
        return torch.addcmul(tensor, tensor, noise, value=size)

    for _ in range(3):
        moved = synthetic_outputs(network, replicate(network.module, shaken))
        if moved is not None:
            most = most.maximum((moved - outputs).nan_to_num(0, 0, 0).abs().amax(0))
    return 4 * most


def check_outputs(stored: Tensor | None, network: Network) -> None:
    """Raise unless the network's outputs on made-up inputs are the ``stored``, up to rounding."""
    if stored is None:
        return
    actual = synthetic_outputs(network)
    stored = stored.cpu()
    width = stored.shape[1]  # The means alone may be given.
    if actual is not None and actual[:, :width].shape == stored.shape:
        finite = stored.nan_to_num(0, 0, 0)
        slack = 1e-2 * (finite.amax(0) - finite.amin(0)) + 1e-4 * finite.abs().amax(0)
        slack[actual.shape[1] // network.layout.parts :] += (
            1e-5  # A logarithm's rounding is absolute.
        )
        excess = ((actual[:, :width] - stored).abs() - slack).where(stored.isfinite(), 0)
        if (excess <= 0).all() or (excess <= _rounding(network, actual)[:width]).all():
            return
    raise ValueError(
        "The model has the checkpoint's weights, but computes other outputs than the one that was "
        "fitted. Build it with the same layers, settings and buffers, or fit again."
    )


_REMEDIES = {
    "weights": "Load the weights that the posterior was fitted at first, or fit again.",
    "links": "Build the model with the same links, activations and layer settings.",
    "parameters": "Use the same `last_layer_name` and `requires_grad` flags.",
    "columns": "Pass the same `subnetwork_indices`.",
    "structure": "Pass the same `subset_of_weights` and `hessian_structure`.",
    "curvature": "Pass a `backend` of the same kind, GGN or empirical Fisher.",
    "options": "Pass the same `damping`, `low_rank`, `n_subset` or `seed`.",
    "df": "Pass the same `likelihood`.",
}


def check_network(stored: Mapping[str, Any], network: Network) -> None:
    """Raise unless the network has the stored one's weights and settings, and name what differs."""
    actual = of_network(network)
    del actual["checksums"]
    if "checksums" in stored and actual.pop("weights") != stored["weights"]:
        pairs = zip_longest(_checksums(network.module).items(), stored["checksums"])
        for tensor, expected in pairs:
            if tensor is None or tensor[1] != expected:
                where = "their number" if tensor is None else repr(tensor[0])
                raise ValueError(
                    f"The checkpoint differs in its weights, first in {where}. "
                    + _REMEDIES["weights"]
                )
    check_same(stored, actual)


def check_same(stored: Mapping[str, Any], actual: Mapping[str, object]) -> None:
    """Raise, with a remedy, at the first entry of ``actual`` that differs from the stored one."""
    for key, value in actual.items():
        if stored[key] != value:
            pair: tuple[Any, Any] = stored[key], value
            if key == "links":
                pair = next(pair for pair in zip_longest(*pair) if pair[0] != pair[1])
            detail = ""
            if key not in ("weights", "columns"):
                detail = ": {}, not {}".format(*pair)
            raise ValueError(f"The checkpoint differs in its {key}{detail}. {_REMEDIES[key]}")
