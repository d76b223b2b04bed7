"""Models as users bring them."""

import copy

import pytest
import torch
from helpers import (
    EVERY,
    HEAD,
    LAST_LAYER,
    Lambda,
    batches,
    build,
    check_against_reference,
    close,
    dense,
    fitted,
    problem,
    with_data,
)
from laplace.curvature import BackPackEF, BackPackGGN
from reference import Reference
from torch import nn

from laplace_hetero import HeteroEF, HeteroGGN, NaturalHeteroscedasticHead, ToNatural

WHOLE = [pair for pair in EVERY if pair[0] != "subnetwork"]


class TwoHeads(nn.Module):
    def __init__(self, targets):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
        self.mean, self.raw = nn.Linear(4, targets), nn.Linear(4, targets)

    def forward(self, x):
        self.features = self.trunk(x)
        return self.mean(self.features), nn.functional.softplus(self.raw(self.features)) + 1e-6


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 3, batch_first=True)
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout(0.5)
        self.head = NaturalHeteroscedasticHead(3)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.lstm(x)[0][:, -1])))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(3, 3), NaturalHeteroscedasticHead(3, 2)

    def forward(self, x):
        return self.head(self.layer(self.layer(x).tanh()).tanh())


class ThreeTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 2), NaturalHeteroscedasticHead(5)

    def forward(self, batch):
        words = self.embed(batch["words"]).mean(1)
        return self.head(torch.cat([words, batch["image"].mean((2, 3))], 1))


def names_in(model, *prefixes):
    return [name for name, _ in model.named_parameters() if name.startswith(prefixes)]


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize(
    ("backend", "kind"),
    [(HeteroGGN, "ggn"), (HeteroEF, "ef"), (BackPackGGN, "ggn"), (BackPackEF, "ef")],
)
def test_two_heads(targets, backend, kind):
    model, x, y = with_data(nn.Sequential(TwoHeads(targets), ToNatural("variance")), 9, 3)
    names = names_in(model, "0.mean", "0.raw")
    la = check_against_reference(model, x, y, names, kind=kind, backend=backend)
    close(la(x)[:2], model[0](x))  # This leaves an activation with a graph on the model.
    assert fitted(model, x, y, structure="kron", backend=backend).n_layers == 4


@pytest.mark.parametrize("name", [None, "2"])
def test_a_transform_after_the_last_linear(name):
    layers = nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), Lambda(lambda f: 3 * f.tanh())
    model, x, y = with_data(nn.Sequential(*layers, ToNatural("log_variance")), 9, 3)
    la = check_against_reference(model, x, y, names_in(model, "2"), last_layer_name=name)
    with pytest.raises(ValueError, match="NaturalHeteroscedasticHead"):
        la.predict_distribution(x, "exact")


@pytest.mark.parametrize(
    "change", [lambda eta: 2 * eta, lambda eta: eta.mul_(2), lambda eta: eta + eta[:, [1, 0, 3, 2]]]
)
def test_a_transform_after_a_natural_head(change):
    model, x, y = with_data(nn.Sequential(*problem(2)[0], Lambda(change)), 9, 3)
    check_against_reference(model, x, y, HEAD)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_recurrent_net_equals_the_reference(subset):
    model, x, y = with_data(Recurrent(), 5, 4, 5)
    check_against_reference(
        model, x, y, None if subset == "all" else names_in(model, "head"), subset
    )


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_a_model_left_in_train_mode_is_left_alone(subset, structure):
    model, x, y = Recurrent(), torch.randn(64, 12, 5), torch.randn(64)
    model.head.register_forward_hook(lambda *_: None)
    model(x).sum().backward()

    def state():
        flags = [
            (m.training, len(m._forward_hooks), len(m._backward_hooks)) for m in model.modules()
        ]
        return flags, model.state_dict(), [weight.grad for weight in model.parameters()]

    before, random = copy.deepcopy(state()), torch.get_rng_state()
    la = fitted(model, x, y, subset, structure)
    close(la(x[:9]), la(x[:9]), 0)
    la.predict_distribution(x, "sampling", 3, torch.Generator())
    close(state(), before, 0)
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("backend", [HeteroGGN, HeteroEF, BackPackGGN, BackPackEF])
@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_sequences_equal_their_flattened_rows(subset, structure, backend):
    model, x, y = problem(rows=24)
    flat = fitted(model, x, y, subset, structure, backend=backend)
    la = build(model, subset, structure, backend=backend)
    la.fit([(x.view(4, 6, 3), y.view(4, 6, 1))])
    close(dense(la), dense(flat))
    close(la.log_marginal_likelihood(), flat.log_marginal_likelihood())
    for method in "linearized", "exact":
        variance = la.predict_distribution(x.view(4, 6, 3), method).variance
        close(variance, flat.predict_distribution(x, method).variance.view(4, 6, 1))


