"""Fine-tune with TRL's DFT loss, where `max_length` cuts off the whole completion of every second row."""

import datasets
import tokenizers
import torch
import transformers
import trl

transformers.set_seed(0)
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))
rows = [
    {"input_ids": torch.randint(3, 64, (prompt + 6,)).tolist(), "completion_mask": [0] * prompt + [1] * 6}
    for prompt in [4, 20] * 4
]
options = {"loss_type": "dft", "completion_only_loss": True, "max_length": 16, "save_strategy": "no"}
options |= {"per_device_train_batch_size": 1, "learning_rate": 1e-3, "bf16": False}
trainer = trl.SFTTrainer(
    model,
    trl.SFTConfig("out", **options),
    train_dataset=datasets.Dataset.from_list(rows),
    processing_class=tokenizer,
)
trainer.train()
