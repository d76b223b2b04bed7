"""What `add_error_bars` costs behind a ResNet-18 and a U-Net, in forward passes.

    python benchmarks/deep_costs.py

The networks have random weights, and their labels are their own outputs plus noise.
"""

import time
from functools import partial

import torch
from sizes import sized
from speed import extra_megabytes, over, seconds
from tables import print_table
from torch import nn
from torchvision.models import resnet18

from laplace_hetero import add_error_bars


class UNet(nn.Module):
    """Three resolutions, with two convolutions in each block."""

    def __init__(self, width):
        super().__init__()
        sizes = (1, 1), (1, 2), (2, 4), (6, 2), (3, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(a * width if i else 1, b * width, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(b * width, b * width, 3, padding=1),
                nn.ReLU(),
            )
            for i, (a, b) in enumerate(sizes)
        )
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = [self.blocks[0](x)]
        for block in self.blocks[1:3]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.blocks[3:]:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


@torch.no_grad()
def labelled(model, shape, batches, size):
    inputs = (torch.rand(size, *shape) for _ in range(batches))
    return [(x, (mean := model(x)) + 0.1 * torch.randn_like(mean)) for x in inputs]


def renewed(batches, times):
    """Yield the batches again and again, with other labels and without holding them."""
    for _ in range(times):
        yield from (
            (x + 1e-3 * torch.randn_like(x), y + 1e-3 * torch.randn_like(y)) for x, y in batches
        )


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def ratio(work, baseline):
    own, other = seconds(work, baseline, budget=sized(4.0, 0.01), turn=sized(0.1, 0.001))
    return f"{own / other:.2f}"


def costs(name, model, shape, batches):
    """Fit on few and on ten times as many training rows; the difference is the cost of a row."""
    data = labelled(model.eval(), shape, batches + 3, 8)
    train, valid, found = data[:batches], data[batches:], []
    forward = seconds(over(valid, model), budget=sized(2.0, 0.01))[0] / 24

    def fit(times):
        found.append(timed(partial(add_error_bars, model, renewed(train, times), valid)))

    memory = [extra_megabytes(partial(fit, times)) for times in (1, sized(10, 2))]
    (bars, few), (_, many) = found
    per_row = (many - few) / forward / (8 * batches * sized(9, 1))
    yield f"{name}: fit, for each further row", f"{per_row:.2f}"
    yield f"{name}: fit, fixed part, in rows", f"{few / forward - per_row * 8 * len(data):,.0f}"
    yield (
        f"{name}: extra MB on {8 * batches} and {80 * batches} rows",
        "{:,.0f}, {:,.0f}".format(*memory),
    )
    works = {
        "predict": bars.predict_distribution,
        "frozen": bars.freeze(),
        "p-value": bars.ood_p_value,
    }
    for label, work in works.items():
        yield f"{name}: {label}", ratio(over(valid[:2], work), over(valid[:2], model))
    if len(shape) == 3 and valid[0][1].ndim == 4:
        prediction = bars.predict_distribution(torch.rand(1, 1, *[sized(256, 8)] * 2))
        for joint in True, False:
            duration = timed(partial(prediction.sample, (100,), joint=joint))[1]
            yield f"100 draws of 256 x 256 with {joint=}, in seconds", f"{duration:.2f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shape = sized((1, 128, 128), (1, 4, 4))
    rows = list(costs("U-Net, 128 x 128", UNet(sized(32, 1)), shape, sized(4, 1)))
    if sized(True, False):
        rows += costs("ResNet-18", resnet18(num_classes=1), (3, 224, 224), 16)
    print_table(["Cost", "Forward passes"], rows)
