"""One pass over a loader: the loss and the curvature of every row that it yields."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._math.jacobian import Jacobian
from .._math.layout import NATURAL
from .._math.natural import count_targets, fisher_directions, gradient_direction
from .._network.axes import refuse_channels_first
from .._network.batches import (
    EMPTY_LOADER,
    Batch,
    Loader,
    check_targets,
    labels_of,
    observed,
    repeatable,
)
from .._network.calling import own_modes
from .._network.checks import check_model, open_loader
from .._network.inputs import Inputs
from .._network.last_layers import last_layers, parameters_under
from .._network.layers import survey
from .._network.network import Network
from .._network.synthetic import layout_of
from .._network.tracer import Chunk, Tracer
from .._structures import Curvature
from .._warnings import DataWarning
from . import distributed
from .fit import Approximation, Fit, Totals
from .readings import check_reading, reading_sums

# Bounds on the mean squared standardized residual, and the values it takes to judge it.
_USUAL_RESIDUALS = 0.1, 3.0
_VALUES_TO_JUDGE = 16


def fit_curvature(
    model: nn.Module,
    loader: Loader,
    approximation: Approximation,
    group: ProcessGroup | None = None,
    before_pass: Callable[[list[int]], object] = lambda sizes: None,
    check_outputs: bool = False,
) -> Fit:
    """Sum the curvature over one pass, at the model's present weights.

    Parameters
    ----------
    model, loader, approximation
        What to fit, on which rows, and how.
    group : ProcessGroup, optional
        The ranks whose shards are summed.
    before_pass : callable
        Called with the covered parameters' sizes, so that a caller can refuse them early.
    check_outputs : bool
        Whether to refuse a mean and a log-variance.
    """

    if approximation.structure == "gp":
        if group is not None:
            raise ValueError('"gp" cannot be summed over ranks. Use "kron", "diag" or "full".')
        loader = repeatable(loader)

    def fit_shard(module: nn.Module) -> Fit | None:
        if (opened := open_loader(module, loader, approximation.batches)) is None:
            return None
        settled = replace(approximation, batches=opened.form)
        network = _examine(model, module, opened.few, settled)
        before_pass([shape.numel() for shape in network.shapes])
        tracer = Tracer(network, approximation.backpack, approximation.structure == "kron")
        is_in_doubt = check_outputs and not network.has_natural_layer
        curvature, n_targets, totals = _accumulate(
            tracer, opened.form.trimmed(opened.batches), approximation, with_readings=is_in_doubt
        )
        if curvature.wants_second_pass():
            totals = _accumulate(tracer, opened.form.read(loader), approximation, curvature)[2]
        if not math.isfinite(totals.loss + float(sum(part.sum() for part in curvature.sums))):
            raise ValueError(
                f"The loss or the curvature overflowed {network.dtype}, or the model has a NaN "
                "gradient. Standardize inputs and targets, set `min_precision`, or use "
                "`model.double()`."
            )
        return Fit(settled, network, curvature, n_targets, totals)

    with own_modes(next(model.parameters()).device):
        if group is not None:
            return distributed.fit_on_all_ranks(group, model, approximation, fit_shard)
        if (fit := fit_shard(approximation.snapshot(model))) is None:
            raise ValueError(EMPTY_LOADER)
        return fit


def _examine(
    model: nn.Module, module: nn.Module, x: Inputs, approximation: Approximation
) -> Network:
    """Check a model's snapshot on a few rows, and return it with the weights to cover."""
    seen = survey(module, x)
    refuse_channels_first(seen)
    check_model(module, x, approximation.batches)
    names = approximation.subset.select(model)[0]
    if names is None:
        names = parameters_under(module, last_layers(module, seen, NATURAL))
    return approximation.network(module, names, layout_of(x))


class _Terms(NamedTuple):
    """One chunk's Jacobian, its labels' weights, and its share of the ``Totals``.

    ``readings`` has the ``reading_sums``, if they were asked for.
    """

    jacobian: Jacobian
    weight: Tensor | None
    readings: Tensor | None
    n_targets: int
    sums: Tensor
    totals: Totals


