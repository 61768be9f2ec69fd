"""Fine-tune distilgpt2 with ZeRO-3, save a sharded checkpoint and export it as one file.

    torchrun --nproc-per-node 2 examples/engine/finetune.py --output out

Run it again with more --steps, on any number of ranks, and it resumes.
"""

import argparse
import inspect
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardgate_engine as deepspeed

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-5, "warmup_num_steps": 5}},
    "zero_optimization": {"stage": 3},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=inspect.getfile(argparse), help="default: Python source")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", type=Path, required=True)
args = parser.parse_args()

with deepspeed.zero.Init(config_dict_or_path=CONFIG):
    model = AutoModelForCausalLM.from_pretrained(args.model)
engine, *_ = deepspeed.initialize(model=model.train(), config=CONFIG)
engine.load_checkpoint(args.output)

ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), verbose=False).input_ids
rows = torch.tensor(ids).unfold(0, 32, 32)
for step in range(engine.global_steps, args.steps):
    chance = torch.Generator().manual_seed(step * engine.world_size + engine.global_rank)
    batch = rows[torch.randint(len(rows), (2,), generator=chance)].to(engine.device)
    loss = engine(input_ids=batch, labels=batch).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")

engine.save_checkpoint(args.output)
if engine.global_rank == 0:
    model.config.save_pretrained(args.output)
    deepspeed.export_safetensors(args.output, args.output / "model.safetensors")
torch.distributed.destroy_process_group()
