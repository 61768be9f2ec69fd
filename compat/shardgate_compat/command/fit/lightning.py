"""Fits Lightning's Trainer and Fabric: the ranks that run here, and two short epochs."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

from shardgate_compat.command.order import Framework
from shardgate_compat.command.pilot import Pilot
from shardgate_compat.observe.places import users_line
from shardgate_compat.patches import around, when_imported

_STEPS_AN_EPOCH = 2


def fit_lightning(pilot: Pilot) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", lambda module: _fit_trainer(pilot, module))
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.fabric", lambda module: _fit_fabric(pilot, module))


def _hardware(pilot: Pilot, given: dict[str, Any]) -> dict[str, Any]:
    devices = given.get("devices") or "auto"
    wanted = len(devices) if isinstance(devices, (list, tuple)) else devices
    if str(wanted) in ("auto", "-1") or "," in str(wanted):
        wanted = 1 if given.get("accelerator") == "cpu" else pilot.order.gpus
    ranks = int(
        os.environ.get("WORLD_SIZE") or min(int(wanted) * given.get("num_nodes", 1), pilot.order.gpus)
    )
    fitted: dict[str, Any] = {"devices": ranks, "num_nodes": 1}
    if pilot.order.device == "cpu":
        fitted |= {"accelerator": "cpu"}
        if str(given.get("precision")) in ("16", "16-mixed"):
            pilot.process.changed("precision", "Lightning runs fp16 as bf16 on a CPU", "not exercised")
    return fitted


def _listed(pilot: Pilot, given: dict[str, Any], fitted: dict[str, Any]) -> dict[str, Any]:
    for key, value in fitted.items():
        if key in given and given[key] != value and pilot.order.purpose == "train":
            pilot.process.changed(key, f"{value}, from {given[key]}")
    return given | fitted


def _fit_fabric(pilot: Pilot, module: Any) -> None:
    @around(module.Fabric, "__init__")
    def build(original: Any, fabric: Any, **given: Any) -> None:
        # `fabric run` hands its options over in variables, and Fabric refuses arguments that differ.
        for key in ("accelerator", "devices", "num_nodes"):
            if value := os.environ.pop(f"LT_{key.upper()}", None):
                given[key] = int(value) if value.isdigit() else value
        original(fabric, **_listed(pilot, given, _hardware(pilot, given)))


def _fit_trainer(pilot: Pilot, module: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")
    checkpoint = pilot.order.scratch / "lightning"
    asked: dict[str, Any] = {}

    @around(module.Trainer, "__init__")
    def build(original: Any, trainer: Any, **given: Any) -> None:
        alone = pilot.order.alone
        accumulate = 1 if alone else min(given.get("accumulate_grad_batches", 1), 2)
        fitted = _hardware(pilot, given) | {
            "accumulate_grad_batches": accumulate,
            "limit_train_batches": _STEPS_AN_EPOCH * accumulate,
            **{
                "max_epochs": 2,
                "min_epochs": None,
                "max_steps": -1,
                "min_steps": None,
                "val_check_interval": None,
            },
            **{
                f"limit_{kind}_batches": 2
                for kind in ("val", "test", "predict")
                if given.get(f"limit_{kind}_batches") != 0
            },
            "enable_progress_bar": any("ProgressBar" in type(each).__name__ for each in _callbacks(given)),
        }
        if given.get("sync_batchnorm") and pilot.order.device == "cpu":
            fitted["sync_batchnorm"] = False
        original(trainer, **_listed(pilot, given, fitted))
        asked.update(given)
        pilot.process.changed("steps", "two short epochs", "capped")

    @around(importlib.import_module(f"{package}.loops.fit_loop"), "_parse_num_batches")
    def count(original: Any, stage: Any, length: float, limit: int) -> Any:
        """An epoch ends in a short window if the real job's does."""
        real = original(stage, length, asked.get("limit_train_batches") or 1.0)
        short = math.isfinite(real) and real % asked.get("accumulate_grad_batches", 1) > 0
        return original(stage, length, limit + short)

    @around(module.Trainer, "fit")
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        resumes = bool(trainer.checkpoint_callbacks)
        pilot.process.journal.write(Framework("Lightning", users_line(), resumes=resumes))
        if resumes and pilot.order.purpose == "train":
            saver = importlib.import_module(f"{package}.callbacks").ModelCheckpoint
            trainer.callbacks.append(
                saver(checkpoint, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
            )
        kwargs["ckpt_path"] = checkpoint / "epoch=0.ckpt" if pilot.order.purpose == "resume" else None
        return original(trainer, *args[:4], **kwargs)


def _callbacks(given: dict[str, Any]) -> list[Any]:
    found = given.get("callbacks") or []
    return found if isinstance(found, list) else [found]