def _terms(
    approximation: Approximation,
    dtype: torch.dtype,
    with_readings: bool,
    batch: Batch,
    chunk: Chunk,
) -> tuple[_Terms, list[Tensor]]:
    family = approximation.family
    shape = (*chunk.output.shape[:-1], count_targets(chunk.output))
    mean, precision = chunk.moments(dtype)
    y, weight = observed(*labels_of(batch, chunk.rows), mean.view(shape))
    y = y.reshape(mean.shape)
    if approximation.empirical:
        directions = gradient_direction(mean, precision, y, family)
    else:
        directions = fisher_directions(mean, precision, family)
    residual = y - mean
    squares = precision * residual * residual
    values = torch.stack([family.energy(squares).sub(precision.log(), alpha=0.5), squares])
    if weight is None:
        sums = values.sum((1, 2), dtype=torch.float64)
        totals = Totals(0.0, 0.0, shape[0], len(mean), mean.numel())
    else:
        # A row, or a position, counts as often as the most repeated of its targets.
        weight = weight.reshape(mean.shape)
        counts = weight.amax(1)
        directions = directions * weight.sqrt()[:, None, None]
        parts = *(values * weight), counts.view(shape[0], -1).amax(1), counts, weight
        sums = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        totals = Totals()
    jacobian = chunk.jacobian(directions, approximation.empirical)
    readings = reading_sums(mean, precision, y, weight) if with_readings else None
    return _Terms(jacobian, weight, readings, shape[-1], sums, totals), [sums]


def _accumulate(
    tracer: Tracer,
    batches: Iterable[tuple[int, Batch]],
    approximation: Approximation,
    curvature: Curvature | None = None,
    with_readings: bool = False,
) -> tuple[Curvature, int, Totals]:
    """Add the batches to a curvature; also return the number of targets and the rows' totals."""
    network = tracer.network
    terms = None
    totals = Totals()
    sums = torch.zeros(len(totals), dtype=torch.float64, device=network.device)
    readings: Tensor | int = 0
    for index, batch in batches:
        work = partial(_terms, approximation, network.dtype, with_readings, batch)
        for terms, finite in tracer.map(work, batch.x, index):
            if not finite:
                check_targets(batch.y, batch.weight, index)
            if curvature is None:
                curvature = approximation.empty_curvature(network, terms.jacobian.groups)
            if terms.weight is not None:
                _check_gaps(approximation, terms.weight)
            curvature.add(terms.jacobian, terms.weight)
            if terms.readings is not None:
                readings = readings + terms.readings
            sums[: len(terms.sums)] += terms.sums
            totals = totals.plus(terms.totals)
    if curvature is None or terms is None:
        raise ValueError(EMPTY_LOADER)
    if isinstance(readings, Tensor):
        check_reading(readings)
    return curvature, terms.n_targets, totals.plus(Totals(*sums.tolist()))


def warn_of_residuals(fit: Fit) -> None:
    """Warn if the standardized residuals are far from the size that the noise promises."""
    totals = fit.totals
    squares = totals.squares / totals.n_values
    if (
        totals.n_values >= _VALUES_TO_JUDGE
        and not _USUAL_RESIDUALS[0] < squares < _USUAL_RESIDUALS[1]
    ):
        warnings.warn(
            f"The standardized residuals have a root mean square of {squares**0.5:.3g}, far from "
            "1, so the model's own noise does not fit these rows. That is to be expected if it is "
            "not trained yet. Otherwise check that the targets are scaled as in training.",
            DataWarning,
            stacklevel=3,
        )


def _check_gaps(approximation: Approximation, weight: Tensor) -> None:
    pools = approximation.empirical and approximation.structure == "kron"
    if pools and (weight != weight[:, :1]).any():
        raise ValueError(
            "The targets have different gaps or weights, which Kronecker factors of the empirical "
            'Fisher cannot keep apart. Leave `backend` out, or use hessian_structure="full".'
        )


def continued(new: Fit, old: Fit) -> Fit:
    """Return the fit of the rows of both. It takes over ``new``'s curvature, and leaves ``old``."""

    def layout(fit: Fit) -> object:
        network = fit.network
        return network.names, network.shapes, network.device, fit.n_targets

    if layout(new) != layout(old):
        raise ValueError(
            "`override=False` needs the same parameters, device and targets as the earlier fit. "
            "Fit with `override=True`."
        )
    if not all(map(torch.equal, *(fit.network.module.parameters() for fit in (new, old)))):
        warnings.warn(
            "The weights changed since the earlier fit, so `override=False` adds curvature and "
            "loss from two different networks. Unless you mean that, as in continual learning, "
            "fit all the rows with `override=True`.",
            stacklevel=3,
        )
    with own_modes(new.network.device):
        new.curvature.merge(old.curvature)
    return replace(new, totals=new.totals.plus(old.totals))
