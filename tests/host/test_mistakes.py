"""Data as users bring it, and their mistakes, for every structure and backend."""

import copy

import pytest
import torch
from helpers import Lambda, batches, build, close, dense, every, fitted, problem
from laplace.curvature import BackPackEF, BackPackGGN
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from laplace_hetero import HeteroEF, HeteroGGN, ToNatural

backends = pytest.mark.parametrize("backend", [HeteroGGN, HeteroEF, BackPackGGN, BackPackEF])


def spoiled(values, bad):
    values = values.clone()
    values[7, 0] = bad
    return values


@every
@backends
def test_forms_of_targets_and_loaders(subset, structure, backend):
    model, x, y = problem()
    y = y.round()
    expected = fitted(model, x[:12], y[:12], subset, structure, backend=backend)
    data = TensorDataset(x, y)
    for loader in (
        [(x[:12], y[:12, 0])],
        [(x[:12], y[:12].long())],
        DataLoader(data, 4, drop_last=True),
        DataLoader(data, 5, sampler=SubsetRandomSampler(range(12))),
        iter(batches(x[:12], y[:12], 11)),
        [(x[:0], y[:0]), (x[:1], y[:1]), (x[1:12], y[1:12])],
    ):
        la = build(model, subset, structure, backend=backend)
        la.fit(loader)
        assert la.n_data == 12
        close(dense(la), dense(expected))
        close(la.log_marginal_likelihood(), expected.log_marginal_likelihood())


@every
@backends
def test_bad_batches_are_named_and_the_posterior_survives(subset, structure, backend):
    model, x, y = problem()
    la = fitted(model, x, y, subset, structure, backend=backend)
    before = la(x), la.log_marginal_likelihood()
    for loader, message in (
        (batches(spoiled(x, torch.nan), y), "inputs of batch 1"),
        (batches(spoiled(x, torch.inf), y), "inputs of batch 1"),  # Tanh would hide this one.
        (batches(x, spoiled(y, torch.nan)), "targets of batch 1"),
        (batches(x, spoiled(y, -torch.inf)), "targets of batch 1"),
        ([], "no rows"),
        ([(x, y, y)], "tuple of 3"),
        ([x], r"pair `\(x, y\)`"),
        ([{"x": x, "y": y}], "dict_key_y"),
        ([(x, y.T)], "targets have shape"),
        ([(x, y.expand(-1, 2))], "targets have shape"),
        ([(x, y[:1])], "targets"),
    ):
        for override in True, False:
            with pytest.raises(ValueError, match=message):
                la.fit(loader, override=override)
    with pytest.raises(ValueError, match="inputs of batch 0"):
        la(spoiled(x, torch.nan))
    nn.init.constant_(model[2].linear.bias, torch.nan)
    with pytest.raises(ValueError, match="outputs of batch 0"):
        la.fit(batches(x, y))
    close((la(x), la.log_marginal_likelihood()), before, 0)


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp().chunk(2, -1)


@every
@backends
@pytest.mark.parametrize(
    "ending", [[Pair(4, 2)], [nn.Linear(4, 3)], [nn.Linear(4, 2), nn.Softplus()]]
)
def test_other_outputs_are_refused_with_the_line_to_add(subset, structure, backend, ending):
    model, x, y = problem()
    with pytest.raises(ValueError, match="ToNatural"):
        fitted(
            nn.Sequential(*model[:2], *ending).double(), x, y, subset, structure, backend=backend
        )


@every
def test_a_log_variance_that_passes_for_eta_is_refused(subset, structure, recwarn):
    model, x, _ = problem(rows=50)
    plain = nn.Sequential(*model[:2], model[2].linear)
    plain[2].bias.data[1] = -5
    mean, log_variance = plain(x).detach().chunk(2, -1)
    y = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    fitted(nn.Sequential(*plain, ToNatural("log_variance")), x, y, subset, structure)
    assert not recwarn
    plain[2].bias.data[0] += 3
    with pytest.raises(ValueError, match="log_variance"):
        fitted(plain, x, y + 3, subset, structure)


