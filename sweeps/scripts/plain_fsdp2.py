"""A hand-written FSDP2 loop with accumulation. With `naive`, it averages the micro-batches' mean losses."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
torch.manual_seed(1)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
)
ids = torch.randint(0, 64, (32, 12))
labels = ids.clone()
for row in range(32):
    labels[row, : 1 + row * 5 % 9] = -100
data = list(zip(ids, labels, strict=False))

fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
batches = iter(DataLoader(data, batch_size=2, sampler=DistributedSampler(data)))
for _step in range(3):
    window = [next(batches) for _ in range(2)]
    tokens = sum((y[:, 1:] != -100).sum() for _, y in window)
    dist.all_reduce(tokens)
    for x, y in window:
        if "naive" in sys.argv:
            loss = model(x, labels=y).loss / len(window)
        else:
            loss = model(x, labels=y, num_items_in_batch=tokens).loss * dist.get_world_size()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
