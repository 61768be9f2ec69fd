"""ZeRO-Inference: each rank holds a share of the weights and continues its own prompt.

torchrun --nproc-per-node 2 examples/engine/inference.py --bits 8
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardgate_engine as deepspeed

PROMPTS = ["The capital of France is", "Once upon a time, in a small town by the sea,"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--bits", type=int, choices=(4, 8), help="quantise the blocks' matrices")
args = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 1,
    # Keep gathered only what is running, and the next block.
    "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 1},
}
if args.bits:
    rule = {"num_bits": args.bits, "group_size": 64}
    config["weight_quantization"] = {"post_init_quant": {"attn": rule, "mlp": rule}}

with deepspeed.zero.Init(config_dict_or_path=config):
    model = AutoModelForCausalLM.from_pretrained(args.model)
engine, *_ = deepspeed.initialize(model=model, config=config)

rank, tokenizer = engine.global_rank, AutoTokenizer.from_pretrained(args.model)
prompt = tokenizer(PROMPTS[rank % len(PROMPTS)], return_tensors="pt").to(engine.device)
tokens = engine.generate(**prompt, max_new_tokens=6 + 6 * rank, do_sample=False)
print(f"rank {rank}: {tokenizer.decode(tokens[0])!r}")
torch.distributed.destroy_process_group()
