"""Batched linear interpolation, against numpy's for one function."""

import numpy as np
import pytest
import torch
from helpers import close

from laplace_hetero._math.interpolation import interpolate


@pytest.mark.parametrize("count", [2, 3, 4, 7, 13, 52, 64, 65])
def test_it_agrees_with_numpy_between_at_and_beyond_the_knots(count):
    knots = torch.randn(5, count).double().sort().values
    values = torch.randn(5, count).double()
    x = torch.cat([3 * torch.randn(5, 200).double(), knots], 1)
    expected = np.stack([np.interp(*row) for row in zip(x, knots, values)])
    close(interpolate(x, knots, values), torch.from_numpy(expected))


def test_a_repeated_knot_makes_a_jump():
    """A mixture's quantile function jumps like this between two modes that lie far apart."""
    knots = torch.tensor([[-1.0, 0.0, 0.0, 0.0, 1.0]])
    values = torch.tensor([[-6.0, -5.0, 0.0, 5.0, 6.0]])
    x = torch.tensor([[-torch.inf, -0.5, 0.0, 0.25, torch.inf]])
    assert interpolate(x, knots, values).tolist() == [[-6.0, -5.5, -5.0, 5.25, 6.0]]


def test_repeated_end_knots_give_finite_values_and_gradients():
    """A mixture clamps its levels, so its outermost knots share one normal score."""
    knots = torch.tensor([[0.0, 0.0, 1.0, 1.0]])
    values = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    x = torch.tensor([[-5.0, 0.0, 1.0, 5.0]], requires_grad=True)
    result = interpolate(x, knots, values)
    assert result.tolist() == [[1.0, 1.0, 3.0, 4.0]]
    (gradient,) = torch.autograd.grad(result.sum(), x)
    assert gradient.isfinite().all()
