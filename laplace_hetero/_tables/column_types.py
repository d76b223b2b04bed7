"""What a training column holds. Text with one reading is read so, and text with two is refused."""

import re
import warnings
from datetime import timezone, tzinfo
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from .._warnings import DataWarning
from .spellings import CURRENCY, DATE_FORMATS, amounts, dates, durations, has_figures, plain

# Text is a number, or an identifier, if this share of its values is numeric, or distinct.
_MOST = 0.9
ROWS_TO_JUDGE = 20
# Text with fewer distinct values than this loses next to nothing as categories.
_MANY_VALUES = 10
# At most this many different words can mark gaps in any number of rows.
_MOST_MARKS = 3
MISSING = "(missing)"
_REMEDIES = {
    "number": "Set `decimal=` and `thousands=` in `pd.read_csv`",
    "date": "Parse it by `pd.to_datetime` with `format=` or `dayfirst=`",
    "duration": "Parse it by `pd.to_timedelta`",
}


class Column(NamedTuple):
    """A column's ``content``.

    Attributes
    ----------
    levels : pandas.Index, optional
        Its categories. It is also set, and unused, for other content that came as text.
    zone : tzinfo, optional
        That of its dates.
    form, unit : str, optional
        The decimal mark and the unit of numbers as text, or the format of dates.
    """

    content: Literal["number", "duration", "date", "category", "ignored"]
    levels: pd.Index | None = None
    zone: tzinfo | None = None
    form: str | None = None
    unit: str | None = None

    @property
    def width(self) -> int:
        return 5 if self.content == "date" else 1


def warn(name: object, message: str) -> None:
    warnings.warn(f"Column {name!r} {message}", DataWarning, stacklevel=2)


def _refusal(name: object, problem: str, remedy: str) -> ValueError:
    return ValueError(
        f'Column {name!r} {problem}. {remedy}, or use `astype("category")` if they are labels.'
    )


def zone_of(values: pd.Series) -> tzinfo | None:
    """Return the first date's zone, not as an object of pytz, which newer pandas comes without."""
    first = values.dropna().iloc[0]
    if isinstance(first, pd.Period | int | float | np.number):
        return None
    zone = (first := pd.Timestamp(first)).tzinfo
    if not type(zone).__module__.startswith("pytz"):
        return zone
    return ZoneInfo(key) if (key := getattr(zone, "zone", None)) else timezone(first.utcoffset())


def labels_of(values: pd.Series) -> np.ndarray:
    """Return the categories, among which every kind of gap is one more."""
    return np.where(values.isna(), MISSING, values.to_numpy(object))


def readings_of(text: pd.Series, content: str) -> dict[str | None, pd.Series]:
    """Return the values of some text in each form of a content, with gaps where it has none."""
    if content == "number":
        return {mark: amounts(text, mark)[0] for mark in ".,"}
    if content == "date":
        return {form: dates(text, form) for form in DATE_FORMATS}
    # Beside 1:02:03, it is open whether 49:03 is in hours or in minutes.
    found = durations(text)
    is_short = text.str.count(":").eq(1).to_numpy(bool)
    return {"%H:%M": found.where(is_short), "%H:%M:%S": found.mask(is_short)}


def _years(values: pd.Series) -> float:
    """Return how many years some dates span, or 0 for other values."""
    return np.ptp(values.dt.year.dropna()) if values.dtype.kind == "M" and values.count() else 0


def is_readable(text: pd.Series, content: str) -> np.ndarray:
    """Return which values are of this content, in any form."""
    return np.any([own.notna() for own in readings_of(text, content).values()], 0)


