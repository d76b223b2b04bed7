"""A dense float64 reference that imports neither laplace_hetero nor its host.

It takes another route than the package: the loss is the exponential family's
``A(eta) - eta . (y, y^2)``, and every derivative is a dense one from autograd. Student-t noise
is torch's own distribution, and its Fisher is a quadrature of the scores.
"""

import copy
import itertools
import math

import numpy as np
import torch
from scipy import integrate, optimize, special, stats
from torch.autograd.functional import hessian, jacobian


def natural(f, link="exp", floor=0.0):
    f1, f2 = f.chunk(2, -1)
    positive = f2.exp() if link == "exp" else torch.logaddexp(f2, torch.zeros_like(f2))
    return torch.cat([f1, -(positive + floor) / 2], -1)


def mean_variance(eta):
    eta1, eta2 = eta.chunk(2, -1)
    return -eta1 / (2 * eta2), -1 / (2 * eta2)


def student_t(eta, df):
    mean, variance = mean_variance(eta)
    return torch.distributions.StudentT(df, mean, (variance * (df - 2) / df).sqrt())


def per_target(weight, shape):
    """Weights whose shape is a leading part of the targets' ``shape``, as one per target."""
    weight = torch.as_tensor(weight).double().flatten()
    return weight.repeat_interleave(math.prod(shape) // len(weight)).reshape(shape)


def losses(eta, y, df=None, weight=None):
    """The negative log density of each target, constant included, times its weight."""
    if weight is not None:
        weight = per_target(weight, y.shape)
        return weight * losses(eta, y.masked_fill(weight == 0, 0.0), df)
    if df is not None:
        return -student_t(eta, df).log_prob(y)
    eta1, eta2 = eta.chunk(2, -1)
    log_partition = -(eta1**2) / (4 * eta2) - torch.log(-2 * eta2) / 2 + math.log(2 * math.pi) / 2
    return log_partition - eta1 * y - eta2 * y**2


def fisher(eta, df=None, weight=None):
    """The Fisher ``(2K, 2K)`` of one position's outputs ``(2K,)``, with a weight per target."""
    mean, variance = mean_variance(eta)
    weight = torch.ones_like(mean) if weight is None else weight
    if df is None:
        return hessian(lambda e: (weight * losses(e, mean)).sum(), eta)
    # The trapezoid rule in u, where y = mean + scale * sinh(u), converges exponentially.
    u = torch.linspace(-20, 20, 801, dtype=eta.dtype).unsqueeze(-1)
    y = mean + (variance * (df - 2) / df).sqrt() * u.sinh()
    copies = eta.expand(len(u), -1).clone().requires_grad_()
    with torch.enable_grad():
        log_density = student_t(copies, df).log_prob(y)
        (scores,) = torch.autograd.grad(log_density.sum(), copies)
    mass = torch.softmax(log_density.detach() + u.cosh().log(), 0)
    scores = scores * (weight * mass).sqrt().repeat(1, 2)
    same_target = torch.eye(len(mean), dtype=eta.dtype).repeat(2, 2)
    return scores.T @ scores * same_target


class Reference:
    """A Laplace approximation over the parameters ``names``, or over all of them."""

    def __init__(self, model, names=None):
        self.model = copy.deepcopy(model).double().eval()
        named = dict(self.model.named_parameters())
        self.weights = {name: named[name].detach() for name in names or named}
        self.theta = torch.cat([weight.flatten() for weight in self.weights.values()])

    def outputs(self, theta, x):
        """The outputs as ``(positions, 2K)``."""
        parts = theta.split([weight.numel() for weight in self.weights.values()])
        weights = {name: p.view_as(w) for (name, w), p in zip(self.weights.items(), parts)}
        eta = torch.func.functional_call(self.model, weights, (x,))
        return eta.reshape(-1, eta.shape[-1])

    def loss(self, x, y, df=None, weight=None):
        eta = self.outputs(self.theta, x)
        return losses(eta, y.reshape(len(eta), -1), df, weight).sum().detach()

    def curvature(self, x, y, kind="ggn", df=None, weight=None):
        eta = self.outputs(self.theta, x).detach()
        y = y.reshape(len(eta), -1)
        weight = per_target(1.0 if weight is None else weight, y.shape)
        if kind == "ef":
            root = weight.sqrt()
            grads = jacobian(lambda t: losses(self.outputs(t, x), y, df, root).sum(-1), self.theta)
            return grads.T @ grads
        rows = jacobian(lambda t: self.outputs(t, x), self.theta)
        inner = [fisher(e, df, w) for e, w in zip(eta, weight)]
        return sum(row.T @ middle @ row for row, middle in zip(rows, inner))

    def kronecker(self, x, y):
        """Per weight tensor, the Kronecker product that has both partial traces of its block."""
        full, blocks, start = self.curvature(x, y), [], 0
        for weight in self.weights.values():
            own = slice(start, start := start + weight.numel())
            block = full[own, own].reshape(len(weight), -1, len(weight), weight[0].numel())
            left, right = torch.einsum("aibi->ab", block), torch.einsum("aiaj->ij", block)
            blocks.append(torch.kron(left, right) / left.trace())
        return blocks

    def evidence(
        self,
        x,
        y,
        curvature,
        prior,
        temperature=1.0,
        prior_mean=0.0,
        columns=...,
        df=None,
        weight=None,
    ):
        theta = self.theta[columns]
        prior = prior * torch.ones_like(theta)
        log_prior = torch.distributions.Normal(prior_mean, prior.rsqrt()).log_prob(theta).sum()
        volume = -torch.logdet((curvature / temperature + prior.diag()) / (2 * math.pi)) / 2
        return -self.loss(x, y, df, weight) / temperature + log_prior + volume

    def linearized(self, x, covariance, columns=slice(None)):
        """The mean, the noise, and the joint epistemic covariance of the flattened means."""
        mean, variance = mean_variance(self.outputs(self.theta, x).detach())
        rows = jacobian(lambda t: mean_variance(self.outputs(t, x))[0].flatten(), self.theta)
        return mean, variance, rows[:, columns] @ covariance @ rows[:, columns].T


def exact(f, rows, covariance, link, floor):
    """The three moments with ``f`` Gaussian, by a two-dimensional Gauss-Hermite rule.

    ``f`` is ``(N, 2K)``, and ``rows`` is its Jacobian ``(N, 2K, P)``.
    """
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(120))
    grid, weights = torch.cartesian_prod(nodes, nodes), torch.outer(weights, weights).flatten()
    weights = weights / weights.sum()
    f, rows = f.unflatten(1, (2, -1)).mT, rows.unflatten(1, (2, -1)).transpose(1, 2)
    scale = torch.linalg.cholesky(rows @ covariance @ rows.mT)
    means, variances = mean_variance(natural(f.unsqueeze(-2) + grid @ scale.mT, link, floor))
    mean = means.squeeze(-1) @ weights
    spread = (means.squeeze(-1) - mean.unsqueeze(-1)) ** 2
    return mean, variances.squeeze(-1) @ weights, spread @ weights


