"""From a numeric table and its targets to the encoded rows that the ensemble trains on.

The rows are put in an order that depends on neither their given order nor the units, and are then
shuffled. ``rows.py`` cuts the folds from that order.
"""

import numpy as np

from .features import SPAN, WILD_RATIO, Features
from .rows import Rows, merge_duplicates, table_hashes
from .scaling import Scaling, snapped
from .targets import Targets, encode_targets


def canonical_order(
    table: np.ndarray,
    categorical: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Scaling, Scaling]:
    """Sort the rows by a hash of their standardized values, and then shuffle them.

    The result depends on neither the given order nor the units. Return the reordered ``table``,
    ``y`` and ``weight``, and the standardizations of the numeric columns and of the targets.
    """
    numbers = table[:, ~categorical]
    x_scaling = Scaling(numbers, WILD_RATIO, SPAN)
    y_scaling = Scaling(y)

    parts = [x_scaling(numbers)[:, x_scaling.varies]]
    # Ranks, so that a category whose rows were all left out leaves no trace.
    parts += [
        np.unique(codes, return_inverse=True)[1][:, None] for codes in table[:, categorical].T
    ]
    parts.append(y_scaling(y)[:, y_scaling.varies])
    order = table_hashes(snapped(np.abs(np.hstack(parts)))).argsort(kind="stable")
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
    """Return the encodings of the features and the targets, and the encoded training rows.

    The encoded rows stay the same, bit for bit, if the data's units or row order change, if
    repeated rows are given as weights, or if a constant target is added.
    """
    varies = Scaling(y).varies
    is_missing = np.isnan(y)
    if varies.any():
        is_missing = is_missing[:, varies]
    has_label = ~is_missing.all(1)
    if not has_label.all():
        # A constant target is the same in every row, so it stays known when its rows are dropped.
        y = np.where(varies, y, np.nanmedian(y, 0))
        table = table[has_label]
        y = y[has_label]
        weight = weight[has_label]

    rows, weight = merge_duplicates(table, y * varies, weight)
    table, y, weight, x_scaling, y_scaling = canonical_order(
        table[rows], categorical, y[rows], weight, random
    )
    features = Features(categorical, x_scaling)
    x = features.fit(table, snapped(y_scaling(y))[:, y_scaling.varies], random)
    targets, z, weights = encode_targets(x, y, weight, y_scaling, ends)
    return features, targets, Rows(x, z, weights)
