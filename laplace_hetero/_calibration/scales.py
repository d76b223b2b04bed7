"""The split of the held-out error into noise and epistemic variance, and the predictive's law."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._warnings import CalibrationWarning
from .anchor import Anchor
from .law import Calibration, Shape, fit_law

# Nearer to 2 degrees of freedom, the variance says nothing about the intervals.
_LEAST_DF, _MOST_FACTOR, _MOST_POSITIONS = 2.5, 1000.0, 20_000
# The most of the held-out error that is called epistemic before the calibration.
_MOST_SHARE = 0.8


class HeldOut(NamedTuple):
    """Residuals and their weights ``(N, K)``, and parts ``(N, K, M)`` of the epistemic variance.

    The first part is the posteriors'. ``side`` marks the labels on an end of the support.
    """

    residuals: Tensor
    weight: Tensor
    parts: Tensor
    side: Tensor | None

    def average(self, values: Tensor) -> Tensor:
        """Return each target's mean of values ``(N, K)``, which a few large ones do not decide."""
        some = values.where(self.weight > 0, torch.nan)[:: 1 + len(values) // _MOST_POSITIONS]
        most = some.nanquantile(0.995, 0, interpolation="lower").nan_to_num()
        return (self.weight * values.minimum(most)).sum(0) / self.weight.sum(0).clamp(min=1e-300)

    def shares(self) -> Tensor:
        """Return each part's share of the squared residuals, averaged over the targets."""
        mean_square = self.average(self.residuals.square())
        shares = [
            (self.average(part) / mean_square)[mean_square > 0] for part in self.parts.unbind(-1)
        ]
        return torch.stack(shares).mean(1).nan_to_num()


def first_factors(
    held: HeldOut, anchor: Anchor | None, members: int, log_variance: Tensor
) -> tuple[Tensor, bool]:
    """Return a factor on each epistemic part, and whether they are anchored."""
    mean_square = held.average(held.residuals.square())
    shares, factors = held.shares(), mean_square.new_ones(held.parts.shape[-1])
    try:
        share = None if anchor is None else anchor.share(mean_square)
    except RuntimeError as error:
        warnings.warn(
            f"The model has no gradient in all its weights ({error}), so the validation rows "
            'decide the split of the variance. Pass subset_of_weights="last_layer" to accept that.',
            CalibrationWarning,
            stacklevel=4,
        )
        share = None
    if anchored := bool(share and shares[0] > 0):
        factors[0] = (share or 0) / shares[0] / members
    if members > 1:
        factors[1] = members / (members - 1)
    # The held-out errors refute more than they have, overall or where a rough noise is lowest.
    some = log_variance.where(held.weight > 0, torch.nan)[
        :: 1 + len(log_variance) // _MOST_POSITIONS
    ]
    quiet = held._replace(weight=held.weight * (log_variance <= some.nanquantile(0.25, 0)))
    excess = torch.stack([factors @ shares, factors @ quiet.shares()]).max() / _MOST_SHARE
    return factors / excess.clamp(min=1), anchored


def calibrated(held: HeldOut, level: Tensor, s: Tensor, anchored: bool) -> Calibration:
    """Return the law of the residuals, given the noise's log-variance ``level + s``."""
    some = slice(None, None, 1 + len(s) // _MOST_POSITIONS)
    shape = Shape(
        lean=torch.zeros_like(s[some]),
        side=None if held.side is None else held.side[some],
        least_df=_LEAST_DF,
        keeps_mean=True,
        keeps_factors=anchored,
    )
    return fit_law(held.residuals[some], held.weight[some], level, s[some], held.parts[some], shape)


def warn_of_factor(factor: float) -> None:
    """Warn if the validation rows have overruled the posterior."""
    if not 1 / _MOST_FACTOR < factor < _MOST_FACTOR:
        warnings.warn(
            f"The validation rows call for {factor:.2g} times the posterior's variance, so its "
            "split from the noise may be far off. Standardize the inputs, or try another "
            "`subset_of_weights`, and see `check_calibration`.",
            CalibrationWarning,
            stacklevel=4,
        )
