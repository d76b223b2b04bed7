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
    aligned_targets,
    check_targets,
    labels_of,
    repeatable,
)
from .._network.calling import standard_modes
from .._network.checks import check_model, open_loader
from .._network.inputs import Inputs
from .._network.last_layers import last_layers, parameters_under
from .._network.layers import trace_layers
from .._network.network import Network
from .._network.synthetic import shapes_of
from .._network.tracer import Chunk, Tracer
from .._structures import Curvature
from .._warnings import DataWarning
from . import distributed
from .fit import Approximation, Fit, Totals
from .parametrization import check_parametrization, parametrization_sums

# A mean squared standardized residual outside this range gives a warning. It should be near 1.
_USUAL_RESIDUALS = 0.1, 3.0
# With fewer target values than this, that mean is too noisy to warn about.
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
        Called with the sizes of the posterior's parameters, so that a caller can refuse them early.
    check_outputs : bool
        Whether to raise if the outputs look like a mean and a log-variance, and not like natural
        parameters.
    """
    if approximation.structure == "gp":
        if group is not None:
            raise ValueError('"gp" cannot be summed over ranks. Use "kron", "diag" or "full".')
        loader = repeatable(loader)

    def fit_shard(module: nn.Module) -> Fit | None:
        opened = open_loader(module, loader, approximation.batches)
        if opened is None:
            return None
        settled = replace(approximation, batches=opened.form)
        network = _checked_network(model, module, opened.few, settled)
        before_pass([shape.numel() for shape in network.shapes])

        tracer = Tracer(network, approximation.backpack, approximation.structure == "kron")
        is_in_doubt = check_outputs and not network.has_natural_layer
        batches = opened.form.trimmed(opened.batches)
        curvature, n_targets, totals = _accumulate(
            tracer, batches, approximation, check_outputs=is_in_doubt
        )
        if curvature.wants_second_pass():
            _, _, totals = _accumulate(tracer, opened.form.read(loader), approximation, curvature)

        if not math.isfinite(totals.loss + float(sum(part.sum() for part in curvature.sums))):
            raise ValueError(
                f"The loss or the curvature overflowed {network.dtype}, or the model has a NaN "
                "gradient. Standardize inputs and targets, set `min_precision`, or use "
                "`model.double()`."
            )
        return Fit(settled, network, curvature, n_targets, totals)

    with standard_modes(next(model.parameters()).device):
        if group is not None:
            return distributed.fit_on_all_ranks(group, model, approximation, fit_shard)
        fit = fit_shard(approximation.snapshot(model))
        if fit is None:
            raise ValueError(EMPTY_LOADER)
        return fit


def _checked_network(
    model: nn.Module, module: nn.Module, x: Inputs, approximation: Approximation
) -> Network:
    """Check ``module``, a private copy of ``model``, on a few rows ``x``, and return a ``Network``.

    The result pairs the copy with the parameters that the posterior is over. If the
    ``approximation`` names none, the last layers are found from this forward pass.
    """
    seen = trace_layers(module, x)
    refuse_channels_first(seen)
    check_model(module, x, approximation.batches)
    names = approximation.subset.select(model)[0]
    if names is None:
        names = parameters_under(module, last_layers(module, seen, NATURAL))
    return approximation.network(module, names, shapes_of(x))


class _ChunkTerms(NamedTuple):
    """What one chunk of rows contributes to a fit.

    ``jacobian`` has the vectors whose outer products add to the curvature, and ``weight`` the
    labels' weights ``(N, K)``. ``sums`` is a tensor on the device, with the summed loss, the summed
    squared standardized residuals and, for weighted labels, the counts of the data. Without weights
    those counts follow from the shapes, and are in ``totals``.
    """

    jacobian: Jacobian
    weight: Tensor | None
    parametrization_sums: Tensor | None
    n_targets: int
    sums: Tensor
    totals: Totals


def _chunk_terms(
    approximation: Approximation,
    dtype: torch.dtype,
    check_outputs: bool,
    batch: Batch,
    chunk: Chunk,
) -> tuple[_ChunkTerms, list[Tensor]]:
    """Return the curvature and loss terms of one ``chunk`` of a training ``batch``'s rows.

    Also return the tensors that the caller must check for NaN and inf. With ``check_outputs``, the
    terms include statistics that test whether the outputs are really natural parameters.
    """
    family = approximation.family
    shape = (*chunk.output.shape[:-1], count_targets(chunk.output))
    mean, precision = chunk.moments(dtype)
    y, weight = aligned_targets(*labels_of(batch, chunk.rows), mean.view(shape))
    y = y.reshape(mean.shape)
    if approximation.empirical:
        directions = gradient_direction(mean, precision, y, family)
    else:
        directions = fisher_directions(mean, precision, family)

    residual = y - mean
    squares = precision * residual * residual
    losses = family.energy(squares).sub(precision.log(), alpha=0.5)
    values = torch.stack([losses, squares])
    if weight is None:
        sums = values.sum((1, 2), dtype=torch.float64)
        totals = Totals(0.0, 0.0, shape[0], len(mean), mean.numel())
    else:
        # A row, or a position, counts as often as the most repeated of its targets.
        weight = weight.reshape(mean.shape)
        counts = weight.amax(1)
        directions = directions * weight.sqrt()[:, None, None]
        row_counts = counts.view(shape[0], -1).amax(1)
        parts = *(values * weight), row_counts, counts, weight
        sums = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        totals = Totals()

    jacobian = chunk.jacobian(directions, approximation.empirical)
    output_sums = None
    if check_outputs:
        output_sums = parametrization_sums(mean, precision, y, weight)
    return _ChunkTerms(jacobian, weight, output_sums, shape[-1], sums, totals), [sums]


def _accumulate(
    tracer: Tracer,
    batches: Iterable[tuple[int, Batch]],
    approximation: Approximation,
    curvature: Curvature | None = None,
    check_outputs: bool = False,
) -> tuple[Curvature, int, Totals]:
    """Add the batches to a curvature, and return it, the number of targets and the rows' totals.

    The totals are the summed loss, the squared residuals and the counts of the data. Without a
    ``curvature``, a new one is started.
    """
    network = tracer.network
    terms = None
    totals = Totals()
    sums = torch.zeros(len(totals), dtype=torch.float64, device=network.device)
    output_sums: Tensor | int = 0
    for index, batch in batches:
        work = partial(_chunk_terms, approximation, network.dtype, check_outputs, batch)
        for terms, finite in tracer.map(work, batch.x, index):
            if not finite:
                check_targets(batch.y, batch.weight, index)
            if curvature is None:
                curvature = approximation.empty_curvature(network, terms.jacobian.groups)
            if terms.weight is not None:
                _check_equal_weights(approximation, terms.weight)
            curvature.add(terms.jacobian, terms.weight)
            if terms.parametrization_sums is not None:
                output_sums = output_sums + terms.parametrization_sums
            sums[: len(terms.sums)] += terms.sums
            totals = totals.plus(terms.totals)

    if curvature is None or terms is None:
        raise ValueError(EMPTY_LOADER)
    if isinstance(output_sums, Tensor):
        check_parametrization(output_sums)
    return curvature, terms.n_targets, totals.plus(Totals(*sums.tolist()))


def warn_of_residuals(fit: Fit) -> None:
    """Warn if the root mean square of the standardized training residuals is far from 1."""
    totals = fit.totals
    squares = totals.squares / totals.n_values
    low, high = _USUAL_RESIDUALS
    if totals.n_values >= _VALUES_TO_JUDGE and not low < squares < high:
        warnings.warn(
            f"The standardized residuals have a root mean square of {squares**0.5:.3g}, far from "
            "1, so the model's own noise does not fit these rows. That is to be expected if it is "
            "not trained yet. Otherwise check that the targets are scaled as in training.",
            DataWarning,
            stacklevel=3,
        )


def _check_equal_weights(approximation: Approximation, weight: Tensor) -> None:
    """Raise if a row's targets have unequal weights under a Kronecker-factored empirical Fisher."""
    pools_targets = approximation.empirical and approximation.structure == "kron"
    if pools_targets and (weight != weight[:, :1]).any():
        raise ValueError(
            "The targets have different gaps or weights, which Kronecker factors of the empirical "
            'Fisher cannot keep apart. Leave `backend` out, or use hessian_structure="full".'
        )


def merge_fits(new: Fit, old: Fit) -> Fit:
    """Return a fit with the curvatures and losses of two added up, for ``fit(override=False)``.

    ``new``'s curvature is changed in place and reused, and ``old`` stays as it is.
    """

    def layout(fit: Fit) -> object:
        network = fit.network
        return network.names, network.shapes, network.device, fit.n_targets

    if layout(new) != layout(old):
        raise ValueError(
            "`override=False` needs the same parameters, device and targets as the earlier fit. "
            "Fit with `override=True`."
        )
    new_weights = new.network.module.parameters()
    old_weights = old.network.module.parameters()
    if not all(map(torch.equal, new_weights, old_weights)):
        warnings.warn(
            "The weights changed since the earlier fit, so `override=False` adds curvature and "
            "loss from two different networks. Unless you mean that, as in continual learning, "
            "fit all the rows with `override=True`.",
            stacklevel=3,
        )
    with standard_modes(new.network.device):
        new.curvature.merge(old.curvature)
    return replace(new, totals=new.totals.plus(old.totals))
