"""Whether a predictor's error bars hold on held-out rows, and what to do if not."""

import math
from collections.abc import Hashable, Iterator
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .._math.predictive import HeteroscedasticPredictive
from .._math.scores import is_exact, level_of
from .._network.batches import Loader
from .._pickles import Stored
from .groups import By, groups_of
from .predictors import held_out_predictions, predictor_of, was_calibrated
from .report import Row

if TYPE_CHECKING:
    import pandas

_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
_MAIN_LEVEL = 0.9
# The chance that each kind of check wrongly faults a calibrated predictor: the main level's, then
# that of the other levels together, as of the fifths and of the targets.
_MAIN_ALARM = 0.02
_OTHER_ALARM = 0.004
# A deviation is harmless below this share of the smaller of the level and its complement, and
# below half a point.
_HARMLESS = 0.2
_LEAST_HARM = 0.005
_ENOUGH_ROWS = 50
_DRAWS = 99
_CONFORMALIZE = "`conformalize` on held-out rows like these"
_ADD_ERROR_BARS = "`add_error_bars(model, train_loader, val_loader)` on held-out rows like these"


class CalibrationReport(Stored):
    """What ``check_calibration`` returns. Print it, or call ``to_dataframe()``.

    Attributes
    ----------
    rows : list of dict
        Each has the ``group`` and its ``name``, the interval's ``level``, the ``coverage`` with its
        ``standard_error``, the number ``n`` of values, and whether it is ``flagged``. The
        groups are ``"level"``, ``"noise fifth"``, ``"target"``, ``"side"`` for a one-sided bound,
        ``"total"`` for a row's sum, and ``"group"`` for those of ``by``.
    scores, baseline : dict
        The mean ``log_likelihood`` and ``crps``: the predictor's, and those of the same mean with
        the constant Gaussian width that suits these very rows best.
    calibrated : bool
        Whether no check found a fault.
    verdict : str
        The same in words, with the remedy.
    """

    def __init__(
        self,
        rows: list[Row],
        scores: dict[str, float],
        baseline: dict[str, float],
        n_rows: int,
        was_calibrated: bool = False,
    ) -> None:
        self.rows = rows
        self.scores = scores
        self.baseline = baseline
        self.calibrated = not any(row["flagged"] for row in rows)
        self.verdict = _verdict(rows, n_rows, was_calibrated)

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


def _verdict(rows: list[Row], n_rows: int, was_calibrated: bool) -> str:
    """Name the gravest fault, and a remedy that the predictor has not had yet."""
    order = ["group", "target", "side", "level", "noise fifth", "total"]
    flagged = sorted((row for row in rows if row["flagged"]), key=lambda r: order.index(r["group"]))
    if not flagged:
        verdict = "No fault found: the coverage is as promised, within its sampling error."
        if n_rows < _ENOUGH_ROWS:
            verdict = f"No fault found, but {n_rows} rows show only gross ones. Check on more rows."
        for row in rows:
            if (
                row["group"] == "total"
                and abs(row["coverage"] - row["level"]) > 0.03 + 3 * row["standard_error"]
            ):
                verdict += (
                    f" But a row's values are drawn independently, so its total is covered in "
                    f"{row['coverage']:.0%} of the rows. `add_error_bars` draws them together."
                )
        return verdict
    main = [row for row in flagged if (row["group"], row["level"]) == ("level", _MAIN_LEVEL)]
    groups = [row for row in flagged if row["group"] == "group"]
    sides = [row["coverage"] - row["level"] for row in rows if row["group"] == "side"]
    if sides[0] * sides[1] >= 0:  # That is no skew, but the width or the tails.
        flagged.sort(key=lambda row: row["group"] == "side")
    row = (groups or main or flagged)[0]
    found = f"{row['level']:.0%} intervals cover {row['coverage']:.1%}"
    repair = _CONFORMALIZE if was_calibrated else f"{_ADD_ERROR_BARS}, or `conformalize`"
    refit = "a new fit with more held-out rows like these" if was_calibrated else _ADD_ERROR_BARS
    if groups:
        named = ", ".join(f"group {own['name']} covers {own['coverage']:.0%}" for own in groups)
        return f"At the level of 90%, {named}. `conformalize(..., by=...)` rescales each group."
    if main:
        size = "narrow" if row["coverage"] < row["level"] else "wide"
        return f"The intervals are too {size}: {found}. Repair them with {repair}."
    return {
        "level": f"The tails have the wrong shape: {found}. Repair that with {repair}.",
        "target": f"Target {row['name']} is off: its {found}. `conformalize` rescales each target.",
        "side": (
            f"The errors are skewed or biased: {0.05 - sides[0]:.1%} of the labels are below the "
            f"90% intervals and {0.05 - sides[1]:.1%} above. Repair that with {refit}."
        ),
        "noise fifth": (
            f"The width does not follow the noise: in fifth {row['name']} of the predicted noise, "
            f"{found}. Learn the noise again with {refit}."
        ),
        "total": f"The totals of the rows are off: their {found}. Repair that with {refit}.",
    }[row["group"]]


