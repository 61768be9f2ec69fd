"""Train for two epochs that end in a short accumulation window, with a checkpoint every five steps."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--token-dropout", type=float, default=0.0)
parser.add_argument("--resume")
args = parser.parse_args()

transformers.set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))
rows = [{"input_ids": ids} for ids in torch.randint(3, 64, (28, 12))]


def collate(examples):
    ids = torch.stack([each["input_ids"] for each in examples])
    labels = ids.index_fill(1, torch.tensor(0), -100)
    if args.token_dropout:
        ids = ids.masked_fill(torch.rand(ids.shape) < args.token_dropout, 0)
    return {"input_ids": ids, "labels": labels}


options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 2}
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments("out", learning_rate=1e-3, save_steps=5, report_to=[], **options),
    collate,
    rows,
)
trainer.train(resume_from_checkpoint=args.resume)
