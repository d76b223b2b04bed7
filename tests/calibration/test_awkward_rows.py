"""Exact values, constant targets, wild labels, many targets, weights, and the order of the rows."""

import pytest
import torch
from helpers import Lambda, close, coverage, fitted, mlp, problem, trained
from torch import nn

from laplace_hetero import Batch, DataWarning, ErrorBars, add_error_bars, conformalize


def widths(bars, x):
    lower, upper = bars.predict_distribution(x).interval(0.9)
    return upper - lower


def moved(a, b):
    """Return the typical relative difference."""
    return float((a / b - 1).abs().median())


def task(seed=0, targets=2):
    torch.manual_seed(seed)
    x = torch.randn(1700, 3)
    y = x[:, :targets].sin() + 0.25 * (x[:, 2:] / 3).exp() * torch.randn(1700, targets)
    train, valid, test = zip(x.split([400, 300, 1000]), y.split([400, 300, 1000]))
    return trained(mlp(3, targets, 8), *train, 100), train, valid, test


@pytest.mark.parametrize(
    ("shift", "ending", "options"),
    [
        (1.0, nn.ReLU(), {}),
        (1.0, nn.ReLU(), {"refit_mean": True}),
        (-0.5, nn.ReLU(), {"subset_of_weights": "last_layer"}),
        (0.0, nn.Softplus(20), {}),
    ],
)
def test_zeros_that_the_network_knows_leave_the_other_rows_alone(shift, ending, options):
    x = torch.randn(3000, 3)
    level = (x[:, :1] + shift).relu()
    y, body = level * (1 + 0.2 * torch.randn(3000, 1)), mlp(3)
    trained(body, x[:400], x[:400, :1] + shift, 300)
    model = nn.Sequential(body, ending)
    bars = add_error_bars(model, [(x[:400], y[:400])], [(x[400:700], y[400:700])], **options)
    own, usual = widths(bars, x), ((level > 0.5) & (level < 1.5)).flatten()
    assert 0.75 < (own / (0.658 * level))[usual].median() < 1.35
    assert own[x[:, 0] + shift < -0.5].median() < 0.05
    assert 0.82 < coverage(bars, x[usual], y[usual]) < 0.96
    loaded = ErrorBars.from_state_dict(model, bars.state_dict())
    close(loaded.freeze([0.05, 0.95])(x).diff(dim=0)[0], own, 0.02)


class Switched(nn.Sequential):
    """Its last input says whether to predict, or to return the first input as it is."""

    def forward(self, x):
        return torch.where(x[:, 3:] > 0, super().forward(x[:, :3]), x[:, :1])


@pytest.mark.parametrize(("seed", "ratio"), [(1, 0.2), (2, 3.0)])
def test_exact_rows_do_not_move_the_others(seed, ratio):
    model, train, valid, (x, _) = task(seed)

    def switched(x, on=1.0):
        return torch.cat([x, torch.full_like(x[:, :1], on)], 1)

    def with_exact(x, y):
        more = torch.randn(int(ratio * len(x)), 3)
        return [(switched(x), y), (switched(more, 0.0), more[:, :1].repeat(1, 2))]

    bars = add_error_bars(Switched(*model), with_exact(*train), with_exact(*valid))
    assert (
        moved(widths(bars, switched(x)), widths(add_error_bars(model, [train], [valid]), x)) < 0.1
    )
    assert widths(bars, switched(x, 0.0)).max() < 1e-4


@pytest.mark.parametrize(("seed", "size"), [(1, 0.0), (2, 1e-3)])
def test_a_constant_target_does_not_move_the_others(seed, size):
    model, train, valid, (x, _) = task(seed)
    wider = nn.Sequential(*model[:-1], nn.Linear(8, 3))
    for name in "weight", "bias":
        own = getattr(model[-1], name).data
        getattr(wider[-1], name).data = torch.cat([own, size * own[:1]])
    loaders = ([(a, torch.cat([b, 0 * b[:, :1]], 1))] for a, b in (train, valid))
    bars, alone = add_error_bars(wider, *loaders), add_error_bars(model, [train], [valid])
    assert moved(widths(bars, x)[:, :2], widths(alone, x)) < 0.1
    epistemic = [b(x, diagonal_output=True)[2] for b in (bars, alone)]
    assert moved(epistemic[0][:, :2].sqrt(), epistemic[1].sqrt()) < 0.15
    assert widths(bars, x)[:, 2].max() < 1e-6 + 4 * size
    # Its labels have no noise, and the network's error is known.
    assert bars(x)[1][:, 2].max() < 1e-12
    assert (epistemic[0][:, 2].sqrt() - wider(x)[:, 2].abs()).abs().max() < 1e-9
    close(bars.freeze()(x), bars(x, diagonal_output=True), 1e-2)
    assert bars.condition(x[:2], wider(x[:2]).detach()).predictive_samples(x).isfinite().all()


