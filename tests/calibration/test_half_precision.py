"""Models in half precision keep it, and their error bars are about their own outputs."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from helpers import NAME, Lambda
from laplace import Laplace
from torch import nn

from laplace_hetero import (
    DataWarning,
    ErrorBars,
    NaturalHeteroscedasticHead,
    ToNatural,
    add_error_bars,
)
from laplace_hetero._network import sketches

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def perceptron(outputs=1):
    return nn.Sequential(
        nn.Linear(4, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 24), nn.Linear(24, outputs)
    )


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 2, 3, padding=1))


def large():
    """Most of its weights are below the last layer, as an encoder's are."""
    layers = nn.Embedding(40_000, 64), nn.Flatten(), nn.Linear(128, 16), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(16, 1)).bfloat16()


@torch.no_grad()
def labelled(model, x, std=0.2):
    mean = model(x).float()
    return x, mean + std * torch.randn_like(mean)


def size_of(value):
    torch.save(value, file := io.BytesIO())
    return file.tell()


@halves
@pytest.mark.parametrize(("build", "shape"), [(perceptron, (4,)), (convolutions, (1, 6, 6))])
def test_the_mean_is_the_models_own_and_the_split_is_that_of_float32(dtype, build, shape):
    model = build().to(dtype)
    train, valid, (x, y) = (labelled(model, torch.randn(400, *shape).to(dtype)) for _ in range(3))
    bars = add_error_bars(model, [train], [valid])
    prediction = bars.predict_distribution(x)
    assert prediction.mean.equal(model(x).float())
    lower, upper = prediction.interval(0.9)
    assert 0.85 < ((lower <= y) & (y <= upper)).float().mean() < 0.95
    assert prediction.aleatoric_variance.mean() == pytest.approx(0.04, rel=0.2)
    wide = add_error_bars(copy.deepcopy(model).float(), [train], [valid]).predict_distribution(x)
    ratio = prediction.epistemic_variance.mean() / wide.epistemic_variance.mean()
    assert 0.67 < ratio < 1.5

    moments = bars(x, diagonal_output=True)
    loaded = ErrorBars.from_state_dict(model, bars.state_dict())
    for other in loaded, pickle.loads(pickle.dumps(bars)), bars.to("cpu"):
        torch.testing.assert_close(other(x, diagonal_output=True), moments)
    frozen = bars.freeze()
    torch.testing.assert_close(frozen(x), moments, rtol=0.02, atol=0)
    assert frozen(x)[0].equal(prediction.mean)
    assert frozen(x.float())[0].equal(prediction.mean)
    assert bars.predict_distribution(x.float()).mean.equal(prediction.mean)
    assert prediction.sample((3,)).isfinite().all()


def test_error_bars_are_hardly_larger_than_the_model():
    model = large()
    train, valid = (labelled(model, torch.randint(40_000, (60, 2))) for _ in range(2))
    bars = add_error_bars(model, [train], [valid])
    weights = sum(weight.nbytes for weight in model.parameters())
    for value in bars, bars.freeze(), bars.to("cpu"), copy.deepcopy(bars):
        assert weights < size_of(value) < 1.15 * weights
    assert size_of(bars.to(torch.float32)) > 2 * weights


def test_a_cast_that_is_asked_for_widens_the_model():
    model = nn.Sequential(Lambda(torch.Tensor.bfloat16), perceptron().bfloat16())
    x, y = labelled(model, torch.randn(100, 4))
    bars = add_error_bars(model, None, [(x, y)]).to(torch.float32)
    expected = copy.deepcopy(model[1]).float()(x.bfloat16().float())
    torch.testing.assert_close(bars.predict_distribution(x).mean, expected)


def test_inputs_in_float32_reach_a_model_that_casts_them_itself():
    model = nn.Sequential(Lambda(lambda x: (x - 2000).bfloat16()), perceptron().bfloat16())
    x, y = labelled(model, 2000 + torch.randn(100, 4))
    bars = add_error_bars(model, None, [(x, y)])
    assert bars.predict_distribution(x).mean.equal(model(x).float())
    assert bars.freeze()(x)[0].equal(model(x).float())


def test_a_model_with_its_own_autocast_gets_error_bars():
    class Mixed(nn.Sequential):
        forward = torch.autocast("cpu", torch.bfloat16)(nn.Sequential.forward)

    model = Mixed(*perceptron())
    train, valid, (x, _) = (labelled(model, torch.randn(400, 4)) for _ in range(3))
    prediction = add_error_bars(model, [train], [valid]).predict_distribution(x)
    assert prediction.mean.equal(model(x).float())
    assert prediction.variance.mean() == pytest.approx(0.04, rel=0.2)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1.37, 0), (0.6, 1000)])
def test_the_rounding_of_large_outputs_counts_as_epistemic(factor, offset):
    body = perceptron()
    body[-1].bias.data += 300  # There bfloat16 has a spacing of 2.
    body[-1].weight.data *= 30
    model = nn.Sequential(body, Lambda(lambda output: output.float() * factor + offset))
    train, valid, (x, y) = (labelled(model, torch.randn(600, 4), 0.05) for _ in range(3))
    prediction = add_error_bars(model.bfloat16(), [train], [valid]).predict_distribution(x)
    error = float((y - prediction.mean).square().mean())
    assert prediction.variance.mean() == pytest.approx(error, rel=0.3)
    assert prediction.aleatoric_variance.mean() < 0.2 * error


