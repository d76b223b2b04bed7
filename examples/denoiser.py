"""Per-pixel error bars for a denoiser, on photographs that come with scikit-image.

The noise is that of counting photons, so the errors are larger in bright and in detailed places.
"""

import sys

import matplotlib.pyplot as plt
import torch
from skimage import data
from torch import nn

from laplace_hetero import add_error_bars, plots

torch.manual_seed(0)
PHOTONS, STEPS = 40, 40 if "--short" in sys.argv else 600


def with_noise(clean):
    return torch.poisson(PHOTONS * clean) / PHOTONS - 0.5, clean - 0.5


def photograph(name):
    return nn.functional.avg_pool2d(torch.tensor(getattr(data, name)())[None, None] / 255, 2)


tiles = [
    photograph(n)[0, 0].unfold(0, 16, 16).unfold(1, 16, 16) for n in ("brick", "coins", "moon")
]
tiles = torch.cat([part.reshape(-1, 1, 16, 16) for part in tiles])
x, y = with_noise(tiles[torch.randperm(len(tiles))])
train, valid = (x[:450], y[:450]), (x[450:], y[450:])

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(),
    nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(),
    nn.Conv2d(16, 1, 1),
)  # fmt: skip
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for rows in torch.randint(450, (STEPS, 32)):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
    optimizer.step()

bars = add_error_bars(model, [train], [valid])

# A whole photograph that the network has not seen, 256 times as large as the tiles. It is
# unlike the three that calibrated the intervals, so they cover less than they would on those.
noisy, clean = with_noise(photograph("camera"))
prediction = bars.predict_distribution(noisy)
lower, upper = prediction.interval(0.9)
print(f"90% intervals cover {((lower < clean) & (clean < upper)).float().mean():.0%} of the pixels")

plots.image(prediction, clean)
plt.savefig("denoiser.png", dpi=80)
print("Saved denoiser.png")
