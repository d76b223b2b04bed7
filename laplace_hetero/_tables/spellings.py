"""Parsers for numbers, dates and durations as people type them.

Each rewrites the text for a parser of pandas, and returns NaN or NaT for what does not fit.
"""

import numpy as np
import pandas as pd

CURRENCY = r"[$€£¥₹]|usd|eur|gbp|chf"
# A number with an optional sign, currency and unit. Parentheses mean that it is negative.
_AMOUNT = (
    rf"(?P<sign>[-+(]?)\s*(?P<prefix>{CURRENCY})?\s*(?P<inner>[-(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:e[-+]?\d+)?)"
    r"(?P<suffix> ?[^\d().,:+-][^\d()]{0,11}?[23]?)??\s*(?P<end>[-)]?)"
)
_CLOCK = r"\d+:\d\d(?::\d\d(?:\.\d+)?)?(?:\s*[ap]m)?"
# A duration such as "6h 22m". Single capital letters, as in 3M, are more often codes or months.
_WITH_UNITS = r"(?:\d+(?:\.\d+)? ?(?:(?i:days?|hours?|hr|minutes?|min|seconds?|sec)|[hms]) ?)+"
# What is removed from a date: a leading weekday, and the suffix of an ordinal such as "17th".
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b"
DATE_FORMATS = (
    *("ISO8601", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y %m %d", "%m %Y"),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%b %Y", "%G w%V %u"),
    *("%b %y", "%y %b", "%b %d", "%d %b"),
)


def _tidy(values: pd.Series) -> pd.Series:
    """Return the values as stripped lower-case text, with ASCII minus signs and apostrophes."""
    text = pd.Series(values.to_numpy(object).astype(str), dtype=object).str.normalize("NFKC")
    return text.str.translate({0x2212: "-", 0x2019: "'"}).str.strip().str.lower()


def parse_numbers(values: pd.Series, decimal: str) -> tuple[pd.Series, pd.Series]:
    """Parse text such as "$1,200.50" or "(12,5 kg)" into numbers and units.

    ``decimal`` is the decimal mark, "." or ",".
    """
    text = _tidy(values).replace({"true": "1", "false": "0"})
    parts = text.str.extract(f"^{_AMOUNT}$").fillna("").astype(object)
    thousands = "[' ,]" if decimal == "." else "[' .]"
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    fits = parts.digits.str.fullmatch(rf"{whole}(?:[{decimal}]\d*)?(?:e[-+]?\d+)?").astype(bool)
    digits = parts.digits.str.replace(thousands, "", regex=True).str.replace(",", ".")
    numbers = pd.to_numeric(digits.where(fits), errors="coerce").astype(float)
    units = parts.suffix.str.strip().str.replace(r"(?<=[a-z]{2})s$", "", regex=True)  # No plural.
    is_negative = (parts.sign + parts.inner + parts.end).str.contains("[-(]").astype(bool)
    return numbers.mask(is_negative, -numbers), parts.prefix + units


def parse_durations(values: pd.Series) -> pd.Series:
    """Parse times of day such as "8:30 pm", and durations such as "6h 22m" or "2 days 03:00:00"."""
    text = _tidy(values)
    is_spelled = values.astype(str).str.strip().str.fullmatch(_WITH_UNITS, na=False)
    spelled = text.where(is_spelled.to_numpy(bool))
    text = text.where(
        text.str.fullmatch(rf"(?:-?\d+ days?,? \+?)?{_CLOCK}|-?\d+ days").astype(bool)
    )
    is_pm = text.str.endswith("pm", na=False).to_numpy(bool)
    text = text.str.replace(r"^12(?=:.*m$)", "0", regex=True).str.rstrip(" apm")
    text = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    text = text.where(spelled.isna(), spelled)
    return pd.to_timedelta(text, errors="coerce") + pd.to_timedelta(12 * is_pm, "h")


def parse_dates(values: pd.Series, form: str) -> pd.Series:
    """Parse dates as times in UTC. ``form`` is one of the ``DATE_FORMATS``, with any separators."""
    if form == "ISO8601":
        if values.dtype.kind in "iuf":  # Such as 20240317. A gap turns integers into floats.
            values = values.astype(str).str.removesuffix(".0")
        if pd.api.types.infer_dtype(values) == "string":
            values = values.str.strip()
        return pd.to_datetime(values, errors="coerce", format=form, utc=True).reset_index(drop=True)

    parts = _tidy(values).str.extract(rf"^(.*?)(?:[\s,t]+({_CLOCK}))?$").astype(object)
    day = parts[0].str.replace(_WEEKDAY, "", regex=True)
    day = day.str.replace(r"^(?:\d\.\d+|\d+\.\d)\.\d\d$", "", regex=True)  # A version, as 1.2.10.
    day = day.str.replace(r"([a-z]{3})[a-z]+", r"\1", regex=True)  # Abbreviate the month.
    # A week stands for its Monday, and a quarter for its first month.
    day = day.str.replace(r"^(\d{4})\W?(w\d\d?)$", r"\1 \2 1", regex=True)
    day = day.str.replace(r"^(\d{4})\W?(q\d)$", r"\2 \1", regex=True)
    day = day.str.replace(r"^q([1-4])\b", lambda match: str(3 * int(match[1]) - 2), regex=True)
    day = day.str.replace(r"[-/.,\s]+", " ", regex=True).str.strip()
    clock = parse_durations(parts[1].fillna("0:00"))
    return pd.to_datetime(day, errors="coerce", format=form, utc=True) + clock


def has_digits(text: pd.Series) -> np.ndarray:
    """Return a mask of the texts that hold a digit, and so are no missing-value marks like "?".

    A spreadsheet's "#DIV/0!" counts as having none.
    """
    return _tidy(text).str.match(r"(?!#div).*\d").to_numpy(bool)


def spelling_keys(labels: pd.Index) -> pd.Index:
    """Return keys that are equal for labels that differ only in case, spaces or type."""
    text = pd.Series([" ".join(str(label).casefold().split()) for label in labels], dtype=object)
    text = text.str.normalize("NFKC").replace({"true": "1", "false": "0"})
    # As text, since long codes have more digits than a float.
    return pd.Index(text.str.replace(r"^0*(\d+?)(?:\.0*)?$", r"\1", regex=True), dtype=object)
