"""Lets each launcher read its own arguments and config, and steps in where it would start the ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from shardgate_compat.command.order import GPUS_VARIABLE, RANK_MACRO, LauncherName, Program
from shardgate_compat.patches import around, when_imported

_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def intercept_launchers(inherited: Mapping[str, str], hand_over: Callable[[Program], NoReturn]) -> None:
    """`inherited` is the worker's environment. What the command has added to it goes along."""

    def start(
        words: Sequence[Any],
        ranks: int,
        variables: Mapping[str, str] = os.environ,
        launcher: LauncherName = "plain",
    ) -> NoReturn:
        added = {name: value for name, value in variables.items() if inherited.get(name) != value}
        hand_over(Program(tuple(map(str, words)), str(Path.cwd()), added, ranks, launcher))

    def torchrun(module: Any) -> None:
        @around(module, "launch_agent")
        def launch(
            original: Any, config: Any, entrypoint: Any, arguments: Any, *rest: Any, **more: Any
        ) -> Any:
            if not isinstance(entrypoint, str):
                return original(config, entrypoint, arguments, *rest, **more)
            ranks = config.nproc_per_node * config.max_nodes
            return start([entrypoint, *arguments], ranks, launcher="torchrun")

    def count_gpus(module: Any) -> None:
        @around(module, "determine_local_world_size")
        def count(original: Any, asked: str) -> Any:
            return gpus() if asked in ("gpu", "auto") else original(asked)

    def accelerate(module: Any) -> None:
        @around(module, "_validate_launch_command")
        def validate(original: Any, *args: Any) -> Any:
            asked = args[0].num_processes
            arguments, *others = original(*args)
            # With no config, it takes all the GPUs that it counts. Here it counts none.
            if others[0] is None and not arguments.cpu:
                arguments.num_processes = asked or gpus()
                arguments.multi_gpu = arguments.num_processes > 1
            # Its launchers for several machines would log in to them.
            arguments.num_machines, arguments.machine_rank, arguments.mpirun_hostfile = 1, 0, None
            arguments.deepspeed_multinode_launcher = arguments.main_process_ip = None
            arguments.main_process_port, arguments.gpu_ids = 0, "all"
            return arguments, *others

        @around(module, "simple_launcher")
        def launch(original: Any, arguments: Any) -> NoReturn:
            ranks, arguments.num_processes = arguments.num_processes if arguments.cpu else 1, 1
            words, variables = module.prepare_simple_launcher_cmd_env(arguments)
            start(words, ranks if ranks > 1 else 0, variables)

    def deepspeed(module: Any) -> None:
        @around(module, "main")
        def launch(original: Any, args: Any = None) -> NoReturn:
            given = module.parse_args(args)
            python = [] if given.no_python else [sys.executable, *["-m"] * given.module]
            rank = [] if given.no_local_rank else [f"--local_rank={RANK_MACRO}"]
            slots = len(given.include.partition(":")[2].split(",")) if ":" in given.include else 0
            ranks = (given.num_gpus if given.num_gpus > 0 else slots or gpus()) * max(given.num_nodes, 1)
            start([*python, given.user_script, *rank, *given.user_args], ranks)

    def lightning(module: Any) -> None:
        @around(module._SubprocessScriptLauncher, "launch")
        def launch(original: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
            if launcher.cluster_environment.creates_processes_externally or launcher.num_processes == 1:
                return original(launcher, *args, **kwargs)
            return start(sys.orig_argv, launcher.num_processes, started_with)

    def fabric(module: Any) -> None:
        @around(module, "_get_num_processes")
        def count(original: Any, accelerator: Any, devices: str) -> int:
            listed = [each for each in devices.split(",") if each]
            return gpus() if devices in ("auto", "-1") else len(listed) if "," in devices else int(devices)

    def gpus() -> int:
        return int(os.environ[GPUS_VARIABLE])

    started_with = dict(os.environ)
    when_imported("torch.distributed.launcher.api", torchrun)
    when_imported("torch.distributed.run", count_gpus)
    when_imported("accelerate.commands.launch", accelerate)
    when_imported("deepspeed.launcher.runner", deepspeed)
    for package in _LIGHTNING:
        if "fabric" in package:
            when_imported(f"{package}.cli", fabric)
        when_imported(f"{package}.strategies.launchers.subprocess_script", lightning)
