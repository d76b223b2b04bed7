"""Multilayer perceptrons predict without autograd, and nothing else is taken for one."""

import pickle

import onnxruntime
import pytest
import torch
from helpers import Lambda, close
from reference import Reference
from torch import nn

from laplace_hetero import add_error_bars
from laplace_hetero._serving.chain import ChainModule


class Written(nn.Module):
    """A perceptron as people write it, with its own units and functional calls."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 1, bias=False)
        self.register_buffer("center", torch.randn(4))
        self.std = torch.rand(1, 4).double() + 1

    def forward(self, x):
        x = (x.view(-1, 4) - self.center) / self.std
        x = nn.functional.dropout(self.first(x).relu_(), 0.5, self.training)
        return 3 + 2 * self.last(x)[:, 0]


def stack(*between, outputs=1):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 6), *between, nn.Linear(6, outputs))


def normalization():
    layer = nn.BatchNorm1d(6)
    for tensor in layer.weight.data, layer.running_mean, layer.running_var:
        tensor.uniform_(0.5, 2)
    return layer


CHAINS = {
    "relu": lambda: stack(nn.ReLU(inplace=True), nn.Linear(6, 6), nn.ReLU()),
    "smooth": lambda: stack(nn.GELU(), nn.SiLU(), nn.Tanh(), nn.GELU("tanh"), nn.Sigmoid()),
    "with settings": lambda: stack(nn.LeakyReLU(0.3), nn.ELU(0.7), nn.Softplus(3, 1)),
    "normalized": lambda: stack(normalization(), nn.ReLU(), nn.Dropout()),
    "positive": lambda: nn.Sequential(stack(nn.Tanh()), Lambda(torch.exp)),
    "targets": lambda: stack(nn.Tanh(), outputs=3),
    "written": Written,
}


def fit(model, **options):
    model, x = model.double().eval(), torch.randn(150, 2, 2).double()
    mean = model(x).detach()
    mean = mean.chunk(2, -1)[0] if "spread" in options else mean
    y = mean + 0.1 * torch.randn_like(mean)
    return add_error_bars(model, [(x[:90], y[:90])], [(x[90:], y[90:])], **options), x


def by_autograd(bars, x):
    networks = bars.networks
    parts = bars.fitted_model.over([x], "marginals", False, networks.noise.read)
    return tuple(map(networks.network.layout.outward, networks.noise.split(*parts)[:3]))


def check_routes(bars, model, x):
    frozen = pickle.loads(pickle.dumps(bars.freeze()))
    assert isinstance(frozen.members[0], ChainModule)
    for rows in x[:1], x[:5], 3 * x:
        for found in frozen(rows), bars(rows, diagonal_output=True):
            close(found, by_autograd(bars, rows))
            assert found[0].equal(model(rows).view(len(rows), -1)[:, : found[0].shape[-1]])


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_what_autograd_does(name):
    model = CHAINS[name]()
    bars, x = fit(model, hessian_structure="kron")
    check_routes(bars, model, x)


@pytest.mark.parametrize(
    "options",
    [
        {"hessian_structure": "full"},
        {"hessian_structure": "diag"},
        {"subset_of_weights": "last_layer", "hessian_structure": "kron"},
        {"subset_of_weights": "last_layer"},
        {"subnetwork_indices": torch.tensor([31, 2, 7, 25, 55])},
        {"spread": "log_variance"},
    ],
    ids=str,
)
def test_a_chain_serves_every_posterior(options):
    model = stack(nn.Tanh(), outputs=4)
    bars, x = fit(model, **options)
    check_routes(bars, model, x)


def test_the_variance_is_the_references():
    model = stack(nn.SiLU())
    bars, x = fit(model, hessian_structure="kron")
    posterior = bars.fitted_model.posterior
    root = posterior.whiten(torch.eye(bars.fitted_model.network.size).double())
    natural = nn.Sequential(model, Lambda(lambda m: torch.cat([m, 0 * m - 0.5], 1)))
    expected = Reference(natural).linearized(x, root @ root.T)[2].diag()
    for rows in 3, len(x):
        close(bars.fitted_model.freeze()(x[:rows])[2].flatten(), expected[:rows])


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.wiring = wiring

    def forward(self, x):
        return self.last(self.wiring(self, x.flatten(1)))


# Some of these act like a chain on small inputs, or on few rows.
OTHERS = {
    "skip": lambda m, x: m.b(m.a(x).tanh()) + x,
    "skip in place": lambda m, x: m.b(m.a(x).tanh()).add_(x),
    "used twice": lambda m, x: m.b(m.a(m.a(x).tanh())),
    "clamped": lambda m, x: m.b(m.a(x.clamp(-4, 4))),
    "clamped in place": lambda m, x: m.b(m.a(x).clamp_(-4, 4)),
    "branching": lambda m, x: m.b(m.a(x.tanh() if x.abs().max() > 8 else x)),
    "permuted": lambda m, x: m.b(m.a(x)[:, [1, 0, 3, 2]]),
    "subtracted from": lambda m, x: m.b(1 - m.a(x)),
    "counts its rows": lambda m, x: m.b(m.a(x) * (1 if len(x) < 100 else 2)),
    "reads its shape": lambda m, x: m.b(m.a(x) * (1 if x.shape[0] < 100 else 2)),
    "scaled sum": lambda m, x: m.b(torch.add(m.a(x), 1, alpha=2)),
    "default in place": lambda m, x: m.b(nn.functional.elu_(m.a(x))),
    "reads its weight": lambda m, x: m.b(m.a(x) * m.a.weight[0]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_model_is_not_taken_for_a_chain(name):
    model = Wired(OTHERS[name])
    bars, x = fit(model, subset_of_weights="all")
    assert bars.fitted_model.chain_route is None
    close(bars.freeze()(x[:9]), bars(x[:9], diagonal_output=True))
    close(bars.predict_distribution(10 * x).mean, model(10 * x))


def test_a_constant_may_widen_the_rows():
    thresholds = Lambda(lambda score: (score - torch.arange(3)).sigmoid())
    model = nn.Sequential(stack(nn.Tanh()), thresholds, nn.Linear(3, 1))
    bars, x = fit(model)
    close(bars.predict_distribution(x).mean, model(x))


def test_bad_rows_are_still_refused():
    bars, x = fit(stack(nn.Tanh()))
    x[3, 0, 0] = torch.inf  # The activation hides it.
    with pytest.raises(ValueError, match="inputs of batch 0 hold NaN or inf"):
        bars.predict_distribution(x)
    with pytest.raises(ValueError, match="frozen for rows of shape"):
        bars.freeze()(x.flatten(1))


def test_a_recorded_graph_refuses_no_rows():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    x, y = torch.randn(120, 3), torch.randn(120, 1)
    frozen = add_error_bars(model, [(x[:60], y[:60])], [(x[60:], y[60:])]).freeze()
    with pytest.raises(ValueError, match="no rows"):
        frozen(x[:0])


def test_gradients_in_the_input_are_autograds():
    bars, x = fit(CHAINS["smooth"](), hessian_structure="kron", enable_backprop=True)
    frozen = bars.freeze([0.1, 0.8])
    for function in bars.freeze(), frozen, lambda x: bars.predict_distribution(x).interval(0.8):
        assert torch.autograd.gradcheck(function, x[:2].clone().requires_grad_())


def test_writing_to_the_mean_leaves_the_distribution_as_it_was():
    bars, x = fit(stack(nn.Tanh()))
    prediction = bars.predict_distribution(x)
    prediction.mean.add_(100)
    close(prediction.interval(0.9), bars.predict_distribution(x).interval(0.9))


@pytest.mark.parametrize("name", ["relu", "smooth", "targets"])
def test_a_chain_runs_in_onnx_runtime(name):
    bars, x = fit(CHAINS[name](), hessian_structure="kron")
    frozen, x = bars.to(torch.float32).freeze(), x.float()
    program = torch.export.export(frozen, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    exported = torch.onnx.export(program, input_names=["x"], dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    for rows in x[:1], x:
        served = tuple(map(torch.tensor, session.run(None, {"x": rows.numpy()})))
        close(served, frozen(rows), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"size": (7, 9)},
        {"scale_factor": (2, 1.7), "mode": "bilinear"},
        {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
        {"scale_factor": 2, "mode": "bilinear", "align_corners": True},
    ],
    ids=str,
)
def test_a_frozen_upsampling_is_the_models_own_operation(options):
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Upsample(**options), nn.Conv2d(3, 1, 1))
    x = torch.randn(30, 1, 7, 7)
    mean = model(x).detach()
    (traced,) = add_error_bars(model, None, [(x, mean + torch.randn_like(mean))]).freeze().members
    assert "upsample" in traced.recorded.code
    for rows in x, torch.randn(2, 1, 10, 13):
        close(traced(rows)[0].movedim(-1, 1), model(rows), 1e-4)
