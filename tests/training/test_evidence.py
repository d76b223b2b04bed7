"""Training by evidence."""

import copy
from itertools import accumulate

import pytest
import torch
from helpers import batches, close, covariance_of, fitted, problem
from reference import Reference, losses
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from laplace_hetero import (
    HeteroFullLaplace,
    HeteroKronLaplace,
    NaturalHeteroscedasticHead,
    train_by_evidence,
)
from laplace_hetero._network.batches import BatchFormat
from laplace_hetero._training import evidence, steps

routes = pytest.mark.parametrize("structure", ["full", "kron"])


def per_weight(model, prior):
    return torch.cat([p.expand(weight.numel()) for p, weight in zip(prior, model.parameters())])


def test_the_prior_update_is_mackays():
    model, x, y = problem(2)
    prior = torch.tensor([0.5, 2.0, 3.0, 0.1]).double()
    la, wide = fitted(model, x, y, "all", prior_precision=prior), per_weight(model, prior)
    shares = 1 - wide * covariance_of(Reference(model).curvature(x, y), wide).diag()
    gamma = torch.stack([part.sum() for part in shares.split([12, 4, 16, 4])])
    updated, effective = evidence._mackay_step(la.fitted_model)
    assert effective == pytest.approx(gamma.sum().item())
    squares = torch.stack([weight.detach().square().sum() for weight in model.parameters()])
    close(updated.prior.precision, (gamma + 0.1) / (squares + 0.1))


def objective_of(model, x, y, prior, share):
    reference = Reference(model)
    theta = reference.theta.requires_grad_()
    eta = reference.outputs(theta, x)
    charge = (1 - share) * (-2 * eta.chunk(2, -1)[1]).log() / 2
    constant = torch.tensor(2 * torch.pi, dtype=x.dtype).log() / 2
    value = (losses(eta, y) + charge - constant).sum() + prior * theta.square().sum() / 2
    return value.item(), torch.autograd.grad(value, theta)[0]


def test_the_objective_equals_the_reference():
    model, x, y = problem(2)
    task = steps.Problem(model, list(model.parameters()), batches(x, y), BatchFormat())
    objective = steps.Objective(torch.tensor([2.0]).double(), 0.7)
    close(task.evaluate(task.vector(), objective), objective_of(model, x, y, 2.0, 0.7))


@pytest.mark.parametrize(("structure", "calls", "left"), [("full", 8, 1e-5), ("kron", 10, 0.03)])
def test_the_steps_reach_the_mode(structure, calls, left):
    model, x, y = problem(2, rows=60)
    task = steps.Problem(model, list(model.parameters()), [(x, y)], BatchFormat())
    step = steps.GaussNewton(task) if structure == "full" else steps.AdamEpochs(task, 0.02)
    start = objective_of(model, x, y, 2.0, 0.7)[1].norm()
    for call in range(calls):
        la = fitted(model, x, y, "all", structure)
        step(la.fitted_model.fit, steps.Objective(torch.tensor([2.0]).double(), 0.7), call > 3)
    assert objective_of(model, x, y, 2.0, 0.7)[1].norm() < left * start


@routes
def test_the_result_is_the_best_round_at_the_models_weights(structure):
    model, x, y = problem(2, rows=40)
    la = train_by_evidence(model, batches(x, y, 20), hessian_structure=structure)
    assert isinstance(la, HeteroFullLaplace if structure == "full" else HeteroKronLaplace)
    assert 1 < len(la.history) < 200
    best = max(la.history, key=lambda entry: entry["log_evidence"])
    assert la.prior_precision.tolist() == best["prior_precision"]
    assert len(la.prior_precision) == 4
    again = fitted(model, x, y, "all", structure, prior_precision=la.prior_precision)
    assert again.log_marginal_likelihood().item() == pytest.approx(best["log_evidence"])
    close(la(x), again(x))


def test_aleatoric_follows_the_noise_and_epistemic_rises_in_a_gap():
    x = torch.cat([-1 - 2 * torch.rand(250, 1), 1 + 2 * torch.rand(250, 1)])
    y = torch.sin(2 * x) + (0.05 + 0.15 * x.abs()) * torch.randn_like(x)
    model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), NaturalHeteroscedasticHead(20))
    la = train_by_evidence(model, [(x, y)])
    on_data, in_gap = la.predict_distribution(x), la.predict_distribution(torch.zeros(1, 1))
    ratio = on_data.aleatoric_variance.sqrt() / (0.05 + 0.15 * x.abs())
    assert (ratio - 1).abs().mean() < 0.15
    assert in_gap.epistemic_variance > 5 * on_data.epistemic_variance.median()


@pytest.mark.parametrize(("signal", "noise"), [(1.4, 0.14), (0.0, 1.0)])
def test_few_rows_do_not_collapse_to_a_certain_constant(signal, noise):
    x = 4 * torch.rand(100, 1) - 2
    truth = signal * (5 * x).sin()
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), NaturalHeteroscedasticHead(16))
    la = train_by_evidence(model, [(x, truth + noise * torch.randn_like(x))])
    result = la.predict_distribution(x)
    assert (result.mean - truth).square().mean().sqrt() < 0.25
    assert ((result.mean - truth).abs() < 3 * result.epistemic_variance.sqrt()).float().mean() > 0.9


