"""A hand-written loop on a mesh of data, pipeline, context and tensor dimensions."""

import argparse
import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, init_device_mesh, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
for name in ("replicas", "pp", "cp", "tp"):
    parser.add_argument(f"--{name}", type=int, default=1)
parser.add_argument("--sequence", action="store_true")
parser.add_argument("--schedule", default="1F1B")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

dist.init_process_group("nccl")
others = args.replicas * args.pp * args.cp * args.tp
assert dist.get_world_size() % others == 0
shape = (args.pp, args.replicas, dist.get_world_size() // others, args.cp, args.tp)
mesh = init_device_mesh("cuda", shape, mesh_dim_names=("pp", "replicas", "shards", "cp", "tp"))
data_mesh = mesh["replicas", "shards"]._flatten("data")
mesh["shards", "cp"]._flatten("fsdp")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16, bias=False) for _ in range(4))

    def forward(self, hidden):
        normed = self.norm(hidden)
        q, k, v = (each(normed).unflatten(2, (-1, 8)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return hidden + self.out(mixed.transpose(1, 2).flatten(2))


def split(layer):
    spread = Shard(1) if args.sequence else Replicate()
    if isinstance(layer, Block):
        plan = {name: parallel.ColwiseParallel(input_layouts=spread) for name in "qkv"}
        plan["out"] = parallel.RowwiseParallel(output_layouts=spread)
        plan["norm"] = parallel.SequenceParallel(use_local_output=True) if args.sequence else None
        parallel.parallelize_module(layer, mesh["tp"], {name: it for name, it in plan.items() if it})
    elif isinstance(layer, nn.Embedding):
        style = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=spread)
        parallel.parallelize_module(layer, mesh["tp"], style)
    else:
        style = parallel.ColwiseParallel(input_layouts=spread, output_layouts=Replicate())
        parallel.parallelize_module(layer, mesh["tp"], style)


def entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


torch.manual_seed(0)
layers = [nn.Embedding(24, 16), Block(), Block(), nn.Linear(16, 24)]
count = args.pp * (2 if "Interleaved" in args.schedule else 1)
mine = range(mesh["pp"].get_local_rank(), count, args.pp)
parts = [nn.Sequential(*layers[index * 4 // count : (index + 1) * 4 // count]).cuda() for index in mine]
for part in parts:
    for layer in part if args.tp > 1 else ():
        split(layer)
    if args.bf16 or data_mesh.size() * args.cp > 1:
        policy = MixedPrecisionPolicy(torch.bfloat16 if args.bf16 else None, torch.float32)
        fully_shard(
            part, mesh=mesh["replicas", "fsdp"] if args.replicas > 1 else mesh["fsdp"], mp_policy=policy
        )
weights = [weight for part in parts for weight in part.parameters()]
optimizer = torch.optim.AdamW(weights, lr=1e-2, foreach=False)
if args.pp > 1:
    device, group = torch.device("cuda"), mesh["pp"].get_group()
    stages = [
        pipelining.PipelineStage(*pair, count, device, group=group) for pair in zip(parts, mine, strict=True)
    ]
    schedule = getattr(pipelining, f"Schedule{args.schedule}")(
        stages if stages[1:] else stages[0], 2, entropy
    )

rows = torch.randint(24, (32, 9))
sampler = DistributedSampler(rows, data_mesh.size(), data_mesh.get_local_rank(), seed=0)
for batch in DataLoader(rows, batch_size=2, sampler=sampler):
    ids, labels = batch[:, :-1].clone().cuda(), batch[:, 1:].clone().cuda()
    context = context_parallel(mesh["cp"], buffers=[ids, labels], buffer_seq_dims=[1, 1])
    with context if args.cp > 1 else contextlib.nullcontext():
        if args.pp > 1:
            schedule.step(*[ids] * (0 in mine), target=labels)
        else:
            loss = entropy(parts[0](ids), labels)
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if args.pp > 1 and others == args.pp == dist.get_world_size():
    torch.save(nn.ModuleList(parts).state_dict(), f"stage{dist.get_rank()}.pt")
