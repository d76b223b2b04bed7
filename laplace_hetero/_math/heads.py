"""Layers that turn features, or a mean and a spread, into natural parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .natural import unwrap_logits


class Link(NamedTuple):
    """The map from a head's raw output ``f2`` to the noise precision, ``link(f2) + floor``."""

    name: str
    floor: float

    def precision(self, f2: Tensor) -> Tensor:
        """Return the noise precision for the head's raw output ``f2``."""
        value = f2.exp() if self.name == "exp" else nn.functional.softplus(f2)
        return value + self.floor if self.floor else value

    def slope(self, f2: Tensor) -> Tensor:
        """Return the derivative of the noise precision in the head's raw output ``f2``."""
        return f2.exp() if self.name == "exp" else f2.sigmoid()

    def natural(self, f: Tensor) -> Tensor:
        """Return a Gaussian's natural parameters ``(f1, -precision(f2) / 2)``, ``(..., 2K)``.

        ``f`` is the head's raw output: the ``K`` values ``f1``, then the ``K`` values ``f2``.
        """
        f1, f2 = f.chunk(2, -1)
        return torch.cat([f1, -0.5 * self.precision(f2)], -1)


class NaturalHeteroscedasticHead(nn.Module):
    """Map features to ``eta1 = f1`` and ``eta2 = -(link(f2) + min_precision) / 2``.

    These are a Gaussian's natural parameters, ``mean / var`` and ``-1 / (2 var)``. ``(f1, f2)`` is
    the output of the layer ``.linear``, whose rows are all of ``f1``, then all of ``f2``.

    Parameters
    ----------
    in_features : int
        Width of the features.
    out_features : int
        Number of targets ``K``. The output has width ``2K``.
    link_fn : {"exp", "softplus"}
        The function that makes the precision positive.
    min_precision : float
        A floor on the precision, so that the noise variance stays below its inverse.
    bias : bool
        Whether the layer has a bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        link_fn: str = "exp",
        *,
        min_precision: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if link_fn not in ("exp", "softplus"):
            raise ValueError(f'`link_fn` must be "exp" or "softplus", not {link_fn!r}.')
        if not 0 <= min_precision < math.inf:
            raise ValueError(f"`min_precision` must be finite and >= 0, not {min_precision}.")
        if out_features < 1:
            raise ValueError(f"`out_features` must be at least 1, not {out_features}.")
        self.in_features = in_features
        self.out_features = out_features
        self.link_fn = link_fn
        self.min_precision = float(min_precision)
        self.linear = nn.Linear(in_features, 2 * out_features, bias=bias)

    @property
    def link(self) -> Link:
        """The map from the second half of the linear layer's output to the noise precision."""
        return Link(self.link_fn, self.min_precision)

    def forward(self, features: Tensor) -> Tensor:
        return self.link.natural(self.linear(features))

    def extra_repr(self) -> str:
        return f"link_fn={self.link_fn!r}, min_precision={self.min_precision}"


_TO_PRECISION: dict[str, Callable[[Tensor], Tensor]] = {
    "variance": lambda variance: 1 / variance,
    "log_variance": lambda log_variance: torch.exp(-log_variance),
    # The sign is kept, so that a negative std is refused downstream as a negative variance is.
    "std": lambda std: 1 / (std * std.abs()),
}


def mean_and_precision_of(output: object, spread: str) -> tuple[Tensor, Tensor]:
    """Return the mean and the precision, each ``(..., K)``, of a model's mean and spread.

    ``output`` holds the two as a pair or joined on the last axis, possibly under ``"logits"``.
    ``spread`` says what the second is: ``"variance"``, ``"log_variance"`` or ``"std"``.
    """
    output = unwrap_logits(output)
    parts = output.chunk(2, -1) if isinstance(output, Tensor) else output
    if not isinstance(parts, Sequence) or len(parts) != 2 or parts[0].shape != parts[1].shape:
        shapes = None
        if isinstance(parts, Sequence):
            shapes = [tuple(part.shape) for part in parts]
        raise ValueError(
            "A mean and a spread must have one shape, and come as a pair, joined on the last axis, "
            f'or joined under "logits". The model gave a {type(output).__name__} with parts of '
            f"shapes {shapes}."
        )
    mean = parts[0]
    precision = _TO_PRECISION[spread](parts[1])
    if mean.ndim == 1 and not isinstance(output, Tensor):
        mean = mean.unsqueeze(-1)
        precision = precision.unsqueeze(-1)
    return mean, precision


class ToNatural(nn.Module):
    """Map a mean and a spread to ``eta = (mean / var, -1 / (2 var))``; has no parameters.

    The input is a pair ``(mean, spread)``, each ``(..., K)`` or ``(B,)``, or the two joined on
    the last axis. Of a mapping, such as a Hugging Face model returns, it takes ``"logits"``.

    Parameters
    ----------
    spread : {"variance", "log_variance", "std"}
        How the input's second part expresses the spread.
    """

    def __init__(self, spread: str) -> None:
        super().__init__()
        if spread not in _TO_PRECISION:
            raise ValueError(f"`spread` must be one of {list(_TO_PRECISION)}, not {spread!r}.")
        self.spread = spread

    def forward(self, output: Tensor | Sequence[Tensor] | Mapping[str, Tensor]) -> Tensor:
        mean, precision = mean_and_precision_of(output, self.spread)
        return torch.cat([mean * precision, -0.5 * precision], -1)

    def extra_repr(self) -> str:
        return repr(self.spread)
