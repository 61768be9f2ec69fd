"""Fine-tune a mixture of experts with its experts spread over the ranks. Every rank sees the same batch."""

import argparse
import random

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, set_seed
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser()
parser.add_argument("--experts", default="batched_mm")
parser.add_argument("--out", default="out")
args = parser.parse_args()

dist.init_process_group("gloo")
set_seed(0)
rows = [torch.randint(1, 64, (random.randint(6, 20),)) for _ in range(12)]
base = f"{args.out}/base"
start = AutoModelForCausalLM.from_config(
    Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
)
start.save_pretrained(base)
dist.barrier()

model = AutoModelForCausalLM.from_pretrained(
    base,
    experts_implementation=args.experts,
    distributed_config=DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=True),
)
model.train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

for step in range(3):
    ids = torch.nn.utils.rnn.pad_sequence(rows[4 * step : 4 * step + 4], batch_first=True)
    loss = model(input_ids=ids, attention_mask=(ids != 0).long(), labels=ids.masked_fill(ids == 0, -100)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")
dist.destroy_process_group()
