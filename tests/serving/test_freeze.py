"""`la.freeze()`: equal to `la`, a module like any other, exportable, or refused."""

import copy
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import LAST_LAYER, Lambda, build, close, draw_targets, fitted, problem
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, ToNatural

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Pytest's log capture would turn on torch's slow logging of every trace."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


class Custom(nn.Module):
    """The named layers, under the forward pass `function(self, x)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


class TwoHeads(nn.Module):
    def __init__(self, targets):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 4), nn.ELU(inplace=True), nn.Dropout(0.5))
        self.mean, self.raw = nn.Linear(4, targets), nn.Linear(4, targets, bias=False)
        self.convert = ToNatural("variance")

    def forward(self, x):
        self.features = self.trunk(x)
        variance = nn.functional.softplus(self.raw(self.features)) + torch.tensor(1e-3)
        return self.convert((self.mean(self.features), variance))


class Words(nn.Module):
    def __init__(self, factor=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 2), NaturalHeteroscedasticHead(5)
        self.factor = factor

    def forward(self, batch):
        eta = self.head(torch.cat([self.embed(batch["words"]).mean(1), batch["numbers"]], 1))
        return eta if self.factor is None else self.factor * eta


def linear_head(spread="log_variance", targets=2):
    last = nn.Linear(4, 2 * targets)
    nn.init.constant_(last.bias, 3.0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), last, ToNatural(spread))


def fit(model, *shape, subset="last_layer", structure="kron", dtype=torch.float64, **options):
    """Return a fit of the model on inputs of the shape, and those inputs."""
    model, x = model.to(dtype), torch.randn(shape or (9, 3), dtype=dtype)
    y = draw_targets(copy.deepcopy(model).eval(), x)
    return fitted(model, x, y, subset, structure, **options), x


def check(la, *inputs, tolerance=1e-8):
    frozen = la.freeze()
    for x in inputs:
        close(frozen(x), la(x, diagonal_output=True), tolerance)
    return frozen


@pytest.mark.parametrize(
    ("subset", "structure"),
    [*LAST_LAYER, ("all", "kron"), ("all", "lowrank"), ("subnetwork", "diag")],
)
def test_every_posterior(subset, structure):
    model, x, y = problem(2, "softplus", 0.1)
    la = fitted(model, x, y, subset, structure, prior_precision=0.3, temperature=2.0)
    check(la, x, x[:1])


@pytest.mark.parametrize("structure", ["diag", "kron", "full", "lowrank"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_head_on_a_frozen_backbone(structure, bias):
    head = NaturalHeteroscedasticHead(4, 1 if bias else 3, bias=bias)
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Tanh(), head)
    la, x = fit(model, subset="all", structure=structure)
    check(la, x, x.view(3, 3, 3))


def test_damping():
    check(*fit(problem(2)[0], damping=True))


@pytest.mark.parametrize("spread", ["variance", "log_variance", "std"])
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_a_linear_with_to_natural(spread, structure):
    check(*fit(linear_head(spread), structure=structure))


@pytest.mark.parametrize(("structure", "targets"), [("diag", 5), ("kron", 5), ("full", 5)])
def test_two_heads(structure, targets):
    check(*fit(TwoHeads(targets), structure=structure))


def test_a_transform_after_the_head():
    change = Lambda(lambda eta: eta.add_(eta[:, [1, 0, 3, 2]]))
    check(*fit(nn.Sequential(*problem(2)[0], change), structure="full"))


def test_a_hook_that_changes_the_head():
    model = problem()[0]
    model[2].register_forward_hook(lambda _, args, eta: 2 * eta)
    check(*fit(model))


def test_sequences_of_any_length():
    la, x = fit(TwoHeads(1), 5, 3, 3, subset="all")
    frozen = check(la, x, x[:1, :1], torch.randn(2, 7, 3).double())
    with pytest.raises(ValueError, match=r"shape \(any, any, 3\)"):
        frozen(x[0])


def test_pooling_after_the_head():
    model = nn.Sequential(*problem(2)[0], Lambda(lambda eta: eta.mean(1)))
    check(*fit(model, 5, 3, 3), torch.randn(2, 7, 3).double())


def test_a_branch_on_the_length_is_not_crossed():
    scale = Lambda(lambda eta: 2 * eta if eta.shape[1] < 6 else 3 * eta)
    frozen = check(*fit(nn.Sequential(*problem()[0], scale), 5, 3, 3))
    with pytest.raises(ValueError, match="was frozen for"):
        frozen(torch.randn(2, 6, 3).double())


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolutional_head(kernel):
    layers = nn.Tanh(), nn.Conv2d(3, 2, kernel)
    model = nn.Sequential(*layers, Lambda(lambda f: f.movedim(1, -1)), ToNatural("log_variance"))
    la, x = fit(model, 3, 3, 4, 4, dtype=torch.float32)
    check(la, x, torch.randn(20, 3, 5, 6), tolerance=1e-3)


def test_a_layer_used_twice_and_one_never():
    model = Custom(
        lambda m, x: m.head(m.layer(m.layer(x).tanh()).tanh()),
        layer=nn.Linear(3, 3),
        unused=nn.Linear(2, 2),
        head=NaturalHeteroscedasticHead(3, 2),
    )
    check(*fit(model, subset="all"))


def recurrent():
    return Custom(
        lambda m, x: m.head(m.drop(m.norm(m.lstm(x)[0][:, -1]))),
        lstm=nn.LSTM(3, 3, batch_first=True),
        norm=nn.BatchNorm1d(3),
        drop=nn.Dropout(0.5),
        head=NaturalHeteroscedasticHead(3),
    )


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 3, batch_first=True)
    return nn.Sequential(block, NaturalHeteroscedasticHead(4))


@pytest.mark.parametrize(("make", "width"), [(recurrent, 3), (attention, 4)])
def test_backbones_in_either_mode(make, width):
    la, x = fit(make(), 5, 2, width)
    frozen = check(la, x)
    for mode in True, False:
        close(nn.Sequential(frozen).train(mode)(x), la(x, diagonal_output=True))


def words(factor):
    batch = {"words": torch.randint(5, (7, 4)), "numbers": torch.randn(7, 3)}
    la = build(Words(factor))
    la.fit([batch | {"labels": torch.randn(7, 1)}])
    return la, batch


@pytest.mark.parametrize("factor", [None, 2.0])
def test_mappings(factor):
    la, batch = words(factor)
    frozen = check(la, batch, batch | {"labels": torch.zeros(7, 1)}, tolerance=1e-4)
    if factor is not None:  # A trace cannot know what the model would do with another entry.
        with pytest.raises(ValueError, match="without the entry 'mask'"):
            frozen(batch | {"mask": torch.ones(7, 4)})


@pytest.mark.parametrize(("subset", "structure"), [*LAST_LAYER, ("all", "full")])
def test_float32_on_a_low_noise_fit(subset, structure):
    model, x, _ = problem(rows=400, dtype=torch.float32)
    model[2].linear.bias.data += torch.tensor([3e5, 9.0])
    y = draw_targets(model, x)
    exact = fitted(copy.deepcopy(model).double(), x.double(), y.double(), subset, structure)
    la, truth = fitted(model, x, y, subset, structure), exact(x.double(), diagonal_output=True)[2]
    own, frozen = la(x, diagonal_output=True)[2], la.freeze()(x)[2]
    assert frozen.dtype == torch.float32
    assert (frozen / truth - 1).abs().max() < 3 * (own / truth - 1).abs().max() + 1e-5


@pytest.mark.parametrize("natural", [True, False])
def test_a_full_posterior_too_wide_for_the_compact_form(natural):
    plain = nn.Sequential(nn.Linear(64, 512), ToNatural("log_variance"))
    model = NaturalHeteroscedasticHead(64, 256) if natural else plain
    check(*fit(model, 5, 64, structure="full"))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_loaded_fit(subset):
    model = linear_head(targets=1)
    la, x = fit(model, subset=subset)
    loaded = build(model, subset, "kron")
    loaded.load_state_dict(la.state_dict())
    check(loaded, x)


KINDS = {
    "head": lambda: (problem(2)[0], "last_layer", "kron"),
    "linear": lambda: (linear_head(), "last_layer", "full"),
    "traced": lambda: (TwoHeads(1), "last_layer", "kron"),
}


@pytest.fixture(params=KINDS, scope="module")
def kind(request):
    torch.manual_seed(0)
    model, subset, structure = KINDS[request.param]()
    la, x = fit(model, subset=subset, structure=structure)
    with torch.inference_mode():
        return la, x, la.freeze()


def test_it_is_a_module_of_its_own(kind):
    la, x = copy.deepcopy(kind[:2])
    frozen = la.freeze()
    expected = la(x, diagonal_output=True)
    twins = [copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), frozen]
    for tensor in frozen.state_dict().values():
        tensor.zero_()
    close(la(x, diagonal_output=True), expected, 0)
    frozen.load_state_dict(kind[2].state_dict())
    for weight in la.model.parameters():
        weight.data *= 2
    la.prior_precision = 5.0
    for module in twins:
        close(module(x), expected)
        assert not any(part.requires_grad for part in module(x))
        close(module.float()(x.float()), [part.float() for part in expected], 1e-3)
    assert frozen.to("meta")(x.to("meta"))[2].shape == expected[2].shape


def test_gradient_modes_and_threads(kind):
    la, x, frozen = kind
    assert torch.autograd.gradcheck(frozen, x[:2].clone().requires_grad_())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            close(frozen(x), la(x, diagonal_output=True))
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(frozen, x.repeat(8, 1).split(1)))
    close([torch.cat(parts) for parts in zip(*rows)], frozen(x.repeat(8, 1)))


def test_it_compiles_whole(kind):
    la, x, frozen = kind
    torch.compiler.reset()
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    close(compiled(x), la(x, diagonal_output=True))


SERVER = """
import sys
sys.modules.update(laplace_hetero=None, laplace=None)
import onnxruntime, torch
for name, (x, expected) in torch.load("cases.pt").items():
    tolerances = {"rtol": 1e-4, "atol": 1e-6}
    torch.testing.assert_close(torch.export.load(f"{name}.pt2").module()(x), expected, **tolerances)
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    values = x.values() if isinstance(x, dict) else [x]
    feed = {entry.name: value.numpy() for entry, value in zip(session.get_inputs(), values)}
    results = [torch.from_numpy(part) for part in session.run(None, feed)]
    torch.testing.assert_close(results, expected, **tolerances)
