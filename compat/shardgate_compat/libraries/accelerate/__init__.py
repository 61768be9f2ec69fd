"""accelerate, which Trainer and what is built on it run on too."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from shardgate_compat.command.events import Trimmed
from shardgate_compat.libraries.accelerate.shims import SHIMS
from shardgate_compat.libraries.library import Library

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness
    from shardgate_compat.command.process import Process

_LAUNCH = "accelerate.commands.launch"
#: The sizes in its mesh's config, with the kind of parallelism. Data dimensions have none.
_DIMENSIONS = {
    "dp_replicate_size": "",
    "dp_shard_size": "",
    "tp_size": "tensor",
    "cp_size": "context",
    "sp_size": "sequence",
}


def _intercept(process: Process) -> None:
    # Without it, a job for many GPUs would run on one rank.
    @process.patch(f"{_LAUNCH}:_validate_launch_command", needed_by=("gradients", "agreement", "samples"))
    def validate(original: Any, arguments: Any) -> Any:
        asked = arguments.num_processes
        arguments, config, *others = original(arguments)
        # With no config, it takes all the GPUs that it counts. Here it counts none.
        if config is None and not arguments.cpu:
            arguments.num_processes = asked or process.spec.gpus
            arguments.multi_gpu = arguments.num_processes > 1
        # Its launchers for several machines would log in to them.
        arguments.num_machines, arguments.machine_rank, arguments.mpirun_hostfile = 1, 0, None
        arguments.deepspeed_multinode_launcher = arguments.main_process_ip = None
        arguments.main_process_port, arguments.gpu_ids = 0, "all"
        return arguments, config, *others

    @process.patch(f"{_LAUNCH}:simple_launcher")
    def launch(original: Any, arguments: Any) -> NoReturn:
        ranks = arguments.num_processes if arguments.cpu else 1
        arguments.num_processes = 1
        words, variables = sys.modules[_LAUNCH].prepare_simple_launcher_cmd_env(arguments)
        process.hand_over(words, ranks if ranks > 1 else 0, variables=variables)


def _fit(harness: Harness) -> None:
    from unittest import mock  # Slow to import.

    patch = harness.process.patch

    @patch("accelerate.parallelism_config:ParallelismConfig.__post_init__")
    def resize(original: Any, config: Any) -> None:
        original(config)
        flags = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("FSDP", "DEEPSPEED"))
        shards = "true" in flags or config.dp_shard_size > 1 or getattr(config, "cp_size", 1) > 1
        harness.meshes.resize(config, _DIMENSIONS, "dp_shard_size" if shards else "dp_replicate_size")
        original(config)

    @patch("accelerate.accelerator:Accelerator.gather_for_metrics", needed_by=("evaluation",))
    def gather(original: Any, *args: Any, **kwargs: Any) -> Any:
        harness.process.journal.write(Trimmed())
        return original(*args, **kwargs)

    def claim_gpu(original: Any, plugin: Any) -> None:
        """It refuses ``sync_module_states`` where it finds no GPU."""
        plugins = sys.modules["accelerate.utils.dataclasses"]
        answers = {"get_torch_accelerator_backend": lambda: ("cuda", None), "is_cuda_available": lambda: True}
        with mock.patch.dict(vars(plugins), answers), mock.patch("torch.cuda.current_device", lambda: "cpu"):
            original(plugin)

    if harness.spec.device == "cpu":
        patch("accelerate.utils.dataclasses:FullyShardedDataParallelPlugin.__post_init__")(claim_gpu)


LIBRARY = Library(
    preloads={"accelerate": (_LAUNCH, "deepspeed")}, shims=SHIMS, intercept=_intercept, fit=_fit
)
