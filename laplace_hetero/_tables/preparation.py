"""From a table of numbers and codes to the rows that the members train on."""

import numpy as np

from .features import SPAN, WILD_RATIO, Features
from .rows import Rows, merged, row_hashes
from .scaling import Scaling, snapped
from .targets import Targets, encode_targets


def canonical(
    table: np.ndarray,
    categorical: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Scaling, Scaling]:
    """Return rows in an order that depends on neither their own nor the units, and two scalings."""
    numbers = table[:, ~categorical]
    x_scaling = Scaling(numbers, WILD_RATIO, SPAN)
    y_scaling = Scaling(y)
    parts = [x_scaling(numbers)[:, x_scaling.varies]]
    # Ranks, so that a category whose rows were all left out leaves no trace.
    parts += [
        np.unique(codes, return_inverse=True)[1][:, None] for codes in table[:, categorical].T
    ]
    parts.append(y_scaling(y)[:, y_scaling.varies])
    order = row_hashes(snapped(np.abs(np.hstack(parts)))).argsort(kind="stable")
    del numbers, parts
    order = order[random.permutation(len(order))]
    table = table[order]
    y = y[order]
    weight = snapped(weight[order]).clip(2.0**-24)
    x_scaling.orient(table[:, ~categorical])
    y_scaling.orient(y)
    return table, y, weight, x_scaling, y_scaling


def prepare(
    table: np.ndarray,
    categorical: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    ends: np.ndarray,
    random: np.random.Generator,
) -> tuple[Features, Targets, Rows]:
    """Return the encodings and the encoded rows.

    The rows are the same, bit for bit, in any units, in any order, with weights for repeats, and
    beside constant targets.
    """
    varies = Scaling(y).varies
    teaches = ~np.isnan(y[:, varies] if varies.any() else y).all(1)
    if not teaches.all():
        # A constant target is the same in every row, so it stays known when its rows are dropped.
        y = np.where(varies, y, np.nanmedian(y, 0))
        table = table[teaches]
        y = y[teaches]
        weight = weight[teaches]
    rows, weight = merged(table, y * varies, weight)
    table, y, weight, x_scaling, y_scaling = canonical(
        table[rows], categorical, y[rows], weight, random
    )
    features = Features(categorical, x_scaling)
    x = features.fit(table, snapped(y_scaling(y))[:, y_scaling.varies], random)
    targets, z, weights = encode_targets(x, y, weight, y_scaling, ends)
    return features, targets, Rows(x, z, weights)
