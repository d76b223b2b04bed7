"""Predictions of an estimator that was pickled in format 1: a mixture of Gaussian networks."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._math.builders import from_members
from .._math.predictive import HeteroscedasticPredictive


class Units:
    """A stored standardization of each column. A constant column becomes zero."""

    varies: Tensor
    center: Tensor
    scale: Tensor

    def standardize(self, table: Tensor) -> Tensor:
        return torch.where(self.varies, (table - self.center) / self.scale, 0.0)

    def restore(self, prediction: HeteroscedasticPredictive) -> HeteroscedasticPredictive:
        """Undo the standardization of a predictive, and insert the constant columns."""

        def widen(values: Tensor, fill: float) -> Tensor:
            result = values.new_full((len(values), len(self.varies)), fill)
            result[:, self.varies] = values
            return result

        return HeteroscedasticPredictive(
            widen(prediction.mean, 0.0) * self.scale + self.center,
            widen(prediction.aleatoric_variance, 1.0) * self.scale.square(),
            widen(prediction.epistemic_variance, 0.0) * self.scale.square(),
        )


class GaussianMixture(NamedTuple):
    """The networks of a format-1 estimator, with their weights and the data's standardization."""

    members: list[Any]
    weights: np.ndarray
    x_units: Units
    y_units: Units

    def predict(self, table: np.ndarray, per_member: bool) -> list[HeteroscedasticPredictive]:
        """Return a list of each network's predictive if ``per_member``, else of their mixture."""
        if np.isnan(table).any():
            raise ValueError("`X` holds NaN, which this stored fit cannot take. Call `fit` again.")
        x = self.x_units.standardize(torch.tensor(table))
        nothing = HeteroscedasticPredictive(*[x[:, :0]] * 3)  # Every target was constant.
        parts = [la.predict_distribution(x) for la in self.members] or [nothing]
        each = [self.y_units.restore(part) for part in parts]
        if per_member:
            return each
        weights = self.weights if self.members else [1.0]
        return [from_members(x.new_tensor(weights), each)]
