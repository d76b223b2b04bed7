"""The private copy computes the user's function, whatever the caller's modes and the wrappers."""

import copy
import gc
import pickle
import weakref
from collections import UserDict
from functools import partial

import pytest
import torch
from helpers import (
    Lambda,
    build,
    check_against_reference,
    close,
    every,
    fitted,
    problem,
    with_data,
)
from torch import nn

from laplace_hetero import (
    HeteroscedasticLaplaceRegressor,
    NaturalHeteroscedasticHead,
    ToNatural,
    train_by_evidence,
)
from laplace_hetero._network.layers import trace_layers
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:The evidence")
autocast = partial(torch.autocast, "cpu", torch.bfloat16)


class Padded(nn.Module):
    def __init__(self, layers, additive):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder, self.head = (
            nn.TransformerEncoder(layer, layers),
            NaturalHeteroscedasticHead(4),
        )
        self.register_buffer("bias", torch.randn(5, 5) if additive else None)

    def forward(self, x):
        if self.bias is not None:
            return self.head(self.encoder(x, self.bias).mean(1))
        padding = torch.arange(5) >= 2 + 2 * (x[:, :1, 0] > 0)
        return self.head(self.encoder(x, src_key_padding_mask=padding).mean(1))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_masked_transformer_is_the_function_that_was_trained(layers, additive):
    model, x, y = Padded(layers, additive), torch.randn(9, 5, 4), torch.randn(9)
    eta1, eta2 = model(x).detach().chunk(2, -1)
    la = fitted(model, x, y)
    close(la(x)[:2], (-eta1 / (2 * eta2), -0.5 / eta2), 1e-3)
    close(la.freeze()(x), la(x, diagonal_output=True), 1e-3)


def transformer():
    layers = [nn.TransformerEncoderLayer(4, 2, 3, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, NaturalHeteroscedasticHead(4)), torch.randn(6, 3, 4)


def layer_used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, NaturalHeteroscedasticHead(4)), torch.randn(6, 4)


@pytest.mark.parametrize("make", [transformer, layer_used_twice])
def test_autocast_changes_nothing(make):
    model, x = make()
    y = torch.randn(x.shape[:-1])
    plain = fitted(model, x, y, "all")
    with autocast():
        results = fitted(model, x, y, "all")(x), plain(x)
        draws = plain(x, "nn", n_samples=2, generator=torch.Generator())
    close(results, (plain(x), plain(x)), 0)
    last = fitted(model, x, y)
    frozen = last.freeze()
    with autocast():
        results = frozen(x), last.predict_distribution(x, "exact").crps(y)
    close(results, (frozen(x), last.predict_distribution(x, "exact").crps(y)), 0)
    close(draws, plain(x, "nn", n_samples=2, generator=torch.Generator()), 0)


def test_half_precision_weights_under_the_posterior_run_in_float32():
    model, x = layer_used_twice()
    model = nn.Sequential(Lambda(torch.Tensor.bfloat16), model.bfloat16())
    x, y = x.bfloat16(), torch.randn(6)
    wide = copy.deepcopy(model[1]).float()
    close(fitted(model, x, y, "all")(x), fitted(wide, x.float(), y, "all")(x.float()), 1e-5)


def test_a_models_own_autocast_is_refused_by_name():
    class Mixed(nn.Sequential):
        forward = autocast()(nn.Sequential.forward)

    model, x = layer_used_twice()
    with pytest.raises(ValueError, match=r"bfloat16.*autocast"):
        fitted(Mixed(model), x, torch.randn(6), "all")


@pytest.mark.parametrize("seed", range(10))
def test_faint_dropout_is_refused_under_autocast(seed):
    model, x, y = problem(dtype=torch.float32, seed=seed)
    model.insert(2, Lambda(lambda h: h + 1e-3 * nn.functional.dropout(h, 0.1)))
    with autocast(), pytest.raises(ValueError, match="dropout"):
        fitted(model, x, y)


def test_state_that_is_kept_between_calls_is_refused():
    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return self.calls * x

    model, x, y = problem()
    with pytest.raises(ValueError, match="kept between calls"):
        fitted(nn.Sequential(Counts(), model), x, y)


@pytest.mark.parametrize("mode", [autocast, torch.inference_mode])
def test_training_ignores_the_callers_modes(mode):
    def train():
        with torch.inference_mode(False), autocast(enabled=False):
            (model, x, y), other = problem(dtype=torch.float32), problem(dtype=torch.float32)[0]
            regressor = HeteroscedasticLaplaceRegressor(other[:2], other[2])
        la = train_by_evidence(model, [(x.clone(), y.clone())], max_rounds=2)
        estimator = HeteroscedasticMLPRegressor([(2,)], max_rounds=1, random_state=0).fit(x, y)
        return la(x), regressor.fit([(x.clone(), y.clone())]).laplace(x), estimator.predict(x)

    with mode():
        results = train()
    close(results, train(), 0)


