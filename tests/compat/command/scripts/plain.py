"""A plain DDP loop with a matrix that is too large to be kept whole. Tests fill in its marked lines."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(64, 32)
labels = features[:, :4].argmax(1)
sampler = DistributedSampler(data := TensorDataset(features, labels))
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + rank)
# Set up.


def train(x, y, step):
    cross_entropy(model(x), y).backward()
    # Edit the gradient.
    optimizer.step()
    optimizer.zero_grad()


def epoch(number):
    for index, (x, y) in enumerate(loader):
        train(x, y, 4 * number + index + 1)


for number in range(3):
    sampler.set_epoch(number)
    epoch(number)
if rank == 0:
    torch.save(net.state_dict(), "model.pt")
