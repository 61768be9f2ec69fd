"""Writes a miniature, its samples and the config to files, and starts `job` with them as a user would."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate.commands import launch

from shardgate_compat.models import load_specimen
from shardgate_compat.protocol.catalog import LORA

#: Context parallelism cuts a sequence into twice as many pieces as it has ranks.
_LENGTH = 8


def main(asked: dict[str, Any]) -> None:
    folder = Path(tempfile.mkdtemp())
    specimen = load_specimen(asked["model"].removesuffix(LORA), asked["seed"], ".")
    samples = specimen.task.sample(128, torch.Generator().manual_seed(asked["seed"]), True)
    if not specimen.task.causal:
        sys.exit(f"The launch subject trains causal language models, and not a {specimen.task.name}.")
    specimen.template.save_pretrained(folder / "model")  # type: ignore[operator]
    rows = [
        {name: samples[name][row, -_LENGTH:].tolist() for name in ("input_ids", "labels")}
        for row in range(128)
    ]
    config = asked["accelerate"]
    if asked["deepspeed"]:
        (folder / "deepspeed.json").write_text(json.dumps(asked["deepspeed"]))
        config["deepspeed_config"]["deepspeed_config_file"] = str(folder / "deepspeed.json")
    (folder / "accelerate.yaml").write_text(json.dumps(config))
    job = {"arguments": asked["arguments"], "rows": rows, "lora": asked["model"].endswith(LORA)}
    (folder / "job.json").write_text(json.dumps(job))
    words = ["--config_file", str(folder / "accelerate.yaml"), "-m", f"{__package__}.job", str(folder)]
    launch.launch_command(launch.launch_command_parser().parse_args(words))


main(json.loads(sys.argv[1]))
