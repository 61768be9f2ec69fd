"""Trainer on a model that a library's config splits: sizes such as tp=2 and dp=2 are the arguments."""

import sys

import accelerate
import torch
import transformers
from transformers.distributed import DistributedConfig

library, sizes = sys.argv[1], {key: int(size) for key, size in (each.split("=") for each in sys.argv[2:])}
transformers.set_seed(0)
options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
loading = {}
if library == "transformers":
    loading["distributed_config"] = DistributedConfig(**{f"{key}_size": it for key, it in sizes.items()})
elif library == "accelerate":
    config = accelerate.ParallelismConfig(**{f"{key}_size": it for key, it in sizes.items()})
    options["parallelism_config"] = config
    if config.cp_size * config.dp_shard_size > 1:
        options |= {"fsdp": "full_shard", "fsdp_config": {"version": 2}}
    if config.tp_size > 1:
        loading["distributed_config"] = DistributedConfig(tp_size=config.tp_size)
if library in ("autotp", "ulysses"):
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    zero = {"stage": sizes["stage"], "stage3_gather_16bit_weights_on_model_save": True}
    options["deepspeed"] = {"zero_optimization": zero, **automatic}
if library == "autotp":
    options["deepspeed"]["tensor_parallel"] = {"autotp_size": 2}
elif library == "ulysses":
    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    options["parallelism_config"] = accelerate.ParallelismConfig(sp_size=2, sp_handler=handler)

shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
shape |= {"num_key_value_heads": 2, "vocab_size": 24, "initializer_range": 0.1}
if "ep" in sizes:
    shape |= {"num_local_experts": 4, "num_experts_per_tok": 2}
config = transformers.AutoConfig.for_model("mixtral" if "ep" in sizes else "llama", **shape)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
arguments = transformers.TrainingArguments("out", save_strategy="no", **options)
torch.distributed.barrier() if torch.distributed.is_initialized() else None
model = transformers.AutoModelForCausalLM.from_pretrained("base", **loading)


def collate(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    labels = ids.masked_fill(ids < 6, -100)
    return {"input_ids": ids, "labels": labels, "position_ids": torch.arange(8).repeat(len(ids), 1)}


rows = [{"input_ids": row} for row in torch.randint(24, (64, 8), generator=torch.Generator().manual_seed(0))]
trainer = transformers.Trainer(model, arguments, collate, rows)
trainer.train()
trainer.save_model()
