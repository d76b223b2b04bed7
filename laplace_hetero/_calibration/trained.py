"""Error bars for a network that was trained without them in mind."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._host.registration import our_class
from .._inference.fit import Approximation, Fit, Totals
from .._inference.fitted_model import FittedModel
from .._inference.fitting import examine
from .._inference.prior import Prior
from .._inference.prior_search import maximize_evidence
from .._math.student_t import family_with
from .._network.batches import EMPTY_LOADER, Batch, Loader, progress
from .._network.calling import own_modes
from .._network.copies import replicate, snapshot
from .._network.inputs import Inputs
from .._network.last_layers import find_last_layers
from .._network.learned_noise import WithLearnedNoise
from .._network.network import Network
from .._network.tracer import Tracer
from .._structures import Curvature
from .correction import correct_mean
from .error_bars import ErrorBars
from .law import Shape, calibrate, shrunk_correlation
from .noise import NoiseModel, fit_noise
from .sample import Sample, draw_sample, join, row_hashes, stream
from .weight_units import WeightUnits, weight_units

_LEAST_VALIDATION_ROWS = 20
# Nearer to 2 degrees of freedom, the variance says nothing about the intervals.
_LEAST_DF, _MOST_FACTOR = 2.5, 1000.0
# The automatic choice: all weights up to the first size, full curvature up to the second, and the
# kernel up to the third number of target values.
_MOST_FOR_ALL, _MOST_FOR_FULL, _MOST_FOR_KERNEL = 2_000_000, 1200, 1500
# The dimensions in which the mean is corrected: to estimate its error, and to refit it.
_CORRECTION_SIZE = {False: 800, True: 2500}
SET_BY_CALIBRATION = ("likelihood", "sigma_noise", "temperature", "backend")
_IMPLIED_STRUCTURE = {
    "n_subset": "gp",
    "seed": "gp",
    "damping": "kron",
    "backend_kwargs": "lowrank",
}


def add_error_bars(
    model: nn.Module,
    train_loader: Loader,
    val_loader: Loader,
    *,
    spread: str | None = None,
    refit_mean: bool = False,
    subset_of_weights: str | None = None,
    hessian_structure: str | None = None,
    progress_bar: bool = False,
    **laplace_options: Any,
) -> ErrorBars:
    """Give a trained network calibrated, input-dependent error bars, and leave it unchanged.

    The noise is learned from the residuals, the Laplace posterior is built under that noise, and
    the scales and tails are calibrated on the validation rows. Print the result to see what was
    chosen.

    Parameters
    ----------
    model : nn.Module
        Trained by any loss, in any units.
    train_loader : iterable
        The rows that it was trained on, as for a Laplace object's ``fit``.
    val_loader : iterable
        At least 20 other rows; some hundreds are better. They may have served for early stopping.
    spread : {None, "variance", "log_variance", "std", "natural"}
        None if the model returns only a mean. Otherwise what it returns beside the mean, as for
        ``ToNatural``, or ``"natural"`` for natural parameters.
    refit_mean : bool
        Whether to move the linearized network to its optimum on the training rows. If not, the
        mean is the model's own, exactly.
    subset_of_weights, hessian_structure : str, optional
        As in ``Laplace(...)``. By default they are chosen from the numbers of weights and rows.
    progress_bar : bool
        Whether to show progress.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``last_layer_name`` or ``dict_key_y``. A
        ``prior_precision`` replaces the one from the evidence, and is still calibrated.
    """
    if refused := sorted({*laplace_options} & {*SET_BY_CALIBRATION}):
        raise ValueError(f"`add_error_bars` sets {refused} by itself. Leave that out.")
    implied = [structure for key, structure in _IMPLIED_STRUCTURE.items() if key in laplace_options]
    structure = hessian_structure or next(iter(implied), None)
    subset = subset_of_weights or _choose_subset(model, structure, laplace_options)

    def configured(structure: str, **defaults: int) -> tuple[Approximation, Prior]:
        options: dict[str, Any] = defaults | laplace_options
        if (layers := options.get("last_layer_name")) is not None:
            names = [layers] if isinstance(layers, str) else layers
            options["last_layer_name"] = [_inside(source, name) for name in names]
        la = our_class(subset, structure)(source, **options)
        return la.approximation, Prior(la.prior_precision, la.prior_mean)

    with own_modes(next(model.parameters(), torch.empty(0)).device):
        source = WithLearnedNoise(
            _trainable(model, subset_of_weights is None and subset == "all"), spread
        )
        approximation, _ = configured(
            structure or "diag", **{"n_subset": 1} if structure == "gp" else {}
        )
        reader = _Reader(source, approximation, train_loader, progress_bar)
        train, complete = reader.sample(train_loader, "Training rows")
        valid, _ = reader.sample(val_loader, "Validation rows")
        _check_validation_rows(valid, *reader.hashes)
        network, rows = reader.network, join([train, valid])
        held_out = torch.arange(len(rows.weight), device=network.device) >= len(train.weight)

        noise = fit_noise(
            rows.covariates, rows.features.shape[1], rows.residuals, rows.weight, held_out
        )
        units = weight_units(network, reader.last_layers)
        step, left_out = None, rows.residuals
        if refit_mean or not network.last_layer:
            precision = (-noise(rows.covariates)).exp()
            size = _CORRECTION_SIZE[bool(refit_mean)]
            step, left_out = correct_mean(
                units.scaled(rows.jacobian), left_out, precision, rows.weight, held_out, size
            )
            step = step if units.uniform else units.restored(step, network.sizes)
            noise = fit_noise(
                rows.covariates, rows.features.shape[1], left_out, rows.weight, held_out
            )

        structure = structure or _choose_structure(network, train, complete, units.uniform)
        most = {"n_subset": max(1, _MOST_FOR_KERNEL // rows.weight.shape[1])}
        approximation, prior = configured(structure, **most if structure == "gp" else {})
        batches = [train] if complete else reader.again(train_loader)
        curvature = _curvature(approximation, network, batches, noise, train.jacobian.groups)
        fit = Fit(approximation, network, curvature, rows.weight.shape[1], Totals())
        fitted = FittedModel(fit, prior.frozen())
        if "prior_precision" not in laplace_options:
            fitted = _with_best_prior(fitted, units, "prior_mean" in laplace_options)

        valid = rows.take(held_out.nonzero().squeeze(1))
        result = _calibrated(fitted, noise, valid, left_out[held_out], step, refit_mean)
        return ErrorBars(*result, enable_backprop=laplace_options.get("enable_backprop", False))


def _inside(source: WithLearnedNoise, name: str) -> str:
    """Return a module's name within the wrapper. Error messages give it in that form already."""
    given = name not in dict(source.model.named_modules()) and name in dict(source.named_modules())
    return name if given else f"model.{name}".rstrip(".")


