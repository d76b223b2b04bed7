"""Each process fits its own shard, and all end with the posterior of all the rows.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py
"""

import torch
import torch.distributed as dist
from laplace import Laplace
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from laplace_hetero import NaturalGaussianNLLLoss, NaturalHeteroscedasticHead

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
x = torch.randn(1001, 5)
y = 2 * x[:, :1] + torch.randn(1001, 1) * (x[:, 1:2] / 2).exp()
# Unlike DistributedSampler, a strided range repeats no row to even out the shards.
shard = torch.arange(rank, len(x), world)

network = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), NaturalHeteroscedasticHead(16))
model = DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=1e-3)
for _ in range(300):
    optimizer.zero_grad()
    NaturalGaussianNLLLoss()(model(x[shard]), y[shard]).backward()
    optimizer.step()

la = Laplace(model, likelihood="heteroscedastic_regression")
la.fit(DataLoader(TensorDataset(x[shard], y[shard]), 128), process_group=dist.group.WORLD)
la.optimize_prior_precision()
evidence = la.log_marginal_likelihood()
print(f"Rank {rank} read {len(shard)} rows; its posterior has {la.n_data}, evidence {evidence:.2f}")
dist.destroy_process_group()
