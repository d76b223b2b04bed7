"""The models behind the stored checkpoints, and the script that writes those of a new format.

`python tests/stored.py` refuses to overwrite a format's folder: what was stored must keep opening.
"""

from pathlib import Path

import torch
from helpers import EVERY, fitted, problem
from laplace import Laplace

from laplace_hetero import HeteroscedasticLaplaceRegressor, StudentTLikelihood, add_error_bars
from laplace_hetero._pickles import FORMAT_VERSION

SOURCES = ["last_layer", "subnetwork", "lowrank", "regressor", "estimator"]


def checkpoint_model():
    return problem(2, "softplus", 0.1)[0]


def regressor():
    model = checkpoint_model()
    return HeteroscedasticLaplaceRegressor(model[:2], model[2], prior_precision=0.5)


def kernel(model):
    return Laplace(model, StudentTLikelihood(4), "all", "gp", n_subset=5)


def write_predictors(folder):
    """What format 2 added: a kernel on a subset under Student-t noise, and `ErrorBars`."""
    model, x, y = problem(2, "softplus", 0.1, rows=50)
    la, loaders = kernel(model), ([(x[:25], y[:25])], [(x[25:], y[25:])])
    la.fit([(x, y)])
    kept, refitted = (
        add_error_bars(model, *loaders, spread="natural", refit_mean=refit) for refit in (0, 1)
    )
    sources = [la, kept, refitted.condition(x[:2], y[:2]), la.condition(x[:2], y[:2])]
    states, results = [s.state_dict() for s in sources], [s(x[:3]) for s in sources]
    torch.save((model.state_dict(), states, x[:3], results), folder / "predictors.pt")
    torch.save(sources, folder / "predictors.pickle")


def messy_table():
    import pandas as pd

    x, noise = torch.randn(2, 90, generator=torch.Generator().manual_seed(0)).numpy()
    days = pd.date_range("2020-01-01", periods=90)
    X = pd.DataFrame({"x": x, "group": list("abcdefghi") * 10, "day": days})
    return X, (abs(x) + x + noise).clip(0)


def write_ensemble(folder):
    """An estimator with every kind of member and of column."""
    from laplace_hetero.estimator import HeteroscedasticMLPRegressor

    X, y = messy_table()
    estimator = HeteroscedasticMLPRegressor(
        [(2,)], max_rounds=4, random_state=0, extra_members=True
    )
    quantiles = estimator.fit(X, y).predict_quantiles(X[:5])
    assert len(estimator.members_) == 10
    torch.save((estimator, quantiles), folder / "ensemble.pickle")


def write(folder):
    from laplace_hetero.estimator import HeteroscedasticMLPRegressor

    folder.mkdir(parents=True)
    write_predictors(folder)
    write_ensemble(folder)
    model, x, y = problem(2, "softplus", 0.1)
    query = torch.randn(3, 3).double()
    options = {"prior_precision": 2.0, "prior_mean": 0.1, "temperature": 1.5}
    fits = {pair: fitted(model, x, y, *pair, **options) for pair in EVERY}
    for pair, la in fits.items():
        stored = {"weights": model.state_dict(), "state": la.state_dict(), "x": query}
        stored |= {"prediction": la(query), "evidence": la.log_marginal_likelihood()}
        torch.save(stored, folder / "{}_{}.pt".format(*pair))
    trained = regressor().fit([(x, y)])
    stored = {"state": trained.state_dict(), "x": query, "prediction": trained.laplace(query)}
    torch.save(stored, folder / "regressor.pt")
    estimator = HeteroscedasticMLPRegressor([(2,), (2, 2)], max_rounds=2, random_state=0).fit(x, y)
    sources = fits["last_layer", "kron"], fits["subnetwork", "full"], fits["all", "lowrank"]
    for name, source in zip(SOURCES, (*sources, trained, estimator)):
        prediction = getattr(source, "laplace", source).predict_distribution(query)
        moments = prediction.mean, prediction.aleatoric_variance, prediction.epistemic_variance
        torch.save((source, query, moments), folder / f"{name}.pickle")


if __name__ == "__main__":
    write(Path(__file__).parent / "checkpoints" / f"format_{FORMAT_VERSION}")
