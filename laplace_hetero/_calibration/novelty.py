"""The out-of-distribution score behind ``ood_p_value``.

A Gaussian is fitted to each layer's features on the training rows. A row's *signals* are its log
Mahalanobis distance in each layer and its predicted log noise. Its score is a soft maximum of the
standardized signals, and its conformal p-value is that score's rank among the validation rows'. A
row's *summary* is its vector of features, or their mean and spread over its pixels or time steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._math.linalg import leading_directions
from .noise_model import NoiseModel
from .sample import Sample

# A layer's Gaussian has a variance for each of so many principal directions, and one for the rest.
_DIRECTIONS = 64
# Every variance is raised by this share of the average, so that no rounding decides a distance.
_SHRINKAGE = 0.01
# The weight of the predicted noise in the score. The layers share the rest equally.
_NOISE_SHARE = 0.4


class Novelty(NamedTuple):
    """A fitted out-of-distribution score. It keeps the validation rows' scores, but no row.

    Attributes
    ----------
    layers : list
        For each layer: its ``columns`` in a row's feature vector, their ``center`` and ``scale``,
        their principal ``directions``, and the ``precisions`` along those and then outside them.
    center, scale : Tensor
        They standardize the signals: the layers' log Mahalanobis distances, and the log noise.
    scores : Tensor
        The validation rows' scores, in ascending order.
    """

    layers: list[dict[str, Tensor]]
    center: Tensor
    scale: Tensor
    scores: Tensor

    def p_values(self, summaries: Tensor, log_noise: Tensor) -> Tensor:
        """Return each row's conformal p-value ``(B,)``, from its features and predicted noise.

        It is the share of the validation rows' out-of-distribution scores that are at least the
        row's. The row's own score counts among them.
        """
        scores = _score((_signals(self.layers, summaries, log_noise) - self.center) * self.scale)
        # A row that repeats a validation row may be a rounding above it.
        lower = torch.searchsorted(self.scores, scores.nan_to_num(torch.inf) - 1e-4)
        as_high = len(self.scores) - lower + 1
        return (as_high.double() / (len(self.scores) + 1)).to(summaries.dtype)


def _signals(layers: list[dict[str, Tensor]], summaries: Tensor, log_noise: Tensor) -> Tensor:
    """Return ``log1p`` of each layer's squared Mahalanobis distance, and then the log noise.

    ``summaries`` has each row's features, and ``layers`` a Gaussian fitted to each layer's. The
    results are the anomaly signals that the out-of-distribution score combines.
    """
    distances = []
    for layer in layers:
        z = (summaries[:, layer["columns"]].double() - layer["center"]) * layer["scale"]
        along = (z @ layer["directions"]).square()
        outside = (z.square().sum(1, True) - along.sum(1, True)).clamp(min=0)
        distances.append(torch.cat([along, outside], 1) @ layer["precisions"])
    return torch.stack([*(distance.log1p() for distance in distances), log_noise.double()], 1)


def _score(z: Tensor) -> Tensor:
    """Return a soft maximum of standardized anomaly signals, so that any high one shows."""
    layers = z.shape[1] - 1
    shares = z.new_tensor([(1 - _NOISE_SHARE) / layers] * layers + [_NOISE_SHARE])
    return (z + shares.log()).logsumexp(1)


def _gaussian(columns: Tensor, summaries: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """Fit a low-rank Gaussian to one layer's ``columns`` of the rows' features ``summaries``.

    The result, an entry of ``Novelty.layers``, serves for Mahalanobis distances.
    """
    values = summaries[:, columns].double()
    std, center = torch.std_mean(values, 0, correction=0)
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
    """Fit a Gaussian to each layer's features in ``train``, and score the rows of ``valid``.

    Both have one vector for each row. ``columns`` lists each layer's columns, and ``log_noise``
    maps such vectors to their log noise variance.
    """
    generator = torch.Generator().manual_seed(0)
    layers = [_gaussian(of_layer, train, generator) for of_layer in columns]
    signals = _signals(layers, valid, log_noise(valid))
    std, center = torch.std_mean(signals, 0)
    # Noise that is nearly constant says little, however its small changes rank the rows.
    scale = 1 / std.clamp(min=0.1)
    return Novelty(layers, center, scale, _score((signals - center) * scale).sort().values)


def fit_novelty(sample: Sample, noise: NoiseModel) -> Novelty:
    """Fit the out-of-distribution score, on the training rows or else half the validation rows."""
    readout = sample.network.readout
    first = sample.summaries[0]
    if len(sample.summaries) > 1:
        train, valid = sample.summaries
    else:
        train = first[0::2]
        valid = first[1::2]

    halves = 2 if readout.axes else 1  # A mean and a spread.
    index = torch.arange(first.shape[1], device=first.device).view(halves, -1)
    parts = index.split(readout.widths(sample.network.layout), 1)
    # The outputs count only if no layer could be read.
    layers = [part.flatten() for part in parts[: max(1, len(readout.taps))]]
    return novelty_of(train, valid, layers, noise.average_log_variance)
