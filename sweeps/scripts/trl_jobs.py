"""Small TRL jobs. The argument is one of sft, lora, moe, dpo, dpo+sft, reward."""

import random
import sys

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    set_seed,
)

job = sys.argv[1]
set_seed(1)
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
experts = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.01,
}
config = AutoConfig.for_model(
    "qwen3_moe" if job == "moe" else "llama",
    vocab_size=len(tokenizer),
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=8,
    initializer_range=0.2,
    pad_token_id=tokenizer.pad_token_id,
    **(experts if job == "moe" else {}),
)
words = [
    "the",
    "cat",
    "dog",
    "runs",
    "over",
    "a",
    "small",
    "river",
    "under",
    "blue",
    "sky",
    "and",
    "eats",
    "bread",
]


def text():
    return " " + " ".join(random.choices(words, k=random.randint(2, 14)))


common = {
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": [],
    "save_strategy": "no",
}
pairs = Dataset.from_list([{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(32)])
if job == "reward":
    config.num_labels = 1
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_config(config),
        args=trl.RewardConfig(**common),
        processing_class=tokenizer,
        train_dataset=pairs,
    )
elif job.startswith("dpo"):
    losses = ["sigmoid", "sft"] if job == "dpo+sft" else ["sigmoid"]
    trainer = trl.DPOTrainer(
        AutoModelForCausalLM.from_config(config),
        AutoModelForCausalLM.from_config(config),
        args=trl.DPOConfig(loss_type=losses, **common),
        processing_class=tokenizer,
        train_dataset=pairs,
    )
else:
    trainer = trl.SFTTrainer(
        AutoModelForCausalLM.from_config(config),
        args=trl.SFTConfig(**common),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2) if job == "lora" else None,
        train_dataset=Dataset.from_dict({"text": [text() for _ in range(32)]}),
    )
trainer.train()
