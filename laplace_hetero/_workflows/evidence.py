"""Training in which the evidence sets the prior and says when to stop."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._host.registration import our_class
from .._network.batches import progress
from .._network.copies import unwrap
from .steps import FirstOrder, GaussNewton, Objective, Problem
from .training import restored_on_failure

_MOST_WEIGHTS_FOR_FULL = 3000
_LEAST_SHARE = 0.2
# A smaller gain in log evidence per target value counts as none.
_LEAST_GAIN = 0.002
_PATIENCE = {GaussNewton: 4, FirstOrder: 8}
# Added to both sides of MacKay's ratio, as a weak Gamma hyperprior would. Without it, an unused
# tensor's precision runs to infinity, and takes the epistemic variance to zero with it.
_HYPERPRIOR = 0.1
# A fit with fewer effective parameters may have taken a signal for noise before it could learn it.
# It gets a second start, whose first rounds hold the prior weak.
_SIMPLE_FIT, _WEAK_PRIOR, _WEAK_ROUNDS = 25, 0.01, 3


def choose_structure(requested: str, n_weights: int) -> str:
    """Return "full" or "kron"; "auto" takes the first if it is affordable in every round."""
    if requested not in ("auto", "full", "kron"):
        raise ValueError(
            f'`hessian_structure` must be "auto", "full" or "kron", not {requested!r}.'
        )
    if requested != "auto":
        return requested
    return "full" if n_weights <= _MOST_WEIGHTS_FOR_FULL else "kron"


def effective_parameters(la: Any) -> Tensor:
    """Return the sum of ``1 - prior * posterior variance`` over each parameter tensor."""
    twin, prior = la._clone(), la.prior_precision.detach().expand(len(la._sizes))
    twin.prior_precision = prior = prior.clone().requires_grad_()
    (variances,) = torch.autograd.grad(twin._log_det(), prior)
    return (prior.new_tensor(la._sizes) - prior.detach() * variances).clamp(min=0)


def _update_prior(la: Any) -> float:
    """Take one step of MacKay's fixed point, and return the number of effective parameters."""
    effective = effective_parameters(la)
    squares = torch.stack([part.square().sum() for part in la.mean.split(la._sizes)])
    la.prior_precision = (effective + _HYPERPRIOR) / (squares + _HYPERPRIOR)
    return float(effective.sum())


def train_by_evidence(
    model: nn.Module,
    train_loader: Iterable[Any],
    *,
    hessian_structure: str = "auto",
    max_rounds: int = 200,
    lr: float = 1e-2,
    progress_bar: bool = False,
    dict_key_x: str = "input_ids",
    dict_key_y: str = "labels",
) -> Any:
    """Train a model in place, and return its all-weights posterior at the best evidence seen.

    Each round moves the weights, fits the curvature, and sets one prior precision per parameter
    tensor by MacKay's fixed point. Training stops when the evidence no longer rises, so it needs
    no validation set. A result with few effective parameters gets a second start under a weaker
    prior, and the better evidence wins. Standardize inputs and targets first. After a failure or
    an interruption, the model is as it was.

    Parameters
    ----------
    model : nn.Module
        Returns natural parameters. Frozen parameters stay as they are, outside the posterior.
    train_loader : iterable
        Batches, as for ``fit``. It is read many times, and no batch is kept.
    hessian_structure : {"auto", "full", "kron"}
        ``"auto"`` is full up to 3,000 trainable weights. Full takes Gauss-Newton steps in
        evaluation mode. Kron takes Adam steps in training mode, and so does full if the loader's
        rows change from pass to pass.
    max_rounds : int
        The most rounds of each start.
    lr : float
        Adam's first learning rate. Gauss-Newton steps need none.
    progress_bar : bool
        Whether to show progress.
    dict_key_x, dict_key_y : str
        The keys of the inputs and the targets in mapping batches.

    Returns
    -------
    HeteroFullLaplace or HeteroKronLaplace
        Fitted at the model's new weights. Its ``history`` holds a dict per round of the winning
        start: ``log_evidence``, ``log_likelihood``, ``effective_parameters``, ``prior_precision``.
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
    la = our_class("all", structure)(model, dict_key_x=dict_key_x, dict_key_y=dict_key_y)
    with restored_on_failure(model), torch.inference_mode(False), torch.enable_grad():
        la._refit(train_loader)  # Bad data is refused here, before any step.
        problem = Problem(unwrap(model), la.params, train_loader, la._batches)
        newton = structure == "full" and problem.repeats()
        first_weights = problem.vector()

        def run(start: Any, held_rounds: int) -> Any:
            problem.assign(first_weights)
            step = GaussNewton(problem) if newton else FirstOrder(problem, lr)
            for _ in range(held_rounds):
                step(start, Objective(start._prior), False)
                start._refit(train_loader)
            rounds = progress(range(max_rounds), progress_bar, "Training by evidence (at most)")
            return _best_round(start, train_loader, step, rounds)

        fits = [run(la, 0)]
        if effective_parameters(fits[0]).sum() < _SIMPLE_FIT:
            la.prior_precision = _WEAK_PRIOR
            fits.append(run(la, _WEAK_ROUNDS))
        la = max(fits, key=lambda fit: float(fit.log_marginal_likelihood()))
        best = la._fitted().network.module
        kept = dict(chain(best.named_parameters(), best.named_buffers()))
        with torch.no_grad():
            for name, tensor in chain(
                problem.model.named_parameters(), problem.model.named_buffers()
            ):
                tensor.copy_(kept[name])
    return la


def _best_round(
    la: Any, loader: Iterable[Any], step: GaussNewton | FirstOrder, rounds: Iterable[int]
) -> Any:
    """Run rounds until the evidence stalls; return the best one's posterior, with the history."""
    values = la.n_obs * la.n_outputs // 2
    history: list[dict[str, Any]] = []
    best, best_evidence, mark, stalls, share = la, -math.inf, -math.inf, 0, 1.0
    for _ in rounds:
        step(la, Objective(la._prior, share), stalls > 0)
        la = la._clone()
        la._refit(loader)
        effective = _update_prior(la)
        share = max(_LEAST_SHARE, 1 - effective / values)
        evidence = float(la.log_marginal_likelihood())
        history.append(
            {
                "log_evidence": evidence,
                "log_likelihood": float(la.log_likelihood),
                "effective_parameters": effective,
                "prior_precision": la.prior_precision.tolist(),
            }
        )
        if evidence > best_evidence:
            best, best_evidence = la, evidence
        if evidence > mark + _LEAST_GAIN * values:
            mark, stalls = evidence, 0
        elif (stalls := stalls + 1) == _PATIENCE[type(step)]:
            break
    best.history = history
    return best
