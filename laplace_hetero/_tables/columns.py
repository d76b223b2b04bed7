"""Reading a table of any column types as one array of numbers."""

import warnings
from datetime import tzinfo
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.validation import check_array

from .._math.memory import require
from .._warnings import DataWarning

Table: TypeAlias = np.ndarray | pd.DataFrame
_DAY = pd.Timedelta(days=1)
# Text is a number, or an identifier, if this share of its values is numeric, or distinct.
_MOST = 0.9
_ROWS_TO_JUDGE = 20


class _Column(NamedTuple):
    """``levels`` are a column's categories, or for numbers typed as text the other words seen."""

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
    return pd.to_datetime(values, errors=errors, format="ISO8601", utc=True)


def _zone(values: pd.Series) -> tzinfo | None:
    first = values.dropna().iloc[0]
    return None if isinstance(first, pd.Period) else pd.Timestamp(first).tzinfo


def _classify(name: object, values: pd.Series) -> _Column:
    present = values.dropna()
    dtype = pd.api.types.infer_dtype(present) if len(present) else "empty"
    if dtype in ("datetime64", "datetime", "date", "period"):
        return _Column("date", zone=_zone(present))
    if dtype in ("timedelta64", "timedelta"):
        return _Column("duration")
    if dtype in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return _Column("number")
    if dtype != "categorical" and np.isfinite(numbers := _numbers(present)).mean() >= _MOST:
        _warn(
            name,
            "holds numbers typed as text. It is read as numbers, with commas between thousands and "
            "any other text as missing. Convert it with `pd.to_numeric`, or with "
            '`astype("category")` if they are labels.',
        )
        return _Column("number", _words(present, numbers))
    if dtype == "string" and _times(present, errors="coerce").notna().all():
        return _Column("date", zone=_zone(present))
    if len(present) >= _ROWS_TO_JUDGE and present.astype(str).nunique() > _MOST * len(present):
        _warn(
            name,
            "has another value in almost every row, like an identifier, and is ignored. Drop it, "
            "or convert it with `pd.to_datetime` if it holds dates.",
        )
        return _Column("ignored")
    if not all(map(pd.api.types.is_hashable, present)):
        raise ValueError(f"Column {name!r} holds lists or the like. Spread them over columns.")
    levels = sorted(pd.unique(_labels(values)), key=str)
    return _Column("category", pd.Index(levels, dtype=object, tupleize_cols=False))


def _labels(values: pd.Series) -> np.ndarray:
    """Return the categories, among which every kind of gap is one more."""
    return np.where(values.isna(), "(missing)", values.to_numpy(object))


def _codes(name: object, levels: pd.Index, values: pd.Series) -> np.ndarray:
    codes = levels.get_indexer(pd.Index(_labels(values), dtype=object))
    if len(codes) >= _ROWS_TO_JUDGE and (codes < 0).all():
        _warn(name, f"holds none of its categories, such as {levels[-1]!r}. Check its type.")
    return np.where(codes < 0, np.nan, codes)


def _parsed(name: object, known: pd.Index | None, values: pd.Series) -> np.ndarray:
    """Return numbers. Other text is a gap only in a column that came as text to ``fit`` too."""
    numbers = _numbers(values)
    if values.dtype.kind not in "biuf" and len(words := _words(values, numbers)):
        if known is None:
            raise ValueError(f"it holds {words[0]!r}")
        if len(words := words.difference(known)):
            _warn(name, f"holds {words[0]!r}, which is no number and is read as missing.")
    return numbers


def _calendar(zone: tzinfo | None, values: pd.Series) -> list[np.ndarray]:
    """Return the time, the weekday, and the place in the day and the year, by the zone's clock."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind in "biuf":
        raise ValueError("it holds numbers")
    if (_zone(values) is None) != (zone is None):
        raise ValueError("only one of the two has a time zone. Use `.dt.tz_localize`")
    times = _times(values).dt.tz_convert(zone or "UTC").dt.tz_localize(None)
    days = ((times - pd.Timestamp(0).as_unit("s")) / _DAY).to_numpy(np.float64, na_value=np.nan)
    year = 2 * np.pi * days / 365.2425
    return [days, (np.floor(days) + 3) % 7, np.round(days % 1, 8), np.sin(year), np.cos(year)]


def _warn_of_counters(table: pd.DataFrame) -> None:
    for name, values in table.select_dtypes("integer").items():
        dense = values.is_unique and values.count() >= 5 * _ROWS_TO_JUDGE
        if dense and int(values.max()) - int(values.min()) < 2 * len(values):
            _warn(name, "counts the rows, like an identifier. Drop it unless its order matters.")


class Columns:
    """The types of a table's columns, as its training rows show them.

    Attributes
    ----------
    categorical : numpy.ndarray
        Which columns of what ``read`` returns are the codes of categories.
    """

    def __init__(self, table: Table) -> None:
        self.names = list(getattr(table, "columns", range(table.shape[1])))
        self.columns: list[_Column] | None = None
        self.categorical = np.zeros(table.shape[1], bool)
        if isinstance(table, pd.DataFrame):
            _warn_of_counters(table)
        if not _is_numeric(table):
            self.columns = [
                _Column("number") if values.dtype.kind in "biuf" else _classify(name, values)
                for name, values in pd.DataFrame(table).items()
            ]
            categorical = [column.content == "category" for column in self.columns]
            self.categorical = np.repeat(categorical, [column.width for column in self.columns])

    def _parts(self, name: object, column: _Column, values: pd.Series) -> list[np.ndarray]:
        if column.content == "category":
            return [_codes(name, column.levels, values)]
        if column.content == "ignored":
            return [np.zeros(len(values))]
        if column.content != "number" and values.isna().all():
            return [np.full(len(values), np.nan)] * column.width
        try:
            if column.content == "duration":
                return [(pd.to_timedelta(values) / _DAY).to_numpy(np.float64, na_value=np.nan)]
            if column.content == "date":
                return _calendar(column.zone, values)
            return [_parsed(name, column.levels, values)]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Column {name!r} must hold a {column.content}, as in `fit`, but {error}."
            ) from None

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
        return values
