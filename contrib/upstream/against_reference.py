"""Compare the patched host, without the plugin, with tests/reference.py. Run by check.py."""

import itertools
import sys

import torch
from laplace import Laplace
from laplace.utils import NaturalHeteroscedasticHead
from reference import Reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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


def differences(head, targets, subset, structure):
    """Yield each quantity's largest difference, relative to its largest entry."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), head(5, targets)).double()
    x, y, new = (torch.randn(shape).double() for shape in [(13, 3), (13, targets), (7, 3)])
    options = {"subnetwork_indices": SUBNETWORK} if subset == "subnetwork" else {}
    options |= {"prior_precision": PRIOR, "temperature": TEMPERATURE}
    la = Laplace(model, "heteroscedastic_regression", subset, structure, **options)
    la.fit(DataLoader(TensorDataset(x, y), 6))

    last = [name for name, _ in model.named_parameters() if name.startswith("2.")]
    reference = Reference(model, last if subset == "last_layer" else None)
    columns = SUBNETWORK if subset == "subnetwork" else slice(None)
    curvature = reference.curvature(x, y)[columns][:, columns]
    if structure == "diag":
        curvature = curvature.diag().diag()
    precision = curvature / TEMPERATURE + PRIOR * torch.eye(len(curvature), dtype=torch.float64)
    mean, noise, joint = reference.linearized(new, precision.inverse(), columns)
    evidence = reference.evidence(x, y, curvature, PRIOR, TEMPERATURE, columns=columns)

    found = la(new, diagonal_output=True)
    for name, actual, expected in (
        ("curvature", la.H if structure == "full" else la.H.diag(), curvature),
        ("evidence", la.log_marginal_likelihood().squeeze(), evidence),
        ("mean", found[0], mean),
        ("aleatoric variance", found[1], noise),
        ("epistemic variance", found[2], joint.diag().view_as(mean)),
        ("joint covariance", la(new, joint=True)[2], joint),
    ):
        assert actual.shape == expected.shape, name
        yield name, (actual - expected).abs().max() / expected.abs().max()


def main():
    heads, subsets = [NaturalHeteroscedasticHead, SoftplusHead], ["last_layer", "all", "subnetwork"]
    cases = itertools.product(heads, [1, 3], subsets, ["diag", "full"])
    results = [dict(differences(*case)) for case in cases]
    assert "laplace_hetero" not in sys.modules
    worst = {name: torch.stack([each[name] for each in results]).max() for name in results[0]}
    print(f"Largest relative difference in {len(results)} posteriors:")
    for name, value in worst.items():
        print(f"  {name:20}{value:.1e}")
    return 0 if all(value <= TOLERANCE for value in worst.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
