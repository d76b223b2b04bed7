"""Curvature, evidence and predictions against the standalone reference."""

import pytest
import reference
import torch
from helpers import (
    EVERY,
    HEAD,
    SUBNETWORK,
    batches,
    build,
    close,
    covariance_of,
    dense,
    fitted,
    problem,
)
from laplace.curvature import BackPackEF, BackPackGGN, CurvlinopsEF, CurvlinopsGGN
from reference import Reference
from torch import nn
from torch.autograd.functional import jacobian

from laplace_hetero import HeteroEF, HeteroGGN, NaturalHeteroscedasticHead

KINDS = {HeteroGGN: "ggn", HeteroEF: "ef", BackPackGGN: "ggn", BackPackEF: "ef"}
LINKS = [("exp", 0.0), ("softplus", 0.0), ("exp", 0.3)]


def columns_of(subset):
    return SUBNETWORK if subset == "subnetwork" else slice(None)


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize(("link", "floor"), LINKS)
@pytest.mark.parametrize("subset", ["last_layer", "all", "subnetwork"])
def test_diag_and_full(subset, link, floor, targets, backend):
    model, x, y = problem(targets, link, floor)
    names, columns = HEAD if subset == "last_layer" else None, columns_of(subset)
    oracle = Reference(model, names)
    full = oracle.curvature(x, y, KINDS[backend])[columns][:, columns]
    query = torch.randn(4, 3, dtype=x.dtype)
    linear = Reference(nn.Sequential(model[0], model[1], model[2].linear))
    start = len(linear.theta) - len(oracle.theta)
    f = linear.outputs(linear.theta, query).detach()
    rows = jacobian(lambda t: linear.outputs(t, query), linear.theta)[..., start:][..., columns]
    options = {"prior_precision": 4.5, "temperature": 1.3, "prior_mean": 0.2, "backend": backend}

    for structure, curvature in ("full", full), ("diag", full.diag().diag()):
        la = fitted(model, x, y, subset, structure, **options)
        close(dense(la), curvature)
        evidence = oracle.evidence(x, y, curvature, 4.5, 1.3, 0.2, columns)
        close(la.log_marginal_likelihood(), evidence)
        close(la.log_likelihood - (la.log_det_ratio + la.scatter) / 2, evidence)
        covariance = covariance_of(curvature / 1.3, 4.5)
        mean, noise, joint = oracle.linearized(query, covariance, columns)
        close(la(query, joint=True), (mean.flatten(), noise.flatten(), joint))
        close(la(query, diagonal_output=True), (mean, noise, joint.diag().view_as(mean)))
        blocks = joint.view(4, targets, 4, targets).diagonal(0, 0, 2).permute(2, 0, 1)
        close(la(query), (mean, noise, blocks))
        exact = la.predict_distribution(query, "exact")
        moments = exact.mean, exact.aleatoric_variance, exact.epistemic_variance
        close(moments, reference.exact(f, rows, covariance, link, floor))


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("repeats", [1, 7])
def test_kron_is_exact_per_parameter_for_one_input(subset, targets, backend, repeats):
    model, x, y = problem(targets, rows=repeats)
    x = x[:1].expand(repeats, -1)
    oracle = Reference(model, HEAD if subset == "last_layer" else None)
    mask = torch.block_diag(*(torch.ones(w.numel(), w.numel()) for w in oracle.weights.values()))
    la = fitted(model, x, y, subset, "kron", backend=backend)
    close(dense(la), oracle.curvature(x, y, KINDS[backend]) * mask)


@pytest.mark.parametrize("backend", [HeteroGGN, HeteroEF])
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize(
    ("subset", "structure", "options"),
    [
        ("last_layer", "kron", {}),
        ("all", "kron", {}),
        ("all", "lowrank", {"backend_kwargs": {"low_rank": 5}}),
    ],
)
def test_an_approximation_predicts_from_its_own_matrix(
    subset, structure, options, targets, backend
):
    model, x, y = problem(targets)
    la = fitted(model, x, y, subset, structure, temperature=0.7, backend=backend, **options)
    la.prior_precision = torch.arange(1.0, la.n_layers + 1)
    oracle = Reference(model, HEAD if subset == "last_layer" else None)
    sizes = torch.tensor([weight.numel() for weight in oracle.weights.values()])
    prior = la.prior_precision.repeat_interleave(sizes)
    close(la.log_marginal_likelihood(), oracle.evidence(x, y, dense(la), prior, 0.7))
    joint = oracle.linearized(x, covariance_of(dense(la) / 0.7, prior))[2]
    close(la(x, joint=True)[2], joint)
    close(la(x)[2][0], joint[:targets, :targets])
    close(la(x, diagonal_output=True)[2].flatten(), joint.diag())


def test_kron_factors_are_the_usual_ones():
    model, x, y = problem(3)
    (gradient, inputs), (bias,) = fitted(model, x, y, structure="kron").H_facs.kfacs
    features = model[:2](x).detach()
    close(inputs, features.T @ features / len(x))
    close(gradient, Reference(model, HEAD[1:]).curvature(x, y))
    close(bias, gradient)


def test_damped_kron_equals_the_hosts_arithmetic():
    model, x, y = problem(2)
    la = fitted(model, x, y, "all", "kron", damping=True, prior_precision=2.0, temperature=3.0)
    close(la.log_det_posterior_precision, la.posterior_precision.logdet())
    joint = Reference(model).linearized(x, la.posterior_precision.to_matrix(-1))[2]
    close(la(x, joint=True)[2], joint)