class _Values(NamedTuple):
    """One row per output position, each ``(N, K)``, and the data row that it belongs to."""

    level: Tensor
    noise: Tensor
    error: Tensor
    log_likelihood: Tensor
    crps: Tensor
    weight: Tensor
    owner: Tensor


def _values(
    prediction: HeteroscedasticPredictive, y: Tensor, weight: Tensor, start: int
) -> _Values:
    values = _Values(
        level=level_of(prediction, y),
        noise=prediction.aleatoric_variance,
        error=y - prediction.mean,
        log_likelihood=prediction.log_prob(y),
        crps=prediction.crps(y),
        weight=weight * ~is_exact(prediction, y),
        owner=torch.arange(start, start + len(y), device=y.device)
        .view(-1, *[1] * (y.ndim - 1))
        .expand_as(y),
    )
    return _Values._make(prediction._layout.inward(v).flatten(0, -2).double().cpu() for v in values)


def _total_levels(
    prediction: HeteroscedasticPredictive, y: Tensor, weight: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the rank of each row's total of labelled values among those of draws, in (0, 1)."""
    below = torch.zeros(len(y), device=y.device)
    step = rows_per_chunk(y.numel())
    for start in range(0, _DRAWS, step):
        draws = prediction.sample((min(step, _DRAWS - start),), generator, joint=False)
        below += (1 + ((y - draws) * (weight > 0)).flatten(2).sum(2).sign()).sum(0) / 2
    return ((below + 0.5) / (_DRAWS + 1)).double().cpu().unsqueeze(1)


def _design_effect(scores: Tensor, weight: Tensor, owner: Tensor) -> float:
    """Return the factor by which dependence within rows raises the variance of a mean score."""
    deviations = (weight * (scores - (weight * scores).sum() / weight.sum())).flatten()
    by_row = owner.flatten().long().bincount(deviations)
    by_value = deviations.square().sum()
    return max(1.0, float(by_row.square().sum() / by_value)) if by_value > 0 else 1.0


def _coverage(
    needed: Tensor, weight: Tensor, owner: Tensor, level: float, false_alarm: float
) -> Row:
    """Return the share of values that ``needed`` at most the level, and whether it is at fault."""
    inside = (needed <= level).double()
    total = weight.sum()
    coverage = float((weight * inside).sum() / total)
    # A row's targets and positions may miss together, so the sampling error is taken over rows.
    # Few misses, or none, do not show that dependence, but the residuals' sizes do.
    inflation = max(_design_effect(scores, weight, owner) for scores in (inside, needed))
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
        "flagged": unlikely
        and abs(coverage - level) > max(_LEAST_HARM, _HARMLESS * min(level, 1 - level)),
    }


