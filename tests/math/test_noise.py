"""Noise families, the weighted loss and the likelihood objects."""

import math
import pickle

import numpy as np
import pytest
import reference
import torch
from helpers import close, problem
from scipy import integrate, stats

from laplace_hetero import NaturalGaussianLikelihood, NaturalGaussianNLLLoss
from laplace_hetero._host.likelihood import (
    StudentTLikelihood,
    as_likelihood,
    is_ours,
    likelihood_for,
)
from laplace_hetero._math import natural
from laplace_hetero._math.noise import GAUSSIAN
from laplace_hetero._math.student_t import StudentT, family_with

DFS = [2.01, 4.0, 30.0, 1e6, math.inf]


def scipy_law(df):
    return stats.norm() if df == math.inf else stats.t(df, scale=math.sqrt((df - 2) / df))


def outputs():
    generator = torch.Generator().manual_seed(0)
    f, y = (torch.randn(5, 3, k, generator=generator, dtype=torch.float64) for k in (4, 2))
    return reference.natural(f), y


def option(df):
    return None if df == math.inf else df


@pytest.mark.parametrize("df", DFS)
def test_a_family_agrees_with_scipy(df):
    family, law = family_with(df), scipy_law(df)
    z = torch.linspace(-8, 8, 33).double()
    level = torch.tensor([0, 1e-12, 0.01, 0.5, 0.7, 1 - 1e-9, 1], dtype=torch.float64)
    np.testing.assert_allclose(family.log_prob(z), law.logpdf(z), atol=1e-9)
    np.testing.assert_allclose(family.cdf(z), law.cdf(z), rtol=1e-10)
    np.testing.assert_allclose(family.icdf(level), law.ppf(level), rtol=1e-9, atol=1e-12)
    assert family.entropy == pytest.approx(law.entropy(), abs=1e-9)
    half = integrate.quad(lambda x: law.cdf(x) * law.sf(x), 0, np.inf)[0]
    assert family.mean_difference == pytest.approx(4 * half, rel=1e-8)
    distance = integrate.quad(law.cdf, -np.inf, 0.7)[0] + integrate.quad(law.sf, 0.7, np.inf)[0]
    assert family.mean_distance(z.new_tensor(0.7)).item() == pytest.approx(distance, rel=1e-8)


@pytest.mark.parametrize("df", DFS)
def test_draws_follow_the_family_and_the_generator(df):
    family, like, state = family_with(df), torch.empty(50_000), torch.get_rng_state()
    first, second = (family.sample(like, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert stats.kstest(first.numpy(), scipy_law(df).cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", ["cdf", "icdf"])
def test_the_student_t_cdf_and_quantile_are_differentiable(name):
    function = getattr(StudentT(3.5), name)
    values = torch.tensor([0.05, 0.5, 0.8], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, values)
    (expected,) = torch.autograd.grad(function(values).sum(), values)
    close(torch.func.vmap(torch.func.grad(function))(values), expected)
    assert function(values.float()).dtype == torch.float32


def test_families_are_values():
    assert len({GAUSSIAN, family_with(math.inf), StudentT(4), StudentT(4.0), StudentT(5)}) == 3
    for family in GAUSSIAN, StudentT(4):
        copy = pickle.loads(pickle.dumps(family))
        assert copy == family and copy.constant == family.constant
        assert likelihood_for(family).family == family
        with pytest.raises(AttributeError):
            family.df = 3.0
    for df in 2, -math.inf, math.inf, math.nan:
        with pytest.raises(ValueError, match="above 2"):
            StudentTLikelihood(df)


@pytest.mark.parametrize("df", DFS)
def test_a_likelihood_agrees_with_the_reference(df):
    (eta, y), likelihood = outputs(), likelihood_for(family_with(df))
    expected = reference.losses(eta.requires_grad_(), y, option(df))
    close(-likelihood.distribution(eta).log_prob(y), expected)
    total = likelihood.loss(eta, y) + likelihood.log_normalizer(15, 4, eta.new_ones(()))
    close(total, expected.sum(), 1e-8)
    close(likelihood.output_gradient(eta, y), torch.autograd.grad(expected.sum(), eta)[0])
    fishers = [reference.fisher(row, option(df)) for row in eta.detach().flatten(0, 1)]
    close(likelihood.output_hessian(eta).flatten(0, 1), torch.stack(fishers), 1e-9)


@pytest.mark.parametrize("df", [4.0, math.inf])
@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 3, 2)])
def test_weights_multiply_the_loss_and_hide_missing_targets(df, shape):
    (eta, y), family = outputs(), family_with(df)
    weight = (torch.arange(math.prod(shape)) % 3).reshape(shape)
    each = reference.per_target(weight, y.shape)
    y = y.masked_fill(each == 0, math.nan)
    expected = reference.losses(eta.requires_grad_(), y, option(df), weight)
    values = {"none": expected, "sum": expected.sum(), "mean": expected.sum() / each.sum()}
    for reduction, value in values.items():
        loss = natural.NaturalNLLLoss(family, True, reduction)(eta, y, weight)
        close(loss, value)
        close(*(torch.autograd.grad(v.sum(), eta, retain_graph=True) for v in (loss, value)))


