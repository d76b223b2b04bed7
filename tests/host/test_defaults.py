"""What the posteriors give when nothing is chosen."""

import pickle

import pytest
import torch
from helpers import close, dense, draw_targets, fitted, mlp, problem, trained
from laplace import Laplace
from torch import nn

from laplace_hetero import (
    Batch,
    ErrorBars,
    HeteroEF,
    HeteroscedasticLaplaceRegressor,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    ToNatural,
    compare_structures,
    train_by_evidence,
)
from laplace_hetero._structures import lowrank

NAME = "heteroscedastic_regression"


def regressor(**options):
    body = nn.Sequential(nn.Linear(1, 16), nn.Tanh())
    return HeteroscedasticLaplaceRegressor(body, NaturalHeteroscedasticHead(16), **options)


def test_the_regressor_keeps_its_networks_accuracy_on_low_noise_data():
    x = 4 * torch.rand(600, 1) - 2
    own = regressor().fit([(x, x.sin() + 0.02 * torch.randn(600, 1))], lr=3e-2, epochs=1000)
    network, sampled = (
        (own.predict_distribution(x, method=method).mean - x.sin()).square().mean().sqrt()
        for method in ("linearized", "sampling")
    )
    assert sampled < 1.1 * network


def test_the_regressors_curvature_is_full_where_that_is_affordable():
    for features, structure in (16, "full"), (2000, "kron"):
        own = HeteroscedasticLaplaceRegressor(nn.Identity(), NaturalHeteroscedasticHead(features))
        own.fit([(torch.randn(5, features), torch.randn(5))], epochs=0)
        assert own.laplace.approximation.structure == structure
        assert not own.laplace.approximation.empirical


def test_a_regressor_with_new_defaults_opens_a_fit_of_the_published_recipe():
    x, y = torch.randn(2, 50, 1)
    old, new = regressor(hessian_structure="diag", backend=HeteroEF).fit([(x, y)]), regressor()
    new.load_state_dict(old.state_dict())
    draws = (
        r.predict_distribution(x, generator=torch.Generator().manual_seed(0)) for r in (old, new)
    )
    close(*(own.samples for own in draws))
    assert new.fit([(x, y)]).laplace.approximation.structure == "full"
    with pytest.raises(ValueError, match="differs in its structure"):
        regressor(hessian_structure="kron").load_state_dict(old.state_dict())


def natural_mlp(inputs, targets, width=12):
    return nn.Sequential(*mlp(inputs, width=width)[:-1], NaturalHeteroscedasticHead(width, targets))


