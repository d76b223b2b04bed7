"""Reading a table of any column types as one array of numbers."""

from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.validation import check_array

from .._math.memory import require
from .column_types import (
    MISSING,
    ROWS_TO_JUDGE,
    Column,
    classify,
    labels_of,
    readings_of,
    warn,
    zone_of,
)
from .features import least_rows_kept
from .ranges import Ranges
from .spellings import CURRENCY, amounts, dates, durations, has_figures, plain

Table: TypeAlias = np.ndarray | pd.DataFrame
_Column = Column  # Pickles up to format 3 name it so, in this module.
_DAY = np.timedelta64(1, "D")
# What a gap turns into when a column is cast to text.
_GAPS = ("", "nan", "none", "<na>")
_READ_CSV = "Set `na_values=`, `thousands=` or `decimal=` in `pd.read_csv`"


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


def _codes(name: object, levels: pd.Index, values: pd.Series, lenient: bool) -> np.ndarray:
    labels = pd.Index(labels_of(values), dtype=object)
    codes = levels.get_indexer(labels)
    if lenient and (new := codes < 0).any():
        keys = plain(levels)
        (places, distinct) = labels[new].factorize()
        clear = np.flatnonzero(~keys.duplicated(keep=False))
        found = np.append(clear, -1)[keys[clear].get_indexer(plain(distinct))]
        found[(found < 0) & plain(distinct).isin(_GAPS)] = levels.get_indexer([MISSING])[0]
        codes[new] = found[places]
    are_codes = values.dtype.kind in "iuf" and values.notna().any() and (codes < 0).all()
    if are_codes and not any(character.isdigit() for key in plain(levels) for character in key[:1]):
        raise ValueError("it holds numbers, and no name of a category. Pass the names")
    if len(codes) >= ROWS_TO_JUDGE and (codes < 0).all():
        warn(name, "holds none of its categories, so all count as new.")
    return np.where(codes < 0, np.nan, codes)


def _check_read(column: Column, values: pd.Series, is_read: np.ndarray, remedy: str) -> None:
    """Refuse what could not be read. Words are gaps in a column that came as text to ``fit``."""
    words = pd.Series(values[~is_read].dropna().astype(str), dtype=object)
    words = words[~plain(pd.Index(words)).isin(_GAPS)]
    if column.levels is not None and len(words):
        words = words[has_figures(words) & ~words.isin(column.levels).to_numpy()]
    if len(words):
        raise ValueError(f"it holds {words.iloc[0]!r}. {remedy}")


def _numbers(column: Column, values: pd.Series, small: float, largest: float) -> np.ndarray:
    """Return numbers, for a column that had these two sizes in training."""
    if values.dtype.kind in "biuf":
        clean = values.to_numpy(np.float64, na_value=np.nan)
        sizes = np.abs(clean)
        lacks_thousands = (sizes >= 1) & (sizes < min(small, 1000)) & (500 * sizes <= largest)
        if column.unit == "%" or (column.form == "," and lacks_thousands.any()):
            raise ValueError(
                "`fit` read it from text such as '12%' or '1.200,5', so a bare number may be on "
                "another scale. Read it as text again, with `dtype=str` in `pd.read_csv`"
            )
        return clean
    numbers, units = amounts(values, column.form or ".")
    if column.levels is None:  # `fit` saw no text, so it says nothing of the spelling.
        other = amounts(values, ",")[0]
        has_comma = values.astype(str).str.contains(",", na=False).to_numpy(bool)
        is_open = (other - numbers).abs().gt(0) & (has_comma | (largest >= 1000))
        numbers = numbers.fillna(other).mask(is_open)
    if column.unit is None:  # Up to format 3, no unit was noted of text.
        known = units.str.fullmatch(CURRENCY + ("" if column.levels is None else "|%"))
    else:
        known = units == column.unit
    numbers = numbers.where(known.astype(bool) | ((units == "") & (column.unit != "%")))
    _check_read(column, values, numbers.notna().to_numpy(), _READ_CSV)
    return numbers.to_numpy(np.float64)


def _durations(column: Column, values: pd.Series) -> np.ndarray:
    if values.dtype.kind == "m":
        return values.to_numpy() / _DAY
    text = values.map(str).astype(object)
    found = durations(text) if column.form is None else readings_of(text, "duration")[column.form]
    _check_read(column, values, found.notna().to_numpy(), "Parse it with `pd.to_timedelta`")
    return found.to_numpy() / _DAY


