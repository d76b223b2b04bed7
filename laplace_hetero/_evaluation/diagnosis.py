"""``check_calibration``: tests a predictor's coverage on held-out rows, and names a remedy."""

import math
from collections.abc import Hashable, Iterator
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._math.memory import rows_per_chunk
from .._math.predictive import HeteroscedasticPredictive
from .._math.scores import is_exact, probability_integral_transform
from .._network.batches import Loader
from .._pickles import Stored
from .groups import By, groups_of
from .predictors import held_out_predictions, predictor_of, was_calibrated
from .report import Row

if TYPE_CHECKING:
    import pandas

_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
_MAIN_LEVEL = 0.9
# The false-alarm probabilities for a calibrated predictor: that of the test at the main level, and
# that of each other family of tests, which its members share by Bonferroni's correction.
_MAIN_ALARM = 0.02
_OTHER_ALARM = 0.004
# A deviation of the coverage is not flagged if it is below this share of the smaller of the level
# and its complement, or below half a percentage point.
_HARMLESS = 0.2
_LEAST_HARM = 0.005
# With fewer rows, a verdict of no fault says that the tests are weak.
_ENOUGH_ROWS = 50
# The number of predictive draws among which a row's total is ranked.
_DRAWS = 99
_CONFORMALIZE = "`conformalize` on held-out rows like these"
_ADD_ERROR_BARS = "`add_error_bars(model, train_loader, val_loader)` on held-out rows like these"


class CalibrationReport(Stored):
    """The result of ``check_calibration``. Print it, or call ``to_dataframe()``.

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
        The gravest fault and its remedy, in words.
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
            label = f"{row['group']} {row['name']}"
            if row["group"] == "level":
                label = "all rows"
            covered = f"{row['coverage']:.1%} +- {row['standard_error']:.1%}"
            mark = "  <-" * row["flagged"]
            lines.append(f"{label:24}{row['level']:>6.0%}{covered:>16}{row['n']:>9,.0f}{mark}")
        for key, title in ("log_likelihood", "Log-likelihood"), ("crps", "CRPS"):
            lines.append(f"{title} {self.scores[key]:.4g}; constant width {self.baseline[key]:.4g}")
        return "\n".join([*lines, self.verdict])


def _verdict_without_fault(rows: list[Row], n_rows: int) -> str:
    """Return the calibration report's verdict for the case that no coverage test failed.

    It adds a caveat if there were few data rows, or if the intervals for the sum of a row's labels
    cover badly.
    """
    verdict = "No fault found: the coverage is as promised, within its sampling error."
    if n_rows < _ENOUGH_ROWS:
        verdict = f"No fault found, but {n_rows} rows show only gross ones. Check on more rows."
    for row in rows:
        deviation = abs(row["coverage"] - row["level"])
        if row["group"] == "total" and deviation > 0.03 + 3 * row["standard_error"]:
            verdict += (
                f" But a row's values are drawn independently, so its total is covered in "
                f"{row['coverage']:.0%} of the rows. `add_error_bars` draws them together."
            )
    return verdict


def _verdict(rows: list[Row], n_rows: int, was_calibrated: bool) -> str:
    """Return the calibration report's verdict: its gravest coverage fault, and a remedy.

    ``rows`` has the results of the tests. If the predictor ``was_calibrated`` on held-out rows
    already, another remedy is named.
    """
    order = ["group", "target", "side", "level", "noise fifth", "total"]
    flagged = sorted((row for row in rows if row["flagged"]), key=lambda r: order.index(r["group"]))
    if not flagged:
        return _verdict_without_fault(rows, n_rows)

    main = [row for row in flagged if (row["group"], row["level"]) == ("level", _MAIN_LEVEL)]
    groups = [row for row in flagged if row["group"] == "group"]
    sides = [row["coverage"] - row["level"] for row in rows if row["group"] == "side"]
    if sides[0] * sides[1] >= 0:  # Both sides err alike, so blame the width or tails, not skew.
        flagged.sort(key=lambda row: row["group"] == "side")
    row = (groups or main or flagged)[0]
    found = f"{row['level']:.0%} intervals cover {row['coverage']:.1%}"
    if was_calibrated:
        repair = _CONFORMALIZE
        refit = "a new fit with more held-out rows like these"
    else:
        repair = f"{_ADD_ERROR_BARS}, or `conformalize`"
        refit = _ADD_ERROR_BARS

    if groups:
        named = ", ".join(f"group {one['name']} covers {one['coverage']:.0%}" for one in groups)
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


class _LabelStatistics(NamedTuple):
    """Statistics of each held-out label, each ``(N, K)``.

    Each position of a sequence or an image counts as one of the ``N`` rows.

    ``level`` is the probability integral transform (PIT) of the label, ``noise`` the aleatoric
    variance, and ``error`` the residual. ``weight`` is 0 for a label that is missing or predicted
    exactly. ``row_index`` is the index of the data row that the position belongs to.
    """

    level: Tensor
    noise: Tensor
    error: Tensor
    log_likelihood: Tensor
    crps: Tensor
    weight: Tensor
    row_index: Tensor


def _label_statistics(
    prediction: HeteroscedasticPredictive, y: Tensor, weight: Tensor, start: int
) -> _LabelStatistics:
    """Return the PIT value, noise variance, residual and scores of each label in one batch.

    ``start`` is the index of the batch's first row among all the held-out rows.
    """
    indices = torch.arange(start, start + len(y), device=y.device)
    values = _LabelStatistics(
        level=probability_integral_transform(prediction, y),
        noise=prediction.aleatoric_variance,
        error=y - prediction.mean,
        log_likelihood=prediction.log_prob(y),
        crps=prediction.crps(y),
        weight=weight * ~is_exact(prediction, y),
        row_index=indices.view(-1, *[1] * (y.ndim - 1)).expand_as(y),
    )
    return _LabelStatistics._make(
        prediction._layout.inward(v).flatten(0, -2).double().cpu() for v in values
    )


def _total_levels(
    prediction: HeteroscedasticPredictive, y: Tensor, weight: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the PIT value of the sum of each row's labels, in (0, 1), as one column.

    It is the rank of that sum among the sums of draws from the predictive.
    """
    below = torch.zeros(len(y), device=y.device)
    step = rows_per_chunk(y.numel())
    for start in range(0, _DRAWS, step):
        draws = prediction.sample((min(step, _DRAWS - start),), generator, joint=False)
        differences = ((y - draws) * (weight > 0)).flatten(2).sum(2)
        below += (1 + differences.sign()).sum(0) / 2  # A tie counts as a half.
    return ((below + 0.5) / (_DRAWS + 1)).double().cpu().unsqueeze(1)


