"""What a prediction costs behind a small network, beside an ensemble and a variance head.

    python benchmarks/latency.py

The network is a 20-50-50 MLP, trained on simulated rows. Each cost is a multiple of that network's
forward pass on the same rows and in the same runtime, on one thread.
"""

import time
from functools import partial
from itertools import zip_longest

import onnxruntime
import torch
from sizes import sized
from tables import print_table
from torch import nn

from laplace_hetero import add_error_bars

FEATURES, WIDTH, ROWS, STEPS = sized((20, 50, 2000, 600), (2, 4, 100, 2))
SIZES = 1, sized(1024, 3)
LEVELS = [0.05, 0.95]


def simulated(rows):
    x = torch.randn(rows, FEATURES)
    noise = 0.3 * (x[:, 1:2] / 2).exp() * torch.randn(rows, 1)
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, -1:] / 2 + noise


def trained(x, y, outputs, loss):
    layers = nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(WIDTH, outputs))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    for rows in torch.randint(len(x), (STEPS, 64)):
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def gaussian_loss(output, y):
    mean, log_variance = output.chunk(2, -1)
    return nn.functional.gaussian_nll_loss(mean, y, log_variance.exp())


class Ensemble(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        means = torch.stack([member(x) for member in self.members])
        return means.mean(0), means.var(0)


class VarianceHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        mean, log_variance = self.model(x).chunk(2, -1)
        return mean, log_variance.exp()


class GaussianInterval(nn.Module):
    def __init__(self, moments):
        super().__init__()
        self.moments = moments

    def forward(self, x):
        mean, variance = self.moments(x)
        half_width = 1.645 * variance.sqrt()
        return mean - half_width, mean + half_width


def in_onnx_runtime(module, x):
    """Return a function from an array to the outputs of the exported module."""
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(module.eval(), (x,), dynamic_shapes=shapes)
    exported = torch.onnx.export(program, input_names=["x"], dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    return lambda rows: session.run(None, {"x": rows})


def seconds_per_call(work, x, calls):
    work(x)  # The work before has filled the caches with its own code and data.
    start = time.perf_counter()
    for _ in range(calls):
        work(x)
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def in_forward_passes(forward, works, x):
    """Return the time of `forward`, and each work's over that: medians over turns of 10 ms."""
    works = [forward, *works]
    calls = [1 + int(sized(1e-2, 0) / seconds_per_call(work, x, 3)) for work in works]
    turns = [
        [seconds_per_call(work, x, count) for work, count in zip(works, calls)]
        for _ in range(sized(100, 1))
    ]
    times = torch.tensor(turns)
    ratios = (times[:, 1:] / times[:, :1]).median(0).values
    return [f"{1e6 * times[:, 0].median():.1f} µs", *(f"{ratio:.1f}" for ratio in ratios)]


def main():
    train, valid = simulated(ROWS), simulated(ROWS // 4)
    members = [trained(*train, 1, nn.MSELoss()) for _ in range(5)]
    bars = add_error_bars(members[0], [train], [valid])
    ensemble, head = Ensemble(members), VarianceHead(trained(*train, 2, gaussian_loss))
    modules = {
        "Ensemble of five: moments": ensemble,
        "Ensemble of five: interval": GaussianInterval(ensemble),
        "Variance head: moments": head,
        "Variance head: interval": GaussianInterval(head),
        "Frozen: moments": bars.freeze(),
        "Frozen: interval": bars.freeze(LEVELS),
    }
    live = {
        "Live: moments": partial(bars, diagonal_output=True),
        "Live: `predict_distribution`": bars.predict_distribution,
        "Live: interval": lambda x: bars.predict_distribution(x).interval(0.9),
    }
    inputs = [simulated(size)[0] for size in SIZES]
    works = [*modules.values(), *live.values()]
    columns = [in_forward_passes(members[0], works, x) for x in inputs]
    exported = [members[0], *modules.values()][: sized(None, 2)]
    forward, *sessions = (in_onnx_runtime(module, inputs[1]) for module in exported)
    columns += [in_forward_passes(forward, sessions, x.numpy()) for x in inputs]
    names = ["One forward pass", *modules, *live]
    header = [f"{runtime}, {size:,}" for runtime in ("PyTorch", "ONNX Runtime") for size in SIZES]
    rows = zip_longest(names, *columns, fillvalue="")
    print_table(["Runtime and rows", *header], list(rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    main()
