"""The level of the epistemic variance, before the held-out errors calibrate the noise."""

import warnings

import torch
from torch import Tensor

from .._math.subsample import subsample
from .._warnings import CalibrationWarning
from .anchor import epistemic_share
from .sample import Sample, Source

# The most of the held-out error that is called epistemic before the calibration.
_MOST_SHARE = 0.8


def _average(values: Tensor, weight: Tensor) -> Tensor:
    """Return each target's mean of values ``(N, K)``, which a few large ones do not decide."""
    most = values.where(weight > 0, torch.nan).nanquantile(0.995, 0, interpolation="lower")
    return (weight * values.minimum(most.nan_to_num())).sum(0) / weight.sum(0).clamp(min=1e-300)


def _shares(squares: Tensor, parts: Tensor, weight: Tensor) -> Tensor:
    """Return each part's share of the squared residuals, averaged over the targets."""
    mean_square = _average(squares, weight)
    shares = [(_average(part, weight) / mean_square)[mean_square > 0] for part in parts.unbind(-1)]
    return torch.stack(shares).mean(1).nan_to_num()


def _anchored_share(source: Source, sample: Sample, mean_square: Tensor) -> float | None:
    if not sample.kept:
        return None
    try:
        return epistemic_share(sample.kept, source.choices[0].last_layers, mean_square)
    except RuntimeError as error:
        warnings.warn(
            f"The model has no gradient in all its weights ({error}), so the validation rows "
            'decide the split of the variance. Pass subset_of_weights="last_layer" to accept that.',
            CalibrationWarning,
            stacklevel=4,
        )
        return None


def fit_level(
    source: Source, sample: Sample, residuals: Tensor, parts: Tensor
) -> tuple[Tensor, bool]:
    """Return a factor on each epistemic part ``(N, K, C)``, and whether it may still be fitted.

    The first part is the posteriors', and with several networks the second is their disagreement.
    """
    rows = subsample(sample.held_out.nonzero().squeeze(1), 20_000)
    squares, parts, weight = residuals[rows].square(), parts[rows], sample.errors.weight[rows]
    shares, members = _shares(squares, parts, weight), len(source.networks)
    share = _anchored_share(source, sample, _average(squares, weight))
    factors, is_free = torch.ones_like(shares), True
    if share and shares[0] > 0:
        factors[0], is_free = share / shares[0] / members, False
    if members > 1:
        factors[1] = members / (members - 1)
    return factors / (factors @ shares / _MOST_SHARE).clamp(min=1), is_free


def warn_of_factor(factor: float) -> None:
    """Warn if the validation rows have overruled the posterior."""
    if not 1e-3 < factor < 1e3:
        warnings.warn(
            f"The validation rows call for {factor:.2g} times the posterior's variance, so its "
            "split from the noise may be far off. Standardize the inputs, or try another "
            "`subset_of_weights`, and see `check_calibration`.",
            CalibrationWarning,
            stacklevel=4,
        )
