"""Small seeded problems and the comparisons that the tests share."""

import copy

import pytest
import torch
from laplace import Laplace
from reference import Reference
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead

NAME = "heteroscedastic_regression"
HEAD = ["2.linear.weight", "2.linear.bias"]
LAST_LAYER = [("last_layer", structure) for structure in ("diag", "kron", "full")]
EVERY = [
    *LAST_LAYER,
    *(("all", structure) for structure in ("diag", "kron", "full", "lowrank")),
    *(("subnetwork", structure) for structure in ("diag", "full")),
]
SUBNETWORK = torch.tensor([21, 2, 7, 13, 16, 25, 0])
every = pytest.mark.parametrize(("subset", "structure"), EVERY)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def problem(targets=1, link="exp", floor=0.0, rows=13, dtype=torch.float64, seed=0):
    """Return a 3-4-2K network and data drawn from it."""
    torch.manual_seed(seed)
    head = NaturalHeteroscedasticHead(4, targets, link, min_precision=floor)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), head).to(dtype)
    x = torch.randn(rows, 3, dtype=dtype)
    return model, x, draw_targets(model, x)


def draw_targets(model, x):
    with torch.no_grad():
        eta1, eta2 = model(x).chunk(2, -1)
    variance = -0.5 / eta2
    return eta1 * variance + variance.sqrt() * torch.randn_like(eta1)


def with_data(model, *shape, draw=torch.randn):
    """Return the model in float64, inputs of the shape, and targets drawn from the model."""
    model, x = model.double(), draw(shape, dtype=torch.float64)
    return model, x, draw_targets(copy.deepcopy(model).eval(), x)


def batches(x, y, size=6):
    """Uneven batches; of 13 rows, the last has one."""
    return list(zip(x.split(size), y.split(size)))


def build(model, subset="last_layer", structure="full", **options):
    if subset == "subnetwork":
        options.setdefault("subnetwork_indices", SUBNETWORK)
    if structure == "lowrank":
        options.setdefault("backend_kwargs", {"low_rank": 10})
    if structure == "gp":
        options.setdefault("n_subset", 100)
    return Laplace(model, NAME, subset, structure, **options)


def fitted(model, x, y, subset="last_layer", structure="full", **options):
    la = build(model, subset, structure, **options)
    la.fit(batches(x, y))
    return la


def dense(la):
    """Return the curvature as a matrix, from the host's attribute `H`."""
    if isinstance(la.H, tuple):
        return la.H[0] * la.H[1] @ la.H[0].T
    if isinstance(la.H, torch.Tensor):
        return la.H.diag() if la.H.ndim == 1 else la.H
    return la.H_facs.to_matrix()


def close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * 1e-2)


def covariance_of(curvature, prior=1.0):
    return torch.linalg.inv(curvature + (prior * torch.ones_like(curvature[0])).diag())


def check_against_reference(model, x, y, names, subset="last_layer", kind="ggn", **options):
    """Assert that a full posterior has the reference's curvature and predictions."""
    la = build(model, subset, "full", **options)
    la.fit([(x, y)])
    reference = Reference(model, names)
    curvature = reference.curvature(x, y, kind)
    close(la.H, curvature)
    mean, noise, joint = reference.linearized(x, covariance_of(curvature))
    prediction = la.predict_distribution(x)
    close(prediction.mean.flatten(), mean.flatten())
    close(prediction.aleatoric_variance.flatten(), noise.flatten())
    close(prediction.epistemic_variance.flatten(), joint.diag())
    return la


def observe(la, x):
    return la(x), la.log_marginal_likelihood(), la.n_data


def trained(model, x, y, steps=300):
    optimizer = torch.optim.Adam(model.parameters(), 2e-2, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    return model


def mlp(inputs=1, outputs=1, width=16):
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def coverage(predictor, x, y, level=0.9):
    lower, upper = predictor.predict_distribution(x).interval(level)
    return ((lower <= y.view_as(lower)) & (y.view_as(lower) <= upper)).float().mean()
