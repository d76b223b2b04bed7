"""Conditioning, fantasies and sample paths of the BoTorch model."""

import pickle

import pytest
import torch
from botorch.acquisition import (
    LinearMCObjective,
    qKnowledgeGradient,
    qNegIntegratedPosteriorVariance,
)
from botorch.acquisition.objective import ExpectationPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from helpers import EVERY, HEAD, close, covariance_of, fitted, problem
from reference import Reference

from laplace_hetero import HeteroscedasticLaplaceRegressor
from laplace_hetero._calibration.error_bars import ErrorBars
from laplace_hetero._calibration.networks import NetworkAverage
from laplace_hetero._inference.fitted_model import FittedModel
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel

BOUNDS = torch.tensor([[-2.0] * 3, [2.0] * 3]).double()
STRUCTURES = [*EVERY, ("all", "gp")]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def sampler(count):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def model_of(targets=1, subset="all", structure="full"):
    return HeteroscedasticLaplaceModel(fitted(*problem(targets), subset, structure))


def moments(model, X, **options):
    posterior = model.posterior(X, **options)
    return posterior.mean, posterior.distribution.covariance_matrix


def reference_of(network, x, y):
    reference = Reference(network, HEAD)
    covariance = covariance_of(reference.curvature(x, y, "ggn"))
    return lambda points: reference.linearized(points, covariance)


@pytest.mark.parametrize(("subset", "structure"), STRUCTURES)
def test_conditioning_equals_that_of_the_laplace_object(subset, structure):
    la = fitted(*problem(2), subset, structure)
    X, Y, points = randn(5, 3), randn(5, 2), randn(4, 3)
    expected = moments(HeteroscedasticLaplaceModel(la.condition(X, Y)), points)
    model = HeteroscedasticLaplaceModel(la)
    for first in (
        model.condition_on_observations(X[:2], Y[:2]),
        HeteroscedasticLaplaceModel(la.condition(X[:2], Y[:2])),
    ):
        close(moments(first.condition_on_observations(X[2:], Y[2:]), points), expected, 1e-7)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("targets", [1, 2])
def test_batches_equal_dense_conditioning(targets, given):
    network, x, y = problem(targets)
    dense = reference_of(network, x, y)
    X, Y, points = randn(2, 4, 3), randn(3, 2, 4, targets), randn(5, 3)
    noise = randn(2, 4, targets).square() if given else None
    model = HeteroscedasticLaplaceModel(fitted(network, x, y))
    after = model.condition_on_observations(X, Y, noise)
    assert (model.batch_shape, after.batch_shape) == ((), (3, 2))
    means, covariances = moments(after, points)
    for i, j in (0, 0), (2, 1):
        mean, own, joint = dense(torch.cat([X[j], points]))
        mean, n = mean.flatten(), 4 * targets
        variances = (noise[j] if given else own).flatten()[:n]
        gain = torch.linalg.solve(joint[:n, :n] + variances.diag(), joint[:n, n:]).T
        close(means[i, j].flatten(), mean[n:] + gain @ (Y[i, j].flatten() - mean[:n]), 1e-7)
        close(covariances[i, j], joint[n:, n:] - gain @ joint[:n, n:], 1e-7)


@pytest.mark.parametrize("noise", [None, torch.tensor([0.3, 0.1]).double()])
def test_fantasies_chain_and_average_to_the_posterior(noise):
    model, X, points = model_of(2), randn(4, 2, 3), randn(3, 3)
    fantasy = model.fantasize(X, sampler(2048), noise)
    assert fantasy.batch_shape == (2048, 4)
    before, after = model.posterior(points), fantasy.posterior(points)
    close(after.mean.mean(0), before.mean.expand(4, 3, 2), 0.2)
    close(after.mean.var(0) + after.variance[0], before.variance.expand(4, 3, 2), 0.02)
    twice = model.fantasize(X, sampler(5), noise).fantasize(randn(5, 4, 1, 3), sampler(6), noise)
    assert twice.batch_shape == (6, 5, 4)
    assert twice.posterior(points).rsample(torch.Size([7])).shape == (7, 6, 5, 4, 3, 2)
    empty = model.fantasize(X[:, :0], sampler(5), noise)
    close(empty.posterior(points).variance, before.variance.expand(5, 4, 3, 2))


