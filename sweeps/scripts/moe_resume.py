"""Train a small model, with a checkpoint every two steps. Pass --resume to carry on from one."""

import argparse
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--arch", default="qwen3_moe")
parser.add_argument("--resume")
parser.add_argument("--out", default="out")
args = parser.parse_args()

set_seed(0)
sizes = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
if args.arch.endswith("moe"):
    sizes.update(moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(args.arch, **sizes))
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
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_steps=2,
        report_to=[],
        use_cpu=True,
    ),
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
