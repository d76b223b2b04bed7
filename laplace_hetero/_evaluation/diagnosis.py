"""Whether a predictor's error bars hold on held-out rows, and what to do if not."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._math.predictive import HeteroscedasticPredictive, smallest_level
from .._network.batches import Loader
from .predictors import HeldOut, held_out_predictions, predictor_of
from .report import Row

if TYPE_CHECKING:
    import pandas

_LEVELS, _MAIN_LEVEL = (0.5, 0.8, 0.9, 0.95, 0.99), 0.9
# The chance that each kind of check wrongly faults a calibrated predictor: the main level's, then
# that of the other levels together, as of the fifths and of the targets.
_MAIN_ALARM, _OTHER_ALARM = 0.02, 0.004
# A deviation below this share of the smaller of the level and its complement is harmless.
_HARMLESS = 0.2
_ENOUGH_ROWS = 50
_REPAIR = (
    "`add_error_bars(model, train_loader, val_loader)` on held-out rows like these (for the "
    "estimator, with a new `fit` on more such rows)"
)


class CalibrationReport:
    """What ``check_calibration`` returns. Print it, or call ``to_dataframe()``.

    Attributes
    ----------
    rows : list of dict
        Each has the ``group`` and its ``name``, the interval's ``level``, the ``coverage`` with its
        ``standard_error``, the number ``n`` of values, and whether it is ``flagged``.
    scores, baseline : dict
        The mean ``log_likelihood`` and ``crps``: the predictor's, and those of the same mean with
        the constant Gaussian width that suits these very rows best.
    calibrated : bool
        Whether no check found a fault.
    verdict : str
        The same in words, with the remedy.
    """

    def __init__(
        self, rows: list[Row], scores: dict[str, float], baseline: dict[str, float], n_rows: int
    ) -> None:
        self.rows, self.scores, self.baseline = rows, scores, baseline
        self.calibrated = not any(row["flagged"] for row in rows)
        self.verdict = _verdict(rows, n_rows)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return the rows as a pandas DataFrame; this needs the ``pandas`` extra."""
        import pandas

        return pandas.DataFrame(self.rows)

    def __repr__(self) -> str:
        lines = [f"{'':24}{'level':>6}{'covered':>16}{'values':>9}"]
        for row in self.rows:
            label = "all rows" if row["group"] == "level" else f"{row['group']} {row['name']}"
            covered = f"{row['coverage']:.1%} +- {row['standard_error']:.1%}"
            mark = "  <-" * row["flagged"]
            lines.append(f"{label:24}{row['level']:>6.0%}{covered:>16}{row['n']:>9,.0f}{mark}")
        for key, title in ("log_likelihood", "Log-likelihood"), ("crps", "CRPS"):
            lines.append(f"{title} {self.scores[key]:.4g}; constant width {self.baseline[key]:.4g}")
        return "\n".join([*lines, self.verdict])


def _verdict(rows: list[Row], n_rows: int) -> str:
    flagged = [row for row in rows if row["flagged"]]
    if not flagged:
        if n_rows < _ENOUGH_ROWS:
            return f"No fault found, but {n_rows} rows show only gross ones. Check on more rows."
        return "No fault found: the coverage is as promised, within its sampling error."
    main = [row for row in flagged if (row["group"], row["level"]) == ("level", _MAIN_LEVEL)]
    row = (main or flagged)[0]
    found = f"{row['level']:.0%} intervals cover {row['coverage']:.0%}"
    if main:
        size = "narrow" if row["coverage"] < row["level"] else "wide"
        return (
            f"The intervals are too {size}: {found}. Repair them with {_REPAIR}, or `conformalize`."
        )
    if row["group"] == "level":
        return (
            f"The tails have the wrong shape: {found}. Fit them with {_REPAIR}, or use "
            "`conformalize` at the level you need."
        )
    if row["group"] == "target":
        return f"Target {row['name']} is off: its {found}. `conformalize` rescales each target."
    return (
        f"The width does not follow the noise: in fifth {row['name']} of the predicted noise, "
        f"{found}. Learn the noise again with {_REPAIR}."
    )


class _Values(NamedTuple):
    """One row per output position, each ``(N, K)``, and the data row that it belongs to."""

    smallest_level: Tensor
    noise: Tensor
    error: Tensor
    log_likelihood: Tensor
    crps: Tensor
    weight: Tensor
    owner: Tensor


