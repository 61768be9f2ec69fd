"""torch's DistributedDataParallel, with autocast for the 16-bit precisions."""

from __future__ import annotations

import torch
from torch.nn.parallel import DistributedDataParallel

from shardgate_compat.subjects.recorder import Recorder
from shardgate_compat.subjects.torch_loop import run_loop
from shardgate_compat.subjects.trial import Trial


def train(trial: Trial, recorder: Recorder) -> None:
    bucket = trial.thresholds.get("reduce_bucket_size")
    wrapped = DistributedDataParallel(
        recorder.model.to(recorder.device),
        find_unused_parameters=True,
        bucket_cap_mb=bucket * torch.float32.itemsize / 2**20 if bucket else 25,
    )
    run_loop(
        wrapped,
        trial,
        recorder,
        ran_as="DDP",
        world=wrapped.process_group.size(),
        autocast=trial.dtype != torch.float32,
        accumulating=wrapped.no_sync,
    )
