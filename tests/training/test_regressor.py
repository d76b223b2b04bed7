"""The train-and-fit wrapper."""

import copy
import io

import pytest
import reference
import torch
from helpers import batches, close, problem
from reference import Reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from laplace_hetero import (
    HeteroEF,
    HeteroGGN,
    HeteroKronLaplace,
    HeteroscedasticLaplaceRegressor,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    ToNatural,
)


def wrap(model, **options):
    return HeteroscedasticLaplaceRegressor(model[:2], model[2], **options)


def test_the_torchregress_example():
    torch.manual_seed(0)
    x = torch.randn(200, 5)
    y = 2 * x[:, [0]] + torch.randn(200, 1) * torch.exp(x[:, [1]] / 2)
    backbone = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 8))
    head = NaturalHeteroscedasticHead(in_features=8, out_features=1)
    regressor = HeteroscedasticLaplaceRegressor(base_model=backbone, head=head, prior_precision=0.1)
    assert regressor.fit(DataLoader(TensorDataset(x, y), 32), lr=0.01, epochs=5) is regressor
    result = regressor.predict_distribution(torch.randn(7, 5))
    assert (result.mean.shape, result.samples.shape) == ((7, 1), (7, 30))
    parts = result.extra["epistemic_variance"] + result.extra["aleatoric_variance"]
    close(result.std**2, parts, 1e-5)


def test_two_noise_levels_are_recovered():
    torch.manual_seed(0)
    x = torch.cat([torch.rand(600, 1) - 2, torch.rand(600, 1) + 1])
    y = x + torch.where(x < 0, 0.2, 2.0) * torch.randn_like(x)
    backbone = nn.Sequential(nn.Linear(1, 16), nn.Tanh())
    regressor = HeteroscedasticLaplaceRegressor(
        backbone, NaturalHeteroscedasticHead(16), prior_precision=0.01
    ).fit([(x, y)], lr=0.02, epochs=2000)
    result = regressor.predict_distribution(x, method="linearized")
    stds = result.aleatoric_variance.sqrt().view(2, -1).mean(1)
    assert stds.tolist() == pytest.approx([0.2, 2.0], rel=0.15)
    best_shared = (y - result.mean).square().mean().expand_as(y)
    loss = NaturalGaussianNLLLoss(reduction="sum")
    assert loss(regressor(x), y) < loss(ToNatural("variance")((result.mean, best_shared)), y)


@pytest.mark.parametrize("plain", [False, True])
def test_the_published_recipe_is_the_diagonal_empirical_fisher(plain):
    model, x, y = problem(3)
    if plain:
        model = nn.Sequential(*model[:2], model[2].linear, ToNatural("log_variance"))
    recipe = {"hessian_structure": "diag", "backend": HeteroEF}
    regressor = wrap(model, prior_precision=0.5, jitter=0.01, **recipe).fit(batches(x, y), epochs=0)
    names = [name for name, _ in model.named_parameters()][2:]
    fisher = Reference(model, names).curvature(x, y, "ef").diag()
    close(regressor.laplace.posterior_variance, 1 / (fisher + 0.51))
    assert regressor.predict_distribution(x, 4).samples.shape == (13, 4, 3)


def test_training_ends_at_the_mode_of_the_posterior():
    model, x, y = problem(2, rows=30)
    frozen = copy.deepcopy(model[0].requires_grad_(False).weight)
    wrap(model, prior_precision=3.0).fit([(x, y)], lr=0.02, epochs=600)
    assert torch.equal(model[0].weight, frozen)
    head = list(model[2].parameters())
    objective = reference.losses(model(x), y).sum() + 1.5 * sum(w.square().sum() for w in head)
    assert max(grad.abs().max() for grad in torch.autograd.grad(objective, head)) < 1e-3


def test_another_posterior():
    model, x, y = problem()
    regressor = wrap(model, subset_of_weights="all", hessian_structure="kron", backend=HeteroGGN)
    assert type(regressor.fit(iter(batches(x, y)), epochs=2).laplace) is HeteroKronLaplace
    assert regressor.laplace.n_data == 13


def test_a_failed_fit_changes_nothing():
    model, x, y = problem()
    regressor = wrap(model).fit([(x, y)])
    weights, la = copy.deepcopy(model.state_dict()), regressor.laplace
    with pytest.raises(ValueError, match=r"diverged|precision fell"):
        regressor.fit([(x, y)], lr=1e4)
    with pytest.raises(ValueError, match="targets of batch 0"):
        regressor.fit([(x, y * torch.nan)])
    close(model.state_dict(), weights, 0)
    assert regressor.laplace is la


def test_the_state_dict_holds_the_posterior():
    model, x, y = problem()
    regressor, file = wrap(model).fit([(x, y)]), io.BytesIO()
    torch.save(regressor.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other = wrap(problem(seed=1)[0])
    other.load_state_dict(state)
    close(other.laplace(x), regressor.laplace(x))
    close(copy.deepcopy(other).laplace(-x), regressor.laplace(-x))

    other = wrap(problem(link="softplus", seed=1)[0])
    before = other(x)
    with pytest.raises(ValueError, match="links"):
        other.load_state_dict(state)
    close(other(x), before, 0)
    with pytest.raises(AttributeError, match="not fitted"):
        other.predict_distribution(x)
