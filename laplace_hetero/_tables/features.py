"""Encoding a table of numbers and category codes as the input features of the ensemble's models.

A value is *unfamiliar* if training said little about it: a new or very rare category, or a gap in a
column that had few. A row with such a value is predicted by multiple imputation, as the average
over ``IMPUTATIONS`` copies that hold values from training in its place.

``C`` counts the categorical columns.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import special, stats
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from torch import Tensor

from .._math.memory import require, rows_per_chunk
from .scaling import Scaling, snapped, wild

# The `ratio` and the `span` with which `Scaling` standardizes the features.
WILD_RATIO = 8.0
SPAN = 8.0
# Beyond its training range, a standardized number levels off within this distance.
_REACH = 4.0
# The most one-hot columns for one categorical column, and the rows that a category needs to get
# its own (fewer in a small table). The other categories are pooled in one.
_MOST_LEVELS = 50
_LEAST_SEEN = 10
# A column with this many categories is also target-encoded, for the first `_MOST_MEANS` targets.
_LEVELS_FOR_MEANS = 8
_MOST_MEANS = 4
# Fewer rows than this teach too little about a gap or a category.
_LEAST_ROWS = 5
# How many imputed copies are made of a row with unfamiliar values.
IMPUTATIONS = 16


def least_rows_kept(rows: int) -> int:
    """Return how many rows a category needs for its name and its mean target to be stored."""
    return min(_LEAST_ROWS, max(2, rows // 50))


class Features:
    """Encodes rows as standardized numbers, target encodings, flags of gaps, and one-hot columns.

    It keeps what scikit-learn's encoders learn as plain arrays, which any version can unpickle.

    Attributes
    ----------
    n_numbers : int
        How many of the first features are continuous (numeric columns or target encodings).
    seen : list of numpy.ndarray, optional
        The codes that each categorical column had in training.
    low, high : numpy.ndarray
        Each standardized numeric column's training range, without its gross outliers.
    gaps, fills : numpy.ndarray
        Masks of the columns with enough gaps to learn from, and of those whose gaps are imputed.
    fillings : numpy.ndarray
        ``(IMPUTATIONS, D)``: the values from training that replace a new or rare category or an
        unexpected gap, in each of the ``IMPUTATIONS`` copies that are made of such a row.
    one_hot, kept_in : list of numpy.ndarray
        For each categorical column and category, its one-hot column, and the number of a row's
        imputed copies that keep the category.
    means : list of tuple
        For each target encoding, the index of its categorical column and the mean by category.
    """

    seen: list[np.ndarray] | None = None

    def __init__(self, categorical: np.ndarray, scaling: Scaling) -> None:
        self.categorical = categorical
        self.scaling = scaling

    def fit(self, table: np.ndarray, y: np.ndarray, random: np.random.Generator) -> Tensor:
        """Learn the encoding, and return these rows' features in float32.

        Their target encodings are cross-fitted. ``y`` is ``(N, K)``, with NaN for gaps.
        """
        self.seen = [np.unique(column) for column in table[:, self.categorical].T]
        table = self.recoded(table)
        z = snapped(self.scaling(table[:, ~self.categorical]))
        codes = table[:, self.categorical]
        self.gaps = np.isnan(table).sum(0) >= _LEAST_ROWS
        self._fit_ranges(z)
        self._fit_imputation(table, random)
        self._fit_one_hot(codes)
        means = self._fit_target_encoding(codes, y)

        self.n_numbers = int(self.scaling.varies.sum()) + len(means)
        width = self.n_numbers + sum(int(places.max()) for places in self.one_hot)
        require(8 * len(table) * width, torch.device("cpu"), f"{width:,} encoded features", "")
        return self._assemble(z, codes.astype(int), means, np.float32)

    def _fit_ranges(self, z: np.ndarray) -> None:
        """Record the range of each standardized numeric feature, without its outliers."""
        self.low, self.high = np.zeros((2, z.shape[1]))
        for index in np.flatnonzero(self.scaling.varies):
            usual = z[~wild(z[:, index], WILD_RATIO), index]
            self.low[index] = np.nanmin(usual)
            self.high[index] = np.nanmax(usual)

    def _fit_imputation(self, table: np.ndarray, random: np.random.Generator) -> None:
        """Choose the values to impute, in an independent random order for each column."""
        self.fills = ~self.gaps
        self.fills[~self.categorical] &= self.scaling.varies
        signs = np.zeros(table.shape[1])
        signs[~self.categorical] = np.sign(self.scaling.scale)
        self.fillings = np.zeros((IMPUTATIONS, table.shape[1]))
        for index in np.flatnonzero(self.fills):
            self.fillings[:, index] = random.permutation(
                _imputation_values(table[:, index], signs[index])
            )

    def _fit_one_hot(self, codes: np.ndarray) -> None:
        """Assign the one-hot columns, and decide how often each category is replaced by imputation.

        A prediction averages over several copies of a row. If very few training rows share a
        category's one-hot column, only some of the copies keep that category.
        """
        least = min(_LEAST_SEEN, max(2, len(codes) // 50))
        self.one_hot = [_one_hot(column, least) for column in codes.T]
        # All of a row's imputed copies keep its category, unless few rows share its one-hot column.
        self.kept_in: list[np.ndarray] = []
        for places, column in zip(self.one_hot, codes.astype(int).T):
            trust = np.bincount(places[column])[places] / _LEAST_ROWS
            self.kept_in.append((IMPUTATIONS * trust.clip(max=1) ** 2).astype(np.int8))

    def _fit_target_encoding(self, codes: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """Learn the mean targets by category, and return the rows' cross-fitted encodings."""
        self.means: list[tuple[int, np.ndarray]] = []
        many = np.flatnonzero(codes.max(0, initial=0) + 1 >= _LEVELS_FOR_MEANS)
        if not len(many):
            return []
        means = []
        for target in y.T[:_MOST_MEANS]:
            by_category, by_row = _mean_targets(codes[:, many], target)
            self.means += zip(many.tolist(), by_category)
            means += list(by_row.T)
        return means

    def recoded(self, table: np.ndarray) -> np.ndarray:
        """Renumber the table's category codes by their rank among the codes that training had.

        A code that training did not have becomes NaN.
        """
        if not self.seen:
            return table
        table = table.copy()
        for index, seen in zip(np.flatnonzero(self.categorical), self.seen):
            column = table[:, index]
            table[:, index] = np.where(np.isin(column, seen), seen.searchsorted(column), np.nan)
        return table

    def _assemble(
        self, z: np.ndarray, codes: np.ndarray, means: list[np.ndarray], dtype: type
    ) -> Tensor:
        """Concatenate numeric columns, target encodings, missing-value flags and one-hot columns.

        ``z`` has the standardized numeric columns, which saturate smoothly beyond their training
        range. ``means`` has the target encodings, and ``codes`` the categories. If there is no
        feature at all, the result is one column of zeros.
        """
        missing = np.isnan(z)
        z = np.where(missing, 0, z)
        inside = z.clip(self.low, self.high)
        numbers = (inside + _REACH * np.tanh((z - inside) / _REACH))[:, self.scaling.varies]
        parts = [numbers, *(2 * encoding[:, None] for encoding in means)]
        parts.append(missing[:, self.gaps[~self.categorical]])
        for places, column in zip(self.one_hot, codes.T):
            parts.append(places[column, None] == np.arange(1, places.max() + 1))
        values: np.ndarray = np.concatenate(parts, 1, dtype=dtype)
        if not values.shape[1]:
            values = np.zeros((len(z), 1), dtype)
        return torch.from_numpy(values)

    def __call__(self, table: np.ndarray) -> Tensor:
        """Encode the rows of a numeric table as float64 input features.

        The table's category codes must have been renumbered by ``recoded``, and none may be new.
        """
        codes = table[:, self.categorical].astype(int)
        means = [by_category[codes[:, index]] for index, by_category in self.means]
        return self._assemble(self.scaling(table[:, ~self.categorical]), codes, means, np.float64)

    def beyond(self, table: np.ndarray) -> np.ndarray:
        """Return how far each numeric feature is outside its range, in standard deviations."""
        z = snapped(self.scaling(table[:, ~self.categorical]))
        result = np.zeros(table.shape)
        result[:, ~self.categorical] = np.nan_to_num(np.abs(z - z.clip(self.low, self.high)))
        return result

    def _copies_kept(self, table: np.ndarray) -> np.ndarray:
        """Return, for each cell ``(N, D)``, how many of the row's imputed copies keep its value.

        Multiple imputation makes ``IMPUTATIONS`` copies of a row. All keep an ordinary value, some
        a very rare category, and none a new category or an unexpected missing value.
        """
        kept = np.where(np.isnan(table) & self.fills, 0, IMPUTATIONS)
        for index, counts in zip(np.flatnonzero(self.categorical), self.kept_in):
            column = table[:, index]
            is_new = np.isnan(column)
            codes = np.where(is_new, 0, column).astype(int)
            kept[:, index] = np.where(is_new, 0, counts[codes])
        return kept

    def unfamiliar(self, table: np.ndarray) -> np.ndarray:
        """Return which rows have a new or very rare category, or a gap where few were seen."""
        return self._copies_kept(table).min(1) < IMPUTATIONS

    def groups(self, table: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return an index ``(N,)`` that is equal for rows with the same new or rare categories.

        ``codes`` come from ``Columns.category_codes``. A row in which a numeric value is imputed
        gets an index of its own.
        """
        is_unfamiliar = self._copies_kept(self.recoded(table)) < IMPUTATIONS
        row_keys = np.where(is_unfamiliar[:, ~self.categorical].any(1), np.arange(len(table)), -1)
        keys = np.column_stack([row_keys, np.where(is_unfamiliar[:, self.categorical], codes, -2)])
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()

    def imputed(self, table: np.ndarray) -> np.ndarray:
        """Return ``IMPUTATIONS`` consecutive copies of each row, with imputed values.

        They replace new or very rare categories, and gaps in columns that had few in training.
        """
        is_kept = np.arange(IMPUTATIONS)[:, None] < self._copies_kept(table)[:, None]
        return np.where(is_kept, table[:, None], self.fillings).reshape(-1, table.shape[1])

    def over_imputations(
        self, function: Callable[[Tensor], Tensor], table: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of ``function(features)`` over each row's imputations.

        A row with nothing to impute is evaluated once, and has a variance of 0.
        """
        table = self.recoded(table)
        means = []
        variances = []
        step = rows_per_chunk(IMPUTATIONS * (IMPUTATIONS + table.shape[1]))
        for start in range(0, len(table), step):
            rows = table[start : start + step]
            new = self.unfamiliar(rows)
            values = function(self(np.concatenate([rows[~new], self.imputed(rows[new])])))
            familiar, imputed = values.tensor_split([int((~new).sum())])
            imputed = imputed.unflatten(0, (int(new.sum()), IMPUTATIONS))
            mean = imputed.mean(1)
            variance = (imputed - mean.unsqueeze(1)).square().sum(1) / (IMPUTATIONS - 1)
            places = torch.from_numpy(new.argsort(kind="stable").argsort())
            means.append(torch.cat([familiar, mean])[places])
            variances.append(torch.cat([torch.zeros_like(familiar), variance])[places])
        return torch.cat(means), torch.cat(variances)


def _one_hot(codes: np.ndarray, least: int) -> np.ndarray:
    """Return each category's one-hot column, counted from 1, or 0 if it has none.

    Categories with fewer than ``least`` rows share a column.
    """
    encoder = OneHotEncoder(drop="if_binary", max_categories=_MOST_LEVELS, min_frequency=least)
    flags = encoder.fit(codes[:, None]).transform(np.arange(codes.max() + 1)[:, None])
    return (flags @ np.arange(1, flags.shape[1] + 1)).astype(np.int8)


def _mean_targets(codes: np.ndarray, target: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Target-encode the categorical columns ``codes`` ``(N, C)``.

    Return each column's means by category, and each row's means ``(N, C)`` from the other folds.
    """
    # Normal scores, so that no skew or outlier decides a category's mean.
    ranks = stats.rankdata(target, nan_policy="omit")
    scores = np.nan_to_num(special.ndtri((ranks - 0.5) / np.isfinite(ranks).sum()))
    encoder = TargetEncoder(target_type="continuous")
    by_row = np.empty(codes.shape)
    codes = codes.astype(int)
    least = least_rows_kept(len(codes))

    # A rare category's mean would give its labels away, so it gets the mean of all rows.
    is_rare = [np.bincount(column, np.isfinite(target)) < least for column in codes.T]
    for rest, fold in KFold(min(10, len(codes))).split(codes):
        by_row[fold] = encoder.fit(codes[rest], scores[rest]).transform(codes[fold])
    by_row[np.column_stack([rare[column] for rare, column in zip(is_rare, codes.T)])] = 0
    means = encoder.fit(codes, scores).encodings_
    return [np.where(rare, 0, column_means) for rare, column_means in zip(is_rare, means)], by_row


def _imputation_values(column: np.ndarray, sign: float) -> np.ndarray:
    """Return the values to impute in a column: evenly spaced quantiles, or categories.

    For a numeric column, ``sign`` is 1 or -1, and puts the quantiles in rising or falling order. It
    is 0 for a categorical column, whose categories all count alike, however rare.
    """
    if sign:
        present = column[~np.isnan(column)]
        values = sign * np.sort(sign * present)
    else:
        values = np.unique(column)
    return values[(2 * np.arange(IMPUTATIONS) + 1) * len(values) // (2 * IMPUTATIONS)]