def _design_effect(scores: Tensor, weight: Tensor, row_index: Tensor) -> float:
    """Return the factor (at least 1) by which dependence within rows raises a mean's variance.

    This is the design effect of cluster sampling, with the data rows ``row_index`` as the clusters.
    """
    deviations = (weight * (scores - (weight * scores).sum() / weight.sum())).flatten()
    by_row = row_index.flatten().long().bincount(deviations)
    by_value = deviations.square().sum()
    if by_value > 0:
        return max(1.0, float(by_row.square().sum() / by_value))
    return 1.0


def _coverage(
    needed: Tensor, weight: Tensor, row_index: Tensor, level: float, false_alarm: float
) -> Row:
    """Return a report row with the coverage at ``level``, flagged if it is significantly off.

    ``needed`` is the smallest level whose interval holds each label. The test is a binomial
    likelihood-ratio test of size ``false_alarm``, on the effective number of independent labels.
    """
    inside = (needed <= level).double()
    total = weight.sum()
    coverage = float((weight * inside).sum() / total)

    # A row's targets and positions may miss together, so the sampling error is taken over rows.
    # Few misses, or none, do not show that dependence, but the residuals' sizes do.
    inflation = max(_design_effect(scores, weight, row_index) for scores in (inside, needed))
    count = float(total**2 / weight.square().sum()) / inflation

    # Unlike a normal approximation of the coverage, the likelihood ratio holds up near 99%.
    shares = torch.tensor([coverage, 1 - coverage], dtype=torch.float64, device="cpu")
    ratio = torch.xlogy(shares, shares / shares.new_tensor([level, 1 - level])).sum()
    unlikely = 2 * count * float(ratio) > NormalDist().inv_cdf(false_alarm / 2) ** 2
    harmful = abs(coverage - level) > max(_LEAST_HARM, _HARMLESS * min(level, 1 - level))
    return {
        "level": level,
        "coverage": coverage,
        "standard_error": math.sqrt(level * (1 - level) / count),
        "n": float(total),
        "flagged": unlikely and harmful,
    }


def _checks(values: _LabelStatistics, groups: list[Hashable]) -> Iterator[Row]:
    """Yield the calibration report's coverage tests, one dictionary for each.

    Coverage is tested at several nominal levels, and then in each quintile of the predicted noise,
    for each target, in each of the user's ``groups``, and for each one-sided bound.
    """
    weight = values.weight
    row_index = values.row_index
    central = (2 * values.level - 1).abs()
    for level in _LEVELS:
        false_alarm = _MAIN_ALARM if level == _MAIN_LEVEL else _OTHER_ALARM / 4
        row = _coverage(central, weight, row_index, level, false_alarm)
        yield {"group": "level", "name": f"{level:.0%}"} | row

    # Each partition of the labels has the names of its parts, and each label's index among them.
    ranks = values.noise.where(weight > 0, math.inf).argsort(dim=0, stable=True).argsort(0)
    fifths = 5 * ranks // (weight > 0).sum(0).clamp(min=1)
    targets = weight.shape[1]
    codes = {name: code for code, name in enumerate(dict.fromkeys(groups))}
    partitions: dict[str, tuple[list[object], Tensor]] = {"noise fifth": ([1, 2, 3, 4, 5], fifths)}
    if targets > 1:
        columns = torch.arange(targets, device="cpu").expand_as(weight)
        partitions["target"] = list(range(targets)), columns
    if groups:
        row_codes = fifths.new_tensor([codes[name] for name in groups])
        partitions["group"] = list(codes), row_codes[row_index.long()]
    for kind, (names, code) in partitions.items():
        false_alarm = _OTHER_ALARM / len(names)
        for index, name in enumerate(names):
            part = (code == index) & (weight > 0)
            if part.any():
                row = _coverage(
                    central[part], weight[part], row_index[part], _MAIN_LEVEL, false_alarm
                )
                yield {"group": kind, "name": str(name)} | row

    for name, needed in ("lower bound", 1 - values.level), ("upper bound", values.level):
        row = _coverage(needed, weight, row_index, 0.95, _OTHER_ALARM / 2)
        yield {"group": "side", "name": name} | row