def _unit(name: object, text: pd.Series, mark: str) -> str | None:
    """Return the unit that numbers share, or None if their letters make them codes, like 12B."""
    units = amounts(text, mark)[1]
    named = list(units.unique())
    if len(named) == 2 and re.fullmatch(CURRENCY, "".join(named)):  # It may be left out.
        named = ["".join(named)]
    has_letters = units.str.contains("[a-z]").any()
    are_bare = not text.str.contains(r"\d[ .,]").any()
    if has_letters and (len(text) < _MANY_VALUES or (len(named) > 1 and are_bare)):
        return None
    if len(named) == 1:
        return named[0]
    first, second = (text[(units == unit).to_numpy()].iloc[0] for unit in named[:2])
    raise _refusal(name, f"mixes units, as in {first!r} and {second!r}", "Convert them to one")


def _doubt(text: pd.Series, content: str, form: str | None, unit: str) -> str | None:
    """Return why distinct values cannot be read in this form, or None if they can."""
    readings = readings_of(text, content)
    values = readings[form]
    example = max(text[:ROWS_TO_JUDGE], key=len)
    if values.isna().any():
        read = text[values.notna()].iloc[0]
        unread = text[values.isna()].iloc[0]
        return f"mixes spellings, as in {read!r} and {unread!r}"
    # A comma stands between thousands if the currency says so, or smaller numbers have none.
    has_thousands = unit in ("$", "£", "usd", "gbp") or not text.str.contains(",").all()
    if form == "." and has_thousands and not text.str.contains(r"\.\d{3}\b").any():
        return None
    # Days that are read as years span far too many of them.
    rivals = [own for own in readings.values() if _years(own) <= 2 * _years(values) + 2]
    has_rival = any(own.notna().all() and (own != values).any() for own in rivals)
    has_rival |= "%y" in str(form) and _years(values) > 70  # The century is open.
    return f"holds values such as {example!r}, which have two readings" if has_rival else None


def _from_text(name: object, present: pd.Series, content: str) -> Column | None:
    """Return the column if nearly all of its text is of this content."""
    counts = present.astype(str).value_counts(sort=False)
    text = pd.Series(counts.index, dtype=object)
    if content == "number" and text.str.fullmatch(r"0\d{2,}").any():  # Such as postal codes.
        return None
    if not is_readable(text[:200], content).any():
        return None
    fits = is_readable(text, content)
    has_marks = (~fits).sum() <= _MOST_MARKS and fits.sum() >= _MANY_VALUES
    if counts[fits].sum() < _MOST * len(present) and not has_marks:
        return None
    words = text[~fits]
    text = text[fits].reset_index(drop=True)
    strays = words[has_figures(words)]
    if content == "number" and len(strays) and is_readable(strays, "duration").all():
        return None
    if content == "duration" and len(text) < _MANY_VALUES and not text.str.contains(":").any():
        return None  # A few values such as 1h and 2h may be codes, and lose nothing as labels.
    readings = readings_of(text, content)
    form = max(readings, key=lambda own: (readings[own].count(), -_years(readings[own])))
    unit = _unit(name, text, str(form)) if content == "number" else ""
    doubt = None if unit is None else _doubt(text, content, form, unit)
    remedy = _REMEDIES[content]
    if len(strays) and not doubt:
        doubt = f"holds {strays.iloc[0]!r} among its {content}s"
        remedy = "Replace such values"
    if unit is None or (doubt and len(text) < _MANY_VALUES):
        return None
    if doubt:
        raise _refusal(name, doubt, remedy)
    if len(words):
        warn(name, f"holds text such as {words.iloc[0]!r} among its {content}s. That is a gap.")
    zone = zone_of(text) if form == "ISO8601" else None
    return Column(content, pd.Index([], dtype=object), zone, form, unit)  # type: ignore[arg-type]


