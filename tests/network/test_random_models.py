"""Random small models, from torch's layers, wrappers and modes, held to one rule.

The mean and the noise are the model's own, and the epistemic variance is the reference's, or else
the call is refused with a remedy.
"""

import copy
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import Lambda, build, covariance_of
from reference import Reference, mean_variance
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, ToNatural

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WIDTH = 4


class Calls(nn.Module):
    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, x):
        return self.how(self.layer, x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def on_channels(layer):
    return Calls(layer, lambda layer, x: layer(x.mT).mT)


def hooked():
    layer = linear()
    layer.register_forward_hook(lambda _, args, output: output * args[0].cos())
    return layer


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 3, batch_first=True)
    padding = lambda x: (torch.arange(x.shape[1]) > 0) & (x[:, :1, 0] > 0)  # noqa: E731
    return Calls(nn.TransformerEncoder(layer, 1), lambda e, x: e(x, None, padding(x)))


# Each maps (rows, positions, WIDTH) to the same shape.
SOUND = [
    *(linear, hooked, encoder, nn.Tanh, nn.PReLU, nn.Dropout, partial(nn.LayerNorm, WIDTH)),
    lambda: nn.Sequential(linear(), nn.ReLU(inplace=True), Lambda(lambda x: x + 0.1)),
    lambda: nn.utils.parametrizations.weight_norm(linear()),
    lambda: nn.utils.parametrizations.spectral_norm(linear()),
    lambda: linear().requires_grad_(False),
    lambda: Calls(linear(), lambda layer, x: layer(layer(x).tanh())),
    lambda: Calls(linear(), lambda layer, x: x + layer(x.flip(1))),
    lambda: Calls(linear(), lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1)),
    lambda: Calls(linear(), lambda layer, x: layer(input=x) @ layer.weight),
    lambda: Calls(linear(), lambda layer, x: torch.where(x[..., :1] > 1, layer(x), x)),
    lambda: Calls(linear(), lambda layer, x: layer(x).cumsum(1)),
    lambda: Calls(nn.GRU(WIDTH, WIDTH, batch_first=True), lambda layer, x: layer(x)[0]),
    lambda: Calls(nn.Bilinear(WIDTH, WIDTH, WIDTH), lambda layer, x: layer(x, x.tanh())),
    lambda: on_channels(nn.Conv1d(WIDTH, WIDTH, 1)),
    lambda: on_channels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2, padding_mode="replicate")),
    lambda: on_channels(nn.BatchNorm1d(WIDTH)),
]
UNSOUND = [
    lambda: Lambda(lambda x: nn.functional.dropout(x, 0.2)),
    lambda: Lambda(lambda x: x - x.mean(0)),
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, 3),
]
WRAPPERS = [*[nn.Sequential] * 4, nn.DataParallel, partial(torch.compile, backend="eager")]
MODES = [nullcontext, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]


def random_model(choose):
    """Return the model as a user holds it, the same without wrappers, and whether it is sound."""
    sound, targets = choose.random() < 0.9, choose.choice([1, 2])
    layers = [make() for make in choose.choices(SOUND, k=choose.randint(1, 3))]
    layers += [] if sound else [choose.choice(UNSOUND)()]
    layers.append(choose.choice([nn.Identity(), Lambda(lambda x: x.mean(1))]))
    if choose.random() < 0.5:
        head = NaturalHeteroscedasticHead(WIDTH, targets, choose.choice(["exp", "softplus"]))
    else:
        head = nn.Sequential(nn.Linear(WIDTH, 2 * targets), ToNatural("log_variance"))
    unit = choose.choice([1, 1, 1e-6, 1e9])
    if unit != 1:
        head = nn.Sequential(
            head, Lambda(lambda eta: eta / torch.tensor([unit] * targets + [unit**2] * targets))
        )
    wrapped = nn.Sequential(*(choose.choice(WRAPPERS)(layer) for layer in layers), head)
    return wrapped.train(choose.random() < 0.5), nn.Sequential(*layers, head), sound


@pytest.mark.parametrize("seed", range(60))
def test_the_result_is_right_or_refused(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    model, plain, sound = random_model(choose)
    dtype = choose.choice([torch.float32, torch.float64])
    model.to(dtype)
    subset, structure = choose.choice(["last_layer", "all", "all"]), choose.choice(["full", "diag"])
    inputs = [torch.randn(rows, choose.randint(1, 3), WIDTH).to(dtype) for rows in (5, 1, 3)]
    inputs[0] = inputs[0][inputs[0][:, 0, 0].argsort()]
    own = copy.deepcopy(plain).double().eval()
    moments = [mean_variance(own(x.double().requires_grad_()).detach()) for x in inputs]
    loader = [(x, mean + noise.sqrt()) for x, (mean, noise) in zip(inputs, moments)]
    before = copy.deepcopy(model.state_dict())
    la = build(model, subset, structure)
    try:
        with choose.choice(MODES)():
            la.fit(loader)
        with choose.choice(MODES)():
            result = la(inputs[2], diagonal_output=True)
    except ValueError as error:
        assert not sound and "that row alone" in str(error)
        return
    assert sound
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    names = [name for name, weight in plain.named_parameters() if weight.requires_grad]
    oracle = Reference(plain, names if subset == "all" else names[-2:])
    curvature = sum(oracle.curvature(x.double().requires_grad_(), y) for x, y in loader)
    curvature = curvature if structure == "full" else curvature.diag().diag()
    query = inputs[2].double().requires_grad_()
    epistemic = oracle.linearized(query, covariance_of(curvature))[2].diag().view_as(result[2])
    tolerance = 2e-3 if dtype == torch.float32 else 1e-7
    (mean, noise), std = moments[2], moments[2][1].sqrt()
    torch.testing.assert_close(result[0] / std, mean / std, rtol=tolerance, atol=tolerance)
    for actual, expected in zip(result[1:], (noise, epistemic)):
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=0)
