"""Two ways to move a model's weights towards the posterior's mode, for training by evidence."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._inference.fit import Fit
from .._math.natural import mean_and_precision
from .._math.noise import GAUSSIAN, NoiseFamily
from .._network.batches import BatchFormat, Loader, aligned_targets
from .._network.calling import run
from .._network.inputs import to_device
from .loop import start_training

# Levenberg-Marquardt's initial damping, which is added to the prior precision.
_FIRST_DAMPING = 100.0
# One curvature serves at most this many accepted steps, and this many trial steps in all.
_STEPS_PER_CURVATURE = 15
_TRIES_PER_CURVATURE = 30
# A round of Adam runs whole epochs until it has taken at least this many steps.
_LEAST_ADAM_STEPS = 100


class Objective(NamedTuple):
    """The training loss ``sum(loss + (1 - share) log(tau) / 2) + sum(prior * weights^2) / 2``.

    ``tau`` is the predicted noise precision, and ``prior`` the prior precision. With ``share = 1``
    this is the negative log posterior. ``share = 1 - effective parameters / target values`` is a
    degrees-of-freedom correction, like the divisor ``N - P`` in least squares. It keeps the noise
    from shrinking to the training residuals.
    """

    prior: Tensor
    share: float = 1.0


class Problem:
    """The optimization problem: a model's loss on a loader, as a function of a weight vector.

    The vector holds the trainable ``weights`` in float64. ``form`` reads the loader's batches.
    """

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
        """Return the present weights as one float64 vector."""
        return torch.cat([weight.detach().flatten() for weight in self.weights]).double()

    @torch.no_grad()
    def assign(self, vector: Tensor) -> None:
        """Copy a vector into the model's weights."""
        for weight, part in zip(self.weights, vector.split(self.sizes)):
            weight.copy_(part.view_as(weight))

    def batches(self, share: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's summed loss, and its gradient in the weights.

        The loss is the negative log-likelihood plus ``(1 - share) / 2`` times the log noise
        precision. That term is a degrees-of-freedom correction, which ``share = 1`` turns off.
        """
        device = self.weights[0].device
        dtype = self.weights[0].dtype
        for _, batch in self.form.read(self.loader):
            eta = run(self.model, to_device(batch.x, device, dtype))
            mean, precision = mean_and_precision(eta.double())
            y, weight = aligned_targets(batch.y, batch.weight, mean)
            losses = self.family.loss(mean, precision, y) + 0.5 * (1 - share) * precision.log()
            if weight is not None:
                losses = weight * losses
            loss = losses.sum()
            grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
            yield loss.detach(), torch.cat([g.flatten() for g in grads]).double()

    def evaluate(self, vector: Tensor, objective: Objective) -> tuple[float, Tensor]:
        """Set the weights to ``vector``; return the objective over all batches and its gradient.

        A value that is not finite is returned as infinity.
        """
        self.assign(vector)
        gradient = objective.prior * vector
        total = 0.5 * gradient @ vector
        for loss, batch_gradient in self.batches(objective.share):
            total = total + loss
            gradient = gradient + batch_gradient
        value = float(total + 0 * gradient.sum())  # NaN if the gradient is not finite.
        if not math.isfinite(value):
            value = math.inf
        return value, gradient

    def repeats(self) -> bool:
        """Return whether two passes over the loader give one loss, as a line search needs."""
        self.model.eval()
        first = sum(float(loss) for loss, _ in self.batches(1.0))
        second = sum(float(loss) for loss, _ in self.batches(1.0))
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
        """Return a function that multiplies a vector by ``(H + prior + damping)^-1``."""
        posterior = fit.curvature.posterior(prior + self.damping, 1.0, torch.float64)
        return lambda vector: posterior.colour(posterior.whiten(vector.unsqueeze(0))).squeeze(0)

    def __call__(self, fit: Fit, objective: Objective, stalled: bool) -> None:
        """Take several damped Gauss-Newton steps on ``objective``, all with ``fit``'s curvature.

        ``stalled`` is not used. It is there to match the call of the Adam optimizer,
        ``AdamEpochs``.
        """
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
                slope = float(step @ change)
                if slope > 0:
                    pairs.append((step, change, slope))
                vector = vector + step
                value = new_value
                gradient = new_gradient
                accepted += 1
                if accepted == _STEPS_PER_CURVATURE:
                    break
                length = min(1.0, 1.5 * length)
                step = -length * _lbfgs_solve(solve, pairs, gradient)
            elif accepted:
                step = step / 3
                length = length / 3
            else:
                self.damping = min(4 * self.damping, 1e16)
                solve = self._solver(fit, objective.prior)
                step = -solve(gradient)

        if length > 0.25:
            self.damping *= 0.5
        else:  # The steps had to be shortened, which calls for more damping.
            self.damping *= 2.0
        problem.assign(vector)


def _lbfgs_solve(
    solve: Callable[[Tensor], Tensor], pairs: list[tuple[Tensor, Tensor, float]], gradient: Tensor
) -> Tensor:
    """Multiply the gradient by the L-BFGS inverse Hessian, using the two-loop recursion.

    ``solve`` applies the initial inverse Hessian. Each of ``pairs`` holds a step, the change of the
    gradient over it, and the inner product of the two.
    """
    factors = []
    for step, change, slope in reversed(pairs):
        factors.append(step @ gradient / slope)
        gradient = gradient - factors[-1] * change
    result = solve(gradient)
    for (step, change, slope), factor in zip(pairs, reversed(factors)):
        result = result + (factor - change @ result / slope) * step
    return result


class AdamEpochs:
    """Whole epochs of Adam, in training mode. The rate falls whenever the evidence stalls."""

    def __init__(self, problem: Problem, lr: float) -> None:
        self.problem = problem
        self.vector = problem.vector()
        self.n_batches = sum(1 for _ in problem.form.read(problem.loader))
        self.optimizer = torch.optim.Adam([self.vector], lr=lr, betas=(0.9, 0.99), fused=True)

    def __call__(self, fit: Fit, objective: Objective, stalled: bool) -> None:
        """Take one round of epochs. ``stalled`` says that the last round gained little evidence."""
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
