"""Trainer and TRL's trainers, on a tiny Llama or mixture of experts."""

import argparse
import random

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

parser = argparse.ArgumentParser()
parser.add_argument("job", choices=["trainer", "packed", "sft", "dpo", "kto", "reward", "grpo", "rloo"])
parser.add_argument("--experts", action="store_true")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--tf32", action="store_true")
parser.add_argument("--stage", type=int)
parser.add_argument("--saves", default="no")
args = parser.parse_args()

transformers.set_seed(0)
words = ["<pad>", "<eos>", *"abcdefgh"]
backend = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>")
)
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend,
    pad_token="<pad>",
    eos_token="<eos>",
    model_input_names=["input_ids", "attention_mask"],
)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
sizes |= {"num_key_value_heads": 2, "vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1}
if args.experts:
    sizes |= {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "output_router_logits": True,
    }
config = transformers.AutoConfig.for_model(
    "qwen3_moe" if args.experts else "llama", initializer_range=0.1, **sizes
)
model = transformers.AutoModelForCausalLM.from_config(config)
options = {"output_dir": "out", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
options |= {"learning_rate": 1e-2, "bf16": args.bf16, "tf32": args.tf32 or None, "save_strategy": args.saves}
if args.stage is not None:
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    options["deepspeed"] = {
        "zero_optimization": {"stage": args.stage},
        "bf16": {"enabled": "auto"},
        **automatic,
    }


def text():
    return " " + " ".join(random.choices(words[2:], k=random.randint(2, 12)))


def table(*columns):
    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(32)])


def pack(rows):
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def variety(completions, **_):
    return [float(len(set(each.split()))) for each in completions]


class Trainer(transformers.Trainer):
    """Changes nothing."""


shared = {"processing_class": tokenizer, "peft_config": peft.LoraConfig(r=2) if args.lora else None}
if args.job in ("trainer", "packed"):
    padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = [tokenizer(text()) for _ in range(32)]
    arguments = transformers.TrainingArguments(**options)
    trainer = Trainer(model, arguments, pack if args.job == "packed" else padding, rows)
elif args.job == "sft":
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=table("text"), **shared)
elif args.job == "reward":
    config.num_labels = 1
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    trainer = trl.RewardTrainer(
        model, trl.RewardConfig(**options), train_dataset=table("chosen", "rejected"), **shared
    )
elif args.job in ("dpo", "kto"):
    frozen = None if args.lora else transformers.AutoModelForCausalLM.from_config(config)
    kind, arguments = (
        (trl.DPOTrainer, trl.DPOConfig) if args.job == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
    )
    trainer = kind(
        model, frozen, arguments(**options), train_dataset=table("prompt", "chosen", "rejected"), **shared
    )
else:
    kind, arguments = (
        (trl.GRPOTrainer, trl.GRPOConfig) if args.job == "grpo" else (trl.RLOOTrainer, trl.RLOOConfig)
    )
    trainer = kind(model, variety, arguments(beta=0.0, use_vllm=True, **options), table("prompt"), **shared)
trainer.train()
trainer.save_model()
