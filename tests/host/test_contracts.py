"""The interfaces of laplace-torch, BoTorch and scikit-learn are met in full, or refused."""

import inspect
import io

import laplace
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition.objective import (
    ExpectationPosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.models.transforms import Normalize, Standardize
from helpers import NAME, SUBNETWORK, build, close, every, fitted, problem
from laplace.utils import LargestVarianceSWAGSubnetMask, RunningGaussianNLLMetric
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from laplace_hetero import HeteroEF, NaturalGaussianLikelihood, StudentTLikelihood, conformalize
from laplace_hetero.bayesopt import HeteroscedasticLaplaceModel
from laplace_hetero.estimator import HeteroscedasticMLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def small():
    return HeteroscedasticMLPRegressor([(2,)], max_rounds=1, random_state=0)


@every
def test_arguments_are_in_the_hosts_order(subset, structure):
    la = build(problem()[0], subset, structure)
    stock = next(cls for cls in type(la).__bases__ if cls.__module__.startswith("laplace."))
    own, host = (list(inspect.signature(cls).parameters) for cls in (type(la), stock))
    assert {*host} <= {*own}
    if subset != "subnetwork" and structure != "lowrank":
        assert own[: len(host)] == host


def test_a_backend_in_the_hosts_position():
    model, x, y = problem()
    la = laplace.Laplace(
        model, NAME, "subnetwork", "full", SUBNETWORK, 1.0, 1.0, 0.0, 1.0, HeteroEF
    )
    la.fit([(x, y)])
    close(la.H, fitted(model, x, y, "subnetwork", backend=HeteroEF).H)
    assert not la.enable_backprop
    with pytest.raises(ValueError, match="backend="):
        laplace.Laplace(model, NAME, "all", "lowrank", HeteroEF)


def test_a_likelihood_is_honoured_or_refused():
    class Doubled(NaturalGaussianLikelihood):
        def output_hessian(self, f, y=None):
            return 2 * super().output_hessian(f, y)

    model, x, y = problem()
    la, expected = build(model), laplace.Laplace(model, StudentTLikelihood(4), "last_layer", "full")
    for refused in (
        lambda: laplace.Laplace(model, Doubled()),
        lambda: setattr(la, "likelihood", Doubled()),
    ):
        with pytest.raises(ValueError, match="output_hessian"):
            refused()
    la.likelihood = StudentTLikelihood(4)
    la.fit([(x, y)]), expected.fit([(x, y)])
    close(la.H, expected.H)
    for other in NAME, "regression":
        with pytest.raises(ValueError, match="likelihood"):
            la.likelihood = other


def test_the_hosts_other_methods():
    model, x, y = problem(2)
    la, weights = (
        build(model, "all", "kron", prior_precision=4.0, prior_mean=0.5),
        torch.randn(36).double(),
    )
    close(la.log_prob(weights), torch.distributions.Normal(0.5, 0.5).log_prob(weights).sum(), 1e-6)
    la.damping = np.True_
    la.enable_backprop = True
    la.fit([(x, y)])
    torch.save(la.state_dict(), file := io.BytesIO())
    loaded = build(model, "all", "kron", damping=True)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert loaded.enable_backprop
    close(loaded(x), fitted(model, x, y, "all", "kron", damping=True, prior_precision=4.0)(x))
    last = fitted(model, x, y)
    close(last.functional_variance_fast(x), last(x, diagonal_output=True)[::2])


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("pred_type", ["glm", "nn"])
def test_keywords_reach_the_model(subset, pred_type):
    class Scaled(nn.Sequential):
        def forward(self, x, scale=1.0, shift=0.0):
            return super().forward(scale * x + shift)

    model, x, y = problem()
    la, shift = fitted(Scaled(*model), x, y, subset), torch.randn_like(x)
    close(
        la(x, pred_type, generator=torch.Generator(), scale=2.0, shift=shift),
        la(2 * x + shift, pred_type, generator=torch.Generator()),
    )


def test_composed_metrics_the_likelihoods_name_and_the_swag_mask():
    model, x, y = problem(rows=40)
    la, chosen = fitted(model, x[:5], y[:5]), []
    for loss in None, 2 * RunningGaussianNLLMetric() + MeanSquaredError():
        la.optimize_prior_precision(
            "glm", "gridsearch", val_loader=[(x, 2 * y)], grid_size=9, loss=loss
        )
        chosen.append(la.prior_precision)
    close(*chosen)
    assert laplace.get_likelihood(NAME) == NaturalGaussianLikelihood()
    mask = LargestVarianceSWAGSubnetMask(model, 5, NAME, swag_n_snapshots=2)
    assert len(mask.select(DataLoader(TensorDataset(x, y), 20))) == 5


def test_botorchs_transforms_and_subsets():
    la = fitted(*problem(2))
    model, X = HeteroscedasticLaplaceModel(la), torch.randn(4, 3).double()
    mean, _, covariance = la(X, joint=True)
    average = torch.eye(2).kron(torch.ones(1, 2) / 2).kron(torch.eye(2)).double()
    result = model.posterior(X, posterior_transform=ExpectationPosteriorTransform(2).double())
    close(result.mean.flatten(), average @ mean)
    close(result.variance.flatten(), (average @ covariance @ average.T).diag())

    class Sees(ScalarizedPosteriorTransform):
        def forward(self, posterior, X=None):
            return X

    assert model.posterior(X, posterior_transform=Sees(torch.ones(2))) is X
    second = model.subset_output([1])
    assert (second.num_outputs, model.num_outputs) == (1, 2)
    close(second.posterior(X).variance, model.posterior(X).variance[:, 1:])
    model.input_transform = Normalize(3, bounds=torch.tensor([[0.0] * 3, [2.0] * 3]).double())
    model.outcome_transform, targets = Standardize(2), 5 + 3 * torch.randn(9, 2).double()
    model.outcome_transform(targets)
    close(model.posterior(X).mean, la(X / 2)[0] * targets.std(0) + targets.mean(0))


@pytest.mark.parametrize("bad", [None, np.inf])
def test_the_estimator_refuses_a_bad_object_target(bad):
    with pytest.raises(ValueError, match=r"NaN|inf"):
        small().fit(np.eye(4), np.array([1.0, bad, 3.0, 4.0], dtype=object))


def test_conformalize_matches_targets_by_name_and_looks_through_wrappers():
    _, x, y = problem(2, rows=40)
    X, y = x.numpy(), pd.DataFrame(y.numpy() * [1, 100], columns=["a", "b"])
    pipeline = make_pipeline(StandardScaler(), small()).fit(X, y)
    scaled = pipeline[0].transform(X)
    expected = conformalize(pipeline[-1], [(scaled, y)]).interval(scaled)
    for source in pipeline, GridSearchCV(pipeline, {}, cv=2).fit(X, y):
        close(conformalize(source, [(X, y[["b", "a"]])]).interval(X), expected)
    with pytest.raises(ValueError, match="columns"):
        conformalize(pipeline, [(X, y.rename(columns={"a": "c"}))])


def test_the_estimators_refusal_advises_what_it_can_do():
    with pytest.raises(MemoryError, match=r"60,000 rows.*fewer features"):
        small().set_params(hessian_structure="kron").fit(np.tile(np.eye(3), 20_000), np.arange(3.0))
