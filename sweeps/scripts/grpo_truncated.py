"""GRPO on a toy task: reward answers for their variety of words."""

import argparse
import random

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--keep-truncated", action="store_true")
parser.add_argument("--out", default="out")
args = parser.parse_args()

set_seed(0)
words = ["<pad>", "<eos>", "<unk>"] + [f"w{i}" for i in range(13)]
backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend,
    pad_token="<pad>",
    eos_token="<eos>",
    unk_token="<unk>",
    model_input_names=["input_ids", "attention_mask"],
)


def sentence(shortest, longest):
    return " ".join(random.choices(words[3:], k=random.randint(shortest, longest)))


def variety(completions, **kwargs):
    return [float(len(set(text.split()))) for text in completions]


config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=None,
)
model = LlamaForCausalLM(config)
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=variety,
    train_dataset=Dataset.from_dict({"prompt": [sentence(2, 6) for _ in range(32)]}),
    args=GRPOConfig(
        output_dir=args.out,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=10,
        mask_truncated_completions=not args.keep_truncated,
        optim="sgd",
        learning_rate=0.05,
        max_grad_norm=0.0,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    ),
)
trainer.train()
