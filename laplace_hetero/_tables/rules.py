"""A small decision tree for the chance of an event, kept as plain arrays."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import entr
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

# A slanted boundary is tried only with this many rows for each feature, so as not to be chance.
_ROWS_PER_SLOPE = 20
_PRICE_PER_SLOPE = 2.0


class Rule(NamedTuple):
    """A tree over the features and, as one more, their product with ``slopes``.

    Each node has a column, a threshold, two ``children`` and a chance. A leaf's column is negative.
    """

    slopes: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    chances: np.ndarray

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """Return the columns that the tree reads."""
        return _extended(x, self.slopes)[:, np.unique(self.columns[self.columns >= 0])]

    def leaves(self, features: np.ndarray) -> np.ndarray:
        """Return the node in which each row ends."""
        x = _extended(features, self.slopes)
        nodes = np.zeros(len(x), int)
        while len(rows := np.flatnonzero(self.columns[nodes] >= 0)):
            own = nodes[rows]
            above = x[rows, self.columns[own]] > self.thresholds[own]
            nodes[rows] = self.children[above.astype(int), own]
        return nodes

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.chances[self.leaves(features)]


def _extended(x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.column_stack([x, x @ slopes])


def _grown(
    x: np.ndarray, hit: np.ndarray, weight: np.ndarray, slopes: np.ndarray
) -> tuple[Rule, float]:
    """Return a tree whose splits gain more nats than it takes to name them, and its total cost."""
    price = math.log(x.size) + 1
    bits = price / math.log(2) / weight.sum()
    grower = DecisionTreeClassifier(criterion="entropy", min_impurity_decrease=bits, random_state=0)
    tree = grower.fit(_extended(x, slopes), hit, weight).tree_
    chances = tree.value[:, 0] @ grower.classes_ / tree.value[:, 0].sum(1)
    children = np.stack([tree.children_left, tree.children_right])
    rule = Rule(slopes, tree.feature.copy(), tree.threshold.copy(), children, chances)
    fitted = rule(x)
    return rule, weight @ (entr(fitted) + entr(1 - fitted)) + price * (tree.n_leaves - 1)


def learn_rule(x: np.ndarray, hit: np.ndarray, weight: np.ndarray) -> Rule:
    """Return the chance of ``hit``, with a slanted boundary only where that is worth its price."""
    rule, cost = _grown(x, hit, weight, np.zeros(x.shape[1]))
    if len(x) < _ROWS_PER_SLOPE * x.shape[1] or hit.all() or not hit.any():
        return rule
    slopes = LinearSVC(C=10, dual=False).fit(x, hit, weight).coef_[0]
    slanted, other = _grown(x, hit, weight, slopes / max(np.linalg.norm(slopes), 1e-12))
    return slanted if other + _PRICE_PER_SLOPE * x.shape[1] < cost else rule
