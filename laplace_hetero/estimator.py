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
from ._tables.modes import own_settings
from ._tables.preparation import prepare
from ._tables.rows import merged
from ._tables.targets import support_of
from ._tables.training import Plan, train_members
from ._tables.wild import without_wild

__all__ = ["HeteroscedasticMLPRegressor", "crps_scorer"]

_ARCHITECTURES = (24,), (16, 16), (10, 10, 10), (12, 12, 12)
_FEWER = "Use fewer features, such as `TruncatedSVD` gives, or narrower `architectures`."


class HeteroscedasticMLPRegressor(Stored, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """An ensemble of networks that takes a table as it comes, and gives calibrated error bars.

    Columns may hold numbers, text, categories, booleans, dates and gaps. Targets may be skewed,
    bounded or counts. It answers in the original units, and needs no validation set.

    Parameters
    ----------
    architectures : sequence of sequence of int
        The widths of the hidden layers, for each of the narrow networks, which are trained by
        evidence.
    hessian_structure : {"auto", "full", "kron"}
        As in ``train_by_evidence``. All the narrow networks take the route of the largest.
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
        The route of the narrow networks.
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
        """Train, and return ``self``. After a failure, the earlier fit stays as it was.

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
        with own_settings(), advising(_FEWER):
            twin._fit(as_pandas(X), as_pandas(y), sample_weight)
        self.__dict__ = twin.__dict__
        return self

    def _plan(self) -> Plan:
        shapes = _checked_architectures(self.architectures)
        if not isinstance(self.max_rounds, Integral) or int(self.max_rounds) < 1:
            raise ValueError(f"`max_rounds` must be a positive integer, not {self.max_rounds!r}.")
        if (extra := self.extra_members) not in ("auto", True, False):
            raise ValueError(f'`extra_members` must be "auto", True or False, not {extra!r}.')
        return Plan(
            architectures=shapes,
            hessian_structure=self.hessian_structure,
            max_rounds=self.max_rounds,
            extra_members=shapes == _ARCHITECTURES if extra == "auto" else bool(extra),
            n_jobs=self.n_jobs,
            progress_bar=self.progress_bar,
        )

    def _fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None) -> None:
        plan = self._plan()
        table = as_table(X)
        validate_data(self, X, y, skip_check_array=True)
        self.target_names_in_ = list(y.columns) if isinstance(y, pd.DataFrame) else None
        names = self.target_names_in_ or [getattr(y, "name", None) or "y"]
        targets = _targets(y)
        weight = _weights(sample_weight, len(table))
        check_consistent_length(table, targets)
        self._one_target = targets.ndim == 1
        targets = targets.reshape(len(targets), -1)
        names = names if len(names) == targets.shape[1] else list(range(targets.shape[1]))
        _check_targets(targets[weight > 0], names)
        labels = y.index if isinstance(y, pd.Series | pd.DataFrame) else pd.RangeIndex(len(table))
        if not (kept := (weight > 0) & ~np.isnan(targets).all(1)).all():
            table = table[kept]
            targets = targets[kept]
            weight = weight[kept]
            labels = labels[kept]

        _check_effective_rows(weight)
        self._columns = Columns(table)
        x = self._columns.learn(table)
        categorical = self._columns.categorical
        targets = with_true_zeros(without_wild(x, targets, names, labels))
        distinct = merged(x, targets, weight, warn=False)[0]
        ends = support_of(targets[distinct], self.support)
        exact, others = fit_exact_values(x, categorical, targets, weight, ends)

        state = self.random_state
        state = np.random.RandomState() if state is None else check_random_state(state)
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

    def _predict(self, X: ArrayLike, apart: bool) -> list[HeteroscedasticPredictive]:
        check_is_fitted(self)
        with own_settings(), advising("Predict fewer rows at a time."):
            table = as_table(X := as_pandas(X))
            validate_data(self, X, reset=False, skip_check_array=True)
            model = self._model
            x = self._columns.read(table)
            if isinstance(model, Ensemble):  # Formats 2 and 3.
                members = Members(model.kinds, model.weights, model.noise_weights)
                return model.predict(x, partial(members.opinions, apart=apart), apart)
            if isinstance(model, GaussianMixture):  # Format 1.
                return model.predict(x, apart)
            return model.predict(x, self._columns.category_codes(table), apart)

    def predict_members(self, X: ArrayLike) -> list[HeteroscedasticPredictive]:
        """Return each member's own predictive, with batch shape ``(N, K)``."""
        return self._predict(X, True)

    def predict_distribution(self, X: ArrayLike) -> HeteroscedasticPredictive:
        """Return the ensemble's predictive, with batch shape ``(N, K)``, also for one target.

        Its aleatoric variance is the labels' estimated noise, and the rest is epistemic.
        """
        return self._predict(X, False)[0]

    def _like_y(self, values: Tensor) -> np.ndarray:
        return (values.squeeze(1) if self._one_target else values).numpy()

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Return the mean, and on request the total standard deviation, in the shape of ``y``."""
        prediction = self.predict_distribution(X)
        mean = self._like_y(prediction.mean)
        return (mean, self._like_y(prediction.stddev)) if return_std else mean

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean's R², averaged over the targets. As in ``fit``, several may have gaps."""
        y = in_order(y, getattr(self, "target_names_in_", None))
        if np.ndim(gaps := np.asarray(pd.isna(y))) < 2 or not gaps.any():
            return super().score(X, _targets(y) if hasattr(y, "iloc") else y, sample_weight)
        counts = _weights(sample_weight, len(gaps)) * ~gaps.T
        columns = zip(np.nan_to_num(_targets(y).T), self.predict(X).T, counts)
        return float(np.mean([r2_score(a, b, sample_weight=w) for a, b, w in columns if w.any()]))

    def predict_interval(self, X: ArrayLike, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the central interval ``(lower, upper)``, each in the shape of ``y``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix
            As in ``fit``.
        level : float
            The probability that it holds, strictly between 0 and 1.
        """
        with own_settings():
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
            Their probabilities.
        """
        levels = np.asarray(quantiles, np.float64)
        prediction = self.predict_distribution(X)
        with own_settings():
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
        Fitted. It may end a ``Pipeline``.
    X, y : array-like
        Held-out rows. NaN targets do not count.
    sample_weight : array-like, optional
        The rows' weights, ``(N,)``. Under metadata routing, the scorer asks for them.
    """
    y = as_pandas(y)
    known = pd.notna(y if isinstance(y, pd.DataFrame) else np.asarray(y))
    counts = (known.T * _weights(sample_weight, len(known))).T
    ((prediction, values, weight, _),) = held_out_predictions(
        predictor_of(estimator),
        [Batch(X, y, counts)],
    )
    return -float((weight * prediction.crps(values)).sum() / weight.sum())


def _scorer_request() -> MetadataRequest:
    request = MetadataRequest(owner="crps_scorer")
    request.score.add_request(param="sample_weight", alias=True)
    return request


vars(crps_scorer)["get_metadata_routing"] = _scorer_request


def _targets(y: ArrayLike) -> np.ndarray:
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
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1.0 if sample_weight is None else sample_weight)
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
    weight = weight / weight.max()
    effective = weight.sum() ** 2 / (weight @ weight)
    if effective < min(LEAST_ROWS, len(weight) / 4):
        raise ValueError(
            f"A few rows have most of the `sample_weight`, so the {len(weight):,} rows count as "
            f"{effective:.0f}, too few to calibrate on. Cap the largest weights, or add such rows."
        )


def _check_targets(y: np.ndarray, names: list[object]) -> None:
    for name, column in zip(names, y.T):
        gaps = np.isnan(column)
        if np.isinf(column).any() or gaps.all() or (gaps.any() and len(names) == 1):
            raise ValueError(
                f"Target {name!r} holds NaN or infinity. Drop those rows, or give them a "
                "`sample_weight` of 0. Only some of several targets may have gaps, as NaN."
            )


def _checked_architectures(architectures: Any) -> tuple[tuple[int, ...], ...]:
    def sound(widths: Any) -> bool:
        return np.iterable(widths) and all(isinstance(w, Integral) and int(w) > 0 for w in widths)

    listed = list(architectures) if np.iterable(architectures) else []
    if not (listed and all(map(sound, listed))):
        raise ValueError(
            "`architectures` must give positive layer widths for each network, such as "
            f"[(32,), (16, 16)], not {architectures!r}."
        )
    return tuple(tuple(map(int, widths)) for widths in listed)
