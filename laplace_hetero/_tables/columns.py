"""Reading a table of mixed column types as one float64 array, with the types that ``fit`` saw.

The parsers here raise a ``ValueError`` that only says what is wrong. The class ``Columns`` catches
it, and puts the column's name and expected type in front.
"""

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
    categories_of,
    classify,
    readings_of,
    warn,
    zone_of,
)
from .features import least_rows_kept
from .ranges import Ranges
from .spellings import (
    CURRENCY,
    has_digits,
    parse_dates,
    parse_durations,
    parse_numbers,
    spelling_keys,
)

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
    """Return whether every column has a real or boolean dtype. Complex numbers raise."""
    dtypes = table.dtypes if isinstance(table, pd.DataFrame) else [table.dtype]
    if any(dtype.kind == "c" for dtype in dtypes):
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    return all(dtype.kind in "biuf" for dtype in dtypes)


def _lenient_codes(levels: pd.Index, labels: pd.Index) -> np.ndarray:
    """Return each label's index among the known categories ``levels``, matching loosely.

    Case, spaces and type are ignored. A label without a unique match gets -1. Text such as "nan"
    matches the category of the missing values.
    """
    keys = spelling_keys(levels)
    places, distinct = labels.factorize()
    unambiguous = np.flatnonzero(~keys.duplicated(keep=False))
    matches = keys[unambiguous].get_indexer(spelling_keys(distinct))
    codes = np.append(unambiguous, -1)[matches]
    codes[(codes < 0) & spelling_keys(distinct).isin(_GAPS)] = levels.get_indexer([MISSING])[0]
    return codes[places]


def _codes(name: object, levels: pd.Index, values: pd.Series, lenient: bool) -> np.ndarray:
    """Return each value's index among the known categories ``levels``, or NaN for a new one.

    If ``lenient``, a label without an exact match may match up to case, spaces and type.
    """
    labels = pd.Index(categories_of(values), dtype=object)
    codes = levels.get_indexer(labels)
    is_new = codes < 0
    if lenient and is_new.any():
        codes[is_new] = _lenient_codes(levels, labels[is_new])

    are_codes = values.dtype.kind in "iuf" and values.notna().any() and (codes < 0).all()
    if are_codes and not any(key[:1].isdigit() for key in spelling_keys(levels)):
        raise ValueError("it holds numbers, and no name of a category. Pass the names")
    if len(codes) >= ROWS_TO_JUDGE and (codes < 0).all():
        warn(name, "holds none of its categories, so all count as new.")
    return np.where(codes < 0, np.nan, codes)


def _check_read(column: Column, values: pd.Series, is_read: np.ndarray, remedy: str) -> None:
    """Raise if a column has a value that failed to parse and does not stand for a missing one.

    ``is_read`` masks the values that did parse, and ``remedy`` ends the error message. If ``fit``
    got this column as text, words without digits count as missing.
    """
    words = pd.Series(values[~is_read].dropna().astype(str), dtype=object)
    words = words[~spelling_keys(pd.Index(words)).isin(_GAPS)]
    if column.levels is not None and len(words):
        words = words[has_digits(words) & ~words.isin(column.levels).to_numpy()]
    if len(words):
        raise ValueError(f"it holds {words.iloc[0]!r}. {remedy}")


def _numbers(column: Column, values: pd.Series, small: float, largest: float) -> np.ndarray:
    """Parse a column of numbers, and raise if their unit or spelling may differ from training.

    ``small`` and ``largest`` are a low quantile and the maximum of the column's nonzero absolute
    values in training. They help to notice 1.200 being read as 1.2.
    """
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

    numbers, units = parse_numbers(values, column.form or ".")
    if column.levels is None:  # `fit` saw no text, so it says nothing of the spelling.
        with_decimal_comma = parse_numbers(values, ",")[0]
        has_comma = values.astype(str).str.contains(",", na=False).to_numpy(bool)
        is_ambiguous = (with_decimal_comma - numbers).abs().gt(0) & (has_comma | (largest >= 1000))
        numbers = numbers.fillna(with_decimal_comma).mask(is_ambiguous)

    if column.unit is not None:
        known = units == column.unit
    elif column.levels is None:
        known = units.str.fullmatch(CURRENCY)
    else:  # Up to format 3, the unit of text was not stored.
        known = units.str.fullmatch(CURRENCY + "|%")
    numbers = numbers.where(known.astype(bool) | ((units == "") & (column.unit != "%")))
    _check_read(column, values, numbers.notna().to_numpy(), _READ_CSV)
    return numbers.to_numpy(np.float64)


