"""Train a small language model of any architecture, on rows that are packed, padded or of one length."""

import argparse
import random

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

parser = argparse.ArgumentParser()
parser.add_argument("arch", choices=["qwen3_next", "lfm2", "doge", "rwkv"])
parser.add_argument("rows", choices=["packed", "left", "right", "cut"])
parser.add_argument("--attention")
args = parser.parse_args()

transformers.set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
if args.arch == "lfm2":
    sizes |= {"layer_types": ["full_attention", "conv"]}
if args.arch == "qwen3_next":
    sizes |= {"layer_types": ["full_attention", "linear_attention"], "mlp_only_layers": [0, 1], "head_dim": 8}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
config = transformers.AutoConfig.for_model(args.arch, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=args.attention)
rows = [{"input_ids": random.choices(range(3, 64), k=random.randint(6, 20))} for _ in range(64)]


def pad(examples):
    texts = [torch.tensor(each["input_ids"][: 6 if args.rows == "cut" else None]) for each in examples]
    ids = pad_sequence(texts, batch_first=True, padding_side="left" if args.rows == "left" else "right")
    mask = (ids != 0).long()
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "out", max_steps=3, per_device_train_batch_size=4, learning_rate=1e-3, save_strategy="no"
    ),
    transformers.DataCollatorWithFlattening() if args.rows == "packed" else pad,
    rows,
)
trainer.train()
