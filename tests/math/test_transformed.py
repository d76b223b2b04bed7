"""`prediction.transformed`: the same prediction in other units."""

import math
import pickle

import pytest
import reference
import torch
from helpers import close, fitted, mlp, problem, trained
from scipy import stats
from torch import nn
from torch.distributions import transforms

from laplace_hetero import HeteroscedasticPredictive, add_error_bars

EXP = transforms.ExpTransform()


def gaussian(df=math.inf):
    mean, noise, epistemic = torch.rand(3, 4, 2, dtype=torch.float64)
    return HeteroscedasticPredictive(mean, 0.1 + noise, epistemic, df=df)


def with_zeros():
    model, x = nn.Linear(1, 1), torch.randn(600, 1)
    y = (model(x).detach() + 0.5 + 0.5 * torch.randn(600, 1)).clamp(min=0)
    return add_error_bars(model, None, [(x, y)], bounds=(0, None)).predict_distribution(x[:4])


def of_laplace(method):
    model, x, y = problem(2)
    return fitted(model, x, y, prior_precision=30.0).predict_distribution(x[:4], method)


KINDS = {
    "Gaussian": gaussian,
    "Student-t": lambda: gaussian(4.0),
    "sampling": lambda: of_laplace("sampling"),
    "exact": lambda: of_laplace("exact"),
    "point mass": with_zeros,
}
kinds = pytest.mark.parametrize("kind", KINDS)


def moments(p):
    return p.mean, p.aleatoric_variance, p.epistemic_variance


def test_a_gaussians_exponential_is_log_normal():
    base = gaussian()
    p, y = base.transformed(EXP), torch.full((4, 2), 1.7, dtype=torch.float64)
    expected = reference.log_normal_split(*(part.numpy() for part in moments(base)))
    close(moments(p), tuple(map(torch.tensor, expected)), 1e-7)
    law = stats.lognorm(base.stddev.numpy(), scale=base.mean.exp().numpy())
    close(p.log_prob(y).numpy(), law.logpdf(1.7))
    close(p.cdf(y).numpy(), law.cdf(1.7))
    close(p.icdf(0.9999).numpy(), law.ppf(0.9999))
    close(p.entropy().numpy(), law.entropy())
    assert (p.cdf(-y) == 0).all() and (p.log_prob(-y) == -math.inf).all()


@kinds
def test_an_affine_transform_is_exact(kind):
    base = KINDS[kind]()
    scale = 2 + torch.arange(base.mean.shape[1])
    p, y = base.transformed(transforms.AffineTransform(5.0, scale)), base.mean + 0.3
    expected = 5 + scale * base.mean, *(scale**2 * part for part in moments(base)[1:])
    close(moments(p), expected, 1e-4)
    close(p.log_prob(5 + scale * y), base.log_prob(y) - scale.log(), 1e-4)
    close(p.crps(5 + scale * y), scale * base.crps(y), 5e-3)
    close(p.interval(0.9), tuple(5 + scale * end for end in base.interval(0.9)), 1e-5)


@kinds
def test_moments_quantiles_density_and_draws_are_of_one_distribution(kind):
    base = KINDS[kind]()
    p = base.transformed(transforms.ComposeTransform([transforms.AffineTransform(0, 0.4), EXP]))
    draws = p.sample((100_000,), joint=False)
    close(draws.mean(0), p.mean, 0.01)
    close(draws.var(0), p.variance, 0.1)
    close(p.icdf(0.95), (0.4 * base.icdf(0.95)).exp(), 1e-5)
    for level in 0.9, 0.9999:
        y = p.icdf(level)
        close(1 - p.cdf(y), torch.full_like(y, 1 - level), 0.01)
        close((p.cdf(1.002 * y) - p.cdf(0.998 * y)) / (0.004 * y), p.log_prob(y).exp(), 0.1)
    twin = pickle.loads(pickle.dumps(p.expand((3, *p.batch_shape))))
    close(twin.icdf(0.3)[1], p.icdf(0.3))
    assert twin.sample((2,)).shape == (2, 3, *p.batch_shape)