def target_numbers(name: object, values: pd.Series) -> np.ndarray:
    """Return a target's numbers. Text must have one reading, and no words."""
    numbers = pd.to_numeric(values.astype(object) if values.dtype.kind == "O" else values, "coerce")
    if not (numbers.isna() & values.notna()).any():
        _check_thousands(name, pd.Series(numbers.dropna().unique(), dtype=float))
        return numbers.to_numpy(np.float64, na_value=np.nan)
    present = values.dropna()
    words = present[~is_readable(present, "number")]
    column = None if len(words) else _from_text(name, present, "number")
    if column is None:
        words = words if len(words) else present[numbers[values.notna()].isna().to_numpy()]
        raise ValueError(
            f"Target {name!r} holds {words.iloc[0]!r} in row {words.index[0]}, which is no number. "
            "Set `na_values=`, `thousands=` or `decimal=` in `pd.read_csv`."
        )
    return amounts(values, str(column.form))[0].to_numpy(np.float64)


def _check_thousands(name: object, values: pd.Series) -> None:
    """Refuse distinct numbers among which thousands seem to have been read as decimals."""
    is_whole = values % 1 == 0
    small = values[~is_whole].abs()
    large = values[is_whole].abs()
    could_be = small.ge(1).all() and large.lt(1000).all() and np.allclose(small, small.round(3), 0)
    # Measurements have whole values among the others, and not many of them beyond all others.
    could_be = could_be and 1000 * small.min() < 2 * large.max()
    beyond = (large > 10 * small.median()).sum() if could_be else 0
    if beyond >= _MANY_VALUES / 2 and not np.allclose(small, small.round(2), 0):
        raise ValueError(
            f"Column {name!r} holds {small.iloc[0]:g} beside {large.max():g}, and no fraction is "
            "nearly that large, as if points between thousands had been read as decimal points. "
            "Set `thousands='.'` and `decimal=','` in `pd.read_csv`. If they are right, rescale."
        )


def _from_numbers(name: object, present: pd.Series) -> Column:
    """Notice dates such as 20240317, misread thousands, and a count of the rows."""
    values = pd.Series(present.unique(), dtype=float)
    if len(values) < _MANY_VALUES:
        return Column("number")
    could_be_dates = ((values % 1 == 0) & values.between(19e6, 22e6)).all()
    if could_be_dates and dates(values, "ISO8601").notna().all():
        return Column("date", form="ISO8601")
    _check_thousands(name, values)
    is_dense = present.dtype.kind in "iu" and np.ptp(values) < 2 * len(present)
    if is_dense and len(values) == len(present) >= 5 * ROWS_TO_JUDGE:
        warn(name, "counts the rows, like an identifier. Drop it unless its order matters.")
    return Column("number")


def _categories(values: pd.Series, is_text: bool) -> pd.Index:
    """Return the levels. Of those that differ only in spaces or case, keep the commonest."""
    levels = pd.Index(
        pd.Series(labels_of(values)).value_counts().index, object, tupleize_cols=False
    )
    if is_text:  # Short codes may well differ by their case alone.
        keys = plain(levels)
        stripped = levels.map(lambda label: str(label).strip())
        levels = levels[~keys.where(keys.str.count("[a-z]") > 2, stripped).duplicated()]
    return pd.Index(sorted(levels, key=str), object, tupleize_cols=False)


def classify(name: object, values: pd.Series) -> Column:
    """Return what a training column holds."""
    present = values.dropna()
    dtype = pd.api.types.infer_dtype(present) if len(present) else "empty"
    if dtype in ("datetime64", "datetime", "date", "period"):
        return Column("date", zone=zone_of(present))
    if dtype in ("timedelta64", "timedelta"):
        return Column("duration")
    if dtype in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return _from_numbers(name, present)
    if not all(map(pd.api.types.is_hashable, present)):
        raise ValueError(f"Column {name!r} holds lists or the like. Spread them over columns.")
    is_text = dtype != "categorical"
    for content in _REMEDIES if is_text else ():
        if column := _from_text(name, present, content):
            return column
    if len(present) >= ROWS_TO_JUDGE and present.astype(str).nunique() > _MOST * len(present):
        warn(name, "has another value in almost every row, like an identifier. It is ignored.")
        return Column("ignored")
    return Column("category", _categories(values, is_text))