@pytest.mark.parametrize("backend", KINDS)
def test_lowrank_keeps_the_leading_eigenpairs(backend):
    model, x, y = problem(2)
    full = fitted(model, x, y, "all", backend=backend)
    whole = fitted(model, x, y, "all", "lowrank", backend=backend, backend_kwargs={"low_rank": 99})
    close(whole.log_marginal_likelihood(), full.log_marginal_likelihood())
    close(whole(x), full(x))
    ten = {"backend": backend, "backend_kwargs": {"low_rank": 10}}
    leading = fitted(model, x, y, "all", "lowrank", **ten).H[1]
    close(leading, torch.linalg.eigvalsh(full.H).flip(0)[:10])


def test_a_sketched_lowrank_never_exceeds_the_curvature(monkeypatch):
    monkeypatch.setattr("laplace_hetero._structures.lowrank._FREE_ELEMENTS", 0)
    model, x, y = problem(3, rows=40)
    full, sketched = fitted(model, x, y, "all"), fitted(model, x, y, "all", "lowrank")
    assert torch.linalg.eigvalsh(full.H - dense(sketched)).min() > -1e-9
    close(sketched.H[1][:3], torch.linalg.eigvalsh(full.H).flip(0)[:3], 0.1)
    few = fitted(model, x[:1], y[:1], "all", "lowrank")
    close(dense(few), Reference(model).curvature(x[:1], y[:1]))


@pytest.mark.parametrize("structure", ["diag", "full"])
def test_a_subnetwork_of_the_head_is_the_last_layer(structure):
    model, x, y = problem(2)
    subnetwork = fitted(
        model, x, y, "subnetwork", structure, subnetwork_indices=torch.arange(16, 36)
    )
    last = fitted(model, x, y, "last_layer", structure)
    close(subnetwork(x), last(x))
    close(subnetwork.log_marginal_likelihood(), last.log_marginal_likelihood())


class FunctionalHead(nn.Module):
    """The natural head with bare parameters, which only `torch.func` can differentiate by row."""

    def __init__(self, head):
        super().__init__()
        self.matrix, self.shift = head.linear.weight, head.linear.bias

    def forward(self, features):
        return reference.natural(features @ self.matrix.T + self.shift)


@pytest.mark.parametrize("structure", ["diag", "full"])
@pytest.mark.parametrize(
    "backends", [(HeteroGGN, CurvlinopsGGN, BackPackGGN), (HeteroEF, CurvlinopsEF, BackPackEF)]
)
def test_closed_form_torch_func_and_backpack_agree(structure, backends):
    model, x, y = problem(3)
    custom = nn.Sequential(model[0], model[1], FunctionalHead(model[2]))
    expected = fitted(custom, x, y, structure=structure, backend=backends[0], last_layer_name="2")
    for backend in backends:
        la = fitted(model, x, y, structure=structure, backend=backend)
        close(la.H, expected.H)
        close(la(x), expected(x))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("own", "backpack"), [(HeteroGGN, BackPackGGN), (HeteroEF, BackPackEF)])
def test_kron_is_the_same_from_backpack(own, backpack, bias):
    model, x, y = problem(2)
    model[2] = NaturalHeteroscedasticHead(4, 2, bias=bias).double()
    fits = [fitted(model, x, y, "all", "kron", backend=backend) for backend in (own, backpack)]
    close(dense(fits[0]), dense(fits[1]))


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_backpack_really_runs(subset, structure, monkeypatch):
    from backpack.extensions.firstorder.batch_grad.linear import BatchGradLinear

    calls, original = [], BatchGradLinear.__call__
    monkeypatch.setattr(BatchGradLinear, "__call__", lambda *a: calls.append(1) or original(*a))
    fitted(*problem(), subset, structure, backend=HeteroEF)
    assert not calls
    fitted(*problem(), subset, structure, backend=BackPackEF)
    assert calls


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_chunks_do_not_change_the_result(subset, structure, monkeypatch):
    model, x, y = problem(3)
    expected = fitted(model, x, y, subset, structure)
    results = expected(x), expected.predict_distribution(x, "exact").variance
    monkeypatch.setattr("laplace_hetero._math.memory._CHUNK_ELEMENTS", 64)
    la = fitted(model, x, y, subset, structure)
    close(dense(la), dense(expected))
    close((la(x), la.predict_distribution(x, "exact").variance), results)


@pytest.mark.parametrize("backend", [HeteroGGN, HeteroEF])
def test_wide_layers_take_the_tiled_products(backend):
    torch.manual_seed(0)
    model = NaturalHeteroscedasticHead(140, 2).double()
    x, y = torch.randn(9, 140).double(), torch.randn(9, 2).double()
    la = build(model, backend=backend)
    la.fit(batches(x, y))
    close(la.H, Reference(model).curvature(x, y, KINDS[backend]))


def test_a_problem_solved_on_paper():
    """With f = 0 and one constant feature, H = N diag(1, 1/2), and dmean = (1, 0)."""
    head = NaturalHeteroscedasticHead(1, bias=False).double()
    nn.init.zeros_(head.linear.weight)
    la = fitted(head, torch.ones(8, 1).double(), torch.ones(8), prior_precision=2.0)
    close(la.H, torch.tensor([[8.0, 0], [0, 4]]).double())
    assert [part.item() for part in la(torch.ones(1, 1).double())] == pytest.approx([0, 1, 0.1])
