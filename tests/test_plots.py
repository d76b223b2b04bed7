import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import Lambda, problem
from torch import nn

from laplace_hetero import HeteroscedasticPredictive, add_error_bars, compare_structures, plots


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_the_bands(ax):
    mean = torch.tensor([[0.0, 5.0], [0.0, 7.0]])
    result = HeteroscedasticPredictive(mean, torch.full_like(mean, 9), torch.full_like(mean, 16))
    assert plots.prediction([1.0, 0.0], result, level=0.6826895, target=1, ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[0, 7], [1, 5]]
    for band, std in zip(ax.collections, (5, 3), strict=True):
        heights = band.get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx((5 - std, 7 + std), abs=1e-5)
    with pytest.raises(ValueError, match="one feature"):
        plots.prediction(mean, result)
    with pytest.raises(ValueError, match="target"):
        plots.prediction([1.0, 0.0], result, target=2)


def test_the_calibration_curve(ax):
    y = torch.randn(20_000, 1)
    for variance in 0.5, 0.125:
        part = torch.full_like(y, variance)
        assert plots.calibration(HeteroscedasticPredictive(0 * y, part, part), y, ax=ax) is ax
    _, right, narrow = (line.get_xydata() for line in ax.lines)
    assert np.abs(right[:, 0] - right[:, 1]).max() < 0.015
    assert narrow[95] == pytest.approx([0.95, 0.673], abs=0.015)


def test_the_comparison(ax):
    model, x, y = problem()
    pairs = [("all", "full"), ("last_layer", "diag")]
    table = compare_structures(model, [(x, y)], [(x, y)], pairs, max_full_weights=5)
    assert plots.comparison(table, "crps", ax=ax) is ax
    dots = [line.get_xydata().tolist() for line in ax.lines]
    assert dots == [[[table.rows[index]["crps"], index]] for index in (0, 2)]
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == ["MAP alone", "all, full", "last layer, diag"]
    assert "skipped" in [text.get_text() for text in ax.texts]
    with pytest.raises(ValueError, match="score"):
        plots.comparison(table, "nll")


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_image(channels_last, ax):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), Lambda(lambda y: y.movedim(1, -1 if channels_last else 1))
    )
    x = torch.randn(30, 1, 3, 4)
    y = model(x).detach() + torch.randn_like(model(x))
    result = add_error_bars(model, None, [(x, y)]).predict_distribution(x)
    parts = result.aleatoric_variance.sqrt(), result.epistemic_variance.sqrt()
    expected = result.mean, (y - result.mean).abs(), *parts
    for panel, values in zip(plots.image(result, y, row=2, target=1), expected, strict=True):
        own = values[2, ..., 1] if channels_last else values[2, 1]
        assert panel.images[0].get_array().data == pytest.approx(own.numpy())
    with pytest.raises(ValueError, match="no images"):
        plots.image(HeteroscedasticPredictive(*[torch.ones(3, 1)] * 3))
