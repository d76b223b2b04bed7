"""Telling what text stands for: numbers or dates in another spelling, or a known category."""

import pandas as pd

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?/\d{{4}}|\d.*{_MONTH}.*\d|.*{_MONTH}[-/ ]\d+"
_NUMBER = r"[-+\u2212(]?\s*\d[\d.,'\u2019\s]*"
# What text may hold, the pattern of it, and what would parse it. The first that fits is named.
_SPELLINGS = (
    (
        "dates",
        rf"(?:{_DATE})(?:[\sT,].*)?",
        "`pd.to_datetime` with `format=` or `dayfirst=`, and `errors='coerce'` for other text",
    ),
    ("weeks or quarters", r"\d{4}[- ]?[wq]\d\d?|q\d[- /]\d{4}", "`pd.PeriodIndex` or `format=`"),
    ("durations", r"-?\d+ days?,? \+?\d+:\d\d:[\d.]+", "`pd.to_timedelta`"),
    ("times", r"\d+:\d\d(?::[\d.]+)?\s*(?:[ap]m)?", "`pd.to_datetime(..., format='%H:%M')`"),
    (
        "numbers with other separators or signs",
        rf"{_NUMBER}(?:e[-+]?\d+|[-)])?",
        "`decimal=','`, `thousands=` or `na_values=` in `pd.read_csv`",
    ),
    (
        "numbers with a unit",
        rf"{_NUMBER}[^\d\s][^\d]{{0,11}}[23]?|(?:[^\w\s]{{1,2}}|usd|eur|gbp|chf)\s*{_NUMBER}",
        "`pd.to_numeric`, after `.str.replace` has taken the unit away",
    ),
)
# With fewer distinct values than this, categories lose next to nothing against numbers.
MANY_VALUES = 10
_SAMPLE = 2000


def other_spelling(present: pd.Series) -> str | None:
    """Return what most of a column's distinct values look like and what parses them, if any."""
    text = pd.Series(present.astype(str).unique()[:_SAMPLE], dtype=object).str.strip()
    for content, pattern, remedy in _SPELLINGS:
        fits = text[text.str.fullmatch(pattern, case=False).astype(bool)]
        if len(fits) >= MANY_VALUES and 2 * len(fits) > len(text):
            example = max(fits[:MANY_VALUES], key=len)
            return f"seems to hold {content}, such as {example!r}. Parse them with {remedy}."
    return None


def plain(labels: pd.Index) -> pd.Index:
    """Return keys that are equal for labels that differ only in case, spaces or type."""
    text = pd.Series([" ".join(str(label).casefold().split()) for label in labels], dtype=object)
    text = text.str.normalize("NFKC").replace({"true": "1", "false": "0"})
    # As text, since long codes have more digits than a float.
    return pd.Index(text.str.replace(r"^0*(\d+?)(?:\.0*)?$", r"\1", regex=True), dtype=object)
