"""Heads, the loss and the likelihood."""

import math

import pytest
import reference
import torch
from helpers import close
from torch import nn
from torch.autograd.functional import hessian, jacobian

from laplace_hetero import (
    NaturalGaussianLikelihood,
    NaturalGaussianNLLLoss,
    NaturalHeteroscedasticHead,
    ToNatural,
)
from laplace_hetero._math.exact import GaussianOutputs
from laplace_hetero._math.heads import Link
from laplace_hetero._math.jacobian import Block, Jacobian
from laplace_hetero._math.linalg import add_upper_, cholesky, inverse_diagonal, mirror_
from laplace_hetero._structures import FullCurvature


def sample(targets=3):
    torch.manual_seed(0)
    eta = reference.natural(torch.randn(5, 2 * targets, dtype=torch.float64))
    return eta, torch.randn(5, targets, dtype=torch.float64)


@pytest.mark.parametrize("link", ["exp", "softplus"])
@pytest.mark.parametrize("floor", [0.0, 0.4])
def test_head(link, floor):
    head = NaturalHeteroscedasticHead(4, 3, link, min_precision=floor).double()
    x = torch.randn(2, 5, 4).double()
    close(head(x), reference.natural(head.linear(x), link, floor))


@pytest.mark.parametrize(
    ("spread", "of_variance"),
    [("variance", lambda v: v), ("log_variance", torch.log), ("std", torch.sqrt)],
)
def test_to_natural(spread, of_variance):
    eta, _ = sample()
    mean, variance = reference.mean_variance(eta)
    layer, second = ToNatural(spread), of_variance(variance)
    close(layer((mean, second)), eta)
    close(layer(torch.cat([mean, second], -1)), eta)
    close(layer((mean[:, 0], second[:, 0])), eta[:, [0, 3]])


@pytest.mark.parametrize(("std", "expected"), [(0.5, -0.613), (0.05, 5.004)])
def test_loss_values(std, expected):
    eta = ToNatural("std")(torch.tensor([[9.8, std]]))
    loss = NaturalGaussianNLLLoss()(eta, torch.tensor([10.0]))
    assert loss.item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_has_the_options_of_torch(full, reduction):
    eta, y = sample()
    mean, variance = reference.mean_variance(eta)
    expected = nn.GaussianNLLLoss(full=full, reduction=reduction)(mean, y, variance)
    close(NaturalGaussianNLLLoss(full, reduction)(eta, y), expected)


def test_loss_equals_the_reference_and_works_under_vmap():
    eta, y = sample()
    loss = NaturalGaussianNLLLoss(True, "none")
    close(torch.func.vmap(loss)(eta, y), reference.losses(eta, y))


def test_loss_does_not_cancel_in_float32():
    eta = ToNatural("std")(torch.tensor([[1024.0, 2.0**-6]]))
    loss = NaturalGaussianNLLLoss()(eta, torch.tensor([1024 + 2.0**-6]))
    assert loss.item() == pytest.approx(0.5 - 6 * math.log(2), rel=1e-6)


def test_likelihood():
    (eta, y), likelihood = sample(), NaturalGaussianLikelihood()
    losses = reference.losses(eta, y)
    close(likelihood.distribution(eta).log_prob(y), -losses)
    one = torch.ones((), dtype=torch.float64)
    close(likelihood.loss(eta, y) + likelihood.log_normalizer(5, 6, one), losses.sum())
    gradient = jacobian(lambda e: reference.losses(e, y).sum(), eta)
    close(likelihood.output_gradient(eta, y), gradient)
    inner = hessian(lambda e: reference.losses(e, y[0]).sum(), eta[0])
    close(likelihood.output_hessian(eta)[0], inner)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NaturalHeteroscedasticHead(2, 1, "relu"), "link_fn"),
        (lambda: NaturalHeteroscedasticHead(2, 1, min_precision=-1), "min_precision"),
        (lambda: NaturalHeteroscedasticHead(2, 0), "out_features"),
        (lambda: ToNatural("precision"), "spread"),
        (lambda: ToNatural("std")(torch.ones(2, 3)), "one shape"),
        (lambda: NaturalGaussianNLLLoss(reduction="max"), "reduction"),
        (lambda: NaturalGaussianNLLLoss()(torch.ones(3, 2), torch.ones(3)), "ToNatural"),
        (lambda: NaturalGaussianNLLLoss()(-torch.ones(3, 4), torch.ones(3)), "targets have shape"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_ill_conditioned_factor_stays_in_float64():
    base = torch.randn(200, 1)
    rows = 1e4 * (base * torch.randn(40) + 1e-6 * torch.randn(200, 40))
    curvature = FullCurvature([torch.Size([40])], rows.device)
    curvature.add(Jacobian([Block(rows[:, None, None])]))
    single, double = (
        curvature.posterior(torch.full((1,), 1e-4).double(), 1.0, dtype).whiten(rows.to(dtype))
        for dtype in (torch.float32, torch.float64)
    )
    assert single.dtype == torch.float32
    close(single.square().sum(1).double(), double.square().sum(1), 1e-4)


def test_outer_products_equal_their_dense_rows():
    grads, inputs, weights = torch.randn(5, 2, 3, 4), torch.randn(5, 6), torch.randn(5, 2, 3)
    jacobian = Jacobian([Block(grads, inputs)])
    rows = torch.einsum("nrko,ni->nrkoi", grads, inputs).flatten(-2)
    assert jacobian.width == 24
    close(jacobian.weighted_sum(weights), [torch.einsum("nrkp,nrk->p", rows, weights)], 1e-3)
    close(jacobian.norms(), rows.norm()[None], 1e-5)


def test_tiled_products_equal_dense_ones_over_several_tiles():
    rows = torch.randn(2, 400, 300, dtype=torch.float64)
    total = torch.ones(2, 300, 300, dtype=torch.float64)
    add_upper_(total, rows, 3 * rows)
    mirror_(total)
    close(total, 1 + 3 * rows.mT @ rows)
    close(inverse_diagonal(cholesky(total)), total.inverse().diagonal(0, -2, -1))


def test_a_singular_matrix_is_lifted_as_little_as_possible():
    factor = cholesky(torch.tensor([[[1.0, 1.0], [1.0, 1.0]], [[0.0, 0.0], [0.0, 0.0]]]))
    # The first lift leaves a pivot of 2 eps and the second of 22; CPUs round it differently.
    assert 0 < factor[0, 1, 1] ** 2 < 5 * torch.finfo().eps
    assert 0 < factor[1, 0, 0] < 1e-18


def test_the_exact_density_has_no_gaps_between_narrow_components():
    m1, m2, v1, v2, c = parts = torch.tensor([3e4, 8.0, 50.0, 0.01, 0.2]).double()[:, None, None]
    result = GaussianOutputs(*parts, Link("exp", 0.0)).predictive()
    y, z = torch.linspace(8, 12, 101).double(), torch.linspace(-8, 8, 20_001, dtype=m1.dtype)
    noise = torch.exp(-m2 - v2.sqrt() * z)
    scale = (noise + (v1 - c**2 / v2) * noise**2).sqrt()
    given = torch.distributions.Normal((m1 + c / v2.sqrt() * z) * noise, scale)
    expected = given.log_prob(y[:, None]).exp() @ torch.softmax(-(z**2) / 2, 0)
    close(result.log_prob(y[:, None, None]).flatten(), expected.log(), 1e-8)
