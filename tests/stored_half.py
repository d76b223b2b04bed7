"""Writes `half_precision.pickle`: fits behind models in bfloat16, with what they predict.

Run `python tests/stored_half.py FOLDER` once for each new format.
"""

import sys
from pathlib import Path

import torch
from laplace import Laplace
from torch import nn

from laplace_hetero import NaturalHeteroscedasticHead, add_error_bars


def main(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)).bfloat16()
    natural = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), NaturalHeteroscedasticHead(6)).bfloat16()
    x = torch.randn(120, 3).bfloat16()
    y = model(x).detach().float() + 0.1 * torch.randn(120, 1)
    la = Laplace(natural, "heteroscedastic_regression")
    la.fit([(x, y)])
    fits = (model, add_error_bars(model, [(x[:60], y[:60])], [(x[60:], y[60:])])), (natural, la)
    stored = [
        (own, fit, fit.state_dict(), fit.freeze(), x[:8], fit(x[:8], diagonal_output=True))
        for own, fit in fits
    ]
    torch.save(stored, Path(folder) / "half_precision.pickle")


if __name__ == "__main__":
    main(sys.argv[1])
