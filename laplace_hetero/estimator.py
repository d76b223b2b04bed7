"""A scikit-learn estimator for tables. It needs the ``sklearn`` extra."""

from copy import copy
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    check_random_state,
    validate_data,
)
from torch import Tensor

from ._calibration.folds import LEAST_ROWS
from ._evaluation.predictors import as_pandas, held_out_predictions, in_order, predictor_of
from ._math.memory import advising
from ._math.predictive import HeteroscedasticPredictive
from ._network.batches import Batch
from ._pickles import Stored, opened
from ._storage.estimator_1 import GaussianMixture
from ._storage.estimator_3 import Ensemble
from ._tables.column_types import target_numbers
from ._tables.columns import Columns, as_table
from ._tables.errors import with_errors
from ._tables.exact_values import fit_exact_values, with_true_zeros
from ._tables.members import Members
from ._tables.model import TableModel, with_zero_as_end
from ._tables.modes import estimator_settings
from ._tables.preparation import prepare
from ._tables.rows import merge_duplicates
from ._tables.targets import target_bounds
from ._tables.training import Plan, train_members
from ._tables.wild import without_wild

__all__ = ["HeteroscedasticMLPRegressor", "crps_scorer"]

# The default hidden widths of the narrow networks.
_ARCHITECTURES = (24,), (16, 16), (10, 10, 10), (12, 12, 12)
# The advice when `fit` runs out of memory.
_FEWER = "Use fewer features, such as `TruncatedSVD` gives, or narrower `architectures`."