def test_weights_that_are_all_zero_give_zero():
    eta, y = outputs()
    loss = NaturalGaussianNLLLoss()(eta.requires_grad_(), y * math.nan, torch.zeros(5).bool())
    assert loss == 0 and not torch.autograd.grad(loss, eta)[0].any()


@pytest.mark.parametrize("df", [4.0, math.inf])
def test_the_weighted_loss_can_be_traced(df):
    (eta, y), weight = outputs(), torch.arange(5.0)
    loss = likelihood_for(family_with(df)).loss_fn("none")
    expected = loss(eta, y, weight)
    close(torch.func.vmap(loss)(eta, y, weight), expected)
    close(torch.compile(loss, backend="eager", fullgraph=True)(eta, y, weight), expected)


def test_bad_weights_are_refused():
    eta, y = outputs()
    for shape in (2,), (5, 1), (5, 3, 2, 1):
        with pytest.raises(ValueError, match="one weight per row"):
            NaturalGaussianNLLLoss()(eta, y, torch.ones(shape))
    for value in -1.0, math.inf, math.nan:
        with pytest.raises(ValueError, match="non-negative"):
            NaturalGaussianNLLLoss()(eta, y, torch.full((5,), value))


@pytest.mark.parametrize("df", [None, 4.0])
@pytest.mark.parametrize("kind", ["ggn", "ef"])
def test_a_weight_in_the_reference_counts_repeats(kind, df):
    model, x, y = problem(2, rows=4)
    oracle, weight, rows = reference.Reference(model), torch.tensor([2, 0, 1, 1]), [0, 0, 2, 3]
    y[1] = math.nan
    curvature = oracle.curvature(x, y, kind, df, weight)
    close(curvature, oracle.curvature(x[rows], y[rows], kind, df))
    expected = oracle.evidence(x[rows], y[rows], curvature, 1.0, df=df)
    close(oracle.evidence(x, y, curvature, 1.0, df=df, weight=weight), expected)


def test_a_mapping_with_logits_is_an_output():
    eta, y = outputs()
    close(NaturalGaussianNLLLoss()({"logits": eta}, y), NaturalGaussianNLLLoss()(eta, y))
    with pytest.raises(ValueError, match="returned a dict"):
        natural.check_layout({"scores": eta})


def test_gaussian_objects_need_no_stored_family():
    assert vars(NaturalGaussianLikelihood()) == {}
    assert "family" not in vars(NaturalGaussianNLLLoss())


def test_an_argument_becomes_a_likelihood():
    class Labelled(StudentTLikelihood):
        label = "mine"

    labelled = Labelled(4)
    assert as_likelihood(labelled) is labelled and is_ours(labelled)
    assert labelled == StudentTLikelihood(4.0) != StudentTLikelihood(5.0)
    assert type(as_likelihood("heteroscedastic_regression")) is NaturalGaussianLikelihood
    with pytest.raises(ValueError, match="StudentTLikelihood"):
        as_likelihood("regression")


@pytest.mark.parametrize(
    ("name", "value"),
    [("output_hessian", lambda *_: None), ("loss_factor", 2.0), ("family", StudentT(4))],
)
def test_overridden_mathematics_is_refused(name, value):
    changed = [type("Mine", (NaturalGaussianLikelihood,), {name: value})()]
    if name != "loss_factor":
        changed.append(NaturalGaussianLikelihood())
        setattr(changed[-1], name, value)
    for likelihood in changed:
        with pytest.raises(ValueError, match=f"overrides `{name}`"):
            as_likelihood(likelihood)
