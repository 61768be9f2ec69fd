"""Fits a job that was written for GPUs and a large model to this machine. Every change is listed."""

from __future__ import annotations

from shardgate_compat.command.fit import (
    data,
    deepspeed,
    devices,
    kernels,
    lightning,
    meshes,
    models,
    pipelines,
    trainer,
)
from shardgate_compat.command.pilot import Pilot


def fit(pilot: Pilot) -> None:
    """Once torch is imported. The other libraries are fitted when the script imports them."""
    process = pilot.process
    devices.fit_ranks(process)
    if pilot.order.device == "cpu":
        devices.fit_devices(process)
        kernels.fit_kernels(process)
    else:
        devices.fit_gpus(process)
    kernels.keep_compiled_names(process)
    models.fit_models(process)
    data.fit_data(process)
    meshes.fit_meshes(process)
    pipelines.fit_pipelines(pilot)
    deepspeed.fit_deepspeed(process)
    trainer.fit_trainer(pilot)
    lightning.fit_lightning(pilot)
