"""``add_error_bars``: error bars for a network that was trained without them in mind.

1. Run the network over both loaders, and keep residuals and features (``sample.py``).
2. Learn the errors' scale roughly, and leave out labels that are plainly errors (``scale.py``,
   ``screening.py``).
3. Estimate the mean's remaining error by a ridge regression in the linearized network, unless only
   a last layer is covered or there are several networks (``correction.py``).
4. Build the Laplace posterior of the mean, with its prior by evidence (``posteriors.py``), and
   scale its variance to that of a Gaussian process on the gradients in all the weights
   (``gradients.py``, ``level.py``).
5. Learn a mixture of the errors and the probabilities of any values that labels take exactly (such
   as 0) from the features, and calibrate them on the validation rows (``noise_fit.py``).
6. Estimate the labels' noise, and count the rest of the mixture's spread as epistemic
   (``noise_level.py``).
7. Estimate the copula of a row's errors (``coupling.py``), and the score of unusual inputs
   (``novelty.py``).

For the posterior covariance ``Sigma``, the mean's gradient ``g`` and the step ``delta`` of the
ridge regression, the variance of the mean is ``c g^T Sigma g + k (g^T delta)^2``. The second term
is absent without that step. With ``refit_mean`` the step is always fitted and is taken, so the term
is absent too. For several networks their disagreement takes its place. The factors ``c`` and ``k``
are calibrated in step 5, under a tight prior if step 4 has scaled the posterior, and otherwise
under a weak one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._math.coupling import Coupling
from .._math.layout import SPREADS
from .._network.batches import Loader
from .._network.calling import standard_modes
from .correction import Correction
from .coupling import fit_coupling
from .defaults import Request
from .error_bars import ErrorBars, networks_in
from .gradients import gradient_kernel
from .level import fit_level, held_out_average
from .mixture import Epistemic
from .networks import NetworkAverage
from .noise_fit import fit_noise
from .noise_level import checked_noise, estimated_share, known_share
from .noise_model import NoiseModel
from .novelty import fit_novelty
from .posteriors import fit_corrections, fit_posteriors, posterior_variance
from .sample import Sample, draw_sample
from .scale import fit_scale
from .screening import check_errors, check_units, checked_bounds, screened


def add_error_bars(
    model: nn.Module | Sequence[nn.Module],
    train_loader: Loader | None,
    val_loader: Loader,
    *,
    spread: str | None = None,
    target_axis: int | None = None,
    dict_key_output: str | None = None,
    bounds: tuple[Any, Any] | None = None,
    refit_mean: bool = False,
    noise_variance: Any = None,
    subset_of_weights: str | None = None,
    hessian_structure: str | None = None,
    progress_bar: bool = False,
    **laplace_options: Any,
) -> ErrorBars:
    """Give a trained network calibrated, input-dependent error bars, and leave it unchanged.

    The labels' distribution around the mean is a mixture that is learned from the residuals and
    calibrated on the validation rows. Its aleatoric variance is the labels' noise, which is
    estimated from the gradients in all the weights. The rest is epistemic, and grows away from the
    data as a Laplace posterior's does. Print the result to see what was chosen.

    An argument of one curvature structure, such as ``n_subset`` of ``"gp"``, needs that structure's
    name in ``hessian_structure``. With a last layer or a subnetwork as ``subset_of_weights``, the
    validation rows decide how much of the epistemic variance follows the posterior.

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
    dict_key_output : str, optional
        The entry to predict, if the model returns a mapping. By default it is ``"logits"``.
    bounds : (low, high), optional
        The targets' support, which no quantile or draw leaves. Each end is a number, one number for
        each target, or None if it is open. The mean is then that of the fitted distribution.
    refit_mean : bool
        Whether to move the linearized network to its optimum on the training rows. Without
        this and ``bounds``, the mean is the model's own, exactly.
    noise_variance : float or sequence of float, optional
        The average variance of the labels' noise, if it is known: one number, or one for each
        target. It is 0 for a deterministic simulator. The rest of the error is epistemic. A value
        above the validation error widens the intervals.
    subset_of_weights, hessian_structure : str, optional
        As in ``Laplace(...)``. By default they are chosen from the model's layers and their sizes.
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
        output_key=dict_key_output,
        subset=subset_of_weights,
        structure=hessian_structure,
        options=laplace_options,
        has_training_rows=train_loader is not None,
        refit_mean=bool(refit_mean),
        noise_variance=noise_variance,
        progress_bar=progress_bar,
    ).checked()
    with standard_modes(next(models[0].parameters()).device):
        source, sample = draw_sample(models, train_loader, val_loader, request)
        scale = fit_scale(sample.errors)
        sample = screened(sample, scale)
        check_errors(sample)
        if not refit_mean:
            check_units(sample)
        ends = checked_bounds(bounds, sample.positions.y, sample.positions.weight)
        known = checked_noise(noise_variance, sample)

        corrections = fit_corrections(source, sample, scale)
        members, overstatement = fit_posteriors(source, sample, scale)
        sample, variance = posterior_variance(source, sample, scale, members)
        residuals, parts, step = _epistemic_parts(sample, variance, corrections, request.refit_mean)
        mean_square = held_out_average(sample, residuals.square())
        kernel = gradient_kernel(source, sample, mean_square)
        levels, is_free = fit_level(source, sample, kernel, parts, mean_square, known)

        epistemic = Epistemic(parts * levels, is_free, step)
        noise, factors = fit_noise(sample, residuals, epistemic, ends, request.refit_mean)
        variance = epistemic.parts @ factors
        if known is not None:
            noise = noise.with_share(known_share(sample, known, noise, residuals, variance))
        elif kernel is not None:
            share = estimated_share(sample, kernel, scale, noise, residuals, variance)
            noise = noise.with_share(share)

        networks = _networks(members, corrections, levels * factors, noise, request.refit_mean)
        coupling = fit_coupling(source, sample, networks, residuals, variance)
        inflation = _inflation(sample, overstatement * networks.members[0].scale, coupling)
        networks = replace(networks, coupling=coupling, inflation=inflation)
        novelty = fit_novelty(sample, noise)
    enable_backprop = laplace_options.get("enable_backprop", False)
    return ErrorBars(networks, novelty, min(sample.shares), enable_backprop)


