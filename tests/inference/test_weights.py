"""Weights, missing labels and Student-t noise, through every structure and workflow."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import EVERY, HEAD, NAME, SUBNETWORK, build, close, dense, every, observe, problem
from laplace import Laplace
from laplace.curvature import BackPackEF, BackPackGGN
from reference import Reference, losses
from torch import nn
from torch.utils.data import DataLoader

from laplace_hetero import (
    Batch,
    HeteroEF,
    HeteroGGN,
    HeteroscedasticLaplaceRegressor,
    NaturalHeteroscedasticHead,
    StudentTLikelihood,
    compare_structures,
    conformalize,
    train_by_evidence,
)

KINDS = {HeteroGGN: "ggn", HeteroEF: "ef", BackPackGGN: "ggn", BackPackEF: "ef"}
COUNTS = torch.tensor([2, 0, 1, 3, 1, 0, 0, 0, 1, 4, 1, 2, 1])


def split(*parts, size=4):
    return [Batch(*batch) for batch in zip(*(part.split(size) for part in parts))]


def repeated(x, y):
    return [(x.repeat_interleave(COUNTS, 0), y.repeat_interleave(COUNTS, 0))]


def fit(model, loader, *pair, **options):
    la = build(model, *pair, **options)
    la.fit(loader)
    return la


def with_gaps(y):
    known = torch.rand(y.shape) < 0.7
    return y.masked_fill(~known, torch.nan), known


@every
@pytest.mark.parametrize("backend", KINDS)
def test_integer_weights_equal_repeated_rows(subset, structure, backend):
    model, x, y = problem(2)
    expected = fit(model, repeated(x, y), subset, structure, backend=backend)
    absent = (COUNTS == 0)[:, None]
    loader = split(
        x.masked_fill(absent, torch.nan), y.masked_fill(absent, torch.nan), COUNTS, size=3
    )
    la = fit(model, loader, subset, structure, backend=backend)
    close(dense(la), dense(expected))
    close((observe(la, x), la.n_obs), (observe(expected, x), expected.n_obs))


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_weights_of_sequences_and_convolutions(structure):
    model = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.Tanh(), NaturalHeteroscedasticHead(4))
    model, x, y = model.double(), torch.randn(13, 3, 4).double(), torch.randn(13, 3).double()
    la, expected = (
        fit(model, rows, "all", structure) for rows in (split(x, y, COUNTS), repeated(x, y))
    )
    close((observe(la, x), la.n_obs), (observe(expected, x), expected.n_obs))


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("df", [None, 4.5])
@pytest.mark.parametrize("subset", ["last_layer", "all", "subnetwork"])
def test_masked_targets_and_student_t_equal_the_reference(subset, df, backend):
    model, x, y = problem(3)
    y, known = with_gaps(y)
    weight = known * (0.5 + torch.rand(13, 3).double())
    oracle = Reference(model, HEAD if subset == "last_layer" else None)
    columns = SUBNETWORK if subset == "subnetwork" else slice(None)
    full = oracle.curvature(x, y, KINDS[backend], df=df, weight=weight)[columns][:, columns]
    options = (
        {"backend": backend} | {"subnetwork_indices": SUBNETWORK}
        if subset == "subnetwork"
        else {"backend": backend}
    )
    for structure, curvature in ("full", full), ("diag", full.diag().diag()):
        la = Laplace(model, StudentTLikelihood(df) if df else NAME, subset, structure, **options)
        la.fit(split(x, y, weight))
        close(dense(la), curvature)
        evidence = oracle.evidence(x, y, curvature, 1.0, columns=columns, df=df, weight=weight)
        close(la.log_marginal_likelihood(), evidence)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_kron_has_the_masked_student_t_blocks_of_one_input(subset):
    model, x, y = problem(3, rows=7)
    x, (y, known) = x[:1].expand(7, -1), with_gaps(y)
    oracle = Reference(model, HEAD if subset == "last_layer" else None)
    blocks = torch.block_diag(*(torch.ones(w.numel(), w.numel()) for w in oracle.weights.values()))
    la = Laplace(model, StudentTLikelihood(3), subset, "kron")
    la.fit(split(x, y, known))
    expected = oracle.curvature(x, y, df=3, weight=known.double()) * blocks
    root = la.fitted_model.posterior.whiten(torch.eye(len(blocks), dtype=x.dtype))
    close(root @ root.T, torch.linalg.inv(expected + torch.eye(len(blocks))))


def test_a_student_t_fit_predicts_and_draws_heavy_tails():
    model, x, y = problem()
    la = Laplace(model, StudentTLikelihood(5))
    la.fit([(x, y)])
    result = la.predict_distribution(x)
    law = torch.distributions.StudentT(5, result.mean, (0.6 * result.variance).sqrt())
    close(result.log_prob(y), law.log_prob(y))
    la.prior_precision = 1e12
    draws = la.predictive_samples(x[:1], n_samples=200_000, generator=torch.Generator())
    bound = la.predict_distribution(x[:1]).icdf(0.998)
    assert (draws > bound).double().mean() == pytest.approx(0.002, abs=4e-4)
    with pytest.raises(ValueError, match="likelihood"):
        build(model, structure="kron").load_state_dict(la.state_dict())
    close(
        copy.deepcopy(la).predict_distribution(x).log_prob(y),
        la.predict_distribution(x).log_prob(y),
    )


class TakesMappings(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch["x"])


def test_every_way_to_pass_a_weight():
    model, x, y = problem()
    expected = observe(fit(model, repeated(x, y)), x)
    rows = [Batch(*row) for row in zip(x, y, COUNTS.tolist())]
    for loader in (
        DataLoader(rows, 5),
        split(x, y[:, 0], COUNTS),
        split(x, y[:, 0], COUNTS[:, None]),
    ):
        close(observe(fit(model, loader), x), expected)
    unweighted = DataLoader([Batch(*row) for row in zip(*repeated(x, y)[0])], 5)
    la = fit(model, unweighted)
    close(observe(la, x), expected)
    close(la(DataLoader(rows, 5)), expected[0])
    la = fit(TakesMappings(*model), [{"x": x, "labels": y, "w": COUNTS}], dict_key_weight="w")
    close(observe(la, {"x": x}), expected)


def test_bad_weights_and_unmarked_gaps():
    model, x, y = problem(2)
    gaps, known = with_gaps(y)
    for loader, message in [
        ([(x, gaps)], r"Batch\(x, y, weight=y.isfinite\(\)\)"),
        ([Batch(x, gaps, torch.ones(13))], "targets of batch 0"),
        ([Batch(x, y, COUNTS - 1)], "batch 0.*negative"),
        ([Batch(x, y, COUNTS * torch.nan)], "batch 0.*finite"),
        ([Batch(x, y, torch.ones(2))], "batch 0.*shape"),
        ([Batch(x, y, 0 * COUNTS)], "no rows"),
        ([(x, y, known)], "tuple of 3.*Batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model, loader)
    with pytest.raises(ValueError, match="dict_key_weight"):
        fit(TakesMappings(*model), [{"x": x, "labels": y}], dict_key_weight="w")
    with pytest.raises(ValueError, match="dict_key_weight"):
        fit(model, [SimpleNamespace(x=x, y=y)], dict_key_weight="w")


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
@pytest.mark.parametrize("structure", ["full", "kron"])
def test_training_by_evidence_counts_repeats(structure):
    _, x, y = problem(2)
    first, second = (
        train_by_evidence(problem(2)[0], loader, hessian_structure=structure, max_rounds=1)
        for loader in ([Batch(x, y, COUNTS)], repeated(x, y))
    )
    close(observe(first, x), observe(second, x), 1e-6)


def test_student_t_training_shrugs_off_outliers_and_gaps():
    x = torch.randn(300, 1).double()
    y, known = with_gaps(x + 0.1 * torch.randn_like(x) + 5 * (torch.rand_like(x) < 0.05))
    errors = []
    for likelihood in StudentTLikelihood(3), NAME:
        model = NaturalHeteroscedasticHead(1).double()
        la = train_by_evidence(model, [Batch(x, y, known)], likelihood=likelihood)
        errors.append((la(x)[0] - x).abs().mean())
    assert errors[0] < 0.04 and errors[1] > 0.15


def test_the_regressor_ends_at_the_weighted_student_t_mode():
    model, x, y = problem(2, rows=30)
    y, known = with_gaps(y)
    model[0].requires_grad_(False)
    HeteroscedasticLaplaceRegressor(model[:2], model[2], 3.0, likelihood=StudentTLikelihood(4)).fit(
        [Batch(x, y, known)], lr=0.02, epochs=600
    )
    head = list(model[2].parameters())
    objective = losses(model(x), y, df=4, weight=known.double()).sum()
    objective = objective + 1.5 * sum(weight.square().sum() for weight in head)
    assert max(grad.abs().max() for grad in torch.autograd.grad(objective, head)) < 1e-3


def test_the_comparison_and_the_grid_search_count_repeats():
    model, x, y = problem(2)
    loaders = split(x, y, COUNTS), repeated(x, y)
    tables = [compare_structures(model, rows, rows, EVERY[:3]).rows for rows in loaders]
    for weighted, plain in zip(*tables):
        scores = [key for key in plain if not key.endswith("seconds")]
        assert [weighted[key] for key in scores] == pytest.approx([plain[key] for key in scores])
    seen = []
    for rows in loaders:
        la = fit(model, rows)
        search = {"method": "gridsearch", "val_loader": rows, "grid_size": 1}
        la.optimize_prior_precision(loss=lambda *parts: seen.append(parts) or 0, **search)
    close(*seen)


def test_conformalize_leaves_out_missing_labels():
    model, x, y = problem(2, rows=40)
    la, (gaps, known) = fit(model, [(x, y)]), with_gaps(y)
    upper = conformalize(la, split(x, gaps, known)).interval(x, 0.8)[1]
    for target, rows in enumerate(known.T):
        expected = conformalize(la, [(x[rows], y[rows])]).interval(x, 0.8)[1]
        close(upper[:, target], expected[:, target])
    known[3:, 0] = False
    with pytest.raises(ValueError, match=r"there are [0-3]"):
        conformalize(la, [Batch(x, gaps, known)]).interval(x)
