"""Reading a table of any column types as one array of numbers."""

import warnings
from datetime import timezone, tzinfo
from typing import Literal, NamedTuple, TypeAlias
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.validation import check_array

from .._math.memory import require
from .._warnings import DataWarning
from .ranges import Ranges
from .spellings import MANY_VALUES, other_spelling, plain

Table: TypeAlias = np.ndarray | pd.DataFrame
_DAY = np.timedelta64(1, "D")
# Text is a number, or an identifier, if this share of its values is numeric, or distinct.
_MOST = 0.9
_ROWS_TO_JUDGE = 20
# So many different words among numbers or dates can be marks for a gap, however common they are.
_MOST_MARKS = 3
# The category of a gap, and what a gap turns into when a column is cast to text.
_MISSING, _GAPS = "(missing)", ("", "nan", "none", "<na>")


class _Column(NamedTuple):
    """``levels`` are a column's categories, or for numbers or dates as text the other words."""

    content: Literal["number", "duration", "date", "category", "ignored"]
    levels: pd.Index | None = None
    zone: tzinfo | None = None

    @property
    def width(self) -> int:
        return 5 if self.content == "date" else 1


def as_table(X: object) -> Table:
    """Return a DataFrame as it is, and anything else as a dense two-dimensional array."""
    if isinstance(X, pd.DataFrame):
        if not X.size:
            raise ValueError(f"`X` has the shape {X.shape}. Pass at least one row and one column.")
        return X
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US":
        X = np.array(X, dtype=object)  # Beside text, numbers would become text too.
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size):
        X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, input_name="X")
    if isinstance(X, np.ndarray):
        return X
    assert isinstance(X, sparse.spmatrix | sparse.sparray)
    require(32 * int(np.prod(X.shape)), torch.device("cpu"), f"A dense table of {X.shape}", "")
    return X.toarray()


def _is_numeric(table: Table) -> bool:
    dtypes = table.dtypes if isinstance(table, pd.DataFrame) else [table.dtype]
    if any(dtype.kind == "c" for dtype in dtypes):
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    return all(dtype.kind in "biuf" for dtype in dtypes)


def _warn(name: object, message: str) -> None:
    warnings.warn(f"Column {name!r} {message}", DataWarning, stacklevel=2)


def _numbers(values: pd.Series) -> np.ndarray:
    """Parse text such as "$1,200.50"; what is no number becomes NaN."""
    if values.dtype.kind not in "biuf":
        text = values.astype(str).str.replace(r"[\s$€£%]|(?<!\b0),(?=\d{3}\b)", "", regex=True)
        values = pd.to_numeric(text.replace({"True": "1", "False": "0"}), errors="coerce")
    return values.to_numpy(np.float64, na_value=np.nan)


def _words(values: pd.Series, numbers: np.ndarray) -> pd.Index:
    """Return the values that are present, but that ``_numbers`` could not parse."""
    return pd.Index(values[np.isnan(numbers)].dropna().astype(str).unique(), dtype=object)


def _times(values: pd.Series, errors: str = "raise") -> pd.Series:
    if pd.api.types.infer_dtype(values) == "string":
        values = values.str.strip()
    return pd.to_datetime(values, errors=errors, format="ISO8601", utc=True)


def _zone(values: pd.Series) -> tzinfo | None:
    """Return the first date's zone, not as an object of pytz, which newer pandas comes without."""
    first = values.dropna().iloc[0]
    if isinstance(first, pd.Period):
        return None
    zone = (first := pd.Timestamp(first)).tzinfo
    if not type(zone).__module__.startswith("pytz"):
        return zone
    return ZoneInfo(key) if (key := getattr(zone, "zone", None)) else timezone(first.utcoffset())


def _mostly(present: pd.Series, parsed: np.ndarray) -> bool:
    """Whether nearly all values could be parsed, or all but a few marks for a gap."""
    text = present.astype(str)
    marks = text[~parsed].nunique() <= _MOST_MARKS and text[parsed].nunique() >= MANY_VALUES
    return parsed.mean() >= _MOST or marks


def _from_text(name: object, present: pd.Series, dates: bool) -> _Column | None:
    """Return the column if its text holds numbers or ISO 8601 dates."""
    if _mostly(present, np.isfinite(numbers := _numbers(present))):
        words = _words(present, numbers)
        _warn(
            name,
            "holds numbers typed as text. It is read as numbers, with commas between thousands and "
            f"any other text{f', such as {words[0]!r},' if len(words) else ''} as missing. Set "
            "`na_values=`, `thousands=` or `decimal=` in `pd.read_csv`, or use "
            '`astype("category")` if they are labels.',
        )
        return _Column("number", words)
    if dates and _mostly(present, parsed := _times(present, "coerce").notna().to_numpy()):
        if len(words := pd.Index(present[~parsed].unique(), dtype=object)):
            _warn(
                name,
                f"holds dates, and text such as {words[0]!r}, which is read as missing. Set "
                "`na_values=` in `pd.read_csv`, or `format=` in `pd.to_datetime`.",
            )
        return _Column("date", words, _zone(present[parsed]))
    return None


