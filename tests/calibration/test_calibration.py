"""What `add_error_bars` and the estimator learn from residuals, against the reference."""

import pytest
import reference
import torch
from helpers import close
from torch import nn

from laplace_hetero import Batch, ToNatural, add_error_bars
from laplace_hetero._calibration import correction, noise_fit
from laplace_hetero._calibration.features import Covariates
from laplace_hetero._calibration.fold_networks import Examples, untrained
from laplace_hetero._calibration.mixture import Epistemic, calibrate, fit_mixture
from laplace_hetero._calibration.novelty import novelty_of
from laplace_hetero._calibration.pooling import MemberPrediction, pooled_alike
from laplace_hetero._calibration.scale import Errors
from laplace_hetero._math.correlation import shrunk_correlation
from laplace_hetero._math.jacobian import Block, Jacobian
from laplace_hetero._math.mixture_shape import default_parameters
from laplace_hetero._math.split import split
from laplace_hetero._math.student_t import StudentT
from laplace_hetero._math.subsample import subsample


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(*shape):
    return 0.5 + torch.rand(shape, dtype=torch.float64)


def arrays(*tensors):
    return [None if tensor is None else tensor.numpy() for tensor in tensors]


def test_the_calibration_has_the_highest_posterior_density():
    variation, residuals = 0.3 * normal(7, 80, 1), 2 * (normal(80, 1) / 2).expm1()
    parts = positive(80, 1, 2) ** 3 / 8
    labels = torch.cat([torch.stack([residuals, 0.05 + 0 * residuals], -1), parts], -1)
    rows = Examples(None, None, labels, positive(80, 1), None, None)
    center = default_parameters(torch.zeros(1).double())
    result = calibrate(rows, variation, center, center, is_free=True, steps=200)
    data = labels[:, 0], rows.weight[:, 0], variation[..., 0], center[:, 0]
    for own, other in zip(result, reference.calibration(*arrays(*data))):
        assert own.flatten().numpy() == pytest.approx(other, abs=0.05)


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


def errors_of(covariates, widths, residuals, trained_on):
    index = torch.arange(len(residuals))
    inputs = Covariates(covariates, widths, torch.zeros(residuals.shape[1], 0, dtype=torch.long))
    return Errors(inputs, residuals, residuals**0, index % 5, index >= trained_on)


def learned_noise(errors, epistemic):
    """Return the fitted noise's log-variance at each row."""
    y, known = errors.residuals, Epistemic(epistemic.unsqueeze(-1), is_free=False)
    model, _ = fit_mixture(errors, known, y)
    return split(model.components(model(errors.covariates.values), 0 * y), None, None)[1].log()


def test_the_noise_is_found_among_many_features_and_has_the_held_out_level():
    causes = normal(3000, 5)
    covariates, truth = causes @ normal(5, 200) + 0.1 * normal(3000, 200), causes[:, :1].abs() * 1.5
    residuals = StudentT(5).sample(truth) * (truth / 2).exp()
    residuals[:2000] *= 0.3
    error = learned_noise(errors_of(covariates, [199, 1], residuals, 2000), 0 * truth) - truth
    assert error.std() < 0.35 and error.mean().abs() < 0.15


def test_the_noise_leaves_out_what_is_epistemic():
    covariates = normal(4000, 1)
    epistemic = 2.0 * (covariates > 0).double()
    residuals = StudentT(5).sample(covariates) * (1 + epistemic).sqrt()
    assert learned_noise(errors_of(covariates, [1], residuals, 0), epistemic).abs().mean() < 0.2


def test_noise_that_copies_of_a_row_share_is_not_learned():
    # Five copies of each row are in one fold. A model that was scored on one it saw would learn it.
    covariates, residuals = normal(400, 30).repeat(5, 1), normal(400, 1).repeat(5, 1)
    assert learned_noise(errors_of(covariates, [30], residuals, 0), 0 * residuals).std() < 0.25