def test_gradients_flow_through_fantasies_and_paths():
    model = model_of()

    def look_ahead(first, second, points):
        fantasy = model.fantasize(first, sampler(2)).fantasize(second, sampler(2))
        torch.manual_seed(0)
        path = draw_matheron_paths(fantasy, torch.Size([2]))
        return *moments(fantasy, points, observation_noise=True), path(points)

    inputs = [randn(n, 3).requires_grad_() for n in (2, 1, 2)]
    assert torch.autograd.gradcheck(look_ahead, inputs, fast_mode=True)


def test_outputs_and_transforms():
    plain, model = model_of(2), model_of(2)
    model.input_transform = Normalize(3, bounds=BOUNDS)
    model.outcome_transform = Standardize(2)
    model.outcome_transform(3 + 5 * randn(9, 2))
    shift, scale = model.outcome_transform.means.clone(), model.outcome_transform.stdvs.clone()
    X, Y, points = randn(4, 3), randn(4, 2), randn(6, 3)
    inner = (points + 2) / 4
    after = model.condition_on_observations(X, shift + scale * Y)
    plain_after = plain.condition_on_observations((X + 2) / 4, Y)
    mean, variance = (getattr(plain_after.posterior(inner), n) for n in ("mean", "variance"))
    close(after.posterior(points).mean, shift + scale * mean)
    close(after.subset_output([1]).posterior(points).variance, (scale**2 * variance)[:, 1:])
    averaged = after.posterior(points, posterior_transform=ExpectationPosteriorTransform(2))
    close(averaged.mean, (shift + scale * mean).view(3, 2, 2).mean(1))

    # Seeing one output alone is seeing the other under endless noise.
    one = model.subset_output([1]).condition_on_observations(
        X, (shift + scale * Y)[:, 1:], Y[0, 0] ** 2
    )
    noise = torch.stack([Y.new_tensor(1e14), Y[0, 0] ** 2])
    both = model.condition_on_observations(X, shift + scale * Y, noise)
    close(moments(one, points), moments(both, points, output_indices=[1]))

    def drawn(source, at):
        torch.manual_seed(0)
        return get_matheron_path_model(source, torch.Size([2]))(at)

    close(drawn(after, points), shift + scale * drawn(plain_after, inner))
    close(drawn(after.subset_output([1]), points), drawn(after, points)[..., 1:])


def test_exact_and_repeated_observations():
    model, X = model_of(subset="last_layer"), randn(20, 3).repeat(2, 1)
    Y = draw_matheron_paths(model, torch.Size())(X).unsqueeze(-1)
    posterior = model.condition_on_observations(X, Y, torch.zeros(1)).posterior(X)
    assert (posterior.mean - Y).abs().max() < 1e-4
    assert posterior.variance.max() < 1e-8


def test_results_keep_their_fit_and_pickle():
    network, x, y = problem()
    la = fitted(network, x, y, "all", "kron")
    model, points = HeteroscedasticLaplaceModel(la), randn(4, 3)
    assert not {"_belief", "_targets"} & set(vars(model))  # As in the released version's pickles.
    fantasy = pickle.loads(pickle.dumps(model)).fantasize(x[:2], sampler(3))
    after, path = model.condition_on_observations(x, y), draw_matheron_paths(model, torch.Size([2]))
    expected = moments(after, points), path(points), moments(fantasy, points)
    la.fit([(x[:3], y[:3])])
    close((moments(after, points), path(points)), expected[:2])
    after, path, fantasy = pickle.loads(pickle.dumps((after, path, fantasy)))
    close((moments(after, points), path(points), moments(fantasy, points)), expected)


def test_a_float32_regressor_with_float64_points():
    network, x, y = problem(dtype=torch.float32)
    regressor = HeteroscedasticLaplaceRegressor(network[:2], network[2]).fit([(x, y)])
    fantasy = HeteroscedasticLaplaceModel(regressor).fantasize(x[:2].double(), sampler(3))
    assert fantasy.posterior(x.double()).mean.dtype == torch.float64
    assert draw_matheron_paths(fantasy, torch.Size([2]))(x.double()).dtype == torch.float64


@pytest.mark.parametrize("targets", [1, 2])
def test_the_knowledge_gradient_optimizes(targets):
    objective = LinearMCObjective(torch.ones(2).double()) if targets == 2 else None
    acquisition = qKnowledgeGradient(model_of(targets), num_fantasies=4, objective=objective)
    options = {"maxiter": 15, "num_inner_restarts": 2, "raw_inner_samples": 16}
    candidates, value = optimize_acqf(acquisition, BOUNDS, 2, 2, 16, options)
    assert candidates.shape == (2, 3)
    assert value > acquisition(4 * torch.rand(50, 6, 3).double() - 2).max()


