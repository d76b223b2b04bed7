"""`add_error_bars`: the split, the mean, what it takes, and where its result goes."""

import copy
import io
import pickle

import pytest
import torch
from helpers import Lambda, close, mlp, trained
from torch import nn

from laplace_hetero import (
    Batch,
    ErrorBars,
    NaturalHeteroscedasticHead,
    add_error_bars,
    compare_structures,
    conformalize,
    plots,
)
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel


def with_a_gap(rows, constant=False):
    x = (1 + 2 * torch.rand(rows, 1)) * (2 * torch.randint(2, (rows, 1)) - 1)
    std = torch.full_like(x, 0.2) if constant else 0.2 * (x / 3).exp()
    return x, x.mul(2).sin() + std * torch.randn_like(x), std


def small(targets=2, rows=60, inputs=3):
    """An untrained network, with training and validation rows around its own predictions."""
    model, x = mlp(inputs, targets, 5).double(), torch.randn(2 * rows, inputs).double()
    y = model(x).detach() + 0.1 * x[:, :1].exp() * torch.randn(2 * rows, targets)
    return model, [(x[:rows], y[:rows])], [(x[rows:], y[rows:])], x


def moments(predictor, x):
    return predictor(x, diagonal_output=True)


@pytest.mark.parametrize("refit_mean", [False, True])
def test_the_split_is_true(refit_mean):
    train, valid, (x, y, std) = with_a_gap(600)[:2], with_a_gap(300)[:2], with_a_gap(5000)
    bars = add_error_bars(trained(mlp(), *train), [train], [valid], refit_mean=refit_mean)
    result = bars.predict_distribution(x)
    assert (result.aleatoric_variance.sqrt() / std - 1).abs().median() < 0.15
    inside = ((result.cdf(y) - 0.5).abs() < 0.45)[std.flatten().argsort()]
    assert inside.view(5, -1).float().mean(1).min() > 0.85
    assert bars(torch.zeros(1, 1))[2] > 9 * result.epistemic_variance.median()


