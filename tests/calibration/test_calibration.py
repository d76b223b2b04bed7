"""What `add_error_bars` and the estimator learn from residuals, against the reference."""

import pytest
import reference
import torch
from helpers import close
from torch import nn

from laplace_hetero import Batch, ToNatural, add_error_bars
from laplace_hetero._calibration import correction, scales, trained
from laplace_hetero._calibration.coupling import shrunk_correlation
from laplace_hetero._calibration.law import Shape, calibrate, fit_law
from laplace_hetero._calibration.noise import NoiseModel, fit_noise
from laplace_hetero._calibration.novelty import fit_novelty
from laplace_hetero._calibration.pooling import Opinion, pooled_alike
from laplace_hetero._math.jacobian import Block, Jacobian
from laplace_hetero._math.student_t import StudentT


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(*shape):
    return 0.5 + torch.rand(shape, dtype=torch.float64)


def arrays(*tensors):
    return [None if tensor is None else tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize("skewed", [False, True])
def test_the_calibration_has_the_highest_posterior_density(skewed):
    level, s, parts = normal(2), normal(80, 2), positive(80, 2, 2) ** 3 / 4
    residuals = (normal(80, 2) / 2).expm1() * 3 * ((level + 0.6 * s) / 2).exp()
    data = residuals, positive(80, 2), level, s, parts
    lean = normal(80, 2) if skewed else None
    side = skewed * residuals.sign() * (torch.rand(80, 2) < 0.15)
    result = calibrate(*data, Shape(lean, side if skewed else None, 0.05, 3.0))
    noise, total = result.noise(s) + 0.05, result.variance(s, parts) + 0.05
    actual = noise, total, *result.shift_and_skew(lean, noise, total), result.df
    *expected, loss = reference.calibration(*arrays(*data, lean, side), 0.05, 3.0)
    for own, other in zip(actual, expected):
        assert own.numpy() == pytest.approx(other, rel=1e-3, abs=1e-3)
    assert result.loss == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("common", [0.0, 0.7, 3.0])
def test_the_correlation_is_shrunk_by_its_sampling_error(common):
    z = normal(40, 4) + common * normal(40, 1)
    weight = positive(40, 4) * (torch.rand(40, 4) > 0.1)
    expected = torch.from_numpy(reference.shrunk_correlation(*arrays(z, weight)))
    close(shrunk_correlation(z, weight), expected)


@pytest.mark.parametrize("inputs", [2, 30], ids=["few weights", "more weights than rows"])
def test_the_correction_of_the_mean_equals_refits(inputs, monkeypatch):
    monkeypatch.setattr(correction, "_MOST_ELEMENTS", 1000)  # The rows come in three blocks.
    grads, features = normal(12, 1, 2, 3), normal(12, inputs)
    rows = torch.einsum("nku,ni->nkui", grads[:, 0], features).flatten(2)
    residuals = rows @ normal(3 * inputs) / inputs**0.5 + normal(12, 2)
    data = residuals, positive(12, 2), positive(12, 2), torch.arange(12) >= 7
    result = correction.correct_mean(Jacobian([Block(grads, features)]), *data, size=100)
    for actual, expected in zip(result, reference.mean_correction(*arrays(rows, *data))):
        assert actual.numpy() == pytest.approx(expected, abs=1e-4)


def folds(train, held_out):
    return torch.cat([torch.full((train,), -1), torch.arange(held_out) % 5])


def test_the_noise_is_found_among_many_features_and_has_the_held_out_level():
    causes = normal(3000, 5)
    covariates = causes @ normal(5, 200) + 0.1 * normal(3000, 200)
    truth, fold = causes[:, :1].abs() * 1.5, folds(2000, 1000)
    errors = StudentT(5).sample(truth) * torch.where(fold < 0, 0.3, 1.0).unsqueeze(1)
    residuals = errors * (truth / 2).exp()
    noise, _ = fit_noise(covariates, [199, 1], residuals, 1 + 0 * truth, fold, 0 * truth[2000:])
    error = noise(covariates) - truth
    assert error.std() < 0.35 and error.mean().abs() < 0.15


def test_the_noise_leaves_out_what_is_epistemic():
    covariates, fold = normal(4000, 1), folds(0, 4000)
    epistemic = 2.0 * (covariates > 0).double()
    residuals = StudentT(5).sample(covariates) * (1 + epistemic).sqrt()
    noise, _ = fit_noise(covariates, [1], residuals, 1 + 0 * residuals, fold, epistemic)
    assert noise(covariates).abs().mean() < 0.2


def test_no_held_out_row_is_scored_by_a_model_that_saw_it():
    # Five copies of each row share their noise, which a model that saw one would know.
    covariates, residuals = normal(400, 30).repeat(5, 1), normal(400, 1).repeat(5, 1)
    _, s = fit_noise(covariates, [30], residuals, 1 + 0 * residuals, folds(0, 2000), 0 * residuals)
    assert torch.cat([s, residuals.abs().log()], 1).T.corrcoef()[0, 1] < 0.2


class UnitNoise(nn.Sequential):
    def forward(self, x):
        return (mean := super().forward(x)), torch.ones_like(mean)


@pytest.mark.parametrize("refit_mean", [False, True])
def test_the_predictor_has_the_variances_that_were_calibrated(refit_mean, monkeypatch):
    calls = []

    def known_noise(covariates, *_):
        ones = torch.ones_like(covariates[0])
        weight = torch.stack([0 * ones, 0.1 * ones, -0.1 * ones])
        noise = NoiseModel(
            torch.stack([-9 * ones, 9 * ones]), weight, -2 * ones[:3], ones[:2, None]
        )
        return noise, noise(covariates)

    def recorded(*data):
        calls.append((data, result := fit_law(*data)))
        return result

    monkeypatch.setattr(scales, "fit_law", recorded)
    monkeypatch.setattr(trained, "fit_noise", known_noise)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double(), normal(150, 3)
    y, weight = x[:, :2].sin() + 0.2 * x[:, 2:].exp() * normal(150, 2), positive(100, 2)
    loaders = [Batch(x[:100], y[:100], weight)], [(x[100:], y[100:])]
    bars = add_error_bars(model, *loaders, refit_mean=refit_mean, prior_precision=2.0)
    [((residuals, _, level, s, parts, _), calibration)] = calls
    mean, noise, epistemic = bars(x, diagonal_output=True)
    close(y[100:] - mean[100:], residuals)
    close(noise[100:], calibration.noise(s))
    close(epistemic[100:], parts @ calibration.factors)

    learned = (level + (noise.log() - calibration.level) / calibration.variation).exp()
    dense = reference.Reference(nn.Sequential(UnitNoise(*model), ToNatural("variance")))
    kernel = dense.linearized(x, torch.eye(26).double() / 2)[2]
    seen = kernel[:200, :200] + (learned[:100] / weight).flatten().diag()
    explained = kernel[200:, :200] @ torch.linalg.solve(seen, kernel[:200, 200:])
    ratios = parts[..., 0].flatten() / (kernel[200:, 200:] - explained).diagonal()
    assert ratios[0] <= 1 + 1e-8  # It is only ever lowered before the calibration.
    close(ratios, ratios[:1].expand(100))


def test_a_shared_scale_makes_gaussian_draws_student_t():
    family, z = StudentT(5), normal(200_000)
    draws = z * family.sample_scale(z)
    eta = torch.tensor([0, -0.5], dtype=torch.float64)
    expected = reference.student_t(eta, 5).sample((len(z),))
    levels = torch.tensor([0.5, 0.9, 0.99], dtype=torch.float64)
    close(draws.abs().quantile(levels), expected.abs().quantile(levels), 0.03)


@pytest.mark.parametrize(
    ("width", "gaps", "structure"), [(8, False, "full"), (300, False, "kron"), (300, True, "diag")]
)
def test_the_default_structure(width, gaps, structure):
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2))
    x, y = torch.randn(2, 60, 3), torch.randn(2, 60, 2)
    weight = torch.rand(2, 60, 2) > 0.2 * gaps
    bars = add_error_bars(model, *([Batch(*own)] for own in zip(x, y, weight)))
    assert (bars.subset_of_weights, bars.hessian_structure) == ("all", structure)


