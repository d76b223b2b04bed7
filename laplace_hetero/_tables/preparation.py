"""From a table of numbers and codes to the rows that the members train on."""

import numpy as np

from .features import SPAN, WILD_RATIO, Features
from .rows import Rows, merged, row_hashes
from .scaling import Scaling, snapped
from .targets import Targets, encode_targets, support_of


def prepare(
    table: np.ndarray,
    categorical: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    support: object,
    random: np.random.Generator,
) -> tuple[Features, Targets, Rows]:
    """Return the encodings and the encoded rows.

    The rows are the same, bit for bit, in any units, in any order, and with weights for repeats.
    """
    rows, weight = merged(table, y, weight)
    table, y = table[rows], y[rows]
    numbers = table[:, ~categorical]
    x_scaling, y_scaling = Scaling(numbers, WILD_RATIO, SPAN), Scaling(y)
    parts = [x_scaling(numbers)[:, x_scaling.varies], table[:, categorical]]
    parts.append(y_scaling(y)[:, y_scaling.varies])
    order = row_hashes(snapped(np.abs(np.hstack(parts)))).argsort(kind="stable")
    del numbers, parts
    order = order[random.permutation(len(order))]
    table, y, weight = table[order], y[order], snapped(weight[order]).clip(2.0**-24)
    x_scaling.orient(table[:, ~categorical])
    y_scaling.orient(y)
    features = Features(categorical, x_scaling)
    x = features.fit(table, snapped(y_scaling(y))[:, y_scaling.varies], random)
    targets, z, weights, side = encode_targets(x, y, weight, y_scaling, support_of(y, support))
    return features, targets, Rows(x, z, weights, side)
