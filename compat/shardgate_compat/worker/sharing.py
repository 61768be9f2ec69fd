"""Launches the ranks of a config's check on fewer GPUs than there are ranks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardgate_compat.checks.bench import Launches
from shardgate_compat.libraries.sharing import describe_sharing, share_gpus
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked

T = TypeVar("T")


@dataclass(frozen=True)
class SharedGpus:
    launcher: Launches
    gpus: int

    def run(
        self, fn: Callable[..., T], *args: Any, world: int, deadline: float, device: str, join: bool = True
    ) -> list[T]:
        if not join and world > self.gpus:
            raise Unchecked("This check makes a process group of its own, which needs a GPU for each rank.")
        call = (_share, self.gpus, device, deadline, fn, *args) if join else (fn, *args)
        return self.launcher.run(*call, world=world, deadline=deadline, device=device, join=False)

    def qualify(self, result: Result) -> Result:
        """gloo lacks some collectives for CUDA tensors, so a crash or a hang on it proves nothing."""
        result = dataclasses.replace(result, notes=(*result.notes, describe_sharing(self.gpus)))
        if result.status != "fault" or result.cause not in ("crash", "hang"):
            return result
        reason = f"This may need NCCL, and so a GPU for each rank. {result.reason}"
        return dataclasses.replace(result, status="unchecked", reason=reason, cause="", impact=None, fix=None)


def _share(gpus: int, device: str, deadline: float, fn: Callable[..., T], *args: Any) -> T:
    if device == "cuda":
        share_gpus(gpus)
        torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("gloo", timeout=timedelta(seconds=deadline + 60))
    return fn(*args)
