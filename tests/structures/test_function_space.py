"""The `"gp"` structure, and conditioning on new rows."""

import copy
import re

import laplace
import pytest
import torch
from helpers import (
    EVERY,
    HEAD,
    NAME,
    SUBNETWORK,
    build,
    close,
    covariance_of,
    dense,
    fitted,
    problem,
    with_data,
)
from reference import Reference
from torch import nn

from laplace_hetero import (
    Batch,
    ErrorBars,
    HeteroEF,
    HeteroGGN,
    NaturalHeteroscedasticHead,
    StudentTLikelihood,
    compare_structures,
)


@pytest.mark.parametrize("likelihood", [NAME, StudentTLikelihood(4)])
@pytest.mark.parametrize("backend", [HeteroGGN, HeteroEF])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(("targets", "rows"), [(1, 5), (3, 13), (2, 40)])
def test_with_all_rows_it_is_the_full_posterior(targets, rows, subset, backend, likelihood):
    model, x, y = problem(targets, rows=rows)
    weight, query = torch.randint(3, y.shape) / 2, torch.randn(4, 3).double()
    options = {"backend": backend, "prior_precision": 0.3, "temperature": 1.5, "prior_mean": 0.1}
    full = laplace.Laplace(model, likelihood, subset, "full", **options)
    gp = laplace.Laplace(model, likelihood, subset, "gp", n_subset=rows, **options)
    results = []
    for la in full, gp:
        la.fit(iter([Batch(x[:3], y[:3], weight[:3]), Batch(x[3:], y[3:], weight[3:])]))
        exact = la.predict_distribution(query[:1], "exact").variance
        found = la(query), la(query, joint=True), la.log_marginal_likelihood(), exact
        results.append((found, la.log_prob(la.mean + 0.1)))
    close(*results, 1e-7)
    for la in full, gp:
        la.optimize_prior_precision(n_steps=1)
    close(gp.prior_precision, full.prior_precision, 1e-6)


def test_weights_that_are_no_outer_product():
    layers = nn.Conv1d(1, 2, 3), nn.LayerNorm(2), nn.Flatten(), NaturalHeteroscedasticHead(4, 2)
    model, x, y = with_data(nn.Sequential(*layers), 9, 1, 4)
    close(
        fitted(model, x, y, "all", "gp", n_subset=9)(x + 1), fitted(model, x, y, "all")(x + 1), 1e-7
    )


def test_with_a_subset_every_row_is_projected_on_its_span():
    model, x, y = problem(rows=60)
    la, oracle = fitted(model, x, y, "all", "gp", n_subset=5, seed=3), Reference(model)
    kept = la.state_dict()["curvature"][1]  # The first layer's inputs are the rows themselves.
    span = torch.linalg.eigh(oracle.curvature(kept, y[:5]))[1][:, -10:]
    projected = span @ span.T @ oracle.curvature(x, y) @ span @ span.T
    close(la(x, joint=True)[2], oracle.linearized(x, covariance_of(projected))[2], 1e-7)
    close(la(x)[2].flatten(), la(x, joint=True)[2].diag(), 1e-7)
    close(la.log_marginal_likelihood(), oracle.evidence(x, y, projected, 1.0), 1e-7)
    assert la.n_data == 60 and not torch.equal(kept, x[:5])


@pytest.mark.parametrize("n_subset", [4, 20])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_storing_continuing_freezing_and_comparing(subset, n_subset):
    model, x, y = problem(2)
    la, loaded = (
        fitted(model, x[:7], y[:7], subset, "gp", n_subset=n_subset),
        build(model, subset, "gp", n_subset=n_subset),
    )
    loaded.load_state_dict(la.state_dict())
    close((loaded(x), copy.deepcopy(la)(x, "gp")), (la(x), la(x)))
    before = la(x, diagonal_output=True)[2]
    loaded.fit([(x[7:], y[7:])], override=False)
    assert (loaded(x, diagonal_output=True)[2] < before).all()
    if n_subset > 13:
        close(loaded(x), fitted(model, x, y, subset)(x), 1e-7)
    close(loaded.freeze()(x), loaded(x, diagonal_output=True), 1e-7)
    table = compare_structures(model, [(x, y)], [(x, y)], [(subset, "gp")], n_subset=n_subset)
    assert table.rows[1]["epistemic_share"] > 0


