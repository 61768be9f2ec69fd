"""DeepSpeed."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from shardgate_compat.command.cluster import take_rank_from_mpi
from shardgate_compat.command.spec import RANK_MACRO
from shardgate_compat.libraries.deepspeed.shims import SHIMS
from shardgate_compat.libraries.library import Library

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness
    from shardgate_compat.command.process import Process
    from shardgate_compat.observe.watcher import Watcher

_RUNNER = "deepspeed.launcher.runner"


def _intercept(process: Process) -> None:
    @process.patch(f"{_RUNNER}:main")
    def launch(original: Any, args: Any = None) -> NoReturn:
        given = sys.modules[_RUNNER].parse_args(args)
        words = []
        if not given.no_python:
            words += [sys.executable, "-m"] if given.module else [sys.executable]
        words.append(given.user_script)
        if not given.no_local_rank:
            words.append(f"--local_rank={RANK_MACRO}")
        gpus = process.spec.gpus
        if given.num_gpus > 0:
            gpus = given.num_gpus
        elif ":" in given.include:  # Such as localhost:0,1
            gpus = len(given.include.partition(":")[2].split(","))
        hosts = max(given.num_nodes, given.include.count("@") + 1)
        process.hand_over([*words, *given.user_args], gpus * hosts)


def _observe(watcher: Watcher) -> None:
    from shardgate_compat.libraries.deepspeed.observing import observe

    observe(watcher)


def _fit(harness: Harness) -> None:
    from shardgate_compat.libraries.deepspeed.config import fit_config
    from shardgate_compat.libraries.torch.kernels import use_plain_adam

    patch = harness.process.patch
    fit_config(harness)
    if harness.spec.device == "cpu":
        use_plain_adam(harness.process, "deepspeed.ops.adam", always_decoupled=True)

    @patch("deepspeed.comm.comm:mpi_discovery")
    def discover(*_: Any, **__: Any) -> None:
        take_rank_from_mpi()

    @patch("deepspeed.moe.layer:MoE.__init__")
    def build_experts(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        original(**given | {"ep_size": harness.meshes.size("expert", given.get("ep_size", 1))})


LIBRARY = Library(preloads={"deepspeed": ()}, shims=SHIMS, intercept=_intercept, observe=_observe, fit=_fit)
