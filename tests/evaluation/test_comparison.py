import copy
import time

import pytest
import torch
from helpers import SUBNETWORK, batches, close, draw_targets, fitted, problem
from reference import Reference, losses
from torch import nn

from laplace_hetero import HeteroEF, compare_structures


def test_every_row_has_its_posteriors_scores():
    model, x, y = problem(2, rows=30)
    query = torch.randn(11, 3).double()
    truth, weights = draw_targets(model, query), copy.deepcopy(model.state_dict())
    start = time.perf_counter()
    table = compare_structures(model, iter(batches(x, y)), iter(batches(query, truth)), level=0.6)
    elapsed = time.perf_counter() - start
    close(model.state_dict(), weights, 0)
    alone, *rows = table.rows
    assert (alone["structure"], alone["epistemic_share"], alone["log_evidence"]) == ("MAP", 0, None)
    assert alone["log_likelihood"] == pytest.approx(-losses(model(query), truth).mean().item())
    assert len(rows) == 7
    for row in rows:
        prior = row["prior_precision"]
        options = {"prior_precision": prior, "backend_kwargs": None}
        la = fitted(model, x, y, row["subset"], row["structure"], **options)
        result = la.predict_distribution(query)
        error, half = truth - result.mean, 0.8416212335729143 * result.stddev
        expected = {
            "log_evidence": la.log_marginal_likelihood(),
            "log_likelihood": result.log_prob(truth).mean(),
            "crps": result.crps(truth).mean(),
            "rmse": error.square().mean().sqrt(),
            "coverage": (error.abs() < half).double().mean(),
            "width": 2 * half.mean(),
            "epistemic_share": (result.epistemic_variance / result.variance).mean(),
            "n_weights": la.n_params,
        }
        assert {key: row[key] for key in expected} == pytest.approx(
            {key: float(value) for key, value in expected.items()}
        )
        assert 0 < row["fit_seconds"] < row["fit_seconds"] + row["predict_seconds"] < elapsed
        stored = la.state_dict()["curvature"]
        assert row["megabytes"] == 8 * sum(part.numel() for part in stored) / 1e6
        for factor in 0.95, 1.05:
            assert la.log_marginal_likelihood(prior * factor) < row["log_evidence"]


def test_a_structure_that_is_too_large_is_a_row_with_the_reason():
    model, x, y = problem()
    pairs = [("all", "full"), ("all", "diag")]
    table = compare_structures(model, [(x, y)], [(x, y)], pairs, max_full_weights=5)
    assert "Skipped all full: A full posterior over 26 weights" in str(table)
    assert len(set(map(len, str(table).splitlines()[:4]))) == 1
    assert table.to_dataframe().log_likelihood.isna().tolist() == [False, True, False]


def test_options_reach_the_posteriors_that_take_them():
    model, x, y = problem()
    pairs = [("subnetwork", "full"), ("all", "full")]
    table = compare_structures(
        model, [(x, y)], [(x, y)], pairs, subnetwork_indices=SUBNETWORK, backend=HeteroEF
    )
    reference, row = Reference(model), table.rows[2]
    evidence = reference.evidence(x, y, reference.curvature(x, y, "ef"), row["prior_precision"])
    assert row["log_evidence"] == pytest.approx(evidence.item())
    assert table.rows[1]["n_weights"] == len(SUBNETWORK)


def test_a_frozen_model_compares_its_last_layer():
    model, x, y = problem()
    table = compare_structures(model.requires_grad_(False), [(x, y)], [(x, y)])
    assert {row["subset"] for row in table.rows} == {"none", "last_layer"}


def test_mistakes_are_errors_and_not_rows():
    model, x, y = problem()
    good = {"model": model, "train_loader": [(x, y)], "test_loader": [(x, y)]}
    for change, message in [
        ({"structures": ["diag"]}, "pairs"),
        ({"structures": [("last_layer", "lowrank")]}, "These pairs do"),
        ({"level": 90}, "level"),
        ({"test_loader": [(x, y / 0)]}, "targets of batch 0"),
        ({"test_loader": []}, "no rows"),
        ({"model": nn.Linear(3, 1).double()}, "NaturalHeteroscedasticHead"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare_structures(**good | change)
