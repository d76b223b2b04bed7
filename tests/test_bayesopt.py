import pytest
import torch
from botorch.acquisition import (
    LinearMCObjective,
    LogExpectedImprovement,
    ScalarizedPosteriorTransform,
    UpperConfidenceBound,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.optim import optimize_acqf
from helpers import EVERY, build, close, fitted, problem

from laplace_hetero import HeteroscedasticLaplaceRegressor
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel

SUM = LinearMCObjective(torch.ones(2).double())
BOUNDS = torch.tensor([[-2.0] * 3, [2.0] * 3]).double()


@pytest.mark.parametrize("targets", [1, 2])
@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_the_posterior_is_the_joint_predictive(subset, structure, targets):
    la = fitted(*problem(targets), subset, structure)
    model, X = HeteroscedasticLaplaceModel(la), torch.randn(2, 5, 3, 3).double()
    expected = la.predict_distribution(X)
    latent, noisy = model.posterior(X), model.posterior(X, observation_noise=True)
    close((latent.mean, latent.variance), (expected.mean, expected.epistemic_variance))
    close(noisy.variance, expected.variance)
    close(latent.distribution.covariance_matrix[1, 2], la(X[1, 2], joint=True)[2])
    assert latent.rsample(torch.Size([7])).shape == (7, 2, 5, 3, targets)
    assert model.num_outputs == targets


def test_options_of_the_posterior():
    la = fitted(*problem(2))
    model, X = HeteroscedasticLaplaceModel(la), torch.randn(4, 3).double()
    mean, _, covariance = la(X)
    close(model.posterior(X, [1]).variance, covariance[:, 1, 1:])
    noise = torch.rand(4, 2).double()
    close(
        model.posterior(X, observation_noise=noise).variance, covariance.diagonal(0, 1, 2) + noise
    )
    weights = torch.tensor([1.0, -2.0]).double()
    scalar = model.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    close(
        (scalar.mean[:, 0], scalar.variance[:, 0]), (mean @ weights, covariance @ weights @ weights)
    )


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_gradients_flow_to_the_inputs(subset):
    model = HeteroscedasticLaplaceModel(fitted(*problem(), subset))

    def moments(X):
        posterior = model.posterior(X, observation_noise=True)
        return posterior.mean, posterior.distribution.covariance_matrix

    assert torch.autograd.gradcheck(moments, torch.randn(2, 3).double().requires_grad_())


@pytest.mark.parametrize(
    ("make", "q", "targets"),
    [
        (lambda model, x: qLogNoisyExpectedImprovement(model, x), 2, 1),
        (lambda model, x: qLogExpectedImprovement(model, 0.5), 2, 1),
        (lambda model, x: LogExpectedImprovement(model, 0.5), 1, 1),
        (lambda model, x: UpperConfidenceBound(model, 2.0), 1, 1),
        (lambda model, x: qLogNoisyExpectedImprovement(model, x[:5], objective=SUM), 2, 2),
    ],
)
def test_stock_acquisition_functions_optimize(make, q, targets):
    network, x, y = problem(targets, rows=30)
    acquisition = make(HeteroscedasticLaplaceModel(fitted(network, x, y)), x)
    candidates, value = optimize_acqf(acquisition, BOUNDS, q, num_restarts=3, raw_samples=32)
    assert candidates.shape == (q, 3)
    assert value > acquisition(4 * torch.rand(100, q, 3).double() - 2).quantile(0.95)


def test_a_float32_regressor_with_float64_points():
    network, x, y = problem(dtype=torch.float32)
    regressor = HeteroscedasticLaplaceRegressor(network[:2], network[2]).fit([(x, y)])
    posterior = HeteroscedasticLaplaceModel(regressor).eval().posterior(x.double())
    close(posterior.variance, regressor.laplace(x, diagonal_output=True)[2].double(), 1e-4)
    assert regressor.training


def test_mistakes():
    network, x, y = problem()
    with pytest.raises(AttributeError, match="not fitted"):
        HeteroscedasticLaplaceModel(build(network))
    with pytest.raises(ValueError, match="shape"):
        HeteroscedasticLaplaceModel(fitted(network, x, y)).posterior(x[0])


def test_what_needs_the_training_inputs_is_refused_with_a_remedy():
    from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch

    model = HeteroscedasticLaplaceModel(fitted(*problem()))
    with pytest.raises(AttributeError, match=r"keeps no rows.*max-value entropy"):
        qPredictiveEntropySearch(model, torch.rand(4, 3).double())
