"""Values that a target takes exactly, such as no sales on closed days, and the rows that do."""

import math
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import pairwise_distances_argmin_min

from .features import Features
from .preparation import canonical
from .rows import merged
from .rules import Rule, learn_rule
from .spiked import Spikes
from .targets import LEAST_EXACT, wild_targets

# The commonest values are examined, if they have this share of the rows.
_MOST_VALUES, _LEAST_SHARE = 4, 0.01
_MOST_ROWS = 20_000
# The inputs explain a value where this share of the rows has it, and at most that share of the
# nearest other rows. A rate that only fades to zero has no such edge.
_INSIDE, _OUTSIDE, _NEIGHBOURS = 0.97, 0.6, 30
# A value stands apart if the gap around it is this many times the range of the nearest quarter.
_GAP = 2.0
_ROUNDING = 1e-8


class Gate(NamedTuple):
    """The chance that a target takes a value, given that it takes no earlier gate's."""

    target: int
    value: float
    features: Features
    rule: Rule

    def __call__(self, table: np.ndarray) -> np.ndarray:
        return self.features.average(lambda x: self.rule(x.numpy()), table)


def _candidates(y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    values, inverse, counts = np.unique(y, return_inverse=True, return_counts=True)
    totals = np.bincount(inverse, weight)
    enough = (counts > 1) & (totals >= max(LEAST_EXACT, _LEAST_SHARE * weight.sum()))
    return values[enough][np.argsort(-totals[enough], kind="stable")[:_MOST_VALUES]]


def _stands_apart(y: np.ndarray, weight: np.ndarray, value: float) -> bool:
    """Whether no continuous law could hold both the value and the others, and it is not wild."""
    distances = np.unique(np.abs(y[y != value] - value))
    if len(distances) < 2 * LEAST_EXACT or wild_targets(y, weight)[y == value].any():
        return False
    return distances[0] > _GAP * (np.quantile(distances, 0.25) - distances[0])


def _has_edge(x: np.ndarray, inside: np.ndarray, hit: np.ndarray) -> bool:
    if (~inside).sum() < LEAST_EXACT or not inside.any():
        return False
    distances = pairwise_distances_argmin_min(x[~inside], x[inside])[1]
    return hit[~inside][distances.argsort(kind="stable")[:_NEIGHBOURS]].mean() <= _OUTSIDE


def _rule(x: np.ndarray, y: np.ndarray, weight: np.ndarray, value: float) -> Rule | None:
    """Return the value's chance wherever the members should not have to learn it."""
    rule = learn_rule(x, y == value, weight)
    if _stands_apart(y, weight, value):
        return rule
    # A leaf of a few rows may be pure by chance, and would still claim all that lies beyond them.
    sizes = np.bincount(rule.leaves(x), weight, len(rule.chances))
    sure = (rule.chances >= _INSIDE) & (sizes.round() >= LEAST_EXACT)
    rule = rule._replace(chances=rule.chances * sure)
    return rule if _has_edge(rule.inputs(x), rule(x) > 0, y == value) else None


def _next_gate(
    table: np.ndarray, categorical: np.ndarray, target: int, y: np.ndarray, weight: np.ndarray
) -> Gate | None:
    if not 1 < len(np.unique(y)) < len(y):
        return None
    rows, weight = merged(table, y[:, None], weight, warn=False)
    if not len(values := _candidates(y[rows], weight)):
        return None
    random = np.random.default_rng(0)
    table, y, weight, scaling, _ = canonical(
        table[rows], categorical, y[rows, None], weight, random
    )
    table, y, weight = table[:_MOST_ROWS], y[:_MOST_ROWS], weight[:_MOST_ROWS]
    for value in values:
        features = Features(categorical, scaling)
        x = features.fit(table, 1.0 * (y == value), random).double().numpy()
        if (rule := _rule(x, y[:, 0], weight, value)) is not None:
            return Gate(target, float(value), features, rule)
    return None


def with_true_zeros(y: np.ndarray) -> np.ndarray:
    """Return the targets ``(N, K)`` with 0 for what is zero but for rounding.

    Those values are tiny beside the largest, and a wide gap parts them from all the others.
    """
    share = np.abs(y) / np.nanmax(np.abs(y), 0).clip(min=np.finfo(float).tiny)
    tiny = share < _ROUNDING
    return np.where(tiny & ~(~tiny & (share < 1000 * _ROUNDING)).any(0), 0.0, y)


def without_exact(
    table: np.ndarray, categorical: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> tuple[list[Gate], np.ndarray]:
    """Return gates, and the targets ``(N, K)`` with NaN for the values that those answer for."""
    gates, y = [], y.copy()
    for target, column in enumerate(y.T):
        for _ in range(2 * _MOST_VALUES):
            rows = np.flatnonzero(~np.isnan(column))
            own = table if len(rows) == len(table) else table[rows]
            if (gate := _next_gate(own, categorical, target, column[rows], weight[rows])) is None:
                break
            rows = rows[column[rows] == gate.value]
            column[rows[gate(table[rows]) > 0]] = math.nan
            gates.append(gate)
    return gates, y


def spikes_of(gates: tuple[Gate, ...], table: np.ndarray, targets: int) -> Spikes:
    """Return the exact values of each row's targets, with their chances."""
    depth = np.bincount([gate.target for gate in gates]).max()
    values, chances = np.zeros((2, len(table), targets, depth))
    rest, used = np.ones((len(table), targets)), np.zeros(targets, int)
    for gate in gates:
        own, chance = gate.target, gate(table)
        values[:, own, used[own]], chances[:, own, used[own]] = gate.value, rest[:, own] * chance
        rest[:, own] *= 1 - chance
        used[own] += 1
    ordered, order = torch.from_numpy(values).sort(-1)
    return Spikes.of(ordered, torch.from_numpy(chances).gather(-1, order))