def test_a_model_that_is_exact_throughout():
    model, x = mlp(3).double(), torch.randn(100, 3).double()
    y = model(x).detach()
    bars = add_error_bars(model, [(x[:50], y[:50])], [(x[50:], y[50:])])
    assert 0 < widths(bars, x).min() <= widths(bars, x).max() < 1e-5


@pytest.mark.parametrize(("where", "label"), [(0, -9999.0), (1, -9999.0), (0, 30.0), (1, 1e20)])
def test_one_wild_label_changes_nothing_and_is_named(where, label):
    model, *pairs, (x, _) = task(where, 1)
    weights = [torch.arange(len(y)) != 3 for _, y in pairs]
    options = {"refit_mean": True, "bounds": (-9, 9)}
    clean = add_error_bars(model, *([Batch(*p, w)] for p, w in zip(pairs, weights)), **options)
    pairs[where][1][137] = label
    name = ("train_loader", "val_loader")[where]
    with pytest.warns(DataWarning, match=f"`{name}`.* in row 137"):
        bars = add_error_bars(model, *([Batch(*p, w)] for p, w in zip(pairs, weights)), **options)
    assert moved(widths(bars, x), widths(clean, x)) < 0.1
    assert (bars(x)[0] - clean(x)[0]).std() < 0.03


def test_a_wild_label_among_new_rows_is_left_out():
    model, train, valid, (x, y) = task(0, 1)
    bars, labels = add_error_bars(model, [train], [valid]), y[:20].clone()
    labels[19] = 99
    with pytest.warns(DataWarning, match="99 in row 19"):
        close(bars.condition(x[:20], labels)(x), bars.condition(x[:19], y[:19])(x), 1e-4)
    with pytest.warns(DataWarning, match="9999 in row 0"):
        close(bars.condition(x[:1], 0 * y[:1] + 9999)(x), bars(x), 1e-4)
    # Rows that all disagree with the network are news, and no mistake.
    assert (bars.condition(x[:20], y[:20] + 20)(x)[0] - bars(x)[0]).mean() > 0.5


def test_hundreds_of_targets_keep_every_row():
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 600))
    x, scale = torch.randn(900, 10), torch.logspace(-1.5, 0, 600)
    y = model(x).detach() + scale * torch.randn(900, 600)
    bars = add_error_bars(model, [(x[:200], y[:200])], [(x[200:400], y[200:400])])
    assert "last_layer" in repr(bars) and "random" not in repr(bars)
    inside = (bars.predict_distribution(x[400:]).cdf(y[400:]) - 0.5).abs() < 0.45
    assert (inside.view(-1, 5, 120).float().mean((0, 2)) - 0.9).abs().max() < 0.03


def refilling(x, y, size=50):
    buffers = x[:size].clone(), y[:size].clone()
    for pair in zip(x.split(size), y.split(size)):
        yield tuple(buffer.copy_(part) for buffer, part in zip(buffers, pair))


def test_a_loader_may_refill_its_tensors():
    model, train, valid, (x, _) = task()
    fresh = add_error_bars(
        model, *([(a.clone(), b.clone()) for a, b in refilling(*p)] for p in (train, valid))
    )
    close(add_error_bars(model, refilling(*train), refilling(*valid))(x), fresh(x), 0)

    class Loader:
        def __iter__(self):
            return refilling(x, y, 4)

    model, x, y = problem(2, rows=12)
    la = fitted(model, x, y, "all", "gp")
    expected = la(x, joint=True)
    for loader in Loader(), iter(Loader()):
        la.fit(loader)
        close(la(Loader(), joint=True), expected)


@pytest.mark.parametrize(("seed", "refit_mean"), [(1, False), (2, True)])
def test_a_weight_equals_repeats(seed, refit_mean):
    model, train, valid, (x, _) = task(seed)
    counts = [1 + 4 * (torch.rand(len(y)) < 0.2) for _, y in (train, valid)]
    weighted = ([Batch(*pair, n.float())] for pair, n in zip((train, valid), counts))
    repeated = (
        [tuple(p.repeat_interleave(n, 0) for p in pair)] for pair, n in zip((train, valid), counts)
    )
    first, second = (
        add_error_bars(model, *own, refit_mean=refit_mean) for own in (weighted, repeated)
    )
    close(first(x, diagonal_output=True), second(x, diagonal_output=True), 0.02)


