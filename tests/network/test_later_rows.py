"""What the first rows suggest about a model is not trusted for the others."""

import pytest
import torch
from helpers import Lambda, batches, build, close, covariance_of, dense, with_data
from reference import Reference
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, ToNatural


class Routed(nn.Module):
    """One head per group, which the last column names."""

    def __init__(self, style):
        super().__init__()
        self.trunk, self.noise, self.style = nn.Linear(2, 3), nn.Linear(3, 1), style
        self.heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(3))

    def forward(self, x):
        features, groups = self.trunk(x[:, :2]).tanh(), x[:, 2].long()
        if self.style == "pick":
            means = [head(features) for head in self.heads]
            mean = torch.stack([means[group][row] for row, group in enumerate(groups.tolist())])
        else:
            mean = features.new_zeros(len(x), 1)
            for group in groups.unique().tolist():
                mean[groups == group] = self.heads[group](features[groups == group])
        return mean, self.noise(features)


def routed(style):
    model, x, y = with_data(
        nn.Sequential(Routed(style), ToNatural("log_variance")), 18, 3, draw=torch.zeros
    )
    x[:, :2], x[:, 2] = torch.randn(18, 2), torch.arange(18) // 6
    return model, x, y


def check(la, model, names, loader):
    oracle = Reference(model, names)
    curvature = sum(oracle.curvature(x, y) for x, y in loader)
    close(la.H, curvature)
    for x, _ in loader:
        close(la(x)[2].flatten(), oracle.linearized(x, covariance_of(curvature))[2].diag())


@pytest.mark.parametrize("style", ["pick", "mask"])
@pytest.mark.parametrize("size", [6, 18])
def test_a_head_that_the_first_rows_do_not_use(style, size):
    model, x, y = routed(style)
    loader = batches(x, y, size)
    with pytest.raises(ValueError, match="last_layer_name"):
        build(model).fit(loader)
    early = build(model)
    early.fit([(x[:6], y[:6])])
    for method in "linearized", "sampling":
        with pytest.raises(ValueError, match="last_layer_name"):
            early.predict_distribution(x[12:], method)
    la = build(model, last_layer_name=["0.heads", "0.noise"])
    la.fit(loader)
    check(la, model, [name for name, _ in model.named_parameters()][2:], loader)


@pytest.mark.parametrize("style", ["pick", "mask"])
def test_all_weights_of_rows_sorted_by_group(style):
    model, x, y = routed(style)
    loader, fits = batches(x, y, 5), [build(model, "all", name) for name in ("full", "kron")]
    for la in fits:
        la.fit(loader)
    check(fits[0], model, None, loader)
    ratio = dense(fits[1]).diag().sum() / fits[0].H.trace()
    assert 0.7 < ratio < 1.4


def test_a_first_batch_of_sequence_length_one():
    layers = nn.Linear(2, 3), nn.Tanh(), Lambda(lambda h: h.mean(1)), NaturalHeteroscedasticHead(3)
    model = nn.Sequential(*layers).double()
    loader = [with_data(model, 4, length, 2)[1:] for length in (1, 5, 1, 2)]
    la = build(model, "all")
    la.fit(loader)
    check(la, model, None, loader)


def test_a_second_use_of_a_layer_that_only_later_rows_make():
    class Again(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (x[:, :1] > 0) * nn.functional.linear(x**2, self.weight)

    model, x, y = with_data(nn.Sequential(Again(2, 3), NaturalHeteroscedasticHead(3)), 12, 2)
    x = x[x[:, 0].argsort()]
    x[:5, 0] = -x[:5, 0].abs()
    la = build(model, "all")
    la.fit([(x, y)])
    check(la, model, None, [(x, y)])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(2), NaturalHeteroscedasticHead(4)

    def forward(self, batch):
        (left, right), lengths = batch["pair"], batch["lengths"]
        ends = torch.stack([row[length - 1] for row, length in zip(self.norm(left), lengths)])
        ragged = torch.stack([words.mean(0) for words in batch["ragged"]])
        return self.head(torch.cat([ends, right * ragged], 1))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("rows", [2, 7])
def test_lists_and_tuples_inside_a_mapping(rows, container, subset):
    model, y = Nested().double(), torch.randn(rows).double()
    batch = {
        "pair": container([torch.randn(rows, 3, 2).double(), torch.randn(rows, 2).double()]),
        "lengths": container(1 + row % 3 for row in range(rows)),
        "ragged": container(torch.randn(1 + row, 2).double() for row in range(rows)),
    }
    la = build(model, subset)
    la.fit([(batch, y)])
    la.load_state_dict(la.state_dict())
    names = [name for name, _ in model.named_parameters()][2 * (subset != "all") :]
    check(la, model, names, [(batch, y)])
