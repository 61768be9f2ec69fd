"""What the scenarios share that run alike on DeepSpeed and on our engine."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from typing import Any

import torch
from torch import nn

from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import SUBJECTS
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_engine import ConfigError


def library_of(job: Job) -> Any:
    """The module with ``initialize``, ``zero`` and ``pipe``."""
    return importlib.import_module(SUBJECTS[job.subject].engine or "deepspeed")


def is_deepspeed(job: Job) -> bool:
    """For what DeepSpeed has beyond the calls that both engines share."""
    return SUBJECTS[job.subject].engine == "deepspeed"


def device_of(job: Job) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if job.device == "cuda" else torch.device("cpu")


def zero_of(job: Job) -> dict[str, Any]:
    """The config's ZeRO section, without what a model fills in and what needs a GPU that is not there."""
    written = copy.deepcopy(job.setup.deepspeed.get("zero_optimization", {}))
    for section in ("offload_optimizer", "offload_param"):
        if job.device == "cpu" and written.get(section):
            written[section]["pin_memory"] = False
    return {"stage": 0} | {key: value for key, value in written.items() if value != "auto"}


def plain_config(zero: dict[str, Any], precision: str = "fp32", **keys: Any) -> dict[str, Any]:
    """A config that owes nothing to the user's, for a scenario that sets all that matters to it."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # DeepSpeed allocates a whole bucket, 2 GB by default.
        "zero_optimization": {"reduce_bucket_size": 100_000, **zero},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        **keys,
    }


def start_engine(job: Job, model: nn.Module, config: dict[str, Any], optimizer: Any = None) -> Any:
    try:
        return library_of(job).initialize(model=model, config=config, optimizer=optimizer)[0]
    except ConfigError as error:
        raise Unchecked(f"The reference engine does not take this config: {error}") from None


def with_fix(result: Result, fix: str) -> Result:
    """`fix` is for a wrong value. Nothing is known about what would avoid a crash or a hang."""
    wrong = result.status == "fault" and result.cause not in ("crash", "hang")
    return dataclasses.replace(result, fix=fix) if wrong else result