@pytest.mark.parametrize(("seed", "size"), [(1, 7), (2, 160)])
def test_the_order_and_the_batches_do_not_matter(seed, size):
    model, train, valid, (x, _) = task(seed)

    def shuffled(x, y):
        order = y[:, 0].argsort()
        return list(zip(x[order].split(size), y[order].split(size)))

    first, second = (
        add_error_bars(model, [train], [valid]),
        add_error_bars(model, shuffled(*train), shuffled(*valid)),
    )
    assert moved(widths(first, x), widths(second, x)) < 0.06
    assert moved(first(x, diagonal_output=True)[2], second(x, diagonal_output=True)[2]) < 0.15


def test_uneven_weights_of_conformalize_are_said_to_be_a_mask():
    model, x, y = problem(rows=50)
    with pytest.warns(DataWarning, match="only as a mask"):
        conformalize(fitted(model, x, y), [Batch(x, y, x[:, 0].exp())])


def test_the_range_of_float32():
    model, train, valid, (x, _) = task()
    prediction = add_error_bars(model, [train], [valid]).predict_distribution(x)
    close((prediction.icdf(1e-9), prediction.icdf(1 - 1e-9)), prediction.interval(1 - 2e-9), 1e-3)
    assert prediction.icdf(1 - 1e-9).isfinite().all()
    for unit in 1e-22, 1e22:
        scaled = nn.Sequential(model, Lambda(lambda mean, unit=unit: unit * mean))
        with pytest.raises(ValueError, match=r"float32.*Rescale"):
            add_error_bars(scaled, *([(a, unit * b)] for a, b in (train, valid)))


def test_nothing_depends_on_the_default_device():
    model, x = mlp(3, 2), torch.randn(80, 4, 3)
    y = model(x).detach() + torch.randn(80, 4, 2).exp()

    def run():
        bars = add_error_bars(model, [(x[:40], y[:40])], [(x[40:], y[40:])], bounds=(-9, None))
        frozen, bars = bars.freeze([0.2]), ErrorBars.from_state_dict(model, bars.state_dict())
        assert frozen.members
        draws = bars.predictive_samples(x, n_samples=2, generator=torch.Generator().manual_seed(0))
        return (
            frozen(x),
            draws,
            bars.condition(x[:1], y[:1])(x),
            conformalize(bars, [(x, y)]).interval(x),
        )

    with torch.device("meta"):
        results = run()
    close(results, run(), 0)


def day_and_night(share):
    x = torch.cat([torch.randn(600, 3), 1.0 * (torch.rand(600, 1) < share)], 1)
    model = Switched(nn.Linear(3, 1))
    return model, x, model(x).detach() + 0.3 * x[:, 3:] * torch.randn(600, 1)


def test_one_wrong_label_among_exact_rows_leaves_them_exact():
    model, x, y = day_and_night(0.5)
    row = int(x[:, 3].argmin())
    y[row] += 2
    bars = add_error_bars(model, None, [(x, y)])
    assert widths(bars, x)[x[:, 3] == 0].max() < 1e-4
    assert widths(bars, x)[x[:, 3] == 1].median() == pytest.approx(0.99, rel=0.15)


def test_too_few_rows_beside_the_exact_ones_are_refused():
    model, x, y = day_and_night(0.5)

    def with_noisy_rows(count):
        rows = (x[:, 3] == 0) | (x[:, 3].cumsum(0) <= count)
        return add_error_bars(model, None, [(x[rows], y[rows])])

    with pytest.raises(ValueError, match="only 15 are left to show the noise"):
        with_noisy_rows(15)
    assert widths(with_noisy_rows(25), x)[x[:, 3] == 1].median() == pytest.approx(0.99, rel=0.5)


def test_conformalize_names_a_wild_label():
    model, x, y = day_and_night(1.0)
    bars = add_error_bars(model, None, [(x[100:], y[100:])])
    y[7] = 999
    with pytest.warns(DataWarning, match=r"rows \[7\]"):
        conformalize(bars, [(x[:30], y[:30])])


def test_a_second_pass_leaves_the_exact_rows_out_and_the_others_in(monkeypatch):
    model, x, y = day_and_night(0.5)
    loaders, day = ([(x[:400], y[:400])], [(x[400:], y[400:])]), x[x[:, 3] > 0]
    whole = add_error_bars(model, *loaders, subset_of_weights="all")
    monkeypatch.setattr("laplace_hetero._calibration.positions._MOST_POSITIONS", 300)
    sampled = add_error_bars(model, *loaders, subset_of_weights="all")
    (curvature,) = sampled.state_dict()["members"][0]["fit"]["curvature"]
    assert float(curvature[0, -1, -1]) == pytest.approx(int(x[:400, 3].sum()) / 0.3**2, rel=0.4)
    assert moved(widths(sampled, day), widths(whole, day)) < 0.1
