"""The four curvature structures on their own, against dense formulas."""

import copy
import pickle
from functools import partial

import pytest
import torch

from laplace_hetero._math.jacobian import Block, Jacobian
from laplace_hetero._math.linalg import graded_eigh
from laplace_hetero._structures import (
    DiagCurvature,
    FullCurvature,
    KronCurvature,
    LowRankCurvature,
)

CPU = torch.device("cpu")
STRUCTURES = {
    "diag": DiagCurvature,
    "full": FullCurvature,
    "kron": KronCurvature,
    "damped": partial(KronCurvature, damping=True),
    "lowrank": partial(LowRankCurvature, rank=1000),
}
every = pytest.mark.parametrize("structure", STRUCTURES)
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)
randn = partial(torch.randn, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(grads, inputs, by_target=False):
    """Return the Jacobian of a Linear's weight and bias."""
    return Jacobian([Block(grads, inputs), Block(grads)], by_target)


def batch(rows=9, inputs=3, targets=2):
    return layer(randn(rows, 2, targets, 2), randn(rows, inputs), by_target=targets > 1)


def densely(jacobian):
    return Jacobian([Block(block.dense()) for block in jacobian.expanded().blocks])


def empty(structure, jacobian):
    grads, inputs = jacobian.expanded().blocks[0]
    shapes = [torch.Size([grads.shape[-1], inputs.shape[-1]]), grads.shape[-1:]]
    return STRUCTURES[structure](shapes, CPU, jacobian.groups)


def summed(structure, *jacobians, like=None):
    curvature = empty(structure, like or jacobians[0])
    for jacobian in jacobians:
        curvature.add(jacobian)
    return curvature


def restored(curvature):
    """Return what a checkpoint gives back: a fresh curvature with the same sums."""
    fresh = type(curvature)(curvature.shapes, CPU, curvature.groups)
    for own, stored in zip(fresh.sums, curvature.sums):
        own.copy_(stored)
    return fresh


def rows_of(*jacobians):
    return torch.cat([part.double().expanded().dense().flatten(0, 2) for part in jacobians])


def kron_blocks(curvature):
    return [torch.kron(left, right) for left, right in curvature.factors()]


def dense_precision(structure, jacobian, prior, scale):
    rows = rows_of(jacobian)
    matrix = scale * rows.T @ rows
    if structure in ("full", "lowrank"):
        return matrix + prior * torch.eye(len(matrix))
    if structure == "diag":
        return (matrix.diag() + prior).diag()
    grads, inputs = jacobian.double().expanded().blocks[0]
    left, right = grads.flatten(0, 2).T @ grads.flatten(0, 2), inputs.T @ inputs / len(inputs)

    def shifted(matrix, shift):
        return matrix + shift * torch.eye(len(matrix), dtype=matrix.dtype)

    if structure == "damped":
        weight = torch.kron(*(shifted(scale**0.5 * side, prior**0.5) for side in (left, right)))
    else:
        weight = shifted(scale * torch.kron(left, right), prior)
    return torch.block_diag(weight, shifted(scale * left, prior))


def variances(posterior, jacobian):
    return torch.cat([root.values.square().sum(-1) for root in posterior.roots(jacobian)]).flatten()


@every
@pytest.mark.parametrize("targets", [1, 2])
def test_counts_equal_repeated_rows(structure, targets):
    jacobian, counts = batch(6, targets=targets), torch.tensor([0, 1, 3, 2, 0, 5])
    (grads, inputs), by_target = jacobian.blocks[0], jacobian.by_target
    weighted = empty(structure, jacobian)
    for share in 0.25, 0.75:
        part = share * counts.double()
        weighted.add(layer(grads * part.sqrt().view(-1, 1, 1, 1), inputs, by_target), part[:, None])
    weighted.add(layer(0 * grads, inputs, by_target), 0 * counts[:, None])
    repeated = layer(*(part.repeat_interleave(counts, 0) for part in (grads, inputs)), by_target)
    close(weighted.sums, summed(structure, repeated).sums)


@pytest.mark.parametrize("inputs", [1, 3])
def test_kron_forms_meet_in_the_partial_traces(inputs):
    outer, other = batch(inputs=inputs), batch(inputs=inputs)
    rows = rows_of(other)[:, : 4 * inputs]
    block = (kron_blocks(summed("kron", outer))[0] + rows.T @ rows).view(4, inputs, 4, inputs)
    left, right = torch.einsum("aibi->ab", block), torch.einsum("aiaj->ij", block)
    bias = rows_of(outer, other)[:, 4 * inputs :]
    expected = [torch.kron(left.contiguous(), right.contiguous()) / left.trace(), bias.T @ bias]

    for first, second in (outer, densely(other)), (densely(other), outer):
        close(kron_blocks(summed("kron", first, second, like=outer)), expected)
        continued, merged = (restored(summed("kron", first, like=outer)) for _ in range(2))
        continued.add(second)
        merged.merge(restored(summed("kron", second, like=outer)))
        close([kron_blocks(continued), kron_blocks(merged)], [expected, expected])


@every
def test_ranks_conform_and_merge_to_the_same_sums(structure):
    first = batch()
    shards = [first, densely(batch()), batch().expanded()]
    ranks = [summed(structure, shard, like=first) for shard in shards]
    merged = empty(structure, first)
    for rank in ranks:
        before = copy.deepcopy(rank.sums)
        merged.merge(rank)
        close(rank.sums, before, rtol=0, atol=0)
    layouts = pickle.loads(pickle.dumps([rank.layout() for rank in ranks]))
    ranks.append(empty(structure, first.expanded()))
    for rank in ranks * 2:
        rank.conform(layouts)
    close([sum(parts) for parts in zip(*(rank.sums for rank in ranks))], merged.sums)


def test_full_follows_a_change_of_sparsity():
    parts = batch(), batch().expanded(), batch(), densely(batch())
    close(summed("full", *parts).matrix(), rows_of(*parts).T @ rows_of(*parts))


@every
def test_quadratic_form_and_size(structure):
    jacobian, offset = batch(), randn(16)
    curvature = summed(structure, jacobian)
    expected = offset @ dense_precision(structure, jacobian, 0.25, 0.7) @ offset
    for length in 1, 16:
        close(curvature.quadratic_form(offset, torch.full((length,), 0.25).double(), 0.7), expected)
    assert curvature.nbytes == 8 * {"diag": 16, "full": 128, "lowrank": 256}.get(structure, 44)


@pytest.mark.parametrize("structure", ["diag", "full", "kron", "lowrank"])
@pytest.mark.parametrize("prior", [1e-20, 1e-8, 1.0, 1e12])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e9])
def test_raw_units_and_extreme_priors(structure, prior, unit):
    """The mean's unit and the inputs' differ from the noise's by up to nine orders."""
    grads = torch.randn(200, 2, 1, 2) * torch.tensor([1.0, 1 / unit])
    inputs = (torch.randn(200, 40) + 1) * torch.logspace(-3, 3, 40)[torch.randperm(40)]
    jacobian = layer(grads, inputs)
    curvature, rows = summed(structure, jacobian.double()), rows_of(jacobian)
    factor = torch.linalg.cholesky(dense_precision(structure, jacobian.double(), prior, 1.0))
    expected = torch.linalg.solve_triangular(factor, rows.T, upper=False).square().sum(0)
    prior = torch.tensor([prior], dtype=torch.float64, requires_grad=True)
    logdet = curvature.logdet(prior, 1.0)
    close(logdet, 2 * factor.diag().log().sum(), rtol=1e-7)
    trace = torch.cholesky_inverse(factor).trace()
    close(torch.autograd.grad(logdet, prior)[0][0], trace, rtol=1e-5, atol=0)
    for query, rtol in (jacobian.double(), 2e-4), (jacobian, 1e-3):
        dtype = query.blocks[0].grads.dtype
        posterior = curvature.posterior(prior.detach(), 1.0, dtype)
        close(variances(posterior, query), expected.to(dtype), rtol=rtol, atol=0)
        close(posterior.whiten(rows.to(dtype)).square().sum(1), expected.to(dtype), rtol=rtol)
        draws = posterior.colour(torch.randn(2, 82, dtype=dtype))
        assert draws.dtype == dtype and draws.isfinite().all()