"""


def test_exported_files_run_without_the_package(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    fits, cases, rows = {"mapping": words(None)}, {}, {0: torch.export.Dim("rows")}
    for name in "head", "traced":
        model, subset, structure = KINDS[name]()
        fits[name] = fit(model, subset=subset, structure=structure, dtype=torch.float32)
    for name, (la, x) in fits.items():
        mapping = isinstance(x, dict)
        shapes = (dict.fromkeys(x, rows) if mapping else rows,)
        program = torch.export.export(la.freeze(), (x,), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.onnx.export(program, f=tmp_path / f"{name}.onnx", dynamo=True, verbose=False)
        query = {key: value[:1] for key, value in x.items()} if mapping else torch.randn(20, 3)
        cases[name] = query, la(query, diagonal_output=True)
    torch.save(cases, tmp_path / "cases.pt")
    command = [sys.executable, "-c", SERVER]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def tied():
    model = nn.Sequential(
        nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), NaturalHeteroscedasticHead(3)
    )
    model[2].weight = model[0].weight
    return model


def read_directly():
    def forward(m, x):
        return m.head(x + m.head.linear.weight[0])

    return Custom(forward, head=NaturalHeteroscedasticHead(3))


def around(step):
    return problem()[0].insert(1, step if isinstance(step, nn.Module) else Lambda(step))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (tied, "used outside a call of its layer"),
        (read_directly, "used outside a call of its layer"),
        (lambda: around(nn.LayerNorm(4)), "'1.weight' of a LayerNorm"),
        (lambda: around(lambda h: h.cumsum(1)), "each output position alone"),
        (lambda: around(lambda h: h.flip(1)), "each output position alone"),
        (lambda: around(lambda h: h if h.abs().max() < 1e3 else -h), "cannot be traced"),
        (lambda: around(lambda h: torch.stack([row.sin() for row in h])), "number of rows"),
    ],
)
def test_refusals(make, cause):
    la, _ = fit(make(), 5, 2, 3, subset="all", structure="diag")
    with pytest.raises(ValueError, match=cause) as error:
        la.freeze()
    assert "diagonal_output=True" in str(error.value)
