"""Finds the predictor inside a regressor, pipeline or search, and runs it on held-out rows."""

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._calibration.error_bars import ErrorBars
from .._host.base import HeteroLaplace
from .._math.arguments import as_like
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import EMPTY_LOADER, Batch, BatchFormat, Loader, targets_and_weights
from .._training.regressor import HeteroscedasticLaplaceRegressor


class Predicts(Protocol):
    """Any object that maps an input to a ``HeteroscedasticPredictive``."""

    def predict_distribution(self, x: Any, /) -> HeteroscedasticPredictive: ...


class Preprocessed:
    """A predictor made of a scikit-learn ``Pipeline``'s transforms and its final estimator."""

    def __init__(self, steps: Any, estimator: Predicts) -> None:
        self.steps = deepcopy(steps)
        self.estimator = copy(estimator)

    def predict_distribution(self, x: object) -> HeteroscedasticPredictive:
        return self.estimator.predict_distribution(self.steps.transform(x))


def predictor_of(source: Any) -> Predicts:
    """Return the object whose ``predict_distribution`` makes the predictions of ``source``.

    That is a regressor's Laplace object, a search's best estimator, a wrapped pipeline, or
    ``source`` itself.
    """
    if isinstance(source, HeteroscedasticLaplaceRegressor):
        return source.fitted_laplace()
    if hasattr(source, "predict_distribution"):
        return source
    if hasattr(source, "best_estimator_"):
        return predictor_of(source.best_estimator_)
    if hasattr(source, "named_steps"):
        last = predictor_of(source[-1])
        if len(source) > 1:
            return Preprocessed(source[:-1], last)
        return last
    raise ValueError(
        f"A {type(source).__name__} gives no split of the variance. Pass a fitted "
        '`Laplace(model, likelihood="heteroscedastic_regression")`, regressor or estimator.'
    )


def was_calibrated(predictor: Predicts) -> bool:
    """Return whether held-out rows have already set the predictor's scale and tails."""
    if isinstance(predictor, ErrorBars):
        return predictor.networks.noise is not None
    return isinstance(predictor, Preprocessed) or hasattr(predictor, "members_")


class PredictedBatch(NamedTuple):
    """One held-out batch and its prediction.

    ``y`` has no NaN, and ``weight`` has the shape of ``y`` and is 0 where a label is missing.
    """

    prediction: HeteroscedasticPredictive
    y: Tensor
    weight: Tensor
    x: Any


def held_out_predictions(
    predictor: Predicts, loader: Loader, batches: BatchFormat | None = None
) -> Iterator[PredictedBatch]:
    """Predict each batch of a loader, and yield it with its labels and weights.

    ``batches`` says how to read the loader. By default it is read as the predictor's ``fit`` would.
    """
    if batches is None and isinstance(predictor, HeteroLaplace | ErrorBars):
        batches = predictor.fitted_model.network.batches
    checked = _table_batches(predictor, loader) if batches is None else batches.read_checked(loader)
    for x, y, weight in checked:
        with torch.no_grad():
            prediction = predictor.predict_distribution(x)
        y, weight = targets_and_weights(y, weight, prediction.mean)
        yield PredictedBatch(prediction, y, weight, x)


def _table_batches(predictor: Any, loader: Loader) -> Iterator[Batch]:
    """Read ``(X, y)`` pairs for the estimator, with the labels and weights as checked tensors.

    The inputs pass through unchanged, since the estimator checks them itself.
    """
    tables: list[Any] = list(loader)
    if not all(
        isinstance(t, Batch) or (isinstance(t, tuple | list) and len(t) == 2) for t in tables
    ):
        raise ValueError("Pass the held-out rows as a list of pairs, such as `[(X, y)]`.")
    if not tables:
        raise ValueError(EMPTY_LOADER)

    while isinstance(predictor, Preprocessed):
        predictor = predictor.estimator
    names = getattr(predictor, "target_names_in_", None)
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    labels = []
    for table in tables:
        _, targets, weights = Batch(*table)
        y = as_like(in_order(targets, names), like)
        weight = None
        if weights is not None:
            weight = as_like(in_order(weights, names), like)
        labels.append(Batch(torch.arange(len(y), device="cpu"), y, weight))

    # This pass only checks. Its batches lack the rows of weight 0, which cannot be dropped from
    # every kind of table.
    for _ in BatchFormat().read_checked(labels):
        pass
    return (batch._replace(x=table[0]) for batch, table in zip(labels, tables))


def as_pandas(values: Any) -> Any:
    """Convert a polars or Arrow frame or column to pandas, and return anything else unchanged."""
    # Looked up on the type, since a DataFrame's attributes include its columns.
    if hasattr(type(values), "to_pandas"):
        return values.to_pandas()
    return values


def in_order(values: Any, names: list[object] | None) -> Any:
    """Return a frame of targets as an array, with its columns in the order that ``fit`` saw."""
    values = as_pandas(values)
    if not hasattr(values, "columns"):
        return values
    if names is None:
        names = list(values.columns)
    if sorted(map(str, values.columns)) != sorted(map(str, names)):
        raise ValueError(
            f"The targets have the columns {list(values.columns)}, but the estimator was fitted "
            f"on {list(names)}. Pass those."
        )
    return values[list(names)].to_numpy(float, na_value=float("nan"))


def labelled(y: Any) -> Any:
    """Return a mask of the labels that are not missing, to serve as their 0/1 weights.

    It is a tensor for a tensor, a DataFrame for a frame, and otherwise an array.
    """
    if isinstance(y, Tensor):
        return ~y.isnan()
    y = as_pandas(y)
    if hasattr(y, "notna") and y.ndim == 2:
        return y.notna()
    return ~np.isnan(np.asarray(y, float))