@pytest.mark.parametrize("spread", [0, 5])
def test_graded_eigh_resolves_small_and_dead_rows(spread):
    rows = randn(90, 30) * torch.logspace(-spread, spread, 30)[torch.randperm(30)]
    rows[:, [3, 17]] = 0
    matrix, shift = rows.T @ rows, 1e-20 * torch.eye(30, dtype=torch.float64)
    values, vectors = graded_eigh(matrix)
    assert (values[:2] == 0).all() and (values.diff() >= 0).all()
    close(vectors.T @ vectors, torch.eye(30, dtype=torch.float64))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix + shift))
    close(vectors.square() @ (1 / (values + 1e-20)), inverse.diag(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("structure", ["diag", "full", "kron"])
@pytest.mark.parametrize(("inputs", "targets"), [(128, 1), (101, 3), (3, 40)])
def test_sums_are_whole_whenever_they_are_read(structure, inputs, targets):
    """The sizes span several strips of the triangles, and reading may interrupt the adding."""
    whole = batch(30, inputs, targets)
    curvature, expected = empty(structure, whole), dense_precision(structure, whole, 0.0, 1.0)
    for grads, features in zip(*(part.split(10) for part in whole.blocks[0])):
        assert curvature.sums[0].isfinite().all()
        for rows in slice(4), slice(4, None):
            curvature.add(layer(grads[rows], features[rows], whole.by_target))
    curvature.finish()
    if structure == "kron":
        close(torch.block_diag(*kron_blocks(curvature)), expected)
    else:
        close(curvature.matrix() if structure == "full" else curvature.sums[0].diag(), expected)


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_float32_rows_lose_nothing_in_the_sums(structure):
    """Large offsets, sorted groups, and collinear and dead units."""
    inputs = torch.randn(600, 64) + 1e4 * torch.randn(3, 64).repeat_interleave(200, 0)
    inputs[:, 1], inputs[:, 2] = inputs[:, 0] + 1e-2 * torch.randn(600), 0
    grads, prior = torch.randn(600, 2, 1, 2), torch.ones(1, dtype=torch.float64)
    whole = layer(grads, inputs)
    curvature = summed(structure, *map(layer, grads.split(256), inputs.split(256)))
    factor = torch.linalg.cholesky(dense_precision(structure, whole, 1.0, 1.0))
    expected = torch.linalg.solve_triangular(factor, rows_of(whole).T, upper=False).square().sum(0)
    posterior = curvature.posterior(prior, 1.0, torch.float32)
    close(variances(posterior, whole), expected.float(), rtol=1e-3, atol=0)


def test_kron_decomposes_a_layer_s_output_factor_once():
    (weight, _), (bias, _) = summed("kron", batch()).spectra
    assert weight is bias
