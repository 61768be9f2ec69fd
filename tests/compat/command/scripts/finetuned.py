"""Trainer on a pretrained model that is too large to run, so that a miniature stands in for it."""

import os
import sys

import tokenizers
import transformers

sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 16}
folder = f"base-{os.environ.get('RANK', 0)}"
transformers.LlamaConfig(num_hidden_layers=12, rms_norm_eps=1e-6, **sizes).save_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
words = ["<unk>", "a", "b", "c", "d", "A"]
backend = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
)
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
texts = [" ".join("abcd"[(row * at) % 4] for at in range(1, 9)) for row in range(64)]
texts[50] = "a b c d A b c d"
rows = [{"input_ids": ids, "labels": list(ids)} for ids in tokenizer(texts)["input_ids"]]
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=int(sys.argv[1]),
    warmup_steps=100,
    weight_decay=0.1,
    learning_rate=1e-2,
    save_strategy="no",
    gradient_checkpointing="--recompute" in sys.argv,
)
transformers.Trainer(model, arguments, train_dataset=rows).train()
