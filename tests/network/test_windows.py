"""The backward pass within a window gives autograd's own gradients."""

import pytest
import torch
from torch import nn

from laplace_hetero import add_error_bars
from laplace_hetero._network import sketches
from laplace_hetero._network.windows import WindowedBackward

LAYERS = {
    "padded": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "unpadded": lambda: nn.Conv2d(4, 4, (3, 5), bias=False),
    "same, even kernel": lambda: nn.Conv2d(4, 4, 4, padding="same"),
    "strided": lambda: nn.Conv2d(4, 4, 3, stride=(2, 3), padding=(1, 0)),
    "one stride for both axes": lambda: nn.Conv2d(4, 4, 3, stride=(2,), padding=(1,)),
    "dilated, grouped": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
    "outputs that see only padding": lambda: nn.Conv2d(4, 4, 1, padding=3),
    "circular": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, stride=2),
    "normalized over the image": lambda: nn.GroupNorm(2, 4),
    "no gradient passes": lambda: nn.Threshold(100.0, 0.0),
}


def assert_same_gradients(model, x):
    values, weights = model(x).flatten(), list(model.parameters())
    for value in values[torch.linspace(0, len(values) - 1, 9).long()]:
        expected = torch.autograd.grad(value, weights, retain_graph=True)
        with WindowedBackward():
            found = torch.autograd.grad(value, weights, retain_graph=True)
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_images(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), LAYERS[name](), nn.Conv2d(4, 1, 1))
    assert_same_gradients(model.double(), torch.randn(2, 2, 15, 18, dtype=torch.float64))


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (30,)), (nn.Conv3d, (7, 8, 9))])
def test_sequences_and_volumes(layer, shape):
    torch.manual_seed(0)
    model = nn.Sequential(layer(1, 3, 3, padding=1), nn.Tanh(), layer(3, 2, 3, stride=2))
    assert_same_gradients(model.double(), torch.randn(1, 1, *shape, dtype=torch.float64))


def test_error_bars_are_the_same_with_windows(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 3, padding=1))
    x = torch.randn(48, 1, 6, 6, dtype=torch.float64)
    y = model.double()(x).detach() + 0.3 * x.sin() + 0.1 * torch.randn_like(x)
    loaders = [(x[:24], y[:24])], [(x[24:], y[24:])]
    expected = add_error_bars(model, *loaders)(x[:2], diagonal_output=True)
    monkeypatch.setattr(sketches, "_MANY_POSITIONS", 1)
    found = add_error_bars(model, *loaders)(x[:2], diagonal_output=True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-8)