def _calendar(column: Column, values: pd.Series) -> list[np.ndarray]:
    """Return the time, the weekday, and the place in the day and the year, by the zone's clock."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind in "biuf" and not (column.form and values.dropna().ge(19e6).all()):
        raise ValueError("it holds numbers. Use `pd.to_datetime`")
    times = dates(values, "ISO8601")
    is_iso = times.notna().to_numpy()
    if column.form not in (None, "ISO8601") and values.dtype.kind != "M":
        times = dates(values, str(column.form)).fillna(times)
    remedy = "Parse it with `pd.to_datetime` and `format=`, `dayfirst=` or `errors='coerce'`"
    _check_read(column, values, times.notna().to_numpy(), remedy)
    if is_iso.any() and (zone_of(values[is_iso]) is None) != (column.zone is None):
        raise ValueError("only one of the two has a time zone. Use `.dt.tz_localize`")
    times = times.dt.tz_convert(column.zone or "UTC").dt.tz_localize(None)
    # In NumPy, which keeps the unit. In nanoseconds, dates before 1677 or after 2262 would wrap.
    days = (times.to_numpy() - np.datetime64(0, "s")) / _DAY
    if ((days > 0) & (days < 1 / 24) & (times.dt.microsecond > 0)).any():
        raise ValueError("it holds numbers that were read as nanoseconds. Set `unit=` or `format=`")
    year = 2 * np.pi * days / 365.2425
    return [days, (np.floor(days) + 3) % 7, np.round(days % 1, 8), np.sin(year), np.cos(year)]


def _without_rare_names(column: Column, codes: np.ndarray) -> Column:
    """Return the column without the names of rare categories, which would give their rows away."""
    if column.content != "category" or column.levels is None:
        return column
    counts = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(column.levels))
    is_kept = (counts >= least_rows_kept(len(codes))) | (column.levels == MISSING)
    places = [f"(rare {code})" for code in range(len(counts))]
    return column._replace(levels=column.levels.where(is_kept, places))


def _starts(columns: list[Column]) -> np.ndarray:
    """Return where each column begins in the array of numbers."""
    return np.cumsum([0, *(column.width for column in columns[:-1])])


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
        self.columns: list[Column] | None = None
        self.categorical = np.zeros(table.shape[1], bool)
        if isinstance(table, pd.DataFrame) or not _is_numeric(table):
            is_numeric = _is_numeric(table)
            columns = [classify(name, values) for name, values in pd.DataFrame(table).items()]
            if not is_numeric or any(column.content != "number" for column in columns):
                self.columns = columns
            categorical = [column.content == "category" for column in columns]
            self.categorical = np.repeat(categorical, [column.width for column in columns])

    def _parts(
        self, name: object, column: Column, values: pd.Series, start: int
    ) -> list[np.ndarray]:
        if column.content == "ignored":
            return [np.zeros(len(values))]
        try:
            if column.content == "category":
                return [_codes(name, column.levels, values, lenient=self.ranges is not None)]
            if values.isna().all():
                return [np.full(len(values), np.nan)] * column.width
            if column.content == "duration":
                return [_durations(column, values)]
            if column.content == "date":
                return _calendar(column, values)
            sizes = self.ranges.sizes(start) if self.ranges else (0.0, 0.0)
            return [_numbers(column, values, *sizes)]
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
        """Read the training rows, remember the ranges of their numbers, and forget rare names."""
        self.ranges = Ranges(np.zeros((1, 0)), np.zeros(0))
        values = self.read(table)
        columns = self.columns or [Column("number")] * len(self.names)
        numbers = [
            own.content in ("number", "duration") for own in columns for _ in range(own.width)
        ]
        self.ranges = Ranges(values, np.array(numbers))
        if self.columns is not None:
            self.columns = list(map(_without_rare_names, columns, values.T[_starts(columns)]))
        return values

    def read(self, table: Table) -> np.ndarray:
        """Return float64 columns. A gap, or a category that is new, is NaN."""
        if self.columns is None and _is_numeric(table):
            names = self.names
            if isinstance(table, pd.DataFrame):
                table = table.to_numpy(np.float64, na_value=np.nan)
            values = np.asarray(table, np.float64)
        else:
            columns = self.columns or [Column("number")] * len(self.names)
            series = (values for _, values in pd.DataFrame(table).items())
            parts = list(map(self._parts, self.names, columns, series, _starts(columns)))
            names = [name for name, own in zip(self.names, parts) for _ in own]
            values = np.stack([part for own in parts for part in own], 1)
        if (infinite := np.isinf(values).any(0)).any():
            name = names[infinite.argmax()]
            raise ValueError(f"Column {name!r} holds an infinity. Replace it with NaN.")
        if self.ranges is not None:
            self.ranges.check(values, names)
        return values
