"""The jobs of the `launch` subject, for what shows only when a config's job is really started."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from shardgate_compat.protocol import Job, to_data
from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, DRIFT, LAUNCH, LORA, MINIATURES
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.scale import scaled_setup

_USUAL = ("gradients", "loss", "clipping", "optimizer", "lr", "agreement", "ownership", "samples")
#: Trainer refuses a figure that differs from its own.
_LEFT_TO_TRAINER = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
#: The other subjects check these as they are written.
_LEFT_OUT = ("optimizer", "scheduler")


def drift_job(job: Job) -> Job:
    """Its template is started as a command, so that it is traced and compared as any other."""
    start = ("torchrun", "--nproc-per-node", str(job.world), "-m", "shardgate_compat.templates")
    return replace(job, checks=(DRIFT,), command=(*start, json.dumps(to_data(job))))


def launch_jobs(request: Request) -> list[Job]:
    """`--world` is not followed where it cannot hold the config's mesh, so it is left to the mesh."""
    checks = tuple(name for name in request.checks or _USUAL if name in CHECKS and name in COMMAND_CHECKS)
    plain = {name: name.removesuffix(LORA) for name in request.models}
    models = [name for name in plain if plain[name] not in MINIATURES and ":" not in name] or ["llama"]
    setup, _ = scaled_setup(request, 2)
    arguments = {
        "per_device_train_batch_size": setup.micro_batch,
        "gradient_accumulation_steps": setup.accumulate,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "report_to": [],
        **{name: setup.precision == name for name in ("bf16", "fp16")},
        **setup.trainer,
    }
    asked = {
        "seed": request.options.seed,
        "arguments": arguments,
        **_files(request, setup.deepspeed, setup.precision),
    }
    return [
        Job(
            subject=LAUNCH,
            model=model,
            world=0,
            checks=checks,
            setup=setup,
            device=request.device,
            seed=request.options.seed,
            command=("python", "-m", "shardgate_compat.launch", json.dumps(asked | {"model": model})),
        )
        for model in models
        if checks
    ]


def _files(request: Request, scaled: dict[str, Any], precision: str) -> dict[str, Any]:
    config = request.config
    accelerate = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        **config.accelerate,
    }
    accelerate |= {"num_processes": max(config.batch.ranks or 8, 2), "use_cpu": False}
    if config.backend != "deepspeed":
        return {
            "accelerate": accelerate | {"mixed_precision": precision.replace("fp32", "no")},
            "deepspeed": {},
        }
    # Beside a file of DeepSpeed's, accelerate takes no other setting.
    accelerate.pop("mixed_precision", None)
    flag = accelerate.get("deepspeed_config", {}).get("zero3_init_flag", False)
    accelerate["deepspeed_config"] = {"zero3_init_flag": flag}
    deepspeed = {key: value for key, value in scaled.items() if key not in _LEFT_OUT}
    return {
        "accelerate": accelerate,
        "deepspeed": deepspeed | dict.fromkeys(_LEFT_TO_TRAINER, "auto") | config.launched,
    }
