"""The level of the epistemic variance, noise from early layers, skew, bounds and joint draws."""

import copy

import numpy as np
import pytest
import reference
import torch
from helpers import close, coverage, mlp, trained
from torch import nn

from laplace_hetero import Batch, DataWarning, ErrorBars, add_error_bars, conformalize
from laplace_hetero._calibration.spectrum import score_powers
from laplace_hetero._math.coupling import Coupling
from laplace_hetero._math.gaussian_process import extrapolated_variance
from laplace_hetero._math.hermite import hermite


def moments(bars, x):
    return bars(x, diagonal_output=True)


def test_the_posterior_variance_is_extrapolated_along_a_power_law():
    features, copies = torch.randn(30, 40).double(), torch.randint(1, 4, (30,))

    def average(own):
        arrays = features[own].numpy(), copies[own].numpy(), features[24:].numpy()
        return reference.posterior_variance(*arrays).repeat(copies[24:].numpy()).mean()

    whole, total = average(slice(24)), int(copies[:24].sum())
    fall = sum(map(average, torch.arange(24).chunk(4))) / 4 / whole
    for times, expected in (1, whole), (16, whole / fall**2):
        actual = extrapolated_variance(features @ features.T, copies.double(), 24, times * total)
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("rows", [200, 3200])
def test_a_linear_models_epistemic_variance_is_that_of_least_squares(rows):
    model, x = nn.Linear(10, 1), torch.randn(rows + 1000, 10)
    y = model(x).detach() + 0.1 * torch.randn(len(x), 1)
    bars = add_error_bars(model, [(x[:rows], y[:rows])], [(x[rows:], y[rows:])])
    assert 0.75 < moments(bars, x)[2].mean() / (0.01 * 11 / rows) < 1.6


def test_a_deep_networks_epistemic_variance_is_like_that_of_retraining():
    def network(rows):
        layers = nn.Conv1d(1, 8, 3), nn.Tanh(), nn.Conv1d(8, 8, 3), nn.Tanh(), nn.Flatten()
        return trained(nn.Sequential(*layers, nn.Linear(32, 1)), x[:rows], y[:rows], 120)

    x = torch.randn(1600, 1, 8)
    y = (x[..., 1] * x[..., 2]).tanh() + x[..., 5].sin() + 0.3 * torch.randn(1600, 1)
    networks, valid = [network(800) for _ in range(4)], [(x[800:1200], y[800:1200])]
    between = torch.stack([own(x[1200:]) for own in networks]).var(0).mean()
    bars = add_error_bars(networks[0], [(x[:800], y[:800])], valid)
    _, noise, epistemic = (part.mean() for part in moments(bars, x[1200:]))
    assert bars.subset_of_weights == "last_layer" and 0.7 < epistemic / between < 8
    assert noise > 0.8 * 0.3**2
    fewer = add_error_bars(network(200), [(x[:200], y[:200])], valid)
    assert moments(fewer, x[1200:])[2].mean() > 1.5 * epistemic


def test_a_cue_that_the_last_layer_has_lost_is_read_from_an_earlier_one():
    model, x = nn.Sequential(nn.Linear(12, 1), nn.Tanh(), nn.Linear(1, 1)), torch.randn(1500, 12)
    std = 0.1 * (x[:, 7:8] / 1.5).exp()
    y = model(x).detach() + std * torch.randn_like(std)
    bars = add_error_bars(model, [(x[:700], y[:700])], [(x[700:1000], y[700:1000])])
    assert (moments(bars, x)[1].sqrt() / std).log().std() < 0.25


