"""Hessian structures side by side, on one trained model."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._host.registration import our_class
from .._math.natural import check_sign, match_targets, mean_and_precision
from .._math.predictive import HeteroscedasticPredictive, check_level
from .._network.batches import BatchFormat, Inputs, progress, repeatable, to_device
from .._network.copies import snapshot
from .._network.network import working_dtype
from .._network.prediction import TooWideError
from .._network.running import isolated
from .report import Comparison

_DEFAULT = [
    *(("last_layer", structure) for structure in ("diag", "kron", "full")),
    *(("all", structure) for structure in ("diag", "kron", "lowrank", "full")),
]
# Arguments of `Laplace(...)` that only one subset or structure takes.
_ONLY_FOR = {
    "subnetwork_indices": "subnetwork",
    "last_layer_name": "last_layer",
    "feature_reduction": "last_layer",
    "damping": "kron",
    "backend_kwargs": "lowrank",
}
_PRIOR_STEPS = 300
Predict = Callable[[Inputs], HeteroscedasticPredictive]


def compare_structures(
    model: nn.Module,
    train_loader: Iterable[Any],
    test_loader: Iterable[Any],
    structures: Sequence[tuple[str, str]] | None = None,
    *,
    level: float = 0.9,
    max_full_weights: int = 10_000,
    progress_bar: bool = False,
    **laplace_options: Any,
) -> Comparison:
    """Fit several posteriors on one trained model, and score their linearized predictives.

    Each gets one prior precision, tuned by evidence. The first row is the model alone (the MAP).
    A posterior that is too large gets a row with the reason. The model is left as it is.

    Parameters
    ----------
    model : nn.Module
        Trained; returns natural parameters.
    train_loader, test_loader : iterable
        Batches, as for ``fit``.
    structures : sequence of (subset_of_weights, hessian_structure), optional
        By default, every structure over the last layer and over all trainable weights.
    level : float
        The mass of the intervals whose coverage and width are reported.
    max_full_weights : int
        A full posterior over more weights than this is skipped, since its time grows with their
        cube. The last layer is limited by memory alone.
    progress_bar : bool
        Whether to show progress.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``backend`` or ``subnetwork_indices``. Each
        goes to the posteriors that take it.
    """
    check_level(level)
    if structures is None:
        frozen = not any(weight.requires_grad for weight in model.parameters())
        structures = [pair for pair in _DEFAULT if pair[0] == "last_layer" or not frozen]
    if any(isinstance(pair, str) or len(pair) != 2 for pair in structures):
        raise ValueError('`structures` must hold pairs, such as [("last_layer", "kron")].')
    classes = [our_class(*pair) for pair in structures]
    train_loader, test_loader = repeatable(train_loader), repeatable(test_loader)
    keys = zip(("dict_key_x", "dict_key_y"), BatchFormat())
    form = BatchFormat(*(laplace_options.get(name, default) for name, default in keys))

    def score(predict: Predict) -> dict[str, float]:
        return _scores(predict, form.labelled(test_loader), level)

    rows: list[dict[str, Any]] = [{"subset": "none", "structure": "MAP"} | score(_map(model))]
    for pair, cls in progress(list(zip(structures, classes)), progress_bar, "Structures"):
        rows.append(dict(zip(("subset", "structure"), pair)))
        options = {k: v for k, v in laplace_options.items() if _ONLY_FOR.get(k, pair[0]) in pair}
        try:
            la = cls(model, **options)
            if pair[1] == "full" and pair[0] != "last_layer":
                _check_affordable(sum(la._sizes), max_full_weights)
            rows[-1] |= _fit(la, train_loader) | score(la.predict_distribution)
        except (MemoryError, torch.OutOfMemoryError, TooWideError) as error:
            rows[-1]["reason"] = str(error)
        la = None  # Free this curvature before the next one asks for room.
    return Comparison(rows, level)


def _check_affordable(size: int, limit: int) -> None:
    if size > limit:
        raise MemoryError(
            f"A full posterior over {size:,} weights exceeds `max_full_weights` = {limit:,}."
        )


def _map(model: nn.Module) -> Predict:
    """Return the model's own prediction, which has no epistemic variance."""
    weights: list[Tensor] = list(model.parameters())
    with torch.inference_mode(False):
        module, dtype = snapshot(model), working_dtype(weights)

    def predict(x: Inputs) -> HeteroscedasticPredictive:
        with isolated(weights[0].device) as run:
            eta = run(module, to_device(x, weights[0].device)).to(dtype)
        check_sign(eta)
        mean, precision = mean_and_precision(eta)
        return HeteroscedasticPredictive(mean, 1 / precision, torch.zeros_like(mean))

    return predict


def _fit(la: Any, loader: Iterable[Any]) -> dict[str, float]:
    start = time.perf_counter()
    la.fit(loader)
    la.optimize_prior_precision(n_steps=_PRIOR_STEPS)
    la._posterior  # noqa: B018 (its factorization belongs to the fit's time)
    curvature = la._fitted().curvature
    stored = [part for part in (*curvature.sums, curvature.basis) if part is not None]
    return {
        "log_evidence": float(la.log_marginal_likelihood()),
        "prior_precision": float(la.prior_precision),
        "fit_seconds": time.perf_counter() - start,
        "n_weights": curvature.size,
        "megabytes": sum(part.nbytes for part in stored) / 1e6,
    }


@torch.no_grad()
def _scores(
    predict: Predict, batches: Iterable[tuple[Inputs, Tensor]], level: float
) -> dict[str, float]:
    """Average each score over the rows and targets."""
    sums: Any = Counter()
    count, seconds = 0, 0.0
    for x, y in batches:
        start = time.perf_counter()
        prediction = predict(x)
        seconds += time.perf_counter() - start
        y = match_targets(y, prediction.mean.shape).to(prediction.mean)
        lower, upper = prediction.interval(level)
        each = {
            "log_likelihood": prediction.log_prob(y),
            "crps": prediction.crps(y),
            "rmse": (prediction.mean - y).square(),
            "coverage": (lower <= y) & (y <= upper),
            "width": upper - lower,
            "epistemic_share": prediction.epistemic_variance / prediction.variance,
        }
        sums.update({name: float(values.double().sum()) for name, values in each.items()})
        count += y.numel()
    means = {name: total / count for name, total in sums.items()}
    return means | {"rmse": means["rmse"] ** 0.5, "predict_seconds": seconds}