@every
def test_copies_made_in_inference_mode_work(subset, structure):
    model, x, y = problem(2)
    la = fitted(model, x, y, subset, structure)
    with torch.inference_mode():
        twins = [pickle.loads(pickle.dumps(la)), copy.deepcopy(la)]
        close(twins[0](x), la(x))
    for twin in twins:
        twin.fit([(x, y)])
        close(twin(x), la(x))


class Keeper:
    def __init__(self, owner):
        self.owner = owner

    def __call__(self, module, args, output):
        self.owner.kept["features"] = output


class Keeps(nn.Module):
    def __init__(self, plain, make_hook):
        super().__init__()
        self.body, self.head, self.kept = copy.deepcopy(plain[:2]), plain[2], {}
        self.body[1].register_forward_hook(make_hook(self))

    def keep(self, module, args, output):
        self.kept["features"] = output

    def forward(self, x):
        self.body(x)
        return self.head(self.kept["features"])


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(
    "make_hook",
    [
        lambda model: partial(Keeps.keep, model),
        lambda model: partial(model.keep),
        lambda model: partial(lambda *call, into: into.update(features=call[2]), into=model.kept),
        lambda model: lambda module, args, output, own=model: own.keep(module, args, output),
        lambda model: Keeper(model),
        lambda model: Keeper(model).__call__,
    ],
)
def test_hooks_that_keep_an_activation_on_the_model(make_hook, subset):
    plain, x, y = problem(2)
    model = Keeps(plain, make_hook)
    close(fitted(model, x, y, subset)(x + 1), fitted(plain, x, y, subset)(x + 1))
    assert model.kept == {}


@every
@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="eager"), nn.DataParallel])
def test_wrappers_at_any_depth(wrap, subset, structure):
    plain, x, y = problem()
    model = nn.Sequential(wrap(plain[:2]), nn.Sequential(wrap(plain[2])))
    la = fitted(model, x, y, subset, structure)
    la.load_state_dict(la.state_dict())
    close(la(x), fitted(plain, x, y, subset, structure)(x))


@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="eager"), nn.DataParallel])
def test_a_wrappers_hooks_count_and_backward_hooks_do_not(wrap):
    plain, x, y = problem()
    expected = fitted(
        nn.Sequential(Lambda(torch.sin), plain, Lambda(lambda eta: eta / 4)), x, y, "all"
    )
    model = wrap(plain)
    model.register_forward_pre_hook(lambda _, args: args[0].sin())
    model.register_forward_hook(lambda _, args, eta: eta / 4)
    plain[1].register_full_backward_hook(lambda _, grads, __: (0.1 * grads[0],))
    close(fitted(model, x, y, "all")(x), expected(x))
    name = next(name for name, _ in model.named_modules() if name.endswith("linear"))
    close(fitted(model, x, y, last_layer_name=name)(x), fitted(model, x, y)(x))


def test_a_forward_that_takes_the_mapping_whole_keeps_getting_it():
    class Whole(nn.Sequential):
        def forward(self, x=None, mask=None):
            return super().forward(x["x"] * x["mask"])

    plain, x, y = problem()
    batch, la = {"x": x, "mask": torch.ones_like(x)}, build(Whole(*plain))
    la.fit([(batch, y)])
    la.load_state_dict(la.state_dict())
    close(la(batch), fitted(plain, x, y)(x))


def test_a_model_that_casts_for_its_own_half_precision_weight():
    class Casts(nn.Linear):
        def forward(self, x):
            return (x.bfloat16() @ self.weight).float()

    model = nn.Sequential(Casts(3, 3).bfloat16(), NaturalHeteroscedasticHead(3))
    x, y = torch.randn(9, 3).bfloat16().float(), torch.randn(9)
    features = model[0](x).detach()
    close(fitted(model, x, y)(x), fitted(model[1], features, y)(features), 1e-5)


def test_a_failed_export_leaves_the_object_as_it_was():
    model, x, y = problem()
    la = fitted(model, x, y, structure="kron")
    with pytest.raises(RuntimeError, match="freeze"):
        torch.export.export(Lambda(lambda x: la(x)), (x,))
    close(la(x), fitted(model, x, y, structure="kron")(x), 0)


def test_predictions_never_move_a_recurrent_layers_weights(monkeypatch):
    class Recurrent(nn.GRU):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0][:, -1]

    model = nn.Sequential(Recurrent(2, 3, batch_first=True), NaturalHeteroscedasticHead(3))
    model, x, y = with_data(model, 4, 3, 2)
    la, calls = fitted(model, x, y, "all"), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: calls.append(self))
    la(x), la(x, "nn", n_samples=2)
    assert not calls


