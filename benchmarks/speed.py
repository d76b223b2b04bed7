"""Speed and memory, as ratios measured side by side on one thread in float32.

    python benchmarks/speed.py [PART ...]

Times are the best of several runs, in CPU seconds, with ours and the baseline taking turns. Memory
is read from Linux's `/proc`.
"""

import argparse
import ctypes
import gc
import re
import time
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from laplace import Laplace
from laplace.likelihoods import Likelihood
from sizes import TINY, sized
from torch import nn
from torch.func import functional_call, grad, vmap

from laplace_hetero import (
    HeteroEF,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    add_error_bars,
)

NAME = "heteroscedastic_regression"
ROWS, FEATURES, BATCH = sized((16_384, 512, 512), (16, 4, 8))
IMAGES, IMAGE = sized((128, [3, 224, 224]), (80, [3, 8, 8]))


class OnLinearOutputs(Likelihood):
    """The same Gaussian as a plain custom likelihood, for the host's own classes."""

    name = "natural_on_linear_outputs"

    def distribution(self, f):
        f1, f2 = f.chunk(2, -1)
        return torch.distributions.Normal(f1 * (-f2).exp(), (-f2 / 2).exp(), validate_args=False)


class Loader(list):
    """Ready batches, so that no time goes into collating them."""

    @property
    def dataset(self):
        return range(sum(len(y) for _, y in self))


def loader(rows, shape, targets=1, batch=BATCH):
    x, y = torch.randn(rows, *shape), torch.randn(rows, targets)
    return Loader(zip(x.split(batch), y.split(batch)))


def seconds(*works, budget=4.0, turn=0.1):
    """Let the works take turns until the budget is spent, and return the best time of each.

    A short work repeats throughout its turn. Each gets three turns, unless that takes more than
    five times the budget.
    """
    if TINY:
        budget, turn = 1e-4, 1e-4
    times, rounds, spent = [[] for _ in works], 0, 0.0
    while spent < budget or (rounds < 3 and spent * (rounds + 1) / rounds < 5 * budget):
        for work, own in zip(works, times):
            end = time.process_time() + turn
            while (start := time.process_time()) < end or not own:
                work()
                own.append(time.process_time() - start)
        rounds, spent = rounds + 1, sum(map(sum, times))
    return [min(own) for own in times]