class Exponential(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp()


@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_skewed_errors_are_missed_evenly_and_keep_to_their_bounds(bounds):
    model, x = Exponential(1, 1), 2 * torch.rand(9000, 1) - 1
    model.load_state_dict({"weight": torch.tensor([[1.5]]), "bias": torch.tensor([0.405])})
    y = (1.5 * x).exp() * torch.distributions.Gamma(1.5, 1.0).sample(x.shape)
    train, valid, calibration, (x, y) = zip(*(v.tensor_split([1000, 1600, 3000]) for v in (x, y)))
    bars = add_error_bars(model, [train], [valid], bounds=bounds)
    prediction = bars.predict_distribution(x)
    close(prediction.mean, model(x).detach(), 1e-6 if bounds is None else 0.15)
    loaded = ErrorBars.from_state_dict(model, bars.state_dict())
    bands = (
        prediction.interval(0.9),
        loaded.freeze([0.05, 0.95])(x),
        conformalize(bars, [calibration]).interval(x),
    )
    for lower, upper in bands:
        assert (
            0.025 < (y < lower).float().mean() < 0.075 and 0.03 < (y > upper).float().mean() < 0.07
        )
    if bounds:
        later = copy.deepcopy(bars).condition(x[:5], y[:5]).predict_distribution(x)
        assert later.icdf(1e-6).min() == later.sample((100,)).min() == 0


def test_bounds_for_each_channel_and_mistakes():
    model, x = nn.Conv1d(1, 2, 1), torch.randn(30, 1, 5)
    y = (model(x).detach() + torch.randn(30, 2, 5)).clamp(-1, 1)
    bars = add_error_bars(model, None, [(x, y)], bounds=([-1, None], 1))
    draws = bars.predictive_samples(x)
    assert draws.max() == 1 and draws[:, :, 0].min() == -1 > draws[:, :, 1].min()
    for bounds, message in (
        ((1, 0), "pair"),
        (0, "pair"),
        (([0] * 3, 9), "pair"),
        ((0, 1), "outside"),
    ):
        with pytest.raises(ValueError, match=message):
            add_error_bars(model, None, [(x, y)], bounds=bounds)


def test_coupled_draws_have_the_covariance_of_their_spectrum():
    # Of eight frequencies, one is constant, and the octaves from the top hold 3, 2 and 2.
    powers = torch.tensor([3.0, 0.4, 0.6, 1.3]).double()
    between = torch.tensor([[1, 0.6], [0.6, 1]]).double()
    coupling = Coupling(between, powers.view(4, 1, 1) * between)
    draws = coupling.normal((200_000, 8, 2), torch.ones(8, 2).double(), torch.manual_seed(0))
    series = reference.stationary_covariance(powers[[0, 3, 2, 1, 1, 1, 2, 3]].numpy())
    assert (draws.flatten(1).T.cov() - torch.kron(torch.tensor(series), between)).abs().max() < 0.02


@pytest.mark.parametrize(("length", "bands"), [(8, [0, 3, 2, 1, 1, 1, 2, 3]), (4, [0, 1, 1, 1])])
def test_a_spectrum_keeps_its_proportions_at_another_length(length, bands):
    powers = torch.tensor([4.5, 0.5, 0.5, 0.5]).double()
    coupling = Coupling(bands=powers.view(4, 1, 1), other_power=powers[1:2])
    std = torch.ones(1, length, 1).double()
    expected = torch.tensor(reference.stationary_covariance(powers[bands].numpy()))
    expected = expected / expected[0, 0]
    close(coupling.correlation_by_lag(std).flatten(), expected[0])
    close(coupling.total_variance(std).squeeze(), expected.sum())


@pytest.mark.parametrize("sigma", [0.01, 1.0])
def test_the_scores_of_log_normal_errors_get_the_spectrum_of_their_logarithms(sigma):
    band = torch.tensor([0, 1, 2, 3, 4, 3, 2, 1])
    logs = np.array([4.0, 1.0, 0.5, 0.4, 0.2])
    correlation = reference.stationary_covariance(logs[band])[0]
    powers = np.fft.rfft(np.expm1(sigma**2 * correlation) / np.expm1(sigma**2)).real
    variance = torch.tensor([np.exp(sigma**2) * np.expm1(sigma**2)])
    coefficients = hermite(lambda z: (sigma * z).exp(), variance) / variance.sqrt()
    actual = score_powers(torch.tensor(powers)[:, None], band, band.shape, coefficients)
    close(actual.squeeze(1), torch.tensor(logs), 1e-4)


def smooth(z):
    return nn.functional.avg_pool2d(nn.functional.pad(z, [2] * 4, "circular"), 5, 1) * 5


def blocks(z):
    return nn.functional.interpolate(nn.functional.avg_pool2d(z, 2), scale_factor=2)


ERRORS = {
    "smooth": smooth,
    "one offset": lambda z: 0.7 * z + 0.7 * torch.randn(len(z), 1, 1, 1),
    "stripes": lambda z: 0.5 * z + torch.randn_like(z[..., :1]),
    "cancelling": lambda z: z - 0.9 * z.roll(1, -1),
    "cancelling in blocks": lambda z: z - 0.9 * blocks(z),
}


def covered(draws, y, part):
    truth, sums = (values[part].flatten(2).sum(2) for values in (y[None], draws))
    rank = (sums < truth).sum(0)
    return ((rank >= 5) & (rank < 95)).float().mean()


@pytest.mark.parametrize("kind", ERRORS)
def test_sums_over_an_image_get_the_right_interval(kind):
    model, x = nn.Conv2d(1, 2, 1), torch.randn(600, 1, 10, 10)
    y = model(x).detach() + ERRORS[kind](torch.randn(600, 2, 10, 10) * (x / 3).exp())
    bars = add_error_bars(model, [(x[:100], y[:100])], [(x[100:300], y[100:300])])
    prediction, y = bars.predict_distribution(x[300:]), y[300:]
    draws = prediction.sample((99,))
    for part in (
        [],
        [slice(1), slice(None), slice(None)],
        [slice(5), slice(2, 8)],
        [slice(2), slice(None)],
    ):
        assert 0.83 < covered(draws, y, (..., *part)) < 0.97, part
        if kind == "cancelling in blocks" and part:  # A stationary field knows no grid of blocks.
            break
    lower, upper = prediction.interval(0.9)
    assert ((lower < draws) & (draws < upper)).float().mean() == pytest.approx(0.9, abs=0.012)


SHIFTS = {
    "Gaussian": torch.randn,
    "skewed": lambda shape: torch.empty(shape).exponential_() - 1,
    "two modes": lambda shape: torch.randn(shape).sign(),
    "rare": lambda shape: 5 * (torch.rand(shape) < 0.05) - 0.25,
}


@pytest.mark.parametrize(
    ("kind", "share"), [*((kind, 1.0) for kind in SHIFTS), ("Gaussian", 0.3)], ids=str
)
def test_a_shift_of_whole_images_gives_pixels_totals_and_differences_their_variance(kind, share):
    model, x = nn.Conv2d(1, 1, 1), torch.randn(1000, 1, 8, 8)
    errors = SHIFTS[kind]((1000, 1, 1, 1)) + 0.25 * torch.randn_like(x)
    y, known = model(x).detach() + errors, torch.rand(x.shape) < share
    train, valid = ([Batch(x[r], y[r], known[r])] for r in (slice(200), slice(200, None)))
    prediction = add_error_bars(model, train, valid).predict_distribution(x[:300])
    draws = prediction.sample((200,)) - prediction.mean
    variance = float(prediction.variance.mean())
    assert draws.var() == pytest.approx(variance, rel=0.05)
    shared = 1 - 0.25**2 / float(errors[200:].var())
    assert draws.mean((3, 4)).var() == pytest.approx(shared * variance, rel=0.06)
    assert draws.diff().std() == pytest.approx(0.25 * 2**0.5, rel=0.2)


def test_padding_does_not_cost_draws_the_variance_of_a_shared_shift():
    model, x = nn.Linear(1, 1), torch.randn(800, 20, 1)
    y = model(x).detach() + torch.randn(800, 1, 1) + 0.3 * torch.randn_like(x)
    known = torch.arange(20) < torch.randint(6, 21, (800, 1))
    train, valid = ([Batch(x[r], y[r], known[r])] for r in (slice(200), slice(200, None)))
    prediction = add_error_bars(model, train, valid).predict_distribution(x[:300])
    draws = prediction.sample((200,)) - prediction.mean
    assert draws.var() == pytest.approx(float(prediction.variance.mean()), rel=0.05)
    assert draws.mean(2).std() == pytest.approx(1, rel=0.12)


def sequences(model, count, length):
    """Return rows whose steps share a shift of variance 1, and have noise of their own."""
    x = torch.randn(count, length, 1)
    return x, model(x).detach() + torch.randn(count, 1, 1) + 0.5 * torch.randn_like(x)


def test_sequences_of_several_lengths_keep_their_shift_and_their_own_noise():
    model = nn.Linear(1, 1)
    lengths = 20, 30, 45
    bars = add_error_bars(model, *([sequences(model, 150, n) for n in lengths] for _ in range(2)))
    bars = ErrorBars.from_state_dict(model, bars.state_dict())
    for length in lengths:
        prediction = bars.predict_distribution(sequences(model, 150, length)[0])
        draws = prediction.sample((200,)) - prediction.mean
        assert draws.var() == pytest.approx(float(prediction.variance.mean()), rel=0.05)
        assert draws.mean(2).std() == pytest.approx(1, rel=0.12)
        assert draws.diff(dim=2).std() == pytest.approx(0.5 * 2**0.5, rel=0.25)


@pytest.mark.parametrize(("short", "rows"), [(1, 1), (1, 60), (4, 1)])
def test_a_few_short_batches_do_not_decide_the_draws_of_long_sequences(short, rows):
    model = nn.Linear(1, 1)
    valid = [
        sequences(model, rows, short),
        sequences(model, rows, short),
        sequences(model, 300, 32),
    ]
    bars = add_error_bars(model, [sequences(model, 100, 32)], valid)
    prediction = bars.predict_distribution(sequences(model, 100, 32)[0])
    draws = prediction.sample((200,)) - prediction.mean
    assert draws.var() == pytest.approx(float(prediction.variance.mean()), rel=0.05)
    assert draws.mean(2).std() == pytest.approx(1, rel=0.12)


def test_one_image_with_an_offset_does_not_decide_the_totals():
    model, x = nn.Conv2d(1, 1, 1), torch.randn(300, 1, 16, 16)
    y = model(x).detach() + torch.randn_like(x)
    y[-1] += 4
    bars = add_error_bars(model, [(x[:100], y[:100])], [(x[100:], y[100:])])
    totals = bars.predictive_samples(x[:100]).sum((3, 4))
    assert totals.var(0).mean().sqrt() == pytest.approx(16, rel=0.25)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [("smooth", np.s_[:3, 0, 3, 3]), ("cancelling", np.s_[:3])],
    ids=["pixels", "images"],
)
def test_wild_pixels_or_images_do_not_change_the_draws_of_totals(kind, wrong):
    model, x = nn.Conv2d(1, 1, 1), torch.randn(400, 1, 10, 10)
    errors = ERRORS[kind](torch.randn_like(x))
    y = model(x).detach() + errors
    y[100:][wrong] = 9999
    with pytest.warns(DataWarning, match="left out"):
        bars = add_error_bars(model, [(x[:100], y[:100])], [(x[100:], y[100:])])
    totals = bars.predictive_samples(x[:100]).sum((3, 4))
    expected = float(errors.sum((2, 3)).std())
    assert totals.var(0).mean().sqrt() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("layout", ["targets", "reshaped", "positions", "squeezed", "padded"])
