"""From columns of numbers and category codes to the inputs of every member."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import special, stats
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from torch import Tensor

from .._math.memory import require, rows_per_chunk
from .scaling import Scaling, snapped, wild

WILD_RATIO = 8.0
SPAN = 8.0
# Beyond its training range, a standardized number levels off within this distance.
_REACH = 4.0
_MOST_LEVELS = 50
_LEAST_SEEN = 10
# A column with at least this many categories also gets their mean targets, for the first few.
_LEVELS_FOR_MEANS = 8
_MOST_MEANS = 4
# Fewer rows than this teach too little about a gap or a category.
_LEAST_ROWS = 5
FILLINGS = 16


def least_rows_kept(rows: int) -> int:
    """Return how many rows a category needs for its name and its mean target to be stored."""
    return min(_LEAST_ROWS, max(2, rows // 50))


class Features:
    """Encodes rows as numbers, mean targets of categories, flags of gaps, and one-hot columns.

    It keeps what scikit-learn's encoders learn as plain arrays, which any version can unpickle.

    Attributes
    ----------
    n_numbers : int
        How many of the first features are numbers, and not flags.
    seen : list of numpy.ndarray, optional
        The codes that each categorical column had in training.
    """

    seen: list[np.ndarray] | None = None

    def __init__(self, categorical: np.ndarray, scaling: Scaling) -> None:
        self.categorical = categorical
        self.scaling = scaling

    def fit(self, table: np.ndarray, y: np.ndarray, random: np.random.Generator) -> Tensor:
        """Learn the encoding, and return these rows' features in float32.

        Each row's mean targets come from other rows. ``y`` is ``(N, K)``, with NaN for gaps.
        """
        self.seen = [np.unique(column) for column in table[:, self.categorical].T]
        table = self.recoded(table)
        z = snapped(self.scaling(table[:, ~self.categorical]))
        codes = table[:, self.categorical]
        self.gaps = np.isnan(table).sum(0) >= _LEAST_ROWS
        self.low, self.high = np.zeros((2, z.shape[1]))
        for index in np.flatnonzero(self.scaling.varies):
            usual = z[~wild(z[:, index], WILD_RATIO), index]
            self.low[index] = np.nanmin(usual)
            self.high[index] = np.nanmax(usual)
        self.fills = ~self.gaps
        signs = np.zeros(table.shape[1])
        self.fills[~self.categorical] &= self.scaling.varies
        signs[~self.categorical] = np.sign(self.scaling.scale)
        self.fillings = np.zeros((FILLINGS, table.shape[1]))
        for index in np.flatnonzero(self.fills):
            self.fillings[:, index] = random.permutation(_fillings(table[:, index], signs[index]))

        least = min(_LEAST_SEEN, max(2, len(table) // 50))
        self.one_hot = [_one_hot(column, least) for column in codes.T]
        # How many of a row's versions keep its category: all, unless few rows have taught it.
        pairs = zip(self.one_hot, codes.astype(int).T)
        trust = [np.bincount(places[column])[places] / _LEAST_ROWS for places, column in pairs]
        self.kept_in = [(FILLINGS * own.clip(max=1) ** 2).astype(np.int8) for own in trust]
        many = np.flatnonzero(codes.max(0, initial=0) + 1 >= _LEVELS_FOR_MEANS)
        self.means: list[tuple[int, np.ndarray]] = []
        means = []
        for target in y.T[: _MOST_MEANS if len(many) else 0]:
            by_category, by_row = _mean_targets(codes[:, many], target)
            self.means += zip(many.tolist(), by_category)
            means += list(by_row.T)
        self.n_numbers = int(self.scaling.varies.sum()) + len(means)
        width = self.n_numbers + sum(int(places.max()) for places in self.one_hot)
        require(8 * len(table) * width, torch.device("cpu"), f"{width:,} encoded features", "")
        return self._assemble(z, codes.astype(int), means, np.float32)

    def recoded(self, table: np.ndarray) -> np.ndarray:
        """Return a table for the other methods, in which a category that training lacked is new."""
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
        missing = np.isnan(z)
        z = np.where(missing, 0, z)
        inside = z.clip(self.low, self.high)
        numbers = (inside + _REACH * np.tanh((z - inside) / _REACH))[:, self.scaling.varies]
        parts = [numbers, *(2 * own[:, None] for own in means)]
        parts.append(missing[:, self.gaps[~self.categorical]])
        for places, column in zip(self.one_hot, codes.T):
            parts.append(places[column, None] == np.arange(1, places.max() + 1))
        values: np.ndarray = np.concatenate(parts, 1, dtype=dtype)
        return torch.from_numpy(values if values.shape[1] else np.zeros((len(z), 1), dtype))

    def __call__(self, table: np.ndarray) -> Tensor:
        """Return float64 features of rows that are familiar, or of their ``versions``."""
        codes = table[:, self.categorical].astype(int)
        means = [by_category[codes[:, index]] for index, by_category in self.means]
        return self._assemble(self.scaling(table[:, ~self.categorical]), codes, means, np.float64)

    def beyond(self, table: np.ndarray) -> np.ndarray:
        """Return how far each number lies outside its training range, in standard deviations."""
        z = snapped(self.scaling(table[:, ~self.categorical]))
        result = np.zeros(table.shape)
        result[:, ~self.categorical] = np.nan_to_num(np.abs(z - z.clip(self.low, self.high)))
        return result

    def _versions_kept(self, table: np.ndarray) -> np.ndarray:
        kept = np.where(np.isnan(table) & self.fills, 0, FILLINGS)
        for index, counts in zip(np.flatnonzero(self.categorical), self.kept_in):
            new = np.isnan(column := table[:, index])
            kept[:, index] = np.where(new, 0, counts[np.where(new, 0, column).astype(int)])
        return kept

    def unfamiliar(self, table: np.ndarray) -> np.ndarray:
        """Return which rows have a new or very rare category, or a gap where few were seen."""
        return self._versions_kept(table).min(1) < FILLINGS

    def groups(self, table: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return a number for each row, which rows with the same unfamiliar categories share.

        ``codes`` tell the new categories apart. A gap in a number is the row's own.
        """
        cells = self._versions_kept(self.recoded(table)) < FILLINGS
        own = np.where(cells[:, ~self.categorical].any(1), np.arange(len(table)), -1)
        keys = np.column_stack([own, np.where(cells[:, self.categorical], codes, -2)])
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()

    def versions(self, table: np.ndarray) -> np.ndarray:
        """Return ``FILLINGS`` versions of each row, with values from training for what is new."""
        own = np.arange(FILLINGS)[:, None] < self._versions_kept(table)[:, None]
        return np.where(own, table[:, None], self.fillings).reshape(-1, table.shape[1])

    def over_versions(
        self, function: Callable[[Tensor], Tensor], table: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of a function of the features, over each row's versions.

        A familiar row has one version.
        """
        table = self.recoded(table)
        means = []
        variances = []
        step = rows_per_chunk(FILLINGS * (FILLINGS + table.shape[1]))
        for start in range(0, len(table), step):
            rows = table[start : start + step]
            new = self.unfamiliar(rows)
            values = function(self(np.concatenate([rows[~new], self.versions(rows[new])])))
            familiar, versions = values.tensor_split([int((~new).sum())])
            versions = versions.unflatten(0, (int(new.sum()), FILLINGS))
            mean = versions.mean(1)
            variance = (versions - mean.unsqueeze(1)).square().sum(1) / (FILLINGS - 1)
            places = torch.from_numpy(new.argsort(kind="stable").argsort())
            means.append(torch.cat([familiar, mean])[places])
            variances.append(torch.cat([torch.zeros_like(familiar), variance])[places])
        return torch.cat(means), torch.cat(variances)


def _one_hot(codes: np.ndarray, least: int) -> np.ndarray:
    """Return each category's one-hot column, counted from 1, or 0 if it has none."""
    encoder = OneHotEncoder(drop="if_binary", max_categories=_MOST_LEVELS, min_frequency=least)
    flags = encoder.fit(codes[:, None]).transform(np.arange(codes.max() + 1)[:, None])
    return (flags @ np.arange(1, flags.shape[1] + 1)).astype(np.int8)


def _mean_targets(codes: np.ndarray, target: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each column's means by category, and each row's means from the other folds."""
    # Normal scores, so that no skew or outlier decides a category's mean.
    ranks = stats.rankdata(target, nan_policy="omit")
    scores = np.nan_to_num(special.ndtri((ranks - 0.5) / np.isfinite(ranks).sum()))
    encoder = TargetEncoder(target_type="continuous")
    by_row = np.empty(codes.shape)
    codes, least = codes.astype(int), least_rows_kept(len(codes))
    # A rare category's mean would give its labels away, so it gets the mean of all rows.
    is_rare = [np.bincount(column, np.isfinite(target)) < least for column in codes.T]
    for rest, fold in KFold(min(10, len(codes))).split(codes):
        by_row[fold] = encoder.fit(codes[rest], scores[rest]).transform(codes[fold])
    by_row[np.column_stack([rare[column] for rare, column in zip(is_rare, codes.T)])] = 0
    means = encoder.fit(codes, scores).encodings_
    return [np.where(rare, 0, own) for rare, own in zip(is_rare, means)], by_row


def _fillings(column: np.ndarray, sign: float) -> np.ndarray:
    """Return a number's quantiles. For a sign of 0, return categories, however rare."""
    values = sign * np.sort(sign * column[~np.isnan(column)]) if sign else np.unique(column)
    return values[(2 * np.arange(FILLINGS) + 1) * len(values) // (2 * FILLINGS)]
