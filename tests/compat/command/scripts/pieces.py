"""Sequence parallelism in which each rank makes its own piece of the input."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, parallel

mesh = init_device_mesh("cuda", (2,))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4, bias=False))
plan = {
    "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
    "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
}
parallel.parallelize_module(model, mesh, plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(dist.get_rank())
for _ in range(4):
    model(torch.rand(6, 4, device="cuda")).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