def test_integrated_variance_picks_the_point_of_the_closed_form():
    network, x, y = problem()
    dense, points = reference_of(network, x, y), randn(20, 3)
    line = torch.zeros(201, 3).double()
    line[:, 0] = torch.linspace(-4, 4, 201)
    _, noise, joint = dense(torch.cat([points, line]))
    gains = joint[:20, 20:].square().mean(0) / (joint.diag() + noise.flatten())[20:]
    expected = gains - joint.diag()[:20].mean()
    model = HeteroscedasticLaplaceModel(fitted(network, x, y))
    acquisition = qNegIntegratedPosteriorVariance(model, points)
    close(acquisition(line.unsqueeze(1)), expected, 1e-7)
    best, value = optimize_acqf(acquisition, 2 * BOUNDS, 1, 4, 32, fixed_features={1: 0.0, 2: 0.0})
    assert (best[0] - line[expected.argmax()]).abs().max() <= 0.04
    assert value >= expected.max() - 1e-9


def check_paths(model):
    points, count = randn(3, 3), 20_000
    draws = get_matheron_path_model(model, torch.Size([count]))(points).flatten(-2)
    mean, covariance = moments(model, points)
    std, centred = covariance.diagonal(0, -2, -1).sqrt(), draws - mean.flatten(-2)
    assert (centred.mean(0) / std).abs().max() < 0.04
    error = torch.einsum("s...i,s...j->...ij", centred, centred) / count - covariance
    assert (error / std.unsqueeze(-1) / std.unsqueeze(-2)).abs().max() < 0.05


@pytest.mark.parametrize(("subset", "structure"), STRUCTURES)
def test_paths_have_the_moments_of_the_posterior(subset, structure):
    model = model_of(2, subset, structure)
    check_paths(model)
    check_paths(model.fantasize(randn(6, 3), sampler(2)))


def test_paths_of_shifted_widened_and_conditioned_error_bars():
    base = fitted(*problem()).fitted_model
    bars = ErrorBars(NetworkAverage((FittedModel(base.fit, base.prior, randn(10), randn(10)),)))
    model = HeteroscedasticLaplaceModel(bars.condition(randn(2, 3), randn(2, 1)))
    check_paths(model.condition_on_observations(randn(3, 3), randn(3, 1)))


@pytest.mark.parametrize("targets", [1, 2])
def test_a_path_is_one_function(targets):
    paths, points = draw_matheron_paths(model_of(targets), torch.Size([4])), randn(5, 3)
    values = paths(points)
    assert values.shape == ((4, 5) if targets == 1 else (4, 2, 5))
    close(paths(points[3:]), values[..., 3:])
    own = randn(*values.shape, 3)  # Each path and output at its own points.
    index = (2,) if targets == 1 else (2, 1)
    close(paths(own)[index], paths(own[index])[index])


def test_thompson_sampling_optimizes():
    acquisition = PathwiseThompsonSampling(model_of().condition_on_observations(*problem()[1:]))
    candidates, value = optimize_acqf(acquisition, BOUNDS, 2, 3, 32)
    close(acquisition(candidates)[0], value)
    assert value > acquisition(4 * torch.rand(100, 2, 3).double() - 2).quantile(0.95)


def test_mistakes():
    model, X, Y = model_of(), randn(4, 3), randn(4, 1)
    for arguments, message in [
        ((X[0], Y), r"\(\.\.\., q, D\)"),
        ((X, Y[:, 0]), r"\(\.\.\., 4, 1\)"),
        ((X, Y * torch.nan), "not finite"),
        ((X, Y, -Y.abs()), "not negative"),
        ((X, Y, torch.ones(4)), "expands to"),
        ((randn(2, 4, 3), randn(3, 4, 1)), "do not broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.condition_on_observations(*arguments)
    with pytest.raises(TypeError, match="tensor of variances"):
        model.fantasize(X, sampler(2), True)
    with pytest.raises(ValueError, match=r"batch shape \(2,\)"):
        model.fantasize(X, sampler(2)).posterior(randn(3, 4, 3))