@pytest.mark.parametrize("width", [5, 200], ids=["one matrix", "two matrices"])
def test_the_regressor_is_the_average_of_the_folds_networks(width):
    covariates = Covariates(normal(50, width), [width], torch.randint(width, (3, 2)))
    errors = errors_of(None, None, normal(50, 3), 0)._replace(covariates=covariates)
    features, rows = errors.examples(errors.residuals.unsqueeze(-1))
    networks = untrained(rows, normal(1, 3)).widened(normal(4, 3), [1, 0.5, 2], 2)
    networks, factors = networks._make(torch.randn_like(part) for part in networks), normal(3, 3)
    regressor = networks.regressor(features, torch.full((1, 5), 0.2), factors)
    expected = networks.variation(rows).mean(1) * factors.unsqueeze(1)
    assert (regressor.basis is None) == (width == 5)
    assert (regressor(covariates.values).movedim(-1, 0) - expected).abs().max() < 1e-3


def test_a_subsample_falls_in_step_with_no_period():
    for period in range(2, 9):
        some = subsample(torch.arange(12_000), 12_000 // period)
        assert (some % period).bincount(minlength=period).min() > 0.8 * len(some) / period


class UnitNoise(nn.Sequential):
    def forward(self, x):
        return (mean := super().forward(x)), torch.ones_like(mean)


@pytest.mark.parametrize("refit_mean", [False, True])
def test_the_predictor_has_the_variances_that_were_calibrated(refit_mean, monkeypatch):
    calls = []

    def known_scale(covariates):
        return 0.3 * (covariates[:, :2] / 4).exp()

    def recorded(*data):
        calls.append((data, result := fit_mixture(*data)))
        return result

    monkeypatch.setattr(noise_fit, "fit_mixture", recorded)
    monkeypatch.setattr("laplace_hetero._calibration.trained.fit_scale", lambda _: known_scale)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double(), normal(150, 3)
    y, weight = x[:, :2].sin() + 0.2 * x[:, 2:].exp() * normal(150, 2), positive(100, 2)
    loaders = [Batch(x[:100], y[:100], weight)], [(x[100:], y[100:])]
    bars = add_error_bars(model, *loaders, refit_mean=refit_mean, prior_precision=2.0)
    [((errors, (parts, _, _), _), (_, factors))] = calls
    mean, _, variance = bars.networks.marginals([x[100:]], False)
    close(y[100:] - mean, errors.residuals[100:])
    close(variance, (parts := parts[100:]) @ factors)

    learned = known_scale(x) ** 2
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
    ("width", "gaps", "structure"), [(8, False, "full"), (300, False, "kron"), (300, True, "kron")]
)
def test_the_default_structure(width, gaps, structure):
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2))
    x, y = torch.randn(2, 60, 3), torch.randn(2, 60, 2)
    weight = torch.rand(2, 60, 2) > 0.2 * gaps
    bars = add_error_bars(model, *([Batch(*own)] for own in zip(x, y, weight)))
    assert (bars.subset_of_weights, bars.hessian_structure) == ("all", structure)


def test_the_disagreement_of_several_networks_is_their_unbiased_variance():
    models, x = [nn.Linear(2, 1) for _ in range(3)], torch.randn(120, 2)
    y = 30 * torch.randn(120, 1)  # So much noise says nothing of the disagreement.
    bars = add_error_bars(models, [(x[:60], y[:60])], [(x[60:], y[60:])])
    assert bars.networks.disagreement == pytest.approx(1.5, rel=0.01)


def test_members_of_one_kind_disagree_by_the_predictive_variance_of_another():
    locations, zeros = normal(5, 3, 1), torch.zeros(5, 3, 1).double()
    found = pooled_alike(MemberPrediction(locations, *[zeros] * 4), torch.ones(5).double() / 5)
    close(found.disagreement, (1 + 1 / 5) * locations.var(0))


def test_novelty_is_the_mahalanobis_distance_and_its_p_values_are_ranks():
    train, valid = 3 + normal(2, 400, 3) @ (torch.eye(3) + 0.2).double()

    def log_noise(rows):
        return 0 * rows[:, 0]

    novelty = novelty_of(train, valid, [torch.arange(3)], log_noise)
    logs = torch.tensor(reference.mahalanobis(train.numpy(), valid.numpy())).log1p()
    close((novelty.center[0], 1 / novelty.scale[0]), (logs.mean(), logs.std()), 0.03)
    ranks = 401 * novelty.p_values(valid, log_noise(valid))
    assert (ranks - 2 - logs.argsort(descending=True).argsort()).abs().mean() < 3
