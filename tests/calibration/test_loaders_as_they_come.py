"""Padding, streams, overlapping rows and other units give the right result, or a refusal."""

import warnings

import pytest
import torch
from helpers import close, coverage, mlp, trained
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from laplace_hetero import Batch, DataWarning, add_error_bars


def moments(bars, x):
    p = bars.predict_distribution(x)
    return p.mean, p.aleatoric_variance, p.epistemic_variance


class Encoder(nn.Module):
    """Finds its padding in the way that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.filler = kind, {"another id": 1, "sentinel": -9}.get(kind, 0)
        self.embed = nn.Embedding(12, 8, padding_idx=0 if kind == "padding_idx" else None)
        self.read = nn.Linear(1, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        self.last = nn.Linear(8, 1)

    def inputs(self, ids, length):
        ids = pad(ids, (0, length - ids.shape[1]))
        if self.kind in ("mask", "lengths"):
            return {"values": ids.float(), "mask": ids == 0, "lengths": (ids > 0).sum(1)}
        filled = ids.masked_fill(ids == 0, self.filler)
        return filled.float() if self.kind == "sentinel" else filled

    def forward(self, x):
        if self.kind == "mask":
            x, is_padding = x["values"], x["mask"]
        elif self.kind == "lengths":
            x, is_padding = x["values"], torch.arange(x["values"].shape[1]) >= x["lengths"][:, None]
        else:
            is_padding = x == self.filler
        h = self.read(x[..., None] / 6) if x.is_floating_point() else self.embed(x)
        h = self.layer(h, src_key_padding_mask=is_padding).masked_fill(is_padding[..., None], 0)
        return self.last(h.sum(1) / (~is_padding).sum(1, keepdim=True))


def sentences(count):
    ids = torch.randint(2, 12, (count, 8)) * (torch.arange(8) < torch.randint(3, 9, (count, 1)))
    level = ids.sum(1, keepdim=True) / (ids > 0).sum(1, keepdim=True) - 6.5
    return ids, level + 0.3 * (level / 3).exp() * torch.randn(count, 1)


@pytest.mark.parametrize("kind", ["padding_idx", "another id", "mask", "lengths", "sentinel"])
def test_padding_changes_no_prediction(kind):
    model, (ids, y) = Encoder(kind), sentences(1400)

    def inputs(rows, length=16):
        x = model.inputs(ids[rows], length)
        return {"values": x["values"], kind: x[kind]} if isinstance(x, dict) else x

    train, valid = ((inputs(rows), y[rows]) for rows in (slice(200), slice(200, 400)))
    bars = add_error_bars(trained(model, *train, 40), [train], [valid])
    assert 0.84 < coverage(bars, inputs(slice(400, None), 64), y[400:]) < 0.96

    @settings(max_examples=4, deadline=None, derandomize=True, database=None)
    @given(st.integers(8, 64))
    def check(length):
        close(moments(bars, inputs(slice(9), length)), moments(bars, inputs(slice(9))), 1e-3)

    check()


class FixedLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.weights = nn.Linear(1, 2), nn.Parameter(torch.ones(20, 1) / 20)
        self.last = nn.Linear(2, 1)

    def forward(self, x):
        return self.last((self.read(x) * self.weights).sum(1))


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        is_real = x.any(-1, keepdim=True)
        return self.last((self.first(x).tanh() * is_real).sum(1) / is_real.sum(1))


def test_padding_changes_nothing_for_sequences_as_long_as_they_are_wide():
    model, x = MaskedMean(), torch.randn(400, 8, 8)
    y = model(x).detach() + 0.1 * x.mean((1, 2))[:, None].mul(5).exp() * torch.randn(400, 1)
    bars = add_error_bars(model, [(x[:200], y[:200])], [(x[200:], y[200:])])
    close(moments(bars, pad(x, (0, 0, 0, 24))), moments(bars, x), 1e-3)


def test_the_noise_follows_the_spread_of_a_sequence_of_fixed_length():
    model, size = FixedLength(), (torch.randn(900, 1) / 2).exp()
    x = size[..., None] * torch.randn(900, 20, 1)
    y = model(x).detach() + size * torch.randn(900, 1)
    bars = add_error_bars(model, [(x[:400], y[:400])], [(x[400:], y[400:])])
    assert torch.cat([bars.predict_distribution(x).stddev, size], 1).T.corrcoef()[0, 1] > 0.8


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.rows = zip(x, y)

    def __iter__(self):
        return self.rows


LOADERS = {
    "list": lambda x, y, size: list(zip(x.split(size), y.split(size))),
    "generator": lambda x, y, size: zip(x.split(size), y.split(size)),
    "shuffled": lambda x, y, size: DataLoader(TensorDataset(x, y), size, shuffle=True),
    "stream": lambda x, y, size: DataLoader(Stream(x, y), size),
}


def noisy_rows(count):
    x = torch.randn(count, 4)
    return x, x[:, :1].sin() + 0.3 * (x[:, 1:2] / 3).exp() * torch.randn(count, 1)


def test_the_kind_of_loader_and_the_batch_size_change_no_prediction():
    train, valid, (new, _) = map(noisy_rows, (300, 300, 500))
    model = trained(mlp(4, width=8), *train, 60)
    expected = moments(add_error_bars(model, [train], [valid]), new)

    @settings(max_examples=6, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(sorted(LOADERS)), st.integers(7, 200))
    def check(kind, size):
        loaders = (LOADERS[kind](*rows, size) for rows in (train, valid))
        found = moments(add_error_bars(model, *loaders), new)
        assert found[0].equal(expected[0])
        for own, usual in zip(found[1:], expected[1:]):
            assert (own / usual).log().abs().median() < 0.2

    check()


def signals(count):
    x = torch.randn(count, 1, 12)
    return x, x + 0.3 * torch.randn(count, 1, 1) + 0.1 * torch.randn(count, 1, 12)


def test_a_stream_is_refused_if_it_has_to_be_read_again():
    train, valid = signals(100), signals(100)
    model = trained(nn.Conv1d(1, 1, 1), *train, 100)
    with pytest.raises(ValueError, match=r"second pass.*`list\(loader\)`"):
        add_error_bars(model, [train], LOADERS["stream"](*valid, 20))
    bars = add_error_bars(model, LOADERS["stream"](*train, 20), list(LOADERS["stream"](*valid, 20)))
    totals = bars.predictive_samples(valid[0], n_samples=200).sum((2, 3))
    assert totals.std(0).mean() == pytest.approx(12 * 0.3, rel=0.25)


def overfitted(rounded=False):
    train, valid, new = map(noisy_rows, (200, 300, 3000))
    if rounded:
        train, valid, new = ((x, (4 * y).round() / 4) for x, y in (train, valid, new))
    return trained(mlp(4, width=32), *train, 400), train, valid, new


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("copies", [65, 200])
def test_validation_rows_that_are_training_rows_are_left_out(copies, rounded):
    model, train, valid, new = overfitted(rounded)
    mixed = [valid, (train[0][:copies], train[1][:copies])]
    with pytest.warns(DataWarning, match=f"{copies} of the {300 + copies} validation rows"):
        bars = add_error_bars(model, LOADERS["shuffled"](*train, 32), mixed)
    clean = add_error_bars(model, [train], [valid])
    assert abs(coverage(bars, *new) - coverage(clean, *new)) < 0.02


def test_copies_are_found_behind_a_sampler_and_idle_rows_are_none():
    train, valid = noisy_rows(300), noisy_rows(300)
    model, drawn = trained(mlp(4), *train, 60), torch.randint(300, (300,))
    resampled = train[0][drawn], train[1][drawn]
    idle = torch.zeros(100, 4), torch.zeros(100, 1)
    with pytest.warns(DataWarning, match=f"{len(drawn.unique())} of the 700 validation rows"):
        add_error_bars(model, [resampled, idle], [valid, idle, train])


def test_overlap_is_refused_if_the_training_loader_draws_with_replacement():
    train, valid = noisy_rows(300), noisy_rows(300)
    model, sampler = trained(mlp(4), *train, 60), WeightedRandomSampler(torch.ones(300), 300)
    loader = DataLoader(TensorDataset(*train), 100, sampler=sampler)
    with pytest.raises(ValueError, match="draws with replacement"):
        add_error_bars(model, loader, [train])
    assert coverage(add_error_bars(model, loader, [valid]), *noisy_rows(1000)) > 0.85


def test_copies_are_found_among_oversampled_training_rows_and_among_signals():
    train, valid = signals(60), signals(60)
    model = trained(nn.Conv1d(1, 1, 1), *train, 100)
    with pytest.warns(DataWarning, match="60 of the 120"):
        bars = add_error_bars(model, [train, train], [train, valid])
    clean = add_error_bars(model, [train, train], [valid])
    close(bars.networks.coupling.bands, clean.networks.coupling.bands, 0.1)
    with pytest.raises(ValueError, match="60 of the 60 validation rows are training rows"):
        add_error_bars(model, [train], [train])
    augmented = train[0] + 0.01 * torch.randn_like(train[0]), train[1]
    with pytest.warns(DataWarning, match="60 of the 120"):
        add_error_bars(model, [augmented], [train, valid])


@pytest.mark.parametrize("levels", [2, 6, 15])
@pytest.mark.parametrize("aggregated", [False, True])
def test_rows_that_repeat_by_nature_are_kept(levels, aggregated):
    x = torch.randint(levels, (1200, 2)) / levels
    y = torch.poisson(1 + 2 * x[:, :1])
    train = Batch(x[:600], y[:600])
    if aggregated:
        rows, counts = torch.cat([x, y], 1)[:600].unique(dim=0, return_counts=True)
        train = Batch(rows[:, :2], rows[:, 2:], counts)
    bars = add_error_bars(trained(nn.Linear(2, 1), x[:600], y[:600]), [train], [(x[600:], y[600:])])
    assert bars.predict_distribution(x).variance.mean() == pytest.approx(float(y.mean()), rel=0.2)


@pytest.mark.parametrize("levels", [3, 5])
def test_each_level_of_a_discrete_input_gets_its_own_noise(levels):
    level = torch.randint(levels, (1200, 1))
    x, model = level.to(torch.get_default_dtype()), mlp(1)
    std = torch.tensor([0.2, 1.0, 0.4, 2.0, 0.3])[level]
    y = model(x).detach() + std * torch.randn_like(std)
    bars = add_error_bars(model, [(x[:600], y[:600])], [(x[600:], y[600:])])
    ratio = bars.predict_distribution(x).variance / std.square()
    assert ratio.min() > 1 / 1.5
    assert ratio.max() < 1.5


@pytest.mark.parametrize(("center", "scale"), [(36, 17), (500, 3), (0, 0.01), (5, 10), (0, 10)])
def test_labels_in_other_units_than_in_training_are_refused(center, scale):
    x, y = noisy_rows(400)
    z = (y - y.mean()) / y.std()
    model, y = trained(mlp(4), x[:200], z[:200], 60), center + scale * z
    with pytest.raises(ValueError, match=r"standardized.*times their variance"):
        add_error_bars(model, [(x[:200], y[:200])], [(x[200:], y[200:])])


def test_raw_labels_for_a_network_of_the_unit_range_are_refused():
    x = torch.rand(300, 1)
    y = 20 + 60 * x + 3 * torch.randn(300, 1)
    with pytest.raises(ValueError, match="scaled from 0 to 1"):
        add_error_bars(linear(0.85, 0.07), None, [(x, y)])


def test_a_few_far_rows_are_no_sign_of_other_units():
    x = torch.randn(600, 1)
    x[:3] = torch.tensor([[150.0], [-170.0], [200.0]])
    y = x.clamp(-3, 3) + 0.5 * torch.randn(600, 1)
    with warnings.catch_warnings(action="ignore"):
        bars = add_error_bars(linear(1, 0), None, [(x[:300], y[:300])])
    assert 0.85 < coverage(bars, x[300:], y[300:]) < 0.96


def linear(slope, intercept):
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, slope)
    nn.init.constant_(model.bias, intercept)
    return model


@pytest.mark.parametrize(("center", "scale"), [(0, 0.5), (3, 0.5), (1, 1), (10, 0.3), (5, 2)])
def test_raw_labels_for_a_network_of_their_logarithms_are_refused(center, scale):
    x = torch.randn(500, 1)
    logs = center + scale * (0.9 * x + 0.4 * torch.randn(500, 1))
    for model in linear(0.9 * scale, center), linear(0.9, 0):
        with pytest.raises(ValueError, match="fit the logarithms"):
            add_error_bars(model, None, [(x, logs.exp())])


@pytest.mark.parametrize("size", [0.05, 0.3, 1, 30])
def test_a_network_of_the_median_of_skewed_labels_is_taken(size):
    x = torch.rand(1500, 1)
    y = size * (0.1 + 2 * x) * (1.5 * torch.randn(1500, 1)).exp()
    bars = add_error_bars(linear(2 * size, 0.1 * size), None, [(x[:500], y[:500])])
    assert coverage(bars, x[500:], y[500:]) > 0.84


def test_gp_is_refused_for_layers_in_very_different_units():
    x, y = noisy_rows(1400)
    model, y = trained(mlp(4), x[:200], y[:200], 60), 1000 * y
    for weight in model[-1].parameters():
        weight.data *= 1000
    loaders = [(x[:200], y[:200])], [(x[200:400], y[200:400])]
    with pytest.raises(ValueError, match="differ greatly in size"):
        add_error_bars(model, *loaders, hessian_structure="gp")
    bars = add_error_bars(model, *loaders, subset_of_weights="last_layer", hessian_structure="gp")
    assert coverage(bars, x[400:], y[400:]) > 0.84


def test_gp_takes_a_wide_embedding():
    model, x = nn.Sequential(nn.Embedding(6, 128), nn.Linear(128, 1)), torch.randint(6, (900,))
    y = model(x).detach() + 0.3 * torch.randn(900, 1)
    loaders = [(x[:100], y[:100])], [(x[100:300], y[100:300])]
    bars = add_error_bars(model, *loaders, subset_of_weights="all", hessian_structure="gp")
    assert 0.85 < coverage(bars, x[300:], y[300:]) < 0.96


@pytest.mark.parametrize(("steps", "center"), [(0, 0), (0, 2), (5, 0), (60, 10)])
def test_an_untrained_or_weak_network_is_taken(steps, center):
    x, y = noisy_rows(2400)
    y = y + center
    model = trained(mlp(4), x[:200], y[:200], steps)
    bars = add_error_bars(model, [(x[:200], y[:200])], [(x[200:400], y[200:400])])
    assert coverage(bars, x[400:], y[400:]) > 0.84


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0},
        {"n_subset": 50},
        {"damping": True},
        {"independent_outputs": False},
        {"feature_reduction": "average"},
    ],
    ids=str,
)
def test_no_argument_selects_a_structure(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        add_error_bars(mlp(4), [noisy_rows(50)], [noisy_rows(50)], **options)


def test_a_structures_own_arguments_go_with_its_name():
    loaders = [noisy_rows(50)], [noisy_rows(50)]
    bars = add_error_bars(mlp(4), *loaders, hessian_structure="gp", seed=1, n_subset=60)
    assert bars.fitted_model.fit.approximation.options == {"n_subset": 60, "seed": 1}