@every
def test_bad_arguments_are_named(subset, structure):
    model, x, y = problem()
    for name, value in (
        ("prior_precision", -1.0),
        ("prior_precision", torch.nan),
        ("prior_precision", torch.ones(77)),
        ("prior_mean", torch.ones(77)),
        ("sigma_noise", 2),
        ("temperature", 0),
        ("backend", "ggn"),
    ):
        with pytest.raises(ValueError, match=name):
            fitted(model, x, y, subset, structure, **{name: value})
    la = build(model, subset, structure)
    for call in la, la.predict_distribution, lambda _: la.sample(), lambda _: la.state_dict():
        with pytest.raises(AttributeError, match="fit"):
            call(x)
    la.fit([(x, y)])
    for name, call in (
        ("n_samples", lambda: la.predict_distribution(x, "sampling", 0)),
        ("n_samples", lambda: la.sample(0)),
        ("method", lambda: la.predict_distribution(x, "glm")),
        ("pred_type", lambda: la(x, "gp")),
        ("sigma_noise", lambda: la.log_marginal_likelihood(sigma_noise=2.0)),
        ("inputs alone", lambda: la((x, y))),
    ):
        with pytest.raises(ValueError, match=name):
            call()


@every
@backends
def test_results_have_the_models_dtype(subset, structure, backend):
    model, x, y = problem(dtype=torch.float32)
    la = fitted(model, x, y.double(), subset, structure, backend=backend)
    results = [*la(x), la.log_marginal_likelihood(), la.sample(2)]
    for method in "sampling", "exact":
        results.append(la.predict_distribution(x, method).log_prob(y.double()))
    assert {result.dtype for result in results} == {torch.float32}


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_almost_noise_free_targets_in_float32(subset):
    model, x, _ = problem(rows=2000, dtype=torch.float32)
    model[2].linear.weight.data[0] *= 1e6
    model[2].linear.bias.data[1] = 14
    single = fitted(model, x, torch.zeros(2000), subset)
    double = fitted(copy.deepcopy(model).double(), x.double(), torch.zeros(2000), subset)
    ratio = single(x)[2] / double(x.double())[2]
    assert (ratio - 1).abs().max() < 0.01


@every
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_does_not_drift(subset, structure, autocast):
    model, x, y = problem(rows=4, dtype=torch.float32)
    exact = dense(fitted(model, x, y, subset, structure))
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    once, often = build(model, subset, structure), build(model, subset, structure)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        once.fit([(x, y)])
        often.fit([(x, y)] * 1000)
        assert often(x)[2].isfinite().all()
    assert (dense(often) / 1000 - dense(once)).norm() < 1e-5 * exact.norm()
    assert (dense(once) - exact).norm() < 0.05 * exact.norm()


@every
@pytest.mark.parametrize(
    "layer",
    [
        Lambda(lambda x: nn.functional.dropout(x, 0.3)),
        Lambda(lambda x: x - x.mean(0)),
        nn.BatchNorm1d(3, affine=False, track_running_stats=False),
    ],
)
def test_inputs_that_mix_rows_or_are_random_are_refused(subset, structure, layer):
    model, x, y = problem()
    with pytest.raises(ValueError, match="depend on that row alone"):
        fitted(nn.Sequential(layer, model), x, y, subset, structure)


def test_an_activation_kept_outside_the_model_is_refused():
    model, x, y = problem()
    stale = model[:2](x).detach()
    model[1] = Lambda(lambda _: stale)
    with pytest.raises(ValueError, match="turned 4 rows into an output of shape"):
        fitted(model, x, y)


def test_a_dataset_without_its_loader_is_refused():
    model, x, y = problem()
    with pytest.raises(ValueError, match="DataLoader"):
        build(model, "all").fit(torch.utils.data.TensorDataset(x, y))


def test_adding_rows_at_other_weights_is_warned_of():
    model, x, y = problem()
    la = fitted(model, x, y)
    model[0].bias.data += 0.1
    with pytest.warns(UserWarning, match="weights changed"):
        la.fit([(x, y)], override=False)
