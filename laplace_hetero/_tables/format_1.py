"""How an estimator predicts that was pickled in format 1: a mixture of Gaussian networks."""

from typing import NamedTuple

import numpy as np
import torch

from .._host.base import HeteroLaplace
from .._math.predictive import HeteroscedasticPredictive, from_members
from .._workflows.tabular import Units


class GaussianMixture(NamedTuple):
    """The networks of such a pickle, with their weights and units."""

    members: list[HeteroLaplace]
    weights: np.ndarray
    x_units: Units
    y_units: Units

    def predict(self, table: np.ndarray, apart: bool) -> list[HeteroscedasticPredictive]:
        """Return each member's predictive, or the mixture alone."""
        if np.isnan(table).any():
            raise ValueError("`X` holds NaN, which this stored fit cannot take. Call `fit` again.")
        x = self.x_units.standardize(torch.tensor(table))
        nothing = HeteroscedasticPredictive(*[x[:, :0]] * 3)  # Every target was constant.
        parts = [la.predict_distribution(x) for la in self.members] or [nothing]
        each = [self.y_units.restore(part) for part in parts]
        weights = x.new_tensor(self.weights if self.members else [1.0])
        return each if apart else [from_members(weights, each)]
