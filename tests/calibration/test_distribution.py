"""The fitted distribution behind a network, on problems whose truth is known."""

import warnings

import pytest
import torch
from helpers import Lambda, close, coverage, mlp, trained
from torch import nn

from laplace_hetero import Batch, ErrorBars, add_error_bars, conformalize

pytestmark = pytest.mark.filterwarnings("error::laplace_hetero.DataWarning")


def inside(prediction, y, level=0.9):
    lower, upper = prediction.interval(level)
    return ((lower <= y) & (y <= upper)).float()


def totals_covered(prediction, y):
    rank = (prediction.sample((99,)).flatten(2).sum(2) < y.flatten(1).sum(1)).sum(0)
    return ((rank >= 5) & (rank < 95)).float().mean()


def parts(x, y, train, valid):
    """Return the two loaders, and the test rows."""
    first, second, test = zip(*(own.tensor_split([train, train + valid]) for own in (x, y)))
    return [first], [second], test


@pytest.mark.parametrize(("positions", "rows"), [(4, 3200), (4, 2800), (2, 3000)])
def test_each_position_gets_its_own_noise_for_any_number_of_rows(positions, rows):
    model, x = mlp(2, 1, 4), torch.randn(rows + 2800, positions, 2)
    std = torch.tensor([0.1, 1.0, 0.2, 0.5])[:positions, None]
    y = model(x).detach() + std * torch.randn(len(x), positions, 1)
    *loaders, (x, y) = parts(x, y, rows, 800)
    covered = inside(add_error_bars(model, *loaders).predict_distribution(x), y).mean(0)
    assert (covered - 0.9).abs().max() < 0.035


def test_bounds_help_a_denoiser_of_mostly_black_pictures():
    field = nn.functional.interpolate(torch.randn(500, 1, 4, 4), size=12, mode="bicubic")
    clean = (0.6 * field - 0.13).clamp(0, 1)
    *loaders, (x, y) = parts(clean + 0.15 * torch.randn_like(clean), clean, 100, 150)
    model = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.GELU(), nn.Conv2d(6, 1, 3, padding=1))
    trained(model, *loaders[0][0], 120)
    bounded, free = (
        add_error_bars(model, *loaders, bounds=bounds).predict_distribution(x)
        for bounds in ((0, 1), None)
    )
    assert 0.55 < (y == 0).float().mean() < 0.65
    assert 0.8 < bounded.variance.mean() / (y - bounded.mean).square().mean() < 1.25
    assert bounded.crps(y).mean() < free.crps(y).mean()
    assert 0 <= bounded.mean.min() <= bounded.mean.max() <= 1
    assert 0.83 < totals_covered(bounded, y) < 0.97 and 0.83 < totals_covered(free, y) < 0.97


class ScaledByWindow(nn.Linear):
    def forward(self, x):
        level = x.mean(1, keepdim=True)
        return level * super().forward(x / level)


@pytest.mark.parametrize("kind", ["forecaster", "exponential"])
def test_the_scale_is_followed_over_five_decades(kind):
    level = 50_000 ** torch.rand(7000, 1)
    if kind == "forecaster":
        model, x = ScaledByWindow(8, 1), level * (1 + 0.1 * torch.randn(7000, 8))
        model.load_state_dict({"weight": torch.full((1, 8), 0.125), "bias": torch.zeros(1)})
    else:
        model, x = nn.Sequential(nn.Linear(1, 1), Lambda(torch.exp)), level.log() / 3 - 2
        model[0].load_state_dict({"weight": torch.full((1, 1), 3.0), "bias": torch.full((1,), 6.0)})
    *loaders, (x, y) = parts(x, level * (1 + 0.1 * torch.randn_like(level)), 1400, 600)
    prediction, order = (
        add_error_bars(model, *loaders).predict_distribution(x),
        level[2000:].argsort(0),
    )
    assert (inside(prediction, y)[order].view(5, -1).mean(1) - 0.9).abs().max() < 0.04
    assert (
        0.07
        < (prediction.stddev / level[2000:]).min()
        <= (prediction.stddev / level[2000:]).max()
        < 0.16
    )


