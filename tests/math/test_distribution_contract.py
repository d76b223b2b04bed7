"""The predictive as a ``torch.distributions.Distribution``, for each noise family."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from helpers import close
from scipy import integrate, stats
from torch import distributions
from torch.autograd import gradcheck, gradgradcheck

from laplace_hetero import HeteroscedasticPredictive
from laplace_hetero._math.builders import from_draws, from_members
from laplace_hetero._math.exact import GaussianOutputs
from laplace_hetero._math.heads import Link
from laplace_hetero._math.mixture import Mixture
from laplace_hetero._math.student_t import family_with

DFS = pytest.mark.parametrize("df", [4.0, math.inf])
KINDS = pytest.mark.parametrize("kind", ["single", "draws", "members", "exact"])


def seeded():
    return torch.Generator().manual_seed(0)


def parameters(shape=(3, 2)):
    means, logs = torch.randn(2, 4, *shape, generator=seeded(), dtype=torch.float64)
    return means, logs.exp()


def build(kind, df, means, variances):
    if kind == "draws":
        return from_draws(means, variances, family_with(df))
    if kind == "exact":
        v1, v2 = 0.1 * variances[:2].tanh()
        outputs = GaussianOutputs(*means[:2].tanh(), v1, v2, 0.3 * v1 * v2, Link("exp", 0.0))
        return outputs.predictive(family_with(df))
    members = [HeteroscedasticPredictive(m, v / 4, v, df=df) for m, v in zip(means, variances)]
    return members[0] if kind == "single" else from_members(means[:, 0, 0].softmax(0), members)


def scipy_law(df, means, variances):
    means, stds = np.asarray(means), np.sqrt(np.asarray(variances))
    if df == math.inf:
        return stats.norm(means, stds)
    return stats.t(df, means, stds * math.sqrt((df - 2) / df))


@pytest.mark.parametrize("df", [2.01, 4.0, 1e6, math.inf])
@pytest.mark.parametrize(
    ("means", "variances"),
    [([1.0], [3.0]), ([0.0, 1.0, -2.0], [1.0, 0.2, 5.0]), ([0.0, 300.0, 7.0], [1.0, 1e-4, 1e4])],
)
def test_every_quantity_agrees_with_scipy(df, means, variances):
    law = scipy_law(df, means, variances)
    means, variances = torch.tensor([means, variances], dtype=torch.float64).unsqueeze(-1)
    if len(means) == 1:
        p = HeteroscedasticPredictive(means[0], variances[0] / 3, 2 * variances[0] / 3, df=df)
    else:
        p = from_draws(means, variances, family_with(df))
    assert p.log_prob(0.5).item() == pytest.approx(np.log(law.pdf(0.5).mean()), abs=1e-9)
    assert p.cdf(0.5).item() == pytest.approx(law.cdf(0.5).mean(), rel=1e-10)
    lower, upper = p.interval(0.9)
    assert law.cdf(lower.item()).mean() == pytest.approx(0.05, rel=1e-9)
    assert law.sf(upper.item()).mean() == pytest.approx(0.05, rel=1e-9)

    quantiles = law.ppf(np.logspace(-24, math.log10(0.5), 100)[:, None])
    edges = np.unique([*quantiles.flat, *(2 * means.numpy().T - quantiles).flat, 0.5])

    def integral(function):
        def scaled(t):
            x = edges[:-1, None] + t * np.diff(edges)[:, None]
            return (function(x[..., None]) * np.diff(edges)[:, None]).sum(0)

        return integrate.fixed_quad(scaled, 0, 1, n=20)[0]

    crps = integral(lambda x: np.where(x < 0.5, law.cdf(x), law.sf(x)).mean(-1) ** 2)
    assert p.crps(0.5).item() == pytest.approx(crps, rel=1e-8)
    entropy = integral(lambda x: torch.special.entr(torch.tensor(law.pdf(x).mean(-1))).numpy())
    assert p.entropy().item() == pytest.approx(entropy, abs=1e-8)
    rounded = from_draws(means.float(), variances.float(), family_with(df))
    assert rounded.crps(0.5).item() == pytest.approx(crps, rel=1e-4)
    assert rounded.entropy().item() == pytest.approx(entropy, abs=1e-4)


@DFS
@KINDS
def test_quantiles_scores_and_entropy_have_the_right_gradients(kind, df):
    def quantities(means, variances, level):
        p = build(kind, df, means, variances)
        return torch.stack([p.icdf(level), *p.interval(0.8), p.crps(level), p.entropy()])

    level = torch.tensor([[0.02, 0.5, 0.9]], dtype=torch.float64)
    inputs = [part.clone().requires_grad_() for part in (*parameters((1, 3)), level)]
    assert gradcheck(quantities, inputs, fast_mode=True, atol=1e-7, rtol=1e-5)
    assert gradgradcheck(lambda m, v, q: build(kind, df, m, v).icdf(q), inputs, fast_mode=True)


@DFS
@KINDS
def test_the_extreme_levels_are_infinite_and_spoil_no_gradient(kind, df):
    means, variances = (part.requires_grad_() for part in map(torch.clone, parameters((1, 3))))
    quantiles = build(kind, df, means, variances).icdf(torch.tensor([0.0, 0.3, 1.0]))[0]
    assert quantiles[0] == -math.inf and quantiles[2] == math.inf
    assert all(g.isfinite().all() for g in torch.autograd.grad(quantiles[1], (means, variances)))


@DFS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e9, "mixed"])
def test_quantiles_converge_at_every_scale(scale, dtype, df):
    means, variances = parameters((20, 1))
    if scale == "mixed":
        scale = means.new_tensor([1e-6, 1e-2, 1e3, 1e9]).view(4, 1, 1)
    means, variances = (scale * means).to(dtype), (scale**2 * variances).to(dtype)
    level = torch.tensor([1e-20, 1e-6, 0.1, 0.4, 0.6, 0.99], dtype=dtype).view(-1, 1, 1)
    quantiles = from_draws(means, variances, family_with(df)).icdf(level)
    assert quantiles.dtype == dtype
    law, level = scipy_law(df, means.double(), variances.double()), level.double().numpy()
    x, eps = quantiles.double().unsqueeze(1).numpy(), 200 * torch.finfo(dtype).eps
    assert (law.cdf(x - eps * abs(x)).mean(1) <= level * (1 + eps)).all()
    assert (law.cdf(x + eps * abs(x)).mean(1) >= level * (1 - eps)).all()


def test_an_interval_keeps_a_tail_that_float32_would_round():
    p = HeteroscedasticPredictive(torch.zeros(1), torch.ones(1), torch.zeros(1))
    assert p.interval(1 - 2e-10)[1].item() == pytest.approx(stats.norm.isf(1e-10), rel=1e-5)


@DFS
@KINDS
def test_reparameterized_draws_move_as_their_quantiles_do(kind, df):
    inputs = [part.clone().requires_grad_() for part in parameters()]
    p = build(kind, df, *inputs)
    plain = p.sample((5,), seeded(), joint=False)
    draws = p.rsample((5,), seeded(), joint=False)
    assert p.has_rsample and not plain.requires_grad and torch.equal(draws, plain)
    quantiles = p.icdf(p.cdf(plain).detach())
    close(*(torch.autograd.grad(v.sum(), inputs, retain_graph=True) for v in (draws, quantiles)))
    levels = p.cdf(p.sample((500,), seeded())).detach()
    assert stats.kstest(levels.flatten().numpy(), "uniform").pvalue > 1e-3


@DFS
@KINDS
def test_expanding_and_pickling_keep_the_distribution(kind, df):
    p, y = build(kind, df, *parameters()), parameters()[0][1]
    for original, shape in (p, (3, 2)), (p.expand((5, 3, 2)), (5, 3, 2)):
        copy = pickle.loads(pickle.dumps(original))
        assert copy.batch_shape == copy.sample().shape == shape and copy.df == df
        close(copy.log_prob(y), p.log_prob(y).expand(shape))
        close(copy.variance, p.variance.expand(shape))


@DFS
@KINDS
def test_values_broadcast_and_torch_composes_the_predictive(kind, df):
    p, y = build(kind, df, *parameters()), parameters()[0][1]
    for value in y[0], y[:1], y[:, :1]:
        close(p.log_prob(value), p.log_prob(value.expand(3, 2)))
    close(distributions.Independent(p, 1).log_prob(y), p.log_prob(y).sum(-1))
    positive = distributions.TransformedDistribution(p, distributions.ExpTransform())
    close(positive.log_prob(y.exp()), p.log_prob(y) - y)
    assert positive.expand((4, 3, 2)).rsample((7,)).shape == (7, 4, 3, 2)
    mixed = distributions.MixtureSameFamily(distributions.Categorical(torch.ones_like(y)), p)
    close(mixed.log_prob(y[:, 0]), p.log_prob(y[:, :1]).exp().mean(-1).log())
    assert mixed.log_prob(mixed.sample((7,))).shape == (7, 3)


@DFS
@KINDS
def test_mode_and_divergence_are_exact_or_refused(kind, df):
    means, variances = parameters()
    p, normal = build(kind, df, means, variances), distributions.Normal(means[1], variances[1])
    if kind == "single":
        close(p.mode, means[0])
    else:
        with pytest.raises(NotImplementedError, match="median"):
            _ = p.mode
    other = HeteroscedasticPredictive(normal.mean, normal.variance, 0 * normal.variance)
    twin, divergence = distributions.Normal(p.mean, p.stddev), distributions.kl_divergence
    for q in normal, other:
        for pair, normals in ((p, q), (twin, normal)), ((q, p), (normal, twin)):
            if kind == "single" and df == math.inf:
                close(divergence(*pair), divergence(*normals))
            else:
                with pytest.raises(NotImplementedError, match="Estimate"):
                    divergence(*pair)


def test_members_of_different_families_are_refused():
    members = [build("single", df, *parameters()) for df in (4.0, math.inf)]
    with pytest.raises(ValueError, match="same likelihood"):
        from_members(torch.full((2,), 0.5), members)


@pytest.mark.parametrize("df", [2.1, 4.0])
def test_the_exact_student_t_density_has_no_gaps(df):
    m1, m2, v1, v2, c = parts = torch.tensor([3e3, 8.0, 50.0, 0.01, 0.2]).double()[:, None]
    p = GaussianOutputs(*parts, Link("exp", 0.0))
    y, z = torch.linspace(0.8, 1.2, 21).double(), torch.linspace(-8, 8, 20_001, dtype=m1.dtype)
    noise = torch.exp(-m2 - v2.sqrt() * z)
    means, variances = (m1 + c / v2.sqrt() * z) * noise, noise + (v1 - c**2 / v2) * noise**2
    density = torch.tensor(scipy_law(df, means, variances).pdf(y[:, None].numpy()))
    expected = density @ torch.softmax(-(z**2) / 2, 0)
    close(p.predictive(family_with(df)).log_prob(y[:, None]).flatten(), expected.log(), 1e-5)


@pytest.mark.parametrize("kind", ["single", "draws", "exact"])
def test_a_stored_predictive_needs_no_family(kind):
    p, y = build(kind, math.inf, *parameters()), parameters()[0][1]
    state = {name: value for name, value in vars(p).items() if name != "_family"}
    if kind != "single":
        built = state["_components"]
        state["_components"] = built.func if kind == "exact" else partial(Mixture, *built.args[:3])
    stored = object.__new__(HeteroscedasticPredictive)
    vars(stored).update(state)
    close(pickle.loads(pickle.dumps(stored)).crps(y), p.crps(y))
