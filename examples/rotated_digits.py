"""Error bars for a convolutional network that predicts by how much a digit was rotated.

The labels are noisier for some digits than for others. The network is trained by squared error
and is never told the digit, so `add_error_bars` has to find the noise from the images. Those are
scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from laplace_hetero import add_error_bars, check_calibration

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
args = parser.parse_args()
EPOCHS, COPIES = (1, 1) if args.short else (12, 6)
SIDE, LARGEST_ANGLE = 12, 45.0
NOISE = torch.linspace(3, 21, 10)  # The labels' standard deviation in degrees, by digit.

source = load_digits()
IMAGES, DIGITS = torch.tensor(source.images).float().unsqueeze(1) / 16, torch.tensor(source.target)


def rotated(rows):
    """Return copies of these images at random angles, the noisy angles, and the digits."""
    rows = rows.repeat(COPIES)
    angle = LARGEST_ANGLE * (2 * torch.rand(len(rows)) - 1)
    cos, sin, zero = angle.deg2rad().cos(), angle.deg2rad().sin(), torch.zeros_like(angle)
    turn = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(turn, [len(rows), 1, SIDE, SIDE], align_corners=False)
    images = nn.functional.grid_sample(IMAGES[rows], grid, align_corners=False)
    labels = angle + NOISE[DIGITS[rows]] * torch.randn_like(angle)
    return images, labels.unsqueeze(1), DIGITS[rows]


def loader(images, labels, shuffle=False):
    return DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=shuffle)


# The images are split before they are copied, so that no held-out one was trained on.
torch.manual_seed(0)
train, valid, test = map(rotated, torch.randperm(len(IMAGES)).tensor_split([1100, 1450]))
train_loader, val_loader = loader(*train[:2], shuffle=True), loader(*valid[:2])

model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 1)),
)
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * len(train_loader))
for _ in range(EPOCHS):
    for images, labels in train_loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(images), labels).backward()
        optimizer.step()
        schedule.step()

bars = add_error_bars(model, train_loader, val_loader)
print(bars, check_calibration(bars, loader(*test[:2])), sep="\n\n")

images, labels, digits = test
prediction = bars.predict_distribution(images)
lower, upper = prediction.interval(0.9)
covered = ((lower <= labels) & (labels <= upper)).float()
variances = prediction.aleatoric_variance, prediction.epistemic_variance
print("\nStandard deviations in degrees, on held-out images")
print("digit   true noise   predicted noise   epistemic   actual error   90% coverage")
for digit, noise in enumerate(NOISE):
    aleatoric, epistemic, error = (
        values[digits == digit].mean().sqrt()
        for values in (*variances, (labels - prediction.mean).square())
    )
    print(
        f"{digit:5} {noise:12.1f} {aleatoric:17.1f} {epistemic:11.1f} {error:14.1f} "
        f"{covered[digits == digit].mean():14.0%}"
    )
