"""Compare the patched laplace-torch with tests/reference.py, and its kron with the plugin's.

All of its results are computed before the plugin is imported. check.py runs this script.
"""

import importlib
import itertools
import sys

import torch
from laplace import KronLLLaplace, Laplace, NaturalGaussianLikelihood
from laplace.utils import NaturalHeteroscedasticHead
from reference import Reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NAME = "heteroscedastic_regression"
QUANTITIES = (
    "curvature",
    "evidence",
    "mean",
    "aleatoric variance",
    "epistemic variance",
    "joint covariance",
)
TOLERANCE = 1e-9
PRIOR, TEMPERATURE = 0.7, 1.3
SUBNETWORK = torch.tensor([0, 2, 7, 13, 16, 21, 25])


class SoftplusHead(nn.Module):
    """A head that the host does not know, without a bias."""

    def __init__(self, features, targets):
        super().__init__()
        self.linear = nn.Linear(features, 2 * targets, bias=False)

    def forward(self, x):
        first, second = self.linear(x).chunk(2, -1)
        return torch.cat([first, -(nn.functional.softplus(second) + 0.1) / 2], -1)


def fitted(head, targets, subset, structure, likelihood=NAME):
    """Return a fitted posterior, its network, the training rows and some new inputs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), head(5, targets)).double()
    x = torch.randn(13, 3).double()
    y = torch.randn(13, targets).double()
    new = torch.randn(7, 3).double()
    options = {"prior_precision": PRIOR, "temperature": TEMPERATURE}
    if subset == "subnetwork":
        options["subnetwork_indices"] = SUBNETWORK
    la = Laplace(model, likelihood, subset, structure, **options)
    la.fit(DataLoader(TensorDataset(x, y), 6))
    return la, model, x, y, new


def results(head, targets, subset, structure):
    """Return the values of ``QUANTITIES`` from whichever class ``Laplace`` builds."""
    la, _, _, _, new = fitted(head, targets, subset, structure)
    if structure == "kron":
        curvature = la.H_facs.to_matrix()
    elif structure == "diag":
        curvature = la.H.diag()
    else:
        curvature = la.H
    evidence = la.log_marginal_likelihood().squeeze()
    return curvature, evidence, *la(new, diagonal_output=True), la(new, joint=True)[2]


def reference_results(head, targets, subset, structure):
    """Return the values of ``QUANTITIES`` from the dense reference."""
    _, model, x, y, new = fitted(head, targets, subset, structure)
    last = [name for name, _ in model.named_parameters() if name.startswith("2.")]
    reference = Reference(model, last if subset == "last_layer" else None)
    columns = SUBNETWORK if subset == "subnetwork" else slice(None)
    curvature = reference.curvature(x, y)[columns][:, columns]
    if structure == "diag":
        curvature = curvature.diag().diag()
    precision = curvature / TEMPERATURE + PRIOR * torch.eye(len(curvature), dtype=torch.float64)
    mean, noise, joint = reference.linearized(new, precision.inverse(), columns)
    evidence = reference.evidence(x, y, curvature, PRIOR, TEMPERATURE, columns=columns)
    return curvature, evidence, mean, noise, joint.diag().view_as(mean), joint


def agree(title, found, expected):
    """Print each quantity's largest relative difference, and return whether all are small."""
    print(f"{title}, in {len(found)} posteriors:")
    differences = []
    for name, actuals, truths in zip(QUANTITIES, zip(*found), zip(*expected), strict=True):
        assert [a.shape for a in actuals] == [t.shape for t in truths], name
        errors = [(a - t).abs().max() / t.abs().max() for a, t in zip(actuals, truths)]
        differences.append(torch.stack(errors).max())
        print(f"  {name:20}{differences[-1]:.1e}")
    return all(difference <= TOLERANCE for difference in differences)


def main():
    heads = [NaturalHeteroscedasticHead, SoftplusHead]
    subsets = ["last_layer", "all", "subnetwork"]
    dense_cases = list(itertools.product(heads, [1, 3], subsets, ["diag", "full"]))
    kron_cases = list(itertools.product(heads, [1, 3], subsets[:2], ["kron"]))
    dense = [results(*case) for case in dense_cases]
    kron = [results(*case) for case in kron_cases]
    reference = [reference_results(*case) for case in dense_cases]
    assert "laplace_hetero" not in sys.modules

    importlib.import_module("laplace_hetero")
    assert type(fitted(*kron_cases[0])[0]).__name__ == "HeteroKronLLLaplace"
    assert type(fitted(*kron_cases[0], NaturalGaussianLikelihood())[0]) is KronLLLaplace
    plugin = [results(*case) for case in kron_cases]

    dense_agrees = agree("Diag and full against the reference", dense, reference)
    kron_agrees = agree("Kron against the plugin's", kron, plugin)
    return 0 if dense_agrees and kron_agrees else 1


if __name__ == "__main__":
    sys.exit(main())