def _inflation(sample: Sample, overstatement: float, coupling: Coupling) -> float:
    """Return the factor, at least 1, by which the posteriors overstate the error of an average.

    A posterior that is scaled to the right variance for one row overstates the variance of an
    average of many, because Kronecker factors count a shared direction once for each layer, and a
    last layer has too few directions. ``overstatement`` is that ratio on the training rows, from
    ``fit_posteriors`` and after the scaling.

    It is multiplied by ``1 + validation values / training values``, but at most by 2, since the
    validation rows reveal a part of the error. It is divided by the design effect of correlated
    pixels or time steps, which say less than the curvature assumes.
    """
    weight = sample.positions.weight
    train = float(weight[~sample.held_out].sum()) / sample.shares[0]
    valid = float(weight[sample.held_out].sum()) / sample.shares[1]
    credit = 1.0
    if train:
        credit = min(2.0, 1 + valid / train)
    return max(1.0, overstatement * credit / coupling.design_effect)


def _epistemic_parts(
    sample: Sample, variance: Tensor, corrections: list[Correction], refit: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the final mean's residuals, the parts of its variance, and any unapplied correction.

    A correction is the change ``(N, K)`` that a ridge refit of the linearized network makes to the
    mean, and it is applied only with ``refit``. The ``C`` parts ``(N, K, C)`` are 0 at training
    points. The first is the posteriors' ``variance``. A second is the variance between several
    networks, or the square of a single network's unapplied correction.
    """
    errors = sample.positions.y.unsqueeze(-1) - sample.positions.means
    parts = [variance]
    step = None
    if corrections and refit:
        errors = torch.stack([correction.residuals for correction in corrections], -1)
    elif corrections:  # The mean stays, so it is known to be off by as much as the step.
        step = errors.squeeze(-1) - corrections[0].residuals
        parts.append(step.square())
    if errors.shape[-1] > 1:
        parts.append(errors.var(-1, correction=0))
    return errors.mean(-1), torch.stack(parts, -1) * sample.held_out.view(-1, 1, 1), step


def _networks(
    members: list[FittedModel],
    corrections: list[Correction],
    factors: Tensor,
    noise: NoiseModel,
    refit: bool,
) -> NetworkAverage:
    """Return the networks' average, with the calibrated ``factors`` on the parts of its variance.

    The first factor scales the posteriors. Any second scales the networks' disagreement, or the
    square of a single network's correction (the change that a ridge refit makes to its mean). With
    ``refit``, each network's correction moves its mean. Otherwise any correction is kept as an
    estimate of the mean's bias.
    """
    scale, *second = factors.tolist()
    members = [replace(fitted, scale=scale) for fitted in members]
    if corrections and refit:
        pairs = zip(members, corrections)
        members = [replace(fitted, shift=correction.step) for fitted, correction in pairs]
    elif corrections:
        members = [replace(members[0], bias=second[0] ** 0.5 * corrections[0].step)]
    disagreement = second[0] if len(members) > 1 else 0.0
    return NetworkAverage(tuple(members), disagreement, noise)
