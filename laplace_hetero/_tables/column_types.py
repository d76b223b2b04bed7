"""Inferring the type of a training column: number, date, duration, category or identifier.

Text that can be parsed in exactly one way is parsed. Ambiguous text is refused, with a remedy.
"""

import re
import warnings
from datetime import timezone, tzinfo
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from .._warnings import DataWarning
from .spellings import (
    CURRENCY,
    DATE_FORMATS,
    has_digits,
    parse_dates,
    parse_durations,
    parse_numbers,
    spelling_keys,
)

# A text column is parsed if this share of its rows can be, and is an identifier if over this share
# of them are distinct.
_MOST = 0.9
# The fewest rows from which a whole column is judged, for example to be an identifier.
ROWS_TO_JUDGE = 20
# Text with fewer distinct values than this loses next to nothing as categories.
_MANY_VALUES = 10
# Up to this many different words, such as "?", count as marks of gaps however many rows hold them.
_MOST_MARKS = 3
# The label of the category that stands for a gap.
MISSING = "(missing)"
# The types that text may be parsed as, in the order in which they are tried, each with the advice
# for ambiguous text.
_REMEDIES = {
    "number": "Set `decimal=` and `thousands=` in `pd.read_csv`",
    "date": "Parse it by `pd.to_datetime` with `format=` or `dayfirst=`",
    "duration": "Parse it by `pd.to_timedelta`",
}


class Column(NamedTuple):
    """The inferred type of a column, and how to parse its values.

    Attributes
    ----------
    content : str
        The type: "number", "duration", "date", "category" or "ignored".
    levels : pandas.Index, optional
        The labels of the categories. For other types, any index means that ``fit`` got text.
    zone : tzinfo, optional
        The time zone of the dates.
    form : str, optional
        The decimal mark of numbers, or the format of dates or durations.
    unit : str, optional
        The unit that numbers were written with, such as "kg" or "%".
    """

    content: Literal["number", "duration", "date", "category", "ignored"]
    levels: pd.Index | None = None
    zone: tzinfo | None = None
    form: str | None = None
    unit: str | None = None

    @property
    def width(self) -> int:
        """How many numeric columns this column is parsed into: five for a date, and else one."""
        return 5 if self.content == "date" else 1


def warn(name: object, message: str) -> None:
    """Issue a ``DataWarning`` about the column ``name``."""
    warnings.warn(f"Column {name!r} {message}", DataWarning, stacklevel=2)


def _refusal(name: object, problem: str, remedy: str) -> ValueError:
    """Return the error for a text column that cannot be parsed unambiguously."""
    return ValueError(
        f'Column {name!r} {problem}. {remedy}, or use `astype("category")` if they are labels.'
    )


def zone_of(values: pd.Series) -> tzinfo | None:
    """Return the time zone of the first date, or None if it has none.

    A pytz zone is converted to the standard library's, since newer pandas comes without pytz.
    """
    first = values.dropna().iloc[0]
    if isinstance(first, pd.Period | int | float | np.number):
        return None
    first = pd.Timestamp(first)
    zone = first.tzinfo
    if not type(zone).__module__.startswith("pytz"):
        return zone
    key = getattr(zone, "zone", None)
    if key:
        return ZoneInfo(key)
    return timezone(first.utcoffset())


def categories_of(values: pd.Series) -> np.ndarray:
    """Return each row's category label, with the label ``MISSING`` for every missing value."""
    return np.where(values.isna(), MISSING, values.to_numpy(object))


def readings_of(text: pd.Series, content: str) -> dict[str | None, pd.Series]:
    """Parse text as the type ``content``, once for each decimal mark or format of that type.

    The result maps each format to the parsed values, with NaN or NaT where the format does not fit.
    """
    if content == "number":
        return {mark: parse_numbers(text, mark)[0] for mark in ".,"}
    if content == "date":
        return {form: parse_dates(text, form) for form in DATE_FORMATS}
    # Beside 1:02:03, it is open whether 49:03 is in hours or in minutes.
    found = parse_durations(text)
    is_short = text.str.count(":").eq(1).to_numpy(bool)
    return {"%H:%M": found.where(is_short), "%H:%M:%S": found.mask(is_short)}


def _years(values: pd.Series) -> float:
    """Return how many years some dates span, or 0 for other values."""
    if values.dtype.kind == "M" and values.count():
        return np.ptp(values.dt.year.dropna())
    return 0