@pytest.mark.parametrize("refit_mean", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_many_more_inputs_than_rows(hidden, refit_mean):
    x = torch.randn(2100, 600)
    y = x[:, :3].sum(1, keepdim=True) + 0.5 * torch.randn(2100, 1)
    model = trained(mlp(600) if hidden else nn.Sequential(nn.Linear(600, 1)), x[:40], y[:40], 30)
    train, valid = [(x[:40], y[:40])], [(x[40:100], y[40:100])]
    bars = add_error_bars(model, train, valid, refit_mean=refit_mean)
    lower, upper = bars.predict_distribution(x[100:]).interval(0.9)
    assert 0.8 < ((lower < y[100:]) & (y[100:] < upper)).float().mean() < 0.98


@pytest.mark.parametrize("refit_mean", [False, True])
@pytest.mark.parametrize("within", ["targets", "positions", "rows"])
def test_values_that_share_their_noise(within, refit_mean):
    x = torch.randn(1200, 1, 8)
    y = x[..., :3].sum(-1, keepdim=True).sin() + 0.5 * torch.randn(1200, 1, 1)
    x, y = x + 0.02 * torch.randn(1200, 12, 8), y + 0.02 * torch.randn(1200, 12, 1)
    if within == "targets":
        x, y = x[:, 0], y[..., 0]
    parts = list(zip(x.split([40, 60, 1100]), y.split([40, 60, 1100])))
    if within == "rows":  # Near-copies, in no order.
        orders = [torch.randperm(b.numel()) for _, b in parts]
        parts = [(a.flatten(0, 1)[o], b.flatten(0, 1)[o]) for (a, b), o in zip(parts, orders)]
    train, valid, (x, y) = parts
    model = trained(mlp(8, y.shape[-1], 32), *train, 60)
    bars = add_error_bars(model, [train], [valid], refit_mean=refit_mean)
    lower, upper = bars.predict_distribution(x[:6000]).interval(0.9)
    assert 0.8 < ((lower < y[:6000]) & (y[:6000] < upper)).float().mean() < 0.98


def test_constant_gaussian_noise_costs_little():
    train, valid, (x, y, std) = (with_a_gap(rows, True) for rows in (2000, 1000, 5000))
    bars = add_error_bars(trained(mlp(), *train[:2]), [train[:2]], [valid[:2]])
    truth = torch.distributions.Normal(x.mul(2).sin(), std).log_prob(y).mean()
    assert truth - bars.predict_distribution(x).log_prob(y).mean() < 0.02


def test_refitting_repairs_a_mean_that_stopped_early():
    train, valid, (x, _, _) = with_a_gap(400)[:2], with_a_gap(200)[:2], with_a_gap(500)
    model = trained(mlp(), *train, steps=15)
    kept, refitted = (add_error_bars(model, [train], [valid], refit_mean=r)(x) for r in (0, 1))
    errors = [(mean - x.mul(2).sin()).square() for mean in (kept[0], refitted[0])]
    assert errors[1].mean() < 0.2 * errors[0].mean()
    # The kept mean's error is epistemic, so it is not taken for noise.
    assert 0.5 < kept[2].mean() / errors[0].mean() < 2


class Returns(nn.Sequential):
    def forward(self, x):
        return self.finish(super().forward(x))


@pytest.mark.parametrize(
    ("spread", "finish"),
    [
        (None, lambda f: f[:, 0]),
        (None, lambda f: {"logits": f[:, :1]}),
        ("log_variance", lambda f: f),
        ("variance", lambda f: (f[:, 0], f[:, 1].exp())),
        ("std", lambda f: (f[:, :1], f[:, 1:].exp())),
    ],
)
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_the_mean_is_the_models_own_and_the_model_is_unchanged(spread, finish, subset):
    model, x = Returns(*mlp(3, 2)), torch.randn(80, 3)
    model.finish, mean = finish, mlp_output(model, x)[:, :1]
    y, before = mean + 0.1 * torch.randn(80, 1), copy.deepcopy(model.state_dict())
    state = torch.get_rng_state()
    loaders = [(x[:50], y[:50])], [(x[50:], y[50:])]
    bars = add_error_bars(model, *loaders, spread=spread, subset_of_weights=subset)
    close((bars(x)[0], model.state_dict(), torch.get_rng_state()), (mean, before, state), 0)
    assert subset in repr(bars) and "network's own" in repr(bars)


def mlp_output(model, x):
    return nn.Sequential.forward(model, x).detach()


@pytest.mark.parametrize("unit", [1e-6, 1e9])
@pytest.mark.parametrize("refit_mean", [False, True])
def test_any_units(unit, refit_mean):
    model, train, valid, x = small()
    expected = moments(add_error_bars(model, train, valid, refit_mean=refit_mean), x)
    scaled = nn.Sequential(model, Lambda(lambda mean: unit * mean))
    train, valid = ([(rows, unit * y)] for ((rows, y),) in (train, valid))
    mean, *variances = moments(add_error_bars(scaled, train, valid, refit_mean=refit_mean), x)
    close((mean / unit, *(variance / unit**2 for variance in variances)), expected, 1e-2)


@pytest.mark.parametrize("refit_mean", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"subset_of_weights": "last_layer"},
        {"hessian_structure": "kron"},
        {"hessian_structure": "gp", "n_subset": 20},
        {"subnetwork_indices": torch.arange(5, 60, 2), "hessian_structure": "diag"},
    ],
)
def test_the_result_is_stored_frozen_and_used_as_a_laplace_object_is(options, refit_mean):
    model, train, valid, x = small()
    bars = add_error_bars(model, train, valid, refit_mean=refit_mean, **options)
    bars = bars.condition(x[:2], x[:2, :2]) if refit_mean else bars
    expected = moments(bars, x)
    torch.save(bars.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded = ErrorBars.from_state_dict(copy.deepcopy(model).requires_grad_(False), state)
    for twin in loaded, pickle.loads(pickle.dumps(bars)):
        close((moments(twin, x), twin.correlation, twin.df), (expected, bars.correlation, bars.df))
    close(bars.freeze()(x), expected, 1e-6)
    posterior = HeteroscedasticLaplaceModel(bars).posterior(x[:4])
    close((posterior.mean, posterior.variance), (expected[0][:4], expected[2][:4]), 1e-6)
    with pytest.raises(ValueError, match="weights"):
        ErrorBars.from_state_dict(mlp(3, 2, 5).double(), state)


def test_conformal_intervals_plots_export_and_the_comparison():
    model, train, valid, x = small(1)
    model, (train, valid), x = (
        model.float(),
        ([(a.float(), b)] for ((a, b),) in (train, valid)),
        x.float(),
    )
    bars = add_error_bars(model, train, valid)
    lower, upper = conformalize(bars, valid).interval(x)
    assert ((lower < model(x)) & (model(x) < upper)).all()
    assert plots.prediction(x[:, 0], bars.predict_distribution(x)).lines
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(bars.freeze(), (x,), dynamic_shapes=(rows,)).module()
    close(exported(x[:7]), moments(bars, x[:7]), 1e-3)
    natural = nn.Sequential(*model[:-1], NaturalHeteroscedasticHead(5))
    table = compare_structures(natural, train, train, [("all", "diag")], val_loader=valid)
    assert [row["structure"] for row in table.rows] == ["MAP", "diag", "diag, calibrated"]
    assert table.rows[2]["log_likelihood"] > table.rows[1]["log_likelihood"] + 0.3


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_rows_beyond_the_cache_still_count(subset, monkeypatch):
    model, train, valid, x = small(1, 600)
    options = {"subset_of_weights": subset, "prior_precision": 1.0}
    whole = add_error_bars(model, train, valid, **options)
    monkeypatch.setattr("laplace_hetero._calibration.positions._MOST_POSITIONS", 200)
    train = list(zip(*(part.split(50) for part in train[0])))
    sampled = add_error_bars(model, train, valid, **options)
    for ratio in map(torch.div, moments(sampled, x)[1:], moments(whole, x)[1:]):
        assert 0.6 < ratio.median() < 1.6
    with pytest.raises(ValueError, match="second pass"):
        add_error_bars(model, iter(train), valid)


def test_jacobians_that_are_too_large_to_keep_are_computed_again(monkeypatch):
    model, train, valid, x = small(2, 200)
    options = {"subset_of_weights": "last_layer", "prior_precision": 1.0}
    whole = add_error_bars(model, train, valid, **options)
    monkeypatch.setattr("laplace_hetero._calibration.positions._MOST_ELEMENTS", 200 * 28)
    close(moments(add_error_bars(model, train, valid, **options), x), moments(whole, x), 1e-3)


@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_targets_that_move_together(missing):
    model, x = mlp(3, 6), torch.randn(5000, 3)
    y = model(x).detach() + 0.1 * (torch.randn(5000, 1) + 0.5 * torch.randn(5000, 6))
    known = torch.rand(y.shape) >= missing
    gaps = y.masked_fill(~known, torch.nan)
    train, valid, calibration = (
        [Batch(x[r], gaps[r], known[r])] for r in torch.arange(1800).chunk(3)
    )
    bars, x, y = add_error_bars(model, train, valid), x[1800:], y[1800:]
    assert (bars.correlation - 0.8 - 0.2 * torch.eye(6)).abs().max() < 0.07
    result = bars.predict_distribution(x)
    bounds = result.sample((400,)).sum(-1).quantile(torch.tensor([0.05, 0.95]), 0)
    assert 0.86 < ((bounds[0] < y.sum(1)) & (y.sum(1) < bounds[1])).float().mean() < 0.94
    first = bars.predict_distribution(x[:1])
    close(first.sample((100_000,))[:, 0].T.cov(), first.covariance_matrix[0], 0.05)
    lower, upper = conformalize(bars, calibration).interval(x, joint=True)
    assert 0.86 < ((lower <= y) & (y <= upper)).all(1).float().mean() < 0.94


def test_images_and_sequences():
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1)
    for model, x, subset in (
        (nn.Sequential(*layers), torch.randn(80, 1, 4, 4), "last_layer"),
        (mlp(3, 2), torch.randn(80, 5, 3), "all"),
    ):
        y = model(x).detach() + 0.1 * torch.randn_like(model(x))
        bars = add_error_bars(model, [(x[:40], y[:40])], [(x[40:], y[40:])])
        assert bars.subset_of_weights == subset
        assert 0.07 < bars.predict_distribution(x).stddev.median() < 0.14