def _collect(batches: Iterable[HeldOut]) -> _Values:
    parts, start = [], 0
    for prediction, y, weight in batches:
        owner = torch.arange(start, start := start + len(y), device=y.device)
        values = (
            smallest_level(prediction, y),
            prediction.aleatoric_variance,
            y - prediction.mean,
            prediction.log_prob(y),
            prediction.crps(y),
            weight,
            owner.view(-1, *[1] * (y.ndim - 1)).expand_as(y),
        )
        parts.append([prediction._layout.inward(v).flatten(0, -2).double().cpu() for v in values])
    return _Values(*map(torch.cat, zip(*parts)))


def _design_effect(scores: Tensor, weight: Tensor, owner: Tensor) -> float:
    """Return the factor by which dependence within rows raises the variance of a mean score."""
    deviations = (weight * (scores - (weight * scores).sum() / weight.sum())).flatten()
    by_row, by_value = owner.flatten().long().bincount(deviations), deviations.square().sum()
    return max(1.0, float(by_row.square().sum() / by_value)) if by_value > 0 else 1.0


def _coverage(values: _Values, weight: Tensor, level: float, false_alarm: float) -> Row:
    """Return the coverage of the values that ``weight`` counts, and whether it is at fault."""
    inside, total = (values.smallest_level <= level).double(), weight.sum()
    coverage = float((weight * inside).sum() / total)
    # A row's targets and positions may miss together, so the sampling error is taken over rows.
    # Few misses, or none, do not show that dependence, but the residuals' sizes do.
    inflation = max(
        _design_effect(s, weight, values.owner) for s in (inside, values.smallest_level)
    )
    count = float(total**2 / weight.square().sum()) / inflation
    # The root of the binomial likelihood ratio, which holds up near a level of 99%.
    shares = torch.tensor([coverage, 1 - coverage], dtype=torch.float64, device="cpu")
    ratio = torch.xlogy(shares, shares / shares.new_tensor([level, 1 - level])).sum()
    unlikely = 2 * count * float(ratio) > NormalDist().inv_cdf(false_alarm / 2) ** 2
    return {
        "level": level,
        "coverage": coverage,
        "standard_error": math.sqrt(level * (1 - level) / count),
        "n": float(total),
        "flagged": unlikely and abs(coverage - level) > _HARMLESS * min(level, 1 - level),
    }


def check_calibration(predictor: object, loader: Loader) -> CalibrationReport:
    """Measure coverage by level, by fifth of the predicted noise and by target, and judge it.

    Parameters
    ----------
    predictor
        Whatever ``conformalize`` takes.
    loader : iterable
        Batches of rows that served neither training nor calibration, as for ``conformalize``.
        Weights give weighted averages, and do not shrink the sampling errors.
    """
    values = _collect(held_out_predictions(predictor_of(predictor), loader))
    weight, targets = values.weight, values.weight.shape[1]
    checks = [
        (
            "level",
            f"{level:.0%}",
            weight,
            level,
            _MAIN_ALARM if level == _MAIN_LEVEL else _OTHER_ALARM / 4,
        )
        for level in _LEVELS
    ]
    ranks = values.noise.where(weight > 0, math.inf).argsort(dim=0, stable=True).argsort(0)
    fifths = 5 * ranks // (weight > 0).sum(0).clamp(min=1)
    for fifth in range(5):
        chance = _OTHER_ALARM / 5
        checks.append(
            ("noise fifth", str(fifth + 1), weight * (fifths == fifth), _MAIN_LEVEL, chance)
        )
    for target, own in enumerate(torch.eye(targets, device="cpu") if targets > 1 else ()):
        chance = _OTHER_ALARM / targets
        checks.append(("target", str(target), weight * own, _MAIN_LEVEL, chance))
    rows = [
        {"group": group, "name": name} | _coverage(values, counted, level, chance)
        for group, name, counted, level, chance in checks
        if counted.any()
    ]

    def average(log_likelihood: Tensor, crps: Tensor) -> dict[str, float]:
        scores = {"log_likelihood": log_likelihood, "crps": crps}
        return {
            key: float((weight * s)[weight > 0].sum() / weight.sum()) for key, s in scores.items()
        }

    zeros, error = torch.zeros_like(weight), values.error
    constant = HeteroscedasticPredictive(
        zeros, zeros + (weight * error**2).sum(0) / weight.sum(0), zeros
    )
    baseline = average(constant.log_prob(error), constant.crps(error))
    n_rows = int(values.owner.max()) + 1
    return CalibrationReport(rows, average(values.log_likelihood, values.crps), baseline, n_rows)
