"""How unlike the known rows an input is, judged by the readout that its prediction uses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.linalg import leading_directions
from .noise_model import NoiseModel
from .sample import Sample

# Each layer's Gaussian has this many directions of its own, and one variance for the others.
_DIRECTIONS = 64
# Every variance is raised by this share of the average, so that no rounding decides a distance.
_SHRINKAGE = 0.01
# The share of the score that the predicted noise has beside the layers.
_NOISE_SHARE = 0.4


class Novelty(NamedTuple):
    """Scores rows by their summaries, and keeps the validation rows' scores, but no row.

    Attributes
    ----------
    layers : list
        For each layer: its ``columns`` of a summary, their ``center`` and ``scale``, orthonormal
        ``directions``, and the ``precisions`` along those and then outside them.
    center, scale : Tensor
        They standardize the signals: the layers' log Mahalanobis distances, and the log noise.
    scores : Tensor
        Those of the validation rows, rising.
    """

    layers: list[dict[str, Tensor]]
    center: Tensor
    scale: Tensor
    scores: Tensor

    def p_values(self, summaries: Tensor, log_noise: Tensor) -> Tensor:
        """Return the share of the validation rows, and the row itself, that score as high."""
        scores = _score((_signals(self.layers, summaries, log_noise) - self.center) * self.scale)
        # A row that repeats a validation row may be a rounding above it.
        lower = torch.searchsorted(self.scores, scores.nan_to_num(torch.inf) - 1e-4)
        return ((len(self.scores) - lower + 1).double() / (len(self.scores) + 1)).to(
            summaries.dtype
        )


def _signals(layers: list[dict[str, Tensor]], summaries: Tensor, log_noise: Tensor) -> Tensor:
    distances = []
    for layer in layers:
        z = (summaries[:, layer["columns"]].double() - layer["center"]) * layer["scale"]
        along = (z @ layer["directions"]).square()
        outside = (z.square().sum(1, True) - along.sum(1, True)).clamp(min=0)
        distances.append(torch.cat([along, outside], 1) @ layer["precisions"])
    return torch.stack([*(own.log1p() for own in distances), log_noise.double()], 1)


def _score(z: Tensor) -> Tensor:
    """Return a soft maximum of the signals, so that an ordinary one hides no unusual one."""
    layers = z.shape[1] - 1
    shares = z.new_tensor([(1 - _NOISE_SHARE) / layers] * layers + [_NOISE_SHARE])
    return (z + shares.log()).logsumexp(1)


def _gaussian(columns: Tensor, summaries: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    std, center = torch.std_mean(values := summaries[:, columns].double(), 0, correction=0)
    # A unit that hardly varies, as behind a ReLU, is measured against those that do.
    scale = 1 / (std + 0.1 * std.median() + 1e-3 * std.mean() + 1e-5 * center.abs() + 1e-30)
    z = (values - center) * scale
    directions = leading_directions(z, min(_DIRECTIONS, max(1, len(z) // 4)), generator)
    variances, vectors = torch.linalg.eigh((z @ directions).T @ (z @ directions) / len(z))
    total = z.square().sum(1).mean()
    rest = max(1, len(columns) - len(variances))
    variances = torch.cat([variances, ((total - variances.sum()) / rest)[None]]).clamp(min=0)
    precisions = 1 / (variances + _SHRINKAGE * (total / len(columns)).clamp(min=0.1))
    parts = {"center": center, "scale": scale, "directions": directions @ vectors}
    return parts | {"columns": columns, "precisions": precisions}


def novelty_of(
    train: Tensor, valid: Tensor, columns: list[Tensor], log_noise: Callable[[Tensor], Tensor]
) -> Novelty:
    """Fit each layer's ``columns`` on the training rows' summaries, and score the others."""
    generator = torch.Generator().manual_seed(0)
    layers = [_gaussian(own, train, generator) for own in columns]
    signals = _signals(layers, valid, log_noise(valid))
    std, center = torch.std_mean(signals, 0)
    # Noise that is nearly constant says little, however its small changes rank the rows.
    scale = 1 / std.clamp(min=0.1)
    return Novelty(layers, center, scale, _score((signals - center) * scale).sort().values)


def fit_novelty(sample: Sample, noise: NoiseModel) -> Novelty:
    """Return the score of unusual inputs. Without training rows, half the others stand in."""
    readout = sample.network.readout
    first = sample.summaries[0]
    train, valid = sample.summaries if len(sample.summaries) > 1 else (first[0::2], first[1::2])
    halves = 2 if readout.axes else 1  # A mean and a spread.
    index = torch.arange(first.shape[1], device=first.device).view(halves, -1)
    parts = index.split(readout.widths(sample.network.layout), 1)
    # The outputs count only if no layer could be read.
    layers = [part.flatten() for part in parts[: max(1, len(readout.taps))]]
    return novelty_of(train, valid, layers, noise.average_log_variance)
