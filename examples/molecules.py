"""Error bars for a graph network that predicts the potency of molecules, with torch_geometric.

The molecules and their measured activities are ChEMBL's assay 2321810, which comes with RDKit.
"""

import sys
from pathlib import Path

import pandas as pd
import rdkit
import torch
from rdkit import Chem
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_add_pool

from laplace_hetero import add_error_bars, check_calibration

torch.manual_seed(0)
folder = Path(rdkit.__file__).parent / "Contrib/FreeWilson/data"
table = pd.read_csv(folder / "CHEMBL2321810.smi", sep=r"\s+", names=["smiles", "Name"])
table = table.merge(pd.read_csv(folder / "CHEMBL2321810_act.csv")).sample(frac=1, random_state=0)


def graph(smiles, activity):
    molecule = Chem.MolFromSmiles(smiles)
    atoms = [
        [a.GetSymbol() == s for s in ("C", "N", "O", "F", "S", "Cl")] + [a.GetIsAromatic()]
        for a in molecule.GetAtoms()
    ]
    bonds = torch.tensor(Chem.GetAdjacencyMatrix(molecule)).nonzero().T
    return Data(x=torch.tensor(atoms).float(), edge_index=bonds, y=torch.tensor([activity]))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([GraphConv(7, 32), GraphConv(32, 32), GraphConv(32, 32)])
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch):
        h = batch.x
        for layer in self.layers:
            h = layer(h, batch.edge_index).relu()
        return self.head(global_add_pool(h, batch.batch) / 10)[:, 0] + 6.5


graphs = list(map(graph, table.smiles, table.Act))
train = DataLoader(graphs[:600], 32, shuffle=True)
valid, test = DataLoader(graphs[600:800], 100), DataLoader(graphs[800:], 100)
model = Network()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for _ in range(2 if "--short" in sys.argv else 100):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch.y).backward()
        optimizer.step()

bars = add_error_bars(model, train, valid)  # The graph batches go in as they are.
print(bars)
print(check_calibration(bars, test))