def extra_megabytes(work):
    """Return how far the resident memory rises above its present level during the work."""

    def read(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


def compare(label, ours, theirs, target, budget=4.0, at_most=False):
    own, other = seconds(ours, theirs, budget=budget)
    ratio = own / other if at_most else other / own
    met = ratio <= target if at_most else ratio >= target
    goal = f"{'at most' if at_most else 'at least'} {target}x{'' if met else ': MISSED'}"
    times = " | ".join(f"{value * 1e3:,.{1 if value > 1e-3 else 3}f} ms" for value in (own, other))
    print(f"| {label} | {times} | {ratio:,.2f}x | {goal} |")


def over(batches, function):
    def work():
        with torch.no_grad():
            for x, _ in batches:
                function(x)

    return work


def ours_and_host(structure, targets):
    head = NaturalHeteroscedasticHead(FEATURES, targets)
    nn.init.normal_(head.linear.weight, std=0.01)
    linear = nn.Sequential(nn.Identity(), head.linear)
    host = Laplace(linear, OnLinearOutputs(), "last_layer", structure)
    return head, Laplace(head, NAME, "last_layer", structure), host


def head_only():
    data = loader(ROWS, [FEATURES])
    for structure, fit_target, predict_target in ("full", 2, 4), ("diag", 25, 5):
        head, ours, host = ours_and_host(structure, 1)
        compare(f"{structure} fit", partial(ours.fit, data), partial(host.fit, data), fit_target)
        # The host's cheapest variance: that of the Linear's outputs, with no Monte Carlo link.
        moments = over(data, host._glm_predictive_distribution)
        compare(f"{structure} predict", over(data, ours), moments, predict_target)
        label = f"{structure} predict, against the host's `la(x)`"
        compare(label, over(data, ours), over(data, host), predict_target)

    weights = {name: weight.detach() for name, weight in head.named_parameters()}
    loss = NaturalGaussianNLLLoss(reduction="sum")
    per_row = vmap(grad(lambda w, x, y: loss(functional_call(head, w, x), y)), (None, 0, 0))

    def by_vmap():
        return sum(
            sum(g.square().sum(0).sum() for g in per_row(weights, *b).values()) for b in data
        )

    fisher = Laplace(head, NAME, "last_layer", "diag", backend=HeteroEF)
    compare("diag empirical Fisher fit, against vmap(grad)", partial(fisher.fit, data), by_vmap, 4)

    def by_draws(x):
        draws = [(w[:-2].view(2, -1), w[-2:]) for w in ours.sample(30)]
        eta = torch.stack([functional_call(head, dict(zip(weights, w)), x) for w in draws])
        variance = -0.5 / eta[..., 1]
        return torch.var_mean(eta[..., 0] * variance, 0), variance.mean(0)

    exact = partial(ours.predict_distribution, method="exact")
    compare('diag "exact" predict, against 30 draws', over(data, exact), over(data, by_draws), 3)


def eight_targets():
    data = loader(ROWS, [FEATURES], 8)
    _, ours, host = ours_and_host("diag", 8)
    compare("diag fit, 8 targets", partial(ours.fit, data), partial(host.fit, data), 300)


def backbone():
    from torchvision.models import resnet18

    model, data = resnet18().eval(), loader(IMAGES, IMAGE, batch=IMAGES // 8)
    model.fc = NaturalHeteroscedasticHead(512)
    nn.init.normal_(model.fc.linear.weight, std=1e-3)
    la, forward = Laplace(model, NAME), over(data, model)
    for label, work in ("fit", partial(la.fit, data)), ("predict", partial(la, data)):
        compare(f"ResNet-18 {label}, against a forward pass", work, forward, 1.1, 50, at_most=True)


def trained_backbone():
    from torchvision.models import resnet18

    model, data = resnet18(num_classes=1).eval(), loader(IMAGES, IMAGE, batch=IMAGES // 8)
    fit = partial(add_error_bars, model, data[:6], data[6:])
    for label, work in ("`add_error_bars`", fit), ("its prediction", partial(fit(), data)):
        label, target = f"ResNet-18, {label}, against a forward pass", 1.5 if work is fit else 1.1
        compare(label, work, over(data, model), target, 30, at_most=True)


def scaling():
    data = loader(ROWS, [FEATURES])
    for structure in "diag", "kron", "full":
        la = ours_and_host(structure, 1)[1]
        small, large = partial(la.fit, data), partial(la.fit, data * 10)
        compare(f"{structure} fit, ten times the rows", large, small, 11, 8, at_most=True)
        sizes = f"{extra_megabytes(large):.0f} MB | {extra_megabytes(small):.0f} MB"
        print(f"| its extra memory | {sizes} | | flat |")


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers, NaturalHeteroscedasticHead(widths[-1]))


def all_weights():
    model, data = mlp(16, *sized((58, 58), (4,))), loader(BATCH, [16])
    plain, x = nn.Sequential(*model[:-1], model[-1].linear), data[0][0]
    size = sum(weight.numel() for weight in model.parameters())
    for structure in "diag", "kron", "full":
        ours, host = (
            Laplace(model, NAME, "all", structure),
            Laplace(plain, "regression", "all", structure),
        )
        ours.fit(data)
        host.fit(Loader([(x[:64], torch.randn(len(x[:64]), 2))]))
        first, later = (extra_megabytes(partial(ours, x)) for _ in range(2))
        host(x[:2])
        compare(f"{structure} predict, {size:,} weights", partial(ours, x), partial(host, x), 10)
        theirs = extra_megabytes(partial(host, x))
        sizes = f"{later:.0f} MB, first call {first:.0f} MB | {theirs:.0f} MB"
        print(f"| its extra memory | {sizes} | | at most 200 MB |")

    model, data = mlp(FEATURES, *sized((768, 768), (4,))), loader(ROWS, [FEATURES])
    size = sum(weight.numel() for weight in model.parameters())
    optimizer, loss = torch.optim.Adam(model.parameters(), 1e-5), NaturalGaussianNLLLoss()

    def epoch():
        for x, y in data:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()

    def fit(structure):
        la = Laplace(model, NAME, "all", structure)
        la.fit(data)
        la.log_marginal_likelihood()  # Includes the eigendecomposition, which is done on demand.

    for structure in "diag", "kron":
        label = f"{structure} fit, {size:,} weights, against an epoch"
        compare(label, partial(fit, structure), epoch, 5, 15, at_most=True)
    start = time.perf_counter()
    try:
        Laplace(model, NAME, "all", "full")
    except MemoryError as error:
        print(f"\nRefused after {(time.perf_counter() - start) * 1e3:.0f} ms: {error}")


class Encoder(nn.Module):
    """A transformer of MiniLM's size, from tokens to their mean feature."""

    def __init__(self, tokens, width):
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        layer = nn.TransformerEncoderLayer(width, 12, 1536, activation="gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 6)

    def forward(self, tokens):
        return self.layers(self.embedding(tokens)).mean(1)


def one_row():
    def fitted(model, x):
        la = Laplace(model.eval(), NAME)
        la.fit(Loader([(x, torch.randn(len(x), 1))]))
        return la

    @torch.no_grad()
    def against_forward(label, predict, model, x, target):
        row, label = x[:1], f"one row, {label}, against a forward pass"
        compare(label, partial(predict, row), partial(model, row), target, at_most=True)

    model, x = mlp(20, 256, 256, 64), torch.randn(BATCH, 20)
    against_forward("frozen, 20-256-256-64 MLP", fitted(model, x).freeze(), model, x, 2)

    model = mlp(20, 50, 50)
    predict = fitted(model, x).predict_distribution
    against_forward("`predict_distribution`, 20-50-50 MLP", predict, model, x, 8)

    tokens, width = sized((30_522, 384), (10, 12))
    model = nn.Sequential(Encoder(tokens, width), NaturalHeteroscedasticHead(width))
    x = torch.randint(tokens, sized((32, 64), (8, 4)))
    predict = fitted(model, x).predict_distribution
    against_forward("`predict_distribution`, MiniLM-sized transformer", predict, model, x, 1.1)


def many_targets():
    width, targets = sized((128, 500), (4, 3))
    head, data = NaturalHeteroscedasticHead(width, targets), loader(256, [width], targets)
    for structure in "diag", "kron", "full":
        la = Laplace(head, NAME, "last_layer", structure)
        size = extra_megabytes(lambda la=la: (la.fit(data), la(data, diagonal_output=True)))
        label = f"{structure}, {targets} targets: extra memory"
        print(f"| {label} | {size:.0f} MB | | | at most 1,000 MB |")


if __name__ == "__main__":
    parts = {
        "head": head_only,
        "eight_targets": eight_targets,
        "backbone": backbone,
        "trained": trained_backbone,
        "scaling": scaling,
        "all_weights": all_weights,
        "one_row": one_row,
        "targets": many_targets,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The standardized residuals")
    print("| Work | Ours | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    for part in parser.parse_args().parts:
        parts[part]()