def by_likelihood(model, batch, steps=150):
    optimizer = torch.optim.Adam(model.parameters(), 2e-2, weight_decay=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        NaturalGaussianNLLLoss()(model(batch[0]), *batch[1:]).backward()
        optimizer.step()
    return model


def test_low_rank_chooses_its_rank():
    x = torch.randn(300, 2)
    y = x[:, :1].sin() + 0.2 * torch.randn(300, 1)
    model = by_likelihood(natural_mlp(2, 1), (x, y))
    chosen, full = (fitted(model, x, y, "all", s, backend_kwargs=None) for s in ("lowrank", "full"))
    close(chosen(x)[2], full(x)[2], 0.01)
    table = compare_structures(model, [(x, y)], [(x, y)], [("all", "lowrank"), ("all", "full")])
    assert table.rows[1]["width"] == pytest.approx(table.rows[2]["width"], rel=0.01)


def test_low_rank_refuses_a_default_sketch_that_is_too_small(monkeypatch):
    monkeypatch.setattr(lowrank, "_AUTO_WIDTHS", (8, 8))
    x, y = torch.randn(300, 2), torch.randn(300, 1)
    with pytest.raises(ValueError, match=r"A rank of .* would do"):
        fitted(natural_mlp(2, 1), x, y, "all", "lowrank", backend_kwargs=None)(x)
    table = compare_structures(natural_mlp(2, 1), [(x, y)], [(x, y)], [("all", "lowrank")])
    assert "would do" in table.rows[1]["reason"]


def test_low_rank_with_its_new_default_opens_a_fit_of_rank_ten():
    model, x, y = problem()
    old = fitted(model, x, y, "all", "lowrank", backend_kwargs={"low_rank": 10})
    new = Laplace(model, NAME, "all", "lowrank")
    new.load_state_dict(old.state_dict())
    close((new(x), pickle.loads(pickle.dumps(new))(x)), (old(x), old(x)))
    new.fit([(x, y)])
    close(new(x), fitted(model, x, y, "all", "lowrank", backend_kwargs=None)(x))


def test_gp_refuses_a_prior_that_rounding_would_swamp():
    model, x, y = problem(rows=50)
    weak, full = (fitted(model, x, y, "all", s, prior_precision=1e-7) for s in ("gp", "full"))
    close(weak(x)[2], full(x)[2], 1e-2)
    weak.prior_precision = 1e-14
    with pytest.raises(ValueError, match="would lose its accuracy to rounding"):
        weak(x)
    weak.optimize_prior_precision(
        method="gridsearch", val_loader=[(x, y)], log_prior_prec_min=-14, grid_size=5
    )
    assert weak.prior_precision > 1e-10


def test_a_refused_calibration_costs_the_comparison_one_row():
    model, x, y = problem(rows=90)
    model[0].weight.data /= 1000
    train, valid, test = ([batch] for batch in zip((1000 * x).split(30), y.split(30)))
    table = compare_structures(model, train, test, [("all", "gp")], val_loader=valid, n_subset=30)
    assert table.rows[1]["reason"] is None and "differ greatly" in table.rows[2]["reason"]


def test_the_exact_density_is_refused_where_it_cannot_be_integrated():
    model, x, _ = problem(rows=5)
    model[2].linear.bias.data[0] += 30
    y = draw_targets(model, x)
    la = fitted(model, x[:2], y[:2], prior_precision=0.02)
    assert la.predict_distribution(x, "exact").log_prob(y).isfinite().all()
    la.prior_precision = 1e-3
    with pytest.raises(ValueError, match="too wide to integrate"):
        la.predict_distribution(x, "exact").log_prob(y)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(2, width=12)[:-1]
        self.heads = nn.ModuleList(NaturalHeteroscedasticHead(12) for _ in range(2))

    def forward(self, x):
        features = self.body(x)
        return torch.stack([head(features) for head in self.heads], -1).flatten(1)


def half_labelled(model):
    x = torch.randn(600, 2)
    y = x.sin() + 0.2 * torch.randn(600, 2)
    batch = Batch(x, y, torch.stack([x[:, 0] < 9, x[:, 1] < 0], 1))
    return by_likelihood(model, batch), batch


def kron_over_full(model, subset, batch, x):
    found = []
    for structure in "kron", "full":
        la = Laplace(model, NAME, subset, structure)
        la.fit([batch])
        found.append(la(x, diagonal_output=True)[2][:, 1])
    return (found[0] / found[1]).median()


@pytest.mark.parametrize("build", [lambda: natural_mlp(2, 2), Towers], ids=["one head", "two"])
def test_kron_knows_where_a_target_has_no_labels(build):
    model, batch = half_labelled(build())
    far, labelled = batch.x[batch.x[:, 1] > 1], batch.weight[:, 1]
    assert 0.5 < kron_over_full(model, "last_layer", batch, far) < 2
    # Over all weights, kron understates the variance in a region without any rows too.
    without = kron_over_full(model, "all", (batch.x[labelled], batch.y[labelled]), far)
    assert kron_over_full(model, "all", batch, far) > 0.4 * without


def test_with_gaps_each_targets_kron_is_that_of_its_own_rows():
    model, x, y = problem(2, rows=30)
    known = torch.rand(30, 2) < 0.6
    known[:10] = True
    la = Laplace(model, NAME)
    for start in 0, 10, 20:
        la.fit([Batch(*(part[start : start + 10] for part in (x, y, known)))], override=False)
    for target, rows in enumerate(known.T):
        alone = fitted(model, x[rows], y[rows], structure="kron")
        close(
            la(x, diagonal_output=True)[2][:, target], alone(x, diagonal_output=True)[2][:, target]
        )
    loaded = Laplace(model, NAME)
    loaded.load_state_dict(la.state_dict())
    close((loaded(x), pickle.loads(pickle.dumps(la))(x)), (la(x), la(x)))
    close(la.freeze()(x), la(x, diagonal_output=True))
    posterior, eye = la.fitted_model.posterior, torch.eye(la.n_params, dtype=x.dtype)
    root = posterior.whiten(eye)
    close(posterior.colour(eye), root.T)
    close(-2 * root.slogdet()[1], la.log_det_posterior_precision)
    close(la.square_norm(la.mean + root[:, 3]), torch.ones((), dtype=x.dtype))
    with pytest.raises(AttributeError, match="its own input factor"):
        dense(la)


def test_the_empirical_fishers_kron_refuses_gaps_but_takes_weights_of_rows():
    model, x, y = problem(2)
    la = Laplace(model, NAME, backend=HeteroEF)
    with pytest.raises(ValueError, match="different gaps"):
        la.fit([Batch(x, y, torch.rand(13, 2) < 0.5)])
    la.fit([Batch(x, y, torch.arange(13))])
    assert la.n_data == 78


@pytest.mark.parametrize("noise", [0.05, 0.3, 0.6])
def test_a_mean_and_a_negative_log_variance_are_refused(noise):
    x = torch.randn(400, 1)
    y = 1.5 * x.sin() + noise * torch.randn(400, 1)
    model = trained(mlp(1, 2), x, torch.cat([y, torch.full_like(y, noise**2).log()], 1))
    loader = list(zip(x.split(8), y.split(8)))
    with pytest.raises(ValueError, match=r"ToNatural\(.log_variance.\)"):
        Laplace(model, NAME).fit(loader)
    Laplace(nn.Sequential(model, ToNatural("log_variance")), NAME).fit(loader)


class OwnHead(nn.Sequential):
    def forward(self, x):
        first, second = super().forward(x).chunk(2, -1)
        return torch.cat([first, -second.exp() / 2], -1)


@pytest.mark.filterwarnings("ignore:The standardized residuals")
@pytest.mark.parametrize("steps", [0, 3, 10, 30, 150])
def test_natural_parameters_from_a_users_own_head_are_taken_at_any_stage(steps):
    for _ in range(5):
        x = torch.randn(400, 1)
        y = 1.5 * x.sin() + 0.3 * torch.randn(400, 1)
        assert fitted(by_likelihood(OwnHead(*mlp(1, 2)), (x, y), steps), x, y).n_data == 400


@pytest.mark.filterwarnings("ignore:The evidence had not settled")
def test_training_makes_natural_parameters_of_any_outputs():
    x = torch.randn(200, 1)
    y = x.sin() + 0.1 * torch.randn(200, 1)
    start = trained(mlp(1, 2, 4), x, torch.cat([y, torch.full_like(y, -4)], 1))
    la = train_by_evidence(start, [(x, y)], max_rounds=10)
    assert (la(x)[0] - x.sin()).abs().mean() < 0.1


def test_conditioning_stores_only_sums_over_the_new_rows():
    model, x, y = problem(rows=60)
    bars = fitted(model, x[:20], y[:20], "all").condition(x[20:], y[20:])
    shuffled = fitted(model, x[:20], y[:20], "all").condition(x[20:].flip(0), y[20:].flip(0))
    stored, other = (own.state_dict()["members"][0]["observations"] for own in (bars, shuffled))
    close(stored[:10].abs(), other[:10].abs(), 1e-6)
    rows = nn.functional.normalize(bars.fitted_model.observations)
    assert (nn.functional.normalize(stored) @ rows.T).abs().max() < 0.999
    close(ErrorBars.from_state_dict(model, bars.state_dict())(x), bars(x))