def _durations(column: Column, values: pd.Series) -> np.ndarray:
    """Parse a column of durations or times of day, and return them in days."""
    if values.dtype.kind == "m":
        return values.to_numpy() / _DAY
    text = values.map(str).astype(object)
    if column.form is None:
        parsed = parse_durations(text)
    else:
        parsed = readings_of(text, "duration")[column.form]
    _check_read(column, values, parsed.notna().to_numpy(), "Parse it with `pd.to_timedelta`")
    return parsed.to_numpy() / _DAY


def _calendar(column: Column, values: pd.Series) -> list[np.ndarray]:
    """Parse a column of dates into five numeric columns, in the time zone that ``fit`` saw.

    They are the days since 1970, the weekday, the time of day, and the season's sine and cosine.
    """
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind in "biuf" and not (column.form and values.dropna().ge(19e6).all()):
        raise ValueError("it holds numbers. Use `pd.to_datetime`")

    times = parse_dates(values, "ISO8601")
    is_iso = times.notna().to_numpy()
    if column.form not in (None, "ISO8601") and values.dtype.kind != "M":
        times = parse_dates(values, str(column.form)).fillna(times)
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
    weekday = (np.floor(days) + 3) % 7
    time_of_day = np.round(days % 1, 8)
    return [days, weekday, time_of_day, np.sin(year), np.cos(year)]


def _without_rare_names(column: Column, codes: np.ndarray) -> Column:
    """Return the column with placeholders for rare categories, whose names could identify rows."""
    if column.content != "category" or column.levels is None:
        return column
    counts = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(column.levels))
    is_kept = (counts >= least_rows_kept(len(codes))) | (column.levels == MISSING)
    placeholders = [f"(rare {code})" for code in range(len(counts))]
    return column._replace(levels=column.levels.where(is_kept, placeholders))


def _starts(columns: list[Column]) -> np.ndarray:
    """Return the index at which each of the table's columns begins in the numeric array."""
    return np.cumsum([0, *(column.width for column in columns[:-1])])


class Columns:
    """Reads tables as numeric arrays, with the column types that the training table showed.

    Attributes
    ----------
    names : list
        The names of the table's columns, or their positions.
    columns : list of Column, optional
        The type of each column. It is None if all are plain numbers.
    categorical : numpy.ndarray
        A mask of the columns of ``read``'s result that hold category codes.
    ranges : Ranges, optional
        The ranges of the numbers in training. Without it, as in estimators that earlier releases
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
        """Parse one column of the table into a list of numeric columns: five for a date, else one.

        ``start`` is the index of the first of them in the whole numeric array.
        """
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
            if self.ranges is None:
                return [_numbers(column, values, small=0.0, largest=0.0)]
            return [_numbers(column, values, *self.ranges.sizes(start))]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Column {name!r} must hold a {column.content}, as in `fit`, but {error}."
            ) from None

    def category_codes(self, table: Table) -> np.ndarray:
        """Return integer codes ``(N, C)`` for the table's ``C`` categorical columns.

        Rows with the same label get the same code, even if training never saw that label. The codes
        hold within this table only.
        """
        places = [i for i, column in enumerate(self.columns or ()) if column.content == "category"]
        codes = [pd.DataFrame(table).iloc[:, place].factorize()[0] for place in places]
        return np.reshape(codes, (len(places), len(table))).T

    def learn(self, table: Table) -> np.ndarray:
        """Return the training table as a numeric array, and record its numeric columns' ranges.

        The names of rare categories are then forgotten, since they could identify rows.
        """
        self.ranges = Ranges(np.zeros((1, 0)), np.zeros(0))
        values = self.read(table)
        columns = self.columns or [Column("number")] * len(self.names)
        is_watched = [
            column.content in ("number", "duration")
            for column in columns
            for _ in range(column.width)
        ]
        self.ranges = Ranges(values, np.array(is_watched))
        if self.columns is not None:
            self.columns = list(map(_without_rare_names, columns, values.T[_starts(columns)]))
        return values

    def read(self, table: Table) -> np.ndarray:
        """Return the table as a float64 array. A gap, or a category that is new, is NaN."""
        if self.columns is None and _is_numeric(table):
            names = self.names
            if isinstance(table, pd.DataFrame):
                table = table.to_numpy(np.float64, na_value=np.nan)
            values = np.asarray(table, np.float64)
        else:
            columns = self.columns or [Column("number")] * len(self.names)
            series = (values for _, values in pd.DataFrame(table).items())
            parts = list(map(self._parts, self.names, columns, series, _starts(columns)))
            names = [name for name, group in zip(self.names, parts) for _ in group]
            values = np.stack([part for group in parts for part in group], 1)

        infinite = np.isinf(values).any(0)
        if infinite.any():
            name = names[infinite.argmax()]
            raise ValueError(f"Column {name!r} holds an infinity. Replace it with NaN.")
        if self.ranges is not None:
            self.ranges.check(values, names)
        return values
