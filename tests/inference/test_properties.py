"""What holds for any data."""

from statistics import NormalDist

import torch
from helpers import EVERY, batches, build, close, fitted, observe, problem
from hypothesis import given, settings
from hypothesis import strategies as st

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

problems = st.builds(
    problem,
    targets=st.integers(1, 3),
    link=st.sampled_from(["exp", "softplus"]),
    floor=st.sampled_from([0.0, 0.1]),
    rows=st.integers(2, 20),
    seed=st.integers(0, 10**6),
)
pairs = st.sampled_from(EVERY)
methods = st.sampled_from(["linearized", "sampling", "exact"])


def epistemic(la, x):
    return la.predict_distribution(x).epistemic_variance


@given(problems, pairs, st.integers(1, 20))
def test_batch_size_and_row_order_do_not_matter(case, pair, size):
    """Kronecker factors too are sums over rows, and are multiplied only at the end."""
    model, x, y = case
    la, order = build(model, *pair), torch.randperm(len(x))
    la.fit(batches(x[order], y[order], size))
    close(observe(la, x), observe(fitted(model, x, y, *pair), x))


@given(problems, pairs, st.integers(0, 100))
def test_two_fits_equal_one(case, pair, cut):
    model, x, y = case
    cut = 1 + cut % (len(x) - 1)
    la = fitted(model, x[:cut], y[:cut], *pair)
    la.fit(batches(x[cut:], y[cut:]), override=False)
    close(observe(la, x), observe(fitted(model, x, y, *pair), x))


@given(problems, st.sampled_from([pair for pair in EVERY if pair[1] in ("diag", "full")]))
def test_more_rows_never_raise_the_epistemic_variance(case, pair):
    model, x, y = case
    query = 3 * torch.randn_like(x)
    fewer, more = fitted(model, x[1:], y[1:], *pair), fitted(model, x, y, *pair)
    assert (epistemic(more, query) <= epistemic(fewer, query) * (1 + 1e-10)).all()


def test_more_rows_can_raise_it_under_kron_and_lowrank():
    """Kron averages its input factor, and lowrank drops a direction to make room for another."""
    model, x, y = problem()
    query = 3 * torch.randn(200, 3).double()
    for pair, options in [
        (("last_layer", "kron"), {"prior_precision": 0.01}),
        (("all", "lowrank"), {"backend_kwargs": {"low_rank": 2}}),
    ]:
        fits = [fitted(model, x[:rows], y[:rows], *pair, **options) for rows in range(1, 14)]
        assert (torch.stack([epistemic(la, query) for la in fits]).diff(dim=0) > 1e-3).any()


@given(problems, pairs, st.floats(-4, 4), st.floats(1, 100))
def test_a_tighter_prior_never_raises_the_epistemic_variance(case, pair, exponent, factor):
    la, query = fitted(*case, *pair, prior_precision=10**exponent), 3 * torch.randn_like(case[1])
    wide = epistemic(la, query)
    la.prior_precision = factor * la.prior_precision
    assert (epistemic(la, query) <= wide * (1 + 1e-9)).all()


@settings(max_examples=100)
@given(problems, pairs, st.integers(-8, 8), st.integers(-8, 8), st.booleans())
def test_variances_are_sound_at_any_precision(case, pair, prior, noise, single):
    model, x, y = case
    model[2].link_fn, model[2].min_precision = "exp", 0.0
    with torch.no_grad():
        model[2].linear.bias.chunk(2)[1].fill_(noise * torch.tensor(10.0).log())
    if single:
        model, x = model.float(), x.float()
    la = fitted(model, x, y, *pair, prior_precision=10.0**prior)
    assert la.log_marginal_likelihood().isfinite()
    for variance in la(x, diagonal_output=True)[1:]:
        assert (variance.isfinite() & (variance >= 0)).all()


@given(problems, pairs, methods, st.floats(1e-6, 1 - 1e-6))
def test_icdf_inverts_cdf_and_the_parts_set_the_width(case, pair, method, level):
    result = fitted(*case, *pair, prior_precision=10.0).predict_distribution(case[1], method)
    close(result.cdf(result.icdf(level)), torch.full_like(result.mean, level))
    # A quantile's distance from the mean follows from the variance: exactly for a Gaussian, and
    # within Cantelli's bound for a mixture.
    variance = result.aleatoric_variance + result.epistemic_variance
    z = (result.icdf(level) - result.mean) / variance.sqrt()
    assert (-(((1 - level) / level) ** 0.5) <= z).all() and (
        z <= (level / (1 - level)) ** 0.5
    ).all()
    if method == "linearized":
        close(z, torch.full_like(z, NormalDist().inv_cdf(level)))
