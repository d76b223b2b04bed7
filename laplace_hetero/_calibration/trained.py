"""Error bars for a network that was trained without them in mind: the steps, in order."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._inference.fit import Fit, Totals
from .._math.coupling import Coupling
from .._math.jacobian import Block, Jacobian
from .._math.layout import SPREADS
from .._math.student_t import family_with
from .._network.batches import (
    EMPTY_LOADER,
    Batch,
    BatchFormat,
    Loader,
    observed,
    progress,
    repeatable,
)
from .._network.calling import accept_mappings, own_modes
from .._network.checks import open_loader
from .._network.copies import snapshot
from .._warnings import CalibrationWarning
from .correction import correct_mean
from .coupling import fit_bands, shrunk_correlation
from .defaults import Request, choose_approximation, choose_network
from .error_bars import ErrorBars, networks_in
from .folds import check_validation_rows, folds_of
from .law import Law, Shape, checked_bounds, fit_law, typical_square
from .networks import Networks
from .noise import fit_noise
from .posteriors import Rows, sum_curvatures, variances, with_prior
from .sample import Reader, Sample, draw_sample, join, merged
from .weight_units import weight_units

# Nearer to 2 degrees of freedom, the variance says nothing about the intervals.
_LEAST_DF, _MOST_FACTOR = 2.5, 1000.0
_MOST_TO_CALIBRATE, _MOST_CORRELATED = 20_000, 2048
# The dimensions in which the mean is corrected: to estimate its error, and to refit it.
_CORRECTION_SIZE = {False: 800, True: 2500}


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

    The noise is learned from the residuals, the Laplace posterior is built under that noise, and
    the scales and tails are calibrated on the validation rows. Print the result to see what was
    chosen.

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
        spread,
        target_axis,
        subset_of_weights,
        hessian_structure,
        laplace_options,
        train_loader is not None,
    ).checked()
    with own_modes(next(models[0].parameters()).device):
        job = _Job(models, train_loader, val_loader, request, bool(refit_mean), progress_bar)
        bounds_ = checked_bounds(bounds, job.rows.y, job.rows.weight)
        job.correct_means()
        job.fit_posteriors()
        return job.coupled(job.calibrated(bounds_))


class _Job:
    """One call's state. ``rows`` has the training rows' sample and then that of the others."""

    def __init__(
        self,
        models: list[nn.Module],
        train_loader: Loader | None,
        val_loader: Loader,
        request: Request,
        refit: bool,
        show: bool,
    ) -> None:
        self.request, self.refit, self.show = request, refit, show
        self.train_loader, self.val_loader = train_loader, repeatable(val_loader)
        modules = list(map(snapshot, models))
        first = self.val_loader if train_loader is None else train_loader
        opened = open_loader(
            modules[0], progress(first, show, "Reading rows"), BatchFormat.of(request.options)
        )
        if opened is None:
            raise ValueError(EMPTY_LOADER)
        for module in modules[1:]:
            accept_mappings(module, opened.form, opened.few)
        self.subsets, tracers, self.last_layers = zip(
            *(
                choose_network(model, module, opened, request, module is modules[0])
                for model, module in zip(models, modules)
            )
        )
        if len({tracer.network.layout for tracer in tracers}) > 1:
            raise ValueError(
                "The networks' outputs differ in shape. Pass networks for the same targets."
            )
        self.reader = Reader(list(tracers))
        self.networks = [tracer.network for tracer in tracers]
        self.units = list(map(weight_units, self.networks, self.last_layers))
        train, self.share = self._sample(opened.batches)
        if train_loader is None:
            train, valid = train.take(train.row[:0]), train
        else:
            valid, _ = self._sample(self._read(self.val_loader))
        check_validation_rows(train, valid)
        readout, self.columns = self.reader.reliable()
        self.networks[0] = replace(self.networks[0], readout=readout)
        self._take(train, valid)

    def _read(self, loader: Loader) -> Iterator[tuple[int, Batch]]:
        return self.networks[0].batches.read(progress(loader, self.show, "Reading rows"))

    def _sample(self, batches: Iterable[tuple[int, Batch]]) -> tuple[Sample, float]:
        return draw_sample(self.reader.stream(batches), self.refit)

    def _take(self, train: Sample, valid: Sample) -> None:
        """Keep the samples, and learn the noise of their residuals."""
        train, valid = merged(train) if len(train.y) else train, merged(valid)
        rows = join([train, valid])
        self.rows = rows._replace(covariates=rows.covariates[:, self.columns])
        self.fold = torch.cat([torch.full_like(train.row, -1), folds_of(valid)])
        self.held_out = self.fold >= 0
        self.steps: list[Tensor | None] = [None] * len(self.networks)
        self.left_out = self.rows.y.unsqueeze(-1) - self.rows.means
        self._fit_noise()

    def _fit_noise(self, epistemic: Tensor | None = None) -> None:
        rows, network = self.rows, self.networks[0]
        widths = [
            *(tap.width for tap in network.readout.taps),
            network.layout.width,
            2 * network.readout.axes,
        ]
        self.noise, self.log_variance = fit_noise(
            rows.covariates,
            list(filter(None, widths)),
            self.left_out.mean(-1),
            rows.weight,
            self.fold,
            epistemic,
        )

    def correct_means(self) -> None:
        """Find each network's step to its linearized optimum, where that is asked for or cheap."""
        rows, alone = self.rows, len(self.networks) == 1
        wanted = self.refit or (alone and not self.networks[0].last_layer)
        if not (wanted and rows.jacobians) or self.held_out.all():
            return
        precision = (-self.log_variance).exp()
        for index, (network, units) in enumerate(zip(self.networks, self.units)):
            step, self.left_out[..., index] = correct_mean(
                units.scaled(rows.jacobians[index]),
                self.left_out[..., index],
                precision,
                rows.weight,
                self.held_out,
                _CORRECTION_SIZE[self.refit],
            )
            self.steps[index] = step if units.uniform else units.restored(step, network.sizes)

    def _training_rows(self) -> Iterator[Rows]:
        """Yield the rows that the curvature sums. A sample will do for a last layer."""
        rows, loader = (
            self.rows,
            self.val_loader if self.train_loader is None else self.train_loader,
        )
        if rows.jacobians and (self.share == 1 or self.networks[0].last_layer):
            own = self.held_out if self.train_loader is None else ~self.held_out
            part = rows.take(own.nonzero().squeeze(1))
            yield part.jacobians, part.weight / self.share, (-self.log_variance[own]).exp()
            return
        if isinstance(loader, Iterator):
            raise ValueError(
                "`train_loader` has too many rows to keep, and is used up after one pass. Pass a "
                "DataLoader."
            )
        for part in self.reader.stream(self._read(loader)):
            yield (
                part.jacobians,
                part.weight,
                1 / self.noise.variance(part.covariates[:, self.columns]),
            )

    def fit_posteriors(self) -> None:
        fits = []
        for subset, network, tracer in zip(self.subsets, self.networks, self.reader.tracers):
            groups = self.rows.y.shape[1] if tracer.by_target else 1
            groups = min([groups, *(jacobian.groups for jacobian in self.rows.jacobians)])
            approximation = choose_approximation(
                self.request, subset, network, self.rows, groups, tracer.is_factored
            )
            curvature = approximation.empty_curvature(network, groups)
            fits.append(Fit(approximation, network, curvature, self.rows.y.shape[1], Totals()))
        sum_curvatures(fits, self._training_rows)
        self.members = [
            with_prior(fit, units, self.request.options) for fit, units in zip(fits, self.units)
        ]

    def _laplace_variance(self) -> Tensor:
        """Return the members' average at the held-out positions."""

        def variance(sample: Sample) -> Tensor:
            return torch.stack(list(map(variances, self.members, sample.jacobians))).mean(0)

        if self.rows.jacobians:
            return variance(self.rows.take(self.held_out.nonzero().squeeze(1)))
        # The Jacobians were too large to keep. A new sample holds the variance in their place.
        parts = self.reader.stream(self._read(self.val_loader))
        valid, _ = draw_sample(
            (
                s._replace(jacobians=[Jacobian([Block(variance(s).unsqueeze(1))])])
                for s in parts
                if len(s.y)
            ),
            True,
        )
        valid, train = merged(valid), self.rows.take((~self.held_out).nonzero().squeeze(1))
        valid = valid._replace(covariates=valid.covariates[:, self.columns])
        self.columns = self.columns[self.columns]
        self._take(train, valid)
        return valid.jacobians[0].blocks[0].grads.squeeze(1)

    def calibrated(self, bounds: Tensor | None) -> ErrorBars:
        """Return the error bars, with their scales and their law from the validation rows."""
        laplace, held_out = self._laplace_variance(), self.held_out
        rows, log_variance = self.rows, self.log_variance[held_out]
        y, weight, left_out = rows.y[held_out], rows.weight[held_out], self.left_out[held_out]
        errors = left_out if self.refit else y.unsqueeze(-1) - rows.means[held_out]
        if self.train_loader is None:  # The posterior has seen these rows, so each is left out.
            laplace = laplace / (1 - weight / self.share * laplace * (-log_variance).exp()).clamp(
                min=0.01
            )
        residuals, parts = errors.mean(-1), [laplace]
        if len(self.members) > 1:
            parts.append(errors.var(-1, correction=0))
        elif self.steps[0] is not None and not self.refit:
            # The step is not taken, so the mean is known to be off by about that much.
            parts.append((errors - left_out).squeeze(-1).square())
        epistemic = torch.stack(parts, -1)
        known = epistemic[..., : len(self.members)].sum(-1)
        share = (known / typical_square(residuals, weight))[weight > 0].median()
        self._fit_noise(known / share.clamp(min=1))
        log_variance = self.log_variance[held_out]
        side = (
            None
            if bounds is None
            else (y.float() >= bounds[1].float()).double()
            - (y.float() <= bounds[0].float()).double()
        )
        level = (weight * log_variance).sum(0) / weight.sum(0)
        some = slice(None, None, 1 + len(y) // _MOST_TO_CALIBRATE)
        shape = Shape(
            torch.zeros_like(y[some]),
            None if side is None else side[some],
            least_df=_LEAST_DF,
            keeps_mean=True,
        )
        calibration = fit_law(
            residuals[some],
            weight[some],
            level,
            (log_variance - level)[some],
            epistemic[some],
            shape,
        )
        factor, *other = calibration.factors.tolist()
        if not 1 / _MOST_FACTOR < factor < _MOST_FACTOR:
            warnings.warn(
                f"The validation rows call for {factor:.2g} times the posterior's variance, so its "
                "split from the noise may be far off. Standardize the inputs, or try another "
                "`subset_of_weights`, and see `check_calibration`.",
                CalibrationWarning,
                stacklevel=3,
            )
        members = [replace(fitted, scale=factor) for fitted in self.members]
        if self.refit:
            members = [replace(fitted, shift=step) for fitted, step in zip(members, self.steps)]
        elif self.steps[0] is not None:
            members = [replace(members[0], bias=other[0] ** 0.5 * self.steps[0])]
        z = residuals * calibration.variance(log_variance - level, epistemic).rsqrt()
        correlated = 1 < z.shape[1] <= _MOST_CORRELATED
        if z.shape[1] > _MOST_CORRELATED:
            warnings.warn(
                f"Draws take the {z.shape[1]:,} targets to be independent, so a sum's interval may "
                "be far off. Calibrate a model that returns that sum.",
                CalibrationWarning,
                stacklevel=3,
            )
        variation = calibration.variation
        return ErrorBars(
            members[0], None, self.request.options.get("enable_backprop", False)
        ).with_parts(
            networks=Networks(tuple(members), other[0] if len(members) > 1 else 0.0),
            noise_model=self.noise.rescaled(variation, calibration.level - variation * level),
            law=Law(float(calibration.df), calibration.skew, bounds),
            coupling=Coupling(shrunk_correlation(z, weight) if correlated else None),
        )

    def coupled(self, bars: ErrorBars) -> ErrorBars:
        """Return the error bars with a coupling of their positions, which takes whole rows."""
        network = self.networks[0]
        if not network.readout.axes or self.rows.y.shape[1] > _MOST_CORRELATED:
            return bars

        def rows() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for _, batch in self._read(self.val_loader):
                mean, noise, epistemic = bars.networks.over(
                    [batch.x], "marginals", False, bars.noise
                )
                y, weight = observed(batch.y, batch.weight, mean, network.layout)
                yield (
                    y - mean,
                    (noise + epistemic).sqrt(),
                    torch.ones_like(y) if weight is None else weight,
                )

        bands = fit_bands(rows(), network.readout.axes, family_with(bars.df))
        return bars.with_parts(coupling=Coupling(bars.correlation, bands))
