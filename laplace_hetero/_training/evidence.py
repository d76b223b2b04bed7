"""Training by evidence: the marginal likelihood sets the prior precisions and the time to stop."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from laplace.likelihoods import Likelihood
from torch import nn

from .._host.base import HeteroLaplace
from .._host.likelihood import NAME
from .._host.registration import our_class
from .._inference.fit import Fit
from .._inference.fitted_model import FittedModel
from .._inference.fitting import fit_curvature
from .._inference.prior import Prior
from .._math.memory import advising
from .._network.batches import Loader, progress
from .._network.calling import standard_modes
from .._warnings import ConvergenceWarning
from .loop import restored_on_failure, training_copy
from .steps import AdamEpochs, GaussNewton, Objective, Problem

# The most weights for which "auto" takes a full curvature, which is factored in every round.
_MOST_WEIGHTS_FOR_FULL = 3000
# The floor of the `Objective`'s degrees-of-freedom factor, which must stay positive.
_LEAST_SHARE = 0.2
# Adam's learning rate when a trained model is trained further.
_LATER_RATE = 2e-3
# A smaller gain in log evidence per target value counts as none.
_LEAST_GAIN = 0.002
# Training stops after this many rounds in a row without a gain.
_PATIENCE = {GaussNewton: 4, AdamEpochs: 8}
# Added to both sides of MacKay's ratio, as a weak Gamma hyperprior would. Without it, an unused
# tensor's precision runs to infinity, and takes the epistemic variance to zero with it.
_HYPERPRIOR = 0.1
# A fit with fewer effective parameters may have taken a signal for noise before it could learn it.
# It gets a second start, whose first rounds hold the prior weak.
_SIMPLE_FIT = 25
_WEAK_PRIOR = 0.01
_WEAK_ROUNDS = 3


def choose_structure(requested: str, n_weights: int) -> str:
    """Return the Hessian structure to train with. "auto" is "full" for few weights, else "kron"."""
    if requested not in ("auto", "full", "kron"):
        raise ValueError(
            f'`hessian_structure` must be "auto", "full" or "kron", not {requested!r}.'
        )
    if requested != "auto":
        return requested
    return "full" if n_weights <= _MOST_WEIGHTS_FOR_FULL else "kron"


def _mackay_step(fitted: FittedModel) -> tuple[FittedModel, float]:
    """Update each parameter tensor's prior precision by one step of MacKay's fixed point.

    Return the updated model, and the effective number of parameters before the step.
    """
    fitted = fitted.with_prior(fitted.prior.precision.expand(len(fitted.sizes)))
    effective = fitted.effective_parameters()
    squares = fitted.prior.group_sums(fitted.prior_offset().square(), fitted.sizes)
    precision = (effective + _HYPERPRIOR) / (squares + _HYPERPRIOR)
    return fitted.with_prior(precision.to(fitted.fit.network.dtype)), float(effective.sum())


def _share(fitted: FittedModel, effective: float) -> float:
    """Return the degrees-of-freedom factor ``1 - effective parameters / labels``, at least 0.2.

    The training loss uses it to keep the predicted noise from shrinking to the training residuals.
    """
    return max(_LEAST_SHARE, 1 - effective / fitted.fit.totals.n_values)


class _Run(NamedTuple):
    """The result of one run of training by evidence, from one initial prior.

    ``best`` is the model of the round with the highest evidence, and ``history`` has a record of
    each round. ``converged`` says whether the evidence stopped rising before the rounds ran out.
    """

    best: FittedModel
    history: list[dict[str, float | list[float]]]
    converged: bool


@advising('Use narrower layers, freeze the widest, or take hessian_structure="kron" for "full".')
def train_by_evidence(
    model: nn.Module,
    train_loader: Loader,
    *,
    hessian_structure: str = "auto",
    max_rounds: int = 200,
    lr: float = 1e-2,
    progress_bar: bool = False,
    dict_key_x: str = "input_ids",
    dict_key_y: str = "labels",
    dict_key_weight: str | None = None,
    likelihood: Likelihood | str = NAME,
) -> HeteroLaplace:
    """Train a model in place, and return its all-weights posterior at the best evidence seen.

    Each round moves the weights, fits the curvature, and sets one prior precision per parameter
    tensor by MacKay's fixed point. Training stops when the evidence no longer rises, so it needs
    no validation set. Standardize inputs and targets first. After a failure or an interruption,
    the model is as it was.

    Parameters
    ----------
    model : nn.Module
        Returns natural parameters. Frozen parameters stay as they are, outside the posterior.
    train_loader : iterable
        Batches, as for ``fit``. It is read many times, and no batch is kept.
    hessian_structure : {"auto", "full", "kron"}
        ``"auto"`` is full up to 3,000 trainable weights, and kron beyond. The structure also
        decides how the weights are moved; see the notes.
    max_rounds : int
        The most rounds of each start. If the evidence is still rising then, a warning says so.
    lr : float
        Adam's first learning rate. Gauss-Newton steps need none.
    progress_bar : bool
        Whether to show progress.
    dict_key_x : str
        The key of the inputs in mapping batches.
    dict_key_y : str
        The key of the targets in mapping batches.
    dict_key_weight : str, optional
        The key of the targets' weights in mapping batches.
    likelihood : str or StudentTLikelihood
        The distribution of the noise, as in ``Laplace(...)``.

    Returns
    -------
    HeteroFullLaplace or HeteroKronLaplace
        Fitted at the model's new weights. Its ``history`` holds a dict per round of the winning
        start: ``log_evidence``, ``log_likelihood``, ``effective_parameters``, ``prior_precision``.

    Notes
    -----
    There are two routes. With a full curvature, a round is several Levenberg-Marquardt (damped
    Gauss-Newton) steps in evaluation mode, which share that curvature and are corrected by L-BFGS.
    Large batches are fastest there. With Kronecker factors, a round is whole epochs of Adam in
    training mode. A full curvature takes Adam steps too if two passes over the loader give
    different losses, as under ``drop_last`` with shuffling. Either route runs in one process, and
    stops once a few rounds in a row gain little evidence.

    On few rows, the first prior can flatten the network before it has learned the signal. So a
    result with fewer than 25 effective parameters gets a second start from the same first weights,
    under a weaker prior. The start with the better evidence wins.

    The result has one prior precision per parameter tensor. Do not call
    ``optimize_prior_precision()`` on it, which would replace them with one value.
    """
    if isinstance(train_loader, Iterator):
        raise ValueError(
            "`train_loader` is used up after one pass, and training takes many. Pass a DataLoader "
            "or a list of batches."
        )
    if max_rounds < 1 or not 0 < lr < math.inf:
        raise ValueError(f"`max_rounds` and `lr` must be positive, not {max_rounds} and {lr}.")
    size = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if not size:
        raise ValueError("Every parameter is frozen. Unfreeze some, or only fit `Laplace(...)`.")
    structure = choose_structure(hessian_structure, size)
    la = our_class("all", structure)(
        model,
        likelihood,
        dict_key_x=dict_key_x,
        dict_key_y=dict_key_y,
        dict_key_weight=dict_key_weight,
    )
    _train(la, train_loader, max_rounds, lr, progress_bar, None)
    return la


def continue_training(la: HeteroLaplace, loader: Loader, max_rounds: int) -> None:
    """Train a result of ``train_by_evidence`` on other rows, from its weights and its prior."""
    history = la.history
    _train(la, loader, max_rounds, _LATER_RATE, False, la.fitted_model.prior)
    la.history = history + la.history


def _train(
    la: HeteroLaplace, loader: Loader, max_rounds: int, lr: float, show: bool, prior: Prior | None
) -> None:
    """Train ``la``'s model in place, and give ``la`` the posterior of the best round.

    With a ``prior``, this continues an earlier training: there is then no second attempt under a
    weaker prior, and no warning if the rounds run out.
    """
    model = la.model
    approximation = la.approximation
    refit = partial(fit_curvature, model, loader, approximation)
    with standard_modes(la.params[0].device, grad=True), restored_on_failure(model):
        # Bad data is refused here, before any step.
        first = FittedModel(refit(), prior or Prior(la.prior_precision, la.prior_mean))
        twin = training_copy(model, approximation.batches, first.fit.network.example())
        problem = Problem(twin, la.params, loader, first.network.batches, approximation.family)
        newton = approximation.structure == "full" and problem.repeats()
        first_weights = problem.vector()
        share = 1.0
        if prior is not None:
            share = _share(first, float(first.effective_parameters().sum()))

        def run(start: FittedModel, held_rounds: int) -> _Run:
            """Train from the initial weights, holding ``start``'s prior for ``held_rounds``.

            After those rounds, each round updates the prior too.
            """
            problem.assign(first_weights)
            step = GaussNewton(problem) if newton else AdamEpochs(problem, lr)
            for _ in range(held_rounds):
                step(start.fit, Objective(start.precision), False)
                start = replace(start, fit=refit())
            return _best_round(start, refit, step, max_rounds, show, share)

        runs = [run(first, 0)]
        if prior is None and runs[0].best.effective_parameters().sum() < _SIMPLE_FIT:
            runs.append(run(first.with_prior(_WEAK_PRIOR * first.prior.precision), _WEAK_ROUNDS))
        winner = max(runs, key=lambda run: float(run.best.log_evidence()))
        if prior is None and not winner.converged:
            warnings.warn(
                f"The evidence had not settled after {max_rounds} rounds. Raise `max_rounds`.",
                ConvergenceWarning,
                stacklevel=3,
            )

        best = winner.best.fit.network.module
        best_tensors = dict(chain(best.named_parameters(), best.named_buffers()))
        with torch.no_grad():
            for name, tensor in chain(twin.named_parameters(), twin.named_buffers()):
                tensor.copy_(best_tensors[name])
    la.fitted_model = winner.best
    la.history = winner.history


def _best_round(
    fitted: FittedModel,
    refit: Callable[[], Fit],
    step: GaussNewton | AdamEpochs,
    max_rounds: int,
    show: bool,
    share: float,
) -> _Run:
    """Alternate weight steps, curvature fits and prior updates until the evidence stops rising.

    ``refit`` fits the curvature at the present weights, and ``share`` is the first round's
    degrees-of-freedom correction of the loss, ``1 - effective parameters / labels``. The result has
    the model of the round with the highest evidence.
    """
    values = fitted.fit.totals.n_values
    history: list[dict[str, float | list[float]]] = []
    best = fitted
    best_evidence = -math.inf
    evidence_at_last_gain = -math.inf
    stalls = 0
    for _ in progress(range(max_rounds), show, "Training by evidence (at most)"):
        step(fitted.fit, Objective(fitted.precision, share), stalls > 0)
        fitted, effective = _mackay_step(replace(fitted, fit=refit()))
        share = _share(fitted, effective)
        evidence = float(fitted.log_evidence())
        history.append(
            {
                "log_evidence": evidence,
                "log_likelihood": fitted.log_likelihood,
                "effective_parameters": effective,
                "prior_precision": fitted.prior.precision.tolist(),
            }
        )

        if evidence > best_evidence:
            best = fitted
            best_evidence = evidence
        if evidence > evidence_at_last_gain + _LEAST_GAIN * values:
            evidence_at_last_gain = evidence
            stalls = 0
        else:
            stalls += 1
            if stalls == _PATIENCE[type(step)]:
                return _Run(best, history, True)
    return _Run(best, history, False)
