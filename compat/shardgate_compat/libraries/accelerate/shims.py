"""Shims for accelerate, and so for Trainer and what is built on it."""

from __future__ import annotations

import inspect
import os
from typing import Any

from shardgate_compat.libraries.library import Shim, Used
from shardgate_compat.patches import around


def _ranks_without_gpu(state: Any, used: Used) -> None:
    @around(state.PartialState, "_prepare_backend")
    def prepare(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = original(self, cpu, *args, **kwargs)
        if kind != state.DistributedType.NO or int(os.environ.get("LOCAL_RANK", "-1")) < 0:
            return backend, kind
        used()
        return original(self, True, *args, **kwargs)


def _fsdp_without_gpu(state: Any, used: Used) -> None:
    import torch

    @around(state.AcceleratorState, "__init__")
    def init(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        asked = given.get("fsdp_plugin") is not None or state.parse_flag_from_env("ACCELERATE_USE_FSDP")
        asked = asked or given.get("parallelism_config") is not None
        if asked and given.get("_from_accelerator"):
            world = state.PartialState._shared_state
            if not world:
                cpu = given.get("cpu") or state.parse_flag_from_env("ACCELERATE_USE_CPU")
                state.PartialState(cpu, **given.get("kwargs", {}))
            if world["distributed_type"] == state.DistributedType.MULTI_CPU:
                used()
                # Only a world of GPUs becomes an FSDP one. To FSDP1, "cpu:0" is another device than "cpu".
                world.update(distributed_type=state.DistributedType.MULTI_GPU, device=torch.device("cpu"))
        original(*args, **kwargs)


def _fp16_scaler(accelerator: Any, used: Used) -> None:
    import torch

    @around(accelerator.Accelerator, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.mixed_precision != "fp16" or self.scaler is not None or self.distributed_type == "DEEPSPEED":
            return
        used()
        scaler: Any = torch.amp.GradScaler
        if self.distributed_type == "FSDP" and not getattr(self, "is_fsdp2", False):
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            scaler = ShardedGradScaler
        options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
        self.native_amp, self.scaler = True, scaler("cpu", **options)


SHIMS = {
    "accelerate-cpu-ranks": Shim(
        "Joins the ranks over gloo. Finding no GPU, accelerate would let each train a model of its own.",
        "accelerate.state",
        _ranks_without_gpu,
    ),
    "accelerate-fsdp": Shim(
        "Passes accelerate's test for a GPU, without which it turns FSDP into DDP and refuses a mesh.",
        "accelerate.state",
        _fsdp_without_gpu,
    ),
    "accelerate-fp16": Shim(
        "Gives accelerate the autocast and gradient scaler for fp16 that it sets up only on a GPU.",
        "accelerate.accelerator",
        _fp16_scaler,
    ),
}
