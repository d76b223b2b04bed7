"""The table that ``compare_structures`` returns."""

from typing import TYPE_CHECKING, Any

from .._pickles import Stored

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]

# Each column's key, printed heading and number format.
COLUMNS = {
    "subset": ("subset", ""),
    "structure": ("structure", ""),
    "log_evidence": ("evidence", ".1f"),
    "prior_precision": ("prior", ".3g"),
    "log_likelihood": ("test LL", ".3f"),
    "crps": ("CRPS", "#.3g"),
    "rmse": ("RMSE", "#.3g"),
    "coverage": ("cover", ".1%"),
    "width": ("width", "#.3g"),
    "epistemic_share": ("epistemic", ".1%"),
    "fit_seconds": ("fit s", ".2f"),
    "predict_seconds": ("predict s", ".3f"),
    "n_weights": ("weights", ","),
    "megabytes": ("MB", ".3f"),
}


def _cell(value: object, style: str) -> str:
    return "-" if value is None else format(value, style)


class Comparison(Stored):
    """Scores by posterior. Print it, read ``rows``, or call ``to_dataframe()``.

    Attributes
    ----------
    rows : list of dict
        One for the MAP, and then one per posterior. Their keys are the columns in the notes. A
        value that does not apply is None.
    level : float
        The mass of the intervals behind ``coverage`` and ``width``.

    Notes
    -----
    These are the columns:

    - ``subset``, ``structure``: the posterior. The first row is the network alone, the MAP.
    - ``log_evidence``, ``prior_precision``: the evidence, and the one prior precision that
      maximizes it. The MAP and the calibrated rows have neither.
    - ``log_likelihood``, ``crps``, ``rmse``: the test scores per target value.
    - ``coverage``, ``width``: the share of test labels inside the central intervals at ``level``,
      and those intervals' mean width.
    - ``epistemic_share``: the mean of the epistemic variance over the total variance.
    - ``fit_seconds``, ``predict_seconds``: the time to fit and tune the posterior, and to predict
      the test rows.
    - ``n_weights``, ``megabytes``: the number of covered weights, and the size of the stored
      curvature.
    - ``reason``: why a posterior was skipped, such as its size.

    Choose by the test scores. The evidence is not comparable between subsets, since fixed weights
    pay no prior, and that of ``"lowrank"`` is too high by the eigenvalues that it drops.
    """

    def __init__(self, rows: list[Row], level: float) -> None:
        self.rows = [{key: row.get(key) for key in (*COLUMNS, "reason")} for row in rows]
        self.level = level

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return the rows as a pandas DataFrame; this needs the ``pandas`` extra."""
        import pandas

        return pandas.DataFrame(self.rows)

    def __repr__(self) -> str:
        columns = []
        for key, (heading, style) in COLUMNS.items():
            cells = [heading, *(_cell(row[key], style) for row in self.rows)]
            pad = str.rjust if style else str.ljust
            columns.append([pad(cell, max(map(len, cells))) for cell in cells])
        lines = ["  ".join(cells) for cells in zip(*columns)]
        lines.append(f"Cover and width are those of {self.level * 100:g}% intervals.")
        lines += [
            "Skipped {subset} {structure}: {reason}".format(**r) for r in self.rows if r["reason"]
        ]
        return "\n".join(lines)
