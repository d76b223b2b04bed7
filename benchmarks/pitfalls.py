"""The figures behind the manual's pitfalls, on the networks of `structures.py`.

python benchmarks/pitfalls.py DATA_DIR
"""

import math
from contextlib import suppress

import networks
from laplace import Laplace
from sizes import sized
from sklearn.metrics import roc_auc_score
from tables import Split, print_means, scores, small_splits

from laplace_hetero import HeteroEF


def tuned(model, data: Split, subset: str, structure: str, **options):
    la = Laplace(model, "heteroscedastic_regression", subset, structure, **options)
    la.fit([data[:2]])
    la.optimize_prior_precision(n_steps=sized(300, 2))
    return la


def measure(raw: Split):
    data, scale = raw.standardized()
    model, x, far = networks.natural(data.x, data.y), data.x_test, data.far_rows()
    last, every = (tuned(model, data, subset, "full") for subset in ("last_layer", "all"))
    draws, limit = (last.predict_distribution(x, method) for method in ("sampling", "exact"))
    error = (draws.epistemic_variance / limit.epistemic_variance - 1).abs().median()
    yield "30 draws: median error of the epistemic variance", error
    fisher = tuned(model, data, "last_layer", "diag", backend=HeteroEF)
    for label, result in [
        ("diag empirical Fisher, 30 draws", fisher.predict_distribution(x, "sampling")),
        ("full GGN, linearized", last.predict_distribution(x)),
    ]:
        own = scores(result, data.y_test, scale)
        yield f"{label}: test log-likelihood", own["test_ll"]
        yield f"{label}: RMSE", own["rmse"]
    for method in "linearized", "sampling", "exact":
        std = math.inf
        with suppress(ValueError):  # The moments overflowed.
            std = every.predict_distribution(x, method).epistemic_variance.sqrt().median()
        yield f"all weights, {method}: median epistemic std", std
    unbounded = tuned(networks.natural(data.x, data.y, 0.0), data, "last_layer", "diag")
    for label, la in ("0", unbounded), ("0.1", last):
        yield f"far rows, min_precision={label}: largest mean", la(far)[0].abs().max()
    for label, la in ("last layer", last), ("all weights", every):
        variances = la([(x,), (far,)])[2].flatten()
        yield f"far rows, {label}: AUROC", roc_auc_score([0] * len(x) + [1] * len(x), variances)


records = [
    {"table": name, "method": label, "mean of 3 splits": float(value)}
    for name, raw in small_splits(__doc__)
    for label, value in measure(raw)
]
print_means(records, {"mean of 3 splits": ".3g"})
