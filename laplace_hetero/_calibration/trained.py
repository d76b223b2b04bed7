"""Error bars for a network that was trained without them in mind: the steps, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._math.coupling import Coupling
from .._math.layout import SPREADS
from .._network.batches import Loader, observed
from .._network.calling import own_modes
from .coupling import Labelled, correlation_of, with_positions
from .defaults import Request
from .error_bars import ErrorBars, networks_in
from .law import Law, checked_bounds
from .networks import Networks
from .noise import NoiseModel, fit_noise
from .posteriors import corrected_means, fit_posteriors, laplace_variance
from .rows import Rows
from .scales import HeldOut, calibrated, first_factors, warn_of_factor


def add_error_bars(
    model: nn.Module | Sequence[nn.Module],
    train_loader: Loader | None,
    val_loader: Loader,
    *,
    spread: str | None = None,
    target_axis: int | None = None,
    bounds: tuple[Any, Any] | None = None,
    refit_mean: bool = False,
    subset_of_weights: str | None = None,
    hessian_structure: str | None = None,
    progress_bar: bool = False,
    **laplace_options: Any,
) -> ErrorBars:
    """Give a trained network calibrated, input-dependent error bars, and leave it unchanged.

    The epistemic variance is a Laplace posterior's, at the level that all the weights give. The
    noise is learned from the residuals and calibrated on the validation rows, as are the tails and
    the skew. Print the result to see what was chosen.

    Parameters
    ----------
    model : nn.Module or list of nn.Module
        Trained by any loss, in any units. The mean of several networks is their average, and their
        disagreement is epistemic.
    train_loader : iterable or None
        The rows that it was trained on, as for a Laplace object's ``fit``. Without them, the
        epistemic variance says how unlike the validation rows an input is.
    val_loader : iterable
        At least 20 other rows; some hundreds are better. They may have served for early stopping.
    spread : {None, "variance", "log_variance", "std", "natural"}
        None if the model returns only a mean. Otherwise what it returns beside the mean, as a pair
        or joined on the targets' axis, or ``"natural"`` for natural parameters.
    target_axis : int, optional
        The output's axis that lists the targets. By default it is that of the last layer's
        features, wherever the model has moved them.
    bounds : (low, high), optional
        The targets' support, which no quantile or draw leaves. Each end is a number, one number for
        each target, or None if it is open.
    refit_mean : bool
        Whether to move the linearized network to its optimum on the training rows. If not, the
        mean is the model's own, exactly.
    subset_of_weights, hessian_structure : str, optional
        As in ``Laplace(...)``. By default they are chosen from the model's layers and their sizes.
        With the last layer or a subnetwork, the validation rows set the epistemic level.
    progress_bar : bool
        Whether to show progress.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``last_layer_name`` or ``dict_key_y``. A
        ``prior_precision`` replaces the one from the evidence, and is still calibrated.
    """
    if spread not in SPREADS:
        raise ValueError(f"`spread` must be one of {SPREADS}, not {spread!r}.")
    if refit_mean and train_loader is None:
        raise ValueError(
            "`refit_mean` needs other rows than those that calibrate. Pass some of the labelled "
            "rows as `train_loader`; the network need not have been trained on them."
        )
    models = networks_in(model)
    request = Request(
        spread=spread,
        target_axis=target_axis,
        subset=subset_of_weights,
        structure=hessian_structure,
        options=laplace_options,
        has_training_rows=train_loader is not None,
        refit_mean=bool(refit_mean),
        progress_bar=progress_bar,
    ).checked()
    with own_modes(next(models[0].parameters()).device):
        rows = Rows(models, train_loader, val_loader, request)
        ends = checked_bounds(bounds, rows.sample.y, rows.sample.weight * ~rows.wild)
        noise, log_variance = _noise(rows, rows.sample.residuals)
        steps, corrected = corrected_means(rows, log_variance)
        members = fit_posteriors(rows, noise, log_variance)
        return _coupled(_calibrated(rows, members, steps, corrected, noise, ends), rows)


def _noise(
    rows: Rows, residuals: Tensor, epistemic: Tensor | None = None
) -> tuple[NoiseModel, Tensor]:
    network = rows.networks[0]
    widths = network.readout.widths(network.layout)
    return fit_noise(rows.covariates, widths, residuals, rows.weight, rows.fold, epistemic)


def _calibrated(
    rows: Rows,
    members: list[FittedModel],
    steps: list[Tensor],
    corrected: Tensor | None,
    noise: NoiseModel,
    bounds: Tensor | None,
) -> ErrorBars:
    """Return the error bars, with their noise and their law from the validation rows.

    ``corrected`` has each network's residuals after its step, ``(N, K, M)``, and ``noise`` is a
    rough model.
    """
    laplace = laplace_variance(rows, members, noise)
    sample, held_out, refit = rows.sample, rows.held_out, rows.request.refit_mean
    errors = sample.y.unsqueeze(-1) - sample.means
    corrected = errors if corrected is None else corrected
    errors, parts = (corrected if refit else errors)[held_out], [laplace]
    if len(members) > 1:
        parts.append(errors.var(-1, correction=0))
    elif steps and not refit:  # The step is not taken, so the mean is known to be off by as much.
        parts.append((errors - corrected[held_out]).squeeze(-1).square())
    y = sample.y[held_out].float()
    side = (
        None
        if bounds is None
        else (y >= bounds[1].float()).double() - (y <= bounds[0].float()).double()
    )
    held = HeldOut(errors.mean(-1), rows.weight[held_out], torch.stack(parts, -1), side)
    factors, anchored = first_factors(
        held, rows.anchor, len(members), noise(rows.covariates[held_out]).double()
    )
    held = held._replace(parts=held.parts * factors)

    known = held.parts[..., : len(members)].sum(-1)  # The corrected residuals lack the step's part.
    noise, log_variance = _noise(rows, corrected.mean(-1), known)
    level = (held.weight * log_variance[held_out]).sum(0) / held.weight.sum(0).clamp(min=1e-300)
    s = log_variance[held_out] - level
    calibration = calibrated(held, level, s, anchored)
    warn_of_factor(float(calibration.factors[0]))
    factor, *second = (factors * calibration.factors).tolist()

    members = [replace(fitted, scale=factor) for fitted in members]
    if refit:
        members = [replace(fitted, shift=step) for fitted, step in zip(members, steps)]
    elif steps:
        members = [replace(members[0], bias=second[0] ** 0.5 * steps[0])]
    variation, z = (
        calibration.variation,
        held.residuals * calibration.variance(s, held.parts).rsqrt(),
    )
    bars = ErrorBars(members[0], None, rows.request.options.get("enable_backprop", False))
    noise = noise.finished(float(variation), calibration.level - variation * level, rows.exact)
    return bars._with_parts(
        networks=Networks(tuple(members), second[0] if len(members) > 1 else 0.0),
        noise_model=noise,
        novelty=rows.novelty(noise),
        law=Law(float(calibration.df), calibration.skew, bounds),
        coupling=Coupling(correlation_of(z, held.weight)),
        sampled=min(rows.shares),
    )


def _coupled(bars: ErrorBars, rows: Rows) -> ErrorBars:
    """Return the error bars with a coupling of their positions, which takes whole rows."""
    network = rows.networks[0]

    def batches() -> Iterator[Labelled]:
        for _, batch in network.batches.trimmed(rows.batches(rows.val_loader)):
            prediction, inward = bars.predict_distribution(batch.x), network.layout.inward
            y, weight = observed(batch.y, batch.weight, inward(prediction.mean), network.layout)
            known = inward(prediction.epistemic_variance > 0) & (
                True if weight is None else weight > 0
            )
            yield Labelled(prediction, y.clone(), known)

    if not network.readout.axes:
        return bars
    return bars._with_parts(
        coupling=with_positions(bars._coupling, batches(), network.readout.axes)
    )