def _trainable(model: nn.Module, only_linear: bool) -> nn.Module:
    """Return a copy in which the weights to cover need gradients.

    A wholly frozen model counts as wholly trained. ``only_linear`` leaves out the scales of
    normalization layers and their like, which add little and which ``freeze`` cannot follow.
    """
    weights = [w for w in model.parameters() if w.requires_grad] or list(model.parameters())
    covered = {id(weight) for weight in weights if weight.is_floating_point()}
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    if only_linear:
        covered = covered & {id(w) for layer in layers for w in layer.parameters()} or covered

    def convert(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad != (id(tensor) in covered):
            return nn.Parameter(tensor.detach().clone(), id(tensor) in covered)
        return tensor

    return replicate(model, convert)


def _choose_subset(model: nn.Module, structure: str | None, options: dict[str, Any]) -> str:
    """Cover all weights if they are those of Linear layers, whose gradients are cheap."""
    if "subnetwork_indices" in options:
        return "subnetwork"
    if "last_layer_name" in options:
        return "last_layer"
    sizes = [
        (weight.numel(), isinstance(layer, nn.Linear) or weight.ndim < 2)
        for layer in _trainable(model, False).modules()
        for weight in layer.parameters(recurse=False)
        if weight.requires_grad
    ]
    cheap = all(plain for _, plain in sizes) and sum(size for size, _ in sizes) <= _MOST_FOR_ALL
    return "all" if cheap or structure == "lowrank" else "last_layer"


def _choose_structure(network: Network, train: Sample, complete: bool, uniform: bool) -> str:
    """Take an exact posterior if one is affordable, and otherwise Kronecker factors."""
    if network.size // train.jacobian.groups <= _MOST_FOR_FULL:
        return "full"
    if network.columns is not None:
        return "diag"
    gaps = (train.weight != train.weight[:, :1]).any()  # Kronecker factors would pool them.
    if not uniform:  # The kernel has one prior for all layers.
        return "diag" if gaps else "kron"
    return "gp" if gaps or (complete and train.weight.numel() <= _MOST_FOR_KERNEL) else "kron"


def _with_best_prior(fitted: FittedModel, units: WeightUnits, keep_mean: bool) -> FittedModel:
    """Return the model under the evidence's best multiple of the prior that the units suggest."""
    prior = fitted.prior
    if units.center.any() and not keep_mean:
        prior = prior._replace(mean=units.center)
    if not units.uniform and fitted.fit.approximation.structure == "gp":
        warnings.warn(
            'The layers\' weights differ greatly in size, but "gp" has one prior for all, so the '
            "epistemic variance may be far off. Leave `hessian_structure` out.",
            RuntimeWarning,
            stacklevel=3,
        )
    elif not units.uniform:
        prior = prior._replace(precision=prior.precision.new_tensor(units.scales) ** -2)
    return maximize_evidence(replace(fitted, prior=prior), together=True)


class _Reader:
    """Runs the network over loaders. The first batch decides its weights and features."""

    def __init__(
        self, source: WithLearnedNoise, approximation: Approximation, loader: Loader, show: bool
    ) -> None:
        self.batches, self.show = approximation.batches, show
        self.hashes: list[Tensor] = []
        rest = self.batches.read(progress(loader, show, "Training rows"))
        if (first := next(rest, None)) is None:
            raise ValueError(EMPTY_LOADER)
        self.first_pass: Iterator[tuple[int, Batch]] | None = chain([first], rest)
        module = snapshot(source)
        self.network, few = examine(source, module, first[1], approximation)
        assert isinstance(module, WithLearnedNoise)
        module.layers = _feature_layers(module, few)
        self.last_layers = [f"model.{name}".rstrip(".") for name in module.layers]
        self.tracer = Tracer(self.network)

    def sample(self, loader: Loader, title: str) -> tuple[Sample, bool]:
        batches = self.first_pass or self.batches.read(progress(loader, self.show, title))
        hashes, self.first_pass = [], None

        def hashed() -> Iterator[tuple[int, Batch]]:
            for index, batch in batches:
                x = (
                    batch.x
                    if isinstance(batch.x, Tensor | tuple)
                    else self.batches.without_labels(batch.x)
                )
                hashes.append(row_hashes(batch, x))
                yield index, batch

        result = draw_sample(stream(self.tracer, hashed()))
        self.hashes.append(torch.cat(hashes))
        return result

    def again(self, loader: Loader) -> "_Passes":
        if isinstance(loader, Iterator):
            raise ValueError(
                "`train_loader` has too many rows to keep, and is used up after one pass. Pass a "
                "DataLoader."
            )
        return _Passes(self, loader)


class _Passes:
    """All of a loader's positions, as often as they are asked for."""

    def __init__(self, reader: _Reader, loader: Loader) -> None:
        self.reader, self.loader = reader, loader

    def __iter__(self) -> Iterator[Sample]:
        loader = progress(self.loader, self.reader.show, "Computing the curvature")
        return stream(self.reader.tracer, self.reader.batches.read(loader))


def _feature_layers(module: WithLearnedNoise, x: Inputs) -> dict[str, int]:
    """Return the last layers, with the widths of their inputs."""
    layers = {name: module.get_submodule(name) for name in find_last_layers(module, x)}
    return {
        name.removeprefix("model").removeprefix("."): layer.in_features
        if isinstance(layer, nn.Linear)
        else int(layer.in_channels)  # type: ignore[arg-type]
        for name, layer in layers.items()
    }


def _check_validation_rows(valid: Sample, train_hashes: Tensor, valid_hashes: Tensor) -> None:
    if (count := int((valid.weight > 0).sum(0).min())) < _LEAST_VALIDATION_ROWS:
        raise ValueError(
            f"Calibration needs at least {_LEAST_VALIDATION_ROWS} validation rows with a label for "
            f"each target, but `val_loader` has {count}. Hold out more rows from training."
        )
    if (distinct := len(valid_hashes.unique())) < _LEAST_VALIDATION_ROWS:
        warnings.warn(
            f"`val_loader` has only {distinct} distinct rows. Copies say nothing new, and a row's "
            "positions may share their noise, so the error bars may be far off. Hold out more rows "
            "from training.",
            stacklevel=3,
        )
    total = valid.weight.sum(0)
    effective = float(total.minimum(total.square() / valid.weight.square().sum(0)).min())
    if round(effective) < _LEAST_VALIDATION_ROWS:
        warnings.warn(
            f"With their weights, the validation rows count as only {effective:.2g} rows, so the "
            "error bars may be far off. A weight counts repeats: scale the weights of both loaders "
            "to a mean of 1, and cap the largest.",
            stacklevel=3,
        )
    # Data that repeat by nature do so among the training rows as well.
    counts = train_hashes.unique(return_counts=True)[1]
    natural = float(counts[counts > 1].sum() / len(train_hashes))
    repeated = float(torch.isin(valid_hashes, train_hashes).double().mean())
    if repeated > min(0.5, natural + 0.2):
        warnings.warn(
            f"{repeated:.0%} of the validation rows are training rows too, so the error bars will "
            "be too narrow. Pass rows that the model was not trained on.",
            stacklevel=3,
        )


def _curvature(
    approximation: Approximation,
    network: Network,
    samples: Iterable[Sample],
    noise: NoiseModel,
    groups: int,
) -> Curvature:
    """Return the mean's Fisher under the learned noise, which counts as known."""
    curvature = approximation.empty_curvature(network, groups)
    while True:
        for sample in samples:
            factors = (
                sample.weight * (-noise(sample.covariates[:, -len(noise.center) :])).exp()
            ).sqrt()
            curvature.add(sample.jacobian.scaled(factors), sample.weight.amax(1))
        if not curvature.wants_second_pass():
            curvature.finish()
            return curvature


def _calibrated(
    fitted: FittedModel,
    noise: NoiseModel,
    valid: Sample,
    left_out: Tensor,
    step: Tensor | None,
    refit_mean: bool,
) -> tuple[FittedModel, Tensor | None]:
    """Return the model with its noise, calibrated on the validation rows, and the correlation."""
    roots = fitted.posterior.roots(valid.jacobian)
    parts = [torch.cat([root.values.double().square().sum(-1).squeeze(1) for root in roots])]
    residuals = left_out if refit_mean else valid.residuals
    if step is not None and not refit_mean:
        # The step is not taken, so the mean is known to be off by about that much.
        parts.append((valid.residuals - left_out).square())
    log_variance, epistemic = noise(valid.covariates), torch.stack(parts, -1)
    level = (valid.weight * log_variance).sum(0) / valid.weight.sum(0)
    shape = Shape(least_df=_LEAST_DF)
    calibration = calibrate(residuals, valid.weight, level, log_variance - level, epistemic, shape)
    if not 1 / _MOST_FACTOR < calibration.factors[0] < _MOST_FACTOR:
        warnings.warn(
            f"The validation rows call for {calibration.factors[0]:.2g} times the posterior's "
            "variance, so its split from the noise may be far off. Standardize the inputs, or try "
            "another `subset_of_weights`, and see `check_calibration`.",
            RuntimeWarning,
            stacklevel=3,
        )
    z = residuals * calibration.variance(log_variance - level, epistemic).rsqrt()

    fit, (factor, *bias_factor) = fitted.fit, calibration.factors.tolist()
    module = replicate(fit.network.module)
    assert isinstance(module, WithLearnedNoise)
    module.latest.clear()
    module.layers = module.layers if valid.features.shape[1] else {}
    variation = calibration.variation
    level = calibration.level + variation * (noise.level - level)
    module.noise = NoiseModel(noise.center, noise.scale, variation * noise.slopes, level)
    approximation = replace(fit.approximation, family=family_with(float(calibration.df)))
    fit = replace(fit, approximation=approximation, network=fit.network.with_module(module))
    # Dividing the prior and the curvature alike multiplies the covariance.
    prior = Prior(fitted.prior.precision / factor, fitted.prior.mean, factor)
    bias = None if step is None or refit_mean else bias_factor[0] ** 0.5 * step
    correlation = shrunk_correlation(z, valid.weight) if z.shape[1] > 1 else None
    return FittedModel(fit, prior, step if refit_mean else None, bias), correlation
