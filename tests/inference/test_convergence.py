"""Iterations arrive in any units, or say that they did not."""

import pytest
import torch
from helpers import build, close, covariance_of, fitted, problem
from reference import Reference
from torch import nn

from laplace_hetero import ToNatural, train_by_evidence


def in_units(unit, dtype):
    """A Linear at the true weights and noise, for targets of this size."""
    x, layer = torch.randn(30, 10).to(dtype), nn.Linear(10, 2).to(dtype)
    with torch.no_grad():
        layer.weight.zero_()[0, 0] = unit
        layer.bias.copy_(torch.tensor([0, unit / 2], dtype=dtype).square().clamp(min=1e-300).log())
        layer.bias[0] = 0
    y = unit * (x[:, :1] + torch.randn(30, 1).to(dtype) / 2)
    return nn.Sequential(layer, ToNatural("log_variance")), x, y


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unit", [1e-6, 1e3, 1e9])
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_the_prior_search_ends_at_the_maximum_in_any_units(structure, unit, dtype):
    model, x, y = in_units(unit, dtype)
    la = fitted(model, x, y, structure=structure)
    la.optimize_prior_precision(n_steps=5)
    best, peak = la.prior_precision, la.log_marginal_likelihood()
    if structure == "full":
        oracle = Reference(model)
        curvature, prior = oracle.curvature(x.double(), y.double()), best.double()
        scale = curvature.diag().rsqrt()  # The mean's and the noise's weights differ in units.
        covariance = scale * covariance_of(scale * curvature * scale[:, None], prior * scale**2)
        expected = oracle.linearized(x.double(), covariance * scale[:, None])[2].diag()
        close(la(x)[2].flatten().double() / expected, torch.ones(30).double(), 1e-3)
    assert all(la.log_marginal_likelihood(best * factor) < peak for factor in (0.9, 1.1))


@pytest.mark.parametrize(("structure", "prior"), [("kron", "layerwise"), ("full", "diag")])
def test_every_precision_of_a_vector_prior_converges(structure, prior):
    la = fitted(*problem(2, rows=40), "all", structure)
    la.optimize_prior_precision(prior_structure=prior, n_steps=1, init_prior_prec=1e8)
    log_prior = la.prior_precision.log().requires_grad_()
    la.log_marginal_likelihood(log_prior.exp()).backward()
    assert len(log_prior) > 1 and log_prior.grad.abs().max() < 1e-3


def test_searches_say_when_they_have_not_arrived():
    model, x, y = in_units(1e3, torch.float64)
    la = fitted(model, x, y)
    with pytest.warns(RuntimeWarning, match="end of the grid"):
        la.optimize_prior_precision(
            method="gridsearch", val_loader=[(x, y + 2e3)], grid_size=3, log_prior_prec_min=0
        )
    la.prior_mean = la.mean
    with pytest.warns(RuntimeWarning, match="not reached a maximum"):
        la.optimize_prior_precision(n_steps=1)
    model, x, y = problem()
    with pytest.warns(RuntimeWarning, match="max_rounds"):
        train_by_evidence(model, [(x, y)], max_rounds=2)


@pytest.mark.parametrize("method", ["linearized", "exact", "sampling"])
def test_intervals_have_the_gradient_of_their_finite_differences(method):
    model, x, y = problem(rows=30)
    la = fitted(model, x, y, enable_backprop=True, prior_precision=5.0)

    def interval(query):
        return la.predict_distribution(query, method, 5, torch.Generator()).interval()

    assert torch.autograd.gradcheck(interval, x[:2].clone().requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_optimizer_moves_a_prior_that_was_given_as_a_leaf(dtype):
    model, x, y = problem(rows=40)
    prior = torch.ones((), dtype=dtype, requires_grad=True)
    la, optimizer = build(model, prior_precision=prior), torch.optim.Adam([prior], 0.3)
    la.fit([(x, y)])
    for _ in range(300):
        optimizer.zero_grad()
        (-la.log_marginal_likelihood()).backward()
        optimizer.step()
    best = fitted(model, x, y)
    best.optimize_prior_precision()
    close(la.prior_precision.detach(), best.prior_precision, 1e-2)
    close(la(x), fitted(model, x, y, prior_precision=prior.item())(x))