@pytest.mark.parametrize("numbers", [3, 80])
def test_a_rare_kind_of_row_with_far_more_noise_is_covered(numbers):
    x = torch.cat([torch.randn(13_000, numbers), 1.0 * (torch.rand(13_000, 1) < 0.03)], 1)
    model = mlp(numbers + 1, 1, 4)
    y = model(x).detach() + 0.1 * (1 + 99 * x[:, -1:]) * torch.randn(13_000, 1)
    *loaders, (x, y) = parts(x, y, 2000, 1000)
    prediction, rare = add_error_bars(model, *loaders).predict_distribution(x), x[:, -1] > 0
    assert (
        inside(prediction, y, 0.99)[rare].mean() > 0.95
        and 0.8 < inside(prediction, y)[rare].mean() < 0.98
    )
    assert inside(prediction, y)[~rare].mean() == pytest.approx(0.9, abs=0.03)
    assert 0.09 < prediction.stddev[~rare].median() < 0.13


@pytest.mark.parametrize("share", [1.0, 0.5, 0.1])
def test_totals_over_images_that_are_labelled_at_scattered_pixels(share):
    model, x = nn.Conv2d(1, 1, 1), torch.randn(700, 1, 16, 16)
    errors = nn.functional.avg_pool2d(torch.randn(700, 1, 22, 22), 7, 1)
    y, known = model(x).detach() + errors, torch.rand(x.shape) < share
    train, valid = ([Batch(x[r], y[r], known[r])] for r in (slice(100), slice(100, 400)))
    prediction = add_error_bars(model, train, valid).predict_distribution(x[400:])
    assert 0.84 < totals_covered(prediction, y[400:]) < 0.96


@pytest.mark.parametrize(("targets", "shared"), [(2100, 0.5), (300, 0.15)])
def test_many_targets_that_share_an_error(targets, shared):
    model, x = nn.Linear(3, targets), torch.randn(400, 3)
    y = model(x).detach() + shared * torch.randn(400, 1) + torch.randn(400, targets)
    *loaders, (x, y) = parts(x, y, 100, 150)
    bars = ErrorBars.from_state_dict(model, add_error_bars(model, *loaders).state_dict())
    assert 0.82 < totals_covered(bars.predict_distribution(x), y) < 0.97
    assert bars.correlation.mean() == pytest.approx(shared**2 / (1 + shared**2), rel=0.35)


@pytest.mark.parametrize("targets", [1, 2])
def test_a_constant_target_is_the_constant_after_a_refit(targets):
    model, x = mlp(3, targets, 4), torch.randn(300, 3)
    y = model(x).detach() + 0.1 * torch.randn(300, targets)
    y[:, 0] = 2.5
    *loaders, (x, y) = parts(x, y, 100, 100)
    bars = add_error_bars(model, *loaders, refit_mean=True)
    prediction = bars.predict_distribution(x)
    close(prediction.mean[:, 0], y[:, 0], 1e-6)
    close(torch.stack(prediction.interval(0.99))[..., 0], y[:, 0].expand(2, -1), 0)
    assert prediction.stddev[:, 0].max() < 1e-5 and coverage(bars, x, y) > 0.85


NOISES = {
    "two modes": lambda e: e.sign() + 0.25 * torch.randn_like(e),
    "rare events": lambda e: 0.3 * torch.randn_like(e) + 6 * (e > 1.9),
    "zeros": lambda e: (e > 0.3) * (3 + 0.5 * torch.randn_like(e)),
}


