"""Ridge regression against refits."""

import numpy as np
import pytest
import torch
from helpers import close

from laplace_hetero._math.ridge import ridge


@pytest.mark.parametrize("features", [3, 30, 1500])
def test_leave_one_out_residuals_equal_refits(features):
    x, weight = torch.randn(12, features).double(), torch.rand(12, 2).double()
    weight[0] = 3  # The row that is left out has the highest leverage.
    y = x[:, :2] + torch.randn(12, 2)
    result, design = ridge(x, y, weight), np.column_stack([x, np.ones(12)])
    for k in range(2):
        counts, penalty = (
            weight[1:, k].numpy(),
            np.diag([float(result.penalty[k])] * features + [0]),
        )
        normal = design[1:].T * counts
        refit = np.linalg.solve(normal @ design[1:] + penalty, normal @ y[1:, k].numpy())
        close(result.residuals[0, k], y[0, k] - design[0] @ refit, 1e-4)