class HeteroscedasticMLPRegressor(Stored, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """An ensemble of networks that takes a table as it comes, and gives calibrated error bars.

    Columns may hold numbers, text, categories, booleans, dates and gaps. Targets may be skewed,
    bounded or counts. It answers in the original units, and needs no validation set. The Notes
    give the rules for columns, weights, the support and the choice of members.

    Parameters
    ----------
    architectures : sequence of sequence of int
        The widths of the hidden layers, for each of the narrow networks, which are trained by
        evidence.
    hessian_structure : {"auto", "full", "kron"}
        As in ``train_by_evidence``. Under "auto", the largest narrow network decides for all.
    max_rounds : int
        The most rounds of training for each network.
    random_state : int, numpy.random.RandomState or None
        Seeds the folds, the weights and the batches. No global generator is read or advanced.
    progress_bar : bool
        Whether to show progress.
    support : "auto", pair or sequence of pairs
        The targets' ``(lower, upper)`` ends, with None for an open one. "auto" takes an extreme
        value at which rows pile up, or else zero if the data show that the targets stop there.
    extra_members : "auto" or bool
        Whether eight wide networks and a linear model compete with the narrow networks, which are
        then trained only where they help. "auto" is True for the default ``architectures``.
    n_jobs : int, optional
        How many members to train at once, in threads; -1 takes all cores.

    Attributes
    ----------
    members_ : list
        Each member's Laplace object; a narrow network's has its ``history``. They work on internal
        features and units, so predict with ``predict_members``.
    weights_ : numpy.ndarray
        Each member's weight in the predicted location.
    support_ : numpy.ndarray
        Each target's lower and upper end, ``(K, 2)``.
    target_names_in_ : list or None
        The columns of ``y``, if that was a DataFrame.
    hessian_structure_ : str
        The structure with which the narrow networks are trained, "full" or "kron".

    Notes
    -----
    **Tables.** `X` may be a pandas, polars or Arrow frame, an array, or a list of rows. Polars and
    Arrow frames are converted by their own `to_pandas`, which needs `pyarrow`. A sparse matrix is
    made dense, or refused if that would not fit in memory. Infinities are refused, as are columns
    in another order than `fit` saw. The estimator works on the CPU, whatever torch's default device
    is. Once fitted, it keeps the names of all but the rare categories and a few dozen quantiles of
    each number, but no rows.

    **Columns.** Each column is encoded according to what it holds.

    - Numbers and booleans, also nullable ones, are standardized. Extreme outliers, and values
      beyond the training range, level off.
    - Text and categories become up to 50 one-hot columns, with the rarer categories pooled in one.
      A column with at least 8 categories also gets their cross-fitted mean target, for up to four
      targets.
    - Dates become the time, the weekday, the time of day and the season, in the time zone that
      `fit` saw. Durations and times of day become a number.
    - Gaps get a flag among numbers, and are one more category among categories. Marks such as `?`
      among numbers or dates are read as gaps, with a warning.
    - For a new category, or a gap in a number that had fewer than five gaps in `fit`, the
      prediction is averaged over 16 values from training. Their disagreement widens the band.
    - A category of fewer than five rows counts as new at `predict`, since neither its name nor its
      mean is kept. Under 250 rows, that limit is 2% of the rows, and at least two.
    - Text or categories that differ in almost every row are ignored, with a warning.
    - A column with one value, up to rounding, is ignored, also where it differs later.

    **Text at `fit`.** Text that can be read in one way gives the same result as a clean column,
    also in a target. Text that can be read in two ways is refused, with the column's name and the
    argument of pandas that settles it. To keep codes from being parsed, use `astype("category")`.

    - `12,5`, `$1,200`, `12.5 kg`, `12%` and `(1.88)` are numbers. The last is negative.
    - `17/03/2024`, `Mar 17, 2024`, `20240317`, `2024-W11` and `2024Q1` are dates, `8:30 pm` is a
      time of day, and `6h 22m` is a duration.
    - Text with leading zeros, such as `02163`, is read as labels.
    - Labels that differ only in case or spaces, such as `"York"` and `"york "`, are one category.
      For labels of fewer than three letters, the case matters.
    - These are refused: dates whose day and month could be swapped, `Jan-24`, `1.878` or `1,878`
      where no value shows the decimal mark, mixed units or spellings, and values such as `65+`
      among numbers. With fewer than ten different values, such a column is read as labels.

    **Text at `predict`.** A column may have the spelling that `fit` saw, or hold clean numbers or
    dates.

    - After `fit` saw `12%`, a bare number is refused. Another unit or another spelling is refused
      too, and so is `1.800`, also as a number, where `fit` saw whole thousands.
    - `" york"` counts as `"York"`, and `1` as `"01"`, if only one known category fits. Among
      categories, `""` and `"nan"` count as a gap.
    - Words among numbers or dates are gaps if `fit` saw that column as text, and are refused
      otherwise.
    - A number that is many times too large or too small is used, with a warning about its scale.
      So is a column of ten or more rows that mostly lie far from the training range.

    Some mistakes cannot be seen. A spreadsheet's serial dates are ordinary numbers at `fit`, and a
    change of units goes unnoticed if the values stay near the training range.

    **Weights and copies.** `sample_weight` is relative: multiplying all weights changes nothing,
    and a weight of 0 drops the row.

    - Exact copies of a row count as its weight, so oversampling does not narrow the band. They
      count as separate measurements only where the same inputs also come with other targets.
    - A row's copies count at most five times as many as those of the `sqrt(N)`-th most copied row.
    - Uneven weights `w` count as fewer rows, namely `sum(w)^2 / sum(w^2)`. They are refused if that
      is both under 20 and under a quarter of the rows.

    **Support.** Intervals and draws keep to `support_`. If you know the ends, pass them, such as
    `support=(0, 1)` for proportions or `(None, None)` for none. Under "auto" there are two rules.

    - A target's least or greatest value is an end if rows pile up on it. That takes at least eight
      rows, at least 5% of all rows, and over half as many as the next value has.
    - Zero is an end if the labels come near it from one side, and the data show that they stop
      there: the members work on their logarithm, or the fit would expect at least five labels
      beyond zero.

    **Members.** By default, four narrow networks, eight wide networks and a linear model compete
    on held-out rows. The wide networks need 48 rows. The narrow networks take most of the time, and
    see at most 36 principal components of the features. They are left out in three cases.

    - There are more than 36 features, and either the components lose most of the variance or there
      are at most 72 rows.
    - They would be slow: `rows * (targets * weights)^2` exceeds `1e10` for the largest network. For
      one target, that takes from 11,000 rows with 36 features to some tens of thousands with few.
      For four targets, it takes about a twentieth of that.
    - They do not help: on the held-out rows they would get under a fifth of the weight. Beyond
      2,000 rows, the first of them decides that.

    If you pass other `architectures`, those networks are the whole ensemble, and see every feature.
    `extra_members=True` adds the other kinds, and with them the rules above. Without it, on 120 to
    about 1,000 rows, networks with more weights than rows get further folds so that enough rows are
    held out: the first two architectures are trained again, on up to four folds in all, and every
    fold's network is a member. Beyond 3,000 weights, narrow networks take the slower and less
    accurate Kronecker route.
    """

    def __init__(
        self,
        architectures: Any = _ARCHITECTURES,
        *,
        hessian_structure: str = "auto",
        max_rounds: int = 60,
        random_state: int | np.random.RandomState | None = None,
        progress_bar: bool = False,
        support: object = "auto",
        extra_members: bool | str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.architectures = architectures
        self.hessian_structure = hessian_structure
        self.max_rounds = max_rounds
        self.random_state = random_state
        self.progress_bar = progress_bar
        self.support = support
        self.extra_members = extra_members
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"support": "auto", "extra_members": "auto", "n_jobs": None} | opened(state)
        if "_x_units" in state:  # Format 1.
            x_units = state.pop("_x_units")
            y_units = state.pop("_y_units")
            state["_model"] = GaussianMixture(
                state["members_"], state["weights_"], x_units, y_units
            )
            state["_columns"] = Columns(np.zeros((1, state["n_features_in_"])))
            state["support_"] = np.tile([-np.inf, np.inf], (len(y_units.varies), 1))
        super().__setstate__(state)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the ensemble, and return ``self``. After a failure, an earlier fit stays as it was.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix
            The features, ``(N, D)``. A frame may be one of pandas, polars or Arrow.
        y : array-like
            The targets, ``(N,)`` or ``(N, K)``. Of several targets, some may be NaN.
        sample_weight : array-like, optional
            The rows' relative weights, ``(N,)``. A row of weight 0 is dropped, whatever it holds.
        """
        twin = copy(self)
        with estimator_settings(), advising(_FEWER):
            twin._fit(as_pandas(X), as_pandas(y), sample_weight)
        self.__dict__ = twin.__dict__
        return self

    def _plan(self) -> Plan:
        """Check the arguments that decide the training, and resolve ``extra_members="auto"``."""
        shapes = _checked_architectures(self.architectures)
        if not isinstance(self.max_rounds, Integral) or int(self.max_rounds) < 1:
            raise ValueError(f"`max_rounds` must be a positive integer, not {self.max_rounds!r}.")
        extra = self.extra_members
        if extra not in ("auto", True, False):
            raise ValueError(f'`extra_members` must be "auto", True or False, not {extra!r}.')
        if extra == "auto":
            extra = shapes == _ARCHITECTURES
        return Plan(
            architectures=shapes,
            hessian_structure=self.hessian_structure,
            max_rounds=self.max_rounds,
            extra_members=bool(extra),
            n_jobs=self.n_jobs,
            progress_bar=self.progress_bar,
        )

    def _read_training_data(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Check the data, learn its column types, and drop the rows without a weight or a label.

        Return the numeric table, the targets ``(N, K)`` with NaN for plainly wrong labels, and the
        weights.
        """
        table = as_table(X)
        validate_data(self, X, y, skip_check_array=True)
        self.target_names_in_ = list(y.columns) if isinstance(y, pd.DataFrame) else None
        names = self.target_names_in_ or [getattr(y, "name", None) or "y"]
        targets = _targets(y)
        weight = _weights(sample_weight, len(table))
        check_consistent_length(table, targets)

        self._one_target = targets.ndim == 1
        targets = targets.reshape(len(targets), -1)
        if len(names) != targets.shape[1]:
            names = list(range(targets.shape[1]))
        _check_targets(targets[weight > 0], names)

        row_names = pd.RangeIndex(len(table))
        if isinstance(y, pd.Series | pd.DataFrame):
            row_names = y.index
        kept = (weight > 0) & ~np.isnan(targets).all(1)
        if not kept.all():
            table = table[kept]
            targets = targets[kept]
            weight = weight[kept]
            row_names = row_names[kept]
        _check_effective_rows(weight)

        self._columns = Columns(table)
        x = self._columns.learn(table)
        return x, with_true_zeros(without_wild(x, targets, names, row_names)), weight

    def _fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None) -> None:
        """Fit in place. ``fit`` calls this on a copy, so that a failure changes nothing."""
        plan = self._plan()
        x, targets, weight = self._read_training_data(X, y, sample_weight)
        categorical = self._columns.categorical
        distinct = merge_duplicates(x, targets, weight, warn=False)[0]
        ends = target_bounds(targets[distinct], self.support)
        exact, others = fit_exact_values(x, categorical, targets, weight, ends)

        if self.random_state is None:
            state = np.random.RandomState()  # `check_random_state` would give the global one.
        else:
            state = check_random_state(self.random_state)
        random = np.random.default_rng(state.randint(2**31))
        features, encoding, rows = prepare(x, categorical, others, weight, ends, random)
        members, held_out, route = train_members(plan, rows, features.n_numbers, random)

        model = TableModel(features, encoding, members, exact)
        if held_out is not None:
            model = with_errors(model, held_out, rows)
        if isinstance(self.support, str):
            model = with_zero_as_end(model, x[distinct], targets[distinct])

        self._model: TableModel | Ensemble | GaussianMixture = model
        self.members_ = members.laplace_objects
        self.weights_ = members.member_weights.numpy()
        warp = model.targets.warp
        self.support_ = np.stack([warp.floor, warp.ceiling], 1)
        self.hessian_structure_ = route

    def _predict(self, X: ArrayLike, per_member: bool) -> list[HeteroscedasticPredictive]:
        """Return a list of predictive distributions for the table ``X``.

        It has one for each model in the ensemble if ``per_member``, and else only the ensemble's.
        """
        check_is_fitted(self)
        with estimator_settings(), advising("Predict fewer rows at a time."):
            X = as_pandas(X)
            table = as_table(X)
            validate_data(self, X, reset=False, skip_check_array=True)
            model = self._model
            x = self._columns.read(table)
            if isinstance(model, Ensemble):  # Formats 2 and 3.
                members = Members(model.kinds, model.weights, model.noise_weights)
                predictions = partial(members.predictions, per_member=per_member)
                return model.predict(x, predictions, per_member)
            if isinstance(model, GaussianMixture):  # Format 1.
                return model.predict(x, per_member)
            return model.predict(x, self._columns.category_codes(table), per_member)

    def predict_members(self, X: ArrayLike) -> list[HeteroscedasticPredictive]:
        """Return the predictive of each model in the ensemble, each with batch shape ``(N, K)``."""
        return self._predict(X, per_member=True)

    def predict_distribution(self, X: ArrayLike) -> HeteroscedasticPredictive:
        """Return the ensemble's predictive, with batch shape ``(N, K)``, also for one target.

        Its aleatoric variance is the labels' estimated noise, and the rest is epistemic.
        """
        return self._predict(X, per_member=False)[0]

    def _like_y(self, values: Tensor) -> np.ndarray:
        """Return ``values`` ``(N, K, ...)`` in NumPy, without axis 1 if ``fit`` got a 1-D ``y``."""
        if self._one_target:
            values = values.squeeze(1)
        return values.numpy()

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Return the mean, and on request the total standard deviation, in the shape of ``y``."""
        prediction = self.predict_distribution(X)
        mean = self._like_y(prediction.mean)
        if return_std:
            return mean, self._like_y(prediction.stddev)
        return mean

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predicted mean, averaged over the targets.

        As in ``fit``, some of several targets may be NaN. Those values do not count.
        """
        y = in_order(y, getattr(self, "target_names_in_", None))
        gaps = np.asarray(pd.isna(y))
        if gaps.ndim < 2 or not gaps.any():
            if hasattr(y, "iloc"):
                y = _targets(y)
            return super().score(X, y, sample_weight)

        counts = _weights(sample_weight, len(gaps)) * ~gaps.T
        columns = zip(np.nan_to_num(_targets(y).T), self.predict(X).T, counts)
        scores = [r2_score(true, mean, sample_weight=w) for true, mean, w in columns if w.any()]
        return float(np.mean(scores))

    def predict_interval(self, X: ArrayLike, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the central interval ``(lower, upper)``, each in the shape of ``y``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix
            As in ``fit``.
        level : float
            The probability that the interval holds the label, strictly between 0 and 1.
        """
        with estimator_settings():
            lower, upper = self.predict_distribution(X).interval(level)
        return self._like_y(lower), self._like_y(upper)

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Return quantiles in the shape of ``y``, with one more last axis for a sequence of them.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix
            As in ``fit``.
        quantiles : float or sequence of float
            The levels of the quantiles, between 0 and 1.
        """
        levels = np.asarray(quantiles, np.float64)
        prediction = self.predict_distribution(X)
        with estimator_settings():
            values = prediction.icdf(torch.tensor(levels).reshape(-1, 1, 1)).movedim(0, -1)
        result = self._like_y(values)
        return result.reshape(result.shape[:-1] + levels.shape)


def crps_scorer(
    estimator: BaseEstimator, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Return the negative mean CRPS, as ``scoring=crps_scorer`` in scikit-learn's searches.

    Parameters
    ----------
    estimator : HeteroscedasticMLPRegressor
        A fitted estimator, or a ``Pipeline`` that ends in one.
    X, y : array-like
        Held-out rows. NaN targets do not count.
    sample_weight : array-like, optional
        The rows' weights, ``(N,)``. Under metadata routing, the scorer asks for them.
    """
    y = as_pandas(y)
    labels = y if isinstance(y, pd.DataFrame) else np.asarray(y)
    known = pd.notna(labels)
    counts = (known.T * _weights(sample_weight, len(known))).T
    ((prediction, values, weight, _),) = held_out_predictions(
        predictor_of(estimator),
        [Batch(X, y, counts)],
    )
    return -float((weight * prediction.crps(values)).sum() / weight.sum())


def _scorer_request() -> MetadataRequest:
    """Return the request by which scikit-learn routes ``sample_weight`` to ``crps_scorer``."""
    request = MetadataRequest(owner="crps_scorer")
    request.score.add_request(param="sample_weight", alias=True)
    return request


vars(crps_scorer)["get_metadata_routing"] = _scorer_request


def _targets(y: ArrayLike) -> np.ndarray:
    """Return ``y`` as a float array ``(N,)`` or ``(N, K)``, with any text in a frame parsed."""
    if isinstance(y, pd.Series | pd.DataFrame):
        parsed = [target_numbers(name, values) for name, values in pd.DataFrame(y).items()]
        y = parsed[0] if isinstance(y, pd.Series) else np.column_stack(parsed)
    return check_array(
        y,
        dtype=float,
        ensure_2d=False,
        ensure_all_finite=False,
        ensure_min_samples=2,
        input_name="y",
    )


def _weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    """Return one checked float64 weight for each of the ``rows``; by default, ones."""
    if sample_weight is None:
        sample_weight = 1.0
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weight = np.asarray(sample_weight, np.float64)
    if weight.shape != (rows,) or not (np.isfinite(weight) & (weight >= 0)).all():
        raise ValueError(
            f"`sample_weight` must hold one finite, non-negative number for each of the {rows} "
            f"rows. It has the shape {weight.shape}."
        )
    if not weight.any():
        raise ValueError("Every sample weight is zero. Give some rows a positive weight.")
    return weight


def _check_effective_rows(weight: np.ndarray) -> None:
    """Raise if uneven weights leave too small an effective sample size to calibrate on."""
    weight = weight / weight.max()
    effective = weight.sum() ** 2 / (weight @ weight)
    if effective < min(LEAST_ROWS, len(weight) / 4):
        raise ValueError(
            f"A few rows have most of the `sample_weight`, so the {len(weight):,} rows count as "
            f"{effective:.0f}, too few to calibrate on. Cap the largest weights, or add such rows."
        )


def _check_targets(y: np.ndarray, names: list[object]) -> None:
    """Raise if a target holds an infinity or only NaN, or if a lone target holds any NaN."""
    for name, column in zip(names, y.T):
        gaps = np.isnan(column)
        if np.isinf(column).any() or gaps.all() or (gaps.any() and len(names) == 1):
            raise ValueError(
                f"Target {name!r} holds NaN or infinity. Drop those rows, or give them a "
                "`sample_weight` of 0. Only some of several targets may have gaps, as NaN."
            )


def _checked_architectures(architectures: Any) -> tuple[tuple[int, ...], ...]:
    """Return the hidden widths as tuples of ints, or raise unless all are positive integers."""

    def is_valid(widths: Any) -> bool:
        return np.iterable(widths) and all(isinstance(w, Integral) and int(w) > 0 for w in widths)

    listed = list(architectures) if np.iterable(architectures) else []
    if not (listed and all(map(is_valid, listed))):
        raise ValueError(
            "`architectures` must give positive layer widths for each network, such as "
            f"[(32,), (16, 16)], not {architectures!r}."
        )
    return tuple(tuple(map(int, widths)) for widths in listed)
