"""Two ways to move a model's weights towards the posterior's mode, for training by evidence."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._inference.fit import Fit
from .._math.natural import mean_and_precision
from .._math.noise import GAUSSIAN, NoiseFamily
from .._network.batches import BatchFormat, Loader, observed
from .._network.calling import run
from .._network.inputs import to_device
from .loop import start_training

_FIRST_DAMPING = 100.0
_STEPS_PER_CURVATURE = 15
_TRIES_PER_CURVATURE = 30
_LEAST_ADAM_STEPS = 100


class Objective(NamedTuple):
    """``sum(loss + (1 - share) log(tau) / 2) + sum(prior * weights^2) / 2``.

    With ``share = 1`` this is the negative log posterior. The evidence also charges a higher
    precision for the curvature it adds, and ``share = 1 - effective parameters / values`` stands
    in for that charge, as the divisor ``N - P`` does in least squares.
    """

    prior: Tensor
    share: float = 1.0


class Problem:
    """A model's trainable weights as one float64 vector, and the loss of a loader's batches."""

    def __init__(
        self,
        model: nn.Module,
        weights: list[Tensor],
        loader: Loader,
        form: BatchFormat,
        family: NoiseFamily = GAUSSIAN,
    ) -> None:
        self.model = model
        self.weights = weights
        self.loader = loader
        self.form = form
        self.family = family
        self.sizes = [weight.numel() for weight in weights]

    def vector(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights]).double()

    @torch.no_grad()
    def assign(self, vector: Tensor) -> None:
        for weight, part in zip(self.weights, vector.split(self.sizes)):
            weight.copy_(part.view_as(weight))

    def batches(self, share: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's summed loss and its gradient."""
        device = self.weights[0].device
        dtype = self.weights[0].dtype
        for _, batch in self.form.read(self.loader):
            eta = run(self.model, to_device(batch.x, device, dtype))
            mean, precision = mean_and_precision(eta.double())
            y, weight = observed(batch.y, batch.weight, mean)
            losses = self.family.loss(mean, precision, y) + 0.5 * (1 - share) * precision.log()
            loss = (losses if weight is None else weight * losses).sum()
            grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
            yield loss.detach(), torch.cat([g.flatten() for g in grads]).double()

    def evaluate(self, vector: Tensor, objective: Objective) -> tuple[float, Tensor]:
        """Move to ``vector``; return the objective over one pass (inf if NaN) and its gradient."""
        self.assign(vector)
        gradient = objective.prior * vector
        total = 0.5 * gradient @ vector
        for loss, more in self.batches(objective.share):
            total = total + loss
            gradient = gradient + more
        value = float(total + 0 * gradient.sum())
        return value if math.isfinite(value) else math.inf, gradient

    def repeats(self) -> bool:
        """Whether two passes give the same loss, which a line search needs."""
        self.model.eval()
        first, second = (sum(float(loss) for loss, _ in self.batches(1.0)) for _ in range(2))
        return math.isclose(first, second, rel_tol=100 * torch.finfo(self.weights[0].dtype).eps)


class GaussNewton:
    """Levenberg-Marquardt steps, in evaluation mode.

    A curvature costs far more than a gradient, so each one serves several steps, and L-BFGS
    corrects it in between.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.damping = _FIRST_DAMPING

    def _solver(self, fit: Fit, prior: Tensor) -> Callable[[Tensor], Tensor]:
        posterior = fit.curvature.posterior(prior + self.damping, 1.0, torch.float64)
        return lambda vector: posterior.colour(posterior.whiten(vector.unsqueeze(0))).squeeze(0)

    def __call__(self, fit: Fit, objective: Objective, stalled: bool) -> None:
        problem = self.problem
        problem.model.eval()
        vector = problem.vector()
        value, gradient = problem.evaluate(vector, objective)
        solve = self._solver(fit, objective.prior)
        pairs: list[tuple[Tensor, Tensor, float]] = []
        step = -solve(gradient)
        length = 1.0
        accepted = 0
        for _ in range(_TRIES_PER_CURVATURE):
            new_value, new_gradient = problem.evaluate(vector + step, objective)
            if new_value < value:
                change = new_gradient - gradient
                if (slope := float(step @ change)) > 0:
                    pairs.append((step, change, slope))
                vector = vector + step
                value = new_value
                gradient = new_gradient
                if (accepted := accepted + 1) == _STEPS_PER_CURVATURE:
                    break
                length = min(1.0, 1.5 * length)
                step = -length * _corrected(solve, pairs, gradient)
            elif accepted:
                step = step / 3
                length = length / 3
            else:
                self.damping = min(4 * self.damping, 1e16)
                solve = self._solver(fit, objective.prior)
                step = -solve(gradient)
        self.damping *= 0.5 if length > 0.25 else 2.0  # Steps that were cut short call for more.
        problem.assign(vector)


def _corrected(
    solve: Callable[[Tensor], Tensor], pairs: list[tuple[Tensor, Tensor, float]], gradient: Tensor
) -> Tensor:
    """Apply the L-BFGS update of the inverse ``solve``, by its two-loop recursion."""
    factors = []
    for step, change, slope in reversed(pairs):
        factors.append(step @ gradient / slope)
        gradient = gradient - factors[-1] * change
    result = solve(gradient)
    for (step, change, slope), factor in zip(pairs, reversed(factors)):
        result = result + (factor - change @ result / slope) * step
    return result


class FirstOrder:
    """Whole epochs of Adam, in training mode. The rate falls whenever the evidence stalls."""

    def __init__(self, problem: Problem, lr: float) -> None:
        self.problem = problem
        self.vector = problem.vector()
        self.n_batches = sum(1 for _ in problem.form.read(problem.loader))
        self.optimizer = torch.optim.Adam([self.vector], lr=lr, betas=(0.9, 0.99), fused=True)

    def __call__(self, fit: Fit, objective: Objective, stalled: bool) -> None:
        problem = self.problem
        steps = 0
        if stalled:
            self.optimizer.param_groups[0]["lr"] *= 0.7
        decay = objective.prior / fit.totals.n_values
        # One divisor for all batches, so that a row's weight counts across them too.
        per_value = self.n_batches / fit.totals.n_values
        start_training(problem.model)
        for _ in range(_LEAST_ADAM_STEPS):
            for _, gradient in problem.batches(objective.share):
                self.vector.grad = gradient * per_value + decay * self.vector
                self.optimizer.step()
                problem.assign(self.vector)
                steps += 1
            if steps >= _LEAST_ADAM_STEPS:
                break
        if not self.vector.isfinite().all():
            raise ValueError("Training diverged. Lower `lr`, or standardize inputs and targets.")