def is_readable(text: pd.Series, content: str) -> np.ndarray:
    """Return a mask of the values that parse as the type ``content`` in at least one format."""
    return np.any([reading.notna() for reading in readings_of(text, content).values()], 0)


def _unit(name: object, text: pd.Series, mark: str) -> str | None:
    """Return the unit, such as "kg", of numbers written as ``text``; raise if they mix units.

    ``mark`` is the decimal mark. The unit is "" for bare numbers, and None if the letters seem to
    belong to codes such as 12B.
    """
    units = parse_numbers(text, mark)[1]
    named = list(units.unique())
    if len(named) == 2 and re.fullmatch(CURRENCY, "".join(named)):  # Some rows omit it.
        named = ["".join(named)]
    has_letters = units.str.contains("[a-z]").any()
    are_bare = not text.str.contains(r"\d[ .,]").any()
    if has_letters and (len(text) < _MANY_VALUES or (len(named) > 1 and are_bare)):
        return None
    if len(named) == 1:
        return named[0]
    first = text[(units == named[0]).to_numpy()].iloc[0]
    second = text[(units == named[1]).to_numpy()].iloc[0]
    raise _refusal(name, f"mixes units, as in {first!r} and {second!r}", "Convert them to one")


def _ambiguity(text: pd.Series, content: str, form: str | None, unit: str) -> str | None:
    """Return why the distinct values ``text`` cannot be trusted to have the format ``form``.

    Either some do not parse, or another format fits all and gives other values. If neither holds,
    the result is None.
    """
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
    rivals = [reading for reading in readings.values() if _years(reading) <= 2 * _years(values) + 2]
    has_rival = any(reading.notna().all() and (reading != values).any() for reading in rivals)
    has_rival |= "%y" in str(form) and _years(values) > 70  # The century is open.
    if has_rival:
        return f"holds values such as {example!r}, which have two readings"
    return None


def _parsable_text(present: pd.Series, content: str) -> tuple[pd.Series, pd.Series] | None:
    """Split a column's distinct values into those that parse as ``content`` and the other words.

    Return None if too few of them parse for the column to have that type.
    """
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
    return text[fits].reset_index(drop=True), text[~fits]


def _from_text(name: object, present: pd.Series, content: str) -> Column | None:
    """Return a ``Column`` of the type ``content`` if nearly all of the text parses so, else None.

    ``content`` is "number", "date" or "duration", and ``present`` has the column's non-missing
    values. Ambiguous text raises, unless it has so few distinct values that it can serve as
    categories.
    """
    parsable = _parsable_text(present, content)
    if parsable is None:
        return None
    text, words = parsable
    strays = words[has_digits(words)]
    if content == "number" and len(strays) and is_readable(strays, "duration").all():
        return None
    if content == "duration" and len(text) < _MANY_VALUES and not text.str.contains(":").any():
        return None  # A few values such as 1h and 2h may be codes, and lose nothing as labels.

    # The best format parses the most values, and of dates it spans the fewest years.
    readings = readings_of(text, content)
    form = max(readings, key=lambda form: (readings[form].count(), -_years(readings[form])))
    unit: str | None = ""
    if content == "number":
        unit = _unit(name, text, str(form))
    if unit is None:
        return None

    problem = _ambiguity(text, content, form, unit)
    remedy = _REMEDIES[content]
    if len(strays) and not problem:
        problem = f"holds {strays.iloc[0]!r} among its {content}s"
        remedy = "Replace such values"
    if problem and len(text) < _MANY_VALUES:
        return None
    if problem:
        raise _refusal(name, problem, remedy)

    if len(words):
        warn(name, f"holds text such as {words.iloc[0]!r} among its {content}s. That is a gap.")
    zone = zone_of(text) if form == "ISO8601" else None
    return Column(content, pd.Index([], dtype=object), zone, form, unit)  # type: ignore[arg-type]