def test_a_path_whose_noise_accumulates(layout):
    x, walk = torch.randn(1200, 10, 1), torch.randn(1200, 10, 1).cumsum(1) / 5
    model = {
        "targets": nn.Sequential(nn.Flatten(), nn.Linear(10, 10)),
        "reshaped": nn.Sequential(nn.Flatten(), nn.Linear(10, 10), nn.Unflatten(1, (10, 1))),
        "squeezed": nn.Sequential(mlp(width=4), nn.Flatten()),
    }.get(layout, mlp(width=4))
    y = (mean := model(x).detach()) + walk.view_as(mean)
    known = torch.arange(10) < torch.randint(8 if layout == "padded" else 10, 11, (1200, 1))
    train, valid = ([Batch(x[r], y[r], known[r])] for r in (slice(300), slice(300, 600)))
    bars, x, y = add_error_bars(model, train, valid), x[600:], y[600:]
    draws = bars.predictive_samples(x, n_samples=99)
    for steps in slice(None), slice(5), slice(1), slice(9, 10):
        assert 0.83 < covered(draws, y, (slice(None), slice(None), steps)) < 0.97
    assert 0.87 < coverage(bars, x, y) < 0.93


def test_damping_is_found_only_where_errors_cancel():
    model, x = nn.Conv1d(1, 1, 1), torch.randn(200, 1, 32)
    bars = add_error_bars(model, None, [(x, model(x).detach() + torch.randn_like(x))])
    assert bars.networks.coupling.damping is None