def _check_totals(levels: Tensor, coupled: bool) -> Row:
    """Return the report's row for the sums of each row's labels, given the sums' PIT values.

    It is flagged only if the predictor draws a row's values jointly (``coupled``), since
    independent draws promise nothing of a sum.
    """
    needed = (2 * levels - 1).abs()
    row_index = torch.arange(len(needed), device="cpu")
    row = _coverage(needed, torch.ones_like(needed), row_index, _MAIN_LEVEL, _OTHER_ALARM)
    return {"group": "total", "name": "of a row"} | row | {"flagged": row["flagged"] and coupled}


def _mean_scores(log_likelihood: Tensor, crps: Tensor, weight: Tensor) -> dict[str, float]:
    """Return the weighted means of the labels' log-likelihoods and CRPS."""
    scores = {"log_likelihood": log_likelihood, "crps": crps}
    return {key: float((weight * s)[weight > 0].sum() / weight.sum()) for key, s in scores.items()}


def _baseline_scores(error: Tensor, weight: Tensor) -> dict[str, float]:
    """Return the mean scores of the best Gaussian with one constant variance for each target."""
    zeros = torch.zeros_like(weight)
    variance = ((weight * error**2).sum(0) / weight.sum(0)).nan_to_num(1.0)
    constant = HeteroscedasticPredictive(zeros, zeros + variance, zeros)
    return _mean_scores(constant.log_prob(error), constant.crps(error), weight)


def check_calibration(predictor: object, loader: Loader, *, by: By = None) -> CalibrationReport:
    """Measure how often a predictor's intervals hold held-out labels, and flag what is off.

    Parameters
    ----------
    predictor
        Whatever ``conformalize`` takes.
    loader : iterable
        Batches of rows that served neither training nor calibration, as for ``conformalize``.
        Weights give weighted averages, and do not shrink the sampling errors.
    by : callable or str, optional
        As for ``conformalize``. The coverage is then also checked in each group.

    Returns
    -------
    CalibrationReport
        The coverages with their standard errors, and a verdict that names the fault and its remedy.

    Notes
    -----
    The coverage is measured at the levels 50%, 80%, 90%, 95% and 99%. At 90% it is also measured in
    each fifth of the predicted noise, for each of several targets, and in each group. Each side is
    checked as a one-sided 95% bound. The log-likelihood and the CRPS stand beside those of the best
    constant width.

    Each row's total is checked too, if the outputs are sequences or images, or the predictor draws
    a row's values jointly. Only in the last case can the total be flagged.

    A coverage is flagged if chance does not explain it, and it is off by more than a fifth of the
    level's distance to 0 or 1, and by more than half a point. That is 2 points at 90%.

    Labels that are predicted exactly and with certainty are left out. A label on a bound counts in
    part, since every interval that reaches the bound holds it. So the reported coverage can be
    below a plain count.

    The standard errors allow for dependence between a row's targets and positions, but take the
    rows to be independent. Grouped rows or copies raise false alarms, so check one row of each
    group.
    """
    predictor = predictor_of(predictor)
    parts = []
    totals = []
    groups = []
    n_rows = 0
    for prediction, y, weight, x in held_out_predictions(predictor, loader):
        parts.append(_label_statistics(prediction, y, weight, n_rows))
        if by is not None:
            groups += groups_of(by, x, len(y))
        coupled = any(part is not None for part in prediction._coupling)
        if coupled or y.ndim > 2:
            generator = torch.Generator(y.device).manual_seed(n_rows)
            has_labels = weight.flatten(1).any(1).cpu()
            totals.append(_total_levels(prediction, y, weight, generator)[has_labels])
        n_rows += len(y)

    values = _LabelStatistics._make(map(torch.cat, zip(*parts)))
    if not values.weight.any():
        raise ValueError("Every label is predicted exactly, so there is no coverage to check.")
    rows = list(_checks(values, groups))
    if totals:
        rows.append(_check_totals(torch.cat(totals), coupled))
    baseline = _baseline_scores(values.error, values.weight)
    scores = _mean_scores(values.log_likelihood, values.crps, values.weight)
    return CalibrationReport(rows, scores, baseline, n_rows, was_calibrated(predictor))