def target_numbers(name: object, values: pd.Series) -> np.ndarray:
    """Return a target column in float64. Raise if it holds words or ambiguous text."""
    raw = values.astype(object) if values.dtype.kind == "O" else values
    numbers = pd.to_numeric(raw, "coerce")
    if not (numbers.isna() & values.notna()).any():
        _check_thousands(name, pd.Series(numbers.dropna().unique(), dtype=float))
        return numbers.to_numpy(np.float64, na_value=np.nan)

    present = values.dropna()
    words = present[~is_readable(present, "number")]
    if not len(words):
        column = _from_text(name, present, "number")
        if column is not None:
            return parse_numbers(values, str(column.form))[0].to_numpy(np.float64)
        words = present[numbers[values.notna()].isna().to_numpy()]
    raise ValueError(
        f"Target {name!r} holds {words.iloc[0]!r} in row {words.index[0]}, which is no number. "
        "Set `na_values=`, `thousands=` or `decimal=` in `pd.read_csv`."
    )


def _check_thousands(name: object, values: pd.Series) -> None:
    """Raise if a column's distinct numbers suggest that 1.200 was read as 1.2, not as 1200."""
    is_whole = values % 1 == 0
    fractions = values[~is_whole].abs()
    wholes = values[is_whole].abs()
    could_be = (
        fractions.ge(1).all()
        and wholes.lt(1000).all()
        and np.allclose(fractions, fractions.round(3), 0)
    )
    # Measurements have whole values among the others, and not many of them beyond all others.
    could_be = could_be and 1000 * fractions.min() < 2 * wholes.max()
    if not could_be:
        return
    beyond = (wholes > 10 * fractions.median()).sum()
    if beyond >= _MANY_VALUES / 2 and not np.allclose(fractions, fractions.round(2), 0):
        raise ValueError(
            f"Column {name!r} holds {fractions.iloc[0]:g} beside {wholes.max():g}, and no "
            "fraction is nearly that large, as if points between thousands had been read as "
            "decimal points. Set `thousands='.'` and `decimal=','` in `pd.read_csv`. If they are "
            "right, rescale."
        )


def _from_numbers(name: object, present: pd.Series) -> Column:
    """Return the type of a numeric column: a date for values such as 20240317, else a number.

    It raises if 1.200 seems to have been read as 1.2 and not as 1200, and warns if the column looks
    like a row counter.
    """
    values = pd.Series(present.unique(), dtype=float)
    if len(values) < _MANY_VALUES:
        return Column("number")
    could_be_dates = ((values % 1 == 0) & values.between(19e6, 22e6)).all()
    if could_be_dates and parse_dates(values, "ISO8601").notna().all():
        return Column("date", form="ISO8601")
    _check_thousands(name, values)
    is_dense = present.dtype.kind in "iu" and np.ptp(values) < 2 * len(present)
    if is_dense and len(values) == len(present) >= 5 * ROWS_TO_JUDGE:
        warn(name, "counts the rows, like an identifier. Drop it unless its order matters.")
    return Column("number")


def _categories(values: pd.Series, is_text: bool) -> pd.Index:
    """Return the sorted category labels.

    Of text labels that differ only in spaces or case, the commonest stands for all.
    """
    levels = pd.Index(
        pd.Series(categories_of(values)).value_counts().index, object, tupleize_cols=False
    )
    if is_text:  # Short codes may well differ by their case alone.
        keys = spelling_keys(levels)
        stripped = levels.map(lambda label: str(label).strip())
        levels = levels[~keys.where(keys.str.count("[a-z]") > 2, stripped).duplicated()]
    return pd.Index(sorted(levels, key=str), object, tupleize_cols=False)


def classify(name: object, values: pd.Series) -> Column:
    """Infer the type of the training column ``name`` from its values."""
    present = values.dropna()
    dtype = "empty"
    if len(present):
        dtype = pd.api.types.infer_dtype(present)
    if dtype in ("datetime64", "datetime", "date", "period"):
        return Column("date", zone=zone_of(present))
    if dtype in ("timedelta64", "timedelta"):
        return Column("duration")
    if dtype in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return _from_numbers(name, present)
    if not all(map(pd.api.types.is_hashable, present)):
        raise ValueError(f"Column {name!r} holds lists or the like. Spread them over columns.")

    is_text = dtype != "categorical"
    if is_text:
        for content in _REMEDIES:
            column = _from_text(name, present, content)
            if column is not None:
                return column
    if len(present) >= ROWS_TO_JUDGE and present.astype(str).nunique() > _MOST * len(present):
        warn(name, "has another value in almost every row, like an identifier. It is ignored.")
        return Column("ignored")
    return Column("category", _categories(values, is_text))
