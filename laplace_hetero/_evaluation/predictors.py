"""The objects that predict, behind one interface, and their predictions for held-out rows."""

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
from .._network.batches import EMPTY_LOADER, Batch, BatchFormat, Loader, observed
from .._training.regressor import HeteroscedasticLaplaceRegressor


class Predicts(Protocol):
    def predict_distribution(self, x: Any, /) -> HeteroscedasticPredictive: ...


class Preprocessed:
    """The estimator at the end of a scikit-learn ``Pipeline``, behind the earlier steps."""

    def __init__(self, steps: Any, estimator: Predicts) -> None:
        self.steps = deepcopy(steps)
        self.estimator = copy(estimator)

    def predict_distribution(self, x: object) -> HeteroscedasticPredictive:
        return self.estimator.predict_distribution(self.steps.transform(x))


def predictor_of(source: Any) -> Predicts:
    """Return what makes the linearized predictions of a regressor, a pipeline or a search."""
    if isinstance(source, HeteroscedasticLaplaceRegressor):
        return source.fitted_laplace()
    if hasattr(source, "predict_distribution"):
        return source
    if hasattr(source, "best_estimator_"):
        return predictor_of(source.best_estimator_)
    if hasattr(source, "named_steps"):
        last = predictor_of(source[-1])
        return Preprocessed(source[:-1], last) if len(source) > 1 else last
    raise ValueError(
        f"A {type(source).__name__} gives no split of the variance. Pass a fitted "
        '`Laplace(model, likelihood="heteroscedastic_regression")`, regressor or estimator.'
    )


def was_calibrated(predictor: Predicts) -> bool:
    """Return whether held-out rows have already set the predictor's scale and tails."""
    if isinstance(predictor, ErrorBars):
        return predictor.networks.noise is not None
    return isinstance(predictor, Preprocessed) or hasattr(predictor, "members_")


class HeldOut(NamedTuple):
    """A batch's prediction, targets without NaN, weights of their shape, and input."""

    prediction: HeteroscedasticPredictive
    y: Tensor
    weight: Tensor
    x: Any


def held_out_predictions(
    predictor: Predicts, loader: Loader, batches: BatchFormat | None = None
) -> Iterator[HeldOut]:
    """Predict each batch of a loader, in the form that the predictor's own ``fit`` takes."""
    if batches is None and isinstance(predictor, HeteroLaplace | ErrorBars):
        batches = predictor.fitted_model.network.batches
    for x, y, weight in (
        _tables(predictor, loader) if batches is None else batches.read_checked(loader)
    ):
        with torch.no_grad():
            prediction = predictor.predict_distribution(x)
        y, weight = observed(y, weight, prediction.mean)
        yield HeldOut(prediction, y, torch.ones_like(y) if weight is None else weight, x)


def _tables(predictor: Any, loader: Loader) -> Iterator[Batch]:
    """Read the estimator's batches, whose inputs are its own to check."""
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
        weight = None if weights is None else as_like(in_order(weights, names), like)
        labels.append(Batch(torch.arange(len(y), device="cpu"), y, weight))
    # Rows of weight 0 stay in, as any kind of table is hard to index.
    for _ in BatchFormat().read_checked(labels):
        pass
    return (batch._replace(x=table[0]) for batch, table in zip(labels, tables))


def as_pandas(values: Any) -> Any:
    """Return a frame or a column of polars or Arrow as one of pandas, and all else as it is."""
    # Looked up on the type, since a DataFrame's attributes include its columns.
    return values.to_pandas() if hasattr(type(values), "to_pandas") else values


def in_order(values: Any, names: list[object] | None) -> Any:
    """Return a frame of targets as an array, with its columns in the order that ``fit`` saw."""
    values = as_pandas(values)
    if not hasattr(values, "columns"):
        return values
    names = list(values.columns) if names is None else names
    if sorted(map(str, values.columns)) != sorted(map(str, names)):
        raise ValueError(
            f"The targets have the columns {list(values.columns)}, but the estimator was fitted "
            f"on {list(names)}. Pass those."
        )
    return values[list(names)].to_numpy(float, na_value=float("nan"))


def labelled(y: Any) -> Any:
    """Return where targets are not missing, in a form that can be their weight."""
    if isinstance(y, Tensor):
        return ~y.isnan()
    y = as_pandas(y)
    return y.notna() if hasattr(y, "notna") and y.ndim == 2 else ~np.isnan(np.asarray(y, float))
