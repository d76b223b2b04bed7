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


class MixtureReference:
    """Gaussians behind an exponential that goes on straight and is clipped, beside point masses.

    Its sums run over a fine grid of the Gaussians' own axis.
    """

    def __init__(self, weights, locs, scales, points, center, slope, bend, low, high, ends):
        self.points, self.ends, self.rest = points, ends, 1 - sum(points.values())
        z = np.linspace(-20, 20, 400_001)
        curve = integrate.cumulative_trapezoid(np.exp(bend * z.clip(low, high)), z, initial=0)
        self.unclipped = center + slope * (curve - curve[200_000])
        self.below = stats.norm.cdf(z[:, None], locs, scales) @ weights
        masses = stats.norm.pdf(z[:, None], locs, scales) @ weights * 1e-4
        values = np.r_[self.unclipped.clip(*ends), list(points)]
        order = values.argsort(kind="stable")
        self.values = values[order]
        self.masses = np.r_[self.rest * masses, list(points.values())][order]

    def cdf(self, y):
        own = 1.0 if y >= self.ends[1] else np.interp(y, self.unclipped, self.below)
        on_points = sum(chance for value, chance in self.points.items() if value <= y)
        return self.rest * own * (y >= self.ends[0]) + on_points

    def quantile(self, level):
        return self.values[self.masses.cumsum().searchsorted(level)]

    def moments(self):
        mean = self.masses @ self.values
        return [mean, self.masses @ (self.values - mean) ** 2]

    def crps(self, y):
        before = self.masses.cumsum() - self.masses / 2
        return self.masses @ (np.abs(self.values - y) - self.values * (2 * before - 1))

    def covariance(self, correlation):
        """That of two such values whose normal scores have this correlation."""
        z = np.linspace(-5, 5, 1001)
        values = self.quantile(stats.norm.cdf(z)) - self.moments()[0]
        law = stats.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]])
        return values @ law.pdf(np.stack(np.meshgrid(z, z), -1)) @ values * 1e-4


def integrated_walk_variance(distance, steps=2000):
    """The variance of the integral of a standard Brownian motion, from its covariance min(s, t)."""
    times = [distance * (step + 0.5) / steps for step in range(steps)]
    pairs = sum(time * (2 * (steps - step) - 1) for step, time in enumerate(times))
    return pairs * (distance / steps) ** 2


def mixture_log_likelihood(parameters, residual, rounding, posterior):
    """For parameters ``(15, ...)``, without the constant of a Gaussian."""
    log_scale, shift, spread = parameters[:3]
    logits, offsets, log_widths = np.split(parameters[3:], 3)
    weights = np.exp(logits) / np.exp(logits).sum(0)
    widest = np.reshape([0.7, 0.7, 1.5, 4.0], (4, *[1] * residual.ndim))
    shares = np.exp(log_widths).clip(0.7, widest) ** 2
    epistemic = posterior * shares / (weights * shares).sum(0)
    mean = np.exp(log_scale) * (np.sinh(shift) + (1 + spread) * np.sinh(offsets))
    std = np.sqrt(np.exp(2 * (log_scale + log_widths)) + rounding + epistemic)
    z = (residual - mean) / std
    return np.log((weights * np.exp(-(z**2) / 2) / std).sum(0))


def calibration(labels, weight, variation, center):
    """The calibration of highest posterior density for one target, by finite differences.

    Returns its parameters, the factors on their variation, and those on the epistemic parts.
    """
    law = stats.t(2, scale=0.3 / 2**0.5)

    def unpack(numbers):
        change, slopes, logs = np.split(numbers, [15, 19])
        return center + change, 1 + slopes[[0, 1, 2, 3, 3, 3, 3]], np.exp(logs)

    def loss(numbers):
        bias, factors, scales = unpack(numbers)
        parameters = bias[:, None] + np.pad(factors[:, None] * variation, ((0, 8), (0, 0)))
        fit = mixture_log_likelihood(parameters, *labels[:, :2].T, labels[:, 2:] @ scales)
        return (numbers[19:] ** 2).sum() / 2 - (weight * fit).sum() - law.logpdf(numbers[:19]).sum()

    return unpack(optimize.minimize(loss, np.zeros(17 + labels.shape[1]), method="L-BFGS-B").x)


def shrunk_correlation(z, weight):
    """Pair by pair, with residuals clipped at 4, and shrunk to the mean by the sampling error."""
    z, pairs, error = z.clip(-4, 4), {}, 0.0
    for i, j in itertools.permutations(range(z.shape[1]), 2):
        both = np.sqrt(weight[:, i] * weight[:, j])
        products = z[:, [i, j]].T * both @ z[:, [i, j]]
        pairs[i, j] = products[0, 1] / math.sqrt(products[0, 0] * products[1, 1])
        error += (1 - pairs[i, j] ** 2) ** 2 / np.count_nonzero(both)
    values, result = np.array(list(pairs.values())), np.eye(z.shape[1])
    kept = max(0, 1 - error / (len(values) * values.var()))
    for pair, value in pairs.items():
        result[pair] = values.mean() + kept * (value - values.mean())
    return result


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


def gaussian_process(kernel, y):
    """Return the best noise variance, each label's E[noise^2], and its density given the rest."""

    def surprise(logs):
        covariance = np.exp(logs[0]) * kernel + np.exp(logs[1]) * np.eye(len(y))
        return -stats.multivariate_normal(cov=covariance).logpdf(y)

    best = optimize.minimize(surprise, [0.0, -2.0], method="Nelder-Mead")
    signal, noise = np.exp(best.x)
    covariance = signal * kernel + noise * np.eye(len(y))
    gain = noise * np.linalg.inv(covariance)
    densities = []
    for row in range(len(y)):
        rest = np.arange(len(y)) != row
        slopes = np.linalg.solve(covariance[rest][:, rest], covariance[rest, row])
        variance = covariance[row, row] - slopes @ covariance[rest, row]
        densities.append(stats.norm.pdf(y[row], slopes @ y[rest], np.sqrt(variance)))
    return noise, (gain @ y) ** 2 + noise * (1 - np.diag(gain)), np.array(densities)


def log_normal_split(mean, noise, epistemic):
    """Return the mean and both variances of exp(y), by the law of total variance."""
    expected = np.exp(mean + (noise + epistemic) / 2)
    between = expected**2 * np.expm1(epistemic)
    return expected, expected**2 * np.expm1(noise + epistemic) - between, between
