"""Fine-tune on short documents joined into one row, with positions that restart at each document."""

import argparse
import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--no-attention-mask", action="store_true")
parser.add_argument("--out", default="out")
args = parser.parse_args()

set_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
)
rows = [{"input_ids": [random.randrange(3, 64) for _ in range(random.randint(6, 20))]} for _ in range(96)]


def pack(examples):
    ids = torch.cat([torch.tensor(e["input_ids"]) for e in examples])[None]
    positions = torch.cat([torch.arange(len(e["input_ids"])) for e in examples])[None]
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    if not args.no_attention_mask:
        batch["attention_mask"] = torch.ones_like(ids)
    return batch


trainer = Trainer(
    model=model,
    train_dataset=rows,
    data_collator=pack,
    args=TrainingArguments(
        output_dir=args.out,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        max_grad_norm=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    ),
)
trainer.train()
trainer.save_model()