def test_the_disagreement_of_several_networks_is_their_unbiased_variance():
    residuals = torch.randn(50, 1).double()
    held = scales.HeldOut(
        residuals, torch.ones_like(residuals), residuals.new_full((50, 1, 2), 1e-3), None
    )
    factors, _ = scales.first_factors(held, None, 3, 0 * residuals)
    assert factors.tolist() == [1, 1.5]


def test_members_of_one_kind_disagree_by_the_predictive_variance_of_another():
    locations, zeros = normal(5, 3, 1), torch.zeros(5, 3, 1).double()
    found = pooled_alike(Opinion(locations, *[zeros] * 4), torch.ones(5).double() / 5)
    close(found.disagreement, (1 + 1 / 5) * locations.var(0))


def test_novelty_is_the_mahalanobis_distance_and_its_p_values_are_ranks():
    train, valid = 3 + normal(2, 400, 3) @ (torch.eye(3) + 0.2).double()

    def log_noise(rows):
        return 0 * rows[:, 0]

    novelty = fit_novelty(train, valid, [torch.arange(3)], log_noise)
    logs = torch.tensor(reference.mahalanobis(train.numpy(), valid.numpy())).log1p()
    close((novelty.center[0], 1 / novelty.scale[0]), (logs.mean(), logs.std()), 0.03)
    ranks = 401 * novelty.p_values(valid, log_noise(valid))
    assert (ranks - 2 - logs.argsort(descending=True).argsort()).abs().mean() < 3
