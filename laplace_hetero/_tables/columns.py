"""Reading a table of any column types as one array of numbers."""

import warnings
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.validation import check_array

from .._math.memory import require

Table: TypeAlias = np.ndarray | pd.DataFrame
_DAY = pd.Timedelta(days=1)
# Text is a number, or an identifier, if this share of its values is numeric, or distinct.
_MOST = 0.9
_ROWS_TO_JUDGE = 20


class _Column(NamedTuple):
    kind: Literal["number", "duration", "date", "category", "ignored"]
    levels: pd.Index | None = None


def as_table(X: object) -> Table:
    """Return a DataFrame as it is, and anything else as a dense two-dimensional array."""
    if isinstance(X, pd.DataFrame):
        if not X.size:
            raise ValueError(f"`X` has the shape {X.shape}. Pass at least one row and one column.")
        return X
    if not (isinstance(X, np.ndarray) and type(X) is np.ndarray and X.ndim == 2 and X.size):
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
    warnings.warn(f"Column {name!r} {message}", stacklevel=2)


def _numbers(values: pd.Series) -> np.ndarray:
    """Parse text such as "$1,200.50"; what is no number becomes NaN."""
    if values.dtype.kind not in "biuf":
        text = values.astype(str).str.replace(r"[\s$€£%]|,(?=\d{3}\b)", "", regex=True)
        values = pd.to_numeric(text.replace({"True": "1", "False": "0"}), errors="coerce")
    return values.to_numpy(np.float64, na_value=np.nan)


def _classify(name: object, values: pd.Series) -> _Column:
    present = values.dropna()
    kind, distinct = pd.api.types.infer_dtype(present), pd.unique(present.astype(str))
    unique = len(present) >= _ROWS_TO_JUDGE and len(distinct) > _MOST * len(present)
    if kind in ("datetime64", "datetime", "date", "period"):
        return _Column("date")
    if kind in ("timedelta64", "timedelta"):
        return _Column("duration")
    if kind in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return _Column("number")
    if kind != "categorical" and np.isfinite(_numbers(present)).mean() >= _MOST:
        _warn(
            name,
            "holds numbers typed as text. It is read as numbers, with any other text as missing. "
            'Convert it with `pd.to_numeric`, or with `astype("category")` if they are labels.',
        )
        return _Column("number")
    if unique:
        _warn(
            name,
            "has another value in almost every row, like an identifier, and is ignored. Drop it, "
            "or convert it with `pd.to_datetime` if it holds dates.",
        )
        return _Column("ignored")
    levels = sorted(pd.unique(_labels(values)), key=str)
    return _Column("category", pd.Index(levels, dtype=object, tupleize_cols=False))


def _labels(values: pd.Series) -> np.ndarray:
    """Return the categories, among which every kind of gap is one more."""
    return np.where(values.isna(), "(missing)", values.to_numpy(object))


def _calendar(values: pd.Series) -> list[np.ndarray]:
    """Return the time, the weekday, and the place in the day and the year, by the local clock."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    times = pd.to_datetime(values).dt.tz_localize(None)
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
            self.categorical = np.array(
                [c.kind == "category" for c in self.columns for _ in range(self._width(c))]
            )

    @staticmethod
    def _width(column: _Column) -> int:
        return 5 if column.kind == "date" else 1

    def _parts(self, name: object, column: _Column, values: pd.Series) -> list[np.ndarray]:
        if column.levels is not None:
            codes = column.levels.get_indexer(pd.Index(_labels(values), dtype=object))
            return [np.where(codes < 0, np.nan, codes)]
        if column.kind == "ignored":
            return [np.zeros(len(values))]
        if column.kind == "number" and values.dtype.kind in "biuf":
            return [_numbers(values)]
        if values.isna().all():
            return [np.full(len(values), np.nan)] * self._width(column)
        try:
            if column.kind == "duration":
                return [(pd.to_timedelta(values) / _DAY).to_numpy(np.float64, na_value=np.nan)]
            if column.kind == "date" and values.dtype.kind not in "biuf":
                return _calendar(values)
            numbers = _numbers(values)
            if column.kind == "date" or (len(values) > 1 and np.isnan(numbers).all()):
                raise ValueError(f"it holds {values.dropna().iloc[0]!r}")
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Column {name!r} must hold a {column.kind}, as in `fit`, but {error}."
            ) from None
        return [numbers]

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