def test_the_share_and_the_stop():
    """Under weights that never move, the prior settles and the patience runs out."""
    model, x, y = problem(2, rows=40)
    shares = []

    class Still(steps.GaussNewton):
        def __call__(self, la, objective, stalled):
            shares.append(objective.share)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(evidence._PATIENCE, Still, 4)
        start = fitted(model, x, y, "all").fitted_model
        run = evidence._best_round(start, lambda: start.fit, Still(None), 50, False, 1.0)
    expected = [1 - entry["effective_parameters"] / 80 for entry in run.history[:-1]]
    assert shares == pytest.approx([1, *expected])
    last = [entry["log_evidence"] for entry in run.history[-5:]]
    assert run.converged and len(shares) < 50 and max(last) - last[0] < 0.002 * 80


def recorded_steps(model, x, y, damping):
    """Return the weights, objective and gradient of each point that one round tries."""
    task, seen = steps.Problem(model, list(model.parameters()), [(x, y)], BatchFormat()), []
    evaluate, step = task.evaluate, steps.GaussNewton(task)
    task.evaluate = lambda w, o: (seen.append((w, *evaluate(w, o))), seen[-1][1:])[1]
    step.damping = damping
    step(
        fitted(model, x, y, "all").fitted_model.fit,
        steps.Objective(torch.tensor([1e-3], dtype=x.dtype)),
        False,
    )
    return seen


def test_the_first_steps_are_levenberg_marquardt_and_then_bfgs():
    model, x, y = problem(rows=40)
    inverse = covariance_of(Reference(model).curvature(x, y), 100.001)
    seen = recorded_steps(model, x, y, 100.0)
    (w0, _, g0), (w1, _, g1), (w2, _, _) = seen[:3]
    close(w1 - w0, -inverse @ g0)
    pair = w1 - w0, g1 - g0, float((w1 - w0) @ (g1 - g0))
    close(w2 - w1, -steps._lbfgs_solve(lambda vector: inverse @ vector, [pair], g1))
    assert len({value for _, value, _ in seen} & {*accumulate((s[1] for s in seen), min)}) == 16


def test_a_failed_first_step_is_retried_with_more_damping():
    model, x, y = problem(rows=40)
    curvature = Reference(model).curvature(x, 5 * y)
    (w0, start, g0), (_, failed, _), (retry, _, _), *_ = recorded_steps(model, x, 5 * y, 0.01)
    assert failed > start
    close(retry - w0, -covariance_of(curvature, 0.041) @ g0)


def test_a_round_of_adam_is_whole_epochs_of_at_least_100_steps():
    model, x, y = problem()
    task = steps.Problem(model, list(model.parameters()), batches(x, y), BatchFormat())
    step = steps.AdamEpochs(task, 0.01)
    step(
        fitted(model, x, y, "all").fitted_model.fit, steps.Objective(torch.ones(1).double()), False
    )
    assert step.optimizer.state[step.vector]["step"] == 102


def test_the_corrected_inverse_is_that_of_bfgs():
    root, eye = torch.randn(5, 5).double(), torch.eye(5).double()
    inverse, pairs, gradient = 0.3 * eye, [], torch.randn(5).double()
    for step in torch.randn(3, 5).double():
        change = root @ root.T @ step
        pairs.append((step, change, slope := float(step @ change)))
        left = eye - step.outer(change) / slope
        inverse = left @ inverse @ left.T + step.outer(step) / slope
    close(steps._lbfgs_solve(lambda vector: 0.3 * vector, pairs, gradient), inverse @ gradient)


@routes
def test_frozen_weights_modes_and_gradients_are_left_alone(structure, capsys):
    model, x, y = problem()
    model[0].requires_grad_(False)
    model[1].eval()
    before = copy.deepcopy(model)
    with torch.no_grad():
        la = train_by_evidence(
            model, [(x, y)], hessian_structure=structure, max_rounds=2, progress_bar=True
        )
    close(model[0].state_dict(), before[0].state_dict(), 0)
    assert not torch.equal(model[2].linear.weight, before[2].linear.weight)
    assert [part.training for part in model] == [True, False, True]
    assert all(weight.grad is None for weight in model.parameters())
    assert la.n_params == 10
    assert "2/2" in capsys.readouterr().err


@routes
def test_an_interruption_restores_the_model(structure):
    model, x, y = problem()
    before = copy.deepcopy(model.state_dict())

    class Interrupted:
        passes = 0

        def __iter__(self):
            self.passes += 1
            if self.passes == 12:
                assert not torch.equal(model[0].weight, before["0.weight"])
                raise KeyboardInterrupt
            return iter([(x, y)])

    with pytest.raises(KeyboardInterrupt):
        train_by_evidence(model, Interrupted(), hessian_structure=structure)
    close(model.state_dict(), before, 0)


@pytest.mark.parametrize("drop_last", [False, True])
def test_rows_that_change_between_passes_get_adam(drop_last):
    model, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), 5, shuffle=True, drop_last=drop_last)
    task = steps.Problem(model, list(model.parameters()), loader, BatchFormat())
    assert task.repeats() is not drop_last
    assert train_by_evidence(model, loader, max_rounds=1).n_data == (10 if drop_last else 13)


def test_a_large_model_takes_the_kronecker_route():
    model = nn.Sequential(nn.Linear(100, 31), NaturalHeteroscedasticHead(31))
    la = train_by_evidence(model, [(torch.randn(9, 100), torch.randn(9))], max_rounds=1)
    assert isinstance(la, HeteroKronLaplace)


def test_mistakes():
    model, x, y = problem()
    for change, message in [
        ({"train_loader": iter([(x, y)])}, "one pass"),
        ({"train_loader": [(x, y / 0)]}, "targets of batch 0"),
        ({"hessian_structure": "diag"}, "hessian_structure"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"model": problem()[0].requires_grad_(False)}, "frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_by_evidence(**{"model": model, "train_loader": [(x, y)]} | change)