def test_mistakes():
    model = problem()[0]
    with pytest.raises(MemoryError, match=r"1,000,000 rows.*GB.*n_subset"):
        build(model, "all", "gp", n_subset=10**6)
    for options, message in [
        ({"n_subset": None}, "n_subset"),
        ({"n_subset": 5, "prior_precision": torch.ones(4)}, "one `prior_precision`"),
        ({"n_subset": 5, "independent_outputs": True}, "independent_outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(model, "all", "gp", **options)


@pytest.mark.parametrize(("subset", "structure"), [*EVERY, ("all", "gp"), ("last_layer", "gp")])
def test_condition_is_gaussian_conditioning(subset, structure):
    model, x, y = problem(2)
    la = fitted(
        model, x[:8], y[:8], subset, structure, **{"n_subset": 8} if structure == "gp" else {}
    )
    curvature = dense(fitted(model, x[:8], y[:8], subset) if structure == "gp" else la)
    oracle = Reference(model, HEAD if subset == "last_layer" else None)
    columns = SUBNETWORK if subset == "subnetwork" else slice(None)
    mean, noise, joint = oracle.linearized(x, covariance_of(curvature), columns)
    new, before = slice(16, None), la(x)
    gain = joint[:, new] @ torch.linalg.inv(joint[new, new] + noise[8:].flatten().diag())
    moved, narrowed = (
        mean.flatten() + gain @ (y + 3 - mean)[8:].flatten(),
        joint - gain @ joint[new],
    )
    blocks = narrowed.view(13, 2, 13, 2).diagonal(0, 0, 2).permute(2, 0, 1)
    once, twice = la.condition(x[8:], y[8:] + 3), la.condition(x[8:9], y[8:9] + 3)
    twice = ErrorBars.from_state_dict(model, twice.state_dict()).condition(x[9:], y[9:] + 3)
    for result in once, twice:
        close(result(x, joint=True), (moved, noise.flatten(), narrowed), 1e-7)
        close(result(x), (moved.view(13, 2), noise, blocks), 1e-7)
    close(la(x), before, 0)


def test_condition_takes_weights_and_missing_labels():
    model, x, y = problem(2)
    la, gap = fitted(model, x, y), y[:1] * torch.tensor([1, torch.nan])
    twice = la.condition(x[:1], gap, 2 * gap.isfinite())
    close(twice(x), la.condition(x[[0, 0]], gap[[0, 0]], gap[[0, 0]].isfinite())(x))
    close(twice(x)[0][:, 1], la(x)[0][:, 1])
    with pytest.raises(ValueError, match="targets"):
        la.condition(x[:1], gap)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_lowrank_names_a_rank_that_does_and_can_choose_one():
    model, x, y = problem(2, rows=400)
    full = fitted(model, x, y, "all", prior_precision=0.1)

    def variance(rank):
        options = {"prior_precision": 0.1, "backend_kwargs": {"low_rank": rank}}
        return fitted(model, x, y, "all", "lowrank", **options)(x, diagonal_output=True)[2]

    with pytest.warns(RuntimeWarning, match="would do") as caught:
        variance(10)
    needed = int(re.search(r"A rank of (\d+)", str(caught[0].message))[1])
    assert 1 < needed / (torch.linalg.eigvalsh(full.H) > 0.1).sum() < 2.5
    close(variance(needed), full(x, diagonal_output=True)[2], 0.2)
    close(variance("auto"), full(x, diagonal_output=True)[2], 1e-3)