@pytest.mark.parametrize("std", [1.0, 0.1])
def test_labels_that_meet_the_output_by_rounding(std):
    model = nn.Linear(3, 1).bfloat16()
    model.weight.data.fill_(4)
    model.bias.data.fill_(170)  # There bfloat16 has a spacing of 1.
    x = torch.randn(5000, 3).bfloat16()
    y = (170 + 4 * x.float().sum(1, keepdim=True) + std * torch.randn(5000, 1)).bfloat16()
    bars = add_error_bars(model, [(x[:600], y[:600])], [(x[600:1600], y[600:1600])])
    prediction = bars.predict_distribution(x)
    error = float((y - prediction.mean).square().mean())
    assert prediction.variance.mean() == pytest.approx(error, rel=0.3)
    assert (bars.networks.noise.chances is None) == (std == 1)


def test_a_frozen_recurrent_model_can_be_widened():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    head = nn.Linear(4, 2), Lambda(torch.tanh), ToNatural("log_variance")
    model = nn.Sequential(Recurrent(2, 4, batch_first=True), *head).bfloat16()
    x, la = torch.randn(20, 3, 2).bfloat16(), Laplace(model, NAME)
    la.fit([(x, torch.randn(20))])
    expected = la(x, diagonal_output=True)
    torch.testing.assert_close(la.freeze().float()(x.float()), expected, rtol=0.05, atol=0.02)


def test_a_buffer_in_half_precision_and_an_empty_parameter():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward((x.to(self.scale.dtype) * self.scale).float())

    model = Scaled(*perceptron())
    model.register_buffer("scale", torch.rand(4).bfloat16())
    model.marker = nn.Parameter(torch.empty(0))
    x, y = labelled(model, torch.randn(100, 4))
    bars = add_error_bars(model, None, [(x, y)])
    for own in bars, bars.to("cpu"), ErrorBars.from_state_dict(model, bars.state_dict()):
        assert own.predict_distribution(x).mean.equal(model(x))


def test_copies_of_training_rows_are_found_among_ratings():
    model, x = perceptron().bfloat16(), torch.randn(3000, 4).bfloat16()
    y = labelled(model, x, 1.0)[1].round()
    with pytest.warns(DataWarning, match=r"\b(9\d|1[01]\d) of the 300 validation rows"):
        add_error_bars(model, [(x[:2800], y[:2800])], [(x[2700:], y[2700:])])


@pytest.mark.parametrize("ending", ["head", "converted"])
def test_a_laplace_object_widens_only_the_last_layer(ending):
    body = large()[:-1]
    head = [NaturalHeteroscedasticHead(16)]
    if ending == "converted":
        head = [nn.Linear(16, 2), ToNatural("log_variance")]
    model = nn.Sequential(body, *head).bfloat16()
    x, y = torch.randint(40_000, (80, 2)), torch.randn(80)
    features, wide = body(x).detach().float(), copy.deepcopy(model[1:]).float()
    la, expected, loaded = (Laplace(own, NAME) for own in (model, wide, model))
    la.fit([(x, y)])
    expected.fit([(features, y)])
    loaded.load_state_dict(la.state_dict())
    moments = expected(features, diagonal_output=True)
    for found in la(x, diagonal_output=True), loaded(x, diagonal_output=True), la.freeze()(x):
        torch.testing.assert_close(found, moments)
    assert size_of(la.freeze()) < 1.15 * size_of(model)

    def sampled(fit, inputs):
        generator = torch.Generator().manual_seed(0)
        return fit.predict_distribution(inputs, method="sampling", generator=generator).variance

    torch.testing.assert_close(sampled(la, x), sampled(expected, features))


@pytest.mark.parametrize(("version", "tolerance"), [(3, 1e-4), (4, 2e-2)])
def test_stored_fits_predict_as_they_did(version, tolerance):
    """Format 3 ran in float32. Processors differ in how they round bfloat16."""
    file = Path(__file__).parents[1] / f"checkpoints/format_{version}/half_precision.pickle"
    for model, fit, state, frozen, x, expected in torch.load(file, weights_only=False):
        if isinstance(fit, ErrorBars):
            loaded = ErrorBars.from_state_dict(model, state)
            loaded = ErrorBars.from_state_dict(model, loaded.state_dict())
        else:
            loaded = Laplace(model, NAME)
            loaded.load_state_dict(state)
        for found in fit(x, diagonal_output=True), loaded(x, diagonal_output=True), frozen(x):
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize(("start", "size"), [(0, 3), (5, 2), (5, 7), (3, 30), (7, 21), (6, 1)])
def test_a_gradient_is_folded_as_a_part_of_all_the_weights(start, size, monkeypatch):
    monkeypatch.setattr(sketches, "_SIZE", 7)
    grad, signs, sketch = torch.randn(size), torch.randn(6).sign(), torch.zeros(7)
    sketches._fold(sketch, grad, start, signs, 0.5)
    everything = torch.zeros(42)
    everything[start : start + size] = grad
    torch.testing.assert_close(sketch, 0.5 * signs @ everything.view(6, 7))