def test_a_transform_keeps_to_its_range():
    mean, variance = torch.tensor([[4.0]]), torch.tensor([[0.5]])
    square = HeteroscedasticPredictive(mean, variance, variance).transformed(
        transforms.PowerTransform(torch.tensor(2.0))
    )
    assert square.cdf(torch.zeros(1)) < 1e-9 and square.log_prob(torch.tensor([math.nan])).isnan()
    close(square.mean, mean**2 + 1, 1e-4)
    heavy = HeteroscedasticPredictive(-2 * mean, variance, variance, df=4)
    share = heavy.transformed(transforms.SigmoidTransform())
    assert share.icdf(1.0) <= 1 and share.df == 4


def test_a_square_that_turns_far_in_a_tail_keeps_its_probabilities():
    model, x = nn.Linear(1, 1), torch.randn(300, 1)
    y = model(x).detach() + 0.3 * torch.randn(300, 1)
    base = add_error_bars(model, None, [(x, y)]).predict_distribution(x[:3])
    steps = [transforms.AffineTransform(30.0, 1.0), transforms.PowerTransform(torch.tensor(2.0))]
    p, root = base.transformed(transforms.ComposeTransform(steps)), y[:3] + 30
    close(p.cdf(root.square()), base.cdf(y[:3]), 1e-3)
    close(p.log_prob(root.square()), base.log_prob(y[:3]) - (2 * root).log(), 1e-3)


def test_an_error_of_the_logarithm_scales_the_mean_also_with_rare_jumps():
    model, x = nn.Linear(1, 1), torch.randn(2000, 1)
    jumps = 2 * (torch.rand(2000, 1) < 0.03)
    y = model(x).detach() + 0.2 * torch.randn(2000, 1) + jumps - 0.06
    bars = add_error_bars(model, [(x[:1200], y[:1200])], [(x[1200:], y[1200:])])
    base = bars.predict_distribution(x[:20])
    p = base.transformed(EXP)
    close(p.epistemic_variance, p.mean.square() * base.epistemic_variance, 0.15)


def test_a_point_mass_keeps_its_probability():
    base = with_zeros()
    p = base.transformed(transforms.ComposeTransform([transforms.AffineTransform(0.3, 0.7), EXP]))
    close(p.log_prob(p.icdf(0.0)), base.log_prob(torch.zeros(4, 1)), 1e-5)


def test_a_network_for_standardized_logarithms_answers_in_the_original_units():
    x = torch.randn(2000, 2)
    logs = 3.5 + 0.8 * x[:, :1] + 0.7 * torch.randn(2000, 1)
    z = (logs - 3.5) / 1.06
    model = trained(mlp(2, width=8), x[:700], z[:700], 100)
    bars = add_error_bars(model, [(x[:700], z[:700])], [(x[700:1000], z[700:1000])])
    undo = transforms.ComposeTransform([transforms.AffineTransform(3.5, 1.06), EXP])
    p, true = bars.predict_distribution(x[1000:]).transformed(undo), 3.5 + 0.8 * x[1000:, :1]
    expected = (true + 0.7**2 / 2).exp()
    assert p.mean.mean() / expected.mean() == pytest.approx(1, abs=0.1)
    assert p.sample((300,)).mean() / p.mean.mean() == pytest.approx(1, abs=0.03)
    assert 0.7 < (p.aleatoric_variance / expected**2).median() / math.expm1(0.7**2) < 1.6


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (torch.exp, "must be an elementwise"),
        (transforms.SoftmaxTransform(), "must be an elementwise"),
        (transforms.AffineTransform(0.0, -1.0), "increasing"),
        (EXP.inv, "pass `bounds`"),
        (transforms.PowerTransform(torch.tensor(2.0)), "pass `bounds`"),
        (transforms.AffineTransform(torch.zeros(5, 1, 1, 1), 1.0), "broadcast"),
        (transforms.ComposeTransform([transforms.AffineTransform(0, 1e3), EXP]), "finite"),
    ],
)
def test_an_unsuitable_transform_is_refused(transform, message):
    with pytest.raises(ValueError, match=message):
        gaussian().transformed(transform)