class WarpedReference:
    """Skewed Student-t noise behind an exponential that goes on straight, defined by quantiles."""

    def __init__(self, loc, scale, skew, df, center, slope, bend, low, high, floor):
        noise, angle = stats.t(df, scale=(1 - 2 / df) ** 0.5), math.atanh(skew)

        def rate(z):
            return slope * math.exp(bend * min(max(z, low), high))

        def unclipped(t):
            z = loc + scale * (math.sinh(math.asinh(t) + angle) - math.sinh(angle)) / math.cosh(
                angle
            )
            return center + integrate.quad(rate, 0, z, points=[low, high])[0]

        self.quantile = lambda level: max(floor, unclipped(noise.ppf(level)))
        self.cdf = lambda y: noise.cdf(optimize.brentq(lambda t: unclipped(t) - y, -1e3, 1e3))
        t = torch.linspace(-7, 7, 1401, dtype=torch.float64).sinh().numpy()
        self.values = torch.tensor(
            [max(floor, unclipped(value)) for value in t], dtype=torch.float64
        )
        self.masses = torch.tensor(noise.pdf(t) * (1 + t**2) ** 0.5 / 100)

    def moments(self):
        mean = self.masses @ self.values
        return [float(mean), float(self.masses @ (self.values - mean) ** 2)]

    def crps(self, y):
        pairs = self.masses @ (self.values - self.values[:, None]).abs() @ self.masses
        return float(self.masses @ (self.values - y).abs() - pairs / 2)


def integrated_walk_variance(distance, steps=2000):
    """The variance of the integral of a standard Brownian motion, from its covariance min(s, t)."""
    times = [distance * (step + 0.5) / steps for step in range(steps)]
    pairs = sum(time * (2 * (steps - step) - 1) for step, time in enumerate(times))
    return pairs * (distance / steps) ** 2


def skewed_log_likelihood(residual, variance, skew, df, side):
    """Of sinh-arcsinh Student-t noise; where ``side`` is -1 or 1, of its lower or upper tail."""
    law, angle = stats.t(df, scale=(1 - 2 / df) ** 0.5), np.arctanh(skew)
    u = residual / np.sqrt(variance) * np.cosh(angle) + np.sinh(angle)
    t = np.sinh(np.arcsinh(u) - angle)
    density = law.logpdf(t) + np.log((1 + t**2) / (1 + u**2) * np.cosh(angle) ** 2 / variance) / 2
    return np.select([side < 0, side > 0], [law.logcdf(t), law.logsf(t)], density)