def test_the_regressors_posterior_moves_with_it():
    model, x, y = problem(dtype=torch.float32)
    regressor = HeteroscedasticLaplaceRegressor(model[:2], model[2]).fit([(x, y)])
    before = regressor.laplace(x)
    close(regressor.double().laplace(x.double()), [part.double() for part in before], 1e-4)
    assert regressor.state_dict()["_extra_state"]["laplace"] is not None


def test_only_the_noise_head_trains():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.noise = nn.Linear(3, 1).requires_grad_(False), nn.Linear(3, 1)

        def forward(self, x):
            return self.mean(x), self.noise(x)

    model, x, y = with_data(nn.Sequential(Two(), ToNatural("log_variance")), 9, 3)
    la = check_against_reference(model, x, y, ["0.noise.weight", "0.noise.bias"], "all")
    assert la(x)[2].max() < 1e-20


def test_sparse_and_complex_tensors():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), NaturalHeteroscedasticHead(3)).double()
    x, y = torch.randint(5, (9,)), torch.randn(9).double()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    la = fitted(model, x, y, "all")
    la.load_state_dict(la.state_dict())
    plain = nn.Sequential(nn.Embedding.from_pretrained(model[0].weight, freeze=False), model[1])
    close(la(x), check_against_reference(plain, x, y, None, "all")(x))

    layers = Lambda(torch.Tensor.cfloat), nn.Linear(3, 3, dtype=torch.cfloat), Lambda(torch.abs)
    model, x = nn.Sequential(*layers, NaturalHeteroscedasticHead(3)), torch.randn(9, 3)
    la = fitted(model, x, y)
    la.load_state_dict(la.state_dict())
    close(la(x), fitted(model[3], model[:3](x).detach(), y)(model[:3](x).detach()), 1e-4)
    with pytest.raises(ValueError, match="is complex"):
        fitted(model, x, y, "all")


def test_the_variance_has_an_input_gradient_through_attention():
    model, x = transformer()
    model, x = model[1:].double(), x[:2].double()
    la = fitted(model, x, torch.randn(2, 3), "all", "diag", enable_backprop=True)
    assert torch.autograd.gradcheck(lambda q: la(q)[2], x[:1].requires_grad_(), fast_mode=True)
    assert torch.backends.cuda.flash_sdp_enabled()


class Pretrained(nn.Module):
    """The interface of a Hugging Face regressor."""

    def __init__(self, head):
        super().__init__()
        self.embed, self.classifier = nn.Embedding(7, 4), head

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        assert labels is None and not kwargs
        words = (self.embed(input_ids) * attention_mask[..., None]).sum(1)
        return {"logits": self.classifier(words / attention_mask.sum(1, True)), "hidden": words}


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("natural", [False, True])
def test_a_hugging_face_interface(natural, subset):
    inner = Pretrained(NaturalHeteroscedasticHead(4) if natural else nn.Linear(4, 2)).double()
    ending = [] if natural else [ToNatural("log_variance")]
    batch = {
        "input_ids": torch.randint(7, (9, 3)),
        "attention_mask": torch.ones(9, 3).long().tril(),
    }
    y = torch.randn(9).double()
    la = build(nn.Sequential(inner, *ending) if ending else inner, subset)
    la.fit([UserDict(batch | {"labels": y})])
    adapted = Lambda(lambda x: x["logits"])
    spread = type("Spread", (nn.Sequential,), {"forward": lambda self, x: self[0](**x)})(inner)
    model = nn.Sequential(spread, adapted, *ending)
    names = [name for name, _ in model.named_parameters()][subset == "last_layer" :]
    expected = check_against_reference(model, batch, y, names, subset)
    la.load_state_dict(la.state_dict())
    close(la(batch), expected(batch))
    if subset == "last_layer":
        close(la.freeze()(batch), expected(batch, diagonal_output=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(2, nn.AdaptiveMaxPool1d(1)),
        lambda model: setattr(model[0], "padding_mode", "circular"),
        lambda model: model[1].scale.fill_(1.5),
    ],
)
def test_a_checkpoint_of_another_function_is_refused(change):
    class Scales(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()), persistent=False)

        def forward(self, x):
            return self.scale * x

    layers = nn.Conv1d(2, 3, 3, padding=1), Scales(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    model = nn.Sequential(*layers, NaturalHeteroscedasticHead(3))
    state = fitted(model, torch.randn(9, 2, 5), torch.randn(9)).state_dict()
    build(model.double()).load_state_dict(state)
    change(model)
    with pytest.raises(ValueError, match="computes other outputs"):
        build(model).load_state_dict(state)


def test_tracing_the_layers_frees_their_activations_without_the_garbage_collector():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    gc.disable()
    try:
        trace = trace_layers(model, torch.randn(5, 3))
        activation = weakref.ref(trace.calls[0].output)
        del trace
        assert activation() is None
    finally:
        gc.enable()
