"""``compare_structures``: fits several Hessian structures on one trained model, and scores them."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from laplace.likelihoods import Likelihood
from torch import nn

from .._calibration.defaults import OPTIONS
from .._calibration.trained import add_error_bars
from .._host.base import HeteroLaplace
from .._host.likelihood import NAME, as_likelihood
from .._host.registration import our_class
from .._inference.choices import ONLY_FOR
from .._inference.fitted_model import FittedModel
from .._inference.predictor import TooWideError
from .._inference.prior_search import maximize_evidence
from .._math.arguments import check_level
from .._math.natural import check_sign, mean_and_precision, widened
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import BatchFormat, Loader, progress, repeatable
from .._network.calling import accept_mappings, run, standard_modes
from .._network.copies import snapshot
from .._network.inputs import Inputs, to_device
from .._network.precision import half_dtype
from .._structures.base import InaccurateError
from .predictors import PredictedBatch, Predicts, held_out_predictions
from .report import Comparison, Row

_DEFAULT = [
    *(("last_layer", structure) for structure in ("diag", "kron", "full")),
    *(("all", structure) for structure in ("diag", "kron", "lowrank", "full")),
]


def compare_structures(
    model: nn.Module,
    train_loader: Loader,
    test_loader: Loader,
    structures: Sequence[tuple[str, str]] | None = None,
    *,
    val_loader: Loader | None = None,
    level: float = 0.9,
    max_full_weights: int = 10_000,
    progress_bar: bool = False,
    likelihood: Likelihood | str = NAME,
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
        Batches, as for ``fit``. The scores are weighted means.
    structures : sequence of (subset_of_weights, hessian_structure), optional
        By default, every structure over the last layer and over all trainable weights;
        ``"gp"`` if ``n_subset`` is given.
    val_loader : iterable, optional
        Held-out rows. With them, each posterior gets a second row, marked "calibrated": what
        ``add_error_bars`` makes of the same subset and structure.
    level : float
        The mass of the intervals whose coverage and width are reported.
    max_full_weights : int
        A full posterior over more weights than this is skipped, since its time grows with their
        cube. The last layer is limited by memory alone.
    progress_bar : bool
        Whether to show progress.
    likelihood : str or StudentTLikelihood
        The distribution of the noise, as in ``Laplace(...)``.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``backend`` or ``subnetwork_indices``. Each
        goes to the posteriors that take it.

    Returns
    -------
    Comparison
        The table of scores. Its notes say what each column means.
    """
    check_level(level)
    if structures is None:
        structures = _default_structures(model, with_gp="n_subset" in laplace_options)
    if "prior_precision" in laplace_options:
        warnings.warn("`prior_precision` is only a start: the evidence tunes it.", stacklevel=2)
    if any(isinstance(pair, str) or len(pair) != 2 for pair in structures):
        raise ValueError('`structures` must hold pairs, such as [("last_layer", "kron")].')
    classes = [our_class(subset, structure) for subset, structure in structures]

    train_loader = repeatable(train_loader)
    test_loader = repeatable(test_loader)
    if val_loader is not None:
        val_loader = repeatable(val_loader)
    form = BatchFormat.of(laplace_options)

    def score(predictor: Predicts) -> Row:
        return _scores(held_out_predictions(predictor, test_loader, form), level)

    map_predictor = _MapPredictor(model, as_likelihood(likelihood).family.df, form)
    rows: list[Row] = [{"subset": "none", "structure": "MAP", **score(map_predictor)}]
    for pair, cls in progress(list(zip(structures, classes)), progress_bar, "Structures"):
        subset, structure = pair
        rows.append({"subset": subset, "structure": structure})
        options = {k: v for k, v in laplace_options.items() if ONLY_FOR.get(k, subset) in pair}
        try:
            la = cls(model, likelihood, **options)
            size = sum(la.covered_sizes)
            if structure == "full" and subset != "last_layer" and size > max_full_weights:
                raise MemoryError(
                    f"A full posterior over {size:,} weights exceeds `max_full_weights` = "
                    f"{max_full_weights:,}."
                )
            rows[-1] |= _fit(la, train_loader) | score(la)
            del la  # Free this curvature before the next one asks for room.
            if val_loader is not None:
                rows.append({"subset": subset, "structure": f"{structure}, calibrated"})
                start = time.perf_counter()
                options = {k: v for k, v in options.items() if k in OPTIONS}
                options.update(subset_of_weights=subset, hessian_structure=structure)
                bars = add_error_bars(model, train_loader, val_loader, spread="natural", **options)
                rows[-1] |= _costs(bars.fitted_model, start) | score(bars)
        except (MemoryError, torch.cuda.OutOfMemoryError, TooWideError, InaccurateError) as error:
            rows[-1]["reason"] = str(error)
    return Comparison(rows, level)