def calibration(residuals, weight, level, s, parts, lean, side, least_noise, least_df):
    """The calibration of highest posterior density, by finite differences on NumPy arrays.

    Returns its noise, total variance, shift, skew, degrees of freedom and loss.
    """
    targets, shapes = len(level), 0 if lean is None else 3 * len(level)
    sizes = [targets, 1, parts.shape[-1], 1, shapes]
    centers = np.r_[level, 1, np.zeros(parts.shape[-1]), math.log(6 - least_df), np.zeros(shapes)]
    widths = np.repeat([1, 0.3, 1, 1.2, 0.4], sizes)

    def law(numbers):
        own, variation, factors, tail, asymmetry = np.split(numbers, np.cumsum(sizes[:-1]))
        noise = np.exp(own + variation * s) + least_noise
        total, shift, skew = noise + (parts * np.exp(factors)).sum(-1), 0 * s, 0 * s
        if shapes:
            move, offset, factor = asymmetry.reshape(3, targets)
            shift = move * noise**0.5
            skew = 0.9 * np.tanh(lean + factor * lean + offset) * noise / total
        return noise, total, shift, skew, least_df + math.exp(tail[0])

    def loss(numbers):
        _, total, shift, skew, df = law(numbers)
        fit = skewed_log_likelihood(residuals - shift, total, skew, df, side)
        fit = fit + (side == 0) * level / 2  # The density is in units of the first level.
        return (((numbers - centers) / widths) ** 2).sum() / 2 - (weight * fit).sum()

    best = optimize.minimize(loss, centers, method="BFGS")
    return *law(best.x), best.fun


def shrunk_correlation(z, weight):
    """Pair by pair, with residuals clipped at 4, and shrunk by its share of sampling error."""
    z, estimate, error = z.clip(-4, 4), np.zeros((z.shape[1],) * 2), 0.0
    for i, j in itertools.permutations(range(len(estimate)), 2):
        both = np.sqrt(weight[:, i] * weight[:, j])
        products = z[:, [i, j]].T * both @ z[:, [i, j]]
        estimate[i, j] = products[0, 1] / math.sqrt(products[0, 0] * products[1, 1])
        error += (1 - estimate[i, j] ** 2) ** 2 / np.count_nonzero(both)
    return estimate * max(0, 1 - error / (estimate**2).sum()) + np.eye(len(estimate))


def mean_correction(rows, residuals, precision, weight, held_out):
    """The step and the leave-one-out residuals, by one refit for each value and ridge.

    ``rows`` is the mean's Jacobian ``(N, K, P)``.
    """
    root = np.sqrt(weight * precision * ~held_out[:, None]).reshape(-1, 1)
    flat, y = rows.reshape(len(root), -1), residuals.ravel()

    def step(ridge, kept):
        u, values, v = np.linalg.svd((root * flat)[kept], full_matrices=False)
        return (root[:, 0] * y)[kept] @ u * (values / (values**2 + ridge)) @ v

    ridges, index = np.linalg.norm(root * flat, 2) ** 2 * np.logspace(-11, 1, 25), np.arange(len(y))
    left_out = np.array([[y[i] - flat[i] @ step(r, index != i) for i in index] for r in ridges])
    left_out = left_out.reshape(len(ridges), *residuals.shape)
    squares = (precision * residuals**2)[held_out]
    scale = np.sqrt(np.quantile(squares, 0.5, 0, method="lower") / precision)
    scores = (weight * stats.t.logpdf(left_out, 4, scale=scale))[:, held_out].sum((1, 2))
    shares = special.softmax(scores / 2)
    return shares @ [step(r, index) for r in ridges], np.tensordot(shares, left_out, 1)


def posterior_variance(seen, copies, query):
    """The variance of a linear model under a standard normal prior, after rows in unit noise."""
    rows = np.repeat(seen, copies, 0)
    return np.einsum(
        "ni,ij,nj->n", query, np.linalg.inv(np.eye(rows.shape[1]) + rows.T @ rows), query
    )


def stationary_covariance(spectrum):
    """The covariance of a periodic series whose power at frequency `f` is `spectrum[f]`."""
    steps = np.arange(len(spectrum))
    angles = 2 * np.pi * np.subtract.outer(steps, steps)[..., None] * steps / len(steps)
    return np.cos(angles) @ spectrum / len(steps)


def mahalanobis(known, query):
    """The squared distance of each query from the Gaussian of the known rows."""
    centred = query - known.mean(0)
    return np.einsum("ni,ij,nj->n", centred, np.linalg.inv(np.cov(known.T, bias=True)), centred)