def test_mistakes():
    model, train, valid, _ = small()
    (x, y), good = valid[0], {"model": model, "train_loader": train, "val_loader": valid}
    for change, message in [
        ({"val_loader": [(x[:19], y[:19])]}, "at least 20 validation rows"),
        ({"val_loader": [(x, y / 0)]}, "targets of batch 0"),
        ({"train_loader": []}, "no rows"),
        ({"spread": "log_variance"}, "set `spread`"),
        ({"spread": "sigma"}, "must be one of"),
        ({"model": nn.Sequential(model, Lambda(lambda f: (f, f)))}, "spread="),
        (
            {"model": nn.Sequential(model, Lambda(lambda f: (f, f - 9))), "spread": "std"},
            "negative",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            add_error_bars(**good | change)
    with pytest.raises(TypeError, match="no use for the arguments"):
        add_error_bars(**good, temperature=2.0)
    with pytest.raises(ValueError, match="training rows too"):
        add_error_bars(model, train, [(train[0][0][5:], train[0][1][5:])])


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_units_in_the_last_layer_change_little(subset):
    train, valid, (x, _, _) = with_a_gap(300)[:2], with_a_gap(200)[:2], with_a_gap(500)
    model, results = trained(mlp(), *train).double(), []
    for scale, offset in (1, 0), (1, 1e4), (1e-6, 0), (1e5, 3e5), (1e9, 0):
        other = copy.deepcopy(model)
        other[-1].weight.data *= scale
        other[-1].bias.data = other[-1].bias.data * scale + offset
        loaders = ([(a.double(), b.double() * scale + offset)] for a, b in (train, valid))
        bars = add_error_bars(other, *loaders, subset_of_weights=subset)
        results.append(torch.stack(moments(bars, x.double())[1:]).mean((1, 2)) / scale**2)
    assert (torch.stack(results) / results[0]).log().abs().max() < 0.3


def test_normalization_layers_freeze_and_a_squeezed_output_has_one_row():
    _, train, valid, x = small(1)
    layers = nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.LayerNorm(5), nn.Linear(5, 1)
    model = nn.Sequential(*layers).double()
    bars = add_error_bars(model, train, valid)
    close(bars.freeze()(x), moments(bars, x))
    close(moments(ErrorBars.from_state_dict(model, bars.state_dict()), x), moments(bars, x))
    squeezed = add_error_bars(nn.Sequential(model, Lambda(torch.squeeze)), train, valid)
    close(moments(squeezed, x[:1]), moments(bars, x[:1]), 1e-5)


def test_validation_rows_that_count_as_few():
    model, train, [(x, y)], _ = small()
    with pytest.warns(UserWarning, match="only 2 distinct rows"):
        add_error_bars(model, train, [(x.view(2, 30, 3), y.view(2, 30, 2))])
    for weight in torch.full((60,), 1 / 60), torch.tensor([100.0] + [1.0] * 59):
        with pytest.raises(ValueError, match=r"count as only .* mean of 1"):
            add_error_bars(model, train, [Batch(x, y, weight)])
    assert add_error_bars(model, train, [Batch(x[:22], y[:22], 0.5 + torch.rand(22))])(x)[1].all()


def test_copies_among_the_validation_rows_get_a_warning():
    model, train, [(x, y)], _ = small()
    with pytest.warns(UserWarning, match="only 5 distinct rows"):
        add_error_bars(model, train, [(x[:5], y[:5])] * 20)
    with pytest.warns(UserWarning, match="30 of the 90 validation rows"):
        add_error_bars(model, train, [(x, y), tuple(part[:30] for part in train[0])])
