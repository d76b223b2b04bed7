"""What a training column holds. Text with one reading is read so, and text with two is refused."""

import warnings
from datetime import timezone, tzinfo
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from .._warnings import DataWarning
from .spellings import DATE_FORMATS, amounts, dates, durations, plain

# Text is a number, or an identifier, if this share of its values is numeric, or distinct.
_MOST = 0.9
ROWS_TO_JUDGE = 20
# With fewer distinct values than the first, categories lose next to nothing against numbers. Beside
# that many, so many different words can be marks for a gap, however common they are.
_MANY_VALUES, _MOST_MARKS = 10, 3
MISSING = "(missing)"


class Column(NamedTuple):
    """A column's ``content``.

    Attributes
    ----------
    levels : pandas.Index, optional
        Its categories. For other content that came as text, the gaps' marks that have digits.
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


def _readings(text: pd.Series) -> dict[tuple[str, str | None], pd.Series]:
    """Return each content and form in which some of the distinct values can be read."""
    found: dict[tuple[str, str | None], pd.Series] = {}
    found |= {("number", mark): amounts(text, mark)[0] for mark in ".,"}
    found |= {("date", form): dates(text, form) for form in DATE_FORMATS}
    found["duration", None] = durations(text)
    return {key: own for key, own in found.items() if own.notna().any()}


def _is_same(content: str, first: pd.Series, second: pd.Series) -> bool:
    """Whether two readings agree. Numbers may differ by one factor, which is only their unit."""
    if content != "number":
        return bool((first.dropna() == second.dropna()).all())
    ratios = (first / second).dropna()
    return ratios.empty or bool(np.allclose(ratios, ratios.iloc[0]))


def _unit(name: object, text: pd.Series, mark: str) -> str | None:
    """Return the unit that numbers share, or None if their letters make them codes, like 12B."""
    units = amounts(text, mark)[1]
    has_letters = units.str.contains("[a-z]").any()
    if len(text) < _MANY_VALUES and has_letters:
        return None
    named = [unit for unit in units.unique() if unit or "%" in units.to_numpy()]
    if len(named) < 2:
        return "".join(named)
    if has_letters and not text.str.contains(r"\d[ .,]").any():
        return None
    first, second = (text[(units == unit).to_numpy()].iloc[0] for unit in named[:2])
    raise _refusal(name, f"mixes units, as in {first!r} and {second!r}", "Convert them to one")


def _from_text(name: object, present: pd.Series) -> Column | None:
    """Return the column if its text holds numbers, dates or durations."""
    counts = present.astype(str).value_counts(sort=False)
    text = pd.Series(counts.index, dtype=object)
    readings = _readings(text[: 100 * ROWS_TO_JUDGE]) and _readings(text)
    if not readings:
        return None
    parsed = pd.DataFrame({index: own.notna() for index, own in enumerate(readings.values())})
    (content, form), best = list(readings.items())[parsed.sum().argmax()]
    fits, is_many = best.notna().to_numpy(), len(text) >= _MANY_VALUES
    alike = parsed.loc[:, [key[0] == content for key in readings]].any(axis=1).to_numpy()
    has_marks = (~alike).sum() <= _MOST_MARKS and alike.sum() >= _MANY_VALUES
    if counts[alike].sum() < _MOST * len(present) and not has_marks:
        return None
    unit = _unit(name, text[alike], str(form)) if content == "number" else ""
    rivals = [own for key, own in readings.items() if key[0] == content and own[fits].notna().all()]
    # A comma before three digits is one between thousands, unless the column shows otherwise.
    has_commas = form == "." and not text[fits].str.contains(r"\.\d{3}\b").any()
    is_clear = has_commas or all(_is_same(content, best[fits], own[fits]) for own in rivals)
    if unit is None or not (is_many or (is_clear and (alike == fits).all())):
        return None
    remedy = "Set `decimal=` and `thousands=` in `pd.read_csv`"
    if content != "number":
        remedy = "Parse it by `pd.to_datetime` with `format=` or `dayfirst=`"
    example = max(text[fits][:ROWS_TO_JUDGE], key=len)
    if (alike != fits).any():
        other = text[alike != fits].iloc[0]
        raise _refusal(name, f"mixes spellings, as in {example!r} and {other!r}", remedy)
    if not is_clear:
        raise _refusal(name, f"holds values such as {example!r}, which have two readings", remedy)
    words = text[~fits]
    if len(words):
        warn(name, f"holds text such as {words.iloc[0]!r} among its {content}s. That is a gap.")
    marks = pd.Index(words[words.str.contains(r"\d").astype(bool)], dtype=object)
    zone = zone_of(text[fits]) if form == "ISO8601" else None
    return Column(content, marks, zone, form, unit)


def _from_numbers(name: object, present: pd.Series) -> Column:
    """Notice dates such as 20240317, and thousands that were read as decimals."""
    values = pd.Series(present.unique(), dtype=float)
    if len(values) < _MANY_VALUES:
        return Column("number")
    is_whole = values % 1 == 0
    if (is_whole & values.between(19e6, 22e6)).all() and dates(values, "ISO8601").notna().all():
        return Column("date", form="ISO8601")
    small, large = values[~is_whole].abs(), values[is_whole].abs()
    could_be = small.ge(1).all() and large.lt(1000).all() and np.allclose(small, small.round(3), 0)
    # Measurements have whole values among the others, and not many of them beyond all others.
    beyond = (large > 10 * small.median()).sum() if could_be else 0
    if beyond >= _MANY_VALUES / 2 and not np.allclose(small, small.round(2), 0):
        raise ValueError(
            f"Column {name!r} holds {small.iloc[0]:g} beside {large.max():g}, and no fraction is "
            "nearly that large, as if points between thousands had been read as decimal points. "
            "Set `thousands='.'` and `decimal=','` in `pd.read_csv`. If they are right, rescale."
        )
    is_dense = present.dtype.kind in "iu" and np.ptp(values) < 2 * len(present)
    if is_dense and len(values) == len(present) >= 5 * ROWS_TO_JUDGE:
        warn(name, "counts the rows, like an identifier. Drop it unless its order matters.")
    return Column("number")


def _categories(values: pd.Series, is_text: bool) -> pd.Index:
    """Return the levels. Of text that differs only in spaces or case, the commonest stands."""
    levels = pd.Index(
        pd.Series(labels_of(values)).value_counts().index, object, tupleize_cols=False
    )
    if is_text:  # Short codes may well differ by their case alone.
        keys, stripped = plain(levels), levels.map(lambda label: str(label).strip())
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
    if is_text and (column := _from_text(name, present)):
        return column
    if len(present) >= ROWS_TO_JUDGE and present.astype(str).nunique() > _MOST * len(present):
        warn(name, "has another value in almost every row, like an identifier. It is ignored.")
        return Column("ignored")
    return Column("category", _categories(values, is_text))