def _classify(name: object, values: pd.Series) -> _Column:
    present = values.dropna()
    dtype = pd.api.types.infer_dtype(present) if len(present) else "empty"
    if dtype in ("datetime64", "datetime", "date", "period"):
        return _Column("date", zone=_zone(present))
    if dtype in ("timedelta64", "timedelta"):
        return _Column("duration")
    if dtype in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return _Column("number")
    text = dtype != "categorical"
    if text and (column := _from_text(name, present, dates=dtype == "string")):
        return column
    spelling = other_spelling(present) if text else None
    if len(present) >= _ROWS_TO_JUDGE and present.astype(str).nunique() > _MOST * len(present):
        identifier = "has another value in almost every row, like an identifier. Drop it."
        _warn(name, f"{spelling or identifier} As it is, it is ignored.")
        return _Column("ignored")
    if spelling:
        _warn(name, f'{spelling} As it is, it is read as labels, like `astype("category")`.')
    if not all(map(pd.api.types.is_hashable, present)):
        raise ValueError(f"Column {name!r} holds lists or the like. Spread them over columns.")
    levels = pd.Index(sorted(pd.unique(_labels(values)), key=str), object, tupleize_cols=False)
    keys = plain(levels)
    if text and keys.has_duplicates:
        first, second = levels[keys == keys[keys.duplicated()][0]][:2]
        _warn(
            name,
            f"holds {first!r} and {second!r}, which count as two categories. If they are one, use "
            '`.str.strip().str.lower()`, and if not, `astype("category")`.',
        )
    return _Column("category", levels)


def _labels(values: pd.Series) -> np.ndarray:
    """Return the categories, among which every kind of gap is one more."""
    return np.where(values.isna(), _MISSING, values.to_numpy(object))


def _codes(name: object, levels: pd.Index, values: pd.Series, lenient: bool) -> np.ndarray:
    codes = levels.get_indexer(labels := pd.Index(_labels(values), dtype=object))
    if lenient and (new := codes < 0).any():
        keys, (places, distinct) = plain(levels), labels[new].factorize()
        clear = np.flatnonzero(~keys.duplicated(keep=False))
        found = np.append(clear, -1)[keys[clear].get_indexer(plain(distinct))]
        found[(found < 0) & plain(distinct).isin(_GAPS)] = levels.get_indexer([_MISSING])[0]
        codes[new] = found[places]
    are_codes = values.dtype.kind in "iuf" and values.notna().any() and (codes < 0).all()
    if (len(codes) >= _ROWS_TO_JUDGE and (codes < 0).all()) or (
        are_codes and np.isnan(_numbers(levels.to_series())).all()
    ):
        _warn(name, f"holds none of its categories, such as {levels[-1]!r}. Check its `dtype=`.")
    return np.where(codes < 0, np.nan, codes)


def _parsed(name: object, known: pd.Index | None, values: pd.Series) -> np.ndarray:
    """Return numbers. Other text is a gap only in a column that came as text to ``fit`` too."""
    numbers = _numbers(values)
    if values.dtype.kind not in "biuf" and len(words := _words(values, numbers)):
        if known is None:
            raise ValueError(
                f"it holds {words[0]!r}. Set `na_values=`, `thousands=` or `decimal=` in "
                "`pd.read_csv`"
            )
        if len(words := words.difference(known)):
            _warn(name, f"holds {words[0]!r}, which is no number and is read as missing.")
    elif known is None and values.dtype.kind not in "biuf":
        # "12%" may stand for 0.12, and "1.800" for 1800.
        doubtful = r"[^\d\s.eE+-]|^\s*[1-9]\d?\d?\.\d{3}\s*$"
        text = pd.Series([v for v in values if isinstance(v, str)], dtype=object)
        text = text[~text.isin(["True", "False"]) & text.str.contains(doubtful).astype(bool)]
        if len(text):
            _warn(
                name,
                f"held numbers in `fit`, and now text. {text.iloc[0]!r} is read as "
                f"{_numbers(text)[0]:g}. Set `thousands=` or `decimal=` in `pd.read_csv`, or "
                "convert it with `pd.to_numeric`.",
            )
    return numbers


