"""Lightning's Trainer and Fabric: they get the ranks that run here, and two short epochs."""

from __future__ import annotations

import importlib
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from shardgate_compat.command.events import Asked, Framework, Promises
from shardgate_compat.command.spec import WORLD
from shardgate_compat.command.traced import Setting
from shardgate_compat.libraries.library import Library
from shardgate_compat.observe.places import users_line

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness
    from shardgate_compat.command.process import Process

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_CONNECTORS = (
    *(f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector" for package in _TRAINERS),
    *(f"{package}.connector:_Connector" for package in _FABRICS),
)
_STEPS_AN_EPOCH = 2
_DEFAULT_EPOCHS = 1000
#: Our scaling sets these anew.
_HIDDEN = ("accumulate_grad_batches", "limit_train_batches", "max_epochs", "max_steps")
_PROMISES = Promises(steps_to_resume=_STEPS_AN_EPOCH)
#: The sizes of its mesh, with the kind of parallelism. The data dimension has none.
_DIMENSIONS = {"_data_parallel_size": "", "_tensor_parallel_size": "tensor"}


def _intercept(process: Process) -> None:
    # The ranks run the script from its first line. By now it may have left its folder, as under Hydra.
    started_with, started_in = dict(os.environ), Path.cwd()

    def launch(original: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        if launcher.cluster_environment.creates_processes_externally or launcher.num_processes == 1:
            return original(launcher, *args, **kwargs)
        return process.hand_over(
            sys.orig_argv, launcher.num_processes, variables=started_with, directory=started_in
        )

    def count(original: Any, accelerator: Any, devices: str) -> int:
        if devices in ("auto", "-1"):
            return process.spec.gpus
        return len(devices.strip(",").split(",")) if "," in devices else int(devices)

    for package in (*_TRAINERS, *_FABRICS):
        process.patch(f"{package}.strategies.launchers.subprocess_script:_SubprocessScriptLauncher.launch")(
            launch
        )
    for package in _FABRICS:
        process.patch(f"{package}.cli:_get_num_processes")(count)


def _fit(harness: Harness) -> None:
    def resize(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
        original(strategy, *args, **kwargs)
        for key, auto in zip(_DIMENSIONS, (1, 2), strict=True):
            if getattr(strategy, key) == "auto" and harness.spec.program.ranks:
                setattr(strategy, key, auto)
        harness.meshes.resize(strategy, _DIMENSIONS, "_data_parallel_size")

    for package in (*_TRAINERS, *_FABRICS):
        harness.process.patch(f"{package}.strategies.model_parallel:ModelParallelStrategy.__init__")(resize)
    if harness.spec.device == "cpu":
        for connector in _CONNECTORS:
            harness.process.patch(f"{connector}._check_strategy_and_fallback")(_claim_gpu)
    hardware = _Hardware(harness)
    for package in _TRAINERS:
        _fit_trainer(harness, package, hardware)
    for package in _FABRICS:
        _fit_fabric(harness, package, hardware)


def _claim_gpu(original: Any, connector: Any) -> None:
    """Lightning refuses FSDP on a CPU."""
    with mock.patch.object(connector, "_accelerator_flag", "cuda"):
        original(connector)


class _Hardware:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._has_asked_for_several = False
        self.wanted = 1

    def fit(self, given: dict[str, Any]) -> dict[str, Any]:
        spec, devices = self._harness.spec, given.get("devices") or "auto"
        wanted = len(devices) if isinstance(devices, (list, tuple)) else devices
        is_open = str(wanted) in ("auto", "-1") or "," in str(wanted)
        if is_open:
            wanted = 1 if given.get("accelerator") == "cpu" else spec.gpus
        wanted = self.wanted = int(wanted) * given.get("num_nodes", 1)
        ranks = int(os.environ.get("WORLD_SIZE") or min(wanted, spec.gpus))
        if is_open and "devices" in given and given.get("accelerator") != "cpu":
            self._harness.process.tell(Asked(max(wanted, WORLD)))
        elif wanted > 1:
            self._harness.process.tell(Asked(wanted))
        if wanted > 1 or is_open:
            self._has_asked_for_several = True
        elif self._has_asked_for_several:  # One rank goes on alone, to test or export the model.
            ranks = 1
        fitted: dict[str, Any] = {"devices": ranks, "num_nodes": 1}
        if spec.device == "cpu":
            fitted["accelerator"] = "cpu"
            if str(given.get("precision")) in ("16", "16-mixed"):
                self._harness.process.changed(
                    "precision", "Lightning runs fp16 as bf16 on a CPU", "not exercised"
                )
        return fitted


def _listed(harness: Harness, given: dict[str, Any], fitted: dict[str, Any]) -> dict[str, Any]:
    for key, value in fitted.items():
        if key in given and given[key] != value and harness.spec.purpose == "train":
            harness.process.changed(key, f"{value}, from {given[key]}")
    return given | fitted


def _fit_fabric(harness: Harness, package: str, hardware: _Hardware) -> None:
    @harness.process.patch(f"{package}.fabric:Fabric.__init__", needed_by=("gradients", "agreement"))
    def build(original: Any, fabric: Any, **given: Any) -> None:
        # `fabric run` hands its options over in variables, and Fabric refuses arguments that differ.
        for key in ("accelerator", "devices", "num_nodes"):
            if value := os.environ.pop(f"LT_{key.upper()}", None):
                given[key] = int(value) if value.isdigit() else value
        original(fabric, **_listed(harness, given, hardware.fit(given)))


def _fit_trainer(harness: Harness, package: str, hardware: _Hardware) -> None:
    patch, trainer_class = harness.process.patch, f"{package}.trainer.trainer:Trainer"
    checkpoint = harness.spec.scratch / "lightning"
    asked: dict[str, Any] = {}

    @patch(f"{trainer_class}.__init__", needed_by=("gradients", "agreement", "last-window", "resume"))
    def build(original: Any, trainer: Any, **given: Any) -> None:
        alone = harness.spec.alone
        accumulate = 1 if alone else min(given.get("accumulate_grad_batches", 1), 2)
        fitted = hardware.fit(given) | {
            "accumulate_grad_batches": accumulate,
            "limit_train_batches": _STEPS_AN_EPOCH * accumulate,
            "max_epochs": 2,
            "min_epochs": None,
            "max_steps": -1,
            "min_steps": None,
            "val_check_interval": None,
            # Callbacks may wait for a validation, to stop early or to name the best checkpoint.
            "check_val_every_n_epoch": 1,
        }
        for key in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
            if given.get(key) != 0:
                fitted[key] = 2
        if harness.tracer:
            for key in _HIDDEN:
                harness.process.tell(Setting(f"The argument {key}", given.get(key), is_hidden=True))
        original(trainer, **_listed(harness, given, fitted))
        asked.update(given, real_ranks=hardware.wanted)
        harness.process.changed("steps", "two short epochs", "capped")

    @patch(f"{package}.loops.fit_loop:_parse_num_batches", needed_by=("last-window",))
    def count(original: Any, stage: Any, length: float, limit: int) -> Any:
        """An epoch ends in a short window if the real job's does."""
        real = original(stage, length, asked.get("limit_train_batches") or 1.0)
        asked["batches"] = real
        short = math.isfinite(real) and real % asked.get("accumulate_grad_batches", 1) > 0
        return original(stage, length, limit + short)

    @patch(f"{trainer_class}.fit", needed_by=("last-window", "resume"))
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        resumes, harness.budget.steps = bool(trainer.checkpoint_callbacks), 2 * _STEPS_AN_EPOCH
        harness.checkpoints.keeps_files = False
        harness.player.play = lambda: _play_schedule(harness, package, trainer, asked)
        harness.process.journal.write(
            Framework("Lightning", users_line(), resumes=resumes, promises=_PROMISES)
        )
        if resumes and harness.spec.purpose == "train":
            saver = importlib.import_module(f"{package}.callbacks").ModelCheckpoint
            trainer.callbacks.append(
                saver(checkpoint, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
            )
        kwargs["ckpt_path"] = checkpoint / "epoch=0.ckpt" if harness.spec.purpose == "resume" else None
        return original(trainer, *args[:4], **kwargs)


def _play_schedule(harness: Harness, package: str, trainer: Any, asked: dict[str, Any]) -> None:
    """The module builds its schedulers again, from a trainer that has the real job's numbers."""
    player, loop, most = harness.player, trainer.fit_loop, asked.get("max_steps", -1)
    loop.max_epochs = asked.get("max_epochs") or (-1 if most > 0 else _DEFAULT_EPOCHS)
    loop.epoch_loop.max_steps, loop.max_batches = most, asked["batches"]
    trainer.accumulate_grad_batches = asked.get("accumulate_grad_batches", 1)
    trainer.limit_train_batches = asked.get("limit_train_batches") or 1.0
    module, steps = trainer.lightning_module, trainer.estimated_stepping_batches
    configs = sys.modules[f"{package}.core.optimizer"]._init_optimizers_and_lr_schedulers(module)[1]
    player.follow_anew(config.scheduler for config in configs if module.automatic_optimization)
    length = math.ceil(min(asked["batches"] / trainer.accumulate_grad_batches, steps))
    for step in range(1, steps + 1 if configs else 0):
        player.step()
        player.epochs, rest = divmod(step, length)
        loop.epoch_progress.current.processed = player.epochs
        for config in configs:
            turn = step if config.interval == "step" else player.epochs
            if (config.interval == "step" or not rest) and turn % config.frequency == 0:
                module.lr_scheduler_step(config.scheduler, None)
    if steps != most:
        ranks = max(asked["real_ranks"] / trainer.world_size, player.rank_factor, 1)
        player.least_share, player.may_go_on = 1 / ranks, player.data_factor > 1


LIBRARY = Library(
    preloads={"lightning": (), "pytorch_lightning": ()},
    versioned=("lightning",),
    intercept=_intercept,
    fit=_fit,
)
