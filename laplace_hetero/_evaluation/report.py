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


class Comparison(Stored):
    """Scores by posterior. Print it, read ``rows``, or call ``to_dataframe()``.

    Attributes
    ----------
    rows : list of dict
        One per posterior, after one for the MAP. A value that does not apply is None, and
        ``reason`` says why a posterior was skipped.
    level : float
        The mass of the intervals behind ``coverage`` and ``width``.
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
            values = (row[key] for row in self.rows)
            cells = [heading, *("-" if v is None else format(v, style) for v in values)]
            pad = str.rjust if style else str.ljust
            columns.append([pad(cell, max(map(len, cells))) for cell in cells])
        lines = ["  ".join(cells) for cells in zip(*columns)]
        lines.append(f"Cover and width are those of {self.level * 100:g}% intervals.")
        lines += [
            "Skipped {subset} {structure}: {reason}".format(**r) for r in self.rows if r["reason"]
        ]
        return "\n".join(lines)
