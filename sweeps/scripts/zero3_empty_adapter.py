"""LoRA fine-tuning under DeepSpeed stage 3, saving the adapter at the end."""

import argparse
import random
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--deepspeed", default=str(Path(__file__).with_name("ds.json")))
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
trainer = SFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=Dataset.from_dict({"text": [sentence(6, 20) + " <eos>" for _ in range(48)]}),
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    args=SFTConfig(
        output_dir=args.out,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        warmup_steps=2,
        deepspeed=args.deepspeed,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    ),
)
trainer.train()
trainer.save_model()
