"""A two-stage pipeline with a tied embedding, which learns to count. Further ranks are data parallel.

torchrun --nproc-per-node 2 examples/engine/pipeline.py
"""

import torch
from torch import nn

import shardgate_engine as deepspeed
from shardgate_engine.pipe import LayerSpec, PipelineModule, TiedLayerSpec

WORDS, WIDTH = 20, 16
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.02}},
    "zero_optimization": {"stage": 1},
}

layers = [
    TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH),
    LayerSpec(nn.Linear, WIDTH, WIDTH),
    torch.tanh,
    LayerSpec(nn.Linear, WIDTH, WIDTH),
    TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH, forward_fn=lambda table, x: x @ table.weight.T),
]
model = PipelineModule(layers, num_stages=2, loss_fn=nn.functional.cross_entropy, seed_layers=True)
data = [(number % WORDS, (number + 1) % WORDS) for number in range(160)]
engine, *_ = deepspeed.initialize(model=model, training_data=data, config=CONFIG)

losses = [engine.train_batch().item() for _ in range(30)]
if engine.global_rank == 0:
    print(engine.schedule)
    print(f"loss {losses[0]:.6f} -> {losses[-1]:.6f}")
torch.distributed.destroy_process_group()