def _calendar(name: object, zone: tzinfo | None, values: pd.Series) -> list[np.ndarray]:
    """Return the time, the weekday, and the place in the day and the year, by the zone's clock."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if (unread := _times(values, "coerce").isna() & values.notna()).any():
        raise ValueError(
            f"it holds {values[unread].iloc[0]!r}. Parse it with `pd.to_datetime` and `format=`, "
            "`dayfirst=` or `errors='coerce'`"
        )
    if (_zone(values) is None) != (zone is None):
        raise ValueError("only one of the two has a time zone. Use `.dt.tz_localize`")
    times = _times(values).dt.tz_convert(zone or "UTC").dt.tz_localize(None)
    # In NumPy, which keeps the unit. In nanoseconds, dates before 1677 or after 2262 would wrap.
    days = (times.to_numpy() - np.datetime64(0, "s")) / _DAY
    if ((days > 0) & (days < 1 / 24) & (times.dt.microsecond > 0)).any():
        _warn(
            name, "seems to hold numbers that were read as nanoseconds. Set `unit=` or `format=`."
        )
    year = 2 * np.pi * days / 365.2425
    return [days, (np.floor(days) + 3) % 7, np.round(days % 1, 8), np.sin(year), np.cos(year)]


def _spells_dates(numbers: pd.Series) -> bool:
    if not numbers.between(19e6, 22e6).all() or numbers.nunique() < MANY_VALUES:
        return False
    text = numbers.astype(str).str.removesuffix(".0")  # A gap turns integers into floats.
    return pd.to_datetime(text, errors="coerce", format="%Y%m%d").notna().all()


def _warn_of_integers(table: pd.DataFrame) -> None:
    for name, values in table.select_dtypes(["integer", "floating"], exclude="timedelta").items():
        dense = (
            values.dtype.kind != "f" and values.is_unique and values.count() >= 5 * _ROWS_TO_JUDGE
        )
        if dense and int(values.max()) - int(values.min()) < 2 * len(values):
            _warn(name, "counts the rows, like an identifier. Drop it unless its order matters.")
        elif _spells_dates(values.dropna()):
            _warn(name, "seems to hold dates. Use `pd.to_datetime(..., format='%Y%m%d')`.")


class Columns:
    """The types of a table's columns, as its training rows show them.

    Attributes
    ----------
    categorical : numpy.ndarray
        Which columns of what ``read`` returns are the codes of categories.
    ranges : Ranges, optional
        What the numbers were like in training. Without it, as in estimators that earlier releases
        stored, no scale is checked and categories must match to the letter.
    """

    ranges: Ranges | None = None

    def __init__(self, table: Table) -> None:
        self.names = list(getattr(table, "columns", range(table.shape[1])))
        self.columns: list[_Column] | None = None
        self.categorical = np.zeros(table.shape[1], bool)
        if isinstance(table, pd.DataFrame):
            _warn_of_integers(table)
        if not _is_numeric(table):
            self.columns = [
                _Column("number") if values.dtype.kind in "biuf" else _classify(name, values)
                for name, values in pd.DataFrame(table).items()
            ]
            categorical = [column.content == "category" for column in self.columns]
            self.categorical = np.repeat(categorical, [column.width for column in self.columns])

    def _parts(self, name: object, column: _Column, values: pd.Series) -> list[np.ndarray]:
        if column.content == "category":
            return [_codes(name, column.levels, values, lenient=self.ranges is not None)]
        if column.content == "ignored":
            return [np.zeros(len(values))]
        if column.content == "date" and column.levels is not None and len(column.levels):
            values = values.mask(values.isin(column.levels))
        if column.content != "number" and values.isna().all():
            return [np.full(len(values), np.nan)] * column.width
        try:
            unitless = column.content == "duration" and not np.isnan(_numbers(values)).all()
            if unitless or (column.content != "number" and values.dtype.kind in "biuf"):
                raise ValueError("it holds numbers. Use `pd.to_datetime` or `pd.to_timedelta`")
            if column.content == "duration":
                return [pd.to_timedelta(values).to_numpy() / _DAY]
            if column.content == "date":
                return _calendar(name, column.zone, values)
            return [_parsed(name, column.levels, values)]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Column {name!r} must hold a {column.content}, as in `fit`, but {error}."
            ) from None

    def category_codes(self, table: Table) -> np.ndarray:
        """Return codes of the categorical columns, in which each new category has its own."""
        places = [i for i, column in enumerate(self.columns or ()) if column.content == "category"]
        codes = [pd.DataFrame(table).iloc[:, place].factorize()[0] for place in places]
        return np.reshape(codes, (len(places), len(table))).T

    def learn(self, table: Table) -> np.ndarray:
        """Read the training rows, and remember the ranges of their numbers."""
        values, columns = self.read(table), self.columns or [_Column("number")] * len(self.names)
        numbers = [
            own.content in ("number", "duration") for own in columns for _ in range(own.width)
        ]
        self.ranges = Ranges(values, np.array(numbers))
        return values

    def read(self, table: Table) -> np.ndarray:
        """Return float64 columns. A gap, or a category that is new, is NaN."""
        if self.columns is None and _is_numeric(table):
            names = self.names
            if isinstance(table, pd.DataFrame):
                table = table.to_numpy(np.float64, na_value=np.nan)
            values = np.asarray(table, np.float64)
        else:
            columns = self.columns or [_Column("number")] * len(self.names)
            series = (values for _, values in pd.DataFrame(table).items())
            parts = list(map(self._parts, self.names, columns, series))
            names = [name for name, own in zip(self.names, parts) for _ in own]
            values = np.stack([part for own in parts for part in own], 1)
        if (infinite := np.isinf(values).any(0)).any():
            name = names[infinite.argmax()]
            raise ValueError(f"Column {name!r} holds an infinity. Replace it with NaN.")
        if self.ranges is not None:
            self.ranges.check(values, names)
        return values
