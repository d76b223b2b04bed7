"""Densities, quantiles, scores and draws of the three predictives."""

import pytest
import reference
import torch
from helpers import EVERY, batches, close, fitted, problem
from reference import Reference

from laplace_hetero import HeteroscedasticPredictive

METHODS = ["linearized", "sampling", "exact"]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def moments(prediction):
    return prediction.mean, prediction.aleatoric_variance, prediction.epistemic_variance


@pytest.mark.parametrize(("link", "floor"), [("exp", 0.0), ("softplus", 0.1)])
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_sampling_converges_to_exact(structure, link, floor):
    model, x, y = problem(2, link, floor, rows=60)
    la = fitted(model, x, y, structure=structure, prior_precision=5.0)
    exact = la.predict_distribution(x[:3], "exact")
    sampled = la.predict_distribution(x[:3], "sampling", 200_000, seeded())
    torch.testing.assert_close(moments(sampled), moments(exact), rtol=0.02, atol=2e-3)
    torch.testing.assert_close(sampled.log_prob(y[:3]), exact.log_prob(y[:3]), rtol=0, atol=0.01)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("link", ["exp", "softplus"])
def test_the_density_has_its_own_mass_moments_cdf_and_crps(method, link):
    model, x, y = problem(2, link, rows=40)
    la = fitted(model, x, y, prior_precision=5.0)
    prediction = la.predict_distribution(x[:2], method, 7, seeded())
    grid = torch.linspace(-40, 40, 8001, dtype=x.dtype).view(-1, 1, 1)
    density, cdf = prediction.log_prob(grid).exp(), prediction.cdf(grid)

    def integral(values):
        return torch.trapezoid(values, dx=0.01, dim=0)

    close(integral(density), torch.ones_like(y[:2]), 1e-7)
    close(integral(density * grid), prediction.mean, 1e-5)
    # The unbiased variance of S draws is S / (S - 1) times that of their mixture.
    share = 6 / 7 if method == "sampling" else 1
    variance = prediction.aleatoric_variance + share * prediction.epistemic_variance
    close(integral(density * (grid - prediction.mean) ** 2), variance, 1e-5)
    close(torch.trapezoid(density[:4051], dx=0.01, dim=0), cdf[4050], 1e-4)
    step = (grid > 0.505).double()
    close(integral((cdf - step) ** 2), prediction.crps(torch.full_like(y[:2], 0.505)), 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_draws_fall_inside_the_interval_as_often_as_it_says(method):
    model, x, y = problem(2)
    prediction = fitted(model, x, y).predict_distribution(x[:3], method, generator=seeded())
    draws, (lower, upper) = prediction.sample((40_000,), seeded()), prediction.interval(0.8)
    assert draws.shape == (40_000, 3, 2)
    for outside in draws < lower, draws > upper:
        assert (outside.double().mean(0) - 0.1).abs().max() < 0.007


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_sampling_mixes_the_networks_of_the_weight_draws(subset, structure):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure)
    oracle = Reference(model)
    fixed = oracle.theta[:16] if subset == "last_layer" else oracle.theta[:0]
    outputs = [oracle.outputs(torch.cat([fixed, draw]), x) for draw in la.sample(5, seeded())]
    means, variances = reference.mean_variance(torch.stack(outputs))
    expected = means.mean(0), variances.mean(0), means.var(0)
    close(moments(la.predict_distribution(x, "sampling", 5, seeded())), expected)
    close(moments(la.predict_distribution(batches(x, y), "sampling", 5, seeded())), expected)
    close(la(x, "nn", n_samples=5, generator=seeded()), expected)
    close(la.functional_samples(x, "nn", 5, generator=seeded()), means)
    assert not la.predict_distribution(x, "sampling", 1).epistemic_variance.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"joint": False}, {"joint": False, "diagonal_output": True}, {"diagonal_output": True}],
)
def test_linearized_draws_have_the_predictive_covariance(options):
    model, x, y = problem(2)
    la, x = fitted(model, x, y, "all"), x[:2]
    mean, noise, joint = la(x, joint=True)
    rows = torch.ones(2, 2) if options.get("joint", True) else torch.eye(2)
    targets = torch.eye(2) if "diagonal_output" in options else torch.ones(2, 2)
    joint = joint * torch.kron(rows, targets)
    for draw, covariance in (
        (la.functional_samples, joint),
        (la.predictive_samples, joint + noise.diag()),
    ):
        draws = draw(x, n_samples=100_000, generator=seeded(), **options)
        assert draws.shape == (100_000, 2, 2)
        torch.testing.assert_close(draws.flatten(1).mean(0), mean, rtol=0, atol=0.02)
        torch.testing.assert_close(draws.flatten(1).T.cov(), covariance, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_a_loader_gives_the_same_as_one_batch_and_shows_progress(method, capsys):
    model, x, y = problem(2)
    la = fitted(model, x, y)
    loader = torch.utils.data.DataLoader(x, batch_size=4)
    result = la.predict_distribution(loader, method, generator=seeded(), progress_bar=True)
    close(moments(result), moments(la.predict_distribution(x, method, generator=seeded())))
    assert "Predicting" in capsys.readouterr().err


def test_targets_that_would_broadcast_are_refused():
    prediction = HeteroscedasticPredictive(torch.zeros(4, 1), torch.ones(4, 1), torch.ones(4, 1))
    close(prediction.log_prob(torch.arange(4)), prediction.log_prob(torch.arange(4)[:, None]))
    for shape in (4, 2), (1, 4), (3,):
        with pytest.raises(ValueError, match="shape"):
            prediction.log_prob(torch.zeros(shape))
    with pytest.raises(ValueError, match="level"):
        prediction.interval(90)
    with pytest.raises(ValueError, match="probabilities"):
        prediction.icdf(2.0)


def test_moments_that_overflow_are_refused():
    model, x, y = problem(rows=1)
    la = fitted(model, x, y, prior_precision=1e-8)
    for method in "exact", "sampling":
        with pytest.raises(ValueError, match="too wide"):
            la.predict_distribution(-x, method)