@pytest.mark.parametrize("options", [{}, {"bounds": (0, 4)}, {"refit_mean": True}])
@pytest.mark.parametrize("kind", NOISES)
def test_everything_describes_one_distribution_live_stored_and_frozen(kind, options):
    model, x = mlp(2, 2, 4).double(), torch.randn(500, 2).double()
    y = NOISES[kind](torch.randn(500, 1) + 0.3 * torch.randn(500, 2)).double()
    y = y if kind == "zeros" else y + model(x).detach()
    *loaders, (x, y) = parts(x, y.clamp(*options.get("bounds", (-99, 99))), 200, 296)
    bars = add_error_bars(model, *loaders, **options).condition(x[:1], y[:1])
    prediction = bars.predict_distribution(x)
    draws, levels = prediction.sample((40_000,)), torch.tensor([0.02, 0.3, 0.8, 0.99]).double()
    assert ((draws.mean(0) - prediction.mean).abs() < 0.025 * prediction.stddev).all()
    close(draws.var(0), prediction.variance, 0.1)
    close(draws[:, 0].T.cov(), prediction.covariance_matrix[0], 0.15)
    quantiles = prediction.icdf(levels.view(-1, 1, 1))
    close((draws[:, None] <= quantiles).double().mean(0), prediction.cdf(quantiles), 0.15)
    assert (-prediction.log_prob(draws).mean(0) - prediction.entropy()).abs().max() < 0.04
    loaded = ErrorBars.from_state_dict(model, bars.state_dict())
    close(loaded.freeze(levels)(x), quantiles, 1e-6)
    moments = prediction.mean, prediction.aleatoric_variance, prediction.epistemic_variance
    close((loaded.freeze()(x), bars(x, diagonal_output=True)), (moments, moments), 1e-6)
    close(bars(x, joint=True)[2].diagonal(), moments[2].flatten())
    close(bars(x)[2].diagonal(0, 1, 2), moments[2])


def test_a_networks_bias_is_epistemic_and_its_mean_stays():
    model, x = mlp(2, 1, 4), torch.randn(2000, 2)
    y = model(x).detach() + 0.5 + 0.2 * torch.randn(2000, 1)
    prediction = add_error_bars(model, None, [(x, y)]).predict_distribution(x)
    close(prediction.mean, model(x).detach(), 0)
    assert prediction.aleatoric_variance.mean() == pytest.approx(0.2**2, rel=0.15)
    assert prediction.epistemic_variance.mean() == pytest.approx(0.5**2, rel=0.1)


def test_each_target_has_its_own_tails():
    model, x = mlp(2, 2, 4), torch.randn(2000, 2)
    noise = torch.stack([torch.randn(2000), torch.distributions.StudentT(2.5).sample((2000,))], 1)
    prediction = add_error_bars(model, None, [(x, model(x).detach() + noise)]).predict_distribution(
        x
    )
    outer, inner = (torch.stack(prediction.interval(p)).diff(dim=0)[0].mean(0) for p in (0.99, 0.5))
    assert (outer / inner).tolist() == pytest.approx([3.82, 9.1], rel=0.2)


@pytest.mark.parametrize("rows", [25, 60])
def test_few_rows_give_a_simple_shape(rows):
    model, losses = mlp(2, 1, 4), []
    for _ in range(4):
        x = torch.randn(rows + 2000, 2)
        y = model(x).detach() + torch.randn(len(x), 1)
        prediction = add_error_bars(model, None, [(x[:rows], y[:rows])]).predict_distribution(
            x[rows:]
        )
        losses.append(-prediction.log_prob(y[rows:]).mean() - 1.419)
    assert sum(losses) / 4 < 0.03 + 3 / rows


