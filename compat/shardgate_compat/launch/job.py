"""A Trainer script that leaves every way of sharding to its launcher. It knows nothing of shardgate."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    batch["labels"][:, 0] = -100
    return batch | {"position_ids": torch.arange(len(rows[0]["labels"])).repeat(len(rows), 1)}


def loading() -> dict[str, Any]:
    """accelerate expects a model with Ulysses' attention, or one that is split over the tensor ranks."""
    if int(os.environ.get("PARALLELISM_CONFIG_SP_SIZE", 1)) > 1:
        return {"attn_implementation": os.environ.get("PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION", "sdpa")}
    if int(os.environ.get("PARALLELISM_CONFIG_TP_SIZE", 1)) == 1:
        return {}
    config = accelerate.ParallelismConfig()
    if hasattr(transformers, "DistributedConfig"):
        return {"distributed_config": transformers.DistributedConfig(tp_size=config.tp_size)}
    return {"tp_plan": "auto", "device_mesh": config.build_device_mesh(accelerate.PartialState().device.type)}


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    # The arguments come first, so that ZeRO stage 3 can shard the model while it loads.
    arguments = transformers.TrainingArguments(str(folder / "out"), **job["arguments"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **loading())
    if job["lora"]:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
    transformers.Trainer(model, arguments, collate, job["rows"]).train()


main(Path(sys.argv[1]))