def _checks(values: _Values, groups: list[Hashable]) -> Iterator[Row]:
    weight = values.weight
    owner = values.owner
    central = (2 * values.level - 1).abs()
    for level in _LEVELS:
        chance = _MAIN_ALARM if level == _MAIN_LEVEL else _OTHER_ALARM / 4
        yield {"group": "level", "name": f"{level:.0%}"} | _coverage(
            central, weight, owner, level, chance
        )
    ranks = values.noise.where(weight > 0, math.inf).argsort(dim=0, stable=True).argsort(0)
    fifths = 5 * ranks // (weight > 0).sum(0).clamp(min=1)
    targets = weight.shape[1]
    codes = {name: code for code, name in enumerate(dict.fromkeys(groups))}
    kinds: dict[str, tuple[list[object], Tensor]] = {
        "noise fifth": ([1, 2, 3, 4, 5], fifths),
        "target": (
            list(range(targets * (targets > 1))),
            torch.arange(targets, device="cpu").expand_as(weight),
        ),
    }
    if groups:
        kinds["group"] = (
            list(codes),
            fifths.new_tensor([codes[name] for name in groups])[owner.long()],
        )
    for kind, (names, code) in kinds.items():
        for index, name in enumerate(names):
            if (own := (code == index) & (weight > 0)).any():
                row = _coverage(
                    central[own], weight[own], owner[own], _MAIN_LEVEL, _OTHER_ALARM / len(names)
                )
                yield {"group": kind, "name": str(name)} | row
    for name, needed in ("lower bound", 1 - values.level), ("upper bound", values.level):
        yield {"group": "side", "name": name} | _coverage(
            needed, weight, owner, 0.95, _OTHER_ALARM / 2
        )


def check_calibration(predictor: object, loader: Loader, *, by: By = None) -> CalibrationReport:
    """Measure coverage by level, noise, target and side, and of each row's total, and judge it.

    Parameters
    ----------
    predictor
        Whatever ``conformalize`` takes.
    loader : iterable
        Batches of rows that served neither training nor calibration, as for ``conformalize``.
        Weights give weighted averages, and do not shrink the sampling errors.
    by : callable or str, optional
        As for ``conformalize``. The coverage is then also checked in each group.
    """
    predictor = predictor_of(predictor)
    parts = []
    totals = []
    groups = []
    n_rows = 0
    for prediction, y, weight, x in held_out_predictions(predictor, loader):
        parts.append(_values(prediction, y, weight, n_rows))
        groups += [] if by is None else groups_of(by, x, len(y))
        coupled = any(part is not None for part in prediction._coupling)
        if coupled or y.ndim > 2:
            generator = torch.Generator(y.device).manual_seed(n_rows)
            totals.append(
                _total_levels(prediction, y, weight, generator)[weight.flatten(1).any(1).cpu()]
            )
        n_rows += len(y)
    values = _Values._make(map(torch.cat, zip(*parts)))
    if not (weight := values.weight).any():
        raise ValueError("Every label is predicted exactly, so there is no coverage to check.")
    rows = list(_checks(values, groups))
    if totals:
        needed = (2 * torch.cat(totals) - 1).abs()
        each = torch.arange(len(needed), device="cpu")
        row = _coverage(needed, torch.ones_like(needed), each, _MAIN_LEVEL, _OTHER_ALARM)
        # Independent draws promise nothing of a total.
        rows.append(
            {"group": "total", "name": "of a row"} | row | {"flagged": row["flagged"] and coupled}
        )

    def average(log_likelihood: Tensor, crps: Tensor) -> dict[str, float]:
        scores = {"log_likelihood": log_likelihood, "crps": crps}
        return {
            key: float((weight * s)[weight > 0].sum() / weight.sum()) for key, s in scores.items()
        }

    zeros = torch.zeros_like(weight)
    error = values.error
    constant = HeteroscedasticPredictive(
        zeros, zeros + ((weight * error**2).sum(0) / weight.sum(0)).nan_to_num(1.0), zeros
    )
    baseline = average(constant.log_prob(error), constant.crps(error))
    scores = average(values.log_likelihood, values.crps)
    return CalibrationReport(rows, scores, baseline, n_rows, was_calibrated(predictor))