def _default_structures(model: nn.Module, with_gp: bool) -> list[tuple[str, str]]:
    """Return the ``(subset, structure)`` pairs to compare.

    A model without trainable weights gets only those of the last layer.
    """
    pairs = list(_DEFAULT)
    if with_gp:
        pairs += [("last_layer", "gp"), ("all", "gp")]
    if any(weight.requires_grad for weight in model.parameters()):
        return pairs
    return [pair for pair in pairs if pair[0] == "last_layer"]


class _MapPredictor:
    """Predicts with the trained weights alone (the MAP), and so with no epistemic variance."""

    def __init__(self, model: nn.Module, df: float, batches: BatchFormat) -> None:
        self.device = next(model.parameters()).device
        self.df = df
        self.batches = batches
        with standard_modes(self.device):
            self.module = snapshot(model)
        self.half_dtype = half_dtype(self.module)

    def predict_distribution(self, x: Inputs) -> HeteroscedasticPredictive:
        with standard_modes(self.device):
            x = to_device(x, self.device, self.half_dtype)
            accept_mappings(self.module, self.batches, self.batches.few_rows(x))
            eta = widened(run(self.module, x))
        check_sign(eta)
        mean, precision = mean_and_precision(eta)
        return HeteroscedasticPredictive(mean, 1 / precision, torch.zeros_like(mean), df=self.df)


def _fit(la: HeteroLaplace, loader: Loader) -> Row:
    """Fit ``la``, tune one prior precision, and return it with the evidence and the costs."""
    start = time.perf_counter()
    la.fit(loader)
    scalar_precision = la.prior_precision.mean()[None]
    la.fitted_model = maximize_evidence(la.fitted_model.with_prior(scalar_precision))
    fitted = la.fitted_model
    evidence = {"log_evidence": float(fitted.log_evidence())}
    return evidence | {"prior_precision": float(fitted.prior.precision)} | _costs(fitted, start)


def _costs(fitted: FittedModel, start: float) -> Row:
    """Return the seconds since ``start``, the number of weights, and the curvature's size."""
    fitted.posterior  # noqa: B018 (its factorization belongs to the fit's time)
    return {
        "fit_seconds": time.perf_counter() - start,
        "n_weights": fitted.fit.curvature.size,
        "megabytes": fitted.fit.curvature.nbytes / 1e6,
    }


def _scores(batches: Iterable[PredictedBatch], level: float) -> Row:
    """Return the weighted mean test scores of predicted batches, and the time taken to predict.

    They include the log-likelihood, CRPS, RMSE, and the coverage and width of intervals at
    ``level``.
    """
    sums: dict[str, float] = defaultdict(float)
    count = 0.0
    seconds = 0.0
    start = time.perf_counter()
    for prediction, y, weight, _ in batches:
        seconds += time.perf_counter() - start
        lower, upper = prediction.interval(level)
        each = {
            "log_likelihood": prediction.log_prob(y),
            "crps": prediction.crps(y),
            "rmse": (prediction.mean - y).square(),
            "coverage": (lower <= y) & (y <= upper),
            "width": upper - lower,
            "epistemic_share": prediction.epistemic_variance / prediction.variance,
        }
        for name, values in each.items():
            sums[name] += float((weight * values.double()).sum())
        count += float(weight.double().sum())
        start = time.perf_counter()
    means = {name: total / count for name, total in sums.items()}
    return {**means, "rmse": means["rmse"] ** 0.5, "predict_seconds": seconds}