@pytest.mark.parametrize(
    ("far", "flagged", "is_wild"),
    [
        ([9999.0] * 6, False, True),
        ([9999.0, -9999.0], False, True),
        ([9999.0] * 6, True, False),
        ([900.0, 1300.0, 2000.0, 2100.0], False, False),
        ([6.0], False, False),
    ],
)
def test_only_a_code_that_the_inputs_do_not_explain_is_left_out(far, flagged, is_wild):
    x = torch.cat([torch.randn(400, 2), torch.zeros(400, 1)], 1)
    x[: len(far), 2], model = float(flagged), mlp(3, 1, 4)
    y = model(x).detach() + 0.2 * torch.randn(400, 1)
    y[: len(far), 0] = torch.tensor(far)
    with warnings.catch_warnings(record=True, action="always") as caught:
        prediction = add_error_bars(model, None, [(x, y)]).predict_distribution(x)
    assert any("left out" in str(warning.message) for warning in caught) == is_wild
    assert any("They are kept" in str(warning.message) for warning in caught) == (len(far) == 4)
    usual = prediction.variance.mean() < 0.06
    assert usual == is_wild or far == [6.0]


@pytest.mark.filterwarnings("error::laplace_hetero.CalibrationWarning")
@pytest.mark.parametrize("zeros", [0.6, 0.85, 0.97])
def test_conformal_intervals_hold_a_likely_zero(zeros):
    model, x = nn.Linear(2, 1), torch.randn(4000, 2)
    y = (torch.rand(4000, 1) > zeros) * torch.randn(4000, 1).exp()
    (valid,), calibration, (x, y) = parts(x, y, 1000, 1000)
    conformal = conformalize(add_error_bars(model, None, [valid], bounds=(0, None)), calibration)
    lower, upper = conformal.interval(x)
    assert (lower == 0).all() and (upper >= 0).all() and (y <= upper).float().mean() > 0.93
    assert all(end.isfinite().all() for end in conformal.online().interval(x))


@pytest.mark.filterwarnings("ignore:The conformal 90%")
@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_conformal_intervals_repair_a_shift_far_beyond_the_tails(bounds):
    model, x = nn.Linear(2, 1), torch.randn(3000, 2)
    y = torch.randn(3000, 1) * torch.tensor([1.0, 150.0, 150.0]).repeat_interleave(1000)[:, None]
    (valid,), calibration, (x, y) = parts(x, y if bounds is None else y.relu(), 1000, 1000)
    lower, upper = conformalize(
        add_error_bars(model, None, [valid], bounds=bounds), calibration
    ).interval(x)
    assert upper.isfinite().all() and (y > upper).float().mean() == pytest.approx(0.05, abs=0.025)
    assert (y < lower).float().mean() == pytest.approx(0.05 * (bounds is None), abs=0.025)


def test_labels_on_a_point_mass_do_not_move_the_other_labels():
    model, x = nn.Linear(2, 1), torch.randn(700, 2)
    y = (torch.rand(700, 1) > 0.4) * (5 + torch.randn(700, 1))
    bars = add_error_bars(model, [(x[:100], y[:100])], [(x[100:], y[100:])], bounds=(0, None))
    close(bars.condition(x[:50], 0 * y[:50])(x), bars(x), 1e-5)
    assert (bars.condition(x[:50], 0 * y[:50] + 7)(x)[0] - bars(x)[0]).mean() > 0.05


def test_quantiles_with_exact_values_can_be_exported(tmp_path):
    import onnxruntime

    model, x = mlp(2, 1, 4), torch.randn(200, 2)
    bars = add_error_bars(model, None, [(x, NOISES["zeros"](torch.randn(200, 1)))], bounds=(0, 9))
    for frozen in bars.freeze(), bars.freeze([0.3, 0.9]):
        program = torch.export.export(frozen, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
        torch.onnx.export(program, f=tmp_path / "bars.onnx", input_names=["x"], dynamo=True)
        served = onnxruntime.InferenceSession(tmp_path / "bars.onnx").run(
            None, {"x": x[:5].numpy()}
        )
        close(torch.stack(list(frozen(x[:5]))).flatten(), torch.tensor(served).flatten(), 1e-3)
