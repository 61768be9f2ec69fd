"""Pretrain a small mixture of experts with its load-balancing loss."""

import argparse
import random

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--aux-coef", type=float, default=0.02)
parser.add_argument("--out", default="out")
args = parser.parse_args()

set_seed(0)
model = Qwen3MoeForCausalLM(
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
        output_router_logits=True,
        router_aux_loss_coef=args.aux_coef,
    )
)
rows = [{"input_ids": [random.randrange(1, 64) for _ in range(random.randint(6, 20))]} for _ in range(96)]


def collate(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(e["input_ids"]) for e in examples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    labels[:, 0] = -100
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


trainer = Trainer(
    model=model,
    train_dataset=rows,
    data_collator=collate,
    args=TrainingArguments(
        output_dir=args.out,
        max_steps=3,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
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