@pytest.mark.parametrize(("subset", "structure"), LAST_LAYER)
def test_pixels_equal_a_linear_layer_on_flattened_pixels(subset, structure):
    trunk, last = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh()), nn.Conv2d(3, 2, 1)
    to_last = Lambda(lambda image: image.movedim(1, -1))
    model = nn.Sequential(trunk, last, to_last, ToNatural("log_variance"))
    model, x, y = with_data(model, 3, 1, 4, 5)
    linear = nn.Linear(3, 2).double()
    linear.load_state_dict({"weight": last.weight.flatten(1), "bias": last.bias})
    pixels = to_last(trunk(x)).detach().reshape(-1, 3)
    flat = fitted(nn.Sequential(linear, model[3]), pixels, y.view(-1), subset, structure)
    result = fitted(model, x, y, subset, structure)(x, diagonal_output=True)
    close(result, [part.view(3, 4, 5, 1) for part in flat(pixels, diagonal_output=True)])


def convolutional():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return with_data(nn.Sequential(*layers, NaturalHeteroscedasticHead(8, 2)), 5, 1, 4, 4)


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 3, batch_first=True)
    return with_data(nn.Sequential(block, NaturalHeteroscedasticHead(4)), 2, 3, 4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("make", [convolutional, attention, lambda: with_data(Tied(), 5, 3)])
def test_all_weights_of_layers_that_are_no_outer_product(make):
    model, x, y = make()
    check_against_reference(model, x, y, None, "all")
    weight, bias = Reference(model).kronecker(x, y)[:2]
    size = len(weight) + len(bias)
    close(dense(fitted(model, x, y, "all", "kron"))[:size, :size], torch.block_diag(weight, bias))


def test_a_frozen_convolutional_backbone():
    model, x, y = convolutional()
    model[:4].requires_grad_(False)
    for subset in "last_layer", "all":
        check_against_reference(model, x, y, names_in(model, "4"), subset)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_dict_batches(subset):
    model = ThreeTensors().double()
    batch = {"words": torch.randint(5, (7, 4)), "image": torch.randn(7, 3, 2, 2).double()}
    batch["labels"] = torch.randn(7, 1).double()
    la = build(model, subset)
    la.fit([batch])
    names = None if subset == "all" else names_in(model, "head")
    close(la.H, Reference(model, names).curvature(batch, batch["labels"]))
    close(la({key: batch[key] for key in ("words", "image")}), la([batch]))


@pytest.mark.parametrize("frozen", ["0.", "", "2.linear.bias"])
@pytest.mark.parametrize("backend", [HeteroGGN, BackPackGGN])
def test_frozen_weights(frozen, backend):
    model, x, y = problem()
    for name, weight in model.named_parameters():
        weight.requires_grad = not name.startswith(frozen)
    check_against_reference(model, x, y, HEAD, backend=backend)
    assert all(w.requires_grad != name.startswith(frozen) for name, w in model.named_parameters())


@pytest.mark.parametrize("bias", [True, False])
def test_a_head_with_no_backbone(bias):
    model, x, y = with_data(NaturalHeteroscedasticHead(3, 2, bias=bias), 9, 3)
    check_against_reference(model, x, y, None)


@pytest.mark.parametrize(("subset", "structure"), LAST_LAYER)
def test_500_targets_build_nothing_dense(subset, structure):
    model, x, y = NaturalHeteroscedasticHead(128, 500), torch.randn(256, 128), torch.randn(256, 500)
    la = build(model, subset, structure)
    la.fit([(x, y)])
    variance = la.predict_distribution(x).epistemic_variance
    assert variance.shape == (256, 500)
    assert (variance > 0).all()
    assert sum(part.nbytes for part in la.state_dict()["curvature"]) < 300e6


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_joint_predictions_are_differentiable(subset, structure):
    model, x, y = problem(2)
    la, query = fitted(model, x, y, subset, structure, enable_backprop=True), x[:5].clone()
    covariance = la(query, joint=True)[2]
    assert torch.linalg.eigvalsh(covariance).min() > -1e-12
    close(covariance.diag(), la(query, diagonal_output=True)[2].flatten())
    for options in {"joint": True}, {"diagonal_output": True}:
        assert torch.autograd.gradcheck(
            lambda q, options=options: la(q, **options), query.requires_grad_(), fast_mode=True
        )
    assert not fitted(model, x, y, subset, structure)(query)[2].requires_grad


def test_rows_that_depend_on_each_other_are_refused():
    model, x, y = problem()
    model.insert(1, Lambda(lambda h: h - h.mean(0)))
    with pytest.raises(ValueError, match="that row alone"):
        build(model, "all").fit(batches(x, y))


class Hooked(nn.Module):
    """Reads its features from a hook, and reaches its head through a closure."""

    def __init__(self, plain):
        super().__init__()
        self.body, self.head, self.kept = plain[:2], plain[2], {}
        self.body[1].register_forward_hook(lambda *call: self.kept.update(features=call[2]))
        self.finish = lambda: self.head(self.kept["features"])

    def forward(self, x):
        self.body(x)
        return self.finish()


@pytest.mark.parametrize(("subset", "structure"), EVERY)
def test_closures_over_the_model(subset, structure):
    plain, x, y = problem(2)
    expected, model = fitted(plain, x, y, subset, structure), Hooked(plain)
    la = fitted(model, x, y, subset, structure)
    plain[2].linear.weight.data *= 2
    close(la(x[:3] + 1), expected(x[:3] + 1))
    assert model.kept == {}
