"""Failures, interruptions, threads and gradient modes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import batches, build, close, every, fitted, problem
from torch import nn


class Fuse:
    """A hook that raises Ctrl-C on a chosen call. Copies of a model share it."""

    def __init__(self):
        self.left = -1

    def __call__(self, *args):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


def seeded():
    return torch.Generator().manual_seed(1)


@every
def test_ctrl_c_in_any_forward_pass_changes_nothing(subset, structure):
    model, x, y = problem(2)
    fuse = Fuse()
    model[1].register_forward_hook(fuse)
    la = fitted(model, x[:7], y[:7], subset, structure, prior_precision=2.0)
    weights, loader = copy.deepcopy(model.state_dict()), batches(x, y)

    def observe():
        return la(x), la.log_marginal_likelihood(), la.prior_precision, la.n_data

    before = observe()
    for work in [
        lambda: la.predict_distribution(x, "sampling", 3),
        lambda: la.predict_distribution(loader, "exact"),
        lambda: la.optimize_prior_precision(method="gridsearch", val_loader=loader, grid_size=2),
        lambda: la.fit(loader, override=False),
        lambda: la.fit(loader),
    ]:
        for call in range(1, 100):
            fuse.left = call
            try:
                work()
            except KeyboardInterrupt:
                close(observe(), before, 0)
                close(model.state_dict(), weights, 0)
            else:
                break
        assert 1 < call < 99
        fuse.left = -1
        before = observe()


@every
def test_ctrl_c_in_the_search_by_evidence_keeps_the_prior(subset, structure, monkeypatch):
    la = fitted(*problem(), subset, structure, prior_precision=2.0)
    fuse, step = Fuse(), torch.optim.Adam.step
    fuse.left = 4
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (step(self), fuse()))
    with pytest.raises(KeyboardInterrupt):
        la.optimize_prior_precision()
    assert la.prior_precision.tolist() == [2.0]


class Remembers(nn.Module):
    def forward(self, x):
        self.kept = x
        torch.ones(40, 40).matrix_exp()  # Lets another thread in.
        return self.kept.tanh()


@every
def test_four_threads_share_one_object(subset, structure):
    model, x, y = problem(2)
    model[1] = Remembers()
    la, queries = fitted(model, x, y, subset, structure), torch.randn(16, 5, 3).double()

    def predict(query):
        exact = la.predict_distribution(query, "exact").variance
        return la(query), la(query, "nn", n_samples=4, generator=seeded()), exact

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predict, queries))
    close(results, list(map(predict, queries)), 1e-12)


@every
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_modes_change_nothing(subset, structure, mode):
    model, x, y = problem(2)

    def run():
        la = fitted(model, x.clone(), y.clone(), subset, structure)
        la.optimize_prior_precision(n_steps=3)
        la.load_state_dict(la.state_dict())
        return la, (la(x.clone()), la(x.clone(), "nn", generator=seeded()), la.sample(2, seeded()))

    with mode():
        la, results = run()
        assert not torch.is_grad_enabled()
    close(results, run()[1], 1e-12)
    prior = torch.ones(1, dtype=torch.float64, requires_grad=True)
    la.log_marginal_likelihood(prior).backward()
    assert prior.grad.isfinite().all()


@every
def test_the_global_random_state_is_left_alone(subset, structure):
    model, x, y = problem(2)
    state = torch.get_rng_state()
    la = build(model, subset, structure)
    la.fit(batches(x, y))
    la.predict_distribution(x, "sampling", generator=seeded()).sample((2,), seeded())
    la(x)
    assert torch.equal(torch.get_rng_state(), state)
