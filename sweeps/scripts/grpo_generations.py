"""GRPO that generates anew for each micro-batch, and accumulates two of them."""

import random

import datasets
import tokenizers
import transformers
import trl

transformers.set_seed(0)
words = ["<pad>", *"abcdefghijklmno", "<eos>"]
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend,
    pad_token="<pad>",
    eos_token="<eos>",
    model_input_names=["input_ids", "attention_mask"],
)
sizes = {"vocab_size": len(words), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
config = transformers.LlamaConfig(num_attention_heads=4, pad_token_id=0, eos_token_id=16, **sizes)


def variety(completions, **_):
    return [float(len(set(text.split()))) for text in completions]


options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 1}
options |= {"num_generations": 4, "max_completion_length": 10, "max_steps": 3, "save_strategy": "no"}
options |= {"optim": "sgd", "learning_rate": 0.05, "bf16": False, "gradient_checkpointing": False}
prompts = [" ".join(random.choices(words[1:-1], k=random.randint(2, 6))) for _ in range(32)]
trainer = trl.GRPOTrainer(
    transformers.LlamaForCausalLM(config),
    variety,
    trl.GRPOConfig("out", **options),
    datasets.Dataset.from_dict({"prompt": prompts}),
    processing_class=tokenizer,
)
trainer.train()
