"""The host's methods and attributes, on every class."""

import laplace
import pytest
import torch
from helpers import NAME, batches, build, close, covariance_of, dense, every, fitted, problem
from laplace.utils import (
    LargestMagnitudeSubnetMask,
    LargestVarianceDiagLaplaceSubnetMask,
    LastLayerSubnetMask,
    ModuleNameSubnetMask,
    RandomSubnetMask,
)
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

import laplace_hetero


def test_the_bare_call_is_last_layer_kron():
    model, x, y = problem(3)
    la = laplace.Laplace(model, likelihood=NAME)
    assert type(la) is laplace_hetero.HeteroKronLLLaplace
    assert isinstance(la, laplace.KronLLLaplace)
    la.fit(DataLoader(TensorDataset(x, y), 5))
    result = la(x)
    assert type(result) is tuple
    assert [part.shape for part in result] == [(13, 3), (13, 3), (13, 3, 3)]


@every
def test_draws_and_density_of_the_weights(subset, structure):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure, temperature=2.0, prior_precision=3.0)
    columns = la._subnetwork_indices if subset == "subnetwork" else slice(None)
    covariance = covariance_of(dense(la) / 2, 3.0)
    draws = la.sample(60_000, torch.Generator().manual_seed(0))
    torch.testing.assert_close(draws.mean(0), la.mean, rtol=0, atol=0.01)
    torch.testing.assert_close(draws[:, columns].T.cov(), covariance, rtol=0, atol=0.007)
    gaussian = torch.distributions.MultivariateNormal(la.mean[columns], covariance)
    close(la.log_prob(draws[0]), gaussian.log_prob(draws[0, columns]))
    rows = torch.randn(2, 3, len(covariance)).double()
    close(la.functional_variance(rows), rows @ covariance @ rows.mT)
    if structure == "full":
        close(la.posterior_covariance, covariance)
        close(la.posterior_scale, torch.linalg.cholesky(covariance))
        close(la.posterior_precision, covariance.inverse())
    if structure == "diag":
        close(la.posterior_variance, covariance.diag())


@every
def test_the_evidence_is_differentiable_in_the_prior(subset, structure):
    la = fitted(*problem(2), subset, structure)
    for length in 1, len(la.prior_precision_diag) if subset == "subnetwork" else la.n_layers:
        prior = torch.linspace(0.5, 2, length, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(la.log_marginal_likelihood, prior)
        if structure == "full":
            assert torch.autograd.gradgradcheck(la.log_marginal_likelihood, prior)


@every
def test_the_search_by_evidence_finds_the_peak(subset, structure):
    la = fitted(*problem(2, rows=40), subset, structure)
    with torch.no_grad():
        la.optimize_prior_precision(n_steps=300, prior_structure="scalar")
    best, peak = la.prior_precision, la.log_marginal_likelihood()
    assert all(la.log_marginal_likelihood(best * factor) < peak for factor in (0.9, 1.1))


@every
def test_the_default_search_raises_the_evidence(subset, structure):
    la = fitted(*problem(2, rows=40), subset, structure)
    before = la.log_marginal_likelihood()
    la.optimize_prior_precision()
    assert la.log_marginal_likelihood() > before
    assert not la.prior_precision.requires_grad


@every
def test_grid_search_maximizes_the_validation_likelihood(subset, structure):
    model, x, y = problem(2, rows=40)
    la, grid = fitted(model, x[:10], y[:10], subset, structure), torch.logspace(-4, 4, 9)
    x, y = x[10:], y[10:] * 1.5
    la.optimize_prior_precision(method="gridsearch", val_loader=iter(batches(x, y)), grid_size=9)
    chosen, scores = la.prior_precision.item(), []
    for la.prior_precision in grid:
        scores.append(la.predict_distribution(x).log_prob(y).mean())
    assert chosen == pytest.approx(grid[torch.stack(scores).argmax()].item())


def test_a_nan_loss_never_wins_the_grid_search():
    model, x, y = problem()
    la, losses = fitted(model, x, y), iter([torch.nan, 2.0, 1.0])
    search = {"method": "gridsearch", "val_loader": [(x, y)], "grid_size": 3}
    la.optimize_prior_precision(loss=lambda *_: next(losses), **search)
    assert la.prior_precision.item() == pytest.approx(1e4)
    with pytest.raises(ValueError, match="not finite"):
        la.optimize_prior_precision(loss=lambda *_: torch.nan, **search)
    assert la.prior_precision.item() == pytest.approx(1e4)
    la.optimize_prior_precision(loss=MeanSquaredError(), **search)
    assert la.prior_precision.item() == pytest.approx(1e-4)  # The mean is the same for all.


@every
def test_setters_leave_no_stale_covariance(subset, structure):
    model, x, y = problem()
    la = fitted(model, x, y, subset, structure)
    la(x)
    la.temperature = 3.0
    close(la(x), fitted(model, x, y, subset, structure, temperature=3.0)(x))
    la.prior_precision *= 2
    close(la(x), fitted(model, x, y, subset, structure, temperature=3.0, prior_precision=2.0)(x))


@every
def test_a_refit_is_at_the_new_weights(subset, structure):
    model, x, y = problem()
    la = fitted(model, x, y, subset, structure)
    before = la(x)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1.2
    close(la(x), before)
    la.fit(batches(x, y))
    close(la(x), fitted(model, x, y, subset, structure)(x))


@pytest.mark.parametrize("structure", ["diag", "full"])
@pytest.mark.parametrize(
    "make",
    [
        lambda model: RandomSubnetMask(model, 5),
        lambda model: LargestMagnitudeSubnetMask(model, 5),
        lambda model: ModuleNameSubnetMask(model, ["0"]),
        lambda model: LastLayerSubnetMask(model, "2.linear"),
        lambda model: LargestVarianceDiagLaplaceSubnetMask(model, 5, build(model, "all", "diag")),
    ],
)
def test_the_hosts_masks(make, structure):
    model, x, y = problem()
    whole = dense(fitted(model, x, y, "all", structure))
    indices = make(model).select(DataLoader(TensorDataset(x, y), 5))
    la = fitted(model, x, y, "subnetwork", structure, subnetwork_indices=indices)
    close(dense(la), whole[indices][:, indices])


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_the_hosts_marglik_training(structure):
    model, x, y = problem(2, rows=40)
    la, _, evidences, _ = laplace.marglik_training(
        model, DataLoader(TensorDataset(x, y), 20), NAME, structure, n_epochs=4
    )
    assert evidences[-1] < evidences[0]
    expected = fitted(model, x, y, "all", structure, prior_precision=la.prior_precision)
    close(la(x), expected(x))


@pytest.mark.parametrize(
    "pair", [("subnetwork", "gp"), ("last_layer", "lowrank"), ("subnetwork", "kron")]
)
def test_pairs_that_cannot_work_are_refused_with_those_that_can(pair):
    with pytest.raises(ValueError, match=r"\('all', 'lowrank'\)|full or diagonal"):
        laplace.Laplace(problem()[0], NAME, *pair)
